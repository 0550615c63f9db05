"""The choices that held-out labels make: the weight of each stream, the calibration, and what a scribble implies.

The labeled pixels are split into folds: by image, or by block if there is only one image. Both streams are fitted
without each fold, and predict it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from segsprout.core.arrays import Array
from segsprout.methods.sprout.bilateral_upsampling import PROBABILITY_FLOOR
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.pixel_decoder import PixelDecoder, blend_streams, compute_pixel_scores, softmax_columns
from segsprout.methods.sprout.pixel_training import PixelTrainingSet, SampledImage
from segsprout.methods.sprout.scribbles import estimate_composition
from segsprout.methods.sprout.smoothing import predict_smoothed_proba
from segsprout.methods.sprout.token_classifier import fit_token_classifier
from segsprout.methods.sprout.token_samples import TokenSamples, normalize_rows
from segsprout.solvers.mlp import MLPClassifier

FOLD_STEP_MULTIPLIER = 0.5
"""Held-out fits, here and in cross-validation, take half the optimizer steps."""
_BACKBONE_BAND_COUNT = 3
_CANDIDATE_PIXEL_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75)
_CANDIDATE_INVERSE_TEMPERATURES = 2 ** np.linspace(-1, 1, 9)


@dataclass(frozen=True)
class StreamBalance:
    """See `PixelDecoder` for the first two fields."""

    pixel_weight: float = 0
    inverse_temperature: float = 1
    composition: Array | None = None
    """(C, C) class composition of the scribbled tokens of the classes without a mask, or None if there are none."""
    class_ids: Array | None = None
    """(C,) ascending classes of `composition`."""

    def select_composition(self, class_ids: Array) -> Array:
        """Return the composition for some of its classes, or the identity if there is none."""
        identity = np.eye(len(class_ids), dtype=np.float32)
        if self.composition is None or self.class_ids is None:
            return identity
        indices = np.searchsorted(self.class_ids, class_ids)
        return normalize_rows(self.composition[np.ix_(indices, indices)] + np.float32(1e-6) * identity)


@dataclass(frozen=True)
class HeldOutImage:
    """The predictions for one image of both streams, fitted without one of its folds."""

    image: SampledImage
    is_held_out: Array
    """(N,) bool: the labeled pixels that are in the fold, and whose class the other folds show too."""
    token_probabilities: Array
    pixel_classifier: MLPClassifier


def select_stream_balance(
    held_out: Sequence[HeldOutImage],
    class_ids: Array,
    is_scribble_only: Array,
    decoder: PixelDecoder,
    band_count: int,
) -> StreamBalance:
    """Choose the balance that predicts the `held_out` pixels best.

    By default, the pixel classifier's weight is the fraction of the `band_count` bands that the backbone does not see.

    `is_scribble_only` is (C,) bool, for the ascending `class_ids`. `decoder` is the token stream's.
    """
    config = decoder.config
    default_weight = max(1 - _BACKBONE_BAND_COUNT / band_count, 0)
    if not held_out:
        return StreamBalance(default_weight)
    labels, weights = _concatenate_labels(held_out, class_ids)
    composition = None
    if is_scribble_only.any():
        estimate = _estimate_composition(held_out, class_ids, config.scribbles.composition_ridge)
        is_estimated = is_scribble_only & np.isin(np.arange(len(class_ids)), labels)
        composition = np.where(is_estimated[:, None], estimate, np.eye(len(class_ids), dtype=np.float32))

    token_scores = np.hstack([_compute_token_scores(part, decoder, composition) for part in held_out])
    pixel_scores = np.hstack([_compute_labeled_pixel_scores(part) for part in held_out])

    penalty = config.pixel_stream.selection_penalty
    if is_scribble_only.any() and len({part.image.image_name for part in held_out}) == 2:
        # Each fold learns from one image, where the pixel classifier cannot learn to ignore exposure as it does from
        # both. Scribbles also hide its gain at boundaries, so such folds would switch it off on thin structures.
        default_weight = max(default_weight, config.pixel_stream.two_image_pixel_weight)
        penalty = config.pixel_stream.two_image_selection_penalty

    def compute_penalized_iou(pixel_weight: float) -> float:
        predicted = blend_streams(token_scores, pixel_scores, pixel_weight).argmax(axis=0)
        mean_iou = compute_weighted_mean_iou(labels, predicted, weights, len(class_ids))
        return mean_iou - penalty * abs(pixel_weight - default_weight)

    pixel_weight = max(_CANDIDATE_PIXEL_WEIGHTS, key=compute_penalized_iou)
    if decoder.refiner is None or composition is not None:
        # Scribbles avoid the boundaries, where most errors are, so they would make the model overconfident.
        return StreamBalance(pixel_weight, 1, composition, class_ids)
    scores = blend_streams(token_scores, pixel_scores, pixel_weight)
    return StreamBalance(pixel_weight, _select_inverse_temperature(scores, labels, weights))


def score_token_stream(held_out: Sequence[HeldOutImage], class_ids: Array, decoder: PixelDecoder) -> float:
    """Return the mean IoU, from 0 to 1, of the token stream alone on the `held_out` pixels."""
    labels, weights = _concatenate_labels(held_out, class_ids)
    predicted = np.concatenate([_compute_token_scores(part, decoder, None).argmax(axis=0) for part in held_out])
    return compute_weighted_mean_iou(labels, predicted, weights, len(class_ids))


def reduce_distilled_weight(pixel_weight: float, band_count: int) -> float:
    """Return the pixel classifier's weight once the token stream has learned from its pseudo-labels.

    It is halved, as it would otherwise count twice. The tokens cannot learn what shows only in bands that the backbone
    does not see, so with such bands it is not reduced below the equal weight that it needs to overrule them.
    """
    min_weight = min(pixel_weight, 0.5) if band_count > _BACKBONE_BAND_COUNT else 0
    return max(pixel_weight / 2, min_weight)


def compute_weighted_mean_iou(labels: Array, predicted: Array, weights: Array, class_count: int) -> float:
    """Return the mean IoU, from 0 to 1, over the classes in the (N,) `labels`, of samples with (N,) `weights`."""
    intersections = np.bincount(labels, weights * (labels == predicted), class_count)
    label_areas = np.bincount(labels, weights, class_count)
    unions = label_areas + np.bincount(predicted, weights, class_count) - intersections
    return float(np.mean(intersections[label_areas > 0] / unions[label_areas > 0]))


def predict_folds(
    token_samples: Sequence[TokenSamples], images: Sequence[SampledImage], class_ids: Array, config: SproutConfig
) -> list[HeldOutImage]:
    """Run all of `list_fold_tasks` on the calling thread."""
    return [part for task in list_fold_tasks(token_samples, images, class_ids, config) for part in task()]


def list_fold_tasks(
    token_samples: Sequence[TokenSamples], images: Sequence[SampledImage], class_ids: Array, config: SproutConfig
) -> list[Callable[[], list[HeldOutImage]]]:
    """Return a function per fold, which fits both streams without it, unless the others show fewer than two classes."""
    training_set = PixelTrainingSet.from_images(images, class_ids)

    def predict_fold(fold: int) -> list[HeldOutImage]:
        known_ids = class_ids[np.unique(training_set.class_indices[training_set.folds != fold])]
        other_samples = [part for part in token_samples if part.fold != fold]
        if len(known_ids) < 2 or not other_samples:
            return []
        classifier = fit_token_classifier(other_samples, class_ids, config.token_classifier, FOLD_STEP_MULTIPLIER)
        noise_std = config.pixel_stream.classifier_noise_std
        pixel_classifier = training_set.fit_network(config, FOLD_STEP_MULTIPLIER, noise_std, excluded_fold=fold)
        held_out = []
        for image in images:
            labeled = image.get_labeled()
            is_held_out = (labeled.folds == fold) & np.isin(labeled.class_ids, known_ids)
            if is_held_out.any():
                probabilities = predict_smoothed_proba(classifier, image.tokens, config.smoothing)
                held_out.append(HeldOutImage(image, is_held_out, probabilities, pixel_classifier))
        return held_out

    return [partial(predict_fold, fold) for fold in np.unique(training_set.folds).tolist()]


def _concatenate_labels(held_out: Sequence[HeldOutImage], class_ids: Array) -> tuple[Array, Array]:
    """Return the (N,) indices into `class_ids`, and the (N,) weights, of all held-out pixels."""
    labels = np.concatenate([part.image.get_labeled().class_ids[part.is_held_out] for part in held_out])
    weights = np.concatenate([part.image.get_labeled().weights[part.is_held_out] for part in held_out])
    return np.searchsorted(class_ids, labels), weights


def _estimate_composition(held_out: Sequence[HeldOutImage], class_ids: Array, ridge: float) -> Array:
    """Average the pixel classifier's outputs by labeled class and by predicted token class, and compare the two."""
    one_hot = np.eye(len(class_ids), dtype=np.float32)
    # A class without held-out pixels or predicted tokens counts as recognized, and as pure.
    class_sums = one_hot.copy()
    token_sums = np.zeros_like(one_hot)
    for part in held_out:
        labels = np.searchsorted(class_ids, part.image.get_labeled().class_ids[part.is_held_out])
        class_sums += (softmax_columns(_compute_labeled_pixel_scores(part)) @ one_hot[labels]).T
        pixels = part.image.uniform_pixels
        token_labels = part.token_probabilities.argmax(axis=1)[part.image.uniform_pixel_tokens]
        token_sums += (
            softmax_columns(compute_pixel_scores(part.pixel_classifier, pixels.features)) @ one_hot[token_labels]
        ).T
    class_responses = normalize_rows(class_sums)
    return estimate_composition(class_responses, normalize_rows(token_sums + class_responses), ridge)


