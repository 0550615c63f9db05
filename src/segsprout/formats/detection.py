"""Detection of an annotation source's format from its content, and dispatch to the reader of that format.

Readers import their parsing libraries lazily, so that reading a directory of mask images loads none of them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import SEEK_END
from pathlib import Path
from typing import Any

import numpy as np

from segsprout.formats.class_lists import CLASS_LIST_FILENAMES
from segsprout.formats.class_names import Label, parse_label
from segsprout.formats.geometry.rasterization import ParsedAnnotation
from segsprout.formats.geometry.shapes import compute_bounding_box
from segsprout.formats.image_matching import split_directory
from segsprout.formats.maps.georeferencing import get_image_file
from segsprout.formats.maps.layers import is_geojson
from segsprout.formats.maps.polygons import add_layers
from segsprout.formats.maps.vector_files import (
    VECTOR_SUFFIXES,
    list_companion_files,
    parse_geojson_layer,
    read_vector_files,
)
from segsprout.formats.masks.discovery import VOC_MASK_DIRECTORY, find_mask_files, read_mask_files, read_named_masks
from segsprout.formats.source import AnnotationSource, LabelKind, ReadContext
from segsprout.formats.source_files import SourceFile, list_source_files, wrap_parse_errors
from segsprout.formats.tables.readers import TABLE_SUFFIXES, make_table_from_records
from segsprout.formats.tags.directories import read_directory_tags, read_metadata_tables
from segsprout.formats.tags.table_parser import read_best_tag_table, read_tag_table
from segsprout.formats.tools import coco, cvat, label_studio, labelme, labelme_xml, voc, yolo
from segsprout.imaging.discovery import IMAGE_SUFFIXES
from segsprout.imaging.sources import ImageSource

# Each reader module defines FORMAT_NAME, matches_format() and read_annotations(). The first match is used.
_READERS_BY_SUFFIX = {".json": (coco, labelme, label_studio), ".xml": (cvat, labelme_xml, voc)}
_YAML_SUFFIXES = (".yaml", ".yml")
_NON_DOCUMENT_SUFFIXES = {*IMAGE_SUFFIXES, *TABLE_SUFFIXES, *_YAML_SUFFIXES, ".xmp"}
_DOCUMENT_START_PATTERN = re.compile(rb"[\xef\xbb\xbf\xff\xfe\0\s]*([\[{<])")
"""The opening bracket of JSON or XML, after any byte-order mark and whitespace, in UTF-8 or UTF-16."""
_DETECTION_BYTES = 4096


def read_source(kind: LabelKind, label_input: Path | Mapping[str, Any], context: ReadContext) -> AnnotationSource:
    """Read one input: a file, a directory, a zip archive, or in-memory annotations by image name.

    Raises SegsproutError if the input yields no annotation, unless it is an empty mapping.
    """
    if isinstance(label_input, Path):
        directory = label_input if label_input.is_dir() else label_input.parent
        source = AnnotationSource(kind, str(label_input), context, split_directory(directory.absolute().as_posix()))
        _read_path(label_input, source)
    else:
        source = AnnotationSource(kind, kind.capitalize(), context)
        _read_mapping(label_input, source)
        if not label_input:
            return source
    if source.unmatched_names:
        source.add_warning("skipped labels that match no image", *source.unmatched_names)
    if not (source.masks or source.shape_annotations or source.tags):
        raise source.make_error(_explain_empty_source(source))
    return source


def _explain_empty_source(source: AnnotationSource) -> str:
    """Build the error message for a source that yielded no annotation, from its notes and warnings."""
    prefix = f"{source.display_name}: "
    notes = [message.removeprefix(prefix) for message in source.format_messages(warnings=False)]
    notes = [note[:1].upper() + note[1:] for note in notes]
    warnings = [message.removeprefix(prefix).removesuffix(".") for message in source.format_messages(warnings=True)]
    if source.unmatched_names and len(warnings) == 1 and not notes:
        image_name = next(iter(source.context.image_matcher.images))
        return (
            f"no label matches an image. For example, the labels refer to {source.unmatched_names[0]}, and one image "
            f"is named {image_name}. Check both paths, and "
            "give each label the name and the subdirectory of its image."
        )
    if source.format_names:
        summary = f"it was read as {' and '.join(source.format_names)}, and has no {source.kind} for these images"
        if warnings:
            summary += f": {'; '.join(warnings)}"
        return " ".join([f"{summary}.", *notes])
    if source.kind == "tags":
        return (
            "it contains no tags. Pass a table, one directory per class, images with keywords, or the export of an "
            "annotation tool."
        )
    return (
        "it contains no labels in a supported format. Pass mask images that are separate from the images themselves, "
        "an export in VOC, CVAT, COCO, labelme, LabelMe, Label Studio, YOLO or Roboflow format, or polygons as "
        "GeoJSON, GeoPackage or a shapefile."
    )


def _read_path(path: Path, source: AnnotationSource) -> None:
    """Read a file, a directory or a zip archive into `source`."""
    files = list_source_files(path)
    is_single_file = len(files) == 1 and files[0].path == path and files[0].member is None
    if is_single_file:
        _read_single_file(files[0], source)
    else:
        _read_files(files, source)


def _read_single_file(file: SourceFile, source: AnnotationSource) -> None:
    """Read a file that the user passed directly. Its extension may be missing or wrong."""
    if file.suffix in _YAML_SUFFIXES:
        yolo.read_dataset(list_source_files(file.path.parent), source, file)
        return
    if file.suffix in VECTOR_SUFFIXES:
        read_vector_files([file, *list_companion_files(file)], source)
        return
    document_suffix = _detect_document_suffix(file)
    if source.kind == "tags" and document_suffix is None and file.suffix not in (*IMAGE_SUFFIXES, ".xmp"):
        read_tag_table(file, source)
    elif source.kind != "tags" and file.suffix in TABLE_SUFFIXES:
        raise source.make_error(
            "masks and scribbles are not read from tables, and that includes tables of run-length masks. Convert "
            "those to mask images or to COCO JSON. A table that lists the classes of each image is for --tags."
        )
    else:
        _read_files([file], source, document_suffix)


def _read_files(files: Sequence[SourceFile], source: AnnotationSource, document_suffix: str | None = None) -> None:
    """Try the readers for the kind of `source` in order of priority. `document_suffix` is as in `_read_documents`."""
    if source.kind == "tags":
        has_annotation_files = (
            read_metadata_tables(files, source)
            or voc.read_image_set_tags(files, source)
            or _read_documents(files, source, document_suffix)
            or yolo.read_dataset(files, source)
        )
        if not has_annotation_files:
            read_directory_tags(files, source)
    else:
        has_annotation_files = _read_documents(files, source, document_suffix) or yolo.read_dataset(files, source)
        # A GIS dataset often ships its masks together with their polygons, or with an index of its tiles.
        if has_annotation_files or _has_named_masks(files, source) or not read_vector_files(files, source):
            _read_mask_images(files, source, has_annotation_files)


def _has_named_masks(files: Sequence[SourceFile], source: AnnotationSource) -> bool:
    """Return whether `files` has both possible vector files and a mask that is named after an image."""
    if not any(file.suffix in (*VECTOR_SUFFIXES, ".json") for file in files):
        return False
    for file in find_mask_files(files, source):
        match = source.find_image(file.directory + file.stem)
        if match is not None and not _is_copy_of_image(file, match.image):
            return True
    return False


def _is_copy_of_image(file: SourceFile, image: ImageSource) -> bool:
    """Return whether `file` has the size and the first bytes of the file of `image`."""
    image_file = get_image_file(image)
    if image_file is None:
        return False
    with wrap_parse_errors(file, "a mask"), file.open() as stream, image_file.open() as image_stream:
        has_same_start = stream.read(_DETECTION_BYTES) == image_stream.read(_DETECTION_BYTES)
        return has_same_start and stream.seek(0, SEEK_END) == image_stream.seek(0, SEEK_END)


def _read_mask_images(files: Sequence[SourceFile], source: AnnotationSource, has_annotation_files: bool) -> None:
    """Read the mask images among `files`, unless the annotation files already provided pixel annotations.

    The masks of a Pascal VOC dataset are always read. A mask replaces the shapes and boxes of its image.
    """
    annotations = source.shape_annotations
    has_pixel_labels = bool(source.masks) or any(annotation.shapes is not None for annotation in annotations.values())
    is_voc_dataset = any(VOC_MASK_DIRECTORY in file.directory_names for file in files)
    if has_pixel_labels and not is_voc_dataset:
        return
    # Next to annotation files, an image that is not marked as a mask is a copy of a dataset image.
    mask_files = find_mask_files(files, source, marked_only=has_annotation_files)
    if not mask_files:
        return
    box_labels = {label for annotation in annotations.values() for label, _ in annotation.boxes}
    read_mask_files(mask_files, files, source)
    for image_name in source.masks:
        annotations.pop(image_name, None)
    if is_voc_dataset:
        voc.reconcile_box_and_mask_classes(source, box_labels)


def _detect_document_suffix(file: SourceFile) -> str | None:
    """Return ".json" or ".xml" according to the first character of `file`, or else its extension; None for neither."""
    if file.suffix in _NON_DOCUMENT_SUFFIXES:
        return None
    with wrap_parse_errors(file, "labels"), file.open() as stream:
        document_start = _DOCUMENT_START_PATTERN.match(stream.read(_DETECTION_BYTES))
    if document_start:
        return ".xml" if document_start[1] == b"<" else ".json"
    return file.suffix if file.suffix in _READERS_BY_SUFFIX else None


def _read_documents(files: Sequence[SourceFile], source: AnnotationSource, document_suffix: str | None) -> bool:
    """Read every JSON and XML file that is in a supported format, and return whether there was one.

    `document_suffix` is the detected type of a file that the user passed directly, and overrides its extension.
    """
    annotations: list[ParsedAnnotation] = []
    files_by_basename: dict[str, list[SourceFile]] = defaultdict(list)
    for file in files:
        files_by_basename[file.basename.casefold()].append(file)
    for file in files:
        suffix = document_suffix or file.suffix
        is_class_list = document_suffix is None and file.basename.lower() in CLASS_LIST_FILENAMES
        if suffix not in _READERS_BY_SUFFIX or is_class_list:
            continue
        document = file.read_json() if suffix == ".json" else file.read_xml()
        reader = next((reader for reader in _READERS_BY_SUFFIX[suffix] if reader.matches_format(document)), None)
        if reader is not None:
            source.add_format(reader.FORMAT_NAME)
            with wrap_parse_errors(file, reader.FORMAT_NAME):
                annotations += reader.read_annotations(document, file, source, files_by_basename)
        elif document_suffix == ".json" and is_geojson(document):
            add_layers([parse_geojson_layer(document, file)], source)
        elif suffix == ".xml" and source.kind != "tags":
            source.declare_classes(label_studio.parse_config_labels(document))
        elif document_suffix == ".json" and source.kind == "tags":
            _read_json_tags(document, file, source)
    if labelme.FORMAT_NAME in source.format_names:
        labelme.read_class_ids(files, source)
    source.add_annotations(annotations)
    return bool(source.format_names)


def _read_json_tags(document: Any, file: SourceFile, source: AnnotationSource) -> None:
    """Read tags from generic JSON: a list of records, or an object that maps image names to tags."""
    with wrap_parse_errors(file, "tags"):
        if isinstance(document, dict):
            document = [{"image": name, "tags": tags} for name, tags in document.items()]
        read_best_tag_table([make_table_from_records(document)], file, source)


def _read_mapping(entries_by_name: Mapping[str, Any], source: AnnotationSource) -> None:
    """Read annotations from the Python API: for each image name, a mask, a list of tags or a list of boxes."""
    if source.kind in ("masks", "scribbles"):
        read_named_masks(entries_by_name, source)
        return
    source.add_format("a list")
    matches = source.match_images([[name] for name in entries_by_name])
    for match, (name, entries) in zip(matches, entries_by_name.items(), strict=True):
        if match is None:
            continue
        if source.kind == "tags":
            with wrap_parse_errors(f"The tags of {name}", "a list of class names or ids"):
                source.add_tags(match.image, set(map(_parse_name_or_id, entries)) - {None})
        else:
            annotation = ParsedAnnotation([name], match.image.shape)
            with wrap_parse_errors(f"The boxes of {name}", "a list of (class, left, top, right, bottom)"):
                for label, left, top, right, bottom in entries:
                    annotation.add_box(_parse_name_or_id(label), compute_bounding_box([left, top, right, bottom]))
            source.add_matched_annotations([(match.image, annotation)])


def _parse_name_or_id(value: object) -> Label:
    return int(value) if isinstance(value, int | np.integer) else parse_label(value)
