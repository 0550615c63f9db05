"""Pairing of predicted masks with ground-truth annotations, for `score`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.formats.class_lists import load_class_list
from segsprout.formats.class_merging import merge_classes
from segsprout.formats.detection import read_source
from segsprout.formats.image_matching import ImageMatcher
from segsprout.formats.loader import build_annotations, select_local_executor, summarize_source
from segsprout.formats.maps.label_rasters import list_masked_images
from segsprout.formats.masks.discovery import read_named_masks
from segsprout.formats.masks.label_slice import LabelSlice
from segsprout.formats.masks.value_mapping import assign_value_mappings
from segsprout.formats.source import AnnotationSource, LabelOptions, ReadContext
from segsprout.formats.source_files import list_source_files, make_source_file
from segsprout.formats.text_decoding import collect_encoding_guesses
from segsprout.imaging.discovery import IMAGE_SUFFIXES, TIFF_SUFFIXES
from segsprout.imaging.sources import FileImage
from segsprout.imaging.stacks import SliceImage, get_page_reader, split_into_slices

_PREDICTION_PATH_HINT = "Pass an output directory, a directory of masks, or one TIFF file."


@dataclass(frozen=True)
class MaskPair:
    """The name of a predicted mask file, and functions that decode it and its ground truth as (H, W) class ids."""

    name: str
    load_prediction: Callable[[], Mask]
    load_ground_truth: Callable[[], Mask]


@dataclass(frozen=True)
class MaskPairs:
    """The pairs to score, their common class table, and the messages from reading them."""

    classes: ClassTable
    pairs: tuple[MaskPair, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def pair_masks(
    prediction_path: Path,
    ground_truth_path: Path,
    classes: Path | Sequence[str] | None = None,
    executor: Executor | None = None,
    *,
    options: LabelOptions | None = None,
) -> MaskPairs:
    """Pair each predicted mask with its ground truth, in one class table.

    Args:
        prediction_path: An output directory, a directory of mask images or label volumes, or one TIFF file.
        ground_truth_path: Any input that `--masks` accepts.
        classes: The class list. The default is the `classes.txt` of the output directory, if there is one.
        executor: Reads mask images in parallel.
        options: Overrides for the ground truth. They do not apply to the predictions.
    """
    with collect_encoding_guesses() as encoding_guesses:
        paired = _read_mask_pairs(prediction_path, ground_truth_path, classes, executor, options)
    return replace(paired, warnings=(*encoding_guesses.format_warnings(), *paired.warnings))


def _read_mask_pairs(
    prediction_path: Path,
    ground_truth_path: Path,
    classes: Path | Sequence[str] | None,
    executor: Executor | None,
    options: LabelOptions | None,
) -> MaskPairs:
    is_mask_file = prediction_path.suffix.lower() in TIFF_SUFFIXES and prediction_path.is_file()
    if not (is_mask_file or prediction_path.is_dir()):
        raise SegsproutError(f"There is no directory {prediction_path}. {_PREDICTION_PATH_HINT}")
    if classes is None:
        classes = _find_output_class_list(prediction_path)
    class_list = None if classes is None else load_class_list(classes)
    mask_directory = prediction_path / "masks" if (prediction_path / "masks").is_dir() else prediction_path
    files = [make_source_file(prediction_path)] if is_mask_file else list_source_files(mask_directory)
    mask_files = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    if not mask_files:
        raise SegsproutError(f"{prediction_path} contains no masks. {_PREDICTION_PATH_HINT}")

    # The predicted masks take the role of the images, to which the ground truth is matched by name and size.
    mask_images = {
        image.name: image for file in mask_files for image in split_into_slices(FileImage(file.name, file.path))
    }
    context = ReadContext(
        image_matcher=ImageMatcher(list(mask_images.values())),
        class_list=class_list,
        options=options or LabelOptions(),
        executor=select_local_executor(executor),
        is_scoring=True,
    )
    truth_source = read_source("masks", ground_truth_path, context)
    prediction_source = AnnotationSource("masks", str(mask_directory), replace(context, options=LabelOptions()))
    annotated_names = [*list_masked_images(truth_source), *truth_source.shape_annotations]
    read_named_masks({name: _get_mask_data(mask_images[name]) for name in annotated_names}, prediction_source)
    # The value mappings are inferred separately, because one side may use 0 and 255 where the other uses 0 and 1.
    assign_value_mappings([truth_source])
    # No option applies to the predictions, so an error could not name one that resolves an ambiguity.
    assign_value_mappings([prediction_source], prefer_ids=True)
    merged_classes = merge_classes([prediction_source, truth_source], context)
    ground_truth, _ = build_annotations([truth_source], merged_classes)
    predictions, _ = build_annotations([prediction_source], merged_classes)

    table = merged_classes.table
    pairs = []
    for name, annotations in ground_truth.images.items():
        if annotations.mask is None:
            continue
        load_prediction = predictions.get_annotations(name).mask
        if load_prediction is None:
            # The loader drops a mask in which every pixel is ignored, but it must still be scored.
            load_prediction = partial(np.full, mask_images[name].shape, table.ignore_index, table.dtype)
        pairs.append(MaskPair(name, load_prediction, annotations.mask))
    notes = [summarize_source(truth_source), *truth_source.format_messages(warnings=False)]
    if len(pairs) < len(mask_images):
        notes.append(f"Masks without ground truth, which are not scored: {len(mask_images) - len(pairs):,}.")
    warnings = [*truth_source.format_messages(warnings=True), *prediction_source.format_messages(warnings=True)]
    return MaskPairs(table, tuple(pairs), tuple(notes), tuple(warnings))


def _get_mask_data(image: FileImage) -> Path | LabelSlice:
    """Return the file of a predicted mask, or its page of a label volume."""
    if not isinstance(image, SliceImage):
        return image.path
    return LabelSlice(make_source_file(image.path), get_page_reader(image.path).layout.pages[image.number - 1])


def _find_output_class_list(prediction_path: Path) -> Path | None:
    """Return the `classes.txt` for an output directory or its `masks` subdirectory, if it exists."""
    is_mask_subdirectory = prediction_path.name == "masks" and (prediction_path.parent / "summary.json").is_file()
    output_directory = prediction_path.parent if is_mask_subdirectory else prediction_path
    path = output_directory / "classes.txt"
    return path if path.is_file() else None
