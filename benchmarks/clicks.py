"""The clicks that the studio's outline tool needs: `python -m benchmarks.clicks DATA glas wbc`.

An object is a connected component of a mask: a gland in glas, and a whole cell or its nucleus in wbc. Clicks are
simulated as in the literature on interactive segmentation: each one goes to the point that is farthest inside the
current error. An object that misses 85 IoU after 20 clicks counts as 20. Times are CPU times of one thread.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from benchmarks.datasets import BenchmarkDataset
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from segsprout.core.arrays import Array, Mask
from segsprout.features.object_prompts import BoxPrompt, ClickPrompt, ObjectSegmenter, Prompt
from segsprout.features.onnx_runtime import Runtime
from segsprout.features.sam2 import Sam2Model

TARGET_IOU = 0.85
MAX_CLICK_COUNT = 20
MIN_OBJECT_PIXELS = 100
MAX_OBJECTS_PER_IMAGE = 4


@dataclass
class Measurements:
    """One value for each object, except for the times."""

    click_counts: list[int] = field(default_factory=list)
    has_reached_target: list[bool] = field(default_factory=list)
    first_click_ious: list[float] = field(default_factory=list)
    box_ious: list[float] = field(default_factory=list)
    encoder_seconds: list[float] = field(default_factory=list)
    click_seconds: list[float] = field(default_factory=list)


def iter_objects(ground_truth: Mask) -> Iterator[Array]:
    """Yield the bool mask of each component of `ground_truth >= class_id`, as the classes of wbc are nested."""
    for class_id in range(1, int(ground_truth.max()) + 1):
        count, components = cv2.connectedComponents((ground_truth >= class_id).view(np.uint8))
        for index in range(1, count):
            if np.count_nonzero(components == index) >= MIN_OBJECT_PIXELS:
                yield components == index


def compute_iou(first_mask: Array, second_mask: Array) -> float:
    return np.count_nonzero(first_mask & second_mask) / np.count_nonzero(first_mask | second_mask)


def simulate_click(object_mask: Array, predicted_mask: Array) -> ClickPrompt:
    """Return the click at the largest distance from the boundary of the false negatives or the false positives."""
    errors = (object_mask & ~predicted_mask, predicted_mask & ~object_mask)
    distances = sum(cv2.distanceTransform(np.pad(error, 1).view(np.uint8), cv2.DIST_L2, 5) for error in errors)
    row, column = np.unravel_index(distances[1:-1, 1:-1].argmax(), object_mask.shape)
    height, width = object_mask.shape
    return ClickPrompt((column + 0.5) / width, (row + 0.5) / height, bool(object_mask[row, column]))


def predict_mask(segmenter: ObjectSegmenter, prompts: list[Prompt], shape: tuple[int, ...]) -> Array:
    return cv2.resize(segmenter.segment_object(prompts), shape[::-1]) > 0


def measure_object(segmenter: ObjectSegmenter, object_mask: Array, measurements: Measurements) -> None:
    height, width = object_mask.shape
    left, top, box_width, box_height = cv2.boundingRect(object_mask.view(np.uint8))
    box = BoxPrompt(left / width, top / height, (left + box_width) / width, (top + box_height) / height)
    measurements.box_ious.append(compute_iou(predict_mask(segmenter, [box], object_mask.shape), object_mask))

    predicted_mask = np.zeros_like(object_mask)
    clicks: list[Prompt] = []
    ious = [0.0]
    while ious[-1] < TARGET_IOU and len(clicks) < MAX_CLICK_COUNT:
        clicks.append(simulate_click(object_mask, predicted_mask))
        start_time = time.thread_time()
        predicted_mask = predict_mask(segmenter, clicks, object_mask.shape)
        measurements.click_seconds.append(time.thread_time() - start_time)
        ious.append(compute_iou(predicted_mask, object_mask))
    measurements.click_counts.append(len(clicks))
    measurements.has_reached_target.append(ious[-1] >= TARGET_IOU)
    measurements.first_click_ious.append(ious[1])


def measure_dataset(model: Sam2Model, dataset: BenchmarkDataset, split: str, image_count: int) -> Measurements:
    measurements = Measurements()
    generator = np.random.default_rng(0)
    for image in dataset.get_images(split)[:image_count]:
        pixels = image.read()
        start_time = time.thread_time()
        segmenter = ObjectSegmenter(model, model.encode_image(pixels))
        measurements.encoder_seconds.append(time.thread_time() - start_time)
        object_masks = list(iter_objects(dataset.read_ground_truth(image)))
        for index in generator.permutation(len(object_masks))[:MAX_OBJECTS_PER_IMAGE]:
            measure_object(segmenter, object_masks[index], measurements)
    return measurements


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=20, help="the number of images of each dataset")
    parser.add_argument("--input-sizes", type=int, nargs="+", default=[Sam2Model.input_size])
    arguments = parser.parse_args()

    print_table_header(
        *("Data", "Input size", "Objects", "Mean clicks", "Median clicks", "Reached 85 IoU, %"),
        *("IoU of one click", "IoU of a box", "Encoder, ms", "Click, ms"),
    )
    for input_size in arguments.input_sizes:
        model = Sam2Model(Runtime("cpu"), input_size)
        model.open_sessions()
        for name in arguments.datasets:
            dataset = BenchmarkDataset(arguments.data_directory / name)
            result = measure_dataset(model, dataset, arguments.split, arguments.images)
            fractions = (result.has_reached_target, result.first_click_ious, result.box_ious)
            print_table_row(
                *(name, input_size, len(result.click_counts)),
                *(np.mean(result.click_counts), np.median(result.click_counts)),
                *(100 * np.mean(values) for values in fractions),
                *(round(1000 * np.median(seconds)) for seconds in (result.encoder_seconds, result.click_seconds)),
            )


if __name__ == "__main__":
    main()
