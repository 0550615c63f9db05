"""The split of an export into a training and a validation set, for `--val-fraction`.

Near-duplicates, and the slices of one stack or video, form a group that stays on one side. Only if whole groups cannot
come close to the requested size is one cut: its end is validated on, and the images that connect that to the rest are
left out.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from segsprout.core.annotations import find_class_ids
from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.core.sampling import sort_by_name_hash
from segsprout.core.text import format_count
from segsprout.evaluation.near_duplicates import (
    compute_duplicate_threshold,
    compute_fingerprint,
    compute_nearest_distances,
    estimate_pair_distance,
    label_duplicate_components,
)
from segsprout.formats.masks.decoding import read_mask
from segsprout.formats.subsets import TRAINING_SUBSET, VALIDATION_SUBSET
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage, Stack, group_slices

_MAX_SIZE_RATIO = 2
"""Whole groups are used if they give a validation set within this factor of the requested size."""
_GAP_FRACTION = 0.05
"""The fraction of a stack's length, rounded up, that is left out where it is cut."""
_MIN_CUT_LENGTH = 3
"""An axis can be cut if it has a position for training, one for the gap and one for validation."""


@dataclass(frozen=True)
class TrainingSplit:
    """The subset of each image by name, without the images that are left out, and messages for the user."""

    subsets: Mapping[str, str]
    messages: Sequence[str]


def validate_fraction(validation_fraction: float) -> None:
    """Raise `SegsproutError` unless `validation_fraction` is a number strictly between 0 and 1."""
    if not isinstance(validation_fraction, float | np.floating) or not 0 < validation_fraction < 1:
        raise SegsproutError(f"--val-fraction is {validation_fraction!r}. Give a number between 0 and 1, such as 0.2.")


def split_training_set(
    images: Sequence[ImageSource], mask_paths: Mapping[str, Path], validation_fraction: float, executor: Executor
) -> TrainingSplit:
    """Assign about `validation_fraction` of `images`, which are sorted by name, to the validation set.

    The result is deterministic. `mask_paths`, by image name, are read to keep every class in the training set where
    possible. Raises `SegsproutError` if the images cannot form two independent sets.
    """
    validate_fraction(validation_fraction)
    if len(images) < 2:
        raise SegsproutError("--val-fraction needs at least 2 images. Export more images, or leave it out.")
    records = list(executor.map(partial(_read_record, mask_paths), images, "Finding near-duplicates"))
    fingerprints = np.stack([fingerprint for fingerprint, _ in records])
    threshold = compute_duplicate_threshold(estimate_pair_distance(fingerprints))
    group_ids = label_duplicate_components(fingerprints, threshold, _link_slices(images), executor)
    target_count = int(np.clip(round(validation_fraction * len(images)), 1, len(images) - 1))
    is_validation = _select_groups(images, group_ids, [class_ids for _, class_ids in records], target_count)
    is_training = ~is_validation
    messages = []

    if _MAX_SIZE_RATIO * is_validation.sum() < target_count:
        members = np.flatnonzero(group_ids == np.bincount(group_ids[is_training]).argmax())
        tail, gap = _cut_group([images[index] for index in members.tolist()], target_count - int(is_validation.sum()))
        is_validation[members[tail]] = True
        is_training[members[tail | gap]] = False
        is_duplicate = np.zeros(len(images), bool)
        is_duplicate[members] = (
            compute_nearest_distances(fingerprints[members], fingerprints[members[tail]]) < threshold
        )
        if gap.any() and 2 * (is_duplicate & is_training).sum() > is_training.sum():
            messages.append(
                "Most frames look alike, as from a fixed camera, so the sets are separated only by their order. "
                "Expect a lower accuracy on other recordings than on this validation set."
            )
        else:
            is_training &= ~is_duplicate
            is_validation |= _find_detachable_images(images, fingerprints, threshold, is_training, is_duplicate)
    if not is_training.any():
        raise SegsproutError(
            "--val-fraction cannot split these images, because all are near-duplicates or neighbouring frames of each "
            "other. Add different images, or leave it out."
        )

    subsets = {images[index].name: TRAINING_SUBSET for index in np.flatnonzero(is_training).tolist()}
    subsets |= {images[index].name: VALIDATION_SUBSET for index in np.flatnonzero(is_validation).tolist()}
    summary = f"Training set: {format_count(int(is_training.sum()), 'image')}. Validation set: {is_validation.sum():,}."
    if len(subsets) < len(images):
        summary += f" Left out, as neighbours or near-duplicates of both sets: {len(images) - len(subsets):,}."
    return TrainingSplit(subsets, [summary, *messages])


