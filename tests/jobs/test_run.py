"""What `run` and `apply` write, and what they reuse."""

import json
import os
import shutil

import numpy as np
import pytest
from synthetic_data import CLASSES, Project, make_scene, read_image, read_masks, save_image

import segsprout
from segsprout import SegsproutError
from segsprout.formats import read_csv

pytestmark = pytest.mark.usefixtures("fake_method")


def run_project(project, **options):
    return segsprout.run(project.images, project.out, **{"masks": project.masks, "classes": project.classes, **options})


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_writes_all_outputs_and_modifies_no_input(project):
    inputs = read_all_files(project.directory)
    summary = run_project(project)
    assert {path.name for path in project.out.iterdir()} == {
        ".segsprout",
        "masks",
        "model",
        "areas.csv",
        "classes.txt",
        "review.csv",
        "disputed.csv",
        "tags.csv",
        "summary.json",
        "report.html",
    }
    assert json.loads((project.out / "summary.json").read_text()) == summary
    assert summary["counts"]["masks"] == 8
    assert (project.out / "classes.txt").read_text().split() == list(CLASSES)
    assert segsprout.score(project.out, project.truth).mean_iou > 90
    assert all(path.read_bytes() == content for path, content in inputs.items())


def test_annotated_pixels_override_the_prediction(project):
    mask = read_image(project.masks / "00.png")
    mask[:2, :5] = 1
    mask[-3:] = 255
    save_image(project.masks / "00.png", mask)
    scribbles = read_image(project.scribbles / "03.png")
    scribbles[0, :3] = 2
    save_image(project.scribbles / "03.png", scribbles)
    run_project(project, scribbles=project.scribbles)
    for name, label_map in (("00.png", mask), ("03.png", scribbles)):
        output_mask = read_image(project.out / "masks" / name)
        is_annotated = label_map != 255
        assert np.array_equal(output_mask[is_annotated], label_map[is_annotated])
        assert output_mask.max() < 3


def test_mask_paths_mirror_subdirectories_and_are_unique(project):
    non_unicode_name = os.fsdecode(b"caf\xe9.png")
    for name in ("a/1.jpg", "a/1.png", "b/1.jpg", non_unicode_name):
        save_image(project.images / name, make_scene(1)[0])
    run_project(project)
    expected = {"a/1.jpg.png", "a/1.png.png", "b/1.png", non_unicode_name} | {f"{index:02}.png" for index in range(8)}
    assert set(read_masks(project.out / "masks")) == expected
    assert run_project(project)["counts"]["made"] == 0


def test_unchanged_run_neither_trains_nor_predicts(project, fake_method):
    first = run_project(project)
    fake_method.pop_calls()
    second = run_project(project)
    assert fake_method.pop_calls() == []
    assert second["estimate"] == first["estimate"]


