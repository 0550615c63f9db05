"""Stacks: multi-page TIFF files and videos, whose slices or frames are the images of a dataset.

A slice is named after its file and its 1-based number in stored order, as in `cells/stack.tif/000006`. No other image
can have that name, because `cells/stack.tif` is not a directory.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from io import BufferedIOBase
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from segsprout.core.errors import UnreadableImageError
from segsprout.imaging.decoders import TIFF_SIGNATURES
from segsprout.imaging.discovery import STACK_SUFFIXES, VIDEO_SUFFIXES, split_suffix
from segsprout.imaging.file_cache import cache_by_file_version, open_detached
from segsprout.imaging.file_image import FileImage, translate_decode_errors
from segsprout.imaging.raster import Raster
from segsprout.imaging.settings import ImageSettings
from segsprout.imaging.stack_layout import MAX_SLICE_COUNT, PageReader

if TYPE_CHECKING:
    from segsprout.imaging.tiff import TiffIndex

_Image = TypeVar("_Image")
_SLICE_NAME_PATTERN = re.compile(r"(.+)/([0-9]{6})", re.DOTALL)


@dataclass(frozen=True)
class Stack:
    """A file of several slices. A slice's *position* is its 0-based index along each axis, by axis letter.

    Attributes:
        name: The name that the file would have as an image.
        path: The file.
        axes: A letter for each axis, the slowest first: "T" (time), "Z" (depth) or "P" (unrelated positions or pages).
        sizes: The length of each axis.
        has_high_bit_depth: Whether any slice may have more than 8 bits per value.
    """

    name: str
    path: Path
    axes: str
    sizes: tuple[int, ...]
    has_high_bit_depth: bool = False

    @property
    def slice_count(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES

    @property
    def step_axis(self) -> str:
        """The axis that `--frame-step` samples: time, or else the fastest axis."""
        return "T" if "T" in self.axes else self.axes[-1]

    def get_position(self, number: int) -> dict[str, int]:
        """Return the position of the slice with the 1-based `number`."""
        position = {}
        for axis_index, (axis, size) in enumerate(zip(self.axes, self.sizes, strict=True)):
            position[axis] = (number - 1) // math.prod(self.sizes[axis_index + 1 :]) % size
        return position

    def get_number(self, position: Mapping[str, int]) -> int:
        """Invert `get_position`."""
        index = 0
        for axis, size in zip(self.axes, self.sizes, strict=True):
            index = index * size + position[axis]
        return index + 1

    def is_on_step(self, number: int, frame_step: int) -> bool:
        """Return whether `frame_step` selects the slice with the 1-based `number`. It always selects the first."""
        return self.get_position(number)[self.step_axis] % frame_step == 0

    def list_sampled_indices(self, axis: str, frame_step: int) -> range:
        """Return the indices along `axis` that `frame_step` selects. An axis that the stack lacks has only index 0."""
        size = self.sizes[self.axes.index(axis)] if axis in self.axes else 1
        return range(0, size, frame_step if axis == self.step_axis else 1)

    def compute_sampled_sizes(self, frame_step: int) -> tuple[int, ...]:
        """Return the length of each axis among the slices that `frame_step` selects."""
        return tuple(len(self.list_sampled_indices(axis, frame_step)) for axis in self.axes)


@dataclass(frozen=True)
class SliceImage(FileImage):
    """An `ImageSource` for the slice with the 1-based `number` in `stack`. `path` is the file of the whole stack.

    The file is indexed and hashed once per process, so the cost of a slice does not grow with the length of its stack.

    Attributes:
        has_file_labels: Whether the output directory once read only this page, under the name of the file. A
            two-dimensional label with that name then still means this slice.
    """

    stack: Stack = field(kw_only=True)
    number: int = field(kw_only=True)
    has_file_labels: bool = field(default=False, kw_only=True)

    _max_snapshot_bytes = 0

    @property
    def position(self) -> dict[str, int]:
        """The 0-based index along each of `stack.axes`."""
        return self.stack.get_position(self.number)

    def _hash_content(self, file: BufferedIOBase) -> "hashlib._Hash":
        return hashlib.sha256(_get_file_digest(self.path) + str(self.number).encode())

    def _parse_header(self, file: IO[bytes]) -> Raster:
        reader = get_page_reader(self.path)
        layout = reader.layout
        self._raise_if_changed((layout.axes, layout.sizes) != (self.stack.axes, self.stack.sizes))
        return reader.open_page(layout.pages[self.number - 1], file)


@dataclass(frozen=True)
class _UnreadableStack(FileImage):
    """Stands for a stack or a slice that cannot be listed, so that it is reported and skipped as any image would be."""

    error: str = field(kw_only=True)

    def _parse_header(self, file: IO[bytes]) -> Raster:
        raise UnreadableImageError(self.error)


def format_slice_name(stack_name: str, number: int) -> str:
    """Return the name of the slice with the 1-based `number`. Names sort in the order of their numbers."""
    return f"{stack_name}/{number:06d}"


def split_slice_name(name: str) -> tuple[str, int | None]:
    """Invert `format_slice_name`. Any other image name gives `(name, None)`."""
    match = _SLICE_NAME_PATTERN.fullmatch(name)
    if match is None or split_suffix(match[1])[1] not in STACK_SUFFIXES:
        return name, None
    return match[1], int(match[2])


def get_page_reader(path: Path) -> PageReader:
    """Return the cached index of a TIFF or video file. A corrupt file raises one of `DECODE_ERRORS`."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        from segsprout.imaging.video import get_video_index

        return get_video_index(path)
    return get_tiff_index(path)


