"""JointBoost, from "Sharing Visual Features for Multiclass and Multiview Object Detection".

Each round adds one decision stump that a set S of classes shares. For sample i with feature value v_i, its output is
h(i, c) = a [v_i > t] + b for c in S, and a constant k_c for the other classes. The round minimizes the weighted squared
error sum_ic w_ic (z_ic - h(i, c))^2 over a random subset of the features, growing S greedily. The target z_ic is +1 if
sample i has class c, and -1 otherwise.

The fit needs two sums over the samples on each side of the threshold t: the "weight", sum w_ic, and the "signed
weight", sum w_ic z_ic. The best constant output for those samples is signed weight / weight, and it reduces the error
by signed weight^2 / weight.

One departure from the paper saves time. A round selects its feature, threshold and S on a few thousand (sample, class)
pairs, sampled in proportion to their weights. It then fits a, b and k, and updates the weights, on all pairs.
"""

from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

LEVEL_COUNT = 16
"""Features are quantized to the levels 0 to 15."""
_WEIGHT_ABOVE, _SIGNED_ABOVE, _WEIGHT_BELOW, _SIGNED_BELOW = range(4)
"""The rows of an array of sums on both sides of each threshold."""
_MIN_SIDE_WEIGHT_FRACTION = 1e-4
"""A threshold is skipped unless each side holds more than this fraction of the weight."""
_BLOCK_SIZE = 32
"""The number of samples in a block. They have one class, so a constant output scales all their weights alike."""
_MIN_WEIGHT = 1e-12
"""The lower bound that keeps the weights of separable classes within the range of float32."""


@dataclass(frozen=True)
class StumpEnsemble:
    """M shared decision stumps for C classes, one per boosting round.

    Attributes:
        feature_indices: (M,) the feature that each stump tests.
        thresholds: (M,) the level that each stump compares its feature with.
        outputs_above: (M, C) added to the class scores where the feature's level exceeds the threshold.
        outputs_below: (M, C) added to the class scores elsewhere.
    """

    feature_indices: Array
    thresholds: Array
    outputs_above: Array
    outputs_below: Array

    def compute_scores(self, levels: Array) -> Array:
        """Compute the (N, C) float32 class scores H, the sum of the outputs of all stumps.

        `levels` is (M, N): row m holds the feature of stump m, as in `all_levels[ensemble.feature_indices]`.
        """
        if len(levels) != len(self.feature_indices):
            raise ValueError(
                f"levels has {len(levels)} rows; expected one for each of {len(self.feature_indices)} stumps"
            )
        is_above = (levels > self.thresholds[:, None]).astype(np.float32)
        scores: Array = is_above.T @ (self.outputs_above - self.outputs_below) + self.outputs_below.sum(axis=0)
        return scores


