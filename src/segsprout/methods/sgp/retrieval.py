"""Retrieval of the similar set: the database images on which the classifiers for one query are trained."""

import numpy as np

from segsprout.core.arrays import Array
from segsprout.methods.sgp.config import Parameters, RetrievalMethod
from segsprout.methods.sgp.database import Database
from segsprout.methods.sgp.feature_space import QueryFeatures

SHORTLIST_SIZE = 60
"""The number of nearest images by GIST that are re-ranked by region matching."""


def compute_nearest_region_distances(query_descriptors: Array, reference_descriptors: Array) -> Array:
    """Return the squared Euclidean distance from each query region to its nearest reference region.

    The descriptors are (R, D) and (S, D), and the result is (R,). Its sum is the image distance of equation 1.
    """
    references = reference_descriptors.astype(np.float32)
    # |q - r|^2 = |r|^2 - 2 q.r + |q|^2. The last term does not affect which r is nearest.
    reference_terms = np.column_stack([-2 * references, np.einsum("ij,ij->i", references, references)])
    query_terms = np.column_stack([query_descriptors, np.ones(len(query_descriptors), np.float32)])
    partial_distances = reference_terms @ query_terms.T
    query_norms = np.einsum("ij,ij->i", query_descriptors, query_descriptors)
    return np.asarray(np.maximum(partial_distances.min(axis=0) + query_norms, 0))


def rank_images(query: QueryFeatures, database: Database, retrieval: RetrievalMethod = "gist") -> list[str]:
    """Return the names of all database images, the most similar to `query` first.

    "gist" sorts by the Euclidean distance between GIST descriptors, and re-ranks the shortlist by equation 1. "dinov2"
    sorts by the cosine similarity of the DINOv2 class tokens alone.
    """
    names = list(database.entries)
    entries = list(database.entries.values())
    if retrieval == "dinov2":
        order = np.argsort([-float(entry.embedding @ query.embedding) for entry in entries], kind="stable")
    else:
        order = np.argsort(np.linalg.norm(database.gist_matrix - query.description.gist, axis=1), kind="stable")
        shortlist = order[:SHORTLIST_SIZE]
        image_distances = [
            compute_nearest_region_distances(query.descriptors, entries[index].descriptors).sum() for index in shortlist
        ]
        order[:SHORTLIST_SIZE] = shortlist[np.argsort(image_distances, kind="stable")]
    return [names[index] for index in order]


def similar_set(ranking: list[str], database: Database, parameters: Parameters) -> dict[str, int]:
    """Select the similar set from the `ranking` of `rank_images`. Returns each selected name with its rank, from 1.

    The set has the first K images. With `parameters.cover_all_classes`, it also has the first image of each class that
    those lack.
    """
    candidates = ranking if parameters.cover_all_classes else ranking[: parameters.similar_image_count]
    ranks: dict[str, int] = {}
    covered_class_ids: set[int] = set()
    for rank, name in enumerate(candidates, start=1):
        class_ids = database.entries[name].class_ids
        if rank <= parameters.similar_image_count or not class_ids <= covered_class_ids:
            ranks[name] = rank
            covered_class_ids |= class_ids
    return ranks
