"""The annotations that were made in the studio: `studio/` in an output directory, which runs read and never write.

It contains `classes.txt`, `colors.json`, `removed-classes.json`, `tags.csv`, and PNG label maps in `strokes/`
(scribbles) and `masks/` (accepted masks). A PNG is named after its image's full name (`a.jpg.png`), so it stays with
that image whichever other images are added.
"""

import hashlib
import io
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
from imagecodecs import PNG, png_encode

from segsprout.core.annotations import ImageAnnotations
from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_image_size
from segsprout.formats import join_tags, read_classes, read_csv, write_classes, write_csv
from segsprout.formats.class_names import make_name_key, normalize_name
from segsprout.formats.tags.cell_parser import split_tags
from segsprout.imaging.discovery import walk_files
from segsprout.imaging.sources import ImageSource
from segsprout.storage.checkpoint import FORMAT_VERSION, compute_fingerprint, read_versioned_json, write_json
from segsprout.storage.class_colors import COLORS_PATH, read_chosen_colors
from segsprout.storage.file_transaction import (
    finish_transaction,
    has_unfinished_transaction,
    open_transaction,
    write_durably,
)
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.mask_png import PNG_DECODE_ERRORS, MaskDigests, decode_mask_png, encode_mask_png, is_label_map
from segsprout.storage.removed_classes import REMOVED_CLASSES_FILE, RemovedClasses, read_removed_classes

STUDIO_DIRECTORY = "studio"
_MARKER_FILE = "studio.json"
_CLASSES_FILE = "classes.txt"
_TAGS_FILE = "tags.csv"
_SCRIBBLES_DIRECTORY = "strokes"
_MASKS_DIRECTORY = "masks"


@dataclass(frozen=True)
class AnnotationRecord:
    """An immutable snapshot of one image's studio annotations.

    `scribbles` and `mask` are the bytes of PNG files, and `tags` are class ids. None means that there is no annotation
    of that kind.
    """

    scribbles: bytes | None = None
    mask: bytes | None = None
    tags: frozenset[int] | None = None

    @cached_property
    def revision(self) -> str:
        """16 hex digits that change whenever the content does."""
        png_digests = [hashlib.sha256(png).hexdigest() if png else None for png in (self.scribbles, self.mask)]
        tags = None if self.tags is None else sorted(self.tags)
        return compute_fingerprint(*png_digests, tags)[:16]


EMPTY_RECORD = AnnotationRecord()


def is_in_studio_directory(path: Path, output_path: Path) -> bool:
    """Return whether `path` resolves to the studio directory of `output_path`, or to anything below it."""
    return path.resolve().is_relative_to((output_path / STUDIO_DIRECTORY).resolve())


def encode_label_png(label_map: Mask) -> bytes:
    """Encode an (H, W) uint8 or uint16 label map as a grayscale PNG, with run-length compression for speed."""
    return bytes(png_encode(label_map, level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.NONE))


def encode_accepted_mask(label_map: Mask) -> bytes:
    """Encode an (H, W) label map as a PNG with the text chunk that marks any copy of the file as a prediction."""
    # Without digests, no run would replace such a copy.
    return encode_mask_png(label_map, MaskDigests(mask_digest="", pixel_digest=""))


def convert_bit_depth(label_map: Mask, classes: ClassTable) -> Mask:
    """Convert an unsigned label map to `classes.dtype`, mapping its ignore index to that of the new dtype."""
    if label_map.dtype == classes.dtype:
        return label_map
    # The ignore index is the dtype's maximum: adding 1 wraps it to 0, and subtracting 1 wraps that to the new maximum.
    return np.asarray((label_map + 1).astype(classes.dtype) - 1)


