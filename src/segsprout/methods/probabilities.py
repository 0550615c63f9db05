"""Operations on class probabilities: agreement with a label map, decision thresholds, and the size limit."""

from collections.abc import Mapping

import numpy as np

from segsprout.core.annotations import find_class_ids
from segsprout.core.arrays import Array, Mask
from segsprout.core.errors import SegsproutError

MAX_PROBABILITY_VALUES = 500_000_000
"""The largest number of pixels times classes that is held as one float32 array, which then takes 2 GB."""


def validate_probability_size(image_name: str, pixel_count: int, class_count: int) -> None:
    """Raise `SegsproutError` if the probabilities of `pixel_count` pixels exceed `MAX_PROBABILITY_VALUES`."""
    if pixel_count * class_count > MAX_PROBABILITY_VALUES:
        raise SegsproutError(
            f"The probabilities of image {image_name} need {pixel_count:,} pixels times {class_count:,} classes, and "
            f"the limit is {MAX_PROBABILITY_VALUES:,} values. Split it into images of at most "
            f"{MAX_PROBABILITY_VALUES // class_count:,} pixels."
        )


def assign_one_hot(probabilities: Array, label_map: Mask) -> None:
    """Give each labeled pixel of the (H, W) `label_map` probability 1 for its class, in (H, W, C) `probabilities`."""
    class_count = probabilities.shape[-1]
    np.copyto(probabilities, 0, where=(label_map < class_count)[..., None])
    for class_id in find_class_ids(label_map):
        if class_id < class_count:
            np.copyto(probabilities[..., class_id], 1, where=label_map == class_id)


def align_argmax(probabilities: Array, class_ids: Array, where: Array | bool = True) -> None:
    """Modify (..., C) float32 `probabilities` so that their argmax is `class_ids`, at the positions in `where`.

    Where another class is the most probable, the two swap their probabilities. A tie is broken by one unit in the last
    place.
    """
    positions = np.nonzero((_find_argmax(probabilities) != class_ids) & where)
    rows = probabilities[positions]
    row_indices = np.arange(len(rows))
    expected_ids = class_ids[positions]
    maxima = rows.max(axis=-1)
    rows[row_indices, rows.argmax(axis=-1)] = rows[row_indices, expected_ids]
    is_tied = rows.max(axis=-1) == maxima
    rows[row_indices, expected_ids] = np.where(is_tied, np.nextafter(maxima, np.float32(1)), maxima)
    probabilities[positions] = rows


def apply_thresholds(probabilities: Array, thresholds: Mapping[int, float]) -> Array:
    """Return the (...) class ids that `thresholds`, by class id, select from (..., C) float32 `probabilities`.

    Of the classes that reach their threshold, the one that exceeds it by the largest margin is selected. If none does,
    the most probable class without a threshold is.
    """
    scores = probabilities.copy() if thresholds else probabilities
    for class_id, threshold in thresholds.items():
        margins = probabilities[..., class_id] - np.float32(threshold)
        # The other classes score from 0 to 1, so this one is either above or below all of them.
        scores[..., class_id] = np.where(margins >= 0, margins + 2, margins)
    return _find_argmax(scores)


def _find_argmax(values: Array) -> Array:
    """Return `values.argmax(axis=-1)` of (..., C) float32 `values`. NumPy's is slow for a short last axis."""
    from segsprout.core.array_kernels import find_row_argmax

    indices = np.empty(values.shape[:-1], np.int32)
    find_row_argmax(np.ascontiguousarray(values).reshape(-1, values.shape[-1]), indices.reshape(-1))
    return indices
