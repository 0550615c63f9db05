"""The predict stage of a run: which masks can be reused, and predicting the others."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass

from segsprout.core.text import format_count
from segsprout.jobs.batch_inference import (
    InferenceTask,
    InferenceWorker,
    create_tasks,
    find_finished_paths,
    run_inference,
)
from segsprout.jobs.dataset import Dataset
from segsprout.jobs.fingerprints import compute_model_fingerprint
from segsprout.jobs.model import Model
from segsprout.jobs.run_inputs import Job, JobInputs
from segsprout.jobs.summary import MaskCounts
from segsprout.storage.checkpoint import write_checkpoint
from segsprout.storage.manifest import MaskRemoval
from segsprout.storage.mask_store import MaskScan, remove_masks, scan_masks
from segsprout.storage.orphan_masks import plan_mask_removal
from segsprout.storage.output_directory import OutputDirectory
from segsprout.storage.staging import discard_staged_masks


@dataclass(frozen=True)
class InferenceResult:
    """The result of the predict stage.

    Attributes:
        dataset: The dataset without the images that failed to decode.
        mask_paths: Each image's mask path, by name.
        counts: Where the masks came from.
        earlier_paths: The mask paths of the masks in the output directory that were reused.
        removal: The earlier masks that these results do not include.
        thresholds: The decision thresholds of the masks, by class id.
    """

    dataset: Dataset
    mask_paths: Mapping[str, str]
    counts: MaskCounts
    earlier_paths: Set[str]
    removal: MaskRemoval
    thresholds: Mapping[int, float]


def predict_masks(job: Job, inputs: JobInputs, model: Model, thresholds: Mapping[int, float]) -> InferenceResult:
    """Store `model` in the destination, and predict every mask not yet made with it and these `thresholds`."""
    output = job.output
    destination = job.destination
    dataset = inputs.dataset
    mask_paths = dataset.compute_mask_paths()
    model_fingerprint = compute_model_fingerprint(model, thresholds, job.context)
    predictor = model.create_predictor(thresholds, dataset.pictures)

    def plan_removal(dataset: Dataset, retained_paths: Collection[str]) -> MaskRemoval:
        return plan_mask_removal(
            output, inputs.scan, retained_paths, mask_paths, inputs.orphan_records, dataset.skipped
        )

    tasks = create_tasks(dataset, mask_paths, inputs.image_signatures)
    earlier_paths = find_finished_paths(tasks, inputs.scan, output.manifest, model_fingerprint)
    tasks = [task for task in tasks if task.mask_path not in earlier_paths]
    removal = None
    if job.is_staged:
        tasks = _resume_staged_tasks(tasks, destination, inputs.scan, model_fingerprint)
    else:
        # An unfinished run's outdated masks are removed first, so they are never beside the new classes and model.
        removal = plan_removal(dataset, earlier_paths)
        remove_masks(output, inputs.scan, removal)
    destination.write_class_list(dataset.labels.classes, destination.is_class_list_input(dataset.label_paths))
    write_checkpoint(destination.model_directory, model.metadata, model.arrays)

    for note in model.notes:
        output.display.warn(note)
    reused_count = len(dataset.pictures) - len(tasks)
    if reused_count:
        reused_masks = format_count(reused_count, "mask")
        output.display.say(f"Reusing {reused_masks} from an earlier run; {len(tasks):,} to predict.")

    worker = InferenceWorker(predictor, model.classes, model_fingerprint)
    errors = run_inference(tasks, worker, job.executor, destination, inputs.scan.edited)
    counts = MaskCounts(predicted=len(tasks) - len(errors), reused=reused_count, edited=len(inputs.scan.edited))
    dataset = dataset.exclude_images(errors)
    if removal is None:
        removal = plan_removal(dataset, [mask_paths[image.name] for image in dataset.pictures])
    return InferenceResult(dataset, mask_paths, counts, earlier_paths, removal, thresholds)


def _resume_staged_tasks(
    tasks: Sequence[InferenceTask], staging: OutputDirectory, output_scan: MaskScan, model_fingerprint: str
) -> list[InferenceTask]:
    """Return the `tasks` that an interrupted run has not finished in `staging`, and delete its other work."""
    staged_scan = scan_masks(staging)
    edited_files = {path: output_scan.files[path] for path in output_scan.edited}
    scan = MaskScan({**staged_scan.files, **edited_files})
    finished_paths = find_finished_paths(tasks, scan, staging.manifest, model_fingerprint)
    discard_staged_masks(staging, staged_scan, finished_paths)
    return [task for task in tasks if task.mask_path not in finished_paths]
