"""The data of the report's charts of class shares. Their size is bounded, whatever the number of images."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from segsprout.evaluation.class_areas import DatasetAreas, ImageAreas

_HISTOGRAM_BIN_COUNT = 20
_MAX_SHARES_PER_IMAGE = 12


@dataclass(frozen=True)
class ShareDistribution:
    """The distribution of one class's share over the images, including those without it. Shares are in percent.

    Attributes:
        median: The median share.
        minimum: The smallest share.
        maximum: The largest share.
        histogram: The number of images in each of equal bins from 0 to `maximum`.
        image_count: The number of images in which the class occurs.
        object_count: The sum over the images.
        total_area: The sum over the images, or None if they have no common unit.
    """

    median: float
    minimum: float
    maximum: float
    histogram: list[int]
    image_count: int
    object_count: int
    total_area: float | None


def compute_share_distributions(areas: DatasetAreas, class_ids: Collection[int]) -> dict[int, ShareDistribution]:
    """Return the distribution of each of `class_ids` that occurs in a mask."""
    distributions = {}
    for class_id in areas.classes.keys() & class_ids:
        totals = areas.classes[class_id]
        shares = np.pad(100 * totals.fractions, (0, areas.measured_count - len(totals.fractions)))
        distributions[class_id] = ShareDistribution(
            median=float(np.median(shares)),
            minimum=float(shares.min()),
            maximum=float(shares.max()),
            histogram=np.histogram(shares, _HISTOGRAM_BIN_COUNT, (0, shares.max()))[0].tolist(),
            image_count=len(totals.fractions),
            object_count=totals.object_count,
            total_area=totals.total_area,
        )
    return distributions


def list_largest_shares(image: ImageAreas) -> list[tuple[int, float]]:
    """Return the (class id, share in percent) of an image's largest classes, by decreasing share."""
    fractions = sorted(image.get_fractions().items(), key=lambda item: -item[1])
    return [(class_id, 100 * fraction) for class_id, fraction in fractions[:_MAX_SHARES_PER_IMAGE]]


def sample_image_names(areas: DatasetAreas, count: int) -> list[str]:
    """Return all image names in order, or `count` evenly spaced ones if there are more."""
    names = list(areas.images)
    return [names[index] for index in np.linspace(0, len(names) - 1, min(count, len(names))).round().astype(int)]
