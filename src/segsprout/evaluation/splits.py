"""Grouped, stratified k-fold splits of the annotated images.

A held-out image must be as new to the model as the unannotated images are, so near-duplicates and neighboring slices
form groups that are held out together. The groups are stratified by annotation kind and class, so that each fold's
training set keeps samples of every class where possible.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations, ImageAnnotations
from segsprout.core.arrays import Array, Mask
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_by_hash
from segsprout.evaluation.near_duplicates import (
    THRESHOLD_SAMPLE_SIZE,
    compute_duplicate_matrix,
    compute_duplicate_threshold,
    compute_fingerprint,
    compute_nearest_distances,
    estimate_pair_distance,
)
from segsprout.evaluation.slice_neighbors import SliceNeighbors
from segsprout.imaging.sources import ImageSource

AnnotationKind = Literal["mask", "scribbles", "tags"]
ANNOTATION_KINDS: tuple[AnnotationKind, ...] = ("mask", "scribbles", "tags")
"""In order of decreasing detail."""

FOLD_COUNT = 5
_MAX_PIXEL_ANNOTATED_IMAGES = 5000
"""The limit on validation images with a mask or scribbles. Any others are used only for training."""
_MAX_TAGGED_IMAGES = 1000
"""The limit on validation images with only tags or boxes."""
_SUFFICIENT_TAGGED_IMAGES = 50
"""With only tags, no more folds are made once this many images are held out. Refitting is slow then, and wrong tags are
detected without cross-validation."""
_MAX_SAMPLED_PIXELS = 16_384
_MAX_UNSPLIT_GROUP_SIZE = 20
"""A group of near-duplicates up to this size is never split, even if it is larger than a fold."""
_MAX_UNSPLIT_SLICE_COUNT = 3
"""The same for a run of neighboring slices, whose two ends can be independent of each other."""
_PROGRESS_TITLE = "Finding near-duplicates"

_Stratum = tuple[AnnotationKind, int | None]
"""An annotation kind and a class id. None stands for all images of that kind."""


@dataclass(frozen=True)
class Fold:
    """One train/validation split.

    Attributes:
        validation_images: The images to predict, each with the id of its near-duplicate group.
        excluded_names: The images whose annotations are excluded from training: the validation images and all their
            annotated near-duplicates and neighboring slices.
        training_class_ids: The classes that occur in the remaining annotations.
    """

    validation_images: Sequence[tuple[ImageSource, int]]
    excluded_names: frozenset[str]
    training_class_ids: frozenset[int]


@dataclass(frozen=True)
class _ImageRecord:
    """A readable image with its near-duplicate fingerprint, and the kind and classes of its annotations."""

    image: ImageSource
    fingerprint: Array
    kind: AnnotationKind
    class_ids: frozenset[int]


def get_annotation_kind(annotations: ImageAnnotations) -> AnnotationKind:
    """Return the most detailed kind among an image's annotations. Boxes are validated as tags."""
    if annotations.mask is not None:
        return "mask"
    if annotations.scribbles is not None:
        return "scribbles"
    return "tags"


def sample_annotated_pixels(label_map: Mask, class_count: int) -> tuple[Array, float]:
    """Take a deterministic stratified sample of the pixels of `label_map` that have a class.

    Returns:
        Up to `_MAX_SAMPLED_PIXELS` flat indices, and the number of pixels that each one represents.
    """
    indices = np.flatnonzero(label_map < class_count)
    if len(indices) <= _MAX_SAMPLED_PIXELS:
        return indices, 1.0
    stride = len(indices) / _MAX_SAMPLED_PIXELS
    # Without jitter, the stride could be a multiple of the row length and sample a single column.
    jitter = np.random.default_rng(0).random(_MAX_SAMPLED_PIXELS)
    return indices[((np.arange(_MAX_SAMPLED_PIXELS) + jitter) * stride).astype(int)], stride


