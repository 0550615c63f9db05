"""`Model`: training it (`learn`), predicting with it, saving it and loading it (`load`)."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from segsprout import __version__
from segsprout.core.arrays import Array, Mask
from segsprout.core.classes import ClassTable
from segsprout.core.errors import UnreadableImageError
from segsprout.core.executor import Executor, ThreadExecutor, count_usable_cpus, map_bounded
from segsprout.features.onnx_runtime import Device
from segsprout.imaging.sources import ArrayImage, ImageSettings, ImageSource
from segsprout.imaging.windows import MAX_INPUT_PIXELS, count_pixels, requires_serial_decoding, select_decode_executor
from segsprout.jobs.config import Options, PathInput, parse_options, to_absolute_path
from segsprout.jobs.dataset import Dataset, load_dataset, validate_dataset
from segsprout.jobs.prediction_inputs import iter_batch_images, open_image
from segsprout.jobs.stack_prediction import assemble_volume, list_stack_slices
from segsprout.jobs.thresholds import parse_thresholds, resolve_thresholds
from segsprout.methods import get_method
from segsprout.methods.base import FeatureContext, MethodSettings, Prediction, Predictor, StateDict
from segsprout.methods.probabilities import validate_probability_size
from segsprout.methods.slice_averaging import SliceAveragingPredictor
from segsprout.methods.tiling import TiledFitResult, TiledPredictor, TrainingScale, fit_with_tiling
from segsprout.storage.checkpoint import (
    METADATA_FILE,
    has_checkpoint,
    read_checkpoint,
    read_versioned_json,
    write_checkpoint,
)
from segsprout.storage.output_directory import MODEL_DIRECTORY

if TYPE_CHECKING:
    from segsprout.methods.student.predictor import StudentPredictor

StudentRole = Literal["standalone", "cascade", "rejected"]
"""A model's student replaces its teacher, predicts before it, or was not accurate enough to be stored."""
_STUDENT_KEY = "student"
_STUDENT_ARRAY_PREFIX = "student."


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model.

    `metadata` (the content of `model.json`) and `arrays` are the whole model, exactly as it is saved.
    `feature_context` determines where its network runs, and is not saved.
    """

    metadata: Mapping[str, Any] = field(repr=False)
    arrays: Mapping[str, Array] = field(repr=False)
    feature_context: FeatureContext = field(default_factory=FeatureContext, repr=False)

    def __repr__(self) -> str:
        return f"<segsprout model: {self.settings.method}, {len(self.classes)} classes>"

    @cached_property
    def classes(self) -> ClassTable:
        """The class table: `classes.names[i]` is the name of id `i`."""
        return ClassTable(tuple(self.metadata["classes"]))

    @property
    def settings(self) -> MethodSettings:
        """The method, quality and preset that the model was trained with."""
        values = self.metadata["settings"]
        return MethodSettings(method=values["method"], quality=values["quality"], preset=values["preset"])

    @property
    def image_settings(self) -> ImageSettings:
        """How the training images were decoded. `predict` decodes its image in the same way."""
        return replace(ImageSettings.from_json(self.metadata["image_settings"]), frame_step=1)

    @property
    def notes(self) -> list[str]:
        """The method's warnings about the training labels."""
        return list(self.metadata["notes"])

    @property
    def input_fingerprint(self) -> str | None:
        """The fingerprint of the training labels and settings. Only a model that `run` trained has one."""
        return self.metadata.get("inputs")

    @property
    def student_report(self) -> Mapping[str, Any] | None:
        """The student's role and its agreement with the teacher, as in `summary.json`. None if none was trained."""
        return self.metadata[_STUDENT_KEY]["report"] if _STUDENT_KEY in self.metadata else None

    @property
    def student_role(self) -> StudentRole | None:
        return None if self.student_report is None else self.student_report["role"]

    @cached_property
    def student(self) -> "StudentPredictor | None":
        """The distilled predictor, if the model has one."""
        if self.student_role not in ("standalone", "cascade"):
            return None
        from segsprout.methods.sprout.serialization import select_by_prefix
        from segsprout.methods.student.predictor import StudentPredictor

        arrays = select_by_prefix(_STUDENT_ARRAY_PREFIX, self.arrays)
        state_dict = StateDict(self.metadata[_STUDENT_KEY]["state"], arrays)
        return StudentPredictor.from_state_dict(state_dict, self.classes, self.feature_context.runtime)

    @cached_property
    def predictor(self) -> TiledPredictor:
        """The method's predictor, deserialized from the stored state and wrapped to accept images of any size."""
        scale = TrainingScale.from_json(self.metadata["scale"])
        # The published methods stay as published, and optical flow would dominate the time of the fast predictors.
        if self.settings.method == "sprout" and self.settings.quality != "fast" and self.student is None:
            return SliceAveragingPredictor(self._load_teacher(), scale, class_count=len(self.classes))
        if self.student is None:
            return TiledPredictor(self._load_teacher(), scale)
        # A student's novelty cannot tell a finer view from a wider one, so it keeps the resolution or asks its teacher.
        if self.student_role == "standalone":
            return TiledPredictor(self.student, scale, always_tiles=True)
        from segsprout.methods.student.predictor import CascadePredictor

        teacher = self._load_teacher()
        return TiledPredictor(CascadePredictor(self.student, teacher), scale, scale_probe=teacher)

    def predict(self, image: Any, *, threshold: Mapping[Any, float] | None = None) -> Mask:
        """Return the (H, W) class ids of one image.

        `image` is a path, the bytes of an image file, a binary file object, a Pillow image, or an (H, W) or
        (H, W, bands) RGB array. With `threshold={"crack": 0.2}`, a pixel gets that class if its probability is at
        least 0.2, and never otherwise. No-data pixels get `classes.ignore_index`. The path of a stack or a video gives
        an array with the file's axes before (H, W).
        """
        thresholds = resolve_thresholds(parse_thresholds(threshold), self.classes)
        if slices := list_stack_slices(image, self.image_settings):
            return assemble_volume(slices, self._iter_masks(slices, thresholds))
        source = open_image(image, self.image_settings)
        with self._limit_blas_threads():
            return np.asarray(self._predict_source(source, thresholds, self._cpu_count).mask, self.classes.dtype)

    def predict_batch(
        self, images: Any, *, threshold: Mapping[Any, float] | None = None, frame_step: int = 1
    ) -> Iterator[Mask]:
        """Return an iterator of the masks of `images`, in order, which are predicted on all usable CPUs.

        `images` is a directory, or any iterable of what `predict` takes. It is read only two images per CPU ahead, so
        it may be endless. An unreadable image raises `SegsproutError` in its turn. The path of a stack or a video gives
        the mask of every `frame_step`th slice.
        """
        thresholds = resolve_thresholds(parse_thresholds(threshold), self.classes)
        settings = replace(self.image_settings, frame_step=frame_step)
        return self._iter_masks(iter_batch_images(images, settings), thresholds)

    def predict_proba(self, image: Any) -> Array:
        """Return the (H, W, class_count) float32 class probabilities of one image, in class id order.

        Their argmax is the result of `predict`. No-data pixels are NaN. Raises `SegsproutError` if the result would
        have more than `MAX_PROBABILITY_VALUES` values.
        """
        if slices := list_stack_slices(image, self.image_settings):
            return assemble_volume(slices, map(self.predict_proba, slices))
        source = open_image(image, self.image_settings)
        validate_probability_size(source.name, count_pixels(source.shape), len(self.classes))
        with self._limit_blas_threads():
            prediction = self._predict_source(source, {}, self._cpu_count, with_probabilities=True)
        return np.asarray(prediction.probabilities)

    def create_predictor(self, thresholds: Mapping[int, float], images: Sequence[ImageSource]) -> TiledPredictor:
        """Return a predictor for `images` with `thresholds` by class id, after checking that those can be applied."""
        _validate_thresholds(thresholds, images, self.classes)
        context = self.feature_context.restrict_cache(images)
        model = self if context is self.feature_context else replace(self, feature_context=context)
        return replace(model.predictor, thresholds=thresholds)

    def save(self, folder: PathInput) -> None:
        """Write the model as JSON and plain arrays to the directory `folder`, replacing any earlier model there."""
        directory = to_absolute_path(folder)
        if has_checkpoint(directory):
            # This raises for the `model.json` of another program or of a later release, which must not be replaced.
            read_versioned_json(directory / METADATA_FILE, "Save the model in another directory.")
        write_checkpoint(directory, self.metadata, self.arrays)

    def with_input_fingerprint(self, input_fingerprint: str) -> "Model":
        """Return a copy whose metadata records the fingerprint of its training inputs."""
        return replace(self, metadata={**self.metadata, "inputs": input_fingerprint})

    def with_student(self, details: Mapping[str, Any], state_dict: StateDict | None) -> "Model":
        """Return a copy with a student. `details` holds its `report`; a rejected one has no `state_dict`."""
        state_dict = state_dict or StateDict({}, {})
        metadata = {**self.metadata, _STUDENT_KEY: {**details, "state": dict(state_dict.values)}}
        arrays = {**self.arrays, **{_STUDENT_ARRAY_PREFIX + key: array for key, array in state_dict.arrays.items()}}
        return replace(self, metadata=json.loads(json.dumps(metadata)), arrays=arrays)

    def without_student(self) -> "Model":
        """Return the teacher of a model whose student is not standalone."""
        metadata = {key: value for key, value in self.metadata.items() if key != _STUDENT_KEY}
        arrays = {key: array for key, array in self.arrays.items() if not key.startswith(_STUDENT_ARRAY_PREFIX)}
        return replace(self, metadata=metadata, arrays=arrays)

    def _load_teacher(self) -> Predictor:
        """Deserialize the method's predictor, without any student."""
        state_dict = StateDict(self.metadata["state"], self.without_student().arrays)
        return get_method(self.settings.method).load_predictor(state_dict, self.classes, self.feature_context)

    @cached_property
    def _uncached_predictor(self) -> TiledPredictor:
        """`predictor` without a feature cache, so that nothing derived from an image outlives its prediction."""
        cache = replace(self.feature_context.cache.in_memory, max_bytes=0)
        return replace(self, feature_context=replace(self.feature_context, cache=cache)).predictor

    @cached_property
    def _cpu_count(self) -> int:
        """Reading the control groups' limits takes milliseconds, which a student's prediction would notice."""
        return count_usable_cpus()

    def _limit_blas_threads(self) -> AbstractContextManager[Any]:
        """One BLAS thread gives the same sums as a run. A student calls no BLAS, and saves the limit's overhead."""
        return nullcontext() if self.student_role == "standalone" else threadpool_limits(1)

    def _predict_source(
        self, source: ImageSource, thresholds: Mapping[int, float], thread_count: int, with_probabilities: bool = False
    ) -> Prediction:
        """Predict one image without annotations. `thread_count` threads predict its tiles, if it has any."""
        _validate_thresholds(thresholds, [source], self.classes)
        predictor = self._uncached_predictor if isinstance(source, ArrayImage) else self.predictor
        return replace(predictor, thresholds=thresholds).predict(
            source, with_probabilities=with_probabilities, executor=ThreadExecutor(thread_count)
        )

    def _iter_masks(self, images: Iterable[Any], thresholds: Mapping[int, float]) -> Iterator[Mask]:
        def predict_mask(image: Any) -> Mask:
            prediction = self._predict_source(open_image(image, self.image_settings), thresholds, thread_count=1)
            return np.asarray(prediction.mask, self.classes.dtype)

        worker_count = count_usable_cpus()
        with self._limit_blas_threads(), ThreadPoolExecutor(worker_count) as pool:
            try:
                yield from map_bounded(lambda image: pool.submit(predict_mask, image), images, lambda: 2 * worker_count)
            finally:
                pool.shutdown(cancel_futures=True)


