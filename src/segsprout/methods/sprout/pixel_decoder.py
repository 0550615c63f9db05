"""The two-stream decoder, which gives every pixel a class from the token probabilities and its filter responses.

A pixel's class scores are a weighted product of experts:

    scores = (1 - w) × (coarse + refiner_weight × residual) + w × log p

`coarse` is the token stream (see `coarse_decoder`). `residual` comes from the refiner, an MLP that sees both the filter
responses and the token stream, and so learns where a boundary or a thin structure lies within a patch. `p` comes from
the pixel classifier, which sees only the filter responses. Held-out labels choose its weight w (see `stream_balance`).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile
from segsprout.imaging.resize import resize_nearest
from segsprout.methods.probabilities import align_argmax
from segsprout.methods.sprout.bilateral_upsampling import PROBABILITY_FLOOR
from segsprout.methods.sprout.coarse_decoder import CoarsePrediction, ColorBatch, ColorMap
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.pixel_features import ScaleSpace
from segsprout.methods.sprout.postprocessing import remove_small_components
from segsprout.solvers.mlp import MLPClassifier

_PIXELS_PER_CHUNK = 8000
"""Keeps the intermediate arrays of pixel classification in the processor's cache. Each chunk holds the GIL briefly."""


@dataclass(frozen=True)
class PixelBatch:
    """N pixels of one image: their (F, N) filter responses, and their colors."""

    features: Array
    colors: ColorBatch

    def find_tokens(self, patch_to_token: Array) -> Array:
        """Return the (N,) token that contains each pixel, given the (rows, columns) token of each patch."""
        return np.asarray(patch_to_token.ravel()[self.colors.upsampler.patch_indices])


@dataclass(frozen=True)
class PixelMap:
    """The filtered pixels of one image. `scale_space` is None if the decoder has no pixel stream."""

    color_map: ColorMap
    scale_space: ScaleSpace | None

    def gather_pixels(self, pixel_indices: Array) -> PixelBatch:
        """Return the pixels at (N,) int32 row-major indices."""
        features = np.zeros((0, len(pixel_indices)), np.float32)
        if self.scale_space is not None:
            features = self.scale_space.gather_features(pixel_indices)
        return PixelBatch(features, self.color_map.gather_colors(pixel_indices))

    def gather_uniform_pixels(self) -> PixelBatch:
        return self.gather_pixels(self.color_map.sample_pixel_indices())


@dataclass(frozen=True)
class DecodedLabels:
    """The result of decoding an image of shape (H, W)."""

    class_indices: Array
    """(H, W) uint16 index of each pixel's most probable class."""
    confidence: Array
    """(H, W) float32 probability of that class."""
    probabilities: Array | None
    """(H, W, C) float32, if they were requested."""


@dataclass(frozen=True)
class _ColumnNetwork:
    """Some inputs and outputs of an `MLPClassifier`, arranged for arrays that have a column for each pixel.

    As relu(x + b) = max(x, -b) + b, the hidden bias moves into `output_bias`, which saves a pass over the activations.
    """

    hidden_weight: Array
    min_activations: Array
    output_weight: Array
    output_bias: Array

    @classmethod
    def from_classifier(
        cls, network: MLPClassifier, input_rows: Array | slice, class_indices: Array | slice
    ) -> "_ColumnNetwork":
        return cls(
            hidden_weight=network.hidden_weight[input_rows].T,
            min_activations=-network.hidden_bias,
            output_weight=network.output_weight[:, class_indices].T,
            output_bias=(network.hidden_bias @ network.output_weight + network.output_bias)[class_indices],
        )

    def compute_logits(self, inputs: Array, scale: float = 1) -> Array:
        """Return the (K, N) logits of (D, N) `inputs`, times `scale`."""
        hidden = self.hidden_weight @ inputs
        _clip_rows(hidden, self.min_activations)
        logits = self.output_weight @ hidden
        _shift_and_scale_rows(logits, self.output_bias, np.float32(scale))
        return np.asarray(logits)