def make_folds(images: Sequence[ImageSource], annotations: DatasetAnnotations, executor: Executor) -> list[Fold]:
    """Split the annotated `images` into up to `FOLD_COUNT` folds.

    There are none if fewer than two annotated images are readable, or if all are near-duplicates or neighbors.
    """
    annotated = [(image, annotations.images[image.name]) for image in images if image.name in annotations.images]
    if len(annotated) < 2:
        return []
    records = _read_records(annotated, len(annotations.classes), executor)
    if len(records) < 2:
        return []
    validation_records, training_only_records = _sample_validation_records(records)
    # The validation images come first, so an index into `validation_records` is also valid in `records`.
    records = validation_records + training_only_records
    fingerprints = np.stack([record.fingerprint for record in records])

    unannotated = [image for image in images if image.name not in annotations.images]
    distance = _estimate_unannotated_distance(fingerprints, unannotated, executor)
    threshold = compute_duplicate_threshold(estimate_pair_distance(fingerprints) if distance is None else distance)
    neighbors = SliceNeighbors(
        [record.image for record in records], fingerprints, unannotated, math.inf if distance is None else distance
    )
    is_duplicate = compute_duplicate_matrix(fingerprints[: len(validation_records)], threshold)
    group_ids = _group_near_duplicates(is_duplicate, neighbors)
    fold_indices = _assign_groups_to_folds(group_ids, validation_records)
    usable_kinds = {record.kind for record in records if record.class_ids}
    most_detailed_kind = next((kind for kind in ANNOTATION_KINDS if kind in usable_kinds), "tags")

    folds = []
    held_out_count = 0
    for fold_index in range(FOLD_COUNT):
        if most_detailed_kind == "tags" and held_out_count >= _SUFFICIENT_TAGGED_IMAGES:
            break
        members = np.flatnonzero(fold_indices == fold_index)
        if not members.size:
            continue
        is_excluded = compute_nearest_distances(fingerprints, fingerprints[members]) < threshold
        is_excluded[members] = True
        for _, neighbor_indices in neighbors.iter_neighbors(members):
            is_excluded[neighbor_indices] = True
        training_records = [records[index] for index in np.flatnonzero(~is_excluded)]
        # Without any annotation of the most detailed kind, the fold's model would not resemble the final model.
        if not any(record.kind == most_detailed_kind and record.class_ids for record in training_records):
            continue
        folds.append(
            Fold(
                validation_images=[(records[index].image, int(group_ids[index])) for index in members],
                excluded_names=frozenset(records[index].image.name for index in np.flatnonzero(is_excluded)),
                training_class_ids=frozenset().union(*(record.class_ids for record in training_records)),
            )
        )
        held_out_count += len(members)
    return folds


def _read_records(
    items: Sequence[tuple[ImageSource, ImageAnnotations]], class_count: int, executor: Executor
) -> list[_ImageRecord]:
    """Return the records of the readable images among `items`."""
    records = executor.map(partial(_read_record, class_count), items, _PROGRESS_TITLE)
    return [record for record in records if record is not None]


def _read_record(class_count: int, item: tuple[ImageSource, ImageAnnotations]) -> _ImageRecord | None:
    image, annotations = item
    class_ids = annotations.weak_class_ids
    label_map = annotations.load_label_map()
    if label_map is not None:
        pixel_indices, _ = sample_annotated_pixels(label_map, class_count)
        class_ids = class_ids.union(np.unique(label_map.ravel()[pixel_indices]).tolist())
    try:
        fingerprint = compute_fingerprint(image)
    except UnreadableImageError:
        return None
    return _ImageRecord(image, fingerprint, get_annotation_kind(annotations), class_ids)


