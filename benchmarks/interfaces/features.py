"""A small and a large input for each feature, and the jobs on it.

The images show irregular blobs of several classes. A large input is large in what its feature scales with: pixels,
objects, slices or images.
"""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.datasets import IGNORE_INDEX
from benchmarks.interfaces.runners import Job, Scenario
from benchmarks.interfaces.studio_actions import click_objects, export_results, open_first_image, open_random_slices
from benchmarks.maps import write_inputs
from benchmarks.objects import write_output_directory
from benchmarks.stack_files import write_label_stack, write_stack, write_video
from benchmarks.synthetic import BLOB_CLASS_NAMES, iter_blob_slices, make_blob_mask, render_blobs
from segsprout.core.arrays import Mask
from segsprout.regions.instances import iter_components

_LABELED_IMAGE_COUNT = 3
_POLYGON_SIDE = 96


def _create_export_job(export_format: str) -> Job:
    return Job(
        f"Export as `{export_format}`",
        f"export {{out}} --format {export_format} --to {{to}}",
        f"segsprout.export(out, {export_format!r}, to)",
        partial(export_results, export_format),
    )


def _create_measure_job(split_touching: bool = False) -> Job:
    flag = " --split-touching" if split_touching else ""
    return Job(
        f"`measure{flag}`",
        "measure {out} --to {to}.csv" + flag,
        f"segsprout.measure(out, split_touching={split_touching})",
        partial(export_results, "measurements", split_touching=split_touching),
    )


_OPEN_JOB = Job("Start, train and show a mask", studio=open_first_image)
_SLICE_JOB = Job("Show another slice", studio=open_random_slices)


def _write_class_list(directory: Path) -> list[object]:
    """Write `classes.txt`, and return the flags that name it."""
    (directory / "classes.txt").write_text("\n".join(BLOB_CLASS_NAMES))
    return ["--classes", directory / "classes.txt"]


def _write_photos(directory: Path, masks: Iterable[Mask], labeled_count: int) -> list[str]:
    """Write a JPEG file for each of `masks`, and the first `labeled_count` to `masks/`. Returns the image names."""
    (directory / "masks").mkdir()
    names = []
    for index, mask in enumerate(masks):
        names.append(f"{index:06}.jpg")
        Image.fromarray(render_blobs(mask, index)).save(directory / "images" / names[-1], quality=90)
        if index < labeled_count:
            Image.fromarray(mask).save(directory / "masks" / f"{index:06}.png", compress_level=1)
    return names


