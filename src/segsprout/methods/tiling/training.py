"""Training on large annotated images, downscaled or cropped to a scale at which the smallest class stays visible."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations, ImageAnnotations
from segsprout.core.arrays import Array, Mask
from segsprout.core.cache import FeatureCache
from segsprout.core.executor import Executor
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.window_decoder import WindowDecoder
from segsprout.imaging.windows import (
    MAX_INPUT_PIXELS,
    SERIAL_DECODE_PIXELS,
    ImageCrop,
    Window,
    count_pixels,
    downscale_if_large,
    make_tile_grid,
    preload_annotations,
    select_decode_executor,
)
from segsprout.methods.base import FeatureContext, FitResult, Method, MethodSettings
from segsprout.methods.tiling.inference import AnnotatedImage, TiledPredictor, TrainingScale
from segsprout.methods.tiling.nodata import fill_image, find_valid_window, unlabel_annotations

_OBJECTS_PER_TILE_SIDE = 48
"""The tile side, in object sizes of the smallest class. Each such object then covers nearly one backbone patch."""
_MIN_TILE_SIDE = 512
_TOTAL_TILE_BUDGET = 48
"""The number of training tiles, divided equally among the large images."""
_MIN_TILE_BUDGET_PER_IMAGE = 4
_SCAN_LINE_COUNT = 500
"""The approximate number of rows, and of columns, along which a mask's run lengths are measured."""
_MIN_RUN_COUNT = 8
"""A class with fewer runs along the scan lines gets no size estimate."""
_MASK_STRIDE = 4
"""The subsampling of a mask, along each axis, when the classes in each tile are counted."""


@dataclass(frozen=True)
class TiledFitResult:
    """A method's fit result, wrapped so that its predictors accept images of any size.

    Attributes:
        predictor: The fitted predictor.
        base_result: The method's fit result, whose image names are those of the training tiles.
        validation_images: The images for cross-validation. Each large annotated image is represented, under its
            original name, by its downscaled version or by its most representative tile.
        validation_annotations: The annotations of `validation_images`, cropped and downscaled in the same way.
        images: The images that were passed for training, at their full size.
        annotations: Their annotations.
        tiles: The training inputs of each annotated image, by its name: its tiles, or a single reduced copy.
        fit_tiles: Runs the whole fit again, with other annotations for some tiles, by tile name.
    """

    predictor: TiledPredictor
    base_result: FitResult
    validation_images: Sequence[ImageSource]
    validation_annotations: DatasetAnnotations
    images: Sequence[ImageSource]
    annotations: DatasetAnnotations
    tiles: Mapping[str, Sequence[ImageSource]]
    fit_tiles: Callable[[Mapping[str, ImageAnnotations], Executor], FitResult]

    @property
    def scale(self) -> TrainingScale:
        return self.predictor.scale

    @property
    def notes(self) -> Sequence[str]:
        return self.base_result.notes

    def refit_excluding(self, image_names: Collection[str]) -> TiledPredictor:
        """Fit a predictor without the annotations of `image_names`, in any of their tiles."""
        excluded_names = set(image_names)
        for image_name in image_names:
            excluded_names.update(tile.name for tile in self.tiles.get(image_name, ()))
        return TiledPredictor(self.base_result.refit_excluding(excluded_names), self.scale)

    def refit_with_annotations(self, annotations: Mapping[str, ImageAnnotations], executor: Executor) -> TiledPredictor:
        """Fit a predictor from the start, with `annotations` in place of those of the images that it names.

        The tiles stay the same, so their features are cached.
        """
        tile_annotations = {
            tile.name: _compress_annotations(extract_tile_annotations(tile, image_annotations))
            for image_name, image_annotations in annotations.items()
            for tile in self.tiles[image_name]
        }
        return TiledPredictor(self.fit_tiles(tile_annotations, executor).predictor, self.scale)


def extract_tile_annotations(tile: ImageSource, annotations: ImageAnnotations) -> ImageAnnotations:
    """Transform the `annotations` of a whole image to one of its `TiledFitResult.tiles`, without no-data pixels."""

    def crop_annotations(image: ImageSource) -> ImageAnnotations:
        if not isinstance(image, ImageCrop):
            return annotations
        is_whole_image = 2 * image.window.height * image.window.width >= count_pixels(image.source.shape)
        return image.window.extract_annotations(crop_annotations(image.source), keep_tags=is_whole_image)

    return unlabel_annotations(crop_annotations(tile), tile)