def _sample_validation_records(records: Sequence[_ImageRecord]) -> tuple[list[_ImageRecord], list[_ImageRecord]]:
    """Partition `records` into a sample of bounded size for validation, and the rest."""
    pixel_annotated = [record.image for record in records if record.kind != "tags"]
    tagged = [record.image for record in records if record.kind == "tags"]
    sample = sample_by_hash(pixel_annotated, _MAX_PIXEL_ANNOTATED_IMAGES) + sample_by_hash(tagged, _MAX_TAGGED_IMAGES)
    remaining_by_name = {record.image.name: record for record in records}
    validation_records = [remaining_by_name.pop(image.name) for image in sample]
    return validation_records, list(remaining_by_name.values())


def _estimate_unannotated_distance(
    annotated_fingerprints: Array, unannotated_images: Sequence[ImageSource], executor: Executor
) -> float | None:
    """Return the typical distance from an unannotated image to its nearest annotated one, or None if there is none."""
    sample = sample_by_hash(unannotated_images, THRESHOLD_SAMPLE_SIZE)
    records = _read_records([(image, NO_ANNOTATIONS) for image in sample], 0, executor)
    if not records:
        return None
    fingerprints = np.stack([record.fingerprint for record in records])
    return float(np.median(compute_nearest_distances(fingerprints, annotated_fingerprints)))


def _group_near_duplicates(is_duplicate: Array, neighbors: SliceNeighbors) -> Array:
    """Return the (N,) group id of each image, the index of its group's first image.

    The groups are the connected components of the (N, N) boolean matrix and of the neighboring slices. One that is
    larger than a fold, such as a whole video, is split into consecutive parts.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    image_count = len(is_duplicate)
    has_neighbor = np.zeros(image_count, bool)
    for index, neighbor_indices in neighbors.iter_neighbors(np.arange(image_count)):
        is_duplicate[index, neighbor_indices[neighbor_indices < image_count]] = True
        has_neighbor[index] = len(neighbor_indices) > 1
    component_count, component_ids = connected_components(csr_array(is_duplicate), directed=False)
    group_ids = np.empty(image_count, int)
    for component_id in range(component_count):
        members = np.flatnonzero(component_ids == component_id)
        max_unsplit_size = _MAX_UNSPLIT_SLICE_COUNT if has_neighbor[members].all() else _MAX_UNSPLIT_GROUP_SIZE
        max_group_size = max(max_unsplit_size, math.ceil(image_count / FOLD_COUNT))
        for group in np.array_split(members, math.ceil(len(members) / max_group_size)):
            group_ids[group] = group[0]
    return group_ids


def _assign_groups_to_folds(group_ids: Array, records: Sequence[_ImageRecord]) -> Array:
    """Return the (N,) fold index of each image, by greedy stratification.

    Each group, from the largest to the smallest, goes to the fold that has the fewest images of the group's strata. A
    stratum is weighted by its inverse squared size, so the rare classes decide.
    """
    strata_by_image: list[list[_Stratum]] = []
    for record in records:
        strata_by_image.append([(record.kind, class_id) for class_id in (None, *record.class_ids)])
    stratum_sizes = Counter(stratum for strata in strata_by_image for stratum in strata)

    def compute_overlap(group_counts: Counter[_Stratum], fold_counts: Counter[_Stratum]) -> float:
        return sum(count * fold_counts[key] / stratum_sizes[key] ** 2 for key, count in group_counts.items())

    counts_by_fold: list[Counter[_Stratum]] = [Counter() for _ in range(FOLD_COUNT)]
    fold_indices = np.zeros(len(group_ids), int)
    unique_group_ids, group_sizes = np.unique(group_ids, return_counts=True)
    for group_id in unique_group_ids[np.argsort(-group_sizes, kind="stable")]:
        members = np.flatnonzero(group_ids == group_id)
        group_counts = Counter(stratum for index in members for stratum in strata_by_image[index])
        fold_index = int(np.argmin([compute_overlap(group_counts, fold_counts) for fold_counts in counts_by_fold]))
        fold_indices[members] = fold_index
        counts_by_fold[fold_index].update(group_counts)
    return fold_indices
