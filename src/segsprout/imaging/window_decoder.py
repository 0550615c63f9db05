"""Extracting many windows from one large image, without ever holding all of its bands at full depth."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import cv2
import numpy as np

from segsprout.core.arrays import Array
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.raster import split_into_strips
from segsprout.imaging.sources import FileImage, ImageSource

if TYPE_CHECKING:
    from segsprout.imaging.windows import Window

_MAX_RESIDENT_VALUES = 1 << 25
"""The bands of a file with more values than this are decoded strip by strip, as the windows need them."""


class WindowDecoder:
    """Decodes an image's RGB rendering and validity once, and extracts windows with their bands. Not thread-safe.

    Windows are fastest in the order of their top row: one that starts above its predecessor may restart the decoding.

    Attributes:
        rgb: `DecodedImage.rgb` of the whole image.
        is_valid: `DecodedImage.is_valid` of the whole image.
    """

    def __init__(self, image: ImageSource) -> None:
        self._band_rows = None
        # Strips are stored before the EXIF orientation is applied, so only an upright image can be streamed.
        if isinstance(image, FileImage) and image.orientation == 1 and _has_large_bands(image):
            self._band_rows = _BandRows(image)
            self._decoded = image.decode(include_bands=False)
        else:
            self._decoded = image.decode()
        self.rgb = self._decoded.rgb
        self.is_valid = self._decoded.is_valid

    def extract_window(self, window: "Window", include_bands: bool = True) -> DecodedImage:
        """Crop `window` and resize it to its output shape, by averaging the valid pixels in each output pixel.

        Without `include_bands`, `bands` is the `rgb` array, which spares a second pass over a large file.
        """
        coverage = None
        if self.is_valid is not None and not window.crop_array(self.is_valid).all():
            coverage = _average_areas(split_into_strips(window.crop_array(self.is_valid)[..., None]), window)

        def average_valid_pixels(strips: Iterable[Array]) -> Array:
            # No-data pixels are 0, so they add nothing to the sums.
            means = _average_areas(strips, window)
            return means if coverage is None else np.divide(means, coverage, out=means, where=coverage > 0)

        arrays: dict[str, Array] = {}
        if coverage is None:
            arrays["rgb"] = window.extract_image(self.rgb)
        else:
            means = average_valid_pixels(split_into_strips(window.crop_array(self.rgb)))
            arrays["rgb"] = np.rint(means).astype(np.uint8)
            arrays["is_valid"] = coverage[..., 0] > 0
        if include_bands and self._band_rows is not None:
            arrays["bands"] = average_valid_pixels(self._band_rows.read_window(window))
        elif include_bands and self._decoded.bands is not self.rgb:
            arrays["bands"] = average_valid_pixels(split_into_strips(window.crop_array(self._decoded.bands)))
        return DecodedImage.from_arrays(arrays)


def _has_large_bands(image: FileImage) -> bool:
    return math.prod(image.shape) * image.band_count > _MAX_RESIDENT_VALUES and image.has_scaled_bands


class _BandRows:
    """A forward reader of a file's bands, which retains the rows that the other tiles in a row of tiles need."""

    def __init__(self, image: FileImage) -> None:
        self._image = image
        self._strips = image.decode_strips()
        self._retained: deque[tuple[int, Array]] = deque()
        self._next_row = 0

    def read_window(self, window: "Window") -> Iterator[Array]:
        """Yield the (rows, window.width, B) strips of `window`, from top to bottom."""
        if window.top < (self._retained[0][0] if self._retained else self._next_row):
            self._strips = self._image.decode_strips()
            self._retained.clear()
            self._next_row = 0
        while self._retained and self._retained[0][0] + len(self._retained[0][1]) <= window.top:
            self._retained.popleft()
        is_full_width = window.width == self._image.shape[1]
        bottom = window.top + window.height

        def crop_strip(top: int, bands: Array) -> Array:
            return bands[max(window.top - top, 0) : bottom - top, window.left : window.left + window.width]

        yield from (crop_strip(top, bands) for top, bands in self._retained if top < bottom)
        while self._next_row < bottom:
            top, bands = self._next_row, next(self._strips).bands
            self._next_row += len(bands)
            if self._next_row > window.top:
                if is_full_width and window.height > window.output_shape[0]:
                    # This window may be the whole image, which must not be retained.
                    self._retained.clear()
                else:
                    self._retained.append((top, bands))
                yield crop_strip(top, bands)


def _average_areas(strips: Iterable[Array], window: "Window") -> Array:
    """Resize the (rows, window.width, B) `strips` of a window to its output shape by area averaging, as float32."""
    height, width = window.output_shape
    if (height, width) == (window.height, window.width):
        return np.concatenate(list(strips), dtype=np.float32)
    row_edges = np.linspace(0, window.height, height + 1)
    means = None
    top = 0
    for strip in strips:
        if means is None:
            means = np.zeros((height, width, strip.shape[2]), np.float32)
        # OpenCV limits the number of channels, so each band is resized separately.
        planes = (plane.astype(np.float32) for plane in np.moveaxis(strip, 2, 0))
        narrowed = np.dstack([cv2.resize(plane, (width, len(strip)), interpolation=cv2.INTER_AREA) for plane in planes])
        # Each source row adds to the output rows that it overlaps, in proportion to the overlap.
        for row, values in enumerate(narrowed, top):
            first = row * height // window.height
            last = math.ceil((row + 1) * height / window.height)
            overlaps = np.diff(row_edges[first : last + 1].clip(row, row + 1)) * height / window.height
            means[first:last] += overlaps.astype(np.float32)[:, None, None] * values
        top += len(strip)
    return np.asarray(means)
