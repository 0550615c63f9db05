"""Adding, renaming, recoloring, removing and merging the classes of the studio's class table."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.formats import write_classes
from segsprout.formats.class_names import make_name_key
from segsprout.storage.annotation_merging import match_class_ids
from segsprout.storage.class_colors import is_hex_color
from segsprout.storage.output_directory import CLASSES_FILE, MASKS_DIRECTORY, OutputDirectory
from segsprout.studio.class_remapping import ClassRemapping
from segsprout.studio.errors import ConflictError, InvalidRequestError
from segsprout.studio.session import Session

MAX_CLASS_NAME_LENGTH = 100


def add_class(session: Session, name: str) -> int:
    """Append a class to the table, and return its id."""
    with session.lock:
        names = session.classes.names
        session.write_classes(ClassTable((*names, _validate_name(name, other_names=names))))
        return len(names)


def rename_class(session: Session, class_id: int, expected_name: str, new_name: str) -> None:
    """Rename a class. Raises `ConflictError` if its current name is not `expected_name`."""
    with session.lock:
        _check_name(session, class_id, expected_name)
        if class_id in find_input_classes(session):
            raise SegsproutError(
                f"{expected_name!r} comes from the files that the studio was started with. Change it there, or merge "
                "it into a new class."
            )
        names_before = session.classes.names[:class_id]
        names_after = session.classes.names[class_id + 1 :]
        new_name = _validate_name(new_name, other_names=(*names_before, *names_after))
        colors = {
            new_name if name == expected_name else name: color for name, color in session.store.chosen_colors.items()
        }
        removed_classes = _redirect_names(session.store.removed_classes, expected_name, new_name)
        session.write_classes(ClassTable((*names_before, new_name, *names_after)), colors, removed_classes)
        _record_successor(session, expected_name, new_name)


def set_class_color(session: Session, class_id: int, expected_name: str, color: str) -> None:
    """Store a `#rrggbb` color for a class, which may also come from the input labels."""
    if not is_hex_color(color):
        raise InvalidRequestError(f"The colour {color!r} is not of the form #rrggbb.")
    with session.lock:
        _check_name(session, class_id, expected_name)
        session.write_classes(session.classes, {**session.store.chosen_colors, expected_name: color.lower()})


def list_images_with_class(session: Session, class_id: int) -> list[str]:
    """Return the sorted names of the images that have `class_id` in a record of the studio or in an edited mask."""
    with session.lock:
        session.validate_class_id(class_id)
        session.reload_records()
        image_names = set()
        for name, record in session.store.records.items():
            label_maps = session.store.decode_label_maps(name, record, session.classes)
            has_pixels = any(label_map is not None and (label_map == class_id).any() for label_map in label_maps)
            if has_pixels or class_id in (record.tags or ()):
                image_names.add(name)
        for name in session.edited_masks.loaders:
            if (session.load_edited_mask(name) == class_id).any():
                image_names.add(name)
        return sorted(image_names)


def is_used_in_input_labels(session: Session, class_id: int) -> bool:
    """Return whether the input label files have a label of `class_id`, or of a class that was merged into it."""
    with session.lock:
        dataset = session.dataset
        input_ids = [count.id for count in dataset.counts if count.has_annotations]
        if dataset.implicit_class_id is not None:
            input_ids.append(dataset.implicit_class_id)
        return any(session.input_target_ids[input_id] == class_id for input_id in input_ids)


def remove_class(
    session: Session, class_id: int, expected_name: str, *, merge_name: str | None = None, delete_labels: bool = False
) -> Path | None:
    """Remove a class, and lower the later ids by one in every label and undo step.

    Its labels go to the class `merge_name`. Without one, a class that is in use needs `delete_labels`. Returns the
    directory with the earlier version of the labels that had the class, or None if no backup was necessary.

    The input label files are not changed. The removal of one of their classes is applied whenever they are read.
    """
    with session.lock, session.lock_output() as output:
        _check_name(session, class_id, expected_name)
        input_name = find_input_classes(session).get(class_id)
        if input_name is not None and output.is_class_list_input(session.dataset.label_paths):
            raise SegsproutError(
                f"{output.path / CLASSES_FILE} would have to change with the ids in masks/, and it is an input. "
                "Start the studio with a copy of it as --classes."
            )
        if session.edited_masks.error_message:
            raise SegsproutError(session.edited_masks.error_message)
        if merge_name is not None and (merge_name == expected_name or merge_name not in session.classes.names):
            raise ConflictError(f"There is no other class {merge_name!r} to merge into.")
        using_names = list_images_with_class(session, class_id)
        if merge_name is None and not delete_labels and (using_names or is_used_in_input_labels(session, class_id)):
            location = using_names[0] if using_names else "your label files"
            raise ConflictError(f"The class is used in {location}. Merge it, or choose to delete its labels.")

        # The user's files in masks/ are never rewritten, so those whose ids would shift become accepted masks.
        run_id = session.run_classes.names.index(input_name or expected_name)
        shifted_names = []
        for name, load_mask in session.edited_masks.loaders.items():
            mask = load_mask()
            if ((mask >= run_id) & (mask < len(session.run_classes))).any():
                shifted_names.append(name)
        backup_directory = None
        if using_names or shifted_names:
            backup_directory = output.path / output.find_unused_backup_directory()
            session.store.copy_records({*using_names, *shifted_names}, backup_directory)
            _convert_edited_masks(session, output, shifted_names, backup_directory)

        merge_class_id = None if merge_name is None else session.classes.names.index(merge_name)
        remapping = ClassRemapping.from_removal(session.classes, class_id, merge_class_id)
        tagged_names = {name for name, annotations in session.dataset.labels.images.items() if annotations.tags}
        # Default colors follow the id, so the current ones are stored to keep every class's appearance.
        colors = dict(zip(session.classes.names, session.class_colors, strict=True))
        del colors[expected_name]
        removed_classes = _redirect_names(session.store.removed_classes, expected_name, merge_name)
        if input_name is not None:
            removed_classes[input_name] = merge_name
        # From the names alone, a removal that an addition or a renaming follows would look like a renaming.
        output.manifest.record_class_removal(run_id)
        session.remap_classes(replace(remapping, input_tagged_names=tagged_names), colors, removed_classes)
        _record_successor(session, expected_name, merge_name)
        return backup_directory


def resolve_class_name(session: Session, name: str) -> int:
    """Return the current id of the class that was called `name` when an edit was made."""
    names = session.classes.names
    current_name = name if name in names else session.class_successors.get(name)
    if current_name is None or current_name not in names:
        raise InvalidRequestError(f"The class {name!r} was removed or renamed.")
    return names.index(current_name)


def find_input_classes(session: Session) -> dict[int, str]:
    """Return the name in the input label files of each class that comes from them, by its id in the studio."""
    input_classes = session.retained_input_classes
    class_ids = match_class_ids(input_classes, session.classes)
    return {
        class_id: name for class_id, name in zip(class_ids, input_classes.names, strict=True) if class_id is not None
    }


def _convert_edited_masks(
    session: Session, output: OutputDirectory, image_names: Collection[str], backup_directory: Path
) -> None:
    """Make the edited masks of `image_names` accepted masks, and move their files below `backup_directory`."""
    if image_names:
        write_classes(backup_directory / CLASSES_FILE, session.run_classes)
    for name in image_names:
        session.adopt_edited_mask(name)
        mask_path = session.edited_masks.paths[name]
        backup_path = backup_directory / MASKS_DIRECTORY / mask_path
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(output.masks_directory / mask_path, backup_path)


def _record_successor(session: Session, old_name: str, new_name: str | None) -> None:
    """Make `old_name`, and the names that led to it, lead to `new_name`."""
    session.class_successors = _redirect_names({**session.class_successors, old_name: old_name}, old_name, new_name)


def _redirect_names(targets: Mapping[str, str | None], old_name: str, new_name: str | None) -> dict[str, str | None]:
    """Return a copy of `targets` in which each value `old_name` is `new_name`."""
    return {name: new_name if target == old_name else target for name, target in targets.items()}


def _validate_name(name: str, other_names: tuple[str, ...]) -> str:
    """Return `name` with normalized whitespace. Raises `SegsproutError` if it is unusable or a duplicate."""
    name = " ".join(name.split())
    if not 0 < len(name) <= MAX_CLASS_NAME_LENGTH or not name.isprintable():
        raise SegsproutError(f"A class needs a name of 1 to {MAX_CLASS_NAME_LENGTH} printable characters.")
    if make_name_key(name) in map(make_name_key, other_names):
        raise SegsproutError(f"There is already a class {name!r}.")
    return name


def _check_name(session: Session, class_id: int, expected_name: str) -> None:
    """Raise `ConflictError` unless the class `class_id` still has `expected_name`."""
    names = session.classes.names
    if not 0 <= class_id < len(names) or names[class_id] != expected_name:
        raise ConflictError(f"The class {expected_name!r} was changed in another tab.")
