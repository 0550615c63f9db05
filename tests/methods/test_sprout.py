"""The sprout method trained on masks and scribbles, with the real backbone."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic_data

import segsprout
from segsprout.core.annotations import DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation.metrics import compute_confusion_counts, compute_metrics
from segsprout.imaging.sources import ArrayImage
from segsprout.methods import sprout
from segsprout.methods.base import FeatureContext, MethodSettings
from segsprout.methods.sprout import self_training
from segsprout.methods.sprout.config import QUALITY_PRESETS
from segsprout.methods.sprout.label_completion import complete_scribbled_images
from segsprout.methods.sprout.pixel_decoder import PixelDecoder
from segsprout.methods.sprout.stream_balance import predict_folds
from segsprout.methods.sprout.token_budget import is_trial_worthwhile, select_token_budget

CLASSES = ClassTable(synthetic_data.CLASSES)
IGNORE_INDEX = 255
PIXELS, GROUND_TRUTHS = zip(*(synthetic_data.make_scene(seed, (72, 96)) for seed in range(6)), strict=True)
IMAGES = [ArrayImage(str(index), pixels) for index, pixels in enumerate(PIXELS)]


def fit_sprout(annotations, *, classes=CLASSES, images=IMAGES, worker_count=1, config=None):
    return sprout.fit(
        images,
        DatasetAnnotations(classes, annotations),
        MethodSettings(quality="fast"),
        FeatureContext(),
        ThreadExecutor(worker_count),
        config=config,
    )


def make_mask_annotations(*indices):
    return {str(index): ImageAnnotations(mask=GROUND_TRUTHS[index].copy) for index in indices}


def compute_test_mean_iou(predictor, channel_gains=1):
    """Score the last four images, after multiplying their RGB values by `channel_gains`."""
    counts = 0
    for pixels, ground_truth in zip(PIXELS[2:], GROUND_TRUTHS[2:], strict=True):
        mask = predictor.predict(ArrayImage("", (pixels * channel_gains).astype(np.uint8))).mask
        counts += compute_confusion_counts(ground_truth, mask, len(CLASSES))
    return compute_metrics(counts).mean_iou


@pytest.fixture(scope="module")
def predictor():
    return fit_sprout(make_mask_annotations(0, 1)).predictor


def test_boundaries_are_finer_than_the_patches(predictor):
    assert compute_test_mean_iou(predictor) > 97


def test_the_expected_area_fractions_approximate_the_class_areas(predictor):
    expected = np.bincount(GROUND_TRUTHS[2].ravel(), minlength=len(CLASSES)) / GROUND_TRUTHS[2].size
    assert predictor.predict(IMAGES[2]).expected_area_fractions == pytest.approx(expected, abs=0.1)


def test_one_mask_is_sufficient():
    assert compute_test_mean_iou(fit_sprout(make_mask_annotations(0)).predictor) > 90


def test_scribbles_alone_are_sufficient():
    annotations = {
        str(index): ImageAnnotations(scribbles=synthetic_data.make_scribbles(GROUND_TRUTHS[index]).copy)
        for index in (0, 1)
    }
    assert compute_test_mean_iou(fit_sprout(annotations).predictor) > 93


@pytest.mark.parametrize("other_annotation_kind", ["scribbles", "mask"])
@pytest.mark.parametrize("rare_class_id", [1, 2])
def test_class_with_one_labeled_pixel_is_learned_among_frequently_labeled_classes(rare_class_id, other_annotation_kind):
    all_pixels, ground_truths = zip(*map(synthetic_data.make_scene, range(16)), strict=True)
    images = [ArrayImage(str(index), pixels) for index, pixels in enumerate(all_pixels)]
    scribbles = np.array([synthetic_data.make_scribbles(ground_truth) for ground_truth in ground_truths[:6]])
    rare_coordinates = np.argwhere(scribbles[0] == rare_class_id)
    scribbles[scribbles == rare_class_id] = IGNORE_INDEX
    scribbles[0, *rare_coordinates[len(rare_coordinates) // 5]] = rare_class_id
    annotations = {str(index): ImageAnnotations(scribbles=scribbles[index].copy) for index in range(6)}
    if other_annotation_kind == "mask":
        for index in range(1, 6):
            mask = np.where(ground_truths[index] == rare_class_id, IGNORE_INDEX, ground_truths[index])
            annotations[str(index)] = ImageAnnotations(mask=mask.copy)

    predictor = fit_sprout(annotations, images=images).predictor

    predicted = np.array([predictor.predict(image).mask for image in images[8:]]) == rare_class_id
    expected = np.array(ground_truths[8:]) == rare_class_id
    assert (predicted & expected).sum() > 0.85 * (predicted | expected).sum()


def test_label_completion_gives_the_rest_of_an_image_to_the_unscribbled_classes():
    tinted = ArrayImage("2", (PIXELS[2] * (0.5, 0.7, 1)).astype(np.uint8))
    scribbles = np.where(GROUND_TRUTHS[2] == 1, GROUND_TRUTHS[2], IGNORE_INDEX).astype(np.uint8)
    annotations = {**make_mask_annotations(0, 1), "2": ImageAnnotations(scribbles=scribbles.copy)}
    data = fit_sprout(annotations, images=[*IMAGES[:2], tinted]).training_data
    class_ids = np.arange(len(CLASSES))
    identity = np.eye(len(CLASSES), dtype=np.float32)
    held_out = predict_folds(data.token_samples, data.labeled_images, class_ids, data.config)
    decoder = PixelDecoder.from_composition(data.config, identity)
    (samples,) = complete_scribbled_images(held_out, class_ids, identity, decoder)
    class_fractions = samples.weights @ samples.soft_labels / samples.weights.sum()
    assert samples.image_name == "2"
    assert class_fractions[1] < 0.05
    assert class_fractions[0] > 0.6


def test_completed_images_are_not_pseudo_labeled_again(monkeypatch):
    pseudo_labeled_names = []
    count_pixel_votes = self_training.count_pixel_votes

    def record_image(image, *arguments):
        pseudo_labeled_names.append(image.image_name)
        return count_pixel_votes(image, *arguments)

    monkeypatch.setattr(self_training, "count_pixel_votes", record_image)
    scribbles = [synthetic_data.make_scribbles(ground_truth) for ground_truth in GROUND_TRUTHS[:3]]
    scribbles[2][scribbles[2] != 1] = IGNORE_INDEX
    fit_sprout({str(index): ImageAnnotations(scribbles=labels.copy) for index, labels in enumerate(scribbles)})
    assert pseudo_labeled_names == ["3", "4", "5"]


def test_held_out_masks_choose_a_cheaper_token_budget_only_if_it_loses_nothing():
    config = QUALITY_PRESETS["fast"]
    (backbone_pass,) = config.encoder.passes
    coarse_config = config.replace_field("encoder.passes", (replace(backbone_pass, patch_count=16),))
    annotations = DatasetAnnotations(CLASSES, make_mask_annotations(0, 1))

    def select_config(*candidates):
        return select_token_budget(IMAGES, annotations, candidates, FeatureContext(), ThreadExecutor(1))

    assert select_config(coarse_config, config) is config
    assert select_config(config, coarse_config) is config


def test_the_token_budget_is_tried_only_on_large_datasets_with_masks():
    config = QUALITY_PRESETS["balanced"]
    masks = make_mask_annotations(0, 1)
    mixed = {**masks, "2": ImageAnnotations(scribbles=GROUND_TRUTHS[2].copy)}
    assert is_trial_worthwhile(1000, DatasetAnnotations(CLASSES, masks), config)
    assert not is_trial_worthwhile(300, DatasetAnnotations(CLASSES, masks), config)
    assert not is_trial_worthwhile(1000, DatasetAnnotations(CLASSES, mixed), config)


def test_prediction_is_robust_to_a_change_of_illumination(predictor):
    assert compute_test_mean_iou(predictor, channel_gains=[0.55, 0.6, 0.75]) > 95


def test_model_is_independent_of_the_worker_count(predictor):
    expected = predictor.get_state_dict().arrays
    actual = fit_sprout(make_mask_annotations(0, 1), worker_count=3).predictor.get_state_dict().arrays
    assert all(np.array_equal(actual[key], expected[key]) for key in expected)


def test_refit_omits_the_classes_of_excluded_images():
    assert fit_sprout(make_mask_annotations(0, 2)).refit_excluding(["0"]).predict(IMAGES[1]).mask.max() == 1


def test_fit_raises_if_no_pixel_is_labeled():
    empty_mask = np.full_like(GROUND_TRUTHS[0], IGNORE_INDEX)
    with pytest.raises(SegsproutError, match="No pixel is labelled"):
        fit_sprout({"0": ImageAnnotations(mask=empty_mask.copy)})


def test_explicit_config_is_used_for_training_and_restored_with_the_model():
    config = QUALITY_PRESETS["fast"].replace_field("token_classifier.hidden_size", 24)
    config = config.replace_field("coarse_decoder.color_weight", 0)
    predictor = fit_sprout(make_mask_annotations(0, 1), config=config).predictor
    restored = sprout.load_predictor(predictor.get_state_dict(), CLASSES, FeatureContext())

    assert restored.config == config
    assert restored.token_classifier.hidden_bias.shape == (24,)
    confidence = restored.predict(IMAGES[4]).confidence
    assert np.array_equal(confidence, predictor.predict(IMAGES[4]).confidence)
    with_color_model = replace(
        restored, config=QUALITY_PRESETS["fast"], decoder=replace(restored.decoder, config=QUALITY_PRESETS["fast"])
    )
    assert not np.array_equal(confidence, with_color_model.predict(IMAGES[4]).confidence)


def test_scribble_of_an_unknown_class_spreads_over_its_object_without_refitting(predictor):
    predictor = replace(predictor, classes=ClassTable((*synthetic_data.CLASSES, "new")))
    ground_truth = GROUND_TRUTHS[4]
    scribbles = np.where(synthetic_data.make_scribbles(ground_truth) == 1, 3, IGNORE_INDEX).astype(np.uint8)
    mask = predictor.predict(IMAGES[4], ImageAnnotations(scribbles=scribbles.copy)).mask
    assert (mask[ground_truth == 1] == 3).mean() > 0.9
    assert (mask == ground_truth)[ground_truth != 1].mean() > 0.95


def test_out_of_distribution_image_has_high_novelty(predictor):
    from skimage import data

    max_in_distribution_novelty = max(predictor.predict(image).novelty for image in IMAGES)
    assert predictor.predict(ArrayImage("", data.chelsea())).novelty > max_in_distribution_novelty + 0.2


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (5, 7), (700, 3)])
def test_constant_image_of_any_shape_gets_a_mask(predictor, shape):
    prediction = predictor.predict(ArrayImage("", np.full((*shape, 3), 90, np.uint8)))
    assert prediction.mask.shape == shape
    assert prediction.mask.max() < 3
    assert 0 < prediction.confidence.min() <= prediction.confidence.max() <= 1.001


def test_class_ids_above_255_are_preserved():
    class_ids = np.array([299, 7, 256], np.uint16)
    classes = ClassTable(tuple(map(str, range(300))))
    annotations = {str(index): ImageAnnotations(mask=class_ids[GROUND_TRUTHS[index]].copy) for index in (0, 1)}
    mask = fit_sprout(annotations, classes=classes).predictor.predict(IMAGES[4]).mask
    assert (mask == class_ids[GROUND_TRUTHS[4]]).mean() > 0.98


def test_run_and_its_saved_model_give_the_same_accurate_masks(project):
    segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes)
    assert segsprout.score(project.out / "masks", project.truth).mean_iou > 95
    mask = segsprout.load(project.out / "model").predict(project.images / "07.png")
    assert np.array_equal(mask, synthetic_data.read_image(project.out / "masks" / "07.png"))
