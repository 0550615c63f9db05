"""Export of masks in another tool's format: the writer registry, and all-or-nothing output.

A writer fills a staging directory. Only when it has succeeded is the result moved or zipped to the output path.
"""

import secrets
import shutil
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from segsprout.core.arrays import Array
from segsprout.core.atomic_write import PARTIAL_SUFFIX, atomic_write
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor, ThreadExecutor
from segsprout.core.text import format_count
from segsprout.formats.export_context import ExportContext, ProbabilityFunction
from segsprout.formats.maps.layers import BINARY_FORMATS
from segsprout.formats.subsets import write_subset_directories
from segsprout.formats.tools import coco, cvat, geojson, geotiff, label_studio, labelme, overlay, voc, yolo
from segsprout.imaging.calibration import Calibration
from segsprout.imaging.colormap import make_class_colors
from segsprout.imaging.discovery import IMAGE_SUFFIXES, split_suffix
from segsprout.imaging.sources import FileImage
from segsprout.imaging.stacks import group_slices
from segsprout.regions.instances import InstanceOptions

PROBABILITIES_FORMAT = "probabilities"
"""The only format that needs a model besides the masks."""

WRITERS: dict[str, Callable[[ExportContext], list[str]]] = {
    "voc": voc.write_dataset,
    "cvat": cvat.write_dataset,
    "coco": coco.write_dataset,
    "labelme": labelme.write_dataset,
    "label-studio": label_studio.write_dataset,
    "yolo": yolo.write_dataset,
    "yolo-semantic": yolo.write_semantic_dataset,
    "tiff": geotiff.write_dataset,
    "geojson": geojson.write_dataset,
    PROBABILITIES_FORMAT: geotiff.write_probabilities,
    "overlay": overlay.write_dataset,
}
"""The writer of each `--format` value. A writer returns messages that tell the user how to load its output."""

_SINGLE_FILE_SUFFIXES = {
    "coco": (".json",),
    "label-studio": (".json",),
    "cvat": (".xml",),
    "geojson": (".geojson", ".json"),
    "tiff": (".tif", ".tiff"),
    PROBABILITIES_FORMAT: (".tif", ".tiff"),
}
"""The formats that can be exported as one annotation file, with the suffixes that select it."""
_GIS_FILE_SUFFIXES = tuple(BINARY_FORMATS)
"""These are not written, and a directory with such a name would be mistaken for a file."""
_INSTANCE_FORMATS = ("coco", "geojson", "labelme", "yolo")
"""The formats that store each object separately."""
_FORMATS_WITH_SUBSETS = ("coco", "voc", "yolo", "yolo-semantic")
"""The formats that have their own layout for a training and a validation set."""
_FORMATS_WITH_IMAGE_LINKS = ("label-studio", "labelme")
"""The formats that refer to the original files if the images are not copied."""
_COMPRESSED_IMAGE_SUFFIXES = IMAGE_SUFFIXES - {".bmp", ".tif", ".tiff"}