class AnnotationStore:
    """The contents of the studio directory. It is not thread-safe.

    Every change has been flushed to disk when its method returns.

    Attributes:
        directory: The studio directory, which need not exist.
        classes: The class table that all ids in the store refer to.
        chosen_colors: The `#rrggbb` colors that differ from the defaults, by class name.
        removed_classes: The classes of the input labels that were removed or merged.
        records: The non-empty records, by image name.
    """

    def __init__(self, output_path: Path) -> None:
        self.directory = output_path / STUDIO_DIRECTORY
        self.classes = ClassTable(())
        self.chosen_colors: Mapping[str, str] = {}
        self.removed_classes: RemovedClasses = {}
        self.records: dict[str, AnnotationRecord] = {}
        self._completeness_by_revision: dict[str, bool] = {}
        if not self._is_initialized():
            return
        read_versioned_json(self.directory / _MARKER_FILE, 'Write {"format_version": 1} in it.')
        if has_unfinished_transaction(self.directory):
            raise SegsproutError(
                f"A change of the classes in {self.directory} has not finished. Start segsprout studio to finish it."
            )
        self.classes = self._read_classes()
        self.chosen_colors = read_chosen_colors(output_path)
        self.removed_classes = read_removed_classes(self.directory, self.classes)
        self.reload_records()

    @property
    def is_empty(self) -> bool:
        """Whether the store changes no label. Runs then ignore it, including its class table."""
        return not self.records and not self.removed_classes

    def create_directory(self) -> None:
        """Initialize the studio directory if necessary. Raises `SegsproutError` if it contains unrelated files."""
        if self._is_initialized():
            return
        is_empty_directory = self.directory.is_dir() and not any(walk_files(self.directory))
        if self.directory.exists() and not is_empty_directory:
            raise SegsproutError(
                f"{self.directory} was not created by the studio. Choose another --out, or move it away."
            )
        with write_durably(self.directory / _MARKER_FILE) as path:
            write_json(path, {"format_version": FORMAT_VERSION})

    def reload_records(self) -> None:
        """Read every record from disk again."""
        finish_transaction(self.directory)
        tags = self._read_tags()
        image_names = {*tags, *self._list_image_names(_SCRIBBLES_DIRECTORY), *self._list_image_names(_MASKS_DIRECTORY)}
        self.records = {name: self._read_record(name, tags) for name in sorted(image_names)}

    def reload_record(self, image_name: str) -> AnnotationRecord:
        """Read an image's record from disk again, as another program may have changed it."""
        finish_transaction(self.directory)
        record = self._read_record(image_name, self._read_tags())
        self._cache_record(image_name, record)
        return record

    def write_record(self, image_name: str, record: AnnotationRecord) -> None:
        """Replace an image's record, writing only the files that change."""
        previous = self.records.get(image_name, EMPTY_RECORD)
        _update_png(self._get_png_path(_SCRIBBLES_DIRECTORY, image_name), previous.scribbles, record.scribbles)
        _update_png(self._get_png_path(_MASKS_DIRECTORY, image_name), previous.mask, record.mask)
        if record.tags != previous.tags:
            tags = {**self._read_tags(), image_name: record.tags}
            if not _write_tags(self.directory, tags, self.classes):
                (self.directory / _TAGS_FILE).unlink(missing_ok=True)
        self._cache_record(image_name, record)

    def write_classes(
        self,
        classes: ClassTable,
        chosen_colors: Mapping[str, str] | None = None,
        records: Mapping[str, AnnotationRecord] | None = None,
        removed_classes: RemovedClasses | None = None,
    ) -> None:
        """Replace the class table, and optionally the colors, records and removed classes, in one transaction.

        If an id or the ignore index changes, `records` must have the translation of every current record. The change
        is committed, and this object updated, before the files are moved: moving them can fail and be resumed.
        """
        finish_transaction(self.directory)
        if self._read_classes() != self.classes:
            raise SegsproutError(
                f"{self.directory / _CLASSES_FILE} was changed in another program. Restart the studio to load it."
            )
        # The tag table stores class names, so it changes with them.
        tags = self._read_tags() if records is None else {name: record.tags for name, record in records.items()}
        with open_transaction(self.directory) as staging_directory:
            with write_durably(staging_directory / _CLASSES_FILE) as path:
                path.touch()
                if classes:
                    write_classes(path, classes)
            if not _write_tags(staging_directory, tags, classes):
                (staging_directory / _TAGS_FILE).touch()
            if chosen_colors is not None and chosen_colors != self.chosen_colors:
                with write_durably(staging_directory / COLORS_PATH.name) as path:
                    write_json(path, chosen_colors)
            if removed_classes is not None and removed_classes != self.removed_classes:
                with write_durably(staging_directory / REMOVED_CLASSES_FILE) as path:
                    write_json(path, removed_classes)
            for name, record in (records or {}).items():
                for relative_path, png in _list_pngs(name, record).items():
                    if png != _list_pngs(name, self.records[name])[relative_path]:
                        _update_png(staging_directory / relative_path, None, png or b"")
        self.classes = classes
        if chosen_colors is not None:
            self.chosen_colors = chosen_colors
        if removed_classes is not None:
            self.removed_classes = removed_classes
        if records is not None:
            self.records = {name: record for name, record in records.items() if record != EMPTY_RECORD}
        finish_transaction(self.directory)

    def copy_records(self, image_names: Collection[str], output_path: Path) -> None:
        """Write the class table and the records of `image_names` to a new studio directory in `output_path`."""
        copy = AnnotationStore(output_path)
        copy.create_directory()
        copy.records = dict.fromkeys(self.records.keys() & image_names, EMPTY_RECORD)
        copy.write_classes(self.classes, self.chosen_colors, {name: self.records[name] for name in copy.records})

    def decode_label_maps(self, image_name: str, record: AnnotationRecord, classes: ClassTable) -> list[Mask | None]:
        """Return the scribbles and the mask of `record`, whose ids are those of `classes`. No image is needed."""
        return [
            None if png is None else _decode_label_png(png, self.directory / relative_path, classes)
            for relative_path, png in _list_pngs(image_name, record).items()
        ]

    def make_annotations(self, image: ImageSource, record: AnnotationRecord) -> ImageAnnotations:
        """Return a record as annotations in the store's class ids. An invalid PNG raises only when it is loaded.

        Scribbles that cover every pixel are also the mask.
        """
        mask = self._make_loader(_MASKS_DIRECTORY, image, record.mask)
        scribbles = self._make_loader(_SCRIBBLES_DIRECTORY, image, record.scribbles)
        if mask is None and self.has_complete_scribbles(image.name, record):
            mask = scribbles
        return ImageAnnotations(mask=mask, scribbles=scribbles, tags=record.tags)

    def has_complete_scribbles(self, image_name: str, record: AnnotationRecord) -> bool:
        """Return whether `record` has valid scribbles that label every pixel. Each revision is decoded only once."""
        if record.scribbles is not None and record.revision not in self._completeness_by_revision:
            path = self._get_png_path(_SCRIBBLES_DIRECTORY, image_name)
            with suppress(SegsproutError):
                scribbles = _decode_label_png(record.scribbles, path, self.classes)
                self._completeness_by_revision[record.revision] = bool(scribbles.max() < len(self.classes))
        return self._completeness_by_revision.get(record.revision, False)

    def verify_image_identity(
        self, identity_checker: ImageIdentityChecker, image: ImageSource, record: AnnotationRecord
    ) -> None:
        """Pass each PNG of `record` to `identity_checker`, which raises if it was made for another image."""
        for subdirectory, png in ((_SCRIBBLES_DIRECTORY, record.scribbles), (_MASKS_DIRECTORY, record.mask)):
            if png is not None:
                identity_checker.verify_and_record(image, self._get_png_path(subdirectory, image.name), png)

    def _is_initialized(self) -> bool:
        return (self.directory / _MARKER_FILE).is_file()

    def _get_png_path(self, subdirectory: str, image_name: str) -> Path:
        return self.directory / subdirectory / f"{image_name}.png"

    def _make_loader(self, subdirectory: str, image: ImageSource, png: bytes | None) -> Callable[[], Mask] | None:
        if png is None:
            return None
        return partial(_load_label_map, png, self._get_png_path(subdirectory, image.name), self.classes, image)

    def _list_image_names(self, subdirectory: str) -> list[str]:
        directory = self.directory / subdirectory
        if not directory.is_dir():
            return []
        return [name.removesuffix(".png") for name in walk_files(directory) if name.endswith(".png")]

    def _cache_record(self, image_name: str, record: AnnotationRecord) -> None:
        if record == EMPTY_RECORD:
            self.records.pop(image_name, None)
        else:
            self.records[image_name] = record

    def _read_record(self, image_name: str, tags: Mapping[str, frozenset[int]]) -> AnnotationRecord:
        return AnnotationRecord(
            scribbles=_read_optional_file(self._get_png_path(_SCRIBBLES_DIRECTORY, image_name)),
            mask=_read_optional_file(self._get_png_path(_MASKS_DIRECTORY, image_name)),
            tags=tags.get(image_name),
        )

    def _read_classes(self) -> ClassTable:
        path = self.directory / _CLASSES_FILE
        return read_classes(path) if path.exists() else ClassTable(())

    def _read_tags(self) -> dict[str, frozenset[int]]:
        """Return the class ids in `tags.csv` by image name. A tag matches a class exactly, or else by its name key."""
        path = self.directory / _TAGS_FILE
        if not path.exists():
            return {}
        ids_by_exact_name = {name: class_id for class_id, name in enumerate(self.classes.names)}
        ids_by_name = {make_name_key(name): class_id for name, class_id in ids_by_exact_name.items()}
        ids_by_name.update(ids_by_exact_name)
        tags: dict[str, frozenset[int]] = {}
        for row in read_csv(path):
            if "tags" not in row:
                raise SegsproutError(f"{path} has no column called tags. Correct it, or move it away.")
            class_ids = set(tags.get(row["image"], ()))
            for tag in map(normalize_name, split_tags(row["tags"])):
                if not tag:
                    continue
                name = tag if tag in ids_by_name else make_name_key(tag)
                if name not in ids_by_name:
                    raise SegsproutError(
                        f"{path} tags {row['image']} with {name!r}, which the studio's classes.txt lacks. "
                        "Correct it, or add that name at the end of the list while no studio is open."
                    )
                class_ids.add(ids_by_name[name])
            tags[row["image"]] = frozenset(class_ids)
        return tags


