"""Finding the objects in masks, and measuring each one's size, position and shape as a row of `objects.csv`."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from segsprout.core.annotations import find_class_ids
from segsprout.core.arrays import Mask
from segsprout.imaging.calibration import Calibration
from segsprout.regions.instances import InstanceOptions, iter_instances
from segsprout.regions.objects import MaskObject, Section
from segsprout.regions.perimeter import measure_perimeter
from segsprout.regions.skeleton import MAX_SKELETON_PIXELS, measure_skeleton_length
from segsprout.regions.volume_components import iter_volume_components
from segsprout.regions.watershed import MAX_SPLIT_PIXELS, iter_touching_objects

_MAX_SPECK_BYTES = 4
"""The shape measurements of an object are cached if its packed bitmap is no larger."""


def find_image_objects(
    label_map: Mask, class_ids: Collection[int], options: InstanceOptions, calibration: Calibration
) -> Iterator[MaskObject]:
    """Yield the 2D objects of the classes `class_ids` in an (H, W) `label_map`."""
    for class_id in set(find_class_ids(label_map)).intersection(class_ids):
        bitmap = label_map == class_id
        x, y, width, height = cv2.boundingRect(bitmap.view(np.uint8))
        for left, top, crop in iter_instances(bitmap[y : y + height, x : x + width], options, calibration, x, y):
            yield MaskObject(class_id, [Section.from_bitmap(crop, 0, top, left)])


def find_volume_objects(
    label_maps: Iterable[Mask], class_ids: Collection[int], options: InstanceOptions, calibration: Calibration
) -> Iterator[MaskObject]:
    """Yield the 3D objects of the classes `class_ids` in a sequence of adjacent (H, W) slices."""
    spacing = get_voxel_size(calibration)
    for component in iter_volume_components(label_maps, class_ids):
        objects = [component]
        if options.split_touching and not is_too_large_to_split(component):
            origin, _ = component.compute_bounds()
            objects = [
                MaskObject.from_volume(component.class_id, bitmap, np.add(origin, offset).tolist())
                for offset, bitmap in iter_touching_objects(component.build_bitmap(), spacing)
            ]
        for mask_object in objects:
            voxel_count = mask_object.count_pixels()
            if options.accepts_size(voxel_count, voxel_count * math.prod(spacing)):
                yield mask_object


def is_too_large_to_split(mask_object: MaskObject) -> bool:
    """Return whether the watershed leaves the object whole because of its bounding box."""
    return math.prod(mask_object.compute_bounds()[1]) > MAX_SPLIT_PIXELS


def get_voxel_size(calibration: Calibration) -> tuple[float, float, float]:
    """Return the (depth, height, width) of a voxel. `calibration` must be uncalibrated or have a slice spacing."""
    return calibration.slice_spacing or 1, calibration.pixel_height, calibration.pixel_width


def measure_object(mask_object: MaskObject, calibration: Calibration, image_shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the geometric columns of one object. It is 3D if `image_shape` is (D, H, W), and 2D if it is (H, W)."""
    ndim = len(image_shape)
    origin, shape = (values[-ndim:] for values in mask_object.compute_bounds())
    centroid = mask_object.compute_centroid()[-ndim:]
    center_x, center_y = centroid[-1] + 0.5, centroid[-2] + 0.5
    pixel_count = mask_object.count_pixels()
    row: dict[str, Any] = {
        "unit": calibration.unit,
        "pixel_count": pixel_count,
        "touches_border": int(
            any(start in (0, limit - size) for start, size, limit in zip(origin, shape, image_shape, strict=True))
        ),
    }
    for axis, size_name, center, start, size in zip(
        "zyx"[-ndim:], ("depth", "height", "width")[-ndim:], centroid, origin, shape, strict=True
    ):
        row |= {f"centroid_{axis}": center, f"bbox_{axis}": start, f"bbox_{size_name}": size}
    if calibration.projection is not None:
        row["map_x"], row["map_y"] = calibration.projection.to_map_coordinates(center_x, center_y)

    if ndim == 3:
        spacing = get_voxel_size(calibration)
        volume = pixel_count * math.prod(spacing)
        length = _measure_length(mask_object, spacing)
        # The width is the diameter of a cylinder with this volume and length.
        return row | {
            "volume": volume,
            "skeleton_length": length,
            "mean_width": 2 * math.sqrt(volume / (math.pi * length)),
        }
    (section,) = mask_object.sections
    area = calibration.compute_area(section.unpack(), section.left, section.top)
    measure_shape = _measure_speck_shape if len(section.bits) <= _MAX_SPECK_BYTES else _measure_shape
    perimeter, length = measure_shape(section._replace(top=0, left=0), *calibration.get_pixel_size(center_x, center_y))
    return row | {"area": area, "perimeter": perimeter, "skeleton_length": length, "mean_width": area / length}


def _measure_shape(section: Section, pixel_width: float, pixel_height: float) -> tuple[float, float]:
    """Return the perimeter and the skeleton length of a 2D object."""
    perimeter = measure_perimeter(section.unpack(), pixel_width, pixel_height)
    return perimeter, _measure_length(MaskObject(0, [section]), (pixel_height, pixel_width))


# A noisy mask has thousands of specks, in few distinct shapes.
_measure_speck_shape = lru_cache(maxsize=1 << 14)(_measure_shape)


def _measure_length(mask_object: MaskObject, spacing: tuple[float, ...]) -> float:
    """Return the skeleton length, from a downsampled bitmap if the bounding box is above `MAX_SKELETON_PIXELS`."""
    ndim = len(spacing)
    factor = math.ceil((math.prod(mask_object.compute_bounds()[1]) / MAX_SKELETON_PIXELS) ** (1 / ndim))
    bitmap = mask_object.build_bitmap(factor)
    return measure_skeleton_length(bitmap if ndim == 3 else bitmap[0], [factor * size for size in spacing])
