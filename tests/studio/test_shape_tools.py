"""The outline tool, the polygon tool and the brush cursor, in Chromium. SAM is replaced by a fake model."""

import numpy as np
import pytest
from chromium import StudioTab
from page_actions import read_scribbles
from playwright.sync_api import expect
from studios import open_studio
from synthetic_data import read_image, save_image

from segsprout import SegsproutError

SHAPE = (48, 64)
COLORS = np.array([[20, 20, 20], [230, 40, 40], [40, 40, 230]], np.uint8)
# (x, y) fractions of the image size.
DISC_POINT = (0.5, 0.55)
BAR_POINT = (0.5, 0.17)
IDLE_HINT = "Click an object, or drag a box around it."
DRAFT_HINT = "Click to add a part, Shift+click to remove one."


@pytest.fixture
def ground_truth(project, ground_truth):
    """Give the classes of 00.png flat colors, which the fake model separates exactly."""
    save_image(project.images / "00.png", COLORS[ground_truth])
    return ground_truth


@pytest.fixture
def tab(fake_sam, tab):
    yield tab
    fake_sam.unblock_calls()


def expect_hint(tab, text):
    expect(tab.locate("#shape-bar [role=status]")).to_contain_text(text)


def click_point(tab, point, **options):
    tab.page.mouse.click(*tab.convert_to_page_points(point)[0], **options)


def apply_draft(tab):
    tab.press_keys("Enter")
    expect(tab.locate_button("Apply")).to_be_hidden()
    tab.wait_until_idle()


def test_a_click_outlines_an_object_and_enter_saves_it_as_one_undo_step(tab, client, project, ground_truth):
    tab.press_keys("s")
    click_point(tab, DISC_POINT)
    expect_hint(tab, DRAFT_HINT)
    assert tab.read_pixel("#scribble-layer", (0.4, 0.65))[3] > 0
    assert tab.read_pixel("#scribble-layer", BAR_POINT)[3] == 0
    click_point(tab, BAR_POINT)
    assert client.get_image_state("00.png")["undoCount"] == 0
    tab.press_keys("3")
    apply_draft(tab)
    assert np.array_equal(read_scribbles(project), np.where(ground_truth > 0, 2, 255))
    assert 0 < tab.read_pixel("#scribble-layer", DISC_POINT)[3] < 255
    expect(tab.locate("#image-name")).to_have_text("00.png")
    tab.press_keys("Control+z")
    tab.wait_until_idle()
    assert (read_scribbles(project) == 255).all()


@pytest.mark.parametrize("removal", ["shift", "right button"])
def test_a_box_proposes_an_outline_and_a_click_removes_a_part(tab, project, ground_truth, removal):
    tab.press_keys("s", "2")
    tab.drag_pointer((48 / 64, 1.01), (16 / 64, 18 / 48))
    if removal == "shift":
        tab.page.keyboard.down("Shift")
        click_point(tab, DISC_POINT)
        tab.page.keyboard.up("Shift")
    else:
        click_point(tab, DISC_POINT, button="right")
    click_point(tab, BAR_POINT)
    tab.press_keys("Control+z")
    apply_draft(tab)
    expected = np.zeros(SHAPE, bool)
    expected[18:, 16:48] = True
    assert np.array_equal(read_scribbles(project) == 1, expected & (ground_truth != 1))


def test_painting_and_enter_do_not_wait_for_the_encoder(tab, project, fake_sam, ground_truth):
    fake_sam.can_encode.clear()
    tab.press_keys("s")
    for class_key, point in (("2", DISC_POINT), ("3", BAR_POINT)):
        tab.press_keys(class_key)
        click_point(tab, point)
        tab.press_keys("Enter")
    expect_hint(tab, "Finding the outline")
    tab.press_keys("b")
    tab.paint_stroke("1", (0.1, 0.9), (0.9, 0.9))
    labels = read_scribbles(project)
    assert np.unique(labels).tolist() == [0, 255]
    fake_sam.can_encode.set()
    expect(tab.locate("#classes .area-fraction").last).not_to_be_empty()
    tab.wait_until_idle()
    assert np.array_equal(read_scribbles(project), np.where(ground_truth > 0, ground_truth, labels))


def test_an_outline_that_arrives_after_leaving_its_image_is_saved_on_that_image(tab, project, fake_sam, ground_truth):
    fake_sam.can_encode.clear()
    tab.press_keys("s", "2")
    click_point(tab, DISC_POINT)
    tab.press_keys("Enter", "ArrowRight")
    expect(tab.locate("#image-name")).to_have_text("01.png")
    expect(tab.locate("#save-status")).to_have_text("Saving")
    fake_sam.can_encode.set()
    expect(tab.locate("#save-status")).to_have_text("Saved")
    expect_hint(tab, IDLE_HINT)
    assert np.array_equal(read_scribbles(project) == 1, ground_truth == 1)
    assert (read_scribbles(project, "01.png") == 255).all()


def test_an_applied_outline_that_gets_no_response_is_shown_as_failed(tab):
    routes = []
    tab.page.route("**/outliner/outline", lambda route: routes.append(route))
    tab.press_keys("s")
    with tab.page.expect_request("**/outliner/outline"):
        click_point(tab, DISC_POINT)
    tab.press_keys("Enter")
    expect(tab.locate("#save-status")).to_have_text("Saving")
    routes[0].abort()
    expect(tab.locate("#save-status")).to_have_text("1 change failed")


