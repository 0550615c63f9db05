"""The manifest: an SQLite database of what earlier runs wrote to an output directory, and from which inputs.

The table `masks` has one `MaskRecord` per predicted image. The table `facts` holds JSON metadata about the directory
as a whole, behind the typed accessors of `Manifest`. The database's exclusive lock is also the directory's lock.

A corrupt database is replaced by a new one. The metadata that a run cannot compute again, such as the list of a user's
edits, is restored from a copy in a JSON file.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from segsprout.core.classes import ClassTable
from segsprout.core.errors import UnreadableImageError
from segsprout.evaluation.cross_validation import ValidationResult
from segsprout.evaluation.prediction_statistics import ImageStatistics
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.storage.checkpoint import write_json
from segsprout.storage.database import CorruptDatabaseError, open_database, replace_row

MANIFEST_FILE = "ledger.sqlite"
CLASS_COUNTS_KEY = "class_counts"
"""The key of the result of `count_classes` in a record's statistics. Earlier releases did not store it."""

# Stored keys of the table `facts`. In addition, each result file's name is the key of its digest.
_CLASS_NAMES_KEY = "classes"
_EDITED_MASKS_KEY = "edited"
_FIRST_REMOVED_CLASS_KEY = "first_removed_class"
_LABEL_OPTIONS_KEY = "label_options"
_OUTPUT_PATH_KEY = "place"
_REPLACEMENT_KEY = "replacement"
_SHARED_CLASSES_KEY = "shared_classes"
_VALIDATION_KEY = "tested"
_KEYS_WITHOUT_COPY = (_REPLACEMENT_KEY, _VALIDATION_KEY)
"""A replacement is invalid without its records, and the validation results are large and can be computed again."""


class MaskRecord(NamedTuple):
    """The provenance of one file in `masks/`.

    While a file's signature is unchanged, the file need not be read again to verify its digest.

    Attributes:
        mask_path: The mask's path relative to `masks/`.
        image_name: The name of the image that was predicted.
        model_fingerprint: Identifies the model, the release and the device that predicted it.
        image_digest: `ImageSource.digest` at the time of the prediction.
        image_signature: `get_image_signature` before that digest was computed.
        mask_digest: The digest of the mask's path and pixels, or None if the file is a user's edit.
        mask_signature: `get_file_signature` of the mask file.
        prediction_json: A JSON pair: the image's tags, and the result of `summarize_prediction` with
            `CLASS_COUNTS_KEY` added.
    """

    mask_path: str
    image_name: str
    model_fingerprint: str
    image_digest: str
    image_signature: str
    mask_digest: str | None
    mask_signature: str
    prediction_json: str


@dataclass(frozen=True)
class ValidationRecord:
    """Cross-validation results, with the fingerprint of the labels and settings that they were computed from."""

    input_fingerprint: str
    results: Sequence[ValidationResult]


@dataclass(frozen=True)
class MaskRemoval:
    """The generated masks that a run's results no longer include. Paths are relative to `masks/`.

    Attributes:
        obsolete_paths: The masks to delete, with their records.
        orphan_paths: The masks to move to `backup_directory`, because the run has no mask of the same image.
        backup_directory: A path relative to the output directory.
    """

    obsolete_paths: Sequence[str]
    orphan_paths: Sequence[str]
    backup_directory: str


@dataclass(frozen=True)
class Replacement:
    """What remains to be known, besides the staged files, to replace an output directory's results with them."""

    removal: MaskRemoval
    is_class_list_input: bool


