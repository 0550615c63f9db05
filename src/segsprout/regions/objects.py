"""A compact form of one 2D or 3D object, and its geometry. It takes one bit per pixel of each slice's bounding box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segsprout.core.arrays import Array
from segsprout.regions.skeleton import downsample_bitmap


class Section(NamedTuple):
    """An object's pixels in slice `z`, within the rectangle at (`left`, `top`). `bits` is the packed bitmap."""

    z: int
    top: int
    left: int
    height: int
    width: int
    bits: bytes

    @classmethod
    def from_bitmap(cls, bitmap: Array, z: int, top: int, left: int) -> "Section":
        """Pack an (H, W) bool `bitmap`."""
        height, width = bitmap.shape
        return cls(z, top, left, height, width, np.packbits(bitmap).tobytes())

    def unpack(self) -> Array:
        """Return the (height, width) bool bitmap."""
        flat_bitmap = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.height * self.width)
        return flat_bitmap.view(bool).reshape(self.height, self.width)


@dataclass(frozen=True, slots=True)
class MaskObject:
    """One object of a class, as disjoint `sections`. A 2D object has one, with `z` 0. Coordinates are (z, y, x)."""

    class_id: int
    sections: Sequence[Section]

    @classmethod
    def from_volume(cls, class_id: int, bitmap: Array, origin: Sequence[int]) -> "MaskObject":
        """Pack a (D, H, W) bool `bitmap` whose first voxel is at `origin`."""
        z, top, left = origin
        return cls(class_id, [Section.from_bitmap(plane, z + index, top, left) for index, plane in enumerate(bitmap)])

    def compute_bounds(self) -> tuple[list[int], list[int]]:
        """Return the origin and the shape of the bounding box."""
        corners = [
            (z, top, left, z + 1, top + height, left + width) for z, top, left, height, width, _ in self.sections
        ]
        coordinates = list(zip(*corners, strict=True))
        origin = [min(values) for values in coordinates[:3]]
        return origin, [max(values) - start for values, start in zip(coordinates[3:], origin, strict=True)]

    def count_pixels(self) -> int:
        """Return the number of pixels or voxels."""
        return sum(int.from_bytes(section.bits).bit_count() for section in self.sections)

    def compute_centroid(self) -> list[float]:
        """Return the mean index of the pixels along each axis."""
        sums = np.zeros(3)
        for section in self.sections:
            bitmap = section.unpack()
            row_counts, column_counts = bitmap.sum(axis=1), bitmap.sum(axis=0)
            sums[0] += section.z * row_counts.sum()
            sums[1] += row_counts @ np.arange(section.top, section.top + section.height)
            sums[2] += column_counts @ np.arange(section.left, section.left + section.width)
        return list((sums / self.count_pixels()).tolist())

    def build_bitmap(self, factor: int = 1) -> Array:
        """Return the (D, H, W) bool bitmap of the bounding box, downsampled by `factor` as `downsample_bitmap` does."""
        (z, top, left), shape = self.compute_bounds()
        volume = np.zeros([math.ceil(size / factor) for size in shape], bool)
        for section in self.sections:
            (row, row_offset), (column, column_offset) = (
                divmod(section.top - top, factor),
                divmod(section.left - left, factor),
            )
            bitmap = section.unpack()
            if factor > 1:
                bitmap = downsample_bitmap(np.pad(bitmap, [(row_offset, 0), (column_offset, 0)]), factor)
            volume[(section.z - z) // factor, row : row + bitmap.shape[0], column : column + bitmap.shape[1]] |= bitmap
        return volume
