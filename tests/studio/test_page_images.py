"""In Chromium: finding and listing images, the slices of a stack, and the display settings."""

import time

import numpy as np
import tifffile
from chromium import StudioTab
from page_actions import DISC_STROKE, paint_background_and_disc, read_scribbles
from playwright.sync_api import expect
from studios import TIMEOUT_SECONDS, open_studio
from synthetic_data import make_scene, read_masks, save_image


def wait_for_color(tab, point, expected_rgb):
    """Wait until the image layer has `expected_rgb` at `point`, within the error of JPEG compression."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not np.allclose(actual_rgb := tab.read_pixel("#image-layer", point)[:3], expected_rgb, atol=3):
        assert time.monotonic() < deadline, f"The color is {actual_rgb} instead of {expected_rgb}."
        tab.page.wait_for_timeout(50)


def test_every_image_is_searched_sorted_naturally_and_shown_with_its_suffix(context, project, fake_method):
    long_name = "B_experiment_of_the_fourth_of_january_with_a_long_name_0017.png"
    for name in (long_name, *(f"a{number}.png" for number in (10, 9, 100, 1)), "e\u0301.png"):
        save_image(project.images / name, make_scene(0)[0])
    with open_studio(project.images, project.out) as client:
        tab = StudioTab(context, client.url)
        expect(tab.locate("#list-description")).to_have_text("Labels help most on these.")
        tab.locate("#search").fill(".PNG")
        expect(tab.locate("#list-description")).to_have_text("14 images")
        tab.locate("#search").fill("\u00e9")
        expect(tab.locate("#list-description")).to_have_text("1 image")

        tab.show_list("all")
        tab.locate("#search").fill("a")
        expect(tab.locate(".tile")).to_have_text(["a1.png", "a9.png", "a10.png", "a100.png", long_name])
        start, end = tab.locate(".tile").last.locator(".file-name > span").all()
        assert start.evaluate("span => span.scrollWidth > span.clientWidth")
        expect(end).to_have_text("e_0017.png")
        expect(end).to_be_in_viewport(ratio=0.95)
        tab.page.close()


def test_added_replaced_and_deleted_files_appear_without_a_restart(tab, project):
    save_image(project.images / "000.png", make_scene(9)[0])
    save_image(project.images / "00.png", np.full((30, 40, 3), 200, np.uint8))
    for name in ("06.png", "07.png"):
        (project.images / name).unlink()
    expect(tab.locate("#dataset-name")).to_have_text("photos · 7 images")
    expect(tab.locate("#image-details")).to_contain_text("of 7 · 40×30")
    wait_for_color(tab, (0.5, 0.5), (200, 200, 200))
    tab.open_image("000.png")
    tab.paint_stroke("2", *DISC_STROKE)
    assert read_scribbles(project, "000.png")[26, 32] == 1


def test_stroke_on_the_pixels_of_a_replaced_file_fails(tab, client, project):
    file_version = client.get_image_state("00.png")["fileVersion"]
    tab.page.route("**/api/status", lambda route: route.abort())
    expect(tab.page.get_by_text("Not connected")).to_be_visible()
    save_image(project.images / "00.png", np.full((48, 64, 3), 200, np.uint8))
    client.wait_until(lambda _: client.get_image_state("00.png")["fileVersion"] != file_version)
    tab.press_keys("2")
    tab.drag_pointer(*DISC_STROKE)
    expect(tab.page.get_by_text("The image file was replaced.")).to_be_visible()
    assert not (project.out / "studio/strokes").exists()
    # A reconnection refetches the image's state, which must not hide that the pixels are outdated.
    tab.page.unroute("**/api/status")
    wait_for_color(tab, (0.5, 0.5), (200, 200, 200))


def test_chosen_color_and_uncertainty_legend_are_shown(tab):
    paint_background_and_disc(tab)
    tab.locate("#opacity").fill("100")
    tab.page.get_by_label("Colour of disc").fill("#ff00ff")
    wait_for_color(tab, (0.4, 0.65), (255, 0, 255))
    expect(tab.locate("#uncertainty-legend")).to_be_hidden()
    tab.press_keys("d")
    expect(tab.locate("#uncertainty-legend")).to_be_visible()
    tab.page.reload()
    expect(tab.page.get_by_label("Colour of disc")).to_have_value("#ff00ff")


def test_bands_and_contrast_change_the_display_and_survive_a_reload(context, project, fake_method):
    bands = np.zeros((48, 64, 5), np.uint16)
    bands[:, :32] = (100, 200, 300, 400, 10)
    bands[:, 32:] = (100, 200, 300, 800, 20)
    directory = project.directory / "bands"
    directory.mkdir()
    tifffile.imwrite(directory / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    left, right = (0.2, 0.3), (0.8, 0.1)
    with open_studio(directory, project.out, classes=project.classes, value_range=(0, 1020)) as client:
        tab = StudioTab(context, client.url)
        wait_for_color(tab, left, (25, 50, 75))
        tab.press_keys("c")
        tab.locate("#red-band").select_option("Band 4")
        wait_for_color(tab, left, (100, 50, 75))
        tab.locate("#gray-band").select_option("Band 5")
        tab.locate("#white-point").fill("2")
        # 10 of 2% of 1020. Stretching the 8-bit value 2 or 3 would give 100 or 150.
        wait_for_color(tab, left, [125] * 3)
        tab.page.reload()
        tab.wait_until_idle()
        wait_for_color(tab, left, [125] * 3)
        tab.press_keys("c")
        tab.locate("#white-point").fill("100")
        tab.locate("#auto-contrast").check()
        wait_for_color(tab, left, [0] * 3)
        wait_for_color(tab, right, [255] * 3)
        tab.locate("#reset-display").click()
        wait_for_color(tab, left, (25, 50, 75))
        tab.page.close()


def test_sliders_and_keys_move_through_a_hyperstack_and_keep_the_zoom(context, project, fake_method):
    def expect_slice(number, expected_counters):
        expect(tab.locate("#image-name")).to_have_text(f"stack.tif/{number:06}")
        expect(tab.locate("#slice-bar .counter")).to_have_text(expected_counters)

    path = project.directory / "stack.tif"
    pixels = np.stack([make_scene(seed)[0][..., 0] for seed in range(12)]).reshape(3, 4, 48, 64)
    tifffile.imwrite(path, pixels, imagej=True, metadata={"axes": "TZYX"})
    with open_studio(path, project.out, classes=project.classes) as client:
        tab = StudioTab(context, f"{client.url}#all/{client.get_image_state('stack.tif/000001')['key']}")
        expect_slice(1, ["1 of 4", "1 of 3"])
        tab.press_keys(".", ".", ",", ">")
        expect_slice(6, ["2 of 4", "2 of 3"])
        tab.paint_stroke("2", *DISC_STROKE)
        assert list(read_masks(project.out / "studio")) == ["strokes/stack.tif/000006.png"]
        expect(tab.locate("#slice-bar i")).to_have_count(2)

        tab.press_keys("+")
        zoom = tab.locate("#fit-image").text_content()
        tab.press_keys("PageDown")
        expect_slice(8, ["4 of 4", "2 of 3"])
        tab.page.get_by_label("Frame", exact=True).fill("2")
        expect_slice(12, ["4 of 4", "3 of 3"])
        expect(tab.locate("#fit-image")).to_have_text(zoom)
        tab.page.close()
