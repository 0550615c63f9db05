"""Sliding-window inference: segmenting an image of any size with a model that was trained at one size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations, overlay_label_maps
from segsprout.core.arrays import Array, Rgb
from segsprout.core.classes import get_ignore_index
from segsprout.core.executor import Executor
from segsprout.imaging.sources import ArrayImage, ImageSource
from segsprout.imaging.window_decoder import WindowDecoder
from segsprout.imaging.windows import (
    DOWNSCALED_PIXELS,
    MAX_INPUT_PIXELS,
    SERIAL_DECODE_PIXELS,
    Window,
    compute_downscaled_shape,
    count_pixels,
    make_tile_grid,
    preload_annotations,
)
from segsprout.methods.base import Prediction, Predictor, StateDict
from segsprout.methods.probabilities import assign_one_hot
from segsprout.methods.tiling.nodata import fill_image, find_valid_window, unlabel_annotations, unlabel_nodata
from segsprout.methods.tiling.upsampling import finalize_prediction

TILE_OVERLAP = 0.25
"""The minimum overlap of adjacent tiles, as a fraction of the tile's side."""
_MAX_DIRECT_AREA_RATIO = 6
"""An image is predicted directly only up to this multiple of the area of the largest training input."""
_MIN_TILING_AREA_RATIO = 2
"""An image is tiled only above this multiple of the area of the largest training input."""
_PROBE_CANDIDATE_COUNT = 21
_PROBE_COUNT = 3
_PROBE_CONTRAST_QUANTILES = (0.4, 0.9)
"""The range of contrast, among the candidate tiles, from which the probe tiles are taken."""
_MAX_NOVELTY_ODDS_RATIO = 1.8
"""Tiles are used unless their odds of being novel exceed those of the downscaled image by this factor. It is above 1
because a wide field of view averages over many objects, which biases its novelty score downward."""
_MAX_CONFIDENCE_PIXELS = 1024 * 1024
"""The size of the stitched confidence map."""

_SCALE_KEYS = {"height": "height", "width": "width", "max_pixel_count": "largest"}
"""The stored key, under `scale` in model.json, of each field of `TrainingScale`."""

AnnotatedImage = tuple[ImageSource, ImageAnnotations]


