"""No-data pixels: finding them in stored values, and filling them so that a network sees no artificial edge."""

import math
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.imaging.decoded import DecodedImage

_MAX_MEASURABLE_MAGNITUDE = np.float32(1e30)
"""Larger values, such as -3.4e38 and NetCDF's 9.97e36, are fill values whether or not the file declares them."""
_MAX_MEASURABLE_NODATA = 65_535
"""A no-data value from 0 to this can also be a measurement, such as a black or saturated value in one band."""
_FLOAT32_LIMIT_TOLERANCE = 1e-5
"""Writers round the text of a no-data value at the float32 limit, as in -3.40282e+38, by up to this fraction."""


def parse_nodata(text: str, dtype: np.dtype[Any]) -> float:
    """Parse a no-data value as GDAL writes it for a raster of `dtype`. Raises ValueError if it is not a number."""
    value = float(text.replace(",", "."))
    limit = float(np.finfo(np.float32).max)
    if dtype == np.float32 and math.isclose(abs(value), limit, rel_tol=_FLOAT32_LIMIT_TOLERANCE):
        return math.copysign(limit, value)
    return int(value) if dtype.kind != "f" and value.is_integer() else value


def find_missing_values(values: Array, nodata: float | None) -> Array:
    """Return (..., B) bool: which of the (..., B) stored `values` are not measurements.

    NaN and values near or at infinity are always missing. A `nodata` value that a sensor can also produce is missing
    only where every band has it.
    """
    is_float = values.dtype.kind == "f"
    is_missing: Array = ~(np.abs(values) < _MAX_MEASURABLE_MAGNITUDE) if is_float else np.zeros_like(values, bool)
    if nodata is not None:
        is_nodata = values == nodata
        if 0 <= nodata <= _MAX_MEASURABLE_NODATA:
            is_nodata = is_nodata.all(axis=-1, keepdims=True)
        is_missing |= is_nodata
    return is_missing


def fill_nodata(image: DecodedImage) -> DecodedImage:
    """Replace each no-data pixel by its reflection about the nearest valid pixel, or else by that pixel itself.

    This extends reflection padding to regions of any shape. The result depends only on the valid pixels.
    """
    from scipy.ndimage import distance_transform_edt

    is_valid = image.is_valid
    if is_valid is None or not is_valid.any():
        return image
    nearest = np.asarray(distance_transform_edt(~is_valid, return_distances=False, return_indices=True))
    last_indices = np.reshape(is_valid.shape, (2, 1, 1)).astype(np.int32) - 1
    reflected = np.clip(2 * nearest - np.indices(is_valid.shape, np.int32), 0, last_indices)
    rows, columns = np.where(is_valid[reflected[0], reflected[1]], reflected, nearest)
    filled = image.map_arrays(lambda array: array[rows, columns])
    return DecodedImage(filled.rgb, filled.bands, is_valid)
