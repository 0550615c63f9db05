"""Selection of the mask images among a source's files, and matching of each mask to its image.

This covers plain mask directories, Roboflow exports with masks next to the images, Pascal VOC and CVAT segmentation
masks, YOLO semantic masks, and labelme's directory per image. `binary_layers` reads several masks per image.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from segsprout.core.arrays import Array
from segsprout.formats.alignment import LabelTransform, Size
from segsprout.formats.class_lists import ClassList, find_class_list_files, find_nearest_class_list, read_class_list
from segsprout.formats.class_names import make_name_key
from segsprout.formats.image_matching import get_matched_name
from segsprout.formats.maps.label_rasters import (
    RasterWindow,
    align_label_raster,
    check_layer_extent,
    find_raster_windows,
)
from segsprout.formats.masks.binary_layers import (
    BinaryLayer,
    MatchedFile,
    make_layers_from_matches,
    read_layers,
    read_layers_by_path,
)
from segsprout.formats.masks.decoding import BLACK, WHITE, MaskData, open_mask_raster
from segsprout.formats.masks.histogram import MaskHistogram, compute_histogram
from segsprout.formats.masks.label_slice import LabelSlice
from segsprout.formats.masks.label_stacks import check_slices_are_not_channels, split_label_stack
from segsprout.formats.masks.mask_image import MaskImage
from segsprout.formats.masks.provenance import has_native_text_chunk, is_native_directory
from segsprout.formats.source import AnnotationSource, exceeds_size_limit
from segsprout.formats.source_files import SourceFile, make_source_file
from segsprout.formats.stack_references import split_image_name
from segsprout.imaging.discovery import (
    IMAGE_DIRECTORY_NAMES,
    IMAGE_SUFFIXES,
    JPEG_SUFFIXES,
    MASK_DIRECTORY_NAMES,
    MASK_FILE_STEMS,
    MASK_SUFFIX_PATTERN,
    find_converted_originals,
    split_suffix,
)
from segsprout.imaging.sources import DEFAULT_SETTINGS, ImageSource

VOC_MASK_DIRECTORY = "segmentationclass"

_FORMAT_NAME = "mask images"
_SCRIBBLE_DIRECTORY_NAMES = {"scribbles", "strokes"}
_IMAGE_FILE_STEMS = ("image", "img")
"""The stems of an image file in a layout with one directory per image."""
_LABEL_STUDIO_PNG_PATTERN = re.compile(r"task-\d+-annotation-\d+")
_SLICE_ZERO_PATTERN = re.compile(r"(?<![^/])0+(?![^-_.])(?=[^/]*$)")
_AUXILIARY_IMAGE_PATTERN = re.compile(r"(^|/)(segmentation(object\w*|classvisualization)/|label_viz\.)", re.IGNORECASE)
"""The instance masks and visualizations that VOC and labelme store along with the class masks."""


class _MaskInput(NamedTuple):
    """A mask file or array that has been matched to `image`, and the class list that is stored with it."""

    image: ImageSource
    data: MaskData
    class_list: ClassList | None = None


class _MaskScan(NamedTuple):
    """The result of reading a mask once. `histogram` is None if the mask is too large to decode."""

    shape: Size
    page_count: int
    histogram: MaskHistogram | None
    has_native_text_chunk: bool


def find_mask_files(
    files: Sequence[SourceFile], source: AnnotationSource, marked_only: bool = False
) -> list[SourceFile]:
    """Select the image files that are masks, as opposed to dataset images, copies of them, and visualizations.

    If there is a mask directory, such as `masks/`, only the files in it are selected. With `marked_only`, a file
    outside such a directory is selected only if its name marks it as a mask, as in `a_mask.png` or `a/label.png`.
    """
    candidates = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    candidates = [file for file in candidates if not _AUXILIARY_IMAGE_PATTERN.search(file.name)] or candidates
    if not source.context.is_scoring:
        candidates = _exclude_dataset_images(candidates, source)
    originals = find_converted_originals([file.name for file in candidates if file.suffix not in JPEG_SUFFIXES])
    candidates = [file for file in candidates if file.name not in originals]
    in_mask_directories = _select_by_mask_directory(candidates, source)
    if in_mask_directories:
        return in_mask_directories
    marked_files = [
        file for file in candidates if MASK_SUFFIX_PATTERN.search(file.stem) or file.stem.lower() in MASK_FILE_STEMS
    ]
    if marked_only:
        return marked_files
    candidates = _exclude_image_directories(candidates, source) or candidates
    image_copies = _find_image_copies(candidates, marked_files, source)
    return [file for file in candidates if file not in image_copies]


def read_mask_files(
    mask_files: Sequence[SourceFile],
    all_files: Sequence[SourceFile],
    source: AnnotationSource,
    class_list: ClassList | None = None,
) -> None:
    """Match `mask_files` to images and add them to `source`, as mask images or as binary layers.

    `class_list` applies to all masks. Without it, each mask uses the nearest class list among `all_files`.
    """
    if any(_LABEL_STUDIO_PNG_PATTERN.match(file.basename) for file in mask_files):
        raise source.make_error(
            "Label Studio's PNG export contains task numbers, but no image names. Export the project as JSON."
        )
    source.add_format(_FORMAT_NAME)
    files_by_image = _match_mask_files(mask_files, source, is_single_file=len(all_files) == 1)
    if not files_by_image and read_layers_by_path(mask_files, source):
        return
    windows = [] if files_by_image else find_raster_windows(mask_files, source)
    if any(len(matched_files) > 1 for matched_files in files_by_image.values()):
        for match, file in chain.from_iterable(files_by_image.values()):
            check_layer_extent(file, match.image, source)
        read_layers(make_layers_from_matches(files_by_image, source), source)
        return

    matched_files = [matched_files[0] for matched_files in files_by_image.values()]
    class_list_files = {} if class_list else find_class_list_files(all_files)
    # Caching also gives masks with the same list file the same ClassList object, by which they are grouped later.
    read_cached_class_list = cache(read_class_list)
    inputs = []
    for image, file in [*((match.image, file) for match, file in matched_files), *windows]:
        list_file = find_nearest_class_list(class_list_files, file.directory)
        nearest_list = read_cached_class_list(list_file) if list_file else class_list
        inputs += [_MaskInput(*label, nearest_list) for label in split_label_stack(image, file, source)]
    _add_masks(inputs, source)

    # Even if no image has several files, the layout may be CLASS/IMAGE.png. Only the histograms can show that.
    if not any(isinstance(mask.data, RasterWindow) for mask in source.masks.values()) and _are_class_layers(
        matched_files, source
    ):
        source.masks.clear()
        read_layers([BinaryLayer(match.image, file, _get_parent_name(file)) for match, file in matched_files], source)


def read_named_masks(masks_by_name: Mapping[str, Path | Array | LabelSlice], source: AnnotationSource) -> None:
    """Add mask files or arrays that are keyed by image name to `source`."""
    source.add_format(_FORMAT_NAME)
    matches = source.match_images([[name] for name in masks_by_name])
    _check_slices_count_from_one(masks_by_name, source)
    inputs = []
    for match, mask in zip(matches, masks_by_name.values(), strict=True):
        data = make_source_file(mask) if isinstance(mask, Path) else mask
        if match is None:
            continue
        if isinstance(data, LabelSlice):
            inputs.append(_MaskInput(match.image, data))
        else:
            inputs += [_MaskInput(*label) for label in split_label_stack(match.image, data, source)]
    _add_masks(inputs, source)


def _exclude_dataset_images(files: Sequence[SourceFile], source: AnnotationSource) -> list[SourceFile]:
    """Remove the files that are images of the dataset, following symbolic links to directories."""
    basenames = {file.basename for file in files}
    resolve_directory = cache(os.path.realpath)
    image_locations = set()
    for image in source.context.image_matcher.images.values():
        path = getattr(image, "path", None)
        if path is not None and path.name in basenames:
            image_locations.add((resolve_directory(path.parent), path.name))
    return [
        file
        for file in files
        if file.member or (resolve_directory(file.path.parent), file.path.name) not in image_locations
    ]


def _select_by_mask_directory(files: Sequence[SourceFile], source: AnnotationSource) -> list[SourceFile]:
    """Return the files in VOC's mask directory, or else in one for the source's kind, or else in any mask directory."""
    if source.kind == "scribbles":
        preferred_names = _SCRIBBLE_DIRECTORY_NAMES
    else:
        preferred_names = set(MASK_DIRECTORY_NAMES - _SCRIBBLE_DIRECTORY_NAMES)
    # A directory that also occurs in the image paths only mirrors their layout, whatever its name.
    image_directories = {part for name in source.context.image_matcher.images for part in name.lower().split("/")[:-1]}
    for names in ({VOC_MASK_DIRECTORY}, preferred_names - image_directories, MASK_DIRECTORY_NAMES - image_directories):
        selected = [file for file in files if not names.isdisjoint(file.directory_names)]
        if selected:
            return selected
    return []


def _exclude_image_directories(files: Sequence[SourceFile], source: AnnotationSource) -> list[SourceFile]:
    """Remove the files below a directory such as `images/`, except those that mirror an image in a lossless format."""
    images = source.context.image_matcher.images
    image_stems = {split_suffix(name)[0] for name in images}
    return [
        file
        for file in files
        if IMAGE_DIRECTORY_NAMES.isdisjoint(file.directory_names)
        or (file.directory + file.stem in image_stems and file.name not in images and file.suffix not in JPEG_SUFFIXES)
    ]


def _find_image_copies(
    files: Sequence[SourceFile], marked_files: Sequence[SourceFile], source: AnnotationSource
) -> set[SourceFile]:
    """Find the copies of dataset images that are stored next to their masks, as in a Roboflow export.

    `marked_files` are the files whose names mark them as masks.
    """
    matcher = source.context.image_matcher
    image_basenames = {name.rpartition("/")[2].casefold() for name in matcher.images | matcher.files}
    image_stems = {split_suffix(basename)[0] for basename in image_basenames}
    # `eye_L.png` is not a mask of `eye` if the dataset has an image named `eye_L`.
    marked_files = [file for file in marked_files if file.stem.casefold() not in image_stems]
    unmarked_files = set(files) - set(marked_files)
    named_like_images = {file for file in unmarked_files if file.basename.casefold() in image_basenames}
    jpeg_files = {file for file in unmarked_files if file.suffix in JPEG_SUFFIXES}

    # a/img.png next to a/label.png
    per_image_directories = {file.directory for file in marked_files if file.stem.lower() in MASK_FILE_STEMS}
    copies = {
        file for file in unmarked_files if file.directory in per_image_directories and file.stem in _IMAGE_FILE_STEMS
    }
    # a.png next to a_mask.png
    masked_stems = {file.directory + MASK_SUFFIX_PATTERN.sub("", file.stem) for file in marked_files}
    copies |= {file for file in named_like_images if file.directory + file.stem in masked_stems}
    # a.jpg next to a_mask.png or a.png
    lossless_stems = {file.directory + file.stem for file in files if file.suffix not in JPEG_SUFFIXES}
    jpeg_stems = {file.directory + file.stem for file in jpeg_files}
    has_masked_jpeg = not jpeg_stems.isdisjoint(masked_stems | lossless_stems)

    # If masks are stored next to their images, then an image without a mask is not a mask either.
    if copies or has_masked_jpeg:
        copies |= jpeg_files | named_like_images
    return copies


def _match_mask_files(
    mask_files: Sequence[SourceFile], source: AnnotationSource, is_single_file: bool
) -> dict[str, list[MatchedFile]]:
    """Group `mask_files` by the name of the matching image, keeping only the best matches of each image.

    `is_single_file` tells whether the source consists of nothing but one mask.
    """
    entries = [_list_candidate_image_names(file) for file in mask_files]
    _check_slices_count_from_one((names[0] for names in entries), source)
    image_files = source.context.image_matcher.files
    # With one image file and one mask, the names need not match if the mask was passed alone or has a generic name.
    if len(image_files) == len(mask_files) == 1 and (is_single_file or mask_files[0].stem.lower() in MASK_FILE_STEMS):
        # If the file names are equal, the directories decide.
        entries[0] += [name for name in image_files if PurePosixPath(name).stem != mask_files[0].stem]
    matches = source.match_images(entries, allow_shared=True, display_names=[file.name for file in mask_files])
    files_by_image = defaultdict(list)
    for match, file in zip(matches, mask_files, strict=True):
        if match:
            files_by_image[get_matched_name(match.image)].append(MatchedFile(match, file))
    return {name: _select_best_matches(matched_files, source) for name, matched_files in files_by_image.items()}


def _check_slices_count_from_one(names: Iterable[str], source: AnnotationSource) -> None:
    """Raise SegsproutError for a mask of slice 0, because its siblings would each be matched to the previous slice."""
    for name in names:
        next_name, is_zero = _SLICE_ZERO_PATTERN.subn("1", name)
        match = source.find_image(next_name) if is_zero and source.find_image(name) is None else None
        stack_name, number = split_image_name(get_matched_name(match.image)) if match else ("", None)
        if number is not None:
            raise source.make_error(
                f"{name} refers to slice 0 of {stack_name}, but slices count from 1. Add 1 to every number."
            )


def _list_candidate_image_names(file: SourceFile) -> list[str]:
    """Return the names that the image of a mask file may have, in order of preference."""
    names = [split_suffix(file.name)[0]]
    if file.stem.lower() in MASK_FILE_STEMS:
        # labelme writes the mask of a.jpg to a_json/label.png.
        names.append(file.directory.removesuffix("/").removesuffix("_json"))
        names.extend(file.directory + stem for stem in _IMAGE_FILE_STEMS)
    return names


def _select_best_matches(matched_files: Sequence[MatchedFile], source: AnnotationSource) -> list[MatchedFile]:
    """Keep the files of one image with the best directory score and then the most literal name; report the others."""
    scores = [(match.directory_score, -match.fallback_rank) for match, _ in matched_files]
    best_score = max(scores)
    best_files = []
    for matched_file, score in zip(matched_files, scores, strict=True):
        if score == best_score:
            best_files.append(matched_file)
        else:
            source.add_warning("skipped masks whose image has a mask with a closer name", matched_file.file.name)
    return best_files


def _add_masks(inputs: Sequence[_MaskInput], source: AnnotationSource) -> None:
    """Compute the histogram of each mask in parallel, and add the masks whose size matches their image to `source`."""
    inputs = [entry._replace(data=align_label_raster(entry.data, entry.image, source)) for entry in inputs]
    scans = source.context.executor.map(partial(_scan_mask, source.kind == "masks"), inputs, "Reading masks")
    is_in_native_directory = cache(is_native_directory)
    page_counts = {}
    for (image, data, class_list), scan in zip(inputs, scans, strict=True):
        file = data.file if isinstance(data, LabelSlice) else data
        display_name = file.name if isinstance(file, SourceFile) else f"the mask of {image.name}"
        transform: LabelTransform | None
        if isinstance(data, RasterWindow):
            key, transform = data.key, LabelTransform(scan.shape, 1, scan.shape)
        else:
            key, transform = image.name, source.compute_label_transform(image, scan.shape)
        if transform is None or scan.histogram is None:
            continue
        mask = MaskImage(
            data=data,
            display_name=display_name,
            page=_get_page(image),
            transform=transform,
            histogram=scan.histogram,
            class_list=class_list,
            is_native=scan.has_native_text_chunk
            or (isinstance(file, SourceFile) and is_in_native_directory(file.path.parent)),
        )
        if key in source.masks:
            raise source.make_error(
                f"{source.masks[key].display_name} and {display_name} both label {image.name}. Keep only one."
            )
        source.masks[key] = mask
        if scan.page_count > 1 and not isinstance(data, LabelSlice):
            check_slices_are_not_channels(image, display_name, scan.page_count, source)
            page_counts[image.name] = scan.page_count
            source.add_warning(
                f"used only page {mask.page} of multi-page masks; --page selects another", mask.display_name
            )
    if page_counts and len({value for mask in source.masks.values() for value in mask.histogram.values}) == 1:
        image_name, page_count = next(iter(page_counts.items()))
        mask = source.masks[image_name]
        raise source.make_error(
            f"only page {mask.page} of {page_count} of {mask.display_name} was read, and nothing is drawn on it. "
            "Select the labelled page with --page."
        )
    for class_list in dict.fromkeys(mask_input.class_list for mask_input in inputs):
        if class_list is not None:
            source.declare_class_ids(class_list.names_by_id)


def _scan_mask(allow_cutout: bool, mask_input: _MaskInput) -> _MaskScan:
    image, data, _ = mask_input
    with open_mask_raster(data, _get_page(image), f"The mask of {image.name}") as raster:
        histogram = None if exceeds_size_limit(raster.shape, image) else compute_histogram(raster, allow_cutout)
        return _MaskScan(
            raster.oriented_shape,
            raster.page_count,
            histogram,
            isinstance(data, SourceFile) and has_native_text_chunk(data),
        )


def _are_class_layers(matched_files: Sequence[MatchedFile], source: AnnotationSource) -> bool:
    """Return whether all masks are binary and in directories named after classes, in a list of three or more."""
    class_keys = source.context.class_names_by_key
    return (
        len(class_keys) > 2
        and all(make_name_key(_get_parent_name(file)) in class_keys for _, file in matched_files)
        and all(
            set(mask.histogram.colors.tolist()) <= {BLACK, WHITE} or set(mask.histogram.values.tolist()) <= {0, 255}
            for mask in source.masks.values()
        )
    )


def _get_parent_name(file: SourceFile) -> str:
    return file.directory.removesuffix("/").rpartition("/")[2]


def _get_page(image: ImageSource) -> int:
    """Return the 1-based page that is read from `image`. An in-memory image has no settings."""
    return int(getattr(image, "settings", DEFAULT_SETTINGS).page_number)