def export_masks(
    format_name: str,
    output_path: Path,
    images: Sequence[FileImage],
    mask_paths: Mapping[str, Path],
    classes: ClassTable,
    *,
    copy_images: bool = True,
    predicted_image_names: Collection[str] = (),
    executor: Executor | None = None,
    predict_probabilities: ProbabilityFunction | None = None,
    class_colors: Array | None = None,
    instance_options: InstanceOptions | None = None,
    pixel_size: Calibration | None = None,
    subsets: Mapping[str, str] | None = None,
) -> list[str]:
    """Export the masks of `images`, and return messages that tell the user how to load the result.

    No existing file is overwritten, and a writer that fails leaves no output.

    Args:
        format_name: A key of `WRITERS`.
        output_path: A new or empty directory, a .zip file, or a single annotation file for a format that allows it.
        images: The images to export, in output order.
        mask_paths: The path of each image's class id mask, by image name.
        classes: The classes that the mask values refer to.
        copy_images: Whether to include copies of the images. A single-file export never does.
        predicted_image_names: The images whose masks are predictions that no person has edited or guided. Only
            these may lose small components.
        executor: Runs the per-image work. The default is a thread pool.
        predict_probabilities: Required for `PROBABILITIES_FORMAT`.
        class_colors: (len(classes), 3) uint8 RGB. The default is `make_class_colors`.
        instance_options: How connected components become objects. By default each is one.
        pixel_size: Overrides the calibration of the image files.
        subsets: "train" or "val" for each of `images` by name, to split the export.
    """
    if format_name not in WRITERS:
        raise SegsproutError(f"Unknown --format {format_name!r}. Choose from {', '.join(WRITERS)}, onnx.")
    instance_options = instance_options or InstanceOptions()
    if (instance_options.split_touching or instance_options.min_area) and format_name not in _INSTANCE_FORMATS:
        raise SegsproutError(
            f"--split-touching and --min-area apply to objects, which the {format_name} format does not have. "
            f"Omit them, or choose from {', '.join(_INSTANCE_FORMATS)}."
        )
    suffix = "" if output_path.is_dir() else split_suffix(output_path.name)[1]
    is_single_file = any(suffix in suffixes for suffixes in _SINGLE_FILE_SUFFIXES.values())
    if is_single_file or suffix in _GIS_FILE_SUFFIXES:
        _validate_single_file_suffix(format_name, suffix)
    if is_single_file and subsets:
        raise SegsproutError("--val-fraction writes two sets, which one file cannot hold. Set --to to a directory.")
    if format_name in _FORMATS_WITH_IMAGE_LINKS and (is_single_file or not copy_images) and group_slices(images):
        raise SegsproutError(
            f"{format_name} cannot open the slices of a stack or video, so it needs copies of them. Set --to to a "
            "directory, without --no-images."
        )
    _require_absent_or_empty(output_path)

    if is_single_file:
        output_directory = output_path.parent
    elif suffix == ".zip":
        output_directory = output_path.with_suffix("")
    else:
        output_directory = output_path
    # An existing output directory may be a mount point or the only writable location, so staging happens inside it.
    staging_parent = output_path if output_path.is_dir() else output_path.parent
    staging_directory = staging_parent / f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}"
    context = ExportContext(
        staging_directory=staging_directory,
        output_directory=output_directory,
        images=images,
        mask_paths=mask_paths,
        classes=classes,
        class_colors=make_class_colors(len(classes)) if class_colors is None else class_colors,
        copy_images=copy_images and not is_single_file,
        executor=executor or ThreadExecutor(),
        single_file_name=output_path.name if is_single_file else None,
        predicted_image_names=predicted_image_names,
        predict_probabilities=predict_probabilities,
        instance_options=instance_options,
        pixel_size=pixel_size,
        subsets=subsets or {},
    )
    try:
        staging_directory.mkdir(parents=True)
        if subsets and format_name not in _FORMATS_WITH_SUBSETS:
            messages = write_subset_directories(context, WRITERS[format_name])
        else:
            messages = WRITERS[format_name](context)
        if suffix == ".zip":
            _write_zip(staging_directory, output_path)
        elif is_single_file or output_path.is_dir():
            _move_entries(staging_directory, output_directory)
        else:
            staging_directory.rename(output_path)
    except OSError as error:
        raise SegsproutError(f"Cannot write {output_path}: {error.strerror or error}. Choose another --to.") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return [f"Wrote {format_count(len(images), 'mask')} as {format_name} to {output_path}.", *messages]


def _validate_single_file_suffix(format_name: str, suffix: str) -> None:
    """Raise SegsproutError unless the format can be exported as one file with `suffix`."""
    suffixes = _SINGLE_FILE_SUFFIXES.get(format_name, ())
    if suffix in suffixes:
        return
    choices = f"a directory, a {suffixes[0]} file or a .zip" if suffixes else "a directory or a .zip"
    raise SegsproutError(f"A {format_name} export cannot be a {suffix} file. Set --to to {choices}.")


def _require_absent_or_empty(path: Path) -> None:
    """Raise SegsproutError if `path` is a file or a non-empty directory."""
    is_empty_directory = path.is_dir() and not any(path.iterdir())
    if path.exists() and not is_empty_directory:
        raise SegsproutError(
            f"{path} already exists and may contain corrected annotations. Choose another --to, or remove it."
        )


def _move_entries(source_directory: Path, target_directory: Path) -> None:
    """Move all entries of `source_directory` into `target_directory`, or none if one would overwrite something."""
    target_by_source = {path: target_directory / path.name for path in source_directory.iterdir()}
    for target_path in target_by_source.values():
        _require_absent_or_empty(target_path)
    for source_path, target_path in target_by_source.items():
        source_path.rename(target_path)


def _write_zip(directory: Path, zip_path: Path) -> None:
    """Atomically write the files below `directory` to `zip_path`. Compressed images are stored without deflation."""
    with (
        atomic_write(zip_path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for path in sorted(path for path in directory.rglob("*") if path.is_file()):
            is_compressed = path.suffix.lower() in _COMPRESSED_IMAGE_SUFFIXES
            # A member name must be valid Unicode, unlike a file name.
            member_name = path.relative_to(directory).as_posix().encode(errors="replace").decode()
            archive.write(path, member_name, zipfile.ZIP_STORED if is_compressed else zipfile.ZIP_DEFLATED)
