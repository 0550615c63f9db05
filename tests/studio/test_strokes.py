import numpy as np
import pytest
from skimage.measure import points_in_poly

from segsprout.studio import strokes
from segsprout.studio.strokes import FilledShape, Stroke, rasterize_stroke

SHAPE = (40, 50)
PIXEL_CENTERS = np.indices(SHAPE)[::-1].reshape(2, -1).T + 0.5


def rasterize_to_bitmap(stroke):
    scribbles = np.full(SHAPE, 255, np.uint8)
    rasterize_stroke(scribbles, stroke)
    return scribbles == stroke.class_id


def compute_segment_distances(start, end):
    direction = end - start
    positions = np.clip((PIXEL_CENTERS - start) @ direction / max(direction @ direction, 1e-9), 0, 1)
    return np.linalg.norm(PIXEL_CENTERS - start - positions[:, None] * direction, axis=1).reshape(SHAPE)


@pytest.mark.parametrize("width", range(1, 13))
@pytest.mark.parametrize("fraction", [0, 0.3, 0.5, 0.9])
def test_lines_and_dots_are_exactly_as_wide_as_the_brush(width, fraction):
    def paint_points(*points):
        return rasterize_to_bitmap(Stroke(np.array(points) + fraction, width, 1))

    assert paint_points((10, 20), (40, 20))[:, 25].sum() == width
    assert paint_points((25, 30), (25, 10))[20].sum() == width
    dot = paint_points((25, 20))
    assert dot.any(axis=0).sum() == dot.any(axis=1).sum() == width


@pytest.mark.parametrize("chunk_span_count", [16, 1 << 18])
def test_a_stroke_paints_the_pixels_within_its_radius(monkeypatch, chunk_span_count):
    monkeypatch.setattr(strokes, "_CHUNK_SPAN_COUNT", chunk_span_count)
    generator = np.random.default_rng(0)
    for width in [*range(1, 20)] * 4:
        points = generator.integers(-15, 65, (4, 2)) + width % 2 / 2
        distances = np.min([compute_segment_distances(*points[index : index + 2]) for index in range(3)], axis=0)
        is_tie = np.isclose(distances, width / 2)
        assert np.array_equal(rasterize_to_bitmap(Stroke(points, width, 1))[~is_tie], (distances < width / 2)[~is_tie])


@pytest.mark.parametrize("chunk_span_count", [16, 1 << 18])
def test_a_shape_paints_the_pixels_inside_an_odd_number_of_rings(monkeypatch, chunk_span_count):
    monkeypatch.setattr(strokes, "_CHUNK_SPAN_COUNT", chunk_span_count)
    generator = np.random.default_rng(0)
    for _ in range(30):
        rings = tuple(generator.uniform(-15, 65, (2, 6, 2)))
        expected = points_in_poly(PIXEL_CENTERS, rings[0]) ^ points_in_poly(PIXEL_CENTERS, rings[1])
        assert np.array_equal(rasterize_to_bitmap(FilledShape(rings, 1)), expected.reshape(SHAPE))


def test_shapes_that_share_an_edge_through_pixel_centers_leave_no_gap_and_do_not_overlap():
    corners = np.array([[5, 5], [25, 5], [25, 25], [5, 25]], float)
    upper, lower = (rasterize_to_bitmap(FilledShape((corners[indices],), 1)) for indices in ([0, 1, 2], [0, 2, 3]))
    assert (upper ^ lower)[5:25, 5:25].all()
    assert upper.sum() + lower.sum() == 20 * 20


@pytest.mark.parametrize("points", [[(-9, -9), (-9, 90), (-20, 0)], [(0, 50), (9, 50), (0, 60)], [(60, 5)] * 3])
def test_geometry_outside_the_image_paints_nothing(points):
    points = np.array(points, float)
    assert not rasterize_to_bitmap(Stroke(points, 4, 1)).any()
    assert not rasterize_to_bitmap(FilledShape((points,), 1)).any()
