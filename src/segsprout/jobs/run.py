"""The pipeline of `run` (load, fit, cross-validate, predict, write) and of `apply` (load, predict, write).

Both are resumable: a stage is skipped for whatever the output directory already holds for the same inputs. Finished
results are replaced only by complete new ones; see `storage.staging`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_count
from segsprout.evaluation.cross_validation import cross_validate
from segsprout.formats.class_names import format_truncated_list
from segsprout.imaging.sources import FileImage
from segsprout.jobs.assisted_masks import find_assisted_masks
from segsprout.jobs.config import (
    ApplyOptions,
    ExecutionContext,
    PathInput,
    RunConfig,
    RunOptions,
    parse_options,
)
from segsprout.jobs.dataset import validate_dataset
from segsprout.jobs.fingerprints import compute_input_fingerprint
from segsprout.jobs.label_sources import check_omitted_label_sources, serialize_label_options
from segsprout.jobs.model import Model, build_model, fit_method, read_model
from segsprout.jobs.run_inputs import Job, JobInputs, list_touched_images, load_inputs, open_job
from segsprout.jobs.run_prediction import predict_masks
from segsprout.jobs.run_results import write_results
from segsprout.jobs.thresholds import resolve_thresholds
from segsprout.storage.annotation_snapshot import write_snapshot
from segsprout.storage.checkpoint import compute_fingerprint, has_checkpoint
from segsprout.storage.manifest import ValidationRecord
from segsprout.storage.output_directory import OutputDirectory


@dataclass(frozen=True)
class _TrainingInputs:
    """The inputs of `run`. `stored_model` is an earlier run's model, if one has this `fingerprint`."""

    inputs: JobInputs
    fingerprint: str
    stored_model: Model | None


def run(images: Any, out: PathInput, **options: Unpack[RunOptions]) -> dict[str, Any]:
    """Train on the labels, and write a mask for every image and an evaluation to the directory `out`.

    Results of an earlier run in `out` that are still valid are kept. Returns the content of `summary.json`.
    """
    config, context = parse_options(options, RunOptions)
    return run_pipeline(images, out, config, context)


def run_pipeline(images: Any, out: PathInput, config: RunConfig, context: ExecutionContext) -> dict[str, Any]:
    """Do the work of `run`, for a caller that has already parsed the options."""
    with open_job(images, out, config, context) as job:
        check_omitted_label_sources(config, job.output)
        training_inputs = _load_training_inputs(job)
        inputs = training_inputs.inputs
        thresholds = resolve_thresholds(config.thresholds, inputs.dataset.labels.classes)
        inputs.dataset.report_messages(context.display)
        job.output.record_label_options(serialize_label_options(config))
        assisted_names = find_assisted_masks(inputs.dataset, config, job.output, context.thread_executor)
        model, validation = _fit_and_cross_validate(job, training_inputs, assisted_names)
        model = _add_cascade(job, training_inputs, model)
        job.destination.manifest.set_validation(validation)
        write_snapshot(job.output.path, training_inputs.fingerprint, inputs.dataset.labels)
        inference = predict_masks(job, inputs, model, thresholds)
        return write_results(job, inputs, inference, model, validation.results, assisted_names)


def apply(model: Model | PathInput, images: Any, out: PathInput, **options: Unpack[ApplyOptions]) -> dict[str, Any]:
    """Write a trained model's mask for every image to the directory `out`. Returns the content of `summary.json`."""
    return _apply_model(model, images, out, options, distills=False)


def distill(model: Model | PathInput, images: Any, out: PathInput, **options: Unpack[ApplyOptions]) -> dict[str, Any]:
    """Train a small, fast student on `model`'s masks of `images`, and `apply` it. `out` then holds it in `model/`.

    Returns the content of `summary.json`, whose `student` has the agreement with `model` on held-out images.
    """
    return _apply_model(model, images, out, options, distills=True)


def _apply_model(
    model: Model | PathInput, images: Any, out: PathInput, options: Mapping[str, Any], distills: bool
) -> dict[str, Any]:
    config, context = parse_options(options, ApplyOptions)
    if not isinstance(model, Model):
        model = read_model(model, context.feature_context)
    elif "device" in options or "weights" in options:
        model = replace(model, feature_context=context.feature_context)
    thresholds = resolve_thresholds(config.thresholds, model.classes)
    config = config.with_default_image_settings(model.image_settings)
    with open_job(images, out, config, context) as job:
        if job.output.manifest.get_validation() is not None:
            raise SegsproutError(
                f"{job.output.path} contains the results of a run, which would be replaced. Choose another --out."
            )
        inputs = load_inputs(job, config, model_classes=model.classes)
        inputs.dataset.report_messages(context.display)
        job.output.record_label_options(serialize_label_options(config))
        if distills:
            from segsprout.jobs.distillation import DistillationJob, distill_model

            distillation = DistillationJob(job.images, inputs.dataset, context, job.executor)
            model = distill_model(model, distillation, _read_stored_models(job))
        job.destination.manifest.set_validation(None)
        return write_results(job, inputs, predict_masks(job, inputs, model, thresholds), model, validation_results=None)


