"""Decoding of one mask image to pixel values, to class ids, or to a binary mask.

A pixel *value* is either the stored integer (a class id, a gray level or a palette index) or, where `by_color` is set,
the color packed as 0xRRGGBB. The negative values `TRANSPARENT_VALUE` and `INVALID_VALUE` are sentinels in both cases.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.formats.alignment import LabelTransform
from segsprout.formats.masks.label_slice import LabelSlice
from segsprout.formats.source_files import SourceFile, make_source_file, wrap_parse_errors
from segsprout.imaging.decoders import open_raster
from segsprout.imaging.pam import PAM_SUFFIX, apply_pam_nodata, find_pam_nodata
from segsprout.imaging.raster import Raster, create_array_raster

MaskData: TypeAlias = SourceFile | LabelSlice | Array
"""A mask file, a slice of a label stack, or pixels."""

TRANSPARENT_VALUE = -1
"""The value of a fully transparent pixel."""
INVALID_VALUE = -2
"""The value of a pixel that is declared no-data, negative, not finite, or has less than half the maximum opacity."""
GRAY_TO_RGB = 0x010101
"""The factor that converts an 8-bit gray level to a packed color."""

BLACK = 0x000000
WHITE = 0xFFFFFF

_BILEVEL_PALETTE = np.array([[0, 0, 0, 255], [255, 255, 255, 255]], np.uint8)
_INHERITED_NODATA_VALUES = (0, 255)
"""No-data values that GIS software writes by default or copies from the image, even if they are a class in the mask."""
_MAX_VALUE = 2.0**40
"""Values are clipped to this, so that they convert to int64 without overflow. It is far above any class id."""


@dataclass(frozen=True, slots=True)
class MaskDecoder:
    """A picklable function that decodes a mask image to (H, W) class ids, aligned with its image.

    Attributes:
        data: The mask file, or its pixels.
        page: The 1-based page to read from a multi-page file.
        transform: Maps the mask to its image.
        by_color: Whether `values` are packed colors.
        values: (N,) the pixel values that have a label, sorted.
        class_ids: (N + 1,) the class id of each value, followed by that of any other value.
        use_nearest: Whether any other value gets the class id of the nearest of `values` instead.
    """

    data: MaskData
    page: int
    transform: LabelTransform
    by_color: bool
    values: Array
    class_ids: Array
    use_nearest: bool

    def __call__(self) -> Mask:
        with open_mask_raster(self.data, self.page) as raster:
            return self.transform(raster.read_pixels(lambda strip: self._decode_strip(strip, raster)))

    def _decode_strip(self, strip: Array, raster: Raster) -> Array:
        """Convert (rows, W, bands) pixels to (rows, W) class ids, looking up each distinct value once."""
        values = extract_values(strip, raster, self.by_color)
        if values.dtype == np.uint8:
            return self._look_up_class_ids(np.arange(256)).take(values)
        run_values, run_lengths = run_length_encode(values)
        unique_values, inverse = np.unique(run_values, return_inverse=True)
        run_class_ids = self._look_up_class_ids(unique_values)[inverse]
        return np.repeat(run_class_ids, run_lengths).reshape(values.shape)

    def _look_up_class_ids(self, values: Array) -> Array:
        """Map (M,) pixel values to (M,) class ids, by exact match or else by the nearest labeled value."""
        if self.use_nearest:
            indices, _ = find_nearest_values(values, self.values, self.by_color)
        else:
            indices = np.searchsorted(self.values, values)
            has_label = self.values.take(indices, mode="clip") == values
            indices = np.where(has_label, indices, -1)
        class_ids: Array = self.class_ids[indices]
        return class_ids


def read_mask(path: Path) -> Mask:
    """Read a mask whose pixel values are class ids, as an (H, W) array, without inferring a value mapping.

    Image editors may save a grayscale mask as RGB, or with a reordered palette of grays; both give the gray levels.
    Any other palette image gives its indices, and a 1-bit image gives 1 for white. Raises SegsproutError for an image
    with RGB colors.
    """
    with open_mask_raster(make_source_file(path)) as raster:
        palette = None if raster.read_palette is None else raster.read_palette()
        has_gray_levels = palette is not None and palette is not _BILEVEL_PALETTE and is_gray_palette(palette)
        gray_levels = palette[:, 0] if palette is not None and has_gray_levels else None

        def decode_strip(strip: Array) -> Array:
            if has_color(strip, raster):
                raise ValueError("it contains colours instead of class ids")
            return strip[..., 0] if gray_levels is None else gray_levels[strip[..., 0]]

        return raster.read_pixels(decode_strip)


@contextmanager
def open_mask_raster(data: MaskData, page: int = 1, array_name: str = "An array") -> Iterator[Raster]:
    """Open a mask file or array, and convert decoding errors in the block to SegsproutError.

    `page` is the 1-based page of the annotated image, and applies only if the mask has several pages too. `array_name`
    identifies an array in error messages. A 1-bit image is presented as a palette image of black and white.
    """
    if isinstance(data, LabelSlice):
        with wrap_parse_errors(data.file, "a label stack"), data.open() as raster:
            yield _convert_bilevel_raster(raster)
        return
    if not isinstance(data, SourceFile):
        with wrap_parse_errors(array_name, "a mask"):
            yield _convert_bilevel_raster(create_array_raster(data))
        return
    with wrap_parse_errors(data, "a mask"), data.open() as stream:
        raster = open_raster(stream)
        if raster.page_count > 1 and page > 1:
            stream.seek(0)
            raster = open_raster(stream, page)
        yield _convert_bilevel_raster(apply_pam_nodata(raster, find_pam_nodata(data.read_sidecar(PAM_SUFFIX))))


def extract_values(strip: Array, raster: Raster, by_color: bool) -> Array:
    """Convert a (rows, W, bands) strip of `raster` to (rows, W) integer values, as defined in the module docstring."""
    values: Array = strip[..., 0]
    if values.dtype == bool:
        values = values.astype(np.uint8)
    if raster.read_palette is not None:
        values = pack_palette(raster.read_palette())[values] if by_color else values
        return _mark_nodata(values, strip, raster)
    values = _mark_nodata(values, strip, raster)
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1)
        if (values != values.round()).any():
            raise ValueError("it contains fractional values, such as probabilities, instead of class ids")
    if values.dtype.kind != "u" or values.itemsize > 2:
        values = np.where(values < 0, INVALID_VALUE, np.minimum(values, _MAX_VALUE, dtype=float).astype(np.int64))
    if by_color and raster.band_count >= 3:
        values = _mark_nodata(pack_colors(strip), strip, raster)
    elif by_color:
        values = np.where(values < 0, values, values.astype(np.int32) * GRAY_TO_RGB)
    if _has_alpha(raster):
        alpha = strip[..., -1]
        # The threshold is relative, because a whole layer may have been drawn at reduced opacity.
        threshold = max(int(alpha.max()), 1) / 2
        if alpha.min() < threshold:
            sentinels = np.where(alpha == 0, TRANSPARENT_VALUE, INVALID_VALUE)
            values = np.where(alpha >= threshold, values.astype(np.int32), sentinels)
    return values


def decode_binary_mask(raster: Raster) -> Array:
    """Decode the mask of one object or class to (H, W) bool.

    The foreground is the non-transparent pixels if some pixels are transparent, and otherwise the non-black pixels. A
    lossy file is thresholded at half its maximum.
    """
    pixels = raster.read_pixels(lambda strip: strip)
    if raster.read_palette is not None:
        # Editors reorder palettes, so index 0 is the background only if no pixel is transparent or black.
        palette = raster.read_palette()
        indices = pixels[..., 0].astype(np.uint8 if pixels.dtype == bool else pixels.dtype)
        is_visible = palette[:, 3] > 0
        is_nonblack = palette[:, :3].any(axis=1)
        for is_foreground_entry in (is_visible, is_nonblack):
            foreground: Array = is_foreground_entry.take(indices)
            if not foreground.all():
                return foreground
    if _has_alpha(raster) and not pixels[..., -1].all():
        intensity = pixels[..., -1]
    else:
        intensity = _drop_alpha(pixels, raster).max(axis=2)
    threshold = intensity.max() / 2 if raster.is_lossy else 0
    return np.asarray(intensity > threshold)


def has_color(strip: Array, raster: Raster) -> bool:
    """Return whether the non-alpha bands of `strip` differ. Raises ValueError if they do but are not 8-bit RGB."""
    bands = _drop_alpha(strip, raster)
    if all((bands[..., band] == bands[..., 0]).all() for band in range(1, bands.shape[2])):
        return False
    if bands.shape[2] != 3 or (bands.dtype != np.uint8 and not 0 <= bands.min() <= bands.max() <= 255):
        raise ValueError(
            f"it has {raster.band_count} bands of {raster.dtype}, instead of one band of class ids or 8-bit colours"
        )
    return True


def check_class_channels(strip: Array, raster: Raster) -> None:
    """Raise ValueError if the bands of `strip` are binary masks of one class each, instead of colors and opacity."""
    # Of two bands, either one alone gives the mask. Three bands of 0 and 255 are visible colors, and are read as such.
    if raster.band_count < 3 or (raster.band_count == 3 and strip.max() != 1):
        return
    # An opaque RGBA image, which is the common case.
    if raster.band_count == 4 and strip[..., 3].all():
        return
    is_set = strip != 0
    if (is_set & (strip != strip.max())).any():
        return
    used_band_count = is_set.any(axis=(0, 1)).sum()
    # Undeclared alpha is a class too if the classes overlap, so that what it would hide varies.
    hidden = is_set[~is_set[..., -1]]
    hides_classes = raster.color_model == "plain" and raster.band_count > 3 and (hidden != hidden[:1]).any()
    if hides_classes or (used_band_count > 1 and is_set.sum(axis=2).max() == 1):
        raise ValueError(
            f"it has one binary channel for each of {raster.band_count} classes. Save one band of class ids, such as "
            "the argmax over the channels, or one file per class as CLASS/IMAGE.png"
        )


def is_gray_palette(palette: Array) -> bool:
    """Return whether all entries of an (N, 4) palette are gray, and not all black."""
    return bool((palette[:, :3] == palette[:, :1]).all() and palette[:, :3].any())


def pack_palette(palette: Array) -> Array:
    """Return the (N,) packed colors of an (N, 4) palette. A transparent entry among grays is `TRANSPARENT_VALUE`."""
    colors = pack_colors(palette)
    return np.where(palette[:, 3] == 0, TRANSPARENT_VALUE, colors) if is_gray_palette(palette) else colors


def pack_colors(colors: Array) -> Array:
    """Pack (..., 3 or more) 8-bit RGB values into (...) int32 values 0xRRGGBB. Further channels are ignored."""
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return (red << 16) | (green << 8) | blue


def find_nearest_values(values: Array, references: Array, by_color: bool) -> tuple[Array, Array]:
    """Find the nearest of (N,) `references` for each of (M,) `values`, by Euclidean distance over the channels.

    Negative references (sentinels) are never selected.

    Returns:
        (M,) indices into `references`, and (M,) float Chebyshev distances: the largest difference in any channel. If
        there is no valid reference, the indices are 0 and the distances are infinite.
    """
    channels = _unpack_channels(values, by_color)
    indices = np.zeros(len(values), np.intp)
    min_squared_distances = np.full(len(values), np.inf)
    channel_distances = np.full(len(values), np.inf)
    # A loop needs O(M) memory, where broadcasting would need O(M N).
    for index, reference_channels in enumerate(_unpack_channels(references, by_color)):
        if references[index] < 0:
            continue
        differences = np.abs(channels - reference_channels)
        squared_distances = (differences * differences).sum(axis=1)
        is_closer = squared_distances < min_squared_distances
        indices[is_closer] = index
        min_squared_distances[is_closer] = squared_distances[is_closer]
        channel_distances[is_closer] = differences[is_closer].max(axis=1, initial=0)
    return indices, channel_distances


def run_length_encode(values: Array) -> tuple[Array, Array]:
    """Return the value and the length of each run of equal elements, in row-major order.

    A mask has far fewer runs than pixels, so sorting or counting the runs is much faster.
    """
    flat_values = values.ravel()
    run_starts = np.concatenate([[0], np.flatnonzero(flat_values[1:] != flat_values[:-1]) + 1])
    return flat_values[run_starts], np.diff(run_starts, append=flat_values.size)


def _unpack_channels(values: Array, by_color: bool) -> Array:
    """Convert (N,) values to int64 channels: (N, 3) for packed colors, and otherwise (N, 1)."""
    column = values.astype(np.int64)[:, None]
    return (column >> [16, 8, 0]) & 0xFF if by_color else column


def _convert_bilevel_raster(raster: Raster) -> Raster:
    """Convert a 1-bit raster to palette indices, with 1 for white. Any other raster is returned unchanged."""
    if raster.dtype != bool or raster.band_count > 1 or raster.read_palette is not None:
        return raster
    # tifffile declares white-is-zero for every boolean array, but stores True as a set bit.
    is_inverted = raster.color_model == "inverted" and not raster.software.startswith("tifffile")
    return replace(
        raster,
        dtype=np.dtype(np.uint8),
        color_model="palette",
        read_palette=lambda: _BILEVEL_PALETTE,
        read_strips=lambda: ((strip ^ is_inverted).astype(np.uint8) for strip in raster.read_strips()),
    )


def _mark_nodata(values: Array, strip: Array, raster: Raster) -> Array:
    """Return the (rows, W) `values` with `INVALID_VALUE` where all bands of `strip` have the declared no-data value."""
    if raster.nodata is None or raster.nodata in _INHERITED_NODATA_VALUES:
        return values
    is_nodata = (_drop_alpha(strip, raster) == raster.nodata).all(axis=2)
    return np.where(is_nodata, np.int32(INVALID_VALUE), values) if is_nodata.any() else values


def _has_alpha(raster: Raster) -> bool:
    """Return whether the last band is opacity. In a mask, so is an undeclared fourth band of 8 bits."""
    if raster.color_model == "plain":
        return raster.band_count == 4 and raster.dtype == np.uint8
    return raster.color_model == "alpha"


def _drop_alpha(pixels: Array, raster: Raster) -> Array:
    color_band_count = raster.band_count - 1 if _has_alpha(raster) else raster.band_count
    return pixels[..., :color_band_count]
