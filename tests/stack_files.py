"""Writers of small stacks and videos whose slices can be told apart by their pixels."""

import av
import numpy as np
import tifffile

SHAPE = (48, 64)
CLASSES = ["background", "cell"]


def make_label_volume(slice_count):
    """Return (slice_count, H, W) class ids of a square that moves from left to right."""
    labels = np.zeros((slice_count, *SHAPE), np.uint8)
    for index, label_map in enumerate(labels):
        left = 4 + 40 * index // slice_count
        label_map[12:32, left : left + 16] = 1
    return labels


def make_image_volume(slice_count):
    return make_label_volume(slice_count) * np.uint8(180) + np.uint8(30)


def keep_slices(labels, *numbers):
    """Return `labels` with zeros in all slices but those with the 1-based `numbers`."""
    return labels * np.isin(np.arange(1, len(labels) + 1), numbers)[:, None, None].astype(labels.dtype)


def write_stack(path, volume, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, volume, **{"photometric": "minisblack", **options})
    return path


def write_nuclei(directory):
    """Write the inputs of docs/stacks.md: a calibrated z-stack of five balls, and scribbles on two of its slices."""
    depth, rows, columns = np.ogrid[:8, :64, :80]
    centers = [(2, 16, 16), (2, 44, 40), (5, 16, 46), (5, 46, 14), (4, 40, 66)]
    distances = np.min([np.hypot(np.hypot(4 * (depth - z), rows - y), columns - x) for z, y, x in centers], axis=0)
    pixels = np.where(distances < 10, 2000, 300) + np.random.default_rng(0).integers(0, 200, distances.shape)
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 2.0}
    write_stack(directory / "nuclei.tif", pixels.astype(np.uint16), imagej=True, resolution=(2, 2), metadata=metadata)
    scribbles = np.select([distances < 8, distances > 12], [2, 1]) * (rows % 8 == 0)
    write_stack(directory / "scribbles.tif", keep_slices(scribbles.astype(np.uint8), 3, 6))
    (directory / "nuclei.txt").write_text("background\nnucleus\n")


def write_video(path, frames, codec="libx264", *, container_options=None, rotation=None, times=None, **codec_options):
    """Encode (N, H, W) gray or (N, H, W, 3) RGB frames at 25 per second, or at the timestamps `times` in 1/25 s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, 25, {key: str(value) for key, value in codec_options.items()})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        if rotation is not None:
            stream.set_display_rotation(*rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
            frame.pts = index if times is None else times[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
