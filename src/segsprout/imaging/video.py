"""Frame-exact random access to MP4, MOV and AVI files, through PyAV.

Seeking by time is inexact for variable frame rates and B-frames, and AVI has no presentation times at all. So the
packets are numbered once, in stored order, and each is given its index as its timestamp before it is decoded. The
decoder copies that to the frame, which identifies it wherever decoding started.
"""

import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import av
import numpy as np

from segsprout.core.arrays import Array
from segsprout.imaging.file_cache import cache_by_file_version, open_detached
from segsprout.imaging.raster import Raster, apply_exif_orientation, compute_oriented_shape, split_into_strips
from segsprout.imaging.stack_layout import StackLayout

_DEMUXER_OPTIONS = {"format_whitelist": "mov,avi"}
"""Excludes the formats, such as playlists, whose content can make FFmpeg open other files or URLs."""
_MAX_CACHED_PIXELS = 64_000_000
_MAX_CACHED_FRAMES = 64
"""Limits on the recent frames that a decoder keeps, because threads ask for frames slightly out of order."""
_MP4_MEDIA_BOXES = (b"mdat", b"moov", b"moof")
_ORIENTATIONS_BY_MATRIX = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF orientation that equals the signs of the entries (a, b, c, d) of a display matrix."""


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """The frames of a video, as a `PageReader`. They are 8-bit RGB, rotated as a player shows them.

    Attributes:
        path: The video file.
        stored_shape: (height, width) of the first frame before its rotation.
        orientation: The EXIF orientation that equals the rotation.
        frames_per_second: The mean frame rate, or None if the file has none.
        packet_offsets: (P,) the byte offset of each packet.
        packet_times: (P,) the decoding timestamp of each packet.
        frame_packets: (N,) the packet of each frame, in display order.
        start_packets: (N,) the keyframe packet at which the decoding of each frame can start.
    """

    path: Path
    stored_shape: tuple[int, int]
    orientation: int
    frames_per_second: float | None
    packet_offsets: Array
    packet_times: Array
    frame_packets: Array
    start_packets: Array

    @property
    def layout(self) -> StackLayout:
        frame_count = len(self.frame_packets)
        return StackLayout("T", (frame_count,), range(1, frame_count + 1))

    def open_page(self, page: int, file: IO[bytes]) -> Raster:
        """Return the 1-based frame `page`. `file` is unused, because the threads share one decoder."""
        return Raster(
            shape=compute_oriented_shape(self.stored_shape, self.orientation),
            band_count=3,
            dtype=np.dtype(np.uint8),
            read_strips=partial(self._read_strips, page - 1),
            page_count=len(self.frame_packets),
            is_lossy=True,
        )

    def _read_strips(self, frame_index: int) -> Iterator[Array]:
        with _translate_ffmpeg_errors(f"frame {frame_index + 1:,} cannot be decoded"):
            pixels = _get_decoder(self.path).read_frame(frame_index)
        return split_into_strips(apply_exif_orientation(pixels, self.orientation))


@cache_by_file_version(max_size=64)
def get_video_index(path: Path) -> VideoIndex:
    """Read the packet headers of a video. Raises `ValueError` if it is truncated, corrupt or has no frames."""
    _check_complete(path)
    with _translate_ffmpeg_errors("the video is truncated or corrupt"), _open_container(path) as container:
        stream = _select_stream(container)
        packets = [
            (packet.pos, packet.dts or 0, packet.pts or 0, packet.is_keyframe, packet.is_discard, packet.is_corrupt)
            for packet in container.demux(stream)
            if packet.size
        ]
        offsets, decoding_times, display_times, *flags = np.array(packets, np.int64).reshape(-1, 6).T
        is_keyframe, is_discarded, is_corrupt = np.array(flags, bool)
        if is_corrupt.any():
            raise ValueError(f"the video is truncated or corrupt at frame {is_corrupt.argmax() + 1:,}. Copy it again")
        frames_per_second = float(stream.average_rate) if stream.average_rate else None
        has_display_times = container.format.name != "avi"
        has_reordering = stream.codec_context.has_b_frames

    with _translate_ffmpeg_errors("the video is corrupt"), _open_container(path) as container:
        frames = _decode_frames(container, offsets, start_packet=0)
        first_frame = next(frames, None)
        if first_frame is None:
            raise ValueError("the video has no frames")
        if has_display_times:
            display_order = np.argsort(display_times, kind="stable")
        elif has_reordering:
            display_order = np.array([first_frame.pts, *(frame.pts for frame in frames)])
        else:
            display_order = np.arange(len(offsets))
    # In an open group of pictures, frames that are stored after a keyframe but shown before it need the previous one.
    start_packets = np.maximum.accumulate(np.where(is_keyframe[display_order], display_order, 0))
    # Frames that an edit list hides, or that precede the first keyframe, are not shown.
    is_shown = ~is_discarded[display_order] & np.maximum.accumulate(display_order == first_frame.pts)
    return VideoIndex(
        path=path,
        stored_shape=(first_frame.height, first_frame.width),
        orientation=_get_orientation(first_frame),
        frames_per_second=frames_per_second,
        packet_offsets=offsets,
        packet_times=decoding_times,
        frame_packets=display_order[is_shown],
        start_packets=start_packets[is_shown],
    )


class _FrameDecoder:
    """A position in a video, which moves forward by decoding and otherwise by seeking. It is thread-safe."""

    def __init__(self, index: VideoIndex) -> None:
        self._index = index
        self._frame_indices = {packet: frame for frame, packet in enumerate(index.frame_packets.tolist())}
        self._container = _open_container(index.path)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._lock = threading.Lock()
        self._frames: Iterator[Any] | None = None
        self._last_frame_index = -1
        self._recent_frames: OrderedDict[int, Any] = OrderedDict()
        height, width = index.stored_shape
        self._max_recent_count = int(np.clip(_MAX_CACHED_PIXELS // (height * width), 1, _MAX_CACHED_FRAMES))

    def read_frame(self, frame_index: int) -> Array:
        """Return the (H, W, 3) uint8 RGB pixels of the 0-based frame, before its rotation."""
        height, width = self._index.stored_shape
        with self._lock:
            if frame_index not in self._recent_frames:
                self._decode_until(frame_index)
            frame = self._reformatter.reformat(self._recent_frames[frame_index], width, height, "rgb24")
            return np.asarray(frame.to_ndarray())

    def _decode_until(self, target_index: int) -> None:
        """Add the frames up to `target_index` to the recent frames."""
        start_packet = int(self._index.start_packets[target_index])
        start_index = self._frame_indices.get(start_packet, 0)
        # After an exception, the decoder has no position.
        frames, self._frames = self._frames, None
        if frames is None or not start_index - 1 <= self._last_frame_index < target_index:
            stream = _select_stream(self._container)
            self._container.seek(int(self._index.packet_times[start_packet]), stream=stream)
            frames = _decode_frames(self._container, self._index.packet_offsets, start_packet)
        for frame in frames:
            frame_index = self._frame_indices.get(frame.pts, -1)
            if frame_index < start_index:
                continue
            if frame.is_corrupt or frame_index > target_index:
                break
            self._recent_frames[frame_index] = frame
            self._recent_frames.move_to_end(frame_index)
            if len(self._recent_frames) > self._max_recent_count:
                self._recent_frames.popitem(last=False)
            if frame_index == target_index:
                self._frames, self._last_frame_index = frames, frame_index
                return
        raise ValueError(f"frame {target_index + 1:,} cannot be decoded, because the video is corrupt at or before it")


@cache_by_file_version(max_size=3)
def _get_decoder(path: Path) -> _FrameDecoder:
    return _FrameDecoder(get_video_index(path))


def _open_container(path: Path) -> Any:
    return av.open(open_detached(path), "r", container_options=_DEMUXER_OPTIONS)


def _select_stream(container: Any) -> Any:
    """Return the first video stream that is not cover art."""
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise ValueError("its video codec is not supported. Convert it to H.264")
            return stream
    raise ValueError("it has no video stream")


def _decode_frames(container: Any, packet_offsets: Array, start_packet: int) -> Iterator[Any]:
    """Decode from `start_packet`, which `container` must not have passed. Each frame's `pts` is its packet's index."""
    stream = _select_stream(container)
    packet_index = start_packet
    for packet in container.demux(stream):
        if not packet.size or (packet_index == start_packet and packet.pos != packet_offsets[start_packet]):
            continue
        packet.pts = packet_index
        packet_index += 1
        yield from stream.codec_context.decode(packet)
    yield from stream.codec_context.decode(None)


def _get_orientation(frame: Any) -> int:
    """Return the EXIF orientation that equals the display matrix of a frame."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1
    entries = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS_BY_MATRIX.get(tuple(np.sign(entries).tolist()), 1)


def _check_complete(path: Path) -> None:
    """Raise `ValueError` if a top-level RIFF chunk or MP4 box ends after the file. FFmpeg would return fewer frames."""
    with path.open("rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        if not file_size:
            raise ValueError("the file is empty")
        end = 0
        while end < file_size:
            file.seek(end)
            header = file.read(16).ljust(16, b"\0")
            size, box_type, extended_size = struct.unpack(">I4sQ", header)
            if header.startswith(b"RIFF"):
                size = 8 + int.from_bytes(box_type, "little")
            elif size == 1:
                size = extended_size
            if size < 8:
                return
            end += size
            if end > file_size and (header.startswith(b"RIFF") or box_type in _MP4_MEDIA_BOXES):
                raise ValueError(
                    f"the video is truncated: it has {file_size:,} of the {end:,} bytes that it declares. Copy it again"
                )


@contextmanager
def _translate_ffmpeg_errors(problem: str) -> Iterator[None]:
    """Re-raise an FFmpeg error as a `ValueError` that starts with `problem`."""
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"{problem} ({error.strerror})") from error
