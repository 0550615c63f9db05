"""The routes of the outline tool. The client side is static/outline_client.js, which documents the JSON fields.

They only propose outlines. The page saves one as an ordinary paint edit.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.features.object_prompts import MAX_PROMPT_COUNT, BoxPrompt, ClickPrompt, Prompt
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import Window
from segsprout.studio.errors import InvalidRequestError
from segsprout.studio.http_messages import (
    JsonObject,
    RequestParameters,
    parse_display_settings,
    parse_points,
    parse_window,
)
from segsprout.studio.outline_tracing import trace_outline
from segsprout.studio.outliner import ImageView, Outliner
from segsprout.studio.previews import PreviewCache

_MAX_PREFETCH_COUNT = 2
_COORDINATE_DECIMALS = 2


class OutlineRoutes:
    """One public method per route. `find_image` returns the image that a request's `key` names."""

    def __init__(
        self, outliner: Outliner, previews: PreviewCache, find_image: Callable[[RequestParameters], ImageSource]
    ) -> None:
        self._outliner = outliner
        self._previews = previews
        self._find_image = find_image

    def prefetch_views(self, parameters: RequestParameters) -> JsonObject:
        """Start to load the model and to encode `views`, and return the `OutlinerStatus` without waiting."""
        views = []
        for fields in parameters.get_required("views", list)[:_MAX_PREFETCH_COUNT]:
            # The next image may be missing or corrupt. The page shows that when the image is opened.
            with suppress(SegsproutError):
                views.append(self._parse_view(fields)[0])
        self._outliner.prefetch_views(views, retry=bool(parameters.get_optional("retry", bool)))
        status = self._outliner.status
        return {
            "state": status.state,
            "downloadFraction": status.download_fraction,
            "errorMessage": status.error_message,
        }

    def propose_outline(self, parameters: RequestParameters) -> JsonObject:
        """Return the `rings` of the object that `prompts` describe in `view`, or null while the model is not loaded.

        Prompts and rings are in pixels of the full image.
        """
        view, window = self._parse_view(parameters.get_required("view", dict))
        origin, size = np.array([window.left, window.top]), np.array([window.width, window.height])
        prompts = _parse_prompts(parameters.get_required("prompts", list), origin, size)
        if self._outliner.status.state != "ready":
            return {"rings": None}
        clicks = [(prompt.x, prompt.y) for prompt in prompts if isinstance(prompt, ClickPrompt)]
        rings = trace_outline(self._outliner.segment_object(view, prompts), clicks)
        return {"rings": [(origin + ring * size).round(_COORDINATE_DECIMALS).tolist() for ring in rings]}

    def _parse_view(self, fields: object) -> tuple[ImageView, Window]:
        """Read the parameters of a preview request, and return its view and the window of the image that it covers."""
        parameters = _parse_object(fields, "view")
        image = self._find_image(parameters)
        window = parse_window(parameters, image.shape)
        display = parse_display_settings(parameters)
        view = ImageView((image.digest, window, display), partial(self._previews.read_pixels, image, window, display))
        return view, window or Window.from_image_shape(image.shape)


def _parse_object(fields: object, name: str) -> RequestParameters:
    if not isinstance(fields, dict):
        raise InvalidRequestError(f"Each {name} must be a JSON object.")
    return RequestParameters(fields)


def _parse_prompts(items: list[object], origin: Array, size: Array) -> list[Prompt]:
    """Read clicks and boxes, and convert them to fractions of the window with the (x, y) `origin` and `size`."""
    if len(items) > MAX_PROMPT_COUNT:
        raise InvalidRequestError(
            f"An outline can have at most {MAX_PROMPT_COUNT} clicks and boxes. Apply it, and outline the rest apart."
        )
    prompts: list[Prompt] = []
    for fields in items:
        parameters = _parse_object(fields, "prompt")
        points = ((parse_points(parameters.get_required("points", list)) - origin) / size).clip(0, 1)
        is_additive = parameters.get_required("isAdditive", bool)
        left, top = points.min(axis=0).tolist()
        right, bottom = points.max(axis=0).tolist()
        prompts.append(
            ClickPrompt(left, top, is_additive)
            if len(points) == 1
            else BoxPrompt(left, top, right, bottom, is_additive)
        )
    if not prompts or not prompts[0].is_additive:
        raise InvalidRequestError("The first of the prompts must be additive.")
    return prompts
