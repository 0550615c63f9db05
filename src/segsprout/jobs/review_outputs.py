"""A run's evaluation outputs: `review.csv`, `disputed.csv`, `report.html`, and their part of `summary.json`."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.classes import ClassTable
from segsprout.core.executor import Executor
from segsprout.evaluation.class_areas import DatasetAreas
from segsprout.evaluation.html_report import MAX_TABLE_ROWS, GalleryCard, ReportContents, write_report
from segsprout.evaluation.label_errors import LabelIssue, rank_label_issues, select_outliers
from segsprout.evaluation.prediction_statistics import PredictionAggregator
from segsprout.evaluation.review_ranking import RankedImage
from segsprout.evaluation.summary import build_evaluation_summary
from segsprout.formats import read_mask, write_csv
from segsprout.jobs.summary import ImageResult, RunResults, get_class_names
from segsprout.storage.output_directory import LABEL_ISSUES_FILE, REPORT_FILE, REVIEW_FILE

_UNCERTAIN_GALLERY_SIZE = 36
_GALLERY_SIZE = 12
"""The number of images in each of the other galleries."""
_REVIEW_COLUMNS = ("image", "doubt", "unsure", "novelty")
_LABEL_ISSUE_COLUMNS = ("image", "dispute", "drawn", "predicted", "share")


@dataclass(frozen=True, slots=True)
class _TagChange:
    """How one image's predicted tags differ from its annotated tags, as class ids."""

    image_name: str
    kept: frozenset[int]
    dropped: frozenset[int]
    added: frozenset[int]


def write_review_outputs(
    results: RunResults, summary: Mapping[str, Any], areas: DatasetAreas, class_colors: Array, executor: Executor
) -> dict[str, Any]:
    """Write the review ranking, the likely label errors and the report. Returns `summary` with the evaluation added.

    `class_colors` is (class_count, 3) uint8 RGB.
    """
    validation_results = results.validation_results or []
    aggregator = PredictionAggregator(validation_results)
    tag_changes = []
    for result in results.iter_image_results():
        if results.labels.get_annotations(result.name).mask is None:
            aggregator.add_image(result.name, result.statistics)
        tag_change = _find_tag_change(result, results)
        if tag_change is not None:
            tag_changes.append(tag_change)

    ranking = aggregator.rank_images()
    write_csv(results.output_path / REVIEW_FILE, _REVIEW_COLUMNS, map(_make_review_row, ranking))

    label_issues = rank_label_issues(validation_results)
    issue_rows = [_make_label_issue_row(issue, results.classes) for issue in label_issues]
    write_csv(results.output_path / LABEL_ISSUES_FILE, _LABEL_ISSUE_COLUMNS, [list(row.values()) for row in issue_rows])
    outlier_issues = select_outliers(label_issues)

    evaluation = build_evaluation_summary(
        results.validation_results,
        results.labels,
        aggregator.compute_statistics(),
        areas,
        results.assisted_names,
        results.are_areas_validated,
    )
    summary = {**summary, **evaluation}
    summary["review"] |= {
        "disputed_labels": issue_rows[: len(outlier_issues)],
        "images_unlike_the_labelled": sum(image.is_out_of_distribution for image in ranking),
        "images_with_disputed_tags": len(tag_changes),
    }
    contents = _build_report_contents(results, ranking, outlier_issues, tag_changes)
    write_report(results.output_path / REPORT_FILE, summary, contents, areas, class_colors, executor)
    return summary


def _find_tag_change(result: ImageResult, results: RunResults) -> _TagChange | None:
    """Compare an image's predicted and annotated tags. Returns None if they agree or the image is not tagged."""
    annotations = results.labels.get_annotations(result.name)
    if annotations.tags is None:
        return None
    dropped, added = result.compute_tag_changes(annotations.tags, results.classes)
    if added:
        # A class that the user annotated with pixels or a box, but did not tag, was not added by the model.
        added -= annotations.get_all_class_ids()
    if not dropped and not added:
        return None
    return _TagChange(result.name, kept=annotations.tags & result.tags, dropped=dropped, added=added)


def _make_review_row(image: RankedImage) -> list[Any]:
    return [image.name, round(image.review_score, 5), image.uncertainty.pixel_uncertainty, image.uncertainty.novelty]