@dataclass(frozen=True)
class TrainingScale:
    """The field of view of the training inputs, in pixels of the source images before any downscaling.

    Attributes:
        height, width: The shape of the input of median area. Inference uses it as the tile shape.
        max_pixel_count: The area of the largest input.
    """

    height: int
    width: int
    max_pixel_count: int

    @classmethod
    def from_shapes(cls, shapes: Sequence[Sequence[int]]) -> "TrainingScale":
        """Summarize the (height, width) of one or more training inputs."""
        sorted_shapes = sorted(shapes, key=count_pixels)
        height, width = sorted_shapes[len(sorted_shapes) // 2]
        return cls(height, width, max_pixel_count=count_pixels(sorted_shapes[-1]))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "TrainingScale":
        return cls(**{field_name: values[key] for field_name, key in _SCALE_KEYS.items()})

    def to_json(self) -> dict[str, int]:
        return {key: getattr(self, field_name) for field_name, key in _SCALE_KEYS.items()}

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        """Return whether an image of this (height, width) is predicted directly, without downscaling or tiling."""
        return count_pixels(shape) <= min(MAX_INPUT_PIXELS, _MAX_DIRECT_AREA_RATIO * self.max_pixel_count)

    def is_near_training_size(self, shape: Sequence[int]) -> bool:
        """Return whether an image of this (height, width) is never tiled, as it is little larger than the inputs."""
        return count_pixels(shape) <= _MIN_TILING_AREA_RATIO * self.max_pixel_count


@dataclass(frozen=True)
class TiledPredictor:
    """Wraps `base_predictor`, which was trained at `scale`, so that it accepts images of any size.

    An image that is much larger than the training images has either the same field of view at a higher resolution, and
    should be downscaled, or a wider field of view at the same resolution, and should be tiled. To decide, the model
    predicts the downscaled image and a few tiles. It uses the downscaled image only if its novelty is clearly lower.

    `thresholds`, by class id, replace the argmax of the probabilities with `probabilities.apply_thresholds`.
    `scale_probe` is the predictor whose novelty decides between downscaling and tiling, if not `base_predictor`.
    `always_tiles` replaces that decision, for a model whose novelty does not depend on the scale.
    """

    base_predictor: Predictor
    scale: TrainingScale
    thresholds: Mapping[int, float] = field(default_factory=dict)
    scale_probe: Predictor | None = None
    always_tiles: bool = False

    def get_state_dict(self) -> StateDict:
        """Return the state of `base_predictor`. `scale` is stored separately."""
        return self.base_predictor.get_state_dict()

    def predict(
        self,
        image: ImageSource,
        annotations: ImageAnnotations = NO_ANNOTATIONS,
        with_probabilities: bool = False,
        *,
        executor: Executor | None = None,
    ) -> Prediction:
        """Segment `image`. The pixels that `annotations` labels keep their class, whatever the model predicts.

        No-data pixels get the ignore index, even if they are annotated. Tiles are predicted on `executor`, or on the
        calling thread if it is None. The result is the same.

        The probabilities are one-hot at labeled pixels and NaN at no-data pixels. Thresholds do not change them.
        """
        annotations = preload_annotations(annotations)
        label_map = annotations.load_label_map()
        if not with_probabilities and label_map is not None and label_map.max() < get_ignore_index(label_map.dtype):
            # Every pixel is annotated. Decoding the image also reports a corrupt file.
            mask = unlabel_nodata(label_map, WindowDecoder(image).is_valid)
            return Prediction(mask, confidence=np.ones((1, 1), np.float32))
        is_direct = self.scale.accepts_shape(image.shape)
        decoder = None if is_direct and not image.may_have_nodata else WindowDecoder(image)
        is_valid = None if decoder is None else decoder.is_valid
        if decoder is not None and (window := find_valid_window(is_valid)):
            crop = ArrayImage(image.name, decoder.extract_window(window))
            crop_annotations = window.extract_annotations(annotations, keep_tags=True)
            prediction = self.predict(crop, crop_annotations, with_probabilities, executor=executor)
            return _pad_prediction(prediction, window, image.shape)
        if decoder is None or is_direct:
            prediction = self._predict_at_shape(image.shape, with_probabilities, (image, annotations))
        else:
            prediction = self._predict_large_image(image, decoder, annotations, with_probabilities, executor)
        # The RGB rendering is freed before the mask is copied.
        del decoder
        if prediction.probabilities is not None and label_map is not None:
            assign_one_hot(prediction.probabilities, label_map)
        if prediction.probabilities is not None and is_valid is not None:
            np.copyto(prediction.probabilities, np.nan, where=~is_valid[..., None])
        return replace(prediction, mask=unlabel_nodata(overlay_label_maps(label_map, prediction.mask), is_valid))

    def _predict_input(self, item: AnnotatedImage, with_probabilities: bool) -> Prediction:
        """Predict one image or tile at its own size, with its no-data pixels filled and their labels removed."""
        image, annotations = item
        annotations = preload_annotations(unlabel_annotations(annotations, image))
        if with_probabilities or self.thresholds:
            return self.base_predictor.predict(fill_image(image), annotations, with_probabilities=True)
        return self.base_predictor.predict(fill_image(image), annotations)

    def _predict_at_shape(self, shape: tuple[int, int], with_probabilities: bool, item: AnnotatedImage) -> Prediction:
        """Predict one image or tile, upsample the result to `shape`, and apply the thresholds."""
        prediction = self._predict_input(item, with_probabilities)
        return finalize_prediction(prediction, shape, self.thresholds, with_probabilities)

    def _predict_large_image(
        self,
        image: ImageSource,
        decoder: WindowDecoder,
        annotations: ImageAnnotations,
        with_probabilities: bool,
        executor: Executor | None,
    ) -> Prediction:
        """Predict the downscaled image, then either upsample that prediction or replace it with stitched tiles."""
        windows = make_tile_grid(image.shape, (self.scale.height, self.scale.width), TILE_OVERLAP)
        is_near_training_size = self.scale.is_near_training_size(image.shape)
        max_pixels = DOWNSCALED_PIXELS if is_near_training_size else count_pixels(windows[0].output_shape)
        full_window = Window.from_image_shape(image.shape, max_pixels)
        downscaled_image = ArrayImage(image.name, decoder.extract_window(full_window))
        downscaled_annotations = full_window.extract_annotations(annotations, keep_tags=True)
        downscaled_prediction = self._predict_input((downscaled_image, downscaled_annotations), with_probabilities)
        novelty = downscaled_prediction.novelty if self.scale_probe is None else None
        windows = [] if is_near_training_size else self.select_tiles(decoder, novelty)
        if not windows:
            return finalize_prediction(downscaled_prediction, image.shape, self.thresholds, with_probabilities)

        predict_tile = partial(self._predict_at_shape, (windows[0].height, windows[0].width), with_probabilities)
        tiles = _LazyTiles(image.name, decoder, annotations, windows)
        if executor is None:
            tile_predictions: Iterable[Prediction] = map(predict_tile, tiles)
        else:
            tile_predictions = executor.map(predict_tile, tiles, f"Tiles of {image.name}")
        return _stitch_tiles(image.shape, windows, tile_predictions, downscaled_prediction)

    def select_tiles(self, decoder: WindowDecoder, downscaled_novelty: float | None = None) -> list[Window]:
        """Return the tiles with valid pixels of an image far above the training size, or none if it is downscaled."""
        shape = (decoder.rgb.shape[0], decoder.rgb.shape[1])
        windows = make_tile_grid(shape, (self.scale.height, self.scale.width), TILE_OVERLAP)
        full_window = Window.from_image_shape(shape, count_pixels(windows[0].output_shape))
        if decoder.is_valid is not None:
            windows = [window for window in windows if window.crop_array(decoder.is_valid).any()]
        if self.always_tiles or not windows:
            return windows
        if downscaled_novelty is None:
            downscaled_novelty = self._measure_novelty(decoder, full_window)
        return windows if self._should_use_tiles(decoder, windows, downscaled_novelty) else []

    def _measure_novelty(self, decoder: WindowDecoder, window: Window) -> float:
        image = fill_image(ArrayImage("", decoder.extract_window(window)))
        return (self.scale_probe or self.base_predictor).predict(image).novelty

    def _should_use_tiles(self, decoder: WindowDecoder, windows: Sequence[Window], downscaled_novelty: float) -> bool:
        """Compare the mean novelty of a few probe tiles with the novelty of the downscaled image."""
        probe_windows = _select_probe_windows(decoder.rgb, windows)
        tile_novelty = np.mean([self._measure_novelty(decoder, window) for window in probe_windows])
        if tile_novelty == downscaled_novelty:
            # The novelty is constant or saturated, so only the image size can decide.
            return count_pixels(decoder.rgb.shape) > SERIAL_DECODE_PIXELS
        # The odds p / (1 - p) are cross-multiplied, because a novelty may be exactly 1.
        return bool(
            tile_novelty * (1 - downscaled_novelty) < _MAX_NOVELTY_ODDS_RATIO * downscaled_novelty * (1 - tile_novelty)
        )


@dataclass(frozen=True)
class _LazyTiles(Sequence[AnnotatedImage]):
    """The tiles of one image with their annotations. Each is cropped on access, to bound memory use."""

    image_name: str
    decoder: WindowDecoder
    annotations: ImageAnnotations
    windows: Sequence[Window]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> AnnotatedImage:  # type: ignore[override]
        window = self.windows[index]
        tile = ArrayImage(f"{self.image_name}#{index}", self.decoder.extract_window(window))
        return tile, preload_annotations(window.extract_annotations(self.annotations, keep_tags=False))


def _select_probe_windows(pixels: Rgb, windows: Sequence[Window]) -> list[Window]:
    """Select up to `_PROBE_COUNT` tiles of medium to high contrast from evenly spaced candidates.

    Low-contrast tiles are avoided, because blank margins, which are common around a mosaic, are novel at any scale.
    """

    def measure_contrast(window: Window) -> float:
        return float(window.crop_array(pixels)[::8, ::8].std(axis=(0, 1)).sum())

    interior_positions = np.linspace(0, len(windows) - 1, _PROBE_CANDIDATE_COUNT + 2)[1:-1]
    candidates = [windows[index] for index in np.unique(interior_positions.astype(int))]
    candidates.sort(key=measure_contrast)
    ranks = np.linspace(*_PROBE_CONTRAST_QUANTILES, _PROBE_COUNT) * len(candidates)
    return sorted(candidates[rank] for rank in np.unique(ranks.astype(int)))


def _pad_prediction(prediction: Prediction, window: Window, image_shape: tuple[int, int]) -> Prediction:
    """Extend the prediction for `window` to the whole image, with the ignore index around it."""

    def pad_probability_map(window_map: Array) -> Array:
        padded = np.ones(compute_downscaled_shape(image_shape, _MAX_CONFIDENCE_PIXELS), np.float32)
        _paste_probability_map(padded, window_map, window, image_shape)
        return padded

    mask = np.full(image_shape, get_ignore_index(prediction.mask.dtype), prediction.mask.dtype)
    window.crop_array(mask)[:] = prediction.mask
    prediction = replace(prediction, mask=mask, confidence=pad_probability_map(prediction.confidence))
    if prediction.probabilities is not None:
        probabilities = np.full((*image_shape, prediction.probabilities.shape[2]), np.nan, np.float32)
        window.crop_array(probabilities)[:] = prediction.probabilities
        prediction = replace(prediction, probabilities=probabilities)
    if prediction.annotation_probability is None:
        return prediction
    return replace(prediction, annotation_probability=pad_probability_map(prediction.annotation_probability))


def _stitch_tiles(
    image_shape: tuple[int, int],
    windows: Sequence[Window],
    tile_predictions: Iterable[Prediction],
    downscaled_prediction: Prediction,
) -> Prediction:
    """Combine the predictions of equally sized tiles, given in row-major order, into one for the whole image.

    Where tiles overlap, a pixel takes its class and its class probabilities from the tile with the highest weight. The
    weight is the confidence times a taper that falls to 0 at the tile's border, where the model has the least context.
    The novelty and the expected area fractions are means over the tiles. `downscaled_prediction` only determines the
    mask's dtype and whether there is an annotation probability.
    """
    tile_height, tile_width = windows[0].height, windows[0].width
    taper = np.outer(_make_edge_taper(tile_height), _make_edge_taper(tile_width))
    mask = np.zeros(image_shape, downscaled_prediction.mask.dtype)
    confidence = np.ones(compute_downscaled_shape(image_shape, _MAX_CONFIDENCE_PIXELS), np.float32)
    annotation_probability = None
    if downscaled_prediction.annotation_probability is not None:
        annotation_probability = np.zeros_like(confidence)
    probabilities = None
    novelty = 0.0
    tile_area_fractions = []
    # To save memory, the best weights so far are kept only for the current row of tiles, as uint8. 0 means unwritten.
    row_weights = np.zeros((tile_height, image_shape[1]), np.uint8)
    row_top = 0

    for window, prediction in zip(windows, tile_predictions, strict=True):
        if window.top != row_top:
            # Tiles without valid pixels are omitted, so whole rows of them may be missing.
            shift = min(window.top - row_top, tile_height)
            row_weights = np.pad(row_weights[shift:], ((0, shift), (0, 0)))
            row_top = window.top
        tile_confidence = cv2.resize(np.asarray(prediction.confidence, np.float32), (tile_width, tile_height))
        weights = (tile_confidence * taper * 254 + 1).astype(np.uint8)
        best_weights = row_weights[:, window.left : window.left + tile_width]
        is_best = weights > best_weights
        np.copyto(window.crop_array(mask), prediction.mask, where=is_best)
        if prediction.probabilities is not None:
            if probabilities is None:
                probabilities = np.zeros((*image_shape, prediction.probabilities.shape[2]), np.float32)
            np.copyto(window.crop_array(probabilities), prediction.probabilities, where=is_best[..., None])
        np.maximum(best_weights, weights, out=best_weights)

        _paste_probability_map(confidence, prediction.confidence, window, image_shape)
        if annotation_probability is not None and prediction.annotation_probability is not None:
            _paste_probability_map(annotation_probability, prediction.annotation_probability, window, image_shape)
        novelty += prediction.novelty / len(windows)
        if prediction.expected_area_fractions is not None:
            tile_area_fractions.append(prediction.expected_area_fractions)
    return Prediction(
        mask,
        confidence,
        novelty,
        annotation_probability=annotation_probability,
        probabilities=probabilities,
        expected_area_fractions=np.mean(tile_area_fractions, axis=0) if tile_area_fractions else None,
    )


def _paste_probability_map(target: Array, tile_map: Array, window: Window, image_shape: tuple[int, int]) -> None:
    """Resize `tile_map` into the cells that `window` touches in `target`, a low-resolution map of the whole image."""
    rows = _scale_interval(window.top, window.height, image_shape[0], target.shape[0])
    columns = _scale_interval(window.left, window.width, image_shape[1], target.shape[1])
    height, width = target[rows, columns].shape
    target[rows, columns] = cv2.resize(np.asarray(tile_map, np.float32), (width, height), interpolation=cv2.INTER_AREA)


def _scale_interval(start: int, length: int, source_size: int, target_size: int) -> slice:
    """Map an interval on an axis of `source_size` pixels to an axis of `target_size` pixels, rounding outward."""
    return slice(start * target_size // source_size, math.ceil((start + length) * target_size / source_size))


def _make_edge_taper(length: int) -> Array:
    """Return (length,) float32 weights that rise linearly from 0 at both ends to 1 where the tile overlap ends."""
    centers = np.arange(length, dtype=np.float32) + 0.5
    edge_distances = np.minimum(centers, length - centers)
    return np.asarray(np.minimum(edge_distances / (TILE_OVERLAP * length), 1))
