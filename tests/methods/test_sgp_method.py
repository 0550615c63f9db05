"""SGP from end to end, on synthetic scenes."""

import pickle
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from synthetic_data import CLASSES, make_project, make_scene, make_scribbles, read_image, save_image
from typer.testing import CliRunner

import segsprout
from benchmarks.sgp import accuracy
from benchmarks.sgp.cbcl import StreetScenes
from segsprout.cli import app
from segsprout.core.annotations import DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import ThreadExecutor
from segsprout.imaging.sources import ArrayImage
from segsprout.methods import sgp
from segsprout.methods.base import FeatureContext, MethodSettings
from segsprout.methods.sgp import descriptors
from segsprout.methods.sgp.config import Parameters
from segsprout.methods.sgp.tuning import compute_leave_one_out_accuracies, tune_parameters

CLASS_TABLE = ClassTable(CLASSES)
IMAGES = [ArrayImage(str(index), make_scene(index)[0]) for index in range(6)]
MASKS = [make_scene(index)[1] for index in range(6)]
QUERY_IMAGE = IMAGES[4]
QUERY_MASK = MASKS[4]


def make_mask_annotations(*indices):
    images = {str(index): ImageAnnotations(mask=MASKS[index].copy) for index in indices}
    return DatasetAnnotations(CLASS_TABLE, images)


def fit_sgp(annotations, preset="camvid", worker_count=1):
    settings = MethodSettings(method="sgp", quality="fast", preset=preset)
    return sgp.fit(IMAGES, annotations, settings, FeatureContext(), ThreadExecutor(worker_count))


def compute_query_accuracy(predictor):
    return (predictor.predict(QUERY_IMAGE).mask == QUERY_MASK).mean()


def write_cbcl_example(directory, index):
    """Write one image of sky, road and a pedestrian, and its LabelMe polygons, in the layout of CBCL StreetScenes."""
    objects = [
        ("sky", "skyblue", (0, 0, 639, 159)),
        ("road", "gray", (0, 320, 639, 479)),
        ("pedestrian", "red", (80 * index, 400, 80 * index + 39, 479)),
    ]
    image = Image.new("RGB", (640, 480))
    objects_xml = ""
    for name, color, (left, top, right, bottom) in objects:
        image.paste(color, (left, top, right + 1, bottom + 1))
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        points_xml = "".join(f"<pt><x>\n{x}\n</x><y>\n{y}\n</y></pt>" for x, y in corners)
        objects_xml += f"<object><name>\n{name}\n</name><polygon>{points_xml}</polygon></object>"
    save_image(directory / f"Original/SSDB0000{index}.JPG", np.asarray(image))
    (directory / "Anno_XML").mkdir(exist_ok=True)
    (directory / f"Anno_XML/SSDB0000{index}_LMformat.xml").write_text(f"<annotation>{objects_xml}</annotation>")


@pytest.fixture(scope="module")
def fit_result():
    return fit_sgp(make_mask_annotations(0, 1, 2))


@pytest.mark.parametrize("preset", [None, "dinov2"])
def test_tunable_presets_transfer_masks(preset):
    assert compute_query_accuracy(fit_sgp(make_mask_annotations(0, 1), preset).predictor) > 0.95


def test_scribbles_alone_are_sufficient():
    images = {str(index): ImageAnnotations(scribbles=partial(make_scribbles, MASKS[index])) for index in (0, 1)}
    assert compute_query_accuracy(fit_sgp(DatasetAnnotations(CLASS_TABLE, images)).predictor) > 0.9


def test_prediction_is_unchanged_by_saving_pickling_and_the_worker_count(fit_result):
    expected = fit_result.predictor.predict(QUERY_IMAGE)
    loaded_predictor = sgp.load_predictor(fit_result.predictor.get_state_dict(), CLASS_TABLE, FeatureContext())
    parallel_predictor = fit_sgp(make_mask_annotations(0, 1, 2), worker_count=2).predictor
    for predictor in (pickle.loads(pickle.dumps(loaded_predictor)), parallel_predictor):
        actual = predictor.predict(QUERY_IMAGE)
        np.testing.assert_array_equal(actual.mask, expected.mask)
        np.testing.assert_array_equal(actual.confidence, expected.confidence)


