"""Separation of touching objects by a watershed of the distance transform, in two or three dimensions.

The markers are the maxima of the distance that a constriction separates from every higher one (Vincent, "Morphological
grayscale reconstruction in image analysis", 1993). The required depth of the constriction is relative to the object's
radius, so no object size has to be given.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import watershed

from segsprout.core.arrays import Array
from segsprout.regions.skeleton import pad_bitmap

MAX_SPLIT_PIXELS = 1 << 24
"""The largest bounding box that is split. The transforms need about 70 bytes for each of its pixels."""
_COMPACTNESS = 1e-3
"""Above 0, scikit-image labels a pixel when it is flooded and not when it is queued, which keeps the cuts straight."""
_MAX_LEVEL_SET_PIXELS = 1 << 16
"""Beyond this many pixels in all level sets, `_has_single_marker` saves no time."""


def iter_touching_objects(
    bitmap: Array, spacing: Sequence[float], max_neck_ratio: float = 0.9, min_neck_depth: float = 0.5
) -> Iterator[tuple[list[int], Array]]:
    """Yield the objects that one connected component consists of, each as its origin in `bitmap` and a bool crop.

    Every pixel goes to exactly one object, and each object is connected. Above `MAX_SPLIT_PIXELS`, nothing is split.

    Args:
        bitmap: (H, W) or (D, H, W) bool, cropped to the component's bounding box.
        spacing: The size of a pixel along each axis.
        max_neck_ratio: A constriction separates two objects if it is at most this fraction of the narrower one's width.
        min_neck_depth: Its radius must also be smaller by this many pixels, because a discrete outline is uneven.
    """
    if bitmap.size > MAX_SPLIT_PIXELS:
        yield [0] * bitmap.ndim, bitmap
        return
    padded = pad_bitmap(bitmap)
    distance = ndimage.distance_transform_edt(padded, np.divide(spacing, max(spacing[-2:]))).astype(np.float32)
    saddle_limits = np.minimum(max_neck_ratio * distance, distance - np.float32(min_neck_depth))
    if _has_single_marker(distance, saddle_limits):
        yield [0] * bitmap.ndim, bitmap
        return
    is_marker = local_maxima(reconstruction(saddle_limits, distance))
    markers, marker_count = ndimage.label(is_marker, np.ones((3,) * bitmap.ndim))
    if marker_count < 2:
        yield [0] * bitmap.ndim, bitmap
        return
    labels = watershed(-distance, markers, connectivity=bitmap.ndim, mask=padded, compactness=_COMPACTNESS)
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        if window is not None:
            yield [axis_slice.start - 1 for axis_slice in window], labels[window] == label


def _has_single_marker(distance: Array, saddle_limits: Array) -> bool:
    """A shortcut for small objects: True if each local maximum is connected to the highest above its saddle limit.

    The reconstruction then has one regional maximum. False means that it has to be computed.
    """
    if distance.size > _MAX_LEVEL_SET_PIXELS:
        return False
    maxima = np.flatnonzero((distance == ndimage.maximum_filter(distance, 3)) & (distance > 0))
    levels, level_indices = np.unique(saddle_limits.take(maxima), return_inverse=True)
    if len(levels) * distance.size > _MAX_LEVEL_SET_PIXELS:
        return False
    # The level sets are labeled in one call, with no connections along the first axis.
    structure = np.zeros((3,) * (distance.ndim + 1), bool)
    structure[1] = True
    labels, _ = ndimage.label(np.less_equal.outer(levels, distance), structure)
    labels = labels.reshape(len(levels), -1)
    return bool((labels[level_indices, maxima] == labels[level_indices, distance.argmax()]).all())
