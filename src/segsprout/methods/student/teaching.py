"""The choice of the images from which a student learns, and the teacher's predictions for them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations
from segsprout.core.arrays import Array, Mask
from segsprout.core.cache import FeatureCache
from segsprout.core.classes import get_ignore_index
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_evenly
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.window_decoder import WindowDecoder
from segsprout.imaging.windows import (
    MAX_INPUT_PIXELS,
    ImageCrop,
    Window,
    count_pixels,
    make_tile_grid,
    select_decode_executor,
)
from segsprout.methods.probabilities import validate_probability_size
from segsprout.methods.sprout.encoder import create_image_rng
from segsprout.methods.student.config import StudentConfig
from segsprout.methods.tiling import TiledPredictor, TrainingScale
from segsprout.methods.tiling.inference import AnnotatedImage
from segsprout.methods.tiling.nodata import fill_image

_MAX_HELD_OUT_PROBABILITIES = 100_000
"""The number of pixels times classes that are kept of each held-out image."""
_MAX_HELD_OUT_PIXELS = 10_000
_MAX_SCALE_PROBE_IMAGES = 5


@dataclass(frozen=True)
class ProbabilitySample:
    """N uniformly sampled pixels: their row-major indices, and the teacher's (N, C) and (N,) probabilities."""

    pixel_indices: Array
    probabilities: Array
    annotation_probabilities: Array


@dataclass(frozen=True)
class LabeledImage:
    """An input of at most `MAX_INPUT_PIXELS` whose no-data pixels are filled, and the teacher's prediction for it."""

    image: ImageSource
    label_map: Mask
    """(H, W), with the ignore index at no-data pixels."""
    source_name: str = ""
    """The name of the image in the dataset, of which `image` may be a tile."""
    novelty: float = 0
    sample: ProbabilitySample | None = None
    """Present if the image is held out."""


def is_downscaled(shape: Sequence[int], scale: TrainingScale) -> bool:
    """Return whether an image is too large to be an input, but has about the field of view of the training images."""
    return count_pixels(shape) > MAX_INPUT_PIXELS and scale.is_near_training_size(shape)


def select_scale(images: Sequence[ImageSource], teacher: TiledPredictor) -> TrainingScale:
    """Return the teacher's scale, or that of the `images` that it could tile if it downscales most of them instead."""
    scale = teacher.scale
    large_images = [
        image
        for image in images
        if count_pixels(image.shape) > MAX_INPUT_PIXELS and not is_downscaled(image.shape, scale)
    ]
    is_tiled = []
    for image in sample_evenly(large_images, _MAX_SCALE_PROBE_IMAGES):
        with suppress(UnreadableImageError):
            is_tiled.append(bool(teacher.select_tiles(WindowDecoder(image))))
    if 2 * sum(is_tiled) >= len(is_tiled):
        return scale
    return TrainingScale.from_shapes([image.shape for image in large_images])


def select_inputs(
    images: Sequence[ImageSource], scale: TrainingScale, config: StudentConfig, cache: FeatureCache
) -> list[ImageSource]:
    """Sample images evenly, up to the teacher's budget. A large image is downscaled or tiled, as in prediction."""
    min_count, max_count = config.image_count_range
    inputs: list[ImageSource] = []
    tiled_images = []
    for image in sample_evenly(images, max_count):
        if count_pixels(image.shape) <= MAX_INPUT_PIXELS:
            inputs.append(image)
        elif is_downscaled(image.shape, scale):
            inputs.append(ImageCrop(image.name, image, Window.from_image_shape(image.shape), cache))
        else:
            tiled_images.append(image)
    for image in sample_evenly(tiled_images, min_count):
        inputs += _sample_tiles(image, scale, max_count, cache)
    pixel_count = sum(count_pixels(image.shape) for image in inputs)
    count = config.teacher_pixel_count * len(inputs) // max(pixel_count, 1)
    return sample_evenly(inputs, min(max(count, min_count), max_count))


