import subprocess
import sys

import higra
import numpy as np
import pytest
from skimage.measure import label

from segsprout.regions.graph import build_region_graph
from segsprout.regions.hierarchy import (
    Segmentation,
    calibrate_strengths,
    cut_hierarchy,
    oriented_watershed,
)
from segsprout.regions.watershed_cut import compute_watershed


def is_same_partition(first_map, second_map):
    """Return whether two region maps are equal up to a renumbering."""
    distinct_pairs = set(zip(first_map.ravel(), second_map.ravel(), strict=True))
    return len(distinct_pairs) == len(np.unique(first_map)) == len(np.unique(second_map))


def merge_one_boundary_at_a_time(finest_map, strength_map):
    """A reference for `cut_hierarchy`.

    Returns the region map for each region count, and the strength at which each pair of the finest regions is merged.
    """
    leaf_count = finest_map.max() + 1
    region_maps = {leaf_count: finest_map}
    merge_levels = np.zeros((leaf_count, leaf_count))
    for region_count in range(leaf_count, 1, -1):
        region_map = region_maps[region_count]
        graph = build_region_graph(region_map, strength_map)
        first, second = graph.pairs[graph.strengths.argmin()]
        first_leaves = np.unique(finest_map[region_map == first])
        second_leaves = np.unique(finest_map[region_map == second])
        merge_levels[np.ix_(first_leaves, second_leaves)] = graph.strengths.min()
        merge_levels[np.ix_(second_leaves, first_leaves)] = graph.strengths.min()
        _, renumbered = np.unique(np.where(region_map == second, first, region_map), return_inverse=True)
        region_maps[region_count - 1] = renumbered.reshape(finest_map.shape)
    return region_maps, merge_levels


def test_watershed_basins_meet_at_the_ridge():
    basins = compute_watershed(np.tile([0.0, 1, 5, 6, 2, 0], (3, 1)))
    assert is_same_partition(basins, np.tile([0, 0, 0, 1, 1, 1], (3, 1)))


def compute_higra_watershed(strength_map):
    graph = higra.get_4_adjacency_graph(strength_map.shape)
    return higra.labelisation_watershed(graph, higra.weight_graph(graph, strength_map, higra.WeightFunction.mean))


@pytest.mark.parametrize("shape", [(1, 2), (1, 30), (30, 1), (23, 31)])
def test_watershed_matches_higra(shape):
    strength_map = np.random.default_rng(0).random(shape)
    assert is_same_partition(compute_watershed(strength_map), compute_higra_watershed(strength_map))


@pytest.mark.parametrize("level_count", [1, 2, 4])
def test_watershed_of_plateaus_has_one_connected_basin_for_each_minimum(level_count):
    strength_map = np.random.default_rng(0).integers(level_count, size=(12, 14)).repeat(2, 0).repeat(3, 1) / 4
    basins = compute_watershed(strength_map)
    assert np.unique(basins).tolist() == list(range(compute_higra_watershed(strength_map).max()))
    assert label(basins + 1, connectivity=1).max() == basins.max() + 1


@pytest.mark.parametrize(("is_vertical", "expected_strength"), [(True, 1), (False, 5)])
def test_boundary_strength_is_the_gradient_at_its_orientation(is_vertical, expected_strength):
    ridge = np.tile([0.0, 0.5, 1, 1, 0.5, 0], (9, 1))
    gradients = np.arange(1, 9)[:, None, None] * (ridge if is_vertical else ridge.T)
    assert oriented_watershed(gradients).graph.strengths.tolist() == [expected_strength]


@pytest.mark.parametrize("max_region_count", [1, 2, 9, 30, 99])
def test_cut_matches_merging_one_boundary_at_a_time(max_region_count):
    finest_map = np.arange(30).reshape(5, 6).repeat(2, axis=0).repeat(3, axis=1)
    strength_map = np.random.default_rng(0).random(finest_map.shape) / 2
    expected_count = min(max_region_count, 30)
    region_maps, merge_levels = merge_one_boundary_at_a_time(finest_map, strength_map)

    cut = cut_hierarchy(Segmentation(finest_map, build_region_graph(finest_map, strength_map)), max_region_count)

    assert is_same_partition(cut.map, region_maps[expected_count])
    assert cut.graph.region_count == cut.map.max() + 1 == expected_count
    region_to_leaf = np.array([finest_map[cut.map == region][0] for region in range(expected_count)])
    first_leaves, second_leaves = region_to_leaf[cut.graph.pairs].T
    np.testing.assert_allclose(cut.graph.strengths, calibrate_strengths(merge_levels[first_leaves, second_leaves]))


def test_calibration_matches_hand_calculation():
    probabilities = calibrate_strengths(np.array([0, 2.7487 / 11.1189, 2]))
    assert probabilities == pytest.approx([0, 0.4398 / 0.9398, 1], abs=1e-3)


def test_only_sgp_needs_higra_and_its_absence_is_explained():
    script = """
import sys
sys.modules["higra"] = None
from segsprout.methods import get_method
get_method("sprout"), get_method("feaboost")
print("imported")
get_method("sgp")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.stdout == "imported\n"
    assert "SegsproutError: The sgp method needs Higra" in process.stderr
