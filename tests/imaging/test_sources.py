import dataclasses
import hashlib
import pickle

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from segsprout.core.errors import ImageChangedError, SegsproutError, UnreadableImageError
from segsprout.imaging import raster
from segsprout.imaging.sources import ArrayImage, FileImage, ImageSettings, create_array_images, find_images
from segsprout.imaging.thumbnails import make_thumbnail
from segsprout.imaging.windows import ImageCrop, Window

RGB_PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
GDAL_NODATA_TAG = 42113


def read_image(path, **settings):
    return FileImage(path.name, path, ImageSettings(**settings)).read()


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    """Decode `RGB_PIXELS` in strips of 7 rows, so that the tests cover strip boundaries."""
    monkeypatch.setattr(raster, "STRIP_PIXELS", 56 * 7)


@pytest.mark.parametrize("suffix", ["png", "bmp", "webp", "tif"])
def test_lossless_formats_decode_exactly(tmp_path, suffix):
    Image.fromarray(RGB_PIXELS).save(tmp_path / f"a.{suffix}", lossless=True)
    pixels = read_image(tmp_path / f"a.{suffix}")
    assert np.array_equal(pixels, RGB_PIXELS)
    assert pixels.flags.carray


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB_PIXELS).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert FileImage("a", path).shape == expected.shape[:2]
    assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tile": (16, 32)},
        {"tile": (16, 16), "compression": "zlib", "predictor": True},
        {"rowsperstrip": 3, "compression": "lzw"},
        {"bigtiff": True, "byteorder": ">"},
    ],
)
@pytest.mark.parametrize("planar_config", ["contig", "separate"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_layouts_decode_exactly(tmp_path, layout, planar_config, dtype):
    stored = np.moveaxis(RGB_PIXELS, 2, 0) if planar_config == "separate" else RGB_PIXELS
    tifffile.imwrite(tmp_path / "a.tif", stored.astype(dtype), photometric="rgb", planarconfig=planar_config, **layout)
    assert np.array_equal(read_image(tmp_path / "a.tif", value_range=(0, 255)), RGB_PIXELS)


def test_a_jpeg_compressed_tiff_decodes_to_rgb(tmp_path):
    color = (200, 30, 60)
    tifffile.imwrite(tmp_path / "a.tif", np.full((40, 56, 3), color, np.uint8), tile=(32, 32), compression="jpeg")
    assert np.abs(read_image(tmp_path / "a.tif")[:32, :32].astype(int) - color).max() <= 2


def test_16_bit_images_share_one_value_range(tmp_path):
    Image.fromarray(np.array([[1000, 2000]], np.uint16)).save(tmp_path / "dim.png")
    tifffile.imwrite(tmp_path / "bright.tif", np.array([[2000, 6100]], np.uint16))
    bright, dim = find_images(tmp_path)
    assert dim.read()[0, :, 0].tolist() == [0, 50]
    assert bright.read()[0, :, 1].tolist() == [50, 255]


def test_a_16_bit_color_png_keeps_its_low_bits(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB_PIXELS.astype(np.uint16)))
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB_PIXELS)


def test_the_value_range_excludes_nan_and_nodata(tmp_path):
    values = np.array([[-9999, np.nan, 0.5, 1.0, 3.05]], np.float32)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(GDAL_NODATA_TAG, "s", 0, "-9999", True)])
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 0, 0, 50, 255]


@pytest.mark.parametrize(
    "write_tiff",
    [
        lambda path, bands: tifffile.imwrite(path, bands),
        lambda path, bands: tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig"),
        lambda path, bands: tifffile.imwrite(path, np.moveaxis(bands, 2, 0), imagej=True, metadata={"axes": "CYX"}),
        lambda path, bands: tifffile.imwrite(path, bands[..., :4], photometric="rgb"),
    ],
    ids=["undeclared-bands", "interleaved", "imagej-channels", "rgb-with-extra-band"],
)
def test_tiff_bands_are_selectable_and_the_fourth_is_not_alpha(tmp_path, write_tiff):
    bands = np.dstack([RGB_PIXELS, 255 - RGB_PIXELS[..., :2]])
    write_tiff(tmp_path / "a.tif", bands)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB_PIXELS)
    assert np.array_equal(read_image(tmp_path / "a.tif", bands=(4, 3, 2)), bands[..., [3, 2, 1]])
    with pytest.raises(UnreadableImageError, match="band 9"):
        read_image(tmp_path / "a.tif", bands=(9,))


def test_tiff_pages_are_selectable(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.stack([RGB_PIXELS[..., 0], RGB_PIXELS[..., 1]]), photometric="minisblack")
    assert np.array_equal(read_image(path, page=2)[..., 0], RGB_PIXELS[..., 1])
    assert FileImage("a", path, ImageSettings(page=1)).digest != FileImage("a", path, ImageSettings(page=2)).digest
    with pytest.raises(UnreadableImageError, match="--page is 3, but its page count is 2"):
        read_image(path, page=3)