@dataclass(frozen=True, kw_only=True)
class PixelDecoder:
    """The trained parts of the decoder, for C classes and F filter responses."""

    config: SproutConfig
    class_purities: Array
    """(C,) the fraction of its token that each class typically fills: near 1 for large objects, low for thin ones."""
    component_ranges: Array | None = None
    """(2, K) the lowest and highest smoothed value of each band component in the training images."""
    refiner_scale: float = 1
    refiner: MLPClassifier | None = None
    """Has F inputs for the filter responses, then C for the probabilities' square roots and C for the color scores."""
    pixel_classifier: MLPClassifier | None = None
    pixel_weight: float = 0
    """The weight w of `pixel_classifier`, which may be None if this is 0."""
    inverse_temperature: float = 1
    """Factor on the scores that calibrates the probabilities."""

    @classmethod
    def from_composition(cls, config: SproutConfig, composition: Array) -> "PixelDecoder":
        """Return a decoder without networks, for tokens with the (C, C) class `composition` (see `scribbles`)."""
        return cls(config=config, class_purities=get_class_purities(composition))

    @property
    def _max_ignored_probability(self) -> float:
        return 1 - self.config.pixel_stream.confident_probability

    @property
    def is_class_thin(self) -> Array:
        """(C,) bool: whether the class is known to be a minority of its own tokens, as a crack is."""
        return np.asarray(self.class_purities <= 0.5)

    @property
    def uses_pixel_stream(self) -> bool:
        """Whether `decode` needs a scale space."""
        return self.refiner is not None or self.pixel_weight > 0

    def adapt_to_image(self, uniform_features: Array) -> "PixelDecoder":
        """Weight the pixel stream by the fraction of an image that lies within the training images' values.

        Its networks would otherwise extrapolate under another exposure or stain, to which the tokens are robust.
        `uniform_features` is (F, N), for a uniform sample of the image's pixels.
        """
        if self.component_ranges is None or not self.uses_pixel_stream:
            return self
        low, high = self.component_ranges[..., None]
        values = uniform_features[: len(low)]
        fraction = float(np.mean(((low <= values) & (values <= high)).all(axis=0)))
        return replace(self, refiner_scale=fraction, pixel_weight=fraction * self.pixel_weight)

    def fit_coarse_prediction(self, patch_probabilities: Array, color_sample: ColorBatch) -> CoarsePrediction:
        """Fit the token stream to one image. If the pixel classifier has a weight, no class is ruled out."""
        min_probability = 0 if self.pixel_weight else self._max_ignored_probability * self.class_purities
        return CoarsePrediction.fit(patch_probabilities, color_sample, min_probability, self.config.coarse_decoder)

    def compute_token_stream_scores(self, coarse: CoarsePrediction, pixels: PixelBatch) -> Array:
        """Return the (K, N) coarse scores plus the refiner's residual, for the K classes of `coarse`."""
        return replace(self, pixel_weight=0).compute_scores(coarse, pixels)

    def compute_scores(self, coarse: CoarsePrediction, pixels: PixelBatch) -> Array:
        """Return the (K, N) unnormalized, uncalibrated log-probabilities of both streams together."""
        return self._create_scorer(coarse)(pixels)

    def _create_scorer(self, coarse: CoarsePrediction) -> Callable[[PixelBatch], Array]:
        """Return `compute_scores` for one image. The refiner's weights for its classes are selected only once."""
        refiner = None
        if self.refiner is not None:
            class_count = len(self.refiner.output_bias)
            feature_count = len(self.refiner.hidden_weight) - 2 * class_count
            context_rows = feature_count + np.concatenate([coarse.class_indices, class_count + coarse.class_indices])
            input_rows = np.concatenate([np.arange(feature_count), context_rows])
            refiner = _ColumnNetwork.from_classifier(self.refiner, input_rows, coarse.class_indices)

        def compute_scores(pixels: PixelBatch) -> Array:
            if refiner is None:
                scores, _ = coarse.compute_scores(pixels.colors)
            else:
                inputs = np.empty((refiner.hidden_weight.shape[1], pixels.features.shape[1]), np.float32)
                inputs[:feature_count] = pixels.features
                scores, _ = coarse.compute_scores(pixels.colors, context=inputs[feature_count:])
                scores += refiner.compute_logits(inputs, self.refiner_scale * self.config.pixel_stream.refiner_weight)
            if self.pixel_classifier is None or not self.pixel_weight:
                return scores
            pixel_scores = compute_pixel_scores(self.pixel_classifier, pixels.features)
            return blend_streams(scores, pixel_scores, self.pixel_weight)

        return compute_scores

    def classify_pixels(self, patch_probabilities: Array, uniform_pixels: PixelBatch, pixels: PixelBatch) -> Array:
        """Return the (N,) index of the most probable class of some `pixels` of an image."""
        decoder = self.adapt_to_image(uniform_pixels.features)
        coarse = decoder.fit_coarse_prediction(patch_probabilities, uniform_pixels.colors)
        return np.asarray(coarse.class_indices[decoder.compute_scores(coarse, pixels).argmax(axis=0)])

    def decode(
        self, pixel_map: PixelMap, patch_probabilities: Array, with_probabilities: bool = False
    ) -> DecodedLabels:
        """Label every pixel of an image, given its (rows, columns, C) `patch_probabilities`."""
        shape = pixel_map.color_map.shape
        uniform_pixels = pixel_map.gather_uniform_pixels()
        decoder = self.adapt_to_image(uniform_pixels.features)
        coarse = decoder.fit_coarse_prediction(patch_probabilities, uniform_pixels.colors)
        is_decoded = decoder._select_patches(coarse)
        calibrated_patches = patch_probabilities**self.inverse_temperature
        calibrated_patches /= calibrated_patches.sum(axis=2, keepdims=True)
        labels = resize_nearest(calibrated_patches.argmax(axis=2).astype(np.uint16), shape).ravel()
        confidence = resize_nearest(calibrated_patches.max(axis=2), shape).ravel()
        probabilities = np.empty((0, patch_probabilities.shape[2]), np.float32)
        if with_probabilities:
            probabilities = resize_nearest(calibrated_patches, shape).reshape(len(labels), -1)

        compute_scores = decoder._create_scorer(coarse)
        for pixel_indices in split_into_chunks(pixel_map.color_map.list_patch_pixels(is_decoded)):
            scores = compute_scores(pixel_map.gather_pixels(pixel_indices))
            best_rows = subtract_column_maxima(scores)
            odds = np.exp(np.multiply(scores, np.float32(self.inverse_temperature), out=scores), out=scores)
            _store_pixels(odds, best_rows, coarse.class_indices, pixel_indices, labels, confidence, probabilities)
        remove_small_components(labels.reshape(shape), confidence.reshape(shape), is_decoded.size, self.class_purities)
        if not with_probabilities:
            return DecodedLabels(labels.reshape(shape), confidence.reshape(shape), None)
        align_argmax(probabilities, labels)
        return DecodedLabels(labels.reshape(shape), confidence.reshape(shape), probabilities.reshape(*shape, -1))

    def _select_patches(self, coarse: CoarsePrediction) -> Array:
        """Return (rows, columns) bool: the patches whose pixels are classified one by one."""
        if self.pixel_weight:
            return np.ones(coarse.patch_probabilities.shape[:2], np.bool_)
        # A thin class is present in a patch at a much lower probability than a large one.
        evidence = coarse.patch_probabilities / self.class_purities[coarse.class_indices]
        patch_labels = coarse.patch_probabilities.argmax(axis=2)
        np.put_along_axis(evidence, patch_labels[..., None], 0, axis=2)
        return find_uncertain_patches(patch_labels, evidence.max(axis=2) > self._max_ignored_probability)


