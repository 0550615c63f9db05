"""Change detection in `masks/`: which files are segsprout's predictions, and which are a user's edits.

The work has three steps:

1. `scan_masks` gives every file a `MaskStatus`. It only reads.
2. `plan_updates` derives `MaskUpdates` from a scan. It is a pure function.
3. `apply_updates` carries the updates out.

A "mask path" is a POSIX path relative to `masks/`. A `mask_paths` mapping gives the mask path of each image name.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from segsprout.core.atomic_write import PARTIAL_SUFFIX
from segsprout.formats import write_classes
from segsprout.storage.manifest import Manifest, MaskRemoval, get_file_signature
from segsprout.storage.mask_png import PNG_DECODE_ERRORS, compute_mask_digests, decode_mask_png
from segsprout.storage.output_directory import CLASSES_FILE, MASKS_DIRECTORY, OutputDirectory


class MaskStatus(Enum):
    GENERATED = auto()
    """A prediction with the pixels that segsprout wrote at this path. It may be replaced."""
    EDITED = auto()
    """A PNG that a user changed or added. It is never replaced, and counts as an annotation."""
    MOVED = auto()
    """An unedited prediction that was written for another path. It may be replaced, and is never trained on."""
    CORRUPT = auto()
    """A non-empty PNG that cannot be decoded. It may be a user's work, so it is backed up."""
    INCOMPLETE = auto()
    """An empty PNG, or a temporary file of an interrupted write. It is deleted."""


@dataclass(frozen=True, slots=True)
class MaskFile:
    """One scanned file.

    Attributes:
        status: How the file relates to what segsprout wrote.
        signature: `get_file_signature` at the time of the scan.
        image_name: For an edited file, the image that the manifest last associated with its path, if any.
        has_outdated_signature: Whether a generated file was saved again or copied, so that its record has another
            signature although the pixels are the same.
    """

    status: MaskStatus
    signature: str
    image_name: str | None = None
    has_outdated_signature: bool = False


@dataclass(frozen=True)
class MaskScan:
    """The state of `masks/` at one moment, by mask path."""

    files: Mapping[str, MaskFile]

    @cached_property
    def generated(self) -> dict[str, str]:
        """The signatures of the unedited predictions, including moved ones, by mask path."""
        return self.select_signatures(MaskStatus.GENERATED, MaskStatus.MOVED)

    @cached_property
    def edited(self) -> dict[str, str]:
        """The signatures of the edited files, by mask path."""
        return self.select_signatures(MaskStatus.EDITED)

    def select_signatures(self, *statuses: MaskStatus) -> dict[str, str]:
        """Return the signature of every file that has one of `statuses`, by mask path."""
        return {path: file.signature for path, file in self.files.items() if file.status in statuses}

    def match_edited_masks(self, mask_paths: Mapping[str, str]) -> dict[str, str]:
        """Return the current path of each image's edited mask, by image name.

        An image's mask path changes when another image with the same stem is added or removed. An edit that is still
        at the previous path then belongs to the image that it was made for.
        """
        displaced: dict[str, str] = {}
        for path in self.edited:
            image_name = self.files[path].image_name
            if image_name is not None and image_name in mask_paths and mask_paths[image_name] not in self.edited:
                displaced[image_name] = path
        undisplaced_paths = self.edited.keys() - displaced.values()
        return {name: path for name, path in mask_paths.items() if path in undisplaced_paths} | displaced


class MaskRename(NamedTuple):
    """The move of an image's edited mask from one mask path to another."""

    image_name: str
    old_path: str
    new_path: str


@dataclass(frozen=True)
class MaskUpdates:
    """Planned changes to `masks/` and the manifest. Every path is a mask path.

    Attributes:
        backups: Files to move to the backup directory.
        deletions: Files to delete, unless they have changed since the scan.
        record_deletions: Manifest records to delete.
        mask_signatures: New values of `MaskRecord.mask_signature`.
        renames: Edited masks to move.
    """

    backups: Sequence[str] = ()
    deletions: Sequence[str] = ()
    record_deletions: Sequence[str] = ()
    mask_signatures: Mapping[str, str] = field(default_factory=dict)
    renames: Sequence[MaskRename] = ()


