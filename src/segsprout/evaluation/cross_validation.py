"""K-fold cross-validation: predicting each annotated image, or polygon, with a model that was fitted without it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations, ImageAnnotations, MaskLoader, find_class_ids
from segsprout.core.arrays import Array, Mask
from segsprout.core.executor import Executor, ThreadExecutor
from segsprout.evaluation.polygon_splits import NO_POLYGON, PolygonSplit, select_scenes, split_polygons
from segsprout.evaluation.splits import AnnotationKind, Fold, get_annotation_kind, make_folds, sample_annotated_pixels
from segsprout.evaluation.uncertainty import compute_class_statistics, compute_mean_uncertainty
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import select_decode_executor
from segsprout.methods.base import FitResult, Prediction
from segsprout.methods.tiling import TiledFitResult, extract_tile_annotations
from segsprout.methods.tiling.nodata import unlabel_nodata

_RESULT_KEYS = {
    "name": "name",
    "kind": "kind",
    "group": "group",
    "mean_uncertainty": "unsure",
    "novelty": "novelty",
    "confusion_entries": "cells",
    "unseen_class_ids": "unseen",
    "tag_counts": "tags",
}
"""The stored key, in the manifest, of each field of `ValidationResult`."""
_STORED_KINDS = {"mask": "mask", "scribbles": "strokes", "tags": "tags", "polygons": "polygons"}
"""The stored value of each `ValidationResult.kind`."""
_KINDS_BY_STORED_VALUE = {stored: kind for kind, stored in _STORED_KINDS.items()}
_CLASS_ID_LIMIT = 1 << 16
"""Exceeds every value of a label map."""


class ConfusionEntry(NamedTuple):
    """A non-zero entry of one image's confusion matrix. It is stored as a list, in this order.

    `pixel_count` is estimated from a sample of the pixels. `mean_confidence` is the model's, over those pixels.
    """

    annotated_class_id: int
    predicted_class_id: int
    pixel_count: float
    mean_confidence: float


class TagCounts(NamedTuple):
    """The number of one image's tags, without the background class. It is stored as a list, in this order."""

    true_positives: int
    annotated: int
    predicted: int


@dataclass(frozen=True)
class ValidationResult:
    """The comparison of one held-out image's prediction with its annotations.

    Attributes:
        name: The image name.
        kind: The image's most detailed kind of annotation, or "polygons" if the result is for one polygon in it.
        group: The id that the image shares with its near-duplicates, or that of the polygon.
        mean_uncertainty: The mean of 1 - confidence over the image.
        novelty: The prediction's out-of-distribution score.
        confusion_entries: The sparse confusion matrix of the annotated pixels. Empty if there are none.
        unseen_class_ids: The classes of annotated pixels that did not occur in the fold's training set.
        tag_counts: The agreement of the predicted tags with the classes of the annotated tags and boxes.
    """

    name: str
    kind: AnnotationKind | Literal["polygons"]
    group: int
    mean_uncertainty: float
    novelty: float
    confusion_entries: Sequence[ConfusionEntry]
    unseen_class_ids: Sequence[int]
    tag_counts: TagCounts

    @property
    def annotated_class_ids(self) -> set[int]:
        """The classes of the annotated pixels."""
        return {entry.annotated_class_id for entry in self.confusion_entries}

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        values = {key: getattr(self, field_name) for field_name, key in _RESULT_KEYS.items()}
        values[_RESULT_KEYS["kind"]] = _STORED_KINDS[self.kind]
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "ValidationResult":
        """Invert `to_json`."""
        fields = {field_name: values[key] for field_name, key in _RESULT_KEYS.items()}
        fields["kind"] = _KINDS_BY_STORED_VALUE[fields["kind"]]
        fields["confusion_entries"] = [ConfusionEntry(*entry) for entry in fields["confusion_entries"]]
        fields["tag_counts"] = TagCounts(*fields["tag_counts"])
        return cls(**fields)


