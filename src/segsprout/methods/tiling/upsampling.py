"""Converting a method's prediction for a possibly downscaled input to the output size, with decision thresholds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from segsprout.core.arrays import Array
from segsprout.imaging.resize import upsample_label_map
from segsprout.methods.base import Prediction
from segsprout.methods.probabilities import align_argmax, apply_thresholds

_BLOCK_VALUES = 1 << 22
"""The approximate number of probabilities that are processed at once. It bounds the temporary arrays."""


def finalize_prediction(
    prediction: Prediction, shape: tuple[int, int], thresholds: Mapping[int, float], with_probabilities: bool
) -> Prediction:
    """Upsample the mask and the class probabilities to `shape`, and apply `thresholds` at that size.

    `prediction` must have probabilities if `thresholds` or `with_probabilities` is set. The result has them only if
    `with_probabilities` is, so thresholds alone need no array of the full size. The confidence map is left unchanged.
    """
    is_resized = prediction.mask.shape != shape
    argmax_mask = upsample_label_map(prediction.mask, shape) if is_resized else prediction.mask
    source = prediction.probabilities
    if source is None:
        return replace(prediction, mask=argmax_mask)

    height, width = shape
    class_count = source.shape[2]
    mask = np.empty_like(argmax_mask) if thresholds else argmax_mask
    probabilities = np.empty((height, width, class_count), np.float32) if with_probabilities else None
    block_height = max(_BLOCK_VALUES // (width * class_count), 1)
    for top in range(0, height, block_height):
        rows = slice(top, top + block_height)
        if is_resized:
            block = _interpolate_axis(_interpolate_axis(source, 0, height, rows), 1, width, slice(None))
            # The mask's boundaries are smoothed by a vote, and so differ slightly from the bilinear ones.
            align_argmax(block, argmax_mask[rows])
        else:
            block = source[rows]
        if thresholds:
            mask[rows] = apply_thresholds(block, thresholds)
        if probabilities is not None:
            probabilities[rows] = block
    return replace(prediction, mask=mask, probabilities=probabilities)


def _interpolate_axis(values: Array, axis: int, output_length: int, selection: slice) -> Array:
    """Linearly resize `axis` of (H, W, C) float32 `values` to `output_length`, computing only `selection` of it."""
    source_length = values.shape[axis]
    centers = (np.arange(*selection.indices(output_length)) + 0.5) * source_length / output_length - 0.5
    lower_indices, fractions = np.divmod(np.clip(centers, 0, source_length - 1), 1)
    lower = values.take(lower_indices.astype(np.intp), axis)
    result = values.take(lower_indices.astype(np.intp) + 1, axis, mode="clip")
    result -= lower
    # A weight for each class keeps NumPy's inner loop long.
    weights = fractions.astype(np.float32)
    result *= weights.repeat(values.shape[2]).reshape(len(weights), -1) if axis else weights[:, None, None]
    result += lower
    return np.asarray(result)
