"""The feature encoder: DINOv2 backbone passes followed by a PCA.

The backbone merges similar adjacent patches, so an image becomes a few hundred tokens, each of which is a connected set
of patches. Throughout the sprout package, M is the number of tokens, D the feature dimension, C the number of classes,
and (rows, columns) the shape of the patch grid.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from segsprout.core.arrays import Array, Rgb, l2_normalize
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_evenly
from segsprout.features.dinov2 import BackboneOutput, Dinov2Backbone, compute_patch_grid, concatenate_backbone_outputs
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext
from segsprout.methods.sprout.augmentation import AugmentedImage
from segsprout.methods.sprout.config import BackbonePass, EncoderConfig
from segsprout.solvers.pca import PCATransform, fit_pca

_IMAGE_SIDES = (240, 400, 800)
_PATCH_COUNT_MULTIPLIERS = (0.25, 1, 2)
"""Factor on `BackbonePass.patch_count` at each square root of the pixel count; linear between, and constant beyond."""

# The size of the sample on which the PCA is fitted.
_PCA_TOKEN_COUNT = 6000
_MAX_PCA_LABELED_IMAGES = 64
MAX_PCA_UNLABELED_IMAGES = 16


@dataclass(frozen=True)
class TokenFeatures:
    """An encoded image."""

    features: Array
    """(M, D) float32 token features after the PCA."""
    patch_to_token: Array
    """(rows, columns) index of each patch's token."""
    embedding: Array
    """The backbone's L2-normalized class token, which describes the whole image."""

    @property
    def areas(self) -> Array:
        """(M,) float32 fraction of the image that each token covers."""
        return compute_area_fractions(self.patch_to_token)


@dataclass(frozen=True)
class FeatureEncoder:
    """Maps an image to token features. It can be pickled."""

    config: EncoderConfig
    pca: PCATransform
    context: FeatureContext

    def encode_image(self, image: ImageSource, decoded: DecodedImage | None = None) -> TokenFeatures:
        """Encode `image`. Pass its pixels as `decoded` if they are at hand, so that they are not read again."""
        read_pixels = None if decoded is None else lambda: decoded.rgb
        output = run_backbone(image, self.config, self.context, read_pixels)
        return TokenFeatures(self.pca(output.tokens), output.patch_to_token, l2_normalize(output.cls_token))


@dataclass(frozen=True)
class BackboneSample:
    """A random subset of one image's backbone `tokens`, and its L2-normalized class token as `embedding`."""

    tokens: Array
    embedding: Array


def run_backbone(
    image: ImageSource, config: EncoderConfig, context: FeatureContext, read_pixels: Callable[[], Rgb] | None = None
) -> BackboneOutput:
    """Run all backbone passes on `image`, or load them from the feature cache, and concatenate their outputs.

    On a cache miss, `read_pixels` is called in place of `image.read`.
    """
    image_side = (image.shape[0] * image.shape[1]) ** 0.5
    multiplier = float(np.interp(image_side, _IMAGE_SIDES, _PATCH_COUNT_MULTIPLIERS))
    outputs = [
        _run_backbone_pass(image, backbone_pass, multiplier, context, read_pixels or image.read)
        for backbone_pass in config.passes
    ]
    return concatenate_backbone_outputs(outputs)


def _run_backbone_pass(
    image: ImageSource,
    backbone_pass: BackbonePass,
    patch_count_multiplier: float,
    context: FeatureContext,
    read_pixels: Callable[[], Rgb],
) -> BackboneOutput:
    """Run one pass. The patch grid of a flipped pass is flipped back, so that it aligns with `image`."""
    grid_shape = compute_patch_grid(image.shape, backbone_pass.patch_count * patch_count_multiplier)
    merge_divisor = min(patch_count_multiplier, 1) ** backbone_pass.small_image_merge_exponent
    keep_percentages = tuple(min(round(percent / merge_divisor), 100) for percent in backbone_pass.keep_percentages)
    backbone = Dinov2Backbone(context.runtime, backbone_pass.model_size, keep_percentages)
    if not backbone_pass.is_flipped:
        return backbone.encode_cached(image, grid_shape, context.cache, read_pixels)
    flipped = AugmentedImage(image, is_flipped=True)
    output = backbone.encode_cached(flipped, grid_shape, context.cache, lambda: flipped.apply_transform(read_pixels()))
    return replace(output, patch_to_token=np.fliplr(output.patch_to_token))


def fit_encoder(
    labeled_images: Sequence[ImageSource],
    unlabeled_images: Sequence[ImageSource],
    config: EncoderConfig,
    context: FeatureContext,
    executor: Executor,
) -> tuple[FeatureEncoder, dict[str, Array]]:
    """Fit the PCA on tokens from a sample of the labeled and the unlabeled images.

    Returns the encoder, and the embeddings of the sampled labeled images by name. An unreadable unlabeled image is
    skipped; an unreadable labeled image raises `UnreadableImageError`.
    """
    # Variation between images can only be learned from several labeled ones. With a single one, the unlabeled images
    # would fill the basis with directions about which the labels carry no information.
    max_unlabeled = min(MAX_PCA_UNLABELED_IMAGES, 4 * (len(labeled_images) - 1))
    items = [(image, True) for image in sample_evenly(labeled_images, _MAX_PCA_LABELED_IMAGES)]
    items += [(image, False) for image in sample_evenly(unlabeled_images, max_unlabeled)]
    sample_tokens = partial(sample_backbone_tokens, config, context, _PCA_TOKEN_COUNT // len(items))

    token_samples = []
    embeddings = {}
    samples = executor.map(sample_tokens, items, "Sampling image features")
    for sample, (image, is_labeled) in zip(samples, items, strict=True):
        if sample is None:
            continue
        token_samples.append(sample.tokens)
        if is_labeled:
            embeddings[image.name] = sample.embedding
    pca = fit_layer_weighted_pca(np.concatenate(token_samples), config.layer_weights, config.component_count)
    return FeatureEncoder(config, pca, context), embeddings


def fit_layer_weighted_pca(tokens: Array, layer_weights: Sequence[float], component_count: int) -> PCATransform:
    """Fit a PCA on (N, layers × width) backbone `tokens`, with each layer scaled to its weight."""
    column_weights = np.repeat(layer_weights, tokens.shape[1] // len(layer_weights))
    return fit_pca(tokens, column_weights, component_count)


def sample_backbone_tokens(
    config: EncoderConfig, context: FeatureContext, max_tokens: int, item: tuple[ImageSource, bool]
) -> BackboneSample | None:
    """Sample up to `max_tokens` tokens of an image. `item` is (image, is_required).

    Returns None if the image is unreadable and not required.
    """
    image, is_required = item
    try:
        output = run_backbone(image, config, context)
    except UnreadableImageError:
        if is_required:
            raise
        return None
    # The copy releases the memory of the tokens that are not sampled.
    tokens = create_image_rng(image.name).permutation(output.tokens)[:max_tokens].copy()
    return BackboneSample(tokens, l2_normalize(output.cls_token))


def create_image_rng(image_name: str) -> np.random.Generator:
    """Return a generator seeded by `image_name` alone, so that samples do not depend on the order of execution."""
    return np.random.default_rng(zlib.crc32(image_name.encode(errors="surrogateescape")))


def compute_area_fractions(index_map: Array) -> Array:
    """Return the float32 fraction of the cells of `index_map` that hold each index from 0 to its maximum."""
    return (np.bincount(index_map.ravel()) / index_map.size).astype(np.float32)
