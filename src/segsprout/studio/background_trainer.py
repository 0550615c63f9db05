"""The background thread that keeps the model, the suggestions and the thumbnail predictions up to date."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.executor import ThreadExecutor
from segsprout.core.sampling import sample_by_hash
from segsprout.imaging.sources import ImageSource
from segsprout.jobs.dataset import Dataset
from segsprout.jobs.model import train_model
from segsprout.studio.errors import format_error, log_internal_error
from segsprout.studio.preview_predictor import PreviewPredictor
from segsprout.studio.previews import PreviewCache
from segsprout.studio.session import Session
from segsprout.studio.suggestions import SuggestionSelector

DEFAULT_RETRAIN_DELAY_SECONDS = 1.0
_IDLE_POLL_SECONDS = 0.05
_RANKING_SAMPLE_SIZE = 300
"""The number of images that each new model predicts, so that the review list can rank them by uncertainty."""
_MAX_IMAGES_FOR_FAST_FIRST_MODEL = 3

ModelState = Literal["waiting", "training", "ready", "failed"]
"""The state is "waiting" while the annotations contain fewer than two classes."""


class _TaskCancelledError(Exception):
    """Raised from the progress callback to abandon a task. The task starts again later."""


@dataclass(frozen=True)
class TrainerStatus:
    """A snapshot of the trainer's state."""

    model_state: ModelState
    error_message: str
    """Why the last training or suggestion round failed. Empty if it succeeded."""
    suggestion_progress: float | None
    """From 0 to 1 while suggestions are requested or being computed, and otherwise None."""
    suggested_names: tuple[str, ...]


