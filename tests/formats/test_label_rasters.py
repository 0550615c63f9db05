"""Georeferenced mask images, placed by their coordinates."""

import numpy as np
import pytest
import rasterio
from geodata import UTM, make_transform, write_raster
from labelled import CLASS_IDS, COLORS, LABELMAP, DatasetBuilder, make_mask
from rasterio.warp import calculate_default_transform, reproject

from segsprout import SegsproutError
from segsprout.formats.maps import extra, label_rasters


@pytest.fixture
def scene(tmp_path):
    write_raster(tmp_path / "images/scene.tif")
    return DatasetBuilder(tmp_path)


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", None), ("int16", -9999), ("float32", np.nan)])
def test_shifted_raster_is_placed_and_the_rest_is_unlabeled(scene, dtype, nodata):
    values = np.where(CLASS_IDS == 255, nodata or 255, CLASS_IDS.astype(dtype)).astype(dtype)
    write_raster(scene / "masks/scene.tif", values, left=4, top=-2, nodata=nodata)
    expected = make_mask(fill=255)
    expected[:-2, 4:] = CLASS_IDS[2:, :-4]
    for path in ("masks", scene.zip_directory("masks")):
        assert np.array_equal(scene.load_annotations(path).load_mask("scene.tif"), expected)


def test_raster_in_another_coordinate_system_is_reprojected(scene):
    bounds = rasterio.transform.array_bounds(20, 30, make_transform())
    transform, width, height = calculate_default_transform(UTM, "EPSG:3035", 30, 20, *bounds, resolution=2)
    warped = np.full((height, width), 255, np.uint8)
    grids = {"src_transform": make_transform(), "src_crs": UTM, "dst_transform": transform, "dst_crs": "EPSG:3035"}
    reproject(CLASS_IDS, warped, dst_nodata=255, **grids)
    write_raster(scene / "labels.tif", warped, crs="EPSG:3035", transform=transform)
    assert np.array_equal(scene.load_annotations("labels.tif").load_mask("scene.tif"), CLASS_IDS)


def test_one_raster_labels_the_images_that_it_overlaps(scene):
    write_raster(scene / "images/east.tif", left=30)
    write_raster(scene / "images/adjacent.tif", left=60)
    write_raster(scene / "labels/cover.tif", COLORS[np.hstack([CLASS_IDS, CLASS_IDS[::-1]]) % 255])
    scene.write_file("labels/labelmap.txt", LABELMAP)
    result = scene.load_annotations("labels")
    assert list(result.annotations.images) == ["east.tif", "scene.tif"]
    assert result.class_names == ["background", "tree top", "roof"]
    assert np.array_equal(result.load_mask("east.tif"), CLASS_IDS[::-1] % 255)
    assert result.warnings == ""


def test_several_rasters_label_parts_of_one_image(scene):
    write_raster(scene / "labels/west.tif", CLASS_IDS[:, :10])
    write_raster(scene / "labels/east.tif", CLASS_IDS[:, 20:], left=20)
    write_raster(scene / "labels/far.tif", CLASS_IDS, left=500)
    result = scene.load_annotations("labels")
    expected = CLASS_IDS.copy()
    expected[:, 10:20] = 255
    assert np.array_equal(result.load_mask("scene.tif"), expected)
    assert "match no image (1: far.tif)" in result.warnings


def test_palette_indices_survive_the_placement(scene):
    path = write_raster(scene / "labels.tif", CLASS_IDS, left=1, nodata=255, photometric="palette")
    with rasterio.open(path, "r+") as dataset:
        dataset.write_colormap(1, {0: (200, 0, 0), 1: (0, 0, 200), 2: (0, 90, 0)})
    assert np.array_equal(scene.load_annotations("labels.tif").load_mask("scene.tif")[:, 1:], CLASS_IDS[:, :-1])


@pytest.mark.parametrize("options", [{"left": 30}, {"crs": "EPSG:32634"}])
def test_raster_outside_its_image_gives_both_extents(scene, options):
    write_raster(scene / "masks/scene.tif", CLASS_IDS, **options)
    with pytest.raises(SegsproutError, match=r"covers x 500\d+ to 500\d+, y .* outside scene.tif, at x \d+"):
        scene.load_annotations("masks")


def test_binary_layers_with_other_extents_are_rejected(scene):
    write_raster(scene / "masks/scene_mask_1.tif", make_mask((255, 2, 2, 9, 9)))
    write_raster(scene / "masks/scene_mask_2.tif", make_mask((255, 2, 2, 9, 9)), left=10)
    with pytest.raises(SegsproutError, match=r"scene_mask_2\.tif .* covers other ground"):
        scene.load_annotations("masks")


@pytest.mark.parametrize("is_geo_installed", [True, False])
def test_only_a_raster_of_another_extent_needs_the_geo_extra(scene, monkeypatch, is_geo_installed):
    for module in (extra, label_rasters):
        monkeypatch.setattr(module, "is_geo_installed", lambda: is_geo_installed)
    write_raster(scene / "finer/scene.tif", CLASS_IDS.repeat(2, 0).repeat(2, 1), left=0.001, scale=0.5)
    write_raster(scene / "shifted/scene.tif", CLASS_IDS, left=1)
    scene.write_file("plain/scene.tif", CLASS_IDS)
    for path in ("finer", "plain"):
        assert np.array_equal(scene.load_annotations(path).load_mask("scene.tif"), CLASS_IDS)
    if not is_geo_installed:
        with pytest.raises(SegsproutError, match=r"does not cover the same ground.*geo extra"):
            scene.load_annotations("shifted")
