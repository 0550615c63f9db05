"""The length of an object's skeleton (center line), in two or three dimensions, for pixels of any aspect ratio.

The skeleton comes from scikit-image's thinning. Three corrections make its length that of the shape: spurs that only
reflect a rough outline are pruned, each branch is measured in chords instead of pixel steps, which overestimate a
slope by up to 8%, and each end is extended to the outline, from which thinning retracts by half the width.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from skimage.morphology import skeletonize

from segsprout.core.arrays import Array

MAX_SKELETON_PIXELS = 1 << 24
"""A larger bounding box has to be downsampled first. It bounds the memory of the skeleton's graph."""
_MAX_THINNING_PASSES = 16
"""The work of thinning is limited to this many passes over the pixels, by downsampling a thick object."""
_CHORD_STEPS = 6
"""The number of skeleton pixels that a chord spans."""
_MAX_SPUR_RADII = 2.0
"""An end branch is a spur if it is shorter than this many times the radius of the object at its junction."""
_END_RADII = 1.5
"""Within this many radii of its end, a skeleton turns toward a corner of the outline, so its direction is not used."""
_RAY_STEP = 0.25
_MAX_DENSE_PAIR_COUNT = 50_000
"""Up to this many pairs of points, computing all distances is faster than building a k-d tree."""


def measure_skeleton_length(bitmap: Array, spacing: Sequence[float]) -> float:
    """Return the total length of the branches of one connected object.

    An object that is too compact to have a skeleton, such as a disc, gets its extent along its principal axis.

    Args:
        bitmap: (H, W) or (D, H, W) bool.
        spacing: The size of a pixel along each axis. The result is in its unit.
    """
    padded = pad_bitmap(bitmap)
    is_outline = _find_outline(padded)
    pass_count = bitmap.ndim * np.count_nonzero(bitmap) / np.count_nonzero(is_outline)
    factor = int((pass_count / _MAX_THINNING_PASSES) ** (1 / (bitmap.ndim + 1)))
    if factor > 1:
        return measure_skeleton_length(downsample_bitmap(bitmap, factor), [factor * size for size in spacing])

    sizes = np.array(spacing, np.float64)
    points = _list_points(skeletonize(padded))
    radii = _compute_nearest_distances(points * sizes, _list_points(is_outline) * sizes)
    branches = _trace_pruned_branches(points, padded.strides, sizes, radii)
    if _measure_branches(points, branches, sizes).sum() <= _MAX_SPUR_RADII * radii.max(initial=0):
        return _measure_principal_extent(bitmap, sizes)

    end_counts = _count_branch_ends(branches)
    length = 0.0
    for branch in branches:
        for end in (branch[0], branch[-1]):
            if end_counts[end] == 1:
                start, extension = _extend_start(points[branch], radii[branch], padded, sizes)
                del branch[:start]
                length += extension
            branch.reverse()
    return length + float(_measure_branches(points, branches, sizes).sum())


def pad_bitmap(bitmap: Array) -> Array:
    """Return `np.pad(bitmap, 1)`, which takes many times as long for a small bool array."""
    padded = np.zeros([size + 2 for size in bitmap.shape], bool)
    padded[(slice(1, -1),) * bitmap.ndim] = bitmap
    return padded


def downsample_bitmap(bitmap: Array, factor: int) -> Array:
    """Reduce each axis of a bool array by `factor`. A cell is true if any of its pixels is, which keeps connections."""
    for axis, size in enumerate(bitmap.shape):
        bitmap = np.logical_or.reduceat(bitmap, np.arange(0, size, factor), axis=axis)
    return bitmap


def _find_outline(padded: Array) -> Array:
    """Return the false pixels of a result of `pad_bitmap` that share a face with a true one."""
    values = padded.ravel()
    is_adjacent = np.zeros(len(values), bool)
    for stride in padded.strides:
        is_adjacent[stride:] |= values[:-stride]
        is_adjacent[:-stride] |= values[stride:]
    return np.asarray((is_adjacent > values).reshape(padded.shape))


def _list_points(bitmap: Array) -> Array:
    """Return the (N, ndim) indices of the true pixels, in row-major order."""
    return np.array(np.unravel_index(bitmap.ravel().nonzero()[0], bitmap.shape)).T


def _compute_nearest_distances(points: Array, references: Array) -> Array:
    if len(points) * len(references) <= _MAX_DENSE_PAIR_COUNT:
        return np.asarray(np.sqrt(cdist(points, references, "sqeuclidean").min(axis=1)))
    return np.asarray(KDTree(references).query(points)[0])


def _trace_pruned_branches(points: Array, strides: tuple[int, ...], sizes: Array, radii: Array) -> list[list[int]]:
    """Return the branches that remain after the spurs are removed, as indices into the (N, ndim) `points`."""
    neighbors = _find_neighbors(points, strides)
    branches = _trace_branches(neighbors)
    end_counts = _count_branch_ends(branches)
    has_spurs = False
    for branch, length in zip(branches, _measure_branches(points, branches, sizes).tolist(), strict=True):
        tip, junction = (branch[0], branch[-1]) if end_counts[branch[0]] == 1 else (branch[-1], branch[0])
        if end_counts[tip] == 1 and end_counts[junction] > 2 and length < _MAX_SPUR_RADII * radii[junction]:
            has_spurs = True
            for first, second in itertools.pairwise(branch):
                neighbors[first].remove(second)
                neighbors[second].remove(first)
    return _trace_branches(neighbors) if has_spurs else branches


