"""The basic jobs, through the command and in a running Python process. Each starts with an empty feature cache."""

import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from PIL import Image

import segsprout
from benchmarks.datasets import read_label_map
from benchmarks.measurement import Stopwatch, measure_segsprout
from benchmarks.reporting import print_table_row
from benchmarks.synthetic import make_scene
from segsprout.core.arrays import Mask, Rgb
from segsprout.core.cache import get_cache_directory

CHECKERBOARD_CLASS_COUNT = 300
CHECKERBOARD_CELLS_PER_SIDE = 5
CHECKERBOARD_CELL_SIDE = 40
CHECKERBOARD_PALETTE = (np.indices((7, 7, 7)).reshape(3, -1).T * 36).astype(np.uint8)
"""343 colors on a regular grid in RGB. Class i has color i."""
LARGE_IMAGE_SIZE = (6000, 4000)


def clear_feature_cache() -> None:
    shutil.rmtree(get_cache_directory() / "features", ignore_errors=True)


def time_command(title: str, *arguments: object) -> None:
    """Run the `segsprout` command with `arguments`, and print a table row."""
    usage = measure_segsprout(*arguments)
    seconds = f"{usage.cpu_seconds:.2f}", f"{usage.wall_seconds:.2f}"
    print_table_row(title, "Command", *seconds, round(usage.peak_bytes / 1e6))


def time_python_call(title: str, function: Callable[[], object]) -> None:
    """Call `function` with an empty feature cache, and print a table row."""
    clear_feature_cache()
    stopwatch = Stopwatch()
    function()
    print_table_row(title, "Python", f"{stopwatch.get_cpu_seconds():.2f}", f"{stopwatch.get_wall_seconds():.2f}", "")


@dataclass(frozen=True)
class BenchmarkContext:
    scratch_directory: Path
    worker_count: int

    @property
    def model_directory(self) -> Path:
        return self.scratch_directory / "model"

    def write_dataset(self, name: str, examples: Iterable[tuple[Rgb, Mask | None]]) -> Path:
        """Write `images/INDEX.jpg`, and `masks/INDEX.png` where there is a mask, to a new directory and return it."""
        directory = self.scratch_directory / name
        (directory / "images").mkdir(parents=True)
        (directory / "masks").mkdir()
        for index, (pixels, mask) in enumerate(examples):
            Image.fromarray(pixels).save(directory / "images" / f"{index}.jpg", quality=90)
            if mask is not None:
                Image.fromarray(mask).save(directory / "masks" / f"{index}.png", compress_level=1)
        return directory

    def time_run(self, title: str, directory: Path, *flags: str, keep_cache: bool = False) -> None:
        """Time `segsprout run` on a `directory` from `write_dataset`. The results go to its `output/`."""
        if not keep_cache:
            clear_feature_cache()
        paths = [directory / "images", "--masks", directory / "masks", "--out", directory / "output"]
        time_command(title, "run", *paths, f"--workers={self.worker_count}", *flags)

    def train_small_model(self) -> segsprout.Model:
        """Train a model on two scenes, warm it up with one prediction, and save it to `model_directory`."""
        images, masks = zip(*(make_scene(seed, side=400, radius=80) for seed in range(2)), strict=True)
        model = segsprout.learn(images, masks=masks, workers=self.worker_count)
        model.predict(images[0][:200])
        model.save(self.model_directory)
        return model


def measure_startup(context: BenchmarkContext) -> None:
    time_command("`--help`", "--help")
    time_command("`run --help`", "run", "--help")


def measure_compilation(context: BenchmarkContext) -> None:
    """Time a run with the weights downloaded but no kernel compiled and no network converted, and then another."""
    examples = [make_scene(0, side=64, radius=12), (make_scene(1, side=64, radius=12)[0], None)]
    cache_directory = context.scratch_directory / "weights-only-cache"
    (cache_directory / "models").mkdir(parents=True)
    for weights_path in (get_cache_directory() / "models").glob("*/model.safetensors"):
        (cache_directory / "models" / weights_path.parent.name).symlink_to(weights_path.parent)
    environment = {"NUMBA_CACHE_DIR": str(context.scratch_directory / "numba"), "SEGSPROUT_CACHE": str(cache_directory)}
    with mock.patch.dict(os.environ, environment):
        context.time_run("Two small images, first run after installing", context.write_dataset("first", examples))
        context.time_run("Two small images, any later run", context.write_dataset("second", examples))


