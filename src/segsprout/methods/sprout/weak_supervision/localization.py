"""Localization of the named classes: denoise the tags, then fit the prototypes on the corrected tags."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from segsprout.core.arrays import Array, l2_normalize
from segsprout.methods.sprout.weak_supervision.bags import InstanceBags
from segsprout.methods.sprout.weak_supervision.config import WeakSupervisionConfig
from segsprout.methods.sprout.weak_supervision.prototype_init import initialize_prototypes
from segsprout.methods.sprout.weak_supervision.prototypes import Prototypes, fit_prototypes
from segsprout.methods.sprout.weak_supervision.tag_noise import fit_tag_noise_model, max_pool_logits
from segsprout.solvers.neighbours import nearest_neighbours


@dataclass(frozen=True)
class LocalizationResult:
    """The fitted `prototypes`, and the corrected tags: `is_allowed` (I, C) marks the classes each image may contain."""

    prototypes: Prototypes
    is_allowed: Array


def localize_classes(
    bags: InstanceBags, config: WeakSupervisionConfig, step_multiplier: float = 1.0
) -> LocalizationResult:
    """Estimate which classes each image contains, and fit the prototypes on that estimate.

    `step_multiplier` scales the number of optimizer steps.
    """
    is_allowed = bags.is_positive | ~bags.is_observed
    directions = initialize_prototypes(bags, bags.is_positive, config.candidate_image_count)
    # A class needs more tags than there are folds for its tags to be checked against each other.
    is_checked = bags.is_observed & ~bags.is_verified & (bags.is_positive.sum(axis=0) > config.fold_count)
    if config.fold_count > 1 and is_checked.any():
        scores = _compute_out_of_fold_scores(bags, is_allowed, directions, config, step_multiplier)
        is_present = _infer_presence(bags, scores, config)
        if (is_checked & bags.is_positive & ~is_present).any():
            # False tags that outnumber a class's true ones mislead its prototype, which then rejects the true ones too.
            is_present |= bags.is_positive & _infer_presence(bags, _compute_neighbor_scores(bags), config)
        is_allowed = np.where(is_checked, is_present, is_allowed)
        directions = initialize_prototypes(bags, bags.is_positive & is_allowed, config.candidate_image_count)
    return LocalizationResult(fit_prototypes(bags, is_allowed, directions, config, step_multiplier), is_allowed)


def _infer_presence(bags: InstanceBags, scores: Array, config: WeakSupervisionConfig) -> Array:
    """Return (I, C) bool: whether each class is more likely present than absent, given its tag and (I, C) `scores`."""
    noise_model = fit_tag_noise_model(scores, bags.is_positive, bags.is_observed, config.anchor_fraction)
    joint_present, joint_absent = noise_model.compute_joint_probabilities(scores, bags.is_positive)
    return np.asarray(joint_present > joint_absent)


def _compute_neighbor_scores(bags: InstanceBags) -> Array:
    """Return (I, C) presence scores: the logit of each tag's frequency in the sqrt(I) / 2 most similar other images.

    Two pseudo-counts shrink that frequency toward the one in all images.
    """
    mean_features = l2_normalize((bags.areas[:, None] @ bags.features)[:, 0])
    neighbors = nearest_neighbours(mean_features, max(math.isqrt(len(mean_features)) // 2, 1)).indices
    overall_frequencies = (bags.is_positive.sum(axis=0) + 0.5) / (bags.is_observed.sum(axis=0) + 1)
    tag_counts = bags.is_positive[neighbors].sum(axis=1) + 2 * overall_frequencies
    return np.asarray(logit(tag_counts / (bags.is_observed[neighbors].sum(axis=1) + 2)))


def _compute_out_of_fold_scores(
    bags: InstanceBags, is_allowed: Array, directions: Array, config: WeakSupervisionConfig, step_multiplier: float
) -> Array:
    """Return (I, C) presence scores, each from prototypes that were fitted on the other folds.

    Prototypes that were fitted on an image's false tag would give that tag a high score.
    """
    fold_indices = np.random.default_rng(0).permutation(len(is_allowed)) % config.fold_count
    scores = np.zeros(is_allowed.shape, np.float32)
    for fold_index in range(config.fold_count):
        is_held_out = fold_indices == fold_index
        training = bags.select_images(~is_held_out)
        held_out = bags.select_images(is_held_out)
        prototypes = fit_prototypes(
            training, is_allowed[~is_held_out], directions, config, step_multiplier / config.fold_count
        )
        probabilities = prototypes.predict_proba(held_out.features, held_out.areas) * (held_out.areas > 0)[..., None]
        scores[is_held_out] = max_pool_logits(probabilities[..., :-1])
    return scores
