import numpy as np
import pytest
from scipy import ndimage

from segsprout.regions.component_counts import count_pixels_and_components


def test_counts_equal_those_of_scipy_on_random_label_maps():
    rng = np.random.default_rng(0)
    for _ in range(200):
        probabilities = rng.dirichlet(np.ones(4))
        label_map = rng.choice(np.array([0, 1, 2, 255], np.uint8), rng.integers(1, 25, 2), p=probabilities)
        bitmaps = [label_map == class_id for class_id in range(4)]
        expected = [[bitmap.sum(), ndimage.label(bitmap, np.ones((3, 3)))[1]] for bitmap in bitmaps]
        assert count_pixels_and_components(label_map, 4).tolist() == expected


def test_signed_label_map_is_rejected():
    with pytest.raises(ValueError, match="unsigned"):
        count_pixels_and_components(np.full((2, 2), -1), 2)
