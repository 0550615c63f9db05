"""The 26-connected components of a label volume that is read one slice at a time.

Each slice is labeled together with the one before it. Only those two are held as arrays, and the components as packed
sections, so memory is about one bit per voxel of the objects' rectangles.
"""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage.measure import label, regionprops

from segsprout.core.arrays import Array, Mask
from segsprout.regions.objects import MaskObject, Section


def iter_volume_components(label_maps: Iterable[Mask], class_ids: Collection[int]) -> Iterator[MaskObject]:
    """Yield each component of the classes `class_ids` once it has ended. `label_maps` are the (H, W) slices."""
    # The (class id, sections) of the components that reach the previous slice, and their indices from 1 in that slice.
    components: list[tuple[int, list[Section]]] = []
    previous_values = component_map = None
    for z, label_map in enumerate(label_maps):
        value_table = np.zeros(np.iinfo(label_map.dtype).max + 1, label_map.dtype)
        value_table[list(class_ids)] = np.add(list(class_ids), 1)
        values = value_table[label_map]
        if previous_values is None or component_map is None:
            previous_values, component_map = np.zeros_like(values), np.zeros(values.shape, np.intp)
        pair_labels, label_count = label(np.stack([previous_values, values]), connectivity=3, return_num=True)
        component_groups, label_groups = _find_groups(component_map, len(components), pair_labels[0], label_count)

        groups: dict[int, tuple[int, list[Section]]] = {}
        # The largest list of each group is extended, so that a long component is not copied for every slice.
        for group, component in sorted(
            zip(component_groups, components, strict=True), key=lambda item: -len(item[1][1])
        ):
            if group in groups:
                groups[group][1].extend(component[1])
            else:
                groups[group] = component
        continuing_indices: dict[int, int] = {}
        index_table = np.zeros(label_count + 1, np.intp)
        for region in regionprops(pair_labels[1]):
            group = label_groups[region.label - 1]
            top, left, _, _ = region.bbox
            bitmap = region.image
            class_id = int(label_map[top, left + bitmap[0].argmax()])
            groups.setdefault(group, (class_id, []))[1].append(Section.from_bitmap(bitmap, z, top, left))
            index_table[region.label] = continuing_indices.setdefault(group, len(continuing_indices) + 1)

        components = [groups.pop(group) for group in continuing_indices]
        yield from (MaskObject(*component) for component in groups.values())
        previous_values, component_map = values, index_table[pair_labels[1]]
    yield from (MaskObject(*component) for component in components)


def _find_groups(
    component_map: Array, component_count: int, labels: Array, label_count: int
) -> tuple[list[int], list[int]]:
    """Group the components and the labels that overlap in two (H, W) maps, which both count from 1.

    Returns the group id of each component and of each label.
    """
    # One pixel of each horizontal run is enough to link the two.
    is_run_start = labels > 0
    is_run_start[:, 1:] &= labels[:, 1:] != labels[:, :-1]
    edges = component_map[is_run_start] - 1, component_count + labels[is_run_start] - 1
    node_count = component_count + label_count
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(node_count, node_count))
    group_ids = connected_components(graph, directed=False)[1].tolist()
    return group_ids[:component_count], group_ids[component_count:]
