"""Selection of the vector files among the files of a source, and dispatch to their parsers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from segsprout.formats.maps import qupath
from segsprout.formats.maps.layers import (
    BINARY_FORMATS,
    GEOJSON_FORMAT_NAME,
    Layer,
    is_geojson,
    parse_geojson,
    read_binary_layers,
)
from segsprout.formats.maps.polygons import add_layers
from segsprout.formats.source import AnnotationSource
from segsprout.formats.source_files import SourceFile, wrap_parse_errors

VECTOR_SUFFIXES = (".geojson", *BINARY_FORMATS)


def read_vector_files(files: Sequence[SourceFile], source: AnnotationSource) -> bool:
    """Add the features of all GeoJSON files, GeoPackages and shapefiles, and return whether there is one."""
    files_by_basename = defaultdict(list)
    for file in files:
        files_by_basename[file.basename.casefold()].append(file)
    layers = []
    for file in files:
        if file.suffix in BINARY_FORMATS:
            layers += read_binary_layers(file, files_by_basename)
        elif file.suffix in (".geojson", ".json"):
            document = file.read_json()
            if file.suffix == ".geojson" or is_geojson(document):
                layers.append(parse_geojson_layer(document, file))
    if layers:
        add_layers(layers, source)
    return bool(layers)


def list_companion_files(file: SourceFile) -> list[SourceFile]:
    """Return the other parts of a vector `file` on disk, such as the `.dbf` of a shapefile."""
    if file.suffix not in BINARY_FORMATS:
        return []
    binary_format = BINARY_FORMATS[file.suffix]
    suffixes = (*binary_format.required_suffixes, *binary_format.optional_suffixes)
    basenames = {(file.stem + suffix).casefold() for suffix in suffixes}
    return [SourceFile(path.name, path) for path in file.path.parent.iterdir() if path.name.casefold() in basenames]


def parse_geojson_layer(document: Any, file: SourceFile) -> Layer:
    """Convert the JSON value `document`, in QuPath's dialect or not."""
    with wrap_parse_errors(file, GEOJSON_FORMAT_NAME):
        # QuPath writes an empty list for an image without objects.
        if not (document == [] or is_geojson(document)):
            raise ValueError("it is neither a feature collection nor a feature")
        return qupath.parse_layer(document, file) if qupath.matches_format(document) else parse_geojson(document, file)
