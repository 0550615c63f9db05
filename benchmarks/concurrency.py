"""The part of a default run that more cores cannot speed up: `python -m benchmarks.concurrency DATA/camvid`.

The run trains on draw a and predicts the test images, with no cached features. All figures are CPU time, so they
depend neither on the number of cores nor on other load. Two kinds of work are counted:

- Work that holds the GIL. A profiling timer interrupts the running thread every few milliseconds of CPU time, and the
  signal handler asks Python whether that thread holds the GIL.
- Serial work, which runs on the main thread outside the executor's parallel steps. The other cores are idle, unless
  they prefetch the features of the images to predict, as they do during training.

Start-up and imports count as both. The table schedules each step's measured items on N cores, and gives no credit for
prefetching. The script needs Linux.
"""

import ctypes
import heapq
import signal
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
import numpy as np

import segsprout
from benchmarks.compare import RunDirectory
from benchmarks.datasets import BenchmarkDataset
from benchmarks.measurement import Stopwatch, activate_cold_cache
from benchmarks.reporting import QUALITIES, create_parser, print_table_header, print_table_row
from segsprout.core.executor import ThreadExecutor

SAMPLE_INTERVAL_SECONDS = 0.004
CORE_COUNTS = (2, 8, 16)
MIN_REPORTED_SECONDS = 0.2


@contextmanager
def sample_gil_state() -> Iterator[np.ndarray]:
    """Yield (2, 2) counts of samples, by whether the thread is the main one and whether it holds the GIL."""
    counts = np.zeros((2, 2), np.int64)
    counts_address = counts.ctypes.data
    main_thread_id = threading.get_ident()
    is_gil_held = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    get_thread_id = ctypes.CFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))

    @numba.extending.intrinsic
    def to_pointer(typing_context: Any, address: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return numba.types.CPointer(numba.int64)(numba.intp), generate_code

    # A handler written in Python would run later, on the main thread, and with the GIL.
    @numba.cfunc("void(intc)")
    def count_sample(signal_number: int) -> None:
        to_pointer(counts_address)[2 * (get_thread_id() == main_thread_id) + is_gil_held()] += 1

    ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(count_sample.address))
    signal.setitimer(signal.ITIMER_PROF, SAMPLE_INTERVAL_SECONDS, SAMPLE_INTERVAL_SECONDS)
    try:
        yield counts
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)


@dataclass
class Step:
    """One call of the executor: its title, the CPU seconds of each item, and the main thread's since the last call."""

    title: str
    preceding_serial_seconds: float
    item_seconds: list[float] = field(default_factory=list)

    def compute_makespan(self, core_count: int) -> float:
        """Return the time that the items take when each starts, in order, on the first core that is free."""
        finish_times = [0.0] * core_count
        for seconds in self.item_seconds:
            heapq.heapreplace(finish_times, finish_times[0] + seconds)
        return max(finish_times)


@contextmanager
def record_steps() -> Iterator[list[Step]]:
    """Yield a list that receives the steps of every `ThreadExecutor`, and last an empty one for the final work."""
    steps: list[Step] = []
    previous_time = time.thread_time()

    def start_step(title: str) -> Step:
        nonlocal previous_time
        steps.append(Step(title, time.thread_time() - previous_time))
        previous_time = time.thread_time()
        return steps[-1]

    def instrument_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def run_step(executor: ThreadExecutor, function: Callable[[Any], Any], items: Sequence[Any], title: str) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return map(function, items)
            step = start_step(title)

            def time_item(item: Any) -> Any:
                start_time = time.thread_time()
                result = function(item)
                step.item_seconds.append(time.thread_time() - start_time)
                return result

            return method(executor, time_item, items, title)

        return run_step

    methods = {name: instrument_method(getattr(ThreadExecutor, name)) for name in ("map", "as_completed")}
    with patch.multiple(ThreadExecutor, **methods):
        yield steps
    start_step("The end")


@contextmanager
def record_prefetch_blocks() -> Iterator[list[float]]:
    """Yield a list that receives the calling thread's CPU seconds in each `prefetch_in_background` block."""
    block_seconds = []

    @contextmanager
    def time_block(*arguments: object) -> Iterator[None]:
        start_time = time.thread_time()
        yield
        block_seconds.append(time.thread_time() - start_time)

    with patch.object(ThreadExecutor, "prefetch_in_background", time_block):
        yield block_seconds


def print_steps(steps: Sequence[Step]) -> None:
    print_table_header("Step", "Serial s before it", "Items", "Parallel s", *(f"s on {n} cores" for n in CORE_COUNTS))
    rows: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3 + len(CORE_COUNTS)))
    for step in steps:
        times = [step.preceding_serial_seconds + step.compute_makespan(core_count) for core_count in CORE_COUNTS]
        rows[step.title] += [step.preceding_serial_seconds, len(step.item_seconds), sum(step.item_seconds), *times]
    rows["Total"] = sum(rows.values())
    for title, (serial_seconds, item_count, *seconds) in rows.items():
        if serial_seconds + seconds[0] >= MIN_REPORTED_SECONDS:
            print_table_row(title, serial_seconds, int(item_count), *seconds)


def main() -> None:
    startup_seconds = time.process_time()
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--quality", choices=QUALITIES, default="balanced")
    parser.add_argument("--every", type=int, default=1, help="predict only every Nth test image")
    arguments = parser.parse_args()

    dataset = BenchmarkDataset(arguments.dataset_directory.absolute())
    with tempfile.TemporaryDirectory() as scratch_directory:
        path = Path(scratch_directory)
        RunDirectory(dataset, path).prepare_inputs("few_a")
        for index, image in enumerate(dataset.get_images("test")):
            if index % arguments.every:
                (path / "images" / image.path.name).unlink()
        activate_cold_cache(path / "run")
        options = {"masks": path / "labels", "classes": dataset.directory / "classes.txt", "quality": arguments.quality}
        with sample_gil_state() as sample_counts, record_steps() as steps, record_prefetch_blocks() as prefetch_seconds:
            stopwatch = Stopwatch()
            segsprout.run(path / "images", path / "output", workers=1, **options)
            seconds = stopwatch.get_cpu_seconds() * sample_counts / sample_counts.sum()

    print_steps([Step("Start-up", startup_seconds), *steps])
    seconds[1, 1] += startup_seconds
    shares = {
        "Holds the GIL": seconds[:, 1].sum(),
        "Serial": seconds[1].sum(),
        "Serial, with no prefetching beside it": seconds[1].sum() - sum(prefetch_seconds),
        "Holds the GIL or is serial": seconds.sum() - seconds[0, 0],
        "All": seconds.sum(),
    }
    print()
    print_table_header("Work", "CPU s", "%")
    for title, share in shares.items():
        print_table_row(title, float(share), float(100 * share / seconds.sum()))


if __name__ == "__main__":
    main()
