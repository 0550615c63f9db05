"""Label Studio: reads its JSON and JSON-MIN exports, and writes tasks with pre-annotations.

A task has one or more images. Each of its annotations has a list of results, and a result's `value` is either a region,
with coordinates in percent of the image size, or an image-level choice.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.errors import SegsproutError
from segsprout.formats.alignment import Size
from segsprout.formats.class_names import parse_label
from segsprout.formats.export_context import ClassBitmap, ExportContext, serialize_json, serialize_xml
from segsprout.formats.geometry.rasterization import ParsedAnnotation, parse_image_size
from segsprout.formats.geometry.shapes import (
    compute_bounding_box,
    make_ellipse_points,
    make_polygon,
    make_polyline,
    make_rectangle_points,
    parse_points,
    rotate_points,
)
from segsprout.formats.source import AnnotationSource
from segsprout.formats.source_files import SourceFile
from segsprout.formats.tools.label_studio_rle import MAX_BRUSH_PIXELS, decode_brush_rle, encode_brush_rle
from segsprout.imaging.discovery import IMAGE_SUFFIXES, split_suffix
from segsprout.imaging.sources import FileImage

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

FORMAT_NAME = "Label Studio"
_JSON_MIN_METADATA_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
_CHOICE_CONTROL_PREFIXES = ("choice", "label", "tag", "class")
_REGION_KEYS = ("rle", "points", "x")
_GEOMETRY_KEYS = (*_REGION_KEYS, "y", "width", "height", "radiusX", "radiusY")
_URL_PREFIX = re.compile(r"[a-z][a-z0-9]+://|/data/")
_UPLOAD_DIRECTORY = re.compile(r"^/data/upload/(\d+/)?")
_RESULT_ID_LENGTH = 10
_SEVERAL_ANNOTATIONS_WARNING = "of several annotations, used the ground truth or else the latest"


class _ImageKey(NamedTuple):
    """Identifies an image in the `data` of a task: its key, and its index in the list under that key, or else 0."""

    data_key: str
    item_index: int


def matches_format(document: Any) -> bool:
    """Return whether a parsed JSON value is a task, a JSON-MIN row, an annotation with its task, or a list of these."""
    entry = document[0] if isinstance(document, list) and document else document
    if not isinstance(entry, dict):
        return False
    return "annotation_id" in entry or isinstance(entry.get("data", entry.get("task")), dict)


def read_annotations(
    document: Any, file: SourceFile, source: AnnotationSource, files_by_basename: Mapping[str, Sequence[SourceFile]]
) -> list[ParsedAnnotation]:
    """Return one annotation for each image that has a submitted annotation.

    Predictions are read only from a file of tasks that were never imported, such as one from `write_dataset`.
    """
    entries = document if isinstance(document, list) else [document]
    tasks = [_convert_to_task(entry) for entry in entries]
    submissions_key = "annotations"
    if all("data" in task and "annotations" not in task for task in tasks):
        submissions_key = "predictions"
        source.add_warning("these tasks were not exported by Label Studio; their predictions are used as labels")

    submissions = []
    for task in tasks:
        images = _find_task_images(task.get("data", task))
        if "data" in task:
            candidates = [entry for entry in task.get(submissions_key, ()) if not entry.get("was_cancelled")]
        else:
            candidates = [{"result": _convert_json_min_results(task)}]
        first_name = next(iter(images.values()))
        if not candidates:
            source.add_note("tasks without a submitted annotation count as unlabelled", first_name)
            continue
        if len(candidates) > 1:
            source.add_warning(_SEVERAL_ANNOTATIONS_WARNING, first_name)
        # `max` returns the first of equal items, so the reversal selects the last.
        results = max(reversed(candidates), key=_get_submission_priority)["result"]
        submissions.append((images, _group_results_by_image(results, images, source)))

    # An image under a data key that no result in the file refers to may be displayed only for comparison.
    annotated_keys = {image_key.data_key for _, results_by_image in submissions for image_key in results_by_image}
    annotations_by_name = {}
    for images, results_by_image in submissions:
        for image_key, image_name in images.items():
            if len(images) > 1 and image_key.data_key not in annotated_keys:
                source.add_note("images that a task displays beside the annotated one count as unlabelled", image_name)
                continue
            if image_name in annotations_by_name:
                source.add_warning(_SEVERAL_ANNOTATIONS_WARNING, image_name)
            annotations_by_name[image_name] = _parse_results(image_name, results_by_image.get(image_key, []), source)
    return list(annotations_by_name.values())


def parse_config_labels(root: "Element") -> list[str | None]:
    """Return the labels of a labeling config in document order; empty if `root` is another kind of XML."""
    if root.tag != "View":
        return []
    return [parse_label(element.get("value")) for element in root.iter("Label")]


def _convert_to_task(entry: Any) -> Any:
    """Convert an annotation that contains its task, as written to cloud storage, to a task. Others are unchanged."""
    if isinstance(entry.get("task"), dict):
        return {**entry["task"], "annotations": [entry]}
    return entry


def _get_submission_priority(submission: Any) -> tuple[bool, str]:
    """Return a sort key that ranks ground truth highest, and then later ISO timestamps."""
    return bool(submission.get("ground_truth")), str(submission.get("updated_at") or "")


def _find_task_images(data: Mapping[str, Any]) -> dict[_ImageKey, str]:
    """Return the paths of the images in the `data` of a task.

    Label Studio displays only URLs, so a plain file name beside one is metadata. If no value has the extension of an
    image, the value of the key `image`, or else the first string, is the only image.
    """
    urls = {}
    for data_key, content in {"image": None, **data}.items():
        for item_index, value in enumerate(content if isinstance(content, list) else [content]):
            if isinstance(value, str) and value:
                urls[_ImageKey(data_key, item_index)] = value
    if not urls:
        raise ValueError("a task has no image name")
    paths = {key: _convert_url_to_path(url) for key, url in urls.items()}
    image_keys = [key for key, path in paths.items() if split_suffix(path)[1] in IMAGE_SUFFIXES]
    selected_keys = [key for key in image_keys if _URL_PREFIX.match(urls[key])] or image_keys or list(paths)[:1]
    if len({paths[key] for key in selected_keys}) == 1:
        selected_keys = selected_keys[:1]
    return {key: paths[key] for key in selected_keys}


def _group_results_by_image(
    results: Sequence[Any], images: Mapping[_ImageKey, str], source: AnnotationSource
) -> dict[_ImageKey, list[Any]]:
    """Assign each result to one of a task's `images`. Raises ValueError if the image of a label is not identified.

    `to_name` is the name of an `<Image>` in the labeling config, which the export lacks. It identifies the image only
    if it equals a data key. Older versions also write that key as `source`.
    """
    if len(images) == 1:
        return {next(iter(images)): list(results)}
    data_keys = list(dict.fromkeys(key.data_key for key in images))
    results_by_image: dict[_ImageKey, list[Any]] = {}
    for result in results:
        stated_keys = (str(result.get("source")).removeprefix("$"), result.get("to_name"))
        data_key = data_keys[0] if len(data_keys) == 1 else next((key for key in stated_keys if key in data_keys), "")
        item_index = result.get("item_index")
        image_key = _ImageKey(data_key, int(item_index or 0))
        lacks_index = item_index is None and _ImageKey(data_key, 1) in images
        value = result.get("value") or {}
        has_tags = "choices" in value or "taxonomy" in value
        if image_key in images and not lacks_index:
            results_by_image.setdefault(image_key, []).append(result)
        elif "original_width" in result or (has_tags and source.kind == "tags"):
            raise ValueError(
                f"the task of {next(iter(images.values()))} has several images, and to_name {result.get('to_name')!r} "
                f"with item_index {item_index} identifies none. In the full JSON export, to_name must be one of the "
                f"data keys ({', '.join(data_keys)})"
            )
    return results_by_image


def _parse_results(image_name: str, results: Sequence[Any], source: AnnotationSource) -> ParsedAnnotation:
    """Return the annotation that the submitted `results` of one image describe."""
    annotation = ParsedAnnotation([image_name])
    try:
        _add_results(annotation, results, source)
    except ValueError as error:
        raise ValueError(f"in the task of {image_name}, {error}") from error
    # A task with choices is a classification task, so its lack of regions does not mean background.
    annotation.is_completed = not annotation.tags
    return annotation


def _convert_url_to_path(url: str) -> str:
    """Return the file path in a local-files, upload or remote URL. A plain path is returned unchanged."""
    if not _URL_PREFIX.match(url):
        return url
    parts = urlsplit(url)
    # A plus sign in a file name is literal, but `parse_qs` would decode it as a space.
    query = parse_qs(parts.query.replace("+", "%2B"), errors="surrogateescape")
    if "d" in query:
        return query["d"][0]
    return _UPLOAD_DIRECTORY.sub("", unquote(parts.path))


def _convert_json_min_results(task: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert a JSON-MIN row, which stores untyped values under the name of each control, to a list of results."""
    results = []
    for control_name, content in task.items():
        if control_name in _JSON_MIN_METADATA_KEYS:
            continue
        if isinstance(content, dict):
            results.append({"value": content})
        elif isinstance(content, str) and control_name.lower().startswith(_CHOICE_CONTROL_PREFIXES):
            results.append({"value": {"choices": [content]}})
        elif isinstance(content, list):
            results += [{**value, "value": value} for value in content if isinstance(value, dict)]
    return results


