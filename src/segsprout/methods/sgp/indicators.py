"""The propagation indicators of equation 3, which predict whether a class extends from a region to its neighbor."""

from collections.abc import Iterable, Sequence

import numpy as np

from segsprout.core.arrays import Array
from segsprout.methods.sgp.database import IGNORE_INDEX, DatabaseEntry
from segsprout.solvers.random_forest import LEVEL_COUNT, fit_predict_forest

_MAX_SAMPLES_PER_TREE = 600
_FEATURES_PER_SPLIT = 14
_MIN_SAMPLES_TO_SPLIT = 6


def build_pair_features(descriptors: Array, edges: Array) -> Array:
    """Concatenate the descriptors of regions i and j for each of the (S, 2) directed `edges` (i, j).

    `descriptors` is (R, 22), from 0 to 1. Returns (S, 44) uint8, quantized to the levels of the random forest.
    """
    levels = np.rint(descriptors.astype(np.float32) * (LEVEL_COUNT - 1)).astype(np.uint8)
    return levels.take(edges, axis=0).reshape(len(edges), 2 * descriptors.shape[1])


def collect_training_pairs(entries: Iterable[DatabaseEntry]) -> tuple[Array, Array]:
    """Return the (S, 44) features and (S, 2) labels of every ordered pair of adjacent labeled regions in `entries`."""
    features = []
    labels = []
    for entry in entries:
        are_both_labeled = (entry.region_labels[entry.adjacent_pairs] != IGNORE_INDEX).all(axis=1)
        pairs = entry.adjacent_pairs[are_both_labeled]
        edges = np.concatenate([pairs, pairs[:, ::-1]])
        features.append(build_pair_features(entry.descriptors, edges))
        labels.append(entry.region_labels[edges])
    return np.concatenate(features), np.concatenate(labels)


def indicator_values(
    entries: Sequence[DatabaseEntry], class_ids: Iterable[int], pair_features: Array, tree_count: int
) -> Array:
    """Estimate, for each query edge (i, j) and class c, the probability that j has class c given that i has.

    Each class has a regression random forest, trained on the edges of `entries` that start in that class. If those
    edges all have the same target, that target is the estimate. A class with no such edges gets 0.

    Args:
        entries: The similar set.
        class_ids: The C classes to estimate.
        pair_features: (S, 44) features of the query's edges, from `build_pair_features`.
        tree_count: Number of trees in each forest.

    Returns:
        (S, C) float32.
    """
    training_features, training_labels = collect_training_pairs(entries)
    columns = []
    for class_id in class_ids:
        starts_in_class = training_labels[:, 0] == class_id
        ends_in_class = training_labels[starts_in_class, 1] == class_id
        if ends_in_class.any() and not ends_in_class.all() and len(pair_features) > 0:
            column = fit_predict_forest(
                training_features.compress(starts_in_class, axis=0),
                ends_in_class,
                pair_features,
                tree_count=tree_count,
                max_samples=_MAX_SAMPLES_PER_TREE,
                features_per_split=_FEATURES_PER_SPLIT,
                min_samples_to_split=_MIN_SAMPLES_TO_SPLIT,
            )
        else:
            column = np.full(len(pair_features), ends_in_class.any())
        columns.append(column)
    return np.stack(columns, axis=1).astype(np.float32)
