"""The texture-layout features of "TextonBoost": the fraction of a rectangle, offset from a point, that has one texton.

Points and rectangles lie on a grid of cells, each of 2×2 pixels of a texton map. A rectangle is clipped to the image,
but its count is divided by its unclipped area, so the features also respond to the image border. The fraction is
quantized to 16 levels, which decision stumps threshold directly.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

CELL_SIZE = 2
"""The side of a cell, in pixels of the texton map."""
LEVEL_THRESHOLDS = np.geomspace(0.002, 0.7, 15)
"""The level of a feature is the number of these fractions that it exceeds."""
_MAX_MAP_PIXELS = 2**16 - 1
"""The integral images are uint16."""
_TEXTON_ID_LIMIT = 256
"""An id that matches no pixel of a uint8 map."""


@dataclass(frozen=True)
class LayoutFeatures:
    """The definitions of F features, each a rectangle and the texton that is counted in it.

    Attributes:
        rectangles: (R, 4) top, left, bottom and right, in cells relative to the point. Bottom and right are exclusive.
        rectangle_indices: (F,) the row of `rectangles` that each feature uses.
        texton_ids: (F,) the texton that each feature counts.
    """

    rectangles: Array
    rectangle_indices: Array
    texton_ids: Array

    def select_features(self, features: Array) -> "LayoutFeatures":
        """Return the features with the indices `features`. All rectangles are kept."""
        return LayoutFeatures(self.rectangles, self.rectangle_indices[features], self.texton_ids[features])

    @cached_property
    def order_by_texton(self) -> Array:
        """The indices of the features, sorted by their texton."""
        return np.argsort(self.texton_ids, kind="stable")

    @cached_property
    def levels_by_count(self) -> Array:
        """A uint8 lookup table: element [r, n] is the level of a count of n pixels in rectangle r."""
        areas = (self.rectangles[:, 2:] - self.rectangles[:, :2]).prod(axis=1) * CELL_SIZE**2
        level_increments = np.zeros((len(areas), areas.max() + 2), np.uint8)
        for threshold in LEVEL_THRESHOLDS:
            first_counts_above = np.floor(threshold * areas).astype(np.intp) + 1
            level_increments[np.arange(len(areas)), first_counts_above] += 1
        return level_increments.cumsum(axis=1, dtype=np.uint8)


def sample_rectangles(rectangle_count: int, max_offset: int, rng: np.random.Generator) -> Array:
    """Sample (rectangle_count, 4) rectangles for `LayoutFeatures`, within `max_offset` cells of the point.

    Each lies inside a square window around the point. The window radii form a geometric sequence from 1 to
    `max_offset`, so that small, nearby rectangles are common.
    """
    window_radii = np.rint(np.geomspace(1, max_offset, rectangle_count)).astype(np.int64)[:, None]
    window_sizes = 2 * window_radii + 1
    sizes = rng.integers(1, window_sizes + 1, (rectangle_count, 2))
    top_left = rng.integers(0, window_sizes - sizes + 1) - window_radii
    return np.hstack([top_left, top_left + sizes])


def compute_cell_grid(textons: Array) -> tuple[int, int]:
    """Return the (rows, columns) of the cells that cover an (h, w) texton map."""
    height, width = textons.shape
    return (height + CELL_SIZE - 1) // CELL_SIZE, (width + CELL_SIZE - 1) // CELL_SIZE


def layout_levels(textons: Array, cells: Array, layouts: LayoutFeatures, out: Array | None = None) -> Array:
    """Evaluate F layout features at N points, using integral images.

    Args:
        textons: (h, w) uint8 texton map of at most 65,535 pixels.
        cells: (N,) flat indices of the points in the grid of `compute_cell_grid`.
        layouts: The features.
        out: The array to write the result to, such as a slice of a larger one.

    Returns:
        (F, N) uint8 levels, from 0 to 15.
    """
    _validate_inputs(textons, layouts)
    # Indexing a range checks the bounds, which the kernel does not.
    rectangle_indices = np.arange(len(layouts.rectangles))[layouts.rectangle_indices]
    shape = (len(rectangle_indices), len(cells))
    levels = np.empty(shape, np.uint8) if out is None else out
    if levels.shape != shape or levels.dtype != np.uint8:
        raise ValueError(f"out is {levels.dtype} of shape {levels.shape}; expected uint8 of shape {shape}")
    grid = compute_cell_grid(textons)
    cell_rows, cell_columns = np.unravel_index(cells, grid)
    pixel_order = np.argsort(textons, axis=None, kind="stable")
    pixel_rows, pixel_columns = np.divmod(pixel_order.astype(np.uint32), np.uint32(textons.shape[1]))
    _compute_levels(
        grid=grid,
        pixel_cell_rows=pixel_rows // CELL_SIZE,
        pixel_cell_columns=pixel_columns // CELL_SIZE,
        texton_starts=np.searchsorted(textons.take(pixel_order), np.arange(_TEXTON_ID_LIMIT + 2)),
        corner_indices=_compute_corner_indices(layouts.rectangles, cell_rows, cell_columns, grid),
        levels_by_count=layouts.levels_by_count,
        rectangle_indices=rectangle_indices,
        texton_ids=np.minimum(layouts.texton_ids.astype(np.int64), _TEXTON_ID_LIMIT),
        feature_order=layouts.order_by_texton,
        levels=levels,
    )
    return levels


def _validate_inputs(textons: Array, layouts: LayoutFeatures) -> None:
    """Raise `ValueError` if `textons` has the wrong dtype or size, or `layouts` has an invalid feature."""
    if textons.dtype != np.uint8 or textons.size > _MAX_MAP_PIXELS:
        raise ValueError(
            f"textons has {textons.size:,} values of dtype {textons.dtype}; pass at most {_MAX_MAP_PIXELS:,} of uint8"
        )
    top, left, bottom, right = layouts.rectangles.T
    if (bottom <= top).any() or (right <= left).any():
        raise ValueError("layouts.rectangles contains an empty rectangle; give each as top, left, bottom, right")
    if layouts.texton_ids.min(initial=0) < 0 or layouts.rectangle_indices.shape != layouts.texton_ids.shape:
        raise ValueError("layouts.texton_ids must be non-negative and have the shape of layouts.rectangle_indices")


@jit_compile
def _compute_corner_indices(rectangles: Array, y: Array, x: Array, grid: tuple[int, int]) -> Array:
    """Locate the corners of R rectangles at N cells (y, x) in a flattened (rows + 1, columns + 1) integral image.

    Returns (R, N, 4) uint32 indices, clipped to the image: top left, top right, bottom left and bottom right.
    """
    rows, columns = grid
    corners = np.empty((len(rectangles), y.size, 4), np.uint32)
    for r in range(len(rectangles)):
        top_offset, left_offset, bottom_offset, right_offset = rectangles[r]
        for i in range(y.size):
            top = min(max(y[i] + top_offset, 0), rows) * (columns + 1)
            left = min(max(x[i] + left_offset, 0), columns)
            bottom = min(max(y[i] + bottom_offset, 0), rows) * (columns + 1)
            right = min(max(x[i] + right_offset, 0), columns)
            corners[r, i, 0] = top + left
            corners[r, i, 1] = top + right
            corners[r, i, 2] = bottom + left
            corners[r, i, 3] = bottom + right
    return corners


@jit_compile
def _compute_levels(
    grid: tuple[int, int],
    pixel_cell_rows: Array,
    pixel_cell_columns: Array,
    texton_starts: Array,
    corner_indices: Array,
    levels_by_count: Array,
    rectangle_indices: Array,
    texton_ids: Array,
    feature_order: Array,
    levels: Array,
) -> None:
    """Fill the (F, N) `levels`. `feature_order` sorts the features by texton.

    In that order, each texton's integral image is built once, and stays in the L1 cache while it is used. It is built
    from that texton's pixels alone: those from `texton_starts[id]` on, whose cells are listed in row-major order.
    Unsigned indices skip Numba's handling of negative ones.
    """
    rows, columns = grid
    stride = columns + 1
    integral = np.zeros((rows + 1) * stride, np.uint16)
    # The current row of the integral image, padded to whole vectors so that no loop over it has a scalar remainder.
    padded_stride = -(-stride // 32) * 32
    row_sums = np.empty(padded_stride, np.uint16)
    column_indices = np.arange(padded_stride).astype(np.uint16)
    current_texton_id = -1
    for feature in feature_order:
        texton_id = texton_ids[feature]
        pixel, pixel_stop = texton_starts[texton_id], texton_starts[texton_id + 1]
        if pixel == pixel_stop:
            levels[feature] = 0
            continue
        if texton_id != current_texton_id:
            current_texton_id = texton_id
            row_sums[:] = 0
            for row in range(rows):
                while pixel < pixel_stop and pixel_cell_rows[pixel] == row:
                    column = np.uint16(pixel_cell_columns[pixel])
                    for x in range(padded_stride):
                        row_sums[x] += column_indices[x] > column
                    pixel += 1
                for x in range(stride):
                    integral[np.uint64((row + 1) * stride + x)] = row_sums[x]
        rectangle = np.uint64(rectangle_indices[feature])
        for i in range(levels.shape[1]):
            count = (
                integral[corner_indices[rectangle, i, 3]]
                + integral[corner_indices[rectangle, i, 0]]
                - integral[corner_indices[rectangle, i, 1]]
                - integral[corner_indices[rectangle, i, 2]]
            )
            levels[np.uint64(feature), i] = levels_by_count[rectangle, np.uint16(count)]
