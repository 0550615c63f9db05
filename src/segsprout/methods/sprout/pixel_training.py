"""Training of the pixel stream: the band transform, the sampling of labeled pixels, and the two MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import get_ignore_index
from segsprout.methods.sprout.bilateral_upsampling import PROBABILITY_FLOOR
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.encoder import TokenFeatures
from segsprout.methods.sprout.pixel_decoder import PixelBatch, PixelDecoder
from segsprout.methods.sprout.token_samples import reweight_classes, sample_by_priority
from segsprout.solvers.mlp import MLPClassifier, fit_mlp

_MAX_CANDIDATES_PER_CLASS = 20_000
_BOUNDARY_WINDOW = np.ones((9, 9), np.uint8)
_BATCH_SIZE = 512
_REFINER_NOISE_STD = 0.1
_CONTEXT_SCALE = np.float32(2)
"""Brings the refiner's context inputs, which lie between 0 and about 1, to the spread of the standardized features."""


@dataclass(frozen=True)
class LabeledPixels:
    """N labeled pixels of one image, with (N,) class ids, importance weights and folds."""

    pixels: PixelBatch
    class_ids: Array
    weights: Array
    """The fraction of the image that each pixel represents."""
    folds: Array


@dataclass(frozen=True)
class SampledImage:
    """An image reduced to its tokens and some of its pixels, on which any decoder can be evaluated."""

    image_name: str
    tokens: TokenFeatures
    uniform_pixels: PixelBatch
    """A few pixels per patch."""
    labeled: LabeledPixels | None = None
    has_mask: bool = False

    @property
    def uniform_pixel_tokens(self) -> Array:
        """(N,) the token that contains each of `uniform_pixels`."""
        return self.uniform_pixels.find_tokens(self.tokens.patch_to_token)

    def get_labeled(self) -> LabeledPixels:
        assert self.labeled is not None
        return self.labeled


