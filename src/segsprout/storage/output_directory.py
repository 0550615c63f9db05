"""The output directory: its layout, the writing of its result files, and backups of files that a user changed."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.formats import write_classes
from segsprout.formats.class_lists import format_class_list
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.storage.checkpoint import read_versioned_json
from segsprout.storage.manifest import Manifest, MaskRecord

MASKS_DIRECTORY = "masks"
MODEL_DIRECTORY = "model"
CLASSES_FILE = "classes.txt"
SUMMARY_FILE = "summary.json"
REVIEW_FILE = "review.csv"
LABEL_ISSUES_FILE = "disputed.csv"
REPORT_FILE = "report.html"
TAGS_FILE = "tags.csv"
AREAS_FILE = "areas.csv"
RESULT_FILES = (SUMMARY_FILE, REVIEW_FILE, LABEL_ISSUES_FILE, REPORT_FILE, TAGS_FILE, AREAS_FILE)
"""The files that describe a whole finished run. The summary is removed first and written last."""

_BACKUP_DIRECTORY = "kept"
_WRITE_IN_PROGRESS = "being written"
"""Stored instead of a file's digest during the write, so that a file left by a crash is not taken for a user's."""


class MessageSink(Protocol):
    """The part of `jobs.display.Display` that this package reports to."""

    def say(self, text: str) -> None:
        """Report an informational message."""

    def warn(self, text: str) -> None:
        """Report a warning."""


@dataclass(frozen=True)
class OutputDirectory:
    """An output directory whose lock is held. `locking.lock_output_directory` creates it."""

    path: Path
    manifest: Manifest
    display: MessageSink

    @property
    def masks_directory(self) -> Path:
        return self.path / MASKS_DIRECTORY

    @property
    def model_directory(self) -> Path:
        return self.path / MODEL_DIRECTORY

    def check_input_paths(self, input_paths: Iterable[Path]) -> None:
        """Raise `SegsproutError` if an input is located where a run writes, because inputs are never modified."""
        written_paths = [(self.path / name).resolve() for name in (MASKS_DIRECTORY, MODEL_DIRECTORY, *RESULT_FILES)]
        for input_path in input_paths:
            resolved = input_path.resolve()
            if resolved == self.path.resolve() or any(resolved.is_relative_to(path) for path in written_paths):
                raise SegsproutError(
                    f"{input_path} is an input, and is located where this run would write. "
                    "Copy it elsewhere, or choose another --out. "
                    "Masks that you edited in an output directory are used for training without being named."
                )

    def check_existing_class_list(self, classes: ClassTable, input_paths: Collection[Path]) -> None:
        """Raise `SegsproutError` if the first run would overwrite a `classes.txt` that lists other classes."""
        is_first_run = not self.manifest.get_class_table() and not self.model_directory.exists()
        if not (is_first_run and classes and (self.path / CLASSES_FILE).exists()):
            return
        is_same_list = any(map(self._has_class_list_lines, (classes.names, format_class_list(classes.names))))
        if not is_same_list and not self.is_class_list_input(input_paths):
            raise make_conflict_error(self.path, CLASSES_FILE)

    def is_class_list_input(self, input_paths: Collection[Path]) -> bool:
        """Return whether `classes.txt` is one of `input_paths`."""
        path = self.path / CLASSES_FILE
        return path.is_file() and any(path.samefile(input_path) for input_path in input_paths)

    def has_finished_run(self) -> bool:
        """Return whether any run has finished here, even if its summary has been removed since."""
        return (self.path / SUMMARY_FILE).exists() or self.manifest.get_file_digest(SUMMARY_FILE) is not None

    def write_class_list(self, classes: ClassTable, is_input: bool) -> None:
        """Record the classes of the ids in `masks/`, and write `classes.txt` unless it is current or an input."""
        self.manifest.set_class_table(classes)
        if not is_input and not self._has_class_list_lines(format_class_list(classes.names)):
            with self.replace_files(CLASSES_FILE):
                write_classes(self.path / CLASSES_FILE, classes)

    def store_late_edit(self, record: MaskRecord) -> None:
        """Store the record of a prediction that is discarded, because a user saved a file at its path meanwhile."""
        self.manifest.put_record(record._replace(mask_digest=None, mask_signature=""))
        path = self.masks_directory / record.mask_path
        self.display.warn(f"{path} was edited during the run. It is kept, and the next run trains on it.")

    def record_label_options(self, label_options: Mapping[str, Any]) -> None:
        """Record a run's `label_options` as it starts, in case it never finishes."""
        self.manifest.set_label_options(label_options)
        self.manifest.set_output_path(self.path.resolve())

    def read_last_label_options(self) -> dict[str, Any]:
        """Return the `label_options` of the last run that started, from the summary if the manifest was lost."""
        label_options = self.manifest.get_label_options()
        if label_options is not None:
            return label_options
        return dict(self.read_optional_summary().get("label_options", {}))

    def read_optional_summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`, or an empty dictionary if it is missing or corrupt."""
        try:
            return read_summary(self.path)
        except SegsproutError:
            return {}

    @contextmanager
    def replace_files(self, *file_names: str) -> Iterator[None]:
        """Remove the named files, let the block write them, and record their digests afterwards."""
        self._remove_generated_files(file_names)
        for name in file_names:
            self.manifest.set_file_digest(name, _WRITE_IN_PROGRESS)
        try:
            yield
        finally:
            for name in file_names:
                self.manifest.set_file_digest(name, _compute_file_digest(self.path / name))

    def move_to_backup(self, path: Path, reason: str) -> None:
        """Move a file to the first free `kept/<number>/`, with a warning. `reason` completes "<path> ..." there."""
        relative_path = path.relative_to(self.path)
        candidates = (self.path / _BACKUP_DIRECTORY / str(number) / relative_path for number in count(1))
        backup_path = next(candidate for candidate in candidates if not candidate.exists())
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        path.rename(backup_path)
        self.display.warn(f"{path} {reason}. It was moved to {backup_path}.")

    def find_unused_backup_directory(self) -> str:
        """Return the first `kept/<number>` that does not exist."""
        candidates = (f"{_BACKUP_DIRECTORY}/{number}" for number in count(1))
        return next(candidate for candidate in candidates if not (self.path / candidate).exists())

    def _has_class_list_lines(self, lines: Sequence[str]) -> bool:
        """Return whether `classes.txt` exists and consists of exactly these `lines`."""
        path = self.path / CLASSES_FILE
        return path.is_file() and path.read_text("utf-8", "replace").splitlines() == list(lines)

    def _remove_generated_files(self, file_names: Iterable[str]) -> None:
        """Delete files that a run wrote. A file that has changed since then is moved to a backup instead."""
        for name in file_names:
            path = self.path / name
            recorded_digest = self.manifest.get_file_digest(name)
            if path.exists() and recorded_digest not in (_WRITE_IN_PROGRESS, _compute_file_digest(path)):
                self.move_to_backup(path, "is not as segsprout wrote it")
            path.unlink(missing_ok=True)


def read_summary(output_path: Path) -> dict[str, Any]:
    """Return the content of a finished run's `summary.json`."""
    summary_path = output_path / SUMMARY_FILE
    if summary_path.is_file():
        return read_versioned_json(summary_path, "Repeat the run, which keeps the finished masks.")
    if (output_path / STATE_DIRECTORY_NAME).is_dir():
        reason = "its run has not finished. Run the same command again"
    else:
        reason = "it is not an output directory. Name the --out of a run"
    raise SegsproutError(f"{output_path} has no {SUMMARY_FILE}: {reason}.")


def _compute_file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def make_conflict_error(output_path: Path, name: str) -> SegsproutError:
    """Return the error for the file or directory `name`, which a user put where a run writes."""
    return SegsproutError(
        f"{output_path} already contains {name}, which no run in this directory wrote, and which a run would replace. "
        "Choose another --out, or move it away."
    )
