"""Interactive segmentation of one object from a sequence of clicks and boxes.

The object consists of parts, each of which is one SAM mask that is added or subtracted. A box starts a new part. A
click refines the part that decides its pixel, or else the last additive part, and SAM also sees that part's last mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from segsprout.core.arrays import Array
from segsprout.features.sam2 import ImageEmbedding, PromptPoint, Sam2Model
from segsprout.features.sam2_onnx import PointLabel

MAX_PROMPT_COUNT = 60
"""The limit on the clicks and boxes of one object. A cache miss runs the decoder once for each."""


@dataclass(frozen=True)
class ClickPrompt:
    """A point on the object, or with `is_additive=False` off it. Coordinates are fractions of the image's sides."""

    x: float
    y: float
    is_additive: bool = True


@dataclass(frozen=True)
class BoxPrompt:
    """The bounding box of a part to add or to subtract. Coordinates are fractions of the image's sides."""

    left: float
    top: float
    right: float
    bottom: float
    is_additive: bool = True


Prompt: TypeAlias = ClickPrompt | BoxPrompt


@dataclass(frozen=True)
class _Part:
    """One SAM mask: the points that describe it, and its (S, S) logits."""

    is_additive: bool
    points: tuple[PromptPoint, ...]
    logits: Array

    def contains_click(self, click: ClickPrompt) -> bool:
        side = len(self.logits)
        row, column = np.clip([click.y * side, click.x * side], 0, side - 1).astype(int)
        return bool(self.logits[row, column] > 0)


class ObjectSegmenter:
    """Answers prompts on one encoded image. Thread-safe.

    The result depends only on the prompts. The steps of the last call are kept, so appending a prompt runs the decoder
    once, and removing the last prompt does not run it.
    """

    def __init__(self, model: Sam2Model, embedding: ImageEmbedding) -> None:
        self._model = model
        self._embedding = embedding
        self._parts_by_prefix: dict[tuple[Prompt, ...], list[_Part]] = {}

    def segment_object(self, prompts: Sequence[Prompt]) -> Array:
        """Return (S, S) float32 logits that cover the image, positive on the object. `prompts[0]` must be additive."""
        parts: list[_Part] = []
        parts_by_prefix = {}
        for count, prompt in enumerate(prompts, start=1):
            prefix = tuple(prompts[:count])
            parts = self._parts_by_prefix.get(prefix) or self._apply_prompt(parts, prompt)
            parts_by_prefix[prefix] = parts
        self._parts_by_prefix = parts_by_prefix

        logits = parts[0].logits
        for part in parts[1:]:
            logits = np.maximum(logits, part.logits) if part.is_additive else np.minimum(logits, -part.logits)
        return logits

    def _apply_prompt(self, parts: list[_Part], prompt: Prompt) -> list[_Part]:
        """Return a copy of `parts` in which one part is new or refined."""
        if isinstance(prompt, BoxPrompt):
            corners = (
                PromptPoint(prompt.left, prompt.top, PointLabel.BOX_TOP_LEFT),
                PromptPoint(prompt.right, prompt.bottom, PointLabel.BOX_BOTTOM_RIGHT),
            )
            return [*parts, self._predict_part(prompt.is_additive, corners)]
        if not parts:
            return [self._predict_part(True, (PromptPoint(prompt.x, prompt.y, PointLabel.POSITIVE),))]

        containing_indices = [index for index, part in enumerate(parts) if part.contains_click(prompt)]
        additive_indices = [index for index, part in enumerate(parts) if part.is_additive]
        index = max(containing_indices or additive_indices)
        part = parts[index]
        label = PointLabel.POSITIVE if prompt.is_additive == part.is_additive else PointLabel.NEGATIVE
        points = (*part.points, PromptPoint(prompt.x, prompt.y, label))
        return [*parts[:index], self._predict_part(part.is_additive, points, part.logits), *parts[index + 1 :]]

    def _predict_part(
        self, is_additive: bool, points: tuple[PromptPoint, ...], previous_logits: Array | None = None
    ) -> _Part:
        return _Part(is_additive, points, self._model.predict_logits(self._embedding, points, previous_logits))
