"""The perimeter of an object in a bitmap, for pixels of any aspect ratio.

The outline along the pixel edges is simplified by the Douglas-Peucker algorithm, which turns a staircase into a slope
and keeps corners. Counting edges would overestimate a diagonal by 41%. scikit-image's estimators are 5% off on either
circles or rectangles, and need square pixels.
"""

import cv2
import numpy as np

from segsprout.core.arrays import Array

_TOLERANCE = 1.4
"""In pixels. The staircase of a straight line lies in a band that is narrower than √2."""


def measure_perimeter(bitmap: Array, pixel_width: float = 1, pixel_height: float = 1) -> float:
    """Return the length of the outlines of an (H, W) bool `bitmap`, including those of its holes."""
    # In the bitmap at twice the size, each border pixel touches exactly one corner of the original pixels.
    upsampled = bitmap.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(upsampled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    perimeter = 0.0
    for contour in contours:
        outline = (contour + 1) // 2
        polygon = cv2.approxPolyDP(outline, _TOLERANCE, closed=True)
        # An object that is thinner than the tolerance collapses to a line, which lacks its two ends.
        _, _, column_count, row_count = cv2.boundingRect(outline)
        is_rectangle = cv2.contourArea(outline) == (column_count - 1) * (row_count - 1)
        vertices = (outline if is_rectangle else polygon) * (pixel_width, pixel_height)
        perimeter += cv2.arcLength(vertices.astype(np.float32), closed=True)
    return perimeter
