"""The map coordinates of a raster's pixels, read through rasterio, and transformations between coordinate systems."""

from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.formats.alignment import Size, compute_orientation_matrix
from segsprout.formats.geometry.shapes import Bounds
from segsprout.formats.maps.extra import require_geo_extra
from segsprout.formats.maps.georeferencing import find_sidecars, get_image_file, may_have_georeferencing
from segsprout.formats.source_files import SourceFile, make_source_file, wrap_parse_errors
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import split_slice_name

WGS84 = "EPSG:4326"

_RASTER_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "GIF", "WEBP"]
"""The only GDAL drivers that may open a user's raster. None of these formats can refer to a remote resource."""
_LATTICE_SIDE = 17


@dataclass(frozen=True)
class MapGrid:
    """The location of a raster on the map.

    Attributes:
        crs: A rasterio `CRS`, or None if the file has map coordinates but does not name their system.
        transform: The `Affine` from pixel (x, y), with (0, 0) at the top left corner, to map (x, y).
        shape: (height, width) in pixels.
    """

    crs: Any
    transform: Any
    shape: Size

    def derive_grid(self, matrix: Array, shape: Size) -> "MapGrid":
        """Return the grid of a raster of `shape` whose pixels the (3, 3) affine `matrix` maps to those of this one."""
        from rasterio import Affine

        return MapGrid(self.crs, Affine(*(np.reshape(self.transform, (3, 3)) @ matrix).flat[:6]), shape)

    def convert_to_map(self, points: Array, crs: Any) -> Array:
        """Convert (N, 2) pixel coordinates to coordinates in `crs`."""
        return reproject_points(_apply_affine(self.transform, points), self.crs, crs)

    def convert_to_pixels(self, points: Array, crs: Any) -> Array:
        """Convert (N, 2) coordinates in `crs` to pixel coordinates. They are NaN where the projection is undefined."""
        return _apply_affine(~self.transform, reproject_points(points, crs, self.crs))

    def convert_geometries(self, geometries: Array, crs: Any) -> Array:
        """Apply `convert_to_pixels` to an array of shapely geometries. One with an undefined point becomes None."""
        import shapely

        points, indices = shapely.get_coordinates(geometries, return_index=True)
        pixels = self.convert_to_pixels(points, crs)
        converted: Array = shapely.set_coordinates(geometries.copy(), np.nan_to_num(pixels))
        converted[indices[np.isnan(pixels).any(axis=1)]] = None
        return converted

    def sample_pixels(self) -> Array:
        """Return the (N, 2) pixel coordinates of a lattice over the raster, including its corners."""
        height, width = self.shape
        x, y = np.meshgrid(np.linspace(0, width, _LATTICE_SIDE), np.linspace(0, height, _LATTICE_SIDE))
        return np.column_stack([x.ravel(), y.ravel()])

    def sample_points(self, crs: Any) -> Array:
        """Return `sample_pixels` as coordinates in `crs`."""
        return self.convert_to_map(self.sample_pixels(), crs)

    def compute_bounds(self, crs: Any) -> Bounds:
        """Return (min x, min y, max x, max y) of the raster in `crs`."""
        return compute_point_bounds(self.sample_points(crs))


class GridIndex:
    """The grids of a dataset's images, each read on first use. `unreadable_names` have none."""

    def __init__(self, images: Mapping[str, ImageSource], unreadable_names: Container[str] = ()) -> None:
        self._images = images
        self._unreadable_names = unreadable_names
        self._grids: dict[str, MapGrid | None] = {}
        self._trees: dict[str, Any] = {}

    def get_grid(self, image: ImageSource) -> MapGrid | None:
        """Return the result of `read_map_grid`, which the slices of a stack share."""
        if image.name in self._unreadable_names:
            return None
        file_name, _ = split_slice_name(image.name)
        if file_name not in self._grids:
            self._grids[file_name] = read_map_grid(image)
        return self._grids[file_name]

    @cached_property
    def georeferenced_images(self) -> list[tuple[ImageSource, MapGrid]]:
        return [(image, grid) for image in self._images.values() if (grid := self.get_grid(image))]

    def find_nearby_images(self, grid: MapGrid) -> list[tuple[ImageSource, MapGrid]]:
        """Return the images whose bounding box, in the coordinate system of `grid`, intersects that of `grid`."""
        import shapely

        key = str(grid.crs)
        if key not in self._trees:
            bounds = [image_grid.compute_bounds(grid.crs) for _, image_grid in self.georeferenced_images]
            self._trees[key] = shapely.STRtree(shapely.box(*np.transpose(bounds)))
        indices = self._trees[key].query(shapely.box(*grid.compute_bounds(grid.crs)))
        return [self.georeferenced_images[index] for index in sorted(indices)]