def learn(images: Any, **options: Unpack[Options]) -> Model:
    """Train a model on any combination of `masks=`, `scribbles=`, `tags=` and `boxes=`.

    `images` is a directory, a list of files or arrays, or a dictionary of those by name.
    """
    config, context = parse_options(options)
    with context.open_executor() as executor:
        dataset = validate_dataset(load_dataset(images, config, context.thread_executor), config.settings)
        dataset.report_messages(context.display)
        model = train_model(dataset, config.settings, context.feature_context, executor)
    # A copy of the cache has none of the in-memory entries, which the model would otherwise keep alive.
    cache = replace(context.feature_context.cache)
    return replace(model, feature_context=replace(context.feature_context, cache=cache))


def load(folder: PathInput, *, device: Device = "auto", weights: PathInput | None = None) -> Model:
    """Load a model that `Model.save` or `run` wrote. `folder` is the model's directory or a run's output directory."""
    _, context = parse_options({"device": device, "weights": weights})
    return read_model(folder, context.feature_context)


def read_model(path: PathInput, feature_context: FeatureContext) -> Model:
    """Read the checkpoint in the directory `path`, or else in its `model/` subdirectory."""
    directory = to_absolute_path(path)
    if not has_checkpoint(directory) and has_checkpoint(directory / MODEL_DIRECTORY):
        directory /= MODEL_DIRECTORY
    metadata, arrays = read_checkpoint(directory)
    return Model(metadata, arrays, feature_context)


