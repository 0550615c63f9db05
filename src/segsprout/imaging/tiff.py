"""TIFF decoding through tifffile, one row of tiles at a time.

An "IFD" (image file directory) is a tifffile `TiffPage` or `TiffFrame`, and its `keyframe` holds the layout. A "page"
is one image as the user counts them: ImageJ and OME files store each of its channels in a separate IFD. A "segment" is
a stored tile or strip, the unit of compression.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image

from segsprout.core.arrays import Array
from segsprout.imaging.nodata import parse_nodata
from segsprout.imaging.raster import (
    EXIF_ORIENTATIONS,
    ColorModel,
    Raster,
    assemble_strips,
    compute_strip_height,
    split_into_strips,
)
from segsprout.imaging.stack_layout import StackLayout
from segsprout.imaging.tiff_layout import find_stack_layout, has_undeclared_band_axis, list_pages

MAX_BANDS = 1024
MAX_SEGMENT_BYTES = 4 << 30
"""Limit on the decoded size of one segment, which has to be decompressed as a whole."""
_COLOR_MODELS: dict[int, ColorModel] = {
    tifffile.PHOTOMETRIC.PALETTE: "palette",
    tifffile.PHOTOMETRIC.SEPARATED: "cmyk",
    tifffile.PHOTOMETRIC.MINISWHITE: "inverted",
}

_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_JPEG_COMPRESSIONS = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
_PILLOW_MODES = {tifffile.PHOTOMETRIC.YCBCR: "YCbCr", tifffile.PHOTOMETRIC.CIELAB: "LAB"}
"""The color spaces that Pillow converts to RGB."""

# tifffile logs its errors as well as raising them. The exception is reported with the file name, so the log is muted.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffIndex:
    """The parsed IFDs of a TIFF file, from which any page opens in constant time. It is thread-safe.

    `file` must stay readable while pages are opened, because tifffile loads some tags on demand.
    """

    def __init__(self, file: IO[bytes]) -> None:
        # OME metadata can refer to other files, which `_multifile=False` stops tifffile from opening.
        self._tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False)
        self._pages = list_pages(self._tiff)
        self._lock = threading.Lock()

    @cached_property
    def layout(self) -> StackLayout:
        """The slices of the file. Raises `ValueError` if it is a truncated stack."""
        with self._lock:
            return find_stack_layout(self._tiff, self._pages)

    def count_planes(self, page: int) -> int:
        """Return the number of channels that the 1-based `page` stores separately, or 1 if it interleaves any."""
        series, ifd_indices = self._pages[page - 1]
        plane_count, *_, interleaved_count = series.keyframe.shaped
        is_interleaved = interleaved_count > 1 or has_undeclared_band_axis(series)
        return 1 if is_interleaved else len(ifd_indices) * int(plane_count)

    def open_page(self, page: int, file: IO[bytes], plane: int | None = None) -> Raster:
        """Return the 1-based `page`, or only the 0-based `plane` of its `count_planes`.

        The strips are read from `file`, which has the content of the indexed file.
        """
        if page > len(self._pages):
            raise ValueError(f"--page is {page}, but its page count is {len(self._pages)}")
        series, ifd_indices = self._pages[page - 1]
        if has_undeclared_band_axis(series):
            height, width, band_count = series.shape[-3:]
            return Raster(
                shape=(height, width),
                band_count=band_count,
                dtype=np.dtype(series.dtype),
                read_strips=lambda: split_into_strips(self._read_rows(series, ifd_indices)),
                page_count=len(self._pages),
            )
        file.seek(0)
        file_handle = tifffile.FileHandle(file, name="image.tif")
        if plane is not None and len(ifd_indices) > 1:
            ifd_indices, plane = [ifd_indices[plane]], None
        with self._lock:
            ifds = [_get_ifd(series, index) for index in ifd_indices]
            mask_ifd = _find_mask_ifd(self._tiff, ifds[0].keyframe) if page == 1 else None
            raster = _create_raster(file_handle, ifds, mask_ifd, len(self._pages))
        if plane is None:
            return raster
        return Raster(
            raster.shape, 1, raster.dtype, lambda: (strip[..., plane, None] for strip in raster.read_strips())
        )

    def _read_rows(self, series: Any, ifd_indices: Sequence[int]) -> Array:
        """Return the (H, W, bands) page of a series that stores each of its rows in an IFD."""
        with self._lock:
            return np.stack([_get_ifd(series, index).asarray() for index in ifd_indices])


def _create_raster(file_handle: Any, ifds: Sequence[Any], mask_ifd: Any, page_count: int) -> Raster:
    """Create the raster of a page from its IFDs, and load everything but the pixels from the indexed file."""
    keyframe = ifds[0].keyframe
    band_count = len(ifds) * keyframe.samplesperpixel
    _validate_layout(keyframe, band_count)
    orientation = keyframe.tags.valueof("Orientation", 1)
    has_palette = keyframe.photometric == tifffile.PHOTOMETRIC.PALETTE
    geotransform = _read_geotransform(keyframe)
    color_model = _COLOR_MODELS.get(keyframe.photometric, "plain")
    has_alpha_tag = color_model == "plain" and band_count in (2, 4) and _has_alpha_tag(keyframe)
    # A second band is tagged as alpha only on purpose, unlike a fourth. In a GeoTIFF, it marks no-data instead.
    is_gray_with_alpha = has_alpha_tag and band_count == 2 and geotransform is None
    is_packed = keyframe.dtype == np.uint8 and keyframe.bitspersample in range(2, 8)
    # `decode` is a cached property that may read from the indexed file.
    keyframe.decode  # noqa: B018
    palette = _read_palette(keyframe) if has_palette else None
    return Raster(
        shape=(int(keyframe.imagelength), int(keyframe.imagewidth)),
        band_count=band_count,
        dtype=keyframe.dtype,
        read_strips=partial(_read_strips, file_handle, ifds),
        color_model="alpha" if is_gray_with_alpha else color_model,
        orientation=int(orientation) if orientation in EXIF_ORIENTATIONS else 1,
        read_palette=None if palette is None else palette.copy,
        page_count=page_count,
        is_lossy=keyframe.compression in _JPEG_COMPRESSIONS,
        nodata=_read_nodata(keyframe),
        read_validity=None if mask_ifd is None else partial(_read_validity, file_handle, mask_ifd),
        has_alpha_tag=has_alpha_tag and not is_gray_with_alpha,
        packed_bit_depth=keyframe.bitspersample if is_packed else None,
        geotransform=geotransform,
        software=keyframe.software,
        icc_profile=keyframe.iccprofile,
        xmp=keyframe.tags.valueof("XMP"),
        min_file_size=max(_find_data_end(ifd) for ifd in ifds),
    )


def _get_ifd(series: Any, index: int) -> Any:
    """Return an IFD of `series`. A truncated series, such as an ImageJ stack above 4 GB, stores only its first."""
    if not series.is_truncated:
        ifd = series[index]
        if ifd is None:
            raise ValueError(f"its metadata declares plane {index + 1}, which the file does not contain")
        return ifd
    keyframe = series.keyframe
    return tifffile.TiffFrame(
        keyframe.parent,
        index,
        keyframe=keyframe,
        dataoffsets=(keyframe.dataoffsets[0] + index * keyframe.nbytes,),
        databytecounts=(keyframe.nbytes,),
    )


def _has_alpha_tag(keyframe: Any) -> bool:
    """Return whether the last sample is an unsigned integer that the ExtraSamples tag declares as alpha."""
    return keyframe.dtype.kind == "u" and any(sample in _ALPHA_SAMPLES for sample in keyframe.extrasamples[-1:])


def _find_mask_ifd(tiff: Any, keyframe: Any) -> Any:
    """Return the IFD of the full-resolution transparency mask, which GDAL calls an internal mask, or None."""
    shape = keyframe.imagelength, keyframe.imagewidth
    keyframes = (series.keyframe for series in tiff.series)
    return next((ifd for ifd in keyframes if ifd.is_mask and (ifd.imagelength, ifd.imagewidth) == shape), None)


def _read_validity(file_handle: Any, mask_ifd: Any) -> Array:
    """Decode a transparency mask to (H, W) bool."""
    strips = (strip[..., 0] != 0 for strip in _read_strips(file_handle, [mask_ifd]))
    return assemble_strips(strips, (mask_ifd.imagelength, mask_ifd.imagewidth))


def _read_nodata(keyframe: Any) -> float | None:
    """Parse the GDAL_NODATA tag. `TiffPage.nodata` would give 0 for values near the float32 limit."""
    with suppress(ValueError):
        return parse_nodata(keyframe.tags.valueof("GDAL_NODATA", ""), keyframe.dtype)
    return None


def _validate_layout(keyframe: Any, band_count: int) -> None:
    """Raise `ValueError` unless the page is a 2-D numeric image whose segments fit in memory."""
    is_numeric = keyframe.dtype is not None and keyframe.dtype.kind in "biuf"
    if not is_numeric or keyframe.imagedepth > 1 or not 0 < band_count <= MAX_BANDS:
        raise ValueError(
            f"it has shape {keyframe.shape} and dtype {keyframe.dtype}, "
            f"but only 2-D numeric images of up to {MAX_BANDS} bands are supported"
        )
    segment_bytes = np.prod(keyframe.chunks, dtype=float) * keyframe.dtype.itemsize
    if segment_bytes > MAX_SEGMENT_BYTES and not keyframe.is_final:
        raise ValueError("one of its tiles or strips is above the limit of 4 GB; save it with smaller tiles")


def _find_data_end(ifd: Any) -> int:
    """Return the file offset just past the last byte of the IFD's pixel data."""
    return int(max(offset + size for offset, size in zip(ifd.dataoffsets, ifd.databytecounts, strict=True)))