def test_second_fit_reads_the_regions_from_the_cache(fit_result, monkeypatch):
    describe_image_spy = Mock(wraps=descriptors.describe_image)
    monkeypatch.setattr(descriptors, "describe_image", describe_image_spy)
    assert list(fit_sgp(make_mask_annotations(0, 1)).predictor.database.entries) == ["0", "1"]
    describe_image_spy.assert_not_called()


def test_including_an_image_adds_its_class_without_refitting(fit_result):
    predictor = fit_result.refit_excluding(["0", "1"])
    assert 2 not in predictor.predict(QUERY_IMAGE).mask
    assert compute_query_accuracy(predictor.including(IMAGES[1], MASKS[1])) > 0.95


@pytest.mark.parametrize("cover_all_classes", [False, True])
def test_cover_all_classes_predicts_a_class_that_the_nearest_image_lacks(fit_result, cover_all_classes):
    mask_without_class = np.where(QUERY_MASK == 2, 255, QUERY_MASK).astype(np.uint8)
    predictor = replace(
        fit_result.predictor.including(QUERY_IMAGE, mask_without_class),
        parameters=Parameters(similar_image_count=1, cover_all_classes=cover_all_classes),
    )
    recall = (predictor.predict(QUERY_IMAGE).mask[QUERY_MASK == 2] == 2).mean()
    assert (recall > 0.5) == cover_all_classes


def test_scribbles_on_the_query_override_the_database(fit_result):
    swapped_mask = np.choose(QUERY_MASK, [0, 2, 1]).astype(np.uint8)
    scribbles = make_scribbles(swapped_mask)
    mask = fit_result.predictor.predict(QUERY_IMAGE, ImageAnnotations(scribbles=lambda: scribbles)).mask
    assert (mask == scribbles)[scribbles < 255].mean() > 0.98


@pytest.mark.parametrize("excluded_names", [[], ["0", "1", "2"]])
@pytest.mark.parametrize("annotations", [ImageAnnotations(), ImageAnnotations(mask=QUERY_MASK.copy)])
def test_the_argmax_of_the_probabilities_is_the_mask(fit_result, excluded_names, annotations):
    predictor = fit_result.refit_excluding(excluded_names)
    probabilities = predictor.predict(QUERY_IMAGE, annotations, with_probabilities=True).probabilities
    assert (probabilities.shape, probabilities.dtype) == ((48, 64, 3), np.float32)
    assert np.allclose(probabilities.sum(axis=-1), 1, atol=1e-4)
    assert np.array_equal(probabilities.argmax(axis=-1), predictor.predict(QUERY_IMAGE, annotations).mask)


def test_empty_database_predicts_background_with_zero_confidence(fit_result):
    prediction = fit_result.refit_excluding(["0", "1", "2"]).predict(QUERY_IMAGE)
    assert prediction.mask.max() == 0
    assert prediction.confidence.max() == 0
    assert prediction.novelty == 1


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (90, 70)])
def test_out_of_distribution_image_of_any_shape_gets_a_mask_and_higher_novelty(fit_result, shape):
    prediction = fit_result.predictor.predict(ArrayImage("white", np.full((*shape, 3), 250, np.uint8)))
    assert prediction.mask.shape == shape
    assert prediction.novelty > fit_result.predictor.predict(QUERY_IMAGE).novelty


def test_leave_one_out_excludes_the_evaluated_image(fit_result):
    predictor = fit_result.predictor.including(QUERY_IMAGE, (QUERY_MASK + 1) % 3)
    assert compute_leave_one_out_accuracies(predictor, [3], QUERY_IMAGE).max() < 0.2


def test_tuning_limits_the_similar_set_to_the_other_database_images(fit_result):
    assert tune_parameters(fit_result.predictor, IMAGES[:1], ThreadExecutor(1)).similar_image_count == 2


