import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

from segsprout.solvers.random_forest import fit_predict_forest

OPTIONS = {"tree_count": 30, "max_samples": 400, "features_per_split": 3, "min_samples_to_split": 6}


def test_the_error_on_a_noisy_problem_matches_scikit_learn():
    rng = np.random.default_rng(0)
    levels = rng.integers(64, size=(3000, 9), dtype=np.uint8)
    probabilities = np.where(abs(levels[:, 0].astype(int) - levels[:, 1]) < 16, 0.9, 0.1)
    targets = rng.random(3000) < probabilities
    actual = fit_predict_forest(levels[:2000], targets[:2000], levels[2000:], **OPTIONS)
    reference = RandomForestRegressor(30, max_samples=400, max_features=3, min_samples_split=6, random_state=0)
    expected = reference.fit(levels[:2000], targets[:2000]).predict(levels[2000:])
    actual_error, expected_error = (np.mean((values - probabilities[2000:]) ** 2) for values in (actual, expected))
    assert actual_error == pytest.approx(expected_error, rel=0.15)
    assert actual_error < probabilities.var()


def test_a_threshold_lies_halfway_between_the_levels_and_constant_features_are_skipped():
    levels = np.zeros((60, 20), np.uint8)
    levels[:, 7] = np.tile([10, 30], 30)
    queries = np.zeros((4, 20), np.uint8)
    queries[:, 7] = (0, 20, 21, 63)
    assert fit_predict_forest(levels, levels[:, 7] == 30, queries, **OPTIONS).tolist() == [0, 0, 1, 1]


def test_identical_samples_give_their_mean_target():
    levels = np.zeros((400, 2), np.uint8)
    assert fit_predict_forest(levels, np.arange(400) < 100, levels[:1], **OPTIONS) == pytest.approx([0.25], abs=0.02)


@pytest.mark.parametrize(
    ("level", "target_count", "query_width", "message"),
    [(64, 3, 2, "below 64"), (0, 4, 2, r"expected \(3,\)"), (0, 3, 1, r"\(Q, 2\)")],
)
def test_invalid_input_raises_value_error(level, target_count, query_width, message):
    levels = np.full((3, 2), level, np.uint8)
    with pytest.raises(ValueError, match=message):
        fit_predict_forest(levels, np.ones(target_count, bool), levels[:, :query_width], **OPTIONS)
