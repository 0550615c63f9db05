"""Oriented gradients of histograms, from "Contour Detection and Hierarchical Image Segmentation".

Orientation o is that of a contour whose normal lies o * 22.5 degrees from the x axis, toward the y axis (down).
"""

import math
from functools import cache

import cv2
import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

ORIENTATION_COUNT = 8
ANGLES = np.arange(ORIENTATION_COUNT) * np.pi / ORIENTATION_COUNT
"""The angle of the normal at each orientation, in radians."""
ANGLE_STEP = ANGLES[1]

_MIN_RADIUS = 3
"""A smaller disc has wedges that contain no pixel."""
_MAX_RADIUS = 32
"""The sum over one wedge must fit in 16 bits."""
_CHUNK_SIZE = 1024
"""The number of pixels that the kernel processes together. Their intermediate sums stay in the cache."""


def compute_half_disc_gradients(planes: Array, radius: int, pixel_mass: float = 1.0) -> Array:
    """Compute the chi-squared distance between the histograms of the two halves of a disc around each pixel.

    The image is mirrored at its borders. The histogram of each of the disc's 16 wedges is normalized to sum to 1, so
    distances run from 0 to 8.

    Args:
        planes: (B, H, W) uint8, the amount that each pixel adds to each of B histogram bins.
        radius: Radius of the disc, in pixels.
        pixel_mass: The sum of one pixel's amounts over all bins.

    Returns:
        (8, H, W) float32, with one distance for each orientation of the dividing diameter.
    """
    if planes.ndim != 3 or planes.dtype != np.uint8:
        raise ValueError(f"planes is {planes.dtype} of shape {planes.shape}; expected (B, H, W) uint8")
    if not _MIN_RADIUS <= radius <= _MAX_RADIUS:
        raise ValueError(f"radius is {radius}; expected {_MIN_RADIUS} to {_MAX_RADIUS}")
    height, width = planes.shape[1:]
    offsets, wedge_starts = _make_disc_wedges(radius)
    stride = width + 2 * radius
    chunk_count = math.ceil(height * stride / _CHUNK_SIZE)
    sums = np.zeros((chunk_count, ORIENTATION_COUNT, _CHUNK_SIZE), np.float32)
    # The extra rows at the bottom let the kernel finish its last chunk.
    padding = (radius, radius + 1 + math.ceil(_CHUNK_SIZE / stride), radius, radius)
    flat_offsets = offsets[:, 0] * stride + offsets[:, 1]
    for plane in planes:
        if plane.any():
            padded = cv2.copyMakeBorder(plane, *padding, cv2.BORDER_REFLECT).ravel()
            _accumulate_chi_squared(padded, radius * stride + radius, flat_offsets, wedge_starts, sums)
    padded_gradients = sums.swapaxes(0, 1).reshape(ORIENTATION_COUNT, -1)[:, : height * stride]
    return padded_gradients.reshape(ORIENTATION_COUNT, height, stride)[..., :width] * np.float32(0.5 / pixel_mass)


def smooth_with_parabolas(gradients: Array, normal_radius: float, tangent_radius: float) -> Array:
    """Smooth (8, H, W) `gradients` by a least-squares parabola across the contour (a Savitzky-Golay filter).

    The window is an ellipse with the semi-axis `normal_radius` across the contour and `tangent_radius` along it, both
    in pixels.
    """
    kernels = _make_parabola_kernels(normal_radius, tangent_radius)
    smoothed = [
        cv2.filter2D(plane, -1, kernel, borderType=cv2.BORDER_REFLECT)
        for plane, kernel in zip(gradients, kernels, strict=True)
    ]
    return np.stack(smoothed)