def read_map_grid(image: ImageSource) -> MapGrid | None:
    """Return the grid of `image` after its EXIF orientation, or None if it has no affine georeferencing."""
    file = get_image_file(image)
    grid = None if file is None else read_file_grid(file)
    if grid is None:
        return None
    # Georeferencing refers to the stored pixels.
    return grid.derive_grid(compute_orientation_matrix(getattr(image, "orientation", 1), image.shape), image.shape)


def read_file_grid(file: SourceFile) -> MapGrid | None:
    """Return the grid of the stored pixels of `file`, or None if it has no affine georeferencing."""
    if not may_have_georeferencing(file):
        return None
    with open_dataset(file) as dataset:
        if dataset.transform.is_identity or dataset.transform.is_degenerate:
            return None
        return MapGrid(dataset.crs or _read_projection_file(file), dataset.transform, dataset.shape)


def serialize_grid(grid: MapGrid) -> BytesIO:
    """Return a GeoTIFF of one pixel with the georeferencing of `grid`. Version 1.0 always names the map's unit."""
    import rasterio

    with rasterio.MemoryFile() as memory_file:
        memory_file.open("GTiff", 1, 1, 1, grid.crs, grid.transform, "uint8", GEOTIFF_VERSION="1.0").close()
        return BytesIO(memory_file.read())


@contextmanager
def open_dataset(file: SourceFile) -> Iterator[Any]:
    """Open a raster as a rasterio dataset. In the block, GDAL's errors become SegsproutError."""
    require_geo_extra(f"Reading the map coordinates of {file}")
    import rasterio

    # Listing a directory of many images for each of them would take quadratic time.
    with wrap_gdal_errors(file, "a map"), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), ExitStack() as stack:
        path = str(file.path.absolute())
        if file.member is not None:
            path = stack.enter_context(rasterio.MemoryFile(file.open().read())).name
        yield stack.enter_context(rasterio.DatasetReader(path, driver=_RASTER_DRIVERS))


@contextmanager
def wrap_gdal_errors(file_name: object, format_name: str) -> Iterator[None]:
    """Apply `wrap_parse_errors`, also to the exceptions of rasterio and shapely, and keep GDAL from printing them."""
    import rasterio
    from rasterio._err import CPLE_BaseError
    from shapely.errors import ShapelyError

    error_types = (rasterio.errors.RasterioError, CPLE_BaseError, ShapelyError)
    with wrap_parse_errors(file_name, format_name, *error_types), rasterio.Env():
        yield


def parse_crs(text: str) -> Any:
    """Parse `EPSG:CODE` or WKT. Unlike `CRS.from_user_input`, this never interprets `text` as a path or a URL."""
    from rasterio.crs import CRS

    authority, _, code = text.partition(":")
    return CRS.from_epsg(int(code)) if authority == "EPSG" else CRS.from_wkt(text.strip())


def reproject_points(points: Array, source_crs: Any, target_crs: Any) -> Array:
    """Transform (N, 2) (x, y) `points`; longitude is x. If either system is None, they are taken to be the same.

    A point outside the domain of a projection becomes NaN.
    """
    from rasterio._err import CPLE_AppDefinedError
    from rasterio.warp import transform

    if source_crs is None or target_crs is None or source_crs == target_crs or not len(points):
        return points
    try:
        transformed = np.column_stack(transform(source_crs, target_crs, points[:, 0], points[:, 1]))
    except CPLE_AppDefinedError:
        # rasterio rejects all points if one fails.
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        return np.concatenate([reproject_points(half, source_crs, target_crs) for half in np.array_split(points, 2)])
    return np.where(np.isfinite(transformed), transformed, np.nan)


def compute_point_bounds(points: Array) -> Bounds:
    """Return (min x, min y, max x, max y) of (N, 2) `points` without NaN. The result is NaN if there are no others."""
    min_x, min_y = np.fmin.reduce(points, initial=np.nan).tolist()
    max_x, max_y = np.fmax.reduce(points, initial=np.nan).tolist()
    return min_x, min_y, max_x, max_y


def format_bounds(bounds: Bounds, crs: Any = None) -> str:
    """Format (min x, min y, max x, max y) for a message, with the code of `crs` if it has one."""
    min_x, min_y, max_x, max_y = bounds
    epsg_code = crs.to_epsg() if crs else None
    suffix = f" in EPSG:{epsg_code}" if epsg_code else ""
    return f"x {min_x:.8g} to {max_x:.8g}, y {min_y:.8g} to {max_y:.8g}{suffix}"


def _apply_affine(transform: Any, points: Array) -> Array:
    matrix = np.reshape(transform, (3, 3))
    return np.asarray(points @ matrix[:2, :2].T + matrix[:2, 2])


def _read_projection_file(file: SourceFile) -> Any:
    """Return the coordinate system in the `.prj` beside a raster, which GDAL does not read, or None."""
    path = None if file.member else find_sidecars(file.path).get(".prj")
    if path is None:
        return None
    with wrap_gdal_errors(path, "a coordinate system"):
        return parse_crs(make_source_file(path).read_text())