def _read_geotransform(keyframe: Any) -> tuple[float, ...] | None:
    """Return the affine transform from pixel to map coordinates, or None if the GeoTIFF tags define none."""
    matrix = keyframe.tags.valueof("ModelTransformationTag")
    if matrix is not None:
        return tuple(np.ravel(matrix)[[0, 1, 3, 4, 5, 7]].tolist())
    scale = keyframe.tags.valueof("ModelPixelScaleTag")
    tiepoint = keyframe.tags.valueof("ModelTiepointTag")
    if scale is None or tiepoint is None:
        return None
    column, row, _, x, y, _ = np.ravel(tiepoint)[:6].tolist()
    return (scale[0], 0.0, x - column * scale[0], 0.0, -scale[1], y + row * scale[1])


def _read_palette(keyframe: Any) -> Array:
    """Return the color map as (N, 4) uint8 RGBA. TIFF specifies 16-bit entries, but some writers store 8-bit ones."""
    colors = keyframe.colormap.T
    if colors.max() > 255:
        colors = colors >> 8
    return np.column_stack([colors, np.full(len(colors), 255)]).astype(np.uint8)


def _read_strips(file_handle: Any, ifds: Sequence[Any]) -> Iterator[Array]:
    """Yield (rows, W, bands) strips of a page, reading all planes of all its IFDs in lockstep."""
    keyframe = ifds[0].keyframe
    # `shaped` is (planes, depth, height, width, bands per plane). Planar files have one plane per band.
    plane_count = keyframe.shaped[0]
    read_plane = _read_uncompressed_plane if keyframe.is_final else _read_segmented_plane
    readers = [read_plane(file_handle, ifd, plane_index) for ifd in ifds for plane_index in range(plane_count)]
    for plane_strips in zip(*readers, strict=True):
        strip = plane_strips[0] if len(plane_strips) == 1 else np.concatenate(plane_strips, axis=2)
        yield from split_into_strips(_convert_color_space(strip, keyframe))


