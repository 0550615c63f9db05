"""Ultralytics YOLO: polygons and boxes in one text file per image, and semantic masks.

A YAML config names the classes and, for semantic masks, their directory. `yolo_rows` parses the text files.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import BACKGROUND, is_background
from segsprout.core.errors import SegsproutError
from segsprout.formats.alignment import Size
from segsprout.formats.class_lists import (
    CLASS_LIST_FILENAMES,
    ClassList,
    find_class_list_files,
    parse_class_list_document,
    read_class_list,
)
from segsprout.formats.class_names import Label, is_number
from segsprout.formats.export_context import ClassBitmap, ExportContext, format_ignore_hints
from segsprout.formats.geometry.contours import extract_keyhole_polygons
from segsprout.formats.geometry.rasterization import ParsedAnnotation
from segsprout.formats.geometry.shapes import compute_bounding_box, make_polygon
from segsprout.formats.masks.discovery import read_mask_files
from segsprout.formats.source import AnnotationSource
from segsprout.formats.source_files import MAX_CLASS_LIST_BYTES, SourceFile, wrap_parse_errors
from segsprout.formats.subsets import TRAINING_SUBSET, VALIDATION_SUBSET
from segsprout.formats.tools.yolo_rows import LabelRow, detect_track_ids, parse_rows
from segsprout.imaging.discovery import IMAGE_SUFFIXES
from segsprout.imaging.raster import compute_oriented_shape
from segsprout.imaging.sources import FileImage

FORMAT_NAME = "YOLO"

_LABEL_LINE_START = re.compile(r"^\s*\d+(\.0)?([ \t]+[-+\d.e]+){4}", re.MULTILINE)
_MAX_PROBED_FILES = 50
_PROBE_BYTES = 400
_DEFAULT_MASK_DIRECTORY = "masks"
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_BACKGROUND_KEY = "mask_background"
"""Our addition to the config of a polygon export: the `id` and `name` that the background has in the run's masks."""
_IGNORE_SUFFIX = ".ignore"
"""Our addition beside a label file, in the same syntax: the polygons of the unlabeled pixels."""
_IMAGES_DIRECTORY_PATTERN = re.compile(r"(?<![^/])images(?=/)")
_VERTEX_OFFSET_PIXELS = 0.02
"""Added to polygon vertices on reading. YOLO trainers also fill the outline of a polygon, so a pixel whose center
almost touches it is inside."""

# On export, a component of a predicted mask is removed if its area is below both limits.
_MIN_COMPONENT_PIXELS = 64
_MIN_PERCENT_OF_LARGEST_COMPONENT = 1
_SUBPIXEL_DIGITS = 3


def read_dataset(files: Sequence[SourceFile], source: AnnotationSource, config_file: SourceFile | None = None) -> bool:
    """Add the YOLO annotations among `files` to `source`, and return whether `files` are in that format.

    `config_file` is the YAML config if the user specified it; otherwise it is searched for among `files`.
    """
    yaml_files = [config_file] if config_file else [file for file in files if file.suffix in (".yaml", ".yml")]
    config_file, config = _find_config(yaml_files)
    label_files = _find_label_files(files)
    probed_files = label_files if config_file else label_files[:_MAX_PROBED_FILES]
    has_label_rows = any(map(_has_label_line, probed_files))
    is_semantic = config_file is not None and source.kind != "tags" and _is_semantic(config, files, has_label_rows)
    if not (is_semantic or has_label_rows or _BACKGROUND_KEY in config):
        return False

    class_list = None
    if config_file:
        with wrap_parse_errors(config_file, "a YOLO dataset"):
            class_list = parse_class_list_document(config, str(config_file))
            if is_semantic:
                _read_semantic_masks(files, source, config, class_list)
                return True
            names_by_id = class_list.names_by_id
            if background := config.get(_BACKGROUND_KEY):
                names_by_id = _insert_class(names_by_id, int(background["id"]), background["name"])
            source.declare_class_ids(names_by_id)
    elif class_list_files := list(find_class_list_files(files).values()):
        class_list = read_class_list(class_list_files[0])
        source.declare_class_ids(class_list.names_by_id)
    ignore_files = {file.directory + file.stem: file for file in files if file.suffix == _IGNORE_SUFFIX}
    _read_label_files(label_files, ignore_files, source, class_list, has_keypoints="kpt_shape" in config)
    return True


