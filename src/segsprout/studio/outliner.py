"""The state behind the outline tool: loads SAM, encodes views in the background, and caches their embeddings."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from cachetools import LRUCache

from segsprout.core.arrays import Array, Rgb
from segsprout.features.object_prompts import ObjectSegmenter, Prompt
from segsprout.features.sam2 import Sam2Model
from segsprout.methods.base import FeatureContext
from segsprout.studio.errors import format_error, log_internal_error

_CACHED_VIEW_COUNT = 12


@dataclass(frozen=True)
class ImageView:
    """An image or a window of it, as the page displays it. Views with equal `cache_key` have equal pixels."""

    cache_key: Hashable
    read_pixels: Callable[[], Rgb]


@dataclass(frozen=True)
class OutlinerStatus:
    """The state of the model. It is "idle" until `Outliner` starts to load it."""

    state: Literal["idle", "loading", "ready", "failed"]
    download_fraction: float | None = None
    """From 0 to 1 while the weights are being downloaded."""
    error_message: str = ""


@dataclass
class _CacheEntry:
    """`lock` is held while the view is encoded, so that a click and the background thread do not both encode it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    segmenter: ObjectSegmenter | None = None


class Outliner:
    """Segments objects in views. Methods may be called from any thread.

    Nothing is downloaded until the page first prefetches a view. One background thread loads the model and encodes the
    prefetched views, so the other cores remain for painting and training.
    """

    def __init__(self, context: FeatureContext) -> None:
        self.status = OutlinerStatus("idle")
        self._model = Sam2Model(context.runtime)
        self._feature_cache = context.cache
        # `_condition` protects the next three fields, and the transition to the state "loading".
        self._condition = threading.Condition()
        self._entries: LRUCache[Hashable, _CacheEntry] = LRUCache(_CACHED_VIEW_COUNT)
        self._pending_views: deque[ImageView] = deque()
        self._is_closed = False
        # Held by the background thread while it runs native code, during which the interpreter must not exit.
        self._compute_lock = threading.Lock()

    def preload_model(self) -> None:
        """Load the model in the background if its weights are present, so that the first click need not wait for it."""

        def load_if_present() -> None:
            if self._model.has_weights():
                self._start_loading(retry=False)

        threading.Thread(target=load_if_present, daemon=True).start()

    def prefetch_views(self, views: Iterable[ImageView], *, retry: bool = False) -> None:
        """Have `views` encoded in the background, in order, instead of those of earlier calls.

        The first call starts to load the model. After a failure, only a call with `retry` does so again.
        """
        with self._condition:
            self._pending_views = deque(views)
            self._condition.notify()
        self._start_loading(retry)

    def segment_object(self, view: ImageView, prompts: Sequence[Prompt]) -> Array:
        """Return the logits of `ObjectSegmenter.segment_object`. The state must be "ready".

        A view that has not been prefetched is encoded on the calling thread.
        """
        return self._get_segmenter(view).segment_object(prompts)

    def close(self) -> None:
        """Stop the background thread. This waits for its computation, but not for a download."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        with self._compute_lock:
            pass

    def _start_loading(self, retry: bool) -> None:
        with self._condition:
            if self.status.state == "idle" or (retry and self.status.state == "failed"):
                self.status = OutlinerStatus("loading")
                threading.Thread(target=self._run_background_thread, daemon=True).start()

    def _run_background_thread(self) -> None:
        try:
            self._model.fetch_weights(self._set_download_fraction)
            self.status = OutlinerStatus("loading")
            self._compute_unless_closed(self._model.open_sessions)
        except Exception as error:
            log_internal_error(error)
            self.status = OutlinerStatus("failed", error_message=format_error(error))
            return
        self.status = OutlinerStatus("ready")
        while (view := self._wait_for_view()) is not None:
            # A click on the view raises the error again, and the page then shows it.
            with suppress(Exception):
                self._compute_unless_closed(partial(self._get_segmenter, view))

    def _set_download_fraction(self, fraction: float) -> None:
        self.status = OutlinerStatus("loading", download_fraction=fraction)

    def _compute_unless_closed(self, compute: Callable[[], object]) -> None:
        with self._compute_lock:
            if not self._is_closed:
                compute()

    def _wait_for_view(self) -> ImageView | None:
        """Return the next view to encode, or None after `close`."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or self._pending_views)
            return None if self._is_closed else self._pending_views.popleft()

    def _get_segmenter(self, view: ImageView) -> ObjectSegmenter:
        """Return the view's segmenter from memory, or create it from the disk cache or by running the encoder."""
        with self._condition:
            entry = self._entries.setdefault(view.cache_key, _CacheEntry())
        with entry.lock:
            if entry.segmenter is None:
                pixels = view.read_pixels()
                digest = hashlib.sha256(f"{pixels.shape}".encode() + pixels.tobytes()).hexdigest()
                encode_image = partial(self._model.encode_image, pixels)
                embedding = self._feature_cache.get_or_compute(self._model.cache_namespace, digest, encode_image)
                entry.segmenter = ObjectSegmenter(self._model, embedding)
            return entry.segmenter
