"""The token stream at pixel resolution: joint bilateral upsampling, plus a color model of each class in the image.

The color model is a full-covariance Gaussian per class, fitted to one image from its upsampled probabilities. As it
is refitted for every image, it locates boundaries under any illumination or stain, and needs no labeled pixel.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from segsprout.core.arrays import Array, Rgb
from segsprout.core.jit import jit_compile
from segsprout.methods.sprout.bilateral_upsampling import BilateralUpsampler, build_upsampler
from segsprout.methods.sprout.config import CoarseDecoderConfig

CHANNEL_MEANS = np.array([128, 128, 128, 48], np.float32)
CHANNEL_STDS = np.array([40, 10, 10, 32], np.float32)
"""These standardize the four 8-bit channels: L, a, b, and the square root of the local contrast of L."""
_CHANNEL_COUNT = 4
_STANDARDIZED_TABLE = (np.arange(256, dtype=np.float32) - CHANNEL_MEANS[:, None]) / CHANNEL_STDS[:, None]
"""(4, 256) the standardized value of each 8-bit value of each channel."""
_SQRT_TABLE = (np.sqrt(np.arange(256)) * 15.9).astype(np.uint8)
"""The square root of each 8-bit value, scaled to fill the 8-bit range."""
_SAMPLES_PER_PATCH = 3
_INVERSE_GOLDEN_RATIO = 0.6180339887

# Guards that keep the Gaussian of a class with few or identical pixels well defined.
_MIN_RESPONSIBILITY_PROBABILITY = np.float32(0.007)
_PRIOR_PIXEL_COUNT = 5
_MIN_VARIANCE = 0.05


@dataclass(frozen=True)
class ColorBatch:
    """The (4, N) float32 standardized `channels` of N pixels, and their upsampling weights."""

    channels: Array
    upsampler: BilateralUpsampler


@dataclass(frozen=True)
class ColorMap:
    """The (H, W, 4) uint8 `channels` of an image, and their (rows, columns, 4) float32 means over each patch."""

    channels: Array
    patch_colors: Array
    config: CoarseDecoderConfig

    @classmethod
    def from_image(cls, rgb: Rgb, grid_shape: tuple[int, ...], config: CoarseDecoderConfig) -> "ColorMap":
        lightness, chroma_a, chroma_b = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab))
        contrast = cv2.LUT(cv2.morphologyEx(lightness, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)), _SQRT_TABLE)
        channels = cv2.merge([lightness, chroma_a, chroma_b, contrast])
        patch_colors = cv2.resize(channels, (grid_shape[1], grid_shape[0]), interpolation=cv2.INTER_AREA)
        return cls(channels, patch_colors.astype(np.float32), config)

    @property
    def shape(self) -> tuple[int, int]:
        return self.channels.shape[0], self.channels.shape[1]

    @cached_property
    def _centered_patch_colors(self) -> Array:
        return np.asarray(self.patch_colors[..., :3] - CHANNEL_MEANS[:3])

    def gather_colors(self, pixel_indices: Array) -> ColorBatch:
        """Return the pixels at (N,) int32 row-major indices. It is fastest if each patch's pixels are consecutive."""
        colors = gather_standardized_channels(self.channels, pixel_indices)
        upsampler = build_upsampler(
            pixel_indices,
            self.shape,
            _scale_rows(colors[:3], CHANNEL_STDS),
            self._centered_patch_colors,
            self.config.bilateral_color_scale,
        )
        return ColorBatch(colors, upsampler)

    def sample_pixel_indices(self) -> Array:
        """Return a few pixels per patch, on a golden-ratio lattice: uniform, and not aligned with image patterns."""
        height, width = self.shape
        sample_indices = np.arange(_SAMPLES_PER_PATCH * self.patch_colors[..., 0].size)
        y = (sample_indices + 0.5) / len(sample_indices) * height
        x = sample_indices * _INVERSE_GOLDEN_RATIO % 1 * width
        return np.asarray(y.astype(np.int32) * width + x.astype(np.int32), np.int32)

    def list_patch_pixels(self, is_patch_selected: Array) -> Array:
        """Return the int32 row-major indices of the pixels in the selected (rows, columns) patches, patch by patch."""
        return _list_patch_pixels(np.ascontiguousarray(is_patch_selected, np.bool_), *self.shape)


@dataclass(frozen=True)
class CoarsePrediction:
    """The token stream's prediction for one image, restricted to the K classes that the image may contain."""

    class_indices: Array
    """(K,) ascending indices into the C classes of the token classifier."""
    patch_probabilities: Array
    """(rows, columns, K) float32."""
    color_coefficients: Array
    """(K, 25) float32 weighted log-likelihood of each class, a quadratic form in the channels and the constant 1."""
    max_color_score: float

    @classmethod
    def fit(
        cls,
        patch_probabilities: Array,
        color_sample: ColorBatch,
        min_probability: Array | float,
        config: CoarseDecoderConfig,
    ) -> "CoarsePrediction":
        """Select the classes and fit their color models.

        Args:
            patch_probabilities: (rows, columns, C).
            color_sample: A uniform sample of the image's pixels.
            min_probability: A scalar or (C,). A class is kept if it reaches this, or wins, in some patch.
            config: The weights of the color model.
        """
        is_plausible = patch_probabilities.max(axis=(0, 1)) >= min_probability
        is_plausible[patch_probabilities.argmax(axis=2)] = True
        patch_probabilities = np.ascontiguousarray(patch_probabilities[..., is_plausible], np.float32)
        pixel_probabilities = color_sample.upsampler.upsample_probabilities(patch_probabilities)
        responsibilities = (
            np.maximum(pixel_probabilities, _MIN_RESPONSIBILITY_PROBABILITY) ** config.sharpening_exponent
        )
        responsibilities /= responsibilities.sum(axis=0)
        coefficients = config.color_weight * _fit_gaussians(color_sample.channels, responsibilities)
        max_score = config.color_weight * config.max_color_log_ratio
        return cls(np.flatnonzero(is_plausible), patch_probabilities, coefficients.astype(np.float32), max_score)

    def compute_scores(self, colors: ColorBatch, context: Array | None = None) -> tuple[Array, Array]:
        """Return the (K, N) unnormalized log-probabilities of some pixels, and the (2 K, N) context of the refiner.

        The context holds the square roots of the upsampled probabilities, and then the color scores. It is written
        to the C-contiguous float32 `context`, if that is given.
        """
        probabilities = colors.upsampler.upsample_probabilities(self.patch_probabilities)
        if context is None:
            context = np.empty((2 * len(probabilities), probabilities.shape[1]), np.float32)
        np.sqrt(probabilities, out=context[: len(probabilities)])
        color_scores = context[len(probabilities) :]
        np.matmul(self.color_coefficients, _compute_quadratic_terms(colors.channels), out=color_scores)
        scores = np.log(probabilities, out=probabilities)
        _add_color_scores(color_scores, np.float32(self.max_color_score), scores)
        return scores, context


