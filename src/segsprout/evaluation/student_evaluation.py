"""Comparison of a student with its teacher on held-out images, and calibration of its confidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.executor import Executor
from segsprout.evaluation.metrics import compute_class_metrics, compute_confusion_counts, compute_metrics
from segsprout.methods.student.predictor import StudentPredictor
from segsprout.methods.student.teaching import LabeledImage

_INVERSE_TEMPERATURES = np.geomspace(1 / 4, 2, 61)


@dataclass(frozen=True)
class Agreement:
    """A student's predictions on held-out images, for C classes and N sampled pixels."""

    student: StudentPredictor
    image_count: int
    counts: Array
    """(3, C) `compute_confusion_counts` over all pixels, with the teacher's masks as the ground truth."""
    student_probabilities: Array
    """(N, C)."""
    teacher_probabilities: Array
    annotation_probabilities: Array
    """(N,) the teacher's."""
    labeled_class_ids: frozenset[int] = frozenset()
    """The classes in the dataset's labels, which the sampled images may lack."""

    @classmethod
    def measure(cls, student: StudentPredictor, images: Sequence[LabeledImage], executor: Executor) -> "Agreement":
        """Predict the held-out `images`, each of which has a `sample`."""
        results = executor.map(partial(_compare_image, student), images, "Comparing the student with the teacher")
        counts, *samples = zip(*results, strict=True)
        student_sample, teacher_sample, annotation_sample = map(np.concatenate, samples)
        return cls(student, len(images), np.sum(counts, axis=0), student_sample, teacher_sample, annotation_sample)

    @property
    def mean_iou(self) -> float:
        return compute_metrics(self.counts).mean_iou

    @property
    def unverified_class_names(self) -> list[str]:
        """The classes that occur in a label or a sampled mask, but not in both a training and a held-out mask."""
        training_ids = set(self.student.class_ids.tolist())
        held_out_ids = set(np.flatnonzero(self.counts[1]).tolist())
        class_ids = (training_ids | held_out_ids | self.labeled_class_ids) - (training_ids & held_out_ids)
        return [self.student.classes.names[class_id] for class_id in sorted(class_ids)]

    @property
    def expected_iou_loss(self) -> float:
        """The points of mean IoU that the student loses, if true classes follow the teacher's probabilities.

        Unlike the agreement, this discounts the pixels about which the teacher is itself uncertain. It gives the
        student no credit for correcting the teacher, so it tends to exceed the true loss.
        """
        truth = self.teacher_probabilities * self.annotation_probabilities[:, None]
        is_present = np.isin(np.arange(truth.shape[1]), self.teacher_probabilities.argmax(axis=1))

        def compute_expected_mean_iou(probabilities: Array) -> float:
            class_ids = probabilities.argmax(axis=1)
            count_classes = partial(np.bincount, class_ids, minlength=truth.shape[1])
            intersections = count_classes(truth[np.arange(len(truth)), class_ids])
            unions = truth.sum(axis=0) + count_classes(self.annotation_probabilities) - intersections
            return float(100 * np.mean(intersections[is_present] / np.maximum(unions[is_present], 1e-9)))

        return compute_expected_mean_iou(self.teacher_probabilities) - compute_expected_mean_iou(
            self.student_probabilities
        )

    def calibrate_student(self) -> StudentPredictor:
        """Return the student with a mean confidence equal to the teacher's mean probability of the student's class.

        Its uncertainty then includes both the teacher's own errors and the student's departures from it. The accuracy
        estimate, which follows the uncertainty of the predicted masks, relies on that.
        """
        class_ids = self.student_probabilities.argmax(axis=1)
        rows = np.arange(len(class_ids))
        error_probabilities = 1 - self.teacher_probabilities[rows, class_ids]
        odds = self.student_probabilities / self.student_probabilities[rows, class_ids, None]
        mean_uncertainties = [
            np.mean(1 - 1 / np.sum(odds ** np.float32(beta), axis=1)) for beta in _INVERSE_TEMPERATURES
        ]
        best_index = np.abs(np.array(mean_uncertainties) - error_probabilities.mean()).argmin()
        return replace(
            self.student,
            network=replace(self.student.network, inverse_temperature=float(_INVERSE_TEMPERATURES[best_index])),
            annotation_probability=float(np.average(self.annotation_probabilities, weights=error_probabilities + 1e-6)),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the `agreement` object of summary.json. A class that the teacher's masks lack has no IoU."""
        _, ious = compute_class_metrics(self.counts)
        fractions = 100 * self.counts[1] / self.counts[1].sum()
        return {
            "images": self.image_count,
            "pixel_accuracy": round(compute_metrics(self.counts).pixel_accuracy, 1),
            "mean_iou": round(self.mean_iou, 1),
            "expected_iou_loss": round(self.expected_iou_loss, 1),
            "unverified_classes": self.unverified_class_names,
            "classes": [
                {"name": name, "iou": None if np.isnan(iou) else round(iou, 1), "percent_of_pixels": round(fraction, 2)}
                for name, iou, fraction in zip(
                    self.student.classes.names, ious.tolist(), fractions.tolist(), strict=True
                )
            ],
        }


def _compare_image(student: StudentPredictor, item: LabeledImage) -> tuple[Array, Array, Array, Array]:
    """Return one image's part of the arrays of `Agreement`."""
    prediction = student.predict(item.image, with_probabilities=True)
    sample = item.sample
    assert sample is not None and prediction.probabilities is not None
    class_count = len(student.classes)
    return (
        compute_confusion_counts(item.label_map, prediction.mask, class_count),
        prediction.probabilities.reshape(-1, class_count)[sample.pixel_indices],
        sample.probabilities,
        sample.annotation_probabilities,
    )
