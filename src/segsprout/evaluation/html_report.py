"""report.html: a self-contained page with embedded thumbnails, whose size does not grow with the dataset."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from segsprout.core.arrays import Array, Mask
from segsprout.core.atomic_write import atomic_write
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.evaluation.area_charts import compute_share_distributions, list_largest_shares, sample_image_names
from segsprout.evaluation.class_areas import DatasetAreas
from segsprout.evaluation.overlays import Overlay, render_overlay
from segsprout.evaluation.student_report import build_student_blocks
from segsprout.evaluation.text_report import (
    describe_validation_set,
    list_estimate_caveats,
    list_headline_estimates,
    select_largest_classes,
)
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import count_pixels, select_decode_executor

MAX_TABLE_ROWS = 200
_MAX_GALLERY_PIXELS = 300_000_000
"""The limit on the pixels that are decoded for one gallery. Its first image is always included."""
_HISTOGRAM_BIN_COUNT = 24
_MIN_CARD_ASPECT_RATIO = 0.7
_MAX_CARD_ASPECT_RATIO = 2


@dataclass(frozen=True)
class GalleryCard:
    """One image of a gallery. `score_text` is displayed beside the image name, and `remark` below it."""

    image: ImageSource
    load_mask: Callable[[], Mask]
    score_text: str = ""
    remark: str = ""


@dataclass(frozen=True)
class ReportContents:
    """The data of the report that is not in summary.json.

    Attributes:
        galleries: The cards of each gallery, under these keys: `uncertain` (the highest review scores), `sample`
            (evenly spaced over the rest of the ranking), `annotated` (images with a mask, scribbles or boxes),
            `label_issues` and `tag_changes`.
        tag_changes: Rows of an image name and three lists of class names: its kept, dropped and added tags.
        review_scores: (N,) review score of every image with a predicted mask.
    """

    galleries: Mapping[str, Sequence[GalleryCard]]
    tag_changes: Sequence[tuple[str, Sequence[Sequence[str]]]]
    review_scores: Array


_RenderedGalleries = dict[str, list[tuple[GalleryCard, Overlay]]]


def write_report(
    path: Path,
    summary: Mapping[str, Any],
    contents: ReportContents,
    areas: DatasetAreas,
    class_colors: Array,
    executor: Executor,
) -> None:
    """Render the report and write it atomically to `path`.

    `summary` is the content of summary.json, and `class_colors` is (class_count, 3) uint8 RGB.
    """
    review = summary["review"]
    classes = select_largest_classes(review["classes"], MAX_TABLE_ROWS)
    galleries = _render_galleries(contents.galleries, class_colors, executor)
    # The histogram's range ends at the highest score, rounded up to a multiple of 0.1.
    histogram_limit = max(float(np.ceil(10 * contents.review_scores.max(initial=0)) / 10), 0.1)
    histogram, _ = np.histogram(contents.review_scores, _HISTOGRAM_BIN_COUNT, (0, histogram_limit))
    html = _load_template().render(
        summary=summary,
        review=review,
        headline_estimates=list_headline_estimates(summary),
        validation_set=describe_validation_set(review) if not review["no_estimate"] else None,
        student_blocks=build_student_blocks(summary),
        caveats=list_estimate_caveats(summary),
        classes=classes,
        class_colors=[f"#{color.tobytes().hex()}" for color in class_colors],
        areas=areas,
        share_distributions=compute_share_distributions(areas, {row["id"] for row in classes}),
        sampled_image_names=sample_image_names(areas, MAX_TABLE_ROWS),
        list_shares=lambda image_name: list_largest_shares(areas.images[image_name]),
        galleries=galleries,
        card_aspect_ratio=_compute_card_aspect_ratio(galleries),
        tag_changes=contents.tag_changes,
        predicted_count=len(contents.review_scores),
        histogram=histogram.tolist(),
        histogram_limit=histogram_limit,
        max_table_rows=MAX_TABLE_ROWS,
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["format_integer"] = "{:,}".format
    environment.filters["format_share"] = _format_share
    environment.filters["format_area"] = _format_area
    environment.filters["abbreviate_home_directory"] = _abbreviate_home_directory
    return environment.get_template("report.html")


def _format_share(percentage: float) -> str:
    """Format a percentage with one decimal, or with two significant digits if it is below 1."""
    if percentage >= 1:
        return f"{percentage:.1f}%"
    return f"{np.format_float_positional(percentage, precision=2, fractional=False, trim='-')}%"


def _format_area(area: float, area_unit: str) -> str:
    """Format an area with at least four significant digits, and its unit as in "µm²"."""
    number = f"{area:,.0f}" if area >= 1000 else f"{area:.4g}"
    return f"{number} {area_unit.replace('um', 'µm').replace('^2', '²')}"


def _abbreviate_home_directory(text: str) -> str:
    """Replace the home directory with "~", because it contains the user name, and the report may be shared."""
    try:
        return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")
    except RuntimeError:  # The user has no home directory, as with an arbitrary user id in a container.
        return text


def _render_galleries(
    galleries: Mapping[str, Sequence[GalleryCard]], class_colors: Array, executor: Executor
) -> _RenderedGalleries:
    """Render the cards that fit in each gallery's pixel limit. Cards whose files cannot be read are omitted."""
    gallery_names = []
    cards = []
    for gallery_name, gallery_cards in galleries.items():
        for card in _truncate_to_pixel_limit(gallery_cards):
            gallery_names.append(gallery_name)
            cards.append(card)
    executor = select_decode_executor(executor, [card.image for card in cards])
    overlays = executor.map(partial(_render_card, class_colors), cards, "Writing the report")
    rendered: _RenderedGalleries = {gallery_name: [] for gallery_name in galleries}
    for gallery_name, card, overlay in zip(gallery_names, cards, overlays, strict=True):
        if overlay is not None:
            rendered[gallery_name].append((card, overlay))
    return rendered


def _truncate_to_pixel_limit(cards: Sequence[GalleryCard]) -> Sequence[GalleryCard]:
    cumulative_pixels = np.cumsum([count_pixels(card.image.shape) for card in cards])
    card_count = int(np.count_nonzero(cumulative_pixels <= _MAX_GALLERY_PIXELS))
    return cards[: max(card_count, 1)]


def _render_card(class_colors: Array, card: GalleryCard) -> Overlay | None:
    try:
        return render_overlay(card.image, card.load_mask(), class_colors)
    except (SegsproutError, OSError):
        # A file that was deleted or changed after its mask was predicted must not fail the finished run.
        return None


def _compute_card_aspect_ratio(galleries: _RenderedGalleries) -> float:
    """Return the width-to-height ratio that all cards share: the median over the images, within bounds."""
    shapes = [overlay.shape for gallery in galleries.values() for _, overlay in gallery]
    if not shapes:
        return 1.0
    median_ratio = np.median([width / height for height, width in shapes])
    return round(float(np.clip(median_ratio, _MIN_CARD_ASPECT_RATIO, _MAX_CARD_ASPECT_RATIO)), 3)
