"""Finding the model-assisted masks: the annotated masks that began as one of segsprout's predictions.

They keep whatever errors a person overlooked, and a model agrees with those. They are therefore trained on, but are no
ground truth for the accuracy estimate.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.formats import read_csv
from segsprout.formats.stack_references import split_image_name
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME, walk_files
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import select_decode_executor
from segsprout.jobs.config import RunConfig
from segsprout.jobs.dataset import Dataset
from segsprout.jobs.label_sources import list_label_paths
from segsprout.storage.annotation_store import STUDIO_DIRECTORY, AnnotationStore
from segsprout.storage.mask_png import PNG_DECODE_ERRORS, decode_mask_png, is_label_map, is_marked_as_prediction
from segsprout.storage.output_directory import MASKS_DIRECTORY, REVIEW_FILE, OutputDirectory, read_summary

_PROVENANCE_SUFFIX = ".segsprout-predictions"
_MIN_EDGE_COUNT = 32
"""A prediction with fewer boundary edges, such as an empty one, can equal an independent mask by chance."""
_MIN_RETAINED_EDGE_FRACTION = 0.9
"""A mask that has this fraction of a prediction's boundary edges at exactly the same pixels was made from it."""


def find_assisted_masks(dataset: Dataset, config: RunConfig, output: OutputDirectory, executor: Executor) -> list[str]:
    """Return the sorted names of the images whose annotated mask is model-assisted.

    These are the masks that were accepted or edited in `output`, those in a `--masks` source that segsprout wrote, and
    those that follow the outlines of the image's earlier prediction in `output`. An image whose every pixel was drawn
    in the studio shows nothing of a prediction, even if one was accepted under those scribbles.
    """
    stored_names = set(dataset.stored_mask_names)
    assisted_names = {name for name in stored_names if not _has_complete_scribbles(dataset, name)}
    # An export or a copy may have another directory layout than the images, so only the file names are compared.
    assisted_stems = {stem for path in list_label_paths(config, "masks") for stem in _list_assisted_stems(path)}
    predicted_names, previously_assisted_names = _read_predicted_names(output.path)
    mask_paths = dataset.compute_mask_paths()

    candidates = []
    for image in dataset.pictures:
        if dataset.labels.get_annotations(image.name).mask is None or image.name in stored_names:
            continue
        if _get_stem(image.name) in assisted_stems:
            assisted_names.add(image.name)
        elif image.name in predicted_names or image.name in previously_assisted_names:
            candidates.append(image)

    def is_assisted(image: ImageSource) -> bool:
        try:
            prediction, _ = decode_mask_png(output.masks_directory / mask_paths[image.name])
        except PNG_DECODE_ERRORS:
            return image.name in previously_assisted_names
        load_mask = dataset.labels.get_annotations(image.name).mask
        assert load_mask is not None
        mask = load_mask()
        if not is_label_map(prediction) or prediction.shape != mask.shape:
            return False
        # The earlier output of an annotated image is its annotation, with predictions in any unlabeled pixels.
        is_unchanged = bool(((mask == prediction) | (mask == dataset.labels.classes.ignore_index)).all())
        return (is_unchanged and image.name in previously_assisted_names) or _follows_outlines(mask, prediction)

    flags = select_decode_executor(executor, candidates).map(is_assisted, candidates, "Comparing masks to predictions")
    assisted_names.update(image.name for image, flag in zip(candidates, flags, strict=True) if flag)
    return sorted(assisted_names)


def write_export_provenance(export_path: Path, output_path: Path, image_names: Collection[str]) -> None:
    """Record, in a hidden file, which of the exported `image_names` have a mask that began as a prediction."""
    predicted_names, assisted_names = _read_predicted_names(output_path)
    names = sorted((predicted_names | assisted_names).intersection(image_names))
    _get_provenance_path(export_path).write_text(json.dumps(names), encoding="ascii")


