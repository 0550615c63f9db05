"""The studio's exports: the formats of `segsprout export`, the table of `segsprout measure`, and a student as ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from segsprout.core.errors import SegsproutError
from segsprout.evaluation.student_report import build_student_blocks
from segsprout.formats.exporter import WRITERS
from segsprout.imaging.discovery import STATE_DIRECTORY_NAME
from segsprout.jobs.display import Display
from segsprout.jobs.export import export
from segsprout.jobs.run import distill
from segsprout.studio.session import Session

_MEASUREMENTS_FORMAT = "measurements"
_ONNX_FORMAT = "onnx"
_FILE_SUFFIXES = {_MEASUREMENTS_FORMAT: ".csv", _ONNX_FORMAT: ".onnx"}
"""The formats that are one file. Any other is a directory."""
_STUDENT_PATH = Path(STATE_DIRECTORY_NAME, "student")
"""The output directory of the distillation. It is kept, so that an unchanged model is not distilled again."""


@dataclass(frozen=True)
class ExportRequest:
    """What the user chose in the export dialog. Raises `SegsproutError` for an unknown `format_name`."""

    format_name: str
    split_touching: bool = False

    def __post_init__(self) -> None:
        format_names = [*WRITERS, *_FILE_SUFFIXES]
        if self.format_name not in format_names:
            raise SegsproutError(
                f"There is no export format {self.format_name!r}. Choose from {', '.join(format_names)}."
            )

    def find_unused_path(self, directory: Path) -> Path:
        """Return the first of `format_name`-1, `format_name`-2, ... that does not exist in `directory`."""
        suffix = _FILE_SUFFIXES.get(self.format_name, "")
        paths = (directory / f"{self.format_name}-{number}{suffix}" for number in count(1))
        return next(path for path in paths if not path.exists())

    def write_export(self, session: Session, path: Path, display: Display) -> Sequence[str]:
        """Export the session's finished run to `path`, and return messages that say how to use the result."""
        output_path = session.output_directory
        runtime = session.context.feature_context.runtime
        worker_count = session.context.thread_executor.worker_count
        if self.format_name == _MEASUREMENTS_FORMAT:
            # scikit-image is slow to import.
            from segsprout.jobs.measure import measure

            measure(output_path, path, split_touching=self.split_touching, workers=worker_count, display=display)
            return [f"Wrote {path}, with a row for each object of every class but the background."]
        if self.format_name == _ONNX_FORMAT:
            summary = distill(
                output_path,
                session.image_directory,
                output_path / _STUDENT_PATH,
                device=runtime.device,
                weights=runtime.weights,
                workers=worker_count,
                display=display,
            )
            agreement = [block for block in build_student_blocks(summary) if isinstance(block, str)]
            return [*agreement, *export(output_path / _STUDENT_PATH, _ONNX_FORMAT, path)]
        return export(
            output_path,
            self.format_name,
            path,
            split_touching=self.split_touching,
            device=runtime.device,
            weights=runtime.weights,
            display=display,
        )
