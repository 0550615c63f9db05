"""Rasterization of shapely geometries in pixel coordinates, by GDAL's rule: a pixel is inside if its center is."""

from collections.abc import Iterator
from math import floor
from typing import Any

import numpy as np

from segsprout.formats.alignment import Size
from segsprout.formats.geometry.shapes import RunLengthMask, clip_bounds_to_image


def rasterize_geometry(geometry: Any, shape: Size, line_width: int = 1) -> list[RunLengthMask]:
    """Return a region for each part of `geometry` that covers a pixel of an image of `shape`.

    Lines and points get `line_width`; at 1, they cover the pixels that they lie in. All coordinates must be finite.
    """
    from rasterio import Affine, features

    regions = []
    for part in _iter_parts(geometry):
        if line_width > 1 and part.geom_type != "Polygon":
            part = part.buffer(line_width / 2)
        min_x, min_y, max_x, max_y = part.bounds
        window = clip_bounds_to_image((min_x, min_y, floor(max_x) + 1, floor(max_y) + 1), shape)
        if window is None:
            continue
        left, top, right, bottom = window
        bitmap = np.zeros((bottom - top, right - left), np.uint8)
        features.rasterize([part], out=bitmap, transform=Affine.translation(left, top))
        if bitmap.any():
            regions.append(RunLengthMask.from_bitmap(bitmap.view(bool), (left, top)))
    return regions


def _iter_parts(geometry: Any) -> Iterator[Any]:
    """Yield the non-empty polygons, lines and points of a geometry, which may be a nested collection."""
    if hasattr(geometry, "geoms"):
        for member in geometry.geoms:
            yield from _iter_parts(member)
    elif not geometry.is_empty:
        yield geometry
