"""Files in the output directory's `masks/` that are edited in another program."""

from unittest.mock import Mock

import numpy as np
import pytest
from studios import HttpError, open_studio, scribble_each_class
from synthetic_data import make_scene, save_image

import segsprout
from segsprout.studio import edited_mask_scanner
from segsprout.studio.session import compute_key


def test_edited_mask_is_flagged_in_the_image_state(project, studio_directory):
    segsprout.run(project.images, project.out)
    save_image(project.out / "masks/06.png", np.zeros((48, 64), np.uint8))
    with open_studio(project.images, project.out) as client:
        assert not client.get_image_state("05.png")["hasEditedMask"]
        assert client.get_image_state("06.png")["hasEditedMask"]


def test_edited_mask_is_remapped_from_run_ids_and_used_for_training(project, studio_directory):
    classes = ["sky", "bar", "ground", "=disc; red"]
    segsprout.run(project.images, project.out, classes=classes)
    ground_truth = make_scene(6)[1]
    run_ids = np.array([2, 0, 1], np.uint8)
    studio_ids = np.array([0, 3, 2])
    save_image(project.out / "masks/06.png", run_ids[ground_truth])
    (studio_directory / "strokes/00.png.png").unlink()
    (studio_directory / "masks/01.png.png").unlink()
    with open_studio(project.images, project.out, classes=classes) as client:
        assert np.array_equal(client.get_predicted_mask("06.png"), studio_ids[ground_truth])
        assert compute_key("06.png") in client.get_list_keys("labeled")
        client.wait_for_model()
        assert 3 in client.get_predicted_mask("04.png")


def test_edited_mask_is_tracked_through_errors_changes_and_deletion(client, project, monkeypatch):
    scribble_each_class(client)
    client.run_job()
    path = project.out / "masks/06.png"
    save_image(path, np.full((48, 64), 3, np.uint8))
    client.get_image_state("06.png")
    assert "holds the value 3" in client.get_status()["model"]["errorMessage"]

    client.add_classes("sky")
    client.wait_until(lambda status: not status["model"]["errorMessage"])
    assert (client.get_predicted_mask("06.png") == 3).all()
    with pytest.raises(HttpError, match=r"used in 06\.png"):
        client.remove_class(3, "sky")

    save_image(path, np.ones((48, 64), np.uint8))
    assert client.get_image_state("06.png")["hasEditedMask"]
    assert (client.get_predicted_mask("06.png") == 1).all()

    path.unlink()
    assert not client.get_image_state("06.png")["hasEditedMask"]

    # While no file changes, strokes must not cause another scan of the directory.
    scan_spy = Mock(wraps=edited_mask_scanner.synchronize_masks)
    monkeypatch.setattr(edited_mask_scanner, "synchronize_masks", scan_spy)
    client.paint_stroke("06.png", 1, (5, 5))
    client.paint_stroke("05.png", 1, (5, 5))
    scan_spy.assert_not_called()


def test_invalid_edited_mask_does_not_affect_others_and_its_error_clears_on_deletion(project, studio_directory):
    segsprout.run(project.images, project.out)
    save_image(project.out / "masks/05.png", np.zeros((5, 5), np.uint8))
    save_image(project.out / "masks/06.png", np.ones((48, 64), np.uint8))
    with open_studio(project.images, project.out) as client:
        assert "05.png was edited, and is 5×5" in client.get_status()["model"]["errorMessage"]
        assert (client.get_predicted_mask("06.png") == 1).all()
        client.wait_for_model()
        (project.out / "masks/05.png").unlink()
        assert not client.get_status()["model"]["errorMessage"]


@pytest.mark.parametrize("is_last_class_removed", [True, False])
def test_old_mask_is_not_read_with_the_id_of_a_removed_class(client, project, is_last_class_removed):
    scribble_each_class(client)
    client.run_job()
    # In both cases the class table looks as if one class had only been renamed.
    if is_last_class_removed:
        client.remove_class(2, "bar", deleteLabels=True)
        client.add_classes("sky")
        class_id, class_name = 2, "bar"
    else:
        client.remove_class(1, "disc", deleteLabels=True)
        client.rename_class(1, "bar", "sky")
        class_id, class_name = 1, "disc"
    path = project.out / "masks/06.png"
    save_image(path, np.full((48, 64), class_id, np.uint8))
    client.get_image_state("06.png")
    expected_message = f"06.png was edited while '{class_name}' had id {class_id}"
    assert expected_message in client.get_status()["model"]["errorMessage"]
    assert expected_message in client.run_job()["messages"][0]

    path.unlink()
    assert client.run_job()["state"] == "done"
    save_image(path, np.full((48, 64), class_id, np.uint8))
    client.rename_class(class_id, "sky", "sea")
    assert client.get_image_state("06.png")["hasEditedMask"]
    assert not client.get_status()["model"]["errorMessage"]
    assert (client.get_predicted_mask("06.png") == class_id).all()
