"""The distance between the fingerprints of images."""

import numpy as np

from segsprout.evaluation.near_duplicates import compute_distances, compute_fingerprint
from segsprout.imaging.sources import ArrayImage


def test_distance_is_the_smallest_over_the_eight_symmetries():
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), np.uint8).repeat(8, axis=1).repeat(8, axis=2)
    fingerprints = np.array([compute_fingerprint(ArrayImage("", pixels)) for pixels in images])
    layouts, histograms = np.hsplit(fingerprints.astype(float), [432])
    grids = layouts[:5].reshape(5, 12, 12, 3)
    variants = [np.rot90(grid, turns, axes=(1, 2)) for grid in (grids, grids[:, ::-1]) for turns in range(4)]
    similarities = np.max([variant.reshape(5, -1) @ layouts[5:].T for variant in variants], axis=0)
    expected = np.sqrt((1 - similarities) * (1.025 - histograms[:5] @ histograms[5:].T))
    np.testing.assert_allclose(compute_distances(fingerprints[:5], fingerprints[5:]), expected, atol=1e-5)
