"""Synthetic images for the benchmarks that measure time and memory."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from segsprout.core.arrays import Array, Mask, Rgb

CLASS_COLORS = np.array([(70, 140, 60), (210, 50, 40), (50, 70, 200)], np.uint8)
"""The RGB colors of the background, the disc and the square."""
DISC_CLASS_ID = 1
SQUARE_CLASS_ID = 2
NOISE_AMPLITUDE = 32
LABELED_IMAGE_COUNT = 5
IMAGES_PER_DIRECTORY = 1000
BLOB_CLASS_NAMES = ("background", "red", "blue", "yellow", "white")
_BLOB_COLORS = np.array([(40, 60, 30), (200, 50, 40), (90, 130, 200), (190, 180, 60), (215, 215, 215)], np.uint8)
_BLOB_THRESHOLD = 1.1
_SLICES_PER_KEYFRAME = 16


def make_scene(seed: int, side: int, radius: int) -> tuple[Rgb, Mask]:
    """Return a noisy (side, side, 3) image of a disc and a square at random positions, and its mask."""
    rng = np.random.default_rng(seed)
    (square_x, square_y), disc_center = rng.integers(radius, side - radius, (2, 2)).tolist()
    mask = np.zeros((side, side), np.uint8)
    mask[square_y - radius : square_y + radius, square_x - radius : square_x + radius] = SQUARE_CLASS_ID
    cv2.circle(mask, disc_center, radius, DISC_CLASS_ID, cv2.FILLED)
    return CLASS_COLORS[mask] + rng.integers(0, NOISE_AMPLITUDE, (side, side, 3), np.uint8), mask


def make_blob_mask(seed: int, shape: tuple[int, int], blob_side: int) -> Mask:
    """Return a mask of `BLOB_CLASS_NAMES`, with irregular objects that are about `blob_side` pixels apart."""
    return _classify_fields(_draw_fields(seed, shape, blob_side), shape)


def iter_blob_slices(length: int, shape: tuple[int, int], blob_side: int) -> Iterator[Mask]:
    """Yield `length` masks like those of `make_blob_mask`, in which the objects gradually grow, merge and vanish."""
    for index in range(length):
        seed, step = divmod(index, _SLICES_PER_KEYFRAME)
        angle = np.pi / 2 * step / _SLICES_PER_KEYFRAME
        first, second = (_draw_fields(seed + offset, shape, blob_side) for offset in range(2))
        yield _classify_fields(np.float32(np.cos(angle)) * first + np.float32(np.sin(angle)) * second, shape)


def render_blobs(mask: Mask, seed: int) -> Rgb:
    """Return the (H, W, 3) image of a blob `mask`, with soft edges and noise."""
    noise = np.random.default_rng(seed).integers(0, NOISE_AMPLITUDE, (*mask.shape, 3), np.uint8)
    return cv2.blur(_BLOB_COLORS.take(mask, axis=0), (3, 3)) + noise


def _draw_fields(seed: int, shape: tuple[int, int], blob_side: int) -> Array:
    """Return a grid of standard normal values for each foreground class."""
    grid_shape = (len(BLOB_CLASS_NAMES) - 1, shape[0] // blob_side + 1, shape[1] // blob_side + 1)
    return np.random.default_rng(seed).standard_normal(grid_shape, np.float32)


def _classify_fields(fields: Array, shape: tuple[int, int]) -> Mask:
    mask = np.zeros(shape, np.uint8)
    for class_id, field in enumerate(fields, 1):
        mask[cv2.resize(field, shape[::-1], interpolation=cv2.INTER_CUBIC) > _BLOB_THRESHOLD] = class_id
    return mask


def write_scenes(directory: Path, image_count: int, side: int) -> None:
    """Write distinct scenes below `images/`, and the masks of the first `LABELED_IMAGE_COUNT` below `masks/`."""
    for index in range(image_count):
        pixels, mask = make_scene(index, side, radius=side // 5)
        name = f"{index // IMAGES_PER_DIRECTORY}/{index}.png"
        _write_uncompressed_png(directory / "images" / name, pixels)
        if index < LABELED_IMAGE_COUNT:
            _write_uncompressed_png(directory / "masks" / name, mask)


def _write_uncompressed_png(path: Path, pixels: Rgb | Mask) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=0)
