"""FeaBoost's image representation: Blobworld regions, each with ResNet-18 features of four views.

The views of a region are its bounding box, the box with all other regions masked out, the whole image, and the whole
image with all other regions masked out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from segsprout.core.arrays import Array, Rgb, l2_normalize
from segsprout.features.region_crops import extract_box_crops, extract_full_image_crops, resize_to_square
from segsprout.features.resnet import ResNet, normalize_imagenet
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext, Quality
from segsprout.regions.blobworld import segment_blobworld


class _InputSizes(NamedTuple):
    """The side, in pixels, of the square network input for each view. `box` applies to the masked box too.

    Each is a multiple of 32, the stride of the last ResNet stage.
    """

    box: int
    masked_image: int
    image: int


_INPUT_SIZES = {
    "fast": _InputSizes(box=64, masked_image=64, image=128),
    "balanced": _InputSizes(box=96, masked_image=64, image=224),
    "best": _InputSizes(box=160, masked_image=128, image=288),
}
_VIEW_WEIGHTS = {"box3": 1.0, "box4": 1.0, "masked_box": 0.7, "image4": 0.5, "masked_image": 0.7}
"""The weight of each L2-normalized block of a region's feature vector, in order. A digit is the ResNet stage."""


@dataclass(frozen=True)
class RegionDescriptors:
    """The R regions of one image and their pooled activations.

    Attributes:
        region_map_png: The region map as PNG bytes, compressed so that a whole dataset's descriptors fit in memory.
        areas: (R,) pixel count of each region.
        views: float16 activations by view name: (R, D) for the views of a region, (1, D) for the whole image.
    """

    region_map_png: Array
    areas: Array
    views: dict[str, Array]

    @property
    def region_map(self) -> Array:
        """(H, W) uint8 region index of each pixel."""
        return np.asarray(cv2.imdecode(self.region_map_png, cv2.IMREAD_UNCHANGED))

    @property
    def features(self) -> Array:
        """(R, 2048) float32 concatenation of the weighted views. The rows are non-negative and L2-normalized."""
        blocks = []
        for view_name, weight in _VIEW_WEIGHTS.items():
            block = weight * l2_normalize(self.views[view_name])
            blocks.append(np.broadcast_to(block, (len(self.areas), block.shape[1])))
        return l2_normalize(np.hstack(blocks))

    @property
    def embedding(self) -> Array:
        """(768,) float32 L2-normalized features of the whole image, from which its tags are predicted."""
        stage_features = [l2_normalize(self.views[view_name][0]) for view_name in ("image3", "image4")]
        return l2_normalize(np.hstack(stage_features))


@dataclass(frozen=True)
class RegionFeatureExtractor:
    """A callable that returns an image's `RegionDescriptors`, through the feature cache."""

    quality: Quality
    context: FeatureContext

    @property
    def cache_namespace(self) -> str:
        """Identifies the network, its input sizes, the version of the regions and the device in the feature cache."""
        sizes = _INPUT_SIZES[self.quality]
        # A GPU multiplies float32 values with fewer bits, so its features differ from a CPU's.
        device_suffix = "-cuda" if self.context.runtime.uses_gpu else ""
        return f"feaboost-resnet18-{sizes.box}-{sizes.masked_image}-{sizes.image}-2{device_suffix}"

    def __call__(self, image: ImageSource) -> RegionDescriptors:
        arrays = self.context.cache.get_or_compute(
            self.cache_namespace, image.digest, lambda: self._compute_arrays(image.read())
        )
        views = {name: array for name, array in arrays.items() if name not in ("png", "areas")}
        return RegionDescriptors(region_map_png=arrays["png"], areas=arrays["areas"], views=views)

    def _compute_arrays(self, pixels: Rgb) -> dict[str, Array]:
        """Segment an (H, W, 3) image and pool its views. Returns the cache entry: `png`, `areas` and each view."""
        sizes = _INPUT_SIZES[self.quality]
        region_map = segment_blobworld(pixels)
        box_crops = extract_box_crops(pixels, region_map, sizes.box)
        image_crops = extract_full_image_crops(pixels, region_map, sizes.masked_image)
        image_input = normalize_imagenet(resize_to_square(pixels, sizes.image))[None]

        full_network = ResNet(self.context.runtime, stage_count=4)
        *_, box_stage3, box_stage4 = full_network.compute_feature_maps(box_crops.pixels)
        *_, image_stage3, image_stage4 = full_network.compute_feature_maps(image_input)
        # Stage 4 responds to whole objects, which a masked region seldom is, so the masked views stop at stage 3.
        truncated_network = ResNet(self.context.runtime, stage_count=3)
        *_, masked_box_stage3 = truncated_network.compute_feature_maps(box_crops.masked_pixels)
        *_, masked_image_stage3 = truncated_network.compute_feature_maps(image_crops.masked_pixels)

        views = {
            "box3": _pool_over_regions(box_stage3, box_crops.region_masks),
            "box4": _pool_over_regions(box_stage4, box_crops.region_masks),
            "masked_box": _pool_over_regions(masked_box_stage3, box_crops.region_masks),
            # This view encodes the region's position, which pooling the upper and lower half separately preserves.
            "masked_image": _pool_over_regions(masked_image_stage3, image_crops.region_masks, strip_count=2),
            "image3": image_stage3.mean(axis=(2, 3)),
            "image4": image_stage4.mean(axis=(2, 3)),
        }
        arrays = {name: activations.astype(np.float16) for name, activations in views.items()}
        return {"png": cv2.imencode(".png", region_map)[1], "areas": np.bincount(region_map.ravel()), **arrays}


def _pool_over_regions(feature_maps: Array, region_masks: Array, strip_count: int = 1) -> Array:
    """Masked average pooling: average each crop's activations, weighted by the region's coverage of each cell.

    Args:
        feature_maps: (R, D, h, w) activations.
        region_masks: (R, S, S) soft masks at the input resolution. S is a multiple of h and w.
        strip_count: The number of horizontal strips that are summed separately. The weights sum to 1 over all strips.

    Returns:
        (R, D * strip_count) pooled activations.
    """
    region_count, channel_count, height, width = feature_maps.shape
    stride = region_masks.shape[2] // width
    coverage = region_masks.reshape(region_count, height, -1, width, stride).mean(axis=(2, 4))
    # The epsilon keeps the weights defined for a region that vanished in downscaling.
    weights = coverage + np.float32(1e-6)
    weights /= weights.sum(axis=(1, 2), keepdims=True)
    weighted_maps = feature_maps * weights[:, None]
    return np.asarray(weighted_maps.reshape(region_count, channel_count * strip_count, -1).sum(axis=2))
