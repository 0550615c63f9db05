"""Merging of the classes of all annotation sources into one class table, by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import TypeAlias

from segsprout.core.classes import BACKGROUND, ClassTable, is_background
from segsprout.core.errors import SegsproutError
from segsprout.formats.class_lists import make_class_table
from segsprout.formats.class_names import Label, format_truncated_list, is_number, make_name_key
from segsprout.formats.masks.binary_layers import has_unnamed_layers
from segsprout.formats.source import AnnotationSource, ReadContext

_LabelsBySource: TypeAlias = Mapping[AnnotationSource, set[Label]]
"""The labels that occur in the annotations of each source, in the order of the sources."""

_PLACEHOLDER_NAME_PATTERN = re.compile("[0-9]+|#[0-9a-f]{6}")
"""The name of a class that is known only by its id or its color."""
_MIN_BACKGROUND_FRACTION = 0.01
"""If shapes leave a smaller fraction of the pixels uncovered, they were meant to cover the whole image."""
_SPARSE_COVERAGE = 0.25
_COVERAGE_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class MergedClasses:
    """The class table of all sources.

    Attributes:
        table: The class names in id order.
        fill_class_id: The class of the pixels of a complete mask that no shape covers, or the ignore index.
    """

    table: ClassTable
    fill_class_id: int

    def get_class_id(self, label: Label) -> int | None:
        """Return the class id of `label`: the ignore index for None, and None for a class that is not in the table.

        A string is looked up as a name, then as a name key, then as the background, and finally as a numeric id.
        """
        if label is None:
            return self.table.ignore_index
        if isinstance(label, str):
            class_id = self._ids_by_name.get(label, self._ids_by_name.get(make_name_key(label)))
            if class_id is not None:
                return class_id
            if is_background(label) and self.fill_class_id != self.table.ignore_index:
                return self.fill_class_id
            if not is_number(label):
                return None
        return int(label) if 0 <= int(label) < len(self.table) else None

    @cached_property
    def _ids_by_name(self) -> dict[str, int]:
        """Class ids by exact name and by name key. If several names have the same key, it maps to the lowest id."""
        entries = list(enumerate(self.table.names))
        ids_by_key = {make_name_key(name): class_id for class_id, name in reversed(entries)}
        return ids_by_key | {name: class_id for class_id, name in entries}


def merge_classes(sources: Sequence[AnnotationSource], context: ReadContext) -> MergedClasses:
    """Determine the class table and the fill class, and check that the table contains the labels of all sources.

    The table is the user's class list if there is one, and is otherwise inferred from `sources`, whose mask images
    must already have their value mappings. Notes and warnings are added to the sources.
    """
    labels_by_source = {source: _collect_labels(source) for source in sources}
    listed_keys = set(context.class_names_by_key)
    if not listed_keys:
        listed_keys = {make_name_key(name) for source in sources for name in source.declared_class_names}
    needs_background = BACKGROUND not in listed_keys and any(map(_has_uncovered_pixels, sources))
    table = context.class_list.table if context.class_list else _infer_class_table(labels_by_source, needs_background)

    fill_class_id = _make_merged_classes(table).get_class_id(BACKGROUND)
    if (
        fill_class_id is None
        and context.class_list
        and _can_fill_with_class_0(table, labels_by_source, needs_background)
    ):
        fill_class_id = 0
        sources[0].add_note(
            f"no class is called background, so pixels outside all shapes get the first class, {table.names[0]}"
        )
    if context.is_scoring:
        table = _append_unknown_classes(_make_merged_classes(table, fill_class_id), labels_by_source)
    classes = _make_merged_classes(table, fill_class_id)

    for source, labels in labels_by_source.items():
        _validate_labels(source, labels, classes)
        has_complete_shapes = not all(annotation.is_partial for annotation in source.shape_annotations.values())
        if fill_class_id is None and source.kind == "masks" and has_complete_shapes:
            add_message = source.add_warning if needs_background else source.add_note
            add_message("no class is called background, so pixels outside all shapes count as unlabelled")
    return classes


def _make_merged_classes(table: ClassTable, fill_class_id: int | None = None) -> MergedClasses:
    return MergedClasses(table, table.ignore_index if fill_class_id is None else fill_class_id)


def _collect_labels(source: AnnotationSource) -> set[Label]:
    """Return the labels that occur in the tags, masks, shapes and boxes of `source`, except None."""
    labels: set[Label] = set()
    for tags in set(source.tags.values()):
        labels.update(tags)
    for mask in source.masks.values():
        labels.update(mask.labels)
    for annotation in source.shape_annotations.values():
        labels.update(annotation.labels)
        labels.update(label for label, _ in annotation.boxes)
    return labels - {None}


def _has_uncovered_pixels(source: AnnotationSource) -> bool:
    """Return whether the shapes of a mask source leave at least `_MIN_BACKGROUND_FRACTION` of the pixels uncovered."""
    annotations = [
        annotation
        for annotation in source.shape_annotations.values()
        if annotation.shapes is not None and not annotation.is_partial
    ]
    if source.kind != "masks" or not annotations:
        return False
    # Fast path without rasterization: every sparse image is more than half uncovered.
    sparse_count = sum(annotation.estimate_coverage() < _SPARSE_COVERAGE for annotation in annotations)
    if sparse_count > _MIN_BACKGROUND_FRACTION * 2 * len(annotations):
        return True
    sample = annotations[:: len(annotations) // _COVERAGE_SAMPLE_SIZE + 1]
    uncovered_sum = sum(annotation.compute_uncovered_fraction() for annotation in sample)
    return uncovered_sum >= _MIN_BACKGROUND_FRACTION * len(sample)


def _can_fill_with_class_0(table: ClassTable, labels_by_source: _LabelsBySource, needs_background: bool) -> bool:
    """Return whether class 0 serves as the background in a class list that has no class with that name.

    It does if the annotations imply or mention a background, and no source with shapes uses or declares class 0.
    """
    all_labels: set[Label] = set()
    shape_labels: set[Label] = set()
    for source, labels in labels_by_source.items():
        all_labels.update(source.declared_class_names, labels)
        if source.shape_annotations:
            shape_labels.update(source.declared_class_names, labels)
    if not needs_background and BACKGROUND not in all_labels:
        return False
    classes = _make_merged_classes(table)
    return all(classes.get_class_id(label) != 0 for label in shape_labels)


def _append_unknown_classes(classes: MergedClasses, labels_by_source: _LabelsBySource) -> ClassTable:
    """Extend the table with the labels that it does not contain: first the ids, and then the names."""
    unknown_labels = {
        label for labels in labels_by_source.values() for label in labels if classes.get_class_id(label) is None
    }
    max_id = max((label for label in unknown_labels if isinstance(label, int)), default=-1)
    new_ids = range(len(classes.table), max_id + 1)
    return ClassTable((*classes.table.names, *map(str, new_ids), *_sort_class_names(unknown_labels)))


def _infer_class_table(labels_by_source: _LabelsBySource, needs_background: bool) -> ClassTable:
    """Build a class table from the annotations: classes with fixed ids keep them, and named classes follow."""
    sources = list(labels_by_source)
    used_ids = {label for labels in labels_by_source.values() for label in labels if isinstance(label, int)}
    fixed_names = {class_id: str(class_id) for class_id in used_ids} | _name_fixed_ids(labels_by_source, used_ids)
    table_names = list(make_class_table(fixed_names).names)
    fixed_count = len(table_names)

    names = [name for source, labels in labels_by_source.items() for name in _list_class_names(source, labels)]
    # Tags and boxes need a class for the rest of the image. Masks of class ids already cover all pixels.
    has_id_masks = bool(used_ids) and any(source.masks for source in sources)
    if any(map(_has_weak_labels, sources)) and not has_id_masks:
        needs_background = True
    if needs_background and not any(map(is_background, names)):
        names.insert(0, BACKGROUND)
    # The background comes first, unless a file declares its position.
    if not any(is_background(name) for source in sources for name in source.declared_class_names):
        names.sort(key=lambda name: not is_background(name))

    seen_keys = set(map(make_name_key, table_names))
    for name in names:
        key = make_name_key(name)
        is_existing_id = bool(used_ids) and is_number(name) and int(name) < fixed_count
        if key not in seen_keys and not is_existing_id:
            seen_keys.add(key)
            table_names.append(name)
    if not table_names:
        raise SegsproutError("The labels contain no class: every pixel is unlabelled. Check --void and --blank.")
    # Replace labelme's `_background_`, but keep other spellings such as `Background`.
    return ClassTable(tuple(BACKGROUND if is_background(name) and "_" in name else name for name in table_names))


def _name_fixed_ids(labels_by_source: _LabelsBySource, used_ids: set[int]) -> dict[int, str]:
    """Return the names of the classes whose ids are fixed, by a source's class list or by binary masks.

    Raises SegsproutError if some classes are only numbers or colors while others have names, because nothing indicates
    which of them are the same class.
    """
    sources = list(labels_by_source)
    foreground_names = _collect_foreground_names(labels_by_source)
    if any(map(_is_binary, sources)) and used_ids <= {0, 1} and len(foreground_names) <= 1:
        names_by_id = {0: BACKGROUND, 1: foreground_names[0] if foreground_names else "object"}
    else:
        names_by_id = next((source.class_names_by_id for source in sources if source.class_names_by_id), {})
    for source, labels in labels_by_source.items():
        has_unnamed_ids = any(isinstance(label, int) and label not in names_by_id for label in labels)
        has_unnamed_colors = _has_unnamed_colors(source)
        if foreground_names and (has_unnamed_ids or has_unnamed_colors):
            raise source.make_error(
                f"its classes are only {'colours' if has_unnamed_colors else 'numbers'}, so they cannot be "
                f"merged with {format_truncated_list(foreground_names)}. Name all classes with --classes."
            )
    return names_by_id


def _collect_foreground_names(labels_by_source: _LabelsBySource) -> list[str]:
    """Return the distinct class names of all sources, except the background and placeholder names."""
    names_by_key = {}
    for source, labels in labels_by_source.items():
        if not _has_unnamed_colors(source):
            for name in _list_class_names(source, labels):
                names_by_key[make_name_key(name)] = name
    names_by_key.pop(BACKGROUND, None)
    return [name for name in names_by_key.values() if not _PLACEHOLDER_NAME_PATTERN.fullmatch(name)]


def _is_binary(source: AnnotationSource) -> bool:
    """Return whether the masks of `source` distinguish only one unnamed object class from the background."""
    return any(mask.value_mapping.is_binary for mask in source.masks.values()) or has_unnamed_layers(source)


def _has_unnamed_colors(source: AnnotationSource) -> bool:
    return any(mask.value_mapping.has_unnamed_classes for mask in source.masks.values())


def _has_weak_labels(source: AnnotationSource) -> bool:
    return bool(source.tags) or any(annotation.boxes for annotation in source.shape_annotations.values())


def _list_class_names(source: AnnotationSource, labels: set[Label]) -> list[str]:
    """Return the names that `source` declares, followed by the sorted names in `labels`. Names may repeat."""
    return [*source.declared_class_names, *_sort_class_names(labels)]


def _sort_class_names(labels: Iterable[Label]) -> list[str]:
    """Sort the string labels: the background, then text in case-insensitive order, then numbers in numeric order."""

    def make_sort_key(name: str) -> tuple[bool, int, str, str]:
        number = int(name) if is_number(name) else -1
        # swapcase() puts `cat` before `Cat`.
        return not is_background(name), number, name.casefold(), name.swapcase()

    return sorted((label for label in labels if isinstance(label, str)), key=make_sort_key)


def _validate_labels(source: AnnotationSource, labels: set[Label], classes: MergedClasses) -> None:
    """Report the labels of `source` that are not in the class table.

    Unknown tags are skipped, unless all tags are unknown. Any other unknown label is an error, because skipping it
    would discard manual annotation work.
    """
    unknown_names = sorted(str(label) for label in labels if classes.get_class_id(label) is None)
    if source.kind == "tags":
        unknown_names = [name for name in unknown_names if not is_background(name)]
    if not unknown_names:
        return
    if source.kind == "tags" and len(unknown_names) < len(labels):
        # Image keywords are expected to include words that are not classes.
        add_message = source.add_note if "keywords" in source.format_names else source.add_warning
        add_message("skipped tags that are not in the class list", *unknown_names)
        return
    similar_names = get_close_matches(unknown_names[0], classes.table.names, 1)
    if similar_names:
        hint = f"Is {similar_names[0]!r} meant?"
    else:
        hint = f"It contains {format_truncated_list(classes.table.names, 5)}."
    raise source.make_error(
        f"the class list lacks {format_truncated_list(map(repr, unknown_names), 5)}. {hint} "
        "Correct the name, or add it to the list."
    )
