"""Every release opens the models, output directories and studio labels of every format version so far."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
from synthetic_data import read_image

import segsprout
from segsprout.jobs.display import Display
from segsprout.storage.annotation_store import AnnotationStore
from segsprout.storage.checkpoint import FORMAT_VERSION
from segsprout.storage.locking import lock_output_directory

FIXTURES = [Path(__file__).with_name(f"version{number}") for number in range(1, FORMAT_VERSION + 1)]
RUN_NAMES = ["sprout", "sprout-balanced", "sprout-tags", "sgp", "feaboost", "studio"]

pytestmark = pytest.mark.parametrize("fixtures", FIXTURES, ids=lambda path: path.name)


@pytest.fixture
def stored_project(fixtures, tmp_path):
    return synthetic_data.Project(shutil.copytree(fixtures, tmp_path / fixtures.name))


def is_subset(expected, actual):
    """Return whether the JSON value `actual` has every key of `expected`, at any depth, with the same value."""
    if isinstance(expected, dict):
        return all(key in actual and is_subset(value, actual[key]) for key, value in expected.items())
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_subset, expected, actual))
    return expected == actual


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_model_predicts_its_masks(fixtures, name):
    model = segsprout.load(fixtures / name / "model")
    # The studio's image 04 has tags, which `predict` would not see.
    image_name = "03.png" if name == "studio" else "04.png"
    expected = read_image(fixtures / name / "masks" / image_name)
    assert model.classes.names == synthetic_data.CLASSES
    assert len(np.unique(expected)) > 1
    # The backbone rounds differently on different processors.
    assert np.mean(model.predict(fixtures / "photos" / image_name) == expected) > 0.9


def test_stored_student_predicts_its_masks(fixtures):
    if not (fixtures / "student").exists():
        pytest.skip("This format version has no student.")
    expected = read_image(fixtures / "student/masks/04.png")
    assert len(np.unique(expected)) > 1
    assert np.mean(segsprout.load(fixtures / "student/model").predict(fixtures / "photos/04.png") == expected) > 0.99


@pytest.mark.parametrize("name", [*RUN_NAMES, "sprout-bands"])
def test_loading_uses_every_stored_key(fixtures, name):
    """A key that loading ignored, such as an optional classifier's, would be missing when the state is written back."""
    if not (fixtures / name).exists():
        pytest.skip("This format version has no pixel classifier.")
    state_dict = segsprout.load(fixtures / name / "model").predictor.get_state_dict()
    stored_values = json.loads((fixtures / name / "model/model.json").read_text())["state"]
    # Format versions 2 and 3 stored these hyperparameters, which no prediction used.
    for path in ("refit_step_multiplier", "self_training.region_count", "self_training.spreading_alpha"):
        stored_values.get("config", {}).pop(path, None)
    assert is_subset(stored_values, json.loads(json.dumps(state_dict.values)))
    with np.load(next((fixtures / name / "model").glob("arrays-*.npz"))) as stored_arrays:
        assert state_dict.arrays.keys() == set(stored_arrays)
        for key, array in state_dict.arrays.items():
            assert np.array_equal(array, stored_arrays[key]), key


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_manifest_has_its_validation_results_and_records(stored_project, name):
    with lock_output_directory(stored_project.directory / name, Display()) as output:
        assert output.manifest.get_class_table().names == synthetic_data.CLASSES
        assert output.manifest.get_validation().results
        assert len(list(output.manifest.iter_records())) == 6


def test_stored_output_directory_is_exported_and_resumed(stored_project, tmp_path, fake_method):
    out = stored_project.directory / "sprout"
    segsprout.export(out, "voc", tmp_path / "voc", images=stored_project.images)
    assert segsprout.score(out, tmp_path / "voc").mean_iou == 100
    edited_mask = read_image(out / "masks/05.png")
    edited_mask[:3] = 2
    synthetic_data.save_image(out / "masks/05.png", edited_mask)
    summary = segsprout.run(stored_project.images, out, masks=stored_project.masks, classes=stored_project.classes)
    assert (summary["counts"]["masks"], summary["counts"]["edited"]) == (6, 1)
    assert np.array_equal(read_image(out / "masks/05.png"), edited_mask)
    assert not (out / "kept").exists()


def test_stored_studio_labels_are_trained_on(stored_project, fixtures):
    out = stored_project.directory / "studio"
    store = AnnotationStore(out)
    assert store.classes.names == synthetic_data.CLASSES
    assert store.records["02.png"].tags == {1}

    counts = segsprout.run(stored_project.images, out)["counts"]
    stored_counts = json.loads((fixtures / "studio/summary.json").read_text())["counts"]
    for key in ("edited", "with_masks", "with_strokes", "with_tags"):
        assert counts[key] == stored_counts[key] > 0
    scribbles = read_image(fixtures / "studio/studio/strokes/00.png.png")
    assert np.array_equal(read_image(out / "masks/00.png")[scribbles < 255], scribbles[scribbles < 255])
    assert np.array_equal(read_image(out / "masks/01.png"), read_image(fixtures / "studio/studio/masks/01.png.png"))
    assert np.array_equal(read_image(out / "masks/05.png"), read_image(fixtures / "studio/masks/05.png"))


def test_stored_identity_records_detect_a_replaced_image(stored_project, fake_method):
    synthetic_data.save_image(stored_project.images / "00.png", synthetic_data.make_scene(41, (30, 40))[0])
    with pytest.raises(segsprout.SegsproutError, match="another image"):
        segsprout.run(stored_project.images, stored_project.directory / "studio")
