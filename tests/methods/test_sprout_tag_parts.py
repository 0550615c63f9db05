"""The components of weak supervision, on synthetic features and without the backbone."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from segsprout.core.annotations import Box, DatasetAnnotations, ImageAnnotations
from segsprout.core.arrays import l2_normalize
from segsprout.core.classes import ClassTable
from segsprout.methods.sprout.weak_supervision.bags import NO_CLASS_ID, InstanceBags, WeakLabelSpace
from segsprout.methods.sprout.weak_supervision.box_constraints import BoxCoverage, clip_to_boxes
from segsprout.methods.sprout.weak_supervision.config import WeakSupervisionConfig
from segsprout.methods.sprout.weak_supervision.localization import localize_classes
from segsprout.methods.sprout.weak_supervision.pseudo_labels import PseudoLabeler
from segsprout.methods.sprout.weak_supervision.redundancy import are_tags_redundant
from segsprout.methods.sprout.weak_supervision.region_features import WeakImageFeatures, sample_training_images
from segsprout.methods.sprout.weak_supervision.tag_noise import fit_tag_noise_model
from segsprout.methods.sprout.weak_supervision.teacher import compute_prototype_iou
from segsprout.methods.tag_diagnostics import describe_ambiguous_tags

CONFIG = WeakSupervisionConfig()
SEGMENT_COUNT = 8


def make_weak_image(tags, features, segment_labels=None):
    """Return an image in which each segment is a region, and the second half of them touch the border.

    `segment_labels` maps the indices of the scribbled segments to their class ids.
    """
    segment_labels = segment_labels or {}
    segment_indices = np.arange(SEGMENT_COUNT)
    class_ids = np.unique(list(segment_labels.values())).astype(int)
    labels = np.array([segment_labels.get(index, NO_CLASS_ID) for index in segment_indices])
    return WeakImageFeatures(
        image_name="",
        features=features,
        semantic_features=features,
        areas=np.full(SEGMENT_COUNT, 1 / SEGMENT_COUNT, np.float32),
        segment_to_region=segment_indices,
        touches_border=segment_indices >= SEGMENT_COUNT // 2,
        embedding=l2_normalize(features.mean(axis=0)),
        tags=frozenset(tags),
        boxes=BoxCoverage(class_ids=np.zeros(0, int), overlaps=np.zeros((SEGMENT_COUNT, 0))),
        pixel_class_ids=class_ids,
        pixel_label_fractions=(labels[:, None] == class_ids).astype(float),
        has_complete_mask=False,
    )


def make_noisy_features(cluster_indices, centroids, rng):
    noise = 0.08 * rng.standard_normal((*cluster_indices.shape, centroids.shape[1]))
    return l2_normalize(centroids[cluster_indices] + noise)


def make_bags(images, background_id):
    return InstanceBags.from_images(images, WeakLabelSpace.from_images(images, background_id), background_id, CONFIG)


def make_constant_classifier(probabilities):
    return SimpleNamespace(predict_proba=lambda *_: probabilities)


@pytest.mark.parametrize(("false_positive_rate", "false_negative_rate"), [(0, 0), (0.12, 0), (0, 0.3), (0.08, 0.2)])
def test_localization_finds_the_classes_and_corrects_noisy_tags(false_positive_rate, false_negative_rate):
    rng = np.random.default_rng(0)
    class_count = 6
    # The last three clusters are never tagged, so they are background.
    centroids = l2_normalize(rng.standard_normal((class_count + 3, 32)))
    clusters = np.array([rng.choice(rng.choice(len(centroids), 3), SEGMENT_COUNT) for _ in range(240)])
    is_present = (clusters[..., None] == np.arange(class_count)).any(axis=1)
    is_tagged = rng.random(is_present.shape) < np.where(is_present, 1 - false_negative_rate, false_positive_rate)
    features = make_noisy_features(clusters, centroids, rng)
    images = [make_weak_image(np.flatnonzero(is_tagged[index]).tolist(), features[index]) for index in range(240)]
    bags = make_bags(images, background_id=None)

    result = localize_classes(bags, CONFIG)

    probabilities = result.prototypes.predict_proba(bags.features, bags.areas)[:, :SEGMENT_COUNT]
    is_background = clusters >= class_count
    assert (probabilities[..., :class_count].argmax(axis=2) == clusters)[~is_background].mean() > 0.98
    assert (probabilities.argmax(axis=2) == class_count)[is_background].mean() > 0.98
    assert (result.is_allowed != is_present).sum() <= 0.3 * (is_tagged != is_present).sum()


def test_true_tags_of_a_rare_class_are_kept_if_false_tags_outnumber_them():
    rng = np.random.default_rng(0)
    class_count = 8
    centroids = l2_normalize(rng.standard_normal((class_count + 6, 32)))
    # The rare class 0 resembles class 1, as a desert resembles a beach.
    centroids[0] = l2_normalize(0.15 * centroids[0] + centroids[1])
    clusters = np.array([rng.choice(rng.integers(1, len(centroids), size=4), SEGMENT_COUNT) for _ in range(900)])
    clusters[:12] = 0
    is_present = (clusters[..., None] == np.arange(class_count)).any(axis=1)
    is_tagged = is_present | (rng.random(is_present.shape) < 0.3)
    features = make_noisy_features(clusters, centroids, rng)
    images = [make_weak_image(np.flatnonzero(is_tagged[index]).tolist(), features[index]) for index in range(900)]

    is_allowed = localize_classes(make_bags(images, background_id=None), CONFIG).is_allowed

    assert is_allowed[:12, 0].sum() >= 10
    assert is_allowed[12:, 0].sum() < 0.2 * is_tagged[12:, 0].sum()


@pytest.mark.parametrize(("segment_labels", "expected_cluster"), [(None, 0), ({0: 1, 7: 0}, 0), ({0: 0, 7: 1}, 1)])
def test_tag_on_every_image_is_assigned_to_the_center_unless_scribbles_disagree(segment_labels, expected_cluster):
    rng = np.random.default_rng(0)
    clusters = np.tile([0, 0, 1, 1, 1, 1, 1, 1], (12, 1))
    features = make_noisy_features(clusters, l2_normalize(rng.standard_normal((2, 32))), rng)
    images = [make_weak_image({1}, features[0], segment_labels)]
    images += [make_weak_image({1}, image_features) for image_features in features[1:]]
    bags = make_bags(images, background_id=0)
    probabilities = localize_classes(bags, CONFIG).prototypes.predict_proba(bags.features, bags.areas)
    assert np.array_equal(probabilities[:, :SEGMENT_COUNT, 0] > 0.5, clusters == expected_cluster)


@pytest.mark.parametrize(("has_complete_mask", "expected"), [(True, [1, 1, 0]), (False, [2 / 6, 2 / 6, 0])])
def test_prototype_iou_skips_ignored_mask_pixels_and_completes_scribbles_by_the_teacher(has_complete_mask, expected):
    image = make_weak_image({4, 7}, np.zeros((SEGMENT_COUNT, 2)), segment_labels={0: 4, 7: 7})
    image = replace(image, has_complete_mask=has_complete_mask)
    teacher = make_constant_classifier(np.eye(3)[[0, 0, 1, 1, 1, 1, 1, 1]])
    prediction = np.eye(3)[[0, 0, 0, 0, 0, 0, 1, 1]]
    ious = compute_prototype_iou([image], [prediction], teacher, np.array([4, 7, NO_CLASS_ID]))
    assert ious == pytest.approx(expected)


def test_pseudo_label_has_low_weight_where_it_only_repeats_the_teacher():
    one_hot = np.eye(4, dtype=np.float32)
    prototype_probabilities = one_hot[[0, 0, 0, 0, 0, 0, 2, 2]]
    labeler = PseudoLabeler(
        config=CONFIG,
        class_ids=np.array([4, 5, 6, NO_CLASS_ID]),
        prototypes=make_constant_classifier(prototype_probabilities),
        prototype_weights=np.array([0, 0, 1, 1], np.float32),
        teacher=make_constant_classifier(one_hot[[0, 0, 0, 0, 1, 1, 0, 0]]),
        min_sample_weight=0.1,
    )
    samples = labeler.label_image(make_weak_image({4, 6}, prototype_probabilities), np.array([True, False, True]))
    assert samples.class_ids[samples.soft_labels.argmax(axis=1)].tolist() == [4] * 6 + [6] * 2
    assert SEGMENT_COUNT * samples.weights == pytest.approx([0.1] * 4 + [1] * 4, abs=0.01)

    scribbled_image = make_weak_image({4, 6}, prototype_probabilities, segment_labels={7: 6})
    samples = labeler.label_image(scribbled_image, np.array([True, False, True]))
    assert SEGMENT_COUNT * samples.weights == pytest.approx([0] * 4 + [1] * 3 + [0], abs=0.01)


def test_tag_noise_model_recovers_the_false_positive_and_false_negative_rates():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 6, (2000, 5))
    is_present = rng.random(scores.shape) < expit(scores - 2)
    is_tagged = rng.random(scores.shape) < np.where(is_present, 0.75, 0.1)
    model = fit_tag_noise_model(scores, is_tagged, np.ones_like(is_tagged), CONFIG.anchor_fraction)
    assert model.false_positive_rates == pytest.approx(0.1, abs=0.025)
    assert model.false_negative_rates == pytest.approx(0.25, abs=0.04)
    posterior_accuracy = ((model.predict_posterior(scores, is_tagged) > 0.5) == is_present).mean()
    assert posterior_accuracy > (is_tagged == is_present).mean() + 0.05


def test_missing_tag_excludes_a_detected_class_only_if_many_tags_are_complete():
    def compute_posterior(image_count):
        is_tagged = np.eye(2, dtype=bool)[np.arange(image_count) % 2]
        model = fit_tag_noise_model(np.where(is_tagged, 3.0, -3), is_tagged, np.ones_like(is_tagged), 1 / 3)
        return model.predict_posterior(np.ones(2), np.array([True, False]))[1]

    assert compute_posterior(2) > 0.5
    assert compute_posterior(200) < 0.2


@pytest.mark.parametrize(
    ("kind", "labeled_count", "tag_sets", "expected"),
    [
        pytest.param("scribbles", 1, [{1}], True, id="one tag"),
        pytest.param("scribbles", 1, [{2}], False, id="class without pixel labels"),
        pytest.param("scribbles", 1, [{1}] * 30, False, id="uniform tags and one scribbled image"),
        pytest.param("scribbles", 2, [{1}] * 30, True, id="uniform tags and two scribbled images"),
        pytest.param("mask", 1, [{1}] * 30, True, id="uniform tags and one mask"),
        pytest.param("mask", 2, [{1}] * 15 + [set()] * 15, False, id="many images with and without the tag"),
    ],
)
def test_tags_are_redundant_if_pixel_labels_outweigh_them_for_every_class(kind, labeled_count, tag_sets, expected):
    pixel_annotations = ImageAnnotations(**{kind: np.array([[0, 1]], np.uint8).copy})
    images = [pixel_annotations] * labeled_count + [ImageAnnotations(tags=frozenset(tags)) for tags in tag_sets]
    classes = ClassTable(("background", "cow", "sheep"))
    annotations = DatasetAnnotations(classes, {str(index): image for index, image in enumerate(images)})
    assert are_tags_redundant(annotations, CONFIG) == expected
    assert not are_tags_redundant(annotations, replace(CONFIG, tags_per_labeled_image=0))


def test_notes_name_the_ambiguous_classes_unless_they_are_already_localized():
    classes = ClassTable(("background", "sky", "train", "rail", "owl", "cow"))
    tag_sets = [{1} for _ in range(30)]
    for tags in tag_sets[1::2]:
        tags.update({2, 3})
    for tags in tag_sets[:2]:
        tags.add(4)
    for tags in tag_sets[:9]:
        tags.add(5)
    assert describe_ambiguous_tags(tag_sets, classes) == [
        "Tags cannot locate a class that is on every image, or nearly: sky. One scribble on each of sky and background "
        "would resolve this.",
        "Too few images are tagged to locate owl. One scribble on owl would resolve this.",
        "Tags cannot tell train and rail apart: they nearly always occur together. One scribble on each of train and "
        "rail would resolve this.",
    ]
    assert describe_ambiguous_tags(tag_sets, classes, localized_class_ids=range(5)) == []


def test_sample_of_a_large_dataset_keeps_rare_classes_and_pixel_labeled_images():
    images = [SimpleNamespace(name=str(index)) for index in range(5000)]
    rare_class_names = {str(index) for index in range(7, 4000, 500)}
    annotations = {image.name: ImageAnnotations(tags=frozenset({0})) for image in images[:4000]}
    annotations |= {name: ImageAnnotations(tags=frozenset({1})) for name in rare_class_names}
    annotations["4999"] = ImageAnnotations(scribbles=np.zeros((1, 1), np.uint8).copy)
    sample = sample_training_images(images, DatasetAnnotations(ClassTable(("a", "b")), annotations), max_count=100)
    sampled_names = {image.name for image in sample}
    assert len(sampled_names) == 100
    assert {"4999", *rare_class_names} <= sampled_names <= annotations.keys()


def test_box_coverage_is_the_overlapping_fraction_of_each_segment():
    boxes = [Box(5, 0, 0, 15, 10), Box(6, 40, 40, 50, 50), Box(7, 2, 12, 3, 13)]
    coverage = BoxCoverage.from_boxes(boxes, image_shape=(20, 20), patch_to_segment=np.array([[0, 1], [2, 2]]))
    assert coverage.class_ids.tolist() == [5, 7]
    assert coverage.compute_class_coverage(np.array([4, 5, 7])).tolist() == [[1, 1, 0], [1, 0.5, 0], [1, 0, 1]]


def test_min_fill_assigns_the_most_probable_segments_of_an_empty_box_to_its_class():
    coverage = BoxCoverage(class_ids=np.array([1]), overlaps=np.array([[1.0], [1], [1], [1], [0]]))
    box_class_probabilities = np.array([1e-2, 1e-5, 1e-3, 1e-6, 0.2])
    probabilities = np.column_stack([1 - box_class_probabilities, box_class_probabilities])
    filled = coverage.enforce_min_fill(probabilities, np.array([0, 1]), np.full(5, 0.2), CONFIG.box_fill_fraction)
    assert filled.argmax(axis=1).tolist() == [1, 0, 1, 0, 0]


def test_pixels_outside_their_boxes_take_the_nearest_other_class_unless_labeled():
    mask = np.array([[0, 1, 1, 1, 1, 1, 2]], np.uint8)
    label_map = np.array([[255, 1, 255, 255, 255, 255, 255]], np.uint8)
    boxes = [Box(1, 2, 0, 4, 1)]
    assert clip_to_boxes(mask, boxes, None).tolist() == [[0, 0, 1, 1, 2, 2, 2]]
    assert clip_to_boxes(mask, boxes, label_map).tolist() == [[0, 1, 1, 1, 2, 2, 2]]