def train_model(
    dataset: Dataset, settings: MethodSettings, feature_context: FeatureContext, executor: Executor
) -> Model:
    """Fit the method in `settings` to a validated dataset, and return the result as a `Model`."""
    fit_result = fit_method(dataset, settings, feature_context, executor)
    return build_model(fit_result, dataset, settings, feature_context)


def fit_method(
    dataset: Dataset, settings: MethodSettings, feature_context: FeatureContext, executor: Executor
) -> TiledFitResult:
    """Fit the method in `settings` to a validated dataset, excluding any images that turn out to be unreadable."""
    method = get_method(settings.method)
    feature_context = feature_context.restrict_cache(dataset.pictures)
    try:
        return fit_with_tiling(method, dataset.pictures, dataset.labels, settings, feature_context, executor)
    except UnreadableImageError:
        # The headers have been checked, but a truncated file only fails when it is decoded.
        errors = _find_unreadable_images(dataset, executor)
        if not errors or dataset.labels.images.keys() <= errors.keys():
            raise
        readable_dataset = validate_dataset(dataset.exclude_images(errors), settings)
        return fit_method(readable_dataset, settings, feature_context, executor)


def build_model(
    fit_result: TiledFitResult, dataset: Dataset, settings: MethodSettings, feature_context: FeatureContext
) -> Model:
    """Serialize a fitted predictor, together with everything that inference needs, into a `Model`."""
    state_dict = fit_result.predictor.get_state_dict()
    metadata = {
        "segsprout": __version__,
        "settings": serialize_method_settings(settings),
        "classes": dataset.labels.classes.names,
        "image_settings": dataset.image_settings.to_json(),
        "scale": fit_result.scale.to_json(),
        "notes": list(fit_result.notes),
        "state": dict(state_dict.values),
    }
    arrays = {name: np.asarray(array) for name, array in state_dict.arrays.items()}
    # The JSON round trip makes the model predict the same before it is saved as after it is loaded.
    return Model(json.loads(json.dumps(metadata)), arrays, feature_context)


