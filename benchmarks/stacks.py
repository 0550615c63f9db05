"""Memory and time for long stacks and videos: a run, its repetition, and the export of the label volume.

    python -m benchmarks.stacks stack [--lengths 200 2000] [--side 512]
    python -m benchmarks.stacks video [--lengths 1000 10000] [--side 512]

The input is a disc that moves over a noisy background, as a 16-bit ImageJ stack or an H.264 video. Three of its slices
are labeled in a label stack. Every run starts with an empty feature cache. `--fake-method` replaces sprout with the
nearest-color method of the tests, which shows the cost of everything but the network in a fraction of the time.
At `--quality fast`, a long input also trains a student, which is a fixed cost and then predicts most slices.
"""

import math
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measurement import SEGSPROUT_EXECUTABLE, activate_cold_cache, measure_command
from benchmarks.reporting import QUALITIES, create_parser, print_table_header, print_table_row
from benchmarks.stack_files import write_label_stack, write_stack, write_video
from segsprout.core.arrays import Array, Mask
from segsprout.core.executor import count_usable_cpus

DEFAULT_LENGTHS = {"stack": [200, 2000], "video": [1000, 10000]}
LABELED_SLICE_COUNT = 3
_TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"
_FAKE_METHOD_SCRIPT = f"import sys; sys.path.append({str(_TESTS_DIRECTORY)!r}); import fake_method; fake_method.main()"


def make_mask(index: int, side: int) -> Mask:
    center = [round(side * (0.5 + 0.3 * math.sin(index / period))) for period in (37, 53)]
    return np.asarray(cv2.circle(np.zeros((side, side), np.uint8), center, side // 8, 1, cv2.FILLED))


def iter_slices(length: int, side: int) -> Iterator[Array]:
    """Yield (side, side) uint8 images."""
    noise = np.random.default_rng(0).integers(40, 72, (side, side), np.uint8)
    for index in range(length):
        yield make_mask(index, side) * np.uint8(120) + np.roll(noise, index, axis=1)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("kind", choices=DEFAULT_LENGTHS)
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--quality", choices=QUALITIES, default="fast")
    parser.add_argument("--workers", type=int, default=count_usable_cpus())
    parser.add_argument("--fake-method", action="store_true")
    arguments = parser.parse_args()
    executable = [sys.executable, "-c", _FAKE_METHOD_SCRIPT] if arguments.fake_method else [str(SEGSPROUT_EXECUTABLE)]

    print_table_header("Slices", "Step", "Peak memory, MB", "CPU s", "Wall s")
    with tempfile.TemporaryDirectory() as scratch_directory:
        for length in arguments.lengths or DEFAULT_LENGTHS[arguments.kind]:
            directory = Path(scratch_directory, str(length))
            activate_cold_cache(directory)
            slices = iter_slices(length, arguments.side)
            name = "input.tif" if arguments.kind == "stack" else "input.mp4"
            if arguments.kind == "stack":
                write_stack(directory / name, (pixels * np.uint16(16) for pixels in slices), length)
            else:
                write_video(directory / name, slices)
            get_mask = partial(make_mask, side=arguments.side)
            write_label_stack(directory / "labels.tif", get_mask, length, LABELED_SLICE_COUNT)
            output_path = directory / "output"
            run = ["run", directory / name, "--masks", directory / "labels.tif", "--out", output_path]
            run += [f"--quality={arguments.quality}", f"--workers={arguments.workers}"]
            export = ["export", output_path, "--format=tiff", "--to", directory / "export"]
            for step, command in (("run", run), ("run again", run), ("export", export)):
                usage = measure_command([*executable, *command])
                print_table_row(length, step, usage.peak_bytes // 10**6, usage.cpu_seconds, usage.wall_seconds)


if __name__ == "__main__":
    main()
