"""One georeferenced scene with a few training polygons: the map's accuracy, the run's own estimate, time and memory.

    python -m benchmarks.maps DATA/marida [--prefix S2] [--polygons 5] [--side 40] [--seed 0] [--quality balanced]

The scene is a mosaic of the training images whose name starts with the prefix. A program draws the polygons: each is
the part of a square that has one class in the ground truth. They are saved as a GeoPackage in WGS 84, and the map is
scored on all other pixels that have ground truth.
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from rasterio.features import shapes
from rasterio.warp import transform_geom

from benchmarks.datasets import IGNORE_INDEX, BenchmarkDataset
from benchmarks.measurement import measure_segsprout
from benchmarks.reporting import create_parser
from segsprout.core.arrays import Array, Mask
from segsprout.evaluation.metrics import compute_confusion_counts, compute_metrics
from segsprout.formats import read_mask

CRS = "EPSG:32633"
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 5_800_000)


def build_mosaic(dataset: BenchmarkDataset, prefix: str) -> tuple[Array, Mask]:
    """Return the (H, W, bands) stored values and the (H, W) ground truth of a nearly square grid of images."""
    images = [image for image in dataset.get_images("train") if image.name.startswith(prefix)]
    row_count = math.isqrt(len(images))
    column_count = len(images) // row_count
    height, width = np.min([image.shape for image in images], axis=0)

    def arrange_grid(arrays: list[Array]) -> Array:
        cells = [array[:height, :width] for array in arrays]
        return np.vstack([np.hstack(cells[row * column_count : (row + 1) * column_count]) for row in range(row_count)])

    all_pixels = []
    for image in images:
        with image.open() as raster:
            all_pixels.append(raster.read_pixels(lambda strip: strip))
    return arrange_grid(all_pixels), arrange_grid([dataset.read_ground_truth(image) for image in images])


def sample_labels(truth: Mask, polygon_count: int, side: int, seed: int) -> Mask:
    """Label the pixels of each class in up to `polygon_count` squares, but in at most half of its area."""
    rng = np.random.default_rng(seed)
    labels = np.full_like(truth, IGNORE_INDEX)
    for class_id in np.setdiff1d(truth, [IGNORE_INDEX]):
        pixels = np.argwhere(truth == class_id)
        for row, column in rng.choice(pixels, polygon_count):
            square = np.s_[max(row - side // 2, 0) : row + side // 2, max(column - side // 2, 0) : column + side // 2]
            if 2 * np.count_nonzero(labels == class_id) < len(pixels):
                labels[square][truth[square] == class_id] = class_id
    return labels


def write_inputs(directory: Path, pixels: Array, labels: Mask, class_names: tuple[str, ...]) -> None:
    """Write `images/scene.tif` and `training.gpkg`."""
    (directory / "images").mkdir(exist_ok=True)
    height, width, band_count = pixels.shape
    path = directory / "images/scene.tif"
    with rasterio.open(path, "w", "GTiff", width, height, band_count, CRS, TRANSFORM, pixels.dtype) as scene:
        scene.write(np.moveaxis(pixels, 2, 0))
    polygons, values = zip(*shapes(labels, labels != IGNORE_INDEX, transform=TRANSFORM), strict=True)
    geometries = shapely.to_wkb(list(map(shapely.geometry.shape, transform_geom(CRS, "EPSG:4326", polygons))))
    names = np.array([class_names[int(value)] for value in values], object)
    pyogrio.raw.write(
        directory / "training.gpkg", geometries, [names], ["class"], geometry_type="Polygon", crs="EPSG:4326"
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--prefix", default="", help="the start of the names of the images to use")
    parser.add_argument("--polygons", type=int, default=5, help="the number of squares for each class")
    parser.add_argument("--side", type=int, default=40, help="the side of a square in pixels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quality", default="balanced")
    arguments = parser.parse_args()

    dataset = BenchmarkDataset(arguments.dataset_directory)
    pixels, truth = build_mosaic(dataset, arguments.prefix)
    labels = sample_labels(truth, arguments.polygons, arguments.side, arguments.seed)
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory = Path(scratch_directory)
        write_inputs(directory, pixels, labels, dataset.classes.names)
        usage = measure_segsprout(
            *("run", directory / "images", "--out", directory / "out", "--scribbles", directory / "training.gpkg"),
            *("--classes", dataset.directory.absolute() / "classes.txt", "--quality", arguments.quality),
        )
        summary = json.loads((directory / "out/summary.json").read_text())
        mask = read_mask(directory / "out/masks/scene.png")
    truth[labels != IGNORE_INDEX] = IGNORE_INDEX
    metrics = compute_metrics(compute_confusion_counts(truth, mask, len(dataset.classes)))
    print(f"Scene of {'×'.join(map(str, pixels.shape))} values: {usage}")
    print(f"Held-out polygons: {(summary['review']['held_out_polygons'] or {}).get('polygons')}")
    for key in ("pixel_accuracy", "class_accuracy", "mean_iou"):
        estimate, interval = summary["estimate"][key], summary["estimate_interval"][key]
        print(f"{key}: {getattr(metrics, key):.1f}, estimated as {estimate} {interval}")


if __name__ == "__main__":
    main()
