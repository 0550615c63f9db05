"""Whether neighboring slices improve the mask of a slice: `python -m benchmarks.neighbor_slices DATA/isbi`.

The dataset's `train` split must list consecutive gray slices. Each model learns from one draw, and is scored on the
other slices of that split. The last column has the slices in a stack in which no two adjacent pages are related.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import tifffile

from benchmarks.datasets import BenchmarkDataset
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.arrays import Array
from segsprout.core.executor import ThreadExecutor, count_usable_cpus
from segsprout.imaging.sources import ArrayImage, DecodedImage, ImageSource, find_images
from segsprout.methods import sprout
from segsprout.methods.base import FeatureContext, MethodSettings, Predictor
from segsprout.methods.slice_averaging import SliceAveragingPredictor
from segsprout.methods.tiling import TrainingScale

_CONTROL_SIGMA = 1.0
"""Averaging also smooths, so the control blurs the probabilities of the slice alone."""
_SHUFFLE_STRIDE = 7
"""The distance between adjacent pages of the shuffled stack. It must be coprime with the number of slices."""


def get_neighbor_indices(index: int, slice_count: int) -> tuple[int, int]:
    """Return the previous and the next slice, reflected at the ends of the stack."""
    return abs(index - 1), min(index + 1, 2 * slice_count - 3 - index)


def add_neighbor_bands(images: Sequence[ImageSource]) -> list[ArrayImage]:
    """Give the pixel stream each slice and its two neighbors as bands. The backbone still sees only the slice."""
    pixels = [image.read() for image in images]
    stacked_images = []
    for index, image in enumerate(images):
        planes = [pixels[other][..., 0] for other in (index, *get_neighbor_indices(index, len(images)))]
        stacked_images.append(ArrayImage(image.name, DecodedImage(pixels[index], np.dstack(planes).astype(np.float32))))
    return stacked_images


def fit_predictor(images: Sequence[ImageSource], annotations: DatasetAnnotations) -> Predictor:
    executor = ThreadExecutor(count_usable_cpus())
    return sprout.fit(images, annotations, MethodSettings(), FeatureContext(), executor).predictor


def predict_probabilities(predictor: Predictor, images: Sequence[ImageSource]) -> list[Array]:
    return [np.asarray(predictor.predict(image, with_probabilities=True).probabilities) for image in images]


def predict_as_stack(predictor: Predictor, images: Sequence[ImageSource], order: Array) -> list[Array]:
    """Return the probabilities of `images` as segsprout predicts them in a stack whose pages have this `order`."""
    with tempfile.TemporaryDirectory() as directory:
        tifffile.imwrite(Path(directory, "stack.tif"), np.array([images[index].read()[..., 0] for index in order]))
        scale = TrainingScale.from_shapes([images[0].shape])
        class_count = predict_probabilities(predictor, images[:1])[0].shape[2]
        averaging = SliceAveragingPredictor(predictor, scale, class_count=class_count)
        probabilities = predict_probabilities(averaging, find_images(Path(directory)))
    return [probabilities[page] for page in np.argsort(order)]


def measure_variants(dataset: BenchmarkDataset, draw: str) -> dict[str, float]:
    """Return the mean IoU of each way to use the neighbors."""
    images = dataset.get_images("train")
    if draw == "scribbles":
        annotations = dataset.get_scribble_annotations()
    else:
        annotations = dataset.get_mask_annotations(dataset.get_images(draw))
    predictor = fit_predictor(images, annotations)
    alone = predict_probabilities(predictor, images)
    band_images = add_neighbor_bands(images)
    order = np.arange(len(images))
    variants = {
        "Slice alone": alone,
        "Alone, blurred": [cv2.GaussianBlur(values, (0, 0), _CONTROL_SIGMA) for values in alone],
        "Neighbours as bands": predict_probabilities(fit_predictor(band_images, annotations), band_images),
        "Averaged": [
            6 * alone[index] + sum(alone[other] for other in get_neighbor_indices(index, len(images)))
            for index in range(len(images))
        ],
        "Aligned and averaged": predict_as_stack(predictor, images, order),
        "The same, shuffled": predict_as_stack(predictor, images, order * _SHUFFLE_STRIDE % len(images)),
    }
    indices = [index for index, image in enumerate(images) if image.name not in annotations.images]
    scored_images = [images[index] for index in indices]
    return {
        title: dataset.score_predictions(scored_images, (values[index].argmax(axis=2) for index in indices)).mean_iou
        for title, values in variants.items()
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--draws", nargs="+", default=["few_a", "few_b", "few_c", "scribbles"])
    arguments = parser.parse_args()
    dataset = BenchmarkDataset(arguments.dataset_directory)
    for draw in arguments.draws:
        scores = measure_variants(dataset, draw)
        if draw == arguments.draws[0]:
            print_table_header("Labels", *scores)
        print_table_row(draw, *scores.values())


if __name__ == "__main__":
    main()
