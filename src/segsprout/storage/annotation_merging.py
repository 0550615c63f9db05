"""Label precedence, and the translation of class ids between sources by class name.

An image can have annotations from three sources. From the lowest precedence to the highest:

1. The input labels that the user passed, with their class table, except for the classes that the studio removed.
2. The studio's annotations, with the studio's class table.
3. An edited file in `masks/`, with a run's class table: the input classes, then those that only the studio has.

Runs, `suggest` and the studio all combine them with `AnnotationMerger`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from segsprout.core.annotations import ImageAnnotations, load_and_overlay_label_maps
from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_count
from segsprout.formats.class_names import format_truncated_list, make_name_key
from segsprout.imaging.sources import ImageSource
from segsprout.storage.annotation_store import AnnotationStore, convert_bit_depth
from segsprout.storage.output_directory import OutputDirectory
from segsprout.storage.removed_classes import RemovedClasses


class AnnotationMerger:
    """Combines an image's annotations from the three sources, in the ids of `target_classes`.

    `target_classes` must contain every retained input class and every studio class. It defaults to `run_classes`, the
    table of the files in `masks/`. The studio passes its own table, whose order can differ.

    Attributes:
        retained_input_classes: The input classes that are not in `removed_classes`.
        input_target_ids: The id in `target_classes` of each input class, or None if its labels are left out.
    """

    def __init__(
        self,
        input_classes: ClassTable,
        studio_classes: ClassTable,
        target_classes: ClassTable | None = None,
        removed_classes: RemovedClasses | None = None,
    ) -> None:
        merge_names = _match_removed_classes(input_classes, removed_classes or {})
        self.retained_input_classes = exclude_removed_classes(input_classes, merge_names)
        self.run_classes = merge_class_tables(self.retained_input_classes, studio_classes)
        if target_classes is None:
            target_classes = self.run_classes
        input_ids = _map_names_to_ids(self.retained_input_classes, target_classes)
        studio_ids = _map_names_to_ids(studio_classes, target_classes)
        input_ids.update({name: None if target is None else studio_ids[target] for name, target in merge_names.items()})
        self.input_target_ids = [input_ids[name] for name in input_classes.names]
        self._remap_input = _make_remapper(input_classes, target_classes, self.input_target_ids)
        self._remap_studio = make_class_remapper(studio_classes, target_classes)
        self._run_lookup_table = _make_lookup_table(
            self.run_classes, target_classes, match_class_ids(self.run_classes, target_classes)
        )

    def merge_annotations(
        self,
        input_annotations: ImageAnnotations,
        studio_annotations: ImageAnnotations,
        edited_mask: Callable[[], Mask] | None = None,
    ) -> ImageAnnotations:
        """Apply label precedence to one image. Each argument has its source's class ids. No pixels are decoded.

        The studio's mask and tags replace the input's, and its scribbles are overlaid on the input's. An edited mask
        replaces every mask and scribble. Boxes come from the input only.
        """
        lower = self._remap_input(input_annotations)
        upper = self._remap_studio(studio_annotations)
        tags = lower.tags if upper.tags is None else upper.tags
        if edited_mask is not None:
            return ImageAnnotations(mask=self.remap_edited_mask(edited_mask), boxes=lower.boxes, tags=tags)
        scribbles = upper.scribbles or lower.scribbles
        if upper.scribbles is not None and lower.scribbles is not None:
            scribbles = partial(load_and_overlay_label_maps, upper.scribbles, lower.scribbles)
        return ImageAnnotations(mask=upper.mask or lower.mask, scribbles=scribbles, boxes=lower.boxes, tags=tags)

    def remap_edited_mask(self, edited_mask: Callable[[], Mask]) -> Callable[[], Mask]:
        """Wrap a result of `open_edited_mask`, so that it loads the target's class ids instead of the run's."""
        # The studio may have added classes, and so changed the bit depth, since the file was opened.
        load_run_ids = partial(_load_at_bit_depth, edited_mask, self.run_classes)
        if self._run_lookup_table is None:
            return load_run_ids
        return partial(_load_remapped, self._run_lookup_table, load_run_ids)


def merge_class_tables(first: ClassTable, second: ClassTable) -> ClassTable:
    """Return the classes of `first`, followed by those that only `second` has."""
    return ClassTable((*first.names, *_find_unmatched_names(second, first)))


def exclude_removed_classes(input_classes: ClassTable, removed_classes: RemovedClasses) -> ClassTable:
    """Return the classes of `input_classes` that the studio has not removed."""
    merge_names = _match_removed_classes(input_classes, removed_classes)
    return ClassTable(tuple(name for name in input_classes.names if name not in merge_names))


def make_class_remapper(source: ClassTable, target: ClassTable) -> Callable[[ImageAnnotations], ImageAnnotations]:
    """Return a function that translates annotations from the ids of `source` to those of `target`.

    `target` must contain every class of `source`. Label maps are translated when they are loaded.
    """
    return _make_remapper(source, target, match_class_ids(source, target))


def record_shared_classes(input_classes: ClassTable, store: AnnotationStore, output: OutputDirectory) -> None:
    """Store which classes the input labels and the studio have in common, for `check_renamed_classes`."""
    input_classes = exclude_removed_classes(input_classes, store.removed_classes)
    if input_classes:
        shared_names = set(input_classes.names) - set(_find_unmatched_names(input_classes, store.classes))
        output.manifest.set_shared_class_keys(map(make_name_key, shared_names))


def check_renamed_classes(input_classes: ClassTable, store: AnnotationStore, output: OutputDirectory) -> None:
    """Raise `SegsproutError` if a shared class seems to have been renamed in only the input labels or the studio.

    Merging by name would split such a class in two. The evidence is that each side has a class that the other lacks,
    and that one of those used to be shared.
    """
    input_classes = exclude_removed_classes(input_classes, store.removed_classes)
    studio_only = _find_unmatched_names(store.classes, input_classes)
    input_only = _find_unmatched_names(input_classes, store.classes)
    if not studio_only or not input_only:
        return
    shared_keys = output.manifest.get_shared_class_keys()
    studio_previously_shared = [name for name in studio_only if make_name_key(name) in shared_keys]
    input_previously_shared = [name for name in input_only if make_name_key(name) in shared_keys]
    if studio_previously_shared or input_previously_shared:
        studio_names = format_truncated_list(studio_previously_shared or studio_only)
        input_names = format_truncated_list(input_previously_shared or input_only)
        raise SegsproutError(
            f"A class seems to have been renamed: only the studio has {studio_names}, and only the input labels have "
            f"{input_names}. If so, use the input labels' name in classes.txt and any tags.csv in {store.directory}. "
            "If not, add the input labels' classes at the end of that classes.txt."
        )


def describe_missing_images(store: AnnotationStore, images: Iterable[ImageSource]) -> list[str]:
    """Return one warning if the studio has annotations for images that are not in `images`, and else none."""
    missing_names = sorted(store.records.keys() - {image.name for image in images})
    if not missing_names:
        return []
    missing_count = format_count(len(missing_names), "missing image")
    return [f"{store.directory} has labels for {missing_count}, such as {missing_names[0]}."]


def match_class_ids(source: ClassTable, target: ClassTable) -> list[int | None]:
    """Return the id in `target` of each class in `source`, or None for a class that `target` lacks.

    A class matches its exact name, or else another spelling (the same `make_name_key`) that no other class matches.
    """
    ids_by_name = {name: class_id for class_id, name in enumerate(target.names)}
    unmatched_names = sorted(ids_by_name.keys() - set(source.names))
    unmatched_ids_by_key = {make_name_key(name): ids_by_name[name] for name in unmatched_names}
    class_ids: list[int | None] = []
    for name in source.names:
        if name in ids_by_name:
            class_ids.append(ids_by_name[name])
        else:
            class_ids.append(unmatched_ids_by_key.pop(make_name_key(name), None))
    return class_ids


def _find_unmatched_names(source: ClassTable, target: ClassTable) -> list[str]:
    """Return the names in `source` that match no class in `target`."""
    class_ids = match_class_ids(source, target)
    return [name for name, class_id in zip(source.names, class_ids, strict=True) if class_id is None]


def _map_names_to_ids(source: ClassTable, target: ClassTable) -> dict[str, int | None]:
    return dict(zip(source.names, match_class_ids(source, target), strict=True))


def _match_removed_classes(input_classes: ClassTable, removed_classes: RemovedClasses) -> RemovedClasses:
    """Return the entries of `removed_classes` that match an input class, by its spelling in `input_classes`."""
    input_ids = _map_names_to_ids(ClassTable(tuple(removed_classes)), input_classes)
    return {
        input_classes.names[class_id]: removed_classes[name]
        for name, class_id in input_ids.items()
        if class_id is not None
    }


def _make_remapper(
    source: ClassTable, target: ClassTable, target_ids: list[int | None]
) -> Callable[[ImageAnnotations], ImageAnnotations]:
    """Return a function that gives each class of `source` its id in `target_ids`, and drops those with None."""
    lookup_table = _make_lookup_table(source, target, target_ids)
    if lookup_table is None:
        return lambda annotations: annotations
    # A box marks an object, so one whose class was merged into the background is dropped.
    box_ids = [
        None if target_id == target.background_id and source_id != source.background_id else target_id
        for source_id, target_id in enumerate(target_ids)
    ]
    return partial(_remap_annotations, lookup_table, target_ids, box_ids)


def _make_lookup_table(source: ClassTable, target: ClassTable, target_ids: list[int | None]) -> Array | None:
    """Return a 1-D array of `target.dtype` that maps every `source` value to `target`, or None if no value changes."""
    if target_ids == list(range(len(source))) and source.dtype == target.dtype:
        return None
    lookup_table = np.full(source.ignore_index + 1, target.ignore_index, target.dtype)
    lookup_table[: len(source)] = [target.ignore_index if index is None else index for index in target_ids]
    return lookup_table


def _remap_annotations(
    lookup_table: Array, tag_ids: list[int | None], box_ids: list[int | None], annotations: ImageAnnotations
) -> ImageAnnotations:
    def wrap_loader(load: Callable[[], Mask] | None) -> Callable[[], Mask] | None:
        return None if load is None else partial(_load_remapped, lookup_table, load)

    tags = annotations.tags
    if tags:
        # An image that loses all its tags is untagged, since an empty set would state that it has no class.
        tags = frozenset(class_id for tag in tags if (class_id := tag_ids[tag]) is not None) or None
    return ImageAnnotations(
        mask=wrap_loader(annotations.mask),
        scribbles=wrap_loader(annotations.scribbles),
        boxes=tuple(
            replace(box, class_id=class_id)
            for box in annotations.boxes
            if (class_id := box_ids[box.class_id]) is not None
        ),
        tags=tags,
    )


def _load_remapped(lookup_table: Array, load: Callable[[], Mask]) -> Mask:
    return np.asarray(lookup_table[load()])


def _load_at_bit_depth(load: Callable[[], Mask], classes: ClassTable) -> Mask:
    return convert_bit_depth(load(), classes)
