"""Pseudo-labels for self-training: the whole decoder labels sampled pixels, which vote in their tokens."""

from collections.abc import Collection, Sequence

import numpy as np

from segsprout.core.arrays import Array
from segsprout.methods.sprout.pixel_decoder import PixelDecoder, softmax_columns
from segsprout.methods.sprout.pixel_training import SampledImage
from segsprout.methods.sprout.smoothing import predict_smoothed_proba
from segsprout.methods.sprout.token_samples import SampleMatrix, normalize_rows
from segsprout.solvers.mlp import MLPClassifier


def generate_pseudo_labels(
    images: Sequence[SampledImage],
    labeled_names: Collection[str],
    token_classifier: MLPClassifier,
    decoder: PixelDecoder,
    is_scribble_only: Array,
    composition: Array,
) -> SampleMatrix:
    """Label every token of the `images` outside `labeled_names` with the fractions of its pixels in each class.

    Scribbles follow the centers of objects, so the only labeled tokens that contain a boundary belong to thin classes,
    and a first classifier assigns every boundary to those. A prior by class area compensates, to the extent that the
    classes are (C,) `is_scribble_only`. The (C, C) `composition` converts the classifier's scribble classes to
    class fractions (see `scribbles`). Tokens are weighted by their area and confidence.
    """
    config = decoder.config
    probabilities = [predict_smoothed_proba(token_classifier, image.tokens, config.smoothing) for image in images]
    probabilities = [part @ composition for part in probabilities]
    class_areas = np.concatenate([image.tokens.areas for image in images]) @ np.concatenate(probabilities) + 1e-9
    class_prior = class_areas ** (config.self_training.class_prior_exponent * float(is_scribble_only.mean()))
    probabilities = [normalize_rows(part * class_prior) for part in probabilities]

    features = []
    soft_labels = []
    weights = []
    for image, part in zip(images, probabilities, strict=True):
        if image.image_name not in labeled_names:
            features.append(image.tokens.features)
            soft_labels.append(count_pixel_votes(image, part, decoder))
            weights.append(image.tokens.areas * part.max(axis=1) ** 2)
    return SampleMatrix(np.concatenate(features), np.concatenate(soft_labels), np.concatenate(weights))


def count_pixel_votes(image: SampledImage, token_probabilities: Array, decoder: PixelDecoder) -> Array:
    """Return the (M, C) fractions of each token's sampled pixels that `decoder` assigns to each class."""
    pixels = image.uniform_pixels
    decoder = decoder.adapt_to_image(pixels.features)
    coarse = decoder.fit_coarse_prediction(token_probabilities[image.tokens.patch_to_token], pixels.colors)
    sharpening = np.float32(decoder.config.coarse_decoder.sharpening_exponent)
    pixel_votes = softmax_columns(sharpening * decoder.compute_scores(coarse, pixels))
    # A token without a sampled pixel keeps its probabilities.
    token_votes = np.float32(1e-3) * token_probabilities
    np.add.at(token_votes, (image.uniform_pixel_tokens[:, None], coarse.class_indices), pixel_votes.T)
    return normalize_rows(token_votes)
