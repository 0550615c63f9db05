"""Prediction that is conditioned on an image's tags and boxes, with each tag weighted by the tag noise model."""

from dataclasses import dataclass, replace

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations, find_class_ids
from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext, Prediction, StateDict
from segsprout.methods.probabilities import align_argmax
from segsprout.methods.sprout.encoder import TokenFeatures
from segsprout.methods.sprout.loading import load_base_predictor
from segsprout.methods.sprout.predictor import SproutPredictor
from segsprout.methods.sprout.serialization import TAG_CONDITIONED_KEY
from segsprout.methods.sprout.smoothing import smooth_by_feature_affinity
from segsprout.methods.sprout.weak_supervision.bags import PresenceLabels, WeakLabelSpace
from segsprout.methods.sprout.weak_supervision.box_constraints import BoxCoverage, clip_to_boxes
from segsprout.methods.sprout.weak_supervision.tag_noise import TagNoiseModel, max_pool_logits

_AREA_SAMPLE_SHAPE = (64, 64)
"""A mask is resized to this shape to estimate the areas of its classes quickly."""

# The stored keys. They are part of the model format and must not change.
_WEAK_SUPERVISION_WEIGHT_KEY = "reliance"
_LABEL_SPACE_FIELDS = {"tags.tagged": "is_tagged", "tags.boxed": "is_boxed"}
_NOISE_MODEL_FIELDS = {
    "tags.slopes": "slopes",
    "tags.offsets": "offsets",
    "tags.wrong": "false_positive_rates",
    "tags.missing": "false_negative_rates",
}