def sample_labeled_pixels(label_map: Mask, max_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample up to `max_count` labeled pixels of the (H, W) `label_map`, oversampling boundaries and small classes.

    Returns their ascending int32 row-major indices, and the fraction of the image that each represents.
    """
    labels = label_map.ravel()
    class_areas = np.bincount(labels, minlength=get_ignore_index(label_map.dtype) + 1)
    class_areas[-1] = 0
    # A first, uniform sample of each large class bounds the work on a large image.
    candidate_fractions = np.minimum(_MAX_CANDIDATES_PER_CLASS / np.maximum(class_areas, 1), 1).astype(np.float32)
    candidate_fractions[-1] = 0
    candidates = np.flatnonzero(rng.random(len(labels), np.float32) < candidate_fractions[labels])
    candidate_labels = labels[candidates]
    candidate_weights = 1 / candidate_fractions[candidate_labels]

    is_near_boundary = cv2.morphologyEx(label_map, cv2.MORPH_GRADIENT, _BOUNDARY_WINDOW).ravel()[candidates] > 0
    priorities = candidate_weights / np.sqrt(class_areas[candidate_labels]) * (1 + 2 * is_near_boundary)
    selected, inclusion_probabilities = sample_by_priority(priorities, max_count, rng)
    weights = candidate_weights[selected] / (inclusion_probabilities * label_map.size)
    return candidates[selected].astype(np.int32), weights


@dataclass(frozen=True)
class PixelTrainingSet:
    """The N labeled pixels of several images, concatenated."""

    features: Array
    """(N, F) float32, standardized by `feature_means` and `feature_stds`."""
    feature_means: Array
    feature_stds: Array
    class_indices: Array
    """(N,) from 0 to `class_count` - 1."""
    class_count: int
    weights: Array
    folds: Array

    @classmethod
    def from_images(cls, images: Sequence[SampledImage], class_ids: Array) -> "PixelTrainingSet":
        """Concatenate the labeled pixels of `images`, whose classes must be among the ascending `class_ids`."""
        parts = [image.get_labeled() for image in images]
        features = np.concatenate([part.pixels.features.T for part in parts])
        means = features.mean(axis=0)
        # Features are of the order of 1, so one that is constant in the training set is not amplified.
        stds = features.std(axis=0) + np.float32(0.01)
        return cls(
            features=np.ascontiguousarray((features - means) / stds),
            feature_means=means,
            feature_stds=stds,
            class_indices=np.searchsorted(class_ids, np.concatenate([part.class_ids for part in parts])),
            class_count=len(class_ids),
            weights=np.concatenate([part.weights for part in parts]),
            folds=np.concatenate([part.folds for part in parts]),
        )

    def fit_network(
        self,
        config: SproutConfig,
        step_multiplier: float,
        input_noise_std: float,
        *,
        excluded_fold: int | None = None,
        context: Array | None = None,
        log_prior: Array | None = None,
    ) -> MLPClassifier:
        """Fit an MLP on the features and an optional (N, 2 C) `context`. It takes them unstandardized afterwards."""
        inputs = self.features
        means = self.feature_means
        stds = self.feature_stds
        if context is not None:
            inputs = np.hstack([inputs, _CONTEXT_SCALE * context])
            means = np.pad(means, (0, context.shape[1]))
            stds = np.pad(stds, (0, context.shape[1]), constant_values=1 / _CONTEXT_SCALE)
        one_hot = np.zeros((len(inputs), self.class_count), np.float32)
        one_hot[np.arange(len(inputs)), self.class_indices] = 1
        weights = np.where(self.folds == excluded_fold, 0, self.weights)
        targets, weights = reweight_classes(one_hot, weights, config.token_classifier.class_balance_exponent)
        # A class with a short scribble is still sampled often enough to be learned.
        class_weights = np.bincount(self.class_indices, weights, self.class_count)
        weights *= np.maximum(class_weights.sum() / _BATCH_SIZE / (class_weights + 1e-12), 1)[self.class_indices]
        network = fit_mlp(
            inputs,
            targets,
            weights,
            step_count=round(step_multiplier * config.pixel_stream.step_count),
            hidden_size=config.pixel_stream.hidden_size,
            batch_size=_BATCH_SIZE,
            input_noise_std=input_noise_std,
            log_prior=log_prior,
        )
        hidden_weight = network.hidden_weight / stds[:, None]
        # A class without sampled pixels, such as one from tags, gets the mean logit instead of a low one.
        class_fractions = (weights @ targets / weights.sum()).astype(np.float32)
        is_sampled = np.bincount(self.class_indices, minlength=self.class_count) > 0
        return MLPClassifier(
            hidden_weight=hidden_weight,
            hidden_bias=network.hidden_bias - means @ hidden_weight,
            output_weight=is_sampled * (network.output_weight - (network.output_weight @ class_fractions)[:, None]),
            output_bias=is_sampled * (network.output_bias - network.output_bias @ class_fractions),
        )


def measure_component_ranges(images: Sequence[SampledImage], component_count: int) -> Array:
    """Return `PixelDecoder.component_ranges` for the sampled pixels of `images`."""
    values = np.hstack([image.uniform_pixels.features[:component_count] for image in images])
    return np.array([values.min(axis=1), values.max(axis=1)])


def fit_refiner(
    images: Sequence[SampledImage],
    token_probabilities: Sequence[Array],
    class_ids: Array,
    decoder: PixelDecoder,
    step_multiplier: float,
) -> MLPClassifier:
    """Fit the refiner to correct the (M, C) `token_probabilities` of each image toward its labeled pixels."""
    training_set = PixelTrainingSet.from_images(images, class_ids)
    class_count = len(class_ids)
    log_prior = np.full((len(training_set.features), class_count), np.log(PROBABILITY_FLOOR), np.float32)
    context = np.zeros((len(training_set.features), 2 * class_count), np.float32)
    start = 0
    for image, probabilities in zip(images, token_probabilities, strict=True):
        coarse = decoder.fit_coarse_prediction(probabilities[image.tokens.patch_to_token], image.uniform_pixels.colors)
        scores, image_context = coarse.compute_scores(image.get_labeled().pixels.colors)
        rows = slice(start, start + scores.shape[1])
        log_prior[rows, coarse.class_indices] = scores.T
        context[rows, np.concatenate([coarse.class_indices, class_count + coarse.class_indices])] = image_context.T
        start = rows.stop
    return training_set.fit_network(
        decoder.config, step_multiplier, _REFINER_NOISE_STD, context=context, log_prior=log_prior
    )
