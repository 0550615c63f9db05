"""Label propagation between the tokens of one image, over a fully connected feature affinity graph."""

import numpy as np

from segsprout.core.arrays import Array, l2_normalize
from segsprout.methods.sprout.config import SmoothingConfig
from segsprout.methods.sprout.encoder import TokenFeatures
from segsprout.solvers.mlp import MLPClassifier


def smooth_by_feature_affinity(tokens: TokenFeatures, probabilities: Array, config: SmoothingConfig) -> Array:
    """Average (M, C) `probabilities` between tokens with similar features, wherever they are in the image.

    Runs two steps of label spreading (Zhou et al.) with row-normalized affinities, where that of tokens i and j is
    exp(inverse_temperature × cosine similarity) × sqrt(area of token j). Returns (M, C) probabilities.
    """
    normalized_features = l2_normalize(tokens.features)
    affinities = normalized_features @ (config.inverse_temperature * normalized_features.T)
    np.exp(affinities, out=affinities)
    affinities *= np.sqrt(tokens.areas)
    affinities /= affinities.sum(axis=1, keepdims=True)
    smoothed = probabilities
    for _ in range(2):
        smoothed = config.alpha * (affinities @ smoothed) + (1 - config.alpha) * probabilities
    return smoothed


def predict_smoothed_proba(classifier: MLPClassifier, tokens: TokenFeatures, config: SmoothingConfig) -> Array:
    """Classify the tokens of one image and smooth the result. Returns (M, C) float32 probabilities."""
    return smooth_by_feature_affinity(tokens, classifier.predict_proba(tokens.features), config)
