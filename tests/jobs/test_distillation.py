"""`distill`, the cascade of a large `fast` run, and the ONNX export. The teacher is the fake method."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from PIL import Image
from synthetic_data import CLASSES, are_masks_equal, make_project, make_scene, read_image, read_masks, save_image
from typer.testing import CliRunner

import segsprout
from segsprout import SegsproutError
from segsprout.cli import app
from segsprout.core.cache import MemoryCache
from segsprout.evaluation.text_report import format_summary
from segsprout.imaging.sources import ArrayImage
from segsprout.jobs import distillation, run_prediction
from segsprout.jobs.config import parse_options
from segsprout.jobs.dataset import load_dataset
from segsprout.jobs.inputs import ImageInputs
from segsprout.methods import METHOD_MODULES
from segsprout.methods.student.config import StudentConfig
from segsprout.methods.student.predictor import StudentPredictor
from segsprout.methods.student.teaching import select_inputs, select_scale
from segsprout.methods.tiling import TrainingScale

SMALL_CONFIG = StudentConfig(
    image_count_range=(10, 10),
    held_out_fraction=0.2,
    max_views_per_image=3,
    semantic_component_count=16,
    token_classifier=replace(StudentConfig().token_classifier, hidden_size=32, step_count=120),
    refiner_step_count=2000,
    min_cascade_image_count=20,
    max_cascade_iou_loss=100,
    deferred_fraction=0.2,
)


@pytest.fixture(scope="module", autouse=True)
def small_config():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(METHOD_MODULES, "sprout", "fake_method")
        patch.setattr(distillation, "CONFIG", SMALL_CONFIG)
        yield


@pytest.fixture(scope="module")
def distilled(tmp_path_factory, small_config):
    """A project with a run in out/, its student in student/, model.onnx, and the output of `segsprout distill`."""
    project = make_project(tmp_path_factory.mktemp("distilled"), images=12)
    segsprout.run(project.images, project.out, masks=project.masks, classes=[*CLASSES, "unused"])
    student_directory = project.directory / "student"
    arguments = ["distill", str(project.out / "model"), str(project.images), "--out", str(student_directory)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    segsprout.export(student_directory, "onnx", project.directory / "model.onnx")
    return project, segsprout.load(student_directory), result.output


def predict_with_onnx(path, images):
    [probabilities] = onnxruntime.InferenceSession(path).run(None, {"image": images})
    return probabilities


def omit_component_removal(model):
    """Return `model` without the removal of small components, which the exported file lacks."""
    arrays = {key: array for key, array in model.arrays.items() if key != "student.min_component_sizes"}
    assert len(arrays) < len(model.arrays)
    return replace(model, arrays=arrays)


def test_student_segments_unseen_images(distilled):
    _, student, _ = distilled
    images, masks = zip(*map(make_scene, range(100, 106)), strict=True)
    predicted = np.array(list(student.predict_batch(images)))
    assert np.mean(predicted == np.array(masks)) > 0.95
    assert set(np.unique(predicted)) == {0, 1, 2}


def test_agreement_is_that_of_the_held_out_images(distilled):
    project, student, output = distilled
    teacher = segsprout.load(project.out)
    # The sample is the middle of 10 equal parts of the 12 images, and those held out are its third and eighth.
    paths = [project.images / name for name in ("03.png", "09.png")]
    teacher_masks, student_masks = (np.array(list(model.predict_batch(paths))) for model in (teacher, student))
    report = json.loads((project.directory / "student" / "summary.json").read_text())["student"]
    assert (report["training_images"], report["agreement"]["images"]) == (8, 2)
    for class_id, row in enumerate(report["agreement"]["classes"][:3]):
        in_teacher, in_student = teacher_masks == class_id, student_masks == class_id
        assert row["iou"] == pytest.approx(
            100 * (in_teacher & in_student).sum() / (in_teacher | in_student).sum(), abs=0.1
        )
        assert re.search(rf"{CLASSES[class_id]} +{row['iou']:.1f}", output)
    assert re.search("unused +not seen", output)
    assert "The student never predicts unused:" in output


def test_student_is_a_model_for_apply_and_survives_pickling(distilled, tmp_path):
    project, student, _ = distilled
    student.save(tmp_path / "model")
    segsprout.apply(tmp_path / "model", project.images, tmp_path / "out")
    assert are_masks_equal(tmp_path / "out" / "masks", project.directory / "student" / "masks")
    image = make_scene(50)[0]
    mask = student.predict(image)
    assert np.array_equal(pickle.loads(pickle.dumps(student.predictor)).predict(ArrayImage("", image)).mask, mask)


def test_repeated_distillation_reuses_the_student(distilled, fake_method):
    project, _, _ = distilled
    summary = segsprout.distill(project.out, project.images, project.directory / "student")
    assert summary["counts"]["reused"] == 12
    assert fake_method.get_calls() == []


def test_distill_never_replaces_the_teacher(distilled, tmp_path):
    project, student, _ = distilled
    with pytest.raises(SegsproutError, match="results of a run"):
        segsprout.distill(project.out, project.images, project.out)
    segsprout.apply(project.out, project.images, tmp_path)
    with pytest.raises(SegsproutError, match="replace its teacher"):
        segsprout.distill(tmp_path / "model", project.images, tmp_path)
    with pytest.raises(SegsproutError, match="already a student"):
        segsprout.distill(student, project.images, tmp_path / "second")
    with pytest.raises(SegsproutError, match="at least two"):
        segsprout.distill(project.out, [make_scene(0)[0]], tmp_path / "single")


def test_documented_lines_run_with_only_onnxruntime_and_numpy(distilled, tmp_path):
    project, student, _ = distilled
    for module in (np, onnxruntime):
        package = Path(module.__file__).parent
        for path in (package, *package.parent.glob(f"{package.name}.libs")):
            (tmp_path / path.name).symlink_to(path, target_is_directory=True)
    image = make_scene(60, (75, 101))[0]
    np.save(tmp_path / "image.npy", image)
    [documented_lines] = re.findall(
        r"```py\n(.*?)```", (Path(__file__).parents[2] / "docs/deployment.md").read_text(), re.S
    )
    script = (
        "import sys, importlib.util; sys.path.append(sys.argv[1]); import numpy\n"
        "assert not any(map(importlib.util.find_spec, ['segsprout', 'onnx', 'cv2']))\n"
        f"image = numpy.load(sys.argv[1] + '/image.npy')\n{documented_lines}"
        "numpy.save(sys.argv[1] + '/mask.npy', mask); print(*class_names)"
    )
    output = subprocess.check_output(
        [sys.executable, "-I", "-S", "-c", script, tmp_path], cwd=project.directory, text=True
    )
    assert output.split() == [*CLASSES, "unused"]
    assert np.mean(np.load(tmp_path / "mask.npy") == student.predict(image)) > 0.99


def test_exported_model_is_standard_and_takes_any_shape(distilled):
    project, student, _ = distilled
    student = omit_component_removal(student)
    path = project.directory / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    assert [opset.domain for opset in onnx.load(path).opset_import] == [""]
    for shape in [(1, 1), (3, 70), (33, 17), (150, 201)]:
        images = np.array([make_scene(seed, (150, 201))[0][: shape[0], : shape[1]] for seed in (1, 4)])
        expected = [student.predict_proba(np.array(Image.fromarray(image))) for image in images]
        np.testing.assert_allclose(predict_with_onnx(path, images), expected, atol=1e-4)
    gray = images[..., :1]
    np.testing.assert_allclose(predict_with_onnx(path, gray)[0], student.predict_proba(gray[0]), atol=1e-4)


def test_exported_model_composites_transparent_pixels_as_predict_does(distilled):
    project, student, _ = distilled
    student = omit_component_removal(student)
    rgba = np.dstack([make_scene(1)[0], np.full((48, 64), 255, np.uint8)])
    rgba[:, :30, 3] = 0
    probabilities = predict_with_onnx(project.directory / "model.onnx", rgba[None])[0]
    np.testing.assert_allclose(probabilities, student.predict_proba(rgba), atol=1e-4)


def test_export_needs_a_student_and_replaces_only_its_own_file(distilled, tmp_path):
    project, _, _ = distilled
    with pytest.raises(SegsproutError, match="segsprout distill"):
        segsprout.export(project.out, "onnx", tmp_path / "model.onnx")
    (tmp_path / "notes.onnx").write_text("Not a model.")
    with pytest.raises(SegsproutError, match="Choose another --to"):
        segsprout.export(project.directory / "student", "onnx", tmp_path / "notes.onnx")
    for _ in range(2):
        segsprout.export(project.directory / "student" / "model", "onnx", tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == (project.directory / "model.onnx").read_bytes()


def test_exported_model_takes_selected_bands_of_16_bit_files_as_stored(tmp_path):
    def make_bands(seed):
        image = make_scene(seed)[0].astype(np.uint16)
        return 1000 + np.dstack([image[..., :1], image * 20, 3000 - image[..., 1:]]).astype(np.uint16)

    (tmp_path / "images").mkdir()
    for seed in range(4):
        tifffile.imwrite(
            tmp_path / f"images/{seed}.tif", make_bands(seed), photometric="minisblack", planarconfig="contig"
        )
    teacher = segsprout.learn(tmp_path / "images", masks={"0.tif": make_scene(0)[1]}, bands=[2, 3, 4, 6])
    segsprout.distill(teacher, tmp_path / "images", tmp_path / "student")
    lines = segsprout.export(tmp_path / "student", "onnx", tmp_path / "model.onnx")
    assert "(N, H, W, 6) uint16" in lines[1]
    expected = omit_component_removal(segsprout.load(tmp_path / "student")).predict_proba(make_bands(9))
    np.testing.assert_allclose(predict_with_onnx(tmp_path / "model.onnx", make_bands(9)[None])[0], expected, atol=1e-3)


def test_student_learns_from_the_tiles_of_a_large_image_with_nodata(distilled):
    project, _, _ = distilled
    mosaic = np.tile(np.hstack([make_scene(seed)[0] for seed in range(3)]), (44, 11, 1))
    is_masked = np.zeros(mosaic.shape, bool)
    is_masked[:, :100] = True
    config, context = parse_options({})
    inputs = ImageInputs.from_argument([np.ma.array(mosaic, mask=is_masked)])
    teacher = segsprout.load(project.out)
    dataset = load_dataset(inputs, replace(config, classes=teacher.classes.names), context.thread_executor)
    job = distillation.DistillationJob(inputs, dataset, context, context.thread_executor)
    student = distillation.distill_model(teacher, job, stored_models=[])
    image, mask = make_scene(1)
    assert np.mean(student.predict(image) == mask) > 0.9


def test_student_tiles_a_large_image_whatever_its_novelty(distilled, monkeypatch):
    _, student, _ = distilled
    novelties = iter([0.0])
    predict = StudentPredictor.predict

    def predict_with_novelty(*arguments):
        # Only the downscaled image, which comes first, is familiar.
        return replace(predict(*arguments), novelty=next(novelties, 0.5))

    monkeypatch.setattr(StudentPredictor, "predict", predict_with_novelty)
    image, mask = make_scene(1)
    predictor = replace(student.predictor, scale=TrainingScale(48, 64, 48 * 64))
    predicted = predictor.predict(ArrayImage("", np.tile(image, (6, 6, 1)))).mask
    assert np.mean(predicted == np.tile(mask, (6, 6))) > 0.95


def test_student_learns_from_whole_large_images_if_the_teacher_downscales_them(distilled):
    project, _, _ = distilled
    teacher = segsprout.load(project.out).predictor
    image = make_scene(1)[0]
    for pixels, is_downscaled in ((image.repeat(40, 0).repeat(40, 1), True), (np.tile(image, (40, 40, 1)), False)):
        images = [ArrayImage("large", pixels)]
        inputs = select_inputs(images, select_scale(images, teacher), SMALL_CONFIG, MemoryCache(Path(), 0))
        assert {(crop.window.height, crop.window.width) for crop in inputs} == {
            (1920, 2560) if is_downscaled else (48, 64)
        }


class InterruptedRun(Exception):
    pass


def test_large_fast_run_uses_a_cascade_and_resumes_with_the_same_masks(tmp_path, fake_method, monkeypatch):
    project = make_project(tmp_path / "project", images=30)
    save_image(project.images / "noise.png", np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
    options = {"masks": project.masks, "scribbles": project.scribbles, "classes": project.classes, "quality": "fast"}
    run_inference = run_prediction.run_inference

    def interrupt_inference(tasks, *arguments):
        run_inference(tasks[:10], *arguments)
        raise InterruptedRun

    with monkeypatch.context() as patch, pytest.raises(InterruptedRun):
        patch.setattr(run_prediction, "run_inference", interrupt_inference)
        segsprout.run(project.images, project.out, **options)
    fake_method.pop_calls()
    summary = segsprout.run(project.images, project.out, **options)
    calls = fake_method.pop_calls()
    assert (summary["student"]["role"], summary["counts"]["reused"]) == ("cascade", 10)
    assert "predict noise.png" in calls and "learn" not in calls
    assert len(calls) < 12

    masks = read_masks(project.out / "masks")
    assert np.array_equal(masks["00.png"], read_image(project.masks / "00.png"))
    scribbles = read_image(project.scribbles / "03.png")
    assert np.array_equal(masks["03.png"][scribbles < 255], scribbles[scribbles < 255])
    model = segsprout.load(project.out)
    assert np.array_equal(model.predict(project.images / "20.png"), masks["20.png"])
    assert model.predictor.scale_probe is model.predictor.base_predictor.teacher
    segsprout.run(project.images, tmp_path / "uninterrupted", workers=1, **options)
    assert are_masks_equal(project.out / "masks", tmp_path / "uninterrupted" / "masks")


@pytest.mark.parametrize("labeled_count", [1, 12])
def test_student_is_rejected_if_a_labeled_class_is_too_rare_to_verify(tmp_path, labeled_count):
    # Only the first image has a bar. Of 12 labeled images, the student's sample omits it.
    images, masks = zip(*map(make_scene, [0, *range(2, 100, 3)]), strict=True)
    summary = segsprout.run(
        images, tmp_path, masks=dict(enumerate(masks[:labeled_count])), classes=CLASSES, quality="fast"
    )
    assert summary["student"]["role"] == "rejected"
    assert "rare classes (bar)" in format_summary(summary)[0]


def test_inaccurate_student_is_rejected_once(tmp_path, fake_method, monkeypatch):
    project = make_project(tmp_path / "project", images=24)
    options = {"masks": project.masks, "classes": project.classes, "quality": "fast"}
    monkeypatch.setattr(distillation, "CONFIG", replace(SMALL_CONFIG, max_cascade_iou_loss=-100))
    assert segsprout.run(project.images, project.out, **options)["student"]["role"] == "rejected"
    fake_method.pop_calls()
    segsprout.run(project.images, project.out, **options)
    assert fake_method.pop_calls() == []
    assert segsprout.run(project.images, tmp_path / "balanced", **options | {"quality": "balanced"})["student"] is None
    assert are_masks_equal(project.out / "masks", tmp_path / "balanced" / "masks")