def _find_config(yaml_files: Sequence[SourceFile]) -> tuple[SourceFile | None, dict[str, Any]]:
    """Return the least deeply nested of `yaml_files` that has the key `names`, and its content; else (None, {})."""
    candidates = [
        file for file in yaml_files[:_MAX_PROBED_FILES] if "names" in _read_ascii_prefix(file, MAX_CLASS_LIST_BYTES)
    ]
    for file in sorted(candidates, key=lambda file: file.name.count("/")):
        config = file.read_yaml()
        if isinstance(config, dict) and "names" in config:
            return file, {key: value for key, value in config.items() if key == "names" or value not in _YAML_NULLS}
    return None, {}


def _find_label_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the text files other than class lists and image sets; only those below `labels/` if there are any."""
    text_files = [
        file
        for file in files
        if file.suffix == ".txt"
        and file.basename.lower() not in CLASS_LIST_FILENAMES
        and "imagesets" not in file.directory_names
    ]
    return [file for file in text_files if "labels" in file.directory_names] or text_files


def _has_label_line(file: SourceFile) -> bool:
    return _LABEL_LINE_START.search(_read_ascii_prefix(file, _PROBE_BYTES)) is not None


def _read_ascii_prefix(file: SourceFile, byte_count: int) -> str:
    """Return the ASCII characters in the first `byte_count` bytes, which identify a file in any encoding."""
    with wrap_parse_errors(file, "text"), file.open() as stream:
        return stream.read(byte_count).decode("ascii", "ignore").replace("\0", "")


def _is_semantic(config: Mapping[str, Any], files: Sequence[SourceFile], has_label_rows: bool) -> bool:
    """Return whether the labels of a dataset are its semantic masks, whose directory the config need not name."""
    if "masks_dir" in config:
        return True
    return ("label_mapping" in config or not has_label_rows) and bool(_find_mask_files(files, _DEFAULT_MASK_DIRECTORY))


def _find_mask_files(files: Sequence[SourceFile], mask_directory: str) -> list[SourceFile]:
    directory_name = posixpath.basename(posixpath.normpath(mask_directory)).lower()
    return [file for file in files if file.suffix in IMAGE_SUFFIXES and directory_name in file.directory_names]


def _insert_class(names_by_id: Mapping[int, str], new_id: int, new_name: str) -> dict[int, str]:
    """Return `names_by_id` with `new_name` at `new_id`, and with the classes from that id on shifted up by one."""
    shifted = {class_id + (class_id >= new_id): name for class_id, name in names_by_id.items()}
    return dict(sorted({**shifted, new_id: new_name}.items()))


def _read_semantic_masks(
    files: Sequence[SourceFile], source: AnnotationSource, config: Any, class_list: ClassList
) -> None:
    """Add the masks below the config's `masks_dir` to `source`, applying its `label_mapping` if it has one."""
    names = list(class_list.names_by_id.values())
    if len(class_list.names_by_value) == len(names) == 1 and not is_background(names[0]):
        # Ultralytics treats a single class as binary segmentation.
        class_list = ClassList(class_list.origin, {0: BACKGROUND, 1: names[0]})
    source.declare_class_ids(class_list.names_by_id)
    mapped_names = {}
    for mask_value, target in config.get("label_mapping", {}).items():
        # A target that is not a class id, such as "ignore_label", marks ignored pixels.
        mapped_names[int(mask_value)] = class_list.names_by_value.get(int(target)) if is_number(target) else None
    if mapped_names:
        class_list = ClassList(class_list.origin, {**class_list.names_by_value, **mapped_names})

    mask_files = _find_mask_files(files, config.get("masks_dir", _DEFAULT_MASK_DIRECTORY))
    if not mask_files:
        raise source.make_error(
            f"its YAML has masks_dir: {config['masks_dir']}, but there are no masks in a directory of that name."
        )
    source.add_format(FORMAT_NAME)
    read_mask_files(mask_files, files, source, class_list)


