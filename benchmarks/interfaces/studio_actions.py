"""What a user does in the studio. Each function returns the CPU seconds that the server spent on it."""

import numpy as np

from benchmarks.interfaces.runners import Studio

_STATUS_REQUEST = ("status", {"imageKeys": []})
_REPETITION_COUNT = 5


def open_first_image(studio: Studio) -> float:
    """Wait for the model, and show the first image with its mask. The time counts from the start of the process."""
    studio.wait_until(*_STATUS_REQUEST, lambda status: status["model"]["state"], "ready")
    _show_image(studio, studio.send_request("session")["firstImageKey"])
    return studio.get_cpu_seconds()


def open_random_slices(studio: Studio) -> float:
    """Jump to a few slices of a stack or video, and return the mean time."""
    keys = np.random.default_rng(0).choice(studio.send_request("lists/all")["keys"], _REPETITION_COUNT, replace=False)
    start_seconds = studio.request_seconds
    for key in keys:
        studio.send_request(f"images/{key}/stack")
        _show_image(studio, key)
    return (studio.request_seconds - start_seconds) / len(keys)


def export_results(export_format: str, studio: Studio, *, split_touching: bool = False) -> float:
    """Export, which first brings the run up to date. Background training pauses meanwhile."""
    start_seconds = studio.get_cpu_seconds()
    studio.send_request("job", {"exportFormat": export_format, "splitTouching": split_touching})
    studio.wait_until(*_STATUS_REQUEST, lambda status: status["job"]["state"], "done")
    return studio.get_cpu_seconds() - start_seconds


def click_objects(click_count: int, studio: Studio) -> float:
    """Outline an object of the first image, once SAM is loaded, and return the mean time of a click.

    The first click on an image encodes it.
    """
    key = studio.send_request("session")["firstImageKey"]
    image = studio.send_request(f"images/{key}")
    studio.wait_until("outliner/prefetch", {"views": []}, lambda status: status["state"], "ready")
    points = np.random.default_rng(click_count).random((click_count, 2)) * (image["width"], image["height"])
    prompts = [{"points": [point], "isAdditive": True} for point in points.tolist()]
    start_seconds = studio.request_seconds
    for count in range(1, click_count + 1):
        studio.send_request("outliner/outline", {"view": {"key": key}, "prompts": prompts[:count]})
    return (studio.request_seconds - start_seconds) / click_count


def _show_image(studio: Studio, key: str) -> None:
    for resource in ("", "/preview", "/scribbles", "/prediction"):
        studio.send_request(f"images/{key}{resource}")
