"""`areas.csv`: the pixel count, fraction, calibrated area and object count of each class in each mask of a run.

The counts are taken when a mask is predicted, and stored in the manifest. A mask file is decoded only if that is not
enough: a user edited it, an earlier release stored no counts, or the size of its pixels varies with the latitude.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.core.text import format_count
from segsprout.evaluation.class_areas import DatasetAreas, ImageAreas, aggregate_areas
from segsprout.formats import write_csv
from segsprout.formats.class_names import format_truncated_list
from segsprout.formats.maps.calibration import CalibrationReader
from segsprout.formats.output_masks import read_output_mask
from segsprout.imaging.calibration import Calibration
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.imaging.stacks import split_slice_name
from segsprout.imaging.windows import select_decode_executor
from segsprout.jobs.summary import RunResults
from segsprout.storage.output_directory import AREAS_FILE

_COLUMNS = ("image", "slice", "class", "pixel_count", "fraction", "area", "unit", "object_count")


def read_calibrations(
    images: Sequence[ImageSource], pixel_size: Calibration | None, executor: Executor
) -> dict[str, Calibration]:
    """Return each image's calibration by name. A file is read once, however many slices it has."""
    paths = {image.name: image.path for image in images if isinstance(image, FileImage)}
    reader = CalibrationReader(pixel_size)
    distinct_paths = list(filter(reader.may_have_calibration, dict.fromkeys(paths.values())))
    by_path: dict[Path | None, Calibration] = {}
    if distinct_paths:
        results = executor.map(reader.read, distinct_paths, "Reading pixel sizes")
        by_path.update(zip(distinct_paths, results, strict=True))
    default = pixel_size or Calibration()
    return {image.name: by_path.get(paths.get(image.name), default) for image in images}


def describe_calibration_problems(calibrations: Mapping[str, Calibration]) -> list[str]:
    """Return a warning for each reason why images are measured in pixels although the user may expect a unit."""
    has_calibrated_images = any(calibration.is_calibrated for calibration in calibrations.values())
    default_problem = "it has no pixel size, unlike other images" if has_calibrated_images else None
    names_by_problem: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for name, calibration in calibrations.items():
        if not calibration.is_calibrated and (problem := calibration.problem or default_problem):
            names_by_problem[problem][split_slice_name(name)[0]] = None
    return [
        f"Measured {format_count(len(names), 'image')} in pixels, each because {problem}: "
        f"{format_truncated_list(list(names))}. Give the size with --pixel-size."
        for problem, names in names_by_problem.items()
    ]


def measure_areas(results: RunResults, calibrations: Mapping[str, Calibration], executor: Executor) -> DatasetAreas:
    """Return the class areas of the masks as they are in `masks/`. `calibrations` is by image name."""
    images = {image.name: image for image in results.images}
    areas = {}
    images_to_decode = []
    for result in results.iter_image_results():
        calibration = calibrations[result.name]
        areas[result.name] = ImageAreas.from_counts(result.name, calibration, result.class_counts or ())
        if result.class_counts is None or result.is_edited or calibration.varies_with_latitude:
            images_to_decode.append(images[result.name])

    def measure_mask_file(image: ImageSource) -> ImageAreas:
        try:
            label_map = read_output_mask(results.get_mask_file(image.name), image.shape, results.classes)
        except (SegsproutError, OSError):
            # Every mask was validated before the run, so a user is saving this one now. The next run measures it.
            return areas[image.name]
        return ImageAreas.from_mask(image.name, calibrations[image.name], label_map, len(results.classes))

    if images_to_decode:
        executor = select_decode_executor(executor, images_to_decode)
        for image_areas in executor.map(measure_mask_file, images_to_decode, "Measuring areas"):
            areas[image_areas.name] = image_areas
    return aggregate_areas(list(areas.values()))


def write_areas_csv(results: RunResults, areas: DatasetAreas) -> None:
    """Write a row for each image and class, also where the area is 0."""

    def iter_rows() -> Iterator[list[object]]:
        for image in areas.images.values():
            file_name, slice_number = split_slice_name(image.name)
            unit = image.calibration.area_unit
            valid_pixel_count = image.valid_pixel_count
            values = zip(image.pixel_counts.tolist(), image.areas.tolist(), image.object_counts.tolist(), strict=True)
            values_by_class = dict(zip(image.class_ids.tolist(), values, strict=True))
            for class_id, class_name in enumerate(results.classes.names):
                pixel_count, area, object_count = values_by_class.get(class_id, (0, 0, 0))
                fraction = round_measurement(pixel_count / valid_pixel_count) if valid_pixel_count else 0
                area = round_measurement(area)
                yield [file_name, slice_number, class_name, pixel_count, fraction, area, unit, object_count]

    write_csv(results.output_path / AREAS_FILE, _COLUMNS, iter_rows())


def round_measurement(value: float, digit_count: int = 12) -> float:
    """Round to `digit_count` significant digits, which removes binary noise. A whole number becomes an int."""
    rounded = float(f"{value:.{digit_count}g}")
    return int(rounded) if rounded.is_integer() else rounded