def _load_training_inputs(job: Job) -> _TrainingInputs:
    """Load and validate the dataset, and find out whether a stored model was trained on the same inputs."""
    stored_models = _read_stored_models(job)

    def load_with_config(config: RunConfig) -> _TrainingInputs:
        inputs = load_inputs(job, config)
        inputs = replace(inputs, dataset=validate_dataset(inputs.dataset, job.config.settings))
        fingerprint = compute_input_fingerprint(inputs.dataset, job.config, job.context, job.output.manifest)
        stored_model = next((model for model in stored_models if model.input_fingerprint == fingerprint), None)
        return _TrainingInputs(inputs, fingerprint, stored_model)

    # The value range of high-bit-depth images is estimated from the whole dataset, so adding an image could change it
    # and invalidate every mask. A stored model's range is therefore kept for as long as that model can be reused.
    for stored_range in dict.fromkeys(model.image_settings.value_range for model in stored_models):
        if stored_range is not None and job.config.image_settings.value_range is None:
            image_settings = replace(job.config.image_settings, value_range=stored_range)
            training_inputs = load_with_config(replace(job.config, image_settings=image_settings))
            if training_inputs.stored_model is not None:
                return training_inputs
    return load_with_config(job.config)


def _read_stored_models(job: Job) -> list[Model]:
    return [model for directory in job.directories if (model := _read_stored_model(job, directory))]


def _read_stored_model(job: Job, directory: OutputDirectory) -> Model | None:
    """Return the model in `directory`, or None if it is missing or corrupt."""
    if not has_checkpoint(directory.model_directory):
        return None
    try:
        return read_model(directory.model_directory, job.context.feature_context)
    except SegsproutError:
        job.context.display.warn(f"The model in {directory.model_directory} is corrupt, and is trained again.")
        return None


def _fit_and_cross_validate(
    job: Job, training_inputs: _TrainingInputs, assisted_names: Sequence[str]
) -> tuple[Model, ValidationRecord]:
    """Return the model and its out-of-fold results, computing them unless both are stored for these inputs."""
    context = job.context
    model = training_inputs.stored_model
    fingerprint = training_inputs.fingerprint
    validation_fingerprint = compute_fingerprint(fingerprint, assisted_names) if assisted_names else fingerprint
    for directory in job.directories:
        validation = directory.manifest.get_validation()
        if model is not None and validation is not None and validation.input_fingerprint == validation_fingerprint:
            context.display.say("The labels and settings are unchanged, so the stored model is used.")
            return model, validation

    dataset = training_inputs.inputs.dataset
    context.display.say(f"Training on {format_count(len(dataset.labels.images), 'labelled image')}.")
    fit_result = fit_method(dataset, job.config.settings, context.feature_context, job.executor)
    # A stored model is kept even though the folds needed a new fit, so that the masks that it predicted stay valid.
    if model is None:
        model = build_model(fit_result, dataset, job.config.settings, context.feature_context)
        model = model.with_input_fingerprint(fingerprint)

    # The folds share the fit result's training data in memory, so they run locally even if there is a cluster.
    validation_results = cross_validate(fit_result, context.thread_executor, assisted_names)
    _check_training_images_unchanged(job, training_inputs)
    return model, ValidationRecord(validation_fingerprint, validation_results)


def _add_cascade(job: Job, training_inputs: _TrainingInputs, model: Model) -> Model:
    """Give a new `fast` sprout model a student if the dataset is large. On a GPU, the teacher is as fast."""
    is_fast = (model.settings.method, model.settings.quality) == ("sprout", "fast")
    if not is_fast or model.student_role is not None or job.context.get_device_name() != "cpu":
        return model
    from segsprout.jobs.distillation import DistillationJob, add_cascade

    inputs = training_inputs.inputs
    finished_count = 0 if training_inputs.stored_model is None else len(inputs.scan.generated)
    return add_cascade(model, DistillationJob(job.images, inputs.dataset, job.context, job.executor), finished_count)


def _check_training_images_unchanged(job: Job, training_inputs: _TrainingInputs) -> None:
    """Raise `SegsproutError` if an annotated image was overwritten, so the model does not match its fingerprint."""
    inputs = training_inputs.inputs
    touched_names = list_touched_images(inputs, inputs.dataset.labels.images)
    if not touched_names:
        return
    # A copy of a `FileImage` has no cached digest.
    images = [replace(image) if isinstance(image, FileImage) else image for image in inputs.dataset.pictures]
    dataset = replace(inputs.dataset, pictures=images)
    if compute_input_fingerprint(dataset, job.config, job.context, job.output.manifest) != training_inputs.fingerprint:
        raise SegsproutError(
            f"A labelled image changed during training: {format_truncated_list(touched_names)}. Check that its labels "
            "still match it, and run the same command again."
        )