def gather_standardized_channels(channels: Array, pixel_indices: Array) -> Array:
    """Return the (4, N) float32 standardized values of the (H, W, 4) uint8 `channels` at row-major `pixel_indices`."""
    return _look_up_channels(channels.reshape(-1, _CHANNEL_COUNT), pixel_indices, _STANDARDIZED_TABLE)


def _fit_gaussians(channels: Array, responsibilities: Array) -> Array:
    """Return the (K, 25) log-likelihood coefficients of Gaussians, given (4, N) pixels and (K, N) responsibilities."""
    terms = _compute_quadratic_terms(channels)
    moments = (responsibilities @ terms.T + _PRIOR_PIXEL_COUNT * terms.mean(axis=1)).astype(np.float64)
    moments = (moments / moments[:, -1:]).reshape(-1, _CHANNEL_COUNT + 1, _CHANNEL_COUNT + 1)
    moments += np.diag(np.append(np.full(_CHANNEL_COUNT, _MIN_VARIANCE), 0))
    # With a constant as the last channel, the inverse of the second moments gives the squared Mahalanobis distance
    # plus one, and their determinant equals that of the covariance.
    quadratic_forms = np.linalg.inv(moments)
    quadratic_forms[:, -1, -1] += np.linalg.slogdet(moments).logabsdet
    return np.asarray(-0.5 * quadratic_forms.reshape(len(quadratic_forms), -1))


@jit_compile
def _look_up_channels(pixels: Array, pixel_indices: Array, table: Array) -> Array:
    """Return the (4, N) entries of the (4, 256) `table` for the rows `pixel_indices` of the uint8 `pixels`."""
    values = np.empty((_CHANNEL_COUNT, len(pixel_indices)), np.float32)
    for i in range(len(pixel_indices)):
        for channel in range(_CHANNEL_COUNT):
            values[channel, i] = table[channel, pixels[np.uint32(pixel_indices[i]), channel]]
    return values


@jit_compile
def _scale_rows(values: Array, factors: Array) -> Array:
    scaled = np.empty(values.shape, np.float32)
    for row in range(len(values)):
        factor = factors[row]
        for i in range(values.shape[1]):
            scaled[row, i] = values[row, i] * factor
    return scaled


@jit_compile
def _compute_quadratic_terms(channels: Array) -> Array:
    """Append the constant 1 to the (4, N) `channels`, and return each pixel's flattened outer product, as (25, N)."""
    side = _CHANNEL_COUNT + 1
    ones = np.ones(channels.shape[1], np.float32)
    terms = np.empty((side * side, len(ones)), np.float32)
    for row in range(side * side):
        first = channels[row // side] if row // side < _CHANNEL_COUNT else ones
        second = channels[row % side] if row % side < _CHANNEL_COUNT else ones
        for i in range(len(ones)):
            terms[row, i] = first[i] * second[i]
    return terms


@jit_compile
def _add_color_scores(color_scores: Array, max_score: np.float32, scores: Array) -> None:
    """Shift each column of the (K, N) `color_scores` to `max_score`, clip it at 0, and add it to `scores`."""
    class_count, pixel_count = scores.shape
    offsets = color_scores[0].copy()
    for row in range(1, class_count):
        for i in range(pixel_count):
            offsets[i] = max(offsets[i], color_scores[row, i])
    for i in range(pixel_count):
        offsets[i] -= max_score
    for row in range(class_count):
        for i in range(pixel_count):
            color_scores[row, i] = max(color_scores[row, i] - offsets[i], np.float32(0))
            scores[row, i] += color_scores[row, i]


@jit_compile
def _list_patch_pixels(is_patch_selected: Array, height: int, width: int) -> Array:
    """Implement `ColorMap.list_patch_pixels`. A pixel belongs to the patch that contains its center."""
    row_count, column_count = is_patch_selected.shape
    row_starts = (2 * np.arange(row_count + 1) * height + row_count - 1) // (2 * row_count)
    column_starts = (2 * np.arange(column_count + 1) * width + column_count - 1) // (2 * column_count)
    pixel_indices = np.empty(height * width, np.int32)
    pixel_count = 0
    for row in range(row_count):
        for column in range(column_count):
            if is_patch_selected[row, column]:
                for y in range(row_starts[row], row_starts[row + 1]):
                    for x in range(column_starts[column], column_starts[column + 1]):
                        pixel_indices[pixel_count] = y * width + x
                        pixel_count += 1
    return pixel_indices[:pixel_count]
