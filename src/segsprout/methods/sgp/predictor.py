"""SGP inference for one image: retrieval, the proposal, the indicators, and propagation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations
from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext, Prediction, Quality, StateDict
from segsprout.methods.probabilities import align_argmax, assign_one_hot
from segsprout.methods.sgp.config import COMPUTE_BUDGETS, ComputeBudget, Parameters
from segsprout.methods.sgp.database import IGNORE_INDEX, Database, create_entry
from segsprout.methods.sgp.feature_space import QueryFeatures, extract_query_features
from segsprout.methods.sgp.indicators import build_pair_features, indicator_values
from segsprout.methods.sgp.propagation import Steps, spread
from segsprout.methods.sgp.proposal import Proposal, propose
from segsprout.methods.sgp.retrieval import compute_nearest_region_distances, rank_images, similar_set
from segsprout.solvers.geodesic import PropagationResult

_FAST_BUDGET_LABEL_FRACTION = 0.25
"""An image with more labeled cells than this has a mask, whose unlabeled pixels are filled at "fast" quality."""
_DENSE_LABEL_FRACTION = 0.8
"""If more than this fraction of an image's cells is labeled, the rest is predicted from that image's labels alone."""
_HALF_NOVELTY_DISTANCE = 0.2
"""The mean squared distance from a query's regions to their nearest matches at which its novelty is 0.5."""


@dataclass(frozen=True)
class TransferResult:
    """The output of every stage for one query.

    Attributes:
        query: The features of the query.
        similar_ranks: The names of the similar set, each with its rank in retrieval, from 1.
        proposal: The class probabilities of the regions.
        steps: The S directed edges between the regions.
        indicators: (S, C) float32, for each edge and each class of the proposal.
        propagation: The final class id and the geodesic distance of each region.
    """

    query: QueryFeatures
    similar_ranks: Mapping[str, int]
    proposal: Proposal
    steps: Steps
    indicators: Array
    propagation: PropagationResult


def compute_propagation_inputs(
    query: QueryFeatures, database: Database, similar_ranks: Mapping[str, int], budget: ComputeBudget
) -> tuple[Proposal, Steps, Array]:
    """Train the classifiers on the similar set, and return the `proposal`, `steps` and `indicators` for `spread`."""
    entries = [database.entries[name] for name in similar_ranks]
    proposal = propose(query, entries, list(similar_ranks.values()), budget)
    steps = Steps.from_query(query)
    pair_features = build_pair_features(query.descriptors, steps.edges)
    # A class that seeds no region is never propagated, so it needs no forest.
    seeded_columns = np.unique(proposal.probabilities.argmax(axis=1))
    indicators = np.zeros((len(pair_features), len(proposal.class_ids)), np.float32)
    indicators[:, seeded_columns] = indicator_values(
        entries, proposal.class_ids[seeded_columns], pair_features, budget.tree_count
    )
    return proposal, steps, indicators


