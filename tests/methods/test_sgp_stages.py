"""Each stage of SGP by itself, on small arrays."""

from dataclasses import fields, replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from segsprout.imaging.resize import resize_nearest
from segsprout.methods.sgp.config import COMPUTE_BUDGETS, PRESETS, Parameters
from segsprout.methods.sgp.database import IGNORE_INDEX, Database, DatabaseEntry, compute_majority_labels
from segsprout.methods.sgp.descriptors import ImageDescription, compute_region_descriptors, resize_to_working_size
from segsprout.methods.sgp.feature_space import QueryFeatures
from segsprout.methods.sgp.indicators import build_pair_features, collect_training_pairs, indicator_values
from segsprout.methods.sgp.propagation import Steps, spread
from segsprout.methods.sgp.proposal import Proposal, propose, sample_training_cells
from segsprout.methods.sgp.retrieval import SHORTLIST_SIZE, compute_nearest_region_distances, rank_images, similar_set
from segsprout.methods.sgp.tuning import GRID_SHAPE, select_best_parameters


def make_entry(**values):
    """Return a database entry that has only the given fields. The others are None."""
    arguments = dict.fromkeys(field.name for field in fields(DatabaseEntry))
    arguments.update({name: np.array(value) for name, value in values.items()})
    return DatabaseEntry(**arguments)


def make_database(entries):
    return Database(feature_space=None, entries=entries)


def make_query(
    descriptors, region_map=None, texton_map=None, adjacent_pairs=None, boundary_strengths=None, embedding=None
):
    """Return query features that have only the given fields, and a GIST of zero."""
    description = ImageDescription(
        region_map=region_map,
        descriptors=None,
        adjacent_pairs=adjacent_pairs,
        boundary_strengths=boundary_strengths,
        gist=np.zeros(1),
    )
    return QueryFeatures(description, np.array(descriptors, np.float32), texton_map=texton_map, embedding=embedding)


def make_marker_scene(marker_column):
    """Return a texton map that is uniform except for one column of cells, and the cell labels on its two sides."""
    texton_map = np.zeros((24, 48), np.uint8)
    texton_map[:, 2 * marker_column : 2 * marker_column + 2] = 1
    cell_labels = np.tile(np.where(np.arange(24) < marker_column, 4, 7), (12, 1))
    return texton_map, cell_labels


@pytest.mark.parametrize(
    ("preset", "expected"), [("camvid", (5, 0.8, 0.75)), ("msrc", (10, 0.5, 0.6)), ("cbcl", (5, 0.3, 0.6))]
)
def test_published_presets_match_the_paper(preset, expected):
    parameters = PRESETS[preset]
    assert (parameters.similar_image_count, parameters.theta_e, parameters.phi) == expected
    assert parameters.retrieval == "gist"
    assert not parameters.cover_all_classes


def test_parameters_keep_their_stored_keys():
    values = {
        "similar": 7,
        "theta_e": 0.1,
        "phi": 0.2,
        "kappa": 0.3,
        "retrieval": "dinov2",
        "cover": True,
        "theta": 0.4,
        "rule": "printed",
    }
    parameters = Parameters.from_json(values)
    assert parameters.similar_image_count == 7
    assert parameters.cover_all_classes
    assert parameters.to_json() == values


