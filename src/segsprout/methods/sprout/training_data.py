"""Extraction of the training set from a dataset, in memory that does not grow with the number of images."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations, ImageAnnotations
from segsprout.core.arrays import Array
from segsprout.core.classes import ClassTable
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_evenly
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext
from segsprout.methods.sprout.augmentation import AugmentedImage, augment_images
from segsprout.methods.sprout.bands import fit_band_transform, select_bands
from segsprout.methods.sprout.coarse_decoder import ColorMap
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.encoder import FeatureEncoder, create_image_rng, fit_encoder
from segsprout.methods.sprout.ignore_regions import extract_ignored_samples
from segsprout.methods.sprout.pixel_decoder import PixelMap
from segsprout.methods.sprout.pixel_features import ScaleSpace
from segsprout.methods.sprout.pixel_training import LabeledPixels, SampledImage, sample_labeled_pixels
from segsprout.methods.sprout.token_samples import TokenSamples, compute_token_class_areas, count_images_per_class
from segsprout.solvers.pca import PCATransform

# Limits on memory and time, over all images.
_MAX_TOKEN_SAMPLES = 150_000
_MAX_PIXEL_SAMPLES = 60_000
_MAX_PIXEL_TARGET_VALUES = 10_000_000
"""The number of sampled pixels times the number of classes."""
_MAX_PIXEL_SAMPLE_IMAGES = 100
_MAX_SELF_TRAINING_IMAGES = 200
_SELF_TRAINING_IMAGES_PER_LABELED_IMAGE = 16

_FOLD_COUNT = 3
_BLOCK_FOLDS = np.add.outer(np.arange(6), np.arange(6)) % _FOLD_COUNT
"""If only one image has pixel labels, this grid of folds is stretched over it."""


@dataclass(frozen=True)
class TrainingData:
    """Everything that `training.fit_supervised` needs; it reads no image."""

    config: SproutConfig
    encoder: FeatureEncoder
    band_transform: PCATransform | None
    """None if no image has pixel labels."""
    classes: ClassTable
    token_samples: Sequence[TokenSamples]
    """The labeled tokens of each pixel-labeled image and of each of its augmented copies."""
    ignored_samples: Sequence[TokenSamples]
    """The tokens that masks leave at the ignore index."""
    labeled_images: Sequence[SampledImage]
    """The training set of the pixel stream."""
    self_training_images: Sequence[SampledImage]
    """Empty if self-training does not run."""
    embeddings: Mapping[str, Array]
    """The embeddings of labeled images, by image name."""

    @property
    def band_count(self) -> int:
        return 0 if self.band_transform is None else len(self.band_transform.basis)

    @property
    def class_ids(self) -> Array:
        """(C,) ascending ids of the classes in `token_samples`, which must not be empty."""
        return np.unique(np.concatenate([part.class_ids for part in self.token_samples]))

    def exclude_images(self, image_names: Collection[str]) -> "TrainingData":
        """Return the data without these images. The encoder and the band transform, which use no label, are kept."""
        excluded = set(image_names)
        return replace(
            self,
            token_samples=[part for part in self.token_samples if part.image_name not in excluded],
            ignored_samples=[part for part in self.ignored_samples if part.image_name not in excluded],
            labeled_images=[image for image in self.labeled_images if image.image_name not in excluded],
            self_training_images=[image for image in self.self_training_images if image.image_name not in excluded],
            embeddings={name: embedding for name, embedding in self.embeddings.items() if name not in excluded},
        )


@dataclass(frozen=True)
class SamplingTask:
    """An image to sample, its annotations, and the fold of each block of a grid that is stretched over it."""

    image: AugmentedImage
    annotations: ImageAnnotations
    fold_grid: Array = field(default_factory=_BLOCK_FOLDS.copy)


def build_training_data(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    config: SproutConfig,
    context: FeatureContext,
    executor: Executor,
) -> TrainingData:
    """Fit the encoder, and sample the tokens and pixels of the pixel-labeled images and of those for self-training.

    Tags and boxes yield no samples here; their images only count as labeled when the encoder is fitted.
    """
    annotated = [image for image in images if annotations.get_annotations(image.name) != NO_ANNOTATIONS]
    unannotated = [image for image in images if annotations.get_annotations(image.name) == NO_ANNOTATIONS]
    pixel_labeled = [image for image in annotated if annotations.get_annotations(image.name).has_pixel_labels]
    encoder, embeddings = fit_encoder(annotated, unannotated, config.encoder, context, executor)
    data = TrainingData(config, encoder, None, annotations.classes, [], [], [], [], embeddings)
    if not pixel_labeled:
        return data

    fold_grids = {image.name: np.full((1, 1), index % _FOLD_COUNT) for index, image in enumerate(pixel_labeled)}
    if len(pixel_labeled) == 1:
        fold_grids[pixel_labeled[0].name] = _BLOCK_FOLDS

    def make_task(image: AugmentedImage) -> SamplingTask:
        return SamplingTask(image, annotations.get_annotations(image.name), fold_grids.get(image.name, _BLOCK_FOLDS))

    augmented = augment_images(pixel_labeled, config.token_classifier.augmented_image_count)
    extract_tokens = partial(_extract_token_samples, encoder, max(_MAX_TOKEN_SAMPLES // len(augmented), 16))
    token_samples = []
    ignored_samples = []
    results = executor.map(extract_tokens, [make_task(image) for image in augmented], "Extracting training samples")
    for image, (labeled_parts, ignored_parts, embedding) in zip(augmented, results, strict=True):
        token_samples += labeled_parts
        ignored_samples += ignored_parts
        embeddings.setdefault(image.name, embedding)

    sampled_labeled = sample_evenly(pixel_labeled, _MAX_PIXEL_SAMPLE_IMAGES)
    data = replace(data, band_transform=fit_band_transform(sampled_labeled, executor))
    has_sparse_classes = len(annotated) == len(pixel_labeled) and _are_classes_sparse(token_samples, config)
    self_trains = has_sparse_classes or _has_mostly_scribbled_class(token_samples)
    sampled_unlabeled = []
    if self_trains:
        # Labels in a single image generalize poorly, and the classifier would be trained on wrong pseudo-labels.
        max_count = min(_SELF_TRAINING_IMAGES_PER_LABELED_IMAGE * (len(pixel_labeled) - 1), _MAX_SELF_TRAINING_IMAGES)
        sampled_unlabeled = sample_evenly([image for image in images if image.name not in fold_grids], max_count)
    pixel_count = min(_MAX_PIXEL_SAMPLES, _MAX_PIXEL_TARGET_VALUES // len(annotations.classes)) // len(sampled_labeled)
    sample_task = partial(sample_image, data, max(pixel_count, 1))
    tasks = [make_task(AugmentedImage(image)) for image in sampled_labeled + sampled_unlabeled]
    sampled = [image for image in executor.map(sample_task, tasks, "Sampling pixels") if image is not None]
    return replace(
        data,
        token_samples=token_samples,
        ignored_samples=ignored_samples,
        labeled_images=[image for image in sampled if image.labeled is not None],
        self_training_images=sampled if self_trains else [],
    )


def _are_classes_sparse(samples: Sequence[TokenSamples], config: SproutConfig) -> bool:
    """Return whether the median class is labeled in only a minority of the labeled images."""
    if not samples:
        return False
    image_count = len({part.image_name for part in samples})
    return bool(
        np.median(count_images_per_class(samples)) < config.self_training.max_class_image_fraction * image_count
    )


def _has_mostly_scribbled_class(samples: Sequence[TokenSamples]) -> bool:
    """Return whether some class is scribbled in more images than it has masks."""
    occurrences = {
        (class_id, part.image_name, part.is_from_scribbles) for part in samples for class_id in part.class_ids.tolist()
    }
    scribble_counts = Counter(class_id for class_id, _, is_from_scribbles in occurrences if is_from_scribbles)
    mask_counts = Counter(class_id for class_id, _, is_from_scribbles in occurrences if not is_from_scribbles)
    return bool(scribble_counts - mask_counts)


def _extract_token_samples(
    encoder: FeatureEncoder, max_tokens: int, task: SamplingTask
) -> tuple[list[TokenSamples], list[TokenSamples], Array]:
    """Return one augmented image's labeled tokens, split by fold, its ignored tokens, and its embedding."""
    image = task.image
    tokens = encoder.encode_image(image)
    rng = create_image_rng(image.name)
    source_label_map = task.annotations.load_label_map()
    assert source_label_map is not None
    label_map = image.apply_transform(source_label_map)
    has_mask = task.annotations.mask is not None

    class_ids, class_areas = compute_token_class_areas(label_map, tokens.patch_to_token)
    if not has_mask:
        # A scribble stands for the whole token that it crosses.
        scribbled_areas = class_areas.sum(axis=1, keepdims=True)
        class_areas *= tokens.areas[:, None] / np.where(scribbled_areas > 0, scribbled_areas, 1)
    grid_shape = tokens.patch_to_token.shape
    patch_folds = resize_nearest(image.apply_transform(resize_nearest(task.fold_grid, grid_shape)), grid_shape)
    token_folds = np.empty(len(class_areas), patch_folds.dtype)
    token_folds[tokens.patch_to_token] = patch_folds

    labeled_parts = []
    for fold in np.unique(token_folds).tolist():
        fold_areas = class_areas * (token_folds == fold)[:, None]
        part = TokenSamples.from_class_areas(image.name, tokens.features, class_ids, fold_areas)
        labeled_parts.append(replace(part.subsample(max_tokens, rng), fold=fold, is_from_scribbles=not has_mask))
    ignored_parts = []
    if has_mask:
        ignored_parts.append(
            extract_ignored_samples(image.name, tokens, label_map).subsample(max(max_tokens // 8, 4), rng)
        )
    return (
        [part for part in labeled_parts if len(part.weights)],
        [part for part in ignored_parts if len(part.weights)],
        tokens.embedding,
    )


def sample_image(data: TrainingData, max_labeled_pixels: int, task: SamplingTask) -> SampledImage | None:
    """Reduce an image to its tokens and some of its pixels, with the encoder and the band transform of `data`.

    Returns None if it has no labels and is unreadable.
    """
    config = data.config
    encoder = data.encoder
    band_transform = data.band_transform
    assert band_transform is not None
    image = task.image.source
    label_map = task.annotations.load_label_map()
    try:
        decoded = image.decode()
        scale_space = ScaleSpace.from_bands(select_bands(decoded, len(band_transform.basis)), band_transform)
    except UnreadableImageError:
        if label_map is not None:
            raise
        return None
    tokens = encoder.encode_image(image, decoded)
    color_map = ColorMap.from_image(decoded.rgb, tokens.patch_to_token.shape, config.coarse_decoder)
    pixel_map = PixelMap(color_map, scale_space)

    labeled = None
    if label_map is not None:
        indices, weights = sample_labeled_pixels(label_map, max_labeled_pixels, create_image_rng(image.name))
        if len(indices):
            folds = resize_nearest(task.fold_grid.astype(np.uint8), label_map.shape).ravel()[indices]
            labeled = LabeledPixels(pixel_map.gather_pixels(indices), label_map.ravel()[indices], weights, folds)
    return SampledImage(
        image_name=image.name,
        tokens=tokens,
        uniform_pixels=pixel_map.gather_uniform_pixels(),
        labeled=labeled,
        has_mask=task.annotations.mask is not None,
    )