def _read_label_files(
    label_files: Sequence[SourceFile],
    ignore_files: Mapping[str, SourceFile],
    source: AnnotationSource,
    class_list: ClassList | None,
    has_keypoints: bool,
) -> None:
    """Add the annotation of each label file that matches an image to `source`. An empty file means background.

    `ignore_files` are keyed by their name without `_IGNORE_SUFFIX`.
    """
    source.add_format(FORMAT_NAME)
    matches = source.match_images(
        [[file.directory + file.stem] for file in label_files], display_names=[file.name for file in label_files]
    )
    matched_files = [(match.image, file) for match, file in zip(matches, label_files, strict=True) if match]
    rows_by_file = []
    for _, file in matched_files:
        with wrap_parse_errors(file, "YOLO labels"):
            rows_by_file.append(parse_rows(file.read_text()))
    with wrap_parse_errors(source.display_name, "YOLO labels"):
        has_track_ids = not has_keypoints and detect_track_ids(rows_by_file)
    if has_track_ids:
        source.add_note("the last two values of a row are a confidence and a track id")

    matched_annotations = []
    for (image, file), rows in zip(matched_files, rows_by_file, strict=True):
        # Normalized coordinates do not reveal which orientation they refer to, so only the option can select it.
        size = image.shape
        if source.context.options.orientation == "stored":
            size = compute_oriented_shape(size, getattr(image, "orientation", 1))
        annotation = ParsedAnnotation([file.name], size, is_completed=True)
        with wrap_parse_errors(file, "YOLO labels"):
            for row in rows:
                _add_points(annotation, _get_label(row, class_list), row.get_points(has_keypoints, has_track_ids), size)
        ignore_file = ignore_files.get(file.directory + file.stem)
        if ignore_file is not None:
            with wrap_parse_errors(ignore_file, "YOLO labels"):
                for row in parse_rows(ignore_file.read_text()):
                    _add_points(annotation, None, row.get_points(has_keypoints=False, has_track_ids=False), size)
        matched_annotations.append((image, annotation))
    source.add_matched_annotations(matched_annotations)


def _get_label(row: LabelRow, class_list: ClassList | None) -> Label:
    """Return the class name of `row`, or its class id if there is no `class_list`."""
    if class_list is None:
        return row.class_id
    if row.class_id not in class_list.names_by_value:
        raise ValueError(f"line {row.line_number} has the class id {row.class_id}, which is not in the class names")
    return class_list.names_by_value[row.class_id]


def _add_points(annotation: ParsedAnnotation, label: Label, normalized_points: Array, size: Size) -> None:
    """Add the box or polygon that `LabelRow.get_points` returned, scaled to an image of (height, width) `size`."""
    points = normalized_points * size[::-1]
    if len(points) == 2:
        center, box_size = points
        annotation.add_box(label, compute_bounding_box([center - box_size / 2, center + box_size / 2]))
    else:
        annotation.add_shape(label, make_polygon([points + _VERTEX_OFFSET_PIXELS]))


def write_dataset(context: ExportContext) -> list[str]:
    """Write one polygon per connected component, and `data.yaml`. To YOLO, the background is not a class."""
    names, background_id = context.classes.names, context.classes.background_id
    ignore_index = context.classes.ignore_index
    object_class_ids = [class_id for class_id in range(len(names)) if class_id != background_id]
    yolo_ids = {class_id: yolo_id for yolo_id, class_id in enumerate(object_class_ids)}
    stems = _make_stems(context)

    def export_image(image: FileImage, mask: Mask) -> tuple[int, bool]:
        """Write one label file. Returns the number of removed components, and whether any pixel is ignored."""
        components = list(context.iter_objects(image, mask))
        removes_specks = image.name in context.predicted_image_names and not context.instance_options.min_area
        kept_components = _remove_small_components(components) if removes_specks else components
        lines = [
            _format_polygon_line(yolo_ids[component.class_id], component, image.shape) for component in kept_components
        ]
        context.write_lines(f"labels/{stems[image.name]}.txt", lines)
        has_ignored_pixels = ignore_index in mask
        if has_ignored_pixels:
            ignored_components = ClassBitmap(ignore_index, 0, 0, mask == ignore_index).iter_components()
            lines = [_format_polygon_line(0, component, image.shape) for component in ignored_components]
            context.write_lines(f"labels/{stems[image.name]}{_IGNORE_SUFFIX}", lines)
        context.copy_image(image, "images/", stems[image.name])
        return len(components) - len(kept_components), has_ignored_pixels

    results = list(context.map_images(export_image))
    total_removed_count = sum(removed_count for removed_count, _ in results)
    messages = format_ignore_hints(sum(has_ignored_pixels for _, has_ignored_pixels in results))
    if total_removed_count:
        messages.append(
            "Small components removed from predicted masks, because a trainer would treat each as an object: "
            f"{total_removed_count:,}."
        )
    extra_config = {}
    if background_id is not None:
        extra_config[_BACKGROUND_KEY] = {"id": background_id, "name": names[background_id]}
    return messages + _write_config(context, [names[class_id] for class_id in object_class_ids], extra_config)


