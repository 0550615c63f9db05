"""Estimation of the accuracy of a run's predicted masks from its cross-validation results.

The held-out errors are scaled by the ratio of the predicted masks' uncertainty to the held-out masks' uncertainty,
because the final model has more training data, and the unannotated images may be harder. The confidence intervals come
from a jackknife over groups of near-duplicates.

A class that occurs in few masks loses much of its training data when one is held out. Its metrics are therefore shrunk
toward a prior: the overall error rate, scaled by the final model's relative uncertainty about that class, with a
lower bound from that uncertainty itself.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from segsprout.core.arrays import Array
from segsprout.evaluation.confidence_intervals import (
    ErrorPrior,
    IntervalEstimate,
    assign_jackknife_blocks,
    compute_jackknife_intervals,
    widen_to_wilson_interval,
)
from segsprout.evaluation.cross_validation import TagCounts, ValidationResult

_UNCERTAINTY_EXPONENT = 0.75
"""The odds of an error are taken to be proportional to the uncertainty raised to this power."""
_MAX_ERROR_SCALE = 6.0
_UNCERTAINTY_SMOOTHING = 0.005
"""Added to the numerator and the denominator of a ratio of uncertainties."""
_CLASS_PRIOR_GROUP_COUNT = 1
"""The weight of a class's prior, in groups of held-out images."""

_PIXEL_ACCURACY_PRIOR = ErrorPrior(image_std=0.7, systematic_std=0.2, smoothing=0.002)
_SCRIBBLE_ACCURACY_PRIOR = replace(_PIXEL_ACCURACY_PRIOR, smoothing=0.03)
"""Scribbled pixels are few and easy, so a handful of images often has no error at all."""
_CLASS_MEAN_PRIOR = ErrorPrior(image_std=0.5, systematic_std=0.2, smoothing=0.01)
_SINGLE_CLASS_PRIOR = ErrorPrior(image_std=0.8, systematic_std=0.35, smoothing=0.08)
_TAG_PRIOR = ErrorPrior(image_std=1.0, systematic_std=0.0, smoothing=0.02)

# The rows of a (5, classes) array of pixel counts. _UNSEEN has the annotated pixels of classes that were absent from
# the fold's training set; they are in neither _TRUE_POSITIVES nor _FALSE_NEGATIVES. _UNCERTAINTY_SUMS has all annotated
# pixels, each weighted by its image's mean uncertainty.
_ROW_COUNT = 5
_TRUE_POSITIVES, _FALSE_NEGATIVES, _FALSE_POSITIVES, _UNSEEN, _UNCERTAINTY_SUMS = range(_ROW_COUNT)


@dataclass(frozen=True)
class PredictionStatistics:
    """The final model's uncertainty on the masks that it predicted.

    Attributes:
        image_count: The number of predicted masks.
        mean_uncertainty: The mean of 1 - confidence over all their pixels.
        novelty_adjusted_uncertainty: The same mean, with the uncertainty of out-of-distribution images raised.
        class_uncertainties: The mean of 1 - confidence over the pixels of each predicted class, by class id.
    """

    image_count: int
    mean_uncertainty: float
    novelty_adjusted_uncertainty: float
    class_uncertainties: Mapping[int, float]


@dataclass(frozen=True)
class ClassEstimate:
    """The estimated accuracy (recall) and IoU of one class."""

    accuracy: IntervalEstimate
    iou: IntervalEstimate


@dataclass(frozen=True)
class AccuracyEstimate:
    """The estimated segmentation metrics.

    `classes` has, by id, the classes that are annotated in at least two groups. The two means are over those classes.
    """

    pixel_accuracy: IntervalEstimate
    class_accuracy: IntervalEstimate
    mean_iou: IntervalEstimate
    classes: dict[int, ClassEstimate]


@dataclass(frozen=True)
class TagEstimate:
    """The micro-averaged metrics of image-level tag prediction."""

    precision: IntervalEstimate
    recall: IntervalEstimate
    f1: IntervalEstimate


def count_groups(results: Sequence[ValidationResult]) -> int:
    """Count the groups of near-duplicates, which are the independent samples."""
    return len({result.group for result in results})