def test_region_descriptors_match_hand_calculation():
    image = np.empty((40, 80, 3), np.uint8)
    image[:, :40] = (255, 0, 0)
    image[:, 40:] = (0, 51, 102)
    descriptors = compute_region_descriptors(image, np.tile(np.arange(80) // 40, (40, 1)))
    assert descriptors.shape == (2, 22)
    np.testing.assert_allclose(descriptors[:, :5], [[0, 1, 1, 0.25, 0.5], [210, 1, 0.4, 0.75, 0.5]], atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "expected_shape"), [((720, 960), (360, 480)), ((213, 320), (213, 320)), ((1, 1), (128, 128))]
)
def test_working_size_is_bounded_above_and_below(shape, expected_shape):
    assert resize_to_working_size(np.zeros((*shape, 3), np.uint8)).shape[:2] == expected_shape


def test_majority_labels_count_single_pixels_and_skip_ignored_ones():
    label_map = np.full((8, 12), 255, np.uint8)
    label_map[0, 0] = 3
    label_map[1:3, 1] = 9
    label_map[7, 5] = 0
    assert compute_majority_labels(np.array([[0, 1, 2]]), label_map).tolist() == [9, 0, IGNORE_INDEX]


def test_nearest_region_distances_match_scipy():
    query_descriptors, reference_descriptors = np.split(np.random.default_rng(0).random((70, 22), np.float32), [30])
    expected = cdist(query_descriptors, reference_descriptors, "sqeuclidean").min(axis=1)
    actual = compute_nearest_region_distances(query_descriptors, reference_descriptors)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_gist_selects_the_shortlist_and_region_matching_reranks_it():
    image_count = SHORTLIST_SIZE + 2
    entries = {
        str(index): make_entry(gist=[index], descriptors=[[image_count - index]]) for index in range(image_count)
    }
    ranking = rank_images(make_query([[0]]), make_database(entries))
    assert [int(name) for name in ranking] == [*reversed(range(SHORTLIST_SIZE)), SHORTLIST_SIZE, SHORTLIST_SIZE + 1]


def test_dinov2_retrieval_ranks_by_cosine_similarity():
    database = make_database({"a": make_entry(embedding=[1, 0]), "b": make_entry(embedding=[0.6, 0.8])})
    assert rank_images(make_query([], embedding=np.array([0, 1])), database, "dinov2") == ["b", "a"]


def test_cover_all_classes_adds_the_first_image_of_each_missing_class():
    labels_by_image = {"a": [0], "b": [0, 1], "c": [1, IGNORE_INDEX], "d": [2], "e": [2, 0], "f": [3]}
    database = make_database({name: make_entry(cell_labels=labels) for name, labels in labels_by_image.items()})
    ranking = list(labels_by_image)
    parameters = Parameters(similar_image_count=2)
    assert similar_set(ranking, database, parameters) == {"a": 1, "b": 2}
    parameters = replace(parameters, cover_all_classes=True)
    assert similar_set(ranking, database, parameters) == {"a": 1, "b": 2, "d": 4, "f": 6}


def test_training_cells_favor_top_ranks_and_include_rare_classes():
    labels = np.repeat([0, 1, IGNORE_INDEX], [9000, 5, 995])
    entry = make_entry(cell_labels=labels)
    rank_1_cells, rank_16_cells = sample_training_cells([entry, entry], [1, 16], 1000, np.random.default_rng(0))
    assert (len(rank_1_cells), len(rank_16_cells)) == pytest.approx((800, 200), abs=60)
    assert np.bincount(labels[rank_1_cells])[1:].tolist() == [5]


def test_proposal_separates_classes_by_layout_features_alone():
    entries = []
    for marker_column in (3, 7, 11, 15, 20):
        texton_map, cell_labels = make_marker_scene(marker_column)
        entry = make_entry(
            texton_map=texton_map,
            cell_labels=cell_labels,
            descriptors=np.zeros((1, 22)),
            cell_to_region=np.zeros((12, 24), int),
        )
        entries.append(entry)
    texton_map, expected_labels = make_marker_scene(9)
    column_regions = resize_nearest(np.arange(24)[None], (48, 96))
    query = make_query(np.zeros((24, 22)), region_map=column_regions, texton_map=texton_map)

    proposal = propose(query, entries, ranks=[1] * 5, budget=COMPUTE_BUDGETS["fast"])

    np.testing.assert_allclose(proposal.probabilities.sum(axis=1), 1, rtol=1e-5)
    assert proposal.labels.tolist() == expected_labels[0].tolist()


def test_training_pairs_have_both_directions_and_skip_unlabeled_regions():
    entry = make_entry(
        descriptors=[[0], [1], [0.5]], adjacent_pairs=[[0, 1], [1, 2]], region_labels=[5, 6, IGNORE_INDEX]
    )
    features, labels = collect_training_pairs([entry])
    assert features.tolist() == [[0, 63], [63, 0]]
    assert labels.tolist() == [[5, 6], [6, 5]]


def test_indicators_learn_the_boundaries_of_each_class():
    # A chain of 200 regions of classes 0 and 1, and a separate pair of class 2. Class 3 does not occur.
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(2, size=200), [2, 2])
    entry = make_entry(
        descriptors=(labels[:, None] + rng.random((202, 22)) / 5) / 3,
        adjacent_pairs=[(index, index + 1) for index in (*range(199), 200)],
        region_labels=labels,
    )
    # Edges from class 0 to 0, 0 to 1, 1 to 1, and 1 to 0.
    pair_features = build_pair_features(
        np.repeat([[0.1], [1.1]], 22, axis=1) / 3, np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    )
    indicators = indicator_values([entry], [0, 1, 2, 3], pair_features, tree_count=8)
    assert indicators[[0, 1, 2, 3], [0, 0, 1, 1]] == pytest.approx([1, 0, 1, 0], abs=0.1)
    assert indicators[:, 2:].tolist() == [[1, 0]] * 4


def test_edge_weights_match_hand_calculation():
    descriptors = np.zeros((3, 22))
    descriptors[1, :2] = (0.6, 0.8)
    descriptors[2, :2] = (0.3, 0.4)
    descriptors[2, 3:5] = 9  # The position must not count.
    query = make_query(descriptors, adjacent_pairs=np.array([[0, 1], [1, 2]]), boundary_strengths=np.array([0.2, 0.6]))
    steps = Steps.from_query(query)
    assert steps.edges.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]
    assert steps.compute_weights() == pytest.approx([0.6, 0.6, 0.55, 0.55])
    assert steps.compute_weights(theta=0.3) == pytest.approx([0.5, 0.5, 0.55, 0.55])


@pytest.mark.parametrize(
    ("overrides", "expected_labels"),
    [({}, [4, 4, 4]), ({"theta_e": 0.15}, [4, 4, 7]), ({"phi": 0.75}, [4, 7, 7]), ({"kappa": 1.5}, [4, 4, 7])],
)
def test_each_parameter_limits_the_propagation_of_a_confident_label(overrides, expected_labels):
    proposal = Proposal(class_ids=np.array([4, 7]), probabilities=np.array([[1, 0], [0.45, 0.55], [0.4, 0.6]]))
    weights = np.array([0.1, 0.1, 0.2, 0.2])
    steps = Steps(np.array([[0, 1], [1, 0], [1, 2], [2, 1]]), texture_distances=weights, boundary_strengths=weights)
    parameters = replace(Parameters(theta_e=0.5, phi=0.6, kappa=1), **overrides)
    assert spread(proposal, steps, np.full((4, 2), 0.7), parameters).labels.tolist() == expected_labels


def test_grid_search_selects_the_most_accurate_point():
    accuracies = np.zeros((2, *GRID_SHAPE))
    accuracies[0, 1, 3, 2] = 1
    best = select_best_parameters(accuracies, [2, 5], Parameters())
    assert (best.similar_image_count, best.theta_e, best.phi, best.kappa) == (2, 0.3, 0.9, 0.3)
