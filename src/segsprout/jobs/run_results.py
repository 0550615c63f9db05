"""The last stage of a run: its tables, its report and its summary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from segsprout.core.text import format_count
from segsprout.evaluation.cross_validation import ValidationResult
from segsprout.formats.class_names import format_truncated_list
from segsprout.jobs.areas import describe_calibration_problems, measure_areas, read_calibrations, write_areas_csv
from segsprout.jobs.label_sources import serialize_label_options
from segsprout.jobs.model import Model
from segsprout.jobs.review_outputs import write_review_outputs
from segsprout.jobs.run_inputs import Job, JobInputs, list_touched_images
from segsprout.jobs.run_prediction import InferenceResult
from segsprout.jobs.summary import RunResults, build_summary, write_tags_csv
from segsprout.storage.checkpoint import write_json
from segsprout.storage.class_colors import read_class_colors
from segsprout.storage.edited_masks import check_edits_keep_meaning
from segsprout.storage.manifest import Replacement
from segsprout.storage.output_directory import RESULT_FILES, SUMMARY_FILE


def write_results(
    job: Job,
    inputs: JobInputs,
    inference: InferenceResult,
    model: Model,
    validation_results: Sequence[ValidationResult] | None,
    assisted_names: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the CSV tables, the report and finally `summary.json`, which marks the run as finished, and return that."""
    destination = job.destination
    dataset = inference.dataset
    results = RunResults(
        output_path=destination.path,
        labels=dataset.labels,
        images=dataset.pictures,
        mask_paths=inference.mask_paths,
        validation_results=validation_results,
        manifest=destination.manifest,
        assisted_names=[name for name in assisted_names if name not in dataset.skipped],
        earlier_output=job.output if job.is_staged else None,
        earlier_paths=inference.earlier_paths,
        are_areas_validated=not inference.thresholds and model.student_role != "cascade",
    )
    executor = job.context.thread_executor
    calibrations = read_calibrations(dataset.pictures, job.pixel_size, executor)
    areas = measure_areas(results, calibrations, executor)
    class_colors = read_class_colors(job.output.path, results.classes)
    warnings = [*_describe_changed_images(job, inputs, inference), *describe_calibration_problems(calibrations)]
    if inference.thresholds and validation_results:
        warnings.append(
            "The accuracy estimate and disputed.csv come from cross-validation without --threshold, so they do not "
            "describe the thresholded masks. To measure those, use segsprout score on images that were not trained on."
        )
    summary = build_summary(
        replace(dataset, warnings=[*dataset.warnings, *warnings]),
        model,
        inference.counts,
        device=job.context.get_device_name(),
        worker_count=job.executor.worker_count,
        label_options=serialize_label_options(job.config),
        thresholds=inference.thresholds,
    )
    summary["pixel_size"] = job.config.pixel_size
    summary["annotation_revision"] = inputs.annotation_revision
    summary["file_revisions"] = inputs.file_revisions
    with destination.replace_files(*RESULT_FILES):
        write_tags_csv(results)
        write_areas_csv(results, areas)
        summary = write_review_outputs(results, summary, areas, class_colors, executor)
        write_json(destination.path / SUMMARY_FILE, summary)
    if job.is_staged:
        check_edits_keep_meaning(job.output, model.classes)
        is_class_list_input = job.output.is_class_list_input(dataset.label_paths)
        destination.manifest.set_replacement(Replacement(inference.removal, is_class_list_input))
    for warning in warnings:
        job.output.display.warn(warning)
    return summary


def _describe_changed_images(job: Job, inputs: JobInputs, inference: InferenceResult) -> list[str]:
    """Return warnings about the images that changed since the last run, and during this one."""
    warnings = []
    orphan_paths = inference.removal.orphan_paths
    if orphan_paths:
        warnings.append(
            f"Moved {format_count(len(orphan_paths), 'earlier mask')} to "
            f"{job.output.path / inference.removal.backup_directory}, because the image is missing, unreadable or "
            f"replaced by another: {format_truncated_list(orphan_paths)}."
        )
    touched_names = list_touched_images(inputs, inputs.image_signatures.keys() - inference.dataset.skipped.keys())
    if touched_names:
        warnings.append(
            f"{format_count(len(touched_names), 'image')} changed during the run: "
            f"{format_truncated_list(touched_names)}. Run the same command again to update the masks."
        )
    return warnings
