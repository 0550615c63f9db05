"""Loading of all annotations of a dataset, from any number of sources in any supported format."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from segsprout.core.annotations import Box, DatasetAnnotations, ImageAnnotations, load_and_overlay_label_maps
from segsprout.core.arrays import Array, Mask
from segsprout.core.executor import Executor, ThreadExecutor
from segsprout.core.text import format_count
from segsprout.formats.class_lists import load_class_list
from segsprout.formats.class_merging import MergedClasses, merge_classes
from segsprout.formats.class_names import Label, format_truncated_list
from segsprout.formats.detection import read_source
from segsprout.formats.geometry.rasterization import MaskRasterizer
from segsprout.formats.image_matching import ImageMatcher
from segsprout.formats.maps.label_rasters import MosaicDecoder, RasterWindow, list_masked_images
from segsprout.formats.masks.decoding import MaskDecoder
from segsprout.formats.masks.mask_image import ValueMapping
from segsprout.formats.masks.value_mapping import assign_value_mappings
from segsprout.formats.source import AnnotationSource, LabelKind, LabelOptions, ReadContext
from segsprout.formats.text_decoding import collect_encoding_guesses
from segsprout.imaging.sources import ImageSource

LabelInput: TypeAlias = Path | Mapping[str, Any]
"""A file, a directory or a zip archive, or in-memory annotations by image name."""

_MAX_SAMPLE_COVERAGE = 0.5
"""Partial annotations of a mask source that cover a smaller fraction of their image are used as scribbles."""


@dataclass(frozen=True)
class ClassCount:
    """For one class, the number of images that contain it in each kind of annotation."""

    id: int
    name: str
    masks: int
    scribbles: int
    boxes: int
    tags: int

    @property
    def has_annotations(self) -> bool:
        return any((self.masks, self.scribbles, self.boxes, self.tags))


@dataclass(frozen=True)
class LoadedAnnotations:
    """The result of `load_annotations`.

    Attributes:
        annotations: The class table and the annotations of each image.
        notes: Messages that describe how each source was interpreted.
        warnings: Messages that describe what was skipped or guessed.
        counts: The statistics of each class, in id order.
        fill_class_id: The class of the pixels of a complete mask that no shape covers, or the ignore index.
    """

    annotations: DatasetAnnotations
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    counts: tuple[ClassCount, ...]
    fill_class_id: int


def load_annotations(
    images: Sequence[ImageSource],
    masks: Sequence[LabelInput] = (),
    scribbles: Sequence[LabelInput] = (),
    tags: Sequence[LabelInput] = (),
    classes: Path | Sequence[str] | None = None,
    *,
    boxes: Sequence[LabelInput] = (),
    options: LabelOptions | None = None,
    executor: Executor | None = None,
    unreadable_images: Container[str] = (),
) -> LoadedAnnotations:
    """Read all annotation inputs, match them to `images`, and merge their classes into one class table.

    Every file is validated here, so that decoding a mask, which happens on demand, does not fail later.

    Args:
        images: The images of the dataset.
        masks: Complete pixel annotations. A later input replaces an earlier one for the same image.
        scribbles: Partial pixel annotations. A later input is overlaid on an earlier one.
        tags: Image-level labels.
        classes: The complete class list, as a file or as names in id order. By default it is inferred.
        boxes: Bounding boxes.
        options: Overrides for ambiguous annotations.
        executor: Reads mask images in parallel, if it is a thread executor.
        unreadable_images: Names of images whose annotations are skipped.
    """
    inputs_by_kind: dict[LabelKind, Sequence[LabelInput]] = {
        "masks": masks,
        "scribbles": scribbles,
        "boxes": boxes,
        "tags": tags,
    }
    with _pause_garbage_collector(), collect_encoding_guesses() as encoding_guesses:
        context = ReadContext(
            image_matcher=ImageMatcher(images),
            class_list=None if classes is None else load_class_list(classes),
            options=options or LabelOptions(),
            executor=select_local_executor(executor),
            unreadable_images=unreadable_images,
        )
        sources = [
            read_source(kind, label_input, context) for kind, inputs in inputs_by_kind.items() for label_input in inputs
        ]
        assign_value_mappings(sources)
        merged_classes = merge_classes(sources, context)
        annotations, counts = build_annotations(sources, merged_classes)

    notes: list[str] = []
    warnings = encoding_guesses.format_warnings()
    for source in sources:
        notes += [summarize_source(source), *source.format_messages(warnings=False)]
        warnings += source.format_messages(warnings=True)
    unlabeled_names = [
        image.name for image in images if image.name not in annotations.images and image.name not in unreadable_images
    ]
    if unlabeled_names:
        notes.append(f"Images without labels: {len(unlabeled_names):,} ({format_truncated_list(unlabeled_names)}).")
    contradicted_tags = _find_contradicted_tags(annotations, counts)
    if contradicted_tags:
        warnings.append(
            f"No mask or scribble shows {format_truncated_list(contradicted_tags, 5)}, though images with a complete "
            "mask have these tags. If they are other names for classes in the masks, rename them; with --classes, "
            "unlisted tags are skipped."
        )
    return LoadedAnnotations(
        annotations=annotations,
        notes=tuple(notes),
        warnings=tuple(warnings),
        counts=counts,
        fill_class_id=merged_classes.fill_class_id,
    )


def select_local_executor(executor: Executor | None) -> Executor:
    """Return `executor` if it uses local threads, or else a serial one. A cluster may not have access to the files."""
    return executor if isinstance(executor, ThreadExecutor) else ThreadExecutor()


def summarize_source(source: AnnotationSource) -> str:
    """Format one line with the formats of `source` and its number of images for each kind of annotation."""
    shape_annotations = source.shape_annotations.values()
    rasterized_count = sum(annotation.shapes is not None for annotation in shape_annotations)
    image_counts = {
        "scribbles" if source.kind == "scribbles" else "masks": len(list_masked_images(source)) + rasterized_count,
        "boxes": sum(bool(annotation.boxes) for annotation in shape_annotations),
        "tags": len(source.tags),
    }
    contents = ", ".join(f"{kind} of {format_count(count, 'image')}" for kind, count in image_counts.items() if count)
    return f"{source.display_name}: read as {' and '.join(source.format_names)}; {contents or 'no labels'}."


def build_annotations(
    sources: Sequence[AnnotationSource], classes: MergedClasses
) -> tuple[DatasetAnnotations, tuple[ClassCount, ...]]:
    """Combine `sources`, replacing their labels with class ids. Returns the annotations and per-class image counts.

    A later mask replaces an earlier mask of the same image. Scribbles, boxes and tags accumulate.
    """
    builder = _AnnotationBuilder(classes)
    for source in sources:
        builder.add_source(source)
    return builder.build_annotations(), builder.count_classes()


class _LazyLabelMap(NamedTuple):
    """A picklable function that decodes a label map, and the class ids that are expected in its result."""

    load: Callable[[], Mask]
    class_ids: set[int]


class _AnnotationBuilder:
    """Accumulates the annotations of several sources by image name, with class ids in place of labels."""

    def __init__(self, classes: MergedClasses) -> None:
        self._classes = classes
        self._ignore_index = classes.table.ignore_index
        self._masks: dict[str, _LazyLabelMap] = {}
        self._scribbles: dict[str, _LazyLabelMap] = {}
        self._boxes: dict[str, list[Box]] = defaultdict(list)
        self._tags: dict[str, frozenset[int]] = {}
        self._get_class_id = cache(self._resolve_class_id)

    def add_source(self, source: AnnotationSource) -> None:
        """Add the mask images, shapes and tags of `source`."""
        self._add_mask_images(source)
        self._add_shapes(source)
        self._add_tags(source)

    def build_annotations(self) -> DatasetAnnotations:
        """Return the accumulated annotations, sorted by image name."""
        # Images with equal tags share one object, which saves memory on tables with millions of rows.
        make_tag_annotations = cache(lambda tags: ImageAnnotations(tags=tags))
        annotations = {name: make_tag_annotations(tags) for name, tags in self._tags.items()}
        for name in chain(self._masks, self._scribbles, self._boxes):
            annotations[name] = ImageAnnotations(
                mask=self._masks[name].load if name in self._masks else None,
                scribbles=self._scribbles[name].load if name in self._scribbles else None,
                boxes=tuple(self._boxes.get(name, ())),
                tags=self._tags.get(name),
            )
        return DatasetAnnotations(self._classes.table, {name: annotations[name] for name in sorted(annotations)})

    def count_classes(self) -> tuple[ClassCount, ...]:
        """Count, for each class, the images that contain it in each kind of annotation."""
        mask_counts = Counter(chain.from_iterable(mask.class_ids for mask in self._masks.values()))
        scribble_counts = Counter(chain.from_iterable(scribbles.class_ids for scribbles in self._scribbles.values()))
        box_counts = Counter(chain.from_iterable({box.class_id for box in boxes} for boxes in self._boxes.values()))
        tag_counts = Counter(chain.from_iterable(self._tags.values()))
        return tuple(
            ClassCount(
                id=class_id,
                name=name,
                masks=mask_counts[class_id],
                scribbles=scribble_counts[class_id],
                boxes=box_counts[class_id],
                tags=tag_counts[class_id],
            )
            for class_id, name in enumerate(self._classes.table.names)
        )

    def _resolve_class_id(self, label: Label) -> int:
        """Return the class id of `label`, or the ignore index if the class table does not contain it."""
        class_id = self._classes.get_class_id(label)
        return self._ignore_index if class_id is None else class_id

    def _add_mask_images(self, source: AnnotationSource) -> None:
        get_lookup_table = cache(self._build_lookup_table)
        parts_by_image: dict[str, list[tuple[RasterWindow, _LazyLabelMap]]] = defaultdict(list)
        for image_name, mask in source.masks.items():
            values, lookup_ids = get_lookup_table(mask.value_mapping)
            decoder = MaskDecoder(
                data=mask.data,
                page=mask.page,
                transform=mask.transform,
                by_color=mask.value_mapping.by_color,
                values=values,
                class_ids=lookup_ids,
                use_nearest=mask.uses_nearest_value,
            )
            label_map = _LazyLabelMap(decoder, set(map(self._get_class_id, mask.labels)))
            if isinstance(mask.data, RasterWindow):
                parts_by_image[mask.data.image_name].append((mask.data, label_map))
            else:
                self._add_label_map(source, image_name, label_map)
        for image_name, parts in parts_by_image.items():
            mosaic = MosaicDecoder([(window, part.load) for window, part in parts], self._classes.table.dtype)
            class_ids = {class_id for _, part in parts for class_id in part.class_ids}
            self._add_label_map(source, image_name, _LazyLabelMap(mosaic, class_ids))

    def _build_lookup_table(self, mapping: ValueMapping) -> tuple[Array, Array]:
        """Return the `values` and `class_ids` arrays of a `MaskDecoder` for `mapping`."""
        # The decoder needs at least one entry.
        values = sorted(mapping.labels) or [0]
        labels = [*map(mapping.labels.get, values), mapping.default_label]
        return np.array(values), np.array(list(map(self._get_class_id, labels)), self._classes.table.dtype)

    def _add_shapes(self, source: AnnotationSource) -> None:
        """Add the boxes of `source`, and a lazily rasterized label map for each image with other shapes."""
        for image_name, annotation in source.shape_annotations.items():
            for label, bounds in annotation.boxes:
                if label is not None:
                    box = Box(self._get_class_id(label), *annotation.transform.transform_box(bounds))
                    self._boxes[image_name].append(box)
            if annotation.shapes is None:
                continue
            for label in annotation.find_occluded_labels():
                source.add_warning("some shapes are completely covered by other shapes", f"{label} on {image_name}")
            is_complete = source.kind == "masks" and not (annotation.has_unknown_extent or annotation.is_partial)
            fill_value = self._classes.fill_class_id if is_complete else self._ignore_index
            regions = [(shape.region, self._get_class_id(shape.label)) for shape in annotation.shapes]
            class_ids = {class_id for _, class_id in regions}
            # The exact test rasterizes the shapes, so it runs only if the image would otherwise have a single class.
            is_sparse = annotation.estimate_coverage() < 1 and class_ids != {self._ignore_index}
            if is_sparse or (len(class_ids) == 1 and annotation.compute_uncovered_fraction()):
                class_ids.add(fill_value)
            rasterizer = MaskRasterizer(
                transform=annotation.transform,
                regions=regions,
                boxes=[bounds for _, bounds in annotation.boxes],
                fill_value=fill_value,
                dtype=self._classes.table.dtype,
            )
            # Sample polygons stay away from class boundaries, and leave most of their image to be predicted.
            is_sample = annotation.is_partial and annotation.estimate_coverage() < _MAX_SAMPLE_COVERAGE
            as_scribbles = is_sample and not source.context.is_scoring
            self._add_label_map(source, image_name, _LazyLabelMap(rasterizer, class_ids), as_scribbles)

    def _add_tags(self, source: AnnotationSource) -> None:
        get_class_ids = cache(lambda labels: frozenset(map(self._get_class_id, labels)) - {self._ignore_index})
        for image_name, labels in source.tags.items():
            class_ids = get_class_ids(labels)
            # An empty set would state that the image contains no class, which does not follow from unknown tags.
            if labels and not class_ids:
                continue
            existing_ids = self._tags.get(image_name)
            self._tags[image_name] = class_ids if existing_ids is None else class_ids | existing_ids

    def _add_label_map(
        self, source: AnnotationSource, image_name: str, label_map: _LazyLabelMap, as_scribbles: bool = False
    ) -> None:
        """Replace the mask of an image, or overlay its scribbles, depending on `as_scribbles` and `source.kind`."""
        if label_map.class_ids <= {self._ignore_index}:
            source.add_note("images in which no pixel has a class count as unlabelled", image_name)
        elif source.kind == "masks" and not as_scribbles:
            if image_name in self._masks:
                source.add_warning("its masks replace those of an earlier source", image_name)
            self._masks[image_name] = label_map
        elif image_name in self._scribbles:
            earlier = self._scribbles[image_name]
            load = partial(load_and_overlay_label_maps, label_map.load, earlier.load)
            self._scribbles[image_name] = _LazyLabelMap(load, label_map.class_ids | earlier.class_ids)
        else:
            self._scribbles[image_name] = label_map


def _find_contradicted_tags(annotations: DatasetAnnotations, counts: Sequence[ClassCount]) -> list[str]:
    """Return the classes that are tagged on an image with a complete mask, but occur in no pixel annotation.

    Such a tag is often a second spelling of a class, such as `cows` for `cow`.
    """
    tagged_ids: set[int] = set()
    for image_annotations in annotations.images.values():
        if image_annotations.mask and image_annotations.tags:
            tagged_ids |= image_annotations.tags
    return [count.name for count in counts if count.id in tagged_ids and not (count.masks or count.scribbles)]


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Disable the cyclic garbage collector, process-wide, for the duration of the block.

    A large annotation file becomes millions of long-lived objects without reference cycles, which the collector would
    traverse repeatedly. In `benchmarks.reading` that takes a quarter of the time for a tag table of 300,000 rows, and a
    tenth for a COCO file of 10,000 images. Peak memory is the same either way.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
