"""COCO detection JSON: polygons, compressed and uncompressed RLE masks, and bounding boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.text import format_image_size
from segsprout.formats.class_names import parse_label
from segsprout.formats.export_context import ClassBitmap, ExportContext, format_ignore_hints, serialize_json
from segsprout.formats.geometry.rasterization import ParsedAnnotation, parse_image_size
from segsprout.formats.geometry.rle import compute_column_run_lengths, decode_coco_counts
from segsprout.formats.geometry.shapes import InvalidGeometry, RunLengthMask, compute_rotated_box_bounds, make_polygon
from segsprout.formats.source import AnnotationSource
from segsprout.formats.source_files import SourceFile
from segsprout.formats.subsets import split_by_subset
from segsprout.formats.tools.cvat import format_import_hint
from segsprout.imaging.sources import FileImage

FORMAT_NAME = "COCO"
_BACKGROUND_IMAGE_KEY = "background_only"
"""Our addition to an entry of `images`. COCO itself cannot tell an image without objects from an unannotated one."""
_IGNORED_PIXELS_KEY = "ignored_pixels"
"""Our addition to an entry of `images`: the RLE of the unlabeled pixels. A category would be a class to a trainer."""


def matches_format(document: Any) -> bool:
    """Return whether a parsed JSON value is a COCO file, other than one of captions."""
    if not isinstance(document, dict) or "images" not in document:
        return False
    if "annotations" not in document and "categories" not in document:
        return False
    records = document.get("annotations")
    first_record = records[0] if isinstance(records, list) and records else None
    return not (isinstance(first_record, dict) and "caption" in first_record)


def read_annotations(
    document: Any, file: SourceFile, source: AnnotationSource, files_by_basename: Mapping[str, Sequence[SourceFile]]
) -> list[ParsedAnnotation]:
    """Return the annotation of every listed image, and declare the categories on `source`.

    Category ids serve only as keys within the file; they do not become class ids.
    """
    categories = _index_by_id(document["categories"], "category")
    labels_by_id = {category_id: parse_label(category["name"]) for category_id, category in categories.items()}
    annotations_by_id = {}
    for image_id, image in _index_by_id(document["images"], "image").items():
        image_name = file.resolve_image_path(image["file_name"])
        size = parse_image_size(image.get("height"), image.get("width"))
        is_background = image.get(_BACKGROUND_IMAGE_KEY) is True
        annotations_by_id[image_id] = ParsedAnnotation([image_name], size, is_completed=is_background)
        if _IGNORED_PIXELS_KEY in image:
            _add_record(annotations_by_id[image_id], {"segmentation": image[_IGNORED_PIXELS_KEY]}, label=None)

    used_category_ids = set()
    for record in document.get("annotations", ()):
        if "segments_info" in record:
            raise ValueError("it is in the panoptic format; convert it to the detection format")
        image_id = _normalize_id(record["image_id"])
        category_id = _normalize_id(record["category_id"])
        if category_id not in labels_by_id:
            raise ValueError(f"annotation {record.get('id')} has category_id {category_id}, which is not in categories")
        if image_id not in annotations_by_id:
            source.add_warning("skipped annotations whose image_id is not in the file's images", image_id)
            continue
        used_category_ids.add(category_id)
        try:
            _add_record(annotations_by_id[image_id], record, labels_by_id[category_id])
        except (ValueError, TypeError) as error:
            raise ValueError(f"in annotation {record.get('id')}, {error}") from error

    class_category_ids = _select_class_categories(categories, used_category_ids)
    if source.kind != "tags":
        source.declare_classes(labels_by_id[category_id] for category_id in class_category_ids)
    return list(annotations_by_id.values())


def _normalize_id(value: object) -> str:
    """Return one key for the spellings of an id, such as 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def _index_by_id(entries: Sequence[Any], entry_type: str) -> dict[str, Any]:
    """Return `entries` by normalized id. Raises ValueError if different entries have the same id."""
    entries_by_id: dict[str, Any] = {}
    for entry in entries:
        first_entry = entries_by_id.setdefault(_normalize_id(entry["id"]), entry)
        if first_entry != entry:
            raise ValueError(f"the {entry_type} id {entry['id']} is used twice")
    return entries_by_id


def _select_class_categories(categories: Mapping[str, Any], used_category_ids: set[str]) -> list[str]:
    """Return the ids of the categories that are classes, in numeric order.

    An unused category that is the supercategory of others is not a class: Roboflow lists the project that way.
    """
    supercategories = {category.get("supercategory") for category in categories.values()}
    category_ids = []
    for category_id, category in categories.items():
        is_parent = category["name"] in supercategories and category.get("supercategory") != category["name"]
        if category_id in used_category_ids or not is_parent:
            category_ids.append(category_id)
    return sorted(category_ids, key=lambda category_id: (len(category_id), category_id))