def test_only_new_and_changed_images_are_predicted(project, fake_method):
    run_project(project)
    fake_method.pop_calls()
    save_image(project.images / "new.png", make_scene(20)[0])
    changed_path = project.images / "05.png"
    changed_image, changed_mask = make_scene(21)
    original_stat = changed_path.stat()
    save_image(changed_path, changed_image)
    os.utime(changed_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    (project.images / "06.png").touch()
    run_project(project)
    assert sorted(fake_method.pop_calls()) == ["predict 05.png", "predict new.png"]
    assert np.mean(read_image(project.out / "masks/05.png") == changed_mask) > 0.95


def test_estimated_value_range_is_kept_until_the_labels_change(project):
    for path in project.images.iterdir():
        save_image(path, read_image(path)[..., 0].astype(np.uint16) * 10)
    first_range = run_project(project)["image_settings"]["value_range"]
    for index in range(4):
        save_image(project.images / f"bright{index}.png", np.arange(48 * 64, dtype=np.uint16).reshape(48, 64) * 20)
    summary = run_project(project)
    assert (summary["image_settings"]["value_range"], summary["counts"]["made"]) == (first_range, 4)
    (project.masks / "02.png").unlink()
    assert run_project(project)["image_settings"]["value_range"] != first_range


def test_copied_project_reuses_all_results(project, fake_method, tmp_path):
    run_project(project)
    fake_method.pop_calls()
    copy = Project(shutil.copytree(project.directory, tmp_path / "copy", copy_function=shutil.copy))
    summary = run_project(copy)
    assert fake_method.pop_calls() == []
    assert summary["counts"]["edited"] == 0


def test_changed_labels_replace_every_mask(project):
    run_project(project)
    original_mask = read_image(project.out / "masks/06.png")
    permutation = np.array([0, 2, 1], np.uint8)
    for path in project.masks.iterdir():
        save_image(path, permutation[read_image(path)])
    run_project(project)
    assert np.array_equal(read_image(project.out / "masks/06.png"), permutation[original_mask])


def test_quality_invalidates_masks_but_worker_count_does_not(project):
    run_project(project)
    assert run_project(project, quality="fast")["counts"]["made"] == 8
    assert run_project(project, quality="fast", workers=1)["counts"]["made"] == 0


def test_weights_directory_does_not_invalidate_masks(project, tmp_path):
    run_project(project)
    assert run_project(project, weights=tmp_path)["counts"]["made"] == 0


def test_masks_of_deleted_and_corrupt_images_leave_the_results(project):
    run_project(project)
    (project.images / "06.png").unlink()
    (project.images / "07.png").write_bytes(b"")
    run_project(project)
    assert len(read_masks(project.out / "masks")) == len(read_csv(project.out / "tags.csv")) == 6


@pytest.mark.parametrize("name", ["01.png", "06.png"], ids=["annotated", "unannotated"])
def test_truncated_image_is_skipped_and_reported(project, name):
    path = project.images / name
    path.write_bytes(path.read_bytes()[:900])
    for _ in range(2):
        summary = run_project(project)
        assert [row["image"] for row in summary["skipped"]] == [name]
        assert (summary["counts"]["skipped"], summary["counts"]["masks"]) == (1, 7)
        assert len(read_masks(project.out / "masks")) == 7


def test_output_directory_inside_image_directory_is_not_read_as_images(project):
    for _ in range(2):
        summary = segsprout.run(project.images, project.images / "results", masks=project.masks)
    assert summary["counts"]["images"] == 8


def test_output_directory_inside_label_directory_is_not_read_as_labels(project):
    for _ in range(2):
        summary = segsprout.run(project.images, project.masks / "results", masks=project.masks)
    assert summary["counts"]["with_masks"] == 3


def test_more_than_255_classes_give_16_bit_masks(project):
    masks = {f"{index:02}.png": make_scene(index)[1].astype(np.uint16) * 149 for index in range(3)}
    classes = [f"class {class_id}" for class_id in range(300)]
    run_project(project, masks=masks, classes=classes)
    assert np.unique(read_image(project.out / "masks/04.png")).tolist() == [0, 149, 298]
    assert run_project(project, masks=masks, classes=classes)["counts"]["edited"] == 0


def test_options_accept_numpy_numbers_and_iterators(project):
    summary = run_project(
        project,
        masks=project.masks.glob("*.png"),
        value_range=(np.uint16(0), np.uint16(255)),
        void=np.uint8(255),
        page=np.int64(1),
        workers=np.int64(1),
        bands=np.arange(1, 4),
    )
    assert (summary["label_options"]["void"], len(summary["label_options"]["masks"])) == (255, 3)
    assert list(summary["image_settings"]["value_range"]) == [0, 255]


def test_apply_reproduces_the_masks_of_the_run(project, tmp_path):
    run_project(project)
    segsprout.apply(project.out / "model", project.images, tmp_path / "applied")
    for name in ("03.png", "07.png"):
        assert np.array_equal(read_image(tmp_path / "applied/masks" / name), read_image(project.out / "masks" / name))
    assert segsprout.apply(project.out / "model", project.images, tmp_path / "applied")["counts"]["made"] == 0


def test_apply_with_another_model_leaves_no_stale_mask(project, tmp_path):
    run_project(project)
    segsprout.apply(project.out / "model", project.images, tmp_path / "applied")
    image, mask = make_scene(0)
    other_model = segsprout.learn(image, masks=np.array([1, 0, 2], np.uint8)[mask])
    segsprout.apply(other_model, project.images, tmp_path / "applied")
    assert read_image(tmp_path / "applied/masks/07.png")[0, 0] == 1


def test_apply_does_not_overwrite_a_run(project):
    run_project(project)
    with pytest.raises(SegsproutError, match="another --out"):
        segsprout.apply(project.out / "model", project.images, project.out)


@pytest.mark.parametrize("name_template", ["../a.jpg", "./a.jpg", "b//a.jpg", "", "{image_directory}/a.jpg"])
def test_image_name_cannot_escape_the_output_directory(project, name_template):
    name = name_template.format(image_directory=project.images)
    image, mask = make_scene(0)
    original_files = read_all_files(project.directory)
    with pytest.raises(SegsproutError, match="relative name"):
        segsprout.apply(segsprout.learn(image, masks=mask), {name: image}, project.out)
    assert read_all_files(project.directory) == original_files
