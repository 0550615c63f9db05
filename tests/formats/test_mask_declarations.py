"""What mask files declare: no-data, photometric interpretation, palette, alpha, channels, coordinates and pages."""

import numpy as np
import pytest
import tifffile
from labelled import CLASS_IDS, CLASS_IDS_WITHOUT_IGNORE, IMAGE_SHAPE, make_mask, make_palette_image
from PIL import Image

from segsprout import SegsproutError
from segsprout.formats import read_mask

CLASSES = ["background", "cat", "dog"]
OBJECT = CLASS_IDS == 1
WHITE_ON_BLACK = np.where(OBJECT, 255, 0).astype(np.uint8)
SCRIBBLES = make_mask((0, 1, 1, 9, 2), (1, 1, 5, 9, 6), (2, 1, 9, 9, 10), fill=255)


def write_geotiff(path, pixels, nodata=None, left=None, pixel_size=10.0, **options):
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata), True)]
    if left is not None:
        tags += [(33550, "d", 3, (pixel_size, pixel_size, 0), True), (33922, "d", 6, (0, 0, 0, left, 900, 0), True)]
    tifffile.imwrite(path, pixels, extratags=tags, **options)


def replace_ignore_index(label_map, value, dtype):
    return np.where(label_map == 255, value, label_map.astype(dtype)).astype(dtype)


@pytest.mark.parametrize(("nodata", "dtype"), [(15, "u1"), (9999, "u2"), (-9999, "i2"), (0.5, "f4"), (3e38, "f4")])
def test_declared_nodata_is_unlabeled_and_0_stays_a_class(dataset, nodata, dtype):
    write_geotiff(dataset / "masks/a.tif", replace_ignore_index(CLASS_IDS, nodata, dtype), nodata)
    write_geotiff(dataset / "scribbles/a.tif", replace_ignore_index(SCRIBBLES, nodata, dtype), nodata)
    result = dataset.load_annotations("masks", "scribbles")
    assert result.class_names == ["0", "1", "2"]
    assert np.array_equal(result.load_mask(), CLASS_IDS)
    assert np.array_equal(result.load_scribbles(), SCRIBBLES)


def test_declared_nodata_of_a_palette_image_is_unlabeled(dataset):
    colormap = np.random.default_rng(0).integers(0, 65536, (3, 256), np.uint16)
    write_geotiff(dataset / "masks/a.tif", replace_ignore_index(CLASS_IDS, 15, "u1"), 15, colormap=colormap)
    assert np.array_equal(dataset.load_annotations("masks").load_mask(), CLASS_IDS)


@pytest.mark.parametrize("nodata", [0, 255])
def test_inherited_nodata_does_not_remove_a_class_of_a_binary_mask(dataset, nodata):
    write_geotiff(dataset / "masks/a.tif", WHITE_ON_BLACK, nodata)
    assert np.array_equal(dataset.load_annotations("masks").load_mask(), OBJECT)


def test_sparse_scribbles_on_0_may_have_a_nodata_border(dataset):
    pixels = make_mask((1, 5, 1, 9, 2), (2, 5, 5, 9, 6), (np.nan, 0, 0, 4, 20), dtype=np.float32)
    write_geotiff(dataset / "scribbles/a.tif", pixels)
    result = dataset.load_annotations(scribbles="scribbles")
    assert np.array_equal(result.load_scribbles(), make_mask((1, 5, 1, 9, 2), (2, 5, 5, 9, 6), fill=255))


@pytest.mark.parametrize(
    ("name", "write_mask"),
    [
        ("a.tif", lambda path: tifffile.imwrite(path, OBJECT)),
        ("a.tif", lambda path: tifffile.imwrite(path, ~OBJECT, photometric="miniswhite", software="Scanner")),
        ("a.tif", lambda path: Image.fromarray(OBJECT).save(path, compression="group4")),
        ("a.png", lambda path: Image.fromarray(OBJECT).save(path)),
    ],
)
def test_one_bit_mask_has_a_white_object(dataset, name, write_mask):
    write_mask(dataset / f"masks/{name}")
    assert np.array_equal(dataset.load_annotations("masks").load_mask(), OBJECT)
    label_map = read_mask(dataset / f"masks/{name}")
    assert label_map.dtype == np.uint8
    assert np.array_equal(label_map, OBJECT)


@pytest.mark.parametrize("other_mask", [WHITE_ON_BLACK, OBJECT.astype(np.uint8)])
def test_one_bit_masks_combine_with_either_8_bit_convention(dataset, other_mask):
    dataset.write_file("masks/a.png", OBJECT)
    dataset.write_file("masks/b.png", other_mask)
    result = dataset.load_annotations("masks")
    assert np.array_equal(result.load_mask(), OBJECT)
    assert np.array_equal(result.load_mask("b.jpg"), OBJECT)
    assert not result.warnings