def compute_annotation_revision(store: AnnotationStore | None, edited_signatures: Mapping[str, str]) -> str:
    """Hash the annotations in an output directory, so that the studio can tell whether a run has used them.

    `edited_signatures` is `MaskScan.edited`. An empty store counts as None, because runs ignore it.
    """
    store_state = None
    if store is not None and not store.is_empty:
        revisions = sorted((name, record.revision) for name, record in store.records.items())
        store_state = [store.classes.names, revisions, sorted(store.removed_classes.items())]
    return compute_fingerprint(store_state, sorted(edited_signatures.items()))[:16]


def _list_pngs(image_name: str, record: AnnotationRecord) -> dict[Path, bytes | None]:
    """Return the scribbles and the mask of `record`, by path relative to the studio directory."""
    file_name = f"{image_name}.png"
    return {Path(_SCRIBBLES_DIRECTORY, file_name): record.scribbles, Path(_MASKS_DIRECTORY, file_name): record.mask}


def _write_tags(directory: Path, tags: Mapping[str, frozenset[int] | None], classes: ClassTable) -> bool:
    """Write `tags.csv` in `directory`, omitting images whose tags are None. Returns False if there is no row."""
    rows = []
    for image_name, class_ids in tags.items():
        if class_ids is not None:
            rows.append((image_name, join_tags(classes.names[class_id] for class_id in sorted(class_ids))))
    if rows:
        with write_durably(directory / _TAGS_FILE) as path:
            write_csv(path, ["image", "tags"], sorted(rows))
    return bool(rows)


