"""The translation of the studio's annotation records to another class table, so that no label changes its meaning."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.storage.annotation_store import AnnotationRecord, AnnotationStore, encode_accepted_mask, encode_label_png


@dataclass(frozen=True)
class ClassRemapping:
    """A change of the class table from `source` to `target`.

    Attributes:
        target_ids: The id in `target` of each class of `source`, or None if its labels are deleted.
        input_tagged_names: The images that have input tags. Only they keep an empty tag set, which overrides those.
    """

    source: ClassTable
    target: ClassTable
    target_ids: tuple[int | None, ...]
    input_tagged_names: Container[str] = ()

    @classmethod
    def from_removal(cls, source: ClassTable, class_id: int, merge_class_id: int | None) -> Self:
        """Remove `class_id`. Its labels go to `merge_class_id`, an id in `source`, or are deleted if that is None."""
        target_ids: list[int | None] = [*range(class_id), None, *range(class_id, len(source) - 1)]
        if merge_class_id is not None:
            target_ids[class_id] = target_ids[merge_class_id]
        target = ClassTable((*source.names[:class_id], *source.names[class_id + 1 :]))
        return cls(source, target, tuple(target_ids))

    def remap_record(self, store: AnnotationStore, image_name: str, record: AnnotationRecord) -> AnnotationRecord:
        """Translate `record`. A PNG whose values do not change keeps its bytes, and one that becomes empty is None."""
        scribbles, mask = store.decode_label_maps(image_name, record, self.source)
        record = replace(
            record,
            scribbles=self._remap_png(record.scribbles, scribbles, encode_label_png),
            mask=self._remap_png(record.mask, mask, encode_accepted_mask),
        )
        if not record.tags:
            return record
        tags = frozenset(class_id for tag in record.tags if (class_id := self.target_ids[tag]) is not None)
        return replace(record, tags=tags if tags or image_name in self.input_tagged_names else None)

    @cached_property
    def _lookup_table(self) -> Array:
        ignore_index = self.target.ignore_index
        lookup_table = np.full(self.source.ignore_index + 1, ignore_index, self.target.dtype)
        lookup_table[: len(self.source)] = [ignore_index if index is None else index for index in self.target_ids]
        return lookup_table

    def _remap_png(self, png: bytes | None, label_map: Mask | None, encode: Callable[[Mask], bytes]) -> bytes | None:
        if label_map is None:
            return None
        remapped = self._lookup_table[label_map]
        if remapped.dtype == label_map.dtype and np.array_equal(remapped, label_map):
            return png
        return None if remapped.min() == self.target.ignore_index else encode(remapped)