@pytest.mark.parametrize("classes", [None, CLASSES[:2]])
@pytest.mark.parametrize(
    "image",
    [
        make_palette_image((~OBJECT).astype(np.uint8), [(255, 255, 255), (0, 0, 0)]),
        make_palette_image((~OBJECT).astype(np.uint8), [(200, 0, 0), (0, 0, 0)]),
        make_palette_image(WHITE_ON_BLACK, [(level,) * 3 for level in range(255, -1, -1)]),
    ],
    ids=["adaptive grays", "adaptive colors", "ImageJ"],
)
def test_binary_palette_mask_is_not_inverted(dataset, image, classes):
    dataset.write_file("masks/a.png", image)
    assert np.array_equal(dataset.load_annotations("masks", classes=classes).load_mask(), OBJECT)


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_class_ids_survive_an_adaptive_gray_palette(dataset, name):
    palette = [(level,) * 3 for level in (2, 0, 255, 1)]
    indices = np.array([1, 3, 0, 2], np.uint8)[np.minimum(CLASS_IDS, 3)]
    dataset.write_file(f"masks/{name}", make_palette_image(indices, palette))
    assert np.array_equal(dataset.load_annotations("masks", classes=CLASSES).load_mask(), CLASS_IDS)


def test_gray_palette_that_displays_class_ids_yields_its_indices(dataset):
    dataset.write_file("masks/a.png", make_palette_image(CLASS_IDS_WITHOUT_IGNORE, [(0,) * 3, (90,) * 3, (200,) * 3]))
    result = dataset.load_annotations("masks")
    assert result.class_names == ["0", "1", "2"]
    assert np.array_equal(result.load_mask(), CLASS_IDS_WITHOUT_IGNORE)


def test_index_with_two_colors_is_two_classes_unless_the_palettes_are_lookup_tables(dataset):
    for name, color in (("a", (255, 0, 0)), ("b", (0, 0, 255))):
        colors = [(0, 0, 0), color]
        dataset.write_file(f"adaptive/{name}.png", make_palette_image(OBJECT.astype(np.uint8), colors))
        dataset.write_file(f"tables/{name}.png", make_palette_image(OBJECT.astype(np.uint8), [*colors, (0, 99, 0)]))
    assert dataset.load_annotations("adaptive").class_names == ["background", "#0000ff", "#ff0000"]
    assert dataset.load_annotations("adaptive", values="indices").class_names == ["background", "object"]
    assert dataset.load_annotations("tables").class_names == ["background", "object"]
    with pytest.raises(SegsproutError, match=r"name:red,green,blue.*--values indices"):
        dataset.load_annotations("adaptive", classes=CLASSES)


@pytest.mark.parametrize("channel", range(3))
@pytest.mark.parametrize("classes", [None, CLASSES])
def test_class_ids_in_one_color_channel(dataset, channel, classes):
    pixels = make_mask(fill=(0, 0, 0))
    pixels[..., channel] = CLASS_IDS
    dataset.write_file("masks/a.png", pixels)
    assert np.array_equal(dataset.load_annotations("masks", classes=classes).load_mask(), CLASS_IDS)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.webp")])
def test_opaque_area_of_a_cutout_is_the_object(dataset, mode, name):
    pixels = np.dstack([np.random.default_rng(0).integers(0, 256, (*IMAGE_SHAPE, 3), np.uint8), WHITE_ON_BLACK])
    pixels[~OBJECT] = 0
    image = Image.fromarray(pixels)
    dataset.write_file(f"masks/{name}", image.quantize() if mode == "P" else image.convert(mode))
    dataset.write_file("masks/b.png", make_mask(((9, 9, 200, 255), 2, 3, 12, 10), fill=(0, 0, 0, 0)))
    result = dataset.load_annotations("masks")
    assert result.class_names == ["background", "object"]
    assert np.array_equal(result.load_mask(), OBJECT)
    assert np.array_equal(result.load_mask("b.jpg"), OBJECT)


def test_resized_color_mask_with_transparency_is_not_a_cutout(dataset):
    pixels = make_mask(((200, 30, 30, 255), 2, 3, 12, 12), ((20, 200, 90, 255), 12, 8, 28, 18), fill=(0, 0, 0, 0))
    dataset.write_file("masks/a.png", Image.fromarray(pixels).resize((45, 30), Image.Resampling.BILINEAR))
    assert dataset.load_annotations("masks").class_names == ["background", "#14c85a", "#c81e1e"]


@pytest.mark.parametrize(("name", "class_count", "value"), [("a.tif", 4, 255), ("a.png", 4, 1), ("a.png", 3, 1)])
def test_one_channel_per_class_is_rejected(dataset, name, class_count, value):
    dataset.write_file(
        f"masks/{name}", np.eye(class_count, dtype=np.uint8)[np.minimum(CLASS_IDS, class_count - 1)] * value
    )
    with pytest.raises(SegsproutError, match=f"one binary channel for each of {class_count} classes"):
        dataset.load_annotations("masks")


def test_16_bit_ids_next_to_colors_are_rejected(dataset):
    dataset.write_file("masks/a.png", make_mask((300, 2, 3, 12, 10), dtype=np.uint16))
    dataset.write_file("masks/b.png", make_mask(((200, 30, 30), 2, 3, 12, 10), fill=(0, 0, 0)))
    with pytest.raises(SegsproutError, match=r"b\.png contains colours, but a\.png contains the value 300"):
        dataset.load_annotations("masks", classes=CLASSES)


@pytest.mark.parametrize("classes", [None, CLASSES])
def test_empty_page_of_a_stack_names_the_page_option(dataset, classes):
    stack = np.zeros((5, *IMAGE_SHAPE), np.uint8)
    stack[2] = CLASS_IDS_WITHOUT_IGNORE
    tifffile.imwrite(dataset / "scribbles/a.tif", stack)
    with pytest.raises(SegsproutError, match=r"page 1 of 5.*--page"):
        dataset.load_annotations(scribbles="scribbles", classes=classes)