def jointboost(
    levels: Array,
    labels: Array,
    *,
    rounds: int = 500,
    candidates: int = 96,
    draws: int | None = 3000,
    feature_weights: Array | None = None,
    random_state: int = 0,
) -> StumpEnsemble:
    """Fit a JointBoost classifier to N samples of F quantized features.

    Args:
        levels: (F, N) uint8 feature levels, below `LEVEL_COUNT`.
        labels: (N,) class indices from 0 to C - 1.
        rounds: Number of boosting rounds, and so of stumps.
        candidates: Number of features that are sampled and examined in each round. If it is F or more, every round
            examines all features.
        draws: Number of (sample, class) pairs on which the candidates are compared. None uses all, as published.
        feature_weights: (F,) relative probability that a feature is sampled as a candidate. None is uniform.
        random_state: Seed for the candidates and the pairs.
    """
    if levels.ndim != 2 or levels.dtype != np.uint8 or levels.size == 0 or levels.max() >= LEVEL_COUNT:
        raise ValueError(
            f"levels is {levels.dtype} of shape {levels.shape}; expected (F, N) uint8 from 0 to {LEVEL_COUNT - 1}"
        )
    feature_count, sample_count = levels.shape
    if labels.shape != (sample_count,) or labels.min() < 0:
        raise ValueError(
            f"labels has shape {labels.shape}; expected a non-negative class index for each of {sample_count} samples"
        )
    if rounds < 1 or candidates < 1 or (draws is not None and draws < 1):
        raise ValueError(f"got rounds={rounds}, candidates={candidates}, draws={draws}; each must be 1 or more")

    rng = np.random.default_rng(random_state)
    if candidates >= feature_count:
        candidate_features = np.tile(np.arange(feature_count), (rounds, 1))
    else:
        probabilities = None if feature_weights is None else feature_weights / feature_weights.sum()
        candidate_features = rng.choice(feature_count, (rounds, candidates), p=probabilities)
    class_count = int(labels.max()) + 1
    if draws is None or draws >= class_count * sample_count:
        draws = 0
    ensemble = StumpEnsemble(
        feature_indices=np.empty(rounds, np.int64),
        thresholds=np.empty(rounds, np.uint8),
        outputs_above=np.empty((rounds, class_count), np.float32),
        outputs_below=np.empty((rounds, class_count), np.float32),
    )
    block_samples, is_padding = _split_into_blocks(labels)
    _run_boosting_rounds(
        levels=np.ascontiguousarray(levels),
        block_samples=block_samples,
        block_labels=labels[block_samples[:, 0]].astype(np.int32),
        weights=np.tile(~is_padding, (class_count, 1, 1)).astype(np.float32),
        candidate_features=candidate_features,
        draws=draws,
        sampling_offsets=rng.random(rounds),
        feature_indices=ensemble.feature_indices,
        thresholds=ensemble.thresholds,
        outputs_above=ensemble.outputs_above,
        outputs_below=ensemble.outputs_below,
    )
    return ensemble


def _split_into_blocks(labels: Array) -> tuple[Array, Array]:
    """Split the samples into B blocks of one class each. A class's last block is padded with one of its samples.

    Returns the (B, `_BLOCK_SIZE`) uint32 sample indices, and a boolean array of that shape that marks the padding.
    """
    samples = []
    is_padding = []
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        positions = np.arange(len(indices) + -len(indices) % _BLOCK_SIZE).reshape(-1, _BLOCK_SIZE)
        samples.append(indices.take(positions, mode="clip"))
        is_padding.append(positions >= len(indices))
    return np.concatenate(samples).astype(np.uint32), np.concatenate(is_padding)


