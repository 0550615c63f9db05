"""The arguments of `Model.predict` and `Model.predict_batch`: paths, arrays, encoded bytes and file objects."""

from collections.abc import Iterable, Mapping
from io import BytesIO
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from segsprout.core.errors import SegsproutError, UnreadableImageError
from segsprout.imaging.color_conversion import RasterConverter
from segsprout.imaging.decoders import open_raster
from segsprout.imaging.raster import DECODE_ERRORS
from segsprout.imaging.sources import ArrayImage, FileImage, ImageSettings, ImageSource
from segsprout.imaging.stacks import select_frames
from segsprout.jobs.config import is_path
from segsprout.jobs.inputs import ImageInputs
from segsprout.jobs.stack_prediction import list_stack_slices

_MAX_COLOR_BANDS = 4
"""A 3-D array with at most this many values on its last axis is one image, and not a batch of gray ones."""
_MANY_IMAGES_MESSAGE = (
    "predict takes one image. For a directory, a list or the path of a stack, use predict_batch or segsprout.apply."
)
_BUFFER_TYPES = (bytes, bytearray, memoryview)


def open_image(image: Any, settings: ImageSettings) -> ImageSource:
    """Convert the argument of `predict`, or an item of `iter_batch_images`, to an image."""
    if isinstance(image, FileImage):
        return image
    if _is_encoded(image):
        return _decode_bytes(_read_bytes(image), settings)
    inputs = ImageInputs.from_argument(image)
    if inputs.directory is not None and not inputs.directory.exists():
        raise SegsproutError(f"There is no image {inputs.directory}.")
    sources = inputs.create_images(settings) if inputs.is_single else []
    if len(sources) != 1:
        raise SegsproutError(_MANY_IMAGES_MESSAGE)
    return sources[0]


def iter_batch_images(images: Any, settings: ImageSettings) -> Iterable[Any]:
    """Return the items of the argument of `predict_batch`, lazily, in a form that another thread can open later.

    A generator may reuse its buffer or close its file as soon as it is advanced, so each item is copied first.
    """
    if is_path(images):
        return ImageInputs.from_argument(images).create_images(settings)
    shape = getattr(images, "shape", None)
    is_single_array = shape is not None and (len(shape) < 3 or (len(shape) == 3 and shape[2] <= _MAX_COLOR_BANDS))
    if is_single_array or _is_encoded(images) or not isinstance(images, Iterable):
        raise SegsproutError("predict_batch takes a directory or an iterable of images. For one image, use predict.")
    items = images.values() if isinstance(images, Mapping) else images
    groups = (select_frames(list_stack_slices(item, settings)) or [_copy_image(item)] for item in items)
    return chain.from_iterable(groups)


def _is_encoded(image: Any) -> bool:
    return isinstance(image, _BUFFER_TYPES) or hasattr(image, "read")


def _copy_image(image: Any) -> Any:
    if _is_encoded(image):
        return _read_bytes(image)
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def _read_bytes(image: Any) -> bytes:
    """Return the content of a buffer, or of a file object from its current position."""
    try:
        content = image if isinstance(image, _BUFFER_TYPES) else image.read()
    except ValueError as error:
        raise SegsproutError(f'The file object cannot be read: {error}. Pass a file that is open as "rb".') from error
    if not isinstance(content, _BUFFER_TYPES):
        raise SegsproutError(f'The file object returns {type(content).__name__}, not bytes. Open the file as "rb".')
    return bytes(content)


def _is_tiff_stack(content: bytes) -> bool:
    from segsprout.imaging.tiff import TiffIndex

    return TiffIndex(BytesIO(content)).layout.is_stack


def _decode_bytes(content: bytes, settings: ImageSettings) -> ArrayImage:
    """Decode the content of an image file, with the same result as from a path."""
    if not content:
        raise UnreadableImageError("The image has 0 bytes. If a file object was read before, call its seek(0) first.")
    try:
        raster = open_raster(BytesIO(content), settings.page_number)
        if settings.page is None and raster.page_count > 1 and _is_tiff_stack(content):
            raise SegsproutError(_MANY_IMAGES_MESSAGE)
        height, width = raster.shape
        if not 0 < height * width <= settings.max_megapixels * 1e6:
            raise ValueError(
                f"it has {width:,}×{height:,} pixels, and the model's limit is {settings.max_megapixels:,g} megapixels"
            )
        return ArrayImage("0", RasterConverter(raster, settings).convert_image(), settings)
    except DECODE_ERRORS as error:
        reason = str(error) or type(error).__name__
        raise UnreadableImageError(f"The bytes cannot be read as an image: {reason.rstrip('.')}.") from error
