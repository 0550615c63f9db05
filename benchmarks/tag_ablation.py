"""Ablation of the stages of weak supervision in sprout: `python -m benchmarks.tag_ablation DATA --validate`.

Prints the mean IoU of the default configuration in each case, and its change when one stage is disabled. The cases:

    msrc, msrc-background, siftflow, siftflow-r3-p100, siftflow-missing    as in `benchmarks.tags`
    boxes         the boxes of msrc's objects; the scored images have theirs too
    tiny          the mean over msrc's objects of a dataset of up to 12 images with that one tag
    undertagged   msrc's scribbles, and tags in which only every tenth image keeps its stuff classes
    camvid, wbc   5 masks and the tags
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import IGNORE_INDEX
from benchmarks.mixed_labels import TINY_MAX_IMAGES, TINY_MIN_IMAGES, compute_bounding_boxes
from benchmarks.reporting import QUALITIES, create_parser, print_table_header, print_table_row
from benchmarks.tags import (
    PROTOCOLS,
    STUFF_CLASSES,
    TagProtocol,
    Task,
    add_split_arguments,
    evaluate_predictor,
    make_task,
)
from segsprout.core.annotations import DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import BACKGROUND, ClassTable
from segsprout.core.executor import ThreadExecutor
from segsprout.methods import sprout
from segsprout.methods.base import FeatureContext, MethodSettings
from segsprout.methods.sprout.config import QUALITY_PRESETS, SproutConfig

STAGE_OVERRIDES: Mapping[str, Mapping[str, float]] = {
    "redundancy-test": {"tags_per_labeled_image": 0},
    "undertagged-classes": {"min_tag_recall": 0},
    "center-prior": {"border_weight": 1},
    "prototype-initialization": {"candidate_image_count": 0},
    "tag-denoising": {"fold_count": 0},
    "prototype-adaptation": {"adaptation_iteration_count": 0},
    "teacher": {"tags_per_mask": 0},
    "box-fill": {"box_fill_fraction": 0},
    "second-smoothing": {"second_smoothing_weight": 0},
}
"""The values of `WeakSupervisionConfig` that disable each stage."""
STUFF_TAG_INTERVAL = 10


def replace_annotations(task: Task, annotations: Mapping[str, ImageAnnotations]) -> Task:
    return replace(task, annotations=DatasetAnnotations(task.classes, annotations))


def iter_unchanged_task(task: Task) -> Iterator[Task]:
    yield task


def iter_box_task(task: Task) -> Iterator[Task]:
    """Replace the tags by the boxes of all images that have an object."""
    object_ids = frozenset(range(len(task.classes))) - {task.classes.background_id}
    boxes = {image.name: compute_bounding_boxes(task.read_ground_truth(image), object_ids) for image in task.images}
    yield replace_annotations(task, {name: ImageAnnotations(boxes=found) for name, found in boxes.items() if found})


def iter_mask_task(task: Task) -> Iterator[Task]:
    """Add the masks of draw a, except those of scored images."""
    images = [image for image in task.dataset.get_images("few_a") if image not in task.test_images]
    masks = {image.name: ImageAnnotations(mask=partial(task.read_ground_truth, image)) for image in images}
    task = replace(task, images=task.images + [image for image in images if image not in task.images])
    yield replace_annotations(task, {**task.annotations.images, **masks})


def iter_undertagged_task(task: Task) -> Iterator[Task]:
    """Add the scribbles, and remove most tags of the stuff classes."""
    stuff_ids = {task.classes.names.index(name) for name in STUFF_CLASSES}
    scribbles = task.dataset.get_scribble_annotations()
    annotations = {}
    for index, name in enumerate(task.annotations.images):
        tags = task.get_tags(name) - stuff_ids if index % STUFF_TAG_INTERVAL else task.get_tags(name)
        annotations[name] = replace(scribbles.get_annotations(name), tags=tags)
    yield replace_annotations(task, annotations)


def iter_single_class_tasks(task: Task) -> Iterator[Task]:
    """Yield a foreground-background task for each class, on a few images that have its tag and no other."""
    lookup = task.class_id_lookup
    for class_id, class_name in enumerate(task.classes.names):
        images = [image for image in task.images if task.get_tags(image.name) == {class_id}][:TINY_MAX_IMAGES]
        if len(images) >= TINY_MIN_IMAGES:
            tags = {image.name: ImageAnnotations(tags=frozenset({1})) for image in images}
            annotations = DatasetAnnotations(ClassTable((BACKGROUND, class_name)), tags)
            binary_lookup = np.where(lookup == IGNORE_INDEX, lookup, lookup == class_id)
            yield replace(
                task, images=images, annotations=annotations, test_images=images, class_id_lookup=binary_lookup
            )


CASES: Mapping[str, tuple[TagProtocol, Callable[[Task], Iterator[Task]]]] = {
    **{
        name: (PROTOCOLS[name], iter_unchanged_task)
        for name in ("msrc", "msrc-background", "siftflow", "siftflow-r3-p100", "siftflow-missing")
    },
    "boxes": (PROTOCOLS["msrc-background"], iter_box_task),
    "tiny": (PROTOCOLS["msrc-background"], iter_single_class_tasks),
    "undertagged": (PROTOCOLS["msrc"], iter_undertagged_task),
    "camvid": (TagProtocol("camvid"), iter_mask_task),
    "wbc": (TagProtocol("wbc"), iter_mask_task),
}
"""The protocol of each case, and the function that derives the case's tasks from the protocol's."""


def can_stage_run(stage: str, task: Task) -> bool:
    """Return whether `task` has the kind of annotation or class that `stage` needs."""
    annotations = task.annotations.images.values()
    if stage in ("redundancy-test", "undertagged-classes", "teacher"):
        return any(image.has_pixel_labels for image in annotations)
    if stage == "box-fill":
        return any(image.boxes for image in annotations)
    if stage == "tag-denoising":
        return any(image.tags for image in annotations)
    return stage != "center-prior" or task.classes.background_id is not None


def compute_mean_iou(tasks: list[Task], config: SproutConfig) -> float:
    """Fit and score each task, and return the mean of their mean IoUs."""
    executor = ThreadExecutor()
    mean_ious = []
    for task in tasks:
        result = sprout.fit(task.images, task.annotations, MethodSettings(), FeatureContext(), executor, config=config)
        metrics, _ = evaluate_predictor(task, result.predictor, executor)
        mean_ious.append(metrics.mean_iou)
    return float(np.mean(mean_ious))


def measure_changes(tasks: list[Task], config: SproutConfig, stages: Sequence[str]) -> list[float]:
    """Return the full model's mean IoU, and its change without each of `stages`. A stage that cannot run gives 0."""
    baseline_iou = compute_mean_iou(tasks, config)
    row = [baseline_iou]
    for stage in stages:
        ablated = replace(config, weak_supervision=replace(config.weak_supervision, **STAGE_OVERRIDES[stage]))
        row.append(compute_mean_iou(tasks, ablated) - baseline_iou if can_stage_run(stage, tasks[0]) else 0.0)
    return row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--stages", nargs="*", choices=STAGE_OVERRIDES, default=list(STAGE_OVERRIDES))
    parser.add_argument("--quality", choices=QUALITIES, default="balanced")
    add_split_arguments(parser)
    arguments = parser.parse_args()

    # `benchmarks.box_outlines` measures SAM's outlines, which would replace most of the boxes here.
    config = QUALITY_PRESETS[arguments.quality].replace_field("weak_supervision.outlined_image_count", 0)
    print_table_header("Case", "Full model", *arguments.stages)
    rows = []
    for name in arguments.cases:
        protocol, iter_tasks = CASES[name]
        tasks = list(iter_tasks(make_task(arguments.data_directory, protocol, arguments.validate, arguments.limit)))
        rows.append(measure_changes(tasks, config, arguments.stages))
        print_table_row(name, *rows[-1])
    print_table_row("Mean", *np.mean(rows, axis=0).tolist())


if __name__ == "__main__":
    main()