@dataclass(frozen=True)
class TagConditionedPredictor:
    """The `Predictor` of a model that was fitted with tags or boxes. It also predicts each image's tags."""

    base_predictor: SproutPredictor
    label_space: WeakLabelSpace
    """This and `noise_model` have an entry for each of the C classes of `base_predictor`."""
    noise_model: TagNoiseModel
    weak_supervision_weight: float
    """From 0 to 1: how much of the classes' supervision came from tags and boxes."""

    def predict(
        self, image: ImageSource, annotations: ImageAnnotations = NO_ANNOTATIONS, with_probabilities: bool = False
    ) -> Prediction:
        """Segment `image` on the calling thread, conditioned on all of its `annotations`."""
        base = self.base_predictor
        decoded = image.decode()
        tokens = base.encoder.encode_image(image, decoded)
        boxes = BoxCoverage.from_boxes(annotations.boxes, decoded.rgb.shape, tokens.patch_to_token)
        label_map = annotations.load_label_map()
        pixel_class_ids = []
        if label_map is not None:
            pixel_class_ids = [value for value in find_class_ids(label_map) if value != base.classes.ignore_index]
        labels = self.label_space.encode_labels(
            annotations.tags, boxes.class_ids, np.array(pixel_class_ids), has_complete_mask=False
        )

        probabilities = base.token_classifier.predict_proba(tokens.features)
        presence = self._estimate_presence(probabilities, labels)
        probabilities = self._condition_probabilities(tokens, probabilities, presence, labels, boxes)
        prediction = base.decode_prediction(decoded, tokens, probabilities, annotations, with_probabilities)
        mask = prediction.mask
        if annotations.boxes:
            mask = clip_to_boxes(mask, annotations.boxes, label_map)
            if prediction.probabilities is not None:
                align_argmax(prediction.probabilities, mask)

        candidate_tags = annotations.weak_class_ids.union(find_class_ids(mask), pixel_class_ids)
        return replace(prediction, mask=mask, tags=candidate_tags.difference(self._find_absent_classes(mask, presence)))

    def _estimate_presence(self, probabilities: Array, labels: PresenceLabels) -> Array:
        """Return the (C,) probability that each class is in the image, given its (M, C) token `probabilities`."""
        scores = max_pool_logits(probabilities)
        posterior = self.noise_model.predict_posterior(scores, labels.is_positive)
        presence = np.where(labels.is_observed | labels.is_positive, posterior, self.noise_model.predict_prior(scores))
        is_background = self.label_space.class_ids == self.base_predictor.classes.background_id
        presence[labels.is_verified | is_background] = 1
        return presence

    def _condition_probabilities(
        self, tokens: TokenFeatures, probabilities: Array, presence: Array, labels: PresenceLabels, boxes: BoxCoverage
    ) -> Array:
        """Weight (M, C) token `probabilities` by the classes' `presence` and boxes, smooth them, and fill the boxes."""
        config = self.base_predictor.config
        class_ids = self.label_space.class_ids
        # A model that was not trained on tags is not reweighted for the classes that the image's tags do not cover.
        uses_presence = labels.is_observed | (self.weak_supervision_weight > 0)
        class_weights = boxes.compute_class_coverage(class_ids) * np.where(uses_presence, presence, 1)
        probabilities = probabilities * class_weights.astype(np.float32) + np.float32(1e-20)
        probabilities /= probabilities.sum(axis=1, keepdims=True)

        probabilities = smooth_by_feature_affinity(tokens, probabilities, config.smoothing)
        # Tags do not mark where a small object ends, so its class includes some of its surroundings. A second
        # smoothing pass removes that halo.
        smoothed_twice = smooth_by_feature_affinity(tokens, probabilities, config.smoothing)
        weight = config.weak_supervision.second_smoothing_weight * self.weak_supervision_weight
        probabilities += weight * (smoothed_twice - probabilities)
        fill_fractions = config.weak_supervision.box_fill_fraction * ~self.base_predictor.decoder.is_class_thin
        return boxes.enforce_min_fill(probabilities, class_ids, tokens.areas, fill_fractions)

    def _find_absent_classes(self, mask: Mask, presence: Array) -> list[int]:
        """Return the ids of the classes that are probably absent, and cover less of `mask` than a mean region."""
        region_count = self.base_predictor.config.weak_supervision.region_count
        mask_ids, pixel_counts = np.unique(resize_nearest(mask, _AREA_SAMPLE_SHAPE), return_counts=True)
        large_ids = mask_ids[pixel_counts > pixel_counts.sum() / region_count]
        improbable_ids = self.label_space.class_ids[presence < 1 - presence]
        return [int(class_id) for class_id in np.setdiff1d(improbable_ids, large_ids)]

    def get_state_dict(self) -> StateDict:
        """Return the base predictor's state, extended by the label space and the noise model."""
        base_state = self.base_predictor.get_state_dict()
        values = dict(base_state.values)
        values[TAG_CONDITIONED_KEY] = True
        values[_WEAK_SUPERVISION_WEIGHT_KEY] = self.weak_supervision_weight
        arrays = dict(base_state.arrays)
        arrays |= {key: getattr(self.label_space, field) for key, field in _LABEL_SPACE_FIELDS.items()}
        arrays |= {key: getattr(self.noise_model, field) for key, field in _NOISE_MODEL_FIELDS.items()}
        return StateDict(values, arrays)

    @classmethod
    def from_state_dict(
        cls, state_dict: StateDict, classes: ClassTable, context: FeatureContext
    ) -> "TagConditionedPredictor":
        """Invert `get_state_dict`."""
        base_predictor = load_base_predictor(state_dict, classes, context)
        label_space_fields = {field: state_dict.arrays[key] for key, field in _LABEL_SPACE_FIELDS.items()}
        noise_model_fields = {field: state_dict.arrays[key] for key, field in _NOISE_MODEL_FIELDS.items()}
        return cls(
            base_predictor=base_predictor,
            label_space=WeakLabelSpace(class_ids=base_predictor.class_ids, **label_space_fields),
            noise_model=TagNoiseModel(**noise_model_fields),
            weak_supervision_weight=state_dict.values[_WEAK_SUPERVISION_WEIGHT_KEY],
        )
