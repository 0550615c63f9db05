"""Writers of the stacks and videos that benchmarks read. They hold one slice in memory at a time."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import av
import numpy as np
import tifffile

from segsprout.core.arrays import Array, Mask


def write_stack(path: Path, slices: Iterator[Array], length: int) -> None:
    """Write `length` (H, W) `slices` as an ImageJ z-stack."""
    first = next(slices)
    shape = (length, *first.shape)
    tifffile.imwrite(
        path, chain([first], slices), shape=shape, dtype=first.dtype, imagej=True, metadata={"axes": "ZYX"}
    )


def write_video(path: Path, frames: Iterator[Array]) -> None:
    """Write (H, W) or (H, W, 3) uint8 `frames` as H.264 with B-frames."""
    first = next(frames)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "bf": "2"})
        stream.codec_context.height, stream.codec_context.width = first.shape[:2]
        for pixels in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")))
        container.mux(stream.encode())


def write_label_stack(path: Path, get_mask: Callable[[int], Mask], length: int, labeled_count: int) -> None:
    """Write `length` slices, of which `labeled_count` evenly spaced ones are `get_mask(index)` and the rest blank."""
    labeled_indices = np.linspace(0, length - 1, labeled_count, dtype=int).tolist()
    blank = np.zeros_like(get_mask(0))
    masks = (get_mask(index) if index in labeled_indices else blank for index in range(length))
    tifffile.imwrite(path, masks, shape=(length, *blank.shape), dtype=blank.dtype, compression="zlib")
