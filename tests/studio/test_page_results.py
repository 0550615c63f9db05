"""In Chromium: the results, their links, and the review that follows a run."""

import zipfile

import cv2
import numpy as np
import pytest
from chromium import TIMEOUT_MS, StudioTab
from page_actions import BAR_STROKE, paint_background_and_disc
from playwright.sync_api import expect
from studios import open_studio, scribble_each_class
from synthetic_data import read_image, save_image

import segsprout
from segsprout.formats import read_csv

pytestmark = pytest.mark.usefixtures("ground_truth")


def download_zip(tab, link_text):
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name=link_text, exact=True).click()
    return zipfile.ZipFile(download.value.path())


def read_ranking(project):
    return [row["image"] for row in read_csv(project.out / "review.csv")]


def test_results_and_exports_say_when_they_lack_a_stroke(tab, client, pause_export):
    paint_background_and_disc(tab)
    with pause_export() as is_paused:
        tab.locate("#export").click()
        tab.locate("[data-format=voc]").click()
        expect(tab.locate("#job")).to_be_visible()
        client.wait_until(lambda _: is_paused.is_set())
        tab.paint_stroke("3", *BAR_STROKE)
    expect(tab.locate("#job-title")).to_have_text("The export is out of date")
    expect(tab.locate("#results-status")).to_have_text("Out of date")
    expect(tab.locate("#exports")).to_have_text("voc-1 out of date")
    tab.locate("#run").click()
    expect(tab.locate("#job-title")).to_have_text("8 masks ready")
    expect(tab.locate("#results-status")).to_have_text("Up to date")
    expect(tab.locate("#exports")).to_have_text("voc-1 out of date")
    tab.press_keys("Control+z")
    expect(tab.locate("#job-title")).to_have_text("The masks are out of date")
    expect(tab.locate("#exports")).to_have_text("voc-1")


def test_estimate_stays_in_view_and_links_open_the_results(context, project, fake_method):
    # A wrong mask gives the classes different scores.
    save_image(project.masks / "01.png", np.roll(read_image(project.masks / "01.png"), 3, axis=0))
    summary = segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes)
    scores = {row["name"]: row["iou"]["value"] for row in summary["review"]["classes"]}
    assert sorted(scores, key=scores.get) != list(scores)
    with open_studio(project.images, project.out) as client:
        tab = StudioTab(context, client.url)
        expect(tab.locate("#results-status")).to_have_text("Up to date")
        tab.page.get_by_label("Colour of disc").fill("#ff00ff")
        client.wait_until(lambda _: (project.out / "studio/colors.json").exists())
        tab.locate("#export").click()
        tab.locate("[data-format=overlay]").click()
        expect(tab.locate("#job-title")).to_have_text("Exported")
        tab.locate("#job-close").click()
        expect(tab.locate("#estimate td:first-child")).to_have_text(["Mean IoU", *sorted(scores, key=scores.get)])
        expect(tab.locate("#estimate tr").nth(1)).to_be_in_viewport(ratio=1)
        expect(tab.locate("#estimate tr").nth(1)).to_contain_text(f"{min(scores.values()):.1f}%")

        with download_zip(tab, "overlay-1") as archive:
            assert "#ff00ff" in archive.read("legend.html").decode()
        with download_zip(tab, "Masks") as archive:
            assert archive.read("masks/05.png") == (project.out / "masks/05.png").read_bytes()
        with context.expect_page() as report:
            tab.page.get_by_role("link", name="Report").click()
        # The report's inline style sheet and embedded images need their own content security policy.
        expect(report.value.locator("img.image").first).to_have_js_property("naturalWidth", 64)
        expect(report.value.locator("body")).not_to_have_css("margin-left", "8px")
        tab.page.close()


def test_next_goes_to_the_most_uncertain_unreviewed_image_after_another_run(tab, client, project):
    scribble_each_class(client)
    client.run_job()
    tab.show_list("review")
    *reviewed_names, last_name = np.array(read_ranking(project))[[0, 1, 2, -1]]
    for name in reviewed_names[:2]:
        expect(tab.locate("#image-name")).to_have_text(name)
        tab.press_keys("ArrowRight")
    expect(tab.locate("#image-name")).to_have_text(reviewed_names[2])
    # No class is white, so this image moves ahead of those that were reviewed.
    assert last_name != "00.png"
    save_image(project.images / last_name, np.full((48, 64, 3), 250, np.uint8))
    client.run_job()
    ranking = read_ranking(project)
    assert ranking[0] == last_name
    expect(tab.locate(".tile").first).to_have_attribute("aria-label", last_name)
    unreviewed_names = [name for name in ranking if name not in reviewed_names]
    for key, expected_name in (
        ("ArrowRight", unreviewed_names[0]),
        ("ArrowLeft", reviewed_names[2]),
        ("ArrowRight", unreviewed_names[0]),
        ("ArrowRight", unreviewed_names[1]),
    ):
        tab.press_keys(key)
        expect(tab.locate("#image-name")).to_have_text(expected_name)


def test_reopened_mask_returns_to_the_review_list(tab, client):
    scribble_each_class(client)
    client.accept_prediction("00.png")
    client.run_job()
    tab.show_list("review")
    expect(tab.locate("#image-details")).to_contain_text("1 of 7")
    tab.locate("#search").fill("00")
    tab.locate_button("00.png").click()
    tab.locate("#search").fill("")
    tab.locate("#reopen").click()
    expect(tab.locate("#image-details")).to_contain_text("1 of 8")
    expect(tab.locate(".tile").first).to_have_attribute("aria-label", "00.png")


def test_failed_export_names_the_controls_of_the_studio(tab, client, project):
    scribble_each_class(client)
    (project.out / "exports").write_text("a file instead of a directory")
    tab.locate("#export").click()
    tab.locate("[data-format=coco]").click()
    expect(tab.locate("#job-title")).to_have_text("The export failed")
    expect(tab.locate("#job-details")).to_contain_text("press Export again")
    expect(tab.locate("#job-details")).not_to_contain_text(" --")


def test_stopped_export_leaves_no_directory(tab, client, project, pause_export):
    scribble_each_class(client)
    with pause_export() as is_paused:
        client.start_job("voc")
        client.wait_until(lambda _: is_paused.is_set())
        with tab.page.expect_response("**/job/stop"):
            tab.locate_button("Stop").click()
    expect(tab.locate("#job-title")).to_have_text("Stopped")
    assert not (project.out / "exports").exists()


def test_measurements_are_downloaded_with_the_pixel_size_of_the_last_run(context, project, fake_method):
    touching_discs = np.zeros((48, 64), np.uint8)
    for x in (22, 41):
        cv2.circle(touching_discs, (x, 24), 10, 1, cv2.FILLED)
    save_image(project.masks / "00.png", touching_discs)
    segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes, pixel_size="2um")
    with open_studio(project.images, project.out) as client:
        tab = StudioTab(context, client.url)
        tab.locate("#export").click()
        tab.locate("#split-touching").check()
        tab.locate("[data-format=measurements]").click()
        with tab.page.expect_download(timeout=TIMEOUT_MS) as download:
            tab.page.get_by_role("link", name="measurements-1.csv").click(timeout=TIMEOUT_MS)
        rows = [row for row in read_csv(download.value.path()) if row["image"] == "00.png"]
        tab.page.close()
    assert [row["unit"] for row in rows] == ["um", "um"]
    assert sum(float(row["area"]) for row in rows) == 4 * touching_discs.sum()
