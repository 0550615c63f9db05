"""The evaluation in summary.json as sentences and tables, for the terminal, the HTML report and the studio."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from segsprout.core.text import escape_control_characters, format_count
from segsprout.evaluation.student_report import build_student_blocks
from segsprout.formats.class_names import format_truncated_list

_TAG_METRIC_TITLES = {"f1": "F1", "precision": "precision", "recall": "recall"}
_MAX_TABLE_CLASSES = 40
_MAX_LISTED_IMAGES = 3

Cell = str | Mapping[str, float]
"""Text, or a percentage with its confidence interval, under the keys `value`, `low` and `high`."""
Table = list[list[Cell]]
Block = str | Table
"""A paragraph or a table."""


def format_summary(summary: Mapping[str, Any]) -> list[str]:
    """Return the evaluation in `summary` as lines for a terminal. A blank line follows each table."""
    lines = []
    for block in build_summary_blocks(summary):
        if isinstance(block, str):
            lines.append(block)
        else:
            lines += [*_format_table(block), ""]
    return lines


def build_summary_blocks(summary: Mapping[str, Any]) -> list[Block]:
    """Return the evaluation in `summary`, the contents of summary.json, as JSON-compatible paragraphs and tables."""
    review = summary["review"]
    blocks: list[Block] = build_student_blocks(summary)
    if review["no_estimate"]:
        blocks.append(f"No estimate of the masks' accuracy. {review['no_estimate']}")
    else:
        blocks.extend(_build_estimate_blocks(summary))
    blocks.extend(_describe_weak_label_accuracy(review))
    if review["no_estimate"] and review["mean_confidence"] is not None:
        blocks.append(
            f"The model's mean confidence is {review['mean_confidence']:.0f}%. That is not its accuracy: a confident "
            "prediction can be wrong."
        )
    blocks.extend(_describe_images_to_review(review))
    return blocks


def describe_validation_set(review: Mapping[str, Any]) -> str:
    """Return a noun phrase for the masks or polygons that the estimate is based on. There must be an estimate."""
    if polygons := review.get("held_out_polygons"):
        return f"{polygons['polygons']:,} held-out polygons"
    image_count = review["held_out_masks"]["images"]
    group_count = review["held_out_masks"]["groups"]
    if group_count < image_count:
        return f"{image_count:,} masks ({group_count:,} groups, with near-duplicate images held out together)"
    return f"{image_count:,} masks"


def find_weakest_class(review: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the row of `review["classes"]` with the lowest estimated IoU. There must be an estimate."""
    estimated_rows: list[Mapping[str, Any]] = [row for row in review["classes"] if row["iou"] is not None]
    return min(estimated_rows, key=lambda row: row["iou"]["value"])


def list_headline_estimates(summary: Mapping[str, Any]) -> list[tuple[str, Mapping[str, float]]]:
    """Return the titles and estimates of mean IoU, the weakest class's IoU, class accuracy and pixel accuracy.

    The list is empty if there is no estimate. Pixel accuracy is last, because it hides the errors of small classes.
    """
    if summary["review"]["no_estimate"]:
        return []

    def get_estimate(key: str) -> Mapping[str, float]:
        low, high = summary["estimate_interval"][key]
        return {"value": summary["estimate"][key], "low": low, "high": high}

    weakest_row = find_weakest_class(summary["review"])
    return [
        ("Mean IoU", get_estimate("mean_iou")),
        (f"Weakest class IoU ({escape_control_characters(weakest_row['name'])})", weakest_row["iou"]),
        ("Class accuracy", get_estimate("class_accuracy")),
        ("Pixel accuracy", get_estimate("pixel_accuracy")),
    ]


def list_estimate_caveats(summary: Mapping[str, Any]) -> list[str]:
    """Return sentences about what the accuracy estimate does not cover. There are none without an estimate."""
    review = summary["review"]
    if review["no_estimate"]:
        return []
    caveats = []
    unit = _get_validation_unit(review)
    if unit == "polygons":
        caveats.append(
            "These figures are for the pixels inside the polygons. The whole map is less accurate if the polygons "
            "avoid boundaries and mixed cover, or if a class of the scene has none."
        )
    if review["assisted_masks"]:
        assisted_masks = format_count(len(review["assisted_masks"]), "mask")
        caveats.append(
            f"The estimate rests only on masks that were drawn without a prediction. It leaves out {assisted_masks} "
            "that began as predictions: such masks are trained on, but are no ground truth."
        )
    if review["mean_confidence"] is None and unit == "masks":
        caveats.append("Every image has a mask that you supplied, so these estimates apply to additional images.")
    excluded_names = [escape_control_characters(row["name"]) for row in review["classes"] if row["iou"] is None]
    if excluded_names:
        class_count = len(review["classes"])
        worst_case_iou = summary["estimate"]["mean_iou"] * (1 - len(excluded_names) / class_count)
        caveats.append(
            f"Class accuracy and mean IoU exclude {len(excluded_names):,} of the {class_count:,} classes, which occur "
            f"in too few {unit}: {format_truncated_list(excluded_names)}. Rare classes tend to score worst; if they "
            f"scored 0, mean IoU would be {worst_case_iou:.0f}%. A class that is in no mask would lower it further."
        )
    return caveats


