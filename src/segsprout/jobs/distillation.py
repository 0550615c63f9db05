"""Distilling a `Model` into a student: on request, and within a `fast` run of many images."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from segsprout import __version__
from segsprout.core.annotations import find_class_ids
from segsprout.core.errors import SegsproutError, UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_evenly
from segsprout.evaluation.student_evaluation import Agreement
from segsprout.formats.class_names import format_truncated_list
from segsprout.imaging.raster import create_array_raster
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.imaging.windows import DOWNSCALED_PIXELS, downscale_if_large
from segsprout.jobs.config import ExecutionContext
from segsprout.jobs.dataset import Dataset
from segsprout.jobs.inputs import ImageInputs
from segsprout.jobs.model import Model, StudentRole
from segsprout.methods.student.component_sizes import calibrate_component_sizes
from segsprout.methods.student.config import StudentConfig
from segsprout.methods.student.predictor import StudentPredictor
from segsprout.methods.student.stored_input import StoredInput
from segsprout.methods.student.teaching import LabeledImage, is_downscaled, label_inputs, select_inputs, select_scale
from segsprout.methods.student.training import fit_networks
from segsprout.methods.tiling import TrainingScale
from segsprout.methods.tiling.nodata import fill_image
from segsprout.storage.checkpoint import compute_checksum, compute_fingerprint

CONFIG = StudentConfig()
_MAX_THRESHOLD_IMAGES = 500
"""The number of images whose scores set the cascade's thresholds. Tail quantiles of fewer are noisy."""
_MAX_FORMAT_IMAGES = 16
"""The number of images whose headers decide the input of the exported model."""


@dataclass(frozen=True)
class DistillationJob:
    """The images from which a student learns, and where the work runs. The teacher predicts on `executor`."""

    inputs: ImageInputs
    dataset: Dataset
    context: ExecutionContext
    executor: Executor


def distill_model(model: Model, job: DistillationJob, stored_models: Sequence[Model]) -> Model:
    """Return a student of `model`: one of `stored_models`, if it is from the same teacher and images, or a new one."""
    if model.student_role == "standalone":
        raise SegsproutError("The model is already a student. Use apply with it, or distil its teacher again.")
    teacher = model.without_student()
    checksum = compute_checksum(teacher.metadata, teacher.arrays)
    if any(compute_checksum(stored.metadata, stored.arrays) == checksum for stored in stored_models):
        raise SegsproutError(
            "The student would replace its teacher, which is the model in --out. Choose another --out."
        )
    scale = select_scale(job.dataset.pictures, teacher.create_predictor({}, job.dataset.pictures))
    inputs = _select_inputs(teacher, job.dataset.pictures, scale)
    digests = list(job.context.thread_executor.map(_read_digest, inputs, "Comparing images"))
    fingerprint = compute_fingerprint(__version__, checksum, job.dataset.image_settings.to_json(), digests)
    for stored in stored_models:
        if stored.student_role == "standalone" and stored.metadata["student"]["inputs"] == fingerprint:
            job.context.display.say("The teacher and its images are unchanged, so the stored student is used.")
            return replace(stored, feature_context=model.feature_context)

    images = _label_inputs(teacher, inputs, job)
    if not _has_both_splits(images):
        raise SegsproutError(
            "A student needs at least two readable images with the teacher's bands: one to learn from and one to be "
            "evaluated on. Give it a few hundred like those that it will predict; they need no labels."
        )
    student, agreement = _train_student(teacher, images, job)
    if missing_names := np.delete(np.array(teacher.classes.names, object), student.class_ids).tolist():
        job.context.display.warn(
            f"The student never predicts {format_truncated_list(missing_names)}: no mask that it learned from has "
            "that class. If you need it, distil on images in which it is more frequent."
        )
    # The network is convolutional, so it takes every image that is small enough to be an input at its own resolution.
    scale = replace(scale, max_pixel_count=max(scale.max_pixel_count, DOWNSCALED_PIXELS))
    metadata = {
        "segsprout": __version__,
        "settings": {**teacher.metadata["settings"], "method": "student", "preset": None},
        "classes": teacher.classes.names,
        "image_settings": job.dataset.image_settings.to_json(),
        "scale": scale.to_json(),
        "notes": [],
        "state": {},
    }
    details = _describe_student("standalone", agreement, images, job) | {"inputs": fingerprint}
    return Model(metadata, {}, model.feature_context).with_student(details, student.get_state_dict())


