"""Durable writes: of one file, and of several files in a directory as one transaction.

A transaction writes the new files to a hidden subdirectory, and commits by renaming that. An empty file in it stands
for a deletion. After a crash, the directory either is unchanged or has a commit that `finish_transaction` completes.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segsprout.core.atomic_write import atomic_write

_STAGED_DIRECTORY = ".staged"
_COMMITTED_DIRECTORY = ".committed"


@contextmanager
def write_durably(path: Path) -> Iterator[Path]:
    """Like `atomic_write`, but also fsync the file and its directory, so that it survives a power failure."""
    with atomic_write(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
    _flush_directory(path.parent)


@contextmanager
def open_transaction(directory: Path) -> Iterator[Path]:
    """Yield a staging directory with the layout of `directory`, and commit it unless the block raises.

    Write its files with `write_durably`, and call `finish_transaction` afterwards.
    """
    finish_transaction(directory)
    staging_directory = directory / _STAGED_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    try:
        yield staging_directory
        staging_directory.rename(directory / _COMMITTED_DIRECTORY)
        _flush_directory(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def has_unfinished_transaction(directory: Path) -> bool:
    """Return whether `directory` may have a mix of old and new files."""
    return (directory / _COMMITTED_DIRECTORY).is_dir()


def finish_transaction(directory: Path) -> None:
    """Move the committed files, if there are any, into `directory`. It can be interrupted and called again."""
    if not has_unfinished_transaction(directory):
        return
    committed_directory = directory / _COMMITTED_DIRECTORY
    for path in [path for path in committed_directory.rglob("*") if path.is_file()]:
        target_path = directory / path.relative_to(committed_directory)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if path.stat().st_size:
            path.replace(target_path)
        else:
            target_path.unlink(missing_ok=True)
        _flush_directory(target_path.parent)
    shutil.rmtree(committed_directory)
    _flush_directory(directory)


def _flush_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
