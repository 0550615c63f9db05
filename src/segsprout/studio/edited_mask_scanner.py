"""Detection of files in the output directory's `masks/` that the user edits in another program."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.jobs.dataset import Dataset
from segsprout.storage.edited_masks import open_edited_mask
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.manifest import get_file_signature
from segsprout.storage.mask_store import synchronize_masks
from segsprout.storage.output_directory import OutputDirectory


@dataclass(frozen=True)
class EditedMasks:
    """The result of one scan of `masks/`."""

    signatures: Mapping[str, str] = field(default_factory=dict)
    """The file signature of each edited mask, valid or not, by image name."""
    loaders: Mapping[str, Callable[[], Mask]] = field(default_factory=dict)
    """A function that decodes each valid edited mask in a run's class ids, by image name."""
    error_message: str = ""
    """Why a run would reject the first invalid edited mask. Empty if all are valid."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """The path of each edited mask relative to `masks/`, by image name."""
    scanned_signatures: Mapping[str, str] = field(default_factory=dict)
    """The file signature of every generated or edited mask, by path relative to `masks/`."""
    signatures_by_path: Mapping[str, str] = field(default_factory=dict)
    """The part of `scanned_signatures` that is of edited files."""
    needs_rescan: bool = False
    """Whether the result is outdated even if no file has changed."""


class EditedMaskScanner:
    """Scans `masks_directory` for edited masks of a dataset's images, and checks cheaply if a scan is outdated."""

    def __init__(self, dataset: Dataset, masks_directory: Path, identity_checker: ImageIdentityChecker) -> None:
        self._images_by_name = {image.name: image for image in dataset.pictures}
        self._mask_paths = dataset.compute_mask_paths()
        self._masks_directory = masks_directory
        self._identity_checker = identity_checker

    def synchronize_and_scan(self, output: OutputDirectory, run_classes: ClassTable) -> EditedMasks:
        """Synchronize the manifest with `masks/`, and validate each edited mask against its image and `run_classes`."""
        scan = synchronize_masks(output)
        paths = scan.match_edited_masks(self._mask_paths)
        signatures = {}
        loaders = {}
        error_message = ""
        for name, path in paths.items():
            image = self._images_by_name.get(name)
            if image is None:
                continue
            signatures[name] = scan.files[path].signature
            try:
                loaders[name] = open_edited_mask(output, self._identity_checker, path, image, run_classes)
            except SegsproutError as error:
                error_message = error_message or str(error)
        return EditedMasks(
            signatures=signatures,
            loaders=loaders,
            error_message=error_message,
            paths=paths,
            scanned_signatures=scan.generated | scan.edited,
            signatures_by_path=scan.edited,
        )

    def is_outdated(self, edited_masks: EditedMasks, image_names: Iterable[str]) -> bool:
        """Return whether the mask file of any of `image_names` has changed since the scan that gave `edited_masks`.

        While an edited mask is invalid, all edited masks are checked too, so that its correction is detected.
        """
        if edited_masks.needs_rescan:
            return True
        if edited_masks.error_message:
            image_names = [*image_names, *edited_masks.signatures]
        for name in filter(self._mask_paths.__contains__, image_names):
            path = edited_masks.paths.get(name, self._mask_paths[name])
            if get_file_signature(self._masks_directory / path) != edited_masks.scanned_signatures.get(path, ""):
                return True
        return False
