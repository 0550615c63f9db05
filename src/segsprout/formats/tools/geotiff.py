"""Export of masks and class probabilities as TIFF files that keep the georeferencing of their images.

They are written by tifffile, so that this export works without the `geo` extra.
"""

import html
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags

from segsprout.core.arrays import Array, Mask
from segsprout.core.errors import SegsproutError
from segsprout.formats.class_lists import write_classes
from segsprout.formats.export_context import ExportContext, serialize_xml
from segsprout.formats.maps.extra import INSTALL_HINT, is_geo_installed
from segsprout.formats.maps.georeferencing import find_sidecars, parse_georeferencing_tags, read_georeferencing_tags
from segsprout.formats.maps.grids import read_file_grid, serialize_grid
from segsprout.formats.source_files import make_source_file
from segsprout.formats.tools.tiff_volume import make_calibration_options, write_label_volumes
from segsprout.imaging.discovery import JPEG_2000_SUFFIXES
from segsprout.imaging.pam import PAM_SUFFIX
from segsprout.imaging.raster import apply_exif_orientation, compute_oriented_shape
from segsprout.imaging.sources import FileImage

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_PAM_GEOREFERENCING_PATHS = (
    "SRS",
    "GeoTransform",
    "GCPList",
    "Metadata[@domain='RPC']",
    "Metadata[@domain='xml:ESRI']",
)
"""The georeferencing in GDAL's `.aux.xml` sidecar. The rest, such as statistics and no-data, describes the image."""
_GDAL_METADATA_TAG_CODE = 42112
_GDAL_NODATA_TAG_CODE = 42113
_TILE_SIZE = 256
_MAX_UNTILED_SIDE = 4 * _TILE_SIZE
"""A raster is tiled if both of its sides exceed this number of pixels."""


def write_dataset(context: ExportContext) -> list[str]:
    """Write a class id TIFF per image or stack, with the ignore index as its no-data value, and `classes.txt`."""

    def export_image(image: FileImage, mask: Mask) -> bool:
        return _write_raster(context, image, mask, nodata_text=str(context.classes.ignore_index))

    _validate_file_count(context)
    context, volume_messages = write_label_volumes(context)
    georeferenced_count = sum(context.map_images(export_image))
    _finish_output(context)
    messages = [
        "A pixel's value is the line number of its class in the run's classes.txt, counted from 0.",
        *volume_messages,
    ]
    if georeferenced_count:
        messages.append(f"Georeferenced masks, with a colour table and class names for a GIS: {georeferenced_count:,}.")
    return messages + _list_jpeg_2000_hints(context)


def write_probabilities(context: ExportContext) -> list[str]:
    """Write a float32 TIFF per image, with a named band per class and NaN as its no-data value, and `classes.txt`."""
    predict_probabilities = context.predict_probabilities
    if predict_probabilities is None:
        raise ValueError("the probabilities format needs predict_probabilities")
    _validate_file_count(context, has_file_per_slice=True)

    def export_image(image: FileImage, mask: Mask) -> bool:
        probabilities = predict_probabilities(image, mask)
        return _write_raster(context, image, probabilities, nodata_text="nan", band_names=context.classes.names)

    georeferenced_count = sum(context.map_images(export_image))
    _finish_output(context)
    messages = [
        "Each TIFF has a float32 channel for each class, in the order of classes.txt. "
        "In Fiji, open it with File > Import > Bio-Formats."
    ]
    if georeferenced_count:
        messages.append(f"Georeferenced files: {georeferenced_count:,}.")
    return messages + _list_jpeg_2000_hints(context)


def _validate_file_count(context: ExportContext, has_file_per_slice: bool = False) -> None:
    """Raise SegsproutError if the export is to be one file, but has several."""
    file_count = len(context.images if has_file_per_slice else {image.path for image in context.images})
    if context.single_file_name and file_count > 1:
        raise SegsproutError(
            f"This export has {file_count:,} files, so it cannot be {context.single_file_name}. "
            "Set --to to a directory or a .zip."
        )


def _finish_output(context: ExportContext) -> None:
    """Write `classes.txt` or, if the export is one file, give that file and its sidecars the requested name."""
    name = context.single_file_name
    if name is None:
        write_classes(context.prepare_path("classes.txt"), context.classes)
        return
    (tiff_path,) = (path for path in context.staging_directory.rglob("*.tif") if path.is_file())
    for path in list(tiff_path.parent.iterdir()):
        if path.name.startswith(tiff_path.name):
            new_name = name + path.name.removeprefix(tiff_path.name)
        else:
            new_name = Path(name).stem + path.name.removeprefix(tiff_path.stem)
        path.rename(context.staging_directory / new_name)
    for directory in tiff_path.relative_to(context.staging_directory).parents[:-1]:
        (context.staging_directory / directory).rmdir()


def _list_jpeg_2000_hints(context: ExportContext) -> list[str]:
    if is_geo_installed() or not any(image.path.suffix.lower() in JPEG_2000_SUFFIXES for image in context.images):
        return []
    return [f"Georeferencing inside JPEG 2000 files was not read, because that needs the geo extra. {INSTALL_HINT}"]


