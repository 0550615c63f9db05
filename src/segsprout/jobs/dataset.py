"""Loading a dataset's images and labels, and validating both before any expensive work. Implements `check`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.formats import (
    ClassCount,
    ImageValidationResult,
    load_annotations,
    make_mask_names,
    read_classes,
    validate_images,
)
from segsprout.formats.class_names import format_truncated_list
from segsprout.formats.stack_references import has_file_labels
from segsprout.imaging.sources import ImageSettings, ImageSource
from segsprout.imaging.stacks import SliceImage, select_frames
from segsprout.jobs.config import LABEL_KINDS, Options, RunConfig, parse_options
from segsprout.jobs.display import Display
from segsprout.jobs.inputs import ImageInputs, LabelSource
from segsprout.methods import get_method
from segsprout.methods.base import MethodSettings
from segsprout.storage.annotation_store import AnnotationStore
from segsprout.storage.mask_store import scan_masks
from segsprout.storage.output_directory import OutputDirectory
from segsprout.storage.page_migration import migrate_page_annotations

_MAX_LISTED_CLASSES = 5


@dataclass(frozen=True)
class Dataset:
    """The readable images and their annotations, with the messages that reading them produced.

    Attributes:
        pictures: The readable images, sorted by name.
        labels: The class table and each image's annotations.
        image_settings: How the images are decoded, including any value range that was estimated from them.
        skipped: The error message of each unreadable image, by name.
        notes: Informational messages about how the inputs were read.
        warnings: Messages about likely mistakes in the inputs.
        counts: For each class, the number of images that have it in the input labels.
        image_directory: The directory that the image names are relative to, if there is one.
        label_paths: The label files and directories, and the class list, that were passed.
        implicit_class_id: The class that fills the area outside all shapes, and so needs no annotation.
        stored_annotation_names: The images with annotations from the output directory, which `counts` omits.
        stored_mask_names: The images among those whose mask was accepted in the studio or edited in `masks/`.
    """

    pictures: Sequence[ImageSource]
    labels: DatasetAnnotations
    image_settings: ImageSettings
    skipped: Mapping[str, str]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    counts: Sequence[ClassCount] = ()
    image_directory: Path | None = None
    label_paths: Sequence[Path] = ()
    implicit_class_id: int | None = None
    stored_annotation_names: Sequence[str] = ()
    stored_mask_names: Sequence[str] = ()

    def exclude_images(self, errors: Mapping[str, str]) -> "Dataset":
        """Return a copy without the unreadable images in `errors`, which has a message for each by name."""
        images = [image for image in self.pictures if image.name not in errors]
        if not images:
            raise SegsproutError(f"None of the images can be read. The first: {next(iter(errors.values()))}")
        annotations = {name: annotation for name, annotation in self.labels.images.items() if name not in errors}
        labels = DatasetAnnotations(self.labels.classes, annotations)
        return replace(self, pictures=images, labels=labels, skipped={**self.skipped, **errors})

    def compute_mask_paths(self) -> dict[str, str]:
        """Return each image's mask path relative to `masks/`, by name. Skipped images reserve theirs too."""
        return make_mask_names([*(image.name for image in self.pictures), *self.skipped])

    def report_messages(self, display: Display) -> None:
        """Send the notes, the warnings and the errors of the skipped images to `display`."""
        for note in self.notes:
            display.say(note)
        for warning in (*self.warnings, *self.skipped.values()):
            display.warn(warning)


def check(images: Any, **options: Unpack[Options]) -> Dataset:
    """Read the images' headers and the labels as `run` would, and raise what it would raise. No network is loaded."""
    config, context = parse_options(options)
    dataset = load_dataset(images, config, context.thread_executor)
    return validate_dataset(dataset, config.settings) if config.label_sources else dataset