class Manifest:
    """An open manifest. It holds the lock until `close` is called or the process ends in any way.

    If the database was corrupt, its records are lost and `was_corrupt` is true.
    """

    def __init__(self, path: Path) -> None:
        self.was_corrupt = False
        self._metadata_copy_path = path.with_name(f"{path.stem}-metadata.json")
        try:
            self._database = open_database(path, _validate_values)
        except CorruptDatabaseError:
            for database_file in path.parent.glob(f"{path.name}*"):
                database_file.unlink()
            self.was_corrupt = True
            self._database = open_database(path, _validate_values)
        if not self._database.execute("SELECT count(*) FROM facts").fetchone()[0]:
            self._restore_metadata()

    def close(self) -> None:
        """Close the database, which releases the lock."""
        with suppress(sqlite3.Error):
            self._database.close()

    def get_record(self, mask_path: str) -> MaskRecord | None:
        """Return the record of `mask_path`, or None if there is none."""
        return next(_select_records(self._database, "WHERE mask = ?", os.fsencode(mask_path)), None)

    def has_records(self) -> bool:
        """Return whether there is at least one `MaskRecord`."""
        return next(_select_records(self._database, "LIMIT 1"), None) is not None

    def iter_records(self) -> Iterator[MaskRecord]:
        """Yield every record, ordered by image name, reading from the database as the iteration advances."""
        return _select_records(self._database, "ORDER BY name")

    def put_record(self, record: MaskRecord) -> None:
        """Insert a record, or replace the one with the same `mask_path`."""
        row = (
            os.fsencode(record.mask_path),
            os.fsencode(record.image_name),
            record.model_fingerprint,
            record.image_digest,
            record.image_signature,
            record.mask_digest or "",
            record.mask_signature,
            record.prediction_json,
        )
        replace_row(self._database, "masks", row)

    def update_record(self, mask_path: str, **fields: str) -> None:
        """Set `fields` of the record at `mask_path`, if there is one."""
        record = self.get_record(mask_path)
        if record is not None:
            self.put_record(record._replace(**fields))

    def delete_records(self, mask_paths: Iterable[str]) -> None:
        """Delete records and flush to disk, so that even a power failure cannot pair one with a newer mask file."""
        with self._database:
            self._database.execute("BEGIN")
            self._database.executemany("DELETE FROM masks WHERE mask = ?", ([os.fsencode(path)] for path in mask_paths))
        self.flush()

    def flush(self) -> None:
        """Write every change to the main database file, and that to disk."""
        self._database.execute("PRAGMA wal_checkpoint")

    def get_class_table(self) -> ClassTable:
        """Return the classes that the ids in `masks/` were written with. The table is empty before the first run."""
        return ClassTable(tuple(self._get_metadata(_CLASS_NAMES_KEY) or ()))

    def set_class_table(self, classes: ClassTable) -> None:
        """Store the classes that the ids in `masks/` refer to."""
        self._set_metadata(_CLASS_NAMES_KEY, classes.names)
        self._set_metadata(_FIRST_REMOVED_CLASS_KEY, None)

    def get_first_removed_class_id(self) -> int | None:
        """Return the lowest id of a class that the studio has removed since `set_class_table`, or None."""
        class_id: int | None = self._get_metadata(_FIRST_REMOVED_CLASS_KEY)
        return class_id

    def record_class_removal(self, class_id: int) -> None:
        """Store that the studio removes `class_id`, so that it and all later ids in `masks/` are outdated."""
        previous_id = self.get_first_removed_class_id()
        self._set_metadata(_FIRST_REMOVED_CLASS_KEY, class_id if previous_id is None else min(class_id, previous_id))
        self.flush()

    def get_edited_paths(self) -> set[str]:
        """Return the paths, relative to `masks/`, of the files that are known to be a user's edits."""
        return set(self._get_metadata(_EDITED_MASKS_KEY) or ())

    def set_edited_paths(self, mask_paths: Iterable[str]) -> None:
        """Replace the list of the files in `masks/` that are a user's edits."""
        self._set_metadata(_EDITED_MASKS_KEY, sorted(mask_paths))

    def get_label_options(self) -> dict[str, Any] | None:
        """Return the label paths and reading options of the last run that started, or None if there is no record."""
        label_options = self._get_metadata(_LABEL_OPTIONS_KEY)
        return None if label_options is None else dict(label_options)

    def set_label_options(self, label_options: Mapping[str, Any]) -> None:
        """Store the label paths and reading options of the run that is starting."""
        self._set_metadata(_LABEL_OPTIONS_KEY, label_options)

    def get_output_path(self) -> Path | None:
        """Return the resolved path that the output directory had when the last run started."""
        path = self._get_metadata(_OUTPUT_PATH_KEY)
        return None if path is None else Path(path)

    def set_output_path(self, path: Path) -> None:
        """Store the output directory's resolved path, so that a move can be detected."""
        self._set_metadata(_OUTPUT_PATH_KEY, str(path))

    def get_shared_class_keys(self) -> set[str]:
        """Return the name keys of the classes that the input labels and the studio last had in common."""
        return set(self._get_metadata(_SHARED_CLASSES_KEY) or ())

    def set_shared_class_keys(self, name_keys: Iterable[str]) -> None:
        """Store the name keys of the classes that the input labels and the studio have in common."""
        self._set_metadata(_SHARED_CLASSES_KEY, sorted(name_keys))

    def get_validation(self) -> ValidationRecord | None:
        """Return the latest cross-validation results, or None if no run has trained a model in this directory."""
        values = self._get_metadata(_VALIDATION_KEY)
        return None if values is None else _parse_validation(values)

    def set_validation(self, validation: ValidationRecord | None) -> None:
        """Store the cross-validation results. None means that no model was trained."""
        values = None
        if validation is not None:
            results = [result.to_json() for result in validation.results]
            values = {"inputs": validation.input_fingerprint, "held_out": {"trials": results}}
        self._set_metadata(_VALIDATION_KEY, values)

    def get_replacement(self) -> Replacement | None:
        """Return the pending replacement. Only the manifest of a complete staging directory has one."""
        values = self._get_metadata(_REPLACEMENT_KEY)
        return None if values is None else Replacement(MaskRemoval(**values["removal"]), values["is_class_list_input"])

    def set_replacement(self, replacement: Replacement) -> None:
        """Mark the staged results as complete, and flush that to disk."""
        self._set_metadata(_REPLACEMENT_KEY, asdict(replacement))
        self.flush()

    def get_file_digest(self, file_name: str) -> str | None:
        """Return the digest that a result file, such as `review.csv`, had when segsprout wrote it."""
        digest: str | None = self._get_metadata(file_name)
        return digest

    def set_file_digest(self, file_name: str, digest: str) -> None:
        """Store the digest of a result file that segsprout wrote."""
        self._set_metadata(file_name, digest)

    def _get_metadata(self, key: str) -> Any:
        row = self._database.execute("SELECT value FROM facts WHERE key = ?", [key]).fetchone()
        return None if row is None else json.loads(row[0])

    def _set_metadata(self, key: str, value: Any) -> None:
        replace_row(self._database, "facts", [key, json.dumps(value)])
        if key not in _KEYS_WITHOUT_COPY:
            rows = self._database.execute("SELECT key, value FROM facts WHERE key NOT IN (?, ?)", _KEYS_WITHOUT_COPY)
            write_json(self._metadata_copy_path, {key: json.loads(text) for key, text in rows})

    def _restore_metadata(self) -> None:
        """Insert the metadata from its copy, unless that is missing or corrupt too."""
        try:
            metadata = dict(json.loads(self._metadata_copy_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return
        with self._database:
            self._database.execute("BEGIN")
            for key, value in metadata.items():
                replace_row(self._database, "facts", [key, json.dumps(value)])


def read_records_unlocked(path: Path) -> Iterator[MaskRecord]:
    """Yield the flushed records of the manifest at `path`, up to the first that cannot be read.

    It takes no lock and writes nothing, so it works during a run and in a read-only directory.
    """
    uri = f"{path.absolute().as_uri()}?immutable=1"
    with suppress(sqlite3.Error, ValueError, TypeError), closing(sqlite3.connect(uri, uri=True)) as database:
        yield from _select_records(database, "")


def _select_records(database: sqlite3.Connection, clause: str, *parameters: bytes) -> Iterator[MaskRecord]:
    query = f"SELECT mask, name, model, image, image_stat, pixels, mask_stat, found FROM masks {clause}"
    for row in database.execute(query, parameters):
        record = MaskRecord(os.fsdecode(row[0]), os.fsdecode(row[1]), *row[2:])
        yield record if record.mask_digest else record._replace(mask_digest=None)


def _parse_validation(values: Mapping[str, Any]) -> ValidationRecord:
    results = [ValidationResult.from_json(result) for result in values["held_out"]["trials"]]
    return ValidationRecord(values["inputs"], results)


def _validate_values(database: sqlite3.Connection) -> None:
    """Raise `ValueError` if a value in the database cannot be parsed."""
    try:
        for key, text in database.execute("SELECT key, value FROM facts"):
            value = json.loads(text)
            if key == _VALIDATION_KEY:
                _parse_validation(value)
        for record in _select_records(database, ""):
            if not all(isinstance(value, str | None) for value in record):
                raise TypeError(f"the record of {record.mask_path} has a value that is not text")
            _, statistics = json.loads(record.prediction_json)
            ImageStatistics.from_json(statistics)
    except (KeyError, TypeError) as error:
        raise ValueError(f"a value has an unexpected structure: {error}") from error


def get_file_signature(path: Path) -> str:
    """Return "<size in bytes> <mtime in ns> <ctime in ns>", or an empty string if the file does not exist.

    Because of the ctime, the signature changes with the content even if the modification time is reset.
    """
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def get_signature_size(signature: str) -> int | None:
    """Return the file size in bytes from a file or image signature, or None if the signature has no file."""
    size = signature.partition(" ")[0]
    return int(size) if size.isdecimal() else None


def split_image_signature(signature: str) -> tuple[str, str]:
    """Split a result of `get_image_signature` into the file signature and the text of the decoding settings."""
    *file_fields, settings_text = signature.split(" ", 3)
    return " ".join(file_fields), settings_text


def get_image_signature(image: ImageSource) -> str:
    """Return a cheap string that stays the same only while `image.digest` does.

    It is empty for an in-memory image, which has to be hashed every time.
    """
    if not isinstance(image, FileImage):
        return ""
    settings = image.settings
    signature = f"{get_file_signature(image.path)} {settings.bands} {settings.page_number} {settings.value_range}"
    return f"{signature} {get_file_signature(image.pam_path)}".rstrip()


def get_image_digest(image: ImageSource) -> str:
    """Return `image.digest`, or an empty string if the image cannot be read."""
    try:
        return image.digest
    except UnreadableImageError:
        return ""


def is_recorded_image(record: MaskRecord, image: ImageSource, signature: str) -> bool:
    """Return whether `image`, whose `get_image_signature` is `signature`, has the content in `record`."""
    return (signature != "" and signature == record.image_signature) or get_image_digest(image) == record.image_digest
