"""Conversion of SAM's low-resolution logits to polygon rings, which the page can draw and save at any resolution."""

from collections.abc import Sequence

import cv2
import numpy as np
from skimage.measure import find_contours, points_in_poly

from segsprout.core.arrays import Array

_MAX_SPECK_AREA = 8
"""In cells of the logits. Smaller islands and holes are usually noise."""


def trace_outline(logits: Array, clicks: Sequence[tuple[float, float]]) -> list[Array]:
    """Return the zero level of the (S, S) `logits`: the boundaries of the object and of its holes.

    Each ring is (N, 2) float (x, y). Like `clicks`, these are fractions of the width and the height. A tiny island or
    hole is omitted, unless it is the largest ring or contains one of `clicks`.
    """
    # The inner padding extends an object that the image's edge cuts beyond that edge, and the outer one closes it.
    padded = np.pad(np.pad(logits, 1, "edge"), 1, constant_values=-1)
    rings = [((contour[:, ::-1] - 1.5) / len(logits)).clip(0, 1) for contour in find_contours(padded, 0)]
    areas = [cv2.contourArea(ring.astype(np.float32)) * logits.size for ring in rings]
    min_area = min(_MAX_SPECK_AREA, max(areas, default=0))
    click_points = np.reshape(clicks, (-1, 2))
    return [
        ring
        for ring, area in zip(rings, areas, strict=True)
        if area >= min_area or points_in_poly(click_points, ring).any()
    ]