def _add_results(annotation: ParsedAnnotation, results: Sequence[Any], source: AnnotationSource) -> None:
    """Add the choices in `results` to `annotation` as tags, and the regions as shapes and boxes."""
    region_results = []
    for result in results:
        value = result.get("value") or {}
        label_names = _get_label_names(value)
        if any(key in value for key in _REGION_KEYS):
            region_results.append(result)
        elif label_names and "original_width" in result and source.kind != "tags":
            raise ValueError("a region has an unsupported type, such as a bitmask or a vector; use a brush instead")
        else:
            taxonomy_leaves = [path[-1] for path in value.get("taxonomy", ())]
            labels = map(parse_label, [*label_names, *value.get("choices", ()), *taxonomy_leaves])
            annotation.tags += [label for label in labels if label]

    # With a separate Labels control, each region occurs twice: once with its class, and once without.
    labeled_geometries = {
        _make_geometry_key(result["value"]) for result in region_results if _get_label_names(result["value"])
    }
    for result in region_results:
        value = result["value"]
        label = None
        if label_names := _get_label_names(value):
            label = parse_label(label_names if isinstance(label_names, str) else label_names[0])
        elif _make_geometry_key(value) in labeled_geometries:
            continue
        size = parse_image_size(result["original_height"], result["original_width"])
        if size is None or annotation.size not in (None, size):
            raise ValueError("original_width and original_height are missing or differ between the regions")
        annotation.size = size
        _add_region(annotation, label, value, size, source)


