"""`suggest`: which images to annotate next. The selection itself is in `evaluation.active_learning`."""

from pathlib import Path
from typing import Any, Unpack

from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_count
from segsprout.evaluation.active_learning import select_images_to_annotate
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.jobs.config import ExecutionContext, Options, PathInput, RunConfig, parse_options, to_absolute_path
from segsprout.jobs.dataset import Dataset, load_dataset
from segsprout.jobs.label_sources import restore_label_sources
from segsprout.jobs.stored_annotations import merge_stored_annotations, open_studio_annotations
from segsprout.storage.image_identity import ImageIdentityChecker
from segsprout.storage.locking import lock_output_directory
from segsprout.storage.mask_store import scan_masks


def suggest(images: Any, n: int, *, out: PathInput | None = None, **options: Unpack[Options]) -> list[str]:
    """Return the names of the `n` images that are most useful to annotate next, given any existing labels.

    The edited masks and the studio's annotations in the output directory `out` count as labels too. So do the label
    files of its last run, if no labels are passed. The results and annotations in `out` are not changed.
    """
    config, context = parse_options(options)
    if n < 1:
        raise SegsproutError(f"Cannot suggest {n} images. Ask for 1 or more.")
    if out is not None and not (to_absolute_path(out) / STATE_DIRECTORY_NAME).is_dir():
        raise SegsproutError(f"{out} is not an output directory. Name the --out of a run or of the studio.")
    with context.open_executor() as executor:
        if out is None:
            dataset = load_dataset(images, config, context.thread_executor)
        else:
            dataset = _load_with_stored_annotations(images, to_absolute_path(out), config, context)
        dataset.report_messages(context.display)
        feature_context = context.feature_context.restrict_cache(dataset.pictures)
        names = select_images_to_annotate(
            dataset.pictures, dataset.labels, n, config.settings, feature_context, executor
        )
    if len(names) < n:
        context.display.say(f"There are no more than {format_count(len(names), 'image')} to suggest.")
    return names


def _load_with_stored_annotations(
    images: Any, output_path: Path, config: RunConfig, context: ExecutionContext
) -> Dataset:
    """Load the dataset with the annotations that the next run in `output_path` would train on."""
    with lock_output_directory(output_path, context.display) as output:
        config = restore_label_sources(config, output)
        dataset = load_dataset(images, config, context.thread_executor, output=output)
        store = open_studio_annotations(dataset, output)
        identity_checker = ImageIdentityChecker(output_path, dataset.pictures, read_only=True)
        return merge_stored_annotations(dataset, output, scan_masks(output), store, identity_checker)
