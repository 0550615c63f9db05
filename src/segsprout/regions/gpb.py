"""The mPb (multiscale) and gPb (globalized) probability-of-boundary contour detectors.

They are from "Contour Detection and Hierarchical Image Segmentation". Two departures save time:

- Discs of radius 10 and 20 are summed over blocks of 2×2 and 4×4 pixels, and their gradients are interpolated back to
  full size. Every pixel still contributes.
- Lightness histograms, which are smoothed with a sigma of 2.5 bins, are sampled at every second bin.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import cv2
import numpy as np

from segsprout.core.arrays import Array, Rgb
from segsprout.regions.gradients import (
    ANGLES,
    ORIENTATION_COUNT,
    compute_half_disc_gradients,
    smooth_with_parabolas,
    suppress_non_maxima,
)
from segsprout.regions.spectral import compute_spectral_gradients
from segsprout.regions.watershed_cut import compute_watershed
from segsprout.solvers.k_means import find_nearest_centers, fit_k_means

_CUE_WEIGHTS = (
    {3: (0.0146, 0.0), 5: (0.0145, 0.0), 10: (0.0163, 0.0039)},  # L
    {5: (0.0210, 0.0050), 10: (0.0243, 0.0058), 20: (0.0287, 0.0069)},  # a
    {5: (0.0166, 0.0040), 10: (0.0185, 0.0044), 20: (0.0204, 0.0049)},  # b
    {5: (0.0101, 0.0024), 10: (0.0111, 0.0027), 20: (0.0141, 0.0170)},  # textons
)
"""For each cue, a map from the disc's radius to the published weights of that gradient in mPb and in gPb."""
_SPECTRAL_WEIGHT = 0.0074
"""The published weight of the spectral gradients in gPb."""
_THINNED_MPB_GAIN = 1.2
"""The published factor on mPb after non-maximum suppression."""
_MAX_RADIUS_IN_BLOCKS = 5
"""A larger disc is summed on a downsampled image, in which it has this radius."""

_GAMMA = 2.5
_LAB_OFFSETS = np.array([0, 73, 73], np.float32)
_LAB_RANGES = np.array([100, 168, 168], np.float32)
_COLOR_BIN_COUNT = 25
_HISTOGRAM_SIGMAS = (2.5, 1.25, 1.25)
"""The smoothing of the L, a and b histograms, in bins."""
_HISTOGRAM_STRIDES = (2, 1, 1)
_PLANE_MAX_VALUE = 240
"""The largest value in a histogram plane. Averages over blocks of 4 or 16 pixels stay integers."""

_TEXTON_COUNT = 64
_TEXTON_SAMPLE_COUNT = 4096
_TEXTON_ITERATIONS = 10
_RESPONSE_QUANTIZATION = 4096
"""Filter responses are rounded to multiples of 1 / this, so that rounding noise in flat areas is not a texture."""
_FILTER_FFT_SIZE = 64


@dataclass(frozen=True)
class LocalGradients:
    """Two weighted sums of the twelve local gradients (four cues at three radii), both (8, H, W) float32.

    Attributes:
        mpb: The sum with mPb's weights.
        gpb_local_term: The sum with gPb's weights, to which `globalise` adds the spectral term.
    """

    mpb: Array
    gpb_local_term: Array


def local_gradients(image: Rgb) -> LocalGradients:
    """Compute the lightness, color and texture gradients of an (H, W, 3) uint8 image, at 8 orientations and 3 radii."""
    height, width = image.shape[:2]
    totals = np.zeros((2, ORIENTATION_COUNT, height, width), np.float32)
    for radius, weighted_sums in _sum_cue_gradients_by_radius(image).items():
        block_size = _compute_block_size(radius)
        normal_radius = radius / block_size
        tangent_radius = max(radius / 4, 1.5) / block_size
        for total, weighted_sum in zip(totals, weighted_sums, strict=True):
            smoothed = smooth_with_parabolas(weighted_sum, normal_radius, tangent_radius)
            for total_plane, plane in zip(total, smoothed, strict=True):
                upsampled = cv2.resize(plane, None, fx=block_size, fy=block_size, interpolation=cv2.INTER_CUBIC)
                total_plane += upsampled[:height, :width]
    np.maximum(totals, 0, out=totals)
    return LocalGradients(mpb=totals[0], gpb_local_term=totals[1])


