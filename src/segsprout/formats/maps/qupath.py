"""QuPath's dialect of GeoJSON: pixel coordinates, the class in `classification`, and the slice in `plane`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from segsprout.core.classes import BACKGROUND
from segsprout.formats.maps.layers import Feature, Layer, list_geojson_features, parse_geojson, parse_geometry
from segsprout.formats.source_files import SourceFile, wrap_parse_errors
from segsprout.formats.stack_references import split_image_name
from segsprout.imaging.sources import DEFAULT_SETTINGS, ImageSource
from segsprout.imaging.stacks import SliceImage

FORMAT_NAME = "QuPath GeoJSON"
CLASS_ATTRIBUTE = "classification"

_LEGACY_ID_PATTERN = re.compile(r"(Path\w+|TMACore)Object")
"""QuPath 0.2 stores the object type as the feature's id."""
_CONTAINER_TYPES = ("root", "tmaCore", "tma_core", "PathRootObject", "TMACoreObject")
_REGION_CLASS = "Region*"
"""QuPath's class for an area of interest, which says nothing about its content."""
_IGNORE_CLASS = "Ignore*"
"""QuPath's class for training examples of what is no object."""


def matches_format(document: Any) -> bool:
    """Return whether a GeoJSON `document` has QuPath's object types or classifications, and no coordinate system."""
    if isinstance(document, dict) and document.get("crs"):
        return False
    return any(
        _get_object_type(feature) or isinstance((feature.get("properties") or {}).get(CLASS_ATTRIBUTE), dict)
        for feature in list_geojson_features(document)
    )


def parse_layer(document: Any, file: SourceFile) -> Layer:
    """Convert a `document` for which `matches_format` is true. `CLASS_ATTRIBUTE` becomes the name of the class."""
    members = document if isinstance(document, dict) else {}
    layer = parse_geojson({**members, "type": "FeatureCollection", "features": []}, file)
    with wrap_parse_errors(file, FORMAT_NAME):
        return replace(layer, format_name=FORMAT_NAME, features=list(_iter_features(list_geojson_features(document))))


def make_properties(class_name: str, color: list[int] | None) -> dict[str, Any]:
    """Return the properties that make a feature an annotation of the class `class_name`, with an RGB `color`."""
    classification = {"name": class_name} if color is None else {"name": class_name, "color": color}
    return {"objectType": "annotation", CLASS_ATTRIBUTE: classification}


def get_plane(image: ImageSource) -> tuple[int, int]:
    """Return the (z, t) of a slice. Stage positions count as time. If the axes are unknown, z is the page's index."""
    if not isinstance(image, SliceImage):
        _, slice_number = split_image_name(image.name)
        return (slice_number or getattr(image, "settings", DEFAULT_SETTINGS).page_number) - 1, 0
    position = image.position
    time_count = dict(zip(image.stack.axes, image.stack.sizes, strict=True)).get("T", 1)
    return position.get("Z", 0), position.get("P", 0) * time_count + position.get("T", 0)


def _iter_features(objects: Iterable[Any]) -> Iterator[Feature]:
    """Yield the features of `objects` and of their descendants."""
    for path_object in objects:
        properties = path_object.get("properties") or {}
        geometry = path_object.get("geometry") or None
        class_name = _get_class_name(properties.get(CLASS_ATTRIBUTE))
        if _get_object_type(path_object) not in _CONTAINER_TYPES and class_name != _REGION_CLASS:
            plane = (geometry or {}).get("plane", {})
            yield Feature(
                geometry=parse_geometry(geometry),
                attributes={**properties, CLASS_ATTRIBUTE: BACKGROUND if class_name == _IGNORE_CLASS else class_name},
                plane=(int(plane.get("z", 0)), int(plane.get("t", 0))),
            )
        yield from _iter_features(properties.get("childObjects", ()))


def _get_object_type(path_object: Any) -> Any:
    properties = path_object.get("properties") or {}
    legacy_id = _LEGACY_ID_PATTERN.fullmatch(str(path_object.get("id")))
    return properties.get("objectType") or properties.get("object_type") or (legacy_id and legacy_id[0])


def _get_class_name(classification: Any) -> Any:
    """Return the name of a class. A derived class is joined as QuPath displays it: `Tumor: Positive`."""
    if isinstance(classification, dict):
        classification = classification.get("names") or classification.get("name")
    return ": ".join(classification) if isinstance(classification, list) else classification
