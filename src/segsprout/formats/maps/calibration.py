"""The calibration of any image file: from its TIFF tags, or from the map coordinates that only GDAL can read.

The latter are in JPEG 2000 metadata, an `.aux.xml` or a world file, or in GeoTIFF 1.1 tags, which omit the map's unit.
"""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from segsprout.core.errors import SegsproutError
from segsprout.formats.maps.extra import is_geo_installed
from segsprout.formats.maps.georeferencing import has_geotransform_sidecar
from segsprout.formats.maps.grids import read_map_grid, serialize_grid, wrap_gdal_errors
from segsprout.formats.source_files import make_source_file
from segsprout.imaging.calibration import (
    Calibration,
    apply_pixel_size,
    create_map_calibration,
    may_have_calibration,
    read_calibration,
)
from segsprout.imaging.decoders import open_raster
from segsprout.imaging.discovery import JPEG_2000_SUFFIXES
from segsprout.imaging.pam import PAM_SUFFIX
from segsprout.imaging.settings import ImageSettings
from segsprout.imaging.sources import FileImage

_SIDECAR_ENDINGS = ("w", ".wld", PAM_SUFFIX)
"""The name of a world file ends in "w", as in `a.jgw`, or in ".wld"."""
_HEADER_SETTINGS = ImageSettings(max_megapixels=float("inf"))


class CalibrationReader:
    """Reads calibrations, and overrides their sizes with `pixel_size`. It lists each directory once."""

    def __init__(self, pixel_size: Calibration | None = None) -> None:
        self._pixel_size = pixel_size
        self._has_sidecars = cache(_has_sidecars)

    def may_have_calibration(self, path: Path) -> bool:
        """Return False if file names alone show that the file has no calibration."""
        return may_have_calibration(path) or _is_jpeg_2000(path) or self._has_sidecars(path.parent)

    def read(self, path: Path) -> Calibration:
        """Return the calibration of an image file, which is uncalibrated if the file has none or cannot be read."""
        calibration = read_calibration(path)
        try:
            if self._needs_gdal(path, calibration):
                calibration = _read_gdal_calibration(path, calibration)
        except SegsproutError as error:
            calibration = Calibration(problem=f"its map coordinates cannot be read ({error})")
        return apply_pixel_size(calibration, self._pixel_size)

    def _needs_gdal(self, path: Path, tag_calibration: Calibration) -> bool:
        is_geotiff = tag_calibration.projection is not None
        if tag_calibration.is_calibrated != is_geotiff:
            # The file is a GeoTIFF without a unit, or has the calibration of ImageJ or OME.
            return is_geotiff
        has_sidecar = self._has_sidecars(path.parent) and has_geotransform_sidecar(make_source_file(path))
        return has_sidecar or _is_jpeg_2000(path)


def _read_gdal_calibration(path: Path, tag_calibration: Calibration) -> Calibration:
    """Interpret the GeoTIFF tags that GDAL would write for the file. `tag_calibration` is that of its own tags."""
    import tifffile

    if not is_geo_installed():
        problem = "its map coordinates, if it has any, need the geo extra"
        return tag_calibration if tag_calibration.is_calibrated else replace(tag_calibration, problem=problem)
    grid = read_map_grid(FileImage(path.name, path, _HEADER_SETTINGS))
    if grid is None:
        return tag_calibration
    if grid.crs is None:
        return replace(tag_calibration, problem="it has map coordinates but no coordinate system")
    with wrap_gdal_errors(path, "a map"):
        stream = serialize_grid(grid)
        raster = replace(open_raster(stream), shape=grid.shape)
        stream.seek(0)
        return create_map_calibration(raster, tifffile.TiffFile(stream).geotiff_metadata or {})


def _is_jpeg_2000(path: Path) -> bool:
    return path.suffix.lower() in JPEG_2000_SUFFIXES


def _has_sidecars(directory: Path) -> bool:
    """Return whether any file in `directory` may be a sidecar. This saves a dozen lookups for each image."""
    try:
        return any(name.lower().endswith(_SIDECAR_ENDINGS) for name in os.listdir(directory))  # noqa: PTH208
    except OSError:
        return True
