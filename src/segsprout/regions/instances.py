"""The objects (instances) in a class's pixels: its 8-connected components, optionally split and filtered by area.

`segsprout measure` and the exports both take their 2D objects from `iter_instances`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.imaging.calibration import PIXEL_UNIT, Calibration

_AREA_TOLERANCE = 1e-9
"""Keeps an object of exactly the minimum area, which the product of two rounded pixel sizes may fall short of."""


@dataclass(frozen=True)
class InstanceOptions:
    """How connected components become objects.

    Attributes:
        split_touching: Whether to split components at their constrictions.
        min_area: Smaller objects are dropped, after the split. For a 3D object it is a volume.
        is_min_area_in_pixels: Whether `min_area` is a pixel count, and not in the unit of the image's calibration.
    """

    split_touching: bool = False
    min_area: float = 0
    is_min_area_in_pixels: bool = False

    def accepts_size(self, pixel_count: int, calibrated_size: float) -> bool:
        """Return whether an object with this pixel count and area or volume is kept."""
        size = pixel_count if self.is_min_area_in_pixels else calibrated_size
        return size >= self.min_area * (1 - _AREA_TOLERANCE)


CONNECTED_COMPONENTS = InstanceOptions()
"""The default: every connected component is one object."""


class Instance(NamedTuple):
    """One object as an (H, W) bool `bitmap`, cropped to its bounding box at (`left`, `top`)."""

    left: int
    top: int
    bitmap: Array


def parse_instance_options(split_touching: bool, min_area: float | str | None) -> InstanceOptions:
    """Validate the options of `measure` and `export`. `min_area` is a number, or a pixel count such as "50px"."""
    number_text, suffix_count = re.subn(rf"(?i)({PIXEL_UNIT}|pixels?)\s*$", "", str(min_area or 0))
    try:
        area = float(number_text)
    except ValueError:
        area = math.nan
    if not 0 <= area < math.inf:
        raise SegsproutError(
            f"--min-area is {min_area!r}. Give a number in the unit of areas.csv, such as 12.5, or write 50px."
        )
    return InstanceOptions(bool(split_touching), area, is_min_area_in_pixels=bool(suffix_count and area))


def iter_components(bitmap: Array, left: int = 0, top: int = 0) -> Iterator[Instance]:
    """Yield each 8-connected component of an (H, W) bool `bitmap` whose corner is at (`left`, `top`)."""
    import cv2

    component_count, component_map, stats, _ = cv2.connectedComponentsWithStats(bitmap.view(np.uint8))
    # Component 0 consists of the pixels outside the bitmap.
    for component_id in range(1, component_count):
        x, y, width, height = stats[component_id, :4].tolist()
        yield Instance(left + x, top + y, component_map[y : y + height, x : x + width] == component_id)


def iter_instances(
    bitmap: Array, options: InstanceOptions, calibration: Calibration, left: int = 0, top: int = 0
) -> Iterator[Instance]:
    """Yield the objects in one class's (H, W) bool `bitmap`, whose corner is at (`left`, `top`) in its image."""
    for component in iter_components(bitmap, left, top):
        for instance in _split_component(component, calibration) if options.split_touching else [component]:
            area = calibration.compute_area(instance.bitmap, instance.left, instance.top)
            if options.accepts_size(int(np.count_nonzero(instance.bitmap)), area):
                yield instance


def _split_component(component: Instance, calibration: Calibration) -> Iterator[Instance]:
    from segsprout.regions.watershed import iter_touching_objects

    pixel_width, pixel_height = calibration.get_pixel_size(component.left, component.top)
    for (top, left), bitmap in iter_touching_objects(component.bitmap, (pixel_height, pixel_width)):
        yield Instance(component.left + left, component.top + top, bitmap)