def label_inputs(
    inputs: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    teacher: TiledPredictor,
    config: StudentConfig,
    executor: Executor,
) -> list[LabeledImage]:
    """Predict the results of `select_inputs`, and hold out some that have no annotations.

    Annotated pixels keep their class. An input that is unreadable, or has no valid pixel, is left out.
    """
    crops_by_source: dict[str, list[ImageCrop]] = {}
    items: list[AnnotatedImage] = []
    for image in inputs:
        if isinstance(image, ImageCrop):
            crops_by_source.setdefault(image.source.name, []).append(image)
            source_annotations = annotations.get_annotations(image.source.name)
            items.append((image, image.window.extract_annotations(source_annotations, keep_tags=False)))
        else:
            items.append((image, annotations.get_annotations(image.name)))
    crop_groups = list(crops_by_source.values())
    decode_executor = select_decode_executor(executor, [crops[0].source for crops in crop_groups])
    list(decode_executor.map(_cache_crops, crop_groups, "Tiling large images"))

    unannotated_names = [image.name for image, image_annotations in items if image_annotations == NO_ANNOTATIONS]
    held_out_count = max(round(config.held_out_fraction * len(unannotated_names)), 1)
    held_out_names = frozenset(sample_evenly(unannotated_names, held_out_count))
    label_input = partial(_label_input, teacher, len(annotations.classes), held_out_names)
    results = executor.map(label_input, items, "Predicting the student's training masks")
    return [result for result in results if result is not None]


def _sample_tiles(image: ImageSource, scale: TrainingScale, max_count: int, cache: FeatureCache) -> list[ImageCrop]:
    """Return random tiles that have valid pixels. An even sample could fall into a few columns of the grid."""
    windows = make_tile_grid(image.shape, (scale.height, scale.width), overlap=0)
    try:
        is_valid = WindowDecoder(image).is_valid if image.may_have_nodata else None
    except UnreadableImageError:
        return []
    if is_valid is not None:
        windows = [window for window in windows if window.crop_array(is_valid).any()]
    indices = np.sort(create_image_rng(image.name).permutation(len(windows))[:max_count])
    return [ImageCrop(f"{image.name}#{index}", image, windows[index], cache) for index in indices]


def _cache_crops(crops: Sequence[ImageCrop]) -> None:
    """Write the crops of one image to their cache, so that the image is decoded only once."""
    try:
        decoder = WindowDecoder(crops[0].source)
        for crop in crops:
            crop.decode(decoder)
    except UnreadableImageError:
        # `_label_input` leaves these crops out.
        return


def _label_input(
    teacher: TiledPredictor, class_count: int, held_out_names: frozenset[str], item: AnnotatedImage
) -> LabeledImage | None:
    image, annotations = item
    is_held_out = image.name in held_out_names
    if is_held_out:
        validate_probability_size(image.name, count_pixels(image.shape), class_count)
    try:
        prediction = teacher.predict(image, annotations, with_probabilities=is_held_out)
    except UnreadableImageError:
        return None
    valid_indices = np.flatnonzero(prediction.mask != get_ignore_index(prediction.mask.dtype))
    if not len(valid_indices):
        return None
    sample = None
    if prediction.probabilities is not None:
        sample_count = min(_MAX_HELD_OUT_PROBABILITIES // class_count, _MAX_HELD_OUT_PIXELS)
        indices = create_image_rng(image.name).choice(valid_indices, sample_count)
        annotation_probabilities = np.ones(sample_count, np.float32)
        if prediction.annotation_probability is not None:
            annotation_probabilities = resize_nearest(prediction.annotation_probability, image.shape).ravel()[indices]
        probabilities = prediction.probabilities.reshape(-1, class_count)[indices]
        sample = ProbabilitySample(indices, probabilities, annotation_probabilities)
    source = image.source if isinstance(image, ImageCrop) else image
    return LabeledImage(fill_image(image), prediction.mask, source.name, prediction.novelty, sample)
