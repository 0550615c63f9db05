"""Pseudo-labels for the tokens of a scribbled image that no scribble touches.

Scribbles often cover one class, or only the errors. A classifier would then learn that whatever looks like this image,
in lighting or stain, has that class. So the rest of the image is labeled by a classifier that was fitted without it.
"""

from collections.abc import Sequence

import numpy as np

from segsprout.core.arrays import Array
from segsprout.methods.sprout.interactive_correction import ScribbleEvidence, regress_scribble_errors
from segsprout.methods.sprout.pixel_decoder import PixelDecoder
from segsprout.methods.sprout.self_training import count_pixel_votes
from segsprout.methods.sprout.stream_balance import HeldOutImage
from segsprout.methods.sprout.token_samples import TokenSamples


def complete_scribbled_images(
    held_out: Sequence[HeldOutImage], class_ids: Array, composition: Array, decoder: PixelDecoder
) -> list[TokenSamples]:
    """Return samples of the unscribbled tokens, weighted by their area and confidence.

    An image is skipped if it has a mask, or a class that the other folds lack. `class_ids` is (C,) ascending, and the
    (C, C) `composition` is as in `scribbles`.
    """
    samples = []
    for part in held_out:
        image = part.image
        if image.has_mask or not part.is_held_out.all():
            continue
        labeled = image.get_labeled()
        probabilities = part.token_probabilities @ composition
        predicted = decoder.classify_pixels(
            probabilities[image.tokens.patch_to_token], image.uniform_pixels, labeled.pixels
        )
        evidence = ScribbleEvidence.from_pixels(
            image.tokens, labeled.pixels, np.searchsorted(class_ids, labeled.class_ids), predicted, len(class_ids)
        )
        probabilities = regress_scribble_errors(
            probabilities, image.tokens, evidence, decoder.class_purities, decoder.config
        )
        weights = image.tokens.areas * probabilities.max(axis=1) ** decoder.config.coarse_decoder.sharpening_exponent
        weights[evidence.token_indices] = 0
        soft_labels = count_pixel_votes(image, probabilities, decoder)
        samples.append(TokenSamples(image.image_name, image.tokens.features, class_ids, soft_labels, weights))
    return samples
