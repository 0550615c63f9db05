"""The last run's results and the exports: whether they are out of date, the accuracy estimate, and their downloads."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from io import RawIOBase
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.responses import FileResponse, Response, StreamingResponse

from segsprout.core.errors import SegsproutError
from segsprout.evaluation.text_report import build_summary_blocks, list_headline_estimates
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME, is_system_file
from segsprout.jobs.label_sources import serialize_label_options
from segsprout.storage.annotation_store import compute_annotation_revision
from segsprout.storage.checkpoint import compute_fingerprint, write_json
from segsprout.storage.manifest import get_file_signature
from segsprout.storage.output_directory import (
    CLASSES_FILE,
    MASKS_DIRECTORY,
    REPORT_FILE,
    RESULT_FILES,
    SUMMARY_FILE,
    read_summary,
)
from segsprout.studio.errors import adapt_message
from segsprout.studio.http_messages import JsonObject, RequestParameters
from segsprout.studio.session import Session

EXPORTS_DIRECTORY = "exports"
_EXPORT_REVISIONS_PATH = Path(STATE_DIRECTORY_NAME, "export-revisions.json")
"""The `_combine_revisions` of each export that the studio made, by its name."""
_REPORT_POLICY = (
    "sandbox allow-scripts; default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
"""The report has inline scripts and styles. The sandbox denies them the studio's origin."""
_ZIP_CHUNK_BYTES = 1 << 20