@lru_cache(maxsize=1024)
def _list_steps(strides: tuple[int, ...]) -> list[tuple[int, list[int]]]:
    """Return one of each opposite pair of steps to a neighbor, with the pixels that split it, as flat offsets."""
    origin = (0,) * len(strides)
    result = []
    for step in itertools.product((-1, 0, 1), repeat=len(strides)):
        if step > origin:
            partial_steps = set(itertools.product(*({0, offset} for offset in step))) - {step, origin}
            result.append((int(np.dot(step, strides)), [int(np.dot(part, strides)) for part in partial_steps]))
    return result


def _find_neighbors(points: Array, strides: tuple[int, ...]) -> dict[int, list[int]]:
    """Return the adjacency lists of skeleton `points`, without diagonals that two shorter steps replace.

    `strides` are those of the padded bitmap.
    """
    indices_by_offset = {offset: index for index, offset in enumerate((points @ strides).tolist())}
    neighbors = defaultdict(list)
    for step, partial_steps in _list_steps(strides):
        for offset, source in indices_by_offset.items():
            target = indices_by_offset.get(offset + step)
            if target is not None and indices_by_offset.keys().isdisjoint(map(offset.__add__, partial_steps)):
                neighbors[source].append(target)
                neighbors[target].append(source)
    return neighbors


def _trace_branches(neighbors: dict[int, list[int]]) -> list[list[int]]:
    """Split a graph into the paths between its ends and junctions. A closed loop starts and ends at the same point."""
    unvisited = {point: list(adjacent) for point, adjacent in neighbors.items()}
    branches = []
    # Points with two neighbors come last, when only closed loops are left.
    for start in sorted(neighbors, key=lambda point: len(neighbors[point]) == 2):
        while unvisited[start]:
            branch = [start]
            while len(branch) == 1 or (len(neighbors[branch[-1]]) == 2 and branch[-1] != start):
                following = unvisited[branch[-1]].pop()
                unvisited[following].remove(branch[-1])
                branch.append(following)
            branches.append(branch)
    return branches


def _count_branch_ends(branches: Sequence[Sequence[int]]) -> Counter[int]:
    return Counter(point for branch in branches for point in (branch[0], branch[-1]))


def _measure_branches(points: Array, branches: Sequence[Sequence[int]], sizes: Array) -> Array:
    """Return the (B,) lengths of B paths of indices into `points`, in chords. Short loops get at least four chords."""
    chords: list[int] = []
    for branch_index, branch in enumerate(branches):
        step_count = len(branch) - 1
        chord_count = max(round(step_count / _CHORD_STEPS), 4 if branch[0] == branch[-1] else 1)
        for index in range(chord_count):
            start, end = index * step_count // chord_count, (index + 1) * step_count // chord_count
            chords += (branch_index, branch[start], branch[end])
    branch_indices, starts, ends = np.array(chords, np.intp).reshape(-1, 3).T
    return np.bincount(branch_indices, _compute_norms((points[ends] - points[starts]) * sizes))


def _compute_norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt((vectors * vectors).sum(axis=1)))


def _extend_start(path: Array, radii: Array, bitmap: Array, sizes: Array) -> tuple[int, float]:
    """Replace the start of the (N, ndim) `path` by a straight ray to the outline of the padded `bitmap`.

    Returns the number of points that are replaced, and the length of the ray.
    """
    is_beyond_end = _compute_norms((path - path[0]) * sizes) > _END_RADII * radii
    # A third at most is removed, so that both ends leave a direction.
    max_start = (len(path) - 1) // 3
    start = min(int(is_beyond_end.argmax()), max_start) if is_beyond_end.any() else max_start
    path, radii = path[start:], radii[start:]
    direction = path[0] - path[min(max(2 * start, _CHORD_STEPS), len(path) - 1)]
    step = _RAY_STEP * direction / np.abs(direction).max()
    step_length = math.hypot(*(step * sizes))
    offsets = np.arange(0.5, (start + 1) / _RAY_STEP + 2 * radii[0] / step_length)
    pixels = np.rint(path[0] + offsets[:, None] * step).astype(np.intp)
    is_inside = bitmap.take(np.ravel_multi_index(tuple(pixels.T), bitmap.shape, mode="clip"))
    inside_count = np.count_nonzero(np.logical_and.accumulate(is_inside))
    return start, float(inside_count * step_length)


def _measure_principal_extent(bitmap: Array, sizes: Array) -> float:
    """Return the extent of the true pixels along the direction in which they vary most."""
    positions = _list_points(bitmap) * sizes
    positions -= positions.sum(axis=0) / len(positions)
    # The diagonal term is the variance within each pixel.
    _, axes = np.linalg.eigh(positions.T @ positions / len(positions) + np.diag(sizes**2 / 12))
    projections = positions @ axes[:, -1]
    return float(projections.max() - projections.min()) + math.hypot(*(sizes * axes[:, -1]))
