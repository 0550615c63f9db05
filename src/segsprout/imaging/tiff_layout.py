"""The pages of a TIFF file, and which of them form a stack along which axes.

tifffile groups the IFDs into series, with the axes that ImageJ, OME or its own metadata declare. The channel axis of a
series becomes the bands of its pages.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from segsprout.imaging.stack_layout import StackLayout

_MAX_UNDECLARED_BANDS = 32
"""The longest last axis that `has_undeclared_band_axis` interprets as bands."""
_AXIS_LETTERS = "ZTP"
"""The letters that axes without one of them are given, from the fastest axis to the slowest."""
_AUXILIARY_SERIES_NAMES = {"thumbnail", "label", "macro", "overview", "label image", "macro image"}
"""The names that slide scanners and Bio-Formats give to the series that are not the specimen."""


class Page(NamedTuple):
    """One image of a TIFF file: its tifffile series, and the indices in that series of its channels' or rows' IFDs."""

    series: Any
    ifd_indices: Sequence[int]


def list_pages(tiff: Any) -> list[Page]:
    """Return the pages of a `tifffile.TiffFile` in the order that `--page` counts them."""
    if has_undeclared_band_axis(tiff.series[0]):
        *sizes, height, _, _ = tiff.series[0].shape
        return [Page(tiff.series[0], range(index * height, (index + 1) * height)) for index in range(math.prod(sizes))]
    image_series = [series for series in tiff.series if not series.keyframe.is_mask]
    return [Page(series, indices) for series in image_series for indices in _group_ifds_by_page(series)]


def has_undeclared_band_axis(series: Any) -> bool:
    """Detect a (..., H, W, bands) array stored as images of W x bands, which is the default of `tifffile.imwrite`."""
    if series.kind != "shaped" or series.axes not in ("QYX", "QQYX", "QQQYX") or series is not series.parent.series[0]:
        return False
    height, width, band_count = series.shape[-3:]
    return bool(band_count <= _MAX_UNDECLARED_BANDS and band_count < min(height, width))


def find_stack_layout(tiff: Any, pages: Sequence[Page]) -> StackLayout:
    """Select the slices among the `pages` of `tiff`, and name their axes. Raises `ValueError` for a truncated stack."""
    all_series = list({id(page.series): page.series for page in pages}.values())
    largest = max(all_series, key=lambda series: math.prod(_get_page_shape(series)))
    slice_series = [series for series in all_series if series is largest or not _is_auxiliary(series, largest)]
    series_ids = set(map(id, slice_series))
    numbers = [number for number, page in enumerate(pages, 1) if id(page.series) in series_ids]
    _check_complete(tiff, len(numbers))
    axes, sizes = _find_axes(slice_series, len(numbers))
    if largest.kind == "generic" and len(slice_series) > 1:
        # tifffile has grouped these pages by their encoding.
        numbers.sort(key=lambda number: pages[number - 1].series[pages[number - 1].ifd_indices[0]].treeindex)
    has_high_bit_depth = any(series.dtype not in (np.uint8, bool) for series in slice_series)
    return StackLayout(axes, sizes, numbers, has_high_bit_depth)


def _group_ifds_by_page(series: Any) -> list[list[int]]:
    """Return, for each page of a series, the indices of the IFDs that hold its channels."""
    outer_axis_count = _count_outer_axes(series)
    ifd_count = math.prod(series.shape[:outer_axis_count]) if series.is_truncated else len(series)
    if "C" not in series.axes[:outer_axis_count]:
        return [[index] for index in range(ifd_count)]
    indices = np.arange(ifd_count).reshape(series.shape[:outer_axis_count])
    indices = np.moveaxis(indices, series.axes.index("C"), -1)
    return list(indices.reshape(-1, indices.shape[-1]).tolist())


def _count_outer_axes(series: Any) -> int:
    """Return the number of leading axes of a series that run across its IFDs."""
    return len(series.shape) - len(series.keyframe.shape)


def _get_page_shape(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _is_auxiliary(series: Any, largest: Any) -> bool:
    """Return whether a series is a thumbnail, an overview or a slide label, given the series of the largest pages."""
    height, width = _get_page_shape(series)
    full_height, full_width = _get_page_shape(largest)
    if (height, width) == (full_height, full_width):
        return False
    if series.keyframe.is_reduced or series.name.lower() in _AUXILIARY_SERIES_NAMES:
        return True
    # Many writers do not flag a reduced copy. Its sides have a common scale, up to their rounding.
    has_same_aspect_ratio = abs(height * full_width - width * full_height) <= max(full_height, full_width)
    return has_same_aspect_ratio and 2 * width <= full_width + 1 and series.kind != "ome"


def _find_axes(all_series: Sequence[Any], slice_count: int) -> tuple[str, tuple[int, ...]]:
    """Return the letters and the sizes of the axes along which the `slice_count` pages of `all_series` lie."""
    first_axes, *other_axes = map(_list_declared_axes, all_series)
    if slice_count == 1 or len({_get_page_shape(series) for series in all_series}) > 1:
        return "P", (slice_count,)
    axes = first_axes
    if other_axes:
        is_undeclared = all(letter in "IQ" for entry in (first_axes, *other_axes) for letter, _ in entry)
        if is_undeclared and all_series[0].kind != "ome":
            return "Z", (slice_count,)
        axes = [("P", len(all_series)), *first_axes]

    declared_letters = [letter for letter, _ in axes]
    sizes = tuple(int(size) for _, size in axes)
    is_regular = all(entry == first_axes for entry in other_axes) and math.prod(sizes) == slice_count
    if not is_regular or len(axes) > len(_AXIS_LETTERS):
        return "P", (slice_count,)
    # tifffile calls positions "R" or "M", and axes without a declaration "I" or "Q".
    declared_letters = ["P" if letter in "RM" else letter for letter in declared_letters]
    unused_letters = [letter for letter in _AXIS_LETTERS if letter not in declared_letters]
    letters = ""
    for letter in reversed(declared_letters):
        is_usable = letter in _AXIS_LETTERS and letter not in letters
        letters = (letter if is_usable else unused_letters.pop(0)) + letters
    return letters, sizes


def _list_declared_axes(series: Any) -> list[tuple[str, int]]:
    """Return the tifffile letter and the size of each axis along which a series has several pages."""
    outer_axis_count = _count_outer_axes(series) - has_undeclared_band_axis(series)
    outer_axes = list(zip(series.axes, series.shape, strict=True))[:outer_axis_count]
    return [(letter, size) for letter, size in outer_axes if letter != "C" and size > 1]


def _check_complete(tiff: Any, slice_count: int) -> None:
    """Raise `ValueError` if the file is a stack that ends early. tifffile would only log that, and list fewer pages."""
    first_ifd = tiff.pages.first
    file_handle = tiff.filehandle
    declared_count = tiff.imagej_metadata.get("images", 1) if tiff.is_imagej else 1
    # The IFDs and the metadata of an uncompressed stack often follow all its pixels, and so are the first to be lost.
    has_further_pixels = first_ifd.is_final and file_handle.size - first_ifd.dataoffsets[0] >= 1.5 * first_ifd.nbytes
    if slice_count == 1 and declared_count <= 1 and not (has_further_pixels or tiff.is_shaped or tiff.is_ome):
        # Some writers of single images leave an invalid pointer to the next IFD.
        return
    file_handle.seek(tiff.pages.next_page_offset)
    pointer = file_handle.read(tiff.tiff.offsetsize)
    has_lost_ifds = len(pointer) < tiff.tiff.offsetsize or any(pointer)
    # An ImageJ stack above 4 GB has one IFD. So has a page that was copied from a stack along with its description.
    has_lost_planes = (
        declared_count > 1 and len(tiff.pages) == 1 and has_further_pixels and tiff.series[0].kind != "imagej"
    )
    if has_lost_ifds or has_lost_planes:
        raise ValueError(
            f"the stack is truncated: it ends after {file_handle.size:,} bytes, before its last slice. "
            "Copy or save it again"
        )
