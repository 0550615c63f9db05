"""The keyword options of the public functions, and their parsed forms `RunConfig` and `ExecutionContext`.

Each option is also a flag of the command line. A public function calls `parse_options` once, and passes on only the
two frozen objects.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, get_args

import numpy as np
from threadpoolctl import threadpool_limits

from segsprout.core.errors import SegsproutError
from segsprout.core.executor import Executor, ThreadExecutor, count_usable_cpus
from segsprout.features.onnx_runtime import Device, Runtime
from segsprout.formats import LabelOptions
from segsprout.imaging.sources import ImageSettings
from segsprout.jobs.display import Display, create_display
from segsprout.jobs.thresholds import parse_thresholds
from segsprout.methods.base import FeatureContext, MethodSettings, Quality

PathInput: TypeAlias = str | PathLike[str]
_OptionGroup = TypeVar("_OptionGroup", ImageSettings, LabelOptions, MethodSettings)

LABEL_KINDS = ("masks", "scribbles", "tags", "boxes")
"""The options that name a source of labels."""


class ExecutionOptions(TypedDict, total=False):
    """Where the work runs. `workers` is a number of threads or a Dask `Client`; `display=True` shows progress."""

    device: Device
    weights: PathInput | None
    workers: Any
    scheduler: str | None
    display: Display | bool


class ImageOptions(TypedDict, total=False):
    """How image files are decoded to 8-bit RGB. See `ImageSettings`."""

    bands: Sequence[int] | None
    page: int | None
    frame_step: int
    value_range: tuple[float, float] | None
    max_megapixels: float


class ReadingOptions(TypedDict, total=False):
    """How label files are interpreted. See `LabelOptions`."""

    classes: PathInput | Sequence[str] | None
    blank: int | None
    void: int | None
    orientation: Literal["auto", "upright", "stored"]
    empty: Literal["unlabelled", "background"]
    values: str | None
    class_attribute: str | None


class ThresholdOptions(TypedDict, total=False):
    """How class probabilities become masks. `threshold` is a probability by class name or id."""

    threshold: Mapping[Any, float] | None


class MeasurementOptions(TypedDict, total=False):
    """How pixels become areas. `pixel_size`, such as "0.25um" or "4x4x50nm", replaces the calibration of the files."""

    pixel_size: str | None


class ApplyOptions(ExecutionOptions, ImageOptions, ThresholdOptions, MeasurementOptions, total=False):
    """The options of inference with a trained model."""


class Options(ExecutionOptions, ImageOptions, ReadingOptions, total=False):
    """The options of the functions that train a model.

    Each kind of label is a file or directory, a list of those, a dictionary by image name, or a list with one entry
    for each of a list of images.
    """

    masks: Any
    scribbles: Any
    tags: Any
    boxes: Any
    method: str
    quality: Quality
    preset: str | None


class RunOptions(Options, ThresholdOptions, MeasurementOptions, total=False):
    """The options of `run`."""


_CHOICES = {
    "quality": get_args(Quality),
    "device": get_args(Device),
    "orientation": get_args(ReadingOptions.__annotations__["orientation"]),
    "empty": get_args(ReadingOptions.__annotations__["empty"]),
}
_NUMERIC_OPTIONS = (*ImageOptions.__annotations__, "blank", "void")


@dataclass(frozen=True)
class RunConfig:
    """What to compute: the labels, how to read them and the images, and which method to fit.

    Attributes:
        label_sources: The value of each option in `LABEL_KINDS` that was passed.
        classes: A class list file, the class names in the order of their ids, or None to infer them from the labels.
        label_options: How label files are interpreted.
        image_settings: How image files are decoded.
        settings: The method, quality and preset.
        thresholds: The decision threshold of each class that has one, by class name or id.
        pixel_size: The unparsed size of a pixel, or None to read it from each file.
        explicit_options: The names of the options that the caller passed, which take precedence over stored values.
    """

    label_sources: Mapping[str, Any] = field(default_factory=dict)
    classes: Path | Sequence[str] | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    image_settings: ImageSettings = field(default_factory=ImageSettings)
    settings: MethodSettings = field(default_factory=MethodSettings)
    thresholds: Mapping[str | int, float] = field(default_factory=dict)
    pixel_size: str | None = None
    explicit_options: frozenset[str] = frozenset()

    def with_default_image_settings(self, defaults: ImageSettings) -> "RunConfig":
        """Return a copy that takes every image option that the caller did not pass from `defaults`.

        `frame_step` is an exception: it selects images, and does not affect how they are decoded.
        """
        defaults = replace(defaults, frame_step=self.image_settings.frame_step)
        return replace(self, image_settings=self._apply_explicit_options(self.image_settings, defaults))

    def with_default_label_options(self, defaults: LabelOptions) -> "RunConfig":
        """Return a copy that takes every label option that the caller did not pass from `defaults`."""
        return replace(self, label_options=self._apply_explicit_options(self.label_options, defaults))

    def _apply_explicit_options(self, current: _OptionGroup, defaults: _OptionGroup) -> _OptionGroup:
        names = self.explicit_options & {option.name for option in fields(current)}
        return replace(defaults, **{name: getattr(current, name) for name in names})


@dataclass(frozen=True)
class ExecutionContext:
    """Where to compute: the device, the workers and the destination of messages.

    Attributes:
        feature_context: The network runtime and the feature cache.
        display: Receives messages and progress.
        thread_executor: This machine's threads. They read labels, cross-validate and write reports even when there is
            a cluster.
        cluster: A Dask `Client` or scheduler address for feature extraction and inference, or None.
    """

    feature_context: FeatureContext
    display: Display
    thread_executor: ThreadExecutor
    cluster: Any = None

    def get_device_name(self) -> Literal["cpu", "cuda"]:
        """Return the device that runs the networks. For a cluster, only an explicit `device="cuda"` counts as a GPU."""
        runtime = self.feature_context.runtime
        uses_gpu = runtime.uses_gpu if self.cluster is None else runtime.device == "cuda"
        return "cuda" if uses_gpu else "cpu"

    def check_device(self) -> None:
        """Raise `SegsproutError` if the requested device is not available on this machine."""
        self.feature_context.runtime.validate_device()

    def with_display(self, display: Display) -> "ExecutionContext":
        """Return a copy that sends its messages and progress to `display`."""
        thread_executor = ThreadExecutor(self.thread_executor.worker_count, display.progress)
        return replace(self, display=display, thread_executor=thread_executor)

    @contextmanager
    def open_executor(self) -> Iterator[Executor]:
        """Provide the executor for feature extraction and inference: the cluster, or else `thread_executor`."""
        # One BLAS thread makes floating-point sums on the calling thread independent of the number of cores.
        with threadpool_limits(1):
            if self.cluster is None:
                self.check_device()
                yield self.thread_executor
            else:
                from segsprout.jobs.dask_executor import connect_to_cluster

                with connect_to_cluster(self.cluster, self.display) as executor:
                    yield executor


def parse_options(options: Mapping[str, Any], allowed: type = Options) -> tuple[RunConfig, ExecutionContext]:
    """Validate a public function's keyword options, and convert them to typed objects.

    `allowed` is the `TypedDict` of the function's options. A value of None stands for the default. Raises `TypeError`
    for an unknown option, and `SegsproutError` for an invalid value.
    """
    values = _normalize_options(options, allowed)
    config = RunConfig(
        label_sources={kind: values[kind] for kind in LABEL_KINDS if kind in values},
        classes=parse_classes(values.get("classes")),
        label_options=_build_option_group(LabelOptions, values),
        image_settings=_build_option_group(ImageSettings, values),
        settings=_build_option_group(MethodSettings, values),
        thresholds=parse_thresholds(values.get("threshold")),
        pixel_size=values.get("pixel_size"),
        explicit_options=frozenset(values),
    )
    display = _parse_display(values.get("display"))
    thread_count, client = _parse_workers(values.get("workers"))
    context = ExecutionContext(
        feature_context=FeatureContext(Runtime(values.get("device", "auto"), _parse_weights(values.get("weights")))),
        display=display,
        thread_executor=ThreadExecutor(thread_count, display.progress),
        cluster=values.get("scheduler") or client,
    )
    return config, context


def parse_classes(classes: Any) -> Path | Sequence[str] | None:
    """Convert the `classes` option to an absolute path, or to the class names in the order of their ids.

    It accepts a path, a sequence of names, a `ClassTable`, or a dictionary from ids to names or from names to ids.
    """
    if classes is None:
        return None
    if is_path(classes):
        return to_absolute_path(classes)
    if isinstance(classes, Mapping):
        expected_ids = [str(class_id) for class_id in range(len(classes))]
        for class_ids, names in ((classes.keys(), classes.values()), (classes.values(), classes.keys())):
            names_by_id = dict(zip(map(str, class_ids), names, strict=True))
            if names_by_id.keys() == set(expected_ids):
                return [str(names_by_id[class_id]) for class_id in expected_ids]
    if isinstance(classes, Mapping | set | frozenset):
        raise SegsproutError("classes does not give each name one of the ids 0, 1, 2... List the names, id 0 first.")
    return [str(name) for name in getattr(classes, "names", classes)]


def is_path(value: object) -> bool:
    """Return whether `value` is a string or a path-like object."""
    return isinstance(value, str | PathLike)


def to_absolute_path(path: PathInput) -> Path:
    """Expand `~` and make the path absolute, so that it does not depend on a worker's working directory."""
    return Path(path).expanduser().absolute()