def select_largest_classes(class_rows: Sequence[Mapping[str, Any]], count: int) -> list[Mapping[str, Any]]:
    """Return the `count` rows of `review["classes"]` with the largest area, in order of class id."""
    largest_rows = sorted(class_rows, key=lambda row: -row["share"])[:count]
    return sorted(largest_rows, key=lambda row: row["id"])


def _build_estimate_blocks(summary: Mapping[str, Any]) -> list[Block]:
    """Return a heading, the table of overall metrics, the caveats and the table of class metrics."""
    review = summary["review"]
    heading = (
        f"Expected accuracy, from cross-validation on {describe_validation_set(review)}, "
        f"with {review['interval_level']}% confidence intervals:"
    )
    overall_table: Table = [[title, estimate] for title, estimate in list_headline_estimates(summary)]
    blocks: list[Block] = [heading, overall_table, *list_estimate_caveats(summary)]
    blocks.append(_build_class_table(review["classes"], _get_validation_unit(review)))
    if _has_area_bias(review["classes"]):
        blocks.append("Area bias is how much larger a class's predicted area was than its area in the held-out masks.")
    omitted_count = len(review["classes"]) - _MAX_TABLE_CLASSES
    if omitted_count > 0:
        blocks.append(f"The metrics of the smaller classes, {omitted_count:,} more, are in summary.json.")
    return blocks


def _get_validation_unit(review: Mapping[str, Any]) -> str:
    # The summary of an earlier release lacks the key.
    return "polygons" if review.get("held_out_polygons") else "masks"


def _build_class_table(class_rows: Sequence[Mapping[str, Any]], unit: str) -> Table:
    table: Table = [["Class", "IoU", "Accuracy"]]
    if _has_area_bias(class_rows):
        table[0].append("Area bias")
    for row in select_largest_classes(class_rows, _MAX_TABLE_CLASSES):
        name = escape_control_characters(row["name"])
        if row["iou"] is None:
            table.append([name, f"too few {unit}"])
            continue
        table.append([name, row["iou"], row["accuracy"]])
        if bias := row.get("area_bias"):
            table[-1].append(f"{bias['value']:+6.1f}% ({bias['low']:+.0f} to {bias['high']:+.0f})")
    return table


def _has_area_bias(class_rows: Sequence[Mapping[str, Any]]) -> bool:
    # The summary of an earlier release lacks the key.
    return any(row.get("area_bias") for row in class_rows)


def _describe_weak_label_accuracy(review: Mapping[str, Any]) -> list[str]:
    """Return one sentence for the held-out scribbles and one for the held-out tags, where there are any."""
    sentences = []
    scribbles = review["held_out_strokes"]
    if scribbles:
        accuracy = _format_estimate(scribbles["pixel_accuracy"])
        sentences.append(f"Accuracy on the scribbles of {scribbles['images']:,} held-out images: {accuracy}.")
    tags = review["held_out_tags"]
    if tags:
        metrics = ", ".join(f"{title} {_format_estimate(tags[key])}" for key, title in _TAG_METRIC_TITLES.items())
        sentences.append(f"Tag accuracy on {tags['images']:,} held-out images: {metrics}.")
    return sentences


def _describe_images_to_review(review: Mapping[str, Any]) -> list[str]:
    """Return sentences about out-of-distribution images, likely label errors and likely tag errors."""
    sentences = []
    outlier_count = review["images_unlike_the_labelled"]
    if outlier_count:
        sentences.append(
            f"Images unlike any labelled image: {outlier_count:,}. Cross-validation does not cover them; see the top "
            "of review.csv."
        )
    label_issues = review["disputed_labels"]
    if label_issues:
        names = ", ".join(escape_control_characters(row["image"]) for row in label_issues[:_MAX_LISTED_IMAGES])
        if len(label_issues) > _MAX_LISTED_IMAGES:
            names += " and more"
        sentences.append(f"Possible label errors: the model disagrees with the labels of {names}. See disputed.csv.")
    tag_issue_count = review["images_with_disputed_tags"]
    if tag_issue_count:
        sentences.append(
            f"Possible tag errors: the model disagrees with the tags of {tag_issue_count:,} of the images. "
            "See tags.csv."
        )
    return sentences


def _format_table(table: Table) -> list[str]:
    """Return indented lines with left-aligned columns. Rows may have different lengths."""
    rows = [[_format_cell(cell) for cell in row] for row in table]
    column_widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = []
    for row in rows:
        padded_cells = [text.ljust(width) for text, width in zip(row, column_widths, strict=False)]
        lines.append(f"  {'  '.join(padded_cells)}".rstrip())
    return lines


def _format_cell(cell: Cell) -> str:
    return cell if isinstance(cell, str) else _format_estimate(cell, value_width=len("100.0"))


def _format_estimate(estimate: Mapping[str, float], value_width: int = 1) -> str:
    """Format as "91.2% (88 to 94)", with the value right-aligned in `value_width` characters."""
    return f"{estimate['value']:{value_width}.1f}% ({estimate['low']:.0f} to {estimate['high']:.0f})"
