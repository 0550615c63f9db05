"""`segsprout run`, `segsprout apply` and `segsprout distill`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import segsprout
from segsprout.cli.options import (
    EXECUTION_FLAGS,
    EXIT_IMAGES_SKIPPED,
    IMAGE_FLAGS,
    LABEL_FLAGS,
    MEASUREMENT_FLAGS,
    METHOD_FLAGS,
    ImagesArgument,
    OutputOption,
    add_flags,
)
from segsprout.core.text import format_count

ThresholdOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=P",
        help="Give a pixel this class if its probability is at least P, and never otherwise. Can be repeated.",
    ),
]


@add_flags(LABEL_FLAGS, METHOD_FLAGS, EXECUTION_FLAGS, IMAGE_FLAGS, MEASUREMENT_FLAGS)
def run(images: ImagesArgument, out: OutputOption, threshold: ThresholdOption = None, **options: Any) -> None:
    """Train on a few labels and write a mask for every image.

    After an interruption, the same command finishes the job. Masks that you edit in DIR are kept and trained on.
    """
    _run_and_report(lambda: segsprout.run(images, out, threshold=_parse_threshold_flags(threshold), **options), out)


@add_flags(EXECUTION_FLAGS, IMAGE_FLAGS, MEASUREMENT_FLAGS)
def apply(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The model directory of an earlier run.")],
    images: ImagesArgument,
    out: OutputOption,
    threshold: ThresholdOption = None,
    **options: Any,
) -> None:
    """Write masks for other images with a trained model."""
    thresholds = _parse_threshold_flags(threshold)
    _run_and_report(lambda: segsprout.apply(model, images, out, threshold=thresholds, **options), out)


@add_flags(EXECUTION_FLAGS, IMAGE_FLAGS, MEASUREMENT_FLAGS)
def distill(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The teacher: the model directory of an earlier run.")],
    images: ImagesArgument,
    out: OutputOption,
    threshold: ThresholdOption = None,
    **options: Any,
) -> None:
    """Train a small, fast student of a model, and write its masks.

    The images need no labels. DIR/model is the student, for apply and for export --format onnx.
    """
    thresholds = _parse_threshold_flags(threshold)
    _run_and_report(lambda: segsprout.distill(model, images, out, threshold=thresholds, **options), out)


def _parse_threshold_flags(texts: list[str] | None) -> dict[str, float]:
    """Convert each CLASS=P to an entry of the `threshold` option. A class name may itself contain "="."""
    thresholds: dict[str, float] = {}
    for text in texts or ():
        try:
            class_name, value_text = text.rsplit("=", 1)
            value = float(value_text)
        except ValueError:
            raise typer.BadParameter(f"Write {text!r} like crack=0.2.", param_hint="--threshold") from None
        if class_name in thresholds:
            raise typer.BadParameter(f"The class {class_name!r} is given twice.", param_hint="--threshold")
        thresholds[class_name] = value
    return thresholds


def _run_and_report(job: Callable[[], dict[str, Any]], out: Path) -> None:
    """Run `job`, print the summary that it returns, and set the exit status."""
    try:
        summary = job()
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command finishes the job.", err=True)
        raise
    from segsprout.evaluation.text_report import format_summary

    for line in format_summary(summary):
        print(line)
    counts = summary["counts"]
    print(f"{format_count(counts['masks'], 'mask')} in {out / 'masks'}. Open {out / 'report.html'} to see them.")
    if counts["skipped"]:
        print(f"Skipped {format_count(counts['skipped'], 'unreadable image')}, listed in {out / 'summary.json'}.")
        raise typer.Exit(EXIT_IMAGES_SKIPPED)
