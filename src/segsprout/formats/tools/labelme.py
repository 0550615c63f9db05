"""The format of the labelme desktop application, which X-AnyLabeling extends: one JSON file per image."""

import base64
import os
from collections.abc import Mapping, Sequence
from io import BytesIO
from math import dist, prod
from typing import Any

import numpy as np
from PIL import Image

from segsprout.core.arrays import Array, Mask
from segsprout.core.text import format_image_size
from segsprout.formats.alignment import Size
from segsprout.formats.class_lists import find_class_list_files, read_class_list
from segsprout.formats.class_names import IGNORE_CLASS_NAME, parse_label
from segsprout.formats.export_context import ClassBitmap, ExportContext, serialize_json
from segsprout.formats.geometry.rasterization import ParsedAnnotation, parse_image_size
from segsprout.formats.geometry.shapes import (
    InvalidGeometry,
    RunLengthMask,
    compute_bounding_box,
    make_ellipse_points,
    make_polygon,
    make_polyline,
    parse_points,
)
from segsprout.formats.masks.decoding import decode_binary_mask
from segsprout.formats.source import MAX_LABEL_PIXELS, AnnotationSource
from segsprout.formats.source_files import SourceFile
from segsprout.imaging.decoders import open_raster_bytes
from segsprout.imaging.discovery import split_suffix
from segsprout.imaging.sources import FileImage

FORMAT_NAME = "labelme"
_MASK_LINE_WIDTH = 10
"""Width in pixels of lines and points in a mask, as in labelme's converter."""
_MAX_MASK_TO_IMAGE_AREA_RATIO = 4


def matches_format(document: Any) -> bool:
    """Return whether the parsed JSON `document` is a labelme file."""
    return isinstance(document, dict) and ("shapes" in document or "imagePath" in document)


def read_annotations(
    document: Any, file: SourceFile, source: AnnotationSource, files_by_basename: Mapping[str, Sequence[SourceFile]]
) -> list[ParsedAnnotation]:
    """Return the annotation of the file's one image. Enabled flags are tags, and later shapes are on top."""
    image_names = _list_image_names(document, file)
    size = parse_image_size(document.get("imageHeight"), document.get("imageWidth"))
    annotation = ParsedAnnotation(image_names, size)
    for flag_name, is_enabled in (document.get("flags") or {}).items():
        tag = parse_label(flag_name)
        if is_enabled and tag:
            annotation.tags.append(tag)

    line_width = _MASK_LINE_WIDTH if source.kind == "masks" else source.compute_scribble_width(size)
    for z_order, shape in enumerate(document["shapes"]):
        label = parse_label(shape["label"])
        points = parse_points(shape["points"])
        match shape.get("shape_type") or "polygon":
            case "polygon" | "quadrilateral":
                annotation.add_shape(label, make_polygon([points], includes_outline=True), z_order)
            case "rectangle" | "oriented_rectangle" | "rotation":
                annotation.add_box(label, compute_bounding_box(points))
            case "circle" if len(points) == 2:
                center, perimeter_point = points
                radius = dist(center, perimeter_point)
                vertices = make_ellipse_points(center[0], center[1], radius, radius)
                annotation.add_shape(label, make_polygon([vertices], includes_outline=True), z_order)
            case "line" | "linestrip":
                annotation.add_shape(label, make_polyline(points, line_width), z_order)
            case "point" | "points":
                for point in points:
                    annotation.add_shape(label, make_polyline(point, line_width), z_order)
            case "mask":
                annotation.add_shape(label, _decode_mask_shape(shape["mask"], points, size), z_order)
            case shape_type:
                source.add_warning("skipped shapes of an unsupported type", f"{str(shape_type)[:40]} in {file.name}")
                annotation.add_ignore_box(points)
    return [annotation]


def read_class_ids(files: Sequence[SourceFile], source: AnnotationSource) -> None:
    """Declare on `source` the ids in a class list such as `labels.txt`, which labelme's converter would assign."""
    if source.kind != "tags":
        for file in find_class_list_files(files).values():
            source.declare_class_ids(read_class_list(file).names_by_id)


