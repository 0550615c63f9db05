"""Time and accuracy of a whole `segsprout run --method sgp`: `python -m benchmarks.sgp.job DATA/msrc`.

The run gets 100 random images as queries, the masks of all the others, and no cached features. Its time includes the
tuning of the default preset, and the cross-validation of every mask.
"""

import tempfile
from pathlib import Path

from benchmarks.compare import RunDirectory
from benchmarks.datasets import BenchmarkDataset, read_label_map
from benchmarks.measurement import create_cold_cache
from benchmarks.reporting import QUALITIES, create_parser
from benchmarks.sgp.accuracy import split_randomly


def measure_job(dataset: BenchmarkDataset, scratch_directory: Path, query_count: int, quality: str) -> None:
    """Run the command in `scratch_directory`, and print its resource usage and its accuracy on the queries."""
    database_images, query_images = split_randomly(dataset.get_images("train", "val", "test"), query_count)
    directory = RunDirectory(dataset, scratch_directory)
    for name in ("images", "labels"):
        (scratch_directory / name).mkdir()
    create_cold_cache(scratch_directory / "cache")
    for image in database_images:
        directory.add_labeled_image(image)
    for image in query_images:
        (scratch_directory / "images" / image.path.name).symlink_to(image.path)
    usage = directory.run_segsprout(quality, "--method=sgp")
    masks = (read_label_map(scratch_directory / quality / "masks" / f"{image.path.stem}.png") for image in query_images)
    metrics = dataset.score_predictions(query_images, masks)
    print(f"{len(database_images)} masks, {len(query_images)} queries: {usage}")
    print(f"Pixel accuracy {metrics.pixel_accuracy:.2f}, mean IoU {metrics.mean_iou:.2f}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--quality", choices=QUALITIES, default="balanced")
    arguments = parser.parse_args()
    dataset = BenchmarkDataset(arguments.dataset_directory.absolute())
    with tempfile.TemporaryDirectory() as scratch_directory:
        measure_job(dataset, Path(scratch_directory), arguments.queries, arguments.quality)


if __name__ == "__main__":
    main()