def _has_complete_scribbles(dataset: Dataset, image_name: str) -> bool:
    load_scribbles = dataset.labels.get_annotations(image_name).scribbles
    return load_scribbles is not None and bool(load_scribbles().max() < len(dataset.labels.classes))


def _get_provenance_path(export_path: Path) -> Path:
    """Return a path inside an exported directory, or beside an exported file."""
    if export_path.is_dir():
        return export_path / _PROVENANCE_SUFFIX
    return export_path.parent / f".{export_path.name}{_PROVENANCE_SUFFIX}"


def _read_predicted_names(output_path: Path) -> tuple[set[str], set[str]]:
    """Return the images of the last finished run that had no annotated mask, and those with a model-assisted one."""
    predicted_names: set[str] = set()
    assisted_names: set[str] = set()
    with suppress(SegsproutError, FileNotFoundError):
        predicted_names.update(row["image"] for row in read_csv(output_path / REVIEW_FILE))
    with suppress(SegsproutError, KeyError, TypeError):
        assisted_names.update(read_summary(output_path)["review"]["assisted_masks"])
    return predicted_names, assisted_names


def _list_assisted_stems(source: Path) -> set[str]:
    """Return the stems of the images whose mask in the file or directory `source` is known to be model-assisted."""
    source = source.resolve()
    paths = [source / name for name in walk_files(source)] if source.is_dir() else [source]
    png_paths = [path for path in paths if path.suffix == ".png"]
    recorded_stems = {_get_stem(name) for name in _iter_recorded_names(source)}
    # A recorded list is more exact than the digests, which the output of an independently annotated image has too.
    stems = recorded_stems or _get_image_stems(filter(is_marked_as_prediction, png_paths))
    return stems & _get_image_stems(png_paths) if source in png_paths else stems


def _iter_recorded_names(source: Path) -> Iterator[str]:
    """Yield the images with model-assisted masks in any export or output directory that contains `source`."""
    for path in (source, *source.parents):
        with suppress(OSError, ValueError, TypeError):
            yield from map(str, json.loads(_get_provenance_path(path).read_bytes()))
        if not (path / STATE_DIRECTORY_NAME).is_dir():
            continue
        if source.is_relative_to(path / STUDIO_DIRECTORY):
            yield from (name for name, record in AnnotationStore(path).records.items() if record.mask is not None)
        elif source == path or source.is_relative_to(path / MASKS_DIRECTORY):
            for names in _read_predicted_names(path):
                yield from names


def _get_stem(name: str) -> str:
    """Return the stem of an image or of its mask. That of a slice includes its stack, as numbers repeat in each."""
    file_name, number = split_image_name(name)
    return PurePosixPath(file_name).stem + ("" if number is None else f"/{number}")


def _get_image_stems(png_paths: Iterable[Path]) -> set[str]:
    """Return the stems that the images of these masks can have: `a.jpg.png` is of `a.jpg` or of `a.jpg.*`."""
    return {stem for path in png_paths for stem in (_get_stem(path.as_posix()), _get_stem(path.stem))}


def _follows_outlines(mask: Mask, prediction: Mask) -> bool:
    """Return whether `mask` has nearly all class boundaries of `prediction`, whatever the ids. Both are (H, W)."""
    edge_count = 0
    retained_count = 0
    for mask_rows, predicted_rows in ((mask, prediction), (mask.T, prediction.T)):
        is_predicted_edge = _find_horizontal_edges(predicted_rows)
        edge_count += int(np.count_nonzero(is_predicted_edge))
        retained_count += int(np.count_nonzero(is_predicted_edge & _find_horizontal_edges(mask_rows)))
    return edge_count >= _MIN_EDGE_COUNT and retained_count >= _MIN_RETAINED_EDGE_FRACTION * edge_count


def _find_horizontal_edges(label_map: Mask) -> Array:
    """Return (H - 1, W) booleans: whether each pixel differs from the one below it."""
    return np.asarray(label_map[1:] != label_map[:-1])
