"""CPU time per image of the process that coordinates a Dask cluster: `python -m benchmarks.coordinator`.

That time limits the rate of any cluster. It covers a whole `apply`, with the scheduler: listing the images, sending
tasks, and writing masks, records and reports. A local worker with many threads stands for a cluster. Each thread
sleeps as long as a prediction would take, and returns one precomputed prediction.
"""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import Client, LocalCluster

import segsprout
from benchmarks.measurement import Stopwatch
from benchmarks.reporting import create_parser
from benchmarks.synthetic import make_scene, write_scenes
from segsprout.imaging.sources import ImageSource
from segsprout.jobs.model import Model
from segsprout.methods.base import Prediction
from segsprout.methods.tiling import TiledPredictor

IMAGE_SIDE = 96
SECONDS_PER_IMAGE = 0.24
IDLE_SECONDS = 10


@dataclass(frozen=True)
class SleepingPredictor:
    prediction: Prediction

    def predict(self, *arguments: Any, **options: Any) -> Prediction:
        time.sleep(SECONDS_PER_IMAGE)
        return self.prediction


class SleepingModel(Model):
    def create_predictor(self, thresholds: Mapping[int, float], images: Sequence[ImageSource]) -> TiledPredictor:
        prediction = self.predictor.predict(images[0])
        return replace(self.predictor, base_predictor=SleepingPredictor(prediction))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="the number of images")
    parser.add_argument("--threads", type=int, default=48, help="the number of threads in the cluster")
    arguments = parser.parse_args()

    pixels, mask = make_scene(0, IMAGE_SIDE, IMAGE_SIDE // 5)
    trained_model = segsprout.learn([pixels], masks=[mask], quality="fast")
    model = SleepingModel(trained_model.metadata, trained_model.arrays)
    model.predict(pixels)
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=arguments.threads, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with tempfile.TemporaryDirectory() as scratch_directory, cluster, Client(cluster) as client:
        directory = Path(scratch_directory)
        write_scenes(directory, arguments.count, IMAGE_SIDE)
        stopwatch = Stopwatch()
        time.sleep(IDLE_SECONDS)
        idle_load = stopwatch.get_cpu_seconds() / stopwatch.get_wall_seconds()
        stopwatch = Stopwatch()
        start_time = time.thread_time()
        segsprout.apply(model, directory / "images", directory / "output", workers=client)
        main_seconds = time.thread_time() - start_time
        cpu_seconds, wall_seconds = stopwatch.get_cpu_seconds(), stopwatch.get_wall_seconds()
    print(f"{arguments.count / wall_seconds:.0f} images per second. Idle, Dask uses {idle_load:.1%} of a core.")
    for title, seconds in {
        "in total": cpu_seconds,
        "without Dask's idle load": cpu_seconds - idle_load * wall_seconds,
        "on the main thread": main_seconds,
    }.items():
        print(f"CPU ms per image {title}: {1000 * seconds / arguments.count:.2f}")


if __name__ == "__main__":
    main()
