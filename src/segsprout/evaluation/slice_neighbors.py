"""Neighboring slices and frames, which cross-validation must not put on both sides of a split.

A held-out slice stands for the unannotated images, so it may be no closer to a training slice than they typically are.
The *separation* of two slices of one stack is their largest difference in index along time or depth.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from segsprout.core.arrays import Array
from segsprout.evaluation.near_duplicates import compute_distances
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage, Stack, group_slices

_UNRELATED_SEPARATION = 10**7
"""The separation of different stage positions. It exceeds the length of any stack."""
_CHUNK_ROWS = 256


def find_source_slice(image: ImageSource) -> SliceImage | None:
    """Return the slice that `image` is, or that it is a cropped or filled view of."""
    source: object = image
    while source is not None and not isinstance(source, SliceImage):
        source = getattr(source, "source", None)
    return source


class SliceNeighbors:
    """The neighbor relation among the annotated images.

    Adjacent slices are always neighbors. So are those whose separation and whose fingerprint distance are both below
    the typical value from an unannotated image to its nearest annotated one. The second condition lets slices be
    independent once the content has changed, however long their stack is.

    Args:
        annotated_images: The N annotated images, to which all indices refer.
        fingerprints: (N, D) their near-duplicate fingerprints.
        unannotated_images: The other images.
        typical_distance: The typical fingerprint distance, or infinity if it is unknown.
    """

    def __init__(
        self,
        annotated_images: Sequence[ImageSource],
        fingerprints: Array,
        unannotated_images: Sequence[ImageSource],
        typical_distance: float,
    ) -> None:
        slices = [find_source_slice(image) for image in annotated_images]
        slices_by_stack = group_slices(slices)
        indices_by_name = {image.name: index for index, image in enumerate(slices) if image is not None}
        self._fingerprints = fingerprints
        self._typical_distance = typical_distance
        self._typical_separation = _compute_typical_separation(slices_by_stack, unannotated_images)
        self._stacks = [
            (
                np.array([indices_by_name[image.name] for image in stack_slices]),
                _compute_coordinates(stack, [image.number for image in stack_slices]),
            )
            for stack, stack_slices in slices_by_stack.items()
        ]

    def iter_neighbors(self, indices: Array) -> Iterator[tuple[int, Array]]:
        """Yield each slice among `indices` with the indices of its neighbors, which include itself."""
        is_requested = np.zeros(len(self._fingerprints), bool)
        is_requested[indices] = True
        for members, coordinates in self._stacks:
            # Importing SciPy is slow, and most datasets have no stack.
            from scipy.spatial.distance import cdist

            requested_rows = np.flatnonzero(is_requested[members])
            for start in range(0, len(requested_rows), _CHUNK_ROWS):
                rows = requested_rows[start : start + _CHUNK_ROWS]
                separations = cdist(coordinates[rows], coordinates, "chebyshev")
                distances = compute_distances(self._fingerprints[members[rows]], self._fingerprints[members])
                is_close = (separations < self._typical_separation) & (distances < self._typical_distance)
                for row, is_neighbor in zip(rows, is_close | (separations <= 1), strict=True):
                    yield int(members[row]), members[is_neighbor]


def _compute_typical_separation(
    annotated_slices: dict[Stack, list[SliceImage]], unannotated_images: Sequence[ImageSource]
) -> int:
    """Return the median separation of an unannotated image from the nearest annotated slice, rounded up."""
    unannotated_slices = [find_source_slice(image) for image in unannotated_images]
    unrelated_count = sum(image is None or image.stack not in annotated_slices for image in unannotated_slices)
    separations = [np.full(unrelated_count, _UNRELATED_SEPARATION)]
    for stack, slices in annotated_slices.items():
        from scipy.spatial import cKDTree

        annotated_numbers = {image.number for image in slices}
        # Large unannotated images are not passed to cross-validation, so the slices are counted from the stack.
        numbers = [
            number
            for number in range(1, stack.slice_count + 1)
            if number not in annotated_numbers and stack.is_on_step(number, slices[0].settings.frame_step)
        ]
        tree = cKDTree(_compute_coordinates(stack, list(annotated_numbers)))
        separations.append(tree.query(_compute_coordinates(stack, numbers), p=math.inf)[0])
    all_separations = np.concatenate(separations).clip(max=_UNRELATED_SEPARATION)
    return math.ceil(np.median(all_separations)) if all_separations.size else 1


def _compute_coordinates(stack: Stack, numbers: Sequence[int]) -> Array:
    """Return (N, axes) coordinates of the slices `numbers`, whose Chebyshev distance is their separation."""
    scales = [_UNRELATED_SEPARATION if axis == "P" else 1 for axis in stack.axes]
    return np.asarray(np.column_stack(np.unravel_index(np.array(numbers, int) - 1, stack.sizes)) * scales)
