"""Validation of image files from their headers: finds unreadable files, and reports how the others will be decoded."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.core.text import format_count, format_image_size
from segsprout.formats.class_names import format_truncated_list
from segsprout.formats.loader import select_local_executor
from segsprout.imaging.color_conversion import is_high_bit_depth, select_bands
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.imaging.stacks import SliceImage, Stack, group_slices, split_slice_name

_END_MARKERS_BY_SIGNATURE = {
    b"\xff\xd8": b"\xff\xd9",  # JPEG
    b"\x89P": b"IEND\xaeB`\x82",  # PNG
}
_AXIS_NOUNS = {"T": "frame", "Z": "slice", "P": "position"}
_MAX_THUMBNAIL_END_OFFSET = 128 * 1024
_SEARCH_CHUNK_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class ImageValidationResult:
    """`notes` describe the images and their decoding; `unreadable` maps image names to error messages."""

    notes: tuple[str, ...] = ()
    unreadable: Mapping[str, str] = field(default_factory=dict)


def validate_images(images: Sequence[ImageSource], executor: Executor | None = None) -> ImageValidationResult:
    """Check the header and the end of every image file. Only a file that may be truncated is decoded."""
    file_images = [image for image in images if isinstance(image, FileImage)]
    results = select_local_executor(executor).map(_try_inspect_image, file_images, "Checking images")
    unreadable: dict[str, str] = {}
    file_names_by_note: dict[str, dict[str, None]] = defaultdict(dict)
    for image, result in zip(file_images, results, strict=True):
        if isinstance(result, UnreadableImageError):
            unreadable[image.name] = str(result)
            continue
        for note in result:
            file_names_by_note[note][split_slice_name(image.name)[0]] = None
    notes = [_summarize_sizes([image for image in images if image.name not in unreadable])]
    stacks = group_slices(images)
    if stacks:
        notes.append(f"Stacks and videos: {len(stacks):,} ({format_truncated_list(map(_describe_stack, stacks))}).")
    for note, names in file_names_by_note.items():
        notes.append(f"{note} ({len(names):,}: {format_truncated_list(names)}).")
    return ImageValidationResult(tuple(notes), unreadable)


def _summarize_sizes(images: Sequence[ImageSource]) -> str:
    """Format the number of images, and their smallest and largest size."""
    if not images:
        return "Images: 0."
    shapes = sorted(dict.fromkeys(image.shape for image in images), key=prod)
    sizes = format_image_size(shapes[0])
    if len(shapes) > 1:
        sizes += f" to {format_image_size(shapes[-1])}"
    return f"Images: {len(images):,}, of {sizes} pixels."


def _describe_stack(stack: Stack) -> str:
    """Format the name and the axes of a stack, as in "cells.tif with 5 frames of 30 slices"."""
    lengths = (format_count(size, _AXIS_NOUNS[axis]) for axis, size in zip(stack.axes, stack.sizes, strict=True))
    return f"{stack.name} with {' of '.join(lengths)}"


def _try_inspect_image(image: FileImage) -> list[str] | UnreadableImageError:
    """Run `_inspect_image`, returning its error instead of raising it, so that the other images are still checked."""
    try:
        return _inspect_image(image)
    except UnreadableImageError as error:
        # A new exception has no traceback, which would keep the decoder's buffers alive.
        return UnreadableImageError(str(error))


def _inspect_image(image: FileImage) -> list[str]:
    """Return notes on the conversions that decoding will apply. Raises UnreadableImageError for a corrupt file."""
    settings = image.settings
    with image.open() as raster:
        band_numbers = ",".join(str(band + 1) for band in select_bands(raster, settings)[:3])
        if not (image.is_embedded or _has_complete_file(image, raster.min_file_size)):
            # Decoding raises an error if the file is truncated.
            for _ in raster.read_strips():
                pass
    notes = []
    if image.orientation != 1:
        notes.append("Images with an EXIF rotation are rotated upright, and so are their masks")
    if is_high_bit_depth(raster) and settings.overall_range:
        low, high = settings.overall_range
        scaling = f"{low:g} is black and {high:g} is white"
        if len(np.unique(np.reshape(settings.value_range or (), (-1, 2)), axis=0)) > 1:
            scaling = f"each band has its own range, between {low:g} and {high:g}"
        notes.append(f"In images above 8 bits, {scaling}; --value-range changes this")
    if raster.color_model == "plain" and raster.band_count not in (1, 3):
        notes.append(f"Of {raster.band_count} bands, {band_numbers} are shown as colours; --bands selects others")
    if raster.nodata is not None:
        notes.append(f"Pixels with the no-data value {raster.nodata:g} stay unlabelled")
    if raster.page_count > 1 and not isinstance(image, SliceImage):
        notes.append(f"In multi-page images, page {settings.page_number} is used; --page selects another")
    return notes


def _has_complete_file(image: FileImage, min_file_size: int) -> bool:
    """Return whether a JPEG or PNG file has its end marker, or any other file has at least `min_file_size` bytes."""
    with image.path.open("rb") as file:
        end_marker = _END_MARKERS_BY_SIGNATURE.get(file.read(2))
        file_size = file.seek(0, os.SEEK_END)
        if end_marker is None:
            return file_size >= min_file_size
        file.seek(max(0, file_size - len(end_marker)))
        if file.read() == end_marker:
            return True
        # Phones append videos and metadata after the end marker. A marker near the start ends the embedded thumbnail.
        file.seek(_MAX_THUMBNAIL_END_OFFSET)
        while chunk := file.read(_SEARCH_CHUNK_BYTES):
            if end_marker in chunk:
                return True
        return False
