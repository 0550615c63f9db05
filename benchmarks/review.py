"""Calibration of the accuracy estimate, and quality of the rankings: `python -m benchmarks.review DATA estimate ...`.

    estimate   five datasets by three draws: the estimate against the test masks, and review.csv against the errors
    ranking    review.csv against each mask's true mean IoU, the weakest class's estimate against its true IoU, and the
               expected calibration error of `predict_proba`
    frames     the estimate on camvid when the labeled images are consecutive video frames
    planted    100 masks of which 5 are corrupted, in four ways: their ranks in disputed.csv
    strange    out-of-distribution images among the test images: their ranks in review.csv
    many       time and memory of `segsprout suggest` on 20,000 files, with no cached features
    report     time and memory of the rankings and the report, for a synthetic run of up to 100,000 images

The first five are complete runs on the labeled and the test images. No test mask is used for training.
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.stats import spearmanr

import segsprout
from benchmarks.datasets import BenchmarkDataset, read_label_map, sum_confusion_counts
from benchmarks.measurement import (
    SEGSPROUT_EXECUTABLE,
    Stopwatch,
    create_cold_cache,
    get_peak_memory_bytes,
    measure_command,
)
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from segsprout.core.arrays import Array, Mask
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation.metrics import compute_class_metrics, compute_confusion_counts, compute_metrics
from segsprout.evaluation.text_report import find_weakest_class
from segsprout.formats import read_csv
from segsprout.imaging.colormap import make_class_colors
from segsprout.imaging.sources import FileImage
from segsprout.jobs.areas import measure_areas, read_calibrations
from segsprout.jobs.review_outputs import write_review_outputs
from segsprout.jobs.summary import RunResults
from segsprout.storage.manifest import Manifest

DATASET_NAMES = ("camvid", "msrc", "siftflow", "wbc", "dubai")
RANKING_DATASET_NAMES = ("cracks", "tiles", "wbc", "camvid")
DRAWS = ("a", "b", "c")
CALIBRATION_BIN_COUNT = 15
CORRUPTIONS = ("another image's", "shifted by a fifth", "largest class renamed", "second largest class renamed")
LABEL_ERROR_IMAGE_COUNT = 100
CORRUPTED_MASK_COUNT = 5
OUTLIER_COUNT = 5
SUGGEST_IMAGE_COUNT = 20_000
SUGGEST_MASK_COUNT = 40
REPORT_IMAGE_COUNTS = (200, 10_000, 100_000)


@dataclass(frozen=True)
class CompletedRun:
    dataset: BenchmarkDataset
    output_directory: Path
    summary: Mapping[str, Any]

    def count_confusions(self, image: FileImage) -> Array:
        """Return the confusion counts of the mask that the run predicted for `image`."""
        predicted = read_label_map(self.output_directory / "masks" / f"{image.path.stem}.png")
        return compute_confusion_counts(self.dataset.read_ground_truth(image), predicted, len(self.dataset.classes))

    def read_ranking(self, file_name: str) -> list[str]:
        """Return the image names of the run's CSV file `file_name`, in order."""
        return [row["image"] for row in read_csv(self.output_directory / file_name)]

    def find_ranks(self, file_name: str, images: Sequence[FileImage]) -> list[int]:
        """Return the sorted 1-based ranks of `images` in the run's CSV file `file_name`."""
        ranking = self.read_ranking(file_name)
        return sorted(ranking.index(image.name) + 1 for image in images)

    def format_estimate(self, metric: str) -> str:
        """Format the estimate of `metric` with its confidence interval."""
        estimate = self.summary["estimate"][metric]
        if estimate is None:
            return "none"
        low, high = self.summary["estimate_interval"][metric]
        return f"{estimate:.1f} ({low:.1f} to {high:.1f})"


@dataclass(frozen=True)
class BenchmarkContext:
    """The command-line options, and a scratch directory. `dataset_names` is None for each experiment's default."""

    data_directory: Path
    scratch_directory: Path
    dataset_names: Sequence[str] | None
    draws: Sequence[str]
    method: str
    worker_count: int | None

    def open_dataset(self, name: str) -> BenchmarkDataset:
        return BenchmarkDataset(self.data_directory / name)

    def run_segsprout(
        self, dataset: BenchmarkDataset, masks: Mapping[FileImage, Mask], unlabeled_images: Sequence[FileImage]
    ) -> CompletedRun:
        """Train on `masks`, and predict their images and `unlabeled_images` into a new output directory."""
        output_directory = Path(tempfile.mkdtemp(dir=self.scratch_directory))
        summary = segsprout.run(
            {image.name: image.path for image in (*masks, *unlabeled_images)},
            output_directory,
            masks={image.name: mask for image, mask in masks.items()},
            classes=dataset.classes.names,
            method=self.method,
            workers=self.worker_count,
        )
        return CompletedRun(dataset, output_directory, summary)


