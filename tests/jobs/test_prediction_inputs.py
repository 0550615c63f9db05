"""`predict` on bytes and file objects, `predict_batch`, and the absence of in-memory images from the disk cache."""

import io
import itertools
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image
from synthetic_data import CLASSES, make_scene

import segsprout
from segsprout import SegsproutError
from segsprout.core.cache import MemoryCache

pytestmark = pytest.mark.usefixtures("fake_method")

IMAGES, MASKS = map(list, zip(*map(make_scene, range(7)), strict=True))


@pytest.fixture
def model(fake_method):
    return segsprout.learn(IMAGES[:3], masks=MASKS[:3], classes=CLASSES)


def write_rotated_jpeg(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(IMAGES[4]).save(path, "JPEG", exif=exif)


FILE_WRITERS = {
    "rotated.jpg": write_rotated_jpeg,
    "palette.png": lambda path: Image.fromarray(IMAGES[4]).quantize(16).save(path),
    "uint16.tif": lambda path: tifffile.imwrite(path, IMAGES[4].astype(np.uint16) * 16),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_bytes_and_file_objects_give_the_mask_of_the_path(model, tmp_path, name):
    path = tmp_path / name
    FILE_WRITERS[name](path)
    expected_mask = model.predict(path)
    assert len(np.unique(expected_mask)) > 1
    content = path.read_bytes()
    with path.open("rb") as file:
        for image in (content, bytearray(content), memoryview(content), io.BytesIO(content), file):
            assert np.array_equal(model.predict(image), expected_mask)
    assert np.array_equal(model.predict_proba(content).argmax(axis=2), expected_mask)


@pytest.mark.parametrize(
    ("image", "message"),
    [(b"", r"seek\(0\)"), (b"not an image", "cannot be read as an image"), (io.StringIO("text"), '"rb"')],
)
def test_unreadable_bytes_are_reported(model, image, message):
    with pytest.raises(SegsproutError, match=message):
        model.predict(image)


def test_encoded_image_above_the_pixel_limit_is_rejected(tmp_path):
    model = segsprout.learn(IMAGES[:3], masks=MASKS[:3], max_megapixels=0.01)
    Image.new("RGB", (200, 200)).save(tmp_path / "large.png")
    with pytest.raises(SegsproutError, match="200×200 pixels"):
        model.predict((tmp_path / "large.png").read_bytes())


def test_batch_equals_single_predictions_in_order(model, project):
    expected_masks = [model.predict(image) for image in IMAGES]
    paths = sorted(project.images.iterdir())[:7]
    for images in (IMAGES, np.stack(IMAGES), paths, (path.read_bytes() for path in paths), project.images):
        assert np.array_equal(list(model.predict_batch(images))[:7], expected_masks)
    assert list(model.predict_batch([])) == []
    [mask] = model.predict_batch(IMAGES[:1], threshold={"disc": 1})
    assert 1 in expected_masks[0] and 1 not in mask


def test_batch_yields_each_slice_of_a_stack_in_a_list(model, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.array(IMAGES[:5]), photometric="rgb")
    masks = model.predict_batch([IMAGES[6], tmp_path / "stack.tif"], frame_step=2)
    assert np.array_equal(list(masks), [model.predict(IMAGES[index]) for index in (6, 0, 2, 4)])


def test_batch_accepts_an_endless_generator_that_reuses_its_buffer(model):
    def generate_frames():
        frame = np.empty_like(IMAGES[0])
        for image in itertools.cycle(IMAGES):
            frame[:] = image
            yield frame

    masks = list(itertools.islice(model.predict_batch(generate_frames()), len(IMAGES)))
    assert np.array_equal(masks, [model.predict(image) for image in IMAGES])


def test_batch_yields_the_masks_before_an_unreadable_image(model):
    masks = model.predict_batch([IMAGES[0], b"not an image", IMAGES[1]])
    assert np.array_equal(next(masks), model.predict(IMAGES[0]))
    with pytest.raises(SegsproutError, match="cannot be read"):
        next(masks)


@pytest.mark.parametrize("image", [IMAGES[0], IMAGES[0][..., 0], b"bytes", Image.fromarray(IMAGES[0])])
def test_batch_rejects_a_single_image(model, image):
    with pytest.raises(SegsproutError, match="use predict"):
        model.predict_batch(image)


def test_only_image_files_reach_the_disk_cache(project, tmp_path, monkeypatch):
    monkeypatch.setenv("SEGSPROUT_CACHE", str(tmp_path / "cache"))
    model = segsprout.learn(IMAGES[:3], masks=MASKS[:3], classes=CLASSES)
    segsprout.run(IMAGES, tmp_path / "run", masks=[*MASKS[:3], None, None, None, None], classes=CLASSES)
    segsprout.apply(model, IMAGES, tmp_path / "applied")
    model.predict((project.images / "05.png").read_bytes())
    model.predict(make_scene(0, (300, 400))[0])
    model.predict_proba(Image.fromarray(IMAGES[6]))
    list(model.predict_batch(IMAGES))
    assert not (tmp_path / "cache").exists()
    model.predict(project.images / "05.png")
    assert len(list((tmp_path / "cache").rglob("*.features1"))) == 1


def test_memory_cache_evicts_the_least_recently_used_entry_and_pickles_empty(tmp_path):
    computed_digests = []

    def get_entry(cache, digest):
        return cache.get_or_compute("kind", digest, lambda: computed_digests.append(digest) or {"x": np.ones(1000)})

    cache = MemoryCache(tmp_path, max_bytes=20_000)
    for digest in "abacab":
        assert get_entry(cache, digest)["x"].sum() == 1000
    get_entry(pickle.loads(pickle.dumps(cache)), "a")
    assert "".join(computed_digests) == "abcba"
    assert not (tmp_path / "kind").exists()
