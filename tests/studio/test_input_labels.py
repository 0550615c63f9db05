"""The studio's annotations combined with input label files."""

import shutil

import numpy as np
import pytest
from studios import HttpError, open_studio, read_all_files, scribble_each_class
from synthetic_data import make_scene, read_image, save_image

import segsprout
from segsprout import SegsproutError


def test_run_merges_input_and_studio_classes_by_name(project, studio_directory):
    files_before = read_all_files(studio_directory)
    input_masks = {"05.png": np.where(make_scene(5)[1] == 1, 0, 2).astype(np.uint8)}
    summary = segsprout.run(project.images, project.out, masks=input_masks, classes=["=disc; red", "sky", "ground"])
    assert summary["classes"] == ["=disc; red", "sky", "ground", "bar"]
    studio_to_run_ids = np.array([2, 0, 3])
    expected_mask = studio_to_run_ids[read_image(studio_directory / "masks/01.png.png")]
    assert np.array_equal(read_image(project.out / "masks/01.png")[1:], expected_mask[1:])
    assert read_all_files(studio_directory) == files_before


@pytest.mark.parametrize(
    ("corrected_class_list", "additional_classes"),
    [("background\ndisc\nbar\n", []), ("background\ndsic\nbar\ndisc\n", ["dsic"])],
)
def test_renamed_input_class_is_an_error_until_the_class_list_is_corrected(
    project, fake_method, corrected_class_list, additional_classes
):
    with open_studio(project.images, project.out, classes=["background", "dsic", "bar"]) as client:
        scribble_each_class(client)
    options = {"masks": project.masks, "classes": project.classes}
    with pytest.raises(SegsproutError, match="studio has dsic, and only the input labels have disc"):
        segsprout.run(project.images, project.out, **options)
    with pytest.raises(SegsproutError, match="has dsic"), open_studio(project.images, project.out, **options):
        pass
    (project.out / "studio/classes.txt").write_text(corrected_class_list)
    summary = segsprout.run(project.images, project.out, **options)
    assert summary["classes"] == ["background", "disc", "bar", *additional_classes]


def test_rename_is_detected_when_it_changes_the_id_or_is_made_in_the_studio(project, fake_method):
    with open_studio(project.images, project.out, classes=project.classes) as client:
        scribble_each_class(client)
    with pytest.raises(SegsproutError, match="studio has disc, and only the input labels have ring"):
        segsprout.run(project.images, project.out, classes=["background", "bar", "ring"])
    with open_studio(project.images, project.out) as client:
        client.rename_class(1, "disc", "circle")
    with pytest.raises(SegsproutError, match="studio has circle, and only the input labels have disc"):
        segsprout.run(project.images, project.out, classes=project.classes)


def test_input_labels_are_shown_and_never_modified(project, fake_method):
    files_before = read_all_files(project.directory)
    options = {"masks": project.masks, "scribbles": project.scribbles, "tags": project.tags, "classes": project.classes}
    with open_studio(project.images, project.out, **options) as client:
        assert np.array_equal(client.get_predicted_mask("00.png"), make_scene(0)[1])
        client.paint_stroke("03.png", 1, (0, 0), (63, 0), width=1)
        scribbles = client.get_scribbles("03.png")
        assert np.array_equal(scribbles[1:], read_image(project.scribbles / "03.png")[1:])
        assert (scribbles[0] == 1).all()
        assert client.set_tag("00.png", 1, is_present=False)["tags"] == [2]
        with pytest.raises(HttpError, match="Change it there"):
            client.rename_class(1, "disc", "ball")
        assert client.run_job()["state"] == "done"
    assert files_before.items() <= read_all_files(project.directory).items()


