"""The proposal: class probabilities for each region of a query, from JointBoost trained on the similar set.

JointBoost classifies grid cells. Its features are the descriptor of the cell's region, followed by a random pool of
TextonBoost's texture-layout features. All of them are quantized to `LEVEL_COUNT` levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from segsprout.core.arrays import Array
from segsprout.features.layout import LayoutFeatures, layout_levels, sample_rectangles
from segsprout.methods.sgp.config import ComputeBudget
from segsprout.methods.sgp.database import IGNORE_INDEX, DatabaseEntry
from segsprout.methods.sgp.descriptors import DESCRIPTOR_SIZE
from segsprout.methods.sgp.feature_space import TEXTON_COUNT, QueryFeatures
from segsprout.regions.graph import compute_region_means
from segsprout.solvers.jointboost import LEVEL_COUNT, StumpEnsemble, jointboost

_BOOSTING_ROUNDS = 500
_PAIRS_PER_ROUND = 1500
"""The number of (cell, class) pairs on which each round compares its candidate features."""
_DESCRIPTOR_CANDIDATE_FRACTION = 0.3
"""The expected fraction of a round's candidates that are region descriptors. The others are layout features."""
_RECTANGLE_COUNT = 100
_MAX_RECTANGLE_OFFSET = 30
"""In cells."""
_MIN_CELLS_PER_CLASS = 24


@dataclass(frozen=True)
class Proposal:
    """The (R, C) class `probabilities` of the regions, and the (C,) `class_ids` of its columns."""

    class_ids: Array
    probabilities: Array

    @property
    def labels(self) -> Array:
        """The (R,) id of each region's most probable class."""
        return np.asarray(self.class_ids[self.probabilities.argmax(axis=1)])


def propose(
    query: QueryFeatures, entries: Sequence[DatabaseEntry], ranks: Sequence[int], budget: ComputeBudget
) -> Proposal:
    """Train JointBoost on the similar set, and predict the class probabilities of the regions of `query`.

    `entries` are the similar set, and `ranks` are their ranks in retrieval, from 1. The probabilities of a region are
    the mean over its pixels of the softmax of JointBoost's scores.
    """
    rng = np.random.default_rng(0)
    training_cells = sample_training_cells(entries, ranks, budget.training_cell_count, rng)
    cell_labels = [entry.cell_labels.take(cells) for entry, cells in zip(entries, training_cells, strict=True)]
    class_ids, class_indices = np.unique(np.concatenate(cell_labels), return_inverse=True)
    if len(class_ids) == 1:
        return Proposal(class_ids, np.ones((len(query.descriptors), 1), np.float32))

    layout_count = budget.layout_feature_count
    layouts = _sample_layout_features(query.texton_map, layout_count, rng)
    bin_edges = np.quantile(query.descriptors, np.arange(1, LEVEL_COUNT) / LEVEL_COUNT, axis=0)
    descriptor_weights = np.full(DESCRIPTOR_SIZE, _DESCRIPTOR_CANDIDATE_FRACTION / DESCRIPTOR_SIZE)
    layout_weights = np.full(layout_count, (1 - _DESCRIPTOR_CANDIDATE_FRACTION) / layout_count)
    ensemble = jointboost(
        _compute_training_levels(entries, training_cells, bin_edges, layouts),
        class_indices,
        rounds=_BOOSTING_ROUNDS,
        candidates=budget.candidates_per_round,
        draws=_PAIRS_PER_ROUND,
        feature_weights=np.concatenate([descriptor_weights, layout_weights]),
    )
    query_levels = _compute_query_levels(query, ensemble, bin_edges, layouts)
    cell_probabilities = softmax(ensemble.compute_scores(query_levels), axis=1)
    pixel_probabilities = cell_probabilities.take(query.pixel_to_cell, axis=0)
    return Proposal(class_ids, compute_region_means(query.description.region_map, pixel_probabilities))


