"""Multi-page TIFF files as stacks of slices."""

import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image
from stack_files import write_stack

from segsprout.core.errors import ImageChangedError, SegsproutError, UnreadableImageError
from segsprout.imaging.sources import ImageSettings, create_file_images, find_images
from segsprout.imaging.stacks import group_volumes, select_frames, split_slice_name

HYPERSTACK = np.random.default_rng(0).integers(0, 256, (2, 5, 3, 40, 48), np.uint8)
"""The axes are TZCYX."""
VOLUME = HYPERSTACK[0, :, 0]


def read_gray_slices(directory):
    return np.array([image.read()[..., 0] for image in find_images(directory)])


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("TZCYX", {"ome": True, "compression": "zlib"}),
        ("CZTYX", {"ome": True}),
        ("ZCTYX", {}),
    ],
)
def test_axes_come_from_the_file_and_channels_are_bands(tmp_path, axes, options):
    stored = HYPERSTACK.transpose(["TZCYX".index(axis) for axis in axes])
    write_stack(tmp_path / "a.tif", stored, metadata={"axes": axes}, **options)
    images = find_images(tmp_path)
    assert len(images) == len({image.digest for image in images}) == 10
    assert images[0].stack.axes == axes.replace("C", "").removesuffix("YX")
    for image in images:
        assert image.stack.get_number(image.position) == split_slice_name(image.name)[1]
        expected = HYPERSTACK[image.position["T"], image.position["Z"]]
        assert np.array_equal(pickle.loads(pickle.dumps(image)).read(), np.moveaxis(expected, 0, 2))


def write_appended_pages(path):
    for page in VOLUME:
        tifffile.imwrite(path, page, append=True)


def write_pillow_pages(path):
    first, *others = map(Image.fromarray, VOLUME)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


def write_pages_with_mixed_compression(path):
    with tifffile.TiffWriter(path) as writer:
        for index, page in enumerate(VOLUME):
            writer.write(page, compression="zlib" if index % 2 else None, metadata=None)