class Results:
    """Reads the results in the session's output directory, whether the studio or the command line produced them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._output_path = session.output_directory
        self._read_summary = lru_cache(maxsize=1)(self._read_summary_uncached)
        self._export_revisions: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self._export_revisions = dict(json.loads((self._output_path / _EXPORT_REVISIONS_PATH).read_bytes()))

    def get_summary_signature(self) -> str:
        """Return a string that changes with each finished run. It is empty if there is none."""
        return get_file_signature(self._output_path / SUMMARY_FILE)

    def get_summary(self) -> Mapping[str, Any]:
        """Return the content of summary.json, or an empty mapping if it is missing or corrupt."""
        return self._read_summary(self.get_summary_signature())

    def record_export(self, name: str, summary: Mapping[str, Any]) -> None:
        """Store that the export `name` was made from the run that has `summary`."""
        revision = _combine_revisions(summary.get("annotation_revision"), summary.get("file_revisions"))
        self._export_revisions = {**self._export_revisions, name: revision}
        write_json(self._output_path / _EXPORT_REVISIONS_PATH, self._export_revisions)

    def get_status(self) -> JsonObject:
        """Return a `ResultsStatus`, as defined in static/results_panel.js."""
        session = self._session
        with session.lock:
            annotation_revision = compute_annotation_revision(session.store, session.edited_masks.signatures_by_path)
        current_revision = _combine_revisions(annotation_revision, session.file_revisions)
        exports = [
            {"name": name, "isOutdated": self._export_revisions.get(name, current_revision) != current_revision}
            for name in self._list_exports()
        ]
        summary = self.get_summary()
        return {
            "revision": compute_fingerprint(self.get_summary_signature())[:16] if summary else None,
            "outdatedReason": self._explain_outdated(summary, annotation_revision) if summary else "",
            "exports": exports,
        }

    def get_estimate(self, parameters: RequestParameters) -> JsonObject:
        """Return a `RunResults`, as defined in static/results_panel.js."""
        summary = self.get_summary()
        if not summary:
            return {"fileNames": [], "overallRows": [], "classRows": [], "paragraphs": []}
        class_rows = []
        if not summary["review"]["no_estimate"]:
            class_rows = sorted(
                summary["review"]["classes"],
                key=lambda row: float("inf") if row["iou"] is None else row["iou"]["value"],
            )
        return {
            "fileNames": [name for name in RESULT_FILES if (self._output_path / name).is_file()],
            "overallRows": list_headline_estimates(summary)[:1],
            "classRows": [(row["name"], row["iou"]) for row in class_rows],
            "paragraphs": [adapt_message(block) for block in build_summary_blocks(summary) if isinstance(block, str)],
        }

    def get_result_file(self, parameters: RequestParameters) -> Response:
        """Serve the report as a page, another of `RESULT_FILES` as a download, or the masks as a zip file."""
        name = parameters.get_required("name", str)
        path = self._output_path / name
        if name not in (*RESULT_FILES, MASKS_DIRECTORY) or not path.exists():
            raise SegsproutError(f"There is no result {name!r}. Press Run on all.")
        if name == MASKS_DIRECTORY:
            return _create_zip_response(name, self._output_path, [*path.rglob("*"), self._output_path / CLASSES_FILE])
        if name == REPORT_FILE:
            return FileResponse(path, media_type="text/html", headers={"Content-Security-Policy": _REPORT_POLICY})
        return FileResponse(path, filename=name)

    def get_export(self, parameters: RequestParameters) -> Response:
        """Serve an export as a download. A directory becomes a zip file."""
        name = parameters.get_required("name", str)
        if name not in self._list_exports():
            raise SegsproutError(f"There is no export {name!r}. Press Export.")
        path = self._output_path / EXPORTS_DIRECTORY / name
        if path.is_dir():
            return _create_zip_response(name, path, list(path.rglob("*")))
        return FileResponse(path, filename=name)

    def _read_summary_uncached(self, signature: str) -> Mapping[str, Any]:
        with suppress(SegsproutError, OSError):
            summary = read_summary(self._output_path)
            if {"counts", "skipped", "review"} <= summary.keys():
                return summary
        return {}

    def _explain_outdated(self, summary: Mapping[str, Any], annotation_revision: str) -> str:
        """Return why a run would now give other results than `summary` describes, or an empty string."""
        session = self._session
        if "file_revisions" not in summary:
            return "They are from an earlier version of segsprout."
        label_options = json.loads(json.dumps(serialize_label_options(session.config)))
        if summary["annotation_revision"] != annotation_revision or summary.get("label_options") != label_options:
            return "The labels have changed since that run."
        if summary["file_revisions"]["labels"] != session.file_revisions["labels"]:
            return "Your label files have changed since that run."
        if summary["file_revisions"]["images"] != session.file_revisions["images"]:
            return "Images were added, replaced or removed since that run."
        if session.input_error_message:
            return "The input files have changed since that run."
        return ""

    def _list_exports(self) -> list[str]:
        """Return the names in the exports directory, the newest first."""
        with suppress(OSError):
            paths = [
                path for path in (self._output_path / EXPORTS_DIRECTORY).iterdir() if not is_system_file(path.name)
            ]
            return [path.name for path in sorted(paths, key=lambda path: -path.lstat().st_mtime_ns)]
        return []


def _combine_revisions(annotation_revision: str | None, file_revisions: Mapping[str, str] | None) -> str:
    """Hash the state of all inputs of a run."""
    return compute_fingerprint(annotation_revision, sorted((file_revisions or {}).items()))[:16]


class _ChunkBuffer(RawIOBase):
    """An unseekable stream that collects what is written to it until `pop_bytes` is called."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def pop_bytes(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _create_zip_response(name: str, root: Path, paths: list[Path]) -> Response:
    """Stream the files among `paths` as `name`.zip, with member names relative to `root`, in constant memory."""

    def iter_chunks() -> Iterator[bytes]:
        buffer = _ChunkBuffer()
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in sorted(filter(Path.is_file, paths)):
                # A member name must be valid Unicode, unlike a file name.
                member_name = path.relative_to(root).as_posix().encode(errors="replace").decode()
                member_info = zipfile.ZipInfo.from_file(path, member_name, strict_timestamps=False)
                member_info.compress_type = zipfile.ZIP_DEFLATED
                with path.open("rb") as file, archive.open(member_info, "w") as member:
                    while chunk := file.read(_ZIP_CHUNK_BYTES):
                        member.write(chunk)
                        yield buffer.pop_bytes()
        yield buffer.pop_bytes()

    headers = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name, errors='replace')}.zip"}
    return StreamingResponse(iter_chunks(), media_type="application/zip", headers=headers)
