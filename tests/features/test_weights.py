import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from segsprout import SegsproutError
from segsprout.features import dinov2

WEIGHTS = b"weights"
DOWNLOAD_SCRIPT = f"""
import os, sys, time
from segsprout import SegsproutError
from segsprout.features.weights import Checkpoint

time.sleep = lambda seconds: None  # Skips the client's backoff.
checkpoint = Checkpoint("owner/name", "a" * 40, "{hashlib.sha256(WEIGHTS).hexdigest()}")
on_progress = print if os.environ.get("PRINT_PROGRESS") else None
try:
    print(checkpoint.resolve_path(None, on_progress).read_text())
except SegsproutError as error:
    print(error)
"""


class MockHubHandler(BaseHTTPRequestHandler):
    """Answers with each of the server's `error_statuses` in turn, and after that with its `content`."""

    def do_HEAD(self):
        status = self.server.error_statuses.pop(0) if self.server.error_statuses else 200
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"etag"')
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)


def download_from_mock_hub(cache_directory, error_statuses=(), content=WEIGHTS, **variables):
    """Download in a new process, because the client reads its environment on import. Returns the content or error."""
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.error_statuses = list(error_statuses)
        server.content = content
        threading.Thread(target=server.serve_forever).start()
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "SEGSPROUT_CACHE": str(cache_directory)}
        try:
            command = [sys.executable, "-c", DOWNLOAD_SCRIPT]
            return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=120).strip()
        finally:
            server.shutdown()


def test_weights_in_a_user_directory_must_match_the_checksum(tmp_path):
    checkpoint = dinov2.CHECKPOINTS["small"]
    shutil.copy(checkpoint.resolve_path(None), tmp_path)
    assert checkpoint.resolve_path(tmp_path) == tmp_path / "model.safetensors"
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(SegsproutError, match="no valid copy"):
        checkpoint.resolve_path(tmp_path)


def test_the_download_is_retried_after_http_429(tmp_path):
    assert download_from_mock_hub(tmp_path, [429, 429, 503]) == "weights"


def test_only_a_download_reports_progress(tmp_path):
    *fractions, content = download_from_mock_hub(tmp_path, PRINT_PROGRESS="1").split()
    assert (float(fractions[-1]), content) == (1, "weights")
    assert download_from_mock_hub(tmp_path, PRINT_PROGRESS="1") == "weights"


def test_a_very_long_timeout_does_not_overflow(tmp_path):
    timeouts = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000"}
    assert download_from_mock_hub(tmp_path, **timeouts) == "weights"


def test_the_error_for_a_failed_download_names_the_cause_and_the_weights_flag(tmp_path):
    message = download_from_mock_hub(tmp_path, [429] * 50)
    assert "429 Too Many Requests" in message
    assert "--weights" in message


def test_a_download_with_the_wrong_checksum_is_rejected(tmp_path):
    assert "wrong SHA-256 checksum" in download_from_mock_hub(tmp_path, content=b"Log in")


def test_an_unwritable_cache_directory_is_reported(tmp_path):
    # A regular file blocks the directory even for root, unlike permission bits.
    (tmp_path / "home").touch()
    assert "Set SEGSPROUT_CACHE" in download_from_mock_hub(tmp_path / "home/cache")
