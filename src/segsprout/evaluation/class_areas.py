"""The area of each class in one mask, and the distribution of those areas over a dataset."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.imaging.calibration import METERS_PER_UNIT, Calibration


class ClassCount(NamedTuple):
    """One class's pixels and 8-connected components in a mask. The manifest stores it as a list, in this order."""

    class_id: int
    pixel_count: int
    object_count: int


def count_classes(label_map: Mask, class_count: int) -> list[ClassCount]:
    """Return the counts of the classes that occur in the (H, W) `label_map`, by increasing id."""
    # Importing Numba is slow, and a run that reuses every mask does not need it.
    from segsprout.regions.component_counts import count_pixels_and_components

    counts = count_pixels_and_components(label_map, class_count)
    return [ClassCount(class_id, *counts[class_id].tolist()) for class_id in np.flatnonzero(counts[:, 0]).tolist()]


@dataclass(frozen=True, slots=True)
class ImageAreas:
    """The classes that occur in one mask. The arrays are (K,), by increasing class id.

    Attributes:
        name: The name of the image or slice.
        calibration: Its pixel size.
        class_ids: The K classes.
        pixel_counts: Their pixels.
        object_counts: Their 8-connected components.
        areas: Their areas, in `calibration.area_unit`.
    """

    name: str
    calibration: Calibration
    class_ids: Array
    pixel_counts: Array
    object_counts: Array
    areas: Array

    @classmethod
    def from_counts(cls, name: str, calibration: Calibration, counts: Sequence[Sequence[int]]) -> "ImageAreas":
        """Convert the result of `count_classes`, for a `calibration` whose pixels all have the same area."""
        class_ids, pixel_counts, object_counts = np.array(counts, np.int64).reshape(-1, 3).T
        return cls(name, calibration, class_ids, pixel_counts, object_counts, pixel_counts * calibration.pixel_area)

    @classmethod
    def from_mask(cls, name: str, calibration: Calibration, label_map: Mask, class_count: int) -> "ImageAreas":
        """Measure an (H, W) `label_map`."""
        image_areas = cls.from_counts(name, calibration, count_classes(label_map, class_count))
        if calibration.varies_with_latitude:
            image_areas.areas[:] = [calibration.compute_area(label_map == int(i)) for i in image_areas.class_ids]
        return image_areas

    @property
    def valid_pixel_count(self) -> int:
        """The pixels that have a class, which no-data pixels do not."""
        return int(self.pixel_counts.sum())

    def get_fractions(self) -> dict[int, float]:
        """Return the fraction of the valid pixels that each class covers, by class id."""
        fractions = self.pixel_counts / max(self.valid_pixel_count, 1)
        return dict(zip(self.class_ids.tolist(), fractions.tolist(), strict=True))


@dataclass(frozen=True)
class ClassDistribution:
    """One class over a dataset.

    Attributes:
        pixel_fraction: The fraction of all valid pixels that it covers.
        fractions: (N,) fraction of each of the N images in which it occurs.
        total_area: In `DatasetAreas.area_unit`, or None if the areas have no common unit.
        object_count: The sum over the images.
    """

    pixel_fraction: float
    fractions: Array
    total_area: float | None
    object_count: int


@dataclass(frozen=True)
class DatasetAreas:
    """The class areas of a run's masks.

    Attributes:
        images: By name, in order of name.
        classes: By id, for the classes that occur.
        area_unit: The unit of the first image, or None if only some of the images are calibrated.
        measured_count: The number of images with at least one valid pixel.
    """

    images: Mapping[str, ImageAreas]
    classes: Mapping[int, ClassDistribution]
    area_unit: str | None
    measured_count: int


def aggregate_areas(images: Sequence[ImageAreas]) -> DatasetAreas:
    """Collect the distribution of each class over one or more `images`."""
    reference = images[0].calibration
    has_common_unit = all(image.calibration.is_calibrated == reference.is_calibrated for image in images)
    unit_scales = [METERS_PER_UNIT.get(image.calibration.unit, 1) ** 2 for image in images]
    rows_by_class: defaultdict[int, list[Array]] = defaultdict(list)
    for image, unit_scale in zip(images, unit_scales, strict=True):
        fractions = image.pixel_counts / max(image.valid_pixel_count, 1)
        areas = image.areas * (unit_scale / unit_scales[0])
        rows = np.column_stack([image.pixel_counts, fractions, areas, image.object_counts])
        for class_id, row in zip(image.class_ids.tolist(), rows, strict=True):
            rows_by_class[class_id].append(row)

    total_pixel_count = sum(image.valid_pixel_count for image in images)
    classes = {}
    for class_id in sorted(rows_by_class):
        pixel_counts, fractions, areas, object_counts = np.transpose(rows_by_class[class_id])
        classes[class_id] = ClassDistribution(
            pixel_fraction=float(pixel_counts.sum() / total_pixel_count),
            fractions=fractions,
            total_area=float(areas.sum()) if has_common_unit else None,
            object_count=int(object_counts.sum()),
        )
    return DatasetAreas(
        images={image.name: image for image in images},
        classes=classes,
        area_unit=reference.area_unit if has_common_unit else None,
        measured_count=sum(len(image.class_ids) > 0 for image in images),
    )
