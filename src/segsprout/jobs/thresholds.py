"""Validation of the `threshold` option: its values when it is parsed, and its class names once they are known."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.jobs.class_lookup import find_class_id


def parse_thresholds(threshold: Any) -> dict[str | int, float]:
    """Return the `threshold` option, a mapping from class names or ids to probabilities, as plain Python values."""
    if threshold is None:
        return {}
    if not isinstance(threshold, Mapping):
        raise SegsproutError(f"threshold is {threshold!r}. Give a probability by class name, as in {{'crack': 0.2}}.")
    for class_key, value in threshold.items():
        if not isinstance(value, Real) or not 0 < float(value) <= 1:
            raise SegsproutError(
                f"The threshold of {class_key!r} is {value!r}. Give a probability above 0 and at most 1, such as 0.2."
            )
    return {class_key: float(value) for class_key, value in threshold.items()}


def resolve_thresholds(thresholds: Mapping[str | int, float], classes: ClassTable) -> dict[int, float]:
    """Return the result of `parse_thresholds` by ascending class id. Raises `SegsproutError` if it is inconsistent."""
    thresholds_by_id: dict[int, float] = {}
    for class_key, value in thresholds.items():
        class_id = find_class_id(class_key, classes, "There is a threshold for")
        if class_id in thresholds_by_id:
            raise SegsproutError(f"The class {classes.names[class_id]!r} has two thresholds. Give only one.")
        thresholds_by_id[class_id] = value
    if len(thresholds_by_id) == len(classes) and math.fsum(thresholds_by_id.values()) > 1:
        raise SegsproutError(
            "Every class has a threshold, and their sum exceeds 1, so a pixel could reach none of them. "
            "Leave one class, such as the background, without a threshold."
        )
    return dict(sorted(thresholds_by_id.items()))