def _get_label_names(value: Mapping[str, Any]) -> Any:
    """Return the first non-empty entry of `value` with a key such as `labels` or `brushlabels`, else ()."""
    return next((names for key, names in value.items() if key.endswith("labels") and names), ())


def _make_geometry_key(value: Mapping[str, Any]) -> str:
    """Return a key that is equal for regions with the same coordinates."""
    return str([value.get(key) for key in _GEOMETRY_KEYS])


def _add_region(
    annotation: ParsedAnnotation, label: str | None, value: Any, size: Size, source: AnnotationSource
) -> None:
    """Add a brush, polygon, ellipse, rectangle or keypoint `value` on an image of (height, width) `size`."""
    height, width = size
    pixels_per_percent = np.array([width, height]) / 100
    degrees = float(value.get("rotation") or 0)

    def parse_pixel_pair(x_key: str, y_key: str) -> Array:
        pair: Array = (parse_points([value[x_key], value[y_key]]) * pixels_per_percent)[0]
        return pair

    if "rle" in value:
        annotation.add_shape(label, decode_brush_rle(value["rle"], size))
    elif "points" in value:
        annotation.add_shape(label, make_polygon([parse_points(value["points"]) * pixels_per_percent]))
    elif "radiusX" in value:
        center = parse_pixel_pair("x", "y")
        vertices = make_ellipse_points(*center, *parse_pixel_pair("radiusX", "radiusY"))
        annotation.add_shape(label, make_polygon([rotate_points(vertices, degrees, pivot=center)]))
    elif "height" in value:
        top_left = parse_pixel_pair("x", "y")
        bottom_right = top_left + parse_pixel_pair("width", "height")
        corners = make_rectangle_points(*top_left, *bottom_right)
        annotation.add_box(label, compute_bounding_box(rotate_points(corners, degrees, pivot=top_left)))
    else:
        annotation.add_shape(label, make_polyline(parse_pixel_pair("x", "y"), source.compute_scribble_width(size)))