def measure_single_image(context: BenchmarkContext) -> None:
    """Time the prediction of one image with a saved model and with a loaded one."""
    model = context.train_small_model()
    directory = context.write_dataset("single", [(make_scene(9, side=400, radius=80)[0], None)])
    clear_feature_cache()
    paths = [context.model_directory, directory / "images", "--out", directory / "output"]
    time_command("`apply`, one 400×400 image", "apply", *paths)
    time_python_call(
        "`load` and `predict`, the same",
        lambda: segsprout.load(context.model_directory).predict(directory / "images/0.jpg"),
    )
    pixels, _ = make_scene(10, side=400, radius=80)
    time_python_call("`predict`, an array", lambda: model.predict(pixels))


def make_checkerboard(seed: int) -> tuple[Rgb, Mask]:
    """Return a grid of noisy color cells, and its uint16 mask. Each block of 12 seeds contains every class once."""
    images_per_block = CHECKERBOARD_CLASS_COUNT // CHECKERBOARD_CELLS_PER_SIDE**2
    block_index, image_index = divmod(seed, images_per_block)
    class_ids = np.random.default_rng(block_index).permutation(CHECKERBOARD_CLASS_COUNT).astype(np.uint16)
    cells = class_ids.reshape(images_per_block, CHECKERBOARD_CELLS_PER_SIDE, -1)[image_index]
    mask = cells.repeat(CHECKERBOARD_CELL_SIDE, axis=0).repeat(CHECKERBOARD_CELL_SIDE, axis=1)
    noise = np.random.default_rng(seed).integers(0, 16, (*mask.shape, 3), np.uint8)
    return CHECKERBOARD_PALETTE[mask] + noise, mask


def measure_many_classes(context: BenchmarkContext) -> None:
    """Time a run and a prediction with 300 classes, and print the accuracy on the unlabeled images."""
    labeled_examples = [make_checkerboard(seed) for seed in range(24)]
    test_examples = [make_checkerboard(seed) for seed in range(24, 36)]
    directory = context.write_dataset("classes", [*labeled_examples, *((pixels, None) for pixels, _ in test_examples)])
    context.time_run("300 classes, 24 masks, 36 images of 200×200", directory)

    model = segsprout.load(directory / "output")
    model.predict(labeled_examples[0][0])
    time_python_call("`predict`, 300 classes", lambda: model.predict(test_examples[-1][0]))
    is_correct = [
        read_label_map(directory / f"output/masks/{index}.png") == mask
        for index, (_, mask) in enumerate(test_examples, start=len(labeled_examples))
    ]
    print_table_row(f"(pixel accuracy {100 * np.mean(is_correct):.1f})", "", "", "", "")


def make_large_scene(seed: int) -> tuple[Rgb, Mask]:
    pixels, mask = make_scene(seed, side=400, radius=80)
    large_mask = cv2.resize(mask, LARGE_IMAGE_SIZE, interpolation=cv2.INTER_NEAREST)
    return np.asarray(cv2.resize(pixels, LARGE_IMAGE_SIZE)), np.asarray(large_mask)


def measure_large_images(context: BenchmarkContext) -> None:
    """Time a prediction and a run on 24-megapixel images."""
    model = context.train_small_model()
    examples = [make_large_scene(0), (make_large_scene(1)[0], None), (make_large_scene(2)[0], None)]
    directory = context.write_dataset("large", examples)
    time_python_call("`predict`, a 24 MP JPEG", lambda: model.predict(directory / "images/1.jpg"))
    context.time_run("Three 24 MP images, one with a mask", directory)


def measure_many_masks(context: BenchmarkContext) -> None:
    """Time a run in which every image has a mask, and its repetition."""
    directory = context.write_dataset("masks", (make_scene(seed, side=64, radius=12) for seed in range(2500)))
    context.time_run("2,500 masks of 64×64, `fast`", directory, "--quality=fast")
    context.time_run("The same again, with nothing to do", directory, "--quality=fast", keep_cache=True)


CASES = {
    "start": measure_startup,
    "compilation": measure_compilation,
    "image": measure_single_image,
    "classes": measure_many_classes,
    "megapixels": measure_large_images,
    "masks": measure_many_masks,
}