def _add_record(annotation: ParsedAnnotation, record: Any, label: str | None) -> None:
    """Add the segmentation of one entry of `annotations` or, if it has none, its bounding box."""
    segmentation = record.get("segmentation")
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if isinstance(counts, str):
            counts = decode_coco_counts(counts.encode())
        mask = RunLengthMask.from_counts(counts, segmentation["size"], column_major=True)
        if annotation.shapes and mask.shape != annotation.size:
            raise ValueError(f"the mask size {format_image_size(mask.shape)} differs from the image's other shapes")
        annotation.size = mask.shape
        annotation.add_shape(label, mask)
    elif segmentation and any(segmentation):
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        annotation.add_shape(label, make_polygon(rings))
    elif record.get("bbox"):
        left, top, width, height = map(float, record["bbox"])
        # CVAT writes the unrotated box, and its angle as an attribute.
        attributes = record.get("attributes")
        degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
        annotation.add_box(label, compute_rotated_box_bounds((left, top, left + width, top + height), degrees))
    else:
        annotation.add_shape(label, InvalidGeometry.EMPTY)


def write_dataset(context: ExportContext) -> list[str]:
    """Write one compressed RLE annotation per connected component. A category id is the class id plus 1."""
    ignored_count = sum(_write_subset(part, subset) for subset, part in split_by_subset(context).items())
    ignore_hints = format_ignore_hints(ignored_count)
    return ["A category's id is its class id plus 1.", format_import_hint("COCO 1.0"), *ignore_hints]


def _write_subset(context: ExportContext, subset: str) -> int:
    """Write the images and the annotation file of `subset`. Returns the number of masks with ignored pixels."""
    background_id = context.classes.background_id

    def export_image(image: FileImage, mask: Mask) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the entry of `images` and the entries of `annotations`, without their ids."""
        records = [_make_record(component, image.shape) for component in context.iter_objects(image, mask)]
        height, width = image.shape
        entry = {"file_name": context.copy_image(image, f"images/{subset}/"), "width": width, "height": height}
        if not records and background_id is not None and (mask == background_id).any():
            entry[_BACKGROUND_IMAGE_KEY] = True
        is_ignored = mask == context.classes.ignore_index
        if is_ignored.any():
            entry[_IGNORED_PIXELS_KEY] = _encode_rle(is_ignored, (0, 0), image.shape)
        return entry, records

    categories = [
        {"id": category_id, "name": name, "supercategory": ""}
        for category_id, name in enumerate(context.classes.names, start=1)
    ]
    image_entries = []
    annotation_id = 0
    # Annotations are streamed to the file, so that memory does not grow with their number.
    with context.open_text_file(context.single_file_name or f"annotations/instances_{subset}.json") as file:
        file.write(f'{{"info":{{}},"licenses":[],"categories":{serialize_json(categories)},\n"annotations":[')
        for image_id, (entry, records) in enumerate(context.map_images(export_image), start=1):
            image_entries.append({"id": image_id, **entry})
            for record in records:
                annotation_id += 1
                separator = "\n" if annotation_id == 1 else ",\n"
                file.write(separator + serialize_json({"id": annotation_id, "image_id": image_id, **record}))
        file.write(f'],\n"images":{serialize_json(image_entries)}}}\n')
    return sum(_IGNORED_PIXELS_KEY in entry for entry in image_entries)


def _encode_rle(bitmap: Array, origin: tuple[int, int], image_shape: tuple[int, int]) -> dict[str, Any]:
    """Return the compressed RLE of an image whose foreground is the bool `bitmap` at (x, y) `origin`."""
    from pycocotools import mask as coco_mask

    counts = compute_column_run_lengths(bitmap, origin, image_shape)
    rle = coco_mask.frPyObjects({"size": list(image_shape), "counts": counts.tolist()}, *image_shape)
    return {"size": list(image_shape), "counts": rle["counts"].decode()}


def _make_record(component: ClassBitmap, image_shape: tuple[int, int]) -> dict[str, Any]:
    """Return the entry of `annotations` for one object, without its `id` and `image_id`."""
    height, width = component.bitmap.shape
    return {
        "category_id": component.class_id + 1,
        "segmentation": _encode_rle(component.bitmap, (component.left, component.top), image_shape),
        "area": int(np.count_nonzero(component.bitmap)),
        "bbox": [component.left, component.top, width, height],
        "iscrowd": 0,
    }
