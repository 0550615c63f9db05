"""The bands and the contrast with which the page shows images. They affect neither training nor exports."""

from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array, Rgb
from segsprout.imaging.decoded import DecodedImage

_AUTO_PERCENTILES = (0.5, 99.5)
_MAX_SAMPLE_PIXELS = 100_000


@dataclass(frozen=True)
class DisplaySettings:
    """How `DecodedImage.bands` are rendered.

    Attributes:
        bands: The 1-based indices of the bands for red, green and blue, or None for the first three. A channel with
            the index 0, or with one that an image lacks, is black.
        low: The value that is rendered black, in percent of the band's range.
        high: The value that is rendered at full brightness, in percent of the band's range.
        is_auto: Whether each band's range is that of the image, instead of that of the dataset.
    """

    bands: tuple[int, ...] | None = None
    low: int = 0
    high: int = 100
    is_auto: bool = False

    def compute_limits(self, preview: DecodedImage) -> Array:
        """Return the (2, B) values of each band that are rendered as 0 and as 255. All crops of an image share them."""
        band_count = preview.bands.shape[2]
        lowest, highest = np.zeros(band_count), np.full(band_count, 255.0)
        values = preview.bands.reshape(-1, band_count) if preview.is_valid is None else preview.bands[preview.is_valid]
        if self.is_auto and len(values):
            lowest, highest = np.percentile(values[:: len(values) // _MAX_SAMPLE_PIXELS + 1], _AUTO_PERCENTILES, axis=0)
            # Sparse objects can lie entirely above the upper percentile.
            highest = np.where(highest > lowest, highest, values.max(axis=0))
        return np.asarray(lowest + np.outer([self.low, self.high], highest - lowest) / 100)

    def render_image(self, image: DecodedImage, limits: Array) -> Rgb:
        """Return (H, W, 3) uint8 pixels, given the result of `compute_limits`. No-data pixels are black."""
        height, width, band_count = image.bands.shape
        pixels = np.zeros((height, width, 3), np.uint8)
        for channel, band in enumerate(self.bands or ((1, 1, 1) if band_count == 1 else (1, 2, 3))):
            if 1 <= band <= band_count:
                low, high = limits[:, band - 1].astype(np.float32)
                scale = 255 / (high - low) if high > low else 1
                pixels[..., channel] = np.rint((image.bands[..., band - 1] - low) * scale).clip(0, 255)
        if image.is_valid is not None:
            pixels[~image.is_valid] = 0
        return pixels


DEFAULT_DISPLAY = DisplaySettings()