class BackgroundTrainer:
    """Runs three kinds of task on one thread. From the highest priority to the lowest:

    1. Retrain the model of `predictor` after the session's annotations have changed.
    2. Compute a round of suggestions, at the start and after `request_suggestions`.
    3. Refresh thumbnail predictions: first of the priority images, then of a fixed sample of the dataset.

    Once there is a model, retraining waits until there has been no edit for `retrain_delay_seconds`. No task runs
    while `is_paused()` is true. The public methods may be called from any thread.
    """

    def __init__(
        self,
        session: Session,
        previews: PreviewCache,
        predictor: PreviewPredictor,
        *,
        is_paused: Callable[[], bool],
        retrain_delay_seconds: float = DEFAULT_RETRAIN_DELAY_SECONDS,
    ) -> None:
        self._session = session
        self._previews = previews
        self._predictor = predictor
        self._is_paused = is_paused
        self._retrain_delay_seconds = retrain_delay_seconds
        self._suggestions = SuggestionSelector(session, previews)
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

        # Requests from other threads.
        self._close_requested = threading.Event()
        self._suggestions_requested = threading.Event()
        self._priority_images: tuple[ImageSource, ...] = ()

        # Written only by the trainer's thread.
        self._model_state: ModelState = "waiting"
        self._error_message = ""
        self._task_progress = 0.0
        self._trained_version: int | None = None
        self._last_seen_version = session.version
        self._last_change_time = 0.0
        self._ranking_queue: deque[ImageSource] = deque()

    def start(self) -> None:
        self.request_suggestions()
        self._thread.start()

    def close(self) -> None:
        """Cancel the current task, and wait for the thread to end."""
        self._close_requested.set()
        self._thread.join()

    def request_suggestions(self) -> None:
        """Schedule one more round of suggestions, unless one is pending."""
        self._suggestions_requested.set()

    def prioritize_images(self, images: Sequence[ImageSource]) -> None:
        """Have the thumbnail predictions of `images` refreshed first, in order. Replaces the previous list."""
        self._priority_images = tuple(images)

    def get_status(self) -> TrainerStatus:
        """Return the current state. A model that awaits retraining is reported as "training"."""
        is_outdated = self._is_model_outdated()
        model_state = self._model_state
        if model_state == "ready" and is_outdated:
            model_state = "training"
        # Suggestions wait for any training, whose progress is not theirs.
        suggestion_progress = 0.0 if is_outdated else self._task_progress
        return TrainerStatus(
            model_state=model_state,
            error_message=self._error_message,
            suggestion_progress=suggestion_progress if self._suggestions_requested.is_set() else None,
            suggested_names=self._suggestions.suggested_names,
        )

    def _run_loop(self) -> None:
        while not self._close_requested.is_set():
            with suppress(_TaskCancelledError):
                if self._is_paused() or not self._run_next_task():
                    self._close_requested.wait(_IDLE_POLL_SECONDS)

    def _run_next_task(self) -> bool:
        """Run the pending task with the highest priority, and return whether there was one to run."""
        if self._is_model_outdated():
            if not self._poll_retraining_due():
                return False
            self._retrain_model()
            return True
        if self._suggestions_requested.is_set():
            self._compute_suggestions()
            return True
        image = self._select_outdated_thumbnail()
        if image is None:
            return False
        self._predictor.refresh_thumbnail_prediction(image)
        return True

    def _is_model_outdated(self) -> bool:
        return self._trained_version != self._session.version

    def _poll_retraining_due(self) -> bool:
        """Note the time of any new change in the session, and return whether retraining should start now."""
        version = self._session.version
        if version != self._last_seen_version:
            self._last_seen_version = version
            self._last_change_time = time.monotonic()
        if not self._is_model_outdated():
            return False
        if not self._predictor.has_model:
            return True
        return time.monotonic() - self._last_change_time > self._retrain_delay_seconds

    def _retrain_model(self) -> None:
        """Replace the model with one for the current annotations, and record the outcome in the status."""
        self._session.refresh_edited_masks(self._session.edited_masks.signatures)
        class_generation = self._session.class_generation
        version = self._session.version
        self._error_message = ""
        try:
            training_set = self._build_training_set()
            if training_set is None:
                self._remove_model()
                self._model_state = "waiting"
            else:
                self._model_state = "training"
                self._train_models(training_set, class_generation)
                self._model_state = "ready"
        except _TaskCancelledError:
            raise
        except Exception as error:
            # If class ids changed during the attempt, it mixed two tables, and the next one follows at once.
            if class_generation == self._session.class_generation:
                self._record_error(error)
                self._model_state = "failed"
        self._trained_version = version

    def _build_training_set(self) -> Dataset | None:
        """Return the annotated previews as a dataset, or None if their annotations have fewer than two classes."""
        session = self._session
        with session.lock:
            classes = session.classes
            labeled_images = session.list_labeled_images()
            records = {image.name: session.get_record(image) for image in labeled_images}
            images_by_name = session.images_by_name
        previews = self._previews.get_readable_previews(labeled_images)
        annotations_by_name = {}
        for name in (preview.name for preview in previews):
            annotations_by_name[name] = self._previews.make_lazy_annotations(images_by_name[name], records[name])

        # Finding an image's classes decodes its label maps, so stop as early as possible.
        class_ids: set[int] = set()
        for annotations in annotations_by_name.values():
            class_ids |= annotations.get_all_class_ids()
            if len(class_ids) >= 2:
                return replace(
                    session.dataset, pictures=previews, labels=DatasetAnnotations(classes, annotations_by_name)
                )
        return None

    def _train_models(self, training_set: Dataset, class_generation: int) -> None:
        """Train and publish a model. The first one may be preceded by a fast one, to show a mask seconds earlier."""
        settings = self._session.config.settings
        schedule = [settings]
        if (
            not self._predictor.has_model
            and settings.method == "sprout"
            and settings.quality != "fast"
            and len(training_set.pictures) <= _MAX_IMAGES_FOR_FAST_FIRST_MODEL
        ):
            schedule.insert(0, replace(settings, quality="fast"))
        feature_context = self._session.context.feature_context
        for model_settings in schedule:
            executor = self._create_executor(cancel_for_retraining=False)
            self._predictor.set_model(
                train_model(training_set, model_settings, feature_context, executor), class_generation
            )
            self._ranking_queue = deque(sample_by_hash(self._session.dataset.pictures, _RANKING_SAMPLE_SIZE))

    def _remove_model(self) -> None:
        if self._predictor.has_model:
            self._predictor.set_model(None)
            self._ranking_queue.clear()

    def _compute_suggestions(self) -> None:
        """Run one round of suggestions. If it is cancelled, the request stays pending."""
        try:
            training_set = self._build_training_set() if self._model_state == "ready" else None
            self._suggestions.add_suggestions(training_set, self._create_executor(cancel_for_retraining=True))
        except _TaskCancelledError:
            raise
        except Exception as error:
            self._record_error(error)
        self._suggestions_requested.clear()

    def _select_outdated_thumbnail(self) -> ImageSource | None:
        """Return the next image whose thumbnail prediction needs a refresh, and drop finished ones from the queue."""
        if self._predictor.generation == 0:
            return None
        for image in self._priority_images:
            if self._predictor.is_thumbnail_outdated(image):
                return image
        while self._ranking_queue:
            if self._predictor.is_thumbnail_outdated(self._ranking_queue[0]):
                return self._ranking_queue[0]
            self._ranking_queue.popleft()
        return None

    def _create_executor(self, *, cancel_for_retraining: bool) -> ThreadExecutor:
        """Return an executor for one task. After each work item it records the progress, or cancels the task.

        The task is cancelled when the trainer is closed or paused, and with `cancel_for_retraining` also when
        retraining is due.
        """

        def track_progress(results: Iterable[Any], total: int, title: str) -> Iterator[Any]:
            for completed_count, result in enumerate(results, start=1):
                if self._close_requested.is_set() or self._is_paused():
                    raise _TaskCancelledError
                if cancel_for_retraining and self._poll_retraining_due():
                    raise _TaskCancelledError
                self._task_progress = completed_count / total
                yield result

        self._task_progress = 0.0
        worker_count = self._session.context.thread_executor.worker_count
        if self._predictor.has_model:
            # Reserve one core for the predictions that follow each stroke.
            worker_count = max(worker_count - 1, 1)
        return ThreadExecutor(worker_count, track_progress)

    def _record_error(self, error: Exception) -> None:
        log_internal_error(error)
        self._error_message = format_error(error)
