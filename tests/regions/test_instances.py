import numpy as np
import pytest
from scipy import ndimage
from skimage.draw import ellipse

from segsprout import SegsproutError
from segsprout.imaging.calibration import Calibration
from segsprout.regions import watershed
from segsprout.regions.instances import InstanceOptions, iter_instances, parse_instance_options

SPLIT = InstanceOptions(split_touching=True)
UNCALIBRATED = Calibration()


def draw_ellipses(shape, *ellipses):
    """Each ellipse is (row, column, row radius, column radius, rotation)."""
    bitmap = np.zeros(shape, bool)
    for *geometry, rotation in ellipses:
        bitmap[ellipse(*geometry, shape, rotation)] = True
    return bitmap


def test_diagonal_neighbors_are_one_instance_at_the_given_offset():
    (instance,) = iter_instances(np.eye(4, dtype=bool)[1:], InstanceOptions(), UNCALIBRATED, left=10, top=20)
    assert (instance.left, instance.top) == (11, 20)
    assert np.array_equal(instance.bitmap, np.eye(3))


@pytest.mark.parametrize("radius", [6, 12, 40])
def test_touching_discs_of_any_size_are_split_without_losing_a_pixel(radius):
    centers = np.array([(2, 2), (2, 3.6), (3.5, 4.2), (3.6, 5.8)]) * radius
    bitmap = draw_ellipses((5 * radius, 7 * radius), *((*center, radius, radius, 0) for center in centers))
    assert len(list(iter_instances(bitmap, InstanceOptions(), UNCALIBRATED))) == 1
    instances = list(iter_instances(bitmap, SPLIT, UNCALIBRATED))
    coverage = np.zeros(bitmap.shape, int)
    for left, top, crop in instances:
        coverage[top : top + len(crop), left : left + crop.shape[1]] += crop
        assert ndimage.label(crop, np.ones((3, 3)))[1] == 1
        assert crop.sum() == pytest.approx(np.pi * radius**2, rel=0.2)
    assert len(instances) == 4
    assert np.array_equal(coverage, bitmap)


@pytest.mark.parametrize("rotation", np.linspace(0, 1.5, 6))
@pytest.mark.parametrize("radii", [(4, 9), (10, 35), (1, 1)])
def test_a_convex_object_is_not_split(radii, rotation):
    assert len(list(iter_instances(draw_ellipses((80, 80), (40, 40, *radii, rotation)), SPLIT, UNCALIBRATED))) == 1


def test_a_component_above_the_size_limit_stays_whole(monkeypatch):
    monkeypatch.setattr(watershed, "MAX_SPLIT_PIXELS", 100)
    bitmap = draw_ellipses((30, 50), (15, 15, 10, 10, 0), (15, 32, 10, 10, 0))
    assert len(list(iter_instances(bitmap, SPLIT, UNCALIBRATED))) == 1


@pytest.mark.parametrize(("min_area", "expected_count"), [(None, 2), (0.49, 2), ("0.5", 1), ("1px", 2), ("2 PX", 1)])
def test_min_area_is_inclusive_and_in_calibrated_units_or_pixels(min_area, expected_count):
    options = parse_instance_options(False, min_area)
    instances = iter_instances(np.array([[1, 0, 1, 1]], bool), options, Calibration("um", 0.7, 0.7))
    assert len(list(instances)) == expected_count


@pytest.mark.parametrize("min_area", [-1, "nan", "inf", "5um", "px"])
def test_invalid_min_area_is_rejected(min_area):
    with pytest.raises(SegsproutError, match="--min-area is"):
        parse_instance_options(False, min_area)


@pytest.mark.parametrize("shape", [(60, 60), (14, 20, 20)])
def test_the_shortcut_for_small_objects_changes_no_split(shape, monkeypatch):
    field = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(shape), 1.5)
    labels, _ = ndimage.label(field > 0.7 * field.std(), np.ones((3,) * len(shape)))
    bitmaps = [labels[window] == label for label, window in enumerate(ndimage.find_objects(labels), 1)]

    def count_parts():
        return [len(list(watershed.iter_touching_objects(bitmap, [1] * len(shape)))) for bitmap in bitmaps]

    actual = count_parts()
    monkeypatch.setattr(watershed, "_MAX_LEVEL_SET_PIXELS", 0)
    assert actual == count_parts()
    assert min(actual) == 1 < max(actual)
