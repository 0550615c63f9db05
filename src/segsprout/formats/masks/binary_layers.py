"""Annotations that consist of several binary mask files per image: one *layer* for each class or object.

The supported layouts are `CLASS/IMAGE.png`, `IMAGE/CLASS.png`, `IMAGE_CLASS.png`, `IMAGE_mask_1.png` and
`IMAGE/masks/ANY.png`. Each layer becomes a run-length encoded shape.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from segsprout.formats.class_names import format_truncated_list, is_number, make_name_key, parse_label
from segsprout.formats.geometry.rasterization import ParsedAnnotation
from segsprout.formats.geometry.shapes import RunLengthMask
from segsprout.formats.image_matching import ImageMatch, split_directory
from segsprout.formats.masks.decoding import MaskData, decode_binary_mask, open_mask_raster
from segsprout.formats.masks.histogram import FLAT_COLUMN, TOTAL_COLUMN, MaskHistogram, compute_histogram
from segsprout.formats.masks.label_stacks import split_label_stack
from segsprout.formats.source import AnnotationSource, exceeds_size_limit
from segsprout.formats.source_files import SourceFile
from segsprout.imaging.discovery import MASK_DIRECTORY_NAMES
from segsprout.imaging.sources import ImageSource

_FORMAT_NAME = "binary masks by class or object"
_INSTANCE_MASK_PATTERN = re.compile(r"mask[-_]?\d+$", re.IGNORECASE)
_NAME_SEPARATOR_PATTERN = re.compile("[-_. ]")
_OBJECT_CLASS_ID = 1


class MatchedFile(NamedTuple):
    """A mask file and the image that its name matches."""

    match: ImageMatch
    file: SourceFile


class BinaryLayer(NamedTuple):
    """A binary mask file of `image`. `class_name` is None for an object whose class the path does not name."""

    image: ImageSource
    file: SourceFile
    class_name: str | None


def make_layers_from_matches(
    files_by_image: Mapping[str, Sequence[MatchedFile]], source: AnnotationSource
) -> list[BinaryLayer]:
    """Interpret several files that match the same image as `CLASS/IMAGE.png` or `IMAGE_mask_1.png` layers.

    Raises SegsproutError if an image has several files in one directory that are not numbered as instances.
    """
    has_class_directories = any(
        len({match.directories for match, _ in matched_files}) > 1 for matched_files in files_by_image.values()
    )
    layers = []
    for image_name, matched_files in files_by_image.items():
        file_counts = Counter(
            match.directories for match, file in matched_files if not _INSTANCE_MASK_PATTERN.search(file.stem)
        )
        if max(file_counts.values(), default=0) > 1:
            file_names = format_truncated_list(file.name for _, file in matched_files)
            raise source.make_error(f"{file_names} are all masks of {image_name}. Keep only one.")
        for match, file in matched_files:
            class_name = _find_class_directory(file, image_name) if has_class_directories else None
            layers.append(BinaryLayer(match.image, file, class_name))
    return layers


def read_layers_by_path(mask_files: Sequence[SourceFile], source: AnnotationSource) -> bool:
    """Read files whose names match no image as `IMAGE_CLASS.png`, `IMAGE/masks/ANY.png` or `IMAGE/CLASS.png` layers.

    Returns False, and leaves `source` unchanged, if no file matches an image in these layouts either.
    """
    parsed_paths = [_parse_layer_path(file, source.context.class_names_by_key) for file in mask_files]
    if not any(source.find_image(image_name) for image_name, _ in parsed_paths):
        return False
    source.unmatched_names.clear()
    matches = source.match_images(
        [[image_name] for image_name, _ in parsed_paths], display_names=[file.name for file in mask_files]
    )
    layers = [
        BinaryLayer(match.image, file, class_name)
        for match, file, (_, class_name) in zip(matches, mask_files, parsed_paths, strict=True)
        if match
    ]
    read_layers(layers, source)
    return True


def read_layers(layers: Sequence[BinaryLayer], source: AnnotationSource) -> None:
    """Decode `layers` and add them to `source` as the shapes of their images."""
    source.format_names.clear()
    source.add_format(_FORMAT_NAME)
    layer_slices = [
        (layer._replace(image=image), data)
        for layer in layers
        for image, data in split_label_stack(layer.image, layer.file, source)
    ]
    layers = [layer for layer, _ in layer_slices]
    regions = source.context.executor.map(
        lambda layer_slice: _decode_layer(*layer_slice, layers, source), layer_slices, "Reading masks"
    )
    annotations: dict[str, tuple[ImageSource, ParsedAnnotation]] = {}
    for (image, file, class_name), region in zip(layers, regions, strict=True):
        if image.name not in annotations:
            annotations[image.name] = image, ParsedAnnotation([file.name], region.shape, is_completed=True)
        _, annotation = annotations[image.name]
        if annotation.size != region.shape:
            raise source.make_error(
                f"{annotation.image_names[0]} and {file.name} belong to the same image but differ in size."
            )
        if region.area:
            annotation.add_shape(_OBJECT_CLASS_ID if class_name is None else parse_label(class_name), region)
    source.add_matched_annotations(list(annotations.values()))


def has_unnamed_layers(source: AnnotationSource) -> bool:
    """Return whether `source` consists of layers, and has some whose path names no class."""
    annotations = source.shape_annotations.values()
    return _FORMAT_NAME in source.format_names and any(_OBJECT_CLASS_ID in entry.labels for entry in annotations)


def _find_class_directory(file: SourceFile, image_name: str) -> str | None:
    """Return the innermost directory of `file` that is neither generic nor a directory of the image."""
    image_directories = split_directory(image_name.rpartition("/")[0])
    for directory in reversed(file.directory.split("/")):
        normalized = split_directory(directory)
        if normalized and normalized[0] not in image_directories:
            return directory
    return None


def _parse_layer_path(file: SourceFile, class_names_by_key: Mapping[str, str]) -> tuple[str, str | None]:
    """Split the path of a layer into an image name and a class name, which is None for an unnamed object."""
    # IMAGE_CLASS.png is recognized only for a listed class, because both parts may contain separators.
    for separator in _NAME_SEPARATOR_PATTERN.finditer(file.stem):
        class_key = make_name_key(file.stem[separator.end() :])
        if class_key in class_names_by_key:
            return file.directory + file.stem[: separator.start()], class_names_by_key[class_key]
    directory = file.directory.removesuffix("/")
    parent_directory, _, directory_name = directory.rpartition("/")
    if directory_name.lower() in MASK_DIRECTORY_NAMES:
        return parent_directory, None
    return directory, None if is_number(file.stem) else file.stem


def _decode_layer(
    layer: BinaryLayer, data: MaskData, all_layers: Sequence[BinaryLayer], source: AnnotationSource
) -> RunLengthMask:
    """Decode a layer's `data`. Raises SegsproutError, naming the image's files in `all_layers`, if it is not binary."""
    with open_mask_raster(data) as raster:
        if exceeds_size_limit(raster.shape, layer.image):
            raise ValueError("it is far larger than its image")
        histogram = compute_histogram(raster)
    if not (histogram.is_lossy or histogram.is_cutout) and _count_foreground_values(histogram) > 1:
        file_names = format_truncated_list(other.file.name for other in all_layers if other.image is layer.image)
        raise source.make_error(
            f"{file_names} belong to {layer.image.name}, and {layer.file.name} contains several classes. Provide "
            "either one mask per image, named after the image, or one binary mask per class."
        )
    with open_mask_raster(data) as raster:
        return RunLengthMask.from_bitmap(decode_binary_mask(raster))


def _count_foreground_values(histogram: MaskHistogram) -> int:
    """Count the positive values that form regions (at least a tenth of their pixels are flat), not just edges."""
    forms_region = 10 * histogram.counts[:, FLAT_COLUMN] >= histogram.counts[:, TOTAL_COLUMN]
    return int(((histogram.values > 0) & forms_region).sum())
