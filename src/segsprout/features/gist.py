"""The GIST descriptor of "Modeling the Shape of the Scene".

The authors' code crops the image to a square. Here it is resized to a square, so that its margins contribute too.
"""

from functools import cache

import cv2
import numpy as np
from scipy import fft

from segsprout.core.arrays import Array, Rgb

_IMAGE_SIZE = 128
"""The side of the resized image, in pixels."""
_GRID_SIZE = 4
"""Filter energy is averaged over this many blocks per side."""

_GABOR_PADDING = 32
"""Pixels of symmetric padding, which keep the circular convolution from wrapping around."""
_SCALE_COUNT = 4
_ORIENTATION_COUNT = 8
_MAX_CENTER_FREQUENCY = 0.3
"""The center frequency of the finest scale, in cycles per pixel."""
_SCALE_RATIO = 1.85
"""The ratio between the center frequencies of consecutive scales."""
_RADIAL_DECAY = 3.5
"""A filter's gain is exp(-_RADIAL_DECAY * d**2) at a relative deviation d from its center frequency."""
_MIN_GAIN = 1e-12
"""Smaller gains are set to 0, because denormal numbers slow the FFT."""

_PREFILTER_PADDING = 5
_PREFILTER_CUTOFF = 4
"""The frequency at which the low-pass filter's gain is 1/2, in cycles per image."""
_CONTRAST_OFFSET = 0.2
"""Added to the local contrast before dividing by it, so that noise in flat areas is not amplified."""


def gist(image: Rgb) -> Array:
    """Compute Gabor energy at 4 scales and 8 orientations, each averaged over a 4×4 grid.

    Returns (512,) float32, flattened from (scale, orientation, grid row, grid column).
    """
    gray = cv2.resize(image.mean(axis=2, dtype=np.float32), (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=cv2.INTER_AREA)
    gray = (gray - gray.min()) * (255 / max(float(np.ptp(gray)), 1))
    spectrum = fft.fft2(np.pad(_normalize_local_contrast(gray), _GABOR_PADDING, mode="symmetric"))
    interior = slice(_GABOR_PADDING, -_GABOR_PADDING)
    energy = np.empty((_SCALE_COUNT * _ORIENTATION_COUNT, _IMAGE_SIZE, _IMAGE_SIZE), np.float32)
    for plane, gabor in zip(energy, _make_gabor_filters(), strict=True):
        # The padding's rows are dropped between the two axes of the inverse transform.
        rows = fft.ifft(spectrum * gabor, axis=0, overwrite_x=True)[interior]
        np.abs(fft.ifft(rows, axis=1, overwrite_x=True)[:, interior], out=plane)
    block_size = _IMAGE_SIZE // _GRID_SIZE
    blocks = energy.reshape(-1, _GRID_SIZE, block_size, _GRID_SIZE, block_size)
    return np.asarray(blocks.mean(axis=(2, 4)), np.float32).ravel()


def _normalize_local_contrast(gray: Array) -> Array:
    """High-pass filter the log intensity of a square image, and divide it by its local standard deviation."""
    log_intensity = np.pad(np.log1p(gray), _PREFILTER_PADDING, mode="symmetric")
    frequencies = np.abs(_make_frequency_grid(len(log_intensity)))
    low_pass = np.exp(-(frequencies**2) * np.log(2) / _PREFILTER_CUTOFF**2)
    high_passed = log_intensity - fft.ifft2(fft.fft2(log_intensity) * low_pass).real
    local_contrast = np.sqrt(np.abs(fft.ifft2(fft.fft2(high_passed**2) * low_pass)))
    interior = slice(_PREFILTER_PADDING, -_PREFILTER_PADDING)
    return np.asarray(high_passed / (_CONTRAST_OFFSET + local_contrast), np.float32)[interior, interior]


@cache
def _make_gabor_filters() -> Array:
    """Return the (32, S, S) float32 transfer functions, ordered by scale and then orientation. S is the padded size."""
    size = _IMAGE_SIZE + 2 * _GABOR_PADDING
    frequencies = _make_frequency_grid(size)
    log_gains = []
    for scale in range(_SCALE_COUNT):
        center_frequency = size * _MAX_CENTER_FREQUENCY / _SCALE_RATIO**scale
        radial_term = -_RADIAL_DECAY * (np.abs(frequencies) / center_frequency - 1) ** 2
        for orientation in range(_ORIENTATION_COUNT):
            angles = np.angle(frequencies * np.exp(1j * orientation * np.pi / _ORIENTATION_COUNT))
            angular_term = -2 * np.pi * angles**2
            log_gains.append(radial_term + angular_term)
    gains = np.exp(log_gains)
    return np.where(gains > _MIN_GAIN, gains, 0).astype(np.float32)


def _make_frequency_grid(side: int) -> Array:
    """Return the (side, side) complex frequencies fx + i fy of a 2-D FFT, in cycles per image."""
    frequencies = np.fft.fftfreq(side, 1 / side)
    return np.asarray(frequencies + 1j * frequencies[:, None])