def test_studio_without_label_options_uses_those_of_the_last_run(project, fake_method):
    segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes)
    for _ in range(2):
        with open_studio(project.images, project.out) as client:
            assert client.get_image_state("00.png")["hasInputMask"]
            client.paint_stroke("05.png", 1, (5, 5))
            assert client.run_job()["state"] == "done"
        assert np.array_equal(read_image(project.out / "masks/00.png"), make_scene(0)[1])
    project.masks.rename(project.directory / "moved")
    with pytest.raises(SegsproutError, match="masks, which no longer exists"), open_studio(project.images, project.out):
        pass
    with open_studio(project.images, project.out, classes=project.out / "classes.txt") as client:
        assert not client.get_image_state("00.png")["hasInputMask"]


def test_copied_project_does_not_use_the_label_files_of_the_original(project, fake_method, tmp_path):
    segsprout.run(project.images, project.out, masks=project.masks)
    copy_directory = shutil.copytree(project.directory, tmp_path / "copy")
    image_directory = copy_directory / project.images.name
    output_directory = copy_directory / project.out.name
    with pytest.raises(SegsproutError, match="moved or copied"), open_studio(image_directory, output_directory):
        pass
    segsprout.run(image_directory, output_directory, masks=copy_directory / "masks")
    with open_studio(image_directory, output_directory) as client:
        assert client.get_image_state("00.png")["hasInputMask"]


def test_removed_input_classes_stay_removed_in_later_runs_and_studios(project, fake_method):
    files_before = read_all_files(project.directory)
    options = {"masks": project.masks, "tags": project.tags, "classes": project.classes}
    ground_truth = make_scene(0)[1]
    with open_studio(project.images, project.out, **options) as client:
        with pytest.raises(HttpError, match="used in your label files"):
            client.remove_class(1, "disc")
        client.add_classes("round")
        client.remove_class(1, "disc", mergeName="round")
        client.rename_class(2, "round", "ball")
        # A new class does not take over the labels of a removed one that had its name.
        client.add_classes("disc")
    summary = segsprout.run(project.images, project.out, **options)
    assert summary["classes"] == ["background", "bar", "ball", "disc"]
    assert np.array_equal(read_image(project.out / "masks/00.png"), np.array([0, 2, 1])[ground_truth])
    with open_studio(project.images, project.out) as client:
        client.remove_class(1, "bar", deleteLabels=True)
        assert client.get_class_names() == ["background", "ball", "disc"]
        assert client.get_image_state("00.png")["tags"] == [1]
        assert client.run_job()["state"] == "done"
    mask = read_image(project.out / "masks/00.png")
    assert np.array_equal(mask[ground_truth < 2], ground_truth[ground_truth < 2])
    assert files_before.items() <= read_all_files(project.directory).items()
    shutil.copy(project.classes, project.out / "classes.txt")
    with pytest.raises(SegsproutError, match="give --classes a copy"):
        segsprout.run(project.images, project.out, masks=project.masks, classes=project.out / "classes.txt")


def test_changed_input_files_are_loaded_and_make_results_and_exports_outdated(project, fake_method):
    with open_studio(project.images, project.out, masks=project.masks, classes=project.classes) as client:

        def wait_for_reason(text):
            return client.wait_until(lambda status: text in status["results"]["outdatedReason"])["results"]

        client.run_job("voc")
        assert client.get_status()["results"]["outdatedReason"] == ""
        assert client.get_status()["results"]["exports"] == [{"name": "voc-1", "isOutdated": False}]
        client.wait_for_model()
        _, prediction = client.get_label_map("06.png", "prediction")
        save_image(project.images / "06.png", make_scene(60)[0])
        assert wait_for_reason("Images were")["exports"] == [{"name": "voc-1", "isOutdated": True}]
        with pytest.raises(HttpError, match="Check it again"):
            client.submit_edit("06.png", "accept", prediction=prediction["id"])
        client.get_predicted_mask("00.png")
        corrected_mask = np.roll(make_scene(0)[1], 3, axis=0)
        save_image(project.masks / "00.png", corrected_mask)
        wait_for_reason("Your label files")
        assert np.array_equal(client.get_predicted_mask("00.png"), corrected_mask)