class EstimateError(NamedTuple):
    """An estimate minus the true value, and whether its confidence interval contains the true value."""

    metric: str
    error: float
    is_covered: bool


def read_ground_truths(dataset: BenchmarkDataset, images: Sequence[FileImage]) -> dict[FileImage, Mask]:
    return {image: dataset.read_ground_truth(image) for image in images}


def start_table(*column_titles: str) -> None:
    """Print a table header after a blank line, which separates it from any preceding table."""
    print()
    print_table_header(*column_titles)


def iter_estimate_errors(summary: Mapping[str, Any], test_counts: Array) -> Iterator[EstimateError]:
    """Compare the overall and per-class estimates in `summary` with the confusion counts of the test images."""
    for metric, true_value in asdict(compute_metrics(test_counts)).items():
        low, high = summary["estimate_interval"][metric]
        yield EstimateError(metric, summary["estimate"][metric] - true_value, low <= true_value <= high)
    _, class_ious = compute_class_metrics(test_counts)
    for class_summary in summary["review"]["classes"]:
        estimate = class_summary["iou"]
        true_value = class_ious[class_summary["id"]]
        if estimate is not None and not np.isnan(true_value):
            is_covered = estimate["low"] <= true_value <= estimate["high"]
            yield EstimateError("one class's IoU", estimate["value"] - true_value, is_covered)


def score_uncertainty_ranking(ranked_counts: Sequence[Array]) -> tuple[float, float]:
    """Score a ranking, given the confusion counts of its images from the most uncertain to the least.

    Returns:
        Spearman's correlation between rank and error rate, and the lift of the top fifth: its fraction of the
        misclassified pixels divided by its fraction of the images.
    """
    pixel_totals = np.array([counts.sum(axis=1) for counts in ranked_counts if counts.any()])
    correct_pixels, labeled_pixels, _ = pixel_totals.T
    error_pixels = labeled_pixels - correct_pixels
    image_count = len(pixel_totals)
    correlation = spearmanr(-np.arange(image_count), 1 - correct_pixels / labeled_pixels).statistic
    top_count = round(image_count / 5)
    lift = error_pixels[:top_count].sum() / error_pixels.sum() * image_count / top_count
    return correlation, lift


def measure_estimate_calibration(context: BenchmarkContext) -> None:
    """Print the true and the estimated metrics of each dataset and draw, and then the estimates' mean errors."""
    start_table(
        "Dataset", "Draw", "Pixel accuracy", "Expected", "Mean IoU", "Expected", "Rank correlation", "Top fifth"
    )
    errors_by_metric: dict[str, list[EstimateError]] = defaultdict(list)
    for dataset_name in context.dataset_names or DATASET_NAMES:
        dataset = context.open_dataset(dataset_name)
        test_images = dataset.get_images("test")
        for draw in context.draws:
            run = context.run_segsprout(
                dataset, read_ground_truths(dataset, dataset.get_images(f"few_{draw}")), test_images
            )
            counts_by_name = {image.name: run.count_confusions(image) for image in test_images}
            test_counts = sum_confusion_counts(counts_by_name.values())
            for estimate_error in iter_estimate_errors(run.summary, test_counts):
                errors_by_metric[estimate_error.metric].append(estimate_error)
            metrics = compute_metrics(test_counts)
            ranked_counts = [counts_by_name[name] for name in run.read_ranking("review.csv")]
            correlation, lift = score_uncertainty_ranking(ranked_counts)
            print_table_row(
                dataset_name,
                draw,
                metrics.pixel_accuracy,
                run.format_estimate("pixel_accuracy"),
                metrics.mean_iou,
                run.format_estimate("mean_iou"),
                f"{correlation:.3f}",
                f"{lift:.2f}×",
            )

    start_table("Metric", "Mean absolute error", "Mean error", "Interval coverage")
    for metric, estimate_errors in errors_by_metric.items():
        errors = np.array([estimate_error.error for estimate_error in estimate_errors])
        covered_count = sum(estimate_error.is_covered for estimate_error in estimate_errors)
        print_table_row(metric, np.abs(errors).mean(), errors.mean(), f"{covered_count} of {len(errors)}")