def sample_training_cells(
    entries: Sequence[DatabaseEntry], ranks: Sequence[int], cell_count: int, rng: np.random.Generator
) -> list[Array]:
    """Sample about `cell_count` labeled cells in total. Returns the flat indices of the sampled cells of each entry.

    An image contributes in proportion to 1 / sqrt(rank). A rare class is oversampled until it is expected to have
    `_MIN_CELLS_PER_CLASS` cells, or has all of its cells.
    """
    labels = np.concatenate([entry.cell_labels.ravel() for entry in entries])
    grid_sizes = np.array([entry.cell_labels.size for entry in entries])
    weights = np.repeat(1 / (np.sqrt(ranks) * grid_sizes), grid_sizes)
    weights[labels == IGNORE_INDEX] = 0
    class_weights = np.bincount(labels, weights)[labels]
    scales = np.maximum(cell_count / weights.sum(), _MIN_CELLS_PER_CLASS / np.maximum(class_weights, 1e-12))
    is_sampled = rng.random(len(labels)) < weights * scales
    return [np.flatnonzero(entry_mask) for entry_mask in np.split(is_sampled, np.cumsum(grid_sizes)[:-1])]


def _sample_layout_features(texton_map: Array, feature_count: int, rng: np.random.Generator) -> LayoutFeatures:
    """Sample `feature_count` layout features, each a pair of a rectangle and a texton.

    A texton that the query lacks cannot discriminate between its regions, so textons are sampled in proportion to the
    square root of their frequency in its `texton_map`.
    """
    texton_weights = np.bincount(texton_map.ravel(), minlength=TEXTON_COUNT) ** 0.5
    return LayoutFeatures(
        rectangles=sample_rectangles(_RECTANGLE_COUNT, _MAX_RECTANGLE_OFFSET, rng),
        rectangle_indices=rng.integers(_RECTANGLE_COUNT, size=feature_count),
        texton_ids=rng.choice(TEXTON_COUNT, feature_count, p=texton_weights / texton_weights.sum()),
    )


def _compute_training_levels(
    entries: Sequence[DatabaseEntry], training_cells: Sequence[Array], bin_edges: Array, layouts: LayoutFeatures
) -> Array:
    """Evaluate all F features at the N sampled cells of the `entries`. Returns (F, N) uint8 levels."""
    cell_count = sum(len(cells) for cells in training_cells)
    levels = np.empty((DESCRIPTOR_SIZE + len(layouts.texton_ids), cell_count), np.uint8)
    start = 0
    for entry, cells in zip(entries, training_cells, strict=True):
        stop = start + len(cells)
        region_levels = _quantize_descriptors(entry.descriptors, bin_edges)
        levels[:DESCRIPTOR_SIZE, start:stop] = region_levels[:, entry.cell_to_region.take(cells)]
        layout_levels(entry.texton_map, cells, layouts, out=levels[DESCRIPTOR_SIZE:, start:stop])
        start = stop
    return levels


def _compute_query_levels(
    query: QueryFeatures, ensemble: StumpEnsemble, bin_edges: Array, layouts: LayoutFeatures
) -> Array:
    """Evaluate the feature of each of the ensemble's M stumps at all N cells of `query`. Returns (M, N) uint8."""
    cell_to_region = query.cell_to_region.ravel()
    feature_indices = ensemble.feature_indices
    is_descriptor = feature_indices < DESCRIPTOR_SIZE
    region_levels = _quantize_descriptors(query.descriptors, bin_edges)[feature_indices[is_descriptor]]
    selected_layouts = layouts.select_features(feature_indices[~is_descriptor] - DESCRIPTOR_SIZE)
    levels = np.empty((len(feature_indices), cell_to_region.size), np.uint8)
    levels[is_descriptor] = region_levels[:, cell_to_region]
    levels[~is_descriptor] = layout_levels(query.texton_map, np.arange(cell_to_region.size), selected_layouts)
    return levels


def _quantize_descriptors(descriptors: Array, bin_edges: Array) -> Array:
    """Count how many of the (15, D) `bin_edges` each value of (R, D) `descriptors` exceeds. Returns (D, R) uint8."""
    is_above = descriptors.astype(np.float32) > bin_edges[:, None]
    return np.asarray(is_above.sum(axis=0, dtype=np.uint8).T)
