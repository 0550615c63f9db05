"""A substitute for `Sam2Model` that needs no weights. An object is a connected region of similar color."""

import threading
import uuid

import cv2
import numpy as np
from skimage.measure import label

from segsprout.features.sam2_onnx import PointLabel

_MAX_COLOR_DISTANCE = 45


class FakeSam2Model:
    """A click adds or removes the region under it, and a box adds its whole area.

    Attributes:
        download_error: If set, `fetch_weights` raises it.
        can_finish_download: While it is cleared, `fetch_weights` blocks at a progress of 40%.
        can_encode: While it is cleared, `encode_image` blocks.
        encoded_images: The argument of each call of `encode_image`.
        previous_logits_log: The `previous_logits` of each call of `predict_logits`.
    """

    def __init__(self):
        # A namespace of its own isolates each test from the session's disk cache.
        self.cache_namespace = f"fake-sam-{uuid.uuid4().hex}"
        self.download_error = None
        self.download_count = 0
        self.can_finish_download = threading.Event()
        self.can_encode = threading.Event()
        self.encoded_images = []
        self.previous_logits_log = []
        self.unblock_calls()

    def unblock_calls(self):
        self.can_finish_download.set()
        self.can_encode.set()

    def fetch_weights(self, on_progress=lambda fraction: None):
        self.download_count += 1
        if self.download_error:
            raise self.download_error
        on_progress(0.4)
        self.can_finish_download.wait()

    def open_sessions(self):
        pass

    def encode_image(self, image):
        self.encoded_images.append(image)
        self.can_encode.wait()
        side = max(image.shape[:2])
        return {"colors": cv2.resize(image, (side, side), interpolation=cv2.INTER_NEAREST_EXACT).astype(np.float32)}

    def predict_logits(self, embedding, points, previous_logits=None):
        self.previous_logits_log.append(previous_logits)
        colors = embedding["colors"]
        side = len(colors)
        mask = np.zeros((side, side), bool)
        for index, point in enumerate(points):
            if point.label == PointLabel.BOX_TOP_LEFT:
                end = points[index + 1]
                mask[round(point.y * side) : round(end.y * side), round(point.x * side) : round(end.x * side)] = True
            elif point.label != PointLabel.BOX_BOTTOM_RIGHT:
                pixel = min(int(point.y * side), side - 1), min(int(point.x * side), side - 1)
                regions = label(np.abs(colors - colors[pixel]).max(axis=2) < _MAX_COLOR_DISTANCE)
                mask[regions == regions[pixel]] = point.label == PointLabel.POSITIVE
        return np.where(mask, 5, -5).astype(np.float32)
