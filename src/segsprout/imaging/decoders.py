"""Opening an image file as a `Raster`: format detection, and decoding through Pillow. TIFF is in `imaging.tiff`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from io import BytesIO
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from segsprout.core.arrays import Array
from segsprout.imaging.raster import (
    DECODE_ERRORS,
    EXIF_ORIENTATIONS,
    ColorModel,
    Raster,
    compute_strip_height,
    split_into_strips,
)

FORMAT_NAMES = "JPEG, PNG, TIFF, BMP, WebP, GIF, AVIF, HEIC or JPEG 2000"
"""The supported formats, for error messages."""
TIFF_SIGNATURES = (b"II", b"MM")

_HEADER_BYTES = 32
_ZIP_SIGNATURE = b"PK\3\4"
_PILLOW_PLUGINS = {
    "Jpeg": (rb"\xff\xd8", "PIL.JpegImagePlugin"),
    "Png": (rb"\x89P", "PIL.PngImagePlugin"),
    "Bmp": (rb"BM", "PIL.BmpImagePlugin"),
    "WebP": (rb"RI", "PIL.WebPImagePlugin"),
    "Gif": (rb"GI", "PIL.GifImagePlugin"),
    "Jpeg2K": (rb"\0\0\0\x0cjP|\xff\x4f\xff\x51", "PIL.Jpeg2KImagePlugin"),
    "Avif": (rb"....ftyp(....)*avi[fs]", "PIL.AvifImagePlugin"),
    "Heif": (rb"....ftyp", "pi_heif"),
}
"""The signature pattern and the module of each Pillow plugin, by name. The first that matches is used."""
_COLOR_MODELS: dict[str, ColorModel] = {"P": "palette", "LA": "alpha", "RGBA": "alpha", "CMYK": "cmyk"}
"""The color model, by Pillow's image mode. All other modes are "plain"."""

_PNG_BIT_DEPTH_OFFSET = 24
_PNG_COLOR_TYPE_OFFSET = 25
_PNG_BAND_COUNTS = {0: 1, 2: 3, 4: 2, 6: 4}
"""The band count, by PNG color type: gray, RGB, gray with alpha, and RGBA."""
_JPEG_2000_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_JPEG_2000_PRECISION_OFFSET = 42
"""The offset in the codestream of the first band's `Ssiz` field: a sign bit, then the bit depth minus 1."""
_JPEG_2000_MAX_METADATA_BYTES = 1 << 22
_WEBP_CHUNK_TYPE_BYTES = slice(12, 16)
_WEBP_LOSSLESS_CHUNK_TYPE = b"VP8L"


def open_raster(file: IO[bytes], page: int = 1) -> Raster:
    """Detect the format of `file` from its signature and parse its header, without decoding pixels.

    The file must stay open while strips are read. `page` is 1-based and applies only to TIFF. A corrupt or unsupported
    file raises one of `DECODE_ERRORS`.
    """
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    if not header:
        raise ValueError("the file is empty")
    if header.startswith(TIFF_SIGNATURES):
        # Importing tifffile is slow, and most datasets do not need it.
        from segsprout.imaging.tiff import TiffIndex

        return TiffIndex(file).open_page(page, file)
    if header.startswith(_ZIP_SIGNATURE):
        raise ValueError("it is a zip archive. Extract it, and pass the directory")
    for plugin_name, (signature, module_name) in _PILLOW_PLUGINS.items():
        if re.match(signature, header, re.DOTALL):
            # The plugin is instantiated directly, because the pixel limit of `Image.open` is process-wide and too low.
            try:
                image_class = getattr(import_module(module_name), f"{plugin_name}ImageFile")
            except ImportError as error:
                raise ValueError(f"its decoder, {module_name}, is not installed. Convert it to JPEG or PNG") from error
            return _create_pillow_raster(image_class(file), file, header)
    raise ValueError(f"it is not {FORMAT_NAMES}")


