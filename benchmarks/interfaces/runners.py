"""The description of a job in each interface, and the measurement of each."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.measurement import SEGSPROUT_EXECUTABLE, measure_command, measure_segsprout

INTERFACES = ("command", "python", "studio")
_POLL_INTERVAL_SECONDS = 0.1
_PYTHON_SCRIPT = """
import sys, time
from pathlib import Path
import segsprout

statement, directory, scratch_directory, call_count = sys.argv[1:]
images, out, student = (Path(directory, name) for name in ("images", "out", "student"))
first_image, *_, last_image = sorted(images.iterdir()) * 2
if "model." in statement:
    model = segsprout.load(student if student.exists() else out)
for index in range(int(call_count)):
    to = Path(scratch_directory, str(index))
    start_time = time.process_time()
    exec(statement)
    Path(scratch_directory, "seconds").write_text(str(time.process_time() - start_time))
"""


class Studio:
    """A client of a running `segsprout studio` process, which sends the requests that its page does."""

    def __init__(self, process_id: int, url: str) -> None:
        self._process_directory = Path("/proc", str(process_id))
        self._url = urlsplit(url)
        self.request_seconds = 0.0
        """The sum of the CPU time that the server has reported for its request threads."""

    def send_request(self, path: str, body: object = None) -> Any:
        """GET `/api/path`, or POST `body` to it. Returns the JSON value of the response, or else its bytes."""
        headers = {"X-Token": self._url.query.removeprefix("token=")}
        with closing(HTTPConnection(self._url.netloc)) as connection:
            method, encoded_body = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, f"/api/{path}", encoded_body, headers)
            response = connection.getresponse()
            content = response.read()
        if response.status != HTTPStatus.OK:
            sys.exit(f"{method} {path} failed with status {response.status}: {content.decode()}")
        self.request_seconds += float(response.headers["Server-Timing"].partition("dur=")[2]) / 1000
        return json.loads(content) if "json" in response.headers.get("Content-Type", "") else content

    def wait_until(self, path: str, body: object, get_state: Callable[[Any], str], expected_state: str) -> None:
        """Repeat a request until `get_state` of its response is `expected_state`. Exit if it is "failed"."""
        while (state := get_state(response := self.send_request(path, body))) != expected_state:
            if state == "failed":
                sys.exit(f"The studio failed: {response}")
            time.sleep(_POLL_INTERVAL_SECONDS)

    def get_cpu_seconds(self) -> float:
        """Return the user and system time of the whole process."""
        fields = (self._process_directory / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def pop_peak_bytes(self) -> int:
        """Return the peak resident set size since the last call."""
        kilobytes = re.findall(r"VmHWM:\s*(\d+)", (self._process_directory / "status").read_text())[0]
        (self._process_directory / "clear_refs").write_text("5")
        return 1024 * int(kilobytes)


@dataclass(frozen=True)
class Job:
    """One job in each interface that has it.

    Attributes:
        title: The text of its row.
        command: The arguments of `segsprout`, with the fields {images}, {out}, {student} and the unused path {to}.
        python: A statement, with those variables, `first_image`, `last_image` and `model`.
        studio: Does the job, and returns its CPU seconds.
    """

    title: str
    command: str | None = None
    python: str | None = None
    studio: Callable[[Studio], float] | None = None


@dataclass(frozen=True)
class Scenario:
    """The `jobs` on `directory/images`. With `run_flags`, a `run` to `directory/out` precedes them."""

    title: str
    directory: Path
    run_flags: Sequence[object]
    jobs: Sequence[Job]


@contextmanager
def start_studio(scenario: Scenario) -> Iterator[Studio]:
    paths = [scenario.directory / "images", "--out", scenario.directory / "out"]
    command = [SEGSPROUT_EXECUTABLE, "studio", *paths, *scenario.run_flags, "--no-browser", "--port", "0"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            output = server.stdout.readline().decode()
            if not output:
                sys.exit(f"{' '.join(map(str, command))} did not start.")
            yield Studio(server.pid, output.split()[-1])
        finally:
            server.kill()


def measure_jobs(scenario: Scenario, interfaces: Collection[str], call_count: int) -> dict[str, list[str]]:
    """Return a cell for each of `INTERFACES`, by job title. Python makes `call_count` calls, and times the last."""
    directory = scenario.directory
    paths = {name: directory / name for name in ("images", "out", "student")}
    rows = {title: [""] * len(INTERFACES) for title in ("`run`", *(job.title for job in scenario.jobs))}

    def set_cell(title: str, interface: str, cpu_seconds: float, peak_bytes: int) -> None:
        decimal_count = 2 if cpu_seconds < 1 else 1
        rows[title][INTERFACES.index(interface)] = f"{cpu_seconds:.{decimal_count}f} / {peak_bytes / 1e6:,.0f}"

    if scenario.run_flags:
        usage = measure_segsprout("run", paths["images"], "--out", paths["out"], *scenario.run_flags)
        set_cell("`run`", "command", usage.cpu_seconds, usage.peak_bytes)
    for job in scenario.jobs:
        with tempfile.TemporaryDirectory() as scratch_directory:
            # Later jobs need the student, whichever interfaces are measured.
            if job.command is not None and ("command" in interfaces or job.command.startswith("distill")):
                fields = paths | {"to": Path(scratch_directory, "result")}
                usage = measure_segsprout(*(argument.format(**fields) for argument in job.command.split()))
                set_cell(job.title, "command", usage.cpu_seconds, usage.peak_bytes)
            if job.python is not None and "python" in interfaces:
                arguments = [job.python, directory, scratch_directory, call_count]
                usage = measure_command([sys.executable, "-c", _PYTHON_SCRIPT, *arguments])
                set_cell(job.title, "python", float(Path(scratch_directory, "seconds").read_text()), usage.peak_bytes)
    if "studio" in interfaces and any(job.studio for job in scenario.jobs):
        with start_studio(scenario) as studio:
            for job in scenario.jobs:
                if job.studio is not None:
                    set_cell(job.title, "studio", job.studio(studio), studio.pop_peak_bytes())
    return {title: cells for title, cells in rows.items() if any(cells)}
