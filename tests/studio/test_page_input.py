"""In Chromium: fast, repeated or mistimed input is neither lost nor applied to the wrong image or class."""

import pytest
from chromium import StudioTab
from page_actions import (
    BAR_STROKE,
    DISC_STROKE,
    paint_background_and_disc,
    read_scribbled_class_ids,
    read_scribbles,
    start_studio_process,
)
from playwright.sync_api import expect
from studios import open_studio
from synthetic_data import read_masks

pytestmark = pytest.mark.usefixtures("ground_truth")


def double_click(tab, selector, interval_ms):
    """Click twice at an element's position. The events' timestamps are `interval_ms` apart even on a busy machine."""
    bounds = tab.locate(selector).bounding_box()
    position = {"x": bounds["x"] + bounds["width"] / 2, "y": bounds["y"] + bounds["height"] / 2}
    devtools = tab.page.context.new_cdp_session(tab.page)
    start_seconds = tab.page.evaluate("Date.now() / 1000")
    for click_index in range(2):
        timestamp = start_seconds + click_index * interval_ms / 1000
        for event_type in ("mousePressed", "mouseReleased"):
            event = {"type": event_type, "button": "left", "clickCount": 1, "timestamp": timestamp, **position}
            devtools.send("Input.dispatchMouseEvent", event)
        tab.page.wait_for_timeout(interval_ms)


def hold_requests(tab, url_pattern):
    """Keep the matching requests pending, and return a function that lets them and all later ones through."""
    held_routes = []
    is_released = False

    def release_requests():
        nonlocal is_released
        is_released = True
        for route in held_routes:
            route.continue_()

    tab.page.route(url_pattern, lambda route: route.continue_() if is_released else held_routes.append(route))
    return release_requests


def remove_class(tab, name):
    tab.locate_button(name).hover()
    tab.locate_button(f"Remove {name}").click()


def expect_classes(tab, names):
    expect(tab.locate("#classes .truncated")).to_have_text(names)


def test_double_click_accepts_one_mask_once(tab, project):
    paint_background_and_disc(tab)
    # After the last image, the reopen button takes the position. After any other, the next image's accept button does.
    for image_name, interval_ms, expected_files in (
        ("07.png", 150, ["07.png.png"]),
        ("00.png", 300, ["00.png.png", "07.png.png"]),
    ):
        tab.open_image(image_name)
        expect(tab.locate("#accept")).to_be_enabled()
        double_click(tab, "#accept", interval_ms)
        tab.wait_until_idle()
        expect(tab.locate("#save-status")).to_have_text("Saved")
        assert list(read_masks(project.out / "studio/masks")) == expected_files


def test_double_click_on_a_dialog_button_does_not_paint_below_it(tab, project):
    tab.locate("#help").click()
    double_click(tab, "#help-dialog .close", 150)
    expect(tab.locate("#help-dialog")).to_be_hidden()
    tab.wait_until_idle()
    expect(tab.locate("#undo")).to_be_disabled()
    assert read_scribbled_class_ids(project) == []


def test_no_action_reaches_the_image_that_is_being_left(tab, client, project):
    client.add_classes("sky", "sea")
    paint_background_and_disc(tab)
    expect_classes(tab, ["background", "disc", "bar", "sky", "sea"])
    expect(tab.locate("#accept")).to_be_enabled()
    state_before = client.get_image_state("00.png")
    release_requests = hold_requests(tab, "**/preview")
    tab.press_keys("ArrowRight", "Shift+Digit5", "Enter", "Control+z", "ArrowRight", "Shift+Digit4", "3")
    tab.drag_pointer(*BAR_STROKE)
    release_requests()
    expect(tab.locate("#image-name")).to_have_text("02.png")
    tab.wait_until_idle()
    assert client.get_image_state("00.png") == state_before
    assert (project.out / "studio/tags.csv").read_text().splitlines()[1:] == ["01.png,sea", "02.png,sky"]
    assert list(read_masks(project.out / "studio")) == ["strokes/00.png.png"]


def test_stroke_in_progress_stays_on_its_image(tab, project):
    start, end = tab.convert_to_page_points(*DISC_STROKE)
    tab.page.mouse.move(*start)
    tab.page.mouse.down()
    tab.page.mouse.move(*end)
    tab.press_keys("ArrowRight")
    expect(tab.locate("#image-name")).to_have_text("01.png")
    tab.page.mouse.up()
    expect(tab.locate("#save-status")).to_have_text("Saved")
    assert list(read_masks(project.out / "studio")) == ["strokes/00.png.png"]


