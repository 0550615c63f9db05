"""Normalizing the many forms of the `images` and label arguments to the one form that the readers accept."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.imaging.discovery import STACK_SUFFIXES, split_suffix
from segsprout.imaging.sources import (
    IMAGE_SUFFIXES,
    ImageSettings,
    ImageSource,
    create_array_images,
    find_images,
    list_file_images,
)
from segsprout.imaging.stacks import select_frames
from segsprout.jobs.config import is_path, to_absolute_path

LabelSource = Path | Mapping[str, Any]
"""A label file or directory, or labels by image name."""

_BATCH_NDIM = 4
"""An array with this many axes, (N, H, W, bands), is a batch of images. One with fewer is a single image."""
_MODES_CONVERTED_BY_PILLOW = ("P", "PA", "CMYK", "YCbCr", "LAB", "HSV")
"""The Pillow modes whose raw values cannot be interpreted once they are a plain array."""


@dataclass(frozen=True)
class ImageInputs:
    """The parsed `images` argument: either a directory to search, or files and arrays by name.

    Attributes:
        directory: The directory to search, or None.
        images_by_name: Paths, arrays or Pillow images. Listed arrays are named "0", "1", ...
        is_single: Whether one image, stack or video was passed by itself rather than in a list.
        base_directory: The directory that the names are relative to, or None for arrays and dictionaries.
    """

    directory: Path | None = None
    images_by_name: Mapping[str, Any] = field(default_factory=dict)
    is_single: bool = False
    base_directory: Path | None = None

    @classmethod
    def from_argument(cls, images: Any) -> "ImageInputs":
        """Parse a directory, one image, an iterable of images, or a dictionary of images by name."""
        if isinstance(images, cls):
            return images
        if is_path(images) and not to_absolute_path(images).is_file():
            directory = to_absolute_path(images)
            return cls(directory=directory, base_directory=directory)
        if isinstance(images, Mapping):
            return cls(images_by_name={str(name): image for name, image in images.items()})

        is_single_array = getattr(images, "ndim", _BATCH_NDIM) < _BATCH_NDIM
        is_single = is_path(images) or isinstance(images, Image.Image) or is_single_array
        if not is_single and not isinstance(images, Iterable):
            raise SegsproutError(f"The images are {images!r}. Give a directory, or files or arrays.")
        image_list = [images] if is_single else list(images)
        if not image_list or not all(map(is_path, image_list)):
            images_by_index = {str(index): image for index, image in enumerate(image_list)}
            return cls(images_by_name=images_by_index, is_single=is_single)

        paths = [Path(os.path.normpath(to_absolute_path(image))) for image in image_list]
        base_directory = Path(os.path.commonpath([path.parent for path in paths]))
        paths_by_name = {path.relative_to(base_directory).as_posix(): path for path in paths}
        if len(paths_by_name) < len(paths):
            raise SegsproutError("The list of images names a file twice. List each image once.")
        return cls(images_by_name=paths_by_name, is_single=is_single, base_directory=base_directory)

    @property
    def _may_be_single_stack(self) -> bool:
        return self.is_single and all(split_suffix(name)[1] in STACK_SUFFIXES for name in self.images_by_name)

    def create_images(self, settings: ImageSettings) -> list[ImageSource]:
        """Return the images, with the slices that `settings.frame_step` selects, sorted by name."""
        return select_frames(self.list_all_images(settings))

    def list_all_images(self, settings: ImageSettings, label_paths: Collection[Path] = ()) -> list[ImageSource]:
        """Return the images and all slices, sorted by name. A directory search excludes the masks in `label_paths`."""
        if self.directory is not None:
            return list(find_images(self.directory, settings, label_paths=label_paths))
        if not self.images_by_name:
            raise SegsproutError("There are no images. Give a directory, or a list of files or arrays.")
        paths = {name: to_absolute_path(image) for name, image in self.images_by_name.items() if is_path(image)}
        arrays = {name: _convert_to_array(image) for name, image in self.images_by_name.items() if name not in paths}
        images: list[ImageSource] = [*list_file_images(paths, settings), *create_array_images(arrays, settings)]
        return sorted(images, key=lambda image: image.name)

    def normalize_label_sources(self, kind: str, argument: Any) -> list[LabelSource]:
        """Convert the label option `kind`, one of `LABEL_KINDS`, to a list of sources.

        A list with one label per image is matched to the images by position. Any other list must be a list of sources.
        """
        if argument is None:
            return []
        paths = argument if isinstance(argument, list | tuple) else [argument]
        if self._may_be_single_stack and kind in ("masks", "scribbles") and all(map(is_path, paths)):
            # A file may label the whole stack or one slice, which its name decides.
            return [to_absolute_path(path) for path in paths]
        if self.is_single and _is_single_label(kind, argument) and not _is_source_list(kind, argument):
            argument = [argument]
        if is_path(argument):
            return [to_absolute_path(argument)]
        if isinstance(argument, Mapping):
            return [_normalize_labels(kind, argument)]

        entries = list(argument)
        if not entries:
            return []
        if len(entries) == len(self.images_by_name) and all(_is_single_label(kind, entry) for entry in entries):
            return [_normalize_labels(kind, dict(zip(self.images_by_name, entries, strict=True)))]
        if all(is_path(entry) or isinstance(entry, Mapping) for entry in entries):
            return [source for entry in entries for source in self.normalize_label_sources(kind, entry)]
        mismatch = "the images are a directory" if self.directory else f"there are {len(self.images_by_name):,} images"
        raise SegsproutError(
            f"{kind} is a list of {len(entries):,}, and {mismatch}. Give a dictionary by image name, "
            "or a list of images and a list with an entry for each (None where an image has no label)."
        )


def _normalize_labels(kind: str, labels: Mapping[Any, Any]) -> dict[str, Any]:
    """Key labels by string and drop None. Masks become paths or arrays, and a lone tag becomes a list."""
    normalized: dict[str, Any] = {}
    for name, label in labels.items():
        if label is None:
            continue
        if kind in ("masks", "scribbles"):
            normalized[str(name)] = to_absolute_path(label) if is_path(label) else np.asarray(label)
        else:
            normalized[str(name)] = [label] if isinstance(label, str | int | np.integer) else label
    return normalized


def _is_single_label(kind: str, value: Any) -> bool:
    """Return whether `value` is the label of one image, as opposed to a source of labels for many."""
    if not is_path(value):
        return not isinstance(value, Mapping)
    path = Path(value)
    if kind == "tags":
        return isinstance(value, str) and not path.suffix and not path.exists()
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_source_list(kind: str, value: Any) -> bool:
    """Return whether `value` lists files or sources, as opposed to one image's tags, boxes or rows of pixels."""
    if not isinstance(value, list | tuple):
        return False
    return any(not _is_single_label(kind, entry) or (kind != "tags" and is_path(entry)) for entry in value)


def _convert_to_array(image: Any) -> Array:
    if isinstance(image, Image.Image) and image.mode in _MODES_CONVERTED_BY_PILLOW:
        image = image.convert("RGB")
    return image if isinstance(image, np.ma.MaskedArray) else np.asarray(image)
