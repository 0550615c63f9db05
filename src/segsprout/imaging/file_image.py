"""`FileImage`: a lazily decoded image file, which verifies that its pixels match its digest."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import IO, ClassVar, NamedTuple

from segsprout.core.arrays import Rgb
from segsprout.core.errors import ImageChangedError, UnreadableImageError
from segsprout.imaging.color_conversion import RasterConverter
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.decoders import open_raster, open_raster_bytes
from segsprout.imaging.discovery import UNSUPPORTED_IMAGE_SUFFIXES, extract_embedded_image
from segsprout.imaging.pam import PAM_SUFFIX, apply_pam_nodata, find_pam_nodata
from segsprout.imaging.raster import DECODE_ERRORS, Raster
from segsprout.imaging.settings import DEFAULT_SETTINGS, ImageSettings


class _Header(NamedTuple):
    oriented_shape: tuple[int, int]
    orientation: int
    may_have_nodata: bool

    @classmethod
    def from_raster(cls, raster: Raster) -> "_Header":
        return cls(raster.oriented_shape, raster.orientation, raster.may_have_nodata)


@dataclass(frozen=True)
class FileImage:
    """An `ImageSource` for an image file, or for a labelme file that embeds its image.

    It stands for the content that the file has when it is first hashed or decoded. Decoding any other content raises
    `ImageChangedError`, so that `digest` is never paired with the pixels of another file.
    """

    name: str
    path: Path
    settings: ImageSettings = DEFAULT_SETTINGS

    _max_snapshot_bytes: ClassVar[int] = 32 << 20
    """A file up to this size is hashed and decoded from one copy in memory."""

    @property
    def is_embedded(self) -> bool:
        """Whether `path` is a labelme file."""
        return self.path.suffix.lower() == ".json"

    @property
    def shape(self) -> tuple[int, int]:
        return self._header.oriented_shape

    @property
    def orientation(self) -> int:
        """The EXIF orientation that `read` applies, from 1 (the identity) to 8."""
        return self._header.orientation

    @property
    def may_have_nodata(self) -> bool:
        return self._header.may_have_nodata

    @property
    def band_count(self) -> int:
        return self._scaled_band_count or 3

    @property
    def has_scaled_bands(self) -> bool:
        """Whether `decode().bands` is an array of its own, rather than `rgb`."""
        return self._scaled_band_count is not None

    @property
    def digest(self) -> str:
        # This is `cached_property`, except that `open_verified_file` can set the value too.
        if "_digest" not in vars(self):
            with translate_decode_errors(self.path), self.path.open("rb") as file:
                vars(self).setdefault("_digest", self._compute_digest(file))
        return str(vars(self)["_digest"])

    def read(self) -> Rgb:
        return self.decode(include_bands=False).rgb

    def decode(self, include_bands: bool = True) -> DecodedImage:
        """See `ImageSource.decode`. Without `include_bands`, `bands` is the `rgb` array, which saves memory."""
        with self.open_verified_file() as (file, _):
            return self._create_converter(file).convert_image(include_bands)

    def decode_strips(self) -> Generator[DecodedImage, None, None]:
        """Yield the image in strips from top to bottom, before the EXIF orientation is applied."""
        with self.open_verified_file() as (file, check_unchanged):
            for strip in self._create_converter(file).convert_strips():
                check_unchanged()
                yield strip

    @contextmanager
    def open(self) -> Iterator[Raster]:
        """Open the file as a `Raster` and check its size. In the block, decode errors become `UnreadableImageError`."""
        with translate_decode_errors(self.path), self.path.open("rb") as file:
            yield self._open_raster(file)

    @contextmanager
    def open_verified_file(self) -> Iterator[tuple[IO[bytes], Callable[[], None]]]:
        """Yield a file whose content matches `digest`, and a function that raises if it has been written since.

        That function is also called when the block ends. In the block, decode errors become `UnreadableImageError`.
        """
        with translate_decode_errors(self.path), self.path.open("rb") as stored_file:
            initial = os.fstat(stored_file.fileno())

            def check_unchanged() -> None:
                current = os.fstat(stored_file.fileno())
                self._raise_if_changed((current.st_size, current.st_mtime_ns) != (initial.st_size, initial.st_mtime_ns))

            file = BytesIO(stored_file.read()) if initial.st_size <= self._max_snapshot_bytes else stored_file
            digest = self._compute_digest(file)
            self._raise_if_changed(vars(self).setdefault("_digest", digest) != digest)
            file.seek(0)
            yield file, check_unchanged
            check_unchanged()

    @property
    def pam_path(self) -> Path:
        """The path of the image's `.aux.xml` sidecar, which need not exist."""
        return self.path.with_name(self.path.name + PAM_SUFFIX)

    @cached_property
    def _pam_nodata(self) -> str | None:
        with suppress(OSError):
            return find_pam_nodata(self.pam_path.read_bytes())
        return None

    @cached_property
    def _header(self) -> _Header:
        with self.open() as raster:
            return _Header.from_raster(raster)

    @cached_property
    def _scaled_band_count(self) -> int | None:
        with self.open() as raster:
            return RasterConverter(raster, self.settings).scaled_band_count

    def _compute_digest(self, file: BufferedIOBase) -> str:
        hasher = self._hash_content(file)
        hasher.update(repr((self.settings.bands, self.settings.page_number, self.settings.value_range)).encode())
        hasher.update((self._pam_nodata or "").encode())
        return hasher.hexdigest()

    def _hash_content(self, file: BufferedIOBase) -> "hashlib._Hash":
        return hashlib.file_digest(file, "sha256")

    def _raise_if_changed(self, has_changed: bool) -> None:
        if has_changed:
            raise ImageChangedError(f"{self.path} changed while it was in use. Run again to use its new content.")

    def _create_converter(self, file: IO[bytes]) -> RasterConverter:
        raster = self._open_raster(file)
        # The header may have been read before the file was first hashed.
        header = _Header.from_raster(raster)
        self._raise_if_changed(vars(self).setdefault("_header", header) != header)
        return RasterConverter(raster, self.settings)

    def _parse_header(self, file: IO[bytes]) -> Raster:
        # Raw camera files and slide scans have a TIFF signature, but their first page is often only a preview.
        if self.path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
            raise ValueError(f"{self.path.suffix} files are not supported. Convert it to TIFF or PNG")
        if self.is_embedded:
            return open_raster_bytes(extract_embedded_image(file.read()))
        return open_raster(file, self.settings.page_number)

    def _open_raster(self, file: IO[bytes]) -> Raster:
        raster = apply_pam_nodata(self._parse_header(file), self._pam_nodata)
        height, width = raster.shape
        if height * width > self.settings.max_megapixels * 1e6:
            raise UnreadableImageError(
                f"{self.path} has {width:,}×{height:,} pixels, above the limit of {self.settings.max_megapixels:,g}"
                f" megapixels. Allow it with --max-megapixels {height * width // 10**6 + 1}."
            )
        if min(height, width) < 1:
            raise ValueError("it has no pixels")
        return raster


@contextmanager
def translate_decode_errors(subject: Path | str) -> Iterator[None]:
    """Re-raise any of `DECODE_ERRORS` as an `UnreadableImageError` whose message starts with `subject`."""
    try:
        yield
    except DECODE_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImageError(f"{subject} cannot be read as an image: {reason.rstrip('.')}.") from error
