"""Tracing many bitmaps in one raster."""

import numpy as np
import shapely

from segsprout.formats.maps.tracing import trace_bitmaps


def test_each_outline_is_the_union_of_the_pixels_of_its_bitmap():
    rng = np.random.default_rng(0)
    bitmaps = [rng.random(rng.integers(1, 10, 2)) < 0.7 for _ in range(40)]
    bitmaps = [bitmap for bitmap in bitmaps if bitmap.any()]
    origins = rng.integers(0, 1000, (len(bitmaps), 2))
    for outline, bitmap, origin in zip(trace_bitmaps(bitmaps, origins), bitmaps, origins, strict=True):
        x, y = (np.argwhere(bitmap.T) + origin).T
        expected = shapely.union_all(shapely.box(x, y, x + 1, y + 1))
        assert outline.is_valid
        assert outline.equals(expected)
        assert outline.geom_type == expected.geom_type
