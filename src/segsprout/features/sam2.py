"""SAM 2.1 tiny: encodes an image once, and then segments an object in it from clicks or a box."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import cv2
import numpy as np

from segsprout.core.arrays import Array, Rgb
from segsprout.features.onnx_runtime import Runtime
from segsprout.features.sam2_onnx import (
    EMBEDDING_NAMES,
    MASK_STRIDE,
    PointLabel,
    build_decoder_graph,
    build_encoder_graph,
)
from segsprout.features.weights import Checkpoint, ProgressCallback
from segsprout.imaging.resize import resize_image

CHECKPOINT = Checkpoint(
    repository="facebook/sam2.1-hiera-tiny",
    revision="de431c4043854a71d8101e17995dfe596bf101a5",
    sha256="48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
)

# The published model's test of whether its single-mask output is stable.
_STABILITY_LOGIT_OFFSET = 0.05
_MIN_STABILITY = 0.98
_MAX_PREVIOUS_LOGIT = 32

ImageEmbedding: TypeAlias = Mapping[str, Array]
"""The float16 feature maps of one image, by the names in `EMBEDDING_NAMES`."""


class PromptPoint(NamedTuple):
    """A click or a corner of a box. `x` and `y` are fractions of the image's width and height."""

    x: float
    y: float
    label: PointLabel


@dataclass(frozen=True)
class Sam2Model:
    """The network. Its methods may be called from any thread, and compute on that thread.

    Attributes:
        runtime: The source of the weights. The graphs run on the CPU, whatever its device.
        input_size: The side of the square to which images are stretched, a multiple of 32. The model was trained at
            1024. The encoder's cost grows faster than the square of this value.
    """

    runtime: Runtime
    input_size: int = 672

    @property
    def cache_namespace(self) -> str:
        """The `kind` under which a `FeatureCache` stores this model's embeddings."""
        return f"{CHECKPOINT.name}-{self.input_size}"

    def fetch_weights(self, on_progress: ProgressCallback | None = None) -> None:
        """Download the weights unless they are present, or raise `SegsproutError`. See `Checkpoint.resolve_path`."""
        CHECKPOINT.resolve_path(self.runtime.weights, on_progress)

    def has_weights(self) -> bool:
        """Return whether `fetch_weights` would succeed without a download."""
        return CHECKPOINT.find_path(self.runtime.weights) is not None

    def open_sessions(self) -> None:
        """Build and load both graphs now instead of on first use."""
        self._get_encoder()
        self._get_decoder()

    def encode_image(self, image: Rgb) -> ImageEmbedding:
        """Compute the embedding of an (H, W, 3) uint8 image."""
        size = self.input_size
        # One axis at a time, because an elongated image is downscaled along one and upscaled along the other.
        for height, width in ((len(image), size), (size, size)):
            image = resize_image(image, height, width, upscale_interpolation=cv2.INTER_LINEAR)
        outputs = self._get_encoder().run(EMBEDDING_NAMES, {"image": image.astype(np.float32)})
        return {name: output.astype(np.float16) for name, output in zip(EMBEDDING_NAMES, outputs, strict=True)}

    def predict_logits(
        self, embedding: ImageEmbedding, points: tuple[PromptPoint, ...], previous_logits: Array | None = None
    ) -> Array:
        """Segment the object that `points` describe.

        `previous_logits` is the result for the same object before its last click, if there is one.
        Returns (input_size / 4, input_size / 4) float32 logits that cover the image, positive on the object.
        """
        mask_side = self.input_size // MASK_STRIDE
        has_previous_logits = previous_logits is not None
        if previous_logits is None:
            previous_logits = np.zeros((mask_side, mask_side), np.float32)
        inputs = {
            **embedding,
            "points": [(point.x, point.y) for point in points],
            "labels": [point.label for point in points],
            "previous_logits": previous_logits.clip(-_MAX_PREVIOUS_LOGIT, _MAX_PREVIOUS_LOGIT),
            "has_previous_logits": [has_previous_logits],
        }
        inputs = {name: np.asarray(value, np.float32) for name, value in inputs.items()}
        logits, scores = self._get_decoder().run(["logits", "scores"], inputs)
        # A single click is ambiguous, so the best of the three alternatives is used for it.
        mask_index = 0 if len(points) > 1 and _is_stable(logits[0]) else 1 + scores[1:].argmax()
        return np.array(logits[mask_index])

    def _get_encoder(self) -> Any:
        return self._get_session("encoder", build_encoder_graph)

    def _get_decoder(self) -> Any:
        return self._get_session("decoder", build_decoder_graph)

    def _get_session(self, name: str, build_graph: Callable[..., bytes]) -> Any:
        runtime = replace(self.runtime, device="cpu")
        return runtime.get_session(
            CHECKPOINT, f"{name}-{self.input_size}", partial(build_graph, input_size=self.input_size)
        )


def _is_stable(logits: Array) -> bool:
    """Return whether the mask's area hardly changes when the threshold moves around 0."""
    inner_area = np.count_nonzero(logits > _STABILITY_LOGIT_OFFSET)
    outer_area = np.count_nonzero(logits > -_STABILITY_LOGIT_OFFSET)
    return bool(inner_area >= _MIN_STABILITY * outer_area)