def estimate_accuracy(
    results: Sequence[ValidationResult], predictions: PredictionStatistics | None = None
) -> AccuracyEstimate | None:
    """Estimate the segmentation metrics, with confidence intervals.

    Args:
        results: Cross-validation results of one annotation kind. Those without annotated pixels are skipped.
        predictions: The statistics of the masks whose accuracy is estimated. If None, the estimate is the unadjusted
            accuracy of `results`.

    Returns:
        None if `results` has fewer than two groups, or no class is annotated in two groups.
    """
    results = [result for result in results if result.confusion_entries]
    class_ids = _list_class_ids(results)
    block_counts = _count_pixels_by_block(results, class_ids)
    groups_per_class = _count_groups_per_class(results)
    was_in_training = block_counts[:, [_TRUE_POSITIVES, _FALSE_NEGATIVES]].sum(axis=(0, 1)) > 0
    columns = [
        column
        for column, class_id in enumerate(class_ids)
        if was_in_training[column] and groups_per_class[class_id] > 1
    ]
    if len(block_counts) < 2 or not columns:
        return None

    evaluated_ids = [class_ids[column] for column in columns]
    class_group_counts = [groups_per_class[class_id] for class_id in evaluated_ids]
    uncertainties_by_id = predictions.class_uncertainties if predictions else {}
    compute_metrics = partial(
        _compute_adjusted_metrics,
        predictions=predictions,
        columns=columns,
        class_uncertainties=np.array([uncertainties_by_id.get(class_id, np.nan) for class_id in evaluated_ids]),
        class_group_counts=np.array(class_group_counts),
    )

    # These lists follow the order of the metrics that `_compute_adjusted_metrics` returns.
    group_count = count_groups(results)
    group_counts = [group_count, group_count, group_count, *class_group_counts, *class_group_counts]
    pixel_prior = _PIXEL_ACCURACY_PRIOR if results[0].kind == "mask" else _SCRIBBLE_ACCURACY_PRIOR
    priors = [pixel_prior, _CLASS_MEAN_PRIOR, _CLASS_MEAN_PRIOR] + [_SINGLE_CLASS_PRIOR] * (2 * len(columns))
    # The harder the predicted images are than the held-out ones, the less the cross-validation says about them.
    shift_std = max(np.log(_compute_error_scale(block_counts.sum(axis=0), predictions)), 0) / 2
    priors = [replace(prior, systematic_std=float(np.hypot(prior.systematic_std, shift_std))) for prior in priors]
    # The predicted masks are a finite sample too, so their mean has a sampling variance of its own.
    variance_inflation = 1 + group_count / predictions.image_count if predictions else 1

    pixel_accuracy, class_accuracy, mean_iou, *class_estimates = compute_jackknife_intervals(
        compute_metrics, block_counts, group_counts, priors, variance_inflation
    )
    class_rows = zip(evaluated_ids, class_estimates[: len(columns)], class_estimates[len(columns) :], strict=True)
    classes = {class_id: ClassEstimate(accuracy, iou) for class_id, accuracy, iou in class_rows}
    return AccuracyEstimate(pixel_accuracy, class_accuracy, mean_iou, classes)


def estimate_tag_metrics(results: Sequence[ValidationResult]) -> TagEstimate | None:
    """Estimate how well image-level tags are predicted. Returns None if fewer than two blocks have annotated tags."""
    block_indices = assign_jackknife_blocks([result.group for result in results])
    block_counts = np.zeros((block_indices.max(initial=-1) + 1, len(TagCounts._fields)))
    for result, block_index in zip(results, block_indices, strict=True):
        block_counts[block_index] += result.tag_counts
    _, annotated_counts, _ = block_counts.T
    if np.count_nonzero(annotated_counts) < 2:
        return None

    group_count = count_groups(results)
    estimates = compute_jackknife_intervals(_compute_tag_metrics, block_counts, [group_count] * 3, [_TAG_PRIOR] * 3)
    precision, recall, f1 = (widen_to_wilson_interval(estimate, group_count) for estimate in estimates)
    return TagEstimate(precision, recall, f1)


def _compute_tag_metrics(counts: Array) -> Array:
    """Return precision, recall and F1, as proportions, from a sum of `TagCounts`."""
    true_positives, annotated, predicted = counts
    precision = true_positives / max(predicted, 1)
    recall = true_positives / annotated
    f1 = 2 * true_positives / (annotated + predicted)
    return np.array([precision, recall, f1])


def _list_class_ids(results: Sequence[ValidationResult]) -> list[int]:
    """Return the annotated and the predicted classes, sorted."""
    class_ids: set[int] = set()
    for result in results:
        for entry in result.confusion_entries:
            class_ids.update((entry.annotated_class_id, entry.predicted_class_id))
    return sorted(class_ids)


def _count_groups_per_class(results: Sequence[ValidationResult]) -> Counter[int]:
    """Count, by class id, the groups in which the class is annotated."""
    occurrences = {(result.group, class_id) for result in results for class_id in result.annotated_class_ids}
    return Counter(class_id for _, class_id in occurrences)