def write_semantic_dataset(context: ExportContext) -> list[str]:
    """Write an 8-bit class id PNG per image, and a `data.yaml` whose `masks_dir` refers to them."""
    context.require_8_bit_masks("A YOLO semantic mask", alternatives="yolo or tiff")
    stems = _make_stems(context)

    def export_image(image: FileImage, mask: Mask) -> None:
        Image.fromarray(mask).save(context.prepare_path(f"{_DEFAULT_MASK_DIRECTORY}/{stems[image.name]}.png"))
        context.copy_image(image, "images/", stems[image.name])

    context.process_images(export_image)
    return _write_config(context, context.classes.names, {"masks_dir": _DEFAULT_MASK_DIRECTORY})


def _make_stems(context: ExportContext) -> dict[str, str]:
    """Return the output stem of each image by name, with every directory `images` renamed to `Images`.

    Ultralytics finds a label by replacing the last `/images/` in the path of its image, so that must be the export's
    own directory. Its comparison is case-sensitive and ours is not, so the export still matches the original images.
    """
    stems = {image.name: _IMAGES_DIRECTORY_PATTERN.sub("Images", context.get_stem(image)) for image in context.images}
    if context.subsets:
        stems = {name: f"{context.subsets[name]}/{stem}" for name, stem in stems.items()}
    for stem, count in Counter(stems.values()).items():
        if count > 1:
            raise SegsproutError(
                f"{count} images would be exported as {stem}. Rename one of the directories images and Images."
            )
    return stems


def _format_polygon_line(class_id: int, component: ClassBitmap, image_shape: tuple[int, int]) -> str:
    """Format the outline of a connected `component` as a label line, with enough decimals to resolve 0.001 pixels."""
    (ring,) = extract_keyhole_polygons(component.bitmap)
    height, width = image_shape
    decimal_count = len(str(max(height, width))) + _SUBPIXEL_DIGITS
    coordinates = ((ring + np.array([component.left, component.top])) / (width, height)).ravel().tolist()
    return f"{class_id} " + " ".join(f"{value:.{decimal_count}f}" for value in coordinates)


def _remove_small_components(components: Sequence[ClassBitmap]) -> list[ClassBitmap]:
    """Return `components` without those that are small both in pixels and relative to the largest of their class."""
    areas = [int(np.count_nonzero(component.bitmap)) for component in components]
    max_areas: dict[int, int] = defaultdict(int)
    for component, area in zip(components, areas, strict=True):
        max_areas[component.class_id] = max(max_areas[component.class_id], area)
    return [
        component
        for component, area in zip(components, areas, strict=True)
        if area >= min(_MIN_COMPONENT_PIXELS, max_areas[component.class_id] / 100 * _MIN_PERCENT_OF_LARGEST_COMPONENT)
    ]


def _write_config(context: ExportContext, class_names: Iterable[str], extra_config: Mapping[str, Any]) -> list[str]:
    """Write `data.yaml`, and return messages about it for the user."""
    import yaml

    directories = {
        key: f"images/{key}" if context.subsets else "images" for key in (TRAINING_SUBSET, VALIDATION_SUBSET)
    }
    config = {**directories, "names": dict(enumerate(class_names)), **extra_config}
    context.write_text("data.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    messages = []
    if not context.subsets:
        messages.append("data.yaml validates on its training images. To hold some out, export with --val-fraction 0.2.")
    if not context.copy_images:
        messages.append(
            "Put the images in images/, under the same relative names as their labels, including any directory "
            "called Images."
        )
    return messages
