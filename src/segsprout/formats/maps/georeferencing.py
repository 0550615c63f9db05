"""The georeferencing of an image file as opaque tags and sidecar files, which are copied without being interpreted.

This needs no GDAL, so that the `tiff` export works without the `geo` extra.
"""

from pathlib import Path
from typing import IO, Any

from segsprout.formats.source_files import SourceFile, make_source_file, wrap_parse_errors
from segsprout.imaging.decoders import TIFF_SIGNATURES
from segsprout.imaging.discovery import JPEG_2000_SUFFIXES
from segsprout.imaging.pam import PAM_SUFFIX

WORLD_FILE_SUFFIX = ".tfw"

_TAG_CODES = (
    33550,  # ModelPixelScale
    33922,  # ModelTiepoint
    34264,  # ModelTransformation
    34735,  # GeoKeyDirectory
    34736,  # GeoDoubleParams
    34737,  # GeoAsciiParams
    50844,  # RPCCoefficient (rational polynomial coefficients)
)
_SIDECAR_SUFFIXES = (".prj", ".rpb", "_rpc.txt")
"""A projection, and two forms of rational polynomial coefficients."""


def read_georeferencing_tags(file: SourceFile) -> list[Any]:
    """Return the GeoTIFF tags of `file` in the form of tifffile's `extratags`; empty if it is not a TIFF file."""
    if file.suffix not in (".tif", ".tiff"):
        return []
    with wrap_parse_errors(file, "TIFF"), file.open() as stream:
        is_tiff = stream.read(2) in TIFF_SIGNATURES
        stream.seek(0)
        return parse_georeferencing_tags(stream) if is_tiff else []


def parse_georeferencing_tags(stream: IO[bytes]) -> list[Any]:
    """Return the GeoTIFF tags of the TIFF file in `stream`, as `read_georeferencing_tags` does."""
    import tifffile

    extra_tags: list[Any] = []
    # `_multifile=False` stops tifffile from opening other files that OME metadata names.
    for tag in tifffile.TiffFile(stream, name="image.tif", _multifile=False).pages.first.tags:
        if tag.code not in _TAG_CODES:
            continue
        if tag.dtype == tifffile.DATATYPE.ASCII:
            # Geo keys refer to this text by offset, so it is copied byte for byte.
            extra_tags.append(tag.astuple())
        else:
            extra_tags.append((tag.code, tag.dtype, tag.count, tag.value, True))
    return extra_tags


def find_sidecars(image_path: Path) -> dict[str, Path]:
    """Return the georeferencing files that share the stem of an image, by the suffix that each needs beside a TIFF."""
    image_suffix = image_path.suffix
    # The world file of a.jpg is a.jgw, a.jpgw or a.wld.
    world_suffixes = (f"{image_suffix[:2]}{image_suffix[-1:]}w", f"{image_suffix}w", ".wld")
    suffixes = {WORLD_FILE_SUFFIX: world_suffixes, **{suffix: (suffix,) for suffix in _SIDECAR_SUFFIXES}}
    sidecar_paths = {}
    for output_suffix, input_suffixes in suffixes.items():
        for input_suffix in input_suffixes:
            for spelling in (input_suffix.lower(), input_suffix.upper()):
                path = image_path.with_name(image_path.stem + spelling)
                if path.is_file():
                    sidecar_paths[output_suffix] = path
    return sidecar_paths


def may_have_georeferencing(file: SourceFile) -> bool:
    """Return False if `file` is known to have no map coordinates, in which case GDAL need not be loaded."""
    if file.suffix in JPEG_2000_SUFFIXES or read_georeferencing_tags(file):
        return True
    return file.member is None and has_geotransform_sidecar(file)


def has_geotransform_sidecar(file: SourceFile) -> bool:
    """Return whether a `file` on disk has a world file, or an `.aux.xml` with a geotransform."""
    return b"<GeoTransform" in file.read_sidecar(PAM_SUFFIX) or WORLD_FILE_SUFFIX in find_sidecars(file.path)


def get_image_file(image: object) -> SourceFile | None:
    """Return the file of an `ImageSource`, or None if it is an array."""
    path = getattr(image, "path", None)
    return None if path is None else make_source_file(path)
