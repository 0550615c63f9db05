"""The outlines of many bitmaps as shapely polygons that follow the edges of the pixels.

A call of GDAL's polygonizer costs a millisecond whatever its input, so many bitmaps are traced in one raster.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from segsprout.core.arrays import Array


def trace_bitmaps(bitmaps: Sequence[Array], origins: Array) -> Array:
    """Return the (N,) outlines of N non-empty (H, W) bool `bitmaps`, whose corners are at the (N, 2) x, y `origins`.

    Parts that touch only at corners form a multipolygon, which keeps it valid.
    """
    # Widths within a group differ by less than a factor of two, which bounds the padding.
    indices_by_group = defaultdict(list)
    for index, bitmap in enumerate(bitmaps):
        indices_by_group[bitmap.shape[1].bit_length()].append(index)
    outlines = np.empty(len(bitmaps), object)
    for indices in indices_by_group.values():
        outlines[indices] = _trace_column([bitmaps[index] for index in indices], origins[indices])
    return outlines


def _trace_column(bitmaps: Sequence[Array], origins: Array) -> Array:
    """Implement `trace_bitmaps` with one raster, in which an empty row follows each bitmap."""
    import shapely
    from rasterio import features

    tops = np.cumsum([0, *(len(bitmap) + 1 for bitmap in bitmaps)])
    raster = np.zeros((tops[-1], max(bitmap.shape[1] for bitmap in bitmaps)), bool)
    for top, bitmap in zip(tops.tolist(), bitmaps, strict=False):
        raster[top : top + len(bitmap), : bitmap.shape[1]] = bitmap

    parts = [geometry["coordinates"] for geometry, _ in features.shapes(raster.view(np.uint8), mask=raster)]
    rings = list(chain.from_iterable(parts))
    points = np.fromiter(chain.from_iterable(chain.from_iterable(rings)), np.float64).reshape(-1, 2)
    ring_offsets, part_offsets = (np.cumsum([0, *map(len, items)]) for items in (rings, parts))
    point_owners = np.searchsorted(tops, points[:, 1], side="right") - 1
    points[:, 1] -= tops[point_owners]
    points += origins[point_owners]
    polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, (ring_offsets, part_offsets))

    part_owners = point_owners[ring_offsets[part_offsets[:-1]]]
    order = np.argsort(part_owners, kind="stable")
    outlines = shapely.multipolygons(polygons[order], indices=part_owners[order])
    is_single = shapely.get_num_geometries(outlines) == 1
    return np.asarray(np.where(is_single, shapely.get_geometry(outlines, 0), outlines))