def test_digit_after_naming_classes_selects_the_class(context, project, fake_method):
    with open_studio(project.images, project.out) as client:
        tab = StudioTab(context, f"{client.url}#all/{client.get_image_state('00.png')['key']}")
        # The responses arrive after the digit, and must not take the selection back.
        release_requests = hold_requests(tab, "**/classes")
        tab.page.keyboard.type("background\ndisc\nbar\n1")
        release_requests()
        expect_classes(tab, ["background", "disc", "bar"])
        tab.drag_pointer(*DISC_STROKE)
        tab.wait_until_idle()
        assert read_scribbled_class_ids(project) == [0]
        expect(tab.locate("#class-name")).to_have_value("")
        tab.page.keyboard.type("/2nd floor\n")
        expect_classes(tab, ["background", "disc", "bar", "2nd floor"])
        tab.page.close()


def test_typed_names_become_classes_and_never_shortcuts(tab, client):
    paint_background_and_disc(tab)
    expect(tab.locate("#accept")).to_be_enabled()
    tab.page.keyboard.type("/ground\n\nBackground\ntree\ntree\n")
    expect_classes(tab, ["background", "disc", "bar", "ground", "tree"])
    tab.page.keyboard.type("is")
    tab.press_keys("ArrowDown", "Enter")
    expect(tab.locate("#classes .selected .truncated")).to_have_text("disc")

    # A change from another tab must not take the focus from a name that is being edited.
    tab.locate_button("bar").hover()
    tab.locate_button("Rename bar").click()
    with tab.page.expect_response("**/classes"):
        client.add_classes("sky")
    tab.wait_for_status_polls(1)
    tab.page.keyboard.type("hedge\n")
    expect_classes(tab, ["background", "disc", "hedge", "ground", "tree", "sky"])
    expect(tab.locate_button("Brush")).to_have_attribute("aria-pressed", "true")
    expect(tab.locate("#toast")).to_be_hidden()
    assert not client.get_image_state("00.png")["hasAcceptedMask"]


def test_accept_and_undo_that_a_restart_invalidates_are_shown_as_failed(context, project, fake_method):
    with start_studio_process(project, port=0) as (_, client):
        accepting_tab, undoing_tab = (StudioTab(context, client.url) for _ in range(2))
        undoing_tab.open_image("00.png")
        paint_background_and_disc(undoing_tab)
        accepting_tab.open_image("01.png")
        expect(accepting_tab.locate("#accept")).to_be_enabled()
    accepting_tab.press_keys("Enter")
    undoing_tab.press_keys("Control+z")
    with start_studio_process(project, client.port) as (_, restarted_client):
        tab = StudioTab(context, restarted_client.url)
        expect(accepting_tab.locate("#save-status")).to_have_text("2 changes failed")
        tab.page.reload()
        messages = []
        for expected_status in ("2 changes failed", "1 change failed"):
            expect(tab.locate("#save-status")).to_have_text(expected_status)
            messages.append(tab.locate("#edit-failure-message").text_content().partition(" failed")[0])
            tab.locate("#dismiss-failure").press("Enter")
        assert sorted(messages) == ["Accept mask on 01.png", "Undo on 00.png"]
        expect(undoing_tab.locate("#save-status")).to_have_text("Saved")
    assert read_scribbled_class_ids(project) == [0, 1]


def test_any_class_can_be_removed_or_merged_and_undo_still_works(tab, client, project):
    client.add_classes("sky")
    tab.paint_stroke("1", *DISC_STROKE)
    tab.paint_stroke("3", *BAR_STROKE)
    tab.paint_stroke("3", (0.1, 0.9))
    bar_color = tab.read_pixel("#scribble-layer", (0.5, 0.17))

    with tab.page.expect_response("**/scribbles"):
        remove_class(tab, "disc")
    expect_classes(tab, ["background", "bar", "sky"])
    expect(tab.locate("#classes .selected .truncated")).to_have_text("bar")
    tab.press_keys("Control+z")
    tab.wait_until_idle()
    assert read_scribbles(project)[[26, 8, 43], [32, 32, 6]].tolist() == [0, 1, 255]
    assert tab.read_pixel("#scribble-layer", (0.5, 0.17)) == bar_color

    remove_class(tab, "background")
    tab.locate("#merge-target").select_option("sky")
    tab.locate_button("Merge").click()
    expect_classes(tab, ["bar", "sky"])
    assert read_scribbles(project)[[26, 8], 32].tolist() == [1, 0]


def test_selected_class_survives_a_reload(tab):
    tab.press_keys("3")
    tab.page.reload()
    expect(tab.locate("#classes .selected .truncated")).to_have_text("bar")
