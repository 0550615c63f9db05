"""The bias of each class's predicted area, from cross-validation on complete masks.

The bias is the ratio estimator sum(predicted area) / sum(annotated area) - 1. Its confidence interval comes from a
jackknife of the log ratio over the groups of near-duplicates.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from segsprout.core.arrays import Array
from segsprout.evaluation.confidence_intervals import IntervalEstimate, compute_t_quantile
from segsprout.evaluation.cross_validation import ValidationResult

_MIN_ANNOTATED_FRACTION = 0.5
"""A mask that labels less of its image is not used: most of the area that is predicted wrongly would go uncounted."""
_MIN_GROUP_COUNT = 3
"""With fewer groups, the interval of the ratio spans orders of magnitude."""
_MAX_INTERVAL_RATIO = 100
"""An interval whose ends differ by a larger factor says nothing. It arises if one group has all predicted pixels."""


def estimate_area_biases(
    results: Sequence[ValidationResult], valid_pixel_counts: Mapping[str, int]
) -> dict[int, IntervalEstimate]:
    """Return, by class id, how much larger the predicted area is than the annotated one, in percent.

    Args:
        results: The cross-validation results of images with masks.
        valid_pixel_counts: The number of pixels with data in each image, by name.

    Returns:
        An entry for each class that is annotated in at least three groups, and whose interval is informative.
    """
    # (annotated, predicted) pixels by class id and group.
    areas: defaultdict[int, defaultdict[int, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for result in results:
        annotated_count = sum(entry.pixel_count for entry in result.confusion_entries)
        if annotated_count < _MIN_ANNOTATED_FRACTION * valid_pixel_counts.get(result.name, np.inf):
            continue
        for annotated_id, predicted_id, pixel_count, _ in result.confusion_entries:
            # The final model knows a class that this fold's did not, so those errors are not its own.
            if annotated_id not in result.unseen_class_ids:
                areas[annotated_id][result.group][0] += pixel_count
                areas[predicted_id][result.group][1] += pixel_count

    group_areas = {class_id: np.array(list(groups.values())) for class_id, groups in areas.items()}
    estimates = {
        class_id: _estimate_ratio(class_areas)
        for class_id, class_areas in group_areas.items()
        if np.count_nonzero(class_areas[:, 0]) >= _MIN_GROUP_COUNT
    }
    return {class_id: estimate for class_id, estimate in estimates.items() if estimate is not None}


def _estimate_ratio(group_areas: Array) -> IntervalEstimate | None:
    """Return predicted / annotated - 1 in percent, from the (G, 2) annotated and predicted pixels of G groups."""
    group_count = len(group_areas)
    totals = group_areas.sum(axis=0)
    # One pixel is added to both areas, which keeps the logarithm finite for a class that is never predicted.
    log_ratio = np.diff(np.log1p(totals)).item()
    replicates = np.diff(np.log1p(totals - group_areas))
    half_width = compute_t_quantile(group_count - 1) * np.sqrt((group_count - 1) * replicates.var())
    if 2 * half_width > np.log(_MAX_INTERVAL_RATIO):
        return None
    value, low, high = (100 * np.expm1(log_ratio + np.array([0, -half_width, half_width]))).round(2).tolist()
    return IntervalEstimate(value, low, high)