def _list_image_names(document: Any, file: SourceFile) -> list[str]:
    """Return the candidate names of the annotated image, in order of preference.

    labelme pairs an image and its JSON file by stem. If the stem of `imagePath` differs, both files were probably
    renamed, so the JSON file's stem takes precedence.
    """
    name_from_stem = file.directory + file.stem
    if not document.get("imagePath"):
        return [name_from_stem]
    image_path = file.resolve_image_path(document["imagePath"])
    image_stem = split_suffix(image_path.rpartition("/")[2])[0]
    if image_stem == file.stem:
        return [image_path, name_from_stem]
    return [name_from_stem, image_path]


def _decode_mask_shape(encoded_png: str, corners: Array, image_size: Size | None) -> RunLengthMask:
    """Decode the base64 PNG of a mask shape, positioned by the (N, 2) `corners` of its bounding box."""
    raster = open_raster_bytes(base64.b64decode(encoded_png))
    max_pixels = MAX_LABEL_PIXELS
    if image_size is not None:
        max_pixels = min(max_pixels, _MAX_MASK_TO_IMAGE_AREA_RATIO * prod(image_size))
    if prod(raster.shape) > max_pixels:
        raise ValueError(f"a mask shape of {format_image_size(raster.shape)} pixels is far larger than the image")
    left, top = map(round, corners.min(axis=0).tolist())
    return RunLengthMask.from_bitmap(decode_binary_mask(raster), (left, top))


def write_dataset(context: ExportContext) -> list[str]:
    """Write a JSON file per image, with one shape per connected component, and `labels.txt`."""

    def export_image(image: FileImage, mask: Mask) -> None:
        if context.copy_images:
            image_path = context.copy_image(image, "").rpartition("/")[2]
        else:
            image_path = _make_original_image_path(image, context)
        shapes = []
        for class_bitmap in context.split_by_class(mask):
            label = context.get_label(class_bitmap.class_id)
            for geometry in map(_make_geometry, context.split_into_objects(image, class_bitmap)):
                shapes.append({"label": label, "group_id": None, "description": "", "flags": {}, **geometry})
        height, width = image.shape
        document: dict[str, Any] = {
            "version": "5.4.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image_path,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        context.write_text(f"{context.get_stem(image)}.json", serialize_json(document))

    context.process_images(export_image)
    context.write_lines("labels.txt", (IGNORE_CLASS_NAME, *context.classes.names))
    return ["Open the directory in labelme 5.4 or later, with --labels labels.txt."]


def _make_original_image_path(image: FileImage, context: ExportContext) -> str:
    """Return the path of the original `image`, relative to its exported JSON file if possible."""
    json_directory = (context.output_directory / image.name).parent
    try:
        return os.path.relpath(image.path, json_directory)
    except ValueError:
        # On Windows there is no relative path to another drive.
        return str(image.path)


def _make_geometry(component: ClassBitmap) -> dict[str, Any]:
    """Return the `shape_type`, `points` and `mask` of the shape for a connected `component`.

    It becomes a polygon, which users can edit, if that rasterizes to exactly the same pixels. Any other component,
    such as one with holes, becomes a mask shape.
    """
    _, left, top, bitmap = component
    ring = _trace_lossless_polygon(bitmap)
    if ring is not None:
        return {"shape_type": "polygon", "points": (ring + np.array([left, top])).tolist(), "mask": None}
    height, width = bitmap.shape
    corners = [[left, top], [left + width - 1, top + height - 1]]
    return {"shape_type": "mask", "points": corners, "mask": _encode_base64_png(bitmap)}


def _trace_lossless_polygon(component: Array) -> Array | None:
    """Return the (N, 2) contour of an (H, W) bool `component`, or None unless filling it reproduces the component."""
    import cv2

    contours, _ = cv2.findContours(component.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) != 1:
        return None
    ring: Array = contours[0][:, 0]
    polygon = make_polygon([ring], includes_outline=True)
    height, width = component.shape
    if isinstance(polygon, InvalidGeometry) or not np.array_equal(polygon.rasterize((0, 0, width, height)), component):
        return None
    return ring


def _encode_base64_png(bitmap: Array) -> str:
    """Encode an (H, W) bool `bitmap` as a base64 PNG with the values 0 and 1."""
    buffer = BytesIO()
    Image.fromarray(bitmap.astype(np.uint8)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