def serialize_method_settings(settings: MethodSettings) -> dict[str, Any]:
    """Return `settings` under the keys that `model.json`, `summary.json` and the input fingerprint use."""
    return {"method": settings.method, "quality": settings.quality, "preset": settings.preset}


def _validate_thresholds(thresholds: Mapping[int, float], images: Iterable[ImageSource], classes: ClassTable) -> None:
    """Raise `SegsproutError` if `thresholds` need more probabilities of one of `images` than fit in memory."""
    if thresholds:
        for image in images:
            # Thresholds need the probabilities of only one input of the method at a time.
            validate_probability_size(image.name, min(count_pixels(image.shape), MAX_INPUT_PIXELS), len(classes))


def _find_unreadable_images(dataset: Dataset, executor: Executor) -> dict[str, str]:
    """Decode the images that training may read, and return the error message of each failure by image name."""
    images = [
        image
        for image in dataset.pictures
        if image.name in dataset.labels.images or not requires_serial_decoding(image.shape)
    ]
    errors = select_decode_executor(executor, images).map(_get_decode_error, images, "Looking for unreadable images")
    return {image.name: error for image, error in zip(images, errors, strict=True) if error is not None}


def _get_decode_error(image: ImageSource) -> str | None:
    try:
        image.read()
    except UnreadableImageError as error:
        return str(error)
    return None
