"""Adding the annotations in an output directory, the studio's and the edited masks, to a `Dataset`.

The precedence between the sources is that of `storage.annotation_merging.AnnotationMerger`.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_count
from segsprout.formats.class_names import format_truncated_list
from segsprout.jobs.dataset import Dataset
from segsprout.storage.annotation_merging import AnnotationMerger, check_renamed_classes, describe_missing_images
from segsprout.storage.annotation_store import AnnotationStore, is_in_studio_directory
from segsprout.storage.edited_masks import open_edited_mask
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.mask_store import MaskScan
from segsprout.storage.output_directory import CLASSES_FILE, OutputDirectory
from segsprout.storage.removed_classes import REMOVED_CLASSES_FILE

_MAX_LISTED_CLASSES = 10


def open_studio_annotations(dataset: Dataset, output: OutputDirectory) -> AnnotationStore | None:
    """Return the studio's annotations, or None if there are none or the user passed their files as input labels.

    Raises `SegsproutError` if their classes cannot be matched to the dataset's.
    """
    if any(is_in_studio_directory(path, output.path) for path in dataset.label_paths):
        return None
    store = AnnotationStore(output.path)
    if store.is_empty:
        return None
    check_renamed_classes(dataset.labels.classes, store, output)
    return store


def merge_stored_annotations(
    dataset: Dataset,
    output: OutputDirectory,
    scan: MaskScan,
    store: AnnotationStore | None,
    identity_checker: ImageIdentityChecker,
) -> Dataset:
    """Return `dataset` with the edited masks in `scan` and the annotations in `store` merged in, and messages on both.

    Every annotation file is passed to `identity_checker`. Raises `SegsproutError` if one does not match its image.
    """
    if store is None and not scan.edited:
        return dataset
    input_classes = dataset.labels.classes
    studio_classes = ClassTable(()) if store is None else store.classes
    if scan.edited and not input_classes and not studio_classes:
        input_classes = output.manifest.get_class_table()
    merger = AnnotationMerger(input_classes, studio_classes, removed_classes=store.removed_classes if store else None)

    studio_annotations: dict[str, ImageAnnotations] = {}
    if store is not None:
        studio_annotations = _load_studio_annotations(dataset, store, identity_checker)
        dataset = _add_studio_messages(dataset, store, studio_annotations, merger)

    edited_paths = scan.match_edited_masks(dataset.compute_mask_paths()) if scan.edited else {}
    edited_masks = {
        image.name: open_edited_mask(output, identity_checker, edited_paths[image.name], image, merger.run_classes)
        for image in dataset.pictures
        if image.name in edited_paths
    }
    dataset = _add_edit_messages(dataset, output, scan, edited_paths, studio_annotations)

    merged = {}
    for name in dict.fromkeys([*dataset.labels.images, *studio_annotations, *edited_masks]):
        merged[name] = merger.merge_annotations(
            dataset.labels.get_annotations(name), studio_annotations.get(name, NO_ANNOTATIONS), edited_masks.get(name)
        )
    accepted_names = [name for name, annotations in studio_annotations.items() if annotations.mask is not None]
    merged = {name: annotations for name, annotations in merged.items() if annotations != NO_ANNOTATIONS}
    dataset = replace(
        dataset,
        labels=DatasetAnnotations(merger.run_classes, merged),
        stored_annotation_names=[*studio_annotations, *edited_masks],
        stored_mask_names=[*accepted_names, *edited_masks],
    )
    removed_names = sorted(set(input_classes.names) - set(merger.retained_input_classes.names))
    if store is None or not removed_names:
        return dataset
    return _record_removed_classes(dataset, output, store, merger, removed_names)


def _record_removed_classes(
    dataset: Dataset,
    output: OutputDirectory,
    store: AnnotationStore,
    merger: AnnotationMerger,
    removed_names: list[str],
) -> Dataset:
    """Add a warning about the input classes `removed_names`, and update the fields that have input class ids."""
    message = (
        f"These classes of the input labels were removed or merged in the studio, so later ids are lower: "
        f"{format_truncated_list(removed_names)}. They are listed in {store.directory / REMOVED_CLASSES_FILE}."
    )
    if output.is_class_list_input(dataset.label_paths):
        raise SegsproutError(f"{message} {output.path / CLASSES_FILE} must be rewritten, so give --classes a copy.")
    implicit_id = dataset.implicit_class_id
    return replace(
        dataset,
        warnings=[*dataset.warnings, message],
        counts=(),
        stored_annotation_names=list(dataset.labels.images),
        implicit_class_id=None if implicit_id is None else merger.input_target_ids[implicit_id],
    )


def _load_studio_annotations(
    dataset: Dataset, store: AnnotationStore, identity_checker: ImageIdentityChecker
) -> dict[str, ImageAnnotations]:
    """Return the studio's annotations of the dataset's images, by name, in the studio's class ids."""
    annotations = {}
    for image in dataset.pictures:
        record = store.records.get(image.name)
        if record is not None:
            store.verify_image_identity(identity_checker, image, record)
            annotations[image.name] = store.make_annotations(image, record)
    return annotations


def _add_studio_messages(
    dataset: Dataset, store: AnnotationStore, image_names: Collection[str], merger: AnnotationMerger
) -> Dataset:
    """Add the notes and warnings about the studio's annotations of `image_names`."""
    warnings = list(dataset.warnings)
    input_class_count = len(merger.retained_input_classes)
    added_names = merger.run_classes.names[input_class_count:]
    if input_class_count and added_names:
        listed_names = ", ".join(added_names[:_MAX_LISTED_CLASSES])
        warnings.append(f"The studio adds classes, from id {input_class_count} on: {listed_names}.")
    warnings += describe_missing_images(store, dataset.pictures)
    note = f"Using the studio's labels for {format_count(len(image_names), 'image')}, in {store.directory}."
    return replace(dataset, notes=[*dataset.notes, note], warnings=warnings)


def _add_edit_messages(
    dataset: Dataset,
    output: OutputDirectory,
    scan: MaskScan,
    edited_paths: Mapping[str, str],
    studio_annotations: Mapping[str, ImageAnnotations],
) -> Dataset:
    """Add the notes and warnings about the edited masks. `edited_paths` is the result of `match_edited_masks`."""
    masks_directory = output.masks_directory
    notes = list(dataset.notes)
    warnings = list(dataset.warnings)
    edited_names = [image.name for image in dataset.pictures if image.name in edited_paths]
    if edited_names:
        notes.append(f"Keeping {format_count(len(edited_names), 'edited mask')} in {masks_directory}.")
    for name in edited_names:
        overridden = (dataset.labels.get_annotations(name), studio_annotations.get(name, NO_ANNOTATIONS))
        if any(annotations.has_pixel_labels for annotations in overridden):
            path = masks_directory / edited_paths[name]
            warnings.append(f"{path} was edited, and is used instead of the masks and scribbles for {name}.")
    orphan_paths = sorted(scan.edited.keys() - edited_paths.values())
    if orphan_paths:
        orphan_count = format_count(len(orphan_paths), "PNG")
        warnings.append(f"{masks_directory} has {orphan_count} without an image, such as {orphan_paths[0]}.")
    return replace(dataset, notes=notes, warnings=warnings)
