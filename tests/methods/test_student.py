"""The student's graph, its input conversion and its calibration, against plain NumPy versions."""

from dataclasses import replace
from io import BytesIO

import cv2
import numpy as np
import onnxruntime
import pytest
import tifffile
from scipy.special import softmax
from skimage.measure import label
from synthetic_data import make_scene

from segsprout.core.classes import ClassTable
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation.student_evaluation import Agreement
from segsprout.features.onnx_runtime import GraphBuilder, Runtime, open_session
from segsprout.imaging.color_conversion import RasterConverter
from segsprout.imaging.decoders import open_raster
from segsprout.imaging.raster import create_array_raster
from segsprout.imaging.sources import ArrayImage, ImageSettings
from segsprout.methods.student import onnx_export
from segsprout.methods.student.component_sizes import calibrate_component_sizes, compute_min_sizes
from segsprout.methods.student.network import TOKEN_MAP_SPACINGS, StudentNetwork
from segsprout.methods.student.predictor import StudentPredictor
from segsprout.methods.student.stored_input import StoredInput
from segsprout.methods.student.teaching import LabeledImage
from segsprout.methods.student.training import interpolate_maps
from segsprout.methods.tiling import TrainingScale
from segsprout.solvers.mlp import MLPClassifier
from segsprout.solvers.pca import PCATransform

CLASS_COUNT = 9
IMAGE = make_scene(0, (70, 101))[0]


@pytest.fixture(scope="module")
def student():
    """A student with random weights, whose output grid has a spacing of 3 pixels."""
    rng = np.random.default_rng(0)

    def create_weights(*shape):
        return rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)

    def create_classifier(feature_count):
        shapes = [(feature_count, 16), (16,), (16, CLASS_COUNT), (CLASS_COUNT,)]
        return MLPClassifier(*(create_weights(*shape) for shape in shapes))

    network = StudentNetwork(
        runtime=Runtime(),
        cell_size=6,
        band_transform=PCATransform(create_weights(3, 2) / 10, create_weights(2)),
        semantic_transform=PCATransform(create_weights(960, 8), create_weights(8)),
        token_classifier=create_classifier(2 + 320 + 2 * 8),
        refiner=create_classifier(2 * 9 + 32 + 2),
        refiner_stride=3,
    )
    return StudentPredictor(
        network=network,
        classes=ClassTable(tuple("abcdefghi")),
        class_ids=np.arange(CLASS_COUNT),
        reference_embeddings=np.eye(1, 8, dtype=np.float32),
        reference_novelties=np.zeros(1),
    )


def test_graph_computes_the_mlps_on_the_features_that_training_samples(student):
    network = student.network
    token_maps = replace(network, token_classifier=None).compute_feature_maps(IMAGE).token_maps
    maps = network.compute_feature_maps(IMAGE)
    rows, columns = np.indices(token_maps[0].shape[:2]).reshape(2, -1)
    hypercolumns = interpolate_maps(token_maps, TOKEN_MAP_SPACINGS, 2 * rows, 2 * columns)
    expected = network.token_classifier.predict_proba(hypercolumns)
    np.testing.assert_allclose(softmax(maps.token_logits[rows, columns], axis=1), expected, atol=1e-4)

    rows, columns = np.random.default_rng(0).integers(1, 23, (2, 50))
    y, x = 3 * rows, 3 * columns
    patches = [
        maps.components[i - 1 : i + 2, j - 1 : j + 2].transpose(2, 0, 1).ravel() for i, j in zip(y, x, strict=True)
    ]
    context = interpolate_maps(maps.refiner_maps, [6, 6], y, x)
    refiner = network.refiner
    hidden = np.maximum(np.hstack([patches, context]) @ refiner.hidden_weight + refiner.hidden_bias, 0)
    logits = hidden @ refiner.output_weight + refiner.output_bias
    logits += interpolate_maps([maps.token_logits], [12], y, x)
    np.testing.assert_allclose(network.predict_grid(IMAGE)[0][rows, columns], softmax(logits, axis=1), atol=1e-4)


def test_mask_is_the_argmax_of_the_exported_probabilities(student):
    stored_input = StoredInput("uint8", None, [], [[0, 255]], has_alpha=False)
    model = onnx_export.build_onnx_model(student, stored_input, TrainingScale(70, 101, 7070))
    [probabilities] = onnxruntime.InferenceSession(model).run(None, {"image": IMAGE[None]})
    mask = student.predict(ArrayImage("", IMAGE)).mask
    assert len(np.unique(mask)) > 1
    assert np.mean(probabilities[0].argmax(axis=2) == mask) > 0.999


