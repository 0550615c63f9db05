"""How a dataset's images are stored, and the ONNX nodes that convert such values to `DecodedImage.bands`."""

from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array
from segsprout.features.onnx_runtime import GraphBuilder
from segsprout.imaging.color_conversion import is_high_bit_depth, select_bands
from segsprout.imaging.raster import Raster
from segsprout.imaging.settings import ImageSettings
from segsprout.methods.student.network import RGB_BAND_COUNT

_ONNX_FLOAT = 1
_MAX_MAGNITUDE = np.array(100 * 255, np.float32)
"""The bound that `RasterConverter` puts on scaled bands."""
_COLOR_BANDS_BY_BAND_COUNT = np.array([[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 1, 2], [0, 1, 2]], np.int64)
"""The red, green and blue bands of an 8-bit image: gray, gray with alpha, RGB or RGBA."""


@dataclass(frozen=True)
class StoredInput:
    """The input of an exported student. The field names are keys of the model format.

    Attributes:
        dtype: The name of the NumPy type of the stored values.
        band_count: The number of stored bands, or None for 8-bit images that may be gray or color, and may have alpha.
        band_indices: The 0-based stored band of each of the student's bands, unless `band_count` is None.
        value_ranges: For each of the student's bands, the stored values that become 0 and 255.
        has_alpha: Whether transparent pixels are composited over white.
    """

    dtype: str
    band_count: int | None
    band_indices: list[int]
    value_ranges: list[list[float]]
    has_alpha: bool

    @classmethod
    def from_raster(cls, raster: Raster, settings: ImageSettings, student_band_count: int) -> "StoredInput":
        """Describe images like `raster`. Palette, CMYK and 1-bit images are described by their 8-bit RGB rendering."""
        if raster.color_model in ("palette", "cmyk") or raster.dtype == bool:
            return cls("uint8", None, [], [[0, 255]], has_alpha=True)
        band_indices = np.resize(select_bands(raster, settings), student_band_count)
        value_ranges = np.array([[0, 2 ** (raster.packed_bit_depth or 8) - 1]])
        if is_high_bit_depth(raster):
            value_ranges = np.resize(np.array(settings.value_range), (student_band_count, 2))
        if raster.color_model == "inverted":
            value_ranges = value_ranges[:, ::-1]
        is_color = raster.dtype == np.uint8 and settings.bands is None and student_band_count == RGB_BAND_COUNT
        band_count = None if is_color and raster.band_count < len(_COLOR_BANDS_BY_BAND_COUNT) else raster.band_count
        # A model of gray or RGB images accepts alpha as well, unless these have a last band that is ignored.
        accepts_alpha = band_count is None and raster.band_count in (1, RGB_BAND_COUNT)
        has_alpha = accepts_alpha or (raster.color_model == "alpha" and settings.bands is None)
        return cls(raster.dtype.name, band_count, band_indices.tolist(), value_ranges.tolist(), has_alpha)

    def add_to_graph(self, graph: GraphBuilder, image: str) -> str:
        """Convert the (N, H, W, stored bands) tensor `image` to (N, H, W, B) float32, as `RasterConverter` does."""
        # Selecting bands is ten times faster on planes than along the last axis.
        planes = graph.add_node("Transpose", image, perm=[0, 3, 1, 2])
        stored_band_count = graph.add_node("Squeeze", graph.add_node("Shape", image, start=3))
        band_indices: str | Array = np.array(self.band_indices, np.int64)
        if self.band_count is None:
            band_indices = graph.add_node("Gather", _COLOR_BANDS_BY_BAND_COUNT, stored_band_count)
        bands = _add_band_selection(graph, planes, band_indices)
        lows, highs = np.array(self.value_ranges, np.float64).T[..., None, None]
        if lows.any() or (highs != 255).any():
            bands = graph.add_node("Sub", bands, lows.astype(np.float32))
            bands = graph.add_node("Mul", bands, (255 / (highs - lows)).astype(np.float32))
        if np.dtype(self.dtype).kind == "f":
            bands = graph.add_node("Where", graph.add_node("IsNaN", bands), np.array(0, np.float32), bands)
        if self.dtype != "uint8":
            bands = graph.add_node("Clip", bands, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        if self.has_alpha:
            opaque = np.array(np.iinfo(self.dtype).max, np.float32)
            opacity = graph.add_node("Div", _add_band_selection(graph, planes, np.array([-1], np.int64)), opaque)
            # An input with an odd number of bands has no alpha.
            is_odd = graph.add_node("Mod", stored_band_count, np.array(2, np.int64))
            opacity = graph.add_node("Max", opacity, graph.add_node("Cast", is_odd, to=_ONNX_FLOAT))
            white = np.array(255, np.float32)
            bands = graph.add_node("Add", graph.add_node("Mul", graph.add_node("Sub", bands, white), opacity), white)
        return graph.add_node("Transpose", bands, perm=[0, 2, 3, 1])


def _add_band_selection(graph: GraphBuilder, planes: str, band_indices: str | Array) -> str:
    """Select bands of the (N, bands, H, W) tensor `planes`, as float32."""
    return graph.add_node("Cast", graph.add_node("Gather", planes, band_indices, axis=1), to=_ONNX_FLOAT)
