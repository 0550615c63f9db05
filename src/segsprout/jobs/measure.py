"""`measure`: a table with a row for each object in a finished run's masks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import ThreadExecutor
from segsprout.core.text import format_count
from segsprout.evaluation.object_measurements import (
    find_image_objects,
    find_volume_objects,
    is_too_large_to_split,
    measure_object,
)
from segsprout.formats.class_names import format_truncated_list
from segsprout.formats.output_masks import read_output_mask
from segsprout.imaging.band_sums import sum_band_values
from segsprout.imaging.calibration import Calibration, parse_pixel_size
from segsprout.imaging.discovery import split_suffix
from segsprout.imaging.raster import Raster, create_array_raster
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.imaging.stacks import SliceImage, group_volumes, split_slice_name
from segsprout.imaging.windows import SERIAL_DECODE_PIXELS, count_pixels, select_decode_executor
from segsprout.jobs.areas import describe_calibration_problems, read_calibrations
from segsprout.jobs.class_lookup import find_class_id
from segsprout.jobs.config import ExecutionOptions, PathInput, is_path, parse_options, to_absolute_path
from segsprout.jobs.display import Display
from segsprout.jobs.finished_run import (
    FinishedRun,
    check_images_unchanged,
    find_image_directory,
    open_run_images,
    read_finished_run,
    select_run_images,
)
from segsprout.jobs.inputs import ImageInputs
from segsprout.jobs.object_table import ObjectTable, check_table_path, concatenate_tables, create_table, write_table
from segsprout.regions.instances import InstanceOptions, parse_instance_options
from segsprout.regions.objects import MaskObject
from segsprout.regions.watershed import MAX_SPLIT_PIXELS
from segsprout.storage.manifest import get_file_signature
from segsprout.storage.output_directory import SUMMARY_FILE

_INDEXED_INTENSITY_SUFFIXES = (".tif", ".tiff")
"""In these files a palette is a lookup table for display, as ImageJ saves it, and the indices are the measurements."""


def measure(
    output_directory: PathInput,
    to: PathInput | None = None,
    *,
    split_touching: bool = False,
    min_area: float | str | None = None,
    class_names: Sequence[str] | str | None = None,
    per_slice: bool = False,
    pixel_size: str | None = None,
    images: Any = None,
    workers: int | None = None,
    display: Display | bool = False,
) -> ObjectTable:
    """Measure every object in the masks of `output_directory`, and write the table to the CSV file `to`.

    Args:
        output_directory: The `out` of a finished run.
        to: The file to write, if any. An existing file is replaced only if it is an earlier table of objects.
        split_touching: Whether to separate touching objects by watershed.
        min_area: Smaller objects are left out. It is in the unit of the area or volume, or in pixels, as in "50px".
        class_names: The classes to measure. The default is all but the background.
        per_slice: Whether the slices of a z-stack are measured as separate 2D images.
        pixel_size: Replaces the calibration of the run, as in "0.25um" or "4x4x50nm".
        images: The image directory, if it has moved since the run. After a run on arrays or a dictionary, those.
        workers: The number of images that are measured at once. The default is the number of usable CPUs.
        display: True shows progress and warnings.

    Returns:
        An array for each column, by name, as `pandas.DataFrame` takes it. An empty cell is NaN.
    """
    _, context = parse_options({"display": display, "workers": workers}, ExecutionOptions)
    options = parse_instance_options(split_touching, min_area)
    output_path = to_absolute_path(output_directory)
    summary_signature = get_file_signature(output_path / SUMMARY_FILE)
    run = read_finished_run(output_path)
    if pixel_size is not None:
        run = replace(run, pixel_size=parse_pixel_size(pixel_size))
    class_ids = _select_class_ids(run.classes, class_names)
    if to is not None:
        check_table_path(to_absolute_path(to), output_path)
    executor = context.thread_executor
    if images is None or is_path(images):
        inputs = ImageInputs()
        sources = list[ImageSource](open_run_images(run, sorted(run.mask_files), find_image_directory(run, images)))
    else:
        inputs = ImageInputs.from_argument(images)
        sources = select_run_images(run, inputs)
    check_images_unchanged(output_path, sources, executor)
    calibrations = read_calibrations(sources, run.pixel_size, executor)

    volumes = [] if per_slice else group_volumes(filter(_is_volume_slice, sources))
    planes = [image for image in sources if per_slice or not _is_volume_slice(image)]
    measurer = _Measurer(run, class_ids, options, calibrations, inputs.images_by_name)
    results: list[_Result] = []
    if planes:
        # The temporary arrays of a large object take about 20 bytes per pixel of its image.
        max_worker_count = max(SERIAL_DECODE_PIXELS // max(count_pixels(image.shape) for image in planes), 1)
        plane_executor = replace(executor, worker_count=min(executor.worker_count, max_worker_count))
        results += plane_executor.map(measurer.measure_image, planes, "Measuring objects")
    if volumes:
        slices = [image for volume in volumes for image in volume]
        label_maps = select_decode_executor(executor, slices).map(measurer.load_mask, slices, "Measuring 3D objects")
        silent_executor = ThreadExecutor(executor.worker_count)
        for volume in volumes:
            results.append(measurer.measure_volume(volume, islice(label_maps, len(volume)), silent_executor))
        # Exhausting the iterator ends its progress display.
        next(label_maps, None)
    if get_file_signature(output_path / SUMMARY_FILE) != summary_signature:
        raise SegsproutError(f"A run replaced the masks in {output_path} while they were measured. Measure again.")

    for warning in (*describe_calibration_problems(calibrations), *_describe_limitations(results)):
        context.display.warn(warning)
    table = _join_results(results)
    if to is not None:
        write_table(to_absolute_path(to), table)
    return table


@dataclass(frozen=True)
class _Result:
    """The objects of one image or volume.

    Attributes:
        name: The name of the image, or of the volume's first slice.
        table: Its rows, without ids.
        has_unsplit_objects: Whether `split_touching` was skipped for an object because of its size.
        lacks_slice_spacing: Whether a volume was measured in voxels although its pixel size is known.
    """

    name: str
    table: ObjectTable
    has_unsplit_objects: bool
    lacks_slice_spacing: bool = False


@dataclass(frozen=True)
class _Measurer:
    """The work on one image or volume. `calibrations`, and the caller's in-memory `arrays`, are by image name."""

    run: FinishedRun
    class_ids: Sequence[int]
    options: InstanceOptions
    calibrations: Mapping[str, Calibration]
    arrays: Mapping[str, Any]

    def load_mask(self, image: ImageSource) -> Mask:
        """Read the mask as it is now, with any edits since the run."""
        return read_output_mask(self.run.mask_files[image.name], image.shape, self.run.classes)

    def measure_image(self, image: ImageSource) -> _Result:
        """Measure the 2D objects of an image, a frame or a slice."""
        calibration = self.calibrations[image.name]
        objects = find_image_objects(self.load_mask(image), self.class_ids, self.options, calibration)
        return self._measure_objects(objects, [image], calibration, image.shape, None)

    def measure_volume(
        self, slices: Sequence[ImageSource], label_maps: Iterable[Mask], executor: ThreadExecutor
    ) -> _Result:
        """Measure the 3D objects in adjacent `slices`, whose masks are `label_maps`."""
        calibration = self.calibrations[slices[0].name]
        lacks_slice_spacing = calibration.is_calibrated and calibration.slice_spacing is None
        if lacks_slice_spacing:
            calibration = Calibration()
        objects = find_volume_objects(label_maps, self.class_ids, self.options, calibration)
        result = self._measure_objects(objects, slices, calibration, (len(slices), *slices[0].shape), executor)
        return replace(result, lacks_slice_spacing=lacks_slice_spacing)

    def _measure_objects(
        self,
        found_objects: Iterable[MaskObject],
        slices: Sequence[ImageSource],
        calibration: Calibration,
        shape: tuple[int, ...],
        executor: ThreadExecutor | None,
    ) -> _Result:
        objects = sorted(found_objects, key=lambda item: (item.class_id, item.compute_bounds()))
        rows = []
        all_band_means = _compute_band_means(objects, slices, self.arrays, executor)
        for mask_object, band_means in zip(objects, all_band_means, strict=True):
            row = measure_object(mask_object, calibration, shape)
            first_image = slices[row.get("bbox_z", 0)]
            row["image"], row["slice"] = split_slice_name(first_image.name)
            row["class"] = self.run.classes.names[mask_object.class_id]
            if isinstance(first_image, SliceImage):
                row |= _describe_position(first_image, row)
            rows.append(row | {f"mean_band_{band}": mean for band, mean in enumerate(band_means, 1)})
        has_unsplit_objects = self.options.split_touching and any(map(is_too_large_to_split, objects))
        return _Result(slices[0].name, create_table(rows), has_unsplit_objects)


