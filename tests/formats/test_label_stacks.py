"""Labels for the slices of stacks and videos."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from stack_files import CLASSES, keep_slices, make_image_volume, make_label_volume, write_stack, write_video

import segsprout
from segsprout import SegsproutError

LABELS = make_label_volume(6)


@pytest.fixture
def images(tmp_path, fake_method):
    write_stack(tmp_path / "images/a.tif", make_image_volume(6), imagej=True, metadata={"axes": "ZYX"})
    return tmp_path / "images"


def load_label_maps(images, classes=CLASSES, **options):
    annotations = segsprout.check(images, classes=classes, **options).labels.images
    return {name: image_annotations.load_label_map().tolist() for name, image_annotations in annotations.items()}


def select_labels(*numbers, stack_name="a.tif"):
    return {f"{stack_name}/{number:06d}": LABELS[number - 1].tolist() for number in numbers}


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"imagej": True, "metadata": {"axes": "TYX"}}, {"ome": True, "compression": "zlib"}],
)
@pytest.mark.parametrize("object_value", [1, 255])
def test_blank_slices_of_a_mask_stack_are_unlabelled(images, tmp_path, options, object_value):
    write_stack(tmp_path / "masks/a.tif", keep_slices(LABELS, 2, 5) * np.uint8(object_value), **options)
    assert load_label_maps(images, masks=tmp_path / "masks") == select_labels(2, 5)


def test_every_form_of_a_label_stack_gives_the_same_labels(images, tmp_path):
    labels = keep_slices(LABELS, 2, 5)
    path = write_stack(tmp_path / "masks/a_mask.tif", labels)
    renamed_path = write_stack(tmp_path / "Labels.tif", labels.astype(np.int64))
    archive_path = shutil.make_archive(tmp_path / "masks", "zip", path.parent)
    colors = np.repeat(labels[..., None], 3, axis=3) * np.uint8(255)
    for masks in (path, renamed_path, archive_path, {"a.tif": labels}, {"a": colors}):
        assert load_label_maps(images, masks=masks) == select_labels(2, 5)
    slice_paths = [tmp_path / "2.png", tmp_path / "5.png"]
    for slice_path in slice_paths:
        write_png(slice_path, LABELS[int(slice_path.stem) - 1])
    for masks in (renamed_path, path.parent, slice_paths, labels, {2: LABELS[1], 5: LABELS[4]}):
        assert load_label_maps(images / "a.tif", masks=masks) == select_labels(2, 5)


def test_zeros_are_background_if_another_value_is_blank_or_on_request(images):
    labels = keep_slices(LABELS, 2)
    assert len(load_label_maps(images, masks={"a": labels}, empty="background")) == 6
    labels[2:] = 255
    assert list(load_label_maps(images, masks={"a": labels})) == ["a.tif/000001", "a.tif/000002"]


def test_scribbles_on_later_slices_are_read(images, tmp_path):
    scribbles = np.zeros_like(LABELS)
    scribbles[2, 20, 20:30] = 2
    scribbles[5, 2, :40] = 1
    write_stack(tmp_path / "scribbles/a.tif", scribbles)
    label_maps = load_label_maps(images, classes=None, scribbles=tmp_path / "scribbles")
    expected = np.where(scribbles == 0, 255, scribbles)
    assert label_maps == {"a.tif/000003": expected[2].tolist(), "a.tif/000006": expected[5].tolist()}


def test_three_slices_that_tifffile_stored_as_color_planes_are_slices(tmp_path, fake_method):
    path = write_stack(tmp_path / "a.tif", make_image_volume(6)[:3])
    masks = write_stack(tmp_path / "b.tif", keep_slices(LABELS[:3], 3), photometric="rgb", planarconfig="separate")
    assert load_label_maps(path, masks=masks) == select_labels(3)


def test_label_axes_are_matched_by_name(tmp_path, fake_method):
    volume = make_image_volume(6).reshape(2, 3, 48, 64)
    path = write_stack(tmp_path / "a.tif", volume, imagej=True, metadata={"axes": "TZYX"})
    labels = keep_slices(LABELS, 2, 4).reshape(volume.shape)
    masks = write_stack(tmp_path / "b.tif", labels.swapaxes(0, 1), ome=True, metadata={"axes": "ZTYX"})
    assert load_label_maps(path, masks=masks) == select_labels(2, 4)
    write_stack(masks, labels.reshape(3, 2, 48, 64), imagej=True, metadata={"axes": "TZYX"})
    with pytest.raises(SegsproutError, match=r"\(T 3 × Z 2\), but a.tif has 6 slices \(T 2 × Z 3\)"):
        segsprout.check(path, masks=masks)


@pytest.mark.parametrize(("depth", "message"), [(5, "has 5 slices, but a.tif has 6 slices"), (1, "1 slice,.*--page 1")])
def test_a_label_stack_of_another_depth_is_refused(images, tmp_path, depth, message):
    write_stack(tmp_path / "masks/a.tif", LABELS[:depth])
    with pytest.raises(SegsproutError, match=message):
        segsprout.check(images, masks=tmp_path / "masks")


def test_an_entirely_blank_label_stack_is_named(images):
    with pytest.raises(SegsproutError, match="every slice is blank"):
        segsprout.check(images, scribbles={"a": np.zeros_like(LABELS)})


def test_page_reads_one_page_of_the_image_and_of_its_labels(images, tmp_path):
    write_stack(tmp_path / "masks/a.tif", LABELS)
    assert load_label_maps(images, masks=tmp_path / "masks", page=4) == {"a.tif": LABELS[3].tolist()}


def test_binary_stacks_by_class_are_layers(images, tmp_path):
    write_stack(tmp_path / "masks/cell/a.tif", keep_slices(LABELS, 2) * np.uint8(255))
    write_stack(tmp_path / "masks/debris/a.tif", keep_slices(LABELS, 4) * np.uint8(255))
    label_maps = load_label_maps(images, [*CLASSES, "debris"], masks=tmp_path / "masks")
    assert label_maps == {**select_labels(2), "a.tif/000004": (2 * LABELS[3]).tolist()}


@pytest.mark.parametrize("name", ["a.tif/000002.png", "a.tif/2.png", "a/02_mask.png"])
def test_a_mask_of_one_slice_is_named_after_its_stack_and_number(images, name):
    write_video(images / "b.mp4", make_image_volume(6))
    write_png(images / "corrections" / name, LABELS[1])
    write_png(images / "corrections/b/3.png", LABELS[2])
    write_png(images / "corrections/4.png", LABELS[3])
    expected = select_labels(2) | select_labels(3, stack_name="b.mp4")
    dataset = segsprout.check(images, masks=images / "corrections", classes=CLASSES)
    assert len(dataset.pictures) == 12
    assert any("match no image (1: 4.png)" in warning for warning in dataset.warnings)
    assert load_label_maps(images, masks=images / "corrections") == expected


def test_masks_that_count_from_zero_are_refused(images, tmp_path):
    for index in (0, 3):
        write_png(tmp_path / f"masks/a/{index:03d}.png", LABELS[index])
    with pytest.raises(SegsproutError, match="slices count from 1"):
        segsprout.check(images, masks=tmp_path / "masks")


def test_two_labels_of_one_slice_are_refused(images, tmp_path):
    write_stack(tmp_path / "masks/a.tif", keep_slices(LABELS, 1, 2))
    write_png(tmp_path / "masks/a/2.png", LABELS[1])
    with pytest.raises(SegsproutError, match=r"both label a\.tif/000002"):
        segsprout.check(images, masks=tmp_path / "masks")


def test_frame_step_keeps_labelled_slices_and_accepts_a_sampled_stack(images):
    dataset = segsprout.check(images, masks={"a": keep_slices(LABELS, 2)}, frame_step=3)
    assert [image.number for image in dataset.pictures] == [1, 2, 4]
    assert load_label_maps(images, masks={"a": LABELS[::3]}, frame_step=3) == select_labels(1, 4)


def test_tags_of_a_file_apply_to_all_its_slices(images, tmp_path):
    write_video(images / "b.mp4", make_image_volume(2))
    (tmp_path / "tags.csv").write_text("image,tags\nb.mp4,cat\na.tif/5,dog\n")
    labels = segsprout.check(images, tags=tmp_path / "tags.csv").labels
    tags = {name: [labels.classes.names[index] for index in value.tags] for name, value in labels.images.items()}
    assert tags == {"a.tif/000005": ["dog"], "b.mp4/000001": ["cat"], "b.mp4/000002": ["cat"]}


def test_shapes_on_a_file_are_on_its_first_page_but_never_on_a_video(images, tmp_path):
    write_video(images / "b.mp4", make_image_volume(2))
    shape = {"label": "cell", "shape_type": "polygon", "points": [[4, 12], [20, 12], [20, 32], [4, 32]]}

    def write_labelme_file(image_name):
        document = {"shapes": [shape], "imagePath": image_name, "imageHeight": 48, "imageWidth": 64}
        (tmp_path / "shapes.json").write_text(json.dumps(document))
        return tmp_path / "shapes.json"

    assert list(load_label_maps(images, masks=write_labelme_file("a.tif"))) == ["a.tif/000001"]
    with pytest.raises(SegsproutError, match=r"whole video b\.mp4"):
        segsprout.check(images, masks=write_labelme_file("b.mp4"))
