"""Reading a finished run's output directory without its lock, and finding the images that its masks were made for."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.core.text import format_count
from segsprout.formats import make_mask_names, read_csv
from segsprout.formats.class_names import format_truncated_list
from segsprout.imaging.calibration import Calibration, parse_pixel_size
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.imaging.sources import FileImage, ImageSettings, ImageSource, create_file_images
from segsprout.imaging.stacks import split_slice_name
from segsprout.jobs.config import PathInput, to_absolute_path
from segsprout.jobs.inputs import ImageInputs
from segsprout.storage.manifest import MANIFEST_FILE, get_image_signature, is_recorded_image, read_records_unlocked
from segsprout.storage.output_directory import MASKS_DIRECTORY, REVIEW_FILE, TAGS_FILE, read_summary


@dataclass(frozen=True)
class FinishedRun:
    """What `export` and `measure` need to know about a run.

    Attributes:
        path: The output directory.
        image_directory: Where the images were, or None if the run was given arrays or a dictionary.
        classes: The classes of the masks' ids.
        image_settings: How the images were decoded.
        mask_files: The mask file of every image that has one, by image name.
        review_ranking: The names of the images whose mask is a prediction, the most uncertain first.
        unguided_names: Those of the ranking whose prediction had no scribbles or boxes to follow.
        thresholds: The decision thresholds of the masks, by class name.
        pixel_size: The run's `--pixel-size`, or None.
    """

    path: Path
    image_directory: str | None
    classes: ClassTable
    image_settings: ImageSettings
    mask_files: Mapping[str, Path]
    review_ranking: Sequence[str]
    unguided_names: Set[str]
    thresholds: Mapping[str | int, float]
    pixel_size: Calibration | None


def read_finished_run(output_path: Path) -> FinishedRun:
    """Read a run's summary and tables. Raises `SegsproutError` if they are missing or inconsistent."""
    summary = read_summary(output_path)
    try:
        names = [row["image"] for row in read_csv(output_path / TAGS_FILE)]
        if len(set(names)) != summary["counts"]["masks"]:
            raise SegsproutError(
                f"{output_path / TAGS_FILE} no longer lists the run's images. Repeat the run, which keeps the finished "
                "masks and your version of that file."
            )
        mask_paths = make_mask_names([*names, *(row["image"] for row in summary["skipped"])])
        review_ranking = [row["image"] for row in read_csv(output_path / REVIEW_FILE)]
        # A summary without the list of guided images only says whether there are any.
        has_guidance = summary["counts"]["with_strokes"] or summary["counts"]["with_boxes"]
        guided_names = summary.get("guided_images", names if has_guidance else ())
        return FinishedRun(
            path=output_path,
            image_directory=summary["image_folder"],
            classes=ClassTable(tuple(summary["classes"])),
            image_settings=ImageSettings.from_json(summary["image_settings"]),
            mask_files={name: output_path / MASKS_DIRECTORY / mask_paths[name] for name in names},
            review_ranking=review_ranking,
            unguided_names=set(review_ranking).difference(guided_names),
            thresholds=summary.get("thresholds", {}),
            pixel_size=parse_pixel_size(summary["pixel_size"]) if summary.get("pixel_size") else None,
        )
    except (KeyError, TypeError, AttributeError, FileNotFoundError) as error:
        raise make_changed_results_error(output_path) from error


def find_image_directory(run: FinishedRun, images: PathInput | None) -> Path:
    """Return `images`, the option for a directory that has moved, or else the run's image directory."""
    image_directory = images or run.image_directory
    if not image_directory:
        raise SegsproutError(
            f"The run in {run.path} was given arrays or a dictionary. With --images, name a directory that "
            "contains the images under the same names."
        )
    return to_absolute_path(image_directory)


def open_run_images(run: FinishedRun, names: Sequence[str], image_directory: Path) -> list[FileImage]:
    """Return the images of `names`. Raises `SegsproutError` if the file or the mask of one is missing."""
    for name in names:
        file_name, _ = split_slice_name(name)
        if Path(name).is_absolute() or ".." in Path(name).parts or not (image_directory / file_name).is_file():
            raise SegsproutError(
                f"There is no image {name} in {image_directory}. Name the image directory with --images."
            )
    _check_masks_exist(run, names)
    return create_file_images({name: image_directory / name for name in names}, run.image_settings)


def select_run_images(run: FinishedRun, inputs: ImageInputs) -> list[ImageSource]:
    """Return the run's images, sorted by name, from the list or the dictionary that it was given."""
    images = {image.name: image for image in inputs.list_all_images(run.image_settings)}
    names = sorted(run.mask_files)
    if missing_names := [name for name in names if name not in images]:
        raise SegsproutError(
            f"images lacks {format_truncated_list(missing_names)}. Pass the same images as to the run in {run.path}."
        )
    _check_masks_exist(run, names)
    return [images[name] for name in names]


def _check_masks_exist(run: FinishedRun, names: Sequence[str]) -> None:
    for path in (run.mask_files[name] for name in names):
        if not path.is_file():
            raise SegsproutError(f"{path} is missing. Repeat the run, which predicts only missing masks.")


def check_images_unchanged(output_path: Path, images: Sequence[ImageSource], executor: Executor) -> None:
    """Raise `SegsproutError` if an image is not the one that its mask was made for.

    A file cannot be compared with an image that the run was given as an array, nor an array with a file.
    """
    manifest_path = output_path / STATE_DIRECTORY_NAME / MANIFEST_FILE
    records = {record.image_name: record for record in read_records_unlocked(manifest_path)}

    def is_changed(image: ImageSource) -> bool:
        record = records.get(image.name)
        if record is None or bool(record.image_signature) != isinstance(image, FileImage):
            return False
        return not is_recorded_image(record, image, get_image_signature(image))

    changed_flags = list(executor.map(is_changed, images, "Comparing images"))
    changed_names = [image.name for image in compress(images, changed_flags)]
    if changed_names:
        raise SegsproutError(
            f"{format_count(len(changed_names), 'image')} changed since the masks in {output_path} were made: "
            f"{format_truncated_list(changed_names)}. Repeat the run to update the masks, or name the directory of the "
            "original images with --images."
        )


def make_changed_results_error(output_path: Path) -> SegsproutError:
    """Return the error for a summary, a table or a model that does not match the others."""
    return SegsproutError(
        f"The summary or the tables in {output_path} are missing or were changed. "
        "Repeat the run, which keeps the finished masks."
    )
