"""A size-limited disk cache of named arrays, which processes share without locking.

An entry is one file: a 4-byte CRC-32, followed by the arrays in safetensors format. What is derived from images
that are only in memory goes to a `MemoryCache` instead.
"""

import math
import os
import random
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path
from safetensors.numpy import load, save

from segsprout.core.arrays import Array
from segsprout.core.atomic_write import PARTIAL_SUFFIX, atomic_write
from segsprout.core.errors import SegsproutError

_ENTRY_SUFFIX = ".features1"
_CHECKSUM_BYTES = 4
_DEFAULT_GIGABYTES = "10"
_MAX_MEMORY_BYTES = 500e6
_STALE_PARTIAL_SECONDS = 600
"""Age above which a partially written entry is assumed to belong to a killed process."""

_EVICTION_TARGET_FRACTION = 0.9
"""Eviction shrinks the cache to this fraction of `max_bytes`. The rest is headroom for writes until the next scan."""
_MEAN_SCANS_PER_CAPACITY = 100
"""Mean number of directory scans per `max_bytes` written."""
_MAX_WRITE_BUDGET_FRACTION = 0.05
"""The largest fraction of `max_bytes` that one process writes between two scans."""

_write_budgets: dict["FeatureCache", float] = {}
"""For each cache, the bytes that this process may still write before it scans the directory again."""
_write_budget_lock = threading.Lock()


def get_cache_directory() -> Path:
    """Return the absolute root of all caches: `$SEGSPROUT_CACHE`, or else the platform's user cache directory."""
    try:
        return Path(os.environ.get("SEGSPROUT_CACHE") or user_cache_path("segsprout")).expanduser().absolute()
    except RuntimeError as error:
        raise SegsproutError(
            "This user has no home directory for the cache. Set SEGSPROUT_CACHE to a writable directory."
        ) from error


def _read_size_limit() -> float:
    """Return the size limit in bytes, from `$SEGSPROUT_CACHE_GB`."""
    text = os.environ.get("SEGSPROUT_CACHE_GB") or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        gigabytes = float(text)
        if 0 <= gigabytes < math.inf:
            return gigabytes * 1e9
    raise SegsproutError(f"SEGSPROUT_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as 10 or 0.5.")


@dataclass(frozen=True)
class FeatureCache:
    """Named arrays on disk, keyed by an image's digest and the settings that produced them.

    Any number of processes can share `directory` without a lock, because entries are written atomically and carry a
    checksum. The least recently used entries are evicted to stay within `max_bytes`. The cache is only an
    optimization, so a corrupt entry or a full disk is never an error.
    """

    directory: Path = field(default_factory=lambda: get_cache_directory() / "features")
    max_bytes: float = field(default_factory=_read_size_limit)

    def get_or_compute(self, kind: str, digest: str, compute: Callable[[], Mapping[str, Array]]) -> Mapping[str, Array]:
        """Return the cached arrays, sorted by name. On a cache miss, call `compute` and store its result.

        Args:
            kind: Name of a subdirectory. It must encode every setting that affects the arrays, and must change when
                their names or meaning change.
            digest: File name stem that identifies the input.
            compute: Produces the arrays.
        """
        path = self.directory / kind / f"{digest}{_ENTRY_SUFFIX}"
        arrays = self._read_entry(path)
        if arrays is None:
            arrays = {name: np.asarray(array, order="C") for name, array in sorted(compute().items())}
            with suppress(OSError):
                self._write_entry(path, save(arrays))
        return arrays

    @cached_property
    def in_memory(self) -> "MemoryCache":
        """The cache that replaces this one for in-memory images. Its entries live as long as this object."""
        return MemoryCache(self.directory, min(self.max_bytes, _MAX_MEMORY_BYTES))

    def _read_entry(self, path: Path) -> dict[str, Array] | None:
        return _read_entry_file(path)

    def _write_entry(self, path: Path, content: bytes) -> None:
        """Store `content` unless it is too large for the cache, evicting first if the write budget is exhausted."""
        target_bytes = _EVICTION_TARGET_FRACTION * self.max_bytes
        with _write_budget_lock:
            _write_budgets[self] = _write_budgets.get(self, 0) - len(content)
            if _write_budgets[self] < 0:
                self._evict_to_size(target_bytes - len(content))
                _write_budgets[self] = self._sample_write_budget()
        if len(content) < target_bytes:
            with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines([_compute_checksum(content), content])

    def _sample_write_budget(self) -> float:
        """Return a random number of bytes to write before the next scan.

        The exponential distribution is memoryless, so the mean volume written between two scans is the same however
        many processes share the directory.
        """
        fraction = random.Random().expovariate(_MEAN_SCANS_PER_CAPACITY)
        return min(fraction, _MAX_WRITE_BUDGET_FRACTION) * self.max_bytes

    def _evict_to_size(self, target_bytes: float) -> None:
        """Delete stale temporary files, and the least recently used entries until at most `target_bytes` remain."""
        entries = []
        for kind_directory in _scan_directory(self.directory):
            for file in _scan_directory(kind_directory):
                with suppress(OSError):
                    stat = file.stat()
                    if file.name.endswith(_ENTRY_SUFFIX):
                        entries.append((stat.st_mtime, stat.st_size, file.path))
                    elif file.name.endswith(PARTIAL_SUFFIX) and stat.st_mtime < time.time() - _STALE_PARTIAL_SECONDS:
                        Path(file).unlink()
        total_bytes = 0
        for _, entry_bytes, path in sorted(entries, reverse=True):
            total_bytes += entry_bytes
            if total_bytes > target_bytes:
                Path(path).unlink(missing_ok=True)


class MemoryCache(FeatureCache):
    """A `FeatureCache` that neither reads nor writes `directory`. A pickled copy is empty."""

    def __init__(self, directory: Path, max_bytes: float) -> None:
        super().__init__(directory, max_bytes)
        self._entries: OrderedDict[Path, bytes] = OrderedDict()
        self._byte_count = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, (self.directory, self.max_bytes)

    @property
    def in_memory(self) -> "MemoryCache":
        return self

    def _read_entry(self, path: Path) -> dict[str, Array] | None:
        with self._lock:
            if path not in self._entries:
                return None
            self._entries.move_to_end(path)
            content = self._entries[path]
        return _deserialize_entry(content)

    def _write_entry(self, path: Path, content: bytes) -> None:
        with self._lock:
            self._byte_count += len(content) - len(self._entries.get(path, b""))
            self._entries[path] = content
            while self._byte_count > self.max_bytes:
                self._byte_count -= len(self._entries.popitem(last=False)[1])


def _scan_directory(directory: os.PathLike[str]) -> Iterator[os.DirEntry[str]]:
    """Yield the entries of `directory`, or nothing if it cannot be listed."""
    with suppress(OSError), os.scandir(directory) as entries:
        yield from entries


def _read_entry_file(path: Path) -> dict[str, Array] | None:
    """Load an entry and mark it as recently used. Return None if it is missing or corrupt."""
    try:
        with path.open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read()
    except OSError:
        return None
    if not content or checksum != _compute_checksum(content):
        return None
    with suppress(OSError):
        os.utime(path)
    return _deserialize_entry(content)


def _deserialize_entry(content: bytes) -> dict[str, Array]:
    return dict(sorted(load(content).items()))


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
