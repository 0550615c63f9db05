"""A semantic mask for every image from a few masks, scribbles or tags."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from segsprout.core.errors import SegsproutError

if TYPE_CHECKING:
    from segsprout.jobs.dataset import check
    from segsprout.jobs.export import export
    from segsprout.jobs.measure import measure
    from segsprout.jobs.model import Model, learn, load
    from segsprout.jobs.overview import overview
    from segsprout.jobs.run import apply, distill, run
    from segsprout.jobs.score import score
    from segsprout.jobs.suggest import suggest

__version__ = "0.4.0"
__all__ = [
    "Model",
    "SegsproutError",
    "apply",
    "check",
    "distill",
    "export",
    "learn",
    "load",
    "measure",
    "overview",
    "run",
    "score",
    "suggest",
]

# Both libraries read these as they load, so they are set before anything can import them, in workers too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

_JOB_MODULES = {
    "Model": "model",
    "apply": "run",
    "check": "dataset",
    "distill": "run",
    "export": "export",
    "learn": "model",
    "load": "model",
    "measure": "measure",
    "overview": "overview",
    "run": "run",
    "score": "score",
    "suggest": "suggest",
}


def __getattr__(name: str) -> Any:
    """Import each name when it is first used, so that `segsprout --help` need not wait for NumPy."""
    if name not in _JOB_MODULES:
        raise AttributeError(f"module 'segsprout' has no attribute {name!r}")
    return getattr(import_module(f"segsprout.jobs.{_JOB_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
