"""The evaluation outputs of whole runs: summary.json, the terminal summary, the CSV rankings and report.html."""

import json
import re
import shutil

import numpy as np
import pytest
from chromium import launch_chromium
from synthetic_data import make_project, make_scene, make_scribbles, read_image, render_image, save_image

import segsprout
from segsprout.evaluation.text_report import format_summary
from segsprout.formats import read_csv
from segsprout.imaging.colormap import make_class_colors

EMPTY_ESTIMATE = {"pixel_accuracy": None, "class_accuracy": None, "mean_iou": None}


def run_project(project, annotation_kinds=("masks",), **options):
    """Run on the project's annotations of these kinds, and return the summary."""
    paths = {"masks": project.masks, "scribbles": project.scribbles, "tags": project.tags}
    annotation_options = {kind: paths[kind] for kind in annotation_kinds}
    return segsprout.run(
        project.images, project.out, workers=1, classes=project.classes, **annotation_options, **options
    )


def read_ranked_names(project, file_name="review.csv"):
    return [row["image"] for row in read_csv(project.out / file_name)]


def read_report(project):
    return (project.out / "report.html").read_text()


def test_the_estimate_matches_the_ground_truth_and_is_printed(tmp_path, fake_method, monkeypatch):
    # A constant edge density makes every novelty 0.
    monkeypatch.setattr("fake_method.compute_edge_density", lambda colors: 0.0)
    project = make_project(tmp_path, images=20, masks=8, shape=(150, 200))
    summary = run_project(project)
    true_metrics = segsprout.score(project.out, project.truth)
    for metric_name, value in summary["estimate"].items():
        low, high = summary["estimate_interval"][metric_name]
        expected = getattr(true_metrics, metric_name)
        assert low < expected < high
        assert value == pytest.approx(expected, abs=2)
    text = "\n".join(format_summary(summary))
    assert re.search(r"cross-validation on 8 masks.*\n  Mean IoU +\d+\.\d% \(\d+ to \d+\)", text)
    weakest_name = min(summary["review"]["classes"], key=lambda row: row["iou"]["value"])["name"]
    assert text.splitlines()[2].startswith(f"  Weakest class IoU ({weakest_name}) ")
    panel_titles = re.findall(r'class="muted">Expected (.*?)</span>', read_report(project))
    assert panel_titles == ["mean IoU", f"weakest class IoU ({weakest_name})", "class accuracy", "pixel accuracy"]
    assert re.search(r"\n  disc +\d+\.\d% \(\d+ to \d+\) +\d+\.\d% \(", text)


def test_the_classes_that_the_means_exclude_are_listed(project, fake_method):
    assert "exclude" not in "".join(format_summary(run_project(project)))
    project.classes.write_text("background\ndisc\nbar\nsun\n")
    mask = read_image(project.masks / "00.png")
    mask[:4, :4] = 3
    save_image(project.masks / "00.png", mask)
    summary = run_project(project)
    for text in ("".join(format_summary(summary)), read_report(project)):
        assert "exclude 1 of the 4 classes, which occur in too few masks: sun." in text
        assert f"mean IoU would be {0.75 * summary['estimate']['mean_iou']:.0f}%" in text


def test_near_duplicates_do_not_inflate_the_estimate(tmp_path, fake_method):
    # The two scenes have different class colors, so only a model that was trained on a scene predicts it correctly.
    class_colors_by_scene = {"a": [(250, 0, 0), (0, 0, 120)], "b": [(0, 60, 200), (200, 200, 0)]}
    project = make_project(tmp_path, images=0)
    mask = np.zeros((48, 64), np.uint8)
    mask[:, 32:] = 1
    for scene_name, class_colors in class_colors_by_scene.items():
        for copy_index in range(5):
            file_name = f"{copy_index}{scene_name}.png"
            save_image(project.images / file_name, np.uint8(class_colors)[mask] + np.uint8(copy_index))
            save_image(project.masks / file_name, mask)
    summary = run_project(project)
    assert summary["review"]["held_out_masks"]["groups"] == 2
    assert summary["estimate"]["pixel_accuracy"] < 10


@pytest.mark.parametrize(("copy_count", "reason"), [(0, "one mask"), (2, "near-duplicates")])
def test_one_distinct_mask_gives_a_reason_instead_of_an_estimate(tmp_path, fake_method, copy_count, reason):
    project = make_project(tmp_path, masks=1)
    for directory in (project.images, project.masks):
        for copy_index in range(copy_count):
            shutil.copy(directory / "00.png", directory / f"copy{copy_index}.png")
    summary = run_project(project)
    assert summary["estimate"] == EMPTY_ESTIMATE
    assert reason in format_summary(summary)[0]
    assert reason in read_report(project)
    assert len(read_ranked_names(project)) == 7


def test_scribbles_give_a_scribble_accuracy_but_no_estimate(project, fake_method):
    for index in range(2):
        _, mask = make_scene(index)
        save_image(project.scribbles / f"{index:02}.png", make_scribbles(mask))
    summary = run_project(project, ["scribbles"])
    assert summary["estimate"] == EMPTY_ESTIMATE
    assert summary["review"]["held_out_strokes"]["pixel_accuracy"]["value"] == 100
    assert "scribbles of 4 held-out images" in format_summary(summary)[1]
    assert len(read_ranked_names(project)) == 8


