"""Detection of images and input label files that are added, replaced or deleted while the studio is open."""

import threading
import time
from dataclasses import replace

from segsprout.core.errors import SegsproutError
from segsprout.jobs.dataset import load_dataset
from segsprout.jobs.file_revisions import compute_label_file_revision, read_file_signatures
from segsprout.studio.errors import format_error, log_internal_error
from segsprout.studio.session import Session

_MIN_SCAN_INTERVAL_SECONDS = 1.0
_MAX_DUTY_CYCLE = 0.05
"""The largest fraction of the time that scans may take, so that a large directory is scanned less often."""


class DirectoryWatcher:
    """Polls the input files on a thread of its own while scans are requested, and updates the session's dataset.

    Polling works on network drives too. `file_signatures` is the state from before the session listed its images.
    """

    def __init__(self, session: Session, file_signatures: dict[str, str]) -> None:
        self._session = session
        self._file_signatures = file_signatures
        self._label_file_revision = session.file_revisions["labels"]
        self._scan_requested = threading.Event()
        self._close_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Wait for the current scan, and end the thread."""
        self._close_requested.set()
        self._scan_requested.set()
        self._thread.join()

    def request_scan(self) -> None:
        """Schedule a scan, unless one is pending."""
        self._scan_requested.set()

    def _run_loop(self) -> None:
        while self._scan_requested.wait() and not self._close_requested.is_set():
            self._scan_requested.clear()
            start_time = time.monotonic()
            try:
                self._scan_directory()
            except Exception as error:
                log_internal_error(error)
            duration = time.monotonic() - start_time
            if self._close_requested.wait(max(duration / _MAX_DUTY_CYCLE, _MIN_SCAN_INTERVAL_SECONDS)):
                return

    def _scan_directory(self) -> None:
        session = self._session
        file_signatures = read_file_signatures(session.image_directory)
        label_file_revision = compute_label_file_revision(session.config)
        if file_signatures == self._file_signatures and label_file_revision == self._label_file_revision:
            return
        self._label_file_revision = label_file_revision
        self._file_signatures = file_signatures
        # The value range is kept, so that the cached features of the other images stay valid.
        config = replace(session.config, image_settings=session.dataset.image_settings)
        try:
            dataset = load_dataset(
                session.image_directory,
                config,
                session.context.thread_executor,
                check_headers=False,
                previous_images=session.dataset.pictures,
            )
        except SegsproutError as error:
            session.input_error_message = f"The changed input files cannot be loaded. {format_error(error)}"
            session.context.display.warn(session.input_error_message)
        else:
            session.update_inputs(dataset, label_file_revision)
