"""Removal of small, uncertain connected components, which would count as objects in measurements of a mask."""

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.jit import jit_compile

_NEIGHBOR_COUNT = 8
_MIN_PATCH_FRACTION = 0.15
_MIN_CONFIDENCE = 0.95


def remove_small_components(labels: Array, confidence: Array, patch_count: int, class_purities: Array) -> None:
    """Relabel, in place, each small and uncertain component with the class of its most confident adjacent pixel.

    `labels` and `confidence` are (H, W), and `labels` indexes `class_purities`. A component is small if it is a single
    pixel, or covers under 15% of the part of a patch that its class typically fills. Components are 8-connected, so a
    thin diagonal line is one component.
    """
    min_sizes = np.rint(_MIN_PATCH_FRACTION * labels.size / patch_count * class_purities).astype(np.int64)
    remove_components_below_size(labels, confidence, np.maximum(min_sizes, 2))


def remove_components_below_size(labels: Array, confidence: Array, min_sizes: Array) -> None:
    """Like `remove_small_components`, with the int64 pixel count by label below which a component is small."""
    if labels.shape != confidence.shape or labels.max() >= len(min_sizes):
        raise ValueError(
            f"labels has shape {labels.shape} and values up to {labels.max()}, but confidence has shape "
            f"{confidence.shape} and there are {len(min_sizes)} classes"
        )
    _relabel_small_components(labels, confidence, min_sizes, _MIN_CONFIDENCE)


@jit_compile
def _relabel_small_components(labels: Array, confidence: Array, min_sizes: Array, min_confidence: float) -> None:
    """Run a breadth-first search from each possible first pixel of a component, up to its class's size limit."""
    height, width = labels.shape
    # Each search marks its pixels with its id, so that the array never needs to be cleared.
    last_search_ids = np.zeros(labels.shape, np.int32)
    # The last pixel to be expanded can add all its neighbors beyond `min_size`.
    queue = np.empty((min_sizes.max() + _NEIGHBOR_COUNT, 2), np.int64)
    for seed_y in range(height):
        for seed_x in range(width):
            label = labels[seed_y, seed_x]
            if seed_x > 0 and labels[seed_y, seed_x - 1] == label:
                continue
            if seed_y > 0 and labels[seed_y - 1, seed_x] == label:
                continue
            min_size = min_sizes[label]
            search_id = seed_y * width + seed_x + 1
            last_search_ids[seed_y, seed_x] = search_id
            queue[0, 0] = seed_y
            queue[0, 1] = seed_x
            size = 1
            expanded_count = 0
            confidence_sum = 0.0
            replacement_label = label
            replacement_confidence = 0.0
            while expanded_count < size < min_size:
                center_y = queue[expanded_count, 0]
                center_x = queue[expanded_count, 1]
                expanded_count += 1
                confidence_sum += confidence[center_y, center_x]
                for y in range(max(center_y - 1, 0), min(center_y + 2, height)):
                    for x in range(max(center_x - 1, 0), min(center_x + 2, width)):
                        if labels[y, x] == label and last_search_ids[y, x] != search_id:
                            last_search_ids[y, x] = search_id
                            queue[size, 0] = y
                            queue[size, 1] = x
                            size += 1
                        elif labels[y, x] != label and confidence[y, x] > replacement_confidence:
                            replacement_label = labels[y, x]
                            replacement_confidence = confidence[y, x]
            if size < min_size and confidence_sum < min_confidence * size:
                for i in range(size):
                    labels[queue[i, 0], queue[i, 1]] = replacement_label
