"""Parsing of GeoJSON, GeoPackage and shapefiles into layers of features."""

import re
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from segsprout.core.errors import SegsproutError
from segsprout.formats.maps.extra import require_geo_extra
from segsprout.formats.maps.grids import WGS84, parse_crs, wrap_gdal_errors
from segsprout.formats.source_files import MAX_FILE_BYTES, SourceFile
from segsprout.formats.text_decoding import decode_text

GEOJSON_FORMAT_NAME = "GeoJSON"
EXPORT_MEMBER = "segsprout"
"""The foreign member of an exported GeoJSON file, which lists its `classes` and `images`."""

_CRS_NAME_PATTERN = re.compile(r"EPSG(?:[:/][\d.]*)?[:/](\d+)$|CRS:?84$", re.IGNORECASE)
"""The end of `EPSG:32633`, `urn:ogc:def:crs:EPSG::32633`, `.../crs/EPSG/0/32633` or `urn:ogc:def:crs:OGC:1.3:CRS84`."""
_UNDEFINED_CRS_PATTERN = re.compile(r'\w+\["(undefined|unknown engineering)', re.IGNORECASE)
"""The WKT of the placeholders that a GeoPackage stores for a layer without a coordinate system."""


class _BinaryFormat(NamedTuple):
    name: str
    signature: bytes
    required_suffixes: tuple[str, ...]
    optional_suffixes: tuple[str, ...]


BINARY_FORMATS = {
    # While QGIS has a GeoPackage open, the latest edits are in SQLite's write-ahead log.
    ".gpkg": _BinaryFormat("GeoPackage", b"SQLite format 3\0", (), (".gpkg-wal",)),
    ".shp": _BinaryFormat("a shapefile", b"\0\0\x27\x0a", (".shx", ".dbf"), (".prj", ".cpg")),
}


class Feature(NamedTuple):
    """A shapely `geometry`, which is None if it is missing or invalid, and its attributes.

    `plane` is the 0-based (z, t) of a QuPath object.
    """

    geometry: Any
    attributes: Mapping[str, Any]
    plane: tuple[int, int] | None = None


@dataclass(frozen=True)
class Layer:
    """The features of a GeoJSON file, a shapefile or one table of a GeoPackage.

    Attributes:
        file: The file that contains the layer.
        format_name: The name of the file's format in messages.
        name: The name of the table, or else the stem of the file.
        features: The features, in file order.
        crs: The rasterio `CRS` that the file states, or None.
        class_names: The class table of the run that segsprout exported the file from.
        image_names: The images of that export.
    """

    file: SourceFile
    format_name: str
    name: str
    features: Sequence[Feature]
    crs: Any = None
    class_names: Sequence[str] = ()
    image_names: Sequence[str] = ()


def is_geojson(document: Any) -> bool:
    """Return whether a JSON value is a feature collection, a feature, or a list of features as QuPath writes it."""
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, dict) and first.get("type") in ("FeatureCollection", "Feature")


def list_geojson_features(document: Any) -> list[Any]:
    """Return the feature objects of a `document` for which `is_geojson` is true."""
    if isinstance(document, list):
        return document
    return list(document["features"]) if document["type"] == "FeatureCollection" else [document]


def parse_geojson(document: Any, file: SourceFile) -> Layer:
    """Convert a `document` for which `is_geojson` is true."""
    require_geo_extra(f"Reading {file}")
    members = document if isinstance(document, dict) else {}
    with wrap_gdal_errors(file, GEOJSON_FORMAT_NAME):
        features = [
            Feature(parse_geometry(feature.get("geometry")), dict(feature.get("properties") or {}))
            for feature in list_geojson_features(document)
        ]
        export = members.get(EXPORT_MEMBER, {})
        return Layer(
            file=file,
            format_name=GEOJSON_FORMAT_NAME,
            name=file.stem,
            features=features,
            crs=_parse_crs_member(members.get("crs")),
            class_names=list(map(str, export.get("classes", ()))),
            image_names=list(map(str, export.get("images", ()))),
        )