def _is_volume_slice(image: ImageSource) -> bool:
    """Return whether `image` is a slice of a z-stack that `--frame-step` has left no gaps in."""
    if not isinstance(image, SliceImage) or "Z" not in image.stack.axes:
        return False
    return image.settings.frame_step == 1 or image.stack.step_axis != "Z"


def _describe_position(first_slice: SliceImage, row: Mapping[str, Any]) -> dict[str, float]:
    """Return the columns that locate an object in a hyperstack. A volume that follows a skipped slice starts late."""
    position = first_slice.position
    columns: dict[str, float] = {}
    if "T" in position and len(position) > 1:
        columns["time_point"] = position["T"] + 1
    if "bbox_z" in row:
        columns |= {"bbox_z": position["Z"], "centroid_z": row["centroid_z"] + position["Z"] - row["bbox_z"]}
    return columns


def _select_class_ids(table: ClassTable, names: Sequence[str] | str | None) -> list[int]:
    """Return the ids of `names`, or of every class but the background if there are none."""
    if not names:
        return [class_id for class_id in range(len(table)) if class_id != table.background_id]
    names = [names] if isinstance(names, str) else names
    return sorted({find_class_id(name, table, "--class is") for name in names})


def _compute_band_means(
    objects: Sequence[MaskObject],
    slices: Sequence[ImageSource],
    arrays: Mapping[str, Any],
    executor: ThreadExecutor | None,
) -> list[list[float]]:
    """Return the mean stored value of each band in each object. Only the slices that have an object are decoded."""
    sections_by_slice = defaultdict(list)
    for object_index, mask_object in enumerate(objects):
        for section in mask_object.sections:
            sections_by_slice[section.z].append((object_index, section))

    def sum_slice(z: int) -> Array:
        image = slices[z]
        sections = [section for _, section in sections_by_slice[z]]
        boxes = np.array([(section.top, section.left, section.height, section.width) for section in sections])
        use_palette = split_suffix(split_slice_name(image.name)[0])[1] not in _INDEXED_INTENSITY_SUFFIXES
        with _open_stored_values(image, arrays) as raster:
            return sum_band_values(raster, boxes, lambda index: sections[index].unpack(), use_palette)

    slice_indices = sorted(sections_by_slice)
    slice_sums = map(sum_slice, slice_indices) if executor is None else executor.map(sum_slice, slice_indices, "")
    totals = None
    for z, sums in zip(slice_indices, slice_sums, strict=True):
        if totals is None:
            totals = np.zeros((len(objects), *sums.shape[1:]))
        np.add.at(totals, [object_index for object_index, _ in sections_by_slice[z]], sums)
    if totals is None:
        return []
    with np.errstate(invalid="ignore"):
        return list((totals[:, 0] / totals[:, 1]).tolist())


