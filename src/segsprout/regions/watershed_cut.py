"""The watershed cut of "Watershed Cuts: Minimum Spanning Forests and the Drop of Water Principle".

The graph joins 4-neighboring pixels by an edge whose weight is the mean of their values. A pixel's altitude is the
weight of its lightest edge, and it drains along an edge of that weight. Higra computes the same cut, but takes ten
times as long.
"""

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

_UNASSIGNED = -1


def compute_watershed(strength_map: Array) -> Array:
    """Flood an (H, W) `strength_map` from its local minima.

    Returns the (H, W) int32 map of the basins, numbered from 0. There are no watershed lines between them.
    """
    if strength_map.size == 1:
        return np.zeros(strength_map.shape, np.int32)
    padded = np.pad(strength_map.astype(np.float64), 1, constant_values=np.inf)
    lowest_neighbors = np.minimum.reduce([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
    altitudes = np.pad(padded[1:-1, 1:-1] + lowest_neighbors, 1, constant_values=np.inf)
    basins = _label_basins(padded.ravel(), altitudes.ravel(), *strength_map.shape)
    return basins.reshape(padded.shape)[1:-1, 1:-1].copy()


@jit_compile
def _label_basins(values: Array, altitudes: Array, height: int, width: int) -> Array:
    """Return the basin of each pixel. All arrays are flattened maps with a border of one pixel, which is infinite.

    An edge's weight is the sum of its two `values`.
    """
    stride = width + 2
    steps = (-stride, -1, 1, stride)
    pixels = [y * stride + x for y in range(1, height + 1) for x in range(1, width + 1)]
    # The neighbor that each pixel drains into: first of the pixels above a lower one, and then, breadth first, of the
    # plateaus around those.
    outlets = np.full(values.size, _UNASSIGNED, np.int32)
    queue = np.empty(values.size, np.int32)
    queue_size = 0
    for pixel in pixels:
        for step in steps:
            neighbor = pixel + step
            if values[pixel] + values[neighbor] == altitudes[pixel] and altitudes[neighbor] < altitudes[pixel]:
                outlets[pixel] = neighbor
                queue[queue_size] = pixel
                queue_size += 1
                break
    _drain_plateaus(values, altitudes, steps, outlets, queue, queue_size)

    # The pixels that are left form the minima.
    basins = np.full(values.size, _UNASSIGNED, np.int32)
    basin_count = 0
    for pixel in pixels:
        if outlets[pixel] == _UNASSIGNED:
            outlets[pixel] = queue[0] = pixel
            _drain_plateaus(values, altitudes, steps, outlets, queue, 1)
            basins[pixel] = basin_count
            basin_count += 1
    for pixel in pixels:
        end = pixel
        while basins[end] == _UNASSIGNED:
            end = outlets[end]
        while basins[pixel] == _UNASSIGNED:
            basins[pixel] = basins[end]
            pixel = outlets[pixel]
    return basins


@jit_compile
def _drain_plateaus(
    values: Array, altitudes: Array, steps: tuple[int, int, int, int], outlets: Array, queue: Array, queue_size: int
) -> None:
    """Give an outlet to every pixel without one that edges at its altitude connect to the pixels in `queue`."""
    position = 0
    while position < queue_size:
        pixel = queue[position]
        position += 1
        for step in steps:
            neighbor = pixel + step
            weight = values[pixel] + values[neighbor]
            if outlets[neighbor] == _UNASSIGNED and weight == altitudes[neighbor] and np.isfinite(weight):
                outlets[neighbor] = pixel
                queue[queue_size] = neighbor
                queue_size += 1