def _make_label_issue_row(issue: LabelIssue, classes: ClassTable) -> dict[str, Any]:
    """Return a label issue by column name, for `disputed.csv` and the summary."""
    values = (
        issue.name,
        round(issue.score, 4),
        _get_class_name(issue.annotated_class_id, classes),
        _get_class_name(issue.predicted_class_id, classes),
        round(issue.pixel_fraction, 4),
    )
    return dict(zip(_LABEL_ISSUE_COLUMNS, values, strict=True))


def _get_class_name(class_id: int | None, classes: ClassTable) -> str:
    return "" if class_id is None else classes.names[class_id]


def _build_report_contents(
    results: RunResults,
    ranking: Sequence[RankedImage],
    label_issues: Sequence[LabelIssue],
    tag_changes: Sequence[_TagChange],
) -> ReportContents:
    """Select the images of the report's galleries and the rows of its tag table."""
    classes = results.classes
    images = {image.name: image for image in results.images}

    def make_card(image_name: str, score_text: str = "", remark: str = "") -> GalleryCard:
        load_mask = partial(read_mask, results.get_mask_file(image_name))
        return GalleryCard(images[image_name], load_mask, score_text, remark)

    def make_ranking_card(rank: int) -> GalleryCard:
        image = ranking[rank]
        remark = "Unlike the labelled images." if image.is_out_of_distribution else ""
        return make_card(image.name, f"#{rank + 1:,} · uncertainty {image.review_score:.2f}", remark)

    uncertain_count = min(len(ranking), _UNCERTAIN_GALLERY_SIZE)
    shown_issues = [issue for issue in label_issues if issue.name in images][:_GALLERY_SIZE]
    largest_changes = heapq.nsmallest(
        MAX_TABLE_ROWS, tag_changes, key=lambda change: (-len(change.dropped), -len(change.added), change.image_name)
    )
    galleries = {
        "uncertain": [make_ranking_card(rank) for rank in range(uncertain_count)],
        "sample": [make_ranking_card(rank) for rank in _sample_ranks(uncertain_count, len(ranking))],
        "annotated": [make_card(name, kind) for name, kind in _sample_annotated_images(results)],
        "label_issues": [
            make_card(issue.name, f"disagreement {issue.score:.2f}", _describe_label_issue(issue, classes))
            for issue in shown_issues
        ],
        "tag_changes": [
            make_card(change.image_name, remark=_describe_tag_change(change, classes))
            for change in largest_changes[:_GALLERY_SIZE]
        ],
    }
    tag_rows = []
    for change in largest_changes:
        columns = [get_class_names(class_ids, classes) for class_ids in (change.kept, change.dropped, change.added)]
        tag_rows.append((change.image_name, columns))
    return ReportContents(galleries, tag_rows, np.array([image.review_score for image in ranking]))


def _sample_annotated_images(results: RunResults) -> list[tuple[str, str]]:
    """Return the name and a caption of up to `_GALLERY_SIZE` evenly spaced images with a mask, scribbles or boxes."""
    captions = []
    for image in results.images:
        annotations = results.labels.get_annotations(image.name)
        if annotations.mask is not None:
            captions.append((image.name, "your mask"))
        elif annotations.scribbles is not None or annotations.boxes:
            captions.append((image.name, "from your boxes" if annotations.scribbles is None else "from your scribbles"))
    return [captions[index] for index in _sample_ranks(0, len(captions))]


def _sample_ranks(start: int, stop: int) -> list[int]:
    """Return up to `_GALLERY_SIZE` distinct, evenly spaced ranks in `range(start, stop)`, including the last."""
    ranks = np.linspace(start - 1, stop - 1, _GALLERY_SIZE + 1).astype(int).tolist()
    return sorted({rank for rank in ranks if rank >= start})


def _describe_label_issue(issue: LabelIssue, classes: ClassTable) -> str:
    annotated_name = _get_class_name(issue.annotated_class_id, classes)
    predicted_name = _get_class_name(issue.predicted_class_id, classes)
    return f"{issue.pixel_fraction:.0%} is labelled as {annotated_name}, but predicted as {predicted_name}."


def _describe_tag_change(change: _TagChange, classes: ClassTable) -> str:
    sentences = []
    if change.dropped:
        sentences.append(f"Dropped {', '.join(get_class_names(change.dropped, classes))}.")
    if change.added:
        sentences.append(f"Added {', '.join(get_class_names(change.added, classes))}.")
    return " ".join(sentences)
