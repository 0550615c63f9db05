"""`segsprout export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import segsprout
from segsprout.cli.measure import MinAreaOption, SplitTouchingOption
from segsprout.cli.options import EXECUTION_FLAGS, add_flags
from segsprout.core.text import escape_control_characters

_FORMAT_HELP = (
    "voc, cvat, coco, labelme, label-studio, yolo, yolo-semantic, tiff, geojson, probabilities or overlay; "
    "or onnx, for the student that distill trained."
)


@add_flags({name: EXECUTION_FLAGS[name] for name in ("device", "weights")})
def export(
    output_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory of a finished run.")],
    format: Annotated[str, typer.Option("--format", metavar="NAME", help=_FORMAT_HELP)],
    to: Annotated[Path, typer.Option("--to", metavar="PATH", help="A directory, a .zip, or one file of the format.")],
    doubtful: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the N most uncertain images.")] = None,
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="The image directory, if it has moved.")] = None,
    no_images: Annotated[bool, typer.Option("--no-images", help="Leave out the copies of the images.")] = False,
    split_touching: SplitTouchingOption = False,
    min_area: MinAreaOption = None,
    val_fraction: Annotated[
        float | None, typer.Option(metavar="F", help="Hold out this share of the images as a validation set.")
    ] = None,
    **options: Any,
) -> None:
    """Write a run's masks in the format of another tool."""
    lines = segsprout.export(
        output_directory,
        format,
        to,
        doubtful=doubtful,
        images=images,
        copy_images=not no_images,
        val_fraction=val_fraction,
        split_touching=split_touching,
        min_area=min_area,
        **options,
    )
    print(*map(escape_control_characters, lines), sep="\n")