def _compute_token_scores(part: HeldOutImage, decoder: PixelDecoder, composition: Array | None) -> Array:
    """Return the token stream's (C, N) scores of the held-out pixels."""
    probabilities = part.token_probabilities if composition is None else part.token_probabilities @ composition
    image = part.image
    coarse = decoder.fit_coarse_prediction(probabilities[image.tokens.patch_to_token], image.uniform_pixels.colors)
    scores = np.full((probabilities.shape[1], part.is_held_out.sum()), np.log(PROBABILITY_FLOOR), np.float32)
    scores[coarse.class_indices] = decoder.compute_token_stream_scores(coarse, image.get_labeled().pixels)[
        :, part.is_held_out
    ]
    return scores


def _compute_labeled_pixel_scores(part: HeldOutImage) -> Array:
    return compute_pixel_scores(part.pixel_classifier, part.image.get_labeled().pixels.features[:, part.is_held_out])


def _select_inverse_temperature(scores: Array, labels: Array, weights: Array) -> float:
    """Temperature scaling (Guo et al.): return the factor on the (C, N) `scores` with the lowest Brier score.

    Unlike the log loss, that is not decided by the few regions that are confidently wrong.
    """

    def compute_brier_score(inverse_temperature: float) -> float:
        errors = softmax_columns(np.float32(inverse_temperature) * scores)
        errors[labels, np.arange(len(labels))] -= 1
        return float(np.einsum("cn,cn->n", errors, errors) @ weights)

    return float(min(_CANDIDATE_INVERSE_TEMPERATURES.tolist(), key=compute_brier_score))
