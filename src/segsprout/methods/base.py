"""The protocols that every segmentation method implements, and the data types that they exchange.

`Method.fit` returns a `FitResult`, which holds a fitted `Predictor`. `Predictor.predict` returns one image's
`Prediction`. `Predictor.get_state_dict` and `Method.load_predictor` save and load a predictor. The commands use only
these protocols, so every command works with every method.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from segsprout.core.annotations import NO_ANNOTATIONS, DatasetAnnotations, ImageAnnotations
from segsprout.core.arrays import Array, Mask
from segsprout.core.cache import FeatureCache
from segsprout.core.classes import ClassTable
from segsprout.core.executor import Executor
from segsprout.features.onnx_runtime import Runtime
from segsprout.imaging.sources import ArrayImage, ImageSource

if TYPE_CHECKING:
    from segsprout.features.dinov2 import BackboneOutput

Quality = Literal["fast", "balanced", "best"]


@dataclass(frozen=True)
class MethodSettings:
    """The user options that affect the predicted masks.

    Attributes:
        method: Name of the method in the registry of `segsprout.methods`.
        quality: Trade-off between speed and accuracy.
        preset: Name of one of the method's published parameter sets, or None for its default.
    """

    method: str = "sprout"
    quality: Quality = "balanced"
    preset: str | None = None


@dataclass(frozen=True)
class FeatureContext:
    """The network runtime and the disk cache that feature extraction uses. Picklable."""

    runtime: Runtime = field(default_factory=Runtime)
    cache: FeatureCache = field(default_factory=FeatureCache)

    def restrict_cache(self, images: Iterable[ImageSource]) -> "FeatureContext":
        """Return a context for `images`. If any of them is only in memory, its cache writes nothing to the disk."""
        if any(isinstance(image, ArrayImage) for image in images):
            return replace(self, cache=self.cache.in_memory)
        return self


@dataclass(frozen=True)
class Prediction:
    """A predictor's output for one image.

    Attributes:
        mask: (H, W) class ids, at the size of the image.
        confidence: (h, w) float32 probability that the predicted class is correct, on a grid of any resolution that
            covers the image.
        novelty: Out-of-distribution score, from 0 (similar to the training images) to 1 (unlike all of them).
        tags: The refined image-level class ids, or None to use the classes that occur in `mask`.
        annotation_probability: Probability that a pixel would be annotated with any class instead of the ignore index,
            also on a grid of any resolution. None stands for 1 everywhere.
        probabilities: (H, W, class_count) float32 at the size of the image, in class id order, whose argmax is `mask`.
            None unless they were requested.
        expected_area_fractions: (class_count,) each class's approximate mean probability over the image, which is
            positive also for a likely class that `mask` lacks. None if the method has no such estimate.
    """

    mask: Mask
    confidence: Array
    novelty: float = 0.0
    tags: frozenset[int] | None = None
    annotation_probability: Array | None = None
    probabilities: Array | None = None
    expected_area_fractions: Array | None = None


@dataclass(frozen=True)
class StateDict:
    """A serialized predictor: JSON-compatible `values` and NumPy `arrays`. All keys are part of the file format."""

    values: Mapping[str, Any]
    arrays: Mapping[str, Array]


class Predictor(Protocol):
    """A fitted model. Implementations are picklable and thread-safe."""

    def predict(
        self, image: ImageSource, annotations: ImageAnnotations = NO_ANNOTATIONS, with_probabilities: bool = False
    ) -> Prediction:
        """Segment `image` on the calling thread, conditioned on its `annotations`, which may postdate the fit.

        `with_probabilities` sets `Prediction.probabilities`, and changes no other field.
        """

    def get_state_dict(self) -> StateDict:
        """Return everything that `Method.load_predictor` needs to rebuild this predictor."""


class FitResult(Protocol):
    """A fitted predictor, with the training data that cross-validation needs to refit it.

    The attributes are declared as properties only to make them read-only, so that the fields of a frozen dataclass
    satisfy the protocol. Reading one never trains anything.
    """

    @property
    def predictor(self) -> Predictor:
        """The predictor, already fitted on all annotations."""

    @property
    def notes(self) -> Sequence[str]:
        """Messages for the user about the annotations, such as classes that the tags cannot distinguish."""

    def refit_excluding(self, image_names: Collection[str]) -> Predictor:
        """Fit a predictor without the annotations of `image_names`.

        It is called once per cross-validation fold, so it should be fast, and must run on the calling thread.
        """


class Method(Protocol):
    """A segmentation method. Each method's package implements this protocol with module-level functions."""

    def validate_annotations(self, annotations: DatasetAnnotations, settings: MethodSettings) -> None:
        """Raise `SegsproutError` if the method does not support these annotation kinds or settings. Must be fast."""

    def fit(
        self,
        images: Sequence[ImageSource],
        annotations: DatasetAnnotations,
        settings: MethodSettings,
        context: FeatureContext,
        executor: Executor,
    ) -> FitResult:
        """Train a predictor, deterministically. `images` includes unannotated ones, for semi-supervised learning."""

    def load_predictor(self, state_dict: StateDict, classes: ClassTable, context: FeatureContext) -> Predictor:
        """Rebuild a predictor from the result of `Predictor.get_state_dict`."""


class BackboneMethod(Method, Protocol):
    """A method that also exposes its backbone features, which active learning uses to compare images."""

    def extract_backbone_features(
        self, image: ImageSource, quality: Quality, context: FeatureContext
    ) -> "BackboneOutput":
        """Return the features of `image` that a fit at this `quality` computes and caches."""
