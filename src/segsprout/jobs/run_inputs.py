"""The start of `run`, `apply` and `distill`: locking the output directory, and the load stage."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.imaging.calibration import Calibration, parse_pixel_size
from segsprout.jobs.config import (
    ExecutionContext,
    PathInput,
    RunConfig,
    to_absolute_path,
)
from segsprout.jobs.dataset import Dataset, load_dataset
from segsprout.jobs.file_revisions import compute_image_file_revision, compute_label_file_revision
from segsprout.jobs.inputs import ImageInputs
from segsprout.jobs.stored_annotations import merge_stored_annotations, open_studio_annotations
from segsprout.storage.annotation_merging import record_shared_classes
from segsprout.storage.annotation_snapshot import delete_unused_snapshots
from segsprout.storage.annotation_store import compute_annotation_revision
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.locking import lock_output_directory
from segsprout.storage.manifest import MaskRecord, get_image_signature
from segsprout.storage.mask_store import MaskScan, synchronize_masks
from segsprout.storage.orphan_masks import check_same_dataset, find_orphan_records
from segsprout.storage.output_directory import OutputDirectory
from segsprout.storage.staging import open_destination


@dataclass(frozen=True)
class Job:
    """What all stages share: the arguments, the locked output directory, and the open executor.

    `destination` is the directory that the results are written to: `output` itself or its staging directory.
    `pixel_size` is the parsed `config.pixel_size`.
    """

    images: ImageInputs
    config: RunConfig
    context: ExecutionContext
    output: OutputDirectory
    destination: OutputDirectory
    executor: Executor
    pixel_size: Calibration | None

    @property
    def is_staged(self) -> bool:
        return self.destination is not self.output

    @property
    def directories(self) -> list[OutputDirectory]:
        """The directories that can hold reusable work, the most recent first."""
        return [self.destination, self.output] if self.is_staged else [self.output]


@dataclass(frozen=True)
class JobInputs:
    """The result of the load stage.

    Attributes:
        dataset: The images, with the annotations from every source.
        scan: The state of the output directory's `masks/`.
        image_signatures: The `get_image_signature` of each image, by name, from before any was hashed.
        orphan_records: The records of the masks whose image is no longer in `dataset`.
        annotation_revision: Identifies the studio's annotations and the edited masks that `dataset` contains.
        file_revisions: Identifies the state of the input files, with the keys `images` and `labels`.
    """

    dataset: Dataset
    scan: MaskScan
    image_signatures: Mapping[str, str]
    orphan_records: Sequence[MaskRecord]
    annotation_revision: str
    file_revisions: Mapping[str, str]


@contextmanager
def open_job(images: Any, out: PathInput, config: RunConfig, context: ExecutionContext) -> Iterator[Job]:
    """Check that the masks of `images` can be written below `out`, then lock it and open the executor."""
    pixel_size = None if config.pixel_size is None else parse_pixel_size(config.pixel_size)
    inputs = ImageInputs.from_argument(images)
    output_path = to_absolute_path(out)
    if inputs.directory is not None and inputs.directory.resolve() == output_path.resolve():
        raise SegsproutError(f"{out} is both the image directory and --out. Give the results a separate directory.")
    for name in inputs.images_by_name:
        if any(part in ("", ".", "..") for part in name.split("/")) or Path(name).anchor:
            raise SegsproutError(
                f"The image name {name!r} cannot be a path below masks/. Use a relative name, such as 'a/b.jpg'."
            )
    with lock_output_directory(output_path, context.display) as output:
        with open_destination(output) as destination, context.open_executor() as executor:
            yield Job(inputs, config, context, output, destination, executor, pixel_size)
        delete_unused_snapshots(output)


def load_inputs(job: Job, config: RunConfig, model_classes: ClassTable | None = None) -> JobInputs:
    """Load the dataset, synchronize `masks/` with it, and merge in the output directory's annotations.

    `apply` passes `model_classes`. They are then the class table, and the studio's annotations are not used.
    """
    output = job.output
    label_file_revision = compute_label_file_revision(config)
    dataset = load_dataset(job.images, config, job.context.thread_executor, output=output)
    file_revisions = {"images": compute_image_file_revision(dataset), "labels": label_file_revision}
    output.check_input_paths(dataset.label_paths)
    if job.images.directory is not None:
        output.check_input_paths([job.images.directory])
    image_signatures = {image.name: get_image_signature(image) for image in dataset.pictures}
    orphan_records = find_orphan_records(output, dataset.pictures, image_signatures)
    check_same_dataset(output, dataset.image_directory, len(orphan_records))

    if model_classes is None:
        store = open_studio_annotations(dataset, output)
        if store is not None:
            record_shared_classes(dataset.labels.classes, store, output)
    else:
        store = None
        dataset = replace(dataset, labels=DatasetAnnotations(model_classes, {}))

    scan = synchronize_masks(output, dataset.compute_mask_paths())
    identity_checker = ImageIdentityChecker(output.path, dataset.pictures)
    dataset = merge_stored_annotations(dataset, output, scan, store, identity_checker)
    output.check_existing_class_list(dataset.labels.classes, dataset.label_paths)
    annotation_revision = compute_annotation_revision(store, scan.edited)
    return JobInputs(dataset, scan, image_signatures, orphan_records, annotation_revision, file_revisions)


def list_touched_images(inputs: JobInputs, names: Container[str]) -> list[str]:
    """Return those of `names` whose file has another signature than when it was loaded."""
    return [
        image.name
        for image in inputs.dataset.pictures
        if image.name in names and get_image_signature(image) != inputs.image_signatures[image.name]
    ]
