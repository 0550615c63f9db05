"""Model checkpoints (`model.json` plus an `.npz` file of arrays), and the versioned JSON and hashes that they use."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.atomic_write import atomic_write
from segsprout.core.errors import SegsproutError

FORMAT_VERSION = 4
"""The version of the stored JSON formats: checkpoint, summary and studio annotations."""
METADATA_FILE = "model.json"
_ARRAYS_FILE_PATTERN = re.compile(r"arrays-[0-9a-f]{16}\.npz")


class NewerFormatError(SegsproutError):
    """A file was written by a later release, so it must be neither read nor replaced."""

    def __init__(self, path: Path, version: int, max_version: int = FORMAT_VERSION, hint: str = "") -> None:
        message = f"{path} has format version {version}, and this segsprout reads up to version {max_version}."
        super().__init__(f"{message} Upgrade segsprout. {hint}".rstrip())


def read_versioned_json(path: Path, hint: str) -> dict[str, Any]:
    """Read a JSON object whose `format_version` this release supports.

    Raises `NewerFormatError` for a later version. For any other content, raises `SegsproutError` with `hint`, a
    sentence that tells the user what to do.
    """
    try:
        values = json.loads(path.read_bytes())
        version = values["format_version"]
        if version > FORMAT_VERSION:
            raise NewerFormatError(path, version)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SegsproutError(f"{path} is corrupt, or is not a file that segsprout wrote. {hint}") from error
    return dict(values)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Atomically write `values` as indented ASCII JSON."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(values, indent=1) + "\n", encoding="ascii")


def compute_fingerprint(*values: Any) -> str:
    """Return the SHA-256 hex digest of JSON-serializable values. The order of dictionary keys has no effect."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def compute_array_digest(array: Array) -> str:
    """Return the SHA-256 hex digest of an array's dtype, shape and elements."""
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def compute_checksum(metadata: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    """Return the hex digest of a whole checkpoint. It covers the key names as well as the values."""
    return compute_fingerprint(metadata, {name: compute_array_digest(array) for name, array in arrays.items()})


def has_checkpoint(directory: Path) -> bool:
    """Return whether `directory` has a `model.json`, without reading it."""
    return (directory / METADATA_FILE).is_file()


def write_checkpoint(directory: Path, metadata: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write a checkpoint, replacing any earlier one in `directory`.

    The array file is named after the checksum and written first, so the directory contains a complete checkpoint,
    the old or the new one, at every moment.
    """
    checksum = compute_checksum(metadata, arrays)
    arrays_name = _make_arrays_file_name(checksum)
    with atomic_write(directory / arrays_name) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    write_json(directory / METADATA_FILE, {"format_version": FORMAT_VERSION, "checksum": checksum, **metadata})
    _delete_unused_arrays(directory, arrays_name)


def move_checkpoint(source: Path, destination: Path) -> None:
    """Move the checkpoint in the directory `source`, if there is one, over that in the directory `destination`.

    `destination` contains a complete checkpoint at every moment, and a second call finishes an interrupted one.
    """
    if has_checkpoint(source):
        destination.mkdir(exist_ok=True)
        for path in (*source.glob("*.npz"), source / METADATA_FILE):
            shutil.move(path, destination / path.name)
    with suppress(SegsproutError, FileNotFoundError):
        checksum = str(read_versioned_json(destination / METADATA_FILE, hint="").get("checksum"))
        _delete_unused_arrays(destination, _make_arrays_file_name(checksum))


def read_checkpoint(directory: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the metadata and the arrays that `write_checkpoint` was given, after verifying their checksum."""
    if not has_checkpoint(directory):
        raise SegsproutError(
            f"There is no model in {directory}. Name the model directory of an earlier run, DIR/model."
        )
    hint = "Copy the model again, or repeat the run that trained it."
    corrupt_message = f"The model in {directory} is corrupt or incomplete. {hint}"
    metadata = read_versioned_json(directory / METADATA_FILE, hint)
    del metadata["format_version"]
    expected_checksum = str(metadata.pop("checksum", ""))
    arrays_name = _make_arrays_file_name(expected_checksum)
    if not _ARRAYS_FILE_PATTERN.fullmatch(arrays_name):
        raise SegsproutError(corrupt_message)
    try:
        with (directory / arrays_name).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        # NumPy before 2.2 stored this argument of `savez` as an array in the checkpoints of segsprout 0.1.
        arrays.pop("allow_pickle", None)
        checksum = compute_checksum(metadata, arrays)
    except Exception as error:  # The exception that zipfile or NumPy raises depends on which byte is corrupt.
        raise SegsproutError(corrupt_message) from error
    if checksum != expected_checksum:
        raise SegsproutError(corrupt_message)
    return metadata, arrays


def _delete_unused_arrays(directory: Path, used_name: str) -> None:
    for path in directory.iterdir():
        if _ARRAYS_FILE_PATTERN.fullmatch(path.name) and path.name != used_name:
            path.unlink()


def _make_arrays_file_name(checksum: str) -> str:
    return f"arrays-{checksum[:16]}.npz"
