"""Per-image uncertainty: how much of a predicted mask is likely to be wrong, estimated without ground truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import get_ignore_index
from segsprout.imaging.resize import resize_nearest
from segsprout.methods.base import Prediction

_CLASS_STATISTICS_GRID_SIDE = 64
_UNCERTAINTY_GRID_SIDE = 256
_HIGH_CONFIDENCE = 0.8
"""Above this confidence a pixel is hardly ever wrong, so its error probability is taken as 0."""
_LOW_CONFIDENCE = 0.3
"""Below this confidence a pixel is usually wrong, so its error probability is taken as 1."""
_BOUNDARY_ERROR_PROBABILITY = 0.6
"""Added on class boundaries, which an annotated mask would place a pixel or two elsewhere at any confidence."""
_MIN_ANNOTATION_PROBABILITY = 1e-3
"""Keeps the sum of the pixel weights positive."""
_PRESENCE_AREA_FRACTION = 0.004
"""A class whose expected area is this fraction of the image is taken to be present with probability 1 - 1/e."""
_OUTLIER_EXPONENT = 4
_EXTRAPOLATION_EXPONENT = 3
_MIN_THRESHOLD_FRACTION = 0.25
_MAX_THRESHOLD_FRACTION = 0.65
"""The bounds of the outlier threshold, as fractions of the interval from the median novelty to 1."""
_TUKEY_FENCE_FACTOR = 1.5


class ClassStatistics(NamedTuple):
    """One predicted class of one image. It is stored as a list, in this order.

    `area_fraction` is the fraction of the valid pixels that the class covers, and `mean_uncertainty` is the mean of
    1 - confidence over that area.
    """

    class_id: int
    area_fraction: float
    mean_uncertainty: float


@dataclass(frozen=True)
class NoveltyThresholds:
    """The novelty scores above which an image's review score is raised.

    Attributes:
        outlier_threshold: The highest novelty that is typical in the dataset.
        validated_threshold: The highest novelty that cross-validation covers.
    """

    outlier_threshold: float
    validated_threshold: float

    def adjust_error(self, error: float, novelty: float) -> float:
        """Raise an image's expected `error`, from 0 to 1, according to its `novelty`.

        The result equals `error` while `novelty` is below both thresholds. A model is overconfident on an outlier, so
        beyond `outlier_threshold` the error is amplified. Beyond `validated_threshold` it can be fully confident and
        wrong, so the result approaches 1 regardless of `error`.
        """
        outlier_excess = _compute_excess(novelty, self.outlier_threshold)
        extrapolation = _compute_excess(novelty, self.validated_threshold)
        correct_fraction = (1 - error) ** (1 + _OUTLIER_EXPONENT * outlier_excess)
        return float(1 - correct_fraction * (1 - extrapolation**_EXTRAPOLATION_EXPONENT))


@dataclass(frozen=True)
class Uncertainty:
    """The expected errors of one predicted mask, and the novelty of its image, all from 0 to 1.

    Attributes:
        pixel_uncertainty: The expected fraction of wrong pixels, according to the model's confidence.
        novelty: How unlike the training images the image is.
        iou_loss: The expected value of 1 - mean IoU; see `estimate_iou_loss`.
    """

    pixel_uncertainty: float
    novelty: float
    iou_loss: float

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> "Uncertainty":
        """Average a per-pixel error probability, weighted by the squared probability that the pixel is annotated.

        The maps are resized to a fixed grid, so that a class boundary contributes the same at any resolution.
        No-data pixels have no weight, and their outline is no boundary.
        """
        mask, confidence, annotation_probability = _resize_prediction_maps(prediction, _UNCERTAINTY_GRID_SIDE)
        is_valid = find_valid_pixels(mask)
        if not is_valid.any():
            return cls(pixel_uncertainty=0, novelty=0, iou_loss=0)
        # The ignore index is the largest value, so erosion disregards it as it is, and dilation once it is 0.
        kernel = np.ones((3, 3), np.uint8)
        is_boundary = cv2.dilate(mask * is_valid, kernel) > cv2.erode(mask, kernel)
        confidence_error = np.maximum(_HIGH_CONFIDENCE - confidence, 0) / (_HIGH_CONFIDENCE - _LOW_CONFIDENCE)
        error_probability = np.minimum(confidence_error + np.float32(_BOUNDARY_ERROR_PROBABILITY) * is_boundary, 1)
        pixel_uncertainty = np.average(error_probability, weights=is_valid * annotation_probability**2)
        class_statistics = _summarize_classes(mask, confidence, annotation_probability)
        return cls(
            pixel_uncertainty=round(float(pixel_uncertainty), 5),
            novelty=round(float(np.clip(prediction.novelty, 0, 1)), 5),
            iou_loss=estimate_iou_loss(class_statistics, prediction.expected_area_fractions),
        )


def estimate_iou_loss(
    class_statistics: Sequence[ClassStatistics], expected_area_fractions: Array | None = None
) -> float:
    """Return the expected value of 1 - mean IoU of one mask, in which a small class counts as much as a large one.

    A predicted class with mean uncertainty u has IoU (1 - u) / (1 + u), given as many false negatives as false
    positives. A class that the mask lacks has IoU 0. Each class is weighted by the probability that it is present,
    which rises with its entry in the (class_count,) `expected_area_fractions`, or with its correctly predicted area if
    that is larger.
    """
    areas = {} if expected_area_fractions is None else dict(enumerate(expected_area_fractions.tolist()))
    ious = {}
    for class_id, area_fraction, uncertainty in class_statistics:
        areas[class_id] = max(areas.get(class_id, 0), area_fraction * (1 - uncertainty))
        ious[class_id] = (1 - uncertainty) / (1 + uncertainty)
    presence_probabilities = -np.expm1(-np.array(list(areas.values())) / _PRESENCE_AREA_FRACTION)
    if not presence_probabilities.any():
        # Either no pixel is valid, or every pixel has a confidence of 0.
        return 1 if class_statistics else 0
    mean_iou = np.average([ious.get(class_id, 0) for class_id in areas], weights=presence_probabilities)
    return round(float(np.clip(1 - mean_iou, 0, 1)), 5)


def compute_novelty_thresholds(
    dataset_novelties: Sequence[float], validation_novelties: Sequence[float] = ()
) -> NoveltyThresholds:
    """Derive the thresholds from the novelty of the predicted images and of the held-out images.

    The outlier threshold is Tukey's upper fence; below it, novelty says little about errors that confidence does not.
    The validated threshold is one standard deviation above the highest held-out novelty. Both are clipped, so that
    they remain useful when many images are outliers.
    """
    if not dataset_novelties:
        return NoveltyThresholds(outlier_threshold=1, validated_threshold=1)
    median = float(np.median(dataset_novelties))
    validated_limit = 1.0
    if validation_novelties:
        median = min(median, float(np.median(validation_novelties)))
        validated_limit = max(validation_novelties) + float(np.std(validation_novelties))
    min_threshold = median + _MIN_THRESHOLD_FRACTION * (1 - median)
    max_threshold = median + _MAX_THRESHOLD_FRACTION * (1 - median)

    lower_quartile, upper_quartile = np.percentile(dataset_novelties, [25, 75])
    fence = upper_quartile + _TUKEY_FENCE_FACTOR * (upper_quartile - lower_quartile)
    outlier_threshold = float(np.clip(fence, min_threshold, max_threshold))
    max_validated_threshold = outlier_threshold + _MAX_THRESHOLD_FRACTION * (1 - outlier_threshold)
    return NoveltyThresholds(outlier_threshold, float(np.clip(validated_limit, min_threshold, max_validated_threshold)))


def compute_class_statistics(prediction: Prediction) -> list[ClassStatistics]:
    """Return the area and the mean uncertainty of each predicted class, in order of class id.

    Each pixel's uncertainty is multiplied by its annotation probability, so pixels that would be ignored add none.
    """
    return _summarize_classes(*_resize_prediction_maps(prediction, _CLASS_STATISTICS_GRID_SIDE))


def _summarize_classes(mask: Array, confidence: Array, annotation_probability: Array) -> list[ClassStatistics]:
    """Implement `compute_class_statistics` on the result of `_resize_prediction_maps`."""
    # Importing Numba is slow, and a run that reuses every mask does not need it.
    from segsprout.core.array_kernels import sum_by_label

    uncertainty = (annotation_probability * (1 - confidence)).astype(np.float32, copy=False)
    pixel_counts, uncertainty_sums = sum_by_label(mask.ravel(), uncertainty.ravel(), get_ignore_index(mask.dtype))
    class_ids = np.flatnonzero(pixel_counts)
    area_fractions = (pixel_counts[class_ids] / max(pixel_counts.sum(), 1)).round(4)
    mean_uncertainties = (uncertainty_sums[class_ids] / pixel_counts[class_ids]).round(4)
    rows = zip(class_ids.tolist(), area_fractions.tolist(), mean_uncertainties.tolist(), strict=True)
    return [ClassStatistics(*row) for row in rows]


def find_valid_pixels(predicted_mask: Mask) -> Array:
    """Return (H, W) booleans that are false at the no-data pixels, where a prediction has the ignore index."""
    return np.asarray(predicted_mask != get_ignore_index(predicted_mask.dtype))


def compute_mean_uncertainty(class_statistics: Iterable[ClassStatistics]) -> float:
    """Return an image's mean of 1 - confidence, from the statistics of its classes."""
    return sum(statistics.area_fraction * statistics.mean_uncertainty for statistics in class_statistics)


def _compute_excess(novelty: float, threshold: float) -> float:
    """Map the interval from `threshold` to 1 linearly onto 0 to 1. A lower `novelty` gives 0."""
    return max(novelty - threshold, 0) / max(1 - threshold, 1e-6)


def _resize_prediction_maps(prediction: Prediction, side: int) -> tuple[Array, Array, Array]:
    """Return the mask, the confidence and the annotation probability, each resized to (side, side)."""
    if prediction.annotation_probability is None:
        annotation_probability = np.ones((1, 1), np.float32)
    else:
        annotation_probability = np.maximum(prediction.annotation_probability, _MIN_ANNOTATION_PROBABILITY)
    shape = (side, side)
    return (
        resize_nearest(prediction.mask, shape),
        resize_nearest(prediction.confidence, shape),
        resize_nearest(annotation_probability, shape),
    )
