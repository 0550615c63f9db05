"""Predicting the masks that an output directory lacks, with the same per-image code on threads and on a cluster."""

import json
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from segsprout.core.annotations import ImageAnnotations, find_class_ids
from segsprout.core.atomic_write import atomic_write
from segsprout.core.classes import ClassTable
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.evaluation.class_areas import count_classes
from segsprout.evaluation.prediction_statistics import summarize_prediction
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import MAX_INPUT_PIXELS, SERIAL_DECODE_PIXELS, count_pixels
from segsprout.jobs.dataset import Dataset
from segsprout.methods.tiling import TiledPredictor
from segsprout.storage.manifest import CLASS_COUNTS_KEY, Manifest, MaskRecord, get_file_signature, is_recorded_image
from segsprout.storage.mask_png import compute_mask_digests, encode_mask_png
from segsprout.storage.mask_store import MaskScan
from segsprout.storage.output_directory import OutputDirectory

_MIN_LARGE_IMAGES_PER_WORKER = 2
"""With fewer large images than this per worker, their tiles are distributed over the workers instead."""


@dataclass(frozen=True, slots=True)
class InferenceTask:
    """An image to predict.

    Attributes:
        image: The image.
        image_signature: `get_image_signature` from before the image's digest was first computed. If the file is
            overwritten at any time after that, the next run therefore hashes it again.
        annotations: The annotations that guide the prediction.
        mask_path: The mask's path relative to `masks/`.
    """

    image: ImageSource
    image_signature: str
    annotations: ImageAnnotations
    mask_path: str


@dataclass(frozen=True)
class PredictedMask:
    """An encoded mask that is still to be written, so `record.mask_signature` is empty."""

    record: MaskRecord
    png: bytes


@dataclass(frozen=True)
class SkippedImage:
    """An image that could not be decoded."""

    name: str
    error: str


@dataclass(frozen=True)
class InferenceWorker:
    """The picklable per-image work. It writes nothing: only the process that holds the directory's lock does."""

    predictor: TiledPredictor
    classes: ClassTable
    model_fingerprint: str

    def __call__(self, task: InferenceTask, tile_executor: Executor | None = None) -> PredictedMask | SkippedImage:
        """Predict and encode one mask. The tiles of a large image run on `tile_executor`, if there is one."""
        image = task.image
        try:
            image_digest = image.digest
            prediction = self.predictor.predict(image, task.annotations, executor=tile_executor)
        except UnreadableImageError as error:
            return SkippedImage(image.name, str(error))
        label_map = np.asarray(prediction.mask, self.classes.dtype)
        if prediction.tags is None or task.annotations.mask is not None:
            tags = [class_id for class_id in find_class_ids(label_map) if class_id != self.classes.ignore_index]
        else:
            tags = sorted(map(int, prediction.tags))
        statistics = {**summarize_prediction(prediction), CLASS_COUNTS_KEY: count_classes(label_map, len(self.classes))}
        digests = compute_mask_digests(label_map, task.mask_path)
        record = MaskRecord(
            mask_path=task.mask_path,
            image_name=image.name,
            model_fingerprint=self.model_fingerprint,
            image_digest=image_digest,
            image_signature=task.image_signature,
            mask_digest=digests.mask_digest,
            mask_signature="",
            prediction_json=json.dumps([tags, statistics]),
        )
        return PredictedMask(record, encode_mask_png(label_map, digests))


def create_tasks(
    dataset: Dataset, mask_paths: Mapping[str, str], image_signatures: Mapping[str, str]
) -> list[InferenceTask]:
    """Return a task for each image. `mask_paths` and `image_signatures` are by image name."""
    return [
        InferenceTask(
            image=image,
            image_signature=image_signatures[image.name],
            annotations=dataset.labels.get_annotations(image.name),
            mask_path=mask_paths[image.name],
        )
        for image in dataset.pictures
    ]


def find_finished_paths(
    tasks: Sequence[InferenceTask], scan: MaskScan, manifest: Manifest, model_fingerprint: str
) -> Set[str]:
    """Return the mask paths of the `tasks` whose mask in `scan` is this model's prediction for the image's content."""
    finished_paths = set()
    for task in tasks:
        record = manifest.get_record(task.mask_path)
        if record is None or not _is_record_valid(record, task.image.name, model_fingerprint, scan):
            continue
        if is_recorded_image(record, task.image, task.image_signature):
            finished_paths.add(task.mask_path)
            if record.image_signature != task.image_signature:
                # The file was only touched or copied. Its new signature spares the next run from hashing it.
                manifest.update_record(task.mask_path, image_signature=task.image_signature)
    return finished_paths


def run_inference(
    tasks: Sequence[InferenceTask],
    worker: InferenceWorker,
    executor: Executor,
    destination: OutputDirectory,
    edit_signatures: Mapping[str, str],
) -> dict[str, str]:
    """Run the tasks, and store each mask as soon as it is ready, so that an interrupted run loses few of them.

    `destination` must have no generated mask at a task's path. `edit_signatures` is `MaskScan.edited` of the edits
    that the tasks' annotations include. Returns the error message of each unreadable image, by name.
    """
    errors = {}
    for result in _execute_tasks(tasks, worker, executor):
        if isinstance(result, SkippedImage):
            errors[result.name] = result.error
            destination.display.warn(result.error)
        else:
            _store_mask(result, destination, edit_signatures.get(result.record.mask_path))
    return errors


def _is_record_valid(record: MaskRecord, image_name: str, model_fingerprint: str, scan: MaskScan) -> bool:
    """Return whether a record is for this image name and model, and describes the file that is now at its path."""
    if record.image_name != image_name or record.model_fingerprint != model_fingerprint:
        return False
    if record.mask_digest is None:
        return scan.edited.get(record.mask_path) == record.mask_signature
    return record.mask_path in scan.generated


def _execute_tasks(
    tasks: Sequence[InferenceTask], worker: InferenceWorker, executor: Executor
) -> Iterator[PredictedMask | SkippedImage]:
    """Yield the tasks' results in any order.

    Normally each worker takes a whole image. Large images run one at a time, with their tiles in parallel, if there
    are too few to occupy every worker or if they are too large for two to fit in memory.
    """
    large_image_count = sum(count_pixels(task.image.shape) > MAX_INPUT_PIXELS for task in tasks)
    has_few_large_images = large_image_count < _MIN_LARGE_IMAGES_PER_WORKER * executor.worker_count
    max_pixels_per_worker = MAX_INPUT_PIXELS if has_few_large_images else SERIAL_DECODE_PIXELS
    parallel_tasks = [task for task in tasks if count_pixels(task.image.shape) <= max_pixels_per_worker]
    yield from executor.as_completed(worker, parallel_tasks, "Predicting masks")
    for task in tasks:
        if count_pixels(task.image.shape) > max_pixels_per_worker:
            yield worker(task, executor)


def _store_mask(mask: PredictedMask, destination: OutputDirectory, edit_signature: str | None) -> None:
    """Write a mask and then its record. If the image has an edited mask, write only the record."""
    record = mask.record
    path = destination.masks_directory / record.mask_path
    if edit_signature is not None:
        destination.manifest.put_record(record._replace(mask_digest=None, mask_signature=edit_signature))
    elif path.exists():
        destination.store_late_edit(record)
    else:
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(mask.png)
        destination.manifest.put_record(record._replace(mask_signature=get_file_signature(path)))
