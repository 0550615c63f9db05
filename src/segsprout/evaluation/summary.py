"""The evaluation part of summary.json. Every dictionary key in this module is part of that file's format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.text import format_count
from segsprout.evaluation.accuracy_estimation import (
    AccuracyEstimate,
    PredictionStatistics,
    count_groups,
    estimate_accuracy,
    estimate_tag_metrics,
)
from segsprout.evaluation.area_bias import estimate_area_biases
from segsprout.evaluation.class_areas import DatasetAreas
from segsprout.evaluation.confidence_intervals import CONFIDENCE_LEVEL, IntervalEstimate
from segsprout.evaluation.cross_validation import ValidationResult
from segsprout.evaluation.splits import get_annotation_kind

_METRIC_KEYS = {"pixel_accuracy": "pixel_accuracy", "class_accuracy": "class_accuracy", "mean_iou": "mean_iou"}
"""The stored key of each overall metric of `AccuracyEstimate`."""


def build_evaluation_summary(
    results: Sequence[ValidationResult] | None,
    annotations: DatasetAnnotations,
    predictions: PredictionStatistics | None,
    areas: DatasetAreas,
    assisted_names: Sequence[str] = (),
    are_areas_validated: bool = True,
) -> dict[str, Any]:
    """Return the keys `estimate`, `estimate_interval` and `review` of summary.json.

    Args:
        results: The cross-validation results, or None if a saved model was applied without training.
        annotations: The run's annotations.
        predictions: The statistics of the predicted masks, or None if there are none.
        areas: The class areas of all masks.
        assisted_names: The images whose annotated mask began as a prediction, and so was not validated on.
        are_areas_validated: Whether the masks were predicted as those of `results` were, and so share their bias.
    """
    mask_results = [result for result in results or () if result.kind == "mask"]
    scribble_results = [result for result in results or () if result.kind == "scribbles"]
    tag_results = [result for result in results or () if result.kind == "tags"]
    polygon_results = [result for result in results or () if result.kind == "polygons"]

    # Polygons are held out only instead of images. Their figures are not adjusted for the rest of the scene.
    estimate = estimate_accuracy(polygon_results) or estimate_accuracy(mask_results, predictions)
    valid_pixel_counts = {name: image.valid_pixel_count for name, image in areas.images.items()}
    area_biases = estimate_area_biases(mask_results, valid_pixel_counts) if are_areas_validated else {}
    values = dict.fromkeys(_METRIC_KEYS.values())
    intervals = dict.fromkeys(_METRIC_KEYS.values())
    if estimate is not None:
        for field_name, key in _METRIC_KEYS.items():
            metric = getattr(estimate, field_name)
            values[key] = metric.value
            intervals[key] = [metric.low, metric.high]
    return {
        "estimate": values,
        "estimate_interval": intervals,
        "review": {
            "interval_level": CONFIDENCE_LEVEL,
            "no_estimate": None if estimate else _explain_missing_estimate(results, annotations, len(assisted_names)),
            "assisted_masks": list(assisted_names),
            "mean_confidence": None if predictions is None else round(100 * (1 - predictions.mean_uncertainty), 2),
            "held_out_masks": _summarize_pixel_results(mask_results),
            "held_out_polygons": _summarize_polygon_results(polygon_results, estimate),
            "held_out_strokes": _summarize_pixel_results(scribble_results),
            "held_out_tags": _summarize_tag_results(tag_results, annotations),
            "classes": _build_class_rows(
                annotations.classes, areas, area_biases, mask_results + polygon_results, estimate
            ),
        },
    }


def _summarize_pixel_results(results: Sequence[ValidationResult]) -> dict[str, Any] | None:
    """Return the sample size and the unadjusted pixel accuracy of `results`, or None if there are too few."""
    estimate = estimate_accuracy(results)
    if estimate is None:
        return None
    return {
        "images": len(results),
        "groups": count_groups(results),
        "pixel_accuracy": estimate.pixel_accuracy.to_json(),
    }


def _summarize_polygon_results(
    results: Sequence[ValidationResult], estimate: AccuracyEstimate | None
) -> dict[str, Any] | None:
    """Return the sample size and the pixel accuracy of held-out polygons, or None if they gave no `estimate`."""
    if not results or estimate is None:
        return None
    return {
        "images": len({result.name for result in results}),
        "polygons": len(results),
        "pixel_accuracy": estimate.pixel_accuracy.to_json(),
    }


def _summarize_tag_results(
    results: Sequence[ValidationResult], annotations: DatasetAnnotations
) -> dict[str, Any] | None:
    """Return the sample size and the tag metrics of `results`, or None if they would be meaningless."""
    distinct_tag_sets = {annotations.get_annotations(result.name).weak_class_ids for result in results}
    if len(distinct_tag_sets) < 2:
        # If all images have the same tags, a constant prediction scores 100%.
        return None
    estimate = estimate_tag_metrics(results)
    if estimate is None:
        return None
    return {
        "images": len(results),
        "groups": count_groups(results),
        "precision": estimate.precision.to_json(),
        "recall": estimate.recall.to_json(),
        "f1": estimate.f1.to_json(),
    }


def _build_class_rows(
    classes: ClassTable,
    areas: DatasetAreas,
    area_biases: Mapping[int, IntervalEstimate],
    mask_results: Sequence[ValidationResult],
    estimate: AccuracyEstimate | None,
) -> list[dict[str, Any]]:
    """Return one row for each class that occurs in an output mask or in a held-out mask, in order of class id."""
    mask_counts = Counter(class_id for result in mask_results for class_id in result.annotated_class_ids)
    class_fractions = {class_id: totals.pixel_fraction for class_id, totals in areas.classes.items()}
    rows = []
    for class_id in sorted({*class_fractions, *mask_counts}):
        class_estimate = None if estimate is None else estimate.classes.get(class_id)
        rows.append(
            {
                "id": class_id,
                "name": classes.names[class_id],
                "share": round(100 * class_fractions.get(class_id, 0), 2),
                "masks": mask_counts[class_id],
                "accuracy": None if class_estimate is None else class_estimate.accuracy.to_json(),
                "iou": None if class_estimate is None else class_estimate.iou.to_json(),
                "area_bias": area_biases[class_id].to_json() if class_id in area_biases else None,
            }
        )
    return rows


def _explain_missing_estimate(
    results: Sequence[ValidationResult] | None, annotations: DatasetAnnotations, assisted_count: int
) -> str:
    """Return a message for the user: why there is no accuracy estimate, and which annotations would give one."""
    if results is None:
        return "A saved model was applied, so there are no labels to validate it on."
    kind_counts = Counter(get_annotation_kind(image_annotations) for image_annotations in annotations.images.values())
    if assisted_count and kind_counts["mask"] - assisted_count < 2:
        return (
            f"{format_count(assisted_count, 'mask')} began as predictions. Such masks are trained on, but are no "
            "ground truth. Cross-validation needs two masks that were drawn on the bare image: give them with --masks."
        )
    if kind_counts["mask"] == 1:
        return "There is only one mask, and cross-validation needs two. Add a second; five give a useful estimate."
    if count_groups([result for result in results if result.kind == "mask" and result.confusion_entries]) > 1:
        return "No class occurs in two masks, so none can be validated. Add masks that contain the same classes."
    if kind_counts["mask"]:
        return (
            "The images with masks are near-duplicates of each other, which would overestimate the accuracy. "
            "Add a mask of a different scene."
        )
    if kind_counts["scribbles"]:
        return (
            "Scribbles avoid object boundaries, where most errors occur. Add two or more complete masks for an "
            "estimate or, in one large or georeferenced scene, two or more separate polygons of each class."
        )
    return "Tags and boxes do not show which pixels are correct. Add two or more complete masks for an estimate."
