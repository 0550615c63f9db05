"""The optional dependencies of the `geo` extra."""

import os
import warnings
from functools import cache
from importlib.util import find_spec

from segsprout.core.errors import SegsproutError

_PACKAGE_NAMES = ("rasterio", "pyogrio", "shapely")
INSTALL_HINT = f"Install it with: pip install {' '.join(_PACKAGE_NAMES)}"


@cache
def is_geo_installed() -> bool:
    """Return whether all packages of the `geo` extra are installed, without importing them."""
    return all(map(find_spec, _PACKAGE_NAMES))


def require_geo_extra(subject: str) -> None:
    """Prepare the process for importing the packages, or raise SegsproutError saying that `subject` needs them."""
    if not is_geo_installed():
        raise SegsproutError(f"{subject} needs segsprout's geo extra. {INSTALL_HINT}")
    # conda switches this on, and PROJ would then request the grids of the user's location from a server.
    os.environ["PROJ_NETWORK"] = "OFF"
    # rasterio hides this warning about its own temporary datasets with `catch_warnings`, which fails on threads.
    warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio|segsprout")
