"""Helpers that write georeferenced rasters and vector layers through GDAL."""

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from labelled import IMAGE_SHAPE
from rasterio.warp import transform
from synthetic_data import render_image

UTM = "EPSG:32633"
WEST, NORTH, PIXEL_SIZE = 500_000, 5_800_000, 10
CLASS_NAMES = ("field", "town", "water")


def make_transform(left=0, top=0, scale=1):
    """Return the affine transform of a raster whose corner is at the pixel (`left`, `top`) of the default grid."""
    size = PIXEL_SIZE * scale
    return rasterio.Affine(size, 0, WEST + left * PIXEL_SIZE, 0, -size, NORTH - top * PIXEL_SIZE)


def write_raster(path, pixels=None, left=0, top=0, scale=1, **profile):
    """Write (H, W) or (H, W, bands) `pixels`, by default a gray image. `profile` overrides rasterio's options."""
    bands = np.moveaxis(np.atleast_3d(np.full((*IMAGE_SHAPE, 3), 9, np.uint8) if pixels is None else pixels), 2, 0)
    count, height, width = bands.shape
    profile = {"driver": "GTiff", "crs": UTM, "transform": make_transform(left, top, scale), **profile}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=bands.dtype, **profile) as dataset:
        dataset.write(bands)
    return path


def convert_to_map(geometries, crs=UTM):
    """Convert geometries from pixels of the default grid to coordinates in `crs`."""

    def convert_points(points):
        x, y = WEST + points[:, 0] * PIXEL_SIZE, NORTH - points[:, 1] * PIXEL_SIZE
        return np.column_stack(transform(UTM, crs or UTM, x, y))

    return shapely.transform(np.array(geometries, object), convert_points)


def write_layer(path, geometries, attributes=None, crs=UTM, **options):
    """Write geometries, given in pixels of the default grid, in the format that the suffix of `path` names."""
    attributes = attributes or {}
    columns = [np.array(values, object if isinstance(values[0], str) else None) for values in attributes.values()]
    wkb_geometries = shapely.to_wkb(convert_to_map(geometries, crs))
    pyogrio.raw.write(path, wkb_geometries, columns, list(attributes), geometry_type="Unknown", crs=crs, **options)
    return path


def write_scene(directory, mislabeled_row=None, margin=0):
    """Write `scenes/scene.tif`, three stripes, and `training.gpkg`, three polygons in each. Returns the true mask."""
    mask = np.repeat(np.arange(3, dtype=np.uint8), 64)[None].repeat(192, axis=0)
    pixels = np.pad(render_image(mask), ((margin, 0), (margin, 0), (0, 0)))
    write_raster(directory / "scenes/scene.tif", pixels, left=-margin, top=-margin, nodata=0 if margin else None)
    cells = [(row, column) for column in range(3) for row in range(3)]
    polygons = [shapely.box(64 * x + 20, 64 * y + 20, 64 * x + 44, 64 * y + 44) for y, x in cells]
    names = [CLASS_NAMES[2 if (row, column) == (mislabeled_row, 0) else column] for row, column in cells]
    write_layer(directory / "training.gpkg", polygons, {"cover": names}, "EPSG:4326")
    return mask
