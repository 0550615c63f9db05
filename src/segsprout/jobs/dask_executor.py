"""The `Executor` protocol on a Dask cluster whose machines share a file system.

A Dask task costs the client and the scheduler several milliseconds, so each task is a batch of consecutive items.
"""

import itertools
import math
import pickle
import secrets
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from threadpoolctl import threadpool_limits

from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Item, Result, map_bounded, track_progress
from segsprout.jobs.display import Display

try:
    import cloudpickle
    import distributed
    from distributed.client import FutureCancelledError
    from distributed.comm.core import CommClosedError
except ImportError as error:
    raise SegsproutError("A cluster needs Dask. Install it with: pip install distributed") from error

_PENDING_BATCHES_PER_THREAD = 2
"""Enough that a worker has its next batch queued while a result is sent back."""
_TARGET_BATCH_SECONDS = 10.0
"""This is also the work per thread that an interruption can lose."""
_MAX_BATCH_BYTES = 4 * 2**20
"""The limit on the pickled items and results of a batch."""
_MAX_BATCH_SIZE = 256
_MAX_BATCH_GROWTH = 8
"""A batch has at most this many times the items of the finished batch whose cost it is estimated from."""
_WORKER_COUNT_REFRESH_INTERVAL = 16
"""The number of submitted batches between two queries of the cluster's size, each of which is a network call."""
_WORKER_POLL_SECONDS = 2.0
_WORKER_TIMEOUT_SECONDS = 120.0
"""How long a job waits for a new worker after it has lost its last one."""

_unpickle_lock = threading.Lock()


