"""Placement of georeferenced mask images by their coordinates.

The part of a label raster that covers an image is presented as a mask file of its own, a `RasterWindow`, so that its
values are interpreted as those of any other mask. `MosaicDecoder` then resamples the class ids to the image's grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from math import isfinite
from typing import IO, Any, TypeVar

import numpy as np

from segsprout.core.annotations import MaskLoader
from segsprout.core.arrays import Mask
from segsprout.core.classes import get_ignore_index
from segsprout.formats.geometry.shapes import PixelBounds, clip_bounds_to_image
from segsprout.formats.maps.extra import is_geo_installed, require_geo_extra
from segsprout.formats.maps.georeferencing import get_image_file, may_have_georeferencing
from segsprout.formats.maps.grids import (
    WGS84,
    GridIndex,
    MapGrid,
    compute_point_bounds,
    format_bounds,
    open_dataset,
    parse_crs,
    read_file_grid,
    read_map_grid,
    wrap_gdal_errors,
)
from segsprout.formats.source import MAX_LABEL_PIXELS, AnnotationSource, exceeds_size_limit
from segsprout.formats.source_files import SourceFile, wrap_parse_errors
from segsprout.imaging.decoders import open_raster
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage

_Data = TypeVar("_Data")
_GRID_TOLERANCE_PIXELS = 0.1
"""Rasters of equal size whose points are this close have the same pixels."""
_TAG_TOLERANCE_PIXELS = 0.75
"""Above the half pixel by which the tags of GeoTIFF's two raster types, pixel-is-area and pixel-is-point, differ."""
_WINDOW_MARGIN_PIXELS = 1


@dataclass(frozen=True, kw_only=True)
class RasterWindow(SourceFile):
    """The pixels of a label raster within `bounds`, which cover the image `image_name`, as a TIFF file."""

    bounds: PixelBounds
    grid: MapGrid
    image_name: str
    image_grid: MapGrid

    @property
    def key(self) -> str:
        """The key in `AnnotationSource.masks`. Several rasters may label parts of one image."""
        return f"{self.name} on {self.image_name}"

    def open(self, max_bytes: int | None = None) -> IO[bytes]:
        """Read only the window, so that the cost does not grow with the size of the raster."""
        with open_dataset(SourceFile(self.name, self.path, self.member)) as dataset:
            import rasterio

            left, top, right, bottom = self.bounds
            pixels = dataset.read(window=((top, bottom), (left, right)))
            profile = {key: dataset.meta[key] for key in ("count", "dtype", "nodata", "transform")}
            with rasterio.MemoryFile() as memory_file:
                with memory_file.open("GTiff", right - left, bottom - top, **profile) as window:
                    window.colorinterp = dataset.colorinterp
                    if dataset.colorinterp[0] == rasterio.enums.ColorInterp.palette:
                        window.write_colormap(1, dataset.colormap(1))
                    window.write(pixels)
                return BytesIO(memory_file.read())

    def read_sidecar(self, suffix: str) -> bytes:
        """A window has no sidecars: GDAL has applied those of the raster."""
        return b""


@dataclass(frozen=True)
class MosaicDecoder:
    """A picklable function that resamples the class ids of windows to their image, by nearest neighbor.

    `parts` are the windows of one image with the decoder of each; later ones are on top. Other pixels are unlabeled.
    """

    parts: Sequence[tuple[RasterWindow, MaskLoader]]
    dtype: np.dtype[Any]

    def __call__(self) -> Mask:
        require_geo_extra(f"Placing {self.parts[0][0]}")
        from rasterio import warp

        ignore_index = get_ignore_index(self.dtype)
        label_map = np.full(self.parts[0][0].image_grid.shape, ignore_index, self.dtype)
        for window, decode in self.parts:
            grid, image_grid = window.grid, window.image_grid
            # GDAL requires a coordinate system, but uses none if the two are equal.
            fallback_crs = grid.crs or image_grid.crs or parse_crs(WGS84)
            with wrap_gdal_errors(window, "a map"):
                warp.reproject(
                    decode(),
                    label_map,
                    src_transform=grid.transform,
                    src_crs=grid.crs or fallback_crs,
                    src_nodata=ignore_index,
                    dst_transform=image_grid.transform,
                    dst_crs=image_grid.crs or fallback_crs,
                    dst_nodata=ignore_index,
                    init_dest_nodata=False,
                )
        return label_map


def align_label_raster(data: _Data, image: ImageSource, source: AnnotationSource) -> _Data | RasterWindow:
    """Return the window of the mask `data` that covers `image`, or `data` itself if its pixels are those of `image`.

    They are unless both have map coordinates, and those differ. Raises SegsproutError if the two do not overlap.
    """
    if not isinstance(data, SourceFile) or isinstance(data, RasterWindow) or isinstance(image, SliceImage):
        return data
    image_file = get_image_file(image)
    if image_file is None or not (may_have_georeferencing(data) and may_have_georeferencing(image_file)):
        return data
    if not is_geo_installed() and not _have_different_extent_tags(data, image_file):
        return data
    require_geo_extra(f"{data} does not cover the same ground as {image.name}. Placing it by its coordinates")
    raster_grid, image_grid = read_file_grid(data), read_map_grid(image)
    if raster_grid is None or image_grid is None:
        return data
    with wrap_gdal_errors(data, "a map"):
        if _have_same_pixels(raster_grid, image_grid):
            return data
        window = _make_window(data, raster_grid, image, image_grid, source)
        if window is None:
            raise source.make_error(_describe_disjoint_extents(data, raster_grid, image, image_grid))
    return window


