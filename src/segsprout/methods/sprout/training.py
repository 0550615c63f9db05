"""The training procedure, as a list of stages. Tags and boxes have become token samples before it starts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import ThreadExecutor, call_functions
from segsprout.core.sampling import sample_evenly
from segsprout.features.dinov2 import OUTPUT_LAYERS
from segsprout.methods.sprout.ignore_regions import fit_ignore_classifier
from segsprout.methods.sprout.label_completion import complete_scribbled_images
from segsprout.methods.sprout.pixel_decoder import PixelDecoder, get_class_purities
from segsprout.methods.sprout.pixel_training import PixelTrainingSet, fit_refiner, measure_component_ranges
from segsprout.methods.sprout.predictor import SproutPredictor
from segsprout.methods.sprout.scribbles import apply_composition, measure_composition
from segsprout.methods.sprout.self_training import generate_pseudo_labels
from segsprout.methods.sprout.smoothing import predict_smoothed_proba
from segsprout.methods.sprout.stream_balance import (
    FOLD_STEP_MULTIPLIER,
    StreamBalance,
    list_fold_tasks,
    reduce_distilled_weight,
    select_stream_balance,
)
from segsprout.methods.sprout.token_classifier import fit_token_classifier
from segsprout.methods.sprout.token_samples import NO_FOLD, TokenSamples, count_images_per_class
from segsprout.methods.sprout.training_data import TrainingData
from segsprout.solvers.mlp import MLPClassifier

_MAX_REFERENCE_EMBEDDINGS = 1024


@dataclass(frozen=True)
class SupervisedFitResult:
    """The `FitResult` of training on masks and scribbles."""

    predictor: SproutPredictor
    training_data: TrainingData
    balance: StreamBalance
    notes: Sequence[str] = ()

    def refit_excluding(self, image_names: Collection[str]) -> SproutPredictor:
        """Fit a predictor without these images, with fewer steps and the same balance, on the calling thread."""
        return fit_supervised(
            self.training_data.exclude_images(image_names), FOLD_STEP_MULTIPLIER, self.balance
        ).predictor


def fit_predictor(data: TrainingData, step_multiplier: float = 1.0) -> SproutPredictor:
    return fit_supervised(data, step_multiplier).predictor


def fit_supervised(
    data: TrainingData,
    step_multiplier: float = 1.0,
    balance: StreamBalance | None = None,
    executor: ThreadExecutor | None = None,
) -> SupervisedFitResult:
    """Run all stages. `step_multiplier` scales every number of optimizer steps.

    If `balance` is None, held-out labels choose it. Independent fits run on `executor`, which changes no result.
    """
    if not data.token_samples:
        raise SegsproutError("No pixel is labelled. Check the labels with `segsprout check`.")
    config = data.config
    class_ids = data.class_ids
    # Samples from tags and boxes have no fold. Like scribbles, they do not show where a class ends.
    pixel_samples = [part for part in data.token_samples if part.fold != NO_FOLD]
    mask_samples = [part for part in pixel_samples if not part.is_from_scribbles]
    has_pixel_labels = _find_sampled_classes(pixel_samples, class_ids)
    is_scribble_only = has_pixel_labels & ~_find_sampled_classes(mask_samples, class_ids)

    # 1. The independent fits: the token stream, the ignore classifier, and both streams without each fold.
    mask_composition = measure_composition(mask_samples, class_ids)
    samples = apply_composition(data.token_samples, class_ids, mask_composition)
    selects_balance = balance is None and data.labeled_images and has_pixel_labels.all()
    tasks: list[Callable[[], object]] = [
        partial(_fit_token_stream, data, samples, mask_composition, step_multiplier),
        partial(fit_ignore_classifier, samples, data.ignored_samples, class_ids, config, step_multiplier),
        *(list_fold_tasks(samples, data.labeled_images, class_ids, config) if selects_balance else ()),
    ]
    (classifier, decoder), ignore_classifier, *fold_results = call_functions(tasks, executor)
    held_out = [part for parts in fold_results for part in parts]

    # 2. The balance between the streams. The pixel classifier cannot know a class that only tags or boxes show.
    if selects_balance:
        balance = select_stream_balance(held_out, class_ids, is_scribble_only, decoder, data.band_count)
    balance = balance or StreamBalance()
    composition = balance.select_composition(class_ids)
    samples = apply_composition(samples, class_ids, composition)
    decoder = replace(decoder, class_purities=get_class_purities(mask_composition @ composition))

    # 3. The pixel classifier.
    if balance.pixel_weight and data.labeled_images:
        training_set = PixelTrainingSet.from_images(data.labeled_images, class_ids)
        pixel_classifier = training_set.fit_network(config, step_multiplier, config.pixel_stream.classifier_noise_std)
        decoder = replace(decoder, pixel_classifier=pixel_classifier, pixel_weight=balance.pixel_weight)

    # 4. Label completion and self-training, after which the token classifier is fitted again.
    completions = complete_scribbled_images(held_out, class_ids, composition, decoder)
    pseudo_labels = None
    student_config = config.token_classifier
    # The first classifier extends a scribble over all that shares its image's lighting, so completions take precedence.
    labeled_names = {part.image_name for part in completions}
    labeled_names.update(image.image_name for image in data.self_training_images if image.has_mask)
    if any(image.image_name not in labeled_names for image in data.self_training_images):
        logit_bias = config.self_training.rare_class_logit_bias / count_images_per_class(data.token_samples)
        teacher = replace(classifier, output_bias=classifier.output_bias + logit_bias)
        pseudo_labels = generate_pseudo_labels(
            data.self_training_images, labeled_names, teacher, decoder, is_scribble_only, composition
        )
        student_config = replace(student_config, input_noise_std=config.self_training.student_noise_std)
        if is_scribble_only.any():
            decoder = replace(decoder, pixel_weight=reduce_distilled_weight(decoder.pixel_weight, data.band_count))
    if completions or pseudo_labels is not None:
        classifier = fit_token_classifier(
            [*samples, *completions], class_ids, student_config, step_multiplier, pseudo_labels
        )
        decoder = _refit_refiner(decoder, data, classifier, class_ids, step_multiplier)

    predictor = SproutPredictor(
        config=config,
        encoder=data.encoder,
        classes=data.classes,
        class_ids=class_ids,
        token_classifier=classifier,
        band_transform=data.band_transform,
        decoder=replace(decoder, inverse_temperature=balance.inverse_temperature),
        ignore_classifier=ignore_classifier,
        reference_embeddings=_select_reference_embeddings(data),
    )
    return SupervisedFitResult(predictor, data, balance)


def _fit_token_stream(
    data: TrainingData, samples: Sequence[TokenSamples], composition: Array, step_multiplier: float
) -> tuple[MLPClassifier, PixelDecoder]:
    """Return the token classifier, and a decoder with the refiner on top of it."""
    class_ids = data.class_ids
    classifier = fit_token_classifier(samples, class_ids, data.config.token_classifier, step_multiplier)
    return classifier, _refit_refiner(_create_decoder(data, composition), data, classifier, class_ids, step_multiplier)


def _find_sampled_classes(samples: Sequence[TokenSamples], class_ids: Array) -> Array:
    """Return (C,) bool: whether each of `class_ids` occurs in `samples`."""
    return np.isin(class_ids, [class_id for part in samples for class_id in part.class_ids])


def _create_decoder(data: TrainingData, composition: Array) -> PixelDecoder:
    """Return a decoder that has no networks yet."""
    component_ranges = None
    if data.labeled_images and data.band_transform is not None:
        component_ranges = measure_component_ranges(data.labeled_images, data.band_transform.basis.shape[1])
    return replace(PixelDecoder.from_composition(data.config, composition), component_ranges=component_ranges)


def _refit_refiner(
    decoder: PixelDecoder, data: TrainingData, classifier: MLPClassifier, class_ids: Array, step_multiplier: float
) -> PixelDecoder:
    """Give `decoder` a refiner for the predictions of `classifier`, if there is a mask: scribbles show no boundary."""
    images = [image for image in data.labeled_images if image.has_mask]
    if not data.config.pixel_stream.refiner_weight or not images:
        return decoder
    probabilities = [predict_smoothed_proba(classifier, image.tokens, data.config.smoothing) for image in images]
    return replace(decoder, refiner=fit_refiner(images, probabilities, class_ids, decoder, step_multiplier))


def _select_reference_embeddings(data: TrainingData) -> Array:
    """Return (N, width) float32 embeddings of labeled images, against which novelty is measured. N may be 0."""
    embeddings = sample_evenly(list(data.embeddings.values()), _MAX_REFERENCE_EMBEDDINGS)
    embedding_width = len(data.encoder.pca.basis) // len(OUTPUT_LAYERS)
    return np.array(embeddings, np.float32).reshape(-1, embedding_width)
