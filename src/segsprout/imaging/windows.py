"""Crop windows and tile grids, which reduce large images and their annotations to a size that a method accepts."""

import hashlib
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import cv2
import numpy as np

from segsprout.core.annotations import Box, ImageAnnotations, MaskLoader, overlay_label_maps
from segsprout.core.arrays import Array, Mask, Rgb
from segsprout.core.cache import FeatureCache
from segsprout.core.executor import Executor, ThreadExecutor
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.window_decoder import WindowDecoder

MAX_INPUT_PIXELS = 2048 * 2048
"""The largest image or tile that is passed to a segmentation method."""
DOWNSCALED_PIXELS = 1 << 20
"""The approximate size to which a larger image or tile is downscaled."""
SERIAL_DECODE_PIXELS = 64_000_000
"""Larger images are decoded one at a time, regardless of the worker count, to bound peak memory."""

_serial_decode_lock = threading.Lock()


def count_pixels(shape: Sequence[int]) -> int:
    """Return height times width of an (H, W, ...) shape."""
    return shape[0] * shape[1]


def requires_serial_decoding(shape: Sequence[int]) -> bool:
    """Return whether an image of this (H, W, ...) shape is too large to decode concurrently with others."""
    return count_pixels(shape) > SERIAL_DECODE_PIXELS


def select_decode_executor(executor: Executor, images: Iterable[ImageSource]) -> Executor:
    """Return `executor`, or a single local thread if any of `images` requires serial decoding.

    The single thread keeps the progress callback of a `ThreadExecutor`, and otherwise displays no progress.
    """
    if not any(requires_serial_decoding(image.shape) for image in images):
        return executor
    if isinstance(executor, ThreadExecutor):
        return replace(executor, worker_count=1)
    return ThreadExecutor(worker_count=1)


def compute_downscaled_shape(shape: Sequence[int], max_pixels: float) -> tuple[int, int]:
    """Return the (height, width) with the aspect ratio of `shape` and at most about `max_pixels`. Never upscales."""
    scale = min(math.sqrt(max_pixels / count_pixels(shape)), 1)
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


class Window(NamedTuple):
    """A rectangle in source pixels, and the `output_shape` (height, width) to which its content is resized.

    The order of the fields is part of `ImageCrop.digest`.
    """

    top: int
    left: int
    height: int
    width: int
    output_shape: tuple[int, int]

    @classmethod
    def from_image_shape(cls, shape: tuple[int, int], max_pixels: float = DOWNSCALED_PIXELS) -> "Window":
        """Create the window that covers a whole image and downscales it to at most about `max_pixels`."""
        height, width = shape
        return cls(top=0, left=0, height=height, width=width, output_shape=compute_downscaled_shape(shape, max_pixels))

    def crop_array(self, array: Array) -> Array:
        """Return a view of the rectangle in an (H, W, ...) array, without resizing it."""
        return array[self.top : self.top + self.height, self.left : self.left + self.width]

    def extract_image(self, pixels: Rgb) -> Rgb:
        """Crop an image and resize it to `output_shape` by area averaging."""
        resized = cv2.resize(self.crop_array(pixels), self.output_shape[::-1], interpolation=cv2.INTER_AREA)
        return np.asarray(resized, np.uint8)

    def extract_label_map(self, mask: Mask) -> Mask:
        """Crop a label map and resize it to `output_shape` by nearest-neighbor sampling."""
        return resize_nearest(self.crop_array(mask), self.output_shape)

    def extract_scribbles(self, scribbles: Mask) -> Mask:
        """Like `extract_label_map`, but a scribble thinner than an output pixel still labels the pixels it crosses."""
        cropped = self.crop_array(scribbles)
        kernel_size = math.ceil(self.height / self.output_shape[0])
        # The ignore index is the largest value, so a minimum filter (erosion) dilates the scribbles.
        dilated = cv2.erode(cropped, np.ones((kernel_size, kernel_size), np.uint8))
        return overlay_label_maps(
            upper=resize_nearest(cropped, self.output_shape), lower=resize_nearest(dilated, self.output_shape)
        )

    def extract_annotations(self, annotations: ImageAnnotations, keep_tags: bool) -> ImageAnnotations:
        """Transform annotations to output coordinates. Label maps are cropped lazily; boxes outside are dropped.

        Tags describe a whole image, so `keep_tags` should be true only if the window covers it.
        """
        boxes = [self._transform_box(box) for box in annotations.boxes]
        return ImageAnnotations(
            mask=_compose_loader(self.extract_label_map, annotations.mask),
            scribbles=_compose_loader(self.extract_scribbles, annotations.scribbles),
            boxes=tuple(box for box in boxes if box is not None),
            tags=annotations.tags if keep_tags else None,
        )

    def _transform_box(self, box: Box) -> Box | None:
        """Clip `box` to the window and scale it to output pixels, rounding outward. Return None if it is empty."""
        # These four coordinates are fractions of the window's width and height.
        left, right = (np.clip([box.left, box.right], self.left, self.left + self.width) - self.left) / self.width
        top, bottom = (np.clip([box.top, box.bottom], self.top, self.top + self.height) - self.top) / self.height
        if left >= right or top >= bottom:
            return None
        output_height, output_width = self.output_shape
        return Box(
            class_id=box.class_id,
            left=int(left * output_width),
            top=int(top * output_height),
            right=math.ceil(right * output_width),
            bottom=math.ceil(bottom * output_height),
        )