def cross_validate(
    fit_result: TiledFitResult, executor: Executor, assisted_names: Collection[str] = ()
) -> list[ValidationResult]:
    """Split the annotated images into folds, evaluate them in parallel, and return one result per held-out image.

    Every fold shares the training data in `fit_result`, so `executor` should run in this process.

    The masks of `assisted_names` began as predictions. They are no ground truth, and no fold trains on them either:
    the model that predicted them had seen the held-out annotations, which they would leak into the fold.

    If the annotations are sparse and in a few scenes, polygons are held out instead, with one result for each.
    """
    scenes = [] if assisted_names else select_scenes(fit_result.images, fit_result.annotations)
    input_pixel_count = fit_result.scale.height * fit_result.scale.width
    split = split_polygons(scenes, fit_result.annotations, input_pixel_count) if scenes else None
    if split is not None and split.folds:
        evaluate_polygons = partial(_evaluate_polygon_fold, fit_result, split)
        # Each fold holds label maps of whole scenes.
        fold_results = select_decode_executor(executor, scenes).map(evaluate_polygons, split.folds, "Cross-validating")
        return [result for results in fold_results for result in results]

    images = fit_result.validation_images
    all_annotations = fit_result.validation_annotations
    excluded_names = frozenset(assisted_names).intersection(all_annotations.images)
    annotations = DatasetAnnotations(
        all_annotations.classes,
        {name: value for name, value in all_annotations.images.items() if name not in excluded_names},
    )
    folds = [
        replace(fold, excluded_names=fold.excluded_names | excluded_names)
        for fold in make_folds(images, annotations, executor)
    ]
    use_weak_labels = _should_use_weak_labels(images, annotations)
    evaluate = partial(evaluate_fold, fit_result, annotations, use_weak_labels=use_weak_labels)
    return [result for results in executor.map(evaluate, folds, "Cross-validating") for result in results]


def evaluate_fold(
    fit_result: FitResult, annotations: DatasetAnnotations, fold: Fold, use_weak_labels: bool
) -> list[ValidationResult]:
    """Refit without the fold's excluded images, and predict its validation images, all on the calling thread.

    If `use_weak_labels` is true, the prediction of an image with a mask or scribbles is conditioned on its tags and
    boxes. An image with only tags or boxes is never conditioned on them, because they are what is being validated.
    """
    predictor = fit_result.refit_excluding(fold.excluded_names)
    classes = annotations.classes
    results = []
    for image, group_id in fold.validation_images:
        image_annotations = annotations.get_annotations(image.name)
        weak_labels = NO_ANNOTATIONS
        if use_weak_labels and image_annotations.has_pixel_labels:
            weak_labels = ImageAnnotations(boxes=image_annotations.boxes, tags=image_annotations.tags)
        prediction = predictor.predict(image, weak_labels)
        class_statistics = compute_class_statistics(prediction)

        label_map = image_annotations.load_label_map()
        entries = [] if label_map is None else _compute_confusion_entries(label_map, prediction, len(classes))
        predicted_tags = prediction.tags
        if predicted_tags is None:
            predicted_tags = frozenset(statistics.class_id for statistics in class_statistics)
        results.append(
            ValidationResult(
                name=image.name,
                kind=get_annotation_kind(image_annotations),
                group=group_id,
                mean_uncertainty=compute_mean_uncertainty(class_statistics),
                novelty=float(prediction.novelty),
                confusion_entries=entries,
                unseen_class_ids=sorted({entry.annotated_class_id for entry in entries} - fold.training_class_ids),
                tag_counts=_count_tags(image_annotations.weak_class_ids, predicted_tags, classes.background_id),
            )
        )
    return results


