"""The map coordinates of a GeoTIFF's pixels, and their size on the ground, from its tags alone.

The unit of a projected system is taken at face value, as a GIS does. Longitude and latitude, and Web Mercator, which
doubles areas at 45°, are converted to meters on the ellipsoid with its two radii of curvature.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from segsprout.core.arrays import Array
from segsprout.imaging.raster import Raster, apply_exif_orientation

_WGS84_SEMI_MAJOR_AXIS = 6_378_137.0
_WGS84_INVERSE_FLATTENING = 298.257223563

# Values of GeoTIFF keys, which are EPSG codes where that registry has one.
_GEOGRAPHIC_MODEL = 2
_PIXEL_IS_POINT = 2
_DEGREE_CODES = (9102, 9122)
_METER_CODE = 9001
_LINEAR_UNITS = {_METER_CODE: ("m", 1.0), 9002: ("ft", 1.0), 9003: ("ft", 1200 / 3937 / 0.3048), 9036: ("km", 1.0)}
"""The length unit of each linear unit code, and the factor to it. 9003 is the US survey foot."""
_WEB_MERCATOR_CODES = (3857, 3785)
_WEB_MERCATOR_NAMES = ("web_mercator", "pseudo-mercator", "pseudo_mercator")
_UTM_CODE_RANGES = (range(32601, 32661), range(32701, 32761), range(25828, 25839), range(26901, 26924))
"""UTM on WGS 84, ETRS89 and NAD83. GeoTIFF 1.1 omits the unit of a registered system, and these are in meters."""


@dataclass(frozen=True)
class MapProjection:
    """The relation of an EXIF-oriented image to the map and to the ground.

    Attributes:
        transform: (a, b, c, d, e, f): map x = a * x + b * y + c, and map y = d * x + e * y + f, where the image's
            top left corner is (0, 0).
        kind: "linear" if map coordinates are lengths on the ground, "degrees" or "web_mercator".
        unit: The unit of the pixel sizes, or None if the map's unit is unknown.
        unit_scale: The length of a linear map unit, in `unit`.
        semi_major_axis: Of the ellipsoid, in meters.
        inverse_flattening: Of the ellipsoid, or 0 for a sphere.
    """

    transform: tuple[float, ...]
    kind: Literal["linear", "degrees", "web_mercator"] = "linear"
    unit: str | None = "m"
    unit_scale: float = 1
    semi_major_axis: float = _WGS84_SEMI_MAJOR_AXIS
    inverse_flattening: float = _WGS84_INVERSE_FLATTENING

    def to_map_coordinates(self, x: Array | float, y: Array | float) -> tuple[Any, Any]:
        """Convert image coordinates, in which a pixel's center is at half-integers."""
        a, b, c, d, e, f = self.transform
        return a * x + b * y + c, d * x + e * y + f

    def compute_pixel_sizes(self, x: Array | float, y: Array | float) -> tuple[Any, Any]:
        """Return the width and height on the ground of the pixels at (`x`, `y`). Their product is the exact area."""
        a, b, _, d, e, _ = self.transform
        east_scale, north_scale = self._compute_scales(self.to_map_coordinates(x, y)[1])
        width = np.hypot(a * east_scale, d * north_scale)
        return width, abs(a * e - b * d) * east_scale * north_scale / width

    def _compute_scales(self, map_y: Any) -> tuple[Any, Any]:
        """Return the ground length of one map unit eastward and northward."""
        if self.kind == "linear":
            return self.unit_scale, self.unit_scale
        if self.kind == "degrees":
            latitude = np.radians(map_y)
            longitude_step = latitude_step = np.radians(1)
        else:
            latitude = np.arctan(np.sinh(map_y / self.semi_major_axis))
            longitude_step = 1 / self.semi_major_axis
            latitude_step = np.cos(latitude) / self.semi_major_axis
        flattening = 1 / self.inverse_flattening if self.inverse_flattening else 0
        squared_eccentricity = flattening * (2 - flattening)
        denominator = 1 - squared_eccentricity * np.sin(latitude) ** 2
        normal_radius = self.semi_major_axis / np.sqrt(denominator)
        meridian_radius = normal_radius * (1 - squared_eccentricity) / denominator
        return normal_radius * np.abs(np.cos(latitude)) * longitude_step, meridian_radius * latitude_step


def create_map_projection(raster: Raster, geo_keys: Mapping[str, Any]) -> MapProjection | None:
    """Interpret tifffile's `geotiff_metadata` of `raster`. Returns None if it has no invertible geotransform."""
    if raster.geotransform is None:
        return None
    matrix = np.reshape(raster.geotransform, (2, 3))
    if not (np.isfinite(matrix).all() and np.linalg.det(matrix[:, :2])):
        return None
    transform = _orient_transform(matrix, raster, geo_keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT)
    if geo_keys.get("GTModelTypeGeoKey") == _GEOGRAPHIC_MODEL:
        is_in_degrees = geo_keys.get("GeogAngularUnitsGeoKey", _DEGREE_CODES[0]) in _DEGREE_CODES
        return MapProjection(
            transform,
            kind="degrees",
            unit="m" if is_in_degrees else None,
            semi_major_axis=float(geo_keys.get("GeogSemiMajorAxisGeoKey", _WGS84_SEMI_MAJOR_AXIS)),
            inverse_flattening=float(geo_keys.get("GeogInvFlatteningGeoKey", _WGS84_INVERSE_FLATTENING)),
        )
    system_code = int(geo_keys.get("ProjectedCSTypeGeoKey", 0))
    citation = f"{geo_keys.get('GTCitationGeoKey')} {geo_keys.get('PCSCitationGeoKey')}".lower()
    if system_code in _WEB_MERCATOR_CODES or any(name in citation for name in _WEB_MERCATOR_NAMES):
        return MapProjection(transform, kind="web_mercator")
    is_utm = any(system_code in codes for codes in _UTM_CODE_RANGES)
    unit_code = int(geo_keys.get("ProjLinearUnitsGeoKey", _METER_CODE if is_utm else 0))
    unit, unit_scale = _LINEAR_UNITS.get(unit_code, (None, 1.0))
    return MapProjection(transform, unit=unit, unit_scale=unit_scale)


def _orient_transform(matrix: Array, raster: Raster, is_pixel_point: bool) -> tuple[float, ...]:
    """Convert the (2, 3) geotransform of the stored pixels to that of the EXIF-oriented image's pixel corners."""
    height, width = raster.shape
    origin_offset = 0.5 if is_pixel_point else 0
    stored_corners = np.array([[(0, 0), (width, 0)], [(0, height), (width, height)]]) - origin_offset
    (top_left, top_right), (bottom_left, _) = apply_exif_orientation(stored_corners, raster.orientation)
    oriented_height, oriented_width = raster.oriented_shape
    to_stored = np.column_stack(
        [(top_right - top_left) / oriented_width, (bottom_left - top_left) / oriented_height, top_left]
    )
    return tuple((matrix @ np.vstack([to_stored, (0, 0, 1)])).ravel().tolist())
