"""Agglomerative clustering of a patch grid by Ward's criterion, constrained to merge only adjacent regions."""

import heapq

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

_STALE_COST_RATIO = 1.001
"""A pair is queued again if its cost has grown by more than this factor since it was queued."""


def merge_adjacent_ward(features: Array, region_map: Array, target_count: int) -> Array:
    """Greedily merge 4-adjacent regions until `target_count` remain.

    The cost of a merge is Ward's: the increase in the sum of squared feature errors over the grid cells.

    Args:
        features: (N, D) mean feature vector of each region.
        region_map: (rows, columns) region index of each grid cell. Every index in 0..N-1 must occur.
        target_count: The number of regions to keep.

    Returns:
        (N,) int32 index of the merged region that contains each input region, numbered consecutively from 0.
    """
    region_count = len(features)
    sizes = np.bincount(region_map.ravel(), minlength=region_count)
    if len(sizes) != region_count or not sizes.all():
        raise ValueError(f"region_map must contain every index of the {region_count} rows of features, and no other")
    means = features.astype(np.float32, order="C")
    pairs = _list_adjacent_pairs(np.ascontiguousarray(region_map, np.int32), region_count)
    return _merge_regions(means, sizes, pairs, region_count - target_count)


@jit_compile
def _list_adjacent_pairs(region_map: Array, region_count: int) -> Array:
    """Return the (E, 2) result of `regions.graph.find_adjacent_regions`, without its hold on the GIL.

    Each region has a sorted linked list of its neighbors with a higher index. Node i < `region_count` heads list i.
    """
    row_count, column_count = region_map.shape
    neighbors = np.empty(region_count + 2 * region_map.size, np.int32)
    next_nodes = np.zeros(len(neighbors), np.int32)
    node_count = region_count
    for row in range(row_count):
        for column in range(column_count):
            right = region_map[row, min(column + 1, column_count - 1)]
            for other in (right, region_map[min(row + 1, row_count - 1), column]):
                node, higher = min(region_map[row, column], other), max(region_map[row, column], other)
                if node == higher:
                    continue
                while next_nodes[node] and neighbors[next_nodes[node]] <= higher:
                    node = next_nodes[node]
                if node < region_count or neighbors[node] != higher:
                    neighbors[node_count] = higher
                    next_nodes[node_count] = next_nodes[node]
                    next_nodes[node] = node_count
                    node_count += 1
    pairs = np.empty((node_count - region_count, 2), np.int64)
    pair_count = 0
    for region in range(region_count):
        node = next_nodes[region]
        while node:
            pairs[pair_count, 0] = region
            pairs[pair_count, 1] = neighbors[node]
            pair_count += 1
            node = next_nodes[node]
    return pairs


@jit_compile
def _compute_ward_cost(means: Array, sizes: Array, a: int, b: int) -> float:
    """Return the increase in the sum of squared errors from merging regions `a` and `b`."""
    mean_a = means[a]
    mean_b = means[b]
    squared_distance = np.float32(0)
    for i in range(mean_a.size):
        squared_distance += (mean_a[i] - mean_b[i]) * (mean_a[i] - mean_b[i])
    return float(squared_distance * sizes[a] * sizes[b] / (sizes[a] + sizes[b]))


@jit_compile
def _find_root(parents: Array, node: int) -> int:
    """Return the root of `node` in a union-find forest, with path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@jit_compile
def _merge_regions(means: Array, sizes: Array, pairs: Array, merge_count: int) -> Array:
    """Perform up to `merge_count` merges, cheapest first, and return the result of `merge_adjacent_ward`.

    `pairs` is the (E, 2) adjacent regions. Costs are updated lazily, when a pair reaches the top of the heap. This
    approximates the exact order closely, because a merge nearly always raises the costs of the pairs that it affects.
    Modifies `means` and `sizes`.
    """
    parents = np.arange(len(sizes))
    heap = [(_compute_ward_cost(means, sizes, pairs[pair, 0], pairs[pair, 1]), pair) for pair in range(len(pairs))]
    heapq.heapify(heap)
    while merge_count > 0 and len(heap) > 0:
        queued_cost, pair = heapq.heappop(heap)
        a = _find_root(parents, pairs[pair, 0])
        b = _find_root(parents, pairs[pair, 1])
        if a == b:
            continue
        cost = _compute_ward_cost(means, sizes, a, b)
        if cost > queued_cost * _STALE_COST_RATIO:
            heapq.heappush(heap, (cost, pair))
            continue
        weight_b = np.float32(sizes[b] / (sizes[a] + sizes[b]))
        for i in range(means.shape[1]):
            means[a, i] += weight_b * (means[b, i] - means[a, i])
        sizes[a] += sizes[b]
        parents[b] = a
        merge_count -= 1
    merged_ids = np.empty(parents.size, np.int32)
    root_count = 0
    for node in range(parents.size):
        merged_ids[node] = root_count
        root_count += parents[node] == node
    for node in range(parents.size):
        merged_ids[node] = merged_ids[_find_root(parents, node)]
    return merged_ids
