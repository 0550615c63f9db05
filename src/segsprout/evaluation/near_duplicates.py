"""Near-duplicate detection, for copies and adjacent video frames, from color layout and color histogram.

It uses only pixels and no network, so it works with every method.
"""

import cv2
import numpy as np

from segsprout.core.arrays import Array, l2_normalize
from segsprout.core.executor import Executor
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.thumbnails import make_thumbnail

MIN_DUPLICATE_THRESHOLD = 0.025
"""Images closer than this are near-duplicates in any dataset."""
MAX_DUPLICATE_THRESHOLD = 0.12
"""Images farther apart than this are never near-duplicates."""
THRESHOLD_SAMPLE_SIZE = 32
"""The number of images from which the typical distance between different images is estimated."""

_THRESHOLD_SCALE = 5
_LAYOUT_SIDE = 12
_LAYOUT_LENGTH = _LAYOUT_SIDE * _LAYOUT_SIDE * 3
_HADAMARD_MATRIX = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]], np.float32) / 2
_THUMBNAIL_SIDE = 4 * _LAYOUT_SIDE
_BINS_PER_CHANNEL = 8
_HISTOGRAM_DISTANCE_OFFSET = 0.025
"""Added to the histogram distance, so that different images with the same colors have a positive distance."""
_CHUNK_ROWS = 512
"""Distances are computed for about this many fingerprints at a time, to bound memory use."""