def _open_stored_values(image: ImageSource, arrays: Mapping[str, Any]) -> AbstractContextManager[Raster]:
    """Open the file of `image`, or the array that it was created from."""
    if isinstance(image, FileImage):
        return image.open()
    pixels = arrays[image.name]
    # The raw values of a Pillow image with a palette are not intensities.
    has_palette = getattr(pixels, "palette", None) is not None
    return nullcontext(create_array_raster(image.read() if has_palette else np.asanyarray(pixels)))


def _join_results(results: Sequence[_Result]) -> ObjectTable:
    """Concatenate the tables in order of name, and number the objects of each file from 1."""
    object_counts: Counter[str] = Counter()
    tables = []
    for result in sorted(results, key=lambda result: result.name):
        file_name, _ = split_slice_name(result.name)
        ids = object_counts[file_name] + 1 + np.arange(len(result.table["image"]))
        object_counts[file_name] += len(ids)
        tables.append({**result.table, "id": ids})
    return concatenate_tables(tables)


def _describe_limitations(results: Sequence[_Result]) -> Iterator[str]:
    """Yield a warning for the stacks without a slice spacing, and one for the objects that were too large to split."""

    def list_files(selected_results: Iterable[_Result]) -> list[str]:
        return list(dict.fromkeys(split_slice_name(result.name)[0] for result in selected_results))

    if names := list_files(result for result in results if result.lacks_slice_spacing):
        yield (
            f"Measured {format_count(len(names), 'stack')} in voxels, because the slice spacing is unknown: "
            f"{format_truncated_list(names)}. Give it, as in --pixel-size 0.25x0.25x1um, or use --per-slice."
        )
    if names := list_files(result for result in results if result.has_unsplit_objects):
        yield (
            f"Objects whose bounding box has more than {MAX_SPLIT_PIXELS:,} pixels or voxels were not split, in "
            f"{format_truncated_list(names)}."
        )
