"""SGP, the method of "Supervised Geodesic Propagation for Semantic Label Transfer".

It transfers labels to a query image from a database of annotated images:

1. `descriptors` segments an image into regions and describes them, and `database` stores the annotated images.
2. `retrieval` finds the database images that are most similar to the query: the "similar set".
3. `proposal` trains JointBoost on that set, and predicts class probabilities for each region of the query.
4. `indicators` trains random forests on that set, which predict whether a label may cross a boundary.
5. `propagation` propagates the most confident labels over the region adjacency graph.

`predictor` runs these stages, and `tuning` selects their parameters. docs/sgp.md lists our choices where the paper is
silent, and our departures from it. This module implements the `Method` protocol.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext, MethodSettings, StateDict
from segsprout.methods.sgp.config import COMPUTE_BUDGETS, DEFAULT_PRESET, PRESETS, TUNABLE_PRESETS
from segsprout.methods.sgp.database import build_database, sample_by_content_digest
from segsprout.methods.sgp.predictor import Predictor
from segsprout.methods.sgp.tuning import tune_parameters

MAX_CLASS_COUNT = 255
MAX_FULL_QUALITY_VALIDATION_IMAGES = 200


@dataclass(frozen=True)
class SgpFitResult:
    """The `FitResult` of SGP: the predictor, and notes for the user."""

    predictor: Predictor
    notes: Sequence[str] = ()

    def refit_excluding(self, image_names: Collection[str]) -> Predictor:
        """Return the predictor without these images in its database. Nothing needs retraining.

        Validating an image costs as much as predicting one, so a large database is validated at "fast" quality.
        """
        predictor = self.predictor.exclude_images(image_names)
        if len(self.predictor.database.entries) > MAX_FULL_QUALITY_VALIDATION_IMAGES:
            return replace(predictor, quality="fast")
        return predictor


def validate_annotations(annotations: DatasetAnnotations, settings: MethodSettings) -> None:
    """Raise `SegsproutError` for an unknown preset, a dataset with no pixel labels, or too many classes."""
    if settings.preset not in (None, *PRESETS):
        raise SegsproutError(f"sgp has no preset {settings.preset!r}. Choose from {', '.join(PRESETS)}.")
    if not any(image_annotations.has_pixel_labels for image_annotations in annotations.images.values()):
        raise SegsproutError(
            "sgp learns from masks and scribbles, and no image has any. "
            "Give --masks, or use --method sprout for tags and boxes."
        )
    class_count = len(annotations.classes)
    if class_count > MAX_CLASS_COUNT:
        raise SegsproutError(
            f"There are {class_count:,} classes, and sgp supports up to {MAX_CLASS_COUNT}. Use --method sprout."
        )


def fit(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    settings: MethodSettings,
    context: FeatureContext,
    executor: Executor,
) -> SgpFitResult:
    """Build the database from the images that have pixel labels, and tune the parameters if the preset is tunable."""
    validate_annotations(annotations, settings)
    preset = settings.preset or DEFAULT_PRESET
    parameters = PRESETS[preset]
    database = build_database(images, annotations, context, executor, with_embeddings=parameters.retrieval == "dinov2")
    if not database.entries:
        raise SegsproutError("Every pixel of the masks and scribbles is unlabelled. Label some, or check --void.")
    predictor = Predictor(
        database=database, parameters=parameters, classes=annotations.classes, quality=settings.quality, context=context
    )
    if preset in TUNABLE_PRESETS:
        database_images = [image for image in images if image.name in database.entries]
        tuning_images = sample_by_content_digest(database_images, COMPUTE_BUDGETS[settings.quality].max_tuning_images)
        predictor = replace(predictor, parameters=tune_parameters(predictor, tuning_images, executor))
    return SgpFitResult(predictor, notes=_describe_unused_annotations(annotations))


def load_predictor(state_dict: StateDict, classes: ClassTable, context: FeatureContext) -> Predictor:
    """Rebuild a predictor from the result of `Predictor.get_state_dict`."""
    return Predictor.from_state_dict(state_dict, classes, context)


def _describe_unused_annotations(annotations: DatasetAnnotations) -> list[str]:
    """Return a note for the user if some images have only tags or boxes, which SGP cannot use."""
    image_count = 0
    for image_annotations in annotations.images.values():
        if (image_annotations.tags or image_annotations.boxes) and not image_annotations.has_pixel_labels:
            image_count += 1
    if image_count == 0:
        return []
    return [f"sgp learns nothing from tags or boxes, which are the only labels on {image_count:,} of the images."]