def _convert_color_space(strip: Array, keyframe: Any) -> Array:
    """Convert a (rows, W, bands) strip in YCbCr or CIELAB to RGB. Any other is returned as it is."""
    mode = _PILLOW_MODES.get(keyframe.photometric)
    is_converted_by_codec = keyframe.compression in _JPEG_COMPRESSIONS and keyframe.shaped[0] == 1 and mode == "YCbCr"
    if mode is None or is_converted_by_codec:
        return strip
    if strip.shape[2] != 3 or strip.dtype != np.uint8:
        raise ValueError(f"{mode} is supported only with three 8-bit bands. Convert it to RGB")
    return np.asarray(Image.frombytes(mode, strip.shape[1::-1], strip.tobytes()).convert("RGB"))


def _read_uncompressed_plane(file_handle: Any, ifd: Any, plane_index: int) -> Iterator[Array]:
    """Yield strips of contiguous raw pixels by file offset, because the whole image is often a single segment."""
    _, _, height, width, band_count = ifd.keyframe.shaped
    dtype = ifd.keyframe.dtype.newbyteorder(ifd.parent.byteorder)
    row_bytes = width * band_count * dtype.itemsize
    strip_height = compute_strip_height(width)
    for top in range(0, height, strip_height):
        row_count = min(strip_height, height - top)
        file_handle.seek(ifd.dataoffsets[0] + (plane_index * height + top) * row_bytes)
        values = file_handle.read_array(dtype, row_count * width * band_count)
        yield values.reshape(row_count, width, band_count)