def test_filling_the_rest_gives_a_mask_that_enter_does_not_replace(tab, client, project, ground_truth):
    tab.press_keys("s", "2")
    click_point(tab, DISC_POINT)
    apply_draft(tab)
    tab.press_keys("1")
    tab.locate_button("Fill the rest").click()
    tab.wait_until_idle()
    assert np.array_equal(read_scribbles(project), ground_truth == 1)
    expect(tab.locate_button("Fill the rest")).to_be_hidden()
    tab.press_keys("Enter")
    expect(tab.locate("#image-name")).to_have_text("01.png")
    assert not client.get_image_state("00.png")["hasAcceptedMask"]


def test_the_open_and_the_next_image_are_prefetched_once_the_tool_has_been_used(tab, client, project, fake_sam):
    def is_encoded(image_name):
        return any(np.array_equal(image, read_image(project.images / image_name)) for image in fake_sam.encoded_images)

    tab.wait_for_status_polls(1)
    assert fake_sam.download_count == 0
    tab.press_keys("s")
    expect_hint(tab, IDLE_HINT)
    client.wait_until(lambda _: is_encoded("00.png") and is_encoded("01.png"))
    tab.page.reload()
    tab.open_image("04.png")
    client.wait_until(lambda _: is_encoded("04.png") and is_encoded("05.png"))
    assert len(fake_sam.encoded_images) == 4


def test_a_zoomed_view_outlines_a_small_object_at_full_resolution(context, project, fake_method, fake_sam):
    mask = np.zeros((1500, 2000), np.uint8)
    mask[747:754, 995:1004] = 1
    save_image(project.directory / "large/dot.png", COLORS[mask])
    with open_studio(project.directory / "large", project.out, classes=project.classes) as client:
        tab = StudioTab(context, client.url)
        tab.press_keys(*"+" * 7, "s", "2")
        click_point(tab, (0.5, 0.5))
        apply_draft(tab)
        tab.page.close()
    assert np.array_equal(read_scribbles(project, "dot.png") == 1, mask == 1)


def test_without_weights_the_tool_says_why_and_can_be_retried(tab, project, fake_sam, ground_truth):
    fake_sam.download_error = SegsproutError("The download failed with <b>ConnectError</b>.")
    tab.press_keys("s")
    expect_hint(tab, "Outlining is off. The download failed with <b>ConnectError</b>.")
    click_point(tab, DISC_POINT)
    expect(tab.locate_button("Apply")).to_be_hidden()
    tab.paint_stroke("b", (0.1, 0.9), (0.9, 0.9))
    assert (read_scribbles(project) == 0).any()

    fake_sam.download_error = None
    fake_sam.can_finish_download.clear()
    tab.press_keys("s", "2")
    tab.locate_button("Try again").click()
    expect_hint(tab, "Downloading the model: 40%")
    click_point(tab, DISC_POINT)
    fake_sam.can_finish_download.set()
    expect_hint(tab, DRAFT_HINT)
    tab.locate_button("Apply").click()
    tab.wait_until_idle()
    assert np.array_equal(read_scribbles(project) == 1, ground_truth == 1)


@pytest.mark.parametrize("closed_by", ["enter", "first vertex", "double click"])
def test_a_polygon_fills_the_area_between_its_vertices(tab, client, project, closed_by):
    def to_fractions(x, y):
        return x / 64, y / 48

    tab.press_keys("p", "2")
    click_point(tab, to_fractions(50, 5))
    tab.press_keys("Escape")
    for vertex in ((10, 10), (30, 10)):
        click_point(tab, to_fractions(*vertex))
    tab.press_keys("Enter")
    for vertex in ((40, 40), (60, 20)):
        click_point(tab, to_fractions(*vertex))
    tab.press_keys("Backspace", "b", "p")
    tab.drag_pointer(to_fractions(40, 40), to_fractions(30, 25))
    click_point(tab, to_fractions(10, 25), click_count=2 if closed_by == "double click" else 1)
    if closed_by == "enter":
        tab.press_keys("Enter")
    elif closed_by == "first vertex":
        click_point(tab, to_fractions(10, 10))
    expect_hint(tab, "Click each corner")
    tab.wait_until_idle()
    expected = np.full(SHAPE, 255)
    expected[10:25, 10:30] = 1
    assert np.array_equal(read_scribbles(project), expected)
    assert client.get_image_state("00.png")["undoCount"] == 1


@pytest.mark.parametrize("width", [2, 7])
def test_the_brush_paints_the_pixels_under_its_cursor(tab, project, width):
    (left, top), (right, _) = tab.convert_to_page_points((0, 0), (1, 1))
    scale = (right - left) / SHAPE[1]
    tab.locate("#brush-size").fill(str(round(width * scale)))
    tab.drag_pointer((0.2, 0.517), (0.7, 0.517))
    tab.wait_until_idle()
    cursor = tab.locate("#brush-cursor").bounding_box()
    rows, columns = np.nonzero(read_scribbles(project) == 0)
    assert np.ptp(rows) + 1 == width
    cursor_edges = [cursor["y"] - top, cursor["y"] + cursor["height"] - top, cursor["x"] + cursor["width"] - left]
    assert np.divide(cursor_edges, scale) == pytest.approx([rows.min(), rows.max() + 1, columns.max() + 1], abs=0.1)
