"""In-memory undo and redo stacks, one pair per image."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from segsprout.storage.annotation_store import AnnotationRecord

MAX_UNDO_STEPS = 200
MAX_IMAGES = 100

RecordMigration = Callable[[str, AnnotationRecord], AnnotationRecord]
"""Translates the record of the named image to the next class table."""
RecordWriter = Callable[[AnnotationRecord], None]


class _Snapshot(NamedTuple):
    """A record, and the number of migrations that had been added when it was taken."""

    record: AnnotationRecord
    migration_count: int


@dataclass
class _Stacks:
    """Snapshots of one image's annotations. The last item of each stack is restored first."""

    undo: deque[_Snapshot] = field(default_factory=lambda: deque(maxlen=MAX_UNDO_STEPS))
    redo: deque[_Snapshot] = field(default_factory=deque)


class UndoHistory:
    """Keeps `MAX_UNDO_STEPS` snapshots for each of the `MAX_IMAGES` most recently used images. Not thread-safe."""

    def __init__(self) -> None:
        self._stacks: LRUCache[str, _Stacks] = LRUCache(MAX_IMAGES)
        self._migrations: list[RecordMigration] = []

    def count_steps(self, image_name: str) -> tuple[int, int]:
        """Return the number of edits that can be undone, and the number that can be redone."""
        stacks = self._stacks.get(image_name, _Stacks())
        return len(stacks.undo), len(stacks.redo)

    def record_edit(self, image_name: str, previous_record: AnnotationRecord) -> None:
        """Store the state before a new edit, and discard the image's redo steps."""
        stacks = self._stacks.setdefault(image_name, _Stacks())
        stacks.undo.append(_Snapshot(previous_record, len(self._migrations)))
        stacks.redo.clear()

    def add_migration(self, migration: RecordMigration) -> None:
        """Have `migration` applied to each existing snapshot when it is restored. Most snapshots never are."""
        self._migrations.append(migration)

    def undo_edit(self, image_name: str, current_record: AnnotationRecord, write_record: RecordWriter) -> bool:
        """Pass the state before the last edit to `write_record`, and return whether there was one."""
        stacks = self._stacks.get(image_name, _Stacks())
        return self._restore_snapshot(image_name, stacks.undo, stacks.redo, current_record, write_record)

    def redo_edit(self, image_name: str, current_record: AnnotationRecord, write_record: RecordWriter) -> bool:
        """Pass the state before the last undo to `write_record`, and return whether there was one."""
        stacks = self._stacks.get(image_name, _Stacks())
        return self._restore_snapshot(image_name, stacks.redo, stacks.undo, current_record, write_record)

    def clear_image(self, image_name: str) -> None:
        """Discard the undo and redo steps of one image."""
        self._stacks.pop(image_name, None)

    def _restore_snapshot(
        self,
        image_name: str,
        source: deque[_Snapshot],
        destination: deque[_Snapshot],
        current_record: AnnotationRecord,
        write_record: RecordWriter,
    ) -> bool:
        """Write and pop the top of `source`, and push `current_record` on `destination`. A failed write does neither.

        Steps that only concerned a class that has since been removed change nothing, and are skipped.
        """
        while source:
            record, migration_count = source[-1]
            for migrate in self._migrations[migration_count:]:
                record = migrate(image_name, record)
            if record != current_record:
                write_record(record)
                source.pop()
                destination.append(_Snapshot(current_record, len(self._migrations)))
                return True
            source.pop()
        return False