def globalise(local: LocalGradients) -> Array:
    """Compute gPb as (8, H, W) float32: the `local` gradients plus the spectral gradients that mPb gives rise to."""
    thinned_mpb = np.clip(_THINNED_MPB_GAIN * suppress_non_maxima(local.mpb), 0, 1)
    cell_map = compute_watershed(cv2.GaussianBlur(local.mpb.max(axis=0), (0, 0), 1))
    return local.gpb_local_term + _SPECTRAL_WEIGHT * compute_spectral_gradients(thinned_mpb, cell_map)


def generate_cue_planes(image: Rgb) -> Iterator[tuple[Array, float]]:
    """Yield the `planes` and `pixel_mass` arguments of `compute_half_disc_gradients` for L, a, b and textons.

    A pixel adds to its color bin and, with Gaussian weights, to the bins nearby. This smooths the histograms.
    """
    linear_rgb = ((np.arange(256) / 255) ** _GAMMA).astype(np.float32)[image]
    normalized_lab = (cv2.cvtColor(linear_rgb, cv2.COLOR_LRGB2Lab) + _LAB_OFFSETS) / _LAB_RANGES
    bins = np.clip(normalized_lab * _COLOR_BIN_COUNT, 0, _COLOR_BIN_COUNT - 1).astype(np.uint8)
    for channel_bins, sigma, stride in zip(cv2.split(bins), _HISTOGRAM_SIGMAS, _HISTOGRAM_STRIDES, strict=True):
        # One lookup table for each plane. OpenCV requires 256 entries, though only the first 25 are used.
        bin_distances = np.arange(0, _COLOR_BIN_COUNT, stride)[:, None] - np.arange(256)
        bin_weights = np.exp(-0.5 * (bin_distances / sigma) ** 2)
        lookup_tables = np.rint(_PLANE_MAX_VALUE * bin_weights).astype(np.uint8)
        planes = np.stack([cv2.LUT(channel_bins, table) for table in lookup_tables])
        yield planes, _PLANE_MAX_VALUE * bin_weights[:, _COLOR_BIN_COUNT // 2].sum()
    is_texton = _compute_texton_map(image) == np.arange(_TEXTON_COUNT, dtype=np.uint8)[:, None, None]
    yield is_texton * np.uint8(_PLANE_MAX_VALUE), _PLANE_MAX_VALUE


@cache
def make_texton_filters() -> tuple[Array, ...]:
    """Build gPb's 34 filter kernels for grayscale images, each with zero mean and unit L1 norm.

    Each of two scales has a center-surround filter and, at 8 orientations, an even filter (the second derivative of a
    Gaussian with an elongation of 3) and an odd filter (its Hilbert transform). They are designed in the frequency
    domain, where the Hilbert transform is a multiplication.
    """
    frequencies = 2 * np.pi * np.fft.fftfreq(_FILTER_FFT_SIZE)
    frequency_y, frequency_x = np.meshgrid(frequencies, frequencies, indexing="ij")
    center = _FILTER_FFT_SIZE // 2
    kernels = []
    for sigma in (2, 2 * np.sqrt(2)):
        # The center-surround filter is the difference of Gaussians at sigma and sigma / 3.
        squared_frequency = (frequency_x**2 + frequency_y**2) * sigma**2
        spectra = [np.exp(-squared_frequency / 2) - np.exp(-squared_frequency / 18)]
        for angle in ANGLES:
            normal = frequency_x * np.cos(angle) + frequency_y * np.sin(angle)
            tangent = frequency_y * np.cos(angle) - frequency_x * np.sin(angle)
            even_spectrum = normal**2 * np.exp(-((normal * sigma / 3) ** 2 + (tangent * sigma) ** 2) / 2)
            odd_spectrum = -1j * np.sign(normal) * even_spectrum
            spectra += [even_spectrum, odd_spectrum]
        radius = int(np.ceil(3 * sigma))
        support = slice(center - radius, center + radius + 1)
        for spectrum in spectra:
            kernel = np.fft.fftshift(np.fft.ifft2(spectrum).real)[support, support]
            kernel = kernel - kernel.mean()
            kernels.append((kernel / np.abs(kernel).sum()).astype(np.float32))
    return tuple(kernels)


def apply_texton_filters(gray: Array) -> Array:
    """Correlate an (H, W) float32 image, mirrored at its borders, with `make_texton_filters`. Returns (34, H, W).

    The filters share one Fourier transform of the image.
    """
    height, width = gray.shape
    radius = max(len(kernel) for kernel in make_texton_filters()) // 2
    dft_height, dft_width = (cv2.getOptimalDFTSize(side + 2 * radius) for side in gray.shape)
    padding = (radius, dft_height - height - radius, radius, dft_width - width - radius)
    spectrum = cv2.dft(cv2.copyMakeBorder(gray, *padding, cv2.BORDER_REFLECT))
    filter_spectra = _make_filter_spectra(dft_height, dft_width, radius)
    responses = np.empty((len(filter_spectra), height, width), np.float32)
    for response, filter_spectrum in zip(responses, filter_spectra, strict=True):
        product = cv2.mulSpectrums(spectrum, filter_spectrum, 0, conjB=True)
        response[:] = cv2.idft(product, flags=cv2.DFT_SCALE)[:height, :width]
    return responses


@lru_cache(maxsize=4)
def _make_filter_spectra(height: int, width: int, radius: int) -> list[Array]:
    """Return the (height, width) packed DFT of each texton filter, with the filter's center at (radius, radius)."""
    spectra = []
    for kernel in make_texton_filters():
        start = radius - len(kernel) // 2
        stop = start + len(kernel)
        spectra.append(cv2.dft(np.pad(kernel, ((start, height - stop), (start, width - stop)))))
    return spectra


def _sum_cue_gradients_by_radius(image: Rgb) -> dict[int, Array]:
    """For each radius, sum the half-disc gradients of the cues with mPb's weights and with gPb's.

    Each value is (2, 8, h, w) float32, on the grid of blocks for that radius.
    """
    sums_by_radius: dict[int, Array] = {}
    for (planes, pixel_mass), weights_by_radius in zip(generate_cue_planes(image), _CUE_WEIGHTS, strict=True):
        block_size = 1
        for radius, weights in weights_by_radius.items():
            while block_size < _compute_block_size(radius):
                planes = np.stack([_downsample_by_two(plane) for plane in planes])
                block_size *= 2
            gradients = compute_half_disc_gradients(planes, radius // block_size, pixel_mass)
            if radius not in sums_by_radius:
                sums_by_radius[radius] = np.zeros((2, *gradients.shape), np.float32)
            for weighted_sum, weight in zip(sums_by_radius[radius], weights, strict=True):
                weighted_sum += weight * gradients
    return sums_by_radius


def _compute_block_size(radius: int) -> int:
    """Return the side, in pixels, of the blocks over which a disc of this `radius` is summed."""
    return max(radius // _MAX_RADIUS_IN_BLOCKS, 1)


def _compute_texton_map(image: Rgb) -> Array:
    """Cluster this image's responses to `make_texton_filters` by k-means. Returns (H, W) uint8 texton indices."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) / 255
    responses = apply_texton_filters(gray).reshape(-1, gray.size)
    responses *= _RESPONSE_QUANTIZATION
    np.rint(responses, out=responses)
    sample_indices = np.random.default_rng(0).integers(gray.size, size=min(_TEXTON_SAMPLE_COUNT, gray.size))
    centers = fit_k_means(responses.T[sample_indices], _TEXTON_COUNT, _TEXTON_ITERATIONS)
    return find_nearest_centers(responses.T, centers).astype(np.uint8).reshape(gray.shape)


def _downsample_by_two(plane: Array) -> Array:
    """Average a 2-D `plane` over 2×2 blocks. An odd side is first padded by reflection."""
    padded = cv2.copyMakeBorder(plane, 0, plane.shape[0] % 2, 0, plane.shape[1] % 2, cv2.BORDER_REFLECT)
    return cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
