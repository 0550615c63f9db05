"""Parallel mapping of a function over items: the `Executor` protocol and its thread pool implementation."""

import math
import operator
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Any, Protocol, TypeVar

from threadpoolctl import threadpool_limits

from segsprout.core.errors import SegsproutError

Item = TypeVar("Item")
Result = TypeVar("Result")

ProgressCallback = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Takes `(results, total, title)`, and yields the results unchanged while it displays their progress."""


def ignore_progress(results: Iterable[Result], total: int, title: str) -> Iterable[Result]:
    """The `ProgressCallback` that displays nothing."""
    return results


def track_progress(
    progress: ProgressCallback, results: Generator[Result, None, None], total: int, title: str
) -> Iterator[Result]:
    """Yield `results` through `progress`. If that raises, close `results` first, so that no queued item runs later."""
    with closing(results):
        yield from progress(results, total, title)


def count_usable_cpus(root: Path = Path("/")) -> int:
    """Return the number of CPUs available to this process.

    This is the minimum of its CPU affinity and the quotas of its control groups and their ancestors. `root` is the
    directory that contains `proc/` and `sys/`.
    """
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for membership in _read_fields(root / "proc/self/cgroup"):
        cgroup = Path(membership.rpartition(":")[2].lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            limit = _read_cgroup_cpu_limit(root / "sys/fs/cgroup", ancestor)
            if limit is not None:
                limits.append(limit)
    return min(limits)


def _read_cgroup_cpu_limit(mount_point: Path, cgroup: Path) -> int | None:
    """Return the CPU quota of one cgroup (v2 or v1), rounded up to whole CPUs, or None if it has no quota."""
    fields = _read_fields(mount_point / cgroup / "cpu.max")
    if not fields:
        v1_directory = mount_point / "cpu" / cgroup
        fields = _read_fields(v1_directory / "cpu.cfs_quota_us") + _read_fields(v1_directory / "cpu.cfs_period_us")
    # An unlimited quota is "max" in v2 and "-1" in v1.
    if len(fields) != 2 or not fields[0].isdigit():
        return None
    quota, period = fields
    return math.ceil(int(quota) / int(period))


def _read_fields(path: Path) -> list[str]:
    """Return the whitespace-separated fields of a text file, or an empty list if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def map_bounded(
    submit: Callable[[Item], Future[Result]],
    items: Iterable[Item],
    get_max_pending: Callable[[], int],
    wait_for_next: Callable[[Collection[Future[Result]]], Future[Result]] | None = None,
) -> Iterator[Result]:
    """Submit `items` lazily and yield their results, with a bounded number of futures pending.

    The bound limits the memory held by results that the consumer has not yet taken. If iteration stops early, the
    caller is responsible for canceling the pending futures.

    Args:
        submit: Starts one item and returns its future. Only `result()` is called on it, so a Dask future also works.
        items: The inputs.
        get_max_pending: Returns the current bound, at least 1. It is called once per item, so the bound can follow a
            cluster that changes size.
        wait_for_next: Blocks until one of the pending futures is done, and returns it. If None, results are yielded
            in the order of `items`.
    """
    pending: deque[Future[Result]] = deque()

    def pop_result() -> Result:
        future = pending[0] if wait_for_next is None else wait_for_next(pending)
        pending.remove(future)
        return future.result()

    for item in items:
        pending.append(submit(item))
        max_pending = get_max_pending()
        while len(pending) >= max_pending:
            yield pop_result()
    while pending:
        yield pop_result()


class Executor(Protocol):
    """Runs a function on many items in parallel, on threads or on a cluster.

    The function and the items must be picklable, and the function must not use the executor itself. `title` is the
    caption of the progress display.
    """

    @property
    def worker_count(self) -> int:
        """The number of items that are processed concurrently."""

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
        """Yield `function(item)` in the order of `items`, buffering only a few results per worker."""

    def as_completed(self, function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
        """Like `map`, but yield results in completion order, so that a slow item blocks no other."""

    def prefetch_in_background(
        self, function: Callable[[Item], object], items: Sequence[Item]
    ) -> AbstractContextManager[None]:
        """Call `function` on `items` with the workers that the calling thread leaves idle, until the block exits.

        This is for warming a cache. Results are discarded, and so is any `SegsproutError`: the later foreground
        call on the same item reports it.
        """


@dataclass(frozen=True)
class ThreadExecutor:
    """An `Executor` with `worker_count` threads. ONNX Runtime, the Numba kernels and the codecs all release the GIL."""

    worker_count: int = 1
    progress: ProgressCallback = ignore_progress

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
        return track_progress(self.progress, self._iterate_results(function, items, ordered=True), len(items), title)

    def as_completed(self, function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
        return track_progress(self.progress, self._iterate_results(function, items, ordered=False), len(items), title)

    @contextmanager
    def prefetch_in_background(self, function: Callable[[Item], object], items: Sequence[Item]) -> Iterator[None]:
        queue = deque(items)
        stop_requested = Event()

        def process_queue() -> None:
            while not stop_requested.is_set():
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                with suppress(SegsproutError):
                    function(item)

        threads = [Thread(target=process_queue) for _ in range(self.worker_count - 1)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_requested.set()
            for thread in threads:
                thread.join()

    def _iterate_results(
        self, function: Callable[[Item], Result], items: Sequence[Item], ordered: bool
    ) -> Generator[Result, None, None]:
        """Yield `function(item)` from a new thread pool, in the order of `items` if `ordered`."""
        # Each thread has one item running and one queued while the consumer handles a result.
        max_pending = 2 * self.worker_count + 1
        wait_for_next = None if ordered else _wait_for_first_completed
        # One BLAS thread per call: the cores are already busy, and rounding is then independent of `worker_count`.
        with threadpool_limits(1), ThreadPoolExecutor(self.worker_count) as pool:
            try:
                yield from map_bounded(
                    lambda item: pool.submit(function, item), items, lambda: max_pending, wait_for_next
                )
            finally:
                pool.shutdown(cancel_futures=True)


def call_functions(functions: Sequence[Callable[[], Any]], executor: ThreadExecutor | None) -> list[Any]:
    """Return the results of independent `functions`, in order. Without `executor`, the calling thread runs them."""
    if executor is None:
        return [function() for function in functions]
    return list(executor.map(operator.call, functions, "Independent tasks"))


def _wait_for_first_completed(futures: Collection[Future[Result]]) -> Future[Result]:
    return wait(futures, return_when=FIRST_COMPLETED).done.pop()
