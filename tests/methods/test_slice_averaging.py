"""Averaging the slices of a z-stack with their neighbors."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import pytest
from stack_files import write_stack

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations
from segsprout.imaging.sources import find_images
from segsprout.methods.base import Prediction
from segsprout.methods.slice_averaging import SliceAveragingPredictor
from segsprout.methods.tiling import TrainingScale

SIDE = 128
INTERIOR = np.s_[16:-16, 16:-16]


@dataclass(frozen=True)
class BrightnessPredictor:
    """Bright pixels are class 1, except that the second slice gets a slight preference for the wrong class."""

    calls: list = field(default_factory=list)

    def predict(self, image, annotations=NO_ANNOTATIONS, with_probabilities=False):
        self.calls.append(image.name)
        values = (image.read()[..., 0] > 128).astype(np.float32)
        if image.name.endswith("2"):
            values = 0.55 - 0.1 * values
        probabilities = np.dstack([1 - values, values]) if with_probabilities else None
        return Prediction((values > 0.5).astype(np.uint8), np.ones((1, 1), np.float32), probabilities=probabilities)


@pytest.fixture
def predictor():
    return SliceAveragingPredictor(BrightnessPredictor(), TrainingScale.from_shapes([(SIDE, SIDE)]), class_count=2)


def make_texture(seed):
    values = np.random.default_rng(seed).integers(0, 256, (10, 10), np.uint8)
    return cv2.resize(values, (SIDE + 32, SIDE + 32), interpolation=cv2.INTER_CUBIC)


def make_drifting_volume(slice_count=3):
    return np.array([make_texture(0)[:SIDE, 4 * index : 4 * index + SIDE] for index in range(slice_count)])


def measure_accuracy(prediction, pixels):
    return np.mean(prediction.mask[INTERIOR] == (pixels[INTERIOR] > 128))


def test_aligned_neighbors_correct_an_uncertain_slice(tmp_path, predictor):
    volume = make_drifting_volume()
    write_stack(tmp_path / "a.tif", volume)
    image = find_images(tmp_path)[1]
    prediction = predictor.predict(image, with_probabilities=True)
    assert measure_accuracy(prediction, volume[1]) > 0.97
    assert np.array_equal(prediction.probabilities.argmax(axis=2), prediction.mask)
    assert np.median(prediction.probabilities.max(axis=2)) == pytest.approx(0.75 * 0.45 + 0.25)
    assert not replace(predictor, thresholds={1: 0.6}).predict(image).mask.any()


@pytest.mark.parametrize("reason", ["unrelated", "time", "annotated"])
def test_other_slices_are_predicted_alone(tmp_path, predictor, reason):
    volume = make_drifting_volume()
    if reason == "unrelated":
        volume = np.array([make_texture(seed)[:SIDE, :SIDE] for seed in (1, 2, 3)])
    write_stack(tmp_path / "a.tif", volume, imagej=True, metadata={"axes": "TYX" if reason == "time" else "ZYX"})
    annotations = ImageAnnotations(tags=frozenset({0, 1})) if reason == "annotated" else NO_ANNOTATIONS
    assert measure_accuracy(predictor.predict(find_images(tmp_path)[1], annotations), volume[1]) == 0
    assert predictor.base_predictor.calls == ["a.tif/000002"]


def test_each_slice_is_predicted_once_and_order_does_not_matter(tmp_path, predictor):
    write_stack(tmp_path / "a.tif", make_drifting_volume(8))
    images = find_images(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        masks = [prediction.mask for prediction in pool.map(predictor.predict, images)]
    assert sorted(predictor.base_predictor.calls) == [image.name for image in images]
    assert np.array_equal(pickle.loads(pickle.dumps(predictor)).predict(images[1]).mask, masks[1])


def test_nodata_stays_in_its_own_slice(tmp_path, predictor):
    volume = make_drifting_volume().astype(np.float32)
    volume[0, 40:44, 40:44] = np.nan
    write_stack(tmp_path / "a.tif", volume)
    first, second = (predictor.predict(image, with_probabilities=True) for image in find_images(tmp_path)[:2])
    assert np.array_equal(first.mask == 255, np.isnan(volume[0]))
    assert np.isfinite(second.probabilities).all()
