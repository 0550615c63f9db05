"""Ablation of sprout's stages: `python -m benchmarks.ablation DATA/camvid ... [--draws few_b scribbles]`.

Each cell is the change in mean IoU at `balanced` when one stage is removed, averaged over the draws. It is scored on
a sample of the pixels of training images outside the draw, before the removal of specks. All training images are
available for self-training, as in a run.
`benchmarks.tag_ablation` covers the stages for tags and boxes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.datasets import BenchmarkDataset
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from segsprout.core.executor import ThreadExecutor
from segsprout.core.sampling import sample_evenly
from segsprout.imaging.sources import FileImage
from segsprout.methods.base import FeatureContext
from segsprout.methods.sprout.augmentation import AugmentedImage
from segsprout.methods.sprout.config import QUALITY_PRESETS, SproutConfig
from segsprout.methods.sprout.pixel_training import SampledImage
from segsprout.methods.sprout.predictor import SproutPredictor
from segsprout.methods.sprout.smoothing import predict_smoothed_proba
from segsprout.methods.sprout.stream_balance import StreamBalance, compute_weighted_mean_iou
from segsprout.methods.sprout.training import fit_supervised
from segsprout.methods.sprout.training_data import SamplingTask, TrainingData, build_training_data, sample_image

MAX_SCORED_PIXELS = 4_000_000
MIN_SCORED_IMAGES = 20
MAX_SCORED_IMAGES = 60
SAMPLED_PIXEL_COUNT = 100_000
BASELINE = QUALITY_PRESETS["balanced"]
VARIANTS = {
    "Augmentation": ("token_classifier.augmented_image_count", 0),
    "Feature noise": ("token_classifier.input_noise_std", 0),
    "Dropout": ("token_classifier.dropout", 0),
    "Class weights": ("token_classifier.class_balance_exponent", 0),
    "Token smoothing": ("smoothing.alpha", 0),
    "Colour model": ("coarse_decoder.color_weight", 0),
    "Refiner": ("pixel_stream.refiner_weight", 0),
    "Pixel classifier": None,
    "Label completion": None,
    "Self-training": None,
    "Rare-class bias": ("self_training.rare_class_logit_bias", 0),
    "Scribble composition": ("scribbles.composition_ridge", math.inf),
}
"""For each stage, the hyperparameter and the value that remove it, if any does."""


def select_scored_images(dataset: BenchmarkDataset, labeled_images: list[FileImage]) -> list[FileImage]:
    """Return an even sample of the training images outside `labeled_images`, of about `MAX_SCORED_PIXELS` in all."""
    candidates = [image for image in dataset.get_images("train") if image not in labeled_images]
    mean_pixel_count = np.mean([math.prod(image.shape) for image in candidates])
    return sample_evenly(
        candidates, int(np.clip(MAX_SCORED_PIXELS / mean_pixel_count, MIN_SCORED_IMAGES, MAX_SCORED_IMAGES))
    )


def sample_scored_pixels(dataset: BenchmarkDataset, images: list[FileImage], data: TrainingData) -> list[SampledImage]:
    """Reduce each of `images` to its tokens and a weighted sample of its ground truth, which is quick to score."""
    annotations = dataset.get_mask_annotations(images)
    sampled = [
        sample_image(data, SAMPLED_PIXEL_COUNT // len(images), SamplingTask(AugmentedImage(image), labels))
        for image, labels in zip(images, annotations.images.values(), strict=True)
    ]
    return [image for image in sampled if image is not None and image.labeled is not None]


def score_predictor(predictor: SproutPredictor, images: list[SampledImage]) -> float:
    """Return the mean IoU, in percent, on the sampled pixels of `images`."""
    predictions = []
    for image in images:
        probabilities = predict_smoothed_proba(predictor.token_classifier, image.tokens, predictor.config.smoothing)
        class_indices = predictor.decoder.classify_pixels(
            probabilities[image.tokens.patch_to_token], image.uniform_pixels, image.get_labeled().pixels
        )
        predictions.append(predictor.class_ids[class_indices])
    labels = np.concatenate([image.get_labeled().class_ids for image in images])
    weights = np.concatenate([image.get_labeled().weights for image in images])
    return 100 * compute_weighted_mean_iou(labels, np.concatenate(predictions), weights, len(predictor.classes))


def measure_changes(dataset: BenchmarkDataset, draw: str, stages: Sequence[str]) -> dict[str, float]:
    """Return the full model's mean IoU, and its change without each of `stages`. A stage that does not run gives 0."""
    labeled_images = dataset.get_images("few_a" if draw == "scribbles" else draw)
    annotations = (
        dataset.get_scribble_annotations() if draw == "scribbles" else dataset.get_mask_annotations(labeled_images)
    )
    scored_images = select_scored_images(dataset, labeled_images)
    images = dataset.get_images("train")

    def build_data(config: SproutConfig) -> TrainingData:
        return build_training_data(images, annotations, config, FeatureContext(), ThreadExecutor())

    data = build_data(BASELINE)
    scored_pixels = sample_scored_pixels(dataset, scored_images, data)

    def score_fit(variant_data: TrainingData, balance: StreamBalance | None) -> float:
        return score_predictor(fit_supervised(variant_data, balance=balance).predictor, scored_pixels)

    baseline = fit_supervised(data)
    baseline_iou = score_predictor(baseline.predictor, scored_pixels)
    # A fit with a given balance has no held-out predictions, and so no label completion.
    fixed_balance_iou = score_fit(data, baseline.balance) if draw == "scribbles" else baseline_iou
    is_stage_running = {
        "Refiner": baseline.predictor.decoder.refiner is not None,
        "Pixel classifier": baseline.balance.pixel_weight > 0,
        "Self-training": bool(data.self_training_images),
        "Rare-class bias": bool(data.self_training_images),
        "Scribble composition": draw == "scribbles",
    }
    changes = {"Full model": baseline_iou} | dict.fromkeys(stages, 0.0)
    for name in stages:
        if not is_stage_running.get(name, True):
            continue
        change = VARIANTS[name]
        config = BASELINE.replace_field(*change) if change else BASELINE
        variant_data = build_data(config) if name == "Augmentation" else replace(data, config=config)
        if name == "Self-training":
            variant_data = replace(data, self_training_images=())
        if name == "Label completion":
            changes[name] = fixed_balance_iou - baseline_iou
        elif name in ("Refiner", "Scribble composition"):
            # The balance is chosen again only where the removed stage is part of that choice.
            changes[name] = score_fit(variant_data, None) - baseline_iou
        else:
            balance = replace(baseline.balance, pixel_weight=0) if name == "Pixel classifier" else baseline.balance
            changes[name] = score_fit(variant_data, balance) - fixed_balance_iou
    return changes


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directories", type=Path, nargs="+")
    parser.add_argument("--draws", nargs="+", default=["few_a", "few_b", "few_c"], help="also: scribbles")
    parser.add_argument("--stages", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="STAGE")
    arguments = parser.parse_args()
    print_table_header("Data", "Full model", *arguments.stages)
    rows = []
    with threadpool_limits(1):
        for dataset in map(BenchmarkDataset, arguments.dataset_directories):
            draw_changes = [measure_changes(dataset, draw, arguments.stages) for draw in arguments.draws]
            rows.append(np.mean([list(changes.values()) for changes in draw_changes], axis=0))
            print_table_row(dataset.directory.name, *rows[-1].tolist())
    print_table_row("Mean", *np.mean(rows, axis=0).tolist())


if __name__ == "__main__":
    main()