def add_cascade(teacher: Model, job: DistillationJob, finished_count: int) -> Model:
    """Return `teacher` with a student that predicts most images, if that saves time and costs little accuracy.

    `finished_count` of the images already have a mask of `teacher`. A rejected student is recorded, so that a resumed
    run does not train it again.
    """
    scale = teacher.predictor.scale
    labels = job.dataset.labels.images
    images = [
        image for image in job.dataset.pictures if scale.accepts_shape(image.shape) or is_downscaled(image.shape, scale)
    ]
    unlabeled = [image for image in images if image.name not in labels]
    if len(unlabeled) - finished_count < CONFIG.min_cascade_image_count:
        return teacher
    job.context.display.say(f"Distilling a faster student for {len(unlabeled):,} images.")
    inputs = _select_inputs(teacher, unlabeled, scale)
    labeled_inputs = _select_inputs(teacher, [image for image in images if image.name in labels], scale)
    labeled_images = _label_inputs(teacher, inputs + sample_evenly(labeled_inputs, len(inputs) // 2), job)
    if not _has_both_splits(labeled_images):
        return teacher
    student, agreement = _train_student(teacher, labeled_images, job)
    # A rare class, such as a defect, is often the one that matters, and the student may have failed to learn it.
    labeled_class_ids = frozenset[int]().union(*(annotations.get_all_class_ids() for annotations in labels.values()))
    agreement = replace(agreement, labeled_class_ids=labeled_class_ids)
    if agreement.expected_iou_loss > CONFIG.max_cascade_iou_loss or agreement.unverified_class_names:
        return teacher.with_student(_describe_student("rejected", agreement, labeled_images, job), None)

    taught_names = {image.name for image in inputs}
    unseen = [image for image in unlabeled if image.name not in taught_names]
    sample = sample_evenly(unseen, max(len(inputs), min(len(unseen) // 10, _MAX_THRESHOLD_IMAGES)))
    student = _set_deferral_thresholds(student, list(map(downscale_if_large, sample)), job.context.thread_executor)
    return teacher.with_student(_describe_student("cascade", agreement, labeled_images, job), student.get_state_dict())


def _select_inputs(teacher: Model, images: Sequence[ImageSource], scale: TrainingScale) -> list[ImageSource]:
    return select_inputs(images, scale, CONFIG, teacher.feature_context.restrict_cache(images).cache)


def _label_inputs(teacher: Model, inputs: Sequence[ImageSource], job: DistillationJob) -> list[LabeledImage]:
    predictor = teacher.create_predictor({}, job.dataset.pictures)
    return label_inputs(inputs, job.dataset.labels, predictor, CONFIG, job.executor)


def _read_digest(image: ImageSource) -> str | None:
    with suppress(UnreadableImageError):
        return image.digest
    return None


def _has_both_splits(images: Sequence[LabeledImage]) -> bool:
    return len({item.sample is None for item in images}) == 2


def _train_student(
    teacher: Model, images: Sequence[LabeledImage], job: DistillationJob
) -> tuple[StudentPredictor, Agreement]:
    """Fit the student on this machine's threads, and choose its refiner and calibration on the held-out images."""
    executor = job.context.thread_executor
    training_images = [item for item in images if item.sample is None]
    held_out_images = [item for item in images if item.sample is not None]
    class_ids = np.unique([class_id for item in training_images for class_id in find_class_ids(item.label_map)])
    class_ids = class_ids[class_ids < len(teacher.classes)]
    networks, embeddings = fit_networks(training_images, class_ids, CONFIG, teacher.feature_context.runtime, executor)
    student = StudentPredictor(
        network=networks[0],
        classes=teacher.classes,
        class_ids=class_ids,
        reference_embeddings=embeddings,
        reference_novelties=np.array([item.novelty for item in training_images], np.float32),
    )
    agreement, *others = (
        Agreement.measure(replace(student, network=network), held_out_images, executor) for network in networks
    )
    if others and others[0].mean_iou > agreement.mean_iou + CONFIG.min_full_resolution_gain:
        agreement = others[0]
    student = calibrate_component_sizes(agreement.calibrate_student(), held_out_images, executor)
    student = _set_deferral_thresholds(student, [item.image for item in held_out_images], executor)
    return student, Agreement.measure(student, held_out_images, executor)


def _set_deferral_thresholds(
    student: StudentPredictor, images: Sequence[ImageSource], executor: Executor
) -> StudentPredictor:
    """Return `student` with the scores that are typical of `images`, on which it was not trained."""
    results = executor.map(partial(_score_image, student), images, "Measuring the student's uncertainty")
    scores = [result for result in results if result is not None]
    if not scores:
        return student
    uncertainties, distances = np.array(scores).T
    return replace(
        student,
        max_typical_uncertainty=float(np.quantile(uncertainties, 1 - CONFIG.deferred_fraction)),
        max_typical_distance=float(np.quantile(distances, 1 - CONFIG.outlier_fraction)),
    )


def _score_image(student: StudentPredictor, image: ImageSource) -> tuple[float, float] | None:
    with suppress(UnreadableImageError):
        result = student.predict_with_scores(fill_image(image))
        return result.uncertainty, result.distance
    return None


def _describe_student(
    role: StudentRole, agreement: Agreement, images: Sequence[LabeledImage], job: DistillationJob
) -> dict[str, Any]:
    """Return the `student` object of model.json, without its `state`."""
    report = {"role": role, "training_images": len(images) - agreement.image_count, "agreement": agreement.to_json()}
    return {"report": report, "stored_input": _find_stored_input(images, agreement.student.network.band_count, job)}


def _find_stored_input(images: Sequence[LabeledImage], band_count: int, job: DistillationJob) -> Mapping[str, Any]:
    """Return the fields of the most common `StoredInput` among the sources of `images`."""
    sources = {image.name: image for image in job.dataset.pictures}
    settings = job.dataset.image_settings
    candidates = []
    for item in sample_evenly(images, _MAX_FORMAT_IMAGES):
        source = sources[item.source_name]
        if isinstance(source, FileImage):
            with source.open() as raster:
                candidates.append(StoredInput.from_raster(raster, settings, band_count))
        else:
            raster = create_array_raster(np.asarray(job.inputs.images_by_name[source.name]))
            candidates.append(StoredInput.from_raster(raster, settings, band_count))
    return asdict(max(candidates, key=candidates.count))
