"""End-to-end tests of the page, in Chromium."""

import json
import signal
import time

import numpy as np
import pytest
from chromium import StudioTab
from page_actions import (
    BACKGROUND_STROKE,
    BAR_STROKE,
    DISC_STROKE,
    paint_background_and_disc,
    read_scribbled_class_ids,
    read_scribbles,
    start_studio_process,
)
from playwright.sync_api import expect
from studios import TIMEOUT_SECONDS, open_studio
from synthetic_data import read_image, read_masks, save_image

from segsprout.imaging.colormap import make_class_colors
from segsprout.studio.background_trainer import DEFAULT_RETRAIN_DELAY_SECONDS
from segsprout.studio.session import compute_key

SUGGESTIONS_DESCRIPTION = "Labels help most on these."
TRAINING_TIMEOUT_MS = 600_000
"""The first training also compiles the kernels, which takes minutes on a busy machine."""

pytestmark = pytest.mark.usefixtures("ground_truth")


def test_workflow_from_no_labels_to_an_export_with_the_real_method(context, project, ground_truth):
    requested_urls = []
    context.on("request", lambda request: requested_urls.append(request.url))
    with open_studio(
        project.images, project.out, quality="fast", retrain_delay_seconds=DEFAULT_RETRAIN_DELAY_SECONDS
    ) as client:
        tab = StudioTab(context, client.url)
        expect(tab.locate("#list-description")).to_have_text(SUGGESTIONS_DESCRIPTION)
        expect(tab.locate(".tile").first).to_have_attribute("aria-current", "true")
        expect(tab.locate("#hint")).to_contain_text("Name at least two classes")
        tab.add_classes("background", "disc", "<b>bar</b>")
        tab.open_image("00.png")
        tab.press_keys(*"]]]]")
        paint_background_and_disc(tab)
        tab.paint_stroke("3", *BAR_STROKE)
        expect(tab.locate("#model-status")).to_have_text("Trained on 1 image", timeout=TRAINING_TIMEOUT_MS)
        expect(tab.locate("#accept")).to_be_enabled()
        tab.press_keys("Enter")
        expect(tab.locate("#image-name")).to_have_text("01.png")
        expect(tab.locate("#save-status")).to_have_text("Saved")
        accepted_mask = read_image(project.out / "studio/masks/00.png.png")
        assert (accepted_mask == ground_truth).mean() > 0.8

        tab.locate("#run").click()
        expect(tab.locate("#job-title")).to_have_text("8 masks ready", timeout=TRAINING_TIMEOUT_MS)
        assert np.array_equal(read_masks(project.out / "masks")["00.png"], accepted_mask)
        tab.show_list("review")
        expect(tab.locate("#list-description")).to_contain_text("last run")
        ranked_names = [line.split(",")[0] for line in (project.out / "review.csv").read_text().splitlines()[1:]]
        for name in ranked_names[:2]:
            expect(tab.locate("#image-name")).to_have_text(name)
            tab.press_keys("ArrowRight")

        tab.locate("#export").click()
        tab.locate("[data-format=coco]").click()
        expect(tab.locate("#job-title")).to_have_text("Exported")
        tab.page.close()
    coco = json.loads(next((project.out / "exports/coco-1").rglob("*.json")).read_text())
    assert len(coco["images"]) == 8
    assert "<b>bar</b>" in [category["name"] for category in coco["categories"]]
    assert all(url.startswith(f"http://127.0.0.1:{client.port}/") for url in requested_urls)


