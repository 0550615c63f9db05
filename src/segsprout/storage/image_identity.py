"""Detecting that an annotated image has been replaced by another one of the same name, as when files are renumbered.

Each annotation file in an output directory has a JSON record of the image that it was made for. That image counts as
replaced if its exact bytes now have another name, or if the edges in its thumbnail differ. Changes of metadata,
compression or exposure trigger neither test.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.atomic_write import atomic_write
from segsprout.core.errors import SegsproutError, UnreadableImageError
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.imaging.sources import FileImage, ImageSettings, ImageSource
from segsprout.imaging.thumbnails import make_thumbnail
from segsprout.storage.checkpoint import compute_fingerprint
from segsprout.storage.manifest import get_file_signature, get_image_digest, get_signature_size

_RECORDS_DIRECTORY = "labelled"
_THUMBNAIL_SIZE = 24
_BLUR_KERNEL_SHAPE = (7, 7)
_NOISE_NORM = 30
"""The L2 norm, in gray levels, below which a thumbnail's edges are the noise of a blank image."""
_MAX_EDGE_DISTANCE = 0.77
"""The largest distance between two edge descriptors of one image. For unit vectors it is a correlation of 0.7."""


@dataclass(frozen=True)
class _IdentityRecord:
    """An annotation file and its image at one moment.

    Attributes:
        annotation_digest: The digest of the annotation file's bytes and of the image's bands and page.
        file_signature: `get_file_signature` of the image, or an empty string for an in-memory image.
        value_range: The image's value range as text. The next two fields depend on it.
        image_digest: `ImageSource.digest`.
        thumbnail_hex: The bytes of a (24, 24, 3) uint8 thumbnail as hex digits.
    """

    annotation_digest: str
    file_signature: str
    value_range: str
    image_digest: str
    thumbnail_hex: str


_STORED_KEYS = {
    "annotation_digest": "label",
    "file_signature": "file",
    "value_range": "range",
    "image_digest": "digest",
    "thumbnail_hex": "look",
}
"""The JSON key of each field of `_IdentityRecord`."""


@dataclass(frozen=True)
class ImageIdentityChecker:
    """Checks the annotation files in `output_path` against the dataset's `images`.

    With `read_only`, existing records are checked and none is written.
    """

    output_path: Path
    images: Sequence[ImageSource]
    read_only: bool = False

    def verify_and_record(self, image: ImageSource, path: Path, content: bytes) -> None:
        """Record that the file `path`, with the bytes `content`, annotates `image`.

        Raises `SegsproutError` if the same bytes were recorded for a different image. A file that has changed since
        its record was written has been worked on since, so it is assumed to match. Unreadable images are skipped.
        """
        record_path = self._get_record_path(path)
        previous = _read_record(record_path)
        try:
            current = _make_record(image, content, previous)
        except UnreadableImageError:
            return
        if previous is not None and self._is_image_replaced(previous, current):
            raise SegsproutError(
                f"{path} was made for another image than {image.name} now contains. Restore the image, or move that "
                f"file away. If all your labels still match their images, delete the directory {record_path.parent}."
            )
        if current != previous and not self.read_only:
            _write_record(record_path, current)

    def find_recorded_page(self, path: Path, bands: tuple[int, ...] | None, pages: Iterable[int]) -> int | None:
        """Return the one of `pages` that the annotation file `path` was last used with, or None if that is unknown."""
        record = _read_record(self._get_record_path(path))
        if record is None:
            return None
        content = path.read_bytes()
        digest = record.annotation_digest
        return next((page for page in pages if _compute_annotation_digest(content, bands, page) == digest), None)

    def _get_record_path(self, path: Path) -> Path:
        record_name = compute_fingerprint(path.relative_to(self.output_path).as_posix())[:32]
        return self.output_path / STATE_DIRECTORY_NAME / _RECORDS_DIRECTORY / f"{record_name}.json"

    def _is_image_replaced(self, previous: _IdentityRecord, current: _IdentityRecord) -> bool:
        """Return whether the annotation file is unchanged while its image has become a different one."""
        if current.annotation_digest != previous.annotation_digest or _is_same_file(previous, current.file_signature):
            return False
        previous_edges = _compute_edge_descriptor(previous.thumbnail_hex)
        current_edges = _compute_edge_descriptor(current.thumbnail_hex)
        if np.linalg.norm(previous_edges - current_edges) > _MAX_EDGE_DISTANCE:
            return True
        if current.image_digest == previous.image_digest:
            return False
        # A similar image, such as the next frame of a video, counts if the previous one still exists elsewhere.
        candidates = self._images_by_file_size.get(get_signature_size(previous.file_signature), [])
        return any(get_image_digest(candidate) == previous.image_digest for candidate in candidates)

    @cached_property
    def _images_by_file_size(self) -> dict[int | None, list[ImageSource]]:
        """The images by their size in bytes, which is None for in-memory images. It spares hashing every file."""
        groups = defaultdict(list)
        for image in self.images:
            groups[get_signature_size(_get_source_file_signature(image))].append(image)
        return groups


def _make_record(image: ImageSource, content: bytes, previous: _IdentityRecord | None) -> _IdentityRecord:
    """Describe an image and its annotation file. The image is decoded only if `previous` does not describe it."""
    settings: ImageSettings = getattr(image, "settings")  # noqa: B009  FileImage and ArrayImage both have it.
    file_signature = _get_source_file_signature(image)
    value_range = str(settings.value_range)
    if previous is not None and _is_same_file(previous, file_signature) and previous.value_range == value_range:
        image_digest = previous.image_digest
        thumbnail_hex = previous.thumbnail_hex
    else:
        if isinstance(image, FileImage):
            # A handle refuses any content but the first that it read, and the record must describe the present one.
            image = replace(image)
        image_digest = image.digest
        thumbnail_hex = make_thumbnail(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)).tobytes().hex()
    return _IdentityRecord(
        annotation_digest=_compute_annotation_digest(content, settings.bands, settings.page_number),
        file_signature=file_signature,
        value_range=value_range,
        image_digest=image_digest,
        thumbnail_hex=thumbnail_hex,
    )


def _compute_annotation_digest(content: bytes, bands: tuple[int, ...] | None, page: int) -> str:
    return compute_fingerprint(hashlib.sha256(content).hexdigest(), bands, page)


def _read_record(path: Path) -> _IdentityRecord | None:
    """Return the record at `path`, or None if it is missing or corrupt."""
    try:
        values = json.loads(path.read_bytes())
        return _IdentityRecord(**{name: values[key] for name, key in _STORED_KEYS.items()})
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write_record(path: Path, record: _IdentityRecord) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps({key: getattr(record, name) for name, key in _STORED_KEYS.items()}))


def _is_same_file(record: _IdentityRecord, file_signature: str) -> bool:
    return file_signature != "" and file_signature == record.file_signature


def _get_source_file_signature(image: ImageSource) -> str:
    return get_file_signature(image.path) if isinstance(image, FileImage) else ""


def _compute_edge_descriptor(thumbnail_hex: str) -> Array:
    """High-pass filter a thumbnail. Returns (24, 24, 3) floats with a norm near 1, or near 0 for a blank image."""
    shape = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 3)
    pixels = np.frombuffer(bytes.fromhex(thumbnail_hex), np.uint8).reshape(shape).astype(np.float32)
    edges = pixels - cv2.blur(pixels, _BLUR_KERNEL_SHAPE)
    return np.asarray(edges / np.hypot(np.linalg.norm(edges), _NOISE_NORM))