def _read_segmented_plane(file_handle: Any, ifd: Any, plane_index: int) -> Iterator[Array]:
    """Yield strips of one plane, each assembled from whole rows of segments. Absent segments get the no-data value.

    `TiffPage.segments()` cannot start at a given plane: it yields all of one plane before the next, so a planar file
    would have to be buffered whole, or decoded once per band.
    """
    keyframe = ifd.keyframe
    _, _, height, width, band_count = keyframe.shaped
    if keyframe.is_tiled:
        segment_height, segment_width = keyframe.tilelength, keyframe.tilewidth
    else:
        segment_height, segment_width = keyframe.rowsperstrip, width
    segment_lefts = range(0, width, segment_width)
    segments_per_plane = len(range(0, height, segment_height)) * len(segment_lefts)
    segment_index = plane_index * segments_per_plane
    # Segments are often only a few rows high, so several rows of them share a strip to amortize per-strip overhead.
    strip_height = segment_height * max(1, compute_strip_height(width) // segment_height)

    fill_value = (_read_nodata(keyframe) or 0) if keyframe.dtype.kind == "f" else keyframe.nodata

    for strip_top in range(0, height, strip_height):
        row_count = min(strip_height, height - strip_top)
        strip = np.full((row_count, width, band_count), fill_value, keyframe.dtype)
        for top in range(0, row_count, segment_height):
            for left in segment_lefts:
                if ifd.databytecounts[segment_index]:
                    segment = _decode_segment(file_handle, ifd, segment_index)
                    target = strip[top : top + segment_height, left : left + segment_width]
                    # Tiles on the right and bottom edges are padded beyond the image.
                    target[:] = segment[: target.shape[0], : target.shape[1]]
                segment_index += 1
        yield strip


def _decode_segment(file_handle: Any, ifd: Any, segment_index: int) -> Array:
    """Read and decompress one segment. Returns (rows, columns, bands)."""
    file_handle.seek(ifd.dataoffsets[segment_index])
    # A corrupt byte count must not cause an allocation larger than the file.
    data = file_handle.read(min(ifd.databytecounts[segment_index], file_handle.size))
    if ifd.keyframe.compression == tifffile.COMPRESSION.JPEG and ifd.keyframe.shaped[0] > 1:
        from imagecodecs import jpeg_decode

        # Each plane is a grayscale JPEG, but tifffile would pass the color space of the whole image to the codec.
        return np.atleast_3d(jpeg_decode(data, tables=ifd.jpegtables))
    volume, _, _ = ifd.keyframe.decode(
        data, segment_index, jpegtables=ifd.jpegtables, jpegheader=ifd.keyframe.jpegheader
    )
    return np.asarray(volume[0])