@pytest.mark.parametrize(("odd_image_tag", "has_tag_metrics"), [("disc", False), ("bar", True)])
def test_tag_metrics_need_images_with_different_tags(project, fake_method, odd_image_tag, has_tag_metrics):
    tags = {f"{index:02}.png": [odd_image_tag if index % 2 else "disc"] for index in range(8)}
    summary = segsprout.run(project.images, project.out, masks=project.masks, tags=tags, classes=project.classes)
    assert bool(summary["review"]["held_out_tags"]) == has_tag_metrics


def test_applying_a_model_gives_a_ranking_but_no_estimate(project, fake_method):
    run_project(project)
    output_directory = project.directory / "applied"
    summary = segsprout.apply(project.out / "model", project.images, output_directory)
    assert summary["estimate"] == EMPTY_ESTIMATE
    assert len(read_csv(output_directory / "review.csv")) == 8


def test_the_ranking_has_only_predicted_masks_and_starts_with_the_outlier(project, fake_method):
    stripes = np.tile(np.uint8([0, 1])[:, None], (32, 64))
    save_image(project.images / "outlier.png", render_image(stripes))
    assert run_project(project)["review"]["images_unlike_the_labelled"] >= 1
    rows = read_csv(project.out / "review.csv")
    assert list(rows[0])[:2] == ["image", "doubt"]
    first_name, *other_names = read_ranked_names(project)
    assert first_name == "outlier.png"
    assert sorted(other_names) == [f"{index:02}.png" for index in range(3, 8)]
    assert (np.diff([float(row["doubt"]) for row in rows]) <= 0).all()


def test_wrong_masks_are_reported_as_label_errors_and_left_unchanged(tmp_path, fake_method):
    project = make_project(tmp_path, images=20, masks=20)
    _, true_mask = make_scene(4)
    swapped_mask = np.uint8([0, 2, 1])[true_mask]
    save_image(project.masks / "04.png", swapped_mask)
    save_image(project.masks / "09.png", np.zeros_like(swapped_mask))
    summary = run_project(project)
    label_issues = {row["image"]: row for row in summary["review"]["disputed_labels"]}
    assert set(label_issues) == set(read_ranked_names(project, "disputed.csv")[:2]) == {"04.png", "09.png"}
    assert label_issues["09.png"]["drawn"] == "background"
    assert "04.png" in format_summary(summary)[-1]
    assert read_ranked_names(project) == []
    assert np.array_equal(read_image(project.out / "masks/04.png"), swapped_mask)


def test_the_report_embeds_a_bounded_number_of_images(tmp_path, fake_method):
    project = make_project(tmp_path, images=120, shape=(24, 32))
    run_project(project)
    embedded_names = re.findall(r'class="image" alt="(.*?)"', read_report(project))
    ranked_names = read_ranked_names(project)
    assert embedded_names[:36] == ranked_names[:36]
    assert embedded_names[48:] == ["00.png", "01.png", "02.png"]
    assert ranked_names[-1] in embedded_names


@pytest.mark.parametrize(("method", "annotation_kind"), [("sprout", "masks"), ("sgp", "masks"), ("feaboost", "tags")])
def test_every_method_is_cross_validated_on_its_annotation_kind(tmp_path, method, annotation_kind):
    project = make_project(tmp_path, images=6, masks=2)
    summary = run_project(project, [annotation_kind], method=method, quality="fast")
    json.dumps(summary, allow_nan=False)
    if annotation_kind == "tags":
        assert summary["estimate"] == EMPTY_ESTIMATE
        assert "Tag accuracy on 6 held-out images" in format_summary(summary)[1]
    else:
        assert summary["estimate"]["pixel_accuracy"] > 70


def test_the_report_works_offline_in_a_browser_and_escapes_names(project, fake_method):
    class_name = "<img src=x onerror=document.title=1>&amp;"
    image_name = "'><b>.png"
    project.classes.write_text(f"background\n{class_name}\nbar\n")
    project.tags.write_text("image,tags\n05.png,bar\n")
    shutil.copy(project.images / "06.png", project.images / image_name)
    run_project(project, ["masks", "tags"])
    report_url = shutil.copy(project.out / "report.html", project.directory / "standalone.html").as_uri()
    requested_urls = []
    errors = []
    with launch_chromium() as browser:
        page = browser.new_page(offline=True)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.goto(report_url)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.get_by_text(image_name, exact=True).count() == 2
        tag_cells = page.locator("#tag-changes ~ .table-container td")
        assert tag_cells.all_text_contents() == ["05.png", "", "bar", class_name]
        card = page.locator("figure", has=page.get_by_alt_text("07.png"))
        assert sorted(card.locator(".caption").all_text_contents()) == ["background", "bar"]

        page.locator(".legend").get_by_role("button", name="bar").click()
        highlighted_fraction = card.locator("canvas").evaluate(
            "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data"
            ".filter((value, index) => index % 4 == 3 && value == 0).length / canvas.width / canvas.height"
        )
        _, true_mask = make_scene(7)
        assert highlighted_fraction == pytest.approx(np.mean(true_mask == 2), abs=0.02)
        swatch = page.locator(".legend .swatch").nth(2)
        swatch_color = swatch.evaluate("element => getComputedStyle(element).backgroundColor")
        assert swatch_color == "rgb({}, {}, {})".format(*make_class_colors(3)[2])
        page.get_by_title("Show every class").click()
        assert page.locator("canvas").count() == 0
        assert page.title() == "segsprout report"
    assert requested_urls == [report_url]
    assert errors == []
