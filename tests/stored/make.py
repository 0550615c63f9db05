"""Write the fixtures of the current format version: `PYTHONPATH=tests python tests/stored/make.py`.

Run it once, when the version rises. The fixtures of earlier versions stay as they are, for every later release to open.
Between them, the output directories must hold every stored key.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import studios
import synthetic_data

import segsprout
from segsprout.jobs import distillation
from segsprout.methods.sprout.config import QUALITY_PRESETS
from segsprout.methods.student.config import StudentConfig
from segsprout.storage.checkpoint import FORMAT_VERSION

FIXTURE_DIRECTORY = Path(__file__).with_name(f"version{FORMAT_VERSION}")
BUILD_DIRECTORY = Path("/data/project")
"""Output directories record absolute paths, so the fixtures are built at a path that names no user."""


def shrink_presets():
    """A model stores its configuration, so a narrow one is as good a fixture at a tenth of the size."""
    for quality, preset in QUALITY_PRESETS.items():
        QUALITY_PRESETS[quality] = replace(
            preset,
            encoder=replace(preset.encoder, component_count=16),
            pixel_stream=replace(preset.pixel_stream, hidden_size=16),
            token_classifier=replace(preset.token_classifier, hidden_size=32),
        )


def write_runs(project):
    """Write one output directory for each method, and for each optional part of a sprout model."""
    partial_masks = project.directory / "partial-masks"
    for name, mask in synthetic_data.read_masks(project.masks).items():
        mask[:, -12:] = 255
        synthetic_data.save_image(partial_masks / name, mask)
    runs = {
        "sprout": {"masks": project.masks, "quality": "fast"},
        "sprout-balanced": {"masks": partial_masks},
        "sprout-tags": {"tags": project.tags, "quality": "fast"},
        "sgp": {"masks": project.masks, "quality": "fast", "method": "sgp"},
        "feaboost": {"tags": project.tags, "quality": "fast", "method": "feaboost"},
    }
    for name, options in runs.items():
        segsprout.run(sorted(project.images.iterdir()), project.directory / name, classes=project.classes, **options)


def write_multiband_run(project):
    """Write an output directory whose model has a pixel classifier, which images with more than 3 bands get."""
    images = {path.name: synthetic_data.read_image(path) for path in sorted(project.images.iterdir())}
    images = {name: np.dstack([pixels, pixels]).astype(np.uint16) for name, pixels in images.items()}
    segsprout.run(images, project.directory / "sprout-bands", masks=project.masks, classes=project.classes)


def write_student(project):
    """Write the output directory of `distill`, whose model is a student."""
    config = StudentConfig(semantic_component_count=16, token_classifier=QUALITY_PRESETS["fast"].token_classifier)
    with patch.object(distillation, "CONFIG", config):
        segsprout.distill(project.directory / "sprout/model", project.images, project.directory / "student")


def write_studio_session(project):
    """Write an output directory with scribbles, an accepted mask, tags and an edited mask."""
    output_directory = project.directory / "studio"
    scribbles = synthetic_data.make_scribbles(synthetic_data.read_image(project.masks / "00.png"))
    with studios.open_studio(project.images, output_directory) as client:
        client.add_classes(*synthetic_data.CLASSES)
        for class_id in range(len(synthetic_data.CLASSES)):
            y, x = np.argwhere(scribbles == class_id)[0].tolist()
            client.paint_stroke("00.png", class_id, [x, y], width=1)
        # A second scribbled image gives the run something to cross-validate.
        client.paint_stroke("04.png", 0, [0, 0], width=1)
        client.wait_until(lambda status: status["model"]["state"] == "ready")
        client.accept_prediction("01.png")
        client.set_tag("02.png", 1)
        client.call_api("PATCH", "classes/0/color", {"expectedName": synthetic_data.CLASSES[0], "color": "#ff0000"})
        client.run_job()
    edited_mask = synthetic_data.read_image(output_directory / "masks/05.png")
    edited_mask[:3] = 2
    synthetic_data.save_image(output_directory / "masks/05.png", edited_mask)
    segsprout.run(project.images, output_directory)


def main():
    BUILD_DIRECTORY.mkdir(parents=True)
    project = synthetic_data.make_project(BUILD_DIRECTORY, images=6, masks=2, shape=(30, 40))
    shrink_presets()
    write_runs(project)
    write_multiband_run(project)
    write_student(project)
    write_studio_session(project)
    shutil.copytree(BUILD_DIRECTORY, FIXTURE_DIRECTORY, ignore=shutil.ignore_patterns("report.html", "*.lock", "truth"))
    shutil.rmtree(BUILD_DIRECTORY)


if __name__ == "__main__":
    main()
