"""The oriented watershed transform (OWT) and the ultrametric contour map (UCM).

Both are from "Contour Detection and Hierarchical Image Segmentation". The paper splits each watershed arc into straight
segments to find its orientation. Here each point of an arc takes the orientation of the arc's chord within 3 pixels of
that point, which needs no contour tracing.
"""

from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.core.jit import jit_compile
from segsprout.regions.gradients import ANGLE_STEP, ORIENTATION_COUNT
from segsprout.regions.graph import RegionGraph, aggregate_boundaries, find_boundary_pixel_pairs
from segsprout.regions.watershed_cut import compute_watershed

try:
    import higra
except ModuleNotFoundError as error:
    raise SegsproutError(
        "The sgp method needs Higra, which is not installed: it has no wheels for Linux or Windows on Arm. "
        "Use the default method, or compile Higra from its source with a C++ compiler."
    ) from error

_CHORD_RADIUS = 3


@dataclass(frozen=True)
class Segmentation:
    """A partition of an image: the (H, W) int32 region `map`, and its region adjacency `graph`."""

    map: Array
    graph: RegionGraph


def oriented_watershed(gradients: Array) -> Segmentation:
    """Over-segment an image into the watershed basins of its (8, H, W) oriented `gradients`.

    The strength of a boundary is the mean along it of the gradient at the boundary's local orientation.
    """
    if gradients.ndim != 3 or len(gradients) != ORIENTATION_COUNT:
        raise ValueError(f"gradients has shape {gradients.shape}; expected ({ORIENTATION_COUNT}, H, W)")
    basins = compute_watershed(gradients.max(axis=0))
    first_pixels, second_pixels = find_boundary_pixel_pairs(basins)
    normals = _estimate_boundary_normals(basins, first_pixels, second_pixels)
    angles = np.arctan2(normals[:, 0], normals[:, 1])
    orientations = np.rint(angles / ANGLE_STEP).astype(np.intp) % ORIENTATION_COUNT
    flat_gradients = gradients.reshape(ORIENTATION_COUNT, -1)
    graph = aggregate_boundaries(
        region_count=int(basins.max()) + 1,
        first_regions=basins.take(first_pixels),
        second_regions=basins.take(second_pixels),
        lengths=np.ones(len(first_pixels)),
        strengths=(flat_gradients[orientations, first_pixels] + flat_gradients[orientations, second_pixels]) / 2,
    )
    return Segmentation(basins, graph)


def cut_hierarchy(finest: Segmentation, max_region_count: int) -> Segmentation:
    """Merge the regions of `finest` across the weakest boundary until at most `max_region_count` remain.

    This is average-linkage agglomerative clustering of the region adjacency graph. In the result, a boundary's
    strength is its UCM value: the calibrated level, from 0 to 1, at which further merging would remove it.
    """
    if max_region_count < 1:
        raise ValueError(f"max_region_count is {max_region_count}; expected 1 or more")
    fine_graph = finest.graph
    leaf_count = fine_graph.region_count
    if leaf_count == 1:
        return finest
    first_leaves, second_leaves = fine_graph.pairs.T
    higra_graph = higra.UndirectedGraph(leaf_count)
    higra_graph.add_edges(first_leaves, second_leaves)
    tree, levels = higra.binary_partition_tree_average_linkage(higra_graph, fine_graph.strengths, fine_graph.lengths)

    # Inner nodes are numbered in the order of merging. Cutting by that order gives the exact count even if levels tie.
    merge_ranks = np.maximum(np.arange(tree.num_vertices()) - leaf_count + 1, 0)
    merge_count = max(leaf_count - max_region_count, 0)
    cut_nodes = higra.labelisation_horizontal_cut_from_threshold(tree, merge_ranks, merge_count)
    _, leaf_to_region = np.unique(cut_nodes, return_inverse=True)
    graph = aggregate_boundaries(
        region_count=int(leaf_to_region.max()) + 1,
        first_regions=leaf_to_region[first_leaves],
        second_regions=leaf_to_region[second_leaves],
        lengths=fine_graph.lengths,
        strengths=calibrate_strengths(levels[tree.lowest_common_ancestor(first_leaves, second_leaves)]),
    )
    return Segmentation(leaf_to_region.astype(np.int32)[finest.map], graph)


def calibrate_strengths(strengths: Array) -> Array:
    """Convert gPb `strengths` to the probability that a human annotator marks a contour there.

    The sigmoid's coefficients are the published ones. It is then rescaled so that a strength of 0 maps to 0.
    """
    sigmoid = 1 / (1 + np.exp(2.7487 - 11.1189 * strengths))
    return np.asarray(np.clip((sigmoid - 0.0602) / 0.9398, 0, 1))


@jit_compile
def _estimate_boundary_normals(basins: Array, first_pixels: Array, second_pixels: Array) -> Array:
    """Estimate the boundary's normal at each of the P pixel pairs of `find_boundary_pixel_pairs`.

    Within a window around the pair, the unit steps from its first basin into its second add up to the normal of the
    boundary's chord. Returns these sums as (P, 2) int32 vectors (y, x), which are not normalized.
    """
    height, width = basins.shape
    normals = np.zeros((first_pixels.size, 2), np.int32)
    for pair in range(first_pixels.size):
        row = first_pixels[pair] // width
        column = first_pixels[pair] % width
        first = basins[row, column]
        second = basins[second_pixels[pair] // width, second_pixels[pair] % width]
        normal_y = normal_x = 0
        for y in range(max(row - _CHORD_RADIUS, 0), min(row + _CHORD_RADIUS + 1, height)):
            next_y = min(y + 1, height - 1)
            for x in range(max(column - _CHORD_RADIUS, 0), min(column + _CHORD_RADIUS + 1, width)):
                current = basins[y, x]
                below = basins[next_y, x]
                right = basins[y, min(x + 1, width - 1)]
                normal_y += int((current == first) & (below == second)) - int((current == second) & (below == first))
                normal_x += int((current == first) & (right == second)) - int((current == second) & (right == first))
        normals[pair, 0] = normal_y
        normals[pair, 1] = normal_x
    return normals
