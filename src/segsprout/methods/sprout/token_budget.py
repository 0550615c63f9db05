"""The choice of the token budget by held-out masks, for datasets that are large enough to repay the trial."""

import math
from collections.abc import Sequence

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_evenly
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.encoder import MAX_PCA_UNLABELED_IMAGES
from segsprout.methods.sprout.pixel_decoder import PixelDecoder
from segsprout.methods.sprout.scribbles import measure_composition
from segsprout.methods.sprout.stream_balance import predict_folds, score_token_stream
from segsprout.methods.sprout.training_data import TrainingData, build_training_data

_IMAGES_PER_TRIAL_IMAGE = 25
"""Time limit: the dataset must have this many images for each one that a trial encodes."""


def is_trial_worthwhile(image_count: int, annotations: DatasetAnnotations, config: SproutConfig) -> bool:
    """Return whether a trial adds little to the time for `image_count` images, and whether it can be judged.

    That takes masks: scribbles, boxes and tags do not show the boundaries, which a smaller budget harms first.
    """
    labeled_count = len(annotations.images)
    trial_count = labeled_count + config.token_classifier.augmented_image_count + MAX_PCA_UNLABELED_IMAGES
    return (
        labeled_count > 1
        and image_count >= _IMAGES_PER_TRIAL_IMAGE * trial_count
        and all(image.mask is not None for image in annotations.images.values())
    )


def select_token_budget(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    candidates: Sequence[SproutConfig],
    context: FeatureContext,
    executor: Executor,
) -> SproutConfig:
    """Return the first of the `candidates`, cheapest first, that predicts held-out masks as well as the last one."""
    labeled = [image for image in images if image.name in annotations.images]
    unlabeled = [image for image in images if image.name not in annotations.images]
    trial_images = labeled + sample_evenly(unlabeled, MAX_PCA_UNLABELED_IMAGES)
    scores = [
        _score_held_out_masks(build_training_data(trial_images, annotations, config, context, executor))
        for config in candidates
    ]
    return next(
        (config for config, score in zip(candidates, scores, strict=True) if score >= scores[-1]), candidates[-1]
    )


def _score_held_out_masks(data: TrainingData) -> float:
    """Return the cross-validated mean IoU of the token stream, or NaN if no fold can be held out."""
    if not data.token_samples:
        return math.nan
    class_ids = data.class_ids
    held_out = predict_folds(data.token_samples, data.labeled_images, class_ids, data.config)
    if not held_out:
        return math.nan
    decoder = PixelDecoder.from_composition(data.config, measure_composition(data.token_samples, class_ids))
    return score_token_stream(held_out, class_ids, decoder)
