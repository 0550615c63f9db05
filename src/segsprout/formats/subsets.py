"""Writing an export as a training set and a validation set, in a format that has no notion of its own for those."""

from collections.abc import Callable
from dataclasses import replace

from segsprout.formats.export_context import ExportContext

TRAINING_SUBSET = "train"
VALIDATION_SUBSET = "val"
DEFAULT_SUBSET = "default"
"""CVAT's name for the images of an export that is not split."""


def split_by_subset(context: ExportContext) -> dict[str, ExportContext]:
    """Return a context with the images of each subset, by subset name. Without a split, that is `DEFAULT_SUBSET`."""
    if not context.subsets:
        return {DEFAULT_SUBSET: context}
    return {
        subset: replace(context, images=[image for image in context.images if context.subsets[image.name] == subset])
        for subset in (TRAINING_SUBSET, VALIDATION_SUBSET)
    }


def write_subset_directories(context: ExportContext, write_dataset: Callable[[ExportContext], list[str]]) -> list[str]:
    """Write each subset as a complete export in a directory of its name, and return the distinct messages."""
    messages = [f"{TRAINING_SUBSET}/ and {VALIDATION_SUBSET}/ are each a complete export."]
    for subset, subset_context in split_by_subset(context).items():
        (context.staging_directory / subset).mkdir()
        messages += write_dataset(
            replace(
                subset_context,
                staging_directory=context.staging_directory / subset,
                output_directory=context.output_directory / subset,
            )
        )
    return list(dict.fromkeys(messages))
