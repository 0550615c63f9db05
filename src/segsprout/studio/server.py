"""Lifecycle of the studio's server: the listening socket, the directory lock, and uvicorn."""

import os
import socket
import sys
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from threading import Thread

import uvicorn
from filelock import FileLock, Timeout
from starlette.types import ASGIApp
from threadpoolctl import threadpool_limits

from segsprout.core.errors import SegsproutError
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.jobs.config import ExecutionContext, PathInput, RunConfig, to_absolute_path
from segsprout.jobs.file_revisions import read_file_signatures
from segsprout.storage.locking import lock_output_directory
from segsprout.studio.background_trainer import DEFAULT_RETRAIN_DELAY_SECONDS, BackgroundTrainer
from segsprout.studio.directory_watcher import DirectoryWatcher
from segsprout.studio.job_runner import JobRunner
from segsprout.studio.outliner import Outliner
from segsprout.studio.preview_predictor import PreviewPredictor
from segsprout.studio.previews import PreviewCache
from segsprout.studio.results import Results
from segsprout.studio.routes import RouteHandlers, create_app
from segsprout.studio.security import SecurityMiddleware
from segsprout.studio.session import Session

LOOPBACK_ADDRESS = "127.0.0.1"
DEFAULT_PORT = 8377
"""A fixed port is preferred because the browser storage that holds unsaved edits is separate for each port."""


class StudioServer:
    """Serves `app` behind `SecurityMiddleware`, on a socket that is already listening."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        port = listener.getsockname()[1]
        self._listener = listener
        self._base_url = f"http://{LOOPBACK_ADDRESS}:{port}/"
        self._security = SecurityMiddleware(app, port)
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(self._security, log_level="error", lifespan="off", ws="none", proxy_headers=False)
        )

    @property
    def url(self) -> str:
        """The URL of the page, including the access token."""
        return f"{self._base_url}?token={self._security.token}"

    def open_browser(self) -> None:
        """Open the page in the default browser, if there is a graphical display.

        Without one, `webbrowser` would start a text browser, which takes over the terminal.
        """
        if sys.platform in ("win32", "darwin") or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ:
            url = f"{self._base_url}?ticket={self._security.issue_ticket()}"
            Thread(target=webbrowser.open, args=[url], daemon=True).start()

    def run(self) -> None:
        """Serve requests until Ctrl+C or `stop`."""
        with suppress(KeyboardInterrupt):
            self._uvicorn.run([self._listener])

    def stop(self) -> None:
        """Make `run` return. May be called from any thread."""
        self._uvicorn.should_exit = True


@contextmanager
def open_server(
    image_directory: PathInput,
    output_directory: PathInput,
    config: RunConfig,
    context: ExecutionContext,
    *,
    port: int | None = None,
    retrain_delay_seconds: float = DEFAULT_RETRAIN_DELAY_SECONDS,
    preload_outliner: bool = False,
) -> Iterator[StudioServer]:
    """Open a dataset, start the background trainer, and yield a server that is ready for `run`.

    Until the block exits, no other studio can open `output_directory`. See `open_listener` for `port`,
    `BackgroundTrainer` for `retrain_delay_seconds`, and `Outliner.preload_model` for `preload_outliner`.
    """
    context.check_device()
    image_directory = to_absolute_path(image_directory)
    output_directory = to_absolute_path(output_directory)
    _validate_directories(image_directory, output_directory)
    with ExitStack() as stack:
        listener = stack.enter_context(open_listener(port))
        # The lock that runs use is held only while loading, so that a run can start while the studio is open.
        with lock_output_directory(output_directory, context.display) as output:
            try:
                stack.enter_context(FileLock(output_directory / STATE_DIRECTORY_NAME / "studio.lock", timeout=0))
            except Timeout:
                raise SegsproutError(
                    f"Another studio has {output_directory} open. Use that one, or stop it first."
                ) from None
            file_signatures = read_file_signatures(image_directory)
            session = Session(image_directory, output, config, context)
        stack.enter_context(threadpool_limits(1))

        previews = PreviewCache(session)
        predictor = PreviewPredictor(session, previews)
        results = Results(session)
        job_runner = JobRunner(session, results)
        trainer = BackgroundTrainer(
            session,
            previews,
            predictor,
            is_paused=lambda: job_runner.is_running,
            retrain_delay_seconds=retrain_delay_seconds,
        )
        trainer.start()
        stack.enter_context(closing(trainer))
        stack.enter_context(closing(job_runner))
        watcher = DirectoryWatcher(session, file_signatures)
        watcher.start()
        stack.enter_context(closing(watcher))
        outliner = stack.enter_context(closing(Outliner(context.feature_context)))
        if preload_outliner:
            outliner.preload_model()
        handlers = RouteHandlers(session, previews, predictor, trainer, job_runner, results, watcher, outliner)
        yield StudioServer(create_app(handlers), listener)


def open_listener(port: int | None, default_port: int = DEFAULT_PORT) -> socket.socket:
    """Return a TCP socket that listens on the loopback address.

    With `port=None` it uses `default_port`, or any free port if that is in use. Port 0 means any free port.
    """
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, default_port if port is None else port))
    except OSError as error:
        if port is None:
            return open_listener(0)
        raise SegsproutError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error
    # Accepted connections inherit this option. Without it, each small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _validate_directories(image_directory: Path, output_directory: Path) -> None:
    if not image_directory.exists():
        raise SegsproutError(
            f"There is no directory {image_directory}. Specify the directory with your images, or a stack or video."
        )
    if image_directory.resolve() == output_directory.resolve():
        raise SegsproutError(
            f"{image_directory} is both the image directory and --out. Specify a separate directory for --out."
        )