@pytest.mark.parametrize(
    ("file_name", "mode", "stored_color", "expected"),
    [
        ("a.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("a.tif", "CMYK", (255, 0, 255, 0), (0, 255, 0)),
        ("a.png", "RGBA", (10, 20, 30, 255), (10, 20, 30)),
        ("a.png", "RGBA", (10, 20, 30, 0), (255, 255, 255)),
        ("a.png", "LA", (0, 51), (204, 204, 204)),
        ("a.jpg", "L", 77, (77, 77, 77)),
        ("a.png", "P", (1, 2, 3), (1, 2, 3)),
        ("a.tif", "P", (10, 20, 30), (10, 20, 30)),
        ("a.png", "1", 1, (255, 255, 255)),
        ("a.tif", "1", 1, (255, 255, 255)),
    ],
)
def test_every_color_model_converts_to_rgb(tmp_path, file_name, mode, stored_color, expected):
    Image.new(mode, (16, 8), stored_color).save(tmp_path / file_name)
    pixels = read_image(tmp_path / file_name)
    assert pixels.shape == (8, 16, 3)
    assert np.abs(pixels.astype(int) - expected).max() <= 1


def test_max_megapixels_replaces_the_pixel_limit_of_pillow(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    Image.fromarray(RGB_PIXELS).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB_PIXELS)
    with pytest.raises(UnreadableImageError, match=r"a\.png has 56×40 pixels.*--max-megapixels 1"):
        read_image(tmp_path / "a.png", max_megapixels=0.001)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif", "gif", "avif", "jp2"])
def test_a_corrupt_file_decodes_or_raises_unreadable_image_error(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB_PIXELS).save(path)
    content = path.read_bytes()
    rng = np.random.default_rng(1)
    error_count = 0
    for iteration in range(40):
        corrupt_header = np.frombuffer(content, np.uint8).copy()
        corrupt_header[rng.integers(0, 200, 3)] = rng.integers(0, 256, 3)
        if iteration % 4 == 0:
            path.write_bytes(content[: rng.integers(len(content) // 2)])
        else:
            path.write_bytes(corrupt_header.tobytes())
        try:
            assert read_image(path, max_megapixels=1).shape[2] == 3
        except UnreadableImageError as error:
            assert path.name in str(error)
            error_count += 1
    assert error_count >= 10


def test_the_shape_is_read_from_the_header_alone(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB_PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:100])
    image = pickle.loads(pickle.dumps(FileImage("a", path)))
    assert image.shape == (40, 56)


def test_digests_keep_their_stored_definition(tmp_path):
    (tmp_path / "a.png").write_bytes(b"content")
    file_image = FileImage("a", tmp_path / "a.png", ImageSettings(bands=(4, 3, 2), value_range=(0.0, 9.0)))
    assert file_image.digest == hashlib.sha256(b"content((4, 3, 2), 1, (0.0, 9.0))").hexdigest()

    array_image = ArrayImage("a", RGB_PIXELS)
    assert array_image.digest == hashlib.sha256(b"(40, 56)" + RGB_PIXELS.tobytes()).hexdigest()

    crop = ImageCrop("a", array_image, Window(top=1, left=2, height=30, width=40, output_shape=(15, 20)))
    assert crop.digest == hashlib.sha256(f"{array_image.digest} (1, 2, 30, 40, (15, 20))".encode()).hexdigest()


def test_arrays_of_any_dtype_convert_with_one_value_range():
    assert np.array_equal(create_array_images({"a": RGB_PIXELS / 255})[0].read(), RGB_PIXELS)
    dim, _ = create_array_images({"dim": np.array([[0, 100]]), "bright": np.array([[0, 510]])})
    assert dim.read()[0].tolist() == [[0, 0, 0], [50, 50, 50]]


def test_arrays_of_invalid_shape_are_rejected():
    with pytest.raises(SegsproutError, match=r"shape \(5,\)"):
        create_array_images({"a": np.zeros(5)})
    with pytest.raises(SegsproutError, match="bands first"):
        create_array_images({"a": np.zeros((3, 48, 64), np.uint8)})


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"bands": ()}, "--bands"),
        ({"bands": (0,)}, "--bands"),
        ({"page": 0}, "--page"),
        ({"value_range": (5, 5)}, "--value-range"),
    ],
)
def test_the_error_for_invalid_settings_names_the_flag(settings, flag):
    with pytest.raises(SegsproutError, match=flag):
        ImageSettings(**settings)


@pytest.mark.parametrize("suffix", ["jfif", "jpe", "gif", "avif", "jp2", "j2k"])
def test_less_common_formats_are_listed_and_decoded(tmp_path, suffix):
    Image.new("RGB", (24, 16), (200, 30, 60)).save(tmp_path / f"a.{suffix}")
    [image] = find_images(tmp_path)
    assert image.shape == (16, 24)
    assert np.abs(image.read().astype(int) - (200, 30, 60)).max() <= 3


