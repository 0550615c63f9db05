"""The arrangement of the slices in a stack file, and the interface of the readers that decode them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from segsprout.imaging.raster import Raster

MAX_SLICE_COUNT = 999_999
"""The largest number that fits in the name of a slice."""


@dataclass(frozen=True)
class StackLayout:
    """The slices of a file.

    Attributes:
        axes: A letter for each axis, the slowest first: "T" (time), "Z" (depth) or "P" (unrelated positions or pages).
        sizes: The length of each axis.
        pages: The 1-based page of each slice, in row-major order. Thumbnails and overviews are pages but not slices.
        has_high_bit_depth: Whether any slice may have more than 8 bits per value.
    """

    axes: str
    sizes: tuple[int, ...]
    pages: Sequence[int]
    has_high_bit_depth: bool = False

    @property
    def is_stack(self) -> bool:
        """Whether the file is anything other than one image on its first page."""
        return len(self.pages) > 1 or self.pages[0] != 1


class PageReader(Protocol):
    """Thread-safe random access to the pages of a TIFF file, or to the frames of a video."""

    @property
    def layout(self) -> StackLayout:
        """The slices of the file. Raises `ValueError` if the file is truncated."""

    def open_page(self, page: int, file: IO[bytes]) -> Raster:
        """Return the 1-based `page`. `file` is the caller's own handle, and must stay open while strips are read."""
