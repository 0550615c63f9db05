"""`segsprout score`."""

import csv
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import segsprout
from segsprout.cli.options import READING_FLAGS, add_flags
from segsprout.core.text import escape_control_characters, format_count

if TYPE_CHECKING:
    from segsprout.jobs.score import ScoreReport

_CLASS_METRIC_TITLES = {"iou": "IoU", "dice": "Dice", "precision": "Precision", "recall": "Recall"}
_OVERALL_METRICS = ("pixel_accuracy", "class_accuracy", "mean_iou", "mean_dice")


@add_flags(READING_FLAGS)
def score(
    predicted: Annotated[
        Path, typer.Argument(metavar="PREDICTED", help="An output directory, a directory of masks, or a TIFF export.")
    ],
    truth: Annotated[
        Path, typer.Argument(metavar="TRUTH", help="Ground-truth masks, in any format that --masks takes.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    per_image: Annotated[
        bool, typer.Option("--per-image", help="Print a CSV row for each image instead, or add them to the JSON.")
    ] = False,
    **options: Any,
) -> None:
    """Compare masks with the ground truth: accuracy, IoU, Dice, precision and recall."""
    display = options.pop("display")
    report = segsprout.score(predicted, truth, per_image=per_image, **options)
    for note in report.notes:
        display.say(note)
    for warning in report.warnings:
        display.warn(warning)
    if as_json:
        print(json.dumps(asdict(report), indent=1))
    elif per_image:
        _print_image_rows(report)
    else:
        _print_class_table(report)


def _print_class_table(report: "ScoreReport") -> None:
    names = [escape_control_characters(name) for name in report.classes]
    name_width = max(len("Class"), *map(len, names))
    print(f"{'Class':{name_width}}", *(f"{title:>9}" for title in _CLASS_METRIC_TITLES.values()))
    for name, metrics in zip(names, report.classes.values(), strict=True):
        print(f"{name:{name_width}}", *(f"{metrics[key]:8.1f}%" for key in _CLASS_METRIC_TITLES))
    print(
        f"\n{format_count(report.images, 'image')}: pixel accuracy {report.pixel_accuracy:.1f}%, "
        f"class accuracy {report.class_accuracy:.1f}%, mean IoU {report.mean_iou:.1f}%, "
        f"mean Dice {report.mean_dice:.1f}%"
    )


def _print_image_rows(report: "ScoreReport") -> None:
    """Print CSV in which the cells of a class are empty if it is in neither mask of the image."""
    from segsprout.formats.tables.csv_io import escape_cell

    names = dict.fromkeys([*report.classes, *(name for row in report.per_image for name in row.classes)])
    class_columns = [(name, key) for name in names for key in _CLASS_METRIC_TITLES]
    writer = csv.writer(sys.stdout, lineterminator="\n")

    def print_row(*cells: object) -> None:
        printable_cells = (escape_control_characters(cell) if isinstance(cell, str) else cell for cell in cells)
        writer.writerow(map(escape_cell, printable_cells))

    print_row("image", "slice", *_OVERALL_METRICS, *(f"{key}_{name}" for name, key in class_columns))
    for row in report.per_image:
        overall_values = (round(getattr(row, key), 2) for key in _OVERALL_METRICS)
        class_values = (
            round(row.classes[name][key], 2) if name in row.classes else None for name, key in class_columns
        )
        print_row(row.image, row.slice, *overall_values, *class_values)
