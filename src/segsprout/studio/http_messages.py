"""Parsing of the page's requests, and encoding of the responses. The client side is static/api.js."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import cv2
import numpy as np
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from segsprout.core.arrays import Array, Mask
from segsprout.imaging.windows import Window, compute_downscaled_shape
from segsprout.studio.display_settings import DisplaySettings
from segsprout.studio.errors import InvalidRequestError
from segsprout.studio.previews import MAX_DETAIL_PIXELS
from segsprout.studio.strokes import FilledShape, Stroke

Value = TypeVar("Value")
JsonObject = dict[str, Any]

_MAX_COORDINATE = 2**20
_MAX_STROKE_WIDTH = 20_000
_MAX_WINDOW_DIGITS = 8


@dataclass(frozen=True)
class RequestParameters:
    """The query parameters, JSON body fields and path parameters of a request. Later ones override earlier ones."""

    values: Mapping[str, Any]

    @classmethod
    def from_request(cls, request: Request, body: bytes) -> Self:
        try:
            fields = json.loads(body or "{}")
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise InvalidRequestError("The request body is not a JSON object.")
        return cls({**request.query_params, **fields, **request.path_params})

    def get_required(self, name: str, expected_type: type[Value]) -> Value:
        """Return a parameter of exactly `expected_type` (a bool is no int), or raise `InvalidRequestError`."""
        value = self.values.get(name)
        if type(value) is not expected_type:
            raise InvalidRequestError(f"The request parameter {name!r} must be of type {expected_type.__name__}.")
        return value

    def get_optional(self, name: str, expected_type: type[Value]) -> Value | None:
        """Like `get_required`, but return None for a parameter that is missing or null."""
        return None if self.values.get(name) is None else self.get_required(name, expected_type)


def parse_points(value: object) -> Array:
    """Convert a non-empty list of [x, y] pairs to an (N, 2) float array."""
    try:
        points = np.array(value, float)
    except (ValueError, TypeError, OverflowError):
        points = np.empty(0)
    if points.ndim != 2 or points.shape[1] != 2 or not (np.abs(points) < _MAX_COORDINATE).all():
        raise InvalidRequestError(
            f"The points must be a list of [x, y] pairs with magnitudes below {_MAX_COORDINATE:,}."
        )
    return points


def parse_stroke(parameters: RequestParameters) -> Stroke | FilledShape:
    """Read a "paint" edit: `class`, and either `rings`, or `points` and `width`, which is clipped to its range."""
    class_id = parameters.get_optional("class", int)
    if rings := parameters.get_optional("rings", list):
        return FilledShape(tuple(parse_points(ring) for ring in rings), class_id)
    points = parse_points(parameters.get_required("points", list))
    width = min(max(parameters.get_required("width", int), 1), _MAX_STROKE_WIDTH)
    return Stroke(points, width, class_id)


def parse_window(parameters: RequestParameters, image_shape: tuple[int, int]) -> Window | None:
    """Read the optional `window=top,left,height,width`, in pixels of an image of `image_shape` (H, W).

    The returned window downscales its contents to at most `MAX_DETAIL_PIXELS`.
    """
    text = parameters.get_optional("window", str)
    if text is None:
        return None
    numbers = text.split(",")
    if len(numbers) != 4 or not all(number.isdecimal() and len(number) <= _MAX_WINDOW_DIGITS for number in numbers):
        raise InvalidRequestError(f"The window {text!r} is not of the form top,left,height,width.")
    top, left, height, width = map(int, numbers)
    image_height, image_width = image_shape
    if height == 0 or width == 0 or top + height > image_height or left + width > image_width:
        raise InvalidRequestError(f"The window {text!r} is empty or not inside the image.")
    return Window(top, left, height, width, compute_downscaled_shape((height, width), MAX_DETAIL_PIXELS))


def parse_display_settings(parameters: RequestParameters) -> DisplaySettings:
    """Read the optional `bands=red,green,blue`, `contrast=low,high` and `auto=1`."""
    bands = parameters.get_optional("bands", str)
    if bands is not None and not re.fullmatch(r"\d{1,5},\d{1,5},\d{1,5}", bands):
        raise InvalidRequestError(f"The bands {bands!r} are not of the form red,green,blue.")
    contrast = parameters.get_optional("contrast", str) or "0,100"
    match = re.fullmatch(r"(\d{1,3}),(\d{1,3})", contrast)
    if match is None or int(match[1]) >= int(match[2]):
        raise InvalidRequestError(f"The contrast {contrast!r} is not of the form low,high with low below high.")
    return DisplaySettings(
        bands=None if bands is None else tuple(map(int, bands.split(","))),
        low=int(match[1]),
        high=int(match[2]),
        is_auto=parameters.get_optional("auto", str) == "1",
    )


class AsciiJSONResponse(JSONResponse):
    """JSON with non-ASCII characters escaped, since a file name can contain surrogates that UTF-8 cannot encode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode("ascii")


def create_label_map_response(
    label_map: Mask, metadata: Mapping[str, Any], confidence: Array | None = None
) -> Response:
    """Encode an (H, W) label map as raw bytes, with its shape and `metadata` as JSON in the header X-Label-Map.

    `confidence`, a map from 0 to 1 of any resolution, is appended as (H, W) uint8 values of 255 * (1 - confidence).
    """
    height, width = label_map.shape
    content = label_map.tobytes()
    if confidence is not None:
        uncertainty = np.clip(255 * (1 - confidence), 0, 255).astype(np.uint8)
        content += cv2.resize(uncertainty, (width, height)).tobytes()
    header = json.dumps({"height": height, "width": width, "bytesPerPixel": label_map.itemsize, **metadata})
    return Response(content, headers={"X-Label-Map": header}, media_type="application/octet-stream")
