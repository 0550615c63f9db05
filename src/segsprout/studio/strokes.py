"""Rasterization of brush strokes and filled shapes.

Coordinates are (x, y) in pixels of the full-resolution image, and may lie outside it. Pixel (row, column) has its
center at (column + 0.5, row + 0.5), and is painted if that center is inside the geometry, which is also how the page
draws it. OpenCV is not used because its lines and polygons are up to two pixels wider.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import get_ignore_index

_CHUNK_SPAN_COUNT = 1 << 18
"""The approximate number of spans that are computed at once. It bounds the temporary arrays."""


class _Spans(NamedTuple):
    """Horizontal intervals: (N,) row indices, and the (N,) x coordinates of their left and right ends."""

    rows: Array
    lefts: Array
    rights: Array


@dataclass(frozen=True)
class Stroke:
    """One brush gesture: a polyline with round ends."""

    points: Array
    """(N, 2) float, N >= 1."""
    width: int
    """The diameter of the brush in pixels."""
    class_id: int | None
    """The class to paint, or None for the eraser."""

    def iter_spans(self, image_height: int) -> Iterator[_Spans]:
        """Yield the intersections of each segment's area with the rows of an image."""
        # As for the page's cursor, an odd brush is centered on a pixel and an even one on a corner between pixels.
        # It then covers exactly `width` rows and columns.
        offset = self.width % 2 / 2
        points = np.floor(self.points + 0.5 - offset) + offset
        starts, ends = points, np.vstack([points[1:], points[-1:]])
        radius = self.width / 2
        tops, bottoms = np.sort([starts[:, 1], ends[:, 1]], axis=0)
        for indices, rows in _iter_covered_rows(tops - radius, bottoms + radius, image_height):
            lefts = -_compute_capsule_extent(starts[indices] * (-1, 1), ends[indices] * (-1, 1), radius, rows + 0.5)
            yield _Spans(rows, lefts, _compute_capsule_extent(starts[indices], ends[indices], radius, rows + 0.5))


@dataclass(frozen=True)
class FilledShape:
    """A polygon or an object's outline, filled by the even-odd rule, so that a ring inside another is a hole."""

    rings: tuple[Array, ...]
    """At least one (N, 2) float array of vertices. The last vertex of each connects to its first."""
    class_id: int | None
    """The class to paint, or None to erase."""

    def iter_spans(self, image_height: int) -> Iterator[_Spans]:
        """Yield the intersections of the shape with the rows of an image."""
        starts = np.concatenate(self.rings)
        ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in self.rings])
        tops, bottoms = np.sort([starts[:, 1], ends[:, 1]], axis=0)
        for indices, rows in _iter_covered_rows(tops, bottoms, image_height):
            (start_x, start_y), (end_x, end_y) = starts[indices].T, ends[indices].T
            crossings = start_x + (rows + 0.5 - start_y) * (end_x - start_x) / (end_y - start_y)
            # Each row crosses an even number of edges.
            order = np.lexsort((crossings, rows))
            yield _Spans(rows[order[::2]], crossings[order[::2]], crossings[order[1::2]])


def rasterize_stroke(scribbles: Mask, stroke: Stroke | FilledShape) -> None:
    """Draw `stroke` in place on the (H, W) label map `scribbles`. The eraser writes the ignore index."""
    value = get_ignore_index(scribbles.dtype) if stroke.class_id is None else stroke.class_id
    for spans in stroke.iter_spans(len(scribbles)):
        _fill_spans(scribbles, spans, value)


def _find_first_pixels(coordinates: Array, length: int) -> Array:
    """Return the index of the first pixel whose center is at or after each coordinate, clipped to [0, `length`]."""
    return np.asarray(np.ceil(coordinates - 0.5).clip(0, length), np.int64)


def _iter_covered_rows(tops: Array, bottoms: Array, image_height: int) -> Iterator[tuple[Array, Array]]:
    """Yield arrays (indices, rows) of all pairs for which the row's center is in [tops[index], bottoms[index]).

    All pairs of one row are in the same chunk.
    """
    first_rows = _find_first_pixels(tops, image_height)
    stop_rows = _find_first_pixels(bottoms, image_height)
    chunk_height = max(_CHUNK_SPAN_COUNT // len(tops), 1)
    for chunk_top in range(first_rows.min(), stop_rows.max(), chunk_height):
        chunk_rows = np.arange(chunk_top, min(chunk_top + chunk_height, stop_rows.max()))
        indices, row_indices = np.nonzero((first_rows[:, None] <= chunk_rows) & (chunk_rows < stop_rows[:, None]))
        if len(indices):
            yield indices, chunk_rows[row_indices]


def _compute_capsule_extent(starts: Array, ends: Array, radius: float, y: Array) -> Array:
    """Return the largest x at each height `y` that is within `radius` of the segment from `starts` to `ends`."""
    (start_x, start_y), (delta_x, delta_y) = starts.T, (ends - starts).T
    # The extent of a disk that moves along the segment is concave in its position. It is largest where the disk's
    # right normal reaches `y`, or else at the nearest end.
    is_horizontal = delta_y == 0
    normal_y = -radius * delta_x * np.sign(delta_y) / np.maximum(np.hypot(delta_x, delta_y), 1)
    positions = np.where(is_horizontal, delta_x > 0, (y - normal_y - start_y) / np.where(is_horizontal, 1, delta_y))
    positions = positions.clip(0, 1)
    half_chords = np.sqrt(np.maximum(radius**2 - (y - start_y - positions * delta_y) ** 2, 0))
    return np.asarray(start_x + positions * delta_x + half_chords)


def _fill_spans(label_map: Mask, spans: _Spans, value: int) -> None:
    """Assign `value` to the pixels of `spans`. Overlapping spans are merged first, so each pixel is written once."""
    width = label_map.shape[1]
    # Positions in a flattened image with one more column, so that spans of different rows never touch.
    row_offsets = spans.rows * (width + 1)
    starts = np.sort(row_offsets + _find_first_pixels(spans.lefts, width))
    stops = np.sort(row_offsets + _find_first_pixels(spans.rights, width))
    is_gap = starts[1:] > stops[:-1]
    for start, stop in zip(starts[np.r_[True, is_gap]].tolist(), stops[np.r_[is_gap, True]].tolist(), strict=True):
        row, column = divmod(start, width + 1)
        label_map[row, column : column + stop - start] = value
