"""The shape annotations of one image, their z-order, and their rasterization to a label map.

A format reader produces a `ParsedAnnotation`. Matching it to an image gives an `AlignedAnnotation`, and resolving its
labels to class ids gives a `MaskRasterizer`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from segsprout.core.arrays import Mask
from segsprout.core.classes import get_ignore_index
from segsprout.formats.alignment import LabelTransform, Size
from segsprout.formats.class_names import Label
from segsprout.formats.geometry.shapes import (
    Bounds,
    InvalidGeometry,
    PixelBounds,
    Region,
    clip_bounds_to_image,
    compute_bounding_box,
)

_MAX_PAIRWISE_SHAPES = 500
"""Above this shape count, the occlusion prefilter is skipped, because its cost is quadratic."""
_MIN_OCCLUDED_AREA_FRACTION = 0.8
_OCCLUSION_TOLERANCE_PIXELS = 1


class LabeledShape(NamedTuple):
    """A region and its class. A higher `z_order` is on top; at equal `z_order`, the smaller region is."""

    label: Label
    region: Region
    z_order: float = 0


@dataclass(slots=True)
class ParsedAnnotation:
    """The annotation of one image as a file states it, before it is matched to an image.

    Attributes:
        image_names: Candidate names of the image, in order of preference.
        size: (height, width) that the coordinates refer to; None if the file does not state it.
        shapes: Labeled regions, in file order.
        boxes: Labeled bounding boxes.
        tags: Image-level class names.
        is_completed: Whether the annotator finished the image, so that having no shapes means all background.
        invalid_geometries: For each shape or box that was dropped, the reason.
        has_map_coordinates: Whether the shapes were placed on the EXIF-oriented image by their map coordinates.
        is_partial: Whether the pixels outside the shapes are unlabeled even in a mask source.
    """

    image_names: Sequence[str]
    size: Size | None = None
    shapes: list[LabeledShape] = field(default_factory=list)
    boxes: list[tuple[Label, Bounds]] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    is_completed: bool = False
    invalid_geometries: list[InvalidGeometry] = field(default_factory=list)
    has_map_coordinates: bool = False
    is_partial: bool = False

    @property
    def labels(self) -> set[Label]:
        """The labels of the shapes and boxes, except the ignore label None."""
        shape_labels = {shape.label for shape in self.shapes}
        box_labels = {label for label, _ in self.boxes}
        return (shape_labels | box_labels) - {None}

    def add_shape(self, label: Label, region: Region | InvalidGeometry, z_order: float = 0) -> None:
        """Append a shape, or record why it is dropped."""
        if isinstance(region, InvalidGeometry):
            self.invalid_geometries.append(region)
        else:
            self.shapes.append(LabeledShape(label, region, z_order))

    def add_box(self, label: Label, bounds: Bounds | InvalidGeometry) -> None:
        """Append a bounding box, or record why it is dropped."""
        if isinstance(bounds, InvalidGeometry):
            self.invalid_geometries.append(bounds)
        else:
            self.boxes.append((label, bounds))

    def add_ignore_box(self, coordinates: Any) -> None:
        """Mark the bounding box of a shape of an unsupported type as unlabeled, so that it is not background."""
        self.add_box(None, compute_bounding_box(coordinates))


@dataclass(slots=True)
class AlignedAnnotation:
    """The shapes and boxes of a matched image, with the `transform` from their coordinates to the image's.

    `shapes` is sorted from bottom to top. It is None if the image has only boxes, and so no pixel annotation.
    `has_unknown_extent` means that a dropped shape may cover any pixel, so that uncovered pixels are not background.
    `is_partial` means that the source has no background class at all.
    """

    transform: LabelTransform
    shapes: list[LabeledShape] | None
    boxes: list[tuple[Label, Bounds]]
    has_unknown_extent: bool = False
    is_partial: bool = False

    @property
    def labels(self) -> set[Label]:
        """The labels of the shapes, including the ignore label None. Boxes do not count."""
        return {shape.label for shape in self.shapes or ()}

    def estimate_coverage(self) -> float:
        """Return the summed shape area divided by the image area, without rasterizing. Overlaps count repeatedly."""
        height, width = self.transform.source_shape
        return sum(shape.region.area for shape in self.shapes or ()) / (height * width)

    def compute_uncovered_fraction(self) -> float:
        """Rasterize the shapes and return the fraction of pixels that none of them covers."""
        is_uncovered = np.ones(self.transform.source_shape, np.uint8)
        _fill_regions(is_uncovered, [(shape.region, 0) for shape in self.shapes or ()])
        return float(is_uncovered.mean())

    def find_occluded_labels(self) -> list[Label]:
        """Return the label of each shape that shapes of other classes cover entirely."""
        index_by_label = {label: index for index, label in enumerate(self.labels)}
        if not self.shapes or len(index_by_label) < 2:
            return []
        candidates = _find_occlusion_candidates(self.shapes, [index_by_label[shape.label] for shape in self.shapes])
        if not candidates:
            return []

        label_map = np.zeros(self.transform.source_shape, np.min_scalar_type(len(index_by_label)))
        _fill_regions(label_map, [(shape.region, index_by_label[shape.label]) for shape in self.shapes])
        occluded_labels = []
        for label, region, _ in candidates:
            window = clip_bounds_to_image(region.bounds, self.transform.source_shape)
            if window is None:
                continue
            visible_indices = label_map[_to_slices(window)][region.rasterize(window)]
            if visible_indices.size and not (visible_indices == index_by_label[label]).any():
                occluded_labels.append(label)
        return occluded_labels


@dataclass(frozen=True, slots=True)
class MaskRasterizer:
    """A callable that rasterizes the shapes of one image to its (H, W) label map.

    Attributes:
        transform: Mapping from the coordinates of the shapes to the image.
        regions: (region, class id) pairs, from bottom to top.
        boxes: Bounding boxes. Pixels inside a box that no region covers get the ignore index.
        fill_value: Value of the pixels outside all regions and boxes.
        dtype: Unsigned integer dtype of the label map.
    """

    transform: LabelTransform
    regions: Sequence[tuple[Region, int]]
    boxes: Sequence[Bounds]
    fill_value: int
    dtype: np.dtype[Any]

    def __call__(self) -> Mask:
        label_map = np.full(self.transform.source_shape, self.fill_value, self.dtype)
        for bounds in self.boxes:
            window = clip_bounds_to_image(bounds, self.transform.source_shape)
            if window is not None:
                label_map[_to_slices(window)] = get_ignore_index(self.dtype)
        _fill_regions(label_map, self.regions)
        return self.transform(label_map)


def parse_image_size(height: Any, width: Any) -> Size | None:
    """Convert the numbers or strings of a file to (height, width).

    Returns None if either is missing or not positive: some tools omit the size or write 0.
    """
    size = (_parse_dimension(height), _parse_dimension(width))
    return size if min(size) > 0 else None


def sort_by_z_order(shapes: Iterable[LabeledShape]) -> list[LabeledShape]:
    """Sort shapes from bottom to top: by increasing `z_order`, then by decreasing area."""
    return sorted(shapes, key=lambda shape: (shape.z_order, -shape.region.area))


def _parse_dimension(value: Any) -> int:
    """Convert a number or numeric string to an integer; None and blank strings give 0."""
    text = str(value or "").strip()
    return int(float(text)) if text else 0


def _fill_regions(label_map: Mask, regions: Iterable[tuple[Region, int]]) -> None:
    """Write each (region, value) pair into the (H, W) `label_map` in place; later regions overwrite earlier ones."""
    height, width = label_map.shape
    for region, value in regions:
        window = clip_bounds_to_image(region.bounds, (height, width))
        if window is not None:
            np.copyto(label_map[_to_slices(window)], label_map.dtype.type(value), where=region.rasterize(window))


def _find_occlusion_candidates(shapes: Sequence[LabeledShape], class_indices: Sequence[int]) -> Sequence[LabeledShape]:
    """Return the shapes that may be fully occluded, judged by bounding boxes and areas alone.

    `shapes` is sorted from bottom to top. A shape is a candidate if the overlapping shapes of other classes above it
    have enough area, and together reach all four sides of its bounds. Most images have no candidate, and so need no
    rasterization.
    """
    if len(shapes) > _MAX_PAIRWISE_SHAPES:
        return shapes
    bounds = np.array([shape.region.bounds for shape in shapes], np.float64)
    areas = np.array([shape.region.area for shape in shapes])
    top_lefts, bottom_rights = bounds[:, :2], bounds[:, 2:]

    # In the pairwise arrays, axis 0 is the lower shape and axis 1 is its possible occluder.
    overlap_sizes = np.minimum(bottom_rights[:, None], bottom_rights) - np.maximum(top_lefts[:, None], top_lefts)
    is_occluder = np.triu((overlap_sizes > 0).all(axis=2) & np.not_equal.outer(class_indices, class_indices))
    max_occluded_areas = (np.minimum(overlap_sizes.prod(axis=2), areas) * is_occluder).sum(axis=1)
    has_enough_area = max_occluded_areas >= _MIN_OCCLUDED_AREA_FRACTION * areas

    reaches_top_left = is_occluder[..., None] & (top_lefts <= top_lefts[:, None] + _OCCLUSION_TOLERANCE_PIXELS)
    reaches_bottom_right = is_occluder[..., None] & (
        bottom_rights >= bottom_rights[:, None] - _OCCLUSION_TOLERANCE_PIXELS
    )
    reaches_all_sides = np.all(reaches_top_left.any(axis=1) & reaches_bottom_right.any(axis=1), axis=1)
    return list(compress(shapes, has_enough_area & reaches_all_sides))


def _to_slices(window: PixelBounds) -> tuple[slice, slice]:
    left, top, right, bottom = window
    return slice(top, bottom), slice(left, right)
