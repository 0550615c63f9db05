"""Semantic segmentation metrics: pixel accuracy, mean class accuracy and mean intersection over union (IoU)."""

from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.evaluation.uncertainty import find_valid_pixels

_CHUNK_PIXELS = 1 << 22
"""Pixels are counted in chunks of about this size, to bound the temporary arrays."""


@dataclass(frozen=True)
class SegmentationMetrics:
    """All values are percentages. The two means are over the classes that occur in the ground truth."""

    pixel_accuracy: float
    class_accuracy: float
    mean_iou: float


def compute_confusion_counts(ground_truth: Mask, predicted: Mask, class_count: int) -> Array:
    """Count the diagonal, the row sums and the column sums of the confusion matrix of two (H, W) label maps.

    The metrics need nothing else, and the full matrix would be quadratic in `class_count`. Pixels whose ground truth
    is not a class id, such as the ignore index, are excluded. So are no-data pixels, where `predicted` has the ignore
    index.

    Returns:
        (3, class_count) int64: each class's true positive, ground-truth and predicted pixels. The counts of several
        images can be added.
    """
    if ground_truth.shape != predicted.shape:
        raise ValueError(f"ground_truth has shape {ground_truth.shape} but predicted has shape {predicted.shape}")

    def count_class_ids(class_ids: Array) -> Array:
        return np.bincount(class_ids, minlength=class_count)[:class_count]

    counts = np.zeros((3, class_count), np.int64)
    chunk_count = ground_truth.size // _CHUNK_PIXELS + 1
    chunks = zip(np.array_split(ground_truth, chunk_count), np.array_split(predicted, chunk_count), strict=True)
    for true_ids, predicted_ids in chunks:
        counts[0] += count_class_ids(true_ids[true_ids == predicted_ids])
        counts[1] += count_class_ids(true_ids[find_valid_pixels(predicted_ids)])
        counts[2] += count_class_ids(predicted_ids[true_ids < class_count])
    return counts


def compute_class_metrics(counts: Array) -> tuple[Array, Array]:
    """Return each class's accuracy (recall) and IoU, in percent, from the result of `compute_confusion_counts`.

    Both arrays are (class_count,), with NaN for the classes that do not occur in the ground truth.
    """
    true_positives, true_pixels, predicted_pixels = np.where(counts[1] > 0, counts, np.nan)
    union = true_pixels + predicted_pixels - true_positives
    return 100 * true_positives / true_pixels, 100 * true_positives / union


def compute_dice_and_precision(counts: Array) -> tuple[Array, Array]:
    """Return each class's Dice coefficient and precision, in percent, from the result of `compute_confusion_counts`.

    Both arrays are (class_count,), and 0 for a class without a true positive, even if it is never predicted.
    """
    true_positives, true_pixels, predicted_pixels = counts
    dice = 200 * true_positives / np.maximum(true_pixels + predicted_pixels, 1)
    return dice, 100 * true_positives / np.maximum(predicted_pixels, 1)


def compute_metrics(counts: Array) -> SegmentationMetrics:
    """Compute the overall metrics from the result of `compute_confusion_counts`."""
    true_positives, true_pixels, _ = counts
    class_accuracies, class_ious = compute_class_metrics(counts)
    return SegmentationMetrics(
        pixel_accuracy=float(100 * true_positives.sum() / true_pixels.sum()),
        class_accuracy=float(np.nanmean(class_accuracies)),
        mean_iou=float(np.nanmean(class_ious)),
    )
