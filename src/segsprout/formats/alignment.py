"""Alignment of annotations with their image: EXIF orientation, then nearest-neighbor resizing.

An annotation may have been made at another resolution, or on the stored pixels of an image with an EXIF orientation.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.formats.geometry.shapes import Bounds, PixelBounds
from segsprout.imaging.raster import apply_exif_orientation, compute_oriented_shape
from segsprout.imaging.resize import resize_nearest

Size: TypeAlias = tuple[int, int]
"""(height, width) in pixels."""

_SIZE_TOLERANCE_PIXELS = 4
_ASPECT_RATIO_TOLERANCE = 0.01

# Each EXIF orientation is an optional transpose, followed by optional flips.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_X_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)
_Y_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)


class ShapeMatch(IntEnum):
    """How well the size of an annotation matches the size of an image. Higher is better."""

    NONE = 0
    RESIZABLE = 1
    """The aspect ratios are equal, or the sides differ by a few pixels."""
    EXACT = 2


@dataclass(frozen=True, slots=True)
class LabelTransform:
    """Maps annotations of `source_shape` to `target_shape`: applies the EXIF `orientation` (1 to 8), then resizes."""

    source_shape: Size
    orientation: int
    target_shape: Size

    @property
    def requires_resize(self) -> bool:
        return compute_oriented_shape(self.source_shape, self.orientation) != self.target_shape

    def __call__(self, mask: Mask) -> Mask:
        """Transform a label map of `source_shape` into a C-contiguous one of `target_shape`."""
        mask = apply_exif_orientation(mask, self.orientation)
        if self.requires_resize:
            mask = resize_nearest(mask, self.target_shape)
        return np.ascontiguousarray(mask)

    def transform_box(self, bounds: Bounds) -> PixelBounds:
        """Transform (left, top, right, bottom) to integer target coordinates.

        The result is clipped to the image and covers at least one pixel.
        """
        source_height, source_width = self.source_shape
        x_range = np.divide(bounds[::2], source_width)
        y_range = np.divide(bounds[1::2], source_height)
        if self.orientation in _TRANSPOSED_ORIENTATIONS:
            x_range, y_range = y_range, x_range
        if self.orientation in _X_FLIPPED_ORIENTATIONS:
            x_range = 1 - x_range[::-1]
        if self.orientation in _Y_FLIPPED_ORIENTATIONS:
            y_range = 1 - y_range[::-1]
        height, width = self.target_shape
        left, right = _scale_to_pixel_range(x_range.tolist(), width)
        top, bottom = _scale_to_pixel_range(y_range.tolist(), height)
        return left, top, right, bottom


def score_shape_match(annotation_shape: Size, image_shape: Size) -> ShapeMatch:
    """Rate whether an annotation of `annotation_shape` can belong to an image of `image_shape`."""
    if annotation_shape == image_shape:
        return ShapeMatch.EXACT
    if min(annotation_shape) < 1:
        return ShapeMatch.NONE
    height, width = annotation_shape
    image_height, image_width = image_shape
    if max(abs(height - image_height), abs(width - image_width)) <= _SIZE_TOLERANCE_PIXELS:
        return ShapeMatch.RESIZABLE
    aspect_ratio_error = abs(height * image_width / (width * image_height) - 1)
    # A downscaled side was rounded to whole pixels, which changes it by up to half a pixel.
    rounding_error = 0.5 / min(*annotation_shape, *image_shape)
    if aspect_ratio_error <= _ASPECT_RATIO_TOLERANCE + rounding_error:
        return ShapeMatch.RESIZABLE
    return ShapeMatch.NONE


def compute_orientation_matrix(orientation: int, oriented_shape: Size) -> Array:
    """Return the (3, 3) affine matrix from (x, y, 1) in an image with the EXIF `orientation` to its stored pixels."""
    height, width = oriented_shape
    x_row = (-1, 0, width) if orientation in _X_FLIPPED_ORIENTATIONS else (1, 0, 0)
    y_row = (0, -1, height) if orientation in _Y_FLIPPED_ORIENTATIONS else (0, 1, 0)
    rows = (y_row, x_row) if orientation in _TRANSPOSED_ORIENTATIONS else (x_row, y_row)
    return np.array([*rows, (0, 0, 1)], np.float64)


def _scale_to_pixel_range(normalized_range: list[float], length: int) -> tuple[int, int]:
    """Convert [start, stop], as fractions of an axis, to a non-empty half-open range within 0..`length`."""
    start, stop = (round(fraction * length) for fraction in normalized_range)
    start = min(max(start, 0), length - 1)
    return start, max(min(stop, length), start + 1)
