"""Annotation edits through the HTTP API: strokes, accepted masks, undo and conflicts."""

import io
import os

import numpy as np
import pytest
import tifffile
from PIL import Image
from studios import HttpError, open_studio, read_all_files, scribble_each_class
from synthetic_data import make_scene, read_image, read_masks, save_image

from segsprout.storage.mask_png import is_marked_as_prediction
from segsprout.studio.session import compute_key


def test_stroke_is_on_disk_when_the_response_arrives(client, project):
    client.paint_stroke("00.png", 2, (10.5, 20.5), (30.5, 20.5), width=1)
    expected = np.full((48, 64), 255)
    expected[20, 10:31] = 2
    assert np.array_equal(read_image(project.out / "studio/strokes/00.png.png"), expected)
    assert np.array_equal(client.get_scribbles("00.png"), expected)


def test_erase_undo_and_redo_update_the_file(client, project):
    path = project.out / "studio/strokes/00.png.png"
    client.paint_stroke("00.png", 1, (10, 20), (30, 20))
    before_erasing = read_image(path)
    client.paint_stroke("00.png", None, (20, 0), (20, 47), width=1)
    changed_columns = np.flatnonzero((read_image(path) != before_erasing).any(axis=0))
    assert changed_columns.tolist() == [20]
    assert client.submit_edit("00.png", "undo")["redoCount"] == 1
    assert np.array_equal(read_image(path), before_erasing)
    client.submit_edit("00.png", "undo")
    assert not path.exists()
    client.submit_edit("00.png", "redo")
    assert np.array_equal(read_image(path), before_erasing)
    assert client.paint_stroke("00.png", None, (20, 20), width=99)["redoCount"] == 0
    assert not path.exists()


def test_edit_of_an_outdated_revision_is_a_conflict(client, project):
    path = project.out / "studio/strokes/00.png.png"
    first_revision = client.get_image_state("00.png")["revision"]
    second_revision = client.paint_stroke("00.png", 1, (5, 5))["revision"]
    with pytest.raises(HttpError, match="409"):
        client.paint_stroke("00.png", 2, (5, 5), revision=first_revision)
    save_image(path, np.zeros((48, 64), np.uint8))
    with pytest.raises(HttpError, match="409"):
        client.paint_stroke("00.png", 2, (5, 5), revision=second_revision)
    assert not read_image(path).any()


@pytest.mark.parametrize("edit_kind", ["undo", "redo"])
@pytest.mark.parametrize("changed_file", ["strokes/00.png.png", "masks/00.png.png", "tags.csv"])
def test_undo_and_redo_do_not_overwrite_external_changes(client, project, changed_file, edit_kind):
    client.paint_stroke("00.png", 1, (5, 5))
    client.paint_stroke("00.png", 2, (25, 25))
    client.submit_edit("00.png", "undo")
    if changed_file == "tags.csv":
        (project.out / "studio/tags.csv").write_text("image,tags\n00.png,disc\n")
    else:
        save_image(project.out / "studio" / changed_file, make_scene(0)[1])
    files_before = read_all_files(project.out / "studio")
    client.submit_edit("00.png", edit_kind)
    assert read_all_files(project.out / "studio") == files_before


def test_edit_that_is_sent_twice_is_applied_once(client):
    client.paint_stroke("00.png", 1, (5, 5))
    client.paint_stroke("00.png", 1, (25, 25))
    for _ in range(2):
        assert client.submit_edit("00.png", "undo", id="repeated")["undoCount"] == 1


@pytest.mark.parametrize(
    "invalid_fields",
    [{"class": 3}, {"class": -1}, {"class": "1"}, {"points": []}, {"points": [[1]]}, {"points": [[1e99, 1]]}],
)
def test_invalid_stroke_is_rejected_and_writes_nothing(client, project, invalid_fields):
    with pytest.raises(HttpError, match="400"):
        client.submit_edit("00.png", "paint", **{"class": 1, "points": [[1, 1]], "width": 3, **invalid_fields})
    assert not (project.out / "studio/strokes").exists()


