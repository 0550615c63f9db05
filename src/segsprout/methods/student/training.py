"""Training of the student's two MLPs on label maps, with sprout's samplers and optimizer.

The backbone is frozen, so each stage samples feature vectors from augmented views once, and then fits an MLP to them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from segsprout.core.arrays import Array, Mask, l2_normalize
from segsprout.core.classes import get_ignore_index
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_evenly
from segsprout.features.onnx_runtime import Runtime
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import count_pixels
from segsprout.methods.sprout.bands import fit_band_transform, select_bands
from segsprout.methods.sprout.encoder import create_image_rng
from segsprout.methods.sprout.pixel_training import sample_labeled_pixels
from segsprout.methods.sprout.token_classifier import fit_token_classifier
from segsprout.methods.sprout.token_samples import TokenSamples, compute_token_class_areas, reweight_classes
from segsprout.methods.student.config import StudentConfig
from segsprout.methods.student.network import (
    RGB_BAND_COUNT,
    TOKEN_MAP_SPACINGS,
    StudentNetwork,
    select_cell_size,
)
from segsprout.methods.student.teaching import LabeledImage
from segsprout.solvers.mlp import MLPClassifier, fit_mlp
from segsprout.solvers.pca import PCATransform, fit_pca

# Limits on memory and time.
_MAX_PCA_IMAGES = 40
_MAX_PCA_POINTS = 6000
_MAX_REFINER_VALUES = 40_000_000
"""The number of sampled pixels times the number of the refiner's inputs and outputs."""
_MAX_SAMPLED_PIXEL_FRACTION = 0.1
_MAX_FLOAT16 = float(np.finfo(np.float16).max)
_REFINER_BATCH_SIZE = 512
_REFINER_VIEW_FRACTION = 0.3
"""The refiner has few weights, so it needs only this fraction of the token classifier's views."""


@dataclass(frozen=True)
class _PixelSamples:
    """N pixels: their (N, components, 5, 5) patches, their (N, F) other inputs, and their (N, K) token logits."""

    patches: Array
    context: Array
    token_logits: Array
    class_ids: Array
    weights: Array