def scan_masks(output: OutputDirectory) -> MaskScan:
    """Classify the PNGs and temporary files in `masks/`, without changing any file or the manifest."""
    known_edits = output.manifest.get_edited_paths()
    files: dict[str, MaskFile] = {}
    embedded_digests: dict[str, str] = {}
    for path in sorted(output.masks_directory.rglob("*")):
        mask_path = path.relative_to(output.masks_directory).as_posix()
        if path.suffix == PARTIAL_SUFFIX:
            files[mask_path] = MaskFile(MaskStatus.INCOMPLETE, get_file_signature(path))
        elif path.suffix == ".png" and not path.name.startswith("._") and not path.is_dir():
            files[mask_path], digest = _classify_png(path, mask_path, output.manifest, mask_path in known_edits)
            if digest is not None:
                embedded_digests[mask_path] = digest
    for mask_path in _find_deliberate_copies(files, embedded_digests, output.manifest):
        files[mask_path] = replace(files[mask_path], status=MaskStatus.EDITED)
    return MaskScan(files)


def _classify_png(path: Path, mask_path: str, manifest: Manifest, is_known_edit: bool) -> tuple[MaskFile, str | None]:
    """Return a PNG's status and, if it was decoded and is unedited, the mask digest that is embedded in it."""
    signature = get_file_signature(path)
    record = manifest.get_record(mask_path)
    is_unchanged = record is not None and record.mask_signature == signature
    if record is not None and record.mask_digest is not None and is_unchanged:
        return MaskFile(MaskStatus.GENERATED, signature), None

    try:
        label_map, embedded = decode_mask_png(path)
    except PNG_DECODE_ERRORS:
        status = MaskStatus.CORRUPT if path.stat().st_size else MaskStatus.INCOMPLETE
        return MaskFile(status, signature), None

    actual = compute_mask_digests(label_map, mask_path)
    expected_digest = embedded.mask_digest if record is None else record.mask_digest
    if not is_known_edit and actual.mask_digest == expected_digest:
        return MaskFile(
            MaskStatus.GENERATED, signature, has_outdated_signature=record is not None
        ), embedded.mask_digest

    image_name = None if record is None else record.image_name
    is_confirmed_edit = is_known_edit and (record is None or is_unchanged)
    is_from_other_path = actual.pixel_digest == embedded.pixel_digest and actual.mask_digest != embedded.mask_digest
    if is_from_other_path and not is_confirmed_edit:
        return MaskFile(MaskStatus.MOVED, signature, image_name), embedded.mask_digest
    return MaskFile(MaskStatus.EDITED, signature, image_name), None


def _find_deliberate_copies(
    files: Mapping[str, MaskFile], embedded_digests: Mapping[str, str], manifest: Manifest
) -> list[str]:
    """Return the moved predictions that count as edits: those that were copied over another image's mask.

    Such a file has replaced a recorded mask while its original is still at the original path. Any other prediction
    has only moved or been copied along with its image. If the records were lost, every copy counts as an edit.
    """
    moved_paths = MaskScan(files).select_signatures(MaskStatus.MOVED)
    if not moved_paths:
        return []
    generated_paths = MaskScan(files).select_signatures(MaskStatus.GENERATED)
    if not manifest.has_records():
        decoded_digests = {embedded_digests[path] for path in generated_paths}
        return [path for path in moved_paths if embedded_digests[path] in decoded_digests]
    present_digests = {record.mask_digest for record in manifest.iter_records() if record.mask_path in generated_paths}
    return [
        path for path in moved_paths if files[path].image_name is not None and embedded_digests[path] in present_digests
    ]


