"""Perimeter and skeleton length against shapes whose true values follow from geometry."""

import numpy as np
import pytest
from scipy import ndimage

from segsprout.regions.perimeter import measure_perimeter
from segsprout.regions.skeleton import downsample_bitmap, measure_skeleton_length

SPACINGS = [(1, 1), (1.5, 0.5)]


def make_grid(spacing, radius=70):
    """Return the physical coordinates of the pixel centers, slightly off the symmetry axes."""
    return np.meshgrid(*(np.arange(-radius, radius, size) + 0.13 * size for size in spacing), indexing="ij")


def draw_bar(y, x, length, width, degrees):
    angle = np.radians(degrees)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    return (abs(along) < length / 2) & (abs(across) < width / 2)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 30), (2, 2), (40, 3), (10, 25)])
def test_perimeter_of_a_rectangle_is_exact(height, width):
    assert measure_perimeter(np.ones((height, width), bool), 0.5, 3) == 2 * (0.5 * width + 3 * height)


def test_perimeter_includes_holes_and_concave_corners():
    bitmap = np.ones((30, 30), bool)
    bitmap[:10, :10] = bitmap[15:25, 15:20] = False
    assert measure_perimeter(bitmap) == 120 + 30


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("width", [3, 8])
def test_bars_at_any_angle(spacing, width):
    for degrees in np.linspace(0, 90, 13):
        bitmap = draw_bar(*make_grid(spacing), 100, width, degrees)
        assert measure_skeleton_length(bitmap, spacing) == pytest.approx(100, rel=0.02 if spacing == (1, 1) else 0.06)
        assert measure_perimeter(bitmap, *spacing[::-1]) == pytest.approx(200 + 2 * width, rel=0.03)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_disc_and_ring(spacing):
    radii = np.hypot(*make_grid(spacing))
    assert measure_perimeter(radii < 30, *spacing[::-1]) == pytest.approx(60 * np.pi, rel=0.02)
    assert measure_skeleton_length(radii < 30, spacing) == pytest.approx(60, rel=0.03)
    assert measure_skeleton_length(abs(radii - 40) < 4, spacing) == pytest.approx(80 * np.pi, rel=0.01)


def test_lines_of_one_pixel_are_exact():
    assert measure_skeleton_length(np.ones((1, 1), bool), (2, 2)) == 2
    assert measure_skeleton_length(np.ones((1, 50), bool), (3, 2)) == 100
    assert measure_skeleton_length(np.eye(50, dtype=bool), (3, 4)) == pytest.approx(250)


def test_branches_add_up_and_a_rough_outline_adds_nothing():
    y, x = make_grid((1, 1))
    cross = draw_bar(y, x, 120, 9, 20) | draw_bar(y, x, 80, 9, 110)
    assert measure_skeleton_length(cross, (1, 1)) == pytest.approx(200, rel=0.03)
    bumps = ndimage.binary_dilation(cross) & (np.random.default_rng(0).random(cross.shape) < 0.3)
    assert measure_skeleton_length(cross | bumps, (1, 1)) == pytest.approx(200, rel=0.06)


def test_a_thick_bar_is_thinned_at_a_lower_resolution():
    assert measure_skeleton_length(np.ones((200, 900), bool), (1, 1)) == pytest.approx(900, rel=0.01)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 1)])
def test_tube_torus_and_sphere_in_three_dimensions(spacing):
    z, y, x = make_grid(spacing, 32)
    along = (z + 2 * y + 2 * x) / 3
    tube = (abs(along) < 30) & (z**2 + y**2 + x**2 - along**2 < 4**2)
    assert measure_skeleton_length(tube, spacing) == pytest.approx(60, rel=0.05 if spacing == (1, 1, 1) else 0.1)
    torus = np.hypot(np.hypot(y, x) - 24, z) < 5
    assert measure_skeleton_length(torus, spacing) == pytest.approx(48 * np.pi, rel=0.04)
    assert measure_skeleton_length(z**2 + y**2 + x**2 < 15**2, spacing) == pytest.approx(30, rel=0.1)


def test_downsampling_keeps_thin_lines():
    assert np.array_equal(downsample_bitmap(np.eye(7, dtype=bool), 3), np.eye(3))


def test_random_components_have_a_positive_length_and_perimeter():
    rng = np.random.default_rng(0)
    for shape in [(12, 12)] * 60 + [(5, 6, 6)] * 30:
        labels, count = ndimage.label(rng.random(shape) < rng.uniform(0.1, 0.9), np.ones((3,) * len(shape)))
        for bitmap in (labels == label for label in range(1, count + 1)):
            assert 0 < measure_skeleton_length(bitmap, rng.uniform(0.5, 2, len(shape))) < np.inf
            assert bitmap.ndim == 3 or measure_perimeter(bitmap) >= 4
