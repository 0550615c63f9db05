"""Training masks from bounding boxes: SAM 2.1 outlines the object in each box, and the rest is background.

The masks exist only inside `fit`, so they are never scored against, saved or exported as the user's labels. The images
keep their boxes, and prediction does not need SAM.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial

import cv2
import numpy as np

from segsprout.core.annotations import Box, DatasetAnnotations, ImageAnnotations
from segsprout.core.arrays import Array, Mask, Rgb
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError, UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.features.object_prompts import BoxPrompt, ObjectSegmenter
from segsprout.features.sam2 import Sam2Model
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.stream_balance import FOLD_STEP_MULTIPLIER
from segsprout.methods.sprout.token_samples import stack_samples
from segsprout.methods.sprout.training import fit_predictor
from segsprout.methods.sprout.training_data import build_training_data
from segsprout.methods.sprout.weak_supervision.region_features import sample_training_images

_MAX_BOXES_PER_IMAGE = 100
"""Time limit: the decoder runs once for each box."""
_MIN_THIN_CLASS_TOKENS = 20
"""Sample size limit: a few short scribbles cannot show that a class is thin."""


def add_box_outlines(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    config: SproutConfig,
    context: FeatureContext,
    executor: Executor,
) -> tuple[DatasetAnnotations, list[str]]:
    """Give up to `outlined_image_count` boxed images a mask, and return the annotations and notes for the user.

    Without SAM's weights, the annotations are returned unchanged, with a note.
    """
    selected_images = _select_images(images, annotations, config, context, executor)
    if not selected_images:
        return annotations, []
    try:
        Sam2Model(context.runtime).fetch_weights()
    except SegsproutError as error:
        return annotations, [f"The objects in the boxes were not outlined, so the masks are less precise. {error}"]

    items = [(image, annotations.images[image.name].boxes) for image in selected_images]
    pngs = executor.map(partial(_load_or_compute_png, annotations.classes, context), items, "Outlining boxes")
    outlined_annotations = dict(annotations.images)
    for image, png in zip(selected_images, pngs, strict=True):
        if png is not None:
            load_mask = partial(_decode_png, png)
            outlined_annotations[image.name] = replace(annotations.images[image.name], mask=load_mask)
    return replace(annotations, images=outlined_annotations), []


def outline_boxes(model: Sam2Model, pixels: Rgb, boxes: Sequence[Box], classes: ClassTable) -> Mask:
    """Return the (H, W) label map of SAM's mask inside each box, with smaller boxes on top, on the background class.

    Where SAM finds nothing in a box, its pixels are unlabeled instead of background.
    """
    height, width = pixels.shape[:2]
    segmenter = ObjectSegmenter(model, model.encode_image(pixels))
    label_map = np.full((height, width), classes.background_id, classes.dtype)
    for box in sorted(boxes, key=lambda box: -(box.right - box.left) * (box.bottom - box.top)):
        left, right = np.clip([box.left, box.right], 0, width).tolist()
        top, bottom = np.clip([box.top, box.bottom], 0, height).tolist()
        logits = segmenter.segment_object([BoxPrompt(left / width, top / height, right / width, bottom / height)])
        is_object = cv2.resize(logits, (width, height))[top:bottom, left:right] > 0
        if is_object.any():
            label_map[top:bottom, left:right][is_object] = box.class_id
        else:
            label_map[top:bottom, left:right] = classes.ignore_index
    return label_map


def _select_images(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    config: SproutConfig,
    context: FeatureContext,
    executor: Executor,
) -> Sequence[ImageSource]:
    """Sample the images in which everything outside the boxed objects is background, and no object is thin."""
    max_count = config.weak_supervision.outlined_image_count
    background_id = annotations.classes.background_id
    if background_id is None or max_count == 0:
        return []
    all_labels = annotations.images.values()
    boxed_count = sum(bool(labels.boxes) for labels in all_labels)
    # Outlines add little to as many images with pixel labels.
    if sum(labels.has_pixel_labels for labels in all_labels) >= min(boxed_count, max_count):
        return []
    # A class that is never boxed may be anywhere outside the boxes.
    known_ids = {background_id, *(box.class_id for labels in all_labels for box in labels.boxes)}
    if not all(labels.get_all_class_ids() <= known_ids for labels in all_labels):
        return []
    thin_ids = _find_thin_classes(images, annotations, config, context, executor)

    def can_outline(labels: ImageAnnotations) -> bool:
        if labels.mask is not None or not 0 < len(labels.boxes) <= _MAX_BOXES_PER_IMAGE:
            return False
        boxed_ids = {box.class_id for box in labels.boxes}
        return boxed_ids.isdisjoint(thin_ids) and labels.get_all_class_ids() <= {background_id, *boxed_ids}

    candidates = [image for image in images if can_outline(annotations.get_annotations(image.name))]
    return sample_training_images(candidates, annotations, max_count) if candidates else []


def _find_thin_classes(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    config: SproutConfig,
    context: FeatureContext,
    executor: Executor,
) -> set[int]:
    """Return the classes that a quick fit on the pixel labels finds to be thin. SAM outlines those far too widely."""
    labeled_images = [image for image in images if annotations.get_annotations(image.name).has_pixel_labels]
    if not labeled_images:
        return set()
    config = config.replace_field("token_classifier.augmented_image_count", 0)
    data = build_training_data(labeled_images, annotations, config, context, executor)
    if not data.token_samples:
        return set()
    predictor = fit_predictor(replace(data, self_training_images=(), ignored_samples=()), FOLD_STEP_MULTIPLIER)
    token_counts = np.count_nonzero(stack_samples(data.token_samples, data.class_ids).soft_labels, axis=0)
    return set(data.class_ids[predictor.decoder.is_class_thin & (token_counts >= _MIN_THIN_CLASS_TOKENS)].tolist())


def _load_or_compute_png(
    classes: ClassTable, context: FeatureContext, item: tuple[ImageSource, tuple[Box, ...]]
) -> Array | None:
    """Return the cached result of `outline_boxes` as the uint8 bytes of a PNG, or None if the image is unreadable."""
    image, boxes = item
    model = Sam2Model(context.runtime)

    def compute_entry() -> dict[str, Array]:
        return {"png": cv2.imencode(".png", outline_boxes(model, image.read(), boxes, classes))[1]}

    try:
        box_values = np.array([astuple(box) for box in boxes]).tolist()
        key = f"{image.digest} {classes.background_id} {classes.ignore_index} {box_values}"
        digest = hashlib.sha256(key.encode()).hexdigest()
        return context.cache.get_or_compute(f"{model.cache_namespace}-boxes", digest, compute_entry)["png"]
    except UnreadableImageError:
        return None


def _decode_png(png: Array) -> Mask:
    return np.asarray(cv2.imdecode(png, cv2.IMREAD_UNCHANGED))