def test_brush_eraser_undo_redo_and_tags(tab, project):
    tab.paint_stroke("2", *DISC_STROKE)
    assert read_scribbles(project)[26, 32] == 1
    assert tab.read_pixel("#scribble-layer", (0.5, 0.55)) == [*make_class_colors(3)[1], 255]
    tab.press_keys(*"]]]")
    tab.paint_stroke("e", (0.5, 0.3), (0.5, 0.8))
    assert read_scribbles(project)[26, [29, 32, 35]].tolist() == [1, 255, 1]
    for shortcut, expected_value in (("Control+z", 1), ("Control+Shift+Z", 255)):
        tab.press_keys(shortcut)
        tab.wait_until_idle()
        assert read_scribbles(project)[26, 32] == expected_value
    tab.press_keys("Shift+Digit3")
    tab.locate_button("Tag the image with disc").click()
    tab.wait_until_idle()
    assert (project.out / "studio/tags.csv").read_text().splitlines()[1] == "00.png,disc;bar"
    tab.page.reload()
    expect(tab.locate("#image-name")).to_have_text("00.png")
    expect(tab.locate_button("Tag the image with bar")).to_have_attribute("aria-pressed", "true")


def test_stroke_is_painted_under_the_pointer_after_zoom_and_pan(tab, project):
    fitted_zoom = tab.locate("#fit-image").text_content()
    tab.page.mouse.move(*tab.convert_to_page_points((0.26, 0.26))[0])
    tab.page.mouse.wheel(0, -60)
    expect(tab.locate("#fit-image")).not_to_have_text(fitted_zoom)
    tab.page.keyboard.down("Space")
    tab.drag_pointer((0.26, 0.26), (0.7, 0.6))
    tab.page.keyboard.up("Space")
    tab.paint_stroke("3", (0.7, 0.6))
    assert np.argwhere(read_scribbles(project) == 2).tolist() == [[12, 16]]
    tab.press_keys("f")
    expect(tab.locate("#fit-image")).to_have_text(fitted_zoom)


def test_opacity_and_view_modes(tab):
    disc_point = (0.4, 0.65)
    bar_point = (0.5, 0.17)
    image_color = tab.read_pixel("#image-layer", disc_point)
    tab.press_keys(*"]]]]")
    paint_background_and_disc(tab)
    expect(tab.locate("#accept")).to_be_enabled()
    tab.locate("#opacity").fill("100")
    assert tab.read_pixel("#image-layer", disc_point) == [*make_class_colors(3)[1], 255]
    tab.press_keys("d")
    # No training pixel has the bar's color, so the bar is more uncertain, and brighter, than the disc.
    assert sum(tab.read_pixel("#image-layer", bar_point)) > sum(tab.read_pixel("#image-layer", disc_point)) + 200
    tab.page.keyboard.down("h")
    assert tab.read_pixel("#image-layer", disc_point) == image_color


def test_tabs_synchronize_and_the_user_resolves_conflicts(tab, context, project):
    other_tab = StudioTab(context, tab.page.url)
    tab.paint_stroke("1", *BACKGROUND_STROKE)
    expect(other_tab.locate("#undo")).to_be_enabled()
    # From here on the other tab's polls get no response, so it does not see the first tab's strokes.
    other_tab.page.route("**/api/status", lambda route: None)
    for button, first_tab_stroke, expected_class_ids in (
        ("#discard-edits", DISC_STROKE, [0, 1]),
        ("#reapply-edits", [(0.4, 0.7)], [0, 1, 2]),
    ):
        other_tab.page.wait_for_timeout(100)
        tab.paint_stroke("2", *first_tab_stroke)
        other_tab.press_keys("3")
        other_tab.drag_pointer(*BAR_STROKE)
        expect(other_tab.locate("#save-error")).to_contain_text("changed in another tab")
        expect(other_tab.locate("#save-status")).to_have_text("1 change not saved")
        assert read_scribbled_class_ids(project) == [0, 1]
        other_tab.locate(button).click()
        other_tab.wait_until_idle()
        assert read_scribbled_class_ids(project) == expected_class_ids


