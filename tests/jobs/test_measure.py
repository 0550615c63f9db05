"""`measure` on known shapes. The masks are replaced after a run, as a user's edits would be."""

import json
import sys

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from synthetic_data import CLASSES, make_scene, save_image

import segsprout
from segsprout import SegsproutError
from segsprout.cli import main
from segsprout.evaluation import object_measurements
from segsprout.formats import read_csv
from segsprout.imaging import raster
from segsprout.jobs.display import Display

SHAPE = (40, 60)


class WarningLog(Display):
    def __init__(self):
        super().__init__()
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def make_run(images, fake_method):
    """Return a function that applies a model to `images`, overwrites the masks in order, and returns the output."""
    image, mask = make_scene(0)
    model = segsprout.learn([image], masks=[mask], classes=CLASSES)

    def apply_model(masks, **options):
        output_directory = images.parent / "out"
        segsprout.apply(model, images, output_directory, **options)
        for path, label_map in zip(sorted((output_directory / "masks").rglob("*.png")), masks, strict=True):
            save_image(path, label_map)
        return output_directory

    return apply_model


def make_bar_mask():
    """A disc-class square of 4×4 in the corner, and a bar of 50×5 at (5, 20)."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[:4, :4] = 1
    mask[20:25, 5:55] = 2
    return mask


def make_touching_mask():
    """Two touching discs of radius 10, and one pixel."""
    mask = np.zeros(SHAPE, np.uint8)
    for center in ((15, 20), (32, 20)):
        cv2.circle(mask, center, 10, 1, cv2.FILLED)
    mask[2, 55] = 1
    return mask


def get_row(table, index, *columns):
    return [table[column][index] for column in columns]


def write_stack(path, volume, axes, resolution=(2, 2), **metadata):
    tifffile.imwrite(path, volume, imagej=True, resolution=resolution, metadata={"axes": axes, **metadata})


def test_the_command_writes_calibrated_rows_with_the_files_own_values(images, make_run, monkeypatch, capsys):
    pixels = np.stack([np.full(SHAPE, 40_000), np.tile(np.arange(60), (40, 1))]).astype(np.uint16)
    write_stack(images / "a.tif", pixels, "CYX", resolution=(2, 4), unit="micron")
    make_run([make_bar_mask()], bands=[1])
    monkeypatch.chdir(images.parent)
    monkeypatch.setattr(sys, "argv", ["segsprout", "measure", "out", "--to", "tables/objects.csv"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == "disc: 1\nbar: 1\nWrote 2 objects to tables/objects.csv, with lengths in um.\n"
    assert (images.parent / "tables/objects.csv").read_text().splitlines() == [
        "image,slice,class,id,unit,pixel_count,area,centroid_x,centroid_y,bbox_x,bbox_y,bbox_width,bbox_height,"
        "perimeter,skeleton_length,mean_width,touches_border,mean_band_1,mean_band_2",
        "a.tif,,disc,1,um,16,2,1.5,1.5,0,0,4,4,6,2,1,1,40000,1.5",
        "a.tif,,bar,2,um,250,31.25,29.5,22,5,20,50,5,52.5,25,1.25,0,40000,29.5",
    ]


def test_pixel_size_comes_from_the_run_unless_it_is_passed(images, make_run):
    save_image(images / "a.png", np.zeros(SHAPE, np.uint8))
    output_directory = make_run([make_bar_mask()], pixel_size="2mm")
    assert get_row(segsprout.measure(output_directory), 1, "area", "mean_width", "unit") == [1000, 10, "mm"]
    assert get_row(segsprout.measure(output_directory, pixel_size="1cm"), 1, "area", "unit") == [250, "cm"]
    assert segsprout.measure(output_directory, min_area=65)["class"].tolist() == ["bar"]
    assert segsprout.measure(output_directory, class_names=["Background"])["pixel_count"].tolist() == [2400 - 266]
    with pytest.raises(SegsproutError, match="--class is 'sky', which is not a class"):
        segsprout.measure(output_directory, class_names="sky")


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_band_means_follow_the_orientation_across_strips(images, make_run, monkeypatch, orientation):
    pixels = np.random.default_rng(0).integers(0, 256, (*SHAPE, 3), np.uint8)
    stored = raster.apply_exif_orientation(pixels, raster.invert_exif_orientation(orientation))
    tifffile.imwrite(images / "a.tif", stored, extratags=[(274, "H", 1, orientation)])
    output_directory = make_run([make_bar_mask()])
    monkeypatch.setattr(raster, "STRIP_PIXELS", 200)
    means = get_row(segsprout.measure(output_directory), 1, "mean_band_1", "mean_band_2", "mean_band_3")
    assert means == pytest.approx(pixels[20:25, 5:55].mean(axis=(0, 1)))


def test_band_means_skip_missing_values_and_resolve_palettes(images, make_run, tmp_path):
    pixels = np.full(SHAPE, -2.5, np.float32)
    pixels[:4, :4] = pixels[20, :] = np.nan
    tifffile.imwrite(images / "a.tif", pixels)
    palette_image = Image.new("P", SHAPE[::-1], 1)
    palette_image.putpalette([0, 0, 0, 10, 20, 30])
    palette_image.save(images / "b.png")
    palette_image.save(images / "c.tif")
    segsprout.measure(make_run([make_bar_mask()] * 3), tmp_path / "objects.csv")
    means = [[row[f"mean_band_{band}"] for band in (1, 2, 3)] for row in read_csv(tmp_path / "objects.csv")]
    assert means == [["", "", ""], ["-2.5", "", ""]] + [["10", "20", "30"]] * 2 + [["1", "", ""]] * 2


def test_objects_in_a_geotiff_have_map_coordinates(images, make_run):
    geo_keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)), (34735, "H", 12, geo_keys)]
    tifffile.imwrite(images / "a.tif", np.zeros(SHAPE, np.uint8), extratags=tags)
    table = segsprout.measure(make_run([make_bar_mask()]))
    assert get_row(table, 1, "area", "unit", "map_x", "map_y") == [25_000, "m", 500_300, 3_999_775]


def test_exports_have_the_same_split_and_filtered_objects(images, make_run, tmp_path):
    save_image(images / "a.png", np.zeros(SHAPE, np.uint8))
    output_directory = make_run([make_touching_mask()], pixel_size="2um")
    assert len(segsprout.measure(output_directory)["id"]) == 2
    options = {"split_touching": True, "min_area": 5}
    table = segsprout.measure(output_directory, **options)
    assert table["centroid_x"] == pytest.approx([15, 32], abs=0.5)
    assert table["pixel_count"].sum() == make_touching_mask().sum() - 1
    segsprout.export(output_directory, "coco", tmp_path / "coco.json", **options)
    annotations = json.loads((tmp_path / "coco.json").read_text())["annotations"]
    boxes = np.column_stack([table[f"bbox_{name}"] for name in ("x", "y", "width", "height")])
    assert sorted(annotation["bbox"] for annotation in annotations) == boxes.tolist()
    segsprout.export(output_directory, "yolo", tmp_path / "yolo", **options)
    (label_path,) = (tmp_path / "yolo/labels").rglob("a.txt")
    assert len(label_path.read_text().splitlines()) == 2


def make_box_volume():
    """A box of 30×4×4 voxels in slices 2 to 5 of 7, and the value 100 × z at each voxel."""
    masks = np.zeros((7, *SHAPE), np.uint8)
    masks[1:5, 10:14, 20:50] = 1
    return np.broadcast_to(100 * np.arange(7, dtype=np.uint16)[:, None, None], masks.shape), masks


def test_a_z_stack_has_3d_objects_unless_it_is_measured_per_slice(images, make_run):
    volume, masks = make_box_volume()
    write_stack(images / "a.tif", volume, "ZYX", unit="um", spacing=0.25)
    output_directory = make_run(masks)
    table = segsprout.measure(output_directory)
    assert table["image"].tolist() == ["a.tif"]
    assert get_row(table, 0, "slice", "pixel_count", "volume", "mean_band_1", "touches_border") == [2, 480, 30, 250, 0]
    assert get_row(table, 0, "centroid_z", "bbox_z", "bbox_depth", "skeleton_length") == [2.5, 1, 4, 15]
    assert table["mean_width"][0] == pytest.approx(2 * np.sqrt(2 / np.pi))
    assert len(segsprout.measure(output_directory, min_area=30.1)["id"]) == 0
    table = segsprout.measure(output_directory, per_slice=True)
    assert [table[column].tolist() for column in ("slice", "id", "area")] == [[2, 3, 4, 5], [1, 2, 3, 4], [30] * 4]
    assert "volume" not in table


def test_a_stack_without_a_slice_spacing_is_measured_in_voxels(images, make_run):
    volume, masks = make_box_volume()
    tifffile.imwrite(images / "a.tif", volume)
    output_directory = make_run(masks, pixel_size="2um")
    log = WarningLog()
    assert get_row(segsprout.measure(output_directory, display=log), 0, "volume", "unit") == [480, "px"]
    assert "slice spacing is unknown: a.tif" in log.warnings[0]
    assert segsprout.measure(output_directory, pixel_size="2x2x5um")["volume"].tolist() == [9600]


@pytest.mark.parametrize(("axes", "options"), [("TYX", {}), ("ZYX", {"frame_step": 2})])
def test_time_series_and_sampled_stacks_have_2d_objects(images, make_run, axes, options):
    volume, masks = make_box_volume()
    write_stack(images / "a.tif", volume, axes)
    step = options.get("frame_step", 1)
    table = segsprout.measure(make_run(masks[::step], **options))
    assert table["slice"].tolist() == ([2, 3, 4, 5] if step == 1 else [3, 5])
    assert table["mean_band_1"].tolist() == (100 * (table["slice"] - 1)).tolist()
    assert set(table["area"]) == {120}


def test_each_time_point_of_a_hyperstack_is_its_own_volume(images, make_run):
    write_stack(images / "a.tif", np.zeros((2, 3, *SHAPE), np.uint8), "TZYX")
    table = segsprout.measure(make_run([make_bar_mask()] * 6), class_names="bar")
    assert [table[column].tolist() for column in ("time_point", "slice", "volume")] == [[1, 2], [1, 4], [750, 750]]


def test_touching_spheres_are_split_unless_they_exceed_the_limit(images, make_run, monkeypatch):
    z, y, x = np.indices((12, *SHAPE))
    masks = ((2 * z - 11) ** 2 + (y - 20) ** 2 + (abs(x - 29.5) - 8) ** 2 < 10**2).astype(np.uint8)
    write_stack(images / "a.tif", np.where(x < 30, 10, 30).astype(np.uint8), "ZYX", (1, 1), unit="um", spacing=2)
    output_directory = make_run(masks)
    table = segsprout.measure(output_directory, split_touching=True)
    assert table["volume"] == pytest.approx([masks.sum()] * 2, rel=0.01)
    assert table["mean_band_1"] == pytest.approx([10, 30], abs=0.2)
    monkeypatch.setattr(object_measurements, "MAX_SPLIT_PIXELS", 1000)
    monkeypatch.setattr(object_measurements, "MAX_SKELETON_PIXELS", 1000)
    log = WarningLog()
    table = segsprout.measure(output_directory, split_touching=True, display=log)
    assert table["volume"].tolist() == [2 * masks.sum()]
    assert table["skeleton_length"][0] == pytest.approx(36, rel=0.15)
    assert "were not split, in a.tif" in log.warnings[0]


def test_only_an_earlier_table_of_objects_is_replaced(images, make_run, tmp_path):
    save_image(images / "a.png", np.zeros(SHAPE, np.uint8))
    output_directory = make_run([make_bar_mask()])
    path = tmp_path / "objects.csv"
    segsprout.measure(output_directory, path)
    segsprout.measure(output_directory, path, min_area="1000px")
    assert read_csv(path) == []
    path.write_text(path.read_text().rstrip() + ",my notes\n")
    refusals = {path: "already exists", output_directory / "areas.csv": "run's results", images / "a.png": "ends in"}
    for refused_path, message in refusals.items():
        content = refused_path.read_bytes()
        with pytest.raises(SegsproutError, match=message):
            segsprout.measure(output_directory, refused_path)
        assert refused_path.read_bytes() == content


def test_a_changed_image_is_refused(images, make_run):
    save_image(images / "a.png", np.zeros(SHAPE, np.uint8))
    output_directory = make_run([make_bar_mask()])
    save_image(images / "a.png", np.ones(SHAPE, np.uint8))
    with pytest.raises(SegsproutError, match="1 image changed"):
        segsprout.measure(output_directory)


def test_a_run_on_arrays_is_measured_with_the_same_arrays(tmp_path, fake_method):
    mask = np.zeros((64, 64), np.uint8)
    mask[10:20, 5:25] = 1
    arrays = [1000 + 3000 * label_map.astype(np.uint16) for label_map in (mask, mask.T)]
    segsprout.run(arrays, tmp_path / "out", masks=[mask, None], classes=CLASSES[:2], pixel_size="2um")
    table = segsprout.measure(tmp_path / "out", images=arrays)
    assert get_row(table, 1, "image", "area", "bbox_width", "mean_band_1") == ["1", 800, 10, 4000]
    for other_images, message in ((arrays[::-1], "2 images changed"), (arrays[:1], "images lacks 1")):
        with pytest.raises(SegsproutError, match=message):
            segsprout.measure(tmp_path / "out", images=other_images)
