"""Averaging the class probabilities of a slice with those of the slices above and below it.

Each neighbor is first warped onto the slice, because structures move between sections by more than their width. The
flow is that of Kroeger et al., "Fast Optical Flow using Dense Inverse Search". `benchmarks.neighbor_slices` compares
this with the alternatives.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import cv2
import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations
from segsprout.core.arrays import Array
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor, count_usable_cpus
from segsprout.core.shared_results import SharedResults
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage, format_slice_name
from segsprout.imaging.windows import MAX_INPUT_PIXELS, count_pixels
from segsprout.methods.base import Prediction
from segsprout.methods.probabilities import apply_thresholds
from segsprout.methods.tiling import TiledPredictor

_MIN_SIDE = 64
"""A smaller slice has too few patches for the flow's image pyramid."""
_MAX_PROBABILITY_VALUES = 1 << 24
"""A slice with more pixels times classes is predicted alone, because several are in memory at once."""
_MAX_CACHED_VALUES = 4 * _MAX_PROBABILITY_VALUES
_BAND_PASS_SIGMAS = (4, 16)
"""In pixels: coarse enough to survive the shift between sections, and finer than uneven illumination."""


@dataclass(frozen=True)
class SliceAveragingPredictor(TiledPredictor):
    """A `TiledPredictor` that averages each unannotated slice of a z-stack with its neighbors.

    The result does not depend on the order of the calls. In stack order, each slice is predicted only once, and
    decoded once more for the flow.

    Attributes:
        class_count: The number of classes.
        neighbor_weight: The total weight of the neighbors, from 0 to 1.
        min_correlation: A neighbor with a lower `compute_structure_correlation` is not used. The pages of a TIFF file
            may be unrelated images, whose probabilities would only add noise.
    """

    class_count: int = field(kw_only=True)
    neighbor_weight: float = field(default=0.25, kw_only=True)
    min_correlation: float = field(default=0.2, kw_only=True)
    _predictions: SharedResults[Prediction] = field(default_factory=SharedResults, repr=False, compare=False)
    _gray_images: SharedResults[Array] = field(default_factory=SharedResults, repr=False, compare=False)

    def predict(
        self,
        image: ImageSource,
        annotations: ImageAnnotations = NO_ANNOTATIONS,
        with_probabilities: bool = False,
        *,
        executor: Executor | None = None,
    ) -> Prediction:
        """See `TiledPredictor.predict`. The confidence and the novelty are those of the slice alone."""
        if not (isinstance(image, SliceImage) and annotations == NO_ANNOTATIONS and self._accepts_slice(image)):
            return super().predict(image, annotations, with_probabilities, executor=executor)
        prediction = self._predict_alone(image, executor)
        gray = self._read_gray(image)
        own_probabilities = np.asarray(prediction.probabilities)
        neighbor_probabilities = []
        for neighbor in _iter_neighbors(image):
            with suppress(UnreadableImageError):
                neighbor_gray = self._read_gray(neighbor)
                if compute_structure_correlation(gray, neighbor_gray) < self.min_correlation:
                    continue
                values = np.asarray(self._predict_alone(neighbor, executor).probabilities)
                warped = warp_by_optical_flow(values, neighbor_gray, gray)
                # The probabilities of no-data pixels are NaN.
                neighbor_probabilities.append(np.where(np.isnan(warped), own_probabilities, warped))
        neighbor_mean = np.mean(neighbor_probabilities or [own_probabilities], axis=0)
        probabilities = own_probabilities + np.float32(self.neighbor_weight) * (neighbor_mean - own_probabilities)
        class_ids = apply_thresholds(probabilities, self.thresholds).astype(prediction.mask.dtype)
        mask = np.where(prediction.mask < self.class_count, class_ids, prediction.mask)
        return replace(prediction, mask=mask, probabilities=probabilities if with_probabilities else None)

    def _accepts_slice(self, image: SliceImage) -> bool:
        if "Z" not in image.stack.axes or min(image.shape) < _MIN_SIDE:
            return False
        pixel_count = count_pixels(image.shape)
        return pixel_count <= MAX_INPUT_PIXELS and pixel_count * self.class_count <= _MAX_PROBABILITY_VALUES

    def _predict_alone(self, image: SliceImage, executor: Executor | None) -> Prediction:
        """Return the prediction of a slice without its neighbors, with probabilities, which must not be modified."""
        compute_prediction = partial(super().predict, image, with_probabilities=True, executor=executor)
        max_size = min(_count_active_slices(), _MAX_CACHED_VALUES // (count_pixels(image.shape) * self.class_count))
        return self._predictions.get_or_compute(image.digest, max_size, compute_prediction)

    def _read_gray(self, image: SliceImage) -> Array:
        """Return the (H, W) uint8 brightness of a slice, which must not be modified."""
        return self._gray_images.get_or_compute(
            image.digest, _count_active_slices(), lambda: cv2.cvtColor(image.read(), cv2.COLOR_RGB2GRAY)
        )


def compute_structure_correlation(first: Array, second: Array) -> float:
    """Return the correlation of two band-pass filtered (H, W) images, or 0 if one is uniform."""
    fine_sigma, coarse_sigma = _BAND_PASS_SIGMAS
    vectors = []
    for image in (first, second):
        values = cv2.resize(image, None, fx=1 / fine_sigma, fy=1 / fine_sigma, interpolation=cv2.INTER_AREA)
        if not np.ptp(values):
            return 0.0
        blur = partial(cv2.GaussianBlur, values.astype(np.float32), (0, 0))
        vectors.append((blur(1) - blur(coarse_sigma / fine_sigma)).ravel())
    return float(np.corrcoef(np.stack(vectors))[0, 1])


def warp_by_optical_flow(values: Array, source: Array, target: Array) -> Array:
    """Resample the (H, W, C) float32 `values` of the (H, W) uint8 image `source` onto the image `target`."""
    estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = estimator.calc(target, source, None)
    rows, columns = np.indices(target.shape, np.float32)
    columns += flow[..., 0]
    rows += flow[..., 1]
    # OpenCV limits the number of channels, so each is resampled separately.
    planes = np.ascontiguousarray(np.moveaxis(values, 2, 0))
    return np.dstack(
        [cv2.remap(plane, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for plane in planes]
    )


@cache
def _count_active_slices() -> int:
    """Each thread works on three slices, most of which it shares with other threads."""
    return 2 * count_usable_cpus() + 4


def _iter_neighbors(image: SliceImage) -> Iterator[SliceImage]:
    """Yield the next slice in depth and then the previous one, which another thread is more likely to have finished."""
    stack = image.stack
    position = image.position
    for depth in (position["Z"] + 1, position["Z"] - 1):
        if 0 <= depth < stack.sizes[stack.axes.index("Z")]:
            number = stack.get_number({**position, "Z": depth})
            yield replace(image, name=format_slice_name(stack.name, number), number=number)