@pytest.mark.parametrize(
    ("annotations", "preset", "message"),
    [
        (make_mask_annotations(0), "voc", "Choose from auto, dinov2, camvid, msrc, cbcl"),
        (DatasetAnnotations(CLASS_TABLE, {"0": ImageAnnotations(tags=frozenset([1]))}), None, "Give --masks"),
        (
            DatasetAnnotations(CLASS_TABLE, {"0": ImageAnnotations(mask=lambda: np.full((48, 64), 255, np.uint8))}),
            None,
            "unlabelled",
        ),
        (replace(make_mask_annotations(0), classes=ClassTable(tuple(map(str, range(256))))), None, "up to 255"),
    ],
    ids=["unknown preset", "only tags", "only ignored pixels", "too many classes"],
)
def test_unsupported_input_raises_segsprout_error(annotations, preset, message):
    with pytest.raises(SegsproutError, match=message):
        fit_sgp(annotations, preset)


def test_saved_model_reproduces_the_masks_of_its_run(tmp_path):
    project = make_project(tmp_path, 4, 2)
    options = {"method": "sgp", "preset": "camvid", "quality": "fast", "workers": 1}
    segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes, **options)
    mask = read_image(project.out / "masks/03.png")
    assert (mask == read_image(project.truth / "03.png")).mean() > 0.95
    np.testing.assert_array_equal(segsprout.load(project.out).predict(project.images / "03.png"), mask)


def test_overview_shows_the_result_and_overwrites_only_an_earlier_overview(project):
    def run_overview(query, output_path):
        arguments = [project.images, query, "--to", output_path, "--masks", project.masks]
        return CliRunner().invoke(app, ["overview", *map(str, arguments), "--preset", "cbcl", "--quality", "fast"])

    output_path = project.directory / "overview.png"
    assert run_overview("00.png", output_path).exit_code == 0
    assert run_overview(project.images / "04.png", output_path).exit_code == 0

    # Recover the labels from the "Result" panel, which blends the class colors over a gray level of about 110.
    result_panel = Image.fromarray(read_image(output_path)[673:1033, 990:1470])
    result_colors = np.asarray(result_panel.resize((64, 48), Image.Resampling.NEAREST))
    blended_palette = 0.7 * np.array([(64, 64, 64), (230, 159, 0), (86, 180, 233)]) + 0.3 * 110
    displayed_labels = np.linalg.norm(result_colors[:, :, None] - blended_palette, axis=3).argmin(axis=2)
    assert (displayed_labels == read_image(project.truth / "04.png")).mean() > 0.9
    assert "is not an overview" in str(run_overview("04.png", project.masks / "00.png").exception)
    assert "There is no image 99.png" in str(run_overview("99.png", output_path).exception)


def test_cbcl_benchmark_runs_on_the_directory_layout_of_the_dataset(tmp_path, capsys):
    for index in range(3):
        write_cbcl_example(tmp_path, index)
    dataset = StreetScenes(tmp_path)
    image = dataset.get_images()[0]
    ground_truth = dataset.read_ground_truth(image)
    assert ground_truth.shape == image.read().shape[:2] == (240, 320)
    assert ground_truth[[10, 120, 180, 220], 5].tolist() == [3, 255, 4, 255]
    accuracy.main([str(tmp_path), "--preset", "cbcl", "--queries", "1", "--quality", "fast"])
    [full_method_line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("full")]
    assert float(full_method_line.split()[1]) > 95


@pytest.mark.parametrize(("max_image_count", "expected_quality"), [(3, "best"), (2, "fast")])
def test_only_a_large_database_is_validated_at_fast_quality(fit_result, monkeypatch, max_image_count, expected_quality):
    monkeypatch.setattr(sgp, "MAX_FULL_QUALITY_VALIDATION_IMAGES", max_image_count)
    best_result = replace(fit_result, predictor=replace(fit_result.predictor, quality="best"))
    assert best_result.refit_excluding(["0"]).quality == expected_quality
