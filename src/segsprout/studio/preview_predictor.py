"""Prediction on previews with the studio's current model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segsprout.core.arrays import Array, Mask
from segsprout.evaluation.uncertainty import Uncertainty
from segsprout.imaging.resize import resize_nearest
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import compute_downscaled_shape
from segsprout.jobs.model import Model
from segsprout.storage.annotation_store import AnnotationRecord
from segsprout.studio.errors import log_internal_error
from segsprout.studio.previews import MAX_THUMBNAIL_PIXELS, PreviewCache
from segsprout.studio.session import Session


@dataclass(frozen=True)
class PreviewPrediction:
    """The mask that the page shows for an image."""

    mask: Mask
    """(H, W) class ids at preview resolution. Annotated pixels keep their class; no-data has the ignore index."""
    generation: int
    """The generation of the model, or 0 if there was no usable model."""
    confidence: Array | None = None
    """The model's confidence map, from 0 to 1, possibly smaller than `mask`. None if the model was not run."""
    uncertainty: Uncertainty | None = None


@dataclass(frozen=True)
class ThumbnailPrediction:
    """The part of a `PreviewPrediction` that is kept for the gallery."""

    mask: Mask | None
    """Class ids at thumbnail resolution, or None if the prediction failed."""
    uncertainty: Uncertainty | None
    generation: int
    revision: str
    """The revision of the annotation record that the prediction used."""
    context: tuple[int, str | None]
    """The session's `class_generation` and the image's signature. The prediction is invalid once they change."""


class _CurrentModel(NamedTuple):
    """One tuple, so that other threads always read a model together with its generations."""

    model: Model | None
    generation: int
    class_generation: int


class PreviewPredictor:
    """Holds the current model and each image's latest thumbnail prediction. Predictions run on the calling thread."""

    def __init__(self, session: Session, previews: PreviewCache) -> None:
        self._session = session
        self._previews = previews
        self._current = _CurrentModel(None, generation=0, class_generation=0)
        self._thumbnail_predictions: dict[str, ThumbnailPrediction] = {}

    @property
    def has_model(self) -> bool:
        return self._get_usable_model()[0] is not None

    @property
    def generation(self) -> int:
        """The number of calls to `set_model` so far."""
        return self._current.generation

    def set_model(self, model: Model | None, class_generation: int = 0) -> None:
        """Replace or remove the model, whose ids are of `class_generation`. Only the trainer's thread may call this."""
        self._current = _CurrentModel(model, self.generation + 1, class_generation)

    def predict_preview(self, image: ImageSource, record: AnnotationRecord) -> PreviewPrediction:
        """Predict the preview of `image` given its annotations `record`, and update its thumbnail prediction."""
        context = self._get_context(image)
        model, generation = self._get_usable_model()
        prediction = self._run_model(model, generation, image, record)
        self._thumbnail_predictions[image.name] = ThumbnailPrediction(
            mask=resize_nearest(prediction.mask, compute_downscaled_shape(image.shape, MAX_THUMBNAIL_PIXELS)),
            uncertainty=prediction.uncertainty,
            generation=generation,
            revision=record.revision,
            context=context,
        )
        return prediction

    def get_thumbnail_prediction(self, image: ImageSource) -> ThumbnailPrediction | None:
        prediction = self._thumbnail_predictions.get(image.name)
        return prediction if prediction is not None and prediction.context == self._get_context(image) else None

    def is_thumbnail_outdated(self, image: ImageSource) -> bool:
        """Return whether the thumbnail prediction is missing, or is from an earlier model or annotation revision."""
        prediction = self.get_thumbnail_prediction(image)
        return (
            prediction is None
            or prediction.generation != self.generation
            or prediction.revision != self._session.get_record(image).revision
        )

    def refresh_thumbnail_prediction(self, image: ImageSource) -> None:
        """Update the thumbnail prediction. A failure is stored as a prediction without a mask, to prevent retries."""
        record = self._session.get_record(image)
        try:
            self.predict_preview(image, record)
        except Exception as error:
            # The page shows the error when the user opens the image.
            log_internal_error(error)
            self._thumbnail_predictions[image.name] = ThumbnailPrediction(
                mask=None,
                uncertainty=None,
                generation=self.generation,
                revision=record.revision,
                context=self._get_context(image),
            )

    def collect_uncertainties(self) -> dict[str, Uncertainty]:
        """Return the uncertainty of the latest prediction of each image that has one, by image name."""
        # Other threads insert predictions, so iterate over a copy.
        predictions = self._thumbnail_predictions.copy()
        return {name: item.uncertainty for name, item in predictions.items() if item.uncertainty is not None}

    def _get_context(self, image: ImageSource) -> tuple[int, str | None]:
        return self._session.class_generation, self._session.image_signatures.get(image.name)

    def _get_usable_model(self) -> tuple[Model | None, int]:
        """Return the model, or None if class ids have changed since it was trained, and its generation."""
        model, generation, class_generation = self._current
        return (model if class_generation == self._session.class_generation else None), generation

    def _run_model(
        self, model: Model | None, generation: int, image: ImageSource, record: AnnotationRecord
    ) -> PreviewPrediction:
        """Predict the unannotated pixels. Without a usable model, return the image's mask, or all ignored pixels."""
        classes = self._session.classes
        annotations = self._previews.load_annotations(image, record)
        preview = self._previews.get_preview(image)
        if model is None:
            label_map = None if annotations.mask is None else annotations.load_label_map()
            if label_map is None:
                label_map = np.full(preview.shape, classes.ignore_index, classes.dtype)
            return PreviewPrediction(label_map, generation=0)
        prediction = model.predictor.predict(preview, annotations)
        return PreviewPrediction(
            mask=np.asarray(prediction.mask, classes.dtype),
            generation=generation,
            confidence=prediction.confidence,
            uncertainty=Uncertainty.from_prediction(prediction),
        )
