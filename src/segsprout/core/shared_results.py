"""A small in-memory cache for results that several threads may need at the same time."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class SharedResults(Generic[Result]):
    """The most recently used results by key. Threads that need the same one wait for one call. It pickles empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[threading.Lock, list[Result]]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get_or_compute(self, key: Hashable, max_size: int, compute: Callable[[], Result]) -> Result:
        """Return the result for `key`, and keep at most `max_size` results. An exception of `compute` is not kept."""
        with self._lock:
            entry_lock, results = self._entries.setdefault(key, (threading.Lock(), []))
            self._entries.move_to_end(key)
            while len(self._entries) > max_size:
                self._entries.popitem(last=False)
        with entry_lock:
            if not results:
                results.append(compute())
            return results[0]
