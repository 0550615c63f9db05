"""Stacks and videos in `run`, `apply`, `score`, `suggest` and `Model`."""

import json
import os
import subprocess
import time

import fake_method as fake_method_module
import numpy as np
import pytest
from stack_files import CLASSES, keep_slices, make_image_volume, make_label_volume, write_stack, write_video
from synthetic_data import read_image, read_masks, save_image

import segsprout
from segsprout import SegsproutError
from segsprout.core.classes import ClassTable
from segsprout.imaging.sources import FileImage, ImageSettings
from segsprout.storage.annotation_store import AnnotationRecord, AnnotationStore, encode_label_png
from segsprout.storage.image_identity import ImageIdentityChecker

pytestmark = pytest.mark.usefixtures("fake_method")
SLICE_COUNT = 12
LABELS = make_label_volume(SLICE_COUNT)


@pytest.fixture
def stack(tmp_path):
    return write_stack(tmp_path / "images/a.tif", make_image_volume(SLICE_COUNT))


@pytest.fixture
def options(tmp_path):
    return {"masks": write_stack(tmp_path / "masks/a.tif", keep_slices(LABELS, 3, 10)).parent, "classes": CLASSES}


def read_volume(output_path):
    return np.array(list(read_masks(output_path / "masks").values()))


def write_studio_mask(output_path, image, label_map):
    """Store an accepted mask, and the record of its image, as the studio does."""
    store = AnnotationStore(output_path)
    store.create_directory()
    store.write_classes(ClassTable(tuple(CLASSES)))
    record = AnnotationRecord(mask=encode_label_png(label_map))
    store.write_record(image.name, record)
    store.verify_image_identity(ImageIdentityChecker(output_path, [image]), image, record)


def test_labels_on_two_slices_give_a_mask_for_every_slice(stack, options, tmp_path):
    segsprout.run(stack, tmp_path / "out", **options)
    assert list(read_masks(tmp_path / "out/masks"))[-1] == "a.tif/000012.png"
    assert np.array_equal(read_volume(tmp_path / "out"), LABELS)
    assert segsprout.run(stack.parent, tmp_path / "out", **options)["counts"]["reused"] == SLICE_COUNT
    assert set(segsprout.suggest(stack, 10, out=tmp_path / "out")) == {
        f"a.tif/{number:06d}" for number in range(1, 13) if number not in (3, 10)
    }


def test_a_model_predicts_a_stack_as_a_volume_and_a_video_frame_by_frame(stack, options, tmp_path):
    model = segsprout.learn(stack, frame_step=4, **options)
    hyperstack = make_image_volume(SLICE_COUNT).reshape(2, 6, 48, 64)
    path = write_stack(tmp_path / "b.tif", hyperstack, imagej=True, metadata={"axes": "TZYX"})
    assert np.array_equal(model.predict(path), LABELS.reshape(hyperstack.shape))
    assert np.array_equal(model.predict_proba(stack).argmax(axis=-1), LABELS)
    video = write_video(tmp_path / "c.mp4", make_image_volume(SLICE_COUNT), qp=0)
    assert np.array_equal(list(model.predict_batch(video, frame_step=5)), LABELS[::5])
    segsprout.apply(model, video, tmp_path / "out")
    assert np.array_equal(read_volume(tmp_path / "out"), LABELS)


@pytest.mark.parametrize("frame_step", [1, 5])
def test_score_compares_slices_with_a_label_stack(stack, options, tmp_path, frame_step):
    segsprout.apply(segsprout.learn(stack, **options), stack, tmp_path / "out", frame_step=frame_step)
    truth = LABELS.copy()
    truth[5, :12] = 1
    scores = segsprout.score(tmp_path / "out", write_stack(tmp_path / "truth.tif", truth))
    assert scores.pixel_accuracy == pytest.approx(100 - 25 / len(LABELS[::frame_step]), abs=0.01)
    with pytest.raises(SegsproutError, match=r"has 7 slices, but a\.tif has"):
        segsprout.score(tmp_path / "out", write_stack(tmp_path / "truth.tif", truth[:7]))


@pytest.mark.parametrize("path", ["volume", "volume/a.tif"])
def test_score_reads_every_slice_of_a_label_volume(tmp_path, path):
    prediction = LABELS.copy()
    prediction[-1] = 0
    write_stack(tmp_path / "volume/a.tif", prediction)
    scores = segsprout.score(tmp_path / path, write_stack(tmp_path / "truth.tif", LABELS), classes=CLASSES)
    assert (scores.images, scores.warnings) == (SLICE_COUNT, ())
    assert scores.pixel_accuracy == pytest.approx(100 * np.mean(prediction == LABELS))