def parse_geometry(geometry: Any) -> Any:
    """Convert a GeoJSON geometry object. Returns None if it is null, or has too few or non-numeric coordinates."""
    from shapely.errors import ShapelyError
    from shapely.geometry import shape

    if geometry is None:
        return None
    try:
        with np.errstate(invalid="ignore"):
            return shape(geometry)
    except (ShapelyError, ValueError, TypeError, LookupError):
        return None


def read_binary_layers(file: SourceFile, files_by_basename: Mapping[str, Sequence[SourceFile]]) -> list[Layer]:
    """Read the layers that have geometries from a file whose suffix is in `BINARY_FORMATS`.

    `files_by_basename` has the files of the source by case-folded base name. GDAL gets temporary copies, so that it
    can neither write beside the user's files nor choose a driver by their names.
    """
    require_geo_extra(f"Reading {file}")
    binary_format = BINARY_FORMATS[file.suffix]
    with wrap_gdal_errors(file, binary_format.name), TemporaryDirectory() as directory:
        with file.open() as stream:
            if stream.read(len(binary_format.signature)) != binary_format.signature:
                raise ValueError("it does not begin with the signature of that format")
        for suffix in (file.suffix, *binary_format.required_suffixes, *binary_format.optional_suffixes):
            candidates = files_by_basename.get((file.stem + suffix).casefold(), ())
            part = next((candidate for candidate in candidates if candidate.directory == file.directory), None)
            if part is not None:
                with part.open(MAX_FILE_BYTES) as stream, Path(directory, f"layer{suffix}").open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
            elif suffix in binary_format.required_suffixes:
                raise SegsproutError(
                    f"{file} lacks its {file.stem}{suffix}. Keep all files of a shapefile in the same directory."
                )
        return _read_ogr_layers(Path(directory, f"layer{file.suffix}"), file, binary_format.name)


def _read_ogr_layers(path: Path, file: SourceFile, format_name: str) -> list[Layer]:
    """Read `path`, which is a copy of `file`."""
    import pyogrio
    import shapely

    layers = []
    # pyogrio warns when it drops M coordinates, and repeats GDAL's remarks on ring order.
    with warnings.catch_warnings(action="ignore"):
        for name, geometry_type in pyogrio.list_layers(path):
            if geometry_type is None:
                continue
            metadata, _, wkb_geometries, columns = pyogrio.raw.read(path, layer=name, force_2d=True)
            geometries = shapely.from_wkb(wkb_geometries, on_invalid="fix")
            table = [metadata["fields"].tolist(), *(column.tolist() for column in columns)]
            if metadata["encoding"] != "UTF-8":
                table = _detect_table_encoding(table, metadata["encoding"], file)
            names, *column_values = table
            rows = zip(geometries, *column_values, strict=True)
            features = [Feature(geometry, dict(zip(names, row, strict=True))) for geometry, *row in rows]
            has_crs = metadata["crs"] and not _UNDEFINED_CRS_PATTERN.match(metadata["crs"])
            layer_name = name if file.suffix == ".gpkg" else file.stem
            layers.append(
                Layer(file, format_name, layer_name, features, parse_crs(metadata["crs"]) if has_crs else None)
            )
    return layers


def _detect_table_encoding(table: list[list[Any]], assumed_encoding: str, file: SourceFile) -> list[list[Any]]:
    """Decode the strings of a shapefile that declares no encoding again, in the one that `decode_text` detects."""
    strings = sorted({value for values in table for value in values if isinstance(value, str)})
    data = b"\n".join(string.encode(assumed_encoding).replace(b"\n", b" ") for string in strings)
    decoded = dict(zip(strings, decode_text(data, str(file)).split("\n"), strict=False))
    return [[decoded[value] if isinstance(value, str) else value for value in values] for values in table]


def _parse_crs_member(member: Any) -> Any:
    """Parse the `crs` of the 2008 GeoJSON specification, which GDAL and QGIS write for projected coordinates."""
    if not member:
        return None
    properties = member.get("properties", {})
    name = f"EPSG:{properties['code']}" if "code" in properties else str(properties.get("name", "")).strip()
    match = _CRS_NAME_PATTERN.search(name)
    if match is None:
        raise ValueError(f"its coordinate system, {member}, is not an EPSG code. Save it as a GeoPackage")
    return parse_crs(f"EPSG:{match[1]}" if match[1] else WGS84)