def test_min_sizes_remove_the_surplus_of_each_class():
    teacher_components = np.array([[0, 90], [1, 40], [1, 3], [2, 9]])
    student_components = np.array([[0, 80], [0, 6], [0, 2], [1, 30], [1, 1], [2, 5], [2, 5], [3, 1]])
    assert compute_min_sizes(teacher_components, student_components, 4).tolist() == [7, 1, 5, 1]


def test_calibrated_student_has_fewer_components_and_consistent_probabilities(student):
    image = ArrayImage("", np.random.default_rng(0).integers(0, 256, IMAGE.shape, np.uint8))
    network = student.network
    token_classifier = replace(network.token_classifier, output_weight=0 * network.token_classifier.output_weight)
    student = replace(student, network=replace(network, token_classifier=token_classifier, inverse_temperature=0.05))
    mask = student.predict(image).mask
    teacher_mask = cv2.medianBlur(mask, 7)
    calibrated = calibrate_component_sizes(student, [LabeledImage(image, teacher_mask)], ThreadExecutor())
    restored = StudentPredictor.from_state_dict(calibrated.get_state_dict(), student.classes, Runtime())
    prediction = restored.predict(image, with_probabilities=True)
    teacher_count, count_before, count_after = (
        label(values, background=-1).max() for values in (teacher_mask, mask, prediction.mask)
    )
    assert abs(count_after - teacher_count) < (count_before - teacher_count) / 2
    assert np.array_equal(prediction.probabilities.argmax(axis=2), prediction.mask)


def test_export_downscales_large_images_if_the_teacher_did(student, monkeypatch):
    monkeypatch.setattr(onnx_export, "MAX_INPUT_PIXELS", 8000)
    monkeypatch.setattr(onnx_export, "DOWNSCALED_PIXELS", 7070)
    stored_input = StoredInput("uint8", None, [], [[0, 255]], has_alpha=False)
    session = onnxruntime.InferenceSession(
        onnx_export.build_onnx_model(student, stored_input, TrainingScale(140, 202, 28280))
    )
    [[small]] = session.run(None, {"image": IMAGE[None]})
    [[large]] = session.run(None, {"image": IMAGE.repeat(2, axis=0).repeat(2, axis=1)[None]})
    assert large.shape == (140, 202, CLASS_COUNT)
    assert np.mean(large[::2, ::2].argmax(axis=2) == small.argmax(axis=2)) > 0.85


def create_inverted_raster(pixels):
    file = BytesIO()
    tifffile.imwrite(file, pixels[..., 0], photometric="miniswhite")
    return open_raster(BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("dtype", "band_count", "settings", "create_raster"),
    [
        (np.uint8, 1, ImageSettings(), create_array_raster),
        (np.uint8, 2, ImageSettings(), create_array_raster),
        (np.uint8, 4, ImageSettings(), create_array_raster),
        (np.uint8, 4, ImageSettings(bands=(4, 1, 2)), create_array_raster),
        (np.uint8, 5, ImageSettings(), create_array_raster),
        (np.uint16, 1, ImageSettings(value_range=(10, 90)), create_inverted_raster),
        (np.int16, 3, ImageSettings(bands=(3, 1), value_range=((-5, 300), (20, 50))), create_array_raster),
        (np.uint16, 1, ImageSettings(value_range=(0, 1)), create_array_raster),
        (np.float32, 4, ImageSettings(value_range=(0, 1000)), create_array_raster),
    ],
)
def test_input_nodes_convert_stored_values_as_the_decoder_does(dtype, band_count, settings, create_raster):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 7, band_count)).astype(dtype)
    expected = RasterConverter(create_raster(pixels), settings).convert_image().bands
    graph = GraphBuilder()
    bands = StoredInput.from_raster(create_raster(pixels), settings, expected.shape[2]).add_to_graph(graph, "image")
    [[converted]] = open_session(graph.serialize({"image": 4}, [bands])).run(None, {"image": np.float32(pixels[None])})
    np.testing.assert_allclose(converted, expected, atol=0.51 if dtype == np.uint8 else 0.01)


def test_calibration_and_expected_loss_follow_the_teachers_probabilities(student):
    # The student is 90% sure of class 0 everywhere. The teacher is certain of class 0 on 3 pixels, and of 1 on another.
    teacher_probabilities = np.float32([[1, 0], [1, 0], [1, 0], [0, 1]])
    agreement = Agreement(student, 1, np.zeros((3, 2)), np.float32([[0.9, 0.1]] * 4), teacher_probabilities, np.ones(4))
    # The odds of 9 must become 3.
    assert agreement.calibrate_student().network.inverse_temperature == pytest.approx(0.5, abs=0.02)
    assert agreement.expected_iou_loss == pytest.approx(100 - (75 + 0) / 2)