def _evaluate_polygon_fold(
    fit_result: TiledFitResult, split: PolygonSplit, polygon_ids: Sequence[int]
) -> list[ValidationResult]:
    """Refit without the polygons `polygon_ids`, and predict the tiles that contain them, on the calling thread."""
    is_held_out = np.zeros(NO_POLYGON + 1, bool)
    is_held_out[polygon_ids] = True
    training_annotations = {
        name: _remove_labels(fit_result.annotations.images[name], is_held_out[id_map])
        for name, id_map in split.id_maps.items()
    }
    predictor = fit_result.refit_with_annotations(training_annotations, ThreadExecutor(worker_count=1))
    del training_annotations

    classes = fit_result.annotations.classes
    results: dict[int, ValidationResult] = {}
    for name, id_map in split.id_maps.items():
        scene_labels = fit_result.annotations.images[name].load_label_map()
        assert scene_labels is not None
        for tile in fit_result.tiles[name]:
            tile_ids, label_map = _extract_tile_map(tile, id_map), _extract_tile_map(tile, scene_labels)
            present_ids = [polygon_id for polygon_id in find_class_ids(tile_ids) if is_held_out[polygon_id]]
            if not present_ids:
                continue
            prediction = predictor.predict(tile)
            mean_uncertainty = compute_mean_uncertainty(compute_class_statistics(prediction))
            for polygon_id in present_ids:
                polygon_labels = np.where(tile_ids == polygon_id, label_map, label_map.dtype.type(classes.ignore_index))
                entries = _compute_confusion_entries(polygon_labels, prediction, len(classes))
                earlier_entries = results[polygon_id].confusion_entries if polygon_id in results else ()
                results[polygon_id] = ValidationResult(
                    name=name,
                    kind="polygons",
                    group=polygon_id,
                    mean_uncertainty=mean_uncertainty,
                    novelty=float(prediction.novelty),
                    confusion_entries=[*earlier_entries, *entries],
                    unseen_class_ids=[],
                    tag_counts=TagCounts(0, 0, 0),
                )
    return list(results.values())


def _extract_tile_map(tile: ImageSource, scene_map: Mask) -> Mask:
    """Crop and resize a label map of a scene to `tile`, by nearest neighbor."""
    tile_map = extract_tile_annotations(tile, ImageAnnotations(mask=partial(np.asarray, scene_map))).load_label_map()
    assert tile_map is not None
    return tile_map


def _remove_labels(annotations: ImageAnnotations, is_removed: Array) -> ImageAnnotations:
    """Return `annotations` with their label maps in memory, and unlabeled where the (H, W) `is_removed` is true."""

    def remove_from_label_map(load: MaskLoader | None) -> MaskLoader | None:
        return None if load is None else partial(np.asarray, unlabel_nodata(load(), ~is_removed))

    return replace(
        annotations,
        mask=remove_from_label_map(annotations.mask),
        scribbles=remove_from_label_map(annotations.scribbles),
    )


def _should_use_weak_labels(images: Sequence[ImageSource], annotations: DatasetAnnotations) -> bool:
    """Return whether most images without a mask have tags or boxes, so that validation should use them too."""
    all_annotations = (annotations.get_annotations(image.name) for image in images)
    without_mask = [image_annotations for image_annotations in all_annotations if image_annotations.mask is None]
    weakly_annotated_count = sum(1 for image_annotations in without_mask if image_annotations.weak_class_ids)
    return 2 * weakly_annotated_count > len(without_mask)


def _count_tags(annotated: frozenset[int], predicted: frozenset[int], background_id: int | None) -> TagCounts:
    annotated = annotated - {background_id}
    predicted = predicted - {background_id}
    return TagCounts(true_positives=len(annotated & predicted), annotated=len(annotated), predicted=len(predicted))


def _compute_confusion_entries(label_map: Mask, prediction: Prediction, class_count: int) -> list[ConfusionEntry]:
    """Estimate the sparse confusion matrix from a sample of the annotated pixels of the (H, W) `label_map`."""
    pixel_indices, pixels_per_sample = sample_annotated_pixels(label_map, class_count)
    pixel_indices = pixel_indices[prediction.mask.flat[pixel_indices] < class_count]
    rows, columns = np.unravel_index(pixel_indices, label_map.shape)
    height, width = label_map.shape
    grid_height, grid_width = prediction.confidence.shape
    confidences = prediction.confidence[rows * grid_height // height, columns * grid_width // width]

    pair_codes = label_map[rows, columns].astype(np.int64) * _CLASS_ID_LIMIT + prediction.mask[rows, columns]
    unique_codes, entry_indices = np.unique(pair_codes, return_inverse=True)
    annotated_ids, predicted_ids = np.divmod(unique_codes, _CLASS_ID_LIMIT)
    sample_counts = np.bincount(entry_indices)
    pixel_counts = (sample_counts * pixels_per_sample).round(1)
    mean_confidences = (np.bincount(entry_indices, confidences) / sample_counts).round(3)
    entries = zip(
        annotated_ids.tolist(), predicted_ids.tolist(), pixel_counts.tolist(), mean_confidences.tolist(), strict=True
    )
    return [ConfusionEntry(*entry) for entry in entries]
