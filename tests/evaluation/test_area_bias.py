from dataclasses import replace

import numpy as np

from segsprout.evaluation.area_bias import estimate_area_biases
from segsprout.evaluation.cross_validation import ConfusionEntry, TagCounts, ValidationResult


def make_result(group, true_area, predicted_area):
    """An image of 1,000 pixels, in which the smaller of the two areas of class 1 lies within the larger."""
    overlap = min(true_area, predicted_area)
    counts = {(0, 0): 1000 - max(true_area, predicted_area), (1, 1): overlap}
    counts |= {(1, 0): true_area - overlap, (0, 1): predicted_area - overlap}
    entries = [ConfusionEntry(*class_ids, count, 1) for class_ids, count in counts.items() if count]
    return ValidationResult("a", "mask", group, 0, 0, entries, [], TagCounts(0, 0, 0))


def test_bias_is_the_ratio_of_the_total_areas_and_counts_images_without_the_class():
    results = [make_result(0, 100, 110), make_result(1, 200, 180), make_result(2, 200, 210), make_result(3, 0, 50)]
    biases = estimate_area_biases(results, {"a": 1000})
    assert biases[1].low < biases[1].value < biases[1].high
    assert (round(biases[1].value), round(biases[0].value, 1)) == (10, -1.4)


def test_near_duplicates_sparse_masks_and_unseen_classes_give_no_bias():
    results = [make_result(group, 100, 110) for group in range(3)]
    assert 1 in estimate_area_biases(results, {"a": 1000})
    assert estimate_area_biases([replace(result, group=0) for result in results], {"a": 1000}) == {}
    assert estimate_area_biases(results, {"a": 2001}) == {}
    assert 1 not in estimate_area_biases([replace(result, unseen_class_ids=[1]) for result in results], {"a": 1000})


def test_a_class_that_is_predicted_in_only_one_group_has_no_bias_unlike_one_that_is_never_predicted():
    results = [make_result(group, 100, 0) for group in range(3)]
    assert estimate_area_biases(results, {"a": 1000})[1].high < -99
    assert 1 not in estimate_area_biases([*results, make_result(3, 100, 90)], {"a": 1000})


def test_the_interval_covers_the_true_bias_about_nine_times_in_ten():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(300):
        true_areas = rng.uniform(50, 300, 5)
        results = [make_result(group, area, area * rng.normal(1.2, 0.2)) for group, area in enumerate(true_areas)]
        bias = estimate_area_biases(results, {"a": 1000})[1]
        covered_count += bias.low <= 20 <= bias.high
    assert 0.84 < covered_count / 300 < 0.96
