"""The fitted sprout model: encode an image, classify its tokens, and decode the result to pixels."""

from dataclasses import dataclass

import cv2
import numpy as np

from segsprout.core.annotations import NO_ANNOTATIONS, ImageAnnotations
from segsprout.core.arrays import Array
from segsprout.core.classes import ClassTable
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext, Prediction, StateDict
from segsprout.methods.sprout.bands import select_bands
from segsprout.methods.sprout.coarse_decoder import ColorMap
from segsprout.methods.sprout.config import SproutConfig
from segsprout.methods.sprout.encoder import FeatureEncoder, TokenFeatures
from segsprout.methods.sprout.ignore_regions import predict_annotation_probability
from segsprout.methods.sprout.interactive_correction import correct_with_scribbles
from segsprout.methods.sprout.pixel_decoder import DecodedLabels, PixelDecoder, PixelMap
from segsprout.methods.sprout.pixel_features import ScaleSpace
from segsprout.methods.sprout.serialization import (
    add_key_prefix,
    deserialize_config,
    load_network,
    select_by_prefix,
    serialize_config,
)
from segsprout.methods.sprout.smoothing import predict_smoothed_proba
from segsprout.solvers.mlp import MLPClassifier
from segsprout.solvers.pca import PCATransform

_CONFIDENCE_CELLS_PER_PATCH_SIDE = 2
"""Resolution of `Prediction.confidence`."""

# Stored keys, and prefixes of the keys of stored arrays. They are part of the model format and must not change.
CONFIG_KEY = "config"
_CHOICES_KEY = "choices"
_CLASS_IDS_KEY = "ids"
_REFERENCE_EMBEDDINGS_KEY = "familiar"
_CLASS_PURITIES_KEY = "purities"
_COMPONENT_RANGES_KEY = "component_ranges"
_PCA_PREFIX = "projection."
_TOKEN_CLASSIFIER_PREFIX = "proposal."
_IGNORE_CLASSIFIER_PREFIX = "omissions."
_BAND_TRANSFORM_PREFIX = "bands."
_REFINER_PREFIX = "refiner."
_PIXEL_CLASSIFIER_PREFIX = "pixel_classifier."