def fit_with_tiling(
    method: Method,
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    settings: MethodSettings,
    context: FeatureContext,
    executor: Executor,
) -> TiledFitResult:
    """Call `method.fit` with no input larger than `MAX_INPUT_PIXELS`.

    A larger image is cropped into tiles or downscaled if it has a mask, scribbles or boxes, downscaled if it has only
    tags, and omitted if it has no annotations. No-data pixels are cropped or filled, and lose their labels.
    """
    source_images, source_annotations = images, annotations
    images, annotations = _exclude_nodata(images, annotations, context.cache, executor)
    tiles_by_image = _tile_large_images(images, annotations, context.cache, executor)
    training_images: list[ImageSource] = []
    training_annotations: dict[str, ImageAnnotations] = {}
    training_tiles: dict[str, list[ImageSource]] = {}
    spatially_annotated_shapes = []
    tagged_shapes = []
    for image in images:
        image_annotations = annotations.get_annotations(image.name)
        if image_annotations == NO_ANNOTATIONS:
            if count_pixels(image.shape) <= MAX_INPUT_PIXELS:
                training_images.append(image)
            continue
        tiles = tiles_by_image.get(image.name) or [(downscale_if_large(image), image_annotations)]
        training_tiles[image.name] = [tile for tile, _ in tiles]
        for tile, tile_annotations in tiles:
            training_images.append(tile)
            training_annotations[tile.name] = tile_annotations
            if _has_spatial_annotations(image_annotations):
                spatially_annotated_shapes.append(_get_source_shape(tile))
            else:
                tagged_shapes.append(_get_source_shape(tile))

    classes = annotations.classes
    filled_images = [fill_image(image) for image in training_images]

    def fit_tiles(replacements: Mapping[str, ImageAnnotations], executor: Executor) -> FitResult:
        tile_annotations = DatasetAnnotations(classes, {**training_annotations, **replacements})
        return method.fit(filled_images, tile_annotations, settings, context, executor)

    result = fit_tiles({}, executor)
    # Tags carry no information about object size, so tagged images set the scale only if there are no others.
    scale = TrainingScale.from_shapes(spatially_annotated_shapes or tagged_shapes)

    extra_tile_names = {tile.name for tiles in training_tiles.values() for tile in tiles[1:]}
    validation_annotations = {
        name: tile_annotations
        for name, tile_annotations in training_annotations.items()
        if name not in extra_tile_names
    }
    return TiledFitResult(
        predictor=TiledPredictor(result.predictor, scale),
        base_result=result,
        validation_images=[image for image in training_images if image.name not in extra_tile_names],
        validation_annotations=DatasetAnnotations(classes, validation_annotations),
        images=source_images,
        annotations=source_annotations,
        tiles=training_tiles,
        fit_tiles=fit_tiles,
    )


def _exclude_nodata(
    images: Sequence[ImageSource], annotations: DatasetAnnotations, cache: FeatureCache, executor: Executor
) -> tuple[list[ImageSource], DatasetAnnotations]:
    """Crop the no-data margins from the annotated images, and remove the labels of their other no-data pixels."""
    images_by_name = {image.name: image for image in images}
    annotations_by_name = dict(annotations.images)
    candidates = [image for image in images if image.name in annotations_by_name and image.may_have_nodata]
    if not candidates:
        return list(images), annotations
    windows = select_decode_executor(executor, candidates).map(_decode_valid_window, candidates, "Finding no-data")
    for image, window in zip(candidates, windows, strict=True):
        name = image.name
        if window is not None:
            images_by_name[name] = ImageCrop(name, image, window, cache)
            annotations_by_name[name] = window.extract_annotations(annotations_by_name[name], keep_tags=True)
        annotations_by_name[name] = unlabel_annotations(annotations_by_name[name], images_by_name[name])
    return list(images_by_name.values()), replace(annotations, images=annotations_by_name)


def _decode_valid_window(image: ImageSource) -> Window | None:
    return find_valid_window(WindowDecoder(image).is_valid)


def _has_spatial_annotations(annotations: ImageAnnotations) -> bool:
    return annotations.has_pixel_labels or bool(annotations.boxes)


def _get_source_shape(image: ImageSource) -> tuple[int, int]:
    """Return the (height, width) that `image` covers in its source image, before any downscaling."""
    if isinstance(image, ImageCrop):
        return image.window.height, image.window.width
    return image.shape