def get_class_purities(composition: Array) -> Array:
    return np.asarray(np.maximum(np.diagonal(composition), np.float32(1e-3)))


def find_uncertain_patches(patch_labels: Array, is_ambiguous: Array) -> Array:
    """Return (rows, columns) bool: whether a patch's 3×3 neighborhood holds two labels, or an ambiguous patch."""
    neighborhood = np.ones((3, 3), np.uint8)
    is_near_boundary = cv2.morphologyEx(patch_labels.astype(np.uint16), cv2.MORPH_GRADIENT, neighborhood) > 0
    return np.asarray(is_near_boundary | (cv2.dilate(is_ambiguous.view(np.uint8), neighborhood) > 0))


def split_into_chunks(pixel_indices: Array) -> Iterator[Array]:
    for start in range(0, len(pixel_indices), _PIXELS_PER_CHUNK):
        yield pixel_indices[start : start + _PIXELS_PER_CHUNK]


def compute_pixel_scores(pixel_classifier: MLPClassifier, features: Array) -> Array:
    """Return the (C, N) log-probabilities of (F, N) `features`, with the same floor as the token stream's."""
    scores = _ColumnNetwork.from_classifier(pixel_classifier, slice(None), slice(None)).compute_logits(features)
    probabilities = softmax_columns(scores)
    probabilities += PROBABILITY_FLOOR
    return np.log(probabilities, out=probabilities)


