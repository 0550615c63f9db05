"""Training from tags and boxes: localize their classes, pseudo-label the images, and fit the sprout model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.methods.sprout.predictor import SproutPredictor
from segsprout.methods.sprout.stream_balance import FOLD_STEP_MULTIPLIER
from segsprout.methods.sprout.training import fit_predictor
from segsprout.methods.sprout.training_data import TrainingData
from segsprout.methods.sprout.weak_supervision.bags import InstanceBags, WeakLabelSpace
from segsprout.methods.sprout.weak_supervision.localization import LocalizationResult, localize_classes
from segsprout.methods.sprout.weak_supervision.predictor import TagConditionedPredictor
from segsprout.methods.sprout.weak_supervision.pseudo_labels import fit_pseudo_labeler, subsample_pseudo_labels
from segsprout.methods.sprout.weak_supervision.region_features import WeakImageFeatures, collect_tag_sets
from segsprout.methods.sprout.weak_supervision.tag_noise import fit_tag_noise_model, max_pool_logits
from segsprout.methods.sprout.weak_supervision.undertagged_classes import (
    find_undertagged_classes,
    ignore_unreliable_absences,
)
from segsprout.methods.tag_diagnostics import describe_ambiguous_tags


@dataclass(frozen=True, kw_only=True)
class WeaklySupervisedFitResult:
    """The `FitResult` of training on annotations that include tags or boxes."""

    predictor: TagConditionedPredictor | SproutPredictor
    notes: Sequence[str]
    training_data: TrainingData
    """Holds the samples of the masks and scribbles, and no pseudo-labels."""
    weak_images: Sequence[WeakImageFeatures]
    trains_on_weak_labels: bool
    """If false, tags are not trained on, and only condition the prediction of the images that have them."""

    def refit_excluding(self, image_names: Collection[str]) -> TagConditionedPredictor | SproutPredictor:
        """Fit a predictor without these images, with fewer steps, on the calling thread."""
        excluded = set(image_names)
        return _fit_weak_predictor(
            self.training_data.exclude_images(excluded),
            [image for image in self.weak_images if image.image_name not in excluded],
            self.trains_on_weak_labels,
            FOLD_STEP_MULTIPLIER,
        )


def fit_weakly_supervised(
    data: TrainingData, images: Sequence[WeakImageFeatures], trains_on_weak_labels: bool
) -> WeaklySupervisedFitResult:
    """Discard the tags of undertagged classes, fit a predictor on the calling thread, and report problems with tags."""
    undertagged_ids = find_undertagged_classes(images, data.classes.background_id, data.config.weak_supervision)
    if undertagged_ids:
        images = [replace(image, tags=image.tags - undertagged_ids) if image.tags else image for image in images]
    return WeaklySupervisedFitResult(
        notes=_describe_tag_problems(images, data.classes, undertagged_ids, trains_on_weak_labels),
        predictor=_fit_weak_predictor(data, images, trains_on_weak_labels),
        training_data=data,
        weak_images=images,
        trains_on_weak_labels=trains_on_weak_labels,
    )


def _describe_tag_problems(
    images: Sequence[WeakImageFeatures],
    classes: ClassTable,
    undertagged_ids: Collection[int],
    trains_on_weak_labels: bool,
) -> list[str]:
    """Return messages for the user about tags that are ambiguous, redundant or mostly missing."""
    if trains_on_weak_labels:
        localized_ids: set[int] = set()
        for image in images:
            localized_ids.update(image.pixel_class_ids.tolist(), image.boxes.class_ids.tolist())
        notes = describe_ambiguous_tags(collect_tag_sets(images), classes, localized_ids)
    else:
        notes = [
            "The tags are too few or too similar to add to the masks and scribbles, so they are not used for training. "
            "They only guide the masks of the tagged images."
        ]
    if undertagged_ids:
        class_names = ", ".join(classes.names[class_id] for class_id in sorted(undertagged_ids))
        notes.append(
            "Most images that seem to contain these classes lack the tag, "
            f"so they are learned from masks and scribbles only: {class_names}."
        )
    return notes


def _fit_weak_predictor(
    data: TrainingData, images: Sequence[WeakImageFeatures], trains_on_weak_labels: bool, step_multiplier: float = 1.0
) -> TagConditionedPredictor | SproutPredictor:
    """Fit a predictor, which is a plain `SproutPredictor` if no tag or box names a class."""
    config = data.config.weak_supervision
    background_id = data.classes.background_id
    label_space = WeakLabelSpace.from_images(images, background_id)
    if not (label_space.is_tagged | label_space.is_boxed).any():
        if not data.token_samples:
            raise SegsproutError("No tag or box names a class. Check the labels with `segsprout check`.")
        return fit_predictor(data, step_multiplier)
    if not trains_on_weak_labels:
        predictor = fit_predictor(data, step_multiplier)
        return _fit_tag_conditioning(predictor, images, label_space, weak_supervision_weight=0)
    label_space = ignore_unreliable_absences(label_space, images, config)
    bags = InstanceBags.from_images(images, label_space, background_id, config)
    localization = localize_classes(bags, config, step_multiplier)
    del bags  # They can be large, and the remaining steps do not need them.
    return fit_on_pseudo_labels(data, images, label_space, localization, step_multiplier)


def fit_on_pseudo_labels(
    data: TrainingData,
    images: Sequence[WeakImageFeatures],
    label_space: WeakLabelSpace,
    localization: LocalizationResult,
    step_multiplier: float = 1.0,
) -> TagConditionedPredictor:
    """Fit the sprout model on the pixel labels in `data` and on pseudo-labels for `images`."""
    labeler = fit_pseudo_labeler(data, images, label_space, localization)
    # These pseudo-labels replace those of self-training where they are the main supervision. Otherwise they need not
    # repeat the teacher: self-training does that better, with the pixel stream.
    self_training_images = () if labeler.weak_supervision_weight > 0.5 else data.self_training_images
    if self_training_images:
        labeler = replace(labeler, min_sample_weight=0)
    pseudo_labeled = [
        labeler.label_image(image, is_allowed)
        for image, is_allowed in zip(images, localization.is_allowed, strict=True)
        if not image.has_complete_mask
    ]

    merged_data = replace(
        data,
        token_samples=[*data.token_samples, *subsample_pseudo_labels(pseudo_labeled)],
        self_training_images=self_training_images,
        embeddings={image.image_name: image.embedding for image in images},
    )
    predictor = fit_predictor(merged_data, step_multiplier)
    return _fit_tag_conditioning(predictor, images, label_space, labeler.weak_supervision_weight)


def _fit_tag_conditioning(
    predictor: SproutPredictor,
    images: Sequence[WeakImageFeatures],
    label_space: WeakLabelSpace,
    weak_supervision_weight: float,
) -> TagConditionedPredictor:
    """Fit the tag noise model on the presence scores of `predictor`, and wrap both in one predictor."""
    anchor_fraction = predictor.config.weak_supervision.anchor_fraction
    label_space = label_space.reindex_classes(predictor.class_ids)
    classifier = predictor.token_classifier
    scores = [max_pool_logits(classifier.predict_proba(image.features.astype(np.float32))) for image in images]
    presence = label_space.encode_images(images)
    noise_model = fit_tag_noise_model(np.array(scores), presence.is_positive, presence.is_observed, anchor_fraction)
    return TagConditionedPredictor(predictor, label_space, noise_model, weak_supervision_weight)