def _tile_large_images(
    images: Sequence[ImageSource], annotations: DatasetAnnotations, cache: FeatureCache, executor: Executor
) -> dict[str, list[AnnotatedImage]]:
    """Return the training tiles of each large image with spatial annotations, by image name.

    All images use one tile side, which is proportional to the median object size of the smallest class.
    """
    items = []
    for image in images:
        image_annotations = annotations.get_annotations(image.name)
        if count_pixels(image.shape) > MAX_INPUT_PIXELS and _has_spatial_annotations(image_annotations):
            items.append((image, image_annotations))
    if not items:
        return {}
    class_count = len(annotations.classes)
    executor = select_decode_executor(executor, [image for image, _ in items])

    sizes_by_class: defaultdict[int, list[float]] = defaultdict(list)
    for object_sizes in executor.map(partial(_measure_object_sizes, class_count), items, "Measuring object sizes"):
        for class_id, size in object_sizes:
            sizes_by_class[class_id].append(size)
    median_sizes = [float(np.median(sizes)) for sizes in sizes_by_class.values()]
    # Without any measurement, the tile side exceeds that of any image, so every image is downscaled.
    smallest_size = min(median_sizes, default=SERIAL_DECODE_PIXELS)

    extract_tiles = partial(
        _extract_training_tiles,
        tile_side=max(round(_OBJECTS_PER_TILE_SIDE * smallest_size), _MIN_TILE_SIDE),
        max_tile_count=max(_TOTAL_TILE_BUDGET // len(items), _MIN_TILE_BUDGET_PER_IMAGE),
        class_count=class_count,
        cache=cache,
    )
    tile_lists = executor.map(extract_tiles, items, "Tiling large images")
    return {image.name: tiles for (image, _), tiles in zip(items, tile_lists, strict=True)}


def _measure_object_sizes(class_count: int, item: AnnotatedImage) -> list[tuple[int, float]]:
    """Estimate object sizes, as (class id, size in pixels): each box's shorter side, then the mask's or scribbles'."""
    image, annotations = item
    sizes = [(box.class_id, float(min(box.right - box.left, box.bottom - box.top))) for box in annotations.boxes]
    if annotations.mask is not None:
        sizes += _measure_mask_diameters(annotations.mask(), class_count)
    elif annotations.scribbles is not None:
        sizes += _measure_scribble_lengths(annotations.scribbles(), image.shape, class_count)
    return sizes


def _measure_mask_diameters(mask: Mask, class_count: int) -> list[tuple[int, float]]:
    """Estimate each class's object diameter, in pixels, from its mean run length along rows and columns.

    The mean length of parallel chords through a disk of diameter d is d * pi / 4.
    """
    stride = max(math.isqrt(mask.size) // _SCAN_LINE_COUNT, 1)
    pixel_counts = np.zeros(class_count, np.int64)
    run_counts = np.zeros(class_count, np.int64)
    for lines in (mask[::stride], mask[:, ::stride].T):
        starts_new_run = lines[:, 1:] != lines[:, :-1]
        run_class_ids = np.append(lines[:, 0], lines[:, 1:][starts_new_run])
        pixel_counts += _count_class_pixels(lines, class_count)
        run_counts += _count_class_pixels(run_class_ids, class_count)
    return [
        (class_id, float(pixel_counts[class_id] / run_counts[class_id] * 4 / np.pi))
        for class_id in np.flatnonzero(run_counts >= _MIN_RUN_COUNT).tolist()
    ]


def _measure_scribble_lengths(
    scribbles: Mask, image_shape: tuple[int, int], class_count: int
) -> list[tuple[int, float]]:
    """Return each class's median scribble length in pixels: the longer side of a connected component's bounding box."""
    window = Window.from_image_shape(image_shape, 4 * MAX_INPUT_PIXELS)
    downscaled = window.extract_scribbles(scribbles)
    sizes = []
    for class_id in np.flatnonzero(_count_class_pixels(downscaled, class_count)).tolist():
        _, _, statistics, _ = cv2.connectedComponentsWithStats((downscaled == class_id).view(np.uint8))
        # Component 0 consists of all other pixels.
        lengths = statistics[1:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
        sizes.append((class_id, float(np.median(lengths)) * window.height / window.output_shape[0]))
    return sizes


def _extract_training_tiles(
    item: AnnotatedImage, *, tile_side: int, max_tile_count: int, class_count: int, cache: FeatureCache
) -> list[AnnotatedImage]:
    """Crop the most informative tiles of one image, or downscale it if one tile would cover at least half of it.

    The first tile keeps the image's name. The tiles' pixels are written to `cache`, so the image is decoded only once.
    """
    image = item[0]
    annotations = preload_annotations(item[1])
    use_full_image = 2 * tile_side**2 >= count_pixels(image.shape)
    if use_full_image:
        windows = [Window.from_image_shape(image.shape)]
    else:
        grid = make_tile_grid(image.shape, (tile_side, tile_side), overlap=0)
        windows = _select_training_tiles(grid, annotations, class_count, max_tile_count)
    tile_annotations = [
        _compress_annotations(window.extract_annotations(annotations, keep_tags=use_full_image)) for window in windows
    ]
    # Free the full-size label maps before the image is decoded.
    del annotations

    names = [image.name, *(f"{image.name}#{index}" for index in range(1, len(windows)))]
    tiles = [ImageCrop(name, image, window, cache) for name, window in zip(names, windows, strict=True)]
    decoder = WindowDecoder(image)
    for tile in sorted(tiles, key=lambda tile: tile.window.top):
        tile.decode(decoder)
    return list(zip(tiles, tile_annotations, strict=True))


def _select_training_tiles(
    windows: Sequence[Window], annotations: ImageAnnotations, class_count: int, max_tile_count: int
) -> list[Window]:
    """Select annotated tiles greedily, for coverage of all classes.

    The first is the most representative tile: its class histogram has the highest unnormalized Bhattacharyya
    coefficient with the image's. Each further tile maximizes the gain in the sum over classes of log(1 + pixel count).
    """
    class_areas = _compute_tile_class_areas(windows, annotations, class_count)
    tile_count = min(max_tile_count, int(class_areas.any(axis=1).sum()))
    selected = [int(np.argmax(np.sqrt(class_areas) @ np.sqrt(class_areas.sum(axis=0))))]
    while len(selected) < tile_count:
        gains = np.log1p(class_areas / (class_areas[selected].sum(axis=0) + 1)).sum(axis=1)
        gains[selected] = -1
        selected.append(int(np.argmax(gains)))
    return [windows[index] for index in selected]


def _compute_tile_class_areas(windows: Sequence[Window], annotations: ImageAnnotations, class_count: int) -> Array:
    """Return (tiles, class_count) float64: the pixels of each class in each tile, over mask, scribbles and boxes."""
    class_areas = np.zeros((len(windows), class_count))
    for row, window in zip(class_areas, windows, strict=True):
        if annotations.mask is not None:
            subsampled = window.crop_array(annotations.mask())[::_MASK_STRIDE, ::_MASK_STRIDE]
            row += _MASK_STRIDE**2 * _count_class_pixels(subsampled, class_count)
        if annotations.scribbles is not None:
            row += _count_class_pixels(window.crop_array(annotations.scribbles()), class_count)
    if annotations.boxes:
        corners = np.array([(box.top, box.left, box.bottom, box.right) for box in annotations.boxes])
        box_class_ids = [box.class_id for box in annotations.boxes]
        for row, window in zip(class_areas, windows, strict=True):
            top, left = window.top, window.left
            bottom, right = top + window.height, left + window.width
            clipped = np.clip(corners, [top, left, top, left], [bottom, right, bottom, right])
            box_areas = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1)
            row += np.bincount(box_class_ids, weights=box_areas, minlength=class_count)
    return class_areas


def _count_class_pixels(label_map: Mask, class_count: int) -> Array:
    """Return the (class_count,) histogram of `label_map`, without the ignore index."""
    return np.bincount(label_map[label_map < class_count], minlength=class_count)


def _compress_annotations(annotations: ImageAnnotations) -> ImageAnnotations:
    """Hold the label maps compressed in memory, so that loading them never decodes the large source file again."""

    def compress_label_map(load: Callable[[], Mask] | None) -> Callable[[], Mask] | None:
        if load is None:
            return None
        label_map = load()
        compressed = zlib.compress(label_map.tobytes(), level=1)
        return partial(_decompress_label_map, compressed, label_map.shape, label_map.dtype)

    return replace(
        annotations, mask=compress_label_map(annotations.mask), scribbles=compress_label_map(annotations.scribbles)
    )


def _decompress_label_map(compressed: bytes, shape: tuple[int, int], dtype: np.dtype[Any]) -> Mask:
    # A bytearray makes the result writable.
    return np.frombuffer(bytearray(zlib.decompress(compressed)), dtype).reshape(shape)