@pytest.mark.parametrize("shape", [(40, 56), (40, 56, 3)])
def test_a_12_bit_jpeg_2000_keeps_its_stored_values(tmp_path, shape):
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(np.full(shape, 1000, np.uint16), bitspersample=12))
    assert np.unique(read_image(tmp_path / "a.jp2", value_range=(0, 2550))).tolist() == [100]


def test_unsupported_formats_are_listed_as_unreadable_unless_they_have_a_converted_copy(tmp_path):
    for name in ("converted.jpg", "converted.NEF", "converted.heic", "original.NEF"):
        Image.fromarray(RGB_PIXELS).save(tmp_path / name, "TIFF")
    converted, original = find_images(tmp_path)
    assert converted.name == "converted.jpg"
    with pytest.raises(UnreadableImageError, match=r"\.NEF files are not supported"):
        original.read()


@pytest.mark.parametrize("shape", [(30, 512, 512), (30, 48, 64), (30, 64, 48), (64, 64, 64), (200, 64, 64)])
def test_a_stack_is_not_taken_for_one_image(shape):
    with pytest.raises(SegsproutError, match="stack of images"):
        create_array_images({"a": np.zeros(shape, np.uint8)})


@pytest.mark.parametrize("shape", [(48, 64, 11), (48, 64, 30), (45, 45, 200)])
def test_an_array_with_many_bands_is_one_image(shape):
    [image] = create_array_images({"a": np.zeros(shape, np.uint8)})
    assert image.decode().bands.shape == shape
    assert image.band_count == shape[2]


def test_the_bands_of_an_8_bit_image_are_its_rgb_array(tmp_path):
    Image.fromarray(RGB_PIXELS[..., 0]).save(tmp_path / "a.png")
    [image] = find_images(tmp_path)
    decoded = image.decode()
    assert decoded.bands is decoded.rgb
    assert (decoded.is_valid, image.band_count, image.may_have_nodata) == (None, 3, False)


def test_selected_bands_are_oriented_and_neither_rounded_nor_clipped(tmp_path):
    values = np.random.default_rng(0).integers(0, 4000, (40, 56, 6), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, planarconfig="contig", extratags=[("Orientation", "H", 1, 6, True)])
    decoded = FileImage("a", tmp_path / "a.tif", ImageSettings(bands=(6, 1, 2, 4), value_range=(0, 2550))).decode()
    expected = np.rot90(values[..., [5, 0, 1, 3]], -1) / 10
    assert decoded.bands.dtype == np.float32
    assert np.allclose(decoded.bands, expected)
    assert np.abs(decoded.rgb - expected[..., :3].clip(0, 255)).max() <= 0.5001


def test_array_digests_depend_on_bands_that_rgb_omits():
    bands = np.dstack([RGB_PIXELS, RGB_PIXELS])
    first, second = create_array_images({"a": bands, "b": bands[..., [0, 1, 2, 5, 4, 3]]})
    assert first.digest != second.digest


@pytest.mark.parametrize("max_snapshot_bytes", [0, 1 << 20])
@pytest.mark.parametrize("first_use", [lambda image: image.digest, FileImage.read])
def test_an_overwritten_file_is_not_decoded_under_its_old_digest(tmp_path, monkeypatch, max_snapshot_bytes, first_use):
    monkeypatch.setattr(FileImage, "_max_snapshot_bytes", max_snapshot_bytes)
    image = FileImage("a", tmp_path / "a.jpg")
    Image.fromarray(RGB_PIXELS).save(image.path)
    original_digest = dataclasses.replace(image).digest
    first_use(image)
    Image.fromarray(255 - RGB_PIXELS).save(image.path)
    assert image.digest == original_digest
    for decode in (image.read, lambda: list(image.decode_strips()), lambda: make_thumbnail(image, (8, 8))):
        with pytest.raises(ImageChangedError, match=r"a\.jpg changed"):
            decode()
    assert dataclasses.replace(image).read().shape == RGB_PIXELS.shape


def test_a_file_that_is_resized_after_its_header_was_read_is_not_decoded(tmp_path):
    image = FileImage("a", tmp_path / "a.png")
    Image.fromarray(RGB_PIXELS).save(image.path)
    assert image.shape == (40, 56)
    Image.fromarray(RGB_PIXELS[:20]).save(image.path)
    with pytest.raises(ImageChangedError):
        image.read()


def test_a_write_between_two_strips_is_detected(tmp_path):
    image = FileImage("a", tmp_path / "a.tif")
    tifffile.imwrite(image.path, RGB_PIXELS)
    strips = image.decode_strips()
    next(strips)
    with image.path.open("ab") as file:
        file.write(b"0")
    with pytest.raises(ImageChangedError):
        next(strips)
