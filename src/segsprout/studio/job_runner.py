"""Runs and exports on the whole dataset, in a background thread whose status the page polls."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from segsprout.core.errors import SegsproutError
from segsprout.core.text import format_count
from segsprout.jobs.display import Display
from segsprout.jobs.run import run_pipeline
from segsprout.studio.errors import adapt_message, format_error, log_internal_error, replace_control_phrases
from segsprout.studio.exports import ExportRequest
from segsprout.studio.results import EXPORTS_DIRECTORY, Results
from segsprout.studio.session import Session

Result = TypeVar("Result")

_MAX_WARNING_COUNT = 20


class _JobCancelledError(Exception):
    """Raised from the progress callback to end a job that the user has stopped."""


@dataclass(frozen=True)
class JobStatus:
    """The state of the current or last job."""

    id: int = 0
    """Counts from 1. It is 0 until the first job."""
    state: Literal["idle", "running", "done", "stopped", "failed"] = "idle"
    title: str = ""
    """The name of the current stage, or the outcome."""
    completed_count: int = 0
    total_count: int | None = None
    """The number of work items in the current stage, or None between stages."""
    remaining_seconds: float | None = None
    warnings: Sequence[str] = ()
    messages: Sequence[str] = ()
    export_name: str | None = None
    """The name of the finished export in the exports directory."""

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": self.state,
            "title": self.title,
            "completedCount": self.completed_count,
            "totalCount": self.total_count,
            "remainingSeconds": self.remaining_seconds,
            "warnings": list(self.warnings),
            "messages": list(self.messages),
            "exportName": self.export_name,
        }


class JobRunner(Display):
    """Runs one job at a time. It is also the job's `Display`, which records progress and warnings in `status`.

    `status` is immutable and replaced as a whole, so other threads can read it without a lock.
    """

    def __init__(self, session: Session, results: Results) -> None:
        self.status = JobStatus()
        self._session = session
        self._results = results
        self._start_lock = threading.Lock()
        self._stop_requested = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self.status.state == "running"

    def start_job(self, export_request: ExportRequest | None = None) -> None:
        """Start updating the masks from the annotations. With `export_request`, export them afterwards."""
        with self._start_lock:
            if self.is_running:
                raise SegsproutError("A run is already in progress. Wait for it, or stop it.")
            self._stop_requested.clear()
            self.status = JobStatus(id=self.status.id + 1, state="running", title="Starting")
            self._thread = threading.Thread(target=self._execute_job, args=[export_request], daemon=True)
            self._thread.start()

    def stop_job(self) -> None:
        """Make the current job stop after its next work item."""
        self._stop_requested.set()

    def close(self) -> None:
        """Stop the current job, and wait for it to end."""
        self.stop_job()
        if self._thread is not None:
            self._thread.join()

    def warn(self, text: str) -> None:
        if len(self.status.warnings) < _MAX_WARNING_COUNT:
            self.status = replace(self.status, warnings=(*self.status.warnings, adapt_message(text)))

    def progress(self, results: Iterable[Result], total: int, title: str) -> Iterator[Result]:
        """Yield `results` while recording the progress, and cancel the job if a stop was requested."""
        start_time = time.monotonic()
        self.status = replace(self.status, title=title, completed_count=0, total_count=total, remaining_seconds=None)
        for completed_count, result in enumerate(results, start=1):
            yield result
            if self._stop_requested.is_set():
                if isinstance(results, Generator):
                    # This waits for the workers, which would otherwise write files after the job has cleaned up.
                    results.close()
                raise _JobCancelledError
            seconds_per_item = (time.monotonic() - start_time) / completed_count
            remaining_seconds = seconds_per_item * (total - completed_count)
            self.status = replace(self.status, completed_count=completed_count, remaining_seconds=remaining_seconds)
        self.status = replace(self.status, title="Working", total_count=None)

    def _execute_job(self, export_request: ExportRequest | None) -> None:
        """Run the job, and record its outcome in `status`."""
        try:
            with self._session.suspend_mask_scans():
                final_status = self._update_masks()
                if export_request is not None:
                    final_status = self._export_masks(export_request)
        except _JobCancelledError:
            message = "The next run continues from here. Results are replaced only by complete ones."
            final_status = replace(self.status, state="stopped", title="Stopped", messages=[message])
        except Exception as error:
            log_internal_error(error)
            message = format_error(error)
            final_status = replace(
                self.status,
                state="failed",
                title=f"The {'run' if export_request is None else 'export'} failed",
                messages=[message],
            )
        self.status = final_status

    def _update_masks(self) -> JobStatus:
        """Run the pipeline of `segsprout run`, and return the status that reports its result."""
        session = self._session
        if not session.list_labeled_images():
            raise SegsproutError("There are no labels yet. Paint a scribble in each of two classes first.")
        context = session.context.with_display(self)
        summary = run_pipeline(session.image_directory, session.output_directory, session.config, context)
        return replace(self.status, state="done", title=f"{format_count(summary['counts']['masks'], 'mask')} ready")

    def _export_masks(self, export_request: ExportRequest) -> JobStatus:
        """Export the masks to a new directory or file, and return the status that reports the result."""
        exports_directory = self._session.output_directory / EXPORTS_DIRECTORY
        export_path = export_request.find_unused_path(exports_directory)
        summary = self._results.get_summary()
        try:
            notes = export_request.write_export(self._session, export_path, display=self)
        finally:
            # This succeeds only if a first export has left it empty.
            with suppress(OSError):
                exports_directory.rmdir()
        self._results.record_export(export_path.name, summary)
        # Other programs have flags too, and the notes on how to import the result can name them.
        messages = [replace_control_phrases(note) for note in notes]
        return replace(self.status, state="done", title="Exported", export_name=export_path.name, messages=messages)
