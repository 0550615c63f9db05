"""Stratified k-fold splits of the labeled polygons in a few scenes, for a job that has no images to hold out.

A *polygon* is a connected region of one class in a sparse label map, wherever the labels came from. Regions of a class
that nearly touch count as one, because the backbone would see the held-out one in a patch of the other.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from segsprout.core.annotations import DatasetAnnotations, find_class_ids
from segsprout.core.arrays import Mask
from segsprout.core.classes import get_ignore_index
from segsprout.core.sampling import sample_evenly
from segsprout.evaluation.splits import FOLD_COUNT
from segsprout.formats.maps.georeferencing import get_image_file, may_have_georeferencing
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import MAX_INPUT_PIXELS, count_pixels

POLYGON_FOLD_COUNT = 3
"""Each fold is a complete fit, so there are fewer than for images."""
NO_POLYGON = get_ignore_index(np.uint16)

_MAX_LABELED_FRACTION = 0.5
"""In a denser label map, a held-out region would be outlined by the labels around it."""
_CELLS_PER_INPUT_SIDE = 64
"""Regions are connected on a grid with this many cells across a training input, which is about half a patch."""
_MAX_POLYGONS_PER_CLASS = 300
"""Any further polygons of a class in one scene are used only for training."""


@dataclass(frozen=True)
class PolygonSplit:
    """The polygons of all scenes, numbered from 0.

    Attributes:
        id_maps: For each scene by name, (H, W) uint16: the polygon of each pixel, or `NO_POLYGON`.
        folds: The ids of the polygons that each fold holds out. A class's only polygon is in none.
    """

    id_maps: Mapping[str, Mask]
    folds: Sequence[Sequence[int]]


def select_scenes(images: Sequence[ImageSource], annotations: DatasetAnnotations) -> list[ImageSource]:
    """Return the annotated images if they are to be validated by polygon, and otherwise nothing.

    They are if they are georeferenced or large, too few to fill the folds, and either a single one or most of the
    dataset. If most of it were other images, polygons of the same scene would overestimate the accuracy.
    """
    scenes = [image for image in images if image.name in annotations.images]
    if len(scenes) >= FOLD_COUNT or not all(annotations.images[scene.name].has_pixel_labels for scene in scenes):
        return []
    if not all(map(_is_scene, scenes)):
        return []
    return scenes if len(scenes) == 1 or 2 * len(scenes) > len(images) else []


def split_polygons(
    scenes: Sequence[ImageSource], annotations: DatasetAnnotations, input_pixel_count: int
) -> PolygonSplit | None:
    """Find the polygons of `scenes` and assign them to folds. Returns None unless all label maps are sparse.

    `input_pixel_count` is the area that one training input covers.
    """
    cell_size = math.ceil(math.sqrt(input_pixel_count) / _CELLS_PER_INPUT_SIDE)
    id_maps = {}
    polygon_class_ids: list[int] = []
    for scene in scenes:
        label_map = annotations.images[scene.name].load_label_map()
        assert label_map is not None
        if np.count_nonzero(label_map < len(annotations.classes)) >= _MAX_LABELED_FRACTION * label_map.size:
            return None
        id_maps[scene.name], class_ids = _number_polygons(label_map, cell_size, first_id=len(polygon_class_ids))
        polygon_class_ids += class_ids

    ids_by_class = defaultdict(list)
    for polygon_id, class_id in enumerate(polygon_class_ids):
        ids_by_class[class_id].append(polygon_id)
    # Dealing the polygons in turn leaves every class in every fold's training set.
    held_out_ids = [polygon_id for ids in ids_by_class.values() if len(ids) > 1 for polygon_id in ids]
    folds = [held_out_ids[index::POLYGON_FOLD_COUNT] for index in range(POLYGON_FOLD_COUNT)]
    return PolygonSplit(id_maps, [fold for fold in folds if fold])


def _is_scene(image: ImageSource) -> bool:
    file = get_image_file(image)
    return count_pixels(image.shape) > MAX_INPUT_PIXELS or (file is not None and may_have_georeferencing(file))


def _number_polygons(label_map: Mask, cell_size: int, first_id: int) -> tuple[Mask, list[int]]:
    """Return the (H, W) uint16 map of polygon ids, which start at `first_id`, and the class of each polygon."""
    id_map = np.full(label_map.shape, NO_POLYGON, np.uint16)
    class_ids: list[int] = []
    cell_shape = tuple(math.ceil(side / cell_size) for side in label_map.shape)
    for class_id in find_class_ids(label_map):
        if class_id == get_ignore_index(label_map.dtype):
            continue
        rows, columns = np.nonzero(label_map == class_id)
        is_occupied = np.zeros(cell_shape, np.uint8)
        cells = (rows // cell_size, columns // cell_size)
        is_occupied[cells] = 1
        component_count, component_map = cv2.connectedComponents(is_occupied)
        next_id = first_id + len(class_ids)
        # Component 0 consists of the empty cells.
        selected = sample_evenly(range(1, component_count), _MAX_POLYGONS_PER_CLASS)[: NO_POLYGON - next_id]
        ids_by_component = np.full(component_count, NO_POLYGON, np.uint16)
        ids_by_component[selected] = np.arange(len(selected)) + next_id
        id_map[rows, columns] = ids_by_component[np.asarray(component_map, np.int32)[cells]]
        class_ids += [class_id] * len(selected)
    return id_map, class_ids
