"""Previews: images and annotations at the resolution at which the studio shows, trains and predicts.

An image of up to `DOWNSCALED_PIXELS` (about one megapixel) is its own preview. A larger one is downscaled to that size.
"""

import threading
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import cv2
from cachetools import LRUCache

from segsprout.core.annotations import ImageAnnotations
from segsprout.core.arrays import Mask, Rgb
from segsprout.core.errors import SegsproutError
from segsprout.imaging.colormap import blend_label_overlay
from segsprout.imaging.decoded import DecodedImage
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.thumbnails import make_thumbnail
from segsprout.imaging.window_decoder import WindowDecoder
from segsprout.imaging.windows import (
    DOWNSCALED_PIXELS,
    ImageCrop,
    Window,
    compute_downscaled_shape,
    count_pixels,
    preload_annotations,
)
from segsprout.storage.annotation_store import AnnotationRecord
from segsprout.storage.class_colors import parse_hex_colors
from segsprout.studio.display_settings import DEFAULT_DISPLAY, DisplaySettings
from segsprout.studio.session import Session

MAX_THUMBNAIL_PIXELS = 200 * 140
MAX_DETAIL_PIXELS = 3 * DOWNSCALED_PIXELS
"""The size limit of a detail crop: the window of a large image that the page has zoomed in on."""

_PREVIEW_JPEG_QUALITY = 95
_DETAIL_JPEG_QUALITY = 92
_THUMBNAIL_JPEG_QUALITY = 85


@dataclass(frozen=True)
class _ImageKey:
    """A cache key for an image, which changes when its file is replaced."""

    name: str
    signature: str | None
    image: ImageSource = field(compare=False)


class PreviewCache:
    """Creates previews and thumbnails, and caches them so that a stroke on a large image does not decode it again.

    Methods may be called from any thread.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._get_preview = lru_cache(maxsize=None)(self._create_preview)
        self._get_thumbnail = lru_cache(maxsize=512)(self._create_thumbnail)
        self._get_decoded_preview = lru_cache(maxsize=1)(self._decode_preview)
        self._get_decoder = lru_cache(maxsize=1)(self._create_decoder)
        self._annotations: LRUCache[Hashable, ImageAnnotations] = LRUCache(maxsize=64)
        # The locks are held while decoding, so that concurrent requests for one image decode it only once.
        self._full_image_lock = threading.Lock()
        self._annotations_lock = threading.Lock()

    def get_preview(self, image: ImageSource) -> ImageSource:
        """Return the lazily decoded preview. Raises `SegsproutError` if the image's header cannot be read."""
        return self._get_preview(self._make_key(image))

    def get_readable_previews(self, images: Iterable[ImageSource]) -> list[ImageSource]:
        """Return the previews of those `images` whose header can be read, in order."""
        previews = []
        for image in images:
            with suppress(SegsproutError):
                previews.append(self.get_preview(image))
        return previews

    def make_lazy_annotations(self, image: ImageSource, record: AnnotationRecord) -> ImageAnnotations:
        """Return the merged annotations at preview resolution. Their label maps are decoded on each access."""
        annotations = self._session.merge_annotations(image, record)
        if count_pixels(image.shape) <= DOWNSCALED_PIXELS:
            return annotations
        return Window.from_image_shape(image.shape).extract_annotations(annotations, keep_tags=True)

    def load_annotations(self, image: ImageSource, record: AnnotationRecord) -> ImageAnnotations:
        """Like `make_lazy_annotations`, but with the label maps decoded and cached."""
        edited_masks = self._session.edited_masks
        cache_key = (
            self._make_key(image),
            record,
            self._session.class_generation,
            self._session.input_label_version,
            edited_masks.signatures.get(image.name),
            image.name in edited_masks.loaders,
        )
        with self._annotations_lock:
            if cache_key not in self._annotations:
                self._annotations[cache_key] = preload_annotations(self.make_lazy_annotations(image, record))
            return self._annotations[cache_key]

    def load_scribbles(self, image: ImageSource, record: AnnotationRecord, window: Window | None) -> Mask | None:
        """Return the merged scribbles of the preview, or of `window` of the full image. None if the image has none."""
        if window is None:
            load_label_map = self.load_annotations(image, record).scribbles
            return None if load_label_map is None else load_label_map()
        load_label_map = self._session.merge_annotations(image, record).scribbles
        return None if load_label_map is None else window.extract_scribbles(load_label_map())

    def read_pixels(self, image: ImageSource, window: Window | None, display: DisplaySettings) -> Rgb:
        """Return the pixels that the page shows: of the preview, or of `window` of the full image."""
        key = self._make_key(image)
        if window is None and display == DEFAULT_DISPLAY:
            return self.get_preview(image).read()
        if window is None:
            decoded = self._get_decoded_preview(key)
        else:
            with self._full_image_lock:
                decoder = self._get_decoder(key)
                if display == DEFAULT_DISPLAY:
                    return window.extract_image(decoder.rgb)
                decoded = decoder.extract_window(window)
        return display.render_image(decoded, display.compute_limits(self._get_decoded_preview(key)))

    def encode_preview(self, image: ImageSource, window: Window | None, display: DisplaySettings) -> bytes:
        """Return the result of `read_pixels` as a JPEG."""
        quality = _PREVIEW_JPEG_QUALITY if window is None else _DETAIL_JPEG_QUALITY
        return _encode_jpeg(self.read_pixels(image, window, display), quality)

    def encode_thumbnail(self, image: ImageSource, mask: Mask | None, display: DisplaySettings) -> bytes:
        """Return a JPEG of the thumbnail, overlaid with `mask`, a label map of the thumbnail's shape."""
        pixels = self._get_thumbnail(self._make_key(image), display)
        class_colors = self._session.class_colors
        if mask is not None and class_colors:
            pixels = blend_label_overlay(pixels, mask, parse_hex_colors(class_colors))
        return _encode_jpeg(pixels, _THUMBNAIL_JPEG_QUALITY)

    def _make_key(self, image: ImageSource) -> _ImageKey:
        with self._session.lock:
            current_image = self._session.images_by_name.get(image.name, image)
            return _ImageKey(image.name, self._session.image_signatures.get(image.name), current_image)

    def _create_preview(self, key: _ImageKey) -> ImageSource:
        image = key.image
        if count_pixels(image.shape) <= DOWNSCALED_PIXELS:
            return image
        feature_cache = self._session.context.feature_context.cache
        return ImageCrop(image.name, image, Window.from_image_shape(image.shape), feature_cache)

    def _create_thumbnail(self, key: _ImageKey, display: DisplaySettings) -> Rgb:
        shape = compute_downscaled_shape(key.image.shape, MAX_THUMBNAIL_PIXELS)
        if display == DEFAULT_DISPLAY:
            return make_thumbnail(key.image, shape)
        decoded = self._decode_preview(key)
        pixels = display.render_image(decoded, display.compute_limits(decoded))
        return Window(0, 0, pixels.shape[0], pixels.shape[1], shape).extract_image(pixels)

    def _decode_preview(self, key: _ImageKey) -> DecodedImage:
        return self._get_preview(key).decode()

    def _create_decoder(self, key: _ImageKey) -> WindowDecoder:
        return WindowDecoder(key.image)


def _encode_jpeg(pixels: Rgb, quality: int) -> bytes:
    """Encode (H, W, 3) uint8 RGB pixels as a JPEG without chroma subsampling."""
    parameters = [cv2.IMWRITE_JPEG_QUALITY, quality]
    parameters += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), parameters)
    return encoded.tobytes()
