"""Validating and loading the files in `masks/` that a user edited, which count as annotations."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from segsprout.core.annotations import find_class_ids
from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable, get_ignore_index
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_image_size
from segsprout.imaging.sources import ImageSource
from segsprout.storage.annotation_store import convert_bit_depth
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.manifest import Manifest
from segsprout.storage.mask_png import decode_mask_png, is_label_map
from segsprout.storage.mask_store import scan_masks
from segsprout.storage.output_directory import OutputDirectory

_HINT = "Correct it, or move it away to have it predicted again."


def open_edited_mask(
    output: OutputDirectory,
    identity_checker: ImageIdentityChecker,
    mask_path: str,
    image: ImageSource,
    classes: ClassTable,
) -> Callable[[], Mask]:
    """Validate the edited file at `mask_path`, relative to `masks/`, and return a picklable function that loads it.

    The function returns (H, W) ids of `classes`, with that table's dtype and ignore index. Raises `SegsproutError`
    immediately if the file does not match `image` or `classes`.
    """
    path = output.masks_directory / mask_path
    label_map, _ = decode_mask_png(path)
    _validate_format(path, label_map, image.shape)
    _validate_class_ids(path, label_map, output.manifest, classes)
    identity_checker.verify_and_record(image, path, path.read_bytes())
    return partial(_load_edited_mask, path, classes)


def check_edits_keep_meaning(output: OutputDirectory, classes: ClassTable) -> None:
    """Raise `SegsproutError` if a file that was edited since the last scan has an id that `classes` redefines."""
    if output.manifest.get_class_table() == classes:
        return
    for mask_path in sorted(scan_masks(output).edited.keys() - output.manifest.get_edited_paths()):
        path = output.masks_directory / mask_path
        label_map, _ = decode_mask_png(path)
        if is_label_map(label_map):
            _check_class_meanings(path, find_class_ids(label_map), output.manifest, classes)


def _load_edited_mask(path: Path, classes: ClassTable) -> Mask:
    label_map, _ = decode_mask_png(path)
    # The decoded array can be read-only or strided, and callers expect neither.
    return np.array(convert_bit_depth(label_map, classes))


def _validate_format(path: Path, label_map: Mask, image_shape: tuple[int, int]) -> None:
    """Raise `SegsproutError` unless the file holds one class id for each pixel of its image."""
    if not is_label_map(label_map):
        raise SegsproutError(f"{path} was edited, and now holds colours instead of class ids. {_HINT}")
    if label_map.shape != image_shape:
        raise SegsproutError(
            f"{path} was edited, and is {format_image_size(label_map.shape)} while its image is "
            f"{format_image_size(image_shape)}. {_HINT}"
        )


def _validate_class_ids(path: Path, label_map: Mask, manifest: Manifest, classes: ClassTable) -> None:
    """Raise `SegsproutError` if an id is not in `classes`, or meant another class in the last run."""
    class_ids = [class_id for class_id in find_class_ids(label_map) if class_id != get_ignore_index(label_map.dtype)]
    _check_class_meanings(path, class_ids, manifest, classes)
    for class_id in class_ids:
        if class_id >= len(classes):
            raise SegsproutError(
                f"{path} was edited, and holds the value {class_id}, which is not a class id. "
                f"Name that class with --classes, or paint with a hard brush. {_HINT}"
            )


def _check_class_meanings(path: Path, class_ids: Iterable[int], manifest: Manifest, classes: ClassTable) -> None:
    """Raise `SegsproutError` if one of `class_ids` is another class in `classes` than in the manifest's class table.

    A class that has only been renamed passes: neither its old name nor its new one occurs in the other table, and the
    studio has removed no class up to its id.
    """
    previous_classes = manifest.get_class_table()
    first_removed_id = manifest.get_first_removed_class_id()
    for class_id in class_ids:
        if class_id >= len(previous_classes):
            continue
        previous_name = previous_classes.names[class_id]
        current_name = classes.names[class_id] if class_id < len(classes) else None
        if previous_name == current_name:
            continue
        problem = f"{path} was edited while {previous_name!r} had id {class_id}"
        if first_removed_id is not None and class_id >= first_removed_id:
            raise SegsproutError(
                f"{problem}, and a class was removed in the studio since that run. Move the file away, run again to "
                "get masks with the new ids, and edit the new file."
            )
        if current_name is not None and (previous_name in classes.names or current_name in previous_classes.names):
            raise SegsproutError(
                f"{problem}, which the labels now give to {current_name!r}. Keep the old ids with --classes: a copy of "
                "classes.txt, with any new classes at its end."
            )
