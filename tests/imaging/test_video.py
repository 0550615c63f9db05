"""Frame-exact reading of videos."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image
from stack_files import SHAPE, write_video

from segsprout.core.errors import UnreadableImageError
from segsprout.imaging import video
from segsprout.imaging.sources import find_images

FRAME_COUNT = 40
FRAMES = np.zeros((FRAME_COUNT, *SHAPE), np.uint8)
for _index, _frame in enumerate(FRAMES):
    _frame[8:40, _index : _index + 16] = 255


def decode_in_order(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": 8, "bf": 3}),
        ("a.mp4", "libx264", {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("a.mp4", "libx264", {"g": 8, "container_options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mp4", "libx264", {"g": 8, "times": [index**2 for index in range(FRAME_COUNT)]}),
        ("a.MOV", "libx265", {"x265-params": "keyint=8:log-level=none:pools=1"}),
        ("a.avi", "libx264", {"g": 8, "bf": 3}),
        ("a.avi", "mpeg4", {"g": 8, "bf": 2}),
        ("a.avi", "mpeg4", {"g": 8, "times": [3 * index for index in range(FRAME_COUNT)]}),
        ("a.avi", "mjpeg", {}),
    ],
)
def test_frames_in_any_order_equal_those_of_a_sequential_decode(tmp_path, monkeypatch, name, codec, options):
    monkeypatch.setattr(video, "_MAX_CACHED_FRAMES", 2)
    expected = decode_in_order(write_video(tmp_path / name, FRAMES, codec, **options))
    images = find_images(tmp_path)
    assert [image.name for image in images] == [f"{name}/{number:06d}" for number in range(1, FRAME_COUNT + 1)]
    order = [*np.random.default_rng(0).permutation(FRAME_COUNT), *range(FRAME_COUNT)]
    with ThreadPoolExecutor(3) as pool:
        for index, pixels in zip(order, pool.map(lambda index: images[index].read(), order), strict=True):
            assert np.array_equal(pixels, expected[index])
    assert np.array_equal(pickle.loads(pickle.dumps(images[17])).read(), expected[17])


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    expected = decode_in_order(write_video(tmp_path / "a.mp4", FRAMES, g=16, times=range(-5, FRAME_COUNT - 5)))
    images = find_images(tmp_path)
    assert len(images) == len(expected) == FRAME_COUNT - 5
    assert all(np.array_equal(images[index].read(), expected[index]) for index in (30, 0, 10, 11))


@pytest.mark.parametrize(
    ("rotation", "transform"),
    [
        ((90,), np.rot90),
        ((-90,), lambda pixels: np.rot90(pixels, -1)),
        ((180,), lambda pixels: np.rot90(pixels, 2)),
        ((0, True), np.fliplr),
    ],
)
def test_frames_are_rotated_as_a_player_shows_them(tmp_path, rotation, transform):
    frames = np.random.default_rng(0).integers(0, 256, (2, *SHAPE), np.uint8)
    expected = transform(decode_in_order(write_video(tmp_path / "a.mp4", frames, rotation=rotation))[1])
    image = find_images(tmp_path)[1]
    assert image.shape == expected.shape[:2]
    assert np.array_equal(image.read(), expected)


@pytest.mark.parametrize(
    ("name", "container_options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {})]
)
def test_a_truncated_video_is_one_unreadable_image(tmp_path, name, container_options):
    frames = np.random.default_rng(0).integers(0, 256, (20, *SHAPE), np.uint8)
    path = write_video(tmp_path / name, frames, "mpeg4", container_options=container_options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    [image] = find_images(tmp_path)
    with pytest.raises(UnreadableImageError, match=rf"{name}.*video is truncated"):
        image.read()


def test_a_corrupt_frame_is_unreadable_with_its_dependents_and_shifts_no_other(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, **{"x264-params": "keyint=8:bframes=0:scenecut=0"})
    expected = decode_in_order(path)
    content = bytearray(path.read_bytes())
    offset = video.get_video_index(path).packet_offsets[12]
    content[offset : offset + 8] = b"\xff" * 8
    (tmp_path / "b.mp4").write_bytes(content)
    for index, image in enumerate(find_images(tmp_path)[FRAME_COUNT:]):
        if index in range(12, 16):
            with pytest.raises(UnreadableImageError, match=f"frame {index + 1} cannot be decoded"):
                image.read()
        else:
            assert np.array_equal(image.read(), expected[index])
    assert index == FRAME_COUNT - 1


def test_a_playlist_with_a_video_extension_is_not_followed(tmp_path):
    write_video(tmp_path / "a.avi", FRAMES, "mjpeg")
    (tmp_path / "b.mp4").write_text("ffconcat version 1.0\nfile a.avi\n")
    image = find_images(tmp_path)[-1]
    assert image.name == "b.mp4"
    with pytest.raises(UnreadableImageError, match="truncated or corrupt"):
        image.read()


def test_the_clip_of_a_live_photo_is_skipped_but_not_a_video_beside_its_poster(tmp_path):
    for stem, suffix in (("live", "MOV"), ("clip", "mp4")):
        Image.fromarray(FRAMES[0]).save(tmp_path / f"{stem}.jpg")
        write_video(tmp_path / f"{stem}.{suffix}", FRAMES[:1])
    assert [image.name for image in find_images(tmp_path)] == ["clip.jpg", "clip.mp4/000001", "live.jpg"]
