"""The default method: a token stream on frozen DINOv2 features, and a pixel stream on all bands.

This module implements the `Method` protocol. `training_data` extracts the training set, `training` runs the
stages, and `predictor` holds the result. Tags and boxes are first converted to
pseudo-labels by `weak_supervision`, which is imported only when it is needed. All hyperparameters are in `config`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from segsprout.core.annotations import DatasetAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor, ThreadExecutor, count_usable_cpus
from segsprout.features.dinov2 import BackboneOutput
from segsprout.imaging.sources import ImageSource
from segsprout.methods.base import FeatureContext, FitResult, MethodSettings, Predictor, Quality, StateDict
from segsprout.methods.sprout.config import QUALITY_PRESETS, SproutConfig
from segsprout.methods.sprout.encoder import run_backbone
from segsprout.methods.sprout.loading import load_base_predictor
from segsprout.methods.sprout.serialization import TAG_CONDITIONED_KEY
from segsprout.methods.sprout.token_budget import is_trial_worthwhile, select_token_budget
from segsprout.methods.sprout.training import fit_supervised
from segsprout.methods.sprout.training_data import build_training_data
from segsprout.methods.sprout.weak_supervision.redundancy import are_tags_redundant, has_weak_labels

_MAX_WEAK_CLASSES = 1000
"""Memory limit: weak supervision holds arrays of shape (images, regions, classes)."""


def validate_annotations(annotations: DatasetAnnotations, settings: MethodSettings) -> None:
    """Raise `SegsproutError` if `settings` names a preset, or if the tags and boxes name too many classes."""
    if settings.preset is not None:
        raise SegsproutError(
            f"The sprout method has no presets, but --preset is {settings.preset}. "
            "Omit --preset, or choose --method sgp."
        )
    if not has_weak_labels(annotations):
        return
    weak_class_ids: set[int] = set()
    for image_annotations in annotations.images.values():
        weak_class_ids.update(image_annotations.weak_class_ids)
    if len(weak_class_ids) > _MAX_WEAK_CLASSES:
        raise SegsproutError(
            f"The tags and boxes name {len(weak_class_ids):,} classes, and the limit is {_MAX_WEAK_CLASSES:,}. "
            "Remove the classes that you need no masks for."
        )


def fit(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    settings: MethodSettings,
    context: FeatureContext,
    executor: Executor,
    *,
    config: SproutConfig | None = None,
) -> FitResult:
    """Fit a model on any mix of masks, scribbles, boxes and tags.

    `images` includes the unlabeled images, which the PCA and self-training use. `config` defaults to the preset of
    `settings.quality`, see `_select_config`. While the classifiers are fitted, the executor's other workers fill the
    feature cache for the prediction that follows.
    """
    if config is None:
        config = _select_config(images, annotations, settings.quality, context, executor)
    outline_notes: list[str] = []
    if any(image_annotations.boxes for image_annotations in annotations.images.values()):
        from segsprout.methods.sprout.weak_supervision.box_outlines import add_box_outlines

        with threadpool_limits(1):
            annotations, outline_notes = add_box_outlines(images, annotations, config, context, executor)
    trains_on_weak_labels = not are_tags_redundant(annotations, config.weak_supervision)
    training_annotations = annotations if trains_on_weak_labels else _remove_tags(annotations)
    cache_features = partial(run_backbone, config=config.encoder, context=context)

    # One BLAS thread, so that the model is the same on any number of cores.
    with threadpool_limits(1):
        training_data = build_training_data(images, training_annotations, config, context, executor)
        if not has_weak_labels(annotations):
            # The fits share the training data in memory, so they run locally even if there is a cluster.
            local_executor = ThreadExecutor(min(executor.worker_count, count_usable_cpus()))
            with executor.prefetch_in_background(cache_features, images):
                return fit_supervised(training_data, executor=local_executor)

        from segsprout.methods.sprout.weak_supervision.region_features import extract_weak_features
        from segsprout.methods.sprout.weak_supervision.training import fit_weakly_supervised

        weak_images = extract_weak_features(
            images, annotations, training_data.encoder, config.weak_supervision, executor
        )
        with executor.prefetch_in_background(cache_features, images):
            result = fit_weakly_supervised(training_data, weak_images, trains_on_weak_labels)
        return replace(result, notes=[*outline_notes, *result.notes])


def load_predictor(state_dict: StateDict, classes: ClassTable, context: FeatureContext) -> Predictor:
    """Rebuild the predictor whose `get_state_dict` returned `state_dict`."""
    if state_dict.values.get(TAG_CONDITIONED_KEY):
        from segsprout.methods.sprout.weak_supervision.predictor import TagConditionedPredictor

        return TagConditionedPredictor.from_state_dict(state_dict, classes, context)
    return load_base_predictor(state_dict, classes, context)


def extract_backbone_features(image: ImageSource, quality: Quality, context: FeatureContext) -> BackboneOutput:
    """Return the backbone output that a run at this `quality` computes for `image`, using the same cache entry."""
    return run_backbone(image, QUALITY_PRESETS[quality].encoder, context)


def _select_config(
    images: Sequence[ImageSource],
    annotations: DatasetAnnotations,
    quality: Quality,
    context: FeatureContext,
    executor: Executor,
) -> SproutConfig:
    """Return the preset of `quality`. A large `balanced` job gets the tokens of `fast` if those lose nothing."""
    config = QUALITY_PRESETS[quality]
    if quality != "balanced" or not is_trial_worthwhile(len(images), annotations, config):
        return config
    candidates = (replace(config, encoder=QUALITY_PRESETS["fast"].encoder), config)
    with threadpool_limits(1):
        return select_token_budget(images, annotations, candidates, context, executor)


def _remove_tags(annotations: DatasetAnnotations) -> DatasetAnnotations:
    """Return the annotations of the pixel-labeled images, without their tags."""
    pixel_annotations = {
        name: replace(image_annotations, tags=None)
        for name, image_annotations in annotations.images.items()
        if image_annotations.has_pixel_labels
    }
    return replace(annotations, images=pixel_annotations)