def fit_networks(
    images: Sequence[LabeledImage], class_ids: Array, config: StudentConfig, runtime: Runtime, executor: Executor
) -> tuple[list[StudentNetwork], Array]:
    """Fit a student for the ascending `class_ids`, once for each useful `refiner_stride`, the largest first.

    Also returns the L2-normalized embedding of each image, as (N, width) float32.
    """
    sources = [item.image for item in images]
    median_shape = sorted((image.shape for image in sources), key=count_pixels)[len(sources) // 2]
    network = StudentNetwork(
        runtime=runtime, cell_size=select_cell_size(median_shape), band_transform=fit_band_transform(sources, executor)
    )
    network = replace(network, semantic_transform=_fit_semantic_transform(network, sources, config, executor))
    backbone_pixel_count = sum(item.label_map.size for item in images) * (4 / network.cell_size) ** 2
    view_count = min(math.ceil(config.view_pixel_count / backbone_pixel_count), config.max_views_per_image)
    token_classifier, embeddings = _fit_token_stream(network, images, class_ids, view_count, config, executor)
    network = replace(network, token_classifier=token_classifier)

    view_count = math.ceil(_REFINER_VIEW_FRACTION * view_count)
    sample_count = min(config.pixel_sample_count, _MAX_REFINER_VALUES // (100 + 2 * len(class_ids)))
    sample_pixels = partial(_sample_pixels, network, config, view_count, sample_count // (view_count * len(images)) + 1)
    samples = [part for parts in executor.map(sample_pixels, images, "Sampling pixels") for part in parts]
    candidates = [replace(network, refiner_stride=stride) for stride in sorted({network.cell_size // 2, 1})[::-1]]
    networks = executor.map(partial(_fit_refiner, samples, class_ids, config), candidates, "Training the refiner")
    return list(networks), embeddings


def interpolate_maps(maps: Sequence[Array], spacings: Sequence[int], y: Array, x: Array) -> Array:
    """Return the (N, channels) float32 hypercolumns of (h, w, channels) `maps` at (N,) coordinates, as the graph does.

    `spacings` has each map's grid spacing, in the unit of `y` and `x`.
    """
    columns = []
    for values, spacing in zip(maps, spacings, strict=True):
        top, y_offsets = np.divmod(y, spacing)
        left, x_offsets = np.divmod(x, spacing)
        bottom = np.minimum(top + 1, values.shape[0] - 1)
        right = np.minimum(left + 1, values.shape[1] - 1)
        y_weights, x_weights = (np.array([y_offsets, x_offsets]) / spacing).astype(np.float32)[..., None]
        upper = (1 - x_weights) * values[top, left] + x_weights * values[top, right]
        lower = (1 - x_weights) * values[bottom, left] + x_weights * values[bottom, right]
        columns.append((1 - y_weights) * upper + y_weights * lower)
    return np.hstack(columns)


def _fit_semantic_transform(
    network: StudentNetwork, images: Sequence[ImageSource], config: StudentConfig, executor: Executor
) -> PCATransform:
    images = sample_evenly(images, _MAX_PCA_IMAGES)

    def sample_points(image: ImageSource) -> Array:
        semantics = network.compute_feature_maps(select_bands(image.decode(), network.band_count)).token_maps[-2]
        points = semantics.reshape(-1, semantics.shape[2])
        return create_image_rng(image.name).permutation(points)[: _MAX_PCA_POINTS // len(images)].copy()

    points = np.concatenate(list(executor.map(sample_points, images, "Sampling the student's features")))
    return fit_pca(points, np.ones(points.shape[1]), config.semantic_component_count)


def _iter_views(
    item: LabeledImage, band_count: int, view_count: int, config: StudentConfig, rng: np.random.Generator
) -> Iterator[tuple[Array, Mask]]:
    """Yield the (H, W, B) bands and the label map of each view. The first two are the image and its mirror image."""
    source_bands = select_bands(item.image.decode(), band_count)
    for view_index in range(view_count):
        bands, label_map = source_bands, item.label_map
        if view_index >= 2:
            zoom = math.exp(config.max_log_zoom * rng.uniform(-1, 1))
            size = [max(round(zoom * side), 1) for side in label_map.shape[::-1]]
            # OpenCV limits the number of channels, so each band is resized separately.
            bands = np.dstack([cv2.resize(plane, size) for plane in np.moveaxis(bands, 2, 0)])
            label_map = cv2.resize(label_map, size, interpolation=cv2.INTER_NEAREST_EXACT)
            if band_count <= RGB_BAND_COUNT:
                bands = bands * np.float32(math.exp(config.max_log_gain * rng.uniform(-1, 1)))
        step = -1 if view_index % 2 else 1
        yield np.ascontiguousarray(bands[:, ::step]), np.ascontiguousarray(label_map[:, ::step])


def _sample_tokens(
    network: StudentNetwork, config: StudentConfig, view_count: int, max_count: int, item: LabeledImage
) -> tuple[list[TokenSamples], Array]:
    """Return up to `max_count` tokens of each view, labeled by the classes around them, and the image's embedding."""
    rng = create_image_rng(item.image.name)
    cell_size = network.cell_size
    parts = []
    view_embeddings = []
    for bands, label_map in _iter_views(item, network.band_count, view_count, config, rng):
        maps = network.compute_feature_maps(bands).token_maps
        view_embeddings.append(maps[-2].mean(axis=(0, 1)))
        row_count, column_count = maps[0].shape[:2]
        # Shifting by half a token centers the windows on the grid points. 4×4 labels in each window are enough.
        step = cell_size // 2
        labels = np.full((4 * row_count + 2, 4 * column_count + 2), get_ignore_index(label_map.dtype), label_map.dtype)
        subsampled = label_map[step // 2 :: step, step // 2 :: step]
        labels[2 : 2 + subsampled.shape[0], 2 : 2 + subsampled.shape[1]] = subsampled
        indices = np.arange(row_count * column_count)
        class_ids, areas = compute_token_class_areas(labels[:-2, :-2], indices.reshape(row_count, column_count))
        if not len(class_ids):
            continue
        # The indices stand in for the features, so that only the sampled tokens' hypercolumns are computed.
        part = TokenSamples.from_class_areas(item.image.name, indices, class_ids, areas).subsample(max_count, rng)
        rows, columns = np.divmod(part.features, column_count)
        features = interpolate_maps(maps, TOKEN_MAP_SPACINGS, 2 * rows, 2 * columns)
        parts.append(replace(part, features=_convert_to_float16(features)))
    return parts, l2_normalize(view_embeddings[0])


def _fit_token_stream(
    network: StudentNetwork,
    images: Sequence[LabeledImage],
    class_ids: Array,
    view_count: int,
    config: StudentConfig,
    executor: Executor,
) -> tuple[MLPClassifier, Array]:
    """Return the token classifier, and the embeddings of `images`, which the same pass of the backbone gives."""
    max_count = config.token_sample_count // (view_count * len(images)) + 1
    sample_tokens = partial(_sample_tokens, network, config, view_count, max_count)
    image_samples, embeddings = zip(*executor.map(sample_tokens, images, "Sampling tokens"), strict=True)
    samples = [part for parts in image_samples for part in parts]
    means, stds = _measure_features(np.concatenate([part.features[::8] for part in samples], dtype=np.float32))
    # The principal components keep their relative scale, so that the input noise masks the weak ones.
    semantic_stds = stds[-2 * config.semantic_component_count :].reshape(2, -1)
    for component_stds, weight in zip(semantic_stds, (config.semantic_weight, config.context_weight), strict=True):
        component_stds[:] = np.sqrt(np.mean(component_stds**2)) / weight
    for part in samples:
        part.features[:] = _convert_to_float16((part.features - means) / stds)
    classifier = _fold_standardization(fit_token_classifier(samples, class_ids, config.token_classifier), means, stds)
    # As in sprout, the tokens' weight is the fraction of the bands that the backbone sees. At full weight they fit the
    # training images so well that the refiner would not learn the spectra.
    scale = np.float32(min(RGB_BAND_COUNT / network.band_count, 1))
    classifier = replace(
        classifier, output_weight=scale * classifier.output_weight, output_bias=scale * classifier.output_bias
    )
    return classifier, np.array(embeddings)


def _sample_pixels(
    network: StudentNetwork, config: StudentConfig, view_count: int, max_count: int, item: LabeledImage
) -> list[_PixelSamples]:
    """Return up to `max_count` pixels of each view, with the largest patch that a refiner reads."""
    rng = create_image_rng(item.image.name + "/pixels")
    radius = network.patch_size // 2
    parts = []
    for bands, label_map in _iter_views(item, network.band_count, view_count, config, rng):
        maps = network.compute_feature_maps(bands)
        count = min(max_count, math.ceil(_MAX_SAMPLED_PIXEL_FRACTION * label_map.size))
        indices, weights = sample_labeled_pixels(label_map, count, rng)
        y, x = np.divmod(indices, label_map.shape[1])
        padded = np.pad(maps.components, ((radius, radius), (radius, radius), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (network.patch_size,) * 2, axis=(0, 1))
        parts.append(
            _PixelSamples(
                patches=windows[y, x],
                context=interpolate_maps(maps.refiner_maps, [network.cell_size] * 2, y, x),
                token_logits=interpolate_maps([maps.token_logits], [2 * network.cell_size], y, x),
                class_ids=label_map[y, x],
                weights=weights,
            )
        )
    return parts


def _fit_refiner(
    samples: Sequence[_PixelSamples], class_ids: Array, config: StudentConfig, network: StudentNetwork
) -> StudentNetwork:
    """Return `network` with a refiner that corrects its token logits toward the sampled labels."""
    margin = (samples[0].patches.shape[2] - network.patch_size) // 2
    patch = slice(margin, margin + network.patch_size)
    patch_length = network.component_count * network.patch_size**2
    features = np.concatenate(
        [np.hstack([part.patches[..., patch, patch].reshape(-1, patch_length), part.context]) for part in samples]
    )
    means, stds = _measure_features(features[::8])
    features -= means
    features /= stds
    one_hot = np.concatenate([part.class_ids for part in samples])[:, None] == class_ids
    targets, weights = reweight_classes(
        one_hot.astype(np.float32),
        np.concatenate([part.weights for part in samples]),
        config.refiner_class_balance_exponent,
    )
    refiner = fit_mlp(
        features,
        targets,
        weights,
        step_count=math.ceil(config.refiner_step_count * math.sqrt(len(features) / config.pixel_sample_count)),
        hidden_size=config.refiner_hidden_size * (2 if network.refiner_stride == 1 else 1),
        batch_size=_REFINER_BATCH_SIZE,
        input_noise_std=config.refiner_noise_std,
        log_prior=np.concatenate([part.token_logits for part in samples]),
    )
    return replace(network, refiner=_fold_standardization(refiner, means, stds))


def _convert_to_float16(features: Array) -> Array:
    """Halve the memory of the token samples, which is most of what training needs."""
    return features.clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype(np.float16)


def _measure_features(features: Array) -> tuple[Array, Array]:
    """Return the means and the standard deviations of (N, D) `features`. A constant one is not amplified."""
    return features.mean(axis=0), features.std(axis=0) + np.float32(0.01)


def _fold_standardization(classifier: MLPClassifier, means: Array, stds: Array) -> MLPClassifier:
    """Convert a classifier of standardized features to one of the features themselves."""
    hidden_weight = classifier.hidden_weight / stds[:, None]
    return replace(classifier, hidden_weight=hidden_weight, hidden_bias=classifier.hidden_bias - means @ hidden_weight)
