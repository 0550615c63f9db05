"""Detection of likely annotation errors: annotated pixels that an out-of-fold prediction confidently contradicts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segsprout.evaluation.cross_validation import ValidationResult

_OUTLIER_STANDARD_DEVIATIONS = 4
_MAD_TO_STANDARD_DEVIATION = 1.48
"""For a normal distribution, the ratio of the standard deviation to the median absolute deviation (MAD)."""
_MIN_OUTLIER_MARGIN = 0.15

_ClassPair = tuple[int, int]
"""An annotated class id and a predicted class id."""


@dataclass(frozen=True)
class LabelIssue:
    """The disagreement between one image's annotations and its out-of-fold prediction.

    Attributes:
        name: The image name.
        score: From 0 (no disagreement) to 1.
        annotated_class_id, predicted_class_id: The confusion that contributes most to `score`, or None without any.
        pixel_fraction: The fraction of the image's annotated pixels that have this confusion.
    """

    name: str
    score: float
    annotated_class_id: int | None = None
    predicted_class_id: int | None = None
    pixel_fraction: float = 0.0


def rank_label_issues(results: Sequence[ValidationResult]) -> list[LabelIssue]:
    """Score every held-out image that has a mask or scribbles, and return them in order of decreasing score."""
    results = [result for result in results if result.confusion_entries and result.kind != "polygons"]
    rates_by_image = [_compute_confusion_rates(result) for result in results]
    rate_sums: defaultdict[_ClassPair, float] = defaultdict(float)
    images_per_class: Counter[int] = Counter()
    for result, rates in zip(results, rates_by_image, strict=True):
        images_per_class.update(result.annotated_class_ids)
        for pair, rate in rates.items():
            rate_sums[pair] += rate

    issues = []
    for result, rates in zip(results, rates_by_image, strict=True):
        baseline_rates = {pair: (rate_sums[pair] - rate) / images_per_class[pair[0]] for pair, rate in rates.items()}
        issues.append(_score_image(result, baseline_rates))
    return sorted(issues, key=lambda issue: (-issue.score, issue.name))


def select_outliers(issues: Sequence[LabelIssue]) -> list[LabelIssue]:
    """Return the issues whose score exceeds the median by several robust standard deviations, in the same order.

    Every image has some disagreement, so only the outliers are likely to be annotation errors.
    """
    if not issues:
        return []
    scores = np.array([issue.score for issue in issues])
    median = np.median(scores)
    median_absolute_deviation = np.median(np.abs(scores - median))
    margin = _OUTLIER_STANDARD_DEVIATIONS * _MAD_TO_STANDARD_DEVIATION * median_absolute_deviation
    threshold = median + max(margin, _MIN_OUTLIER_MARGIN)
    return [issue for issue in issues if issue.score > threshold]


def _compute_confusion_rates(result: ValidationResult) -> dict[_ClassPair, float]:
    """Return the image's sparse confusion matrix, normalized so that each annotated class sums to 1."""
    annotated_areas: defaultdict[int, float] = defaultdict(float)
    for entry in result.confusion_entries:
        annotated_areas[entry.annotated_class_id] += entry.pixel_count
    return {
        (annotated_id, predicted_id): pixel_count / annotated_areas[annotated_id]
        for annotated_id, predicted_id, pixel_count, _ in result.confusion_entries
    }


def _score_image(result: ValidationResult, baseline_rates: Mapping[_ClassPair, float]) -> LabelIssue:
    """Score one image: the square root of the weighted fraction of its annotated pixels that are misclassified.

    A confusion's weight rises with the model's confidence. It falls with `baseline_rates`, the rate of the same
    confusion in the other images, which indicates a model error instead of an annotation error. It rises with the
    fraction of the smaller class that is affected, so that a small unannotated object is detected. Classes that were
    absent from the fold's training set are skipped.
    """
    total_pixel_count = sum(entry.pixel_count for entry in result.confusion_entries)
    # The union of each class's annotated and predicted pixels.
    union_areas: defaultdict[int, float] = defaultdict(float)
    for annotated_id, predicted_id, pixel_count, _ in result.confusion_entries:
        for class_id in {annotated_id, predicted_id}:
            union_areas[class_id] += pixel_count

    contributions: dict[_ClassPair, float] = {}
    pixel_fractions: dict[_ClassPair, float] = {}
    for annotated_id, predicted_id, pixel_count, confidence in result.confusion_entries:
        if annotated_id == predicted_id or annotated_id in result.unseen_class_ids:
            continue
        pair = (annotated_id, predicted_id)
        evidence = confidence**2 * (1 - baseline_rates[pair])
        affected_fraction = pixel_count / min(union_areas[annotated_id], union_areas[predicted_id])
        contributions[pair] = evidence**2 * affected_fraction**0.5 * pixel_count / total_pixel_count
        pixel_fractions[pair] = pixel_count / total_pixel_count
    if not contributions:
        return LabelIssue(result.name, score=0.0)

    main_pair = max(contributions, key=lambda pair: (contributions[pair], pair))
    return LabelIssue(
        result.name,
        score=sum(contributions.values()) ** 0.5,
        annotated_class_id=main_pair[0],
        predicted_class_id=main_pair[1],
        pixel_fraction=pixel_fractions[main_pair],
    )
