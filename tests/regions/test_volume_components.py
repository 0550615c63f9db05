import numpy as np
import pytest
from scipy import ndimage

from segsprout.regions.skeleton import downsample_bitmap
from segsprout.regions.volume_components import iter_volume_components


@pytest.mark.parametrize("seed", range(12))
def test_components_equal_those_of_scipy_on_the_whole_volume(seed):
    rng = np.random.default_rng(seed)
    density = 0.02 + 0.02 * seed
    volume = rng.choice(np.uint8([0, 1, 2, 255]), (9, 11, 13), p=[density, density, 0.9 - 2 * density, 0.1])
    expected = set()
    for class_id in (0, 1):
        labels, count = ndimage.label(volume == class_id, np.ones((3, 3, 3)))
        expected |= {(class_id, np.argwhere(labels == label).tobytes()) for label in range(1, count + 1)}
    components = list(iter_volume_components(volume, [0, 1]))
    assert len(components) == len(expected)
    for component in components:
        bitmap = component.build_bitmap()
        voxels = np.argwhere(bitmap) + component.compute_bounds()[0]
        expected.remove((component.class_id, voxels.tobytes()))
        assert component.count_pixels() == len(voxels)
        assert component.compute_centroid() == pytest.approx(voxels.mean(axis=0))
        assert np.array_equal(component.build_bitmap(factor=3), downsample_bitmap(bitmap, 3))


def test_a_component_is_yielded_before_later_slices_are_read():
    slices = iter(np.uint8([1, 1, 0, 1, 1]).reshape(5, 1, 1))
    assert next(iter_volume_components(slices, [1])).count_pixels() == 2
    assert len(list(slices)) == 2
