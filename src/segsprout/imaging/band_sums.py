"""Sums of an image file's stored values over regions, read strip by strip. No value is scaled or converted."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from segsprout.core.arrays import Array
from segsprout.imaging.nodata import find_missing_values
from segsprout.imaging.raster import Raster, apply_exif_orientation


def sum_band_values(raster: Raster, boxes: Array, load_bitmap: Callable[[int], Array], use_palette: bool) -> Array:
    """Sum each band over N regions of the EXIF-oriented image. Missing values, such as NaN, are left out.

    Args:
        raster: The open image. Its alpha band is omitted, if its color model has one.
        boxes: (N, 4) top, left, height and width of each region.
        load_bitmap: Returns the (height, width) bool bitmap of the region with the given index.
        use_palette: Whether the bands of a palette image are its red, green and blue, instead of its indices.

    Returns:
        (N, 2, bands) float64: the sums, and the number of values in each.
    """
    palette = raster.read_palette()[:, :3] if use_palette and raster.read_palette else None
    band_count = 3 if palette is not None else raster.band_count - (raster.color_model == "alpha")
    sums = np.zeros((len(boxes), 2, band_count))
    starts, stops = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    for origin, strip in _iter_oriented_strips(raster):
        overlap_starts, overlap_stops = np.maximum(starts, origin), np.minimum(stops, origin + strip.shape[:2])
        indices = np.flatnonzero((overlap_starts < overlap_stops).all(axis=1))
        overlaps = np.stack([overlap_starts[indices], overlap_stops[indices]], axis=1)
        for index, box_corners, strip_corners in zip(
            indices.tolist(), (overlaps - starts[indices, None]).tolist(), (overlaps - origin).tolist(), strict=True
        ):
            bitmap = load_bitmap(index)[_make_slices(box_corners)]
            values = strip[_make_slices(strip_corners)].reshape(bitmap.size, -1).compress(bitmap.ravel(), axis=0)
            values = values[:, :band_count] if palette is None else palette[values[:, 0].astype(np.intp)]
            # NumPy reduces a contiguous axis several times faster.
            values = np.asfortranarray(values)
            is_measured = ~find_missing_values(values, raster.nodata)
            sums[index] += values.sum(axis=0, dtype=np.float64, where=is_measured), is_measured.sum(axis=0)
    return sums


def _iter_oriented_strips(raster: Raster) -> Iterator[tuple[Array, Array]]:
    """Yield the (top, left) of each strip in the oriented image, and its oriented (H, W, bands) values."""
    stored_rows = apply_exif_orientation(np.arange(raster.shape[0])[:, None], raster.orientation)
    top = 0
    for strip in raster.read_strips():
        origin = np.argwhere((stored_rows >= top) & (stored_rows < top + len(strip)))[0]
        yield origin, apply_exif_orientation(strip, raster.orientation)
        top += len(strip)


def _make_slices(corners: Sequence[Sequence[int]]) -> tuple[slice, slice]:
    (top, left), (bottom, right) = corners
    return slice(top, bottom), slice(left, right)