def suppress_non_maxima(gradients: Array) -> Array:
    """Thin (8, H, W) float32 `gradients` to an (H, W) contour map, by non-maximum suppression.

    A pixel keeps its strongest gradient if that is a local maximum along the orientation's normal, and is 0 otherwise.
    """
    strengths = gradients.max(axis=0)
    orientations = gradients.argmax(axis=0)
    y, x = np.indices(strengths.shape, np.float32)
    dx = np.cos(ANGLES).astype(np.float32)[orientations]
    dy = np.sin(ANGLES).astype(np.float32)[orientations]
    forward = cv2.remap(strengths, x + dx, y + dy, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    backward = cv2.remap(strengths, x - dx, y - dy, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return np.where((strengths >= forward) & (strengths >= backward), strengths, np.float32(0))


@cache
def _make_disc_wedges(radius: int) -> tuple[Array, Array]:
    """Split a disc into 16 wedges, and list the pixels of wedges 0 to 7.

    Wedge w + 8 is wedge w reflected through the center. Orientation o compares wedges o to o + 7 with the others.

    Returns the (P, 2) offsets (y, x), sorted by wedge, and the (9,) index at which each wedge starts among them.
    """
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    wedges = np.floor((np.arctan2(y, x) + np.pi / 2) / ANGLE_STEP + 1e-9).astype(np.int64) % (2 * ORIENTATION_COUNT)
    # Without the added 1, a disc of radius 3 has empty wedges.
    is_inside = (y * y + x * x <= radius**2 + 1) & ((y != 0) | (x != 0))
    selected = np.flatnonzero(is_inside & (wedges < ORIENTATION_COUNT))
    selected = selected[np.argsort(wedges[selected], kind="stable")]
    offsets = np.stack([y[selected], x[selected]], axis=1)
    return offsets, np.searchsorted(wedges[selected], np.arange(ORIENTATION_COUNT + 1))


@cache
def _make_parabola_kernels(normal_radius: float, tangent_radius: float) -> Array:
    """Return the (8, k, k) float32 kernels of `smooth_with_parabolas`.

    The constant term of a least-squares fit is linear in the data, so a correlation computes it at every pixel.
    """
    kernel_radius = int(max(normal_radius, tangent_radius))
    y, x = np.mgrid[-kernel_radius : kernel_radius + 1, -kernel_radius : kernel_radius + 1]
    kernels = np.zeros((ORIENTATION_COUNT, *y.shape), np.float32)
    for kernel, angle in zip(kernels, ANGLES, strict=True):
        normal = x * np.cos(angle) + y * np.sin(angle)
        tangent = y * np.cos(angle) - x * np.sin(angle)
        is_inside = (normal / normal_radius) ** 2 + (tangent / tangent_radius) ** 2 <= 1 + 1e-9
        kernel[is_inside] = np.linalg.pinv(np.vander(normal[is_inside], 3, increasing=True))[0]
    return kernels


@jit_compile
def _accumulate_chi_squared(padded: Array, origin: int, offsets: Array, wedge_starts: Array, sums: Array) -> None:
    """Add one bin's (g - h)^2 / (g + h) to `sums`, where g and h are the half-disc histograms.

    `padded` is the bin's flattened padded plane, and `origin` is the index in it of the image's first pixel. `sums` is
    (chunks, 8, `_CHUNK_SIZE`), for consecutive positions from there on. `offsets` and `wedge_starts` come from
    `_make_disc_wedges`, with the offsets flattened.

    The sum g + h is the same at every orientation, and g - h changes by one pair of opposite wedges from each
    orientation to the next. Every inner loop runs along a chunk, so that it vectorizes.
    """
    chunk_count, _, chunk_size = sums.shape
    wedge_sums = np.empty(chunk_size, np.uint16)
    opposite_sums = np.empty(chunk_size, np.uint16)
    disc_totals = np.empty(chunk_size, np.float32)  # g + h, and then its reciprocal.
    half_differences = np.empty(chunk_size, np.float32)  # g - h at the current orientation.
    wedge_differences = np.empty((ORIENTATION_COUNT, chunk_size), np.float32)
    for chunk in range(chunk_count):
        start = origin + chunk * chunk_size
        is_bin_present = False
        for x in range(start - origin, start + origin + chunk_size):
            is_bin_present |= padded[np.uint64(x)] != 0
        if not is_bin_present:
            continue
        disc_totals.fill(1e-6)
        half_differences.fill(0)
        for wedge in range(ORIENTATION_COUNT):
            wedge_offsets = offsets[wedge_starts[wedge] : wedge_starts[wedge + 1]]
            _sum_shifted_chunks(padded, start, wedge_offsets, 1, wedge_sums)
            _sum_shifted_chunks(padded, start, wedge_offsets, -1, opposite_sums)
            inverse_area = np.float32(1 / wedge_offsets.size)
            for x in range(chunk_size):
                wedge_sum = np.float32(wedge_sums[x])
                opposite_sum = np.float32(opposite_sums[x])
                wedge_differences[wedge, x] = (wedge_sum - opposite_sum) * inverse_area
                disc_totals[x] += (wedge_sum + opposite_sum) * inverse_area
                half_differences[x] += (wedge_sum - opposite_sum) * inverse_area
        for x in range(chunk_size):
            disc_totals[x] = np.float32(1) / disc_totals[x]
        for orientation in range(ORIENTATION_COUNT):
            for x in range(chunk_size):
                half_difference = half_differences[x]
                half_differences[x] = half_difference - np.float32(2) * wedge_differences[orientation, x]
                sums[chunk, orientation, x] += half_difference * half_difference * disc_totals[x]


@jit_compile
def _sum_shifted_chunks(padded: Array, start: int, offsets: Array, sign: int, sums: Array) -> None:
    """Set `sums` to the sum of the chunks of `padded` that begin at `start + sign * offsets`, three at a time."""
    sums.fill(0)
    for index in range(0, offsets.size - 2, 3):
        first = padded[start + sign * offsets[index] :]
        second = padded[start + sign * offsets[index + 1] :]
        third = padded[start + sign * offsets[index + 2] :]
        for x in range(sums.size):
            sums[x] += first[x] + second[x] + third[x]
    for index in range(offsets.size - offsets.size % 3, offsets.size):
        first = padded[start + sign * offsets[index] :]
        for x in range(sums.size):
            sums[x] += first[x]
