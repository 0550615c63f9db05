"""`segsprout measure`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import segsprout
from segsprout.cli.options import EXECUTION_FLAGS, MEASUREMENT_FLAGS, add_flags
from segsprout.core.text import escape_control_characters, format_count

_MAX_LISTED_CLASSES = 20

SplitTouchingOption = Annotated[
    bool, typer.Option("--split-touching", help="Separate touching objects at their constrictions, by watershed.")
]
MinAreaOption = Annotated[
    str | None,
    typer.Option(metavar="A", help="Leave out smaller objects. In the unit of areas.csv, or in pixels, as 50px."),
]


@add_flags(MEASUREMENT_FLAGS, {"workers": EXECUTION_FLAGS["workers"]})
def measure(
    output_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory of a finished run.")],
    to: Annotated[Path, typer.Option("--to", metavar="FILE", help="The CSV file to write.")],
    split_touching: SplitTouchingOption = False,
    min_area: MinAreaOption = None,
    class_names: Annotated[
        list[str] | None,
        typer.Option(
            "--class",
            metavar="NAME",
            help="Measure only this class. Can be repeated.  [default: all but the background]",
        ),
    ] = None,
    per_slice: Annotated[bool, typer.Option("--per-slice", help="Measure a z-stack's slices as 2D images.")] = False,
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="The image directory, if it has moved.")] = None,
    **options: Any,
) -> None:
    """Write a row for each object: its size, position, shape and mean intensities."""
    table = segsprout.measure(
        output_directory,
        to,
        split_touching=split_touching,
        min_area=min_area,
        class_names=class_names,
        per_slice=per_slice,
        images=images,
        **options,
    )
    for class_name, count in Counter(table["class"]).most_common(_MAX_LISTED_CLASSES):
        print(f"{escape_control_characters(class_name)}: {count:,}")
    units = f", with lengths in {' and '.join(sorted(set(table['unit'])))}" if len(table["unit"]) else ""
    print(escape_control_characters(f"Wrote {format_count(len(table['id']), 'object')} to {to}{units}."))
