"""Time and peak memory of `segsprout measure` on long stacks and videos, and the cost of `areas.csv` in a run.

The inputs are synthetic, and their masks are written directly, so no model is trained.

    python -m benchmarks.objects stack 500 2000
    python -m benchmarks.objects video 2500 10000
    python -m benchmarks.objects counts
"""

import argparse
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measurement import Stopwatch, measure_segsprout
from benchmarks.stack_files import write_stack, write_video
from segsprout.core.arrays import Mask
from segsprout.evaluation.class_areas import count_classes
from segsprout.formats import read_csv, write_csv
from segsprout.imaging.settings import ImageSettings
from segsprout.imaging.stacks import format_slice_name
from segsprout.storage.checkpoint import FORMAT_VERSION, write_json

CLASS_NAMES = ("background", "blob", "line")
SLICE_SHAPE = (512, 512)
FRAME_SHAPE = (360, 480)


def generate_slices(slice_count: int) -> Iterator[Mask]:
    """Yield a volume with 16 spheres in every 40 slices, and one helix whose bounding box is nearly the whole stack."""
    for z in range(slice_count):
        mask = np.zeros(SLICE_SHAPE, np.uint8)
        squared_radius = 15**2 - (z % 40 - 20) ** 2
        for y, x in np.ndindex(4, 4) if squared_radius > 0 else ():
            cv2.circle(mask, (136 + 80 * x, 136 + 80 * y), round(squared_radius**0.5), 1, cv2.FILLED)
        cv2.circle(mask, (round(256 + 240 * np.cos(z / 100)), round(256 + 240 * np.sin(z / 100))), 12, 2, cv2.FILLED)
        yield mask


def generate_frames(frame_count: int) -> Iterator[Mask]:
    """Yield frames with three discs and a line that crosses them from side to side."""
    for index in range(frame_count):
        mask = np.zeros(FRAME_SHAPE, np.uint8)
        for x in (100, 240, 380):
            cv2.circle(mask, (x, 40 + index % 40), 20, 1, cv2.FILLED)
        cv2.line(mask, (0, 150 + index % 200), (FRAME_SHAPE[1], 350 - index % 200), 2, 5)
        yield mask


def write_output_directory(
    output_directory: Path, image_directory: Path, class_names: Sequence[str], masks: Iterable[tuple[str, Mask]]
) -> None:
    """Write the parts of a finished run that `measure` and `export` read. `masks` are (image name, mask) pairs."""
    names = []
    for name, mask in masks:
        names.append(name)
        path = output_directory / "masks" / Path(name).with_suffix(".png")
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), mask)
    for file_name in ("tags.csv", "review.csv"):
        write_csv(output_directory / file_name, ["image"], ([name] for name in names))
    summary = {
        "format_version": FORMAT_VERSION,
        "image_folder": str(image_directory),
        "image_settings": ImageSettings().to_json(),
        "classes": class_names,
        "counts": {"masks": len(names), "with_strokes": 0, "with_boxes": 0},
        "skipped": [],
    }
    write_json(output_directory / "summary.json", summary)


def benchmark_measure(kind: str, length: int) -> None:
    file_name, generate_masks = ("stack.tif", generate_slices) if kind == "stack" else ("video.mp4", generate_frames)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        slices = (100 * mask for mask in generate_masks(length))
        if kind == "stack":
            write_stack(directory / file_name, slices, length)
        else:
            write_video(directory / file_name, slices)
        masks = ((format_slice_name(file_name, number), mask) for number, mask in enumerate(generate_masks(length), 1))
        write_output_directory(directory / "out", directory, CLASS_NAMES, masks)
        usage = measure_segsprout("measure", directory / "out", "--to", directory / "objects.csv")
        print(f"{kind} of {length:,}: {len(read_csv(directory / 'objects.csv')):,} objects, {usage}")


def benchmark_counts() -> None:
    masks = list(generate_frames(1000))
    count_classes(masks[0], len(CLASS_NAMES))
    stopwatch = Stopwatch()
    for mask in masks:
        count_classes(mask, len(CLASS_NAMES))
    print(f"Counting pixels and objects: {1000 * stopwatch.get_cpu_seconds() / len(masks):.2f} CPU ms per 480×360 mask")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("stack", "video", "counts"))
    parser.add_argument("lengths", type=int, nargs="*", help="numbers of slices or frames")
    arguments = parser.parse_args()
    if arguments.kind == "counts":
        benchmark_counts()
    else:
        for length in arguments.lengths:
            benchmark_measure(arguments.kind, length)


if __name__ == "__main__":
    main()
