"""Hashes of the input files' signatures, by which the studio tells whether a run has read their current content."""

from pathlib import Path

from segsprout.formats.stack_references import split_image_name
from segsprout.imaging.discovery import walk_files
from segsprout.jobs.config import LABEL_KINDS, RunConfig
from segsprout.jobs.dataset import Dataset
from segsprout.jobs.label_sources import list_label_paths
from segsprout.storage.checkpoint import compute_fingerprint
from segsprout.storage.manifest import get_file_signature


def read_file_signatures(path: Path) -> dict[str, str]:
    """Return the signature of every file below the directory `path`, or of the file `path`, by relative path."""
    names = walk_files(path) if path.is_dir() else [""]
    return {name: get_file_signature(path / name) for name in names}


def compute_label_file_revision(config: RunConfig) -> str:
    """Hash the signatures of the label files and the class list in `config`. Call it before they are read."""
    paths = [path for kind in LABEL_KINDS for path in list_label_paths(config, kind)]
    if isinstance(config.classes, Path):
        paths.append(config.classes)
    return compute_fingerprint([sorted(read_file_signatures(path).items()) for path in paths])[:16]


def compute_image_file_revision(dataset: Dataset) -> str:
    """Hash the names and signatures of the image files, readable or not. It is empty without an image directory."""
    directory = dataset.image_directory
    if directory is None:
        return ""
    image_names = [*(image.name for image in dataset.pictures), *dataset.skipped]
    file_names = sorted({split_image_name(name)[0] for name in image_names})
    return compute_fingerprint([(name, get_file_signature(directory / name)) for name in file_names])[:16]
