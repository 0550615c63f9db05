"""Pretrained weights, downloaded from the Hugging Face Hub at a pinned revision or read from a user's directory."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, cast

from filelock import FileLock
from safetensors.numpy import load_file

from segsprout.core.arrays import Array
from segsprout.core.cache import get_cache_directory
from segsprout.core.errors import SegsproutError

ProgressCallback: TypeAlias = Callable[[float], None]
"""Receives the completed fraction of a download, from 0 to 1."""

_WEIGHTS_FILE_NAME = "model.safetensors"
_RETRY_DELAY_SECONDS = 2
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
"""The cap on the hub client's timeouts. `poll` takes a 32-bit number of milliseconds, which overflows at 25 days."""

_download_failures: dict[Path, tuple[float, SegsproutError]] = {}
"""The monotonic time and the error of the last failed download, by target directory.

The error is raised again for `_RETRY_DELAY_SECONDS`, so that queued threads do not each wait for another timeout.
"""


@dataclass(frozen=True)
class Checkpoint:
    """A safetensors file on the Hugging Face Hub.

    Attributes:
        repository: The repository id, as `owner/name`.
        revision: The commit hash.
        sha256: The file's digest. Cached features and saved models refer to a network only by name, so a file with any
            other digest is rejected.
    """

    repository: str
    revision: str
    sha256: str

    @property
    def name(self) -> str:
        """The repository name without its owner."""
        return self.repository.rpartition("/")[2]

    @property
    def directory_name(self) -> str:
        """The name of the checkpoint's directory in the cache."""
        return f"{self.name}-{self.revision[:12]}"

    @property
    def url(self) -> str:
        """The address for a manual download."""
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{_WEIGHTS_FILE_NAME}"

    def load_tensors(self, directory: Path | None = None) -> dict[str, Array]:
        """Load the state dict from the file that `resolve_path(directory)` returns."""
        return load_file(self.resolve_path(directory))

    def resolve_path(self, directory: Path | None, on_progress: ProgressCallback | None = None) -> Path:
        """Return the path of a verified weights file, or raise `SegsproutError`.

        The file is looked up in `directory / name` and then in `directory`. If `directory` is None, it is taken from
        the cache, and downloaded first if it is missing or corrupt. Only a download calls `on_progress`.
        """
        if (path := self.find_path(directory)) is not None:
            return path
        if directory is None:
            self._fill_cache(self._cached_path, on_progress or (lambda fraction: None))
            return self._cached_path
        raise SegsproutError(
            f"{directory} contains no valid copy of the weights of {self.name}. "
            f"Save {self.url} in {directory / self.name}."
        )

    def find_path(self, directory: Path | None) -> Path | None:
        """Like `resolve_path`, but return None instead of downloading or raising."""
        paths = [self._cached_path]
        if directory is not None:
            paths = [directory / self.name / _WEIGHTS_FILE_NAME, directory / _WEIGHTS_FILE_NAME]
        return next(filter(self._matches_checksum, paths), None)

    @property
    def _cached_path(self) -> Path:
        return get_cache_directory() / "models" / self.directory_name / _WEIGHTS_FILE_NAME

    def _matches_checksum(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        except OSError:
            return False

    def _fill_cache(self, path: Path, on_progress: ProgressCallback) -> None:
        """Download the weights to `path`, unless another process does so first."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name("download.lock")):
                if not self._matches_checksum(path):
                    path.unlink(missing_ok=True)
                    self._download_weights(path.parent, on_progress)
        except OSError as error:
            raise SegsproutError(
                f"Cannot store the weights in {path.parent}: {error.strerror}. "
                "Set SEGSPROUT_CACHE to a writable directory."
            ) from error

    def _download_weights(self, directory: Path, on_progress: ProgressCallback) -> None:
        """Download the weights file into `directory`, and verify its checksum."""
        from huggingface_hub import constants, hf_hub_download

        if directory in _download_failures:
            failure_time, failure = _download_failures[directory]
            if time.monotonic() < failure_time + _RETRY_DELAY_SECONDS:
                raise failure
        path = directory / _WEIGHTS_FILE_NAME
        # The client reads these from the environment, and they take priority over its arguments.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        try:
            hf_hub_download(
                self.repository,
                _WEIGHTS_FILE_NAME,
                revision=self.revision,
                local_dir=directory,
                token=False,
                tqdm_class=_create_progress_bar_class(on_progress),
            )
        except Exception as error:  # The errors of huggingface_hub and of its HTTP library share no other base class.
            failure = SegsproutError(
                f"The weights of {self.name} are downloaded on first use, and that failed with "
                f"{_describe_root_cause(error)}. Try again, or save {self.url} in a directory and pass it as --weights."
            )
            _download_failures[directory] = (time.monotonic(), failure)
            raise failure from error
        if not self._matches_checksum(path):
            raise SegsproutError(
                f"The downloaded weights of {self.name} have the wrong SHA-256 checksum. "
                "Check any proxy or HF_ENDPOINT, and try again."
            )


def _create_progress_bar_class(on_progress: ProgressCallback) -> Any:
    """Return a subclass of the hub client's progress bar that also calls `on_progress`, even without a terminal."""
    from huggingface_hub.utils.tqdm import tqdm

    class ReportingProgressBar(tqdm):
        # The client can open one bar for received bytes and one for written bytes. The one that is ahead counts.
        max_fraction = 0.0

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            cast(Any, super()).__init__(*args, **kwargs)  # The base class has no type annotations.
            self._byte_count = kwargs.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self._byte_count += n or 0
            if self.total:
                ReportingProgressBar.max_fraction = max(self.max_fraction, self._byte_count / self.total)
                on_progress(min(self.max_fraction, 1))

    return ReportingProgressBar


def _describe_root_cause(error: BaseException) -> str:
    """Format the first exception of a chain in one line. The hub client wraps every cause as a connection problem."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"
