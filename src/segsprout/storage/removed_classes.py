"""The classes of the input labels that a user removed in the studio: `studio/removed-classes.json`.

The input files are never changed, so the removal is applied whenever they are read.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError

REMOVED_CLASSES_FILE = "removed-classes.json"

RemovedClasses: TypeAlias = Mapping[str, str | None]
"""By input class name: the studio class that its labels are merged into, or None if they are left out."""


def read_removed_classes(studio_directory: Path, studio_classes: ClassTable) -> RemovedClasses:
    """Return the content of the file, if any. Raises `SegsproutError` unless every target is in `studio_classes`."""
    path = studio_directory / REMOVED_CLASSES_FILE
    if not path.is_file():
        return {}
    hint = 'It should look like {"puppy": "dog", "glare": null}. Correct it, or delete it to restore those classes.'
    try:
        removed_classes = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SegsproutError(f"{path} is not valid JSON: {error}. {hint}") from error
    if not isinstance(removed_classes, dict):
        raise SegsproutError(f"{path} is not a JSON object. {hint}")
    for name, merge_name in removed_classes.items():
        if merge_name is not None and merge_name not in studio_classes.names:
            raise SegsproutError(
                f"{path} merges {name!r} into {merge_name!r}, which the studio's classes.txt lacks. {hint}"
            )
    return removed_classes