def _count_pixels_by_block(results: Sequence[ValidationResult], class_ids: Sequence[int]) -> Array:
    """Sum the confusion entries into (blocks, 5, len(class_ids)) float64 pixel counts, for the jackknife."""
    column_by_class_id = {class_id: column for column, class_id in enumerate(class_ids)}
    block_indices = assign_jackknife_blocks([result.group for result in results])
    block_counts = np.zeros((block_indices.max(initial=-1) + 1, _ROW_COUNT, len(class_ids)))
    for result, block_index in zip(results, block_indices, strict=True):
        counts = block_counts[block_index]
        for annotated_id, predicted_id, pixel_count, _ in result.confusion_entries:
            column = column_by_class_id[annotated_id]
            if annotated_id in result.unseen_class_ids:
                counts[_UNSEEN, column] += pixel_count
            elif annotated_id == predicted_id:
                counts[_TRUE_POSITIVES, column] += pixel_count
            else:
                counts[_FALSE_NEGATIVES, column] += pixel_count
            if annotated_id != predicted_id:
                counts[_FALSE_POSITIVES, column_by_class_id[predicted_id]] += pixel_count
            counts[_UNCERTAINTY_SUMS, column] += pixel_count * result.mean_uncertainty
    return block_counts


def _compute_adjusted_metrics(
    counts: Array,
    *,
    predictions: PredictionStatistics | None,
    columns: Sequence[int],
    class_uncertainties: Array,
    class_group_counts: Array,
) -> Array:
    """Compute the metrics from pixel counts, with the errors scaled and each class shrunk toward its prior.

    Args:
        counts: (5, classes) pixel counts.
        predictions: Determines the factor on the errors; see `_compute_error_scale`.
        columns: The K columns of `counts` for which class metrics are computed.
        class_uncertainties: (K,) mean of 1 - confidence in the predicted masks. A class with NaN is not shrunk.
        class_group_counts: (K,) number of groups in which each class is annotated.

    Returns:
        (3 + 2 * K,) proportions: pixel accuracy, mean class accuracy, mean IoU, the K class accuracies and the K IoUs.
        A class without annotated pixels in `counts` gets NaN.
    """
    error_scale = _compute_error_scale(counts, predictions)
    correct_pixels = counts[_TRUE_POSITIVES].sum()
    wrong_pixels = error_scale * (counts[_FALSE_NEGATIVES] + counts[_UNSEEN]).sum()
    pixel_accuracy = correct_pixels / (correct_pixels + wrong_pixels)

    true_positives = counts[_TRUE_POSITIVES, columns]
    false_negatives = error_scale * counts[_FALSE_NEGATIVES, columns]
    false_positives = error_scale * counts[_FALSE_POSITIVES, columns]
    annotated_pixels = true_positives + false_negatives
    is_annotated = annotated_pixels > 0
    annotated_pixels[~is_annotated] = np.nan
    measured = np.array([true_positives / annotated_pixels, true_positives / (annotated_pixels + false_positives)])

    # The overall error rate of an image that is mostly background says little about a rare class, so the class's own
    # uncertainty is a lower bound, up to the error that its measured IoU implies: a model may be underconfident.
    uncertainties = np.nan_to_num(class_uncertainties)
    mean_uncertainty = predictions.mean_uncertainty if predictions else 0
    relative_uncertainties = _divide_uncertainties(uncertainties, mean_uncertainty)
    min_error = np.fmin(uncertainties, (1 - measured[1]) / (1 + measured[1]))
    prior_error = np.clip((1 - pixel_accuracy) * relative_uncertainties, min_error, 1)
    # The prior IoU assumes as many false positives as false negatives.
    prior = np.array([1 - prior_error, (1 - prior_error) / (1 + prior_error)])
    measured_weight = (class_group_counts - 1) / (class_group_counts - 1 + _CLASS_PRIOR_GROUP_COUNT)
    measured_weight[np.isnan(class_uncertainties)] = 1
    class_metrics = measured_weight * measured + (1 - measured_weight) * prior

    class_means = np.nansum(class_metrics, axis=1) / max(np.count_nonzero(is_annotated), 1)
    return np.array([pixel_accuracy, *class_means, *class_metrics.ravel()])


def _compute_error_scale(counts: Array, predictions: PredictionStatistics | None) -> float:
    """Return the factor from the held-out odds of an error to those in the predicted masks, or 1 without any."""
    if predictions is None:
        return 1
    totals = counts.sum(axis=1)
    annotated_pixels = totals[_TRUE_POSITIVES] + totals[_FALSE_NEGATIVES] + totals[_UNSEEN]
    held_out_uncertainty = totals[_UNCERTAINTY_SUMS] / annotated_pixels
    ratio = _divide_uncertainties(predictions.novelty_adjusted_uncertainty, held_out_uncertainty)
    return float(np.clip(ratio**_UNCERTAINTY_EXPONENT, 1 / _MAX_ERROR_SCALE, _MAX_ERROR_SCALE))


def _divide_uncertainties(numerator: Array | float, denominator: float) -> Array:
    return np.asarray((numerator + _UNCERTAINTY_SMOOTHING) / (denominator + _UNCERTAINTY_SMOOTHING))
