"""Box labels with and without SAM's outlines: `python -m benchmarks.box_outlines DATA wbc glas tiles camvid cracks`.

Every connected component of an object class in some training images gets its true bounding box. sprout is fitted with
`outlined_image_count` at 0 and at its default. Both models are scored on the boxed images, and on as many other
training images, which have no labels. No test image is used.
"""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import IGNORE_INDEX, BenchmarkDataset, sum_confusion_counts
from benchmarks.mixed_labels import compute_bounding_boxes
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from segsprout.core.annotations import DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import BACKGROUND, ClassTable
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation.metrics import compute_confusion_counts, compute_metrics
from segsprout.methods import sprout
from segsprout.methods.base import FeatureContext, MethodSettings
from segsprout.methods.sprout.config import QUALITY_PRESETS

OBJECT_CLASSES = {"camvid": ("sign", "car", "pedestrian", "bicyclist")}
"""The classes that get boxes. In other datasets, these are all classes but the first."""
CONFIG = QUALITY_PRESETS["balanced"]


def measure_dataset(
    dataset: BenchmarkDataset, image_count: int, mask_count: int, outlined_count: int, random_state: int
) -> list[float]:
    """Return the mean IoU on the boxed and on the unlabeled images, without and then with outlines."""
    object_names = OBJECT_CLASSES.get(dataset.directory.name, dataset.classes.names[1:])
    classes = ClassTable((BACKGROUND, *object_names))
    class_id_lookup = np.zeros(IGNORE_INDEX + 1, np.uint8)
    class_id_lookup[IGNORE_INDEX] = IGNORE_INDEX
    class_id_lookup[[dataset.classes.names.index(name) for name in object_names]] = range(1, len(classes))

    training_images = dataset.get_images("train")
    images, ground_truths, boxes = [], {}, {}
    for index in np.random.default_rng(random_state).permutation(len(training_images)):
        image = training_images[index]
        ground_truths[image.name] = class_id_lookup[dataset.read_ground_truth(image)]
        boxes[image.name] = compute_bounding_boxes(ground_truths[image.name], frozenset(range(1, len(classes))))
        if boxes[image.name]:
            images.append(image)
        if len(images) == 2 * image_count:
            break
    boxed_images, unlabeled_images = images[mask_count:image_count], images[image_count:]
    labels = {image.name: ImageAnnotations(boxes=boxes[image.name]) for image in boxed_images}
    for image in images[:mask_count]:
        labels[image.name] = ImageAnnotations(mask=partial(np.asarray, ground_truths[image.name]))
    annotations = DatasetAnnotations(classes, labels)

    scores = []
    for count in (0, outlined_count):
        config = CONFIG.replace_field("weak_supervision.outlined_image_count", count)
        fit_result = sprout.fit(
            images, annotations, MethodSettings(), FeatureContext(), ThreadExecutor(), config=config
        )
        for scored_images in (boxed_images, unlabeled_images):
            counts = []
            for image in scored_images:
                mask = fit_result.predictor.predict(image, annotations.get_annotations(image.name)).mask
                counts.append(compute_confusion_counts(ground_truths[image.name], mask, len(classes)))
            scores.append(compute_metrics(sum_confusion_counts(counts)).mean_iou)
    return scores


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--images", type=int, default=12, help="the number of labeled images, and of unlabeled ones")
    parser.add_argument("--masks", type=int, default=0, help="the number of labeled images that get masks, not boxes")
    parser.add_argument("--outlined", type=int, default=CONFIG.weak_supervision.outlined_image_count)
    parser.add_argument("--random-state", type=int, default=0)
    arguments = parser.parse_args()

    print_table_header("Data", "Boxed images", "Unlabelled images", "Boxed, with SAM", "Unlabelled, with SAM")
    rows = []
    for name in arguments.datasets:
        dataset = BenchmarkDataset(arguments.data_directory / name)
        rows.append(
            measure_dataset(dataset, arguments.images, arguments.masks, arguments.outlined, arguments.random_state)
        )
        print_table_row(name, *rows[-1])
    print_table_row("mean", *np.mean(rows, axis=0))


if __name__ == "__main__":
    main()
