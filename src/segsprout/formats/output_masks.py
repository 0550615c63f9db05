"""Reading a file in an output directory's `masks/`, which a user may have edited since the run."""

from pathlib import Path

import numpy as np

from segsprout.core.arrays import Mask
from segsprout.core.classes import ClassTable, get_ignore_index
from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_image_size
from segsprout.formats.masks.decoding import read_mask, run_length_encode


def read_output_mask(path: Path, image_shape: tuple[int, int], classes: ClassTable) -> Mask:
    """Read an (H, W) mask, validate its size and values, and convert it to the dtype of `classes`."""
    mask = read_mask(path)
    hint = "Repeat the run, which reports how to repair it."
    if mask.shape != image_shape:
        raise SegsproutError(
            f"{path} is {format_image_size(mask.shape)}, but its image is {format_image_size(image_shape)}. {hint}"
        )
    # An image editor may have saved the mask with another bit depth, and so with another ignore index.
    file_ignore_index = get_ignore_index(mask.dtype) if mask.dtype.kind == "u" else -1
    run_values, _ = run_length_encode(mask)
    invalid_values = run_values[(run_values >= len(classes)) & (run_values != file_ignore_index)]
    if invalid_values.size:
        raise SegsproutError(f"{path} contains the value {invalid_values[0]}, which is not a class id. {hint}")
    dtype = classes.dtype
    if mask.dtype == dtype:
        return mask
    return np.where(mask == file_ignore_index, dtype.type(classes.ignore_index), mask.astype(dtype))