def _compose_loader(transform: Callable[[Mask], Mask], loader: MaskLoader | None) -> MaskLoader | None:
    """Return a picklable loader that applies `transform` to the result of `loader`, or None if `loader` is None."""
    if loader is None:
        return None
    return partial(_load_and_transform, transform, loader)


def _load_and_transform(transform: Callable[[Mask], Mask], loader: MaskLoader) -> Mask:
    return transform(loader())


def make_tile_grid(shape: tuple[int, int], tile_shape: Sequence[int], overlap: float) -> list[Window]:
    """Cover an image with evenly spaced tiles, in row-major order.

    Args:
        shape: (height, width) of the image.
        tile_shape: (height, width) of a tile, which is clipped to `shape`. Tiles above `MAX_INPUT_PIXELS` get a
            downscaled output shape.
        overlap: The minimum fraction of a tile's side that adjacent tiles share, in [0, 1).
    """
    height = min(tile_shape[0], shape[0])
    width = min(tile_shape[1], shape[1])
    output_shape = (height, width)
    if height * width > MAX_INPUT_PIXELS:
        output_shape = compute_downscaled_shape(output_shape, DOWNSCALED_PIXELS)
    tops = _compute_tile_offsets(shape[0], height, overlap)
    lefts = _compute_tile_offsets(shape[1], width, overlap)
    return [Window(top, left, height, width, output_shape) for top in tops for left in lefts]


def _compute_tile_offsets(axis_length: int, tile_length: int, overlap: float) -> list[int]:
    """Return the start offsets of the fewest evenly spaced tiles that cover one axis with at least `overlap`."""
    last_offset = axis_length - tile_length
    max_stride = tile_length * (1 - overlap)
    tile_count = math.ceil(last_offset / max_stride) + 1
    return list(np.linspace(0, last_offset, tile_count).round().astype(int).tolist())


@dataclass(frozen=True)
class ImageCrop:
    """An `ImageSource` for one window of another. With a `cache`, repeated reads do not decode `source` again."""

    name: str
    source: ImageSource
    window: Window
    cache: FeatureCache | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.window.output_shape

    @property
    def band_count(self) -> int:
        return self.source.band_count

    @property
    def may_have_nodata(self) -> bool:
        return self.source.may_have_nodata

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.source.digest} {tuple(self.window)}".encode()).hexdigest()

    def read(self) -> Rgb:
        return (self._extract_window(None, include_bands=False) if self.cache is None else self.decode()).rgb

    def decode(self, decoder: WindowDecoder | None = None) -> DecodedImage:
        """Return the window's pixels. A caller that has already decoded `source` can pass its `decoder`."""
        if self.cache is None:
            return self._extract_window(decoder)
        entry = self.cache.get_or_compute("windows", self.digest, lambda: self._extract_window(decoder).to_arrays())
        return DecodedImage.from_arrays(entry)

    def _extract_window(self, decoder: WindowDecoder | None, include_bands: bool = True) -> DecodedImage:
        with _serial_decode_lock if requires_serial_decoding(self.source.shape) else nullcontext():
            # The decoded source is a temporary, so that it is freed before the lock is released.
            return (decoder or WindowDecoder(self.source)).extract_window(self.window, include_bands)


def downscale_if_large(image: ImageSource) -> ImageSource:
    """Return `image` if it is within `MAX_INPUT_PIXELS`, and otherwise a lazy copy of about `DOWNSCALED_PIXELS`."""
    if count_pixels(image.shape) <= MAX_INPUT_PIXELS:
        return image
    return ImageCrop(image.name, image, Window.from_image_shape(image.shape))


def preload_annotations(annotations: ImageAnnotations) -> ImageAnnotations:
    """Return `annotations` with their label maps decoded into memory, so that many windows can be extracted cheaply."""
    return replace(
        annotations, mask=_preload_label_map(annotations.mask), scribbles=_preload_label_map(annotations.scribbles)
    )


def _preload_label_map(loader: MaskLoader | None) -> MaskLoader | None:
    """Call `loader` now, and return a picklable loader of its result."""
    if loader is None:
        return None
    return partial(np.asarray, loader())
