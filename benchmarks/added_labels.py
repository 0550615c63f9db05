"""Correct labels must not hurt: `python -m benchmarks.added_labels DATA/cracks DATA/camvid ...`.

Starting from the masks, scribbles or boxes of draw a, or from the tags of all unscored training images, it adds correct
labels of one kind to three more training images. Each cell is the change in mean IoU on those images, and on other
training images. The masks are scored as users get them, with scribbles laid over them, except that the area of an added
mask is not scored. The program makes the boxes, the tags and the added labels from the true masks.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from skimage.morphology import skeletonize

from benchmarks.ablation import select_scored_images
from benchmarks.datasets import BenchmarkDataset, sum_confusion_counts
from benchmarks.mixed_labels import compute_bounding_boxes
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from segsprout.core.annotations import (
    NO_ANNOTATIONS,
    DatasetAnnotations,
    ImageAnnotations,
    find_class_ids,
    overlay_label_maps,
)
from segsprout.core.arrays import Array, Mask
from segsprout.core.executor import ThreadExecutor
from segsprout.core.sampling import sample_evenly
from segsprout.evaluation.metrics import compute_confusion_counts, compute_metrics
from segsprout.imaging.sources import FileImage
from segsprout.methods import sprout
from segsprout.methods.base import FeatureContext, MethodSettings

IGNORE_INDEX = 255
START_KINDS = ("masks", "scribbles", "boxes", "tags")
ADDED_IMAGE_COUNT = 3
SHORT_SCRIBBLE_HALF_LENGTH = 12


def sort_classes_by_area(mask: Mask) -> list[int]:
    return sorted(set(find_class_ids(mask)) - {IGNORE_INDEX}, key=lambda class_id: (mask == class_id).sum())


def find_largest_component(is_member: Array) -> Array:
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_member.view(np.uint8))
    return np.asarray(components == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax())


def draw_scribbles(mask: Mask, class_ids: Sequence[int]) -> ImageAnnotations:
    """Draw a line, 3 pixels wide, along the middle of each class's largest component."""
    scribbles = np.full_like(mask, IGNORE_INDEX)
    for class_id in class_ids:
        component = find_largest_component(mask == class_id)
        depths = cv2.distanceTransform(np.pad(component, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
        center_line = skeletonize(component) & (depths > 0.3 * depths.max())
        scribbles[(cv2.dilate(center_line.view(np.uint8), np.ones((3, 3), np.uint8)) > 0) & component] = class_id
    return ImageAnnotations(scribbles=scribbles.copy)


def draw_corrections(mask: Mask, predicted: Mask) -> ImageAnnotations:
    """Draw a short horizontal scribble inside the largest wrong region of each of the three most mistaken classes."""
    scribbles = np.full_like(mask, IGNORE_INDEX)
    missed = np.where(mask == predicted, IGNORE_INDEX, mask).astype(mask.dtype)
    for class_id in sort_classes_by_area(missed)[-3:]:
        region = find_largest_component(missed == class_id)
        depths = cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
        y, x = np.unravel_index(depths.argmax(), mask.shape)
        window = np.s_[max(y - 1, 0) : y + 2, max(x - SHORT_SCRIBBLE_HALF_LENGTH, 0) : x + SHORT_SCRIBBLE_HALF_LENGTH]
        scribbles[window][region[window]] = class_id
    return ImageAnnotations(scribbles=scribbles.copy)


def keep_left_third(mask: Mask) -> ImageAnnotations:
    partial_mask = mask.copy()
    partial_mask[:, mask.shape[1] // 3 :] = IGNORE_INDEX
    return ImageAnnotations(mask=partial_mask.copy)


ADDITIONS: Mapping[str, Callable[[Mask, Mask], ImageAnnotations]] = {
    "A third of a mask": lambda mask, _: keep_left_third(mask),
    "Scribbles": lambda mask, _: draw_scribbles(mask, sort_classes_by_area(mask)),
    "A scribble on the smallest class": lambda mask, _: draw_scribbles(mask, sort_classes_by_area(mask)[:1]),
    "Short scribbles on errors": draw_corrections,
    "One tag": lambda mask, _: ImageAnnotations(tags=frozenset(sort_classes_by_area(mask)[:1])),
    "Boxes of the smallest class": lambda mask, _: ImageAnnotations(
        boxes=compute_bounding_boxes(mask, frozenset(sort_classes_by_area(mask)[:1]))
    ),
}
"""Each kind of added label, as a function of an image's true mask and its prediction before the addition."""


def predict_masks(
    dataset: BenchmarkDataset, annotations: Mapping[str, ImageAnnotations], scored_images: list[FileImage]
) -> dict[str, Mask]:
    """Train on `annotations`, and predict each of `scored_images` conditioned on its own."""
    images = [image for image in dataset.get_images("train") if image.name in annotations or image in scored_images]
    all_annotations = DatasetAnnotations(dataset.classes, annotations)
    predictor = sprout.fit(images, all_annotations, MethodSettings(), FeatureContext(), ThreadExecutor()).predictor
    masks = {}
    for image in scored_images:
        image_annotations = all_annotations.get_annotations(image.name)
        mask = predictor.predict(image, image_annotations).mask
        masks[image.name] = overlay_label_maps(image_annotations.load_label_map(), mask)
    return masks


def score_outside_masks(
    dataset: BenchmarkDataset,
    images: Sequence[FileImage],
    masks: Mapping[str, Mask],
    added: Mapping[str, ImageAnnotations],
) -> float:
    """Return the mean IoU of `masks` on the pixels of `images` outside the masks in `added`."""
    counts = []
    for image in images:
        ground_truth = dataset.read_ground_truth(image).copy()
        load_mask = added.get(image.name, NO_ANNOTATIONS).mask
        if load_mask is not None:
            ground_truth[load_mask() != IGNORE_INDEX] = IGNORE_INDEX
        counts.append(compute_confusion_counts(ground_truth, masks[image.name], len(dataset.classes)))
    return compute_metrics(sum_confusion_counts(counts)).mean_iou


def make_start_annotations(
    dataset: BenchmarkDataset, start_kind: str, scored_images: Sequence[FileImage]
) -> Mapping[str, ImageAnnotations]:
    """Return the labels of the starting point, which is one of `START_KINDS`."""
    draw_images = dataset.get_images("few_a")
    object_ids = frozenset(range(len(dataset.classes))) - {dataset.classes.background_id}
    if start_kind == "masks":
        return dataset.get_mask_annotations(draw_images).images
    if start_kind == "scribbles":
        return dataset.get_scribble_annotations().images
    if start_kind == "boxes":
        return {
            image.name: ImageAnnotations(boxes=compute_bounding_boxes(dataset.read_ground_truth(image), object_ids))
            for image in draw_images
        }
    return {
        image.name: ImageAnnotations(tags=object_ids.intersection(find_class_ids(dataset.read_ground_truth(image))))
        for image in dataset.get_images("train")
        if image not in scored_images
    }


def measure_changes(dataset: BenchmarkDataset, start_kind: str) -> list[list[float]]:
    """Return, for each of `ADDITIONS`, the change on the newly labeled images and on the others."""
    scored_images = select_scored_images(dataset, dataset.get_images("few_a"))
    start = make_start_annotations(dataset, start_kind, scored_images)
    new_images = sample_evenly(scored_images, ADDED_IMAGE_COUNT)
    groups = (new_images, [image for image in scored_images if image not in new_images])
    before = predict_masks(dataset, start, scored_images)
    changes = []
    for add_labels in ADDITIONS.values():
        added = {image.name: add_labels(dataset.read_ground_truth(image), before[image.name]) for image in new_images}
        after = predict_masks(dataset, {**start, **added}, scored_images)
        changes.append(
            [
                score_outside_masks(dataset, images, after, added) - score_outside_masks(dataset, images, before, added)
                for images in groups
            ]
        )
    return changes


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directories", type=Path, nargs="+")
    parser.add_argument("--starts", nargs="+", choices=START_KINDS, default=["masks", "scribbles"])
    arguments = parser.parse_args()
    print_table_header("Start", "Data", *ADDITIONS)
    for start_kind in arguments.starts:
        rows = []
        for dataset in map(BenchmarkDataset, arguments.dataset_directories):
            rows.append(measure_changes(dataset, start_kind))
            print_table_row(
                start_kind, dataset.directory.name, *(f"{new:+.1f} / {other:+.1f}" for new, other in rows[-1])
            )
        print_table_row(start_kind, "Mean", *(f"{new:+.1f} / {other:+.1f}" for new, other in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
