"""Opening one slice of a TIFF label stack, without parsing the whole file again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import IO, TYPE_CHECKING

from segsprout.formats.source_files import SourceFile
from segsprout.imaging.raster import Raster
from segsprout.imaging.stacks import get_tiff_index

if TYPE_CHECKING:
    from segsprout.imaging.tiff import TiffIndex


@dataclass(frozen=True, slots=True)
class LabelSlice:
    """The 1-based `page` of a TIFF `file` or, if the file stores its slices as channels, its 0-based `plane`."""

    file: SourceFile
    page: int
    plane: int | None = None

    @contextmanager
    def open(self) -> Iterator[Raster]:
        """Open the slice. A corrupt file raises one of `DECODE_ERRORS`."""
        with open_page_reader(self.file) as (reader, stream):
            yield reader.open_page(self.page, stream, self.plane)


@contextmanager
def open_page_reader(file: SourceFile) -> Iterator[tuple["TiffIndex", IO[bytes]]]:
    """Yield the cached index of a TIFF file or archive member, and a stream of its content."""
    if file.member is None:
        with file.open() as stream:
            yield get_tiff_index(file.path), stream
    else:
        status = file.path.stat()
        reader, content = _read_archive_member(file, (status.st_size, status.st_mtime_ns))
        yield reader, BytesIO(content)


@lru_cache(maxsize=2)
def _read_archive_member(file: SourceFile, archive_version: object) -> tuple["TiffIndex", bytes]:
    """Decompress and index a member. `archive_version` is only part of the cache key."""
    from segsprout.imaging.tiff import TiffIndex

    with file.open() as stream:
        content = stream.read()
    return TiffIndex(BytesIO(content)), content
