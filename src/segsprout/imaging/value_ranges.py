"""Robust estimation of each band's value range, for one image and for a dataset.

Ranges are (B, 2) float64 arrays of (low, high). The row of a band without any measurement is NaN.
"""

import math
from collections.abc import Sequence

import numpy as np

from segsprout.core.arrays import Array

_OUTLIER_PERCENT = 0.01
"""Percentage of an image's values at each extreme, such as hot pixels, that its range excludes."""
_MIN_DISTINCT_VALUES = 16
"""A band with fewer distinct values is categorical, so an isolated value in it is not a fill value."""
_TRIMMED_IMAGE_FRACTION = 0.1
"""Fraction of the images at each extreme that a dataset's range excludes. It is rounded up."""
_MIN_SHARED_RANGE_FRACTION = 0.5
"""Three bands share one range, which preserves their colors, if each spans at least this fraction of it."""
_MAX_CLIPPED_FRACTION = 0.05
"""An image is rendered with the dataset's ranges only if they clip at most this fraction of each band."""


def remove_fill_values(values: Array) -> Array:
    """Drop the minimum or the maximum of 1-D `values` if it is further from all others than they are from each other.

    Such a value, like -9999 or 65535, is no-data that the file does not declare. Percentiles do not exclude it, because
    it can cover any fraction of an image.
    """
    inner_values = values[(values > values.min()) & (values < values.max())] if values.size else values
    if not inner_values.size:
        return values
    low, high = np.float64(inner_values.min()), np.float64(inner_values.max())
    is_kept = (values >= low - (high - low)) & (values <= high + (high - low))
    # Finding the distinct values is by far the slowest step, and most bands have no fill value.
    if is_kept.all() or len(np.unique(values)) < _MIN_DISTINCT_VALUES:
        return values
    return np.asarray(values[is_kept])


def measure_image_ranges(band_samples: Sequence[Array]) -> Array:
    """Return the ranges of one image from a 1-D sample of each band."""
    ranges = np.full((len(band_samples), 2), np.nan)
    for band_range, values in zip(ranges, band_samples, strict=True):
        if values.size:
            band_range[:] = np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method="nearest")
    return ranges


def combine_image_ranges(image_ranges: Sequence[Array]) -> Array:
    """Return finite, non-empty ranges for a dataset from those of its images, whose band counts may differ."""
    combined = []
    for band in range(max(map(len, image_ranges))):
        combined.append(_combine_band_ranges(np.array([ranges[band] for ranges in image_ranges if band < len(ranges)])))
    ranges = np.array(combined)
    if len(ranges) == 3 and np.ptp(ranges, axis=1).min() >= _MIN_SHARED_RANGE_FRACTION * np.ptp(ranges):
        ranges[:] = ranges.min(), ranges.max()
    return ranges


def adapt_ranges_to_image(dataset_ranges: Array, band_samples: Sequence[Array]) -> Array:
    """Return the ranges with which to render an image, given a 1-D sample of each of its bands.

    If `dataset_ranges` would clip much of the image, as after a change of exposure, each is shifted just far enough to
    contain the image's own range, and widened if that is wider. It is never narrowed, which would amplify noise.
    """
    is_clipped = any(
        np.count_nonzero((values < low) | (values > high)) > _MAX_CLIPPED_FRACTION * values.size
        for values, (low, high) in zip(band_samples, dataset_ranges, strict=True)
    )
    if not is_clipped:
        return dataset_ranges
    image_lows, image_highs = combine_image_ranges([measure_image_ranges(band_samples)]).T
    widths = np.maximum(np.ptp(dataset_ranges, axis=1), image_highs - image_lows)
    lows = np.clip(dataset_ranges[:, 0], image_highs - widths, image_lows)
    return np.column_stack([lows, lows + widths])


def _combine_band_ranges(ranges: Array) -> tuple[float, float]:
    """Return the union of one band's (N, 2) ranges in N images, without the most extreme limits if N is at least 3.

    The range of a band that is constant in every image is widened to include 0 and 1.
    """
    varying = ranges[ranges[:, 0] < ranges[:, 1]]
    if not len(varying):
        return float(np.nanmin([*ranges[:, 0], 0])), float(np.nanmax([*ranges[:, 1], 1]))
    trimmed_count = math.ceil(_TRIMMED_IMAGE_FRACTION * len(varying)) if len(varying) >= 3 else 0
    lows, highs = np.sort(varying, axis=0).T
    return float(lows[trimmed_count]), float(highs[-1 - trimmed_count])
