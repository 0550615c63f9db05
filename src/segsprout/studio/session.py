"""The dataset that is open in the studio, its annotations, and the edits of those annotations."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from segsprout.core.annotations import ImageAnnotations, overlay_label_maps
from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.imaging.sources import ImageSource
from segsprout.jobs.config import ExecutionContext, RunConfig
from segsprout.jobs.dataset import Dataset, load_dataset
from segsprout.jobs.file_revisions import compute_image_file_revision, compute_label_file_revision
from segsprout.jobs.label_sources import restore_label_sources
from segsprout.storage.annotation_merging import (
    AnnotationMerger,
    check_renamed_classes,
    describe_missing_images,
    exclude_removed_classes,
    merge_class_tables,
    record_shared_classes,
)
from segsprout.storage.annotation_store import (
    EMPTY_RECORD,
    STUDIO_DIRECTORY,
    AnnotationRecord,
    AnnotationStore,
    encode_accepted_mask,
    encode_label_png,
    is_in_studio_directory,
)
from segsprout.storage.class_colors import assign_hex_colors
from segsprout.storage.file_transaction import finish_transaction
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.locking import lock_output_directory
from segsprout.storage.manifest import get_image_signature
from segsprout.storage.output_directory import MASKS_DIRECTORY, OutputDirectory
from segsprout.storage.removed_classes import RemovedClasses
from segsprout.studio.class_remapping import ClassRemapping
from segsprout.studio.edited_mask_scanner import EditedMasks, EditedMaskScanner
from segsprout.studio.errors import ConflictError, InvalidRequestError
from segsprout.studio.strokes import FilledShape, Stroke, rasterize_stroke
from segsprout.studio.undo_history import UndoHistory


def compute_key(name: str) -> str:
    """Hash a name or path to 16 hexadecimal digits. The page identifies images by key, so it never sends a path."""
    return hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()


def make_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that ignores case and orders numbers by value: `a2.png` precedes `A10.png`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class Session:
    """The annotations of one dataset: the input labels, the studio's records, and edited files in `masks/`.

    All class ids are those of `classes`, the studio's table. Methods may be called from any thread.

    Each edit takes the `revision` of the record that the user saw, and raises `ConflictError` if the record on disk
    has another one. The edit is on disk when its method returns.

    Attributes:
        lock: A reentrant lock. Hold it to make several calls atomic.
        version: Increases with every change that requires retraining.
        class_generation: Increases whenever a class id or the ignore index changes its meaning.
        class_colors: The `#rrggbb` color of each class.
        class_successors: The current name of each class that was renamed or merged, and None for a removed one.
        edited_masks: The latest scan of `masks/`.
        images_by_key: The images in natural sort order. Like `dataset`, it is replaced when the files change.
        image_signatures: The `get_image_signature` of each image when it was listed, by name.
        image_list_version: Increases whenever an image is added, replaced or deleted.
        file_revisions: The `file_revisions` that a run would have, as of the last scan of the input files.
        input_label_version: Increases whenever the input labels are replaced.
        input_error_message: Why the changed input files could not be adopted. Empty if they were.
        reopened_names: The images whose accepted mask was removed, once for each time.
    """

    def __init__(
        self, image_directory: Path, output: OutputDirectory, config: RunConfig, context: ExecutionContext
    ) -> None:
        self.image_directory = image_directory
        self.output_directory = output.path
        self.config = restore_label_sources(config, output)
        if config.pixel_size is None:
            self.config = replace(self.config, pixel_size=output.read_optional_summary().get("pixel_size"))
        self.context = context
        self.image_list_version = 0
        self.input_label_version = 0
        self.input_error_message = ""
        finish_transaction(output.path / STUDIO_DIRECTORY)
        label_file_revision = compute_label_file_revision(self.config)
        dataset = load_dataset(
            image_directory, self.config, context.thread_executor, check_headers=False, output=output
        )
        self.file_revisions = {"images": compute_image_file_revision(dataset), "labels": label_file_revision}
        dataset.report_messages(context.display)
        self._set_dataset(dataset, {image.name: get_image_signature(image) for image in dataset.pictures})
        self._validate_input_paths(output)

        self.store = AnnotationStore(output.path)
        check_renamed_classes(self.input_classes, self.store, output)
        self._verify_stored_images()
        for warning in describe_missing_images(self.store, dataset.pictures):
            context.display.warn(warning)

        self.lock = threading.RLock()
        self.version = 0
        self.class_generation = 0
        self.class_successors: Mapping[str, str | None] = {}
        self.reopened_names: list[str] = []
        self.undo_history = UndoHistory()
        self.edited_masks = EditedMasks()
        # Held during a rescan of masks/ and during a run, since both need the output directory's lock.
        self._output_lock = threading.Lock()
        self._import_input_classes(output)
        self._scan_edited_masks(output)

    @property
    def classes(self) -> ClassTable:
        return self.store.classes

    @property
    def input_classes(self) -> ClassTable:
        """The classes of the label files that the studio was started with. Their ids can differ from `classes`."""
        return self.dataset.labels.classes

    @property
    def retained_input_classes(self) -> ClassTable:
        """The classes of `input_classes` that have not been removed in the studio."""
        return exclude_removed_classes(self.input_classes, self.store.removed_classes)

    @property
    def input_target_ids(self) -> list[int | None]:
        """The id in `classes` of each class of `input_classes`, or None if its labels are left out."""
        return self._merger.input_target_ids

    @property
    def run_classes(self) -> ClassTable:
        """The classes with the ids that a run would give them."""
        return self._merger.run_classes

    def get_record(self, image: ImageSource) -> AnnotationRecord:
        """Return the studio's annotations of `image` as last read or written, without disk access."""
        return self.store.records.get(image.name, EMPTY_RECORD)

    def get_file_version(self, image: ImageSource) -> str:
        """Return a short string that changes when the file of `image` is replaced."""
        return compute_key(self.image_signatures.get(image.name, ""))

    def get_input_annotations(self, image: ImageSource) -> ImageAnnotations:
        """Return the annotations of `image` from the input label files, in the ids of `input_classes`."""
        return self.dataset.labels.get_annotations(image.name)

    def merge_annotations(self, image: ImageSource, record: AnnotationRecord) -> ImageAnnotations:
        """Combine `record` with the input labels and any edited mask of `image`, as a run would."""
        with self.lock:
            return self._merger.merge_annotations(
                self.get_input_annotations(image),
                self.store.make_annotations(image, record),
                self.edited_masks.loaders.get(image.name),
            )

    def list_labeled_images(self) -> list[ImageSource]:
        """Return the images that have annotations from any source, sorted by name."""
        with self.lock:
            names = {*self.dataset.labels.images, *self.store.records, *self.edited_masks.signatures}
            return [self.images_by_name[name] for name in sorted(names) if name in self.images_by_name]

    def load_edited_mask(self, image_name: str) -> Mask:
        """Return the valid edited mask of an image, in the ids of `classes`."""
        return self._merger.remap_edited_mask(self.edited_masks.loaders[image_name])()

    def update_inputs(self, dataset: Dataset, label_file_revision: str) -> None:
        """Adopt the images and the input labels of a newly loaded `dataset`.

        If its class table is another one, the earlier labels are kept, and `input_error_message` is set.
        """
        file_revisions = {"images": compute_image_file_revision(dataset), "labels": label_file_revision}
        listed_images = {image.name: image for image in dataset.pictures}
        signatures = {name: get_image_signature(image) for name, image in listed_images.items()}
        with self.lock:
            changed_names = {name for name, _ in signatures.items() ^ self.image_signatures.items()}
            have_labels_changed = label_file_revision != self.file_revisions["labels"]
            self.file_revisions = file_revisions
            # An unchanged image keeps its handle, which caches its header and digest.
            images = [
                (listed_images if name in changed_names else self.images_by_name)[name] for name in sorted(signatures)
            ]
            labeled_names = {*self.dataset.labels.images, *self.store.records, *self.edited_masks.signatures}
            self.input_error_message = ""
            if dataset.labels.classes != self.input_classes:
                self.input_error_message = "The classes of your label files have changed. Restart the studio."
                old = self.dataset
                dataset = replace(
                    dataset, labels=old.labels, counts=old.counts, implicit_class_id=old.implicit_class_id
                )
            elif not changed_names and not have_labels_changed:
                return
            self._set_dataset(replace(dataset, pictures=images), signatures)
            self.edited_masks = replace(self.edited_masks, needs_rescan=True)
            self.input_label_version += 1
            if have_labels_changed or not changed_names.isdisjoint([*labeled_names, *dataset.labels.images]):
                self.version += 1

    def reload_records(self) -> None:
        """Like `reload_record`, for every record of the studio."""
        with self.lock:
            cached_records = self.store.records
            self.store.reload_records()
            for name, _ in cached_records.items() ^ self.store.records.items():
                self.undo_history.clear_image(name)
                self.version += 1

    def reload_record(self, image: ImageSource) -> AnnotationRecord:
        """Read the record and the edited mask of `image` from disk, where another program may have changed them."""
        with self.lock:
            self.refresh_edited_masks([image.name])
            cached_record = self.get_record(image)
            record = self.store.reload_record(image.name)
            if record != cached_record:
                # Undo restores a whole earlier record, which would overwrite the other program's change.
                self.undo_history.clear_image(image.name)
                self.version += 1
            return record

    def paint_stroke(self, image: ImageSource, revision: str, stroke: Stroke | FilledShape) -> None:
        """Add a brush stroke or a shape to the studio's scribbles, or erase them along an eraser stroke."""
        with self.lock:
            record = self._require_revision(image, revision)
            if stroke.class_id is not None:
                self.validate_class_id(stroke.class_id)
            load_scribbles = self.store.make_annotations(image, record).scribbles
            if load_scribbles is None:
                scribbles = np.full(image.shape, self.classes.ignore_index, self.classes.dtype)
            else:
                scribbles = load_scribbles().copy()
            rasterize_stroke(scribbles, stroke)
            is_empty = scribbles.min() == self.classes.ignore_index
            self._commit_edit(image, replace(record, scribbles=None if is_empty else encode_label_png(scribbles)))

    def fill_unlabeled_pixels(self, image: ImageSource, revision: str, class_id: int) -> None:
        """Scribble `class_id` on every pixel without a scribble, which gives a mask that no prediction is part of."""
        with self.lock:
            record = self._require_revision(image, revision)
            self.validate_class_id(class_id)
            annotations = self.merge_annotations(image, record)
            if annotations.mask is not None:
                raise InvalidRequestError("The image already has a mask.")
            background = np.full(image.shape, class_id, self.classes.dtype)
            scribbles = overlay_label_maps(annotations.load_label_map(), background)
            self._commit_edit(image, replace(record, scribbles=encode_label_png(scribbles)))

    def set_tag(self, image: ImageSource, revision: str, class_id: int, is_present: bool) -> None:
        """Add or remove an image-level tag."""
        with self.lock:
            record = self._require_revision(image, revision)
            self.validate_class_id(class_id)
            tags = self.merge_annotations(image, record).tags or frozenset()
            tags = tags | {class_id} if is_present else tags - {class_id}
            # Removing the last tag makes the image untagged. An empty set is stored only to override input tags.
            is_untagged = not tags and not self.get_input_annotations(image).tags
            self._commit_edit(image, replace(record, tags=None if is_untagged else tags))

    def accept_mask(self, image: ImageSource, revision: str, load_mask: Callable[[], Mask]) -> None:
        """Store a full-resolution (H, W) label map as the mask. `load_mask` is called after the revision check."""
        with self.lock:
            record = self._require_revision(image, revision)
            self._commit_edit(image, replace(record, mask=encode_accepted_mask(load_mask())))

    def adopt_edited_mask(self, image_name: str) -> None:
        """Store an image's edited mask as its accepted mask, and drop the scribbles that it has been overriding."""
        with self.lock:
            image = self.images_by_name[image_name]
            png = encode_accepted_mask(self.load_edited_mask(image_name))
            self._commit_edit(image, replace(self.get_record(image), mask=png, scribbles=None))

    def remove_accepted_mask(self, image: ImageSource, revision: str) -> None:
        """Remove the accepted mask, so that the image is predicted again."""
        with self.lock:
            record = self._require_revision(image, revision)
            self._commit_edit(image, replace(record, mask=None))

    def undo_edit(self, image: ImageSource, revision: str) -> bool:
        """Restore the record from before the image's last edit, and return whether there was one."""
        with self.lock:
            record = self._require_revision(image, revision)
            return self.undo_history.undo_edit(image.name, record, partial(self._write_record, image))

    def redo_edit(self, image: ImageSource, revision: str) -> bool:
        """Repeat the image's last undone edit, and return whether there was one."""
        with self.lock:
            record = self._require_revision(image, revision)
            return self.undo_history.redo_edit(image.name, record, partial(self._write_record, image))

    def validate_class_id(self, class_id: int) -> None:
        """Raise `InvalidRequestError` unless `class_id` is in the class table."""
        if not 0 <= class_id < len(self.classes):
            raise InvalidRequestError(f"There is no class with id {class_id}. It may have been removed.")

    def write_classes(
        self,
        classes: ClassTable,
        chosen_colors: Mapping[str, str] | None = None,
        removed_classes: RemovedClasses | None = None,
    ) -> None:
        """Replace the class table by one that keeps every id, and optionally the colors and the removed classes."""
        with self.lock:
            if classes.dtype != self.classes.dtype:
                # The ignore index changes with the bit depth.
                remapping = ClassRemapping(self.classes, classes, tuple(range(len(self.classes))))
                self.remap_classes(remapping, chosen_colors, removed_classes)
                return
            if self.edited_masks.error_message:
                # An edited mask with an unknown class id may be valid under the new table.
                self.edited_masks = replace(self.edited_masks, needs_rescan=True)
                self.version += 1
            try:
                self.store.write_classes(classes, chosen_colors, removed_classes=removed_classes)
            finally:
                self._adopt_class_table()

    def remap_classes(
        self, remapping: ClassRemapping, chosen_colors: Mapping[str, str] | None, removed_classes: RemovedClasses | None
    ) -> None:
        """Replace the class table, and translate every record and undo step to it."""
        with self.lock:
            self.reload_records()
            migrate = partial(remapping.remap_record, self.store)
            records = {name: migrate(name, record) for name, record in self.store.records.items()}
            self._verify_stored_images()
            try:
                self.store.write_classes(remapping.target, chosen_colors, records, removed_classes)
            finally:
                # A write can also fail after it has been committed.
                if self.classes == remapping.target:
                    self.undo_history.add_migration(migrate)
                    self.edited_masks = replace(self.edited_masks, needs_rescan=True)
                    self._adopt_class_table()
                    self.class_generation += 1
                    self.version += 1
            self._verify_stored_images()

    @contextmanager
    def lock_output(self) -> Iterator[OutputDirectory]:
        """Keep runs out of the output directory inside the block. `masks/` is scanned before and after it."""
        if not self._output_lock.acquire(blocking=False):
            raise SegsproutError("A run is in progress. Wait for it, or press Stop.")
        try:
            with lock_output_directory(self.output_directory, self.context.display) as output:
                self._scan_edited_masks(output)
                try:
                    yield output
                finally:
                    self._scan_edited_masks(output)
        finally:
            self._output_lock.release()

    def refresh_edited_masks(self, image_names: Iterable[str] = ()) -> None:
        """Rescan `masks/` if the file of any of `image_names` has changed, unless a run is writing to it."""
        with self.lock:
            if not self._scanner.is_outdated(self.edited_masks, image_names):
                return
            if self._output_lock.acquire(blocking=False):
                try:
                    self._try_scan_edited_masks()
                finally:
                    self._output_lock.release()

    @contextmanager
    def suspend_mask_scans(self) -> Iterator[None]:
        """Keep the output directory unlocked for a run inside the block. `masks/` is scanned before and after it."""
        with self._output_lock:
            self._try_scan_edited_masks()
            try:
                yield
            finally:
                self._try_scan_edited_masks()

    def _set_dataset(self, dataset: Dataset, image_signatures: Mapping[str, str]) -> None:
        images = sorted(dataset.pictures, key=lambda image: make_natural_sort_key(image.name))
        self.dataset = dataset
        self.image_signatures = image_signatures
        self.images_by_name = {image.name: image for image in images}
        self.images_by_key = {compute_key(image.name): image for image in images}
        self._identity_checker = ImageIdentityChecker(self.output_directory, dataset.pictures)
        self._scanner = EditedMaskScanner(dataset, self.output_directory / MASKS_DIRECTORY, self._identity_checker)
        self.image_list_version += 1

    def _validate_input_paths(self, output: OutputDirectory) -> None:
        output.check_input_paths([*self.dataset.label_paths, self.image_directory])
        for path in self.dataset.label_paths:
            if is_in_studio_directory(path, output.path):
                raise SegsproutError(f"The studio loads {path} automatically. Remove it from the label options.")

    def _verify_stored_images(self) -> None:
        """Raise `SegsproutError` if an annotated image was replaced by another one."""
        for name in sorted(self.store.records.keys() & self.images_by_name.keys()):
            image = self.images_by_name[name]
            self.store.verify_image_identity(self._identity_checker, image, self.get_record(image))

    def _import_input_classes(self, output: OutputDirectory) -> None:
        """Create the studio's directory if necessary, and append the input classes that its class table lacks."""
        classes = merge_class_tables(self.store.classes, self.retained_input_classes)
        output.check_existing_class_list(classes, self.dataset.label_paths)
        self.store.create_directory()
        if classes != self.store.classes:
            self.write_classes(classes)
        self._adopt_class_table()
        record_shared_classes(self.input_classes, self.store, output)

    def _adopt_class_table(self) -> None:
        """Update what is derived from the store's class table."""
        target_classes = merge_class_tables(self.classes, self.retained_input_classes)
        self._merger = AnnotationMerger(self.input_classes, self.classes, target_classes, self.store.removed_classes)
        self.class_colors = assign_hex_colors(self.classes, self.store.chosen_colors)

    def _require_revision(self, image: ImageSource, revision: str) -> AnnotationRecord:
        """Reload and return the record of `image`. Raises `ConflictError` unless it has `revision`."""
        record = self.reload_record(image)
        if record.revision != revision:
            raise ConflictError(f"The labels of {image.name} were changed in another tab or program.")
        return record

    def _commit_edit(self, image: ImageSource, record: AnnotationRecord) -> None:
        """Write `record` as one undoable step, unless it equals the current record."""
        previous_record = self.get_record(image)
        if record != previous_record:
            self._write_record(image, record)
            self.undo_history.record_edit(image.name, previous_record)

    def _write_record(self, image: ImageSource, record: AnnotationRecord) -> None:
        # The current record is verified first. Otherwise the new one would bind the existing annotations to an image
        # file that has been replaced since they were made.
        self.store.verify_image_identity(self._identity_checker, image, self.get_record(image))
        self.store.verify_image_identity(self._identity_checker, image, record)
        had_mask = self.store.make_annotations(image, self.get_record(image)).mask is not None
        self.store.write_record(image.name, record)
        if had_mask and self.store.make_annotations(image, record).mask is None:
            self.reopened_names.append(image.name)
        self.version += 1

    def _try_scan_edited_masks(self) -> None:
        """Scan `masks/`, or keep the previous result on failure, as when another process has locked the directory."""
        with (
            suppress(SegsproutError, OSError),
            lock_output_directory(self.output_directory, self.context.display) as output,
        ):
            self._scan_edited_masks(output)

    def _scan_edited_masks(self, output: OutputDirectory) -> None:
        """Replace `edited_masks`. A studio without classes adopts those of the run that wrote the edited masks."""
        run_classes = self._merger.run_classes or output.manifest.get_class_table()
        edited_masks = self._scanner.synchronize_and_scan(output, run_classes)
        with self.lock:
            if edited_masks.loaders and not self.classes:
                self.write_classes(run_classes)
            previous = self.edited_masks
            self.edited_masks = edited_masks
            if edited_masks.signatures != previous.signatures or edited_masks.error_message != previous.error_message:
                self.version += 1