def write_pages_with_a_thumbnail(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(VOLUME[0, ::8, ::8], metadata=None)
        writer.write(VOLUME, photometric="minisblack", metadata=None)


def write_ome_pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(VOLUME, subifds=1, tile=(16, 16), metadata={"axes": "ZYX"})
        writer.write(VOLUME[:, ::2, ::2], subfiletype=1, tile=(16, 16))
        writer.write(VOLUME[0, :9, :20], metadata={"Name": "thumbnail"})


@pytest.mark.parametrize(
    "write",
    [
        write_appended_pages,
        write_pillow_pages,
        write_pages_with_mixed_compression,
        write_pages_with_a_thumbnail,
        write_ome_pyramid,
    ],
)
def test_full_size_pages_are_z_slices_in_stored_order(tmp_path, write):
    write(tmp_path / "a.tif")
    assert np.array_equal(read_gray_slices(tmp_path), VOLUME)
    assert find_images(tmp_path)[0].stack.axes == "Z"


@pytest.mark.parametrize("subfiletype", [0, 1])
def test_an_image_with_overviews_is_not_a_stack(tmp_path, subfiletype):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(VOLUME[0], metadata=None)
        writer.write(VOLUME[0, ::7, ::7], subfiletype=subfiletype, metadata=None)
    assert [image.name for image in find_images(tmp_path)] == ["a.tif"]


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("sizes", "axes", "band_count"), [((3,), "Z", 2), ((2, 3), "TZ", 5)])
def test_a_short_last_axis_without_a_declaration_is_bands(tmp_path, sizes, axes, band_count, compression):
    volume = np.random.default_rng(0).integers(256, size=(*sizes, 12, 14, band_count), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", volume, compression=compression)
    slices = find_images(tmp_path)
    assert (slices[0].stack.axes, slices[0].stack.sizes) == (axes, sizes)
    for image, expected in zip(slices, volume.reshape(-1, 12, 14, band_count), strict=True):
        with image.open() as raster:
            assert np.array_equal(np.concatenate(list(raster.read_strips())), expected)


def test_channels_alone_are_not_a_stack(tmp_path):
    write_stack(tmp_path / "a.tif", VOLUME, imagej=True, metadata={"axes": "CYX"})
    assert [(image.name, image.band_count) for image in find_images(tmp_path)] == [("a.tif", 5)]


def test_volumes_end_at_stage_positions_time_points_and_gaps(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as writer:
        for _ in range(2):
            writer.write(HYPERSTACK[:, :3, 0].swapaxes(0, 1), photometric="minisblack", metadata={"axes": "ZTYX"})
    images = find_images(tmp_path)
    assert (images[0].stack.axes, images[0].stack.sizes) == ("PZT", (2, 3, 2))
    del images[9]
    volumes = [[image.number for image in volume] for volume in group_volumes(images)]
    assert volumes == [[1, 3, 5], [2, 4, 6], [7, 9, 11], [8], [12]]


def test_frame_step_samples_time_and_keeps_the_numbers(tmp_path):
    write_stack(tmp_path / "a.tif", HYPERSTACK[:, :, 0].swapaxes(0, 1), imagej=True, metadata={"axes": "TZYX"})
    images = select_frames(find_images(tmp_path, ImageSettings(frame_step=3)), {"a.tif/000004"})
    assert [image.number for image in images] == [1, 2, 4, 7, 8]


@pytest.mark.parametrize("frame_step", [0, -1, 1.5, "2"])
def test_frame_step_must_be_a_positive_integer(frame_step):
    with pytest.raises(SegsproutError, match="--frame-step"):
        ImageSettings(frame_step=frame_step)


def test_page_selects_one_image_under_the_name_of_the_file(tmp_path):
    write_stack(tmp_path / "a.tif", VOLUME)
    [image] = find_images(tmp_path, ImageSettings(page=3))
    assert image.name == "a.tif"
    assert np.array_equal(image.read()[..., 0], VOLUME[2])


def test_stored_settings_tell_the_former_default_from_an_explicit_first_page():
    former_values = {"bands": None, "page": 1, "value_range": None, "max_megapixels": 1000}
    assert ImageSettings.from_json(former_values).page is None
    assert ImageSettings.from_json({**former_values, "page": 2}).page == 2
    assert ImageSettings.from_json(ImageSettings(page=1).to_json()).page == 1


def test_slices_share_one_value_range(tmp_path):
    write_stack(tmp_path / "a.tif", VOLUME * np.array([4, 8, 8, 8, 8], np.uint16)[:, None, None])
    dim, bright, *_ = read_gray_slices(tmp_path)
    assert (dim.max(), bright.max()) == (128, 255)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
        {},
        {"metadata": None, "compression": "zlib"},
    ],
)
def test_a_truncated_stack_is_not_read_as_a_shorter_one(tmp_path, options):
    path = write_stack(tmp_path / "a.tif", HYPERSTACK[0, :, :2].reshape(10, 40, 48), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    [image] = find_images(tmp_path)
    with pytest.raises(UnreadableImageError, match="stack is truncated"):
        image.read()


def test_a_page_that_kept_the_description_of_its_stack_is_one_image(tmp_path):
    description = "ImageJ=1.54f\nimages=5\nslices=5\n"
    write_stack(tmp_path / "a.tif", VOLUME[0], description=description, metadata=None)
    assert np.array_equal(read_gray_slices(tmp_path), VOLUME[:1])


def test_a_replaced_stack_is_not_read_under_its_old_digest(tmp_path):
    write_stack(tmp_path / "a.tif", VOLUME)
    image = find_images(tmp_path)[1]
    old_digest = image.digest
    write_stack(tmp_path / "a.tif", VOLUME[::-1], compression="zlib")
    with pytest.raises(ImageChangedError):
        image.read()
    assert find_images(tmp_path)[1].digest != old_digest
    assert np.array_equal(read_gray_slices(tmp_path), VOLUME[::-1])


def test_images_are_restored_from_their_names(tmp_path):
    write_stack(tmp_path / "a.tif", VOLUME)
    names = ["a.tif/000004", "a.tif", "a.tif/000006"]
    fourth, first_page, missing = create_file_images({name: tmp_path / name for name in names})
    assert fourth.digest == find_images(tmp_path)[3].digest
    assert np.array_equal(first_page.read()[..., 0], VOLUME[0])
    with pytest.raises(UnreadableImageError, match="has no slice 6"):
        missing.read()