@jit_compile
def _run_boosting_rounds(
    levels: Array,
    block_samples: Array,
    block_labels: Array,
    weights: Array,
    candidate_features: Array,
    draws: int,
    sampling_offsets: Array,
    feature_indices: Array,
    thresholds: Array,
    outputs_above: Array,
    outputs_below: Array,
) -> None:
    """Run M rounds, and fill the last four arguments, which are the arrays of a `StumpEnsemble`.

    `block_samples` comes from `_split_into_blocks`, and `block_labels` is (B,). `weights` is (C, B, block size), and
    is modified. `candidate_features` is (M, candidates). `sampling_offsets` is (M,) in [0, 1), the random start of each
    round's systematic sample of `draws` pairs. If `draws` is 0, all pairs are used.
    """
    class_count, block_count, block_size = weights.shape
    round_count, candidate_count = candidate_features.shape
    # w_ic is `weights` times its block's scale, so a round changes `weights` only for the classes in S.
    block_scales = np.ones((class_count, block_count), np.float32)
    block_totals = weights.sum(axis=2)  # The sums of w_ic.
    # A candidate's histogram is a flattened (class, z_ic > 0, level) array of summed weights.
    histograms = np.empty((candidate_count, class_count * 2 * LEVEL_COUNT), np.float32)
    pair_capacity = 2 * draws + 2 if draws else weights.size
    pair_samples = np.empty(pair_capacity, np.uint32)
    pair_bin_offsets = np.empty(pair_capacity, np.uint32)
    pair_weights = np.empty(pair_capacity, np.float32)
    is_shared = np.empty(class_count, np.bool_)
    is_above = np.empty((block_count, block_size), np.float32)

    for m in range(round_count):
        # Systematic sampling: select the pairs at evenly spaced points of the cumulative weight.
        spacing = np.float64(block_totals.sum()) / draws if draws else 0.0
        weight_to_next_point = spacing * sampling_offsets[m]
        pair_count = 0
        for block in range(block_count):
            for c in range(class_count):
                if weight_to_next_point >= block_totals[c, block]:
                    weight_to_next_point -= block_totals[c, block]
                    continue
                weight_after_block = weight_to_next_point - block_totals[c, block]
                scale = block_scales[c, block]
                for i in range(block_size):
                    weight_to_next_point -= scale * weights[c, block, i]
                    if weight_to_next_point < 0 and pair_count < pair_capacity:
                        pair_weight = -weight_to_next_point
                        if draws:
                            pair_weight = np.ceil(pair_weight / spacing) * spacing
                        pair_samples[pair_count] = block_samples[block, i]
                        pair_bin_offsets[pair_count] = (2 * c + (block_labels[block] == c)) * LEVEL_COUNT
                        pair_weights[pair_count] = pair_weight
                        pair_count += 1
                        weight_to_next_point += pair_weight
                        weight_after_block += pair_weight
                        if draws and weight_after_block >= 0:
                            weight_to_next_point = weight_after_block
                            break

        for f in range(candidate_count):
            histogram = histograms[f]
            feature_levels = levels[candidate_features[m, f]]
            for index in range(histogram.size):
                histogram[index] = 0
            for pair in range(pair_count):
                histogram[pair_bin_offsets[pair] + feature_levels[pair_samples[pair]]] += pair_weights[pair]

        best_candidate, threshold = _find_best_stump(histograms, is_shared)
        feature_indices[m] = candidate_features[m, best_candidate]
        thresholds[m] = threshold
        feature_levels = levels[feature_indices[m]]
        for block in range(block_count):
            for i in range(block_size):
                is_above[block, i] = feature_levels[block_samples[block, i]] > threshold
        _fit_stump_and_reweight(
            is_above, block_labels, is_shared, weights, block_scales, block_totals, outputs_above[m], outputs_below[m]
        )