def plan_updates(scan: MaskScan, mask_paths: Mapping[str, str] | None = None) -> MaskUpdates:
    """Plan the changes that make `masks/` and the manifest agree with each other.

    If `mask_paths` is given, the plan also moves each edited mask to its image's current mask path.
    """
    renames = []
    if mask_paths is not None:
        for image_name, path in scan.match_edited_masks(mask_paths).items():
            if path != mask_paths[image_name]:
                renames.append(MaskRename(image_name, path, mask_paths[image_name]))
    return MaskUpdates(
        backups=list(scan.select_signatures(MaskStatus.CORRUPT)),
        deletions=list(scan.select_signatures(MaskStatus.INCOMPLETE)),
        # These records describe a file that has been, or is about to be, replaced by another one.
        record_deletions=[*scan.select_signatures(MaskStatus.MOVED), *(rename.new_path for rename in renames)],
        mask_signatures={path: file.signature for path, file in scan.files.items() if file.has_outdated_signature},
        renames=renames,
    )


def apply_updates(output: OutputDirectory, scan: MaskScan, updates: MaskUpdates) -> MaskScan:
    """Carry out updates that were planned from `scan`, and record which files are edits.

    Returns `scan` with the backups, deletions and renames applied to it.
    """
    manifest = output.manifest
    files = dict(scan.files)
    for mask_path in updates.backups:
        del files[mask_path]
        output.move_to_backup(output.masks_directory / mask_path, "cannot be read")
    for mask_path in updates.deletions:
        path = output.masks_directory / mask_path
        # Training takes a while, so a user may have saved over the file since the scan.
        if get_file_signature(path) == files.pop(mask_path).signature:
            path.unlink(missing_ok=True)

    if updates.record_deletions:
        manifest.delete_records(updates.record_deletions)
    for mask_path, signature in updates.mask_signatures.items():
        manifest.update_record(mask_path, mask_signature=signature)

    edited_paths = set(scan.edited)
    for rename in updates.renames:
        # Both paths are recorded during the move, so the file is a known edit wherever a crash leaves it.
        edited_paths.add(rename.new_path)
        manifest.set_edited_paths(edited_paths)
        new_path = output.masks_directory / rename.new_path
        new_path.parent.mkdir(parents=True, exist_ok=True)
        (output.masks_directory / rename.old_path).replace(new_path)
        edited_paths.remove(rename.old_path)
        del files[rename.old_path]
        files[rename.new_path] = MaskFile(MaskStatus.EDITED, get_file_signature(new_path))
        output.display.say(f"The edited mask of {rename.image_name} is now {new_path}.")
    manifest.set_edited_paths(edited_paths)
    return MaskScan(files)


def remove_masks(output: OutputDirectory, scan: MaskScan, removal: MaskRemoval) -> MaskScan:
    """Carry out `removal`, except on files that are not generated masks in `scan`. Returns the state afterwards."""
    files = dict(scan.files)
    backup_directory = output.path / removal.backup_directory
    for mask_path in removal.orphan_paths:
        path = output.masks_directory / mask_path
        backup_path = backup_directory / MASKS_DIRECTORY / mask_path
        # If the backup exists, an interrupted call made it, and the file at `path` is a newer mask.
        if get_file_signature(path) == scan.generated.get(mask_path) and not backup_path.exists():
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            if not (backup_directory / CLASSES_FILE).exists():
                write_classes(backup_directory / CLASSES_FILE, output.manifest.get_class_table())
            shutil.move(path, backup_path)
            del files[mask_path]
    scan = MaskScan(files)
    deletions = [path for path in removal.obsolete_paths if path in scan.generated]
    return apply_updates(output, scan, MaskUpdates(deletions=deletions, record_deletions=removal.obsolete_paths))


def synchronize_masks(output: OutputDirectory, mask_paths: Mapping[str, str] | None = None) -> MaskScan:
    """Scan `masks/`, apply the result of `plan_updates`, and return the state afterwards."""
    scan = scan_masks(output)
    return apply_updates(output, scan, plan_updates(scan, mask_paths))
