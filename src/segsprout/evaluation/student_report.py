"""The `student` object of summary.json as sentences and a table."""

from collections.abc import Mapping
from typing import Any

from segsprout.core.text import escape_control_characters, format_count
from segsprout.formats.class_names import format_truncated_list


def build_student_blocks(summary: Mapping[str, Any]) -> list[Any]:
    """Return blocks like those of `text_report.build_summary_blocks`. There are none unless a student was trained."""
    student = summary.get("student")
    if not student:
        return []
    agreement = student["agreement"]
    held_out = format_count(agreement["images"], "held-out image")
    if student["role"] == "rejected":
        reason = f"it would lose about {agreement['expected_iou_loss']:.0f} points of mean IoU on {held_out}"
        if agreement["unverified_classes"]:
            names = escape_control_characters(format_truncated_list(agreement["unverified_classes"]))
            reason = f"{held_out} could not show whether it finds the rare classes ({names})"
        return [f"A faster student was trained, but {reason}, so the teacher predicts every mask."]
    table = [["Class", "IoU with the teacher", "Share of pixels"]]
    for row in agreement["classes"]:
        iou_text = "not seen" if row["iou"] is None else f"{row['iou']:.1f}"
        table.append([escape_control_characters(row["name"]), iou_text, f"{row['percent_of_pixels']:.2f}%"])
    blocks = [
        f"The student learned from {format_count(student['training_images'], 'image')}. On {held_out}, its agreement "
        f"with the teacher is {agreement['mean_iou']:.1f} mean IoU and {agreement['pixel_accuracy']:.1f}% of the "
        "pixels. Agreement is not accuracy: the teacher's errors count as correct.",
        table,
    ]
    if student["role"] == "cascade":
        blocks.append("The student predicted the masks, except for labelled, unusual and uncertain images.")
    return blocks
