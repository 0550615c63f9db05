"""Suggestions of images to annotate: active learning on a candidate pool small enough to encode in a few seconds."""

from dataclasses import replace

from segsprout.core.executor import Executor
from segsprout.core.sampling import sample_by_hash
from segsprout.evaluation.active_learning import select_images_to_annotate
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.windows import count_pixels
from segsprout.jobs.dataset import Dataset
from segsprout.studio.previews import PreviewCache
from segsprout.studio.session import Session

SUGGESTIONS_PER_ROUND = 8
_MAX_POOL_SIZE = 120
_MIN_POOL_SIZE = 24
_REFERENCE_IMAGE_PIXELS = 480 * 360
"""Previews up to this size get a pool of `_MAX_POOL_SIZE`. For larger ones, the pool shrinks in proportion."""
_SIZE_SAMPLE_COUNT = 3


class SuggestionSelector:
    """Accumulates suggestions in rounds. Each round uses new candidates, until all images have been candidates."""

    def __init__(self, session: Session, previews: PreviewCache) -> None:
        self.suggested_names: tuple[str, ...] = ()
        self._session = session
        self._previews = previews
        self._previous_candidate_names: set[str] = set()

    def add_suggestions(self, training_set: Dataset | None, executor: Executor) -> None:
        """Append up to `SUGGESTIONS_PER_ROUND` names to `suggested_names`.

        `training_set` holds the annotated previews if a model can be trained on them. With None, the selection uses
        only the images' features, at the fast quality.
        """
        excluded_names = {image.name for image in self._session.list_labeled_images()}
        excluded_names.update(self.suggested_names)
        candidates = self._sample_candidates(excluded_names)
        candidate_names = [candidate.name for candidate in candidates]
        if len(candidates) > 1:
            selected_names = self._select_candidates(candidates, training_set, executor)
        else:
            selected_names = candidate_names
        self.suggested_names += tuple(name for name in selected_names if name not in excluded_names)
        self._previous_candidate_names.update(candidate_names)

    def _sample_candidates(self, excluded_names: set[str]) -> list[ImageSource]:
        """Return the previews of a deterministic sample of the images that are not in `excluded_names`."""
        available_images = [image for image in self._session.dataset.pictures if image.name not in excluded_names]
        new_images = [image for image in available_images if image.name not in self._previous_candidate_names]
        sample = sample_by_hash(new_images or available_images, self._compute_pool_size())
        return self._previews.get_readable_previews(sample)

    def _compute_pool_size(self) -> int:
        pixel_count = _REFERENCE_IMAGE_PIXELS
        size_sample = sample_by_hash(self._session.dataset.pictures, _SIZE_SAMPLE_COUNT)
        for preview in self._previews.get_readable_previews(size_sample):
            pixel_count = max(pixel_count, count_pixels(preview.shape))
        return max(_MAX_POOL_SIZE * _REFERENCE_IMAGE_PIXELS // pixel_count, _MIN_POOL_SIZE)

    def _select_candidates(
        self, candidates: list[ImageSource], training_set: Dataset | None, executor: Executor
    ) -> list[str]:
        """Return the names of the candidates that are most useful to annotate."""
        settings = self._session.config.settings
        if training_set is None:
            images = candidates
            annotations = None
            settings = replace(settings, quality="fast")
        else:
            images = [*training_set.pictures, *candidates]
            annotations = training_set.labels
        images = sorted(images, key=lambda image: image.name)
        count = min(SUGGESTIONS_PER_ROUND, len(candidates))
        feature_context = self._session.context.feature_context
        return select_images_to_annotate(images, annotations, count, settings, feature_context, executor)
