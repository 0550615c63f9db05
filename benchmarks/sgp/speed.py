"""CPU time of sgp's stages and kernels on one thread or, with `--database`, its memory with a large database.

    python -m benchmarks.sgp.speed DATA/camvid
    python -m benchmarks.sgp.speed DATA/camvid --database 3500

The database consists of every twelfth training image, and the queries are test images.
"""

import tempfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from benchmarks.datasets import BenchmarkDataset
from benchmarks.measurement import Stopwatch, get_peak_memory_bytes
from benchmarks.reporting import create_parser
from benchmarks.sgp import plain
from segsprout.core.arrays import Rgb
from segsprout.core.executor import ThreadExecutor
from segsprout.features.layout import LayoutFeatures, layout_levels, sample_rectangles
from segsprout.imaging.sources import ImageSource
from segsprout.methods import sgp
from segsprout.methods.base import FeatureContext, MethodSettings, StateDict
from segsprout.methods.sgp.config import COMPUTE_BUDGETS
from segsprout.methods.sgp.database import IGNORE_INDEX, DatabaseEntry
from segsprout.methods.sgp.descriptors import MAX_REGION_COUNT, describe_image
from segsprout.methods.sgp.predictor import Predictor, TransferResult, compute_propagation_inputs
from segsprout.methods.sgp.propagation import spread
from segsprout.methods.sgp.proposal import propose
from segsprout.regions.gpb import generate_cue_planes, globalise, local_gradients
from segsprout.regions.gradients import compute_half_disc_gradients, suppress_non_maxima
from segsprout.regions.hierarchy import cut_hierarchy, oriented_watershed
from segsprout.regions.spectral import compute_cell_affinities
from segsprout.regions.watershed_cut import compute_watershed
from segsprout.solvers.geodesic import propagate
from segsprout.solvers.jointboost import jointboost
from segsprout.storage.checkpoint import read_checkpoint, write_checkpoint

DATABASE_STRIDE = 12
KERNEL_REPEAT_COUNT = 5
LAYOUT_FEATURE_COUNT = 1000
LAYOUT_RECTANGLE_COUNT = 100


class KernelCase(NamedTuple):
    """A compiled kernel, its NumPy reference, and the arguments with which both are called."""

    title: str
    kernel: Callable[..., object]
    reference: Callable[..., object]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def measure_milliseconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the mean CPU time of a call of `function`."""
    stopwatch = Stopwatch()
    for _ in range(repeat_count):
        function()
    return 1000 * stopwatch.get_cpu_seconds() / repeat_count


def measure_stages(predictor: Predictor, image: ImageSource) -> dict[str, float]:
    """Return the CPU milliseconds of each stage for the query `image`, by title."""
    pixels = image.read()
    transfer = predictor.transfer_labels(image)
    similar_entries = [predictor.database.entries[name] for name in transfer.similar_ranks]
    ranks = list(transfer.similar_ranks.values())

    def compute_regions() -> object:
        return cut_hierarchy(oriented_watershed(globalise(local_gradients(pixels))), MAX_REGION_COUNT)

    run_proposal = partial(propose, transfer.query, similar_entries, ranks, COMPUTE_BUDGETS["balanced"])
    run_propagation = partial(spread, transfer.proposal, transfer.steps, transfer.indicators, predictor.parameters)
    milliseconds = {
        "contours and regions": measure_milliseconds(compute_regions),
        "contours, regions, descriptors and GIST": measure_milliseconds(partial(describe_image, pixels)),
        "JointBoost": measure_milliseconds(run_proposal),
        "propagation": measure_milliseconds(run_propagation, repeat_count=50),
    }
    for quality, budget in COMPUTE_BUDGETS.items():
        training_milliseconds = measure_milliseconds(
            partial(compute_propagation_inputs, transfer.query, predictor.database, transfer.similar_ranks, budget)
        )
        title = f"JointBoost, indicators and propagation: {quality}"
        milliseconds[title] = training_milliseconds + milliseconds["propagation"]
    return milliseconds


def make_contour_cases(pixels: Rgb) -> list[KernelCase]:
    """Return the cases of the gPb kernels, on inputs like those that `pixels` gives them in the contour detector."""
    planes, pixel_mass = next(generate_cue_planes(pixels))
    gradient_arguments = (planes, 5, pixel_mass)
    mpb = local_gradients(pixels).mpb
    thinned_mpb = np.clip(1.2 * suppress_non_maxima(mpb), 0, 1)
    cell_map = compute_watershed(cv2.GaussianBlur(mpb.max(axis=0), (0, 0), 1))
    return [
        KernelCase(
            "half-disc gradients", compute_half_disc_gradients, plain.half_disc_gradients, gradient_arguments, {}
        ),
        KernelCase("affinities", compute_cell_affinities, plain.cell_affinities, (thinned_mpb, cell_map), {}),
    ]


def make_boosting_cases(entry: DatabaseEntry) -> list[KernelCase]:
    """Return the cases of the proposal's kernels, on random layout features at the labeled cells of `entry`."""
    rng = np.random.default_rng(0)
    cells = np.flatnonzero(entry.cell_labels != IGNORE_INDEX)
    layouts = LayoutFeatures(
        rectangles=sample_rectangles(LAYOUT_RECTANGLE_COUNT, max_offset=50, rng=rng),
        rectangle_indices=rng.integers(LAYOUT_RECTANGLE_COUNT, size=LAYOUT_FEATURE_COUNT),
        texton_ids=rng.choice(entry.texton_map.ravel(), LAYOUT_FEATURE_COUNT),
    )
    layout_arguments = (entry.texton_map, cells, layouts)
    _, labels = np.unique(entry.cell_labels.take(cells), return_inverse=True)
    samples = (layout_levels(*layout_arguments), labels)
    keywords = {"rounds": 10, "candidates": 32}
    return [
        KernelCase(
            f"{LAYOUT_FEATURE_COUNT:,} layout features", layout_levels, plain.layout_levels, layout_arguments, {}
        ),
        KernelCase("10 JointBoost rounds, exact", partial(jointboost, draws=None), plain.jointboost, samples, keywords),
        KernelCase("10 JointBoost rounds, subsampled", jointboost, plain.jointboost, samples, keywords),
    ]