def count_worst_masks_in_top_third(ranked_ious: Sequence[float]) -> tuple[int, int]:
    """Return how many of the worst fifth of the masks are in the top third of a ranking, and the size of that fifth."""
    worst_ranks = np.argsort(ranked_ious)[: round(len(ranked_ious) / 5)]
    return int(np.count_nonzero(worst_ranks < round(len(ranked_ious) / 3))), len(worst_ranks)


def sum_calibration_bins(probabilities: Array, ground_truth: Mask) -> Array:
    """Bin the labeled pixels by the maximum of their (H, W, C) `probabilities`.

    Returns:
        (2, CALIBRATION_BIN_COUNT): each bin's pixel count, and its sum of confidence minus correctness. The results of
        several images can be added.
    """
    confidences = probabilities.max(axis=2)
    is_labeled = (ground_truth < probabilities.shape[2]) & ~np.isnan(confidences)
    is_correct = (probabilities.argmax(axis=2) == ground_truth)[is_labeled]
    confidences = confidences[is_labeled]
    bin_indices = np.minimum((confidences * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    return np.array(
        [np.bincount(bin_indices, weights, CALIBRATION_BIN_COUNT) for weights in (None, confidences - is_correct)]
    )


def compute_calibration_error(bin_sums: Array) -> float:
    """Return the expected calibration error, in percent, from a sum of results of `sum_calibration_bins`."""
    pixel_counts, confidence_excesses = bin_sums
    return float(100 * np.abs(confidence_excesses).sum() / pixel_counts.sum())


def measure_ranking(context: BenchmarkContext) -> None:
    """Print the worst masks' recall in review.csv and by `unsure` alone, the weakest class, and the calibration."""
    start_table(
        "Dataset", "Draw", "Worst fifth in top third", "By `unsure`", "Weakest class", "IoU", "Expected", "ECE, %"
    )
    for dataset_name, draw in product(context.dataset_names or RANKING_DATASET_NAMES, context.draws):
        dataset = context.open_dataset(dataset_name)
        test_images = dataset.get_images("test")
        run = context.run_segsprout(
            dataset, read_ground_truths(dataset, dataset.get_images(f"few_{draw}")), test_images
        )
        counts_by_name = {image.name: run.count_confusions(image) for image in test_images}
        rows = [row for row in read_csv(run.output_directory / "review.csv") if counts_by_name[row["image"]].any()]
        recall_cells = []
        for ranked_rows in (rows, sorted(rows, key=lambda row: -float(row["unsure"]))):
            ranked_ious = [compute_metrics(counts_by_name[row["image"]]).mean_iou for row in ranked_rows]
            found_count, worst_count = count_worst_masks_in_top_third(ranked_ious)
            recall_cells.append(f"{found_count} of {worst_count}")

        _, class_ious = compute_class_metrics(sum_confusion_counts(counts_by_name.values()))
        weakest_class = find_weakest_class(run.summary["review"])
        model = segsprout.load(run.output_directory / "model")
        bin_sums = [
            sum_calibration_bins(model.predict_proba(image.path), dataset.read_ground_truth(image))
            for image in test_images
        ]
        print_table_row(
            dataset_name,
            draw,
            *recall_cells,
            weakest_class["name"],
            class_ious[weakest_class["id"]],
            "{value:.1f} ({low:.1f} to {high:.1f})".format_map(weakest_class["iou"]),
            compute_calibration_error(np.sum(bin_sums, axis=0)),
        )


def measure_consecutive_frames(context: BenchmarkContext) -> None:
    """Print the true and the estimated accuracy when the labeled images are near-duplicates of each other."""
    dataset = context.open_dataset("camvid")
    test_images = dataset.get_images("test")
    frames = sorted(dataset.get_images("train"), key=lambda image: image.name)
    starts = [frames.index(image) for image in dataset.get_images("few_a")]
    selections = {
        "5 frames, and the 2 after each": [frames[start + offset] for start in starts for offset in range(3)],
        "40 frames in a row, a second apart": frames[starts[2] : starts[2] + 40],
        "10 frames in a row, at 15 a second": dataset.get_images("val")[:10],
    }
    start_table("Labelled", "Groups", "Pixel accuracy", "Expected")
    for title, labeled_images in selections.items():
        run = context.run_segsprout(dataset, read_ground_truths(dataset, labeled_images), test_images)
        held_out = run.summary["review"]["held_out_masks"]
        group_count = held_out["groups"] if held_out else 1
        metrics = compute_metrics(sum_confusion_counts(map(run.count_confusions, test_images)))
        print_table_row(title, group_count, metrics.pixel_accuracy, run.format_estimate("pixel_accuracy"))


def corrupt_mask(mask: Mask, corruption: str, other_mask: Mask, class_count: int, rng: np.random.Generator) -> Mask:
    """Apply one of `CORRUPTIONS` to the (H, W) uint8 `mask`. `other_mask` belongs to another image."""
    height, width = mask.shape
    if corruption == "another image's":
        return np.asarray(cv2.resize(other_mask, (width, height), interpolation=cv2.INTER_NEAREST))
    if corruption == "shifted by a fifth":
        return np.roll(mask, (height // 5, width // 5), axis=(0, 1))
    class_ids, areas = np.unique(mask[mask < class_count], return_counts=True)
    area_rank = min(2 if corruption == "second largest class renamed" else 1, len(class_ids))
    old_class_id = class_ids[np.argsort(areas)[-area_rank]]
    new_class_id = (old_class_id + rng.integers(1, class_count)) % class_count
    return np.where(mask == old_class_id, np.uint8(new_class_id), mask)


def sample_images(images: Sequence[FileImage], count: int, rng: np.random.Generator) -> list[FileImage]:
    return [images[index] for index in rng.permutation(len(images))[:count]]


def measure_label_error_detection(context: BenchmarkContext) -> None:
    """Corrupt a few masks, and print their ranks among the label issues and how many the summary reports."""
    start_table("Dataset", "Corruption", "Ranks", "In the top 10", "Reported in the summary", "False positives")
    for dataset_name in context.dataset_names or ("camvid", "msrc"):
        dataset = context.open_dataset(dataset_name)
        rng = np.random.default_rng(0)
        images = sample_images(dataset.get_images("train"), LABEL_ERROR_IMAGE_COUNT, rng)
        for corruption in CORRUPTIONS:
            masks = read_ground_truths(dataset, images)
            sampled_images = sample_images(images, 2 * CORRUPTED_MASK_COUNT, rng)
            corrupted_images = sampled_images[:CORRUPTED_MASK_COUNT]
            for image, other_image in zip(corrupted_images, sampled_images[CORRUPTED_MASK_COUNT:], strict=True):
                masks[image] = corrupt_mask(masks[image], corruption, masks[other_image], len(dataset.classes), rng)
            run = context.run_segsprout(dataset, masks, [])
            ranks = run.find_ranks("disputed.csv", corrupted_images)
            reported_names = {issue["image"] for issue in run.summary["review"]["disputed_labels"]}
            corrupted_names = {image.name for image in corrupted_images}
            print_table_row(
                dataset_name,
                corruption,
                ", ".join(map(str, ranks)),
                sum(rank <= 10 for rank in ranks),
                len(reported_names & corrupted_names),
                len(reported_names - corrupted_names),
            )


def measure_outlier_detection(context: BenchmarkContext) -> None:
    """Add images of another dataset to the test images, and print their ranks by uncertainty."""
    start_table("Dataset", "Images", "Five images of", "Ranks")
    for dataset_name, outlier_dataset_name in (("camvid", "msrc"), ("msrc", "dubai"), ("wbc", "camvid")):
        dataset = context.open_dataset(dataset_name)
        candidates = context.open_dataset(outlier_dataset_name).get_images("few_a")
        selected_images = candidates[:: len(candidates) // OUTLIER_COUNT][:OUTLIER_COUNT]
        outliers = [replace(image, name=f"odd/{image.name}") for image in selected_images]
        unlabeled_images = dataset.get_images("test") + outliers
        run = context.run_segsprout(dataset, read_ground_truths(dataset, dataset.get_images("few_a")), unlabeled_images)
        ranks = run.find_ranks("review.csv", outliers)
        print_table_row(dataset_name, len(unlabeled_images), outlier_dataset_name, ", ".join(map(str, ranks)))


def measure_suggest_cost(context: BenchmarkContext) -> None:
    """Measure `segsprout suggest` on copies of siftflow's images, first without labels and then with masks."""
    dataset = context.open_dataset("siftflow")
    image_directory = context.scratch_directory / "images"
    mask_directory = context.scratch_directory / "masks"
    cache_directory = context.scratch_directory / "cache"
    image_directory.mkdir()
    mask_directory.mkdir()
    create_cold_cache(cache_directory)
    for index, image in enumerate(islice(cycle(dataset.get_images("train")), SUGGEST_IMAGE_COUNT)):
        shutil.copyfile(image.path, image_directory / f"{index}.jpg")
        if index % (SUGGEST_IMAGE_COUNT // SUGGEST_MASK_COUNT) == 0:
            shutil.copyfile(dataset.get_label_path(image), mask_directory / f"{index}.png")

    command = [SEGSPROUT_EXECUTABLE, "suggest", image_directory, "-n", "20"]
    if context.worker_count is not None:
        command.append(f"--workers={context.worker_count}")
    start_table("Labels", "CPU s", "Wall s", "Peak memory, GB")
    for title, label_flags in (("none", []), (f"then {SUGGEST_MASK_COUNT} masks", [f"--masks={mask_directory}"])):
        usage = measure_command([*command, *label_flags], cache_directory)
        print_table_row(title, usage.cpu_seconds, usage.wall_seconds, usage.peak_bytes / 1e9)


def measure_report_cost(context: BenchmarkContext) -> None:
    """Measure `write_review_outputs` on the manifest records of a small run, repeated under new names."""
    dataset = context.open_dataset("camvid")
    labeled_images = dataset.get_images("few_a")
    test_images = {image.name: image for image in dataset.get_images("test")[:20]}
    run = context.run_segsprout(dataset, read_ground_truths(dataset, labeled_images), list(test_images.values()))
    with closing(Manifest(run.output_directory / ".segsprout" / "ledger.sqlite")) as manifest:
        validation = manifest.get_validation()
        records = [record for record in manifest.iter_records() if record.image_name in test_images]
    assert validation is not None

    start_table("Images", "CPU s", "report.html, MB", "Peak memory, GB")
    for image_count in REPORT_IMAGE_COUNTS:
        with closing(Manifest(run.output_directory / f"{image_count}.sqlite")) as manifest:
            images = []
            mask_paths = {}
            for index, record in enumerate(islice(cycle(records), image_count)):
                name = f"{index}.jpg"
                images.append(replace(test_images[record.image_name], name=name))
                mask_paths[name] = record.mask_path
                manifest.put_record(record._replace(image_name=name, mask_path=f"{index}.png"))
            results = RunResults(
                output_path=run.output_directory,
                labels=dataset.get_mask_annotations(labeled_images),
                images=images,
                mask_paths=mask_paths,
                validation_results=validation.results,
                manifest=manifest,
            )
            stopwatch = Stopwatch()
            executor = ThreadExecutor()
            areas = measure_areas(results, read_calibrations(images, None, executor), executor)
            write_review_outputs(results, run.summary, areas, make_class_colors(len(results.classes)), executor)
        cpu_seconds = stopwatch.get_cpu_seconds()
        report_bytes = (run.output_directory / "report.html").stat().st_size
        print_table_row(f"{image_count:,}", cpu_seconds, report_bytes / 1e6, get_peak_memory_bytes() / 1e9)


EXPERIMENTS = {
    "estimate": measure_estimate_calibration,
    "ranking": measure_ranking,
    "frames": measure_consecutive_frames,
    "planted": measure_label_error_detection,
    "strange": measure_outlier_detection,
    "many": measure_suggest_cost,
    "report": measure_report_cost,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--only", nargs="+", help="the datasets for estimate, ranking and planted")
    parser.add_argument("--draws", nargs="+", choices=DRAWS, default=DRAWS, help="for estimate and ranking")
    parser.add_argument("--method", default="sprout")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for experiment in arguments.experiments:
        with tempfile.TemporaryDirectory() as scratch_directory:
            context = BenchmarkContext(
                data_directory=arguments.data_directory,
                scratch_directory=Path(scratch_directory),
                dataset_names=arguments.only,
                draws=arguments.draws,
                method=arguments.method,
                worker_count=arguments.workers,
            )
            EXPERIMENTS[experiment](context)


if __name__ == "__main__":
    main()
