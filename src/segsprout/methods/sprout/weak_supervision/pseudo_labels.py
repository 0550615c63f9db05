"""Pseudo-labels for the segments without pixel labels: a blend of the prototypes' and the teacher's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array
from segsprout.methods.sprout.token_samples import TokenSamples, normalize_rows
from segsprout.methods.sprout.training_data import TrainingData
from segsprout.methods.sprout.weak_supervision.bags import NO_CLASS_ID, WeakLabelSpace
from segsprout.methods.sprout.weak_supervision.config import WeakSupervisionConfig
from segsprout.methods.sprout.weak_supervision.localization import LocalizationResult
from segsprout.methods.sprout.weak_supervision.prototype_adaptation import predict_segment_labels
from segsprout.methods.sprout.weak_supervision.prototypes import Prototypes
from segsprout.methods.sprout.weak_supervision.region_features import WeakImageFeatures, collect_tag_sets
from segsprout.methods.sprout.weak_supervision.teacher import Teacher, compute_prototype_iou, fit_teacher
from segsprout.methods.tag_diagnostics import compute_tag_hamming_distances

_MAX_PSEUDO_LABELED_SEGMENTS = 60_000
"""Time limit: the step count of the token classifier grows with the number of its samples."""


@dataclass(frozen=True, kw_only=True)
class PseudoLabeler:
    """Converts a weakly labeled image to training samples of the token classifier."""

    config: WeakSupervisionConfig
    class_ids: Array
    """(C + 1,) classes of the prototypes."""
    prototypes: Prototypes
    prototype_weights: Array
    """(C + 1,) fraction of each prototype's probability that is kept. The teacher distributes the remainder."""
    teacher: Teacher | None = None
    """None if the pixel labels are too few to train one."""
    min_sample_weight: float = 1
    """Relative weight of a segment whose pseudo-label only repeats the teacher, in an image without pixel labels."""

    @property
    def weak_supervision_weight(self) -> float:
        """From 0 to 1: how much of the named classes' supervision comes from tags and boxes."""
        return float(self.prototype_weights[:-1].mean())

    def label_image(self, image: WeakImageFeatures, is_allowed: Array) -> TokenSamples:
        """Return a sample for every segment of `image`. Segments with pixel labels or without a class get weight 0."""
        class_weights = image.boxes.compute_class_coverage(self.class_ids) * np.append(is_allowed, True)
        probabilities = predict_segment_labels(self.prototypes, image, class_weights, self.config)
        information = np.ones(len(probabilities))
        if self.teacher is not None:
            teacher_probabilities = self.teacher.predict_proba(image) * class_weights
            information = self._measure_information(probabilities, teacher_probabilities)
            probabilities = self._blend_predictions(probabilities, teacher_probabilities)
        # Pixel labels show how much of its box a class fills, which for a thin one is little.
        fill_fractions = self.config.box_fill_fraction * self.prototype_weights
        probabilities = image.boxes.enforce_min_fill(probabilities, self.class_ids, image.areas, fill_fractions)

        labels = self.class_ids[probabilities.argmax(axis=1)]
        class_ids = np.setdiff1d(labels, NO_CLASS_ID)
        # What only repeats the teacher stays soft: a hard label would erase a class that is a minority of its segments.
        soft_labels = normalize_rows(probabilities @ (self.class_ids[:, None] == class_ids) + 1e-9)
        soft_labels *= 1 - information[:, None]
        soft_labels += information[:, None] * (labels[:, None] == class_ids)
        # The teacher extends a scribble over all that shares its image's lighting. Label completion does not.
        min_weight = 0 if len(image.pixel_class_ids) else self.min_sample_weight
        weights = image.areas * np.minimum(min_weight + information, 1)
        return TokenSamples(
            image_name=image.image_name,
            features=image.features,
            class_ids=class_ids,
            soft_labels=soft_labels,
            weights=weights * (labels != NO_CLASS_ID) * ~image.pixel_label_fractions.any(axis=1),
        )

    def _measure_information(self, prototype_probabilities: Array, teacher_probabilities: Array) -> Array:
        """Return (P,) values from 0 to 1: how much the weak labels add to the teacher's prediction in each segment.

        They add the prototypes' part of the blend, and the probability that they removed from `teacher_probabilities`.
        """
        prototype_mass = prototype_probabilities @ self.prototype_weights
        remaining_teacher_mass = teacher_probabilities.sum(axis=1)
        return np.asarray(np.clip(prototype_mass + 1 - remaining_teacher_mass, 0, 1))

    def _blend_predictions(self, prototype_probabilities: Array, teacher_probabilities: Array) -> Array:
        """Scale the (P, C + 1) prototype probabilities by their weights, and fill each row up to 1 from the teacher."""
        # The prototypes decide the segments where all classes of the teacher are excluded.
        teacher_probabilities = teacher_probabilities + np.float32(1e-6) * prototype_probabilities
        blended = prototype_probabilities * self.prototype_weights
        remainders = (1 - blended.sum(axis=1)).clip(0)
        blended += teacher_probabilities * (remainders / teacher_probabilities.sum(axis=1))[:, None]
        return np.asarray(blended)


