"""Counting the pixels and the 8-connected components of every class in one pass over a label map.

Runs of equal values are joined by union-find, and only two rows are kept, so memory does not grow with the height.
"""

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.jit import jit_compile


def count_pixels_and_components(label_map: Mask, class_count: int) -> Array:
    """Return (class_count, 2) int64: each class's pixels and components in an (H, W) unsigned `label_map`.

    Values that are not class ids, such as the ignore index, are not counted.
    """
    if label_map.ndim != 2 or label_map.dtype.kind != "u":
        raise ValueError(f"label_map has shape {label_map.shape} and dtype {label_map.dtype}; pass (H, W) unsigned ids")
    counts = np.zeros((class_count, 2), np.int64)
    # Each memory layout would be compiled separately.
    _accumulate_counts(np.require(label_map, requirements=["C", "W"]), counts)
    return counts


@jit_compile
def _accumulate_counts(label_map: Array, counts: Array) -> None:
    """The run arrays hold the previous row's runs, followed by the current row's."""
    height, width = label_map.shape
    starts = np.empty(2 * width, np.int64)
    stops = np.empty(2 * width, np.int64)
    parents = np.empty(2 * width, np.int64)
    previous_count = 0
    for y in range(height):
        row = label_map[y]
        run_count = previous_count
        first_neighbor = 0
        stop = 0
        while stop < width:
            start = stop
            value = row[start]
            while stop < width and row[stop] == value:
                stop += 1
            if value >= len(counts):
                continue
            starts[run_count], stops[run_count], parents[run_count] = start, stop, run_count
            counts[value, 0] += stop - start
            counts[value, 1] += 1
            while first_neighbor < previous_count and stops[first_neighbor] < start:
                first_neighbor += 1
            for neighbor in range(first_neighbor, previous_count):
                if starts[neighbor] > stop:
                    break
                if label_map[y - 1, starts[neighbor]] == value:
                    root = _find_root(parents, neighbor)
                    if root != run_count:
                        parents[root] = run_count
                        counts[value, 1] -= 1
            run_count += 1
        # A parent always has a higher index than its child, so no run of this row refers to the previous row.
        for index in range(run_count - previous_count):
            source = previous_count + index
            starts[index], stops[index], parents[index] = (
                starts[source],
                stops[source],
                parents[source] - previous_count,
            )
        previous_count = run_count - previous_count


@jit_compile
def _find_root(parents: Array, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index
