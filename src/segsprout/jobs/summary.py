"""The results of a finished run, and the two outputs that need no evaluation: `tags.csv` and most of `summary.json`."""

import heapq
import json
import os
import platform
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segsprout import __version__
from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.classes import ClassTable
from segsprout.evaluation.cross_validation import ValidationResult
from segsprout.formats import join_tags, write_csv
from segsprout.imaging.sources import ImageSource
from segsprout.jobs.dataset import Dataset
from segsprout.jobs.model import Model, serialize_method_settings
from segsprout.storage.checkpoint import FORMAT_VERSION
from segsprout.storage.manifest import CLASS_COUNTS_KEY, Manifest
from segsprout.storage.output_directory import MASKS_DIRECTORY, TAGS_FILE, OutputDirectory


@dataclass(frozen=True)
class ImageResult:
    """One image's predicted tags, as class ids, and the `summarize_prediction` statistics of its mask.

    If `is_edited` is true, the file in `masks/` is a user's, and may differ from that prediction.
    """

    name: str
    tags: frozenset[int]
    statistics: Mapping[str, Any]
    is_edited: bool = False

    @property
    def class_counts(self) -> Sequence[Sequence[int]] | None:
        """The prediction's `count_classes`, or None if an earlier release made it."""
        return self.statistics.get(CLASS_COUNTS_KEY)

    def compute_tag_changes(
        self, annotated_tags: frozenset[int], classes: ClassTable
    ) -> tuple[frozenset[int], frozenset[int]]:
        """Return the annotated tags that the prediction dropped, and the tags that it added.

        Background is in neither set, because any image may contain it without being tagged with it.
        """
        background = {classes.background_id}
        return annotated_tags - self.tags - background, self.tags - annotated_tags - background


@dataclass(frozen=True)
class MaskCounts:
    """How many images this run predicted, how many predictions it reused, and how many masks are a user's edits."""

    predicted: int
    reused: int
    edited: int


@dataclass(frozen=True)
class RunResults:
    """What the result files of a run are built from.

    Attributes:
        output_path: The directory that the run writes to: the output directory or its staging directory.
        labels: The classes and the annotations.
        images: The images that have a mask.
        mask_paths: Each image's mask path relative to `masks/`, by name.
        validation_results: The out-of-fold results, or None if no model was trained (`apply`).
        manifest: That directory's open manifest, which has a record for each image but those of `earlier_paths`.
        assisted_names: The images whose annotated mask began as a prediction.
        earlier_output: The output directory, if the run writes to its staging directory.
        earlier_paths: The mask paths of the masks in `earlier_output` that stay valid.
        are_areas_validated: False if decision thresholds or a student made the masks, unlike in cross-validation.
    """

    output_path: Path
    labels: DatasetAnnotations
    images: Sequence[ImageSource]
    mask_paths: Mapping[str, str]
    validation_results: Sequence[ValidationResult] | None
    manifest: Manifest
    assisted_names: Sequence[str] = ()
    earlier_output: OutputDirectory | None = None
    earlier_paths: Collection[str] = ()
    are_areas_validated: bool = True

    @property
    def classes(self) -> ClassTable:
        return self.labels.classes

    def get_mask_file(self, image_name: str) -> Path:
        """Return the path of the mask. One that stays valid, or that a user edited, is not staged."""
        path = self.output_path / MASKS_DIRECTORY / self.mask_paths[image_name]
        if self.earlier_output is None or path.exists():
            return path
        return self.earlier_output.masks_directory / self.mask_paths[image_name]

    def iter_image_results(self) -> Iterator[ImageResult]:
        """Stream the results from the manifests, ordered by name. Only the thread that opened them may iterate."""
        all_earlier_records = () if self.earlier_output is None else self.earlier_output.manifest.iter_records()
        earlier_records = (record for record in all_earlier_records if record.mask_path in self.earlier_paths)
        for record in heapq.merge(
            self.manifest.iter_records(), earlier_records, key=lambda record: os.fsencode(record.image_name)
        ):
            tags, statistics = json.loads(record.prediction_json)
            yield ImageResult(record.image_name, frozenset(tags), statistics, is_edited=record.mask_digest is None)


def get_class_names(class_ids: frozenset[int], classes: ClassTable) -> list[str]:
    """Return the names of `class_ids` in the order of their ids."""
    return [classes.names[class_id] for class_id in sorted(class_ids)]


def write_tags_csv(results: RunResults) -> None:
    """Write `tags.csv`: every image's predicted tags, and how they differ from its annotated tags."""

    def format_tags(class_ids: frozenset[int]) -> str:
        return join_tags(get_class_names(class_ids, results.classes))

    def make_row(result: ImageResult) -> list[str]:
        annotated_tags = results.labels.get_annotations(result.name).tags
        if annotated_tags is None:
            return [result.name, format_tags(result.tags), "", ""]
        dropped, added = result.compute_tag_changes(annotated_tags, results.classes)
        return [result.name, format_tags(result.tags), format_tags(dropped), format_tags(added)]

    header = ["image", "tags", "dropped", "added"]
    write_csv(results.output_path / TAGS_FILE, header, map(make_row, results.iter_image_results()))


def build_summary(
    dataset: Dataset,
    model: Model,
    counts: MaskCounts,
    *,
    device: str,
    worker_count: int,
    label_options: Mapping[str, Any],
    thresholds: Mapping[int, float],
) -> dict[str, Any]:
    """Return the content of `summary.json`, except for the evaluation that `write_review_outputs` adds."""
    all_annotations = dataset.labels.images.values()
    return {
        "format_version": FORMAT_VERSION,
        "versions": {"segsprout": __version__, "python": platform.python_version(), "numpy": np.__version__},
        "settings": {**serialize_method_settings(model.settings), "device": device, "workers": worker_count},
        "image_folder": None if dataset.image_directory is None else str(dataset.image_directory),
        "image_settings": dataset.image_settings.to_json(),
        "classes": list(model.classes.names),
        "thresholds": {model.classes.names[class_id]: value for class_id, value in thresholds.items()},
        "choices": model.metadata["state"].get("choices", {}),
        "student": model.student_report,
        "counts": {
            "images": len(dataset.pictures) + len(dataset.skipped),
            "masks": len(dataset.pictures),
            "made": counts.predicted,
            "reused": counts.reused,
            "edited": counts.edited,
            "skipped": len(dataset.skipped),
            "with_masks": sum(annotations.mask is not None for annotations in all_annotations),
            "with_strokes": sum(annotations.scribbles is not None for annotations in all_annotations),
            "with_boxes": sum(bool(annotations.boxes) for annotations in all_annotations),
            "with_tags": sum(annotations.tags is not None for annotations in all_annotations),
        },
        "guided_images": sorted(
            name for name, annotations in dataset.labels.images.items() if annotations.scribbles or annotations.boxes
        ),
        "skipped": [{"image": name, "reason": reason} for name, reason in sorted(dataset.skipped.items())],
        "warnings": [*dataset.warnings, *model.notes],
        "label_options": label_options,
    }
