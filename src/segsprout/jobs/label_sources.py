"""Remembering which label files a run used, so that later commands can reuse them or notice that one is omitted."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from segsprout.core.errors import SegsproutError
from segsprout.formats import LabelOptions
from segsprout.jobs.config import LABEL_KINDS, RunConfig, is_path, parse_classes, to_absolute_path
from segsprout.storage.annotation_store import is_in_studio_directory
from segsprout.storage.output_directory import CLASSES_FILE, OutputDirectory

_STORED_KEYS = {
    "blank": "blank",
    "void": "void",
    "orientation": "orientation",
    "empty": "empty",
    "values": "values",
    "class_attribute": "class_attribute",
}
"""The JSON key of each field of `LabelOptions`."""


def serialize_label_options(config: RunConfig) -> dict[str, Any]:
    """Return the `label_options` of the manifest and the summary: label paths, classes and reading options, as JSON.

    Labels that were passed in memory are omitted.
    """
    values: dict[str, Any] = {}
    for name, key in _STORED_KEYS.items():
        value = getattr(config.label_options, name)
        if value is not None:
            values[key] = value
    for kind in config.label_sources:
        paths = list_label_paths(config, kind)
        if paths:
            values[kind] = [str(path) for path in paths]
    if config.classes is not None:
        values["classes"] = str(config.classes) if isinstance(config.classes, Path) else config.classes
    return values


def list_label_paths(config: RunConfig, kind: str) -> list[Path]:
    """Return the absolute paths that were passed as the label option `kind`, or none if any label is in memory."""
    source = config.label_sources.get(kind)
    paths = [source] if is_path(source) else source
    if isinstance(paths, list | tuple) and all(map(is_path, paths)):
        return [to_absolute_path(path) for path in paths]
    return []


def restore_label_sources(config: RunConfig, output: OutputDirectory) -> RunConfig:
    """If `config` names neither labels nor classes, return a copy with those of the last run in `output`.

    Raises `SegsproutError` if those files no longer exist, or if the output directory has moved since that run.
    """
    if _specifies_labels(config):
        return config
    stored = output.read_last_label_options()
    label_sources = {kind: stored[kind] for kind in LABEL_KINDS if kind in stored}
    paths = [Path(path) for kind_paths in label_sources.values() for path in kind_paths]
    if not paths or any(is_in_studio_directory(path, output.path) for path in paths):
        return config

    alternative = f"or, to continue without them, only --classes {output.path / CLASSES_FILE}"
    for path in paths:
        if not path.exists():
            raise SegsproutError(
                f"The last run in {output.path} was trained on {path}, which no longer exists. "
                f"Give the labels' new path {alternative}."
            )
    previous_path = output.manifest.get_output_path()
    if previous_path is not None and previous_path != output.path.resolve():
        raise SegsproutError(
            f"{output.path} was moved or copied from {previous_path}, where it was trained on {paths[0]}. "
            f"Give the labels that it should use here {alternative}."
        )

    output.display.say(f"Continuing with the labels of the last run in {output.path}.")
    label_options = LabelOptions(**{name: stored[key] for name, key in _STORED_KEYS.items() if key in stored})
    config = replace(config, label_sources=label_sources, classes=parse_classes(stored.get("classes")))
    return config.with_default_label_options(label_options)


def check_omitted_label_sources(config: RunConfig, output: OutputDirectory) -> None:
    """Warn about each kind of label that the last run in `output` used and `config` omits.

    Raises `SegsproutError` instead if `config` names neither labels nor classes. Edited masks or studio annotations
    would otherwise let the run continue with a fraction of the previous training data.
    """
    stored = output.read_last_label_options()
    for kind in LABEL_KINDS:
        paths = [path for path in stored.get(kind, ()) if not Path(path).is_relative_to(output.path)]
        if not paths or kind in config.label_sources:
            continue
        message = f"The last run in {output.path} was trained on --{kind} {paths[0]}, which is not given now."
        if not _specifies_labels(config):
            raise SegsproutError(f"{message} Give it again or, to continue without it, give only --classes.")
        output.display.warn(message)


def _specifies_labels(config: RunConfig) -> bool:
    return bool(config.label_sources) or config.classes is not None