def _write_raster(
    context: ExportContext, image: FileImage, raster: Array, nodata_text: str, band_names: Sequence[str] = ()
) -> bool:
    """Write the (H, W) or (H, W, bands) `raster` with the georeferencing of `image`, and return whether it has any."""
    import tifffile

    stem = context.get_stem(image)
    geo_tags = _read_geo_tags(image.path)
    sidecar_paths = find_sidecars(image.path)
    pam_elements = _read_pam_georeferencing(image.path)
    is_georeferenced = bool(geo_tags or pam_elements or sidecar_paths.keys() - {".prj"})
    # Some readers, such as OpenCV, return the colors of a palette instead of the ids, so only maps get one.
    is_classified_map = is_georeferenced and not band_names
    # tifffile's extra tags are (code, dtype, count, value, write only to the first page).
    extra_tags = [*geo_tags, (_GDAL_NODATA_TAG_CODE, "s", 0, nodata_text, True)]
    if band_names:
        extra_tags.append((_GDAL_METADATA_TAG_CODE, "s", 0, _serialize_band_names(band_names), True))
    if is_georeferenced and image.orientation != 1:
        # Georeferencing refers to the stored pixels, so the raster is stored in the same orientation as its image.
        raster = _convert_to_stored_orientation(raster, image.orientation)
        extra_tags.append((ExifTags.Base.Orientation, "H", 1, image.orientation, True))
    options: dict[str, Any] = {
        "tile": (_TILE_SIZE, _TILE_SIZE) if min(raster.shape[:2]) > _MAX_UNTILED_SIDE else None,
        "metadata": {"class_names": list(band_names)} if band_names else None,
    }
    if not (is_georeferenced or band_names):
        options |= make_calibration_options(context, image)
    tifffile.imwrite(
        context.prepare_path(f"{stem}.tif"),
        raster,
        photometric="palette" if is_classified_map else "minisblack",
        colormap=_make_color_table(context) if is_classified_map else None,
        planarconfig="contig" if raster.ndim == 3 else None,
        compression="zlib",
        # A higher level is much slower on probabilities, whose low bits are noise.
        compressionargs={"level": 1} if band_names else None,
        extratags=extra_tags,
        **options,
    )
    for suffix, sidecar_path in sidecar_paths.items():
        shutil.copyfile(sidecar_path, context.prepare_path(stem + suffix))
    if pam_elements or is_classified_map:
        pam_xml = _serialize_pam(pam_elements, context.classes.names if is_classified_map else ())
        context.write_text(f"{stem}.tif{PAM_SUFFIX}", pam_xml)
    return is_georeferenced


def _serialize_band_names(band_names: Sequence[str]) -> bytes:
    """Return the XML of a GDAL_METADATA tag that sets each band's description."""
    items = []
    for index, name in enumerate(band_names):
        # GDAL unescapes an item's text a second time after parsing the XML.
        text = html.escape(html.escape(name, quote=False), quote=False)
        items.append(f'<Item name="DESCRIPTION" sample="{index}" role="description">{text}</Item>')
    return f"<GDALMetadata>{''.join(items)}</GDALMetadata>".encode(errors="replace")


def _read_geo_tags(image_path: Path) -> list[Any]:
    """Return the GeoTIFF tags of an image. Those of a JPEG 2000 file are GDAL's translation of its own metadata."""
    file = make_source_file(image_path)
    if file.suffix not in JPEG_2000_SUFFIXES:
        return read_georeferencing_tags(file)
    grid = read_file_grid(file) if is_geo_installed() else None
    return [] if grid is None else parse_georeferencing_tags(serialize_grid(grid))


def _read_pam_georeferencing(image_path: Path) -> list["Element"]:
    """Return the elements of an image's `.aux.xml` that hold its georeferencing."""
    path = image_path.with_name(image_path.name + PAM_SUFFIX)
    if not path.is_file():
        return []
    root = make_source_file(path).read_xml()
    return [element for element_path in _PAM_GEOREFERENCING_PATHS for element in root.findall(element_path)]


def _serialize_pam(georeferencing: Sequence["Element"], category_names: Sequence[str]) -> str:
    """Return an `.aux.xml` with these elements, and with the names that a GIS shows for the values of the band."""
    from xml.etree.ElementTree import Element, SubElement

    root = Element("PAMDataset")
    root.extend(georeferencing)
    if category_names:
        categories = SubElement(SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        for name in category_names:
            SubElement(categories, "Category").text = name
    return serialize_xml(root)


def _make_color_table(context: ExportContext) -> Array:
    """Return the (3, N) uint16 TIFF color map, with an entry for each of the N values of a mask."""
    color_table = np.zeros((3, context.classes.ignore_index + 1), np.uint16)
    color_table[:, : len(context.classes)] = context.class_colors.T.astype(np.uint16) * 257
    return color_table


def _convert_to_stored_orientation(raster: Array, orientation: int) -> Array:
    """Return the array that becomes the (H, W, ...) `raster` when the EXIF `orientation` is applied to it."""
    height, width, *band_shape = raster.shape
    stored_raster = np.empty((*compute_oriented_shape((height, width), orientation), *band_shape), raster.dtype)
    apply_exif_orientation(stored_raster, orientation)[:] = raster
    return stored_raster
