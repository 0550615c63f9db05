"""What the name of a whole stack or video refers to in an annotation file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from segsprout.core.errors import SegsproutError
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage, split_slice_name


@dataclass(frozen=True, eq=False)
class StackReference:
    """The match of a stack's file name. As an `ImageSource`, it is `default_slice`.

    Attributes:
        stack_name: The name of the file.
        slices: The images of the stack by 1-based number. For `score` they are predicted masks, and may have gaps.
        default_slice: The first slice, unless another one was read with `--page` under the file's name.
    """

    stack_name: str
    slices: Mapping[int, ImageSource]
    default_slice: ImageSource

    def __getattr__(self, name: str) -> Any:
        return getattr(self.default_slice, name)


def split_image_name(name: str) -> tuple[str, int | None]:
    """Like `split_slice_name`, but also for the mask path of a slice, which is its name in `score`."""
    stack_name, number = split_slice_name(name.removesuffix(".png"))
    return (name, None) if number is None else (stack_name, number)


def group_by_file(images: Iterable[ImageSource]) -> dict[str, ImageSource]:
    """Return the images by file name, with one `StackReference` in place of the slices of each stack."""
    images_by_file: dict[str, ImageSource] = {}
    slices_by_stack: dict[str, dict[int, ImageSource]] = defaultdict(dict)
    for image in images:
        file_name, number = split_image_name(image.name)
        if number is None:
            images_by_file[file_name] = image
        else:
            slices_by_stack[file_name][number] = image
    for stack_name, slices in slices_by_stack.items():
        default_slice = next(filter(has_file_labels, slices.values()), slices[min(slices)])
        images_by_file[stack_name] = StackReference(stack_name, slices, default_slice)
    return images_by_file


def has_file_labels(image: ImageSource) -> bool:
    """Return whether `image` is the slice that a two-dimensional label with the name of its file stands for."""
    return isinstance(image, SliceImage) and image.has_file_labels


def list_tagged_images(image: ImageSource) -> Sequence[ImageSource]:
    """Return the images that tags for `image` apply to: all slices if they name a whole stack."""
    return list(image.slices.values()) if isinstance(image, StackReference) else [image]


def resolve_shape_image(image: ImageSource) -> ImageSource:
    """Return the image that shapes for `image` were drawn on. Annotation tools show the first page of a TIFF file."""
    if not isinstance(image, StackReference):
        return image
    if isinstance(image.default_slice, SliceImage) and image.default_slice.stack.is_video:
        raise SegsproutError(
            f"Some shapes refer to the whole video {image.stack_name}. Refer to each frame by its number, counted from "
            f"1, as in {image.default_slice.name}."
        )
    return image.default_slice