class _FunctionPlugin(distributed.WorkerPlugin):
    """Broadcasts a function, with the model that it holds, once to each worker, including those that join later."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._pickled_function = cloudpickle.dumps(function)

    @cached_property
    def function(self) -> Any:
        """The function, unpickled on first use."""
        function = pickle.loads(self._pickled_function)
        # Unpickling imports the numerical libraries, so their thread pools can be limited only now.
        threadpool_limits(1)
        return function


@dataclass(frozen=True)
class _BatchResult:
    """The outcome of one task.

    Attributes:
        pickled_results: The list of the items' results, up to the first item that raised an exception.
        error: That exception, or None.
        item_count: The number of items in the batch.
        seconds: The time that they took.
        byte_count: The size of the pickled items and results.
    """

    pickled_results: bytes
    error: Exception | None
    item_count: int
    seconds: float
    byte_count: int


def _run_batch(plugin_name: str, pickled_items: bytes) -> _BatchResult:
    """Apply the function that was broadcast as `plugin_name` to a list of items. Runs in a Dask worker."""
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    with _unpickle_lock:
        function = plugin.function
    items = pickle.loads(pickled_items)
    start_time = time.perf_counter()
    results = []
    error = None
    try:
        for item in items:
            results.append(function(item))
    except Exception as exception:  # The client raises it again, after the results that precede it.
        error = exception
        error.add_note(f"On a Dask worker:\n{traceback.format_exc()}")
    seconds = time.perf_counter() - start_time
    pickled_results = cloudpickle.dumps(results)
    return _BatchResult(pickled_results, error, len(items), seconds, len(pickled_items) + len(pickled_results))


def compute_batch_size(item_count: int, seconds: float, byte_count: int) -> int:
    """Return the size of later batches, given a finished one of `item_count` items, and its time and pickled size."""
    growth = min(_MAX_BATCH_GROWTH, _TARGET_BATCH_SECONDS / max(seconds, 1e-9), _MAX_BATCH_BYTES / byte_count)
    return min(max(int(growth * item_count), 1), _MAX_BATCH_SIZE)


class _WorkerMonitor:
    """Polls the cluster's size in a thread, because Dask waits indefinitely for a worker to run a submitted task.

    Attributes:
        futures: The futures to cancel if the cluster has no worker for `_WORKER_TIMEOUT_SECONDS`, by key.
        has_timed_out: Whether that has happened.
    """

    def __init__(self, client: Any, display: Display) -> None:
        self.futures: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.has_timed_out = False
        self._client = client
        self._display = display
        self._stop_requested = threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=self._poll_workers, daemon=True).start()

    def __exit__(self, *exception_info: object) -> None:
        self._stop_requested.set()

    def _poll_workers(self) -> None:
        deadline = None
        while not self._stop_requested.wait(_WORKER_POLL_SECONDS):
            # The thread that waits for the futures reports a lost scheduler.
            with suppress(OSError, RuntimeError):
                if self._client.nthreads():
                    deadline = None
                elif deadline is None:
                    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
                    self._display.warn(
                        f"The cluster has no workers left. Waiting {_WORKER_TIMEOUT_SECONDS:.0f} s for one to join."
                    )
                elif time.monotonic() > deadline:
                    self.has_timed_out = True
                    self._client.cancel(list(self.futures.values()))


class DaskExecutor:
    """Maps a function over items with a Dask client. Dask reschedules the items of a worker that is lost."""

    def __init__(self, client: Any, display: Display) -> None:
        self._client = client
        self._display = display
        self._progress = display.progress
        self._broadcast_function: object = None
        self._plugin_name: str | None = None

    @property
    def worker_count(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
        return track_progress(self._progress, self._generate_results(function, items, ordered=True), len(items), title)

    def as_completed(self, function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
        return track_progress(self._progress, self._generate_results(function, items, ordered=False), len(items), title)

    def prefetch_in_background(
        self, function: Callable[[Item], object], items: Sequence[Item]
    ) -> AbstractContextManager[None]:
        """Do nothing: training is a small part of any job that is worth a cluster."""
        return nullcontext()

    def release_function(self) -> None:
        """Remove the last broadcast function from the workers."""
        if self._plugin_name is not None:
            with suppress(OSError):
                self._client.unregister_worker_plugin(self._plugin_name)
        self._broadcast_function = None
        self._plugin_name = None

    def _send_to_workers(self, function: Callable[[Any], Any]) -> str:
        """Send `function` to the workers unless they have it, and return the name of the plugin that holds it."""
        if self._plugin_name is None or self._broadcast_function is not function:
            self.release_function()
            plugin_name = f"segsprout-{secrets.token_hex(8)}"
            self._client.register_plugin(_FunctionPlugin(function), name=plugin_name)
            self._broadcast_function = function
            self._plugin_name = plugin_name
        return self._plugin_name

    def _generate_results(
        self, function: Callable[[Item], Result], items: Sequence[Item], ordered: bool
    ) -> Generator[Result, None, None]:
        """Yield `function(item)` for each item, in input order or in order of completion."""
        if not items:
            return
        plugin_name = self._send_to_workers(function)
        finished_futures = distributed.as_completed(loop=self._client.loop)
        monitor = _WorkerMonitor(self._client, self._display)
        max_pending = 1
        batch_size = 1

        def generate_batches() -> Iterator[list[Item]]:
            nonlocal max_pending
            start = 0
            for batch_index in itertools.count():
                if start == len(items):
                    return
                if batch_index % _WORKER_COUNT_REFRESH_INTERVAL == 0:
                    max_pending = _PENDING_BATCHES_PER_THREAD * self.worker_count
                # Batches shrink toward the end, so that all threads finish together.
                stop = start + min(batch_size, math.ceil((len(items) - start) / max_pending))
                yield [items[index] for index in range(start, stop)]
                start = stop

        def submit_batch(batch: list[Item]) -> Any:
            future = self._client.submit(_run_batch, plugin_name, cloudpickle.dumps(batch), pure=False)
            monitor.futures[future.key] = future
            if not ordered:
                finished_futures.add(future)
            return future

        wait_for_next = None if ordered else lambda pending: next(finished_futures)
        try:
            with monitor:
                for result in map_bounded(submit_batch, generate_batches(), lambda: max_pending, wait_for_next):
                    batch_size = compute_batch_size(result.item_count, result.seconds, result.byte_count)
                    yield from pickle.loads(result.pickled_results)
                    if result.error is not None:
                        raise result.error
        except distributed.KilledWorker as error:
            raise SegsproutError(
                "Workers kept dying on the same images, most likely for lack of memory. "
                "Give each 2 GB per thread, and run the same command again."
            ) from error
        except (FutureCancelledError, CommClosedError) as error:
            if monitor.has_timed_out:
                raise SegsproutError(
                    "The cluster has no workers left. Start some, and run the same command again: finished masks are "
                    "kept."
                ) from error
            raise SegsproutError(
                "The connection to the scheduler was lost. Run the same command again: finished masks are kept."
            ) from error


@contextmanager
def connect_to_cluster(cluster: Any, display: Display) -> Iterator[DaskExecutor]:
    """Yield an executor on `cluster`: a Dask `Client`, or a scheduler address to connect to until the block ends."""
    if isinstance(cluster, distributed.Client):
        connection: AbstractContextManager[Any] = nullcontext(cluster)
    elif isinstance(cluster, str):
        try:
            connection = distributed.Client(cluster, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SegsproutError(
                f"No Dask scheduler answers at {cluster}. Start `dask scheduler`, and give the address that it prints."
            ) from error
    else:
        raise SegsproutError(f"workers is {cluster!r}. Give a number of threads or a Dask Client.")
    with connection as client:
        if not client.nthreads():
            display.say("Waiting for the cluster's first worker.")
            client.wait_for_workers(1)
        executor = DaskExecutor(client, display)
        try:
            yield executor
        finally:
            executor.release_function()
