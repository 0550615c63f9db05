"""The fitted student, and the cascade that passes the images on which it is uncertain to its teacher."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations
from segsprout.core.arrays import Array, l2_normalize
from segsprout.core.classes import ClassTable
from segsprout.core.errors import UnreadableImageError
from segsprout.core.jit import jit_compile
from segsprout.features.onnx_runtime import GraphBuilder, Runtime, open_session
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import Prediction, Predictor, StateDict
from segsprout.methods.probabilities import align_argmax
from segsprout.methods.sprout.bands import select_bands
from segsprout.methods.sprout.postprocessing import remove_components_below_size
from segsprout.methods.sprout.serialization import add_key_prefix, load_network, select_by_prefix
from segsprout.methods.student.network import StudentNetwork, add_pixel_probabilities
from segsprout.solvers.pca import PCATransform

# Stored keys. They are part of the model format and must not change.
_NETWORK_KEYS = ("cell_size", "refiner_stride", "inverse_temperature")
_VALUE_KEYS = ("max_typical_distance", "max_typical_uncertainty", "annotation_probability")
_ARRAY_KEYS = ("class_ids", "reference_embeddings", "reference_novelties")
_COMPONENT_SIZES_KEY = "min_component_sizes"
_TRANSFORM_KEYS = ("band_transform", "semantic_transform")
_CLASSIFIER_KEYS = ("token_classifier", "refiner")


@dataclass(frozen=True)
class StudentPrediction:
    """A prediction, with its mean of 1 - confidence, and the cosine distance to the nearest training image."""

    prediction: Prediction
    uncertainty: float
    distance: float


@dataclass(frozen=True, kw_only=True)
class StudentPredictor:
    """The `Predictor` of a distilled model. Annotations do not condition it."""

    network: StudentNetwork
    classes: ClassTable
    class_ids: Array
    """(K,) ascending ids of the classes that the teacher predicted, in the order of the network's outputs."""
    reference_embeddings: Array
    """(N, width) L2-normalized embeddings of training images."""
    reference_novelties: Array
    """(N,) the teacher's novelty of each of them. An image inherits that of the nearest, so the scales agree."""
    max_typical_distance: float = 1
    """Beyond this distance from the nearest reference, the novelty rises toward 1."""
    max_typical_uncertainty: float = 1
    annotation_probability: float = 1
    """The teacher's mean `Prediction.annotation_probability` where the student is likely to be wrong."""
    min_component_sizes: Array | None = None
    """By class id, the pixel count below which an uncertain component is removed. Earlier students have none."""

    def predict(
        self, image: ImageSource, annotations: ImageAnnotations = NO_ANNOTATIONS, with_probabilities: bool = False
    ) -> Prediction:
        """Segment `image` on the calling thread."""
        return self.predict_with_scores(image, with_probabilities).prediction

    def predict_with_scores(self, image: ImageSource, with_probabilities: bool = False) -> StudentPrediction:
        """Like `predict`, but also return the scores by which a cascade decides."""
        bands = select_bands(image.decode(), self.network.band_count)
        height, width = bands.shape[:2]
        stride = self.network.refiner_stride
        grid, embedding = self.network.predict_grid(bands)
        mask = np.empty((height, width), self.classes.dtype)
        confidence = np.empty((-(-height // stride), -(-width // stride)), np.float32)
        class_sums = _label_pixels(grid, stride, self.class_ids.astype(mask.dtype), mask, confidence)
        if self.min_component_sizes is not None:
            pixel_confidence = resize_nearest(confidence, mask.shape)
            remove_components_below_size(mask, pixel_confidence, self.min_component_sizes)
        expected_area_fractions = np.zeros(len(self.classes), np.float32)
        expected_area_fractions[self.class_ids] = class_sums / confidence.size

        probabilities = None
        if with_probabilities:
            inputs = {"grid": grid[None], "image": np.empty((height, width, 0), np.float32)}
            probabilities = np.zeros((height, width, len(self.classes)), np.float32)
            probabilities[..., self.class_ids] = _open_upsampling_session(stride).run(None, inputs)[0][0]
            # The two differ in the removed components, and may round a tie differently.
            align_argmax(probabilities, mask)

        distances = 1 - (self.reference_embeddings * l2_normalize(embedding)).sum(axis=1)
        nearest_index = distances.argmin()
        distance = float(np.clip(distances[nearest_index], 0, 1))
        excess = max(distance - self.max_typical_distance, 0) / max(1 - self.max_typical_distance, 1e-6)
        prediction = Prediction(
            mask=mask,
            confidence=confidence,
            novelty=1 - (1 - float(self.reference_novelties[nearest_index])) * (1 - excess),
            annotation_probability=np.full((1, 1), self.annotation_probability, np.float32),
            probabilities=probabilities,
            expected_area_fractions=expected_area_fractions,
        )
        return StudentPrediction(prediction, uncertainty=1 - float(confidence.mean()), distance=distance)

    def get_state_dict(self) -> StateDict:
        """Return everything but the backbone's weights, under the stored keys."""
        values = {key: getattr(self.network, key) for key in _NETWORK_KEYS}
        values |= {key: getattr(self, key) for key in _VALUE_KEYS}
        arrays = {key: getattr(self, key) for key in _ARRAY_KEYS}
        if self.min_component_sizes is not None:
            arrays[_COMPONENT_SIZES_KEY] = self.min_component_sizes
        for key in (*_TRANSFORM_KEYS, *_CLASSIFIER_KEYS):
            arrays |= add_key_prefix(f"{key}.", getattr(self.network, key).to_arrays())
        return StateDict(values, arrays)

    @classmethod
    def from_state_dict(cls, state_dict: StateDict, classes: ClassTable, runtime: Runtime) -> "StudentPredictor":
        """Invert `get_state_dict`."""
        values, arrays = state_dict.values, state_dict.arrays
        parts: dict[str, Any] = {key: values[key] for key in _NETWORK_KEYS}
        parts |= {key: PCATransform.from_arrays(select_by_prefix(f"{key}.", arrays)) for key in _TRANSFORM_KEYS}
        parts |= {key: load_network(f"{key}.", arrays) for key in _CLASSIFIER_KEYS}
        fields: dict[str, Any] = {key: values[key] for key in _VALUE_KEYS} | {key: arrays[key] for key in _ARRAY_KEYS}
        fields[_COMPONENT_SIZES_KEY] = arrays.get(_COMPONENT_SIZES_KEY)
        return cls(network=StudentNetwork(runtime=runtime, **parts), classes=classes, **fields)


@dataclass(frozen=True)
class CascadePredictor:
    """Predicts with `student`, except for the images that are annotated, unlike its training images, or uncertain."""

    student: StudentPredictor
    teacher: Predictor

    def predict(
        self, image: ImageSource, annotations: ImageAnnotations = NO_ANNOTATIONS, with_probabilities: bool = False
    ) -> Prediction:
        """Segment `image` on the calling thread. The choice of the model depends on nothing but the arguments."""
        if annotations == NO_ANNOTATIONS:
            # The teacher may accept a number of bands that the student does not. If not, it raises the same error.
            with suppress(UnreadableImageError):
                result = self.student.predict_with_scores(image, with_probabilities)
                is_typical = result.distance <= self.student.max_typical_distance
                if is_typical and result.uncertainty <= self.student.max_typical_uncertainty:
                    return result.prediction
        return self.teacher.predict(image, annotations, with_probabilities)

    def get_state_dict(self) -> StateDict:
        """Return the teacher's state. A model stores the student's beside it."""
        return self.teacher.get_state_dict()


@cache
def _open_upsampling_session(stride: int) -> Any:
    """Open the last nodes of the exported graph. Only the first two dimensions of the input `image` are used."""
    graph = GraphBuilder()
    probabilities = add_pixel_probabilities(graph, "grid", stride, graph.add_node("Shape", "image", end=2))
    return open_session(graph.serialize({"grid": 4, "image": 3}, [probabilities]))


@jit_compile
def _label_pixels(grid: Array, stride: int, class_ids: Array, mask: Array, confidence: Array) -> Array:
    """Fill `mask` with the argmax of the interpolated (h, w, K) `grid`, and `confidence` with the maxima of its points.

    `grid` may extend beyond both. Returns the (K,) sums over the points in `confidence`. Only the pixels between points
    of different classes are interpolated.
    """
    row_count, column_count, class_count = grid.shape
    labels = np.empty((row_count, column_count), np.int32)
    class_sums = np.zeros(class_count)
    for row in range(row_count):
        for column in range(column_count):
            best_index = 0
            maximum = grid[row, column, 0]
            for index in range(1, class_count):
                if grid[row, column, index] > maximum:
                    best_index = index
                    maximum = grid[row, column, index]
            labels[row, column] = best_index
            if row < confidence.shape[0] and column < confidence.shape[1]:
                confidence[row, column] = maximum
                for index in range(class_count):
                    class_sums[index] += grid[row, column, index]

    for top in range(confidence.shape[0]):
        bottom = min(top + 1, row_count - 1)
        for left in range(confidence.shape[1]):
            right = min(left + 1, column_count - 1)
            label = labels[top, left]
            is_uniform = stride == 1 or label == labels[top, right] == labels[bottom, left] == labels[bottom, right]
            for y in range(top * stride, min((top + 1) * stride, mask.shape[0])):
                for x in range(left * stride, min((left + 1) * stride, mask.shape[1])):
                    if not is_uniform:
                        y_weight = y / stride - top
                        x_weight = x / stride - left
                        best_value = -1.0
                        for index in range(class_count):
                            upper = (1 - x_weight) * grid[top, left, index] + x_weight * grid[top, right, index]
                            lower = (1 - x_weight) * grid[bottom, left, index] + x_weight * grid[bottom, right, index]
                            value = (1 - y_weight) * upper + y_weight * lower
                            if value > best_value:
                                label = index
                                best_value = value
                    mask[y, x] = class_ids[label]
    return class_sums