def load_dataset(
    images: Any,
    config: RunConfig,
    executor: Executor,
    *,
    check_headers: bool = True,
    output: OutputDirectory | None = None,
    previous_images: Sequence[ImageSource] = (),
) -> Dataset:
    """List the images and read the labels that `config` names. Label maps stay on disk until they are loaded.

    `images` is anything that `ImageInputs.from_argument` accepts. With `check_headers`, every image's header is read,
    and the unreadable images are moved to `Dataset.skipped`. `output` is the locked output directory whose annotations
    the caller will merge in: those of single pages are moved to their slices, and `--frame-step` skips none of them.
    A caller that loads again without the lock passes the images of that first call as `previous_images` instead.
    """
    inputs = ImageInputs.from_argument(images)
    sources = {kind: inputs.normalize_label_sources(kind, config.label_sources.get(kind)) for kind in LABEL_KINDS}
    pixel_label_paths = _select_paths([*sources["masks"], *sources["scribbles"]])
    all_images = inputs.list_all_images(config.image_settings, pixel_label_paths)
    former_page_names = {image.name for image in previous_images if has_file_labels(image)}
    if output is not None:
        former_page_names |= migrate_page_annotations(output, all_images)
    all_images = [
        replace(image, has_file_labels=True)
        if isinstance(image, SliceImage) and image.name in former_page_names
        else image
        for image in all_images
    ]
    validation = validate_images(all_images, executor) if check_headers else ImageValidationResult()

    label_paths = [path for kind in LABEL_KINDS for path in _select_paths(sources[kind])]
    if isinstance(config.classes, Path):
        label_paths.append(config.classes)
        classes = read_classes(config.classes)
    else:
        classes = ClassTable(tuple(config.classes or ()))
    dataset = Dataset(
        pictures=all_images,
        labels=DatasetAnnotations(classes, {}),
        image_settings=getattr(all_images[0], "settings"),  # noqa: B009  FileImage and ArrayImage both have it.
        skipped={},
        notes=validation.notes,
        image_directory=inputs.base_directory,
        label_paths=label_paths,
    ).exclude_images(validation.unreadable)
    if any(sources.values()):
        loaded = load_annotations(
            all_images,
            sources["masks"],
            sources["scribbles"],
            sources["tags"],
            config.classes,
            boxes=sources["boxes"],
            options=config.label_options,
            executor=executor,
            unreadable_images=validation.unreadable,
        )
        dataset = replace(
            dataset,
            labels=loaded.annotations,
            notes=(*validation.notes, *loaded.notes),
            warnings=loaded.warnings,
            counts=loaded.counts,
            implicit_class_id=loaded.fill_class_id,
        )
    return _apply_frame_step(dataset, output, previous_images)


def validate_dataset(dataset: Dataset, settings: MethodSettings) -> Dataset:
    """Raise `SegsproutError` if the method in `settings` cannot be trained on the dataset's labels.

    Returns the dataset, with a warning added if some classes have no annotation.
    """
    method = get_method(settings.method)
    labels = dataset.labels
    if not labels.images:
        raise SegsproutError(
            "There are no labels to train on. Give --masks, --scribbles or --tags, or draw some in segsprout studio."
        )
    class_names = labels.classes.names
    annotated_ids = _find_annotated_class_ids(dataset)
    # Tags and boxes imply a second class: everything that they do not cover.
    has_weak_labels = any(annotations.tags is not None or annotations.boxes for annotations in labels.images.values())
    if len(class_names) < 2 or (len(annotated_ids) == 1 and not has_weak_labels):
        raise SegsproutError(
            f"The labels hold a single class, {class_names[min(annotated_ids, default=0)]!r}. "
            "Label at least two, such as the object and the background."
        )
    method.validate_annotations(labels, settings)

    implied_ids = {dataset.implicit_class_id, labels.classes.background_id} if has_weak_labels else set()
    covered_ids = annotated_ids | implied_ids
    missing_names = [name for class_id, name in enumerate(class_names) if class_id not in covered_ids]
    warnings = list(dataset.warnings)
    if missing_names:
        listed_names = format_truncated_list(missing_names, _MAX_LISTED_CLASSES)
        warnings.append(f"No label shows these classes, so no mask will: {listed_names}.")
    return replace(dataset, warnings=warnings)


def _apply_frame_step(
    dataset: Dataset, output: OutputDirectory | None, previous_images: Sequence[ImageSource]
) -> Dataset:
    """Remove the slices that `--frame-step` skips, unless they have annotations or are among `previous_images`."""
    frame_step = dataset.image_settings.frame_step
    if frame_step == 1:
        return dataset
    retained_names = {*dataset.labels.images, *(image.name for image in previous_images)}
    if output is not None:
        retained_names.update(AnnotationStore(output.path).records)
        retained_names.update(scan_masks(output).match_edited_masks(dataset.compute_mask_paths()))
    images = select_frames(dataset.pictures, retained_names)
    note = f"With --frame-step {frame_step}, {len(images):,} of the {len(dataset.pictures):,} images are used."
    return replace(dataset, pictures=images, notes=[*dataset.notes, note])


def _select_paths(sources: Sequence[LabelSource]) -> list[Path]:
    return [source for source in sources if isinstance(source, Path)]


def _find_annotated_class_ids(dataset: Dataset) -> set[int]:
    """Return the classes that occur in any annotation. Stored label maps are decoded only while a class is missing."""
    class_ids = {count.id for count in dataset.counts if count.has_annotations}
    for name in dataset.stored_annotation_names:
        if len(class_ids) >= len(dataset.labels.classes):
            break
        class_ids |= dataset.labels.get_annotations(name).get_all_class_ids()
    return class_ids