def list_masked_images(source: AnnotationSource) -> list[str]:
    """Return the names of the images that have a mask image, or windows of label rasters, in `source`."""
    names = (mask.data.image_name if isinstance(mask.data, RasterWindow) else key for key, mask in source.masks.items())
    return list(dict.fromkeys(names))


def check_layer_extent(file: SourceFile, image: ImageSource, source: AnnotationSource) -> None:
    """Raise SegsproutError if `file`, one of several binary masks of `image`, covers other ground than the image."""
    image_file = get_image_file(image)
    if image_file and may_have_georeferencing(file) and _have_different_extent_tags(file, image_file):
        raise source.make_error(
            f"{file.name} is one of several masks that are named after {image.name}, but it covers other ground. "
            "Merge them into one raster of class ids, or give them names that match no image."
        )


def find_raster_windows(
    files: Sequence[SourceFile], source: AnnotationSource
) -> list[tuple[ImageSource, RasterWindow]]:
    """Pair each georeferenced mask among `files` with every image that it overlaps, whatever their names.

    Raises SegsproutError if masks and images have coordinates, but none overlap.
    """
    images = source.context.image_matcher.images
    grids = GridIndex(images, source.context.unreadable_images)
    if not any(map(may_have_georeferencing, files)) or not grids.georeferenced_images:
        return []
    raster_grids = [(file, grid) for file in files if (grid := read_file_grid(file))]
    if not raster_grids:
        return []
    pairs = []
    unplaced_names = []
    for file, raster_grid in raster_grids:
        with wrap_gdal_errors(file, "a map"):
            windows = [
                (image, _make_window(file, raster_grid, image, image_grid, source))
                for image, image_grid in grids.find_nearby_images(raster_grid)
            ]
        pairs += [(image, window) for image, window in windows if window]
        if not any(window for _, window in windows):
            unplaced_names.append(file.name)
    if not pairs:
        raise source.make_error(_describe_disjoint_extents(*raster_grids[0], *grids.georeferenced_images[0]))
    placed_names = {file.name for file, _ in raster_grids}.difference(unplaced_names)
    source.unmatched_names[:] = [name for name in source.unmatched_names if name not in placed_names]
    return pairs


def _make_window(
    file: SourceFile, raster_grid: MapGrid, image: ImageSource, image_grid: MapGrid, source: AnnotationSource
) -> RasterWindow | None:
    """Return the window of `file` that covers `image`, or None if they do not overlap."""
    crs = raster_grid.crs
    left, top, right, bottom = compute_point_bounds(raster_grid.convert_to_pixels(image_grid.sample_points(crs), crs))
    tolerance = _GRID_TOLERANCE_PIXELS
    inner_bounds = (left + tolerance, top + tolerance, right - tolerance, bottom - tolerance)
    # Adjacent tiles share an edge, but no pixel.
    height, width = raster_grid.shape
    if not (isfinite(left) and inner_bounds[0] < width and inner_bounds[1] < height and min(inner_bounds[2:]) > 0):
        return None
    # A projection bends the outline between the sampled points.
    margin = 0 if crs == image_grid.crs else _WINDOW_MARGIN_PIXELS
    bounds = clip_bounds_to_image((left - margin, top - margin, right + margin, bottom + margin), raster_grid.shape)
    assert bounds is not None
    shape = (bounds[3] - bounds[1], bounds[2] - bounds[0])
    if exceeds_size_limit(shape, image):
        raise source.make_error(
            f"the part of {file.name} that covers {image.name} is above the limit of {MAX_LABEL_PIXELS // 10**6} "
            "megapixels. Downscale the labels."
        )
    source.add_note("placed label rasters by their coordinates; the rest of the image is unlabelled", image.name)
    return RasterWindow(
        file.name,
        file.path,
        file.member,
        bounds=bounds,
        grid=raster_grid.derive_grid(np.array([[1, 0, bounds[0]], [0, 1, bounds[1]], [0, 0, 1]]), shape),
        image_name=image.name,
        image_grid=image_grid,
    )


def _have_same_pixels(grid: MapGrid, other_grid: MapGrid) -> bool:
    if grid.shape != other_grid.shape:
        return False
    points = grid.convert_to_pixels(other_grid.sample_points(grid.crs), grid.crs)
    return bool(np.allclose(points, grid.sample_pixels(), rtol=0, atol=_GRID_TOLERANCE_PIXELS))


def _have_different_extent_tags(*files: SourceFile) -> bool:
    """Return whether the GeoTIFF tags of two files give different extents. This works without the `geo` extra."""
    extents = []
    pixel_size = 0.0
    for file in files:
        with wrap_parse_errors(file, "an image"), file.open() as stream:
            raster = open_raster(stream)
        if raster.geotransform is None:
            return False
        matrix = np.reshape(raster.geotransform, (2, 3))
        extents.append(matrix * (*raster.shape[::-1], 1))
        pixel_size = max(pixel_size, np.abs(matrix[:, :2]).max())
    return not np.allclose(extents[0], extents[1], rtol=0, atol=_TAG_TOLERANCE_PIXELS * pixel_size)


def _describe_disjoint_extents(file: SourceFile, grid: MapGrid, image: ImageSource, image_grid: MapGrid) -> str:
    return (
        f"{file.name} covers {format_bounds(grid.compute_bounds(grid.crs), grid.crs)}, which is outside {image.name}, "
        f"at {format_bounds(image_grid.compute_bounds(grid.crs))}. Check that it belongs to this scene, and that its "
        "coordinate system is the right one."
    )
