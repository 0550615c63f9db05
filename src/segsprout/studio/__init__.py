"""The studio: a local web page for interactive annotation, started by `serve`. It needs the `studio` extra.

The page is in `static/`. Its requests pass through `security` to `routes`, which uses:

- `session`: the open dataset and its annotations, with `class_editing`, `undo_history`, `edited_mask_scanner` and
  `directory_watcher`.
- `background_trainer`: retrains the model of `preview_predictor`, and computes `suggestions`.
- `outline_routes`: the outline tool, with SAM in `outliner`.
- `job_runner`: runs and exports on the whole dataset, whose state and files `results` serves.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Unpack

from segsprout.core.errors import SegsproutError
from segsprout.jobs.config import MeasurementOptions, Options, PathInput, parse_options

_REQUIRED_PACKAGES = ("cachetools", "starlette", "uvicorn")


class StudioOptions(Options, MeasurementOptions, total=False):
    """The keyword options of `serve`."""


def serve(
    images: PathInput,
    out: PathInput,
    *,
    port: int | None = None,
    browser: bool = True,
    announce: Callable[[str], None] = print,
    **options: Unpack[StudioOptions],
) -> None:
    """Run the studio until it is interrupted.

    Args:
        images: The directory of images to annotate, or one stack or video.
        out: The output directory. Annotations are saved in its subdirectory `studio`.
        port: The TCP port on 127.0.0.1. By default 8377, or any free port if that is in use.
        browser: Whether to open the page in the default web browser.
        announce: Called with the page's URL, which includes the access token.
        **options: The options of `segsprout.run`.
    """
    missing_packages = [name for name in _REQUIRED_PACKAGES if find_spec(name) is None]
    if missing_packages:
        raise SegsproutError(
            f"The studio needs additional libraries. Install them with: pip install {' '.join(missing_packages)}"
        )
    from segsprout.studio.server import open_server

    config, context = parse_options(options, StudioOptions)
    with open_server(images, out, config, context, port=port, preload_outliner=True) as server:
        announce(server.url)
        if browser:
            server.open_browser()
        server.run()