def write_dataset(context: ExportContext) -> list[str]:
    """Write one task per image, with a predicted brush region per class, and the matching labeling config."""
    if context.copy_images:
        image_directory = context.output_directory / "images"
    else:
        # An image's name is its path relative to the root directory of the dataset.
        first_image = context.images[0]
        image_directory = first_image.path.parents[first_image.name.count("/")]

    def export_image(image: FileImage, mask: Mask) -> tuple[str, bool]:
        """Return the task as JSON, and whether the mask has ignored pixels."""
        if mask.size > MAX_BRUSH_PIXELS:
            raise SegsproutError(
                f"{image.name} has {mask.size:,} pixels, above the limit of {MAX_BRUSH_PIXELS:,} for a Label Studio "
                "brush. Use --format tiff instead."
            )
        results = [
            _make_brush_result(image, class_bitmap, context.get_label(class_bitmap.class_id))
            for class_bitmap in context.split_by_class(mask)
        ]
        file_name = context.copy_image(image, "images/")
        quoted_path = quote(f"{image_directory.name}/{file_name}", errors="surrogateescape")
        prediction = {"model_version": "segsprout", "result": results}
        task = {"data": {"image": f"/data/local-files/?d={quoted_path}"}, "predictions": [prediction]}
        return serialize_json(task), context.classes.ignore_index in mask

    if context.single_file_name:
        tasks_name = context.single_file_name
        config_name = f"{split_suffix(tasks_name)[0]}.config.xml"
    else:
        tasks_name = "tasks.json"
        config_name = "config.xml"
    needs_ignore_label = False
    with context.open_text_file(tasks_name) as file:
        for index, (task_json, has_ignored_pixels) in enumerate(context.map_images(export_image)):
            file.write("[\n" if index == 0 else ",\n")
            file.write(task_json)
            needs_ignore_label |= has_ignored_pixels
        file.write("\n]\n")
    context.write_text(
        config_name, serialize_xml(_make_labeling_config(context.list_labels(needs_ignore_label), context))
    )
    return [
        "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={image_directory.parent}.",
        f"Create a project with {config_name} as its labelling config, add {image_directory} as a local storage "
        f"without syncing it, and import {tasks_name}.",
    ]


def _make_brush_result(image: FileImage, class_bitmap: ClassBitmap, class_name: str) -> dict[str, Any]:
    """Return the brush result of one class, with an id that depends only on the image name and the class id."""
    digest = hashlib.sha256(ascii((image.name, class_bitmap.class_id)).encode()).hexdigest()
    height, width = image.shape
    return {
        "id": digest[:_RESULT_ID_LENGTH],
        "type": "brushlabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "value": {
            "format": "rle",
            "rle": encode_brush_rle(class_bitmap.pad_to_image(image.shape)),
            "brushlabels": [class_name],
        },
    }


def _make_labeling_config(class_names: Sequence[str], context: ExportContext) -> "Element":
    """Return the `<View>` whose image and brush controls the results of `_make_brush_result` refer to."""
    from xml.etree.ElementTree import Element, SubElement

    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    brush_labels = SubElement(view, "BrushLabels", name="label", toName="image")
    for name, color in zip(class_names, context.list_hex_colors(len(class_names)), strict=True):
        SubElement(brush_labels, "Label", value=name, background=color)
    return view