@jit_compile
def _find_best_stump(histograms: Array, is_shared: Array) -> tuple[int, int]:
    """Return the candidate index and the threshold of the best stump, and write its set S to (C,) `is_shared`.

    `histograms` has one row per candidate feature, as `_run_boosting_rounds` builds it. A stump is scored by the error
    reduction of its split, minus the reduction that constant outputs would give the classes in S. For each candidate,
    S grows by the best class at each step, and the best set on that path is kept. All candidates take their steps
    together, so that the innermost loops vectorize.
    """
    candidate_count = len(histograms)
    class_count = is_shared.size
    # Each candidate keeps the classes that are not yet in its S in the first slots. A row of the sums is a flattened
    # (threshold, candidate) array. The last threshold has no weight above it, and so no gain.
    row_size = LEVEL_COUNT * candidate_count
    padded_row_size = row_size + 16  # Rows a power of two apart would evict each other from the cache.
    slot_sums = np.empty((class_count, 4, padded_row_size), np.float32)
    slot_classes = np.empty((class_count, candidate_count), np.uint32)
    constant_gains = np.empty(class_count, np.float32)
    for c in range(class_count):
        # A class has the same totals for every candidate.
        negative_total = histograms[0, 2 * c * LEVEL_COUNT : (2 * c + 1) * LEVEL_COUNT].sum()
        positive_total = histograms[0, (2 * c + 1) * LEVEL_COUNT : (2 * c + 2) * LEVEL_COUNT].sum()
        total_weight = np.float32(positive_total + negative_total)
        total_signed = np.float32(positive_total - negative_total)
        constant_gains[c] = total_signed**2 / max(float(total_weight), 1e-20)
        for f in range(candidate_count):
            slot_classes[c, f] = c
            negative = positive = np.float32(0)
            for t in range(LEVEL_COUNT - 1, -1, -1):
                index = np.uint64(t * candidate_count + f)
                slot_sums[c, _WEIGHT_ABOVE, index] = positive + negative
                slot_sums[c, _SIGNED_ABOVE, index] = positive - negative
                negative += histograms[f, np.uint64(2 * c * LEVEL_COUNT + t)]
                positive += histograms[f, np.uint64((2 * c + 1) * LEVEL_COUNT + t)]
        for i in range(row_size):
            slot_sums[c, _WEIGHT_BELOW, i] = total_weight - slot_sums[c, _WEIGHT_ABOVE, i]
            slot_sums[c, _SIGNED_BELOW, i] = total_signed - slot_sums[c, _SIGNED_ABOVE, i]

    # The same sums over the classes in each candidate's current set S, and the gain of those classes' constants.
    set_sums = np.zeros((4, padded_row_size), np.float32)
    set_constant_gains = np.zeros(candidate_count, np.float32)
    join_steps = np.zeros((class_count, candidate_count), np.int32)  # The step, from 1, at which a class joins S.
    split_gains = np.empty(2 * row_size, np.float32)
    step_gains = np.empty(candidate_count, np.float32)
    step_slots = np.zeros(candidate_count, np.uint32)
    best_gain = -np.inf
    best_candidate = best_step = best_threshold = 0
    for step in range(1, class_count + 1):
        last_slot = class_count - step
        step_gains.fill(-np.inf)
        for slot in range(last_slot + 1):
            for i in range(row_size):
                split_gains[i] = _compute_split_gain(
                    set_sums[_WEIGHT_ABOVE, i] + slot_sums[slot, _WEIGHT_ABOVE, i],
                    set_sums[_SIGNED_ABOVE, i] + slot_sums[slot, _SIGNED_ABOVE, i],
                    set_sums[_WEIGHT_BELOW, i] + slot_sums[slot, _WEIGHT_BELOW, i],
                    set_sums[_SIGNED_BELOW, i] + slot_sums[slot, _SIGNED_BELOW, i],
                )
            # The maximum over the thresholds. Each pass appends the maxima of the two halves of the previous one.
            start = 0
            half_size = row_size // 2
            while half_size >= candidate_count:
                for i in range(half_size):
                    split_gains[np.uint64(start + 2 * half_size + i)] = max(
                        split_gains[np.uint64(start + i)], split_gains[np.uint64(start + half_size + i)]
                    )
                start += 2 * half_size
                half_size //= 2
            for f in range(candidate_count):
                gain = split_gains[np.uint64(start + f)] - constant_gains[slot_classes[slot, f]]
                if gain > step_gains[f]:
                    step_gains[f] = gain
                    step_slots[f] = slot
        for f in range(candidate_count):
            best_slot = step_slots[f]
            joining_class = slot_classes[best_slot, f]
            slot_classes[best_slot, f] = slot_classes[last_slot, f]
            for row in range(4):
                for t in range(LEVEL_COUNT):
                    index = np.uint64(t * candidate_count + f)
                    set_sums[row, index] += slot_sums[best_slot, row, index]
                    slot_sums[best_slot, row, index] = slot_sums[last_slot, row, index]
            if step_gains[f] - set_constant_gains[f] > best_gain:
                best_gain = step_gains[f] - set_constant_gains[f]
                best_candidate = f
                best_step = step
                best_threshold = _find_best_threshold(set_sums[:, f:row_size:candidate_count])
            join_steps[joining_class, f] = step
            set_constant_gains[f] += constant_gains[joining_class]

    for c in range(class_count):
        is_shared[c] = join_steps[c, best_candidate] <= best_step
    return best_candidate, best_threshold


@jit_compile
def _find_best_threshold(sums: Array) -> int:
    """Return the best threshold for the (4, `LEVEL_COUNT`) `sums` of one candidate and set S."""
    best_gain = np.float32(-1)
    best_threshold = 0
    for t in range(LEVEL_COUNT - 1):
        gain = _compute_split_gain(
            sums[_WEIGHT_ABOVE, t], sums[_SIGNED_ABOVE, t], sums[_WEIGHT_BELOW, t], sums[_SIGNED_BELOW, t]
        )
        if gain > best_gain:
            best_gain = gain
            best_threshold = t
    return best_threshold