def test_edits_survive_killing_the_server_and_closing_the_tab(context, project, fake_method):
    with start_studio_process(project, port=0) as (_, first_client):
        tabs = [StudioTab(context, first_client.url) for _ in range(2)]
        for tab, name in zip(tabs, ("00.png", "01.png"), strict=True):
            tab.open_image(name)
        tabs[0].paint_stroke("1", *BACKGROUND_STROKE)
    assert read_scribbled_class_ids(project) == [0]
    for tab in tabs:
        tab.press_keys("2")
        tab.drag_pointer(*DISC_STROKE)
        expect(tab.locate("#save-status")).to_have_text("1 change not saved")
    tabs[1].page.close()
    with start_studio_process(project, first_client.port) as (process, second_client):
        assert second_client.token != first_client.token
        StudioTab(context, second_client.url)
        tabs[0].wait_until_idle()
        second_client.wait_until(lambda status: status["labeledCount"] == 2)
        assert read_scribbled_class_ids(project) == [0, 1]
        assert read_scribbles(project, "01.png")[26, 32] == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_unsaved_edits_in_the_storage_format_of_version_1_are_recovered(tab, client, project):
    image_state = client.get_image_state("01.png")
    metadata = {"key": image_state["key"], "revision": image_state["revision"]}
    edits = [
        {"kind": "paint", "class": 2, "width": 1, "points": [[5, 7]], "id": "first", **metadata},
        {"kind": "tag", "class": 1, "present": True, "id": "second", **metadata},
    ]
    storage_key = f"outbox {compute_key(str(project.out.resolve()))} closed-tab"
    tab.page.evaluate("([key, value]) => localStorage.setItem(key, value)", [storage_key, json.dumps(edits)])
    tab.page.reload()
    client.wait_until(lambda _: client.get_image_state("01.png")["tags"] == [1])
    assert np.argwhere(read_scribbles(project, "01.png") == 2).tolist() == [[7, 5]]
    expect(tab.locate("#save-status")).to_have_text("Saved")
    assert tab.page.evaluate("localStorage.length") == 0


def test_gallery_is_virtualized_and_many_classes_are_searchable(context, project, fake_method):
    for index in range(3000):
        (project.images / f"copy {index:04}.png").hardlink_to(project.images / "01.png")
    project.classes.write_text("".join(f"class {index}\n" for index in range(300)))
    with open_studio(project.images, project.out, classes=project.classes) as client:
        tab = StudioTab(context, client.url)
        tab.show_list("all")
        expect(tab.locate("#list-description")).to_have_text("3,008 images")
        tab.locate("#gallery").evaluate("gallery => gallery.scrollTop = 1e9")
        tab.locate_button("copy 2999.png").click()
        expect(tab.locate("#image-details")).to_contain_text("3,008 of 3,008")
        assert tab.locate(".tile").count() < 20
        tab.press_keys("/")
        tab.page.keyboard.type("class 299\n")
        tab.wait_until_idle()
        tab.drag_pointer(*DISC_STROKE)
        tab.wait_until_idle()
        assert read_scribbles(project, "copy 2999.png")[26, 32] == 299
        tab.locate("#search").fill("COPY 123")
        expect(tab.locate("#list-description")).to_have_text("10 images")
        tab.page.close()


def test_first_suggestions_do_not_reset_the_zoom(context, client):
    context.route("**/status", lambda route: route.abort())
    tab = StudioTab(context, client.url)
    tab.press_keys("+", "+")
    image_name = tab.locate("#image-name").text_content()
    zoom = tab.locate("#fit-image").text_content()
    context.unroute("**/status")
    expect(tab.locate("#list-description")).to_have_text(SUGGESTIONS_DESCRIPTION)
    tab.wait_for_status_polls(2)
    tab.wait_until_idle()
    assert tab.locate("#image-name").text_content() == image_name
    assert tab.locate("#fit-image").text_content() == zoom


def test_status_poll_during_a_slow_load_does_not_reset_the_zoom(tab):
    held_requests = []
    tab.page.route("**/preview", lambda route: held_requests.append(route))
    with tab.page.expect_request("**/preview"):
        tab.locate_button("01.png").click()
    tab.wait_for_status_polls(2)
    held_requests.pop().continue_()
    expect(tab.locate("#image-name")).to_have_text("01.png")
    tab.press_keys("+", "+")
    zoom = tab.locate("#fit-image").text_content()
    tab.wait_for_status_polls(2)
    # A second request for the preview would be pending here, and its response would reset the zoom.
    assert not held_requests
    assert tab.locate("#fit-image").text_content() == zoom


