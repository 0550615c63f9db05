"""`export --format onnx`: writing a model's student as one file that runs without segsprout."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from segsprout.core.atomic_write import atomic_write
from segsprout.core.errors import SegsproutError
from segsprout.jobs.model import read_model
from segsprout.methods.base import FeatureContext
from segsprout.methods.student.onnx_export import PRODUCER_NAME, build_onnx_model
from segsprout.methods.student.stored_input import StoredInput

_DEFAULT_FILE_NAME = "model.onnx"


def export_onnx(model_directory: Path, path: Path, feature_context: FeatureContext) -> list[str]:
    """Write the student in a model's or an output directory to the file `path`, or into the directory `path`.

    Returns lines of text that say how to use the file.
    """
    model = read_model(model_directory, feature_context)
    if model.student is None:
        raise SegsproutError(
            f"Only a student can be exported as ONNX, and the model in {model_directory} is not one. Train it with "
            f"`segsprout distill {model_directory} IMAGES --out DIR2`, and then export DIR2."
        )
    if path.is_dir():
        path /= _DEFAULT_FILE_NAME
    if path.exists() and not _is_exported_model(path):
        raise SegsproutError(f"{path} exists, and is not a model that segsprout exported. Choose another --to.")
    stored_input = StoredInput(**model.metadata["student"]["stored_input"])
    content = build_onnx_model(model.student, stored_input, model.predictor.scale)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)

    bands = stored_input.band_count or "1 or 3"
    order = "" if stored_input.band_count else ", gray or RGB"
    lines = [
        f"Wrote {path} ({len(content) / 1e6:.1f} MB). It needs only an ONNX runtime.",
        f"Input `image`: (N, H, W, {bands}) {stored_input.dtype}{order}, as the images are stored.",
        f"Output `probabilities`: (N, H, W, {len(model.classes)}) float32. Its argmax is the mask, and the metadata "
        "`class_names` lists the classes as JSON.",
    ]
    if model.student_role == "cascade":
        lines.append("The file holds only the student, so it differs on the images that the run gave to the teacher.")
    return lines


def _is_exported_model(path: Path) -> bool:
    try:
        return bool(onnx.load_from_string(path.read_bytes()).producer_name == PRODUCER_NAME)
    except DecodeError:
        return False
