"""Correction of a prediction by the image's own scribbles, without retraining.

Where the decoder contradicts a scribble, the token's shortfall of the scribble's class is interpolated by kernel ridge
regression to the tokens that are similar and nearby. A scribble that agrees with the prediction changes nothing.
"""

from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array, Mask, l2_normalize, segment_mean
from segsprout.core.classes import get_ignore_index
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.encoder import TokenFeatures
from segsprout.methods.sprout.pixel_decoder import PixelBatch, PixelDecoder, PixelMap
from segsprout.methods.sprout.token_samples import normalize_rows

_MAX_CHECKED_PIXELS_PER_CLASS = 10_000
_MAX_ANCHOR_COUNT = 600
"""Time limit: only the scribbled tokens with the largest residuals enter the regression."""


@dataclass(frozen=True)
class ScribbleEvidence:
    """What the scribbles of an image show in the A tokens that they touch."""

    token_indices: Array
    """(A,) ascending."""
    class_fractions: Array
    """(A, C) fraction of the token's scribbled pixels in each class."""
    error_rates: Array
    """(A,) fraction of them to which the decoder gives another class."""

    @classmethod
    def from_pixels(
        cls, tokens: TokenFeatures, pixels: PixelBatch, labels: Array, predicted: Array, class_count: int
    ) -> "ScribbleEvidence":
        """Group N scribbled `pixels` by token. `labels` and `predicted` are (N,) indices below `class_count`."""
        token_indices, rows = np.unique(pixels.find_tokens(tokens.patch_to_token), return_inverse=True)
        counts = np.bincount(rows * class_count + labels, minlength=len(token_indices) * class_count)
        error_rates = np.bincount(rows, predicted != labels) / np.bincount(rows)
        return cls(token_indices, normalize_rows(counts.reshape(-1, class_count)), error_rates.astype(np.float32))


def correct_with_scribbles(
    probabilities: Array,
    class_ids: Array,
    tokens: TokenFeatures,
    scribbles: Mask,
    decoder: PixelDecoder,
    pixel_map: PixelMap,
) -> tuple[Array, Array]:
    """Correct the (M, C) token `probabilities` of `class_ids` toward the image's (H, W) `scribbles`.

    Returns the class ids, to which those that occur only in `scribbles` are appended, and the probabilities.
    """
    pixel_indices = np.flatnonzero(scribbles != get_ignore_index(scribbles.dtype)).astype(np.int32)
    if not pixel_indices.size:
        return class_ids, probabilities
    # Each class is thinned separately, so that a dot beside a large painted area is kept.
    scribbled_ids = scribbles.ravel()[pixel_indices]
    strides = np.bincount(scribbled_ids) // _MAX_CHECKED_PIXELS_PER_CLASS + 1
    is_checked = np.random.default_rng(0).random(len(pixel_indices)) * strides[scribbled_ids] < 1
    scribbled_ids = scribbled_ids[is_checked]
    pixels = pixel_map.gather_pixels(pixel_indices[is_checked])
    predicted = decoder.classify_pixels(probabilities[tokens.patch_to_token], pixel_map.gather_uniform_pixels(), pixels)

    new_ids = np.setdiff1d(scribbled_ids, class_ids)
    class_ids = np.concatenate([class_ids, new_ids])
    order = np.argsort(class_ids)
    labels = order[np.searchsorted(class_ids, scribbled_ids, sorter=order)]
    return class_ids, regress_scribble_errors(
        np.pad(probabilities, ((0, 0), (0, len(new_ids)))),
        tokens,
        ScribbleEvidence.from_pixels(tokens, pixels, labels, predicted, len(class_ids)),
        np.pad(decoder.class_purities, (0, len(new_ids)), constant_values=1),
        decoder.config,
    )


def regress_scribble_errors(
    probabilities: Array, tokens: TokenFeatures, evidence: ScribbleEvidence, class_purities: Array, config: SproutConfig
) -> Array:
    """Return the (M, C) `probabilities`, moved so that contradicted tokens reach the (C,) `class_purities`."""
    anchors = evidence.token_indices
    min_probabilities = evidence.class_fractions * class_purities
    # The other classes give way in proportion to their probability above the minimum.
    surplus = np.maximum(probabilities[anchors] - min_probabilities, 1e-9)
    targets = min_probabilities + (1 - min_probabilities.sum(axis=1, keepdims=True)) * normalize_rows(surplus)
    residuals = evidence.error_rates[:, None] * (targets - probabilities[anchors])
    largest_first = np.argsort(-np.abs(residuals).sum(axis=1), kind="stable")[:_MAX_ANCHOR_COUNT]
    anchors = anchors[largest_first]

    kernel = _compute_kernel(tokens, anchors, config)
    regularized_gram = kernel[anchors] + config.correction.ridge * np.eye(len(anchors), dtype=np.float32)
    corrected = probabilities + kernel @ np.linalg.solve(regularized_gram, residuals[largest_first])
    return normalize_rows(np.maximum(corrected, 0.01 * probabilities))


def _compute_kernel(tokens: TokenFeatures, anchors: Array, config: SproutConfig) -> Array:
    """Return the (M, A) kernel with the A `anchors`, which decays with the distances in features and in the image."""
    features = l2_normalize(tokens.features)
    patch_to_token = tokens.patch_to_token
    patch_positions = np.indices(patch_to_token.shape).reshape(2, -1).T / np.sqrt(patch_to_token.size)
    positions = segment_mean(patch_positions, patch_to_token.ravel(), np.ones(patch_to_token.size))
    feature_distances = 1 - features @ features[anchors].T
    image_distances = np.hypot(*(positions[:, axis, None] - positions[anchors, axis] for axis in range(2)))
    exponents = config.smoothing.inverse_temperature * feature_distances + image_distances / config.correction.radius
    return np.asarray(np.exp(-exponents))
