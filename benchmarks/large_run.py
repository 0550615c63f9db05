"""A `fast` run on many images beside the kNN peer: `python -m benchmarks.large_run DATA/camvid --images 10000`.

The run gets draw a, the test images, and as many distinct crops of the training and test images as make up `--images`.
It is a whole process with no cached features, so its time includes training and distillation. It is scored on the test
images, which it sees without their masks. The peer's rate is that of a whole process on draw a and the test images.
"""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.compare import RunDirectory
from benchmarks.datasets import BenchmarkDataset
from benchmarks.measurement import ResourceUsage
from benchmarks.reporting import create_parser, print_table_header, print_table_row


def write_crops(dataset: BenchmarkDataset, count: int, directory: Path) -> None:
    """Write `count` JPEG files: random crops of 80% to 100% of an image's side, enlarged to its size."""
    rng = np.random.default_rng(0)
    images = dataset.get_images("train", "test")
    for index, image_index in enumerate(rng.integers(len(images), size=count)):
        pixels = images[image_index].read()
        shape = np.array(pixels.shape[:2])
        height, width = crop_shape = (shape * rng.uniform(0.8, 1, 2)).astype(int)
        top, left = rng.integers(shape - crop_shape + 1)
        crop = cv2.resize(pixels[top : top + height, left : left + width], pixels.shape[1::-1])
        Image.fromarray(crop).save(directory / f"crop{index:06}.jpg", quality=92)


def print_run(directory: RunDirectory, name: str, usage: ResourceUsage) -> None:
    dataset = directory.dataset
    image_count = len(list((directory.path / "images").iterdir()))
    metrics = dataset.score_predictions(dataset.get_images("test"), directory.read_test_predictions(name))
    rates = [f"{image_count / seconds:.2f}" for seconds in (usage.wall_seconds, usage.cpu_seconds)]
    memory = f"{usage.peak_bytes / 1e9:.2f}"
    print_table_row(name, image_count, metrics.mean_iou, usage.wall_seconds, usage.cpu_seconds, *rates, memory)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()

    dataset = BenchmarkDataset(arguments.dataset_directory.absolute())
    print_table_header("Run", "Images", "Mean IoU", "Seconds", "CPU seconds", "Per second", "Per CPU second", "GB")
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory = RunDirectory(dataset, Path(scratch_directory))
        directory.prepare_inputs("few_a")
        if not arguments.no_peer:
            print_run(directory, "knn", directory.run_peer("knn"))
        image_directory = directory.path / "images"
        write_crops(dataset, arguments.images - len(list(image_directory.iterdir())), image_directory)
        print_run(directory, "fast", directory.run_segsprout("fast"))
        summary = json.loads((directory.path / "fast" / "summary.json").read_text())
        print(f"\nEstimate: {summary['estimate']}\nStudent: {summary['student']}")


if __name__ == "__main__":
    main()