def open_raster_bytes(data: bytes) -> Raster:
    """Open the first page of an encoded image file that is in memory."""
    return open_raster(BytesIO(data))


def _create_pillow_raster(image: Image.Image, file: IO[bytes], header: bytes) -> Raster:
    """Wrap the `image` that a plugin has opened from `file`, whose first bytes are `header`."""
    band_count = len(image.getbands())
    dtype: np.dtype[Any] = np.dtype(bool if image.mode == "1" else np.uint8)
    read_strips = partial(_read_pillow_strips, image)
    if image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] == 16:
        band_count = _PNG_BAND_COUNTS[header[_PNG_COLOR_TYPE_OFFSET]]
        dtype = np.dtype(np.uint16)
        if band_count > 1:
            read_strips = partial(_read_high_bit_depth_strips, "png_decode", file, band_count)
    elif image.format == "JPEG2000" and (stored_dtype := _read_jpeg_2000_dtype(file)) != np.uint8:
        dtype = stored_dtype
        read_strips = partial(_read_high_bit_depth_strips, "jpeg2k_decode", file, band_count)

    is_lossy_webp = image.format == "WEBP" and header[_WEBP_CHUNK_TYPE_BYTES] != _WEBP_LOSSLESS_CHUNK_TYPE
    return Raster(
        shape=(image.height, image.width),
        band_count=band_count,
        dtype=dtype,
        read_strips=read_strips,
        color_model=_COLOR_MODELS.get(image.mode, "plain"),
        orientation=_read_exif_orientation(image),
        read_palette=partial(_read_palette, image) if image.mode == "P" else None,
        is_lossy=image.format in ("JPEG", "AVIF", "HEIF") or is_lossy_webp,
        icc_profile=image.info.get("icc_profile"),
        xmp=image.info.get("xmp"),
    )


def _read_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. Missing or corrupt EXIF data gives 1, as in image viewers."""
    with suppress(*DECODE_ERRORS):
        # The base class method is called because the PNG plugin's override decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if orientation in EXIF_ORIENTATIONS:
            return int(orientation)
    return 1


def _read_palette(image: Image.Image) -> Array:
    """Return the palette of a mode "P" image as (256, 4) uint8 RGBA, padded with zeros."""
    image.load()
    image.apply_transparency()
    entries = np.array(image.getpalette("RGBA"), np.uint8).reshape(-1, 4)
    palette = np.zeros((256, 4), np.uint8)
    palette[: len(entries)] = entries
    return palette


def _read_pillow_strips(image: Image.Image) -> Iterator[Array]:
    """Decode `image` and yield it as (rows, W, bands) arrays."""
    strip_height = compute_strip_height(image.width)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        strip = image if strip_height >= image.height else image.crop((0, top, image.width, bottom))
        if strip.mode == "1":
            # Pillow stores a set bit as the byte 255, which NumPy would expose as an invalid boolean.
            yield np.atleast_3d(np.asarray(strip.convert("L")) > 0)
        else:
            yield np.atleast_3d(np.asarray(strip))


def _read_jpeg_2000_dtype(file: IO[bytes]) -> np.dtype[Any]:
    """Return the type of the stored values, which Pillow does not expose."""
    file.seek(0)
    data = file.read(_JPEG_2000_MAX_METADATA_BYTES)
    precision = data[data.index(_JPEG_2000_CODESTREAM_SIGNATURE) + _JPEG_2000_PRECISION_OFFSET]
    is_signed, highest_bit = divmod(precision, 128)
    return np.min_scalar_type((-1 if is_signed else 1) << highest_bit)


def _read_high_bit_depth_strips(decoder_name: str, file: IO[bytes], band_count: int) -> Iterator[Array]:
    """Decode with a function of imagecodecs, because Pillow would rescale the values or keep only their high 8 bits."""
    decode = getattr(import_module("imagecodecs"), decoder_name)
    file.seek(0)
    return split_into_strips(np.atleast_3d(decode(file.read()))[..., :band_count])
