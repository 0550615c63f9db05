"""Keeping what has been parsed from a large file between calls, without keeping the file open."""

import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from segsprout.core.shared_results import SharedResults

_Result = TypeVar("_Result")


def cache_by_file_version(max_size: int) -> Callable[[Callable[[Path], _Result]], Callable[[Path], _Result]]:
    """Return a decorator that caches a function of a path, for the `max_size` last files, until the file is written.

    Threads that need the same result wait for one call, as it may read gigabytes.
    """

    def decorate(function: Callable[[Path], _Result]) -> Callable[[Path], _Result]:
        results = SharedResults[_Result]()

        def get_result(path: Path) -> _Result:
            status = path.stat()
            key = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            return results.get_or_compute(key, max_size, partial(function, path))

        return get_result

    return decorate


def open_detached(path: Path) -> IO[bytes]:
    """Return a binary reader of `path` that needs no closing, because it holds no descriptor between reads.

    On Windows, a descriptor in a cached parser would stop the user from replacing or deleting the file.
    """
    return io.BufferedReader(_DetachedFile(path))


class _DetachedFile(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self._size = path.stat().st_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._position)
            byte_count = file.readinto(buffer) or 0
        self._position += byte_count
        return byte_count