@dataclass(frozen=True)
class Predictor:
    """A database and the parameters with which to use it. It holds no classifier: those are trained for each query."""

    database: Database
    parameters: Parameters
    classes: ClassTable
    quality: Quality
    context: FeatureContext

    def extract_features(self, image: ImageSource) -> QueryFeatures:
        """Extract the features of `image` in the feature space of the database."""
        with_embedding = self.parameters.retrieval == "dinov2"
        return extract_query_features(image, self.database.feature_space, self.context, with_embedding)

    def including(self, picture: ImageSource, mask: Mask) -> "Predictor":
        """Return a copy whose database has the image `picture`, annotated by `mask`, replacing any of that name."""
        entry = create_entry(self.extract_features(picture), mask)
        return replace(self, database=self.database.include_entry(picture.name, entry))

    def exclude_images(self, image_names: Collection[str]) -> "Predictor":
        """Return a copy whose database lacks the images of these names."""
        return replace(self, database=self.database.exclude_entries(image_names))

    def transfer_labels(self, image: ImageSource, label_map: Mask | None = None) -> TransferResult:
        """Run every stage for `image`.

        If a partial `label_map` of the image is passed, the image ranks first in its similar set, and its labeled
        regions keep their labels.
        """
        query = self.extract_features(image)
        database = self.database
        query_entry = None
        if label_map is not None:
            query_entry = create_entry(query, label_map)
            database = database.include_entry(image.name, query_entry)
        if not database.entries:
            raise ValueError("the database is empty; include an annotated image first")

        labeled_fraction = 0.0 if query_entry is None else (query_entry.cell_labels != IGNORE_INDEX).mean()
        budget = COMPUTE_BUDGETS["fast" if labeled_fraction > _FAST_BUDGET_LABEL_FRACTION else self.quality]
        if labeled_fraction > _DENSE_LABEL_FRACTION:
            ranking = [image.name]
        else:
            ranking = rank_images(query, database, self.parameters.retrieval)
            if labeled_fraction > 0:
                ranking.remove(image.name)
                ranking.insert(0, image.name)
        similar_ranks = similar_set(ranking, database, self.parameters)

        proposal, steps, indicators = compute_propagation_inputs(query, database, similar_ranks, budget)
        if query_entry is not None:
            _clamp_labeled_regions(query_entry.region_labels, proposal, steps, indicators)
        return TransferResult(
            query=query,
            similar_ranks=similar_ranks,
            proposal=proposal,
            steps=steps,
            indicators=indicators,
            propagation=spread(proposal, steps, indicators, self.parameters),
        )

    def predict(
        self, image: ImageSource, annotations: ImageAnnotations = NO_ANNOTATIONS, with_probabilities: bool = False
    ) -> Prediction:
        """Predict the mask of `image`, guided by any pixel labels in its `annotations`.

        The confidence of a cell is the probability that the proposal gives to the final class of its region. The
        class probabilities are the proposal's; where propagation overrules it, the two classes swap theirs.
        """
        class_count = len(self.classes)
        probabilities = None
        label_map = annotations.load_label_map()
        if label_map is not None:
            is_labeled = label_map != self.classes.ignore_index
            if is_labeled.all():
                if with_probabilities:
                    probabilities = np.empty((*image.shape, class_count), np.float32)
                    assign_one_hot(probabilities, label_map)
                return Prediction(label_map, confidence=np.ones((1, 1), np.float32), probabilities=probabilities)
            if not is_labeled.any():
                label_map = None
        if label_map is None and not self.database.entries:
            background_mask = np.full(image.shape, self.classes.background_id or 0, self.classes.dtype)
            if with_probabilities:
                probabilities = np.full((*image.shape, class_count), 1 / class_count, np.float32)
                align_argmax(probabilities, background_mask)
            return Prediction(background_mask, np.zeros((1, 1), np.float32), novelty=1.0, probabilities=probabilities)

        result = self.transfer_labels(image, label_map)
        region_labels = result.propagation.labels
        region_confidences = result.proposal.probabilities[region_labels[:, None] == result.proposal.class_ids]
        working_size_mask = region_labels.astype(self.classes.dtype)[result.query.description.region_map]
        if with_probabilities:
            region_probabilities = np.zeros((len(region_labels), class_count), np.float32)
            region_probabilities[:, result.proposal.class_ids] = result.proposal.probabilities
            align_argmax(region_probabilities, region_labels)
            probabilities = region_probabilities[resize_nearest(result.query.description.region_map, image.shape)]
        return Prediction(
            resize_nearest(working_size_mask, image.shape),
            confidence=region_confidences[result.query.cell_to_region],
            novelty=self._compute_novelty(result) if label_map is None else 0.0,
            probabilities=probabilities,
        )

    def get_state_dict(self) -> StateDict:
        """Return the values and arrays of a saved model. The keys are part of the file format."""
        values = {
            "parameters": self.parameters.to_json(),
            "quality": self.quality,
            "images": list(self.database.entries),
        }
        return StateDict(values, self.database.to_arrays())

    @classmethod
    def from_state_dict(cls, state_dict: StateDict, classes: ClassTable, context: FeatureContext) -> "Predictor":
        """Rebuild a predictor from the result of `get_state_dict`."""
        return cls(
            database=Database.from_arrays(state_dict.values["images"], state_dict.arrays),
            parameters=Parameters.from_json(state_dict.values["parameters"]),
            classes=classes,
            quality=state_dict.values["quality"],
            context=context,
        )

    def _compute_novelty(self, transfer: TransferResult) -> float:
        """Return a score from 0 to 1 that grows with the distance from the query's regions to the similar set's."""
        distances_by_image = [
            compute_nearest_region_distances(transfer.query.descriptors, self.database.entries[name].descriptors)
            for name in transfer.similar_ranks
        ]
        mean_distance = float(np.min(distances_by_image, axis=0).mean())
        return mean_distance / (mean_distance + _HALF_NOVELTY_DISTANCE)


def _clamp_labeled_regions(region_labels: Array, proposal: Proposal, steps: Steps, indicators: Array) -> None:
    """Make propagation keep the (R,) `region_labels` that are classes of the proposal.

    This modifies its arguments: such a region gets a one-hot row in `proposal`, and the edges into it get `indicators`
    of 0.
    """
    one_hot = region_labels[:, None] == proposal.class_ids
    is_labeled = one_hot.any(axis=1)
    proposal.probabilities[is_labeled] = one_hot[is_labeled]
    indicators[is_labeled[steps.edges[:, 1]]] = 0
