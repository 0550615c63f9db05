"""The student against its teacher: `python -m benchmarks.student DATA/camvid DATA/msrc ...`.

The teacher learns from draw a. The student learns from the teacher's masks of the training images, through
`segsprout.distill`, and neither sees a test image. The teacher's features come from the user's cache if they are there,
so its part of the training time is an underestimate unless `--cold` is given. The time per image is the median CPU time
of `predict` on an array.
"""

import statistics
import tempfile
import time
from pathlib import Path

import segsprout
from benchmarks.datasets import BenchmarkDataset
from benchmarks.measurement import Stopwatch, activate_cold_cache
from benchmarks.reporting import QUALITIES, create_parser, print_table_header, print_table_row
from segsprout.core.sampling import sample_evenly

_TIMED_IMAGE_COUNT = 30


def measure_milliseconds(model: segsprout.Model, dataset: BenchmarkDataset) -> float:
    """Return the median CPU time of predicting one of the test images from its decoded pixels."""
    durations = []
    for image in sample_evenly(dataset.get_images("test"), _TIMED_IMAGE_COUNT):
        pixels = image.read() if image.band_count == 3 else image.path
        start_time = time.process_time()
        model.predict(pixels)
        durations.append(time.process_time() - start_time)
    return 1000 * statistics.median(durations)


def compare_with_teacher(
    dataset: BenchmarkDataset, quality: str, split: str, max_image_count: int, directory: Path
) -> tuple[float, float]:
    """Print one row, and return the mean IoU of the teacher and of the student on the images of `split`."""
    labeled_images = dataset.get_images("few_a")
    images = {*labeled_images, *sample_evenly(dataset.get_images("train"), max_image_count)}
    paths = sorted(image.path for image in images)
    masks = {image.name: dataset.get_label_path(image) for image in labeled_images}
    teacher = segsprout.learn(paths, masks=masks, classes=dataset.classes, quality=quality, workers=1)
    stopwatch = Stopwatch()
    report = segsprout.distill(teacher, paths, directory)["student"]
    wall_seconds, cpu_seconds = stopwatch.get_wall_seconds(), stopwatch.get_cpu_seconds()
    student = segsprout.load(directory)

    test_images = dataset.get_images(split)
    teacher_iou, student_iou = (
        dataset.score_predictions(test_images, model.predict_batch(image.path for image in test_images)).mean_iou
        for model in (teacher, student)
    )
    print_table_row(
        dataset.directory.name,
        report["training_images"],
        teacher_iou,
        student_iou,
        report["agreement"]["mean_iou"],
        report["agreement"]["expected_iou_loss"],
        round(wall_seconds),
        round(cpu_seconds),
        measure_milliseconds(student, dataset),
    )
    return teacher_iou, student_iou


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directories", type=Path, nargs="+")
    parser.add_argument("--quality", choices=QUALITIES, default="balanced", help="of the teacher")
    parser.add_argument("--split", default="test", help="the images to score, such as val")
    parser.add_argument("--images", type=int, default=400, help="the most training images besides the labelled ones")
    parser.add_argument("--cold", action="store_true", help="use no cached features")
    arguments = parser.parse_args()

    print_table_header(
        "Data", "Images", "Teacher", "Student", "Agreement", "Expected loss", "Seconds", "CPU seconds", "ms per image"
    )
    scores = []
    for dataset_directory in arguments.dataset_directories:
        with tempfile.TemporaryDirectory() as scratch_directory:
            if arguments.cold:
                activate_cold_cache(Path(scratch_directory))
            dataset = BenchmarkDataset(dataset_directory.absolute())
            scores.append(
                compare_with_teacher(
                    dataset, arguments.quality, arguments.split, arguments.images, Path(scratch_directory) / "student"
                )
            )
    print_table_row("Mean", "", *map(statistics.mean, zip(*scores, strict=True)))


if __name__ == "__main__":
    main()