def blend_streams(token_scores: Array, pixel_scores: Array, pixel_weight: float) -> Array:
    return np.asarray(np.float32(1 - pixel_weight) * token_scores + np.float32(pixel_weight) * pixel_scores)


def softmax_columns(scores: Array) -> Array:
    """Overwrite each column of the (C, N) float32 `scores` with its softmax, and return the same array."""
    subtract_column_maxima(scores)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=0)
    return scores


@jit_compile
def _clip_rows(values: Array, minima: Array) -> None:
    """Raise each row of the (K, N) `values` to at least its entry of the (K,) `minima`."""
    for row in range(len(values)):
        minimum = minima[row]
        for i in range(values.shape[1]):
            values[row, i] = max(values[row, i], minimum)


@jit_compile
def _shift_and_scale_rows(values: Array, offsets: Array, scale: np.float32) -> None:
    for row in range(len(values)):
        offset = offsets[row]
        for i in range(values.shape[1]):
            values[row, i] = (values[row, i] + offset) * scale


@jit_compile
def _store_pixels(
    odds: Array,
    best_rows: Array,
    class_indices: Array,
    pixel_indices: Array,
    labels: Array,
    confidence: Array,
    probabilities: Array,
) -> None:
    """Write N pixels to `pixel_indices` of the flat `labels`, `confidence` and, unless it is empty, `probabilities`.

    `odds` is (K, N) for the classes `class_indices`, and is 1 at the (N,) `best_rows`.
    """
    class_count, pixel_count = odds.shape
    sums = odds[0].copy()
    for row in range(1, class_count):
        for i in range(pixel_count):
            sums[i] += odds[row, i]
    for i in range(pixel_count):
        index = np.uint32(pixel_indices[i])
        max_probability = np.float32(1) / sums[i]
        labels[index] = class_indices[best_rows[i]]
        confidence[index] = max_probability
        if len(probabilities):
            for column in range(probabilities.shape[1]):
                probabilities[index, column] = 0
            for row in range(class_count):
                probabilities[index, class_indices[row]] = odds[row, i] * max_probability


@jit_compile
def subtract_column_maxima(scores: Array) -> Array:
    """Shift each column of the (C, N) float32 `scores` to a maximum of 0, and return the (N,) rows of the maxima.

    The scores are also bounded below, which keeps their exponentials out of the slow subnormal range.
    """
    class_count, pixel_count = scores.shape
    maxima = scores[0].copy()
    best_rows = np.zeros(pixel_count, np.int32)
    for row in range(1, class_count):
        for i in range(pixel_count):
            is_higher = scores[row, i] > maxima[i]
            best_rows[i] = np.int32(row) if is_higher else best_rows[i]
            maxima[i] = scores[row, i] if is_higher else maxima[i]
    for row in range(class_count):
        for i in range(pixel_count):
            scores[row, i] = max(scores[row, i] - maxima[i], np.float32(-20))
    return best_rows
