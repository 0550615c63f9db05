"""The description of one image that needs no labels or training: its regions, their descriptors, and its GIST."""

from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from segsprout.core.arrays import Array, Rgb
from segsprout.core.cache import FeatureCache
from segsprout.features.filter_bank import FILTER_COUNT, filter_bank
from segsprout.features.gist import gist
from segsprout.imaging.resize import resize_image
from segsprout.imaging.sources import ImageSource
from segsprout.regions.gpb import globalise, local_gradients
from segsprout.regions.graph import compute_region_means
from segsprout.regions.hierarchy import cut_hierarchy, oriented_watershed

MAX_REGION_COUNT = 600
DESCRIPTOR_SIZE = 3 + 2 + FILTER_COUNT
"""A region descriptor holds the color, the position and the filter responses."""
POSITION_COLUMNS = slice(3, 5)

_MIN_WORKING_PIXELS = 128 * 128
_MAX_WORKING_PIXELS = 480 * 360
_MAX_WORKING_SIDE = 4096
_CACHE_KIND = f"sgp-regions-{MAX_REGION_COUNT}-4"
"""Cache entries are keyed by the field names of `ImageDescription`. Raise the last number if any field changes."""


@dataclass(frozen=True)
class ImageDescription:
    """An image as R regions with E boundaries between them.

    Attributes:
        region_map: (h, w) uint16, at the size that `resize_to_working_size` gives.
        descriptors: (R, 22) float16, from `compute_region_descriptors`.
        adjacent_pairs: (E, 2) uint16, the two regions at each boundary.
        boundary_strengths: (E,) float32 from 0 to 1, the level of each boundary in the gPb hierarchy.
        gist: The GIST descriptor of the whole image.
    """

    region_map: Array
    descriptors: Array
    adjacent_pairs: Array
    boundary_strengths: Array
    gist: Array


def resize_to_working_size(image: Rgb) -> Rgb:
    """Rescale `image` into the range of sizes that suits the fixed scales of the filters and the layout rectangles."""
    height, width = image.shape[:2]
    pixel_count = height * width
    working_pixel_count = min(max(pixel_count, _MIN_WORKING_PIXELS), _MAX_WORKING_PIXELS)
    scale = (working_pixel_count / pixel_count) ** 0.5
    if scale == 1 and max(height, width) <= _MAX_WORKING_SIDE:
        return image
    new_height, new_width = (min(max(round(side * scale), 1), _MAX_WORKING_SIDE) for side in (height, width))
    return resize_image(image, new_height, new_width)


def compute_region_descriptors(image: Rgb, region_map: Array) -> Array:
    """Describe each region of the (H, W) `region_map` of `image`. Returns (R, 22) float32.

    The columns are the HSV of the region's mean RGB, its mean x and y from 0 to 1, and its 17 mean filter responses.
    """
    height, width = region_map.shape
    y, x = np.indices(region_map.shape, np.float32) + np.float32(0.5)
    pixel_features = np.dstack([image / np.float32(255), x / width, y / height, filter_bank(image)])
    descriptors = compute_region_means(region_map, pixel_features)
    descriptors[:, :3] = cv2.cvtColor(descriptors[None, :, :3], cv2.COLOR_RGB2HSV)[0]
    return descriptors


def describe_image(image: Rgb) -> ImageDescription:
    """Segment `image` at its working size by gPb-OWT-UCM, and describe its regions."""
    image = resize_to_working_size(image)
    contours = globalise(local_gradients(image))
    segmentation = cut_hierarchy(oriented_watershed(contours), MAX_REGION_COUNT)
    return ImageDescription(
        region_map=segmentation.map.astype(np.uint16),
        descriptors=compute_region_descriptors(image, segmentation.map).astype(np.float16),
        adjacent_pairs=segmentation.graph.pairs.astype(np.uint16),
        boundary_strengths=segmentation.graph.strengths.astype(np.float32),
        gist=gist(image),
    )


def describe_image_cached(image: ImageSource, cache: FeatureCache) -> ImageDescription:
    """Return the result of `describe_image`, cached under the digest of the image's content."""

    def compute_arrays() -> Mapping[str, Array]:
        return vars(describe_image(image.read()))

    return ImageDescription(**cache.get_or_compute(_CACHE_KIND, image.digest, compute_arrays))