def fit_pseudo_labeler(
    data: TrainingData,
    images: Sequence[WeakImageFeatures],
    label_space: WeakLabelSpace,
    localization: LocalizationResult,
) -> PseudoLabeler:
    """Fit the teacher if there are enough pixel labels, and weight each prototype against it.

    A prototype's weight is the weak labels' fraction of its class's total evidence, in equivalent tagged images.
    """
    config = data.config.weak_supervision
    prototypes = localization.prototypes
    class_ids = label_space.append_background_id(data.classes.background_id)
    pixel_evidence = _compute_pixel_label_evidence(images, class_ids, config)
    if not (config.tags_per_mask and pixel_evidence.any()):
        full_weights = np.ones(len(class_ids), np.float32)
        return PseudoLabeler(config=config, class_ids=class_ids, prototypes=prototypes, prototype_weights=full_weights)

    labeled_indices = [index for index, image in enumerate(images) if len(image.pixel_class_ids)]
    labeled_images = [images[index] for index in labeled_indices]
    teacher = fit_teacher(data, class_ids)

    # Tags can mislead, as when a class occurs in only one kind of scene. The pixel labels reveal that.
    predictions = []
    for index in labeled_indices:
        is_allowed = np.append(localization.is_allowed[index], True)
        predictions.append(predict_segment_labels(prototypes, images[index], is_allowed, config))
    ious = compute_prototype_iou(labeled_images, predictions, teacher, class_ids)
    weak_evidence = _compute_weak_label_evidence(images, class_ids, config)
    weak_evidence = weak_evidence * ious**config.agreement_exponent + 1e-6
    return PseudoLabeler(
        config=config,
        class_ids=class_ids,
        prototypes=prototypes,
        prototype_weights=(weak_evidence / (weak_evidence + pixel_evidence)).astype(np.float32),
        teacher=teacher,
        min_sample_weight=len(data.token_samples) / len(images),
    )


def _compute_pixel_label_evidence(
    images: Sequence[WeakImageFeatures], class_ids: Array, config: WeakSupervisionConfig
) -> Array:
    """Return the (C + 1,) number of tagged images that are as informative as each class's masks and scribbles."""
    is_labeled = np.array([np.isin(class_ids, image.pixel_class_ids) for image in images])
    has_complete_mask = np.array([image.has_complete_mask for image in images])
    mask_counts = is_labeled[has_complete_mask].sum(axis=0)
    scribble_counts = is_labeled[~has_complete_mask].sum(axis=0)
    # One scribbled image counts as nothing: the prototypes also fit its scribbles, and generalize from them better.
    scribble_evidence = config.tags_per_labeled_image * np.maximum(scribble_counts - 1, 0) ** 2
    return np.asarray(config.tags_per_mask * mask_counts + scribble_evidence)


def _compute_weak_label_evidence(
    images: Sequence[WeakImageFeatures], class_ids: Array, config: WeakSupervisionConfig
) -> Array:
    """Return the (C + 1,) number of images whose tags separate each class from the most similar one, plus its boxes'.

    The background is treated as a tag that every image has.
    """
    tag_distances = compute_tag_hamming_distances(collect_tag_sets(images), class_ids[:-1])
    box_counts = np.sum([np.isin(class_ids, image.boxes.class_ids) for image in images], axis=0)
    return np.asarray(tag_distances.min(axis=1)[:-1] + config.tags_per_labeled_image * box_counts)


def subsample_pseudo_labels(pseudo_labeled: Sequence[TokenSamples]) -> list[TokenSamples]:
    """Return about `_MAX_PSEUDO_LABELED_SEGMENTS` samples at most, divided equally among the classes.

    The weights compensate for the sampling. Images without any weight are dropped.
    """
    pseudo_labeled = [samples for samples in pseudo_labeled if samples.weights.any()]
    if not pseudo_labeled:
        return []
    class_ids = np.concatenate([samples.class_ids for samples in pseudo_labeled])
    image_masses = np.concatenate([samples.weights @ samples.soft_labels for samples in pseudo_labeled])
    # Indexed by class id.
    class_masses = np.bincount(class_ids, image_masses)
    samples_per_class = _MAX_PSEUDO_LABELED_SEGMENTS / np.count_nonzero(class_masses)

    rng = np.random.default_rng(0)
    subsampled = []
    for samples in pseudo_labeled:
        sampling_weights = samples.weights / (samples.soft_labels @ class_masses[samples.class_ids] + 1e-12)
        max_count = min(math.ceil(samples_per_class * sampling_weights.sum()), int(np.count_nonzero(sampling_weights)))
        subsampled.append(samples.sample_by_priority(sampling_weights + 1e-12, max_count, rng))
    return subsampled