def _normalize_options(options: Mapping[str, Any], allowed: type) -> dict[str, Any]:
    """Check names and choices, drop None, exhaust iterators into lists, and convert NumPy numbers to Python's."""
    values = {}
    for name, value in options.items():
        if name not in allowed.__annotations__:
            raise TypeError(f"There is no option {name!r} here. Choose from {', '.join(allowed.__annotations__)}.")
        if value is None:
            continue
        if name in _CHOICES and value not in _CHOICES[name]:
            raise SegsproutError(f"There is no {name} {value!r}. Choose from {', '.join(_CHOICES[name])}.")
        values[name] = list(value) if isinstance(value, Iterator) else value
        if name in _NUMERIC_OPTIONS:
            numbers = np.asarray(values[name]).tolist()
            values[name] = tuple(numbers) if isinstance(numbers, list) else numbers
    return values


def _build_option_group(group: type[_OptionGroup], values: Mapping[str, Any]) -> _OptionGroup:
    """Create a dataclass from the options that are named like its fields, with its defaults for the rest."""
    return group(**{option.name: values[option.name] for option in fields(group) if option.name in values})


def _parse_display(display: Display | bool | None) -> Display:
    if display is True:
        return create_display(sys.stderr)
    return display or Display()


def _parse_workers(workers: Any) -> tuple[int, Any]:
    """Split the `workers` option into the number of local threads and a Dask client, which may be None."""
    if not isinstance(workers, int | np.integer):
        return count_usable_cpus(), workers
    if workers < 1:
        raise SegsproutError(f"There cannot be {workers} workers. Give 1 or more, or leave it out to use every CPU.")
    return int(workers), None


def _parse_weights(weights: PathInput | None) -> Path | None:
    if not weights:
        return None
    directory = to_absolute_path(weights)
    if not directory.is_dir():
        raise SegsproutError(
            f"There is no directory {directory}. Give --weights the directory that contains the network weights."
        )
    return directory
