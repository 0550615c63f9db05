"""`export`: converting a finished run's masks to another tool's format."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from threadpoolctl import threadpool_limits

from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.evaluation.training_split import TrainingSplit, split_training_set
from segsprout.features.onnx_runtime import Device
from segsprout.formats.exporter import PROBABILITIES_FORMAT, export_masks
from segsprout.imaging.discovery import mark_export
from segsprout.jobs.assisted_masks import write_export_provenance
from segsprout.jobs.config import ExecutionOptions, PathInput, parse_options, to_absolute_path
from segsprout.jobs.display import Display
from segsprout.jobs.finished_run import (
    FinishedRun,
    check_images_unchanged,
    find_image_directory,
    make_changed_results_error,
    open_run_images,
    read_finished_run,
)
from segsprout.jobs.model import read_model
from segsprout.jobs.probability_export import create_probability_source
from segsprout.jobs.thresholds import resolve_thresholds
from segsprout.regions.instances import parse_instance_options
from segsprout.storage.class_colors import read_class_colors
from segsprout.storage.manifest import get_file_signature
from segsprout.storage.mask_png import is_unedited_prediction
from segsprout.storage.output_directory import MASKS_DIRECTORY, SUMMARY_FILE


def export(
    folder: PathInput,
    format: str,
    to: PathInput,
    *,
    doubtful: int | None = None,
    images: PathInput | None = None,
    copy_images: bool = True,
    split_touching: bool = False,
    min_area: float | str | None = None,
    val_fraction: float | None = None,
    device: Device = "auto",
    weights: PathInput | None = None,
    display: Display | bool = False,
) -> Sequence[str]:
    """Write the masks of the output directory `folder` to the path `to`, in another `format`.

    `doubtful` limits the export to that many images from the top of `review.csv`. `images` is the image directory, if
    it has moved since the run. `device` and `weights` are for the format `probabilities`, which runs the model.
    `split_touching` and `min_area` give the objects of `measure`. `val_fraction` splits the export into a training
    and a validation set. Returns lines that say how to import the result.
    """
    _, context = parse_options({"display": display, "device": device, "weights": weights}, ExecutionOptions)
    instance_options = parse_instance_options(split_touching, min_area)
    output_path = to_absolute_path(folder)
    if format == "onnx":
        from segsprout.jobs.onnx_export import export_onnx

        if doubtful is not None or val_fraction is not None or split_touching or min_area:
            raise SegsproutError(
                "The onnx format holds a model and no masks, so --doubtful, --val-fraction, --split-touching and "
                "--min-area do not apply. Omit them."
            )
        return export_onnx(output_path, to_absolute_path(to), context.feature_context)
    summary_signature = get_file_signature(output_path / SUMMARY_FILE)
    run = read_finished_run(output_path)
    names = list(run.mask_files) if doubtful is None else _select_most_uncertain(run, doubtful, output_path)
    image_directory = find_image_directory(run, images)
    file_images = open_run_images(run, names, image_directory)
    mask_files = {name: run.mask_files[name] for name in names}
    export_path = to_absolute_path(to)
    if export_path.resolve().is_relative_to((output_path / MASKS_DIRECTORY).resolve()):
        raise SegsproutError(f"{to} is inside the run's masks directory. Choose another --to.")

    executor: Executor = context.thread_executor
    predict_probabilities = None
    if format == PROBABILITIES_FORMAT:
        context.check_device()
        model = read_model(output_path, context.feature_context)
        if model.classes != run.classes:
            raise make_changed_results_error(output_path)
        thresholds = resolve_thresholds(run.thresholds, run.classes)
        source = create_probability_source(
            output_path, model, thresholds, file_images, mask_files, set(run.review_ranking), context.thread_executor
        )
        executor = source.image_executor
        predict_probabilities = source.predict_probabilities
    check_images_unchanged(output_path, file_images, context.thread_executor)
    split = TrainingSplit({}, [])
    if val_fraction is not None:
        split = split_training_set(file_images, mask_files, val_fraction, context.thread_executor)
        names = [name for name in names if name in split.subsets]
        file_images = [image for image in file_images if image.name in split.subsets]
    unguided_names = [name for name in names if name in run.unguided_names]
    unguided_files = [mask_files[name] for name in unguided_names]
    unedited_flags = context.thread_executor.map(is_unedited_prediction, unguided_files, "Looking for edited masks")

    # One BLAS thread gives the same probabilities as the run.
    with threadpool_limits(1):
        instructions = export_masks(
            format,
            export_path,
            file_images,
            mask_files,
            run.classes,
            copy_images=copy_images,
            predicted_image_names=set(compress(unguided_names, list(unedited_flags))),
            executor=executor,
            predict_probabilities=predict_probabilities,
            class_colors=read_class_colors(output_path, run.classes),
            instance_options=instance_options,
            pixel_size=run.pixel_size,
            subsets=split.subsets,
        )
    if get_file_signature(output_path / SUMMARY_FILE) != summary_signature:
        raise SegsproutError(
            f"A run replaced the masks in {output_path} during the export, so {to} may mix the masks of both runs. "
            "Delete it, and export again."
        )
    write_export_provenance(export_path, output_path, names)
    if export_path.resolve().is_relative_to(image_directory.resolve()):
        mark_export(export_path)
    return [*instructions, *split.messages]


def _select_most_uncertain(run: FinishedRun, count: int, output_path: Path) -> list[str]:
    """Return the first `count` images of the review ranking, sorted by name."""
    if count < 1:
        raise SegsproutError(f"Cannot export {count} images. Ask for 1 or more.")
    if not run.review_ranking:
        raise SegsproutError("Every image has a labelled mask, so there is no prediction to review. Export them all.")
    names = sorted(run.review_ranking[:count])
    if any(name not in run.mask_files for name in names):
        raise make_changed_results_error(output_path)
    return names
