"""`score`: accuracy, IoU, Dice, precision and recall of predicted masks against ground truth."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Unpack

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_image_size
from segsprout.evaluation.metrics import (
    compute_class_metrics,
    compute_confusion_counts,
    compute_dice_and_precision,
    compute_metrics,
)
from segsprout.formats import MaskPair, pair_masks
from segsprout.imaging.stacks import split_slice_name
from segsprout.jobs.config import PathInput, ReadingOptions, parse_options, to_absolute_path
from segsprout.storage.staging import check_not_partly_replaced


@dataclass(frozen=True)
class ImageScore:
    """The metrics of one mask, as in `ScoreReport`.

    `image` is the mask's file name, or for a `slice` (from 1) the name of its stack. `classes` also has the classes
    that are only predicted, whose metrics are all 0 and are left out of the means.
    """

    image: str
    slice: int | None
    pixel_accuracy: float
    class_accuracy: float
    mean_iou: float
    mean_dice: float
    classes: Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class ScoreReport:
    """Metrics in percent, over the pooled pixels of all images.

    `images` is the number of images that were compared. `classes` has the "accuracy", "iou", "dice", "precision" and
    "recall" of each class that occurs in the ground truth, by name; accuracy and recall are the same. `class_accuracy`,
    `mean_iou` and `mean_dice` are the means over those classes. `per_image` is empty unless it was requested.
    """

    pixel_accuracy: float
    class_accuracy: float
    mean_iou: float
    images: int
    classes: Mapping[str, Mapping[str, float]]
    notes: Sequence[str]
    warnings: Sequence[str]
    mean_dice: float
    per_image: Sequence[ImageScore]


def score(
    predicted: PathInput, truth: PathInput, *, per_image: bool = False, **options: Unpack[ReadingOptions]
) -> ScoreReport:
    """Compare an output directory, a directory of masks or a TIFF export with ground truth in any `masks=` format.

    With `per_image`, the report also has the metrics of each mask that has a labeled pixel.
    """
    config, context = parse_options(options, ReadingOptions)
    executor = context.thread_executor
    check_not_partly_replaced(to_absolute_path(predicted))
    paired = pair_masks(
        to_absolute_path(predicted), to_absolute_path(truth), config.classes, executor, options=config.label_options
    )
    class_count = len(paired.classes)
    total_counts = np.zeros((3, class_count), np.int64)
    labeled_count = 0
    image_scores = []
    results = executor.map(partial(_count_pair_confusion, class_count), paired.pairs, "Scoring")
    for pair, (image_counts, image_labeled_count) in zip(paired.pairs, results, strict=True):
        total_counts += image_counts
        labeled_count += image_labeled_count
        if per_image and image_counts.any():
            image_scores.append(_score_image(pair.name, image_counts, paired.classes))
    if not total_counts.any():
        raise SegsproutError(
            f"{truth} has no labelled pixel for any of the predicted masks, so there is nothing to score."
        )

    warnings = tuple(paired.warnings)
    excluded_fraction = 1 - total_counts[1].sum() / labeled_count
    if excluded_fraction:
        warnings += (
            f"The predicted masks leave {excluded_fraction:.1%} of the labelled pixels unlabelled, as they do where an "
            "image has no data. Those pixels are not scored.",
        )
    return ScoreReport(
        **_compute_overall_metrics(total_counts),
        images=len(paired.pairs),
        classes=_list_class_metrics(total_counts, paired.classes, total_counts[1] > 0),
        notes=paired.notes,
        warnings=warnings,
        per_image=image_scores,
    )


def _score_image(mask_name: str, counts: Array, classes: ClassTable) -> ImageScore:
    stack_name, slice_number = split_slice_name(mask_name.removesuffix(".png"))
    return ImageScore(
        image=mask_name if slice_number is None else stack_name,
        slice=slice_number,
        **_compute_overall_metrics(counts),
        classes=_list_class_metrics(counts, classes, counts.sum(axis=0) > 0),
    )


def _compute_overall_metrics(counts: Array) -> dict[str, float]:
    """Return the four fields that `ScoreReport` and `ImageScore` share, from `compute_confusion_counts`."""
    dice, _ = compute_dice_and_precision(counts)
    return {**asdict(compute_metrics(counts)), "mean_dice": float(dice[counts[1] > 0].mean())}


def _list_class_metrics(counts: Array, classes: ClassTable, is_listed: Array) -> dict[str, dict[str, float]]:
    """Return the metrics of the classes for which the (class_count,) bool `is_listed` is true, by name."""
    recall, iou = np.nan_to_num(compute_class_metrics(counts))
    dice, precision = compute_dice_and_precision(counts)
    metrics = {"accuracy": recall, "iou": iou, "dice": dice, "precision": precision, "recall": recall}
    return {
        classes.names[class_id]: {key: float(values[class_id]) for key, values in metrics.items()}
        for class_id in np.flatnonzero(is_listed).tolist()
    }


def _count_pair_confusion(class_count: int, pair: MaskPair) -> tuple[Array, int]:
    """Load one pair of masks, and return its `compute_confusion_counts` and the number of ground-truth pixels."""
    ground_truth = pair.load_ground_truth()
    prediction = pair.load_prediction()
    if ground_truth.shape != prediction.shape:
        raise SegsproutError(
            f"The mask of {pair.name} is {format_image_size(prediction.shape)}, and its ground truth is "
            f"{format_image_size(ground_truth.shape)}. They must have the same size."
        )
    return compute_confusion_counts(ground_truth, prediction, class_count), int(
        np.count_nonzero(ground_truth < class_count)
    )
