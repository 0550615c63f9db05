import os
import threading
import time
from concurrent.futures import Future

import pytest

from segsprout import SegsproutError
from segsprout.core.executor import ThreadExecutor, count_usable_cpus, map_bounded

TIMEOUT_SECONDS = 30


def test_map_preserves_order_and_bounds_the_number_of_started_items():
    started_items = []

    def negate_item(item):
        started_items.append(item)
        return -item

    for index, result in enumerate(ThreadExecutor(2).map(negate_item, range(100), "")):
        assert result == -index
        assert len(started_items) <= index + 5


def test_as_completed_is_not_blocked_by_a_slow_item():
    first_item_released = threading.Event()

    def block_on_first_item(item):
        if item == 0:
            assert first_item_released.wait(TIMEOUT_SECONDS)
        return item

    results = []
    for result in ThreadExecutor(2).as_completed(block_on_first_item, range(30), ""):
        results.append(result)
        if len(results) == 29:
            first_item_released.set()
    assert results[-1] == 0
    assert sorted(results) == list(range(30))


def test_map_bounded_follows_a_bound_that_shrinks():
    submitted_items = []

    def submit_item(item):
        submitted_items.append(item)
        future = Future()
        future.set_result(item)
        return future

    bounds = iter([4, 4, 4, 1, 1])
    results = map_bounded(submit_item, range(5), get_max_pending=lambda: next(bounds))
    assert [(result, len(submitted_items)) for result in results] == [(0, 4), (1, 4), (2, 4), (3, 4), (4, 5)]


def test_prefetching_ignores_input_errors_and_stops_when_the_block_exits():
    visited_items = []
    second_item_reached = threading.Event()

    def fail_on_first_item(item):
        visited_items.append(item)
        if item == 0:
            raise SegsproutError("unreadable")
        second_item_reached.set()
        time.sleep(0.01)

    with ThreadExecutor(2).prefetch_in_background(fail_on_first_item, range(100_000)):
        assert second_item_reached.wait(TIMEOUT_SECONDS)
    assert visited_items[:2] == [0, 1]
    assert len(visited_items) < 100_000


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("2:cpu,cpuacct:/docker/f0", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_cpu_count_respects_cgroup_quotas(tmp_path, monkeypatch, membership, cgroup_files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    contents = {tmp_path / "sys/fs/cgroup" / name: text for name, text in cgroup_files.items()}
    contents[tmp_path / "proc/self/cgroup"] = membership
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert count_usable_cpus(tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_cpu_count_respects_affinity():
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(original_affinity)})
    try:
        assert count_usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, original_affinity)


def test_no_item_runs_after_the_progress_callback_raises():
    thread_count = threading.active_count()

    def stop_after_first_result(results, total, title):
        yield next(iter(results))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as exception_info:
        list(ThreadExecutor(2, stop_after_first_result).map(time.sleep, [0.01] * 100, ""))
    # The traceback is still alive here, as it is in a caller's `finally` block.
    assert exception_info.tb is not None
    assert threading.active_count() <= thread_count
