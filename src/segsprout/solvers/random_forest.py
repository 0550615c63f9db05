"""A regression random forest for binary targets and quantized features, from Breiman's "Random Forests".

It is for forests that predict once. The queries are partitioned while a tree grows, so no tree is stored. scikit-learn
takes over ten times as long on trees of a few hundred samples.
"""

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

LEVEL_COUNT = 64
"""Features are quantized to the levels 0 to 63."""


def fit_predict_forest(
    training_levels: Array,
    targets: Array,
    query_levels: Array,
    *,
    tree_count: int,
    max_samples: int,
    features_per_split: int,
    min_samples_to_split: int,
    random_state: int = 0,
) -> Array:
    """Fit a forest to N samples of F features, and return its (Q,) float32 estimates of P(target) for Q queries.

    Args:
        training_levels: (N, F) uint8 feature levels, below `LEVEL_COUNT`.
        targets: (N,) booleans.
        query_levels: (Q, F) uint8 feature levels.
        tree_count: Number of trees.
        max_samples: Each tree is fitted to this many samples, or to N if that is less, drawn with replacement.
        features_per_split: Number of random features that a split examines, not counting those constant in its node.
        min_samples_to_split: A node with fewer samples is a leaf.
        random_state: Seed for the samples and the features.
    """
    if training_levels.dtype != np.uint8 or training_levels.size == 0 or training_levels.max() >= LEVEL_COUNT:
        raise ValueError(f"training_levels must be a non-empty uint8 array of values below {LEVEL_COUNT}")
    sample_count, feature_count = training_levels.shape
    if targets.shape != (sample_count,) or query_levels.shape[1:] != (feature_count,):
        raise ValueError(
            f"targets has shape {targets.shape} and query_levels has shape {query_levels.shape}; "
            f"expected ({sample_count},) and (Q, {feature_count})"
        )
    rng = np.random.default_rng(random_state)
    tree_samples = rng.integers(sample_count, size=(tree_count, min(max_samples, sample_count)))
    # A tree has fewer splits than samples. Each split reads the features cyclically from a random start in an order.
    feature_orders = rng.permuted(np.tile(np.arange(feature_count), (feature_count, 1)), axis=1)
    split_seeds = rng.integers(feature_count, size=(*tree_samples.shape, 2))
    query_columns = np.ascontiguousarray(query_levels.T, np.uint8)
    sums = np.zeros(len(query_levels), np.float32)
    for samples, seeds in zip(tree_samples, split_seeds, strict=True):
        _add_tree_predictions(
            np.ascontiguousarray(training_levels[samples].T),
            targets[samples].astype(np.uint8),
            query_columns,
            feature_orders,
            seeds,
            features_per_split,
            min_samples_to_split,
            sums,
        )
    return sums / tree_count


@jit_compile
def _add_tree_predictions(
    columns: Array,
    targets: Array,
    query_columns: Array,
    feature_orders: Array,
    split_seeds: Array,
    features_per_split: int,
    min_samples_to_split: int,
    sums: Array,
) -> None:
    """Grow one tree on the (F, N) `columns`, and add the mean target of each query's leaf to the (Q,) `sums`.

    A node is a range of `samples` and a range of `queries`. A node that no query reaches is not grown.
    """
    samples = np.arange(targets.size).astype(np.uint32)
    queries = np.arange(sums.size).astype(np.uint32)
    nodes = [(0, samples.size, 0, queries.size)]
    split_count = 0
    while nodes:
        sample_start, sample_stop, query_start, query_stop = nodes.pop()
        if query_start == query_stop:
            continue
        node_samples = samples[sample_start:sample_stop]
        node_queries = queries[query_start:query_stop]
        positive_count = 0
        for sample in node_samples:
            positive_count += int(targets[sample] != 0)
        feature = threshold = -1
        if node_samples.size >= min_samples_to_split and 0 < positive_count < node_samples.size:
            features = np.roll(feature_orders[split_seeds[split_count, 0]], split_seeds[split_count, 1])
            feature, threshold = _find_best_split(
                columns, targets, node_samples, positive_count, features, features_per_split
            )
        if feature < 0:
            for query in node_queries:
                sums[query] += np.float32(positive_count / node_samples.size)
            continue
        split_count += 1
        sample_middle = sample_start + _partition_indices(node_samples, columns[feature], threshold)
        query_middle = query_start + _partition_indices(node_queries, query_columns[feature], threshold)
        nodes.append((sample_start, sample_middle, query_start, query_middle))
        nodes.append((sample_middle, sample_stop, query_middle, query_stop))


@jit_compile
def _find_best_split(
    columns: Array, targets: Array, samples: Array, positive_count: int, features: Array, features_per_split: int
) -> tuple[int, int]:
    """Return the feature and threshold that most reduce the squared error of `samples`, or -1 if all are constant.

    The threshold lies halfway between two levels that occur. A level up to the threshold goes to the left.
    """
    histogram = np.zeros((LEVEL_COUNT, 2), np.int32)
    best_score = -1.0
    best_feature = best_threshold = -1
    examined_count = 0
    for feature in features:
        for sample in samples:
            histogram[columns[feature, sample], targets[sample]] += 1
        left_count = left_positive_count = 0
        previous_level = -1
        is_constant = True
        for level in range(LEVEL_COUNT):
            level_count = histogram[level, 0] + histogram[level, 1]
            if level_count == 0:
                continue
            if left_count > 0:
                is_constant = False
                right_count = samples.size - left_count
                score = left_positive_count**2 / left_count + (positive_count - left_positive_count) ** 2 / right_count
                if score > best_score:
                    best_score = score
                    best_feature = feature
                    best_threshold = (previous_level + level) // 2
            left_count += level_count
            left_positive_count += histogram[level, 1]
            previous_level = level
            histogram[level, 0] = histogram[level, 1] = 0
        examined_count += not is_constant
        if examined_count == features_per_split:
            break
    return best_feature, best_threshold


@jit_compile
def _partition_indices(indices: Array, levels: Array, threshold: int) -> int:
    """Move the `indices` whose level is at most `threshold` to the front, without branching. Returns their number."""
    left_count = np.uint64(0)
    for position in range(indices.size):
        index = indices[position]
        indices[position] = indices[left_count]
        indices[left_count] = index
        left_count += np.uint64(levels[index] <= threshold)
    return int(np.int64(left_count))
