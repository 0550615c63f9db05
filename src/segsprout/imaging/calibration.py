"""Spatial calibration: the physical size of a pixel, from ImageJ, OME or GeoTIFF metadata or from `--pixel-size`.

A print resolution, such as the dpi of a JPEG or of a plain TIFF, says nothing about the scene and is never used.
"""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.imaging.decoders import open_raster
from segsprout.imaging.map_projection import MapProjection, create_map_projection
from segsprout.imaging.raster import DECODE_ERRORS, Raster, compute_oriented_shape

PIXEL_UNIT = "px"
METERS_PER_UNIT = {
    "pm": 1e-12,
    "angstrom": 1e-10,
    "nm": 1e-9,
    "um": 1e-6,
    "mm": 1e-3,
    "cm": 1e-2,
    "m": 1.0,
    "km": 1e3,
    "in": 0.0254,
    "ft": 0.3048,
}
_UNIT_SPELLINGS = {
    "å": "angstrom",
    "ångström": "angstrom",
    "\N{GREEK SMALL LETTER MU}m": "um",
    "micron": "um",
    "inch": "in",
    "inche": "in",
    "foot": "ft",
    "feet": "ft",
    **{
        f"{prefix}{meter}": unit
        for prefix, unit in {"nano": "nm", "micro": "um", "milli": "mm", "centi": "cm", "": "m", "kilo": "km"}.items()
        for meter in ("meter", "metre")
    },
}
"""Other names of the units, case-folded and without a plural "s"."""
_IMAGEJ_PIXEL_UNITS = ("", "pixel", "pixels", "px")
_SCREEN_RESOLUTIONS = (72, 96)
"""The default dpi of cameras and editors. Converters copy it into the metadata as if it were a calibration."""
_TIFF_SUFFIXES = (".tif", ".tiff", "")
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_PIXEL_SIZE_PATTERN = re.compile(
    rf"(?P<sizes>{_NUMBER}(?:[x×,]{_NUMBER}){{0,2}})(?P<unit>[^\W\d]+)(?:/(?:px|pixel))?", re.IGNORECASE
)


@dataclass(frozen=True)
class Calibration:
    """The physical size of the pixels of an EXIF-oriented image. The default is uncalibrated.

    Attributes:
        unit: `PIXEL_UNIT`, or a key of `METERS_PER_UNIT`.
        pixel_width: In `unit`. If it varies with the latitude, this is the value at the image's center.
        pixel_height: Likewise.
        slice_spacing: The distance between the slices of a z-stack in `unit`, or None if it is unknown.
        projection: The map coordinates of a GeoTIFF.
        varies_with_latitude: Whether the size of each pixel has to be taken from `projection`.
        problem: Why the file's metadata gives no calibration although it seems to have one. It completes "...because".
    """

    unit: str = PIXEL_UNIT
    pixel_width: float = 1
    pixel_height: float = 1
    slice_spacing: float | None = None
    projection: MapProjection | None = None
    varies_with_latitude: bool = False
    problem: str | None = None

    @property
    def is_calibrated(self) -> bool:
        return self.unit != PIXEL_UNIT

    @property
    def area_unit(self) -> str:
        return f"{self.unit}^2" if self.is_calibrated else PIXEL_UNIT

    @property
    def pixel_area(self) -> float:
        return self.pixel_width * self.pixel_height

    def get_pixel_size(self, x: float, y: float) -> tuple[float, float]:
        """Return the (width, height) of the pixel at (`x`, `y`), measured from the image's top left corner."""
        if self.projection is None or not self.varies_with_latitude:
            return self.pixel_width, self.pixel_height
        width, height = self.projection.compute_pixel_sizes(x, y)
        return float(width), float(height)

    def compute_area(self, bitmap: Array, left: int = 0, top: int = 0) -> float:
        """Return the area of the true pixels of an (H, W) bool `bitmap` whose corner is at (`left`, `top`)."""
        if self.projection is None or not self.varies_with_latitude:
            return int(np.count_nonzero(bitmap)) * self.pixel_area
        height, width = bitmap.shape
        row_widths, row_heights = self.projection.compute_pixel_sizes(left + width / 2, top + np.arange(height) + 0.5)
        return float(np.count_nonzero(bitmap, axis=1) @ (row_widths * row_heights))