@cache_by_file_version(max_size=16)
def get_tiff_index(path: Path) -> "TiffIndex":
    """Return the cached index of a TIFF file. A corrupt file raises one of `DECODE_ERRORS`."""
    # Importing tifffile is slow, and most datasets do not need it.
    from segsprout.imaging.tiff import TiffIndex

    return TiffIndex(open_detached(path))


def split_into_slices(image: FileImage) -> list[FileImage]:
    """Return the slices of the file of `image` if that is a stack, and otherwise `[image]`."""
    suffix = image.path.suffix.lower()
    if suffix not in (STACK_SUFFIXES if image.settings.page is None else VIDEO_SUFFIXES):
        return [image]
    # The key of a dictionary of images need not have the extension by which slice names are recognized.
    stack_name = image.name if split_suffix(image.name)[1] in STACK_SUFFIXES else image.name + suffix
    try:
        stack = _read_stack(stack_name, image.path)
    except UnreadableImageError as error:
        return [_UnreadableStack(image.name, image.path, image.settings, error=str(error))]
    if stack is None:
        return [image]
    return [_create_slice(stack, number, image.settings) for number in range(1, stack.slice_count + 1)]


def restore_named_images(paths: Mapping[str, Path], settings: ImageSettings) -> list[FileImage]:
    """Return one image per (image name, image directory / image name) item: a `SliceImage` for the name of a slice."""

    @cache
    def list_slices(stack_name: str, path: Path) -> list[FileImage]:
        return split_into_slices(FileImage(stack_name, path, settings))

    def restore_image(name: str, path: Path) -> FileImage:
        stack_name, number = split_slice_name(name)
        if number is None or path.is_file():
            return FileImage(name, path, settings)
        slices = list_slices(stack_name, path.parent)
        if 0 < number <= len(slices) and isinstance(slices[0], SliceImage):
            return slices[number - 1]
        error = slices[0].error if isinstance(slices[0], _UnreadableStack) else f"{path.parent} has no slice {number}."
        return _UnreadableStack(name, path.parent, settings, error=error)

    return [restore_image(name, path) for name, path in paths.items()]


def select_frames(images: Iterable[_Image], retained_names: Container[str] = ()) -> list[_Image]:
    """Return `images` without the slices that their `frame_step` skips, other than those in `retained_names`."""
    return [
        image
        for image in images
        if not isinstance(image, SliceImage)
        or image.stack.is_on_step(image.number, image.settings.frame_step)
        or image.name in retained_names
    ]


def group_slices(images: Iterable[object]) -> dict[Stack, list[SliceImage]]:
    """Return the slices among `images` by stack, in their given order."""
    slices_by_stack = defaultdict(list)
    for image in images:
        if isinstance(image, SliceImage):
            slices_by_stack[image.stack].append(image)
    return dict(slices_by_stack)


def group_volumes(images: Iterable[_Image]) -> list[list[_Image]]:
    """Partition `images`, sorted by name, into runs of adjacent Z slices of one time point, and single images."""
    volumes: list[list[_Image]] = []
    volumes_by_last_slice: dict[tuple[Stack, int], list[_Image]] = {}
    for image in images:
        if not isinstance(image, SliceImage) or "Z" not in image.stack.axes:
            volumes.append([image])
            continue
        position = image.position
        previous_number = image.stack.get_number({**position, "Z": position["Z"] - 1}) if position["Z"] else 0
        volume = volumes_by_last_slice.pop((image.stack, previous_number), [])
        if not volume:
            volumes.append(volume)
        volume.append(image)
        volumes_by_last_slice[image.stack, image.number] = volume
    return volumes


def _read_stack(name: str, path: Path) -> Stack | None:
    """Describe a TIFF or video file, or return None if it holds a single image. Raises `UnreadableImageError`."""
    is_video = path.suffix.lower() in VIDEO_SUFFIXES
    with translate_decode_errors(path):
        if not is_video:
            with path.open("rb") as file:
                if file.read(2) not in TIFF_SIGNATURES:
                    return None
        layout = get_page_reader(path).layout
        if len(layout.pages) > MAX_SLICE_COUNT:
            raise ValueError(f"it has {len(layout.pages):,} slices, above the limit of {MAX_SLICE_COUNT:,}. Split it")
    if not (is_video or layout.is_stack):
        return None
    return Stack(name, path, layout.axes, layout.sizes, layout.has_high_bit_depth)


def _create_slice(stack: Stack, number: int, settings: ImageSettings) -> SliceImage:
    return SliceImage(format_slice_name(stack.name, number), stack.path, settings, stack=stack, number=number)


@cache_by_file_version(max_size=4096)
def _get_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