def test_slices_that_were_saved_as_channels_are_named_as_the_cause(options, tmp_path):
    path = write_stack(tmp_path / "a.tif", make_image_volume(SLICE_COUNT), imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(SegsproutError, match="declares its 12 planes to be the channels"):
        segsprout.run(path, tmp_path / "out", **options)


def test_a_truncated_video_is_skipped_with_its_cause(stack, options, tmp_path):
    video = write_video(stack.parent / "b.mp4", make_image_volume(SLICE_COUNT))
    video.write_bytes(video.read_bytes()[:-300])
    summary = segsprout.run(stack.parent, tmp_path / "out", **options)
    assert summary["counts"]["masks"] == SLICE_COUNT
    assert "the video is truncated" in json.dumps(summary["skipped"])


def test_frame_step_keeps_frames_with_stored_annotations(stack, options, tmp_path):
    out = tmp_path / "out"
    segsprout.run(stack, out, **options)
    save_image(out / "masks/a.tif/000005.png", 1 - LABELS[4])
    write_studio_mask(out, segsprout.check(stack).pictures[7], LABELS[7])
    summary = segsprout.run(stack, out, frame_step=6, **options)
    assert [int(name[-10:-4]) for name in read_masks(out / "masks")] == [1, 3, 5, 7, 8, 10]
    assert summary["counts"]["edited"] == 1


def test_a_killed_run_resumes_within_a_stack(tmp_path, fake_method):
    stack = write_stack(tmp_path / "a.tif", make_image_volume(40))
    masks = write_stack(tmp_path / "b.tif", keep_slices(make_label_volume(40), 1))
    out = tmp_path / "out"
    command = [*fake_method_module.COMMAND, "run", stack, "--masks", masks, "--out", out, "--workers", "1"]
    with subprocess.Popen(command, env={**os.environ, "FAKE_METHOD_DELAY": "0.1"}) as process:
        while not (out / "masks/a.tif/000006.png").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not (out / "summary.json").exists()
    fake_method.pop_calls()
    segsprout.run(stack, out, masks=masks)
    assert not {"learn", "predict a.tif/000002", "predict a.tif/000004"} & set(fake_method.pop_calls())
    assert np.array_equal(read_volume(out), make_label_volume(40))


def convert_to_former_release(output_path):
    """Store the default page as releases without stacks did."""
    summary = json.loads((output_path / "summary.json").read_text())
    del summary["image_settings"]["frame_step"]
    (output_path / "summary.json").write_text(json.dumps(summary))


def test_results_for_the_first_page_still_export_and_keep_their_input_labels(stack, tmp_path):
    out = tmp_path / "out"
    save_image(tmp_path / "masks/a.png", LABELS[0])
    segsprout.run(stack.parent, out, masks=tmp_path / "masks", page=1)
    convert_to_former_release(out)
    segsprout.export(out, "voc", tmp_path / "voc")
    assert np.array_equal(read_image(tmp_path / "voc/SegmentationClass/a.png"), LABELS[0])
    for _ in range(2):
        segsprout.run(stack.parent, out, masks=tmp_path / "masks")
        assert np.array_equal(read_volume(out), LABELS)
    assert not list(out.glob("kept/**/*.png"))


@pytest.mark.parametrize("page", [1, 4])
def test_an_edited_mask_of_a_page_moves_to_its_slice(stack, tmp_path, page):
    out = tmp_path / "out"
    segsprout.run(stack, out, masks=LABELS[page - 1], page=page, classes=CLASSES)
    edited = LABELS[page - 1].copy()
    edited[0] = 1
    save_image(out / "masks/a.png", edited)
    assert f"a.tif/{page:06d}" not in segsprout.suggest(stack, SLICE_COUNT - 1, out=out, classes=CLASSES)
    assert segsprout.run(stack, out, classes=CLASSES)["counts"]["edited"] == 1
    assert np.array_equal(read_volume(out), [*LABELS[: page - 1], edited, *LABELS[page:]])


@pytest.mark.parametrize("page", [1, 4])
def test_studio_labels_of_a_page_move_to_its_slice(stack, tmp_path, page):
    out = tmp_path / "out"
    write_studio_mask(out, FileImage("a.tif", stack, ImageSettings(page=page)), LABELS[page - 1])
    [record] = AnnotationStore(out).records.values()
    segsprout.run(stack, out)
    assert AnnotationStore(out).records == {f"a.tif/{page:06d}": record}
    assert np.array_equal(read_volume(out), LABELS)


def test_labels_of_a_replaced_file_do_not_move(stack, tmp_path):
    out = tmp_path / "out"
    write_studio_mask(out, FileImage("a.tif", stack), LABELS[0])
    write_stack(stack, make_image_volume(SLICE_COUNT)[::-1], compression="zlib")
    with pytest.raises(SegsproutError, match="was made for another image"):
        segsprout.run(stack, out)
    assert list(AnnotationStore(out).records) == ["a.tif"]