@dataclass(frozen=True, kw_only=True)
class SproutPredictor:
    """The `Predictor` of the sprout method."""

    config: SproutConfig
    encoder: FeatureEncoder
    classes: ClassTable
    class_ids: Array
    """(C,) ascending ids of the classes that had training samples, in the order of the classifiers' outputs."""
    token_classifier: MLPClassifier
    band_transform: PCATransform | None
    """Maps the bands to the components of the pixel stream. None if the model had no pixel labels."""
    decoder: PixelDecoder
    ignore_classifier: MLPClassifier | None
    reference_embeddings: Array
    """(N, width) embeddings of labeled images. Novelty is the cosine distance to the nearest one."""

    def predict(
        self, image: ImageSource, annotations: ImageAnnotations = NO_ANNOTATIONS, with_probabilities: bool = False
    ) -> Prediction:
        """Segment `image` on the calling thread. Scribbles in `annotations` correct the prediction."""
        decoded = image.decode()
        tokens = self.encoder.encode_image(image, decoded)
        probabilities = predict_smoothed_proba(self.token_classifier, tokens, self.config.smoothing)
        return self.decode_prediction(decoded, tokens, probabilities, annotations, with_probabilities)

    def decode_prediction(
        self,
        decoded: DecodedImage,
        tokens: TokenFeatures,
        probabilities: Array,
        annotations: ImageAnnotations,
        with_probabilities: bool = False,
    ) -> Prediction:
        """Convert (M, C) token `probabilities` to a prediction with a mask of the size of `decoded`.

        The scribbles in `annotations` correct the probabilities first, unless they lie on a mask.
        """
        pixel_map = self.filter_image(decoded, tokens.patch_to_token.shape)
        class_ids = self.class_ids
        if annotations.scribbles is not None and annotations.mask is None:
            class_ids, probabilities = correct_with_scribbles(
                probabilities, class_ids, tokens, annotations.scribbles(), self.decoder, pixel_map
            )
        result = self.decode_pixels(decoded, pixel_map, probabilities[tokens.patch_to_token], with_probabilities)

        class_probabilities = None
        if result.probabilities is not None:
            class_probabilities = np.zeros((*result.confidence.shape, len(self.classes)), np.float32)
            class_probabilities[..., class_ids] = result.probabilities
        expected_area_fractions = np.zeros(len(self.classes), np.float32)
        expected_area_fractions[class_ids] = probabilities[tokens.patch_to_token].mean(axis=(0, 1))
        annotation_probability = None
        if self.ignore_classifier is not None:
            annotation_probability = predict_annotation_probability(tokens, self.ignore_classifier)
        confidence_size = [_CONFIDENCE_CELLS_PER_PATCH_SIDE * side for side in tokens.patch_to_token.shape[::-1]]
        max_similarity = (self.reference_embeddings @ tokens.embedding).max(initial=0)
        return Prediction(
            mask=class_ids.astype(self.classes.dtype).take(result.class_indices),
            confidence=cv2.resize(result.confidence, confidence_size, interpolation=cv2.INTER_AREA),
            novelty=float(np.clip(1 - max_similarity, 0, 1)),
            annotation_probability=annotation_probability,
            probabilities=class_probabilities,
            expected_area_fractions=expected_area_fractions,
        )

    def filter_image(self, decoded: DecodedImage, grid_shape: tuple[int, ...]) -> PixelMap:
        """Compute the colors and, if the decoder reads it, the scale space of an image with this patch grid."""
        scale_space = None
        if self.band_transform is not None and self.decoder.uses_pixel_stream:
            bands = select_bands(decoded, len(self.band_transform.basis))
            scale_space = ScaleSpace.from_bands(bands, self.band_transform)
        return PixelMap(ColorMap.from_image(decoded.rgb, grid_shape, self.config.coarse_decoder), scale_space)

    def decode_pixels(
        self, decoded: DecodedImage, pixel_map: PixelMap, patch_probabilities: Array, with_probabilities: bool
    ) -> DecodedLabels:
        """Label every pixel, given (rows, columns, C) probabilities that may have columns for additional classes."""
        decoder = self.decoder
        if patch_probabilities.shape[2] > len(self.class_ids):
            # The pixel stream has no weights for a class that only this image's labels show.
            decoder = PixelDecoder(config=self.config, class_purities=np.ones(patch_probabilities.shape[2], np.float32))
        return decoder.decode(pixel_map, patch_probabilities, with_probabilities)

    def get_state_dict(self) -> StateDict:
        """Return the configuration, the choices of the held-out labels, and the weights under their stored keys."""
        arrays = {
            _CLASS_IDS_KEY: self.class_ids,
            _CLASS_PURITIES_KEY: self.decoder.class_purities,
            _REFERENCE_EMBEDDINGS_KEY: self.reference_embeddings,
        }
        if self.decoder.component_ranges is not None:
            arrays[_COMPONENT_RANGES_KEY] = self.decoder.component_ranges
        parts: dict[str, PCATransform | MLPClassifier | None] = {
            _PCA_PREFIX: self.encoder.pca,
            _TOKEN_CLASSIFIER_PREFIX: self.token_classifier,
            _IGNORE_CLASSIFIER_PREFIX: self.ignore_classifier,
            _BAND_TRANSFORM_PREFIX: self.band_transform,
            _REFINER_PREFIX: self.decoder.refiner,
            _PIXEL_CLASSIFIER_PREFIX: self.decoder.pixel_classifier,
        }
        for prefix, part in parts.items():
            if part is not None:
                arrays |= add_key_prefix(prefix, part.to_arrays())
        choices = {
            "patch_count": self.config.encoder.passes[0].patch_count,
            "token_stream_weight": 1 - self.decoder.pixel_weight,
            "pixel_stream_weight": self.decoder.pixel_weight,
            "inverse_temperature": self.decoder.inverse_temperature,
        }
        return StateDict({CONFIG_KEY: serialize_config(self.config), _CHOICES_KEY: choices}, arrays)

    @classmethod
    def from_state_dict(cls, state_dict: StateDict, classes: ClassTable, context: FeatureContext) -> "SproutPredictor":
        """Invert `get_state_dict`."""
        config = deserialize_config(state_dict.values[CONFIG_KEY])
        choices = state_dict.values[_CHOICES_KEY]
        arrays = state_dict.arrays

        band_arrays = select_by_prefix(_BAND_TRANSFORM_PREFIX, arrays)
        pca = PCATransform.from_arrays(select_by_prefix(_PCA_PREFIX, arrays))
        return cls(
            config=config,
            encoder=FeatureEncoder(config.encoder, pca, context),
            classes=classes,
            class_ids=arrays[_CLASS_IDS_KEY],
            token_classifier=MLPClassifier.from_arrays(select_by_prefix(_TOKEN_CLASSIFIER_PREFIX, arrays)),
            band_transform=PCATransform.from_arrays(band_arrays) if band_arrays else None,
            decoder=PixelDecoder(
                config=config,
                class_purities=arrays[_CLASS_PURITIES_KEY],
                component_ranges=arrays.get(_COMPONENT_RANGES_KEY),
                refiner=load_network(_REFINER_PREFIX, arrays),
                pixel_classifier=load_network(_PIXEL_CLASSIFIER_PREFIX, arrays),
                pixel_weight=choices["pixel_stream_weight"],
                inverse_temperature=choices["inverse_temperature"],
            ),
            ignore_classifier=load_network(_IGNORE_CLASSIFIER_PREFIX, arrays),
            reference_embeddings=arrays[_REFERENCE_EMBEDDINGS_KEY],
        )
