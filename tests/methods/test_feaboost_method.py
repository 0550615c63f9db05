"""The FeaBoost method on 20 synthetic scenes, of which the first 16 are tagged."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import synthetic_data

import segsprout
from segsprout.core.annotations import Box, DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError, UnreadableImageError
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation.metrics import compute_confusion_counts, compute_metrics
from segsprout.features.onnx_runtime import Runtime
from segsprout.imaging.sources import ArrayImage
from segsprout.methods import feaboost
from segsprout.methods.base import FeatureContext, MethodSettings
from segsprout.methods.feaboost.description import RegionFeatureExtractor
from segsprout.methods.feaboost.learning import assign_region_classes, infer_image_tags
from segsprout.methods.feaboost.tagging import encode_annotated_tags
from segsprout.methods.feaboost.training_data import build_training_data, sample_stratified_by_tag

CLASSES = ClassTable(synthetic_data.CLASSES)
SETTINGS = MethodSettings(method="feaboost", quality="fast")
PIXELS, TRUE_MASKS = zip(*map(synthetic_data.make_scene, range(20)), strict=True)
IMAGES = [ArrayImage(str(index), pixels) for index, pixels in enumerate(PIXELS)]
TRUE_TAGS = [frozenset(np.unique(mask).tolist()) - {0} for mask in TRUE_MASKS]
ANNOTATIONS = {str(index): ImageAnnotations(tags=TRUE_TAGS[index]) for index in range(16)}
UNTAGGED_INDICES = range(16, 20)
LABEL_MAP_OF_CLASS_2 = np.array([[255, 2]], np.uint8)


def fit_feaboost(annotations=ANNOTATIONS, images=IMAGES, classes=CLASSES, worker_count=1):
    dataset_annotations = DatasetAnnotations(classes, annotations)
    return feaboost.fit(images, dataset_annotations, SETTINGS, FeatureContext(), ThreadExecutor(worker_count))


def have_equal_arrays(first_predictor, second_predictor):
    first_arrays = first_predictor.get_state_dict().arrays
    second_arrays = second_predictor.get_state_dict().arrays
    return all(np.array_equal(array, second_arrays[key]) for key, array in first_arrays.items())


@pytest.fixture(scope="module")
def fit_result():
    return fit_feaboost()


def test_training_on_tags_gives_accurate_masks_for_untagged_images(fit_result):
    counts = sum(
        compute_confusion_counts(TRUE_MASKS[index], fit_result.predictor.predict(IMAGES[index]).mask, len(CLASSES))
        for index in UNTAGGED_INDICES
    )
    assert compute_metrics(counts).class_accuracy > 85


def test_the_tags_of_untagged_images_are_predicted(fit_result):
    _, tags = infer_image_tags(fit_result.training_data)
    assert [set(np.flatnonzero(row)) - {0} for row in tags] == TRUE_TAGS


def test_cooccurring_classes_are_reported(fit_result):
    assert not fit_result.notes
    both_tags_or_none = {
        name: annotations if len(annotations.tags) == 2 else ImageAnnotations(tags=frozenset())
        for name, annotations in ANNOTATIONS.items()
    }
    assert fit_feaboost(both_tags_or_none).notes == [
        "Tags cannot tell disc and bar apart: they nearly always occur together. "
        "With --method sprout, one scribble on each of disc and bar would resolve this."
    ]


def test_a_wrong_tag_is_dropped_and_a_missing_tag_is_added():
    assert (TRUE_TAGS[2], TRUE_TAGS[4]) == ({1}, {1, 2})
    noisy = ANNOTATIONS | {"2": ImageAnnotations(tags=frozenset({1, 2})), "4": ImageAnnotations(tags=frozenset({1}))}
    predictor = fit_feaboost(noisy).predictor
    assert predictor.predict(IMAGES[2], noisy["2"]).tags == {1}
    assert predictor.predict(IMAGES[4], noisy["4"]).tags == {1, 2}


@pytest.mark.parametrize("column_scale", [1, 1e-3, 1e3])
def test_region_classes_are_restricted_to_the_tags_and_invariant_to_column_scale(column_scale):
    # The per-image maxima of the first two classes average 9 and 2. No image is tagged with the last class.
    scores = np.array([[10, 1, 50], [6, 2, 50], [8, 1, 50], [1, 9, 50]]) * [1, column_scale, 1]
    tags = np.array([[True, True, False], [True, False, False]])
    assert assign_region_classes(scores, np.array([0, 0, 1, 1]), tags).tolist() == [0, 1, 0, 0]


def test_region_features_are_non_negative_and_l2_normalized(fit_result):
    features = fit_result.training_data.features
    assert features.shape[1] == 2048
    assert features.min() >= 0
    assert np.allclose(np.linalg.norm(features, axis=1), 1)


def test_the_model_is_the_same_for_any_number_of_workers(fit_result):
    assert have_equal_arrays(fit_feaboost(worker_count=2).predictor, fit_result.predictor)


def test_refitting_without_images_equals_fitting_without_their_tags(fit_result):
    excluded_names = {"0", "7"}
    remaining = {name: annotations for name, annotations in ANNOTATIONS.items() if name not in excluded_names}
    refitted = fit_result.refit_excluding(excluded_names)
    assert have_equal_arrays(refitted, fit_feaboost(remaining).predictor)
    assert not have_equal_arrays(refitted, fit_result.predictor)


@pytest.mark.parametrize("classes", [CLASSES, ClassTable(("grass", "disc", "bar"))], ids=["background", "none"])
def test_refitting_without_any_image_still_gives_a_valid_mask(classes):
    predictor = fit_feaboost({"0": ANNOTATIONS["0"]}, IMAGES[:1], classes).refit_excluding({"0"})
    assert predictor.predict(IMAGES[0]).mask.max() < 3


def test_the_state_dict_uses_the_stored_keys(fit_result):
    state_dict = fit_result.predictor.get_state_dict()
    assert state_dict.values == {"quality": "fast"}
    expected_keys = {"typical", "tagger_weights", "tagger_biases", "labeller_weights", "labeller_biases"}
    assert set(state_dict.arrays) == expected_keys


def test_a_loaded_or_unpickled_predictor_gives_the_same_prediction(fit_result):
    expected = fit_result.predictor.predict(IMAGES[17])
    loaded = feaboost.load_predictor(fit_result.predictor.get_state_dict(), CLASSES, FeatureContext())
    for predictor in (loaded, pickle.loads(pickle.dumps(fit_result.predictor))):
        prediction = predictor.predict(IMAGES[17])
        assert np.array_equal(prediction.mask, expected.mask)
        assert np.array_equal(prediction.confidence, expected.confidence)


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (700, 3), (900, 1100)])
def test_the_mask_has_the_shape_of_the_image(fit_result, shape):
    prediction = fit_result.predictor.predict(ArrayImage("new", synthetic_data.render_image(np.zeros(shape, int))))
    assert (prediction.mask.shape, prediction.mask.dtype, prediction.confidence.dtype) == (shape, np.uint8, np.float32)
    assert 1 / 3 <= prediction.confidence.min() <= prediction.confidence.max() <= 1


def test_the_argmax_of_the_probabilities_is_the_mask(fit_result):
    probabilities = fit_result.predictor.predict(IMAGES[0], with_probabilities=True).probabilities
    assert (probabilities.shape, probabilities.dtype) == ((*IMAGES[0].shape, len(CLASSES)), np.float32)
    assert np.allclose(probabilities.sum(axis=-1), 1, atol=1e-5)
    assert np.array_equal(probabilities.argmax(axis=-1), fit_result.predictor.predict(IMAGES[0]).mask)


def test_an_out_of_distribution_image_has_a_higher_novelty(fit_result):
    noise = ArrayImage("noise", np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8))
    assert fit_result.predictor.predict(noise).novelty > 2 * fit_result.predictor.predict(IMAGES[17]).novelty


def test_class_ids_above_255_are_preserved_and_untagged_classes_are_never_predicted():
    id_offset = 297
    classes = ClassTable((*map(str, range(id_offset)), *synthetic_data.CLASSES))
    shifted = {
        name: ImageAnnotations(tags=frozenset(tag + id_offset for tag in annotations.tags))
        for name, annotations in ANNOTATIONS.items()
    }
    mask = fit_feaboost(shifted, classes=classes).predictor.predict(IMAGES[16]).mask
    assert (mask.dtype, np.unique(mask).tolist()) == (np.uint16, [297, 298, 299])


@pytest.mark.parametrize(
    ("annotations", "expected_class_ids", "expected_is_complete"),
    [
        pytest.param(ImageAnnotations(tags=frozenset({1}), mask=LABEL_MAP_OF_CLASS_2.copy), [0, 2], True, id="mask"),
        pytest.param(
            ImageAnnotations(tags=frozenset({1}), scribbles=LABEL_MAP_OF_CLASS_2.copy), [0, 1, 2], True, id="scribbles"
        ),
        pytest.param(ImageAnnotations(boxes=(Box(1, 0, 0, 1, 1),)), [0, 1], False, id="box"),
        pytest.param(ImageAnnotations(tags=frozenset()), [0], True, id="empty_tags"),
    ],
)
def test_every_annotation_kind_is_encoded_as_tags(annotations, expected_class_ids, expected_is_complete):
    tags, is_complete = encode_annotated_tags(annotations, CLASSES)
    assert np.flatnonzero(tags).tolist() == expected_class_ids
    assert is_complete == expected_is_complete


def test_a_stratified_sample_keeps_rare_tags_and_untagged_images():
    tags = np.zeros((100_000, 3), bool)
    tags[:-20, 0] = True
    tags[:5, 1] = True
    rows = sample_stratified_by_tag(tags, 100)
    assert len(set(rows)) == 100
    assert {*range(5), *range(99_980, 100_000)} <= set(rows)


def test_a_dataset_above_the_limits_is_subsampled_with_a_note():
    training_data = build_training_data(
        IMAGES,
        DatasetAnnotations(CLASSES, ANNOTATIONS),
        RegionFeatureExtractor(SETTINGS.quality, FeatureContext()),
        ThreadExecutor(),
        max_annotated_images=12,
        max_unannotated_images=2,
    )
    assert len(training_data.image_names) == 14
    assert training_data.has_complete_tags.sum() == 12
    assert "12 of the 16" in training_data.notes[-1]


def test_an_unreadable_image_fails_the_fit_only_if_it_is_tagged(fit_result):
    class UnreadableImage(ArrayImage):
        def read(self):
            raise UnreadableImageError("truncated")

    images = [*IMAGES, UnreadableImage("unreadable", PIXELS[0][:5])]
    assert have_equal_arrays(fit_feaboost(images=images).predictor, fit_result.predictor)
    with pytest.raises(UnreadableImageError):
        fit_feaboost(ANNOTATIONS | {"unreadable": ANNOTATIONS["0"]}, images)


@pytest.mark.parametrize(
    ("classes", "annotations", "settings", "message"),
    [
        (CLASSES, {"0": ImageAnnotations(mask=TRUE_MASKS[0].copy)}, SETTINGS, "--tags"),
        (CLASSES, ANNOTATIONS, replace(SETTINGS, preset="msrc"), "no preset 'msrc'"),
        (ClassTable(tuple(map(str, range(1001)))), ANNOTATIONS, SETTINGS, "1,001 classes"),
    ],
    ids=["no_tags", "preset", "too_many_classes"],
)
def test_validation_rejects_unsupported_input(classes, annotations, settings, message):
    with pytest.raises(SegsproutError, match=message):
        feaboost.validate_annotations(DatasetAnnotations(classes, annotations), settings)


def test_the_public_api_trains_saves_and_loads_the_same_model(fit_result, tmp_path):
    tag_names = [[CLASSES.names[tag] for tag in tags] for tags in TRUE_TAGS]
    for index in UNTAGGED_INDICES:
        tag_names[index] = None
    model = segsprout.learn(
        list(PIXELS), tags=tag_names, classes=list(CLASSES.names), method="feaboost", quality="fast"
    )
    model.save(tmp_path)
    assert np.array_equal(segsprout.load(tmp_path).predict(PIXELS[17]), fit_result.predictor.predict(IMAGES[17]).mask)


def test_features_from_a_gpu_and_a_cpu_are_cached_separately():
    extractors = [RegionFeatureExtractor("fast", FeatureContext(Runtime(device))) for device in ("cpu", "cuda")]
    assert extractors[0].cache_namespace != extractors[1].cache_namespace