def _read_optional_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _update_png(path: Path, previous_png: bytes | None, png: bytes | None) -> None:
    """Delete the file if `png` is None, and write it if it differs from `previous_png`."""
    if png is None:
        path.unlink(missing_ok=True)
    elif png != previous_png:
        with write_durably(path) as temporary_path:
            temporary_path.write_bytes(png)


@lru_cache(maxsize=2)  # The scribbles and the mask of the image that is open in the studio.
def _decode_label_png(png: bytes, path: Path, classes: ClassTable) -> Mask:
    """Decode and validate a PNG. Returns read-only (H, W) ids of `classes.dtype`. `path` is for error messages."""
    hint = "Restore it, or move it away."
    try:
        label_map, _ = decode_mask_png(io.BytesIO(png))
    except PNG_DECODE_ERRORS as error:
        raise SegsproutError(f"{path} is corrupt. {hint}") from error
    # Adding 1 wraps the ignore index to 0, which excludes it from the maximum.
    if not is_label_map(label_map) or int((label_map + 1).max()) > len(classes):
        raise SegsproutError(f"{path} holds colours, or ids that the studio's classes.txt lacks. {hint}")
    label_map = convert_bit_depth(label_map, classes)
    label_map.flags.writeable = False
    return label_map


def _load_label_map(png: bytes, path: Path, classes: ClassTable, image: ImageSource) -> Mask:
    """Decode a PNG, and check that it has the size of `image`."""
    label_map = _decode_label_png(png, path, classes)
    if label_map.shape != image.shape:
        raise SegsproutError(
            f"{path} was made for an image of {format_image_size(label_map.shape)}, and {image.name} is now "
            f"{format_image_size(image.shape)}. Restore the image, or move that file away."
        )
    return label_map