def _read_record(mask_paths: Mapping[str, Path], image: ImageSource) -> tuple[Array, frozenset[int]]:
    """Return the fingerprint of an image, and the values in its mask."""
    return compute_fingerprint(image), frozenset(find_class_ids(read_mask(mask_paths[image.name])))


def _link_slices(images: Sequence[ImageSource]) -> Array:
    """Return (N,) group ids in which the slices of one stack and stage position share the index of their first."""
    first_indices: dict[tuple[Stack, int], int] = {}
    group_ids = np.arange(len(images))
    for index, image in enumerate(images):
        if isinstance(image, SliceImage):
            group_ids[index] = first_indices.setdefault((image.stack, image.position.get("P", 0)), index)
    return group_ids


def _select_groups(
    images: Sequence[ImageSource], group_ids: Array, class_ids: Sequence[frozenset[int]], target_count: int
) -> Array:
    """Return (N,) bool: whole groups, taken in a pseudo-random order, with close to `target_count` images in all.

    The first pass takes the groups that fit, and the second one more if that comes closer. Neither takes the last
    training image of a class. The third pass does, if there is no other group to validate on.
    """
    members_by_group: dict[int, list[int]] = {}
    indices_by_name = {image.name: index for index, image in enumerate(images)}
    for image in sort_by_name_hash(images):
        index = indices_by_name[image.name]
        members_by_group.setdefault(int(group_ids[index]), []).append(index)
    training_counts = Counter(class_id for image_class_ids in class_ids for class_id in image_class_ids)
    is_validation = np.zeros(len(images), bool)
    count = 0
    for allows_excess, keeps_classes in ((False, True), (True, True), (True, False)):
        for members in members_by_group.values():
            new_count = count + len(members)
            # Sizes are compared by their ratio to the target.
            is_closer = new_count * count < target_count**2 and new_count <= _MAX_SIZE_RATIO * target_count
            fits = new_count <= target_count or (allows_excess and is_closer and new_count < len(images))
            if is_validation[members[0]] or not fits or (count and not keeps_classes):
                continue
            counts = Counter(class_id for index in members for class_id in class_ids[index])
            if not keeps_classes or all(counts[class_id] < training_counts[class_id] for class_id in counts):
                is_validation[members] = True
                training_counts.subtract(counts)
                count = new_count
    return is_validation


def _cut_group(images: Sequence[ImageSource], target_count: int) -> tuple[Array, Array]:
    """Return (N,) bool masks of about the last `target_count` images of a group, and of the gap before them."""
    is_tail = np.arange(len(images)) >= len(images) - target_count
    is_gap = np.zeros(len(images), bool)
    indices_by_name = {image.name: index for index, image in enumerate(images)}
    for stack, slices in group_slices(images).items():
        indices = [indices_by_name[image.name] for image in slices]
        tail_fraction = is_tail[indices].mean()
        if not 0 < tail_fraction < 1 or stack.axes == "P":
            continue
        ranks_by_axis = {
            axis: np.unique([image.position[axis] for image in slices], return_inverse=True)[1]
            for axis in "TZ"
            if axis in stack.axes
        }
        # A time series of volumes is cut between time points, if it has enough of them.
        ranks = max(ranks_by_axis.values(), key=lambda ranks: min(ranks.max() + 1, _MIN_CUT_LENGTH))
        length = int(ranks.max()) + 1
        tail_start = length - max(1, round(tail_fraction * length))
        is_tail[indices] = ranks >= tail_start
        is_gap[indices] = (ranks < tail_start) & (ranks >= tail_start - math.ceil(_GAP_FRACTION * length))
    return is_tail, is_gap


def _find_detachable_images(
    images: Sequence[ImageSource], fingerprints: Array, threshold: float, is_training: Array, is_duplicate: Array
) -> Array:
    """Return (N,) bool: the near-duplicates of the validation set that are far enough from the training set."""
    is_detachable = is_duplicate & [not isinstance(image, SliceImage) for image in images]
    if is_detachable.any() and is_training.any():
        distances = compute_nearest_distances(fingerprints[is_detachable], fingerprints[is_training])
        is_detachable[is_detachable] = distances >= threshold
    return np.asarray(is_detachable)
