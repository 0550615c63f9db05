"""Per-image statistics of a run's predictions, and their aggregation into a review ranking and dataset totals."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segsprout.evaluation.accuracy_estimation import PredictionStatistics
from segsprout.evaluation.cross_validation import ValidationResult
from segsprout.evaluation.review_ranking import RankedImage, rank_images
from segsprout.evaluation.uncertainty import (
    ClassStatistics,
    Uncertainty,
    compute_class_statistics,
    compute_mean_uncertainty,
    compute_novelty_thresholds,
    estimate_iou_loss,
    find_valid_pixels,
)
from segsprout.methods.base import Prediction

_STATISTICS_KEYS = {
    "pixel_uncertainty": "unsure",
    "novelty": "novelty",
    "iou_loss": "iou_loss",
    "pixel_count": "pixels",
    "class_statistics": "shares",
}
"""The stored key, in the manifest, of each field of `ImageStatistics`."""


@dataclass(frozen=True)
class ImageStatistics:
    """What the manifest stores of one prediction, so that a later run can review the mask without predicting again."""

    pixel_uncertainty: float
    novelty: float
    iou_loss: float
    pixel_count: int
    class_statistics: Sequence[ClassStatistics]

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {key: getattr(self, field_name) for field_name, key in _STATISTICS_KEYS.items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "ImageStatistics":
        """Invert `to_json`. Format version 1 stored no IoU loss, so it is derived from the class statistics."""
        class_statistics = [ClassStatistics(*row) for row in values[_STATISTICS_KEYS["class_statistics"]]]
        if _STATISTICS_KEYS["iou_loss"] not in values:
            values = {**values, _STATISTICS_KEYS["iou_loss"]: estimate_iou_loss(class_statistics)}
        fields = {field_name: values[key] for field_name, key in _STATISTICS_KEYS.items()}
        fields["class_statistics"] = class_statistics
        return cls(**fields)


def summarize_prediction(prediction: Prediction) -> dict[str, Any]:
    """Return the statistics that `PredictionAggregator.add_image` takes, as JSON values in the manifest's format."""
    uncertainty = Uncertainty.from_prediction(prediction)
    return ImageStatistics(
        pixel_uncertainty=uncertainty.pixel_uncertainty,
        novelty=uncertainty.novelty,
        iou_loss=uncertainty.iou_loss,
        pixel_count=int(np.count_nonzero(find_valid_pixels(prediction.mask))),
        class_statistics=compute_class_statistics(prediction),
    ).to_json()


class _PredictedImage(NamedTuple):
    """The values that the aggregator keeps per image. `mean_uncertainty` is the mean of 1 - confidence."""

    name: str
    uncertainty: Uncertainty
    mean_uncertainty: float
    pixel_count: int


class PredictionAggregator:
    """Accumulates the statistics of a run's predicted masks, one image at a time, in constant memory per image.

    `validation_results` sets the range of novelty that cross-validation covers.
    """

    def __init__(self, validation_results: Sequence[ValidationResult]) -> None:
        self._validation_novelties = [result.novelty for result in validation_results]
        self._predicted_images: list[_PredictedImage] = []
        # Pixel counts and sums of 1 - confidence, by class id and in total.
        self._predicted_class_areas: defaultdict[int, float] = defaultdict(float)
        self._class_uncertainty_sums: defaultdict[int, float] = defaultdict(float)
        self._predicted_area = 0.0
        self._uncertainty_sum = 0.0

    def add_image(self, name: str, statistics: Mapping[str, Any]) -> None:
        """Add the result of `summarize_prediction` for one image whose mask is a prediction."""
        image = ImageStatistics.from_json(statistics)
        for class_id, area_fraction, class_uncertainty in image.class_statistics:
            area = area_fraction * image.pixel_count
            self._predicted_class_areas[class_id] += area
            self._class_uncertainty_sums[class_id] += area * class_uncertainty
            self._predicted_area += area
            self._uncertainty_sum += area * class_uncertainty
        uncertainty = Uncertainty(image.pixel_uncertainty, image.novelty, image.iou_loss)
        mean_uncertainty = compute_mean_uncertainty(image.class_statistics)
        self._predicted_images.append(_PredictedImage(name, uncertainty, mean_uncertainty, image.pixel_count))

    def rank_images(self) -> list[RankedImage]:
        """Return the images with predicted masks, in order of decreasing review score."""
        uncertainties = {image.name: image.uncertainty for image in self._predicted_images}
        return rank_images(uncertainties, self._validation_novelties)

    def compute_statistics(self) -> PredictionStatistics | None:
        """Return the totals that the accuracy estimate needs, or None if no pixel was predicted."""
        if not self._predicted_area:
            return None
        novelties = [image.uncertainty.novelty for image in self._predicted_images]
        thresholds = compute_novelty_thresholds(novelties, self._validation_novelties)
        # These start from the plain mean of 1 - confidence, to be comparable with that of the held-out images.
        adjusted_uncertainties = [
            thresholds.adjust_error(image.mean_uncertainty, image.uncertainty.novelty)
            for image in self._predicted_images
        ]
        pixel_counts = [image.pixel_count for image in self._predicted_images]
        return PredictionStatistics(
            image_count=len(self._predicted_images),
            mean_uncertainty=self._uncertainty_sum / self._predicted_area,
            novelty_adjusted_uncertainty=float(np.average(adjusted_uncertainties, weights=pixel_counts)),
            class_uncertainties={
                class_id: self._class_uncertainty_sums[class_id] / area
                for class_id, area in self._predicted_class_areas.items()
            },
        )
