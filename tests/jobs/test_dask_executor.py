"""A real scheduler and two worker processes, on loopback."""

import io
import json
import operator
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import synthetic_data
from fake_method import COMMAND

import segsprout
from segsprout.jobs.display import Display, LogDisplay
from segsprout.methods import METHOD_MODULES

distributed = pytest.importorskip("distributed")
from segsprout.jobs import dask_executor  # noqa: E402
from segsprout.jobs.dask_executor import compute_batch_size, connect_to_cluster  # noqa: E402

IMAGE_COUNT = 40


@pytest.fixture
def cluster(tmp_path, fake_method):
    """The scheduler's address and the workers' processes."""
    scheduler_file = tmp_path / "scheduler.json"
    common_flags = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        scheduler_file,
    ]
    with ExitStack() as stack:

        def start_process(*arguments):
            environment = os.environ | {"FAKE_METHOD_DELAY": "0.05"}
            command = [sys.executable, "-m", "dask", *arguments, *common_flags]
            process = stack.enter_context(subprocess.Popen(command, env=environment, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0")
        workers = [
            start_process("worker", "--nthreads", "1", "--no-nanny", "--local-directory", tmp_path) for _ in range(2)
        ]
        with distributed.Client(scheduler_file=scheduler_file, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(scheduler_file.read_text())["address"], workers


def test_a_cluster_that_loses_a_worker_gives_the_masks_of_a_local_run(tmp_path, fake_method, cluster, monkeypatch):
    address, workers = cluster
    project = synthetic_data.make_project(tmp_path / "project", IMAGE_COUNT)
    (project.images / "broken.png").write_bytes((project.images / "00.png").read_bytes()[:900])
    segsprout.run(project.images, tmp_path / "local", masks=project.masks)
    fake_method.pop_calls()

    # Relative paths, and workers that were started elsewhere.
    command = [*COMMAND, "run", "photos", "--out", "out", "--masks", "masks", "--scheduler", address]
    process = subprocess.Popen(command, cwd=project.directory, stderr=subprocess.PIPE, text=True)
    while (
        len(list(project.out.glob("masks/*.png"))) < 10 or f"unpickle {workers[0].pid}" not in fake_method.get_calls()
    ):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    workers[0].kill()
    assert not (project.out / "summary.json").exists()
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 3, errors
    assert synthetic_data.are_masks_equal(project.out / "masks", tmp_path / "local/masks")
    unpickle_calls = [line for line in fake_method.pop_calls() if line.startswith("unpickle")]
    assert sorted(unpickle_calls) == sorted(f"unpickle {worker.pid}" for worker in workers)

    with distributed.Client(address, set_as_default=False) as client:
        segsprout.apply(project.out / "model", project.images, tmp_path / "applied", workers=client)
        assert fake_method.pop_calls().count(f"unpickle {workers[1].pid}") == 1
        plugins = client.run(lambda dask_worker: [name for name in dask_worker.plugins if "segsprout" in name])
    assert list(plugins.values()) == [[]]
    assert (
        synthetic_data.read_image(tmp_path / "applied/masks/20.png")
        == synthetic_data.read_image(project.out / "masks/20.png")
    ).all()

    # The real method, on the worker that is left. Without a cache, it cannot reuse the local run's features.
    monkeypatch.setitem(METHOD_MODULES, "sprout", "segsprout.methods.sprout")
    monkeypatch.setenv("SEGSPROUT_CACHE_GB", "0")
    real = synthetic_data.make_project(tmp_path / "real", images=5, masks=1)
    for name, options in (("local", {}), ("remote", {"scheduler": address})):
        segsprout.run(real.images, real.directory / name, masks=real.masks, quality="fast", **options)
    assert synthetic_data.are_masks_equal(real.directory / "local/masks", real.directory / "remote/masks")
    assert fake_method.pop_calls() == []


def test_losing_the_last_worker_gives_a_warning_and_then_an_error(cluster, monkeypatch):
    address, workers = cluster
    monkeypatch.setattr(dask_executor, "_WORKER_POLL_SECONDS", 0.05)
    monkeypatch.setattr(dask_executor, "_WORKER_TIMEOUT_SECONDS", 0.2)
    messages = io.StringIO()
    with dask_executor.connect_to_cluster(address, LogDisplay(messages)) as executor:
        result_iterators = [method(abs, range(100), "Testing") for method in (executor.map, executor.as_completed)]
        for results in result_iterators:
            next(results)
        for worker in workers:
            worker.kill()
        for results in result_iterators:
            with pytest.raises(segsprout.SegsproutError, match="no workers left"):
                list(results)
    assert "Warning: The cluster has no workers left" in messages.getvalue()


@pytest.fixture(scope="module")
def in_process_client():
    addresses = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **addresses)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.mark.parametrize("method_name", ["map", "as_completed"])
def test_items_are_sent_in_batches_and_reported_one_by_one(in_process_client, monkeypatch, method_name):
    submit = Mock(wraps=in_process_client.submit)
    monkeypatch.setattr(in_process_client, "submit", submit)
    reported_results = []
    display = Display()
    display.progress = lambda results, total, title: (reported_results.append(result) or result for result in results)
    with connect_to_cluster(in_process_client, display) as executor:
        results = list(getattr(executor, method_name)(operator.neg, range(2000), "Testing"))
    assert results == reported_results
    assert (results if method_name == "map" else sorted(results, reverse=True)) == list(range(0, -2000, -1))
    assert submit.call_count < 100


def test_an_error_within_a_batch_is_raised_after_all_earlier_results(in_process_client):
    def reject_item(item):
        if item == 501:
            raise segsprout.SegsproutError("bad item")
        return item

    results = []
    with connect_to_cluster(in_process_client, Display()) as executor:
        with pytest.raises(segsprout.SegsproutError, match="bad item"):
            results.extend(executor.map(reject_item, range(2000), "Testing"))
        assert results == list(range(501))


@pytest.mark.parametrize(
    ("item_count", "seconds", "byte_count", "expected"),
    [(1, 0.01, 100, 8), (8, 2.0, 100, 40), (8, 400.0, 100, 1), (8, 0.1, 2**24, 2), (200, 0.0, 100, 256)],
)
def test_batch_size_is_limited_by_growth_time_and_bytes(item_count, seconds, byte_count, expected):
    assert compute_batch_size(item_count, seconds, byte_count) == expected
