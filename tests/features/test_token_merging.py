import numpy as np
import pytest
from scipy import ndimage

from segsprout.features.token_merging import _list_adjacent_pairs, merge_adjacent_ward
from segsprout.regions.graph import find_adjacent_regions

REGION_MAP = np.arange(48).reshape(6, 8)
"""A grid in which each cell is a separate region."""


def test_similar_stripes_are_not_merged_unless_they_are_adjacent():
    columns = REGION_MAP.ravel() % 8
    stripe_ids = columns // 2
    features = np.eye(2)[stripe_ids % 2] + 0.05 * np.random.default_rng(0).standard_normal((48, 2))
    merged_ids = merge_adjacent_ward(features, REGION_MAP, 4)
    assert len(set(zip(stripe_ids, merged_ids, strict=True))) == 4


@pytest.mark.parametrize("region_count", [1, 5, 20, 48])
def test_merging_gives_the_requested_number_of_connected_regions(region_count):
    features = np.random.default_rng(region_count).random((48, 3))
    merged_map = merge_adjacent_ward(features, REGION_MAP, region_count)[REGION_MAP]
    component_counts = [ndimage.label(merged_map == region_id)[1] for region_id in range(merged_map.max() + 1)]
    assert component_counts == [1] * region_count


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 11)])
def test_adjacent_pairs_equal_those_of_the_region_graph(shape):
    region_map = np.random.default_rng(0).integers(0, 12, shape, np.int32)
    assert np.array_equal(_list_adjacent_pairs(region_map, 12), find_adjacent_regions(region_map))
