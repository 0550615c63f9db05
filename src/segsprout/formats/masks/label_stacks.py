"""Label stacks: one TIFF file or array that has a mask or scribble image for each slice of a stack.

People label a few slices and leave the others blank, so a blank slice is unlabeled and not background.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.text import format_count
from segsprout.formats.masks.decoding import WHITE, MaskData, extract_values, open_mask_raster
from segsprout.formats.masks.label_slice import LabelSlice, open_page_reader
from segsprout.formats.source import AnnotationSource, exceeds_size_limit
from segsprout.formats.source_files import SourceFile, wrap_parse_errors
from segsprout.formats.stack_references import StackReference, has_file_labels
from segsprout.imaging.decoders import TIFF_SIGNATURES
from segsprout.imaging.sources import FileImage, ImageSource
from segsprout.imaging.stacks import SliceImage

_BLANK_VALUES = (0, 255, 65535, WHITE)
"""The values with which tools fill a new label image, besides the negative sentinels."""
_MAX_COLOR_BANDS = 4


class SliceLabel(NamedTuple):
    """The labels of one image."""

    image: ImageSource
    data: MaskData


class _LabelStack(NamedTuple):
    """The slices of a label file or array in stored order. `axes` is empty for an array."""

    slices: Sequence[MaskData]
    sizes: tuple[int, ...]
    axes: str = ""


def split_label_stack(image: ImageSource, data: SourceFile | Array, source: AnnotationSource) -> list[SliceLabel]:
    """Pair the slices of a label stack, other than the blank ones, with those of the stack that `image` refers to.

    If `image` is not a `StackReference`, the result is the one pair. Raises `SegsproutError` if the depths differ.
    """
    if not isinstance(image, StackReference):
        return [SliceLabel(image, data)]
    if isinstance(data, SourceFile):
        label_name, labels = data.name, _read_label_file(data, image)
    else:
        label_name, labels = f"the array for {image.stack_name}", _split_label_array(data, image)
    if len(labels.slices) == 1 and has_file_labels(image.default_slice):
        return [SliceLabel(image.default_slice, data)]
    numbers = _find_slice_numbers(labels, image)
    if numbers is None:
        raise source.make_error(_describe_depth_mismatch(label_name, labels, image))
    pairs = [
        SliceLabel(image.slices[number], label_slice)
        for number, label_slice in zip(numbers, labels.slices, strict=True)
        if number in image.slices
    ]
    return _drop_blank_slices(pairs, label_name, source)


def check_slices_are_not_channels(
    image: ImageSource, label_name: str, page_count: int, source: AnnotationSource
) -> None:
    """Raise `SegsproutError` if a label file of `page_count` pages belongs to one image with as many channels.

    Without `axes`, tifffile declares the slices of an ImageJ or OME file to be channels.
    """
    if page_count <= _MAX_COLOR_BANDS or not isinstance(image, FileImage) or image.settings.page is not None:
        return
    with image.open() as raster:
        band_count = raster.band_count
    if band_count == page_count:
        raise source.make_error(
            f"{label_name} has {page_count} slices, but {image.name} declares its {band_count} planes to be the "
            "channels of one image. If they are slices, save it so: with Image > Properties in Fiji, or with "
            "metadata={'axes': 'ZYX'} in tifffile. To read only the first page of the labels, pass --page 1."
        )


def _read_label_file(file: SourceFile, reference: StackReference) -> _LabelStack:
    with wrap_parse_errors(file, "a label stack"):
        with file.open() as stream:
            if stream.read(2) not in TIFF_SIGNATURES:
                return _LabelStack([file], (1,))
        with open_page_reader(file) as (reader, stream):
            layout = reader.layout
            first_page = layout.pages[0]
            plane_count = reader.count_planes(first_page)
    if len(layout.pages) == 1 and plane_count == len(reference.slices) > 1:
        # Without declared axes, tifffile stores 3 or 4 slices as color planes, and for ImageJ any number as channels.
        return _LabelStack([LabelSlice(file, first_page, plane) for plane in range(plane_count)], (plane_count,))
    return _LabelStack([LabelSlice(file, page) for page in layout.pages], layout.sizes, layout.axes)


def _split_label_array(array: Array, reference: StackReference) -> _LabelStack:
    """Split (..., H, W) values or (..., H, W, 3 or 4) colors into views of their slices."""
    has_colors = array.ndim > 2 and array.shape[-1] <= _MAX_COLOR_BANDS and array.shape[-2:] != reference.shape
    sizes = array.shape[: -3 if has_colors else -2]
    return _LabelStack([array[index] for index in np.ndindex(sizes)], tuple(size for size in sizes if size > 1) or (1,))


def _find_slice_numbers(labels: _LabelStack, reference: StackReference) -> Sequence[int] | None:
    """Return the number of the image slice that each label slice belongs to, or None if the shapes disagree.

    The labels cover either all slices or, like an export, those that `--frame-step` selects.
    """
    image = reference.default_slice
    if not isinstance(image, SliceImage):
        return _find_predicted_numbers(len(labels.slices), sorted(reference.slices))
    stack = image.stack
    for frame_step in (1, image.settings.frame_step):
        sizes = stack.compute_sampled_sizes(frame_step)
        sizes_by_axis = dict(zip(stack.axes, sizes, strict=True))
        if sorted(labels.axes) == sorted(stack.axes) and labels.sizes == tuple(map(sizes_by_axis.get, labels.axes)):
            axes = labels.axes
        elif labels.sizes == sizes or (1 in (len(sizes), len(labels.sizes)) and len(labels.slices) == math.prod(sizes)):
            axes = stack.axes
        else:
            continue
        indices = [stack.list_sampled_indices(axis, frame_step) for axis in axes]
        return [stack.get_number(dict(zip(axes, index, strict=True))) for index in itertools.product(*indices)]
    return None


def _find_predicted_numbers(label_count: int, predicted_numbers: Sequence[int]) -> Sequence[int] | None:
    """Like `_find_slice_numbers` for `score`, which knows only the sorted numbers of the slices that were predicted."""
    if label_count == len(predicted_numbers):
        return predicted_numbers
    frame_step = max(np.diff(predicted_numbers), default=math.inf)
    return range(1, label_count + 1) if 0 <= label_count - predicted_numbers[-1] < frame_step else None


def _describe_depth_mismatch(label_name: str, labels: _LabelStack, reference: StackReference) -> str:
    image = reference.default_slice
    if isinstance(image, SliceImage):
        image_depth = _format_depth(image.stack.sizes, image.stack.axes)
    else:
        image_depth = _format_depth((max(reference.slices),), "")
    message = (
        f"{label_name} has {_format_depth(labels.sizes, labels.axes)}, but {reference.stack_name} has {image_depth}. "
        "A label stack needs the depth of its image, with unlabelled slices left blank. To label single slices, save "
        f"each under its number, as in {reference.stack_name}/1.png."
    )
    if len(labels.slices) == 1 and isinstance(image, SliceImage) and not image.stack.is_video:
        message += " To read only the first page of each file, pass --page 1."
    return message


def _format_depth(sizes: Sequence[int], axes: str) -> str:
    """Format the sizes of a stack, as in "30 slices" or "30 slices (T 5 × Z 6)"."""
    text = format_count(math.prod(sizes), "slice")
    if len(sizes) == 1:
        return text
    lengths = (f"{axis} {size}".strip() for axis, size in itertools.zip_longest(axes, sizes, fillvalue=""))
    return f"{text} ({' × '.join(lengths)})"


def _drop_blank_slices(pairs: Sequence[SliceLabel], label_name: str, source: AnnotationSource) -> list[SliceLabel]:
    """Remove the slices that are filled with the blank value: that of `--blank`, or the commonest plausible one."""
    options = source.context.options
    if source.kind == "masks" and options.empty == "background":
        return list(pairs)
    fill_values = list(source.context.executor.map(_read_fill_value, pairs, "Reading label stack"))
    counts = Counter(value for value in fill_values if value is not None and (value < 0 or value in _BLANK_VALUES))
    blank_value = max(counts, key=lambda value: (counts[value], value == 0), default=None)
    if source.kind == "scribbles" and options.blank is not None:
        blank_value = options.blank
    labeled_pairs = [
        pair for pair, value in zip(pairs, fill_values, strict=True) if value is None or value != blank_value
    ]
    if not labeled_pairs:
        source.add_warning("skipped label stacks in which every slice is blank", label_name)
    elif len(labeled_pairs) < len(pairs):
        alternative = ", unless you pass --empty background" if source.kind == "masks" and blank_value == 0 else ""
        source.add_note(
            f"the blank slices of label stacks count as unlabelled{alternative}",
            f"{len(pairs) - len(labeled_pairs):,} of {len(pairs):,} in {label_name}",
        )
    return labeled_pairs


def _read_fill_value(pair: SliceLabel) -> int | None:
    """Return the value, as `extract_values` defines it, that all pixels of a slice have. None if they differ."""
    extremes = set()
    with open_mask_raster(pair.data, array_name=f"The mask of {pair.image.name}") as raster:
        if exceeds_size_limit(raster.shape, pair.image):
            return None
        for strip in raster.read_strips():
            values = extract_values(strip, raster, by_color=raster.band_count >= 3)
            extremes |= {int(values.min()), int(values.max())}
    return extremes.pop() if len(extremes) == 1 else None