def compute_fingerprint(image: ImageSource) -> Array:
    """Return the (944,) float16 concatenation of two unit vectors.

    The first is a 12 x 12 thumbnail in Lab, minus its mean. The second is the square root of an 8 x 8 x 8 RGB
    histogram.
    """
    thumbnail = make_thumbnail(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    lab = cv2.cvtColor(thumbnail.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    layout = cv2.resize(lab, (_LAYOUT_SIDE, _LAYOUT_SIDE), interpolation=cv2.INTER_AREA)
    # The offset gives a uniform image a defined direction.
    centered_layout = (layout - layout.mean(axis=(0, 1)) + 1e-3).ravel()

    channel_bins = thumbnail // (256 // _BINS_PER_CHANNEL)
    bin_indices = channel_bins @ np.array([_BINS_PER_CHANNEL**2, _BINS_PER_CHANNEL, 1])
    histogram = np.bincount(bin_indices.ravel(), minlength=_BINS_PER_CHANNEL**3)
    return np.concatenate([l2_normalize(centered_layout), np.sqrt(histogram / histogram.sum())]).astype(np.float16)


def compute_distances(queries: Array, references: Array) -> Array:
    """Return the (N, M) float32 distances between N and M fingerprints, invariant to flips and 90-degree rotations.

    The distance is the geometric mean of the layouts' cosine distance and the histograms' squared Hellinger distance,
    so it is small if either is. Cropping and panning preserve the histogram; a change of exposure preserves the layout.
    """
    queries = queries.astype(np.float32)
    references = references.astype(np.float32)
    query_layouts, reference_layouts = (
        fingerprints[:, :_LAYOUT_LENGTH].reshape(-1, _LAYOUT_SIDE, _LAYOUT_SIDE, 3)
        for fingerprints in (queries, references)
    )
    reference_parts = _split_by_parity(reference_layouts).swapaxes(1, 2)
    layout_similarities = np.full((len(queries), len(references)), -1, np.float32)
    # The eight symmetries of a square are the four flips of it and of its transpose. A flip only changes the signs of
    # the parts that are odd along its axis, so the products of the parts give the similarity under all four.
    for layouts in (query_layouts, query_layouts.swapaxes(1, 2)):
        even, odd_x, odd_y, odd_xy = _split_by_parity(layouts) @ reference_parts
        np.maximum(layout_similarities, even + odd_xy + np.abs(odd_x + odd_y), out=layout_similarities)
        np.maximum(layout_similarities, even - odd_xy + np.abs(odd_x - odd_y), out=layout_similarities)
    histogram_similarities = queries[:, _LAYOUT_LENGTH:] @ references[:, _LAYOUT_LENGTH:].T
    histogram_distances = 1 + _HISTOGRAM_DISTANCE_OFFSET - histogram_similarities
    return np.asarray(np.sqrt(((1 - layout_similarities) * histogram_distances).clip(0)))


def compute_nearest_distances(queries: Array, references: Array) -> Array:
    """Return the (N,) distance from each of N query fingerprints to its nearest reference fingerprint."""
    reference_chunks = _split_into_chunks(references)
    nearest_distances = []
    for query_chunk in _split_into_chunks(queries):
        chunk_minima = [compute_distances(query_chunk, chunk).min(axis=1) for chunk in reference_chunks]
        nearest_distances.append(np.min(chunk_minima, axis=0))
    return np.concatenate(nearest_distances)


def compute_duplicate_matrix(fingerprints: Array, threshold: float) -> Array:
    """Return the (N, N) boolean matrix of the pairs of `fingerprints` whose distance is below `threshold`."""
    chunks = _split_into_chunks(fingerprints)
    return np.concatenate([compute_distances(chunk, fingerprints) < threshold for chunk in chunks])


def estimate_pair_distance(fingerprints: Array) -> float:
    """Return the typical distance between different images: the lower quartile among a sample of two or more."""
    sample = fingerprints[:: len(fingerprints) // THRESHOLD_SAMPLE_SIZE + 1]
    return float(np.percentile(compute_distances(sample, sample)[np.triu_indices(len(sample), 1)], 25))


def compute_duplicate_threshold(typical_distance: float) -> float:
    """Return the distance below which two images of a dataset are near-duplicates, well below its `typical_distance`.

    A fixed threshold would fail for a fixed camera or a microscope, where all images are similar.
    """
    return float(np.clip(_THRESHOLD_SCALE * typical_distance**2, MIN_DUPLICATE_THRESHOLD, MAX_DUPLICATE_THRESHOLD))


def label_duplicate_components(fingerprints: Array, threshold: float, group_ids: Array, executor: Executor) -> Array:
    """Merge the (N,) `group_ids`, each below N, of all images that are closer than `threshold`. Memory is linear in N.

    Images that are in one group already, such as the frames of a video, are mostly not compared.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    image_count = len(fingerprints)
    chunks = _split_into_chunks(np.arange(image_count))

    def find_links(chunk_index: int) -> Array:
        """Return the (2, L) distinct pairs of initial groups that images of this chunk and of earlier ones link."""
        rows = chunks[chunk_index]
        codes = [np.empty(0, np.int64)]
        for columns in chunks[: chunk_index + 1]:
            if np.ptp(group_ids[np.concatenate([rows, columns])]) == 0:
                continue
            first, second = np.nonzero(compute_distances(fingerprints[rows], fingerprints[columns]) < threshold)
            codes.append(np.unique(group_ids[rows[first]] * np.int64(image_count) + group_ids[columns[second]]))
        return np.array(np.divmod(np.concatenate(codes), image_count))

    merged_ids = np.arange(image_count)
    for links in executor.map(find_links, range(len(chunks)), "Comparing images"):
        graph = coo_array((np.ones(links.shape[1], bool), tuple(merged_ids[links])), (image_count, image_count))
        merged_ids = connected_components(graph, directed=False)[1][merged_ids]
    return np.asarray(merged_ids[group_ids])


def _split_by_parity(layouts: Array) -> Array:
    """Return (4, N, D / 4) orthonormal coordinates of (N, S, S, 3) `layouts`: even, and odd along x, y and both."""
    half = _LAYOUT_SIDE // 2
    quadrants = np.stack([layouts[:, ::y, ::x][:, :half, :half] for y in (1, -1) for x in (1, -1)])
    return np.asarray((_HADAMARD_MATRIX @ quadrants.reshape(4, -1)).reshape(4, len(layouts), _LAYOUT_LENGTH // 4))


def _split_into_chunks(fingerprints: Array) -> list[Array]:
    return np.array_split(fingerprints, len(fingerprints) // _CHUNK_ROWS + 1)
