"""Confidence intervals for proportions, by a block jackknife in log-odds.

A handful of images can agree by chance, so the jackknife variance is pooled with a prior variance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from segsprout.core.arrays import Array

CONFIDENCE_LEVEL = 90
"""Of the two-sided intervals, in percent."""
_UPPER_TAIL_PROBABILITY = (100 + CONFIDENCE_LEVEL) / 200
_NORMAL_QUANTILE = 1.645
"""The standard normal distribution's quantile at `_UPPER_TAIL_PROBABILITY`."""
_MAX_BLOCK_COUNT = 40
_PRIOR_DEGREES_OF_FREEDOM = 3


@dataclass(frozen=True)
class IntervalEstimate:
    """A point estimate and its confidence interval, in percent."""

    value: float
    low: float
    high: float

    def to_json(self) -> dict[str, float]:
        """Return the fields under their stored keys."""
        return {"value": self.value, "low": self.low, "high": self.high}


@dataclass(frozen=True)
class ErrorPrior:
    """The assumed errors of one metric.

    Attributes:
        image_std: The standard deviation between images, in log-odds.
        systematic_std: The standard deviation, in log-odds, of the error that no number of images removes.
        smoothing: Added to the numerator and the denominator of the odds, so that 0% and 100% get an interval too.
    """

    image_std: float
    systematic_std: float
    smoothing: float


def compute_t_quantile(degrees_of_freedom: Array | int) -> Array:
    """Return the factor from a standard error to the half width of an interval at `CONFIDENCE_LEVEL`."""
    # Importing SciPy is slow, and only a job that trains needs it.
    from scipy.special import stdtrit

    return np.asarray(stdtrit(degrees_of_freedom, _UPPER_TAIL_PROBABILITY))


def assign_jackknife_blocks(group_ids: Sequence[int]) -> Array:
    """Return the (N,) block index of each of N samples. The samples of one group share a block."""
    _, group_indices = np.unique(group_ids, return_inverse=True)
    return np.asarray(group_indices % _MAX_BLOCK_COUNT)


def compute_jackknife_intervals(
    compute_metrics: Callable[[Array], Array],
    block_counts: Array,
    group_counts: Sequence[int],
    priors: Sequence[ErrorPrior],
    variance_inflation: float = 1,
) -> list[IntervalEstimate]:
    """Estimate M metrics with their confidence intervals, leaving out one block at a time.

    Args:
        compute_metrics: Maps a sum of rows of `block_counts` to (M,) proportions, with NaN where one is undefined.
        block_counts: (B, ...) additive counts of B blocks.
        group_counts: For each metric, the number of independent groups of images that it is based on.
        priors: For each metric, the assumed errors.
        variance_inflation: A factor on the sampling variance.
    """
    image_std = np.array([prior.image_std for prior in priors])
    systematic_std = np.array([prior.systematic_std for prior in priors])
    smoothing = np.array([prior.smoothing for prior in priors])
    sample_sizes = np.array(group_counts)

    def to_log_odds(proportions: Array) -> Array:
        return np.asarray(np.log((proportions + smoothing) / (1 - proportions + smoothing)))

    def from_log_odds(log_odds: Array) -> Array:
        return np.asarray((1 + 2 * smoothing) / (1 + np.exp(-log_odds)) - smoothing)

    block_count = len(block_counts)
    values = compute_metrics(block_counts.sum(axis=0))
    replicates = np.array(
        [compute_metrics(np.delete(block_counts, index, axis=0).sum(axis=0)) for index in range(block_count)]
    )
    replicates = np.where(np.isnan(replicates), values, replicates)
    jackknife_variance = (block_count - 1) * to_log_odds(replicates).var(axis=0)

    degrees_of_freedom = _PRIOR_DEGREES_OF_FREEDOM + sample_sizes - 1
    weighted_prior_variance = _PRIOR_DEGREES_OF_FREEDOM * image_std**2 / sample_sizes
    pooled_variance = (weighted_prior_variance + (sample_sizes - 1) * jackknife_variance) / degrees_of_freedom
    t_quantile = compute_t_quantile(degrees_of_freedom)
    half_width = np.sqrt(
        t_quantile**2 * pooled_variance * variance_inflation + (_NORMAL_QUANTILE * systematic_std) ** 2
    )

    center = to_log_odds(values)
    proportions = np.column_stack([values, from_log_odds(center - half_width), from_log_odds(center + half_width)])
    percentages = (100 * proportions.clip(0, 1)).round(2)
    return [IntervalEstimate(value, low, high) for value, low, high in percentages.tolist()]


def widen_to_wilson_interval(estimate: IntervalEstimate, sample_size: int) -> IntervalEstimate:
    """Widen an interval so that it equals Wilson's score interval at 0% and 100%, with linear interpolation between.

    If all images are right, or all wrong, the jackknife variance is 0 and its interval is too narrow.
    """
    wilson_width = _NORMAL_QUANTILE**2 / (sample_size + _NORMAL_QUANTILE**2)
    low = round(estimate.value - wilson_width * estimate.value, 2)
    high = round(estimate.value + wilson_width * (100 - estimate.value), 2)
    return IntervalEstimate(estimate.value, min(estimate.low, low), max(estimate.high, high))