def parse_pixel_size(text: str) -> Calibration:
    """Parse `--pixel-size`: "0.25um", width x height x slice spacing as in "4x4x50nm", or a scanner's "600dpi"."""
    hint = "Write a size and its unit, such as 0.25um or 10m, or width, height and slice spacing, such as 4x4x50nm."
    # "0,25" can only have a decimal comma, because no size is 0.
    compact_text = re.sub(r"(?<![\d.])0,(?=\d)", "0.", "".join(str(text).split()))
    match = _PIXEL_SIZE_PATTERN.fullmatch(compact_text)
    if match is None:
        raise SegsproutError(f"--pixel-size is {text!r}. {hint}")
    if re.fullmatch(r"\d+,\d+", match["sizes"]) or ("," in match["sizes"] and re.search("[xX×]", match["sizes"])):
        raise SegsproutError(
            f"The comma in --pixel-size {text!r} is ambiguous. Use a decimal point, and x between sizes."
        )
    sizes = [float(size) for size in re.split("[xX×,]", match["sizes"])]
    if not all(map(_is_valid_size, sizes)):
        raise SegsproutError(f"--pixel-size is {text!r}, but every size must be above 0 and finite.")
    unit = _normalize_unit(match["unit"])
    if match["unit"].lower() == "dpi" and len(sizes) < 3:
        unit, sizes = "mm", [25.4 / resolution for resolution in sizes]
    if unit is None:
        units = ", ".join(METERS_PER_UNIT)
        raise SegsproutError(f"--pixel-size has the unknown unit {match['unit']!r}. Choose from {units} or dpi.")
    width, height, *slice_spacing = sizes * 2 if len(sizes) == 1 else sizes
    return Calibration(unit, width, height, next(iter(slice_spacing), None))


def may_have_calibration(path: Path) -> bool:
    """Return False if the file name alone shows that `read_calibration` will find nothing."""
    return path.suffix.lower() in _TIFF_SUFFIXES


def read_calibration(path: Path, pixel_size: Calibration | None = None) -> Calibration:
    """Return the calibration in the tags of an image file, with `apply_pixel_size`. It may be uncalibrated."""
    calibration = Calibration()
    if may_have_calibration(path):
        try:
            calibration = _read_tiff_calibration(path)
        except DECODE_ERRORS as error:
            calibration = Calibration(problem=f"its metadata cannot be read ({error})" if path.suffix else None)
    return apply_pixel_size(calibration, pixel_size)


def apply_pixel_size(calibration: Calibration, pixel_size: Calibration | None) -> Calibration:
    """Replace the sizes of a file's `calibration`. If `pixel_size` has no slice spacing, that of the file is kept."""
    if pixel_size is None:
        return calibration
    slice_spacing = pixel_size.slice_spacing
    if slice_spacing is None and calibration.slice_spacing is not None:
        slice_spacing = _convert_length(calibration.slice_spacing, calibration.unit, pixel_size.unit)
    return replace(pixel_size, slice_spacing=slice_spacing, projection=calibration.projection)


def _read_tiff_calibration(path: Path) -> Calibration:
    import tifffile

    # `_multifile=False` stops tifffile from opening other files that OME metadata names.
    with tifffile.TiffFile(path, _multifile=False) as tiff:
        page = tiff.pages.first
        if "ModelPixelScaleTag" in page.tags or "ModelTransformationTag" in page.tags:
            with path.open("rb") as file:
                return create_map_calibration(open_raster(file), tiff.geotiff_metadata or {})
        calibration = Calibration()
        if tiff.ome_metadata:
            calibration = _parse_ome_calibration(tiff.ome_metadata)
        if page.is_imagej and not calibration.is_calibrated:
            calibration = _parse_imagej_calibration(tiff.imagej_metadata or {}, page)
        is_transposed = compute_oriented_shape((0, 1), page.tags.valueof("Orientation", 1)) != (0, 1)
    if is_transposed:
        return replace(calibration, pixel_width=calibration.pixel_height, pixel_height=calibration.pixel_width)
    return calibration


