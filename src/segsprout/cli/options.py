"""The flags that several commands share. Each has the name of the Python keyword argument that it sets."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from segsprout.jobs.display import create_display
from segsprout.methods import METHOD_MODULES

EXIT_IMAGES_SKIPPED = 3
"""The exit status of a command that finished, but could not read every image."""

ImagesArgument = Annotated[
    Path,
    typer.Argument(
        metavar="IMAGES", help="The image directory, subdirectories included, or one image, stack or video."
    ),
]
OutputOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="The output directory.")]


def _make_flag(value_type: Any, help_text: str, metavar: str | None = None, **option_arguments: Any) -> Any:
    """Return the annotation of an optional flag, which is None when it is omitted."""
    option = typer.Option(help=help_text, metavar=metavar, show_default=False, **option_arguments)
    return Annotated[value_type | None, option]


def _make_number_parser(number_type: type, example: str, count: int | None = None) -> Callable[[str], Any]:
    """Return a parser of comma-separated numbers, which requires exactly `count` of them if that is set."""

    def parse_numbers(text: str) -> tuple[Any, ...]:
        try:
            numbers = tuple(map(number_type, text.split(",")))
        except ValueError:
            numbers = ()
        if not numbers or count not in (None, len(numbers)):
            raise typer.BadParameter(f"Write it like {example}.")
        return numbers

    return parse_numbers


READING_FLAGS = {
    "classes": _make_flag(Path, "The whole class table: one name per line, id 0 first.", "FILE"),
    "blank": _make_flag(int, "The value of unlabelled pixels in scribble images.", "N"),
    "void": _make_flag(int, "The value of unlabelled pixels in masks (the ignore index).", "N"),
    "values": _make_flag(
        str, "What the values of masks and scribbles stand for: ids, ids-from-1, binary or indices.", "READING"
    ),
    "class_attribute": _make_flag(str, "The attribute of polygons that holds their class.", "NAME"),
    "orientation": _make_flag(
        Literal["auto", "upright", "stored"], "The orientation of the labels of images with an EXIF rotation."
    ),
    "empty": _make_flag(Literal["unlabelled", "background"], "How to read an image listed without any shape or tag."),
}
LABEL_FLAGS = {
    "masks": _make_flag(list[Path], "Complete labels: what is not marked is background. Can be repeated.", "PATH"),
    "scribbles": _make_flag(list[Path], "Partial labels: what is not marked is unknown. Can be repeated.", "PATH"),
    "tags": _make_flag(list[Path], "The classes in each image; may be wrong or incomplete. Can be repeated.", "PATH"),
    **READING_FLAGS,
}
IMAGE_FLAGS = {
    "bands": _make_flag(
        str,
        "The bands to use, from 1. The first three are shown as red, green and blue.",
        "N,N,...",
        parser=_make_number_parser(int, "4,3,2"),
    ),
    "page": _make_flag(int, "Read only this page of multi-page TIFFs, from 1.  [default: every slice]", "N", min=1),
    "frame_step": _make_flag(
        int, "Use every Nth frame of videos and stacks, and labelled ones.  [default: 1]", "N", min=1
    ),
    "value_range": _make_flag(
        str,
        "The values for black and white in 16-bit and float images.",
        "LOW,HIGH",
        parser=_make_number_parser(float, "0,4095", count=2),
    ),
    "max_megapixels": _make_flag(float, "Refuse larger images.  [default: 1000]", "N"),
}
MEASUREMENT_FLAGS = {
    "pixel_size": _make_flag(str, "The size of a pixel, as 0.25um or 4x4x50nm.  [default: from the file]", "SIZE"),
}
METHOD_FLAGS = {
    "method": _make_flag(
        Literal[tuple(METHOD_MODULES)], "sgp and feaboost are the published methods.  [default: sprout]"
    ),
    "quality": _make_flag(Literal["fast", "balanced", "best"], "Trades time for accuracy.  [default: balanced]"),
    "preset": _make_flag(str, "One of a published method's parameter sets.", "NAME"),
}
EXECUTION_FLAGS = {
    "workers": _make_flag(int, "Images to process at once.  [default: the usable CPUs]", "N", min=1),
    "scheduler": _make_flag(str, "Run on the Dask cluster at this address.", "ADDRESS"),
    "device": _make_flag(Literal["auto", "cpu", "cuda"], "Where the networks run.  [default: auto]"),
    "weights": _make_flag(Path, "Load the networks' weights from this directory and download nothing.", "DIR"),
}


def add_flags(*flag_groups: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds the flags of `flag_groups` to a command's signature, where Typer reads them.

    The command receives the flags that the user passed, and a `display` on standard error, as `**options`.
    """
    flags = {name: annotation for group in flag_groups for name, annotation in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def call_command(**values: Any) -> None:
            arguments = {name: value for name, value in values.items() if name not in flags or value not in (None, [])}
            command(**arguments, display=create_display(sys.stderr))

        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind is not inspect.Parameter.VAR_KEYWORD
        ]
        for name, annotation in flags.items():
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate
