"""Calibration of a student's removal of small components, so that it counts about as many objects as its teacher."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from segsprout.core.annotations import find_class_ids
from segsprout.core.arrays import Array, Mask
from segsprout.core.executor import Executor
from segsprout.methods.student.predictor import StudentPredictor
from segsprout.methods.student.teaching import LabeledImage
from segsprout.methods.tiling.nodata import unlabel_nodata


def calibrate_component_sizes(
    student: StudentPredictor, images: Sequence[LabeledImage], executor: Executor
) -> StudentPredictor:
    """Return `student` with the `min_component_sizes` that the held-out `images` give, of at most one token."""
    results = executor.map(partial(_measure_image, student), images, "Counting the student's objects")
    teacher_components, student_components = map(np.concatenate, zip(*results, strict=True))
    min_sizes = compute_min_sizes(teacher_components, student_components, len(student.classes))
    return replace(student, min_component_sizes=np.minimum(min_sizes, (2 * student.network.cell_size) ** 2))


def compute_min_sizes(teacher_components: Array, student_components: Array, class_count: int) -> Array:
    """Return, by class id, the size limit that removes the student's surplus of components over the teacher.

    The components are (N, 2) class ids and pixel counts. A class without surplus, or without a component of the teacher
    to compare with, gets 1, which removes nothing.
    """
    min_sizes = np.ones(class_count, np.int64)
    for class_id, teacher_count in zip(*np.unique(teacher_components[:, 0], return_counts=True), strict=True):
        sizes = np.sort(student_components[student_components[:, 0] == class_id, 1])
        if len(sizes) > teacher_count:
            min_sizes[class_id] = min(sizes[-teacher_count - 1] + 1, sizes[-teacher_count])
    return min_sizes


def _measure_image(student: StudentPredictor, item: LabeledImage) -> tuple[Array, Array]:
    class_count = len(student.classes)
    mask = unlabel_nodata(student.predict(item.image).mask, item.label_map < class_count)
    return _list_components(item.label_map, class_count), _list_components(mask, class_count)


def _list_components(label_map: Mask, class_count: int) -> Array:
    """Return the (N, 2) class id and pixel count of each 8-connected component."""
    rows = []
    for class_id in find_class_ids(label_map):
        if class_id < class_count:
            statistics = cv2.connectedComponentsWithStats((label_map == class_id).view(np.uint8))[2]
            rows += [(class_id, size) for size in statistics[1:, cv2.CC_STAT_AREA].tolist()]
    return np.array(rows, np.int64).reshape(-1, 2)
