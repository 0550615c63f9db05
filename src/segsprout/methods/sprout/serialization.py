"""The stored form of `SproutConfig`, and helpers for the keys of stored arrays.

A hyperparameter is stored under its dotted path. The paths are part of the model format: a renamed field needs its old
path in a migration here, which the fixtures in tests/stored enforce.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from segsprout.core.arrays import Array
from segsprout.methods.sprout.config import BackbonePass, EncoderConfig, SproutConfig
from segsprout.solvers.mlp import MLPClassifier

TAG_CONDITIONED_KEY = "guided"
"""Key in `state` that is true if the model is a `TagConditionedPredictor`."""
_PASSES_PATH = "encoder.passes"
_REMOVED_PATHS = ("refit_step_multiplier", "self_training.region_count", "self_training.spreading_alpha")
"""Stored by releases 0.2.0 and 0.3.0. None of them affects a prediction."""


def flatten_config(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return every hyperparameter of a nested configuration by its dotted path."""
    values: dict[str, Any] = {}
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            values |= flatten_config(value, f"{prefix}{field.name}.")
        else:
            values[prefix + field.name] = value
    return values


def serialize_config(config: SproutConfig) -> dict[str, Any]:
    return flatten_config(config) | {_PASSES_PATH: [asdict(backbone_pass) for backbone_pass in config.encoder.passes]}


def deserialize_config(values: Mapping[str, Any]) -> SproutConfig:
    """Invert `serialize_config`."""
    passes = tuple(BackbonePass(**_convert_lists_to_tuples(stored_pass)) for stored_pass in values[_PASSES_PATH])
    config = SproutConfig(encoder=EncoderConfig(passes=passes))
    for path, value in _convert_lists_to_tuples(values).items():
        if path not in (_PASSES_PATH, *_REMOVED_PATHS):
            config = config.replace_field(path, value)
    return config


def _convert_lists_to_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON stores a tuple as a list."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def add_key_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `arrays` with `prefix` in front of each key."""
    return {prefix + key: array for key, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Invert `add_key_prefix`, skipping the arrays whose key does not start with `prefix`."""
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def load_network(prefix: str, arrays: Mapping[str, Array]) -> MLPClassifier | None:
    """Return the MLP that is stored under `prefix`, or None if there is none."""
    network_arrays = select_by_prefix(prefix, arrays)
    return MLPClassifier.from_arrays(network_arrays) if network_arrays else None