@pytest.mark.parametrize("concurrent_action", ["search", "stroke"])
def test_last_requested_list_is_shown_even_if_it_loads_slowly(tab, concurrent_action):
    held_requests = []
    tab.show_list("labeled")
    tab.page.route("**/lists/all?search=", lambda route: held_requests.append(route))
    tab.locate("[data-list=all]").click()
    if concurrent_action == "search":
        tab.locate("#search").fill("0")
    else:
        tab.paint_stroke("2", *DISC_STROKE)
    tab.wait_for_status_polls(2)
    held_requests[0].continue_()
    expect(tab.locate("[data-list=all]")).to_have_attribute("aria-pressed", "true", timeout=15_000)


def test_zooming_in_on_a_large_image_shows_its_full_resolution(context, project, fake_method):
    def measure_contrast():
        return np.ptp([tab.read_pixel("#image-layer", (0.5 + step / 100, 0.5))[0] for step in range(6)])

    # Stripes of one pixel average to gray in the downscaled preview.
    stripes = np.zeros((1500, 2000, 3), np.uint8)
    stripes[:, ::2] = 255
    save_image(project.directory / "large/stripes.png", stripes)
    with open_studio(project.directory / "large", project.out) as client:
        tab = StudioTab(context, client.url)
        expect(tab.locate("#list-description")).to_have_text(SUGGESTIONS_DESCRIPTION)
        expect(tab.locate("#image-details")).to_contain_text("2000×1500")
        tab.press_keys("Escape")
        tab.press_keys(*"+" * 9)
        # The detail crop loads asynchronously, possibly after one for an intermediate zoom.
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while measure_contrast() <= 240:
            assert time.monotonic() < deadline, "The full-resolution crop was not shown."
        tab.page.close()


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [("tags.csv", "image,tags\n05.png,dsic\n", "'dsic'"), ("strokes", "not a directory", "cannot be accessed")],
)
def test_stroke_is_retried_until_an_invalid_file_is_removed(tab, project, file_name, content, expected_message):
    path = project.out / "studio" / file_name
    path.write_text(content)
    tab.press_keys("2")
    tab.drag_pointer(*DISC_STROKE)
    expect(tab.locate("#save-status")).to_have_text("1 change not saved")
    expect(tab.locate("#save-error")).to_contain_text(expected_message)
    expect(tab.locate("#reapply-edits")).to_be_hidden()
    path.unlink()
    expect(tab.locate("#save-status")).to_have_text("Saved")
    expect(tab.locate("#save-error")).to_be_hidden()
    assert read_scribbled_class_ids(project) == [1]


def test_discarding_a_blocked_edit_unblocks_the_edits_of_other_images(context, client, project):
    save_image(project.out / "studio/strokes/00.png.png", np.zeros((5, 5), np.uint8))
    tab = StudioTab(context, f"{client.url}#all/{compute_key('01.png')}")
    tab.press_keys("ArrowLeft")
    expect(tab.locate("#image-name")).to_have_text("00.png")
    tab.drag_pointer(*DISC_STROKE)
    expect(tab.locate("#save-error")).to_contain_text("made for an image of 5×5")
    tab.open_image("01.png")
    tab.drag_pointer(*DISC_STROKE)
    expect(tab.locate("#save-status")).to_have_text("2 changes not saved")
    tab.locate("#discard-edits").click()
    expect(tab.locate("#save-status")).to_have_text("Saved")
    assert read_scribbles(project, "01.png")[26, 32] == 0