def prepare_probabilities(directory: Path, is_large: bool) -> Scenario:
    height, width = (3000, 4000) if is_large else (240, 320)
    _write_photos(directory, (make_blob_mask(seed, (height, width), width // 12) for seed in range(2)), 1)
    jobs = [
        _OPEN_JOB,
        _create_export_job("probabilities"),
        Job("`predict_proba`, one photo", python="model.predict_proba(last_image)"),
        Job(
            "`apply` or `predict`, with a threshold",
            "apply {out} {images} --out {to} --threshold red=0.3",
            "for path in images.iterdir(): model.predict(path, threshold={'red': 0.3})",
        ),
        Job("First outline click", studio=partial(click_objects, 1)),
        Job("Further clicks, each", studio=partial(click_objects, 5)),
    ]
    flags = ["--masks", directory / "masks", *_write_class_list(directory)]
    return Scenario(f"2 photos of {width}×{height}", directory, flags, jobs)


def prepare_boxes(directory: Path, is_large: bool) -> Scenario:
    """SAM outlines each box, which is the command's form of clicks."""
    masks = [make_blob_mask(seed, (360, 480), 36 if is_large else 160) for seed in range(2)]
    names = _write_photos(directory, masks, labeled_count=0)
    boxes = [
        {"image_id": index, "category_id": class_id, "bbox": [left, top, *bitmap.shape[::-1]]}
        for index, mask in enumerate(masks)
        for class_id in range(1, len(BLOB_CLASS_NAMES))
        for left, top, bitmap in iter_components(mask == class_id)
        if min(bitmap.shape) > 4
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(BLOB_CLASS_NAMES) if index]
    images = [{"id": index, "file_name": name, "height": 360, "width": 480} for index, name in enumerate(names)]
    (directory / "boxes.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )
    return Scenario(f"2 photos with {len(boxes)} boxes", directory, ["--tags", directory / "boxes.json"], [])


def prepare_map(directory: Path, is_large: bool) -> Scenario:
    side = 4096 if is_large else 512
    mask = make_blob_mask(0, (side, side), 28)
    rgb = render_blobs(mask, 0).astype(np.uint16) * 16
    labels = np.full_like(mask, IGNORE_INDEX)
    for start in np.linspace(0, side - _POLYGON_SIDE, 4, dtype=int):
        square = np.s_[start : start + _POLYGON_SIDE, start : start + _POLYGON_SIDE]
        labels[square] = mask[square]
    write_inputs(directory, np.dstack([rgb, rgb[..., 0] + rgb[..., 1]]), labels, BLOB_CLASS_NAMES)
    jobs = [_OPEN_JOB, _create_measure_job(), _create_measure_job(split_touching=True)]
    jobs += map(_create_export_job, ("geojson", "tiff"))
    flags = ["--scribbles", directory / "training.gpkg", *_write_class_list(directory), "--quality=fast"]
    return Scenario(f"Map of {side}×{side}, 4 bands, `fast`", directory, flags, jobs)


def _write_stack_labels(directory: Path, name: str, masks: list[Mask]) -> list[object]:
    """Write a label stack for the stack or video `name`, and return the flags that name it and the classes."""
    (directory / "masks").mkdir()
    path = (directory / "masks" / name).with_suffix(".tif")
    write_label_stack(path, masks.__getitem__, len(masks), _LABELED_IMAGE_COUNT)
    return ["--masks", path, *_write_class_list(directory)]


def prepare_stack(directory: Path, is_large: bool) -> Scenario:
    masks = list(iter_blob_slices(200 if is_large else 8, (256, 256), 32))
    slices = (cv2.cvtColor(render_blobs(mask, seed), cv2.COLOR_RGB2GRAY) for seed, mask in enumerate(masks))
    write_stack(directory / "images/stack.tif", (pixels * np.uint16(16) for pixels in slices), len(masks))
    jobs = [
        _OPEN_JOB,
        _SLICE_JOB,
        Job("`apply` or `predict`", "apply {out} {images} --out {to}", "model.predict(first_image)"),
        _create_measure_job(),
        _create_export_job("tiff"),
    ]
    flags = _write_stack_labels(directory, "stack.tif", masks)
    return Scenario(f"16-bit stack of {len(masks)}×256×256", directory, flags, jobs)


def prepare_video(directory: Path, is_large: bool) -> Scenario:
    """A `fast` run on the large video trains a student."""
    masks = list(iter_blob_slices(2000 if is_large else 20, (240, 320), 60))
    write_video(directory / "images/video.mp4", (render_blobs(mask, seed) for seed, mask in enumerate(masks)))
    jobs = [
        _OPEN_JOB,
        _SLICE_JOB,
        Job(
            "`apply` or `predict_batch`, every 4th frame",
            "apply {out} {images} --out {to} --frame-step 4",
            "for mask in model.predict_batch(first_image, frame_step=4): pass",
        ),
        _create_measure_job(),
    ]
    flags = [*_write_stack_labels(directory, "video.mp4", masks), "--quality=fast"]
    return Scenario(f"H.264 video of {len(masks):,}×320×240, `fast`", directory, flags, jobs)


def prepare_student(directory: Path, is_large: bool) -> Scenario:
    masks = (make_blob_mask(seed, (192, 256), 48) for seed in range(300 if is_large else 8))
    names = _write_photos(directory, masks, _LABELED_IMAGE_COUNT)
    jobs = [
        Job("`distill`", "distill {out} {images} --out {student}"),
        Job(
            "The student's `apply` or `predict_batch`",
            "apply {student} {images} --out {to}",
            "for mask in model.predict_batch(images): pass",
        ),
        Job(
            "Export as `onnx`",
            "export {student} --format onnx --to {to}.onnx",
            "segsprout.export(student, 'onnx', f'{to}.onnx')",
        ),
        _OPEN_JOB,
        Job("Distil and export as `onnx`", studio=partial(export_results, "onnx")),
    ]
    flags = ["--masks", directory / "masks", *_write_class_list(directory), "--quality=fast"]
    return Scenario(f"{len(names)} photos of 256×192, `fast`", directory, flags, jobs)


def prepare_split(directory: Path, is_large: bool) -> Scenario:
    """The masks are written directly, so no model is trained."""

    def iter_masks() -> Iterator[Mask]:
        return (make_blob_mask(seed, (48, 48), 12) for seed in range(20_000 if is_large else 200))

    names = _write_photos(directory, iter_masks(), labeled_count=0)
    write_output_directory(
        directory / "out", directory / "images", BLOB_CLASS_NAMES, zip(names, iter_masks(), strict=True)
    )
    job = Job(
        "Export with `--val-fraction`",
        "export {out} --format yolo-semantic --to {to} --val-fraction 0.2",
        "segsprout.export(out, 'yolo-semantic', to, val_fraction=0.2)",
    )
    return Scenario(f"{len(names):,} photos of 48×48", directory, [], [job])


CASES = {
    "probabilities": prepare_probabilities,
    "boxes": prepare_boxes,
    "map": prepare_map,
    "stack": prepare_stack,
    "video": prepare_video,
    "student": prepare_student,
    "split": prepare_split,
}