def test_failed_write_is_reported_as_an_error(client, project):
    (project.out / "studio/strokes").write_text("a file instead of a directory")
    with pytest.raises(HttpError, match=r"500.*cannot be accessed"):
        client.paint_stroke("00.png", 1, (5, 5))


def test_accept_stores_the_displayed_prediction_even_after_retraining(client, project):
    with pytest.raises(HttpError, match="Check it again"):
        client.accept_prediction("01.png")
    scribble_each_class(client)
    client.wait_for_model()
    displayed_mask, metadata = client.get_label_map("01.png", "prediction")
    with pytest.raises(HttpError, match="Check it again"):
        client.submit_edit("02.png", "accept", prediction=metadata["id"])

    client.submit_edit("00.png", "undo")
    client.wait_until(lambda status: status["model"]["generation"] > metadata["generation"])
    assert not np.array_equal(client.get_predicted_mask("01.png"), displayed_mask)
    assert client.submit_edit("01.png", "accept", prediction=metadata["id"])["hasAcceptedMask"]
    assert np.array_equal(read_image(project.out / "studio/masks/01.png.png"), displayed_mask)

    assert not client.submit_edit("01.png", "reopen")["hasAcceptedMask"]
    assert not read_masks(project.out / "studio/masks")


def test_large_image_is_previewed_downscaled_and_annotated_at_full_resolution(project, fake_method):
    image, ground_truth = make_scene(0, (1100, 1500))
    save_image(project.images / "large.jpg", image)
    with open_studio(project.images, project.out) as client:
        client.add_classes("background", "disc", "bar")
        scribble_each_class(client, "large.jpg", ground_truth, width=70)
        client.paint_stroke("large.jpg", 1, (7, 0), (7, 99), width=1)
        assert client.get_predicted_mask("large.jpg").size < 1.1e6
        assert client.get_scribbles("large.jpg", window="10,5,4,5").tolist() == [[255, 255, 1, 255, 255]] * 4
        crop_jpeg = client.call_api("GET", f"images/{compute_key('large.jpg')}/preview?window=10,5,40,50").content
        assert Image.open(io.BytesIO(crop_jpeg)).size == (50, 40)
        with pytest.raises(HttpError, match="not inside"):
            client.get_scribbles("large.jpg", window="1090,0,20,20")
        client.accept_prediction("large.jpg")
    mask = read_image(project.out / "studio/masks/large.jpg.png")
    assert (mask == ground_truth).mean() > 0.95
    assert (mask[:100, 7] == 1).all()


def test_unusual_file_names_and_corrupt_images_are_tolerated(project, fake_method):
    names = ["sub directory/é 100%#?.png", os.fsdecode(b"\xff.png")]
    for name in names:
        save_image(project.images / name, make_scene(0)[0])
    (project.images / "corrupt.jpg").write_bytes(b"not an image")
    with open_studio(project.images, project.out) as client:
        client.add_classes("background", "disc", "bar")
        for name in names:
            scribble_each_class(client, name)
            assert client.set_tag(name, 1)["name"] == name
        with pytest.raises(HttpError, match="cannot be read"):
            client.get_image_state("corrupt.jpg")
        job = client.run_job()
        assert job["title"] == "10 masks ready", job["messages"]


def test_prediction_with_nodata_can_be_accepted(project, fake_method):
    tags = [("GDAL_NODATA", "s", 0, "0", True)]
    image = make_scene(9)[0]
    image[:8] = 0
    tifffile.imwrite(project.images / "collar.tif", image, photometric="rgb", extratags=tags)
    with open_studio(project.images, project.out, classes=project.classes) as client:
        scribble_each_class(client)
        client.wait_for_model()
        client.accept_prediction("collar.tif")
    accepted_mask = read_image(project.out / "studio/masks/collar.tif.png")
    assert (accepted_mask[:8] == 255).all()
    assert accepted_mask[8:].max() < 3
    assert is_marked_as_prediction(project.out / "studio/masks/collar.tif.png")