@pytest.mark.parametrize(("trigger", "is_accept_delayed"), [("keyboard", False), ("button", False), ("keyboard", True)])
def test_undo_directly_after_accept_returns_to_the_image_and_removes_its_mask(
    tab, client, project, trigger, is_accept_delayed
):
    held_requests = []

    def hold_first_request(route):
        if held_requests:
            route.continue_()
        else:
            held_requests.append(route)

    # The shortcut must not undo this stroke on the next image. The button must be enabled even without one.
    if trigger == "keyboard":
        client.paint_stroke("01.png", 0, (1, 1))
    next_image_scribbles = read_scribbles(project, "01.png")
    paint_background_and_disc(tab)
    expect(tab.locate("#accept")).to_be_enabled()
    if is_accept_delayed:
        tab.page.route("**/edits", hold_first_request)
    tab.press_keys("Enter")
    expect(tab.locate("#image-name")).to_have_text("01.png")
    tab.wait_until_idle()
    if trigger == "button":
        tab.locate("#undo").click()
    else:
        tab.press_keys("Control+z")
    expect(tab.locate("#image-name")).to_have_text("00.png")
    for route in held_requests:
        route.continue_()
    tab.wait_until_idle()
    expect(tab.locate("#redo")).to_be_enabled()
    assert not read_masks(project.out / "studio/masks")
    assert read_scribbled_class_ids(project) == [0, 1]
    assert np.array_equal(read_scribbles(project, "01.png"), next_image_scribbles)


@pytest.mark.parametrize("detected_by", ["opening the image", "a run"])
def test_externally_edited_mask_replaces_the_prediction(tab, client, project, detected_by):
    paint_background_and_disc(tab)
    client.run_job()
    edited_mask = np.full((48, 64), 2, np.uint8)
    if detected_by == "a run":
        tab.open_image("06.png")
        save_image(project.out / "masks/06.png", edited_mask)
        tab.locate("#run").click()
    else:
        save_image(project.out / "masks/06.png", edited_mask)
        tab.open_image("06.png")
    expect(tab.locate("#hint")).to_contain_text("was edited")
    expect(tab.locate("#classes .area-fraction")).to_have_text(["", "", "100%"])
    expect(tab.locate("#model-status")).to_have_text("Trained on 2 images")
    expect(tab.locate("#accept")).to_be_disabled()
    tab.drag_pointer(*DISC_STROKE)
    expect(tab.locate("#toast")).to_contain_text("Strokes have no effect")
    tab.press_keys("Enter")
    expect(tab.locate("#image-name")).to_have_text("07.png")
    assert client.get_image_state("06.png")["undoCount"] == 0


def test_run_warnings_are_visible_beside_the_estimate(context, project, fake_method):
    classes = [*project.classes.read_text().split(), "sun"]
    with open_studio(project.images, project.out, masks=project.masks, classes=classes) as client:
        tab = StudioTab(context, client.url)
        tab.locate("#run").click()
        expect(tab.locate("#estimate")).to_be_visible()
        expect(tab.locate("#job .warning").filter(has_text="sun")).to_be_in_viewport(ratio=1, timeout=2000)
        tab.page.close()


@pytest.mark.parametrize("width", [700, 1001, 1151, 1260])
def test_sliders_are_usable_in_a_narrow_window(tab, width):
    tab.page.set_viewport_size({"width": width, "height": 600})
    for slider in ("#brush-size", "#opacity"):
        assert tab.locate(slider).bounding_box()["width"] > 50


def test_class_can_be_renamed_and_removed_in_the_class_panel(tab):
    tab.locate_button("bar").hover()
    tab.locate_button("Rename bar").click()
    tab.page.keyboard.type("rod\n")
    tab.locate_button("rod").hover()
    tab.locate_button("Remove rod").click()
    expect(tab.locate("#classes .truncated")).to_have_text(["background", "disc"])


def test_run_without_labels_explains_what_to_do(tab):
    tab.locate("#run").click()
    expected_message = "There are no labels yet. Paint a scribble in each of two classes first."
    expect(tab.locate("#job-details")).to_have_text(expected_message)
