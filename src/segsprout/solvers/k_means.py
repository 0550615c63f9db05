"""k-means clustering by Lloyd's algorithm, with Euclidean or cosine distance.

scikit-learn's `KMeans` takes longer to import than these fits take to run. OpenCV's and SciPy's are slower on textons.
"""

import numpy as np

from segsprout.core.arrays import Array, l2_normalize

_BLOCK_ROWS = 2048
"""The number of points whose scores `find_nearest_centers` holds at once."""


def fit_k_means(points: Array, cluster_count: int, iteration_count: int, random_state: int = 0) -> Array:
    """Cluster (N, D) `points`, starting from randomly chosen ones. Returns (cluster_count, D) centers.

    Duplicate points, as from flat images, can give duplicate centers, which are harmless because ties go to the first.
    """
    rng = np.random.default_rng(random_state)
    initial_indices = rng.choice(len(points), cluster_count, replace=len(points) < cluster_count)
    return refine_centers(points, points[initial_indices], iteration_count)


def refine_centers(points: Array, initial_centers: Array, iteration_count: int, *, spherical: bool = False) -> Array:
    """Run Lloyd's algorithm on (N, D) `points` from (K, D) `initial_centers`, and return the (K, D) centers.

    An empty cluster keeps its previous center. With `spherical`, the centers are L2-normalized after each update, which
    clusters L2-normalized points by cosine similarity.
    """
    centers = initial_centers.copy()
    cluster_count = len(centers)
    columns = np.ascontiguousarray(points.T, np.float64)
    for _ in range(iteration_count):
        assignments = find_nearest_centers(points, centers)
        cluster_sizes = np.bincount(assignments, minlength=cluster_count)
        sums = np.column_stack([np.bincount(assignments, column, minlength=cluster_count) for column in columns])
        is_nonempty = cluster_sizes > 0
        means = sums[is_nonempty] / cluster_sizes[is_nonempty, None]
        centers[is_nonempty] = l2_normalize(means) if spherical else means
    return centers


def find_nearest_centers(points: Array, centers: Array) -> Array:
    """Return, for each of (N, D) `points`, the index of the nearest of (K, D) `centers` by Euclidean distance."""
    nearest = np.empty(len(points), np.intp)
    # Minimizing |p - c|^2 over c is the same as maximizing p.c - |c|^2 / 2.
    half_squared_norms = 0.5 * (centers**2).sum(axis=1)
    for start in range(0, len(points), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        scores = points[block] @ centers.T
        scores -= half_squared_norms
        scores.argmax(axis=1, out=nearest[block])
    return nearest
