"""Lazily decoded images: the `ImageSource` protocol, and its creation from files and arrays."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from segsprout.core.arrays import Array, Rgb
from segsprout.core.errors import SegsproutError, UnreadableImageError
from segsprout.core.sampling import sort_by_name_hash
from segsprout.imaging.color_conversion import RasterConverter, is_high_bit_depth
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.decoders import FORMAT_NAMES
from segsprout.imaging.discovery import IMAGE_SUFFIXES, JPEG_2000_SUFFIXES, list_image_names
from segsprout.imaging.file_image import FileImage, translate_decode_errors
from segsprout.imaging.raster import create_array_raster
from segsprout.imaging.settings import DEFAULT_SETTINGS, ImageSettings
from segsprout.imaging.stacks import SliceImage, restore_named_images, split_into_slices
from segsprout.imaging.value_ranges import combine_image_ranges

__all__ = [
    "DEFAULT_SETTINGS",
    "IMAGE_SUFFIXES",
    "ArrayImage",
    "DecodedImage",
    "FileImage",
    "ImageSettings",
    "ImageSource",
    "create_array_images",
    "create_file_images",
    "find_images",
    "list_file_images",
]

_HIGH_BIT_DEPTH_SUFFIXES = ("", ".png", ".apng", ".tif", ".tiff", *JPEG_2000_SUFFIXES)
"""Suffixes of the formats that can store more than 8 bits per value."""
_MAX_RANGE_IMAGES = 32
"""The maximum number of images that are decoded to estimate the value range of a dataset."""
_MAX_RANGE_HEADERS = 2000
"""The maximum number of headers that are read to find those images."""


class ImageSource(Protocol):
    """A picklable handle to one image. It retains no pixels between calls unless it was created from an array."""

    @property
    def name(self) -> str:
        """The path relative to the image directory, with forward slashes. It is unique within a dataset."""

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width) after the EXIF orientation is applied."""

    @property
    def band_count(self) -> int:
        """The length of the last axis of `decode().bands`."""

    @property
    def may_have_nodata(self) -> bool:
        """False if `decode().is_valid` is known to be None without decoding the image."""

    @property
    def digest(self) -> str:
        """A hexadecimal hash that changes whenever the result of `decode` does.

        Output directories store digests, so the way that they are computed must not change.
        """

    def read(self) -> Rgb:
        """Decode the image to (H, W, 3) uint8 RGB, or raise `UnreadableImageError`."""

    def decode(self) -> DecodedImage:
        """Decode the image to the result of `read`, its bands at full depth, and the validity of its pixels."""


@dataclass(frozen=True, eq=False)
class ArrayImage:
    """An `ImageSource` for pixels in memory: (H, W, 3) uint8, or a `DecodedImage` that `settings` has produced."""

    name: str
    pixels: Rgb | DecodedImage
    settings: ImageSettings = DEFAULT_SETTINGS

    @property
    def shape(self) -> tuple[int, int]:
        height, width, _ = self.read().shape
        return height, width

    @property
    def band_count(self) -> int:
        return int(self.decode().bands.shape[2])

    @property
    def may_have_nodata(self) -> bool:
        return self.decode().is_valid is not None

    @cached_property
    def digest(self) -> str:
        hasher = hashlib.sha256(repr(self.shape).encode())
        for array in self.decode().to_arrays().values():
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.hexdigest()

    def read(self) -> Rgb:
        return self.decode().rgb

    def decode(self) -> DecodedImage:
        return self.pixels if isinstance(self.pixels, DecodedImage) else DecodedImage(self.pixels, self.pixels)


def find_images(
    directory: Path, settings: ImageSettings = DEFAULT_SETTINGS, *, label_paths: Collection[Path] = ()
) -> list[FileImage]:
    """Return all images below `directory`, sorted by name, or raise `SegsproutError` if there are none.

    `label_paths` are the paths passed as masks or scribbles. The mask files in them are excluded, but images stored
    next to their annotations are included.
    """
    if not directory.is_dir():
        raise SegsproutError(f"There is no directory {directory}. Pass the directory that contains your images.")
    names = list_image_names(directory, label_paths)
    if not names:
        raise SegsproutError(f"{directory} contains no {FORMAT_NAMES} images. Pass the directory that contains them.")
    return list_file_images({name: directory / name for name in names}, settings)