def create_map_calibration(raster: Raster, geo_keys: Mapping[str, Any]) -> Calibration:
    """Return the calibration of a GeoTIFF's `raster`, given tifffile's `geotiff_metadata`."""
    projection = create_map_projection(raster, geo_keys)
    if projection is None:
        return Calibration()
    if projection.unit is None:
        return Calibration(projection=projection, problem="its GeoTIFF tags do not name the unit of its coordinates")
    height, width = raster.oriented_shape
    pixel_width, pixel_height = map(float, projection.compute_pixel_sizes(width / 2, height / 2))
    return Calibration(
        projection.unit,
        pixel_width,
        pixel_height,
        projection=projection,
        varies_with_latitude=projection.kind != "linear",
    )


def _parse_ome_calibration(ome_xml: str) -> Calibration:
    """Return the calibration that the images of an OME-XML document share. Previews without one are ignored."""
    from defusedxml import ElementTree

    calibrations = set()
    for pixels in ElementTree.fromstring(ome_xml).iterfind("{*}Image/{*}Pixels[@PhysicalSizeX]"):
        lengths = [
            (float(pixels.get(f"PhysicalSize{axis}", "nan")), pixels.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "XYZ"
        ]
        calibrations.add(_create_calibration(*lengths))
    if len(calibrations) > 1:
        return Calibration(problem="the images in its OME metadata have different pixel sizes")
    return next(iter(calibrations), Calibration())


def _parse_imagej_calibration(metadata: Mapping[str, Any], page: Any) -> Calibration:
    """Combine the units in an ImageJ description with the resolution tags of its tifffile `page`."""
    unit = str(metadata.get("unit", ""))
    x_resolution, y_resolution = (page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution"))
    width, height = (
        denominator / numerator if numerator else 0 for numerator, denominator in (x_resolution, y_resolution)
    )
    if _normalize_unit(unit) == "in" and width and math.isclose(1 / width, round(1 / width), abs_tol=1e-4):
        # ImageJ turns the dpi of any TIFF that it opens into a calibration in inches.
        return Calibration(problem=f"its {1 / width:.0f} dpi is a print resolution")
    # ImageJ omits a spacing of 1.
    spacing = abs(float(metadata.get("spacing", 1)))
    return _create_calibration(
        (width, unit), (height, str(metadata.get("yunit", unit))), (spacing, str(metadata.get("zunit", unit)))
    )


def _create_calibration(
    x_length: tuple[float, str], y_length: tuple[float, str], z_length: tuple[float, str]
) -> Calibration:
    """Validate the (size, unit name) of each axis, and convert the sizes to the unit of the first."""
    width, unit_name = x_length
    unit = _normalize_unit(unit_name)
    if unit is None:
        is_pixel_unit = unit_name.strip().lower() in _IMAGEJ_PIXEL_UNITS
        return Calibration(problem=None if is_pixel_unit else f"its unit {unit_name!r} is not a known length")

    def convert_size(size: float, name: str) -> float | None:
        size_unit = _normalize_unit(name)
        return _convert_length(size, size_unit, unit) if size_unit and _is_valid_size(size) else None

    height = convert_size(*y_length)
    if height is None or not _is_valid_size(width):
        return Calibration(problem="its metadata lacks a valid pixel width or height")
    resolution = 1 / _convert_length(width, unit, "in")
    if any(math.isclose(resolution, dpi, rel_tol=1e-4) for dpi in _SCREEN_RESOLUTIONS):
        return Calibration(problem=f"its {resolution:.0f} dpi is a print resolution")
    return Calibration(unit, width, height, convert_size(*z_length))


def _normalize_unit(name: str) -> str | None:
    """Return the key of `METERS_PER_UNIT` that `name` spells, or None."""
    # ImageJ writes characters outside ASCII as Java escapes.
    name = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), name)
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return name if name in METERS_PER_UNIT else _UNIT_SPELLINGS.get(name.removesuffix("s"))


def _convert_length(length: float, unit: str, target_unit: str) -> float:
    return length * (METERS_PER_UNIT[unit] / METERS_PER_UNIT[target_unit])


def _is_valid_size(size: float) -> bool:
    return math.isfinite(size) and size > 0
