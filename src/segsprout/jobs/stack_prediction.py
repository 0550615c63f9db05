"""The result of `Model.predict` for a stack or a video: the predictions of its slices as one array."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.imaging.sources import FileImage, ImageSettings, list_file_images
from segsprout.imaging.stacks import SliceImage, split_into_slices
from segsprout.jobs.config import is_path, to_absolute_path

MAX_VOLUME_BYTES = 2 * 10**9


def list_stack_slices(image: Any, settings: ImageSettings) -> list[SliceImage]:
    """Return all slices of `image` if it is the path of a stack or a video, and otherwise an empty list."""
    if not is_path(image):
        return []
    path = to_absolute_path(image)
    if not isinstance(split_into_slices(FileImage(path.name, path, settings))[0], SliceImage):
        return []
    return [source for source in list_file_images({path.name: path}, settings) if isinstance(source, SliceImage)]


def assemble_volume(slices: Sequence[SliceImage], results: Iterable[Array]) -> Array:
    """Copy the (H, W, ...) result of each of a stack's `slices` into one array of shape (*stack.sizes, H, W, ...).

    Raises `SegsproutError` if the slices differ in size, or if the array would exceed `MAX_VOLUME_BYTES`.
    """
    stack = slices[0].stack
    hint = "Use predict_batch, which yields one mask per slice, or segsprout.apply."
    if len({image.shape for image in slices}) > 1:
        raise SegsproutError(f"The pages of {stack.path} differ in size, so they do not form one array. {hint}")
    remaining_results = iter(results)
    first_result = next(remaining_results)
    byte_count = stack.slice_count * first_result.nbytes
    if byte_count > MAX_VOLUME_BYTES:
        raise SegsproutError(
            f"The result for {stack.path} would take {byte_count / 1e9:,.1f} GB, above the limit of "
            f"{MAX_VOLUME_BYTES / 1e9:g} GB. {hint}"
        )
    volume = np.empty((stack.slice_count, *first_result.shape), first_result.dtype)
    volume[0] = first_result
    for index, result in enumerate(remaining_results, 1):
        volume[index] = result
    return volume.reshape(*stack.sizes, *first_result.shape)
