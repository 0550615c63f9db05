"""Neighboring slices in the folds of cross-validation."""

import cv2
import numpy as np
from stack_files import write_stack

from segsprout.core.annotations import DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation.splits import make_folds
from segsprout.imaging.sources import find_images

SIDE = 48


def write_drifting_stack(directory, slice_count, correlation):
    """Write gray textures of which each has the given correlation with the previous one, and return the slices."""
    rng = np.random.default_rng(0)
    textures = [rng.normal(size=(12, 12))]
    for _ in range(slice_count - 1):
        textures.append(correlation * textures[-1] + np.sqrt(1 - correlation**2) * rng.normal(size=(12, 12)))
    volume = [cv2.resize((128 + 50 * texture).clip(0, 255), (SIDE, SIDE)) for texture in textures]
    write_stack(directory / "a.tif", np.array(volume).astype(np.uint8))
    return find_images(directory)


def list_training_numbers(images, *numbers):
    """Return, for each held-out slice among the annotated `numbers`, those that its fold trains on."""
    annotations = ImageAnnotations(mask=lambda: np.eye(SIDE, dtype=np.uint8))
    names = {images[number - 1].name: number for number in numbers}
    labels = DatasetAnnotations(ClassTable(("a", "b")), dict.fromkeys(names, annotations))
    return {
        image.number: [number for name, number in names.items() if name not in fold.excluded_names]
        for fold in make_folds(images, labels, ThreadExecutor())
        for image, _ in fold.validation_images
    }


def test_adjacent_slices_are_never_on_both_sides_however_different(tmp_path):
    images = write_drifting_stack(tmp_path, 10, correlation=0)
    training_numbers = list_training_numbers(images, *range(1, 11))
    assert len(training_numbers) == 10
    assert all(min(abs(number - other) for other in others) >= 2 for number, others in training_numbers.items())


def test_slices_that_are_closer_than_the_unannotated_ones_are_held_out_together(tmp_path):
    images = write_drifting_stack(tmp_path, 200, correlation=0.85)
    assert list_training_numbers(images, 20, 23, 150) == {20: [150], 23: [150], 150: [20, 23]}


def test_evenly_spread_slices_are_independent(tmp_path):
    images = write_drifting_stack(tmp_path, 30, correlation=0.85)
    assert list_training_numbers(images, 6, 14, 21) == {6: [14, 21], 14: [6, 21], 21: [6, 14]}


def test_one_cluster_of_slices_gives_no_estimate_for_a_long_stack(tmp_path):
    images = write_drifting_stack(tmp_path, 200, correlation=0.85)
    assert list_training_numbers(images, 1, 2, 3, 4) == {}
