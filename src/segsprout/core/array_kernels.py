"""Numba kernels on plain arrays. Their callers import them on first use, because importing Numba is slow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from segsprout.core.jit import jit_compile


@jit_compile
def accumulate_weighted_rows(
    values: NDArray[np.float32], segment_ids: NDArray[np.int64], weights: NDArray[np.float32], sums: NDArray[np.float32]
) -> None:
    """Add `weights[i] * values[i]` to `sums[segment_ids[i]]` for each row i. `values` is (N, D), `sums` (S, D)."""
    for row in range(len(values)):
        source = values[row]
        target = sums[segment_ids[row]]
        weight = weights[row]
        for i in range(source.size):
            target[i] += weight * source[i]


@jit_compile
def sum_by_label(
    labels: NDArray[Any], values: NDArray[np.float32], label_count: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the count, and the sum of the (N,) `values`, of each of the unsigned `labels` below `label_count`.

    `np.bincount` would first convert both arrays to 64 bits, and holds the GIL while it finds their range.
    """
    counts = np.zeros(label_count, np.int64)
    sums = np.zeros(label_count)
    for i in range(min(len(labels), len(values))):
        if labels[i] < label_count:
            counts[labels[i]] += 1
            sums[labels[i]] += values[i]
    return counts, sums


@jit_compile
def find_row_argmax(values: NDArray[np.float32], indices: NDArray[np.int32]) -> None:
    """Fill the (N,) `indices` with the first maximum of each row of the (N, C) `values`, or 0 for a row of NaN."""
    for row in range(len(values)):
        best_index = 0
        maximum = values[row, 0]
        for i in range(1, values.shape[1]):
            best_index = i if values[row, i] > maximum else best_index
            maximum = max(maximum, values[row, i])
        indices[row] = best_index