def list_file_images(paths: Mapping[str, Path], settings: ImageSettings = DEFAULT_SETTINGS) -> list[FileImage]:
    """Return the images in the files of the (name, path) items, sorted by name: one per file, or per slice of a stack.

    All images share their value ranges. If `settings` has none, they are estimated from a sample of the images.
    """
    images = [image for name, path in paths.items() for image in split_into_slices(FileImage(name, path, settings))]
    return _share_value_ranges(sorted(images, key=lambda image: image.name), settings)


def create_file_images(paths: Mapping[str, Path], settings: ImageSettings = DEFAULT_SETTINGS) -> list[FileImage]:
    """Create exactly one image per (image name, image directory / image name) item, with shared value ranges.

    This restores the images of a run from their names, which may be those of slices.
    """
    return _share_value_ranges(restore_named_images(paths, settings), settings)


def create_array_images(arrays: Mapping[str, Array], settings: ImageSettings = DEFAULT_SETTINGS) -> list[ArrayImage]:
    """Create one image per (name, array) item, from (H, W) or (H, W, bands) arrays of any numeric dtype.

    All images share their value ranges. If `settings` has none, they are estimated from all arrays. A writable,
    C-contiguous uint8 RGB array is used without a copy.
    """
    rasters = {}
    for name, pixels in arrays.items():
        with translate_decode_errors(f"The array {name}"):
            rasters[name] = create_array_raster(pixels)
    if settings.value_range is None:
        with translate_decode_errors("An array"):
            high_bit_depth_rasters = filter(is_high_bit_depth, rasters.values())
            image_ranges = [RasterConverter(raster, settings).measure_ranges() for raster in high_bit_depth_rasters]
        settings = _add_band_ranges(settings, image_ranges)

    images = []
    for name, raster in rasters.items():
        pixels = arrays[name]
        is_rgb8 = raster.band_count == 3 and pixels.dtype == np.uint8 and settings.bands is None
        if is_rgb8 and pixels.flags.carray and not raster.may_have_nodata:
            images.append(ArrayImage(name, np.asarray(pixels), settings))
        else:
            with translate_decode_errors(f"The array {name}"):
                images.append(ArrayImage(name, RasterConverter(raster, settings).convert_image(), settings))
    return images


def _share_value_ranges(images: list[FileImage], settings: ImageSettings) -> list[FileImage]:
    """Return `images` with the value ranges of a sample of them, unless their `settings` has ranges already."""
    if settings.value_range is not None:
        return images
    settings = _add_band_ranges(settings, _measure_sample_ranges(images))
    return [replace(image, settings=settings) for image in images]


def _measure_sample_ranges(images: Sequence[FileImage]) -> list[Array]:
    """Return the (B, 2) value ranges of each image in a sample of those with more than 8 bits."""
    candidates = [image for image in images if _may_have_high_bit_depth(image)]
    image_ranges = []
    # In hash order, the sample covers all subdirectories and seldom changes when images are added.
    for image in sort_by_name_hash(candidates)[:_MAX_RANGE_HEADERS]:
        with suppress(UnreadableImageError), image.open() as raster:
            if is_high_bit_depth(raster):
                ranges = RasterConverter(raster, image.settings).measure_ranges()
                if np.isfinite(ranges).any():
                    image_ranges.append(ranges)
        if len(image_ranges) == _MAX_RANGE_IMAGES:
            break
    return image_ranges


def _may_have_high_bit_depth(image: FileImage) -> bool:
    if isinstance(image, SliceImage):
        return image.stack.has_high_bit_depth
    return image.path.suffix.lower() in _HIGH_BIT_DEPTH_SUFFIXES


def _add_band_ranges(settings: ImageSettings, image_ranges: Sequence[Array]) -> ImageSettings:
    """Return `settings` with the dataset's range of each band, or unchanged if `image_ranges` is empty."""
    if not image_ranges:
        return settings
    return replace(settings, value_range=tuple(map(tuple, combine_image_ranges(image_ranges).tolist())))