@jit_compile
def _compute_split_gain(
    weight_above: np.float32, signed_above: np.float32, weight_below: np.float32, signed_below: np.float32
) -> np.float32:
    """Return signed weight^2 / weight summed over both sides of a threshold, or 0 if one side is nearly empty."""
    numerator = signed_above * signed_above * weight_below + signed_below * signed_below * weight_above
    min_side_weight = np.float32(_MIN_SIDE_WEIGHT_FRACTION) * (weight_above + weight_below)
    # A conditional numerator would make the callers' loads conditional, which is slow in vector code.
    is_valid = min(weight_above, weight_below) > min_side_weight
    return numerator / (weight_above * weight_below if is_valid else np.float32(np.inf))


@jit_compile
def _fit_stump_and_reweight(
    is_above: Array,
    block_labels: Array,
    is_shared: Array,
    weights: Array,
    block_scales: Array,
    block_totals: Array,
    outputs_above: Array,
    outputs_below: Array,
) -> None:
    """Fit the (C,) `outputs_above` and `outputs_below` of one stump on all samples, and update the weights.

    `is_above` is (B, block size) float32: 1 where the feature exceeds the threshold, and 0 elsewhere. Every w_ic is
    multiplied by exp(-z_ic h(i, c)). The last five arrays are written in place.
    """
    class_count, block_count, block_size = weights.shape
    set_weight_above = set_signed_above = set_weight_below = set_signed_below = total_weight = 0.0
    for c in range(class_count):
        class_weight = class_signed = np.float32(0)
        for block in range(block_count):
            class_weight += block_totals[c, block]
            class_signed += block_totals[c, block] if block_labels[block] == c else -block_totals[c, block]
        # The constant k_c, which the next loop replaces for the classes in S.
        outputs_above[c] = outputs_below[c] = class_signed / class_weight
        total_weight += float(class_weight)
        if is_shared[c]:
            for block in range(block_count):
                above = below = np.float32(0)
                for i in range(block_size):
                    above += weights[c, block, i] * is_above[block, i]
                    below += weights[c, block, i] * (np.float32(1) - is_above[block, i])
                signed_scale = block_scales[c, block] if block_labels[block] == c else -block_scales[c, block]
                set_weight_above += above * block_scales[c, block]
                set_signed_above += above * signed_scale
                set_weight_below += below * block_scales[c, block]
                set_signed_below += below * signed_scale

    # Rescaling all weights changes no stump, and keeps their sum constant.
    rescaling = is_above.size / total_weight
    min_weight = np.float32(_MIN_WEIGHT)
    for c in range(class_count):
        if is_shared[c]:
            outputs_above[c] = set_signed_above / max(set_weight_above, 1e-30)
            outputs_below[c] = set_signed_below / max(set_weight_below, 1e-30)
        positive_factor_above = np.float32(rescaling * np.exp(-outputs_above[c]))
        negative_factor_above = np.float32(rescaling * np.exp(outputs_above[c]))
        positive_factor_below = np.float32(rescaling * np.exp(-outputs_below[c]))
        negative_factor_below = np.float32(rescaling * np.exp(outputs_below[c]))
        if not is_shared[c]:
            for block in range(block_count):
                factor = positive_factor_below if block_labels[block] == c else negative_factor_below
                factor = max(factor, min_weight / block_totals[c, block])
                block_scales[c, block] *= factor
                block_totals[c, block] *= factor
            continue
        for block in range(block_count):
            is_positive = block_labels[block] == c
            factor_above = block_scales[c, block] * (positive_factor_above if is_positive else negative_factor_above)
            factor_below = block_scales[c, block] * (positive_factor_below if is_positive else negative_factor_below)
            block_total = np.float32(0)
            for i in range(block_size):
                factor = factor_below + is_above[block, i] * (factor_above - factor_below)
                weights[c, block, i] = max(weights[c, block, i] * factor, min_weight)
                block_total += weights[c, block, i]
            block_scales[c, block] = 1
            block_totals[c, block] = block_total