def make_propagation_case(transfer: TransferResult) -> KernelCase:
    """Return the case of the geodesic propagation, on the region graph and the proposal of `transfer`."""
    probabilities = transfer.proposal.probabilities
    graph = csr_array((transfer.steps.compute_weights(), tuple(transfer.steps.edges.T)))
    arguments = (graph, probabilities.argmax(axis=1), 1 - probabilities.max(axis=1))
    return KernelCase("propagation", propagate, plain.propagate, arguments, {"edge_gates": transfer.indicators > 0.5})


def report_stage_times(predictor: Predictor, query_images: Sequence[ImageSource]) -> None:
    query_times = [measure_stages(predictor, image) for image in query_images]
    print(f"{'CPU milliseconds':52} {'mean':>8} {'slowest':>8}")
    for title in query_times[0]:
        milliseconds = [times[title] for times in query_times]
        print(f"{title:52} {np.mean(milliseconds):8.2f} {max(milliseconds):8.2f}")


def report_kernel_times(predictor: Predictor, image: ImageSource) -> None:
    """Time each kernel and its reference on the same input, which is derived from the query `image`."""
    transfer = predictor.transfer_labels(image)
    nearest_entry = predictor.database.entries[next(iter(transfer.similar_ranks))]
    cases = [*make_contour_cases(image.read()), *make_boosting_cases(nearest_entry), make_propagation_case(transfer)]
    print(f"\n{'CPU milliseconds':52} {'kernel':>8} {'NumPy':>8}")
    for case in cases:
        kernel_time = measure_milliseconds(partial(case.kernel, *case.arguments, **case.keywords), KERNEL_REPEAT_COUNT)
        reference_time = measure_milliseconds(partial(case.reference, *case.arguments, **case.keywords))
        print(f"{case.title:52} {kernel_time:8.2f} {reference_time:8.2f} {reference_time / kernel_time:6.1f}x")


def report_large_database(predictor: Predictor, image: ImageSource, entry_count: int) -> None:
    """Grow the database with copies of its entries, save it, load it beside the original, and predict `image`."""
    repeated_entries = islice(cycle(predictor.database.entries.values()), entry_count)
    entries = {str(index): deepcopy(entry) for index, entry in enumerate(repeated_entries)}
    state_dict = replace(predictor, database=replace(predictor.database, entries=entries)).get_state_dict()
    with tempfile.TemporaryDirectory() as model_directory:
        write_checkpoint(Path(model_directory), state_dict.values, state_dict.arrays)
        loaded_state_dict = StateDict(*read_checkpoint(Path(model_directory)))
        loaded_predictor = sgp.load_predictor(loaded_state_dict, predictor.classes, predictor.context)
    # The first prediction caches the regions of the image.
    loaded_predictor.predict(image)
    query_milliseconds = measure_milliseconds(partial(loaded_predictor.predict, image))
    model_bytes = sum(array.nbytes for array in state_dict.arrays.values())
    print(f"{entry_count:,} images: the model's arrays take {model_bytes / 1e6:.0f} MB")
    print(f"A query with cached regions takes {query_milliseconds:.0f} ms of CPU time")
    print(f"Peak memory: {get_peak_memory_bytes() / 1e6:.0f} MB")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--queries", type=int, default=4)
    parser.add_argument("--database", type=int, help="measure memory with this many images")
    arguments = parser.parse_args()

    dataset = BenchmarkDataset(arguments.dataset_directory)
    database_images = dataset.get_images("train")[::DATABASE_STRIDE]
    test_images = dataset.get_images("test")
    query_images = test_images[:: len(test_images) // arguments.queries][: arguments.queries]
    annotations = dataset.get_mask_annotations(database_images)
    settings = MethodSettings("sgp", preset="camvid")
    predictor = sgp.fit(database_images, annotations, settings, FeatureContext(), ThreadExecutor()).predictor

    cv2.setNumThreads(1)
    threadpool_limits(1)
    # Load the compiled kernels, which a fit on cached features does not call.
    describe_image(query_images[0].read())
    if arguments.database is not None:
        report_large_database(predictor, query_images[0], arguments.database)
    else:
        report_stage_times(predictor, query_images)
        report_kernel_times(predictor, query_images[0])


if __name__ == "__main__":
    main()
