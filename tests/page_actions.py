"""Helpers that the studio's browser tests share. They assume the `ground_truth` fixture."""

import subprocess
from contextlib import contextmanager

import numpy as np
from fake_method import COMMAND
from studios import StudioClient
from synthetic_data import read_image

# The points of one stroke on each class of 00.png, as (x, y) fractions of the image size.
BACKGROUND_STROKE = [(0.1, 0.9), (0.9, 0.9)]
DISC_STROKE = [(0.45, 0.55), (0.55, 0.55)]
BAR_STROKE = [(0.2, 0.17), (0.8, 0.17)]


def read_scribbles(project, image_name="00.png"):
    path = project.out / f"studio/strokes/{image_name}.png"
    return read_image(path) if path.exists() else np.full((48, 64), 255)


def read_scribbled_class_ids(project):
    """Return the class ids in the scribbles of 00.png. The largest value is the ignore index, and is omitted."""
    return np.unique(read_scribbles(project))[:-1].tolist()


def paint_background_and_disc(tab):
    tab.paint_stroke("1", *BACKGROUND_STROKE)
    tab.paint_stroke("2", *DISC_STROKE)


@contextmanager
def start_studio_process(project, port):
    """Run `segsprout studio` in a subprocess. Yields the process and a client, and kills the process on exit."""
    arguments = [project.images, "--out", project.out, "--classes", project.classes, "--no-browser", "--port", port]
    with subprocess.Popen([*COMMAND, "studio", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, StudioClient(process.stdout.readline().split()[-1])
        finally:
            process.kill()
