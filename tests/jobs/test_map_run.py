"""One scene with a few polygons: the run, and its accuracy figure from held-out polygons."""

import fake_method as method
import numpy as np
import pytest
from geodata import CLASS_NAMES, UTM, write_raster, write_scene
from labelled import make_mask
from PIL import Image
from rasterio import CRS
from synthetic_data import read_image

import segsprout
from segsprout.core.annotations import DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.evaluation.polygon_splits import NO_POLYGON, split_polygons
from segsprout.evaluation.text_report import format_summary
from segsprout.formats import read_csv
from segsprout.formats.maps.calibration import CalibrationReader
from segsprout.imaging.discovery import list_image_names
from segsprout.imaging.sources import ArrayImage


@pytest.mark.parametrize(("kind", "margin"), [("scribbles", 0), ("masks", 30)])
def test_single_scene_gets_an_estimate_from_held_out_polygons(tmp_path, fake_method, kind, margin):
    mask = write_scene(tmp_path, margin=margin)
    summary = segsprout.run(tmp_path / "scenes", tmp_path / "out", **{kind: tmp_path / "training.gpkg"})
    assert (read_image(tmp_path / "out/masks/scene.png")[margin:, margin:] == mask).mean() > 0.97
    assert summary["review"]["held_out_polygons"]["polygons"] == 9
    assert summary["estimate"]["mean_iou"] == 100
    assert "from cross-validation on 9 held-out polygons" in format_summary(summary)[0]
    assert "9 held-out polygons" in (tmp_path / "out/report.html").read_text("utf-8")
    fake_method.pop_calls()
    resumed = segsprout.run(tmp_path / "scenes", tmp_path / "out", **{kind: tmp_path / "training.gpkg"})
    assert (resumed["estimate"], fake_method.get_calls()) == (summary["estimate"], [])


def test_a_mislabeled_polygon_counts_as_an_error(tmp_path, fake_method):
    write_scene(tmp_path, mislabeled_row=1)
    summary = segsprout.run(tmp_path / "scenes", tmp_path / "out", scribbles=tmp_path / "training.gpkg")
    assert summary["estimate"]["pixel_accuracy"] == pytest.approx(100 * 8 / 9, abs=0.1)


def test_no_tile_of_a_fold_has_labels_of_its_held_out_polygons(tmp_path, fake_method, monkeypatch):
    monkeypatch.setattr("segsprout.methods.tiling.training.MAX_INPUT_PIXELS", 100 * 100)
    monkeypatch.setattr("segsprout.methods.tiling.training._MIN_TILE_SIDE", 90)
    monkeypatch.setattr("segsprout.methods.tiling.training._OBJECTS_PER_TILE_SIDE", 1)
    write_scene(tmp_path)
    label_maps = []

    def record_labels(images, annotations, *arguments, fit=method.fit):
        label_map = np.full((192, 192), 255, np.uint8)
        for tile in images:
            view = tile.window.crop_array(label_map)
            np.minimum(view, annotations.images[tile.name].load_label_map(), out=view)
        label_maps.append(label_map != 255)
        return fit(images, annotations, *arguments)

    monkeypatch.setattr(method, "fit", record_labels)
    summary = segsprout.run(tmp_path / "scenes", tmp_path / "out", scribbles=tmp_path / "training.gpkg")
    is_labeled, *fold_maps = label_maps
    assert [fold_map.sum() for fold_map in fold_maps] == [6 * 24 * 24] * 3
    assert np.array_equal(np.sum(fold_maps, axis=0), 2 * is_labeled)
    assert summary["review"]["held_out_polygons"]["polygons"] == 9


def test_regions_that_nearly_touch_are_one_polygon_and_a_sole_polygon_is_never_held_out():
    rectangles = [(0, 0, 0, 10, 10), (0, 11, 0, 20, 10), (0, 60, 60, 70, 70), (1, 0, 11, 10, 20)]
    label_map = make_mask(*rectangles, fill=255, shape=(128, 128))
    scene = ArrayImage("a", np.zeros((128, 128, 3), np.uint8))
    annotations = DatasetAnnotations(ClassTable(CLASS_NAMES), {"a": ImageAnnotations(scribbles=label_map.copy)})
    split = split_polygons([scene], annotations, input_pixel_count=128 * 128)
    assert split.id_maps["a"][[0, 0, 60, 11, 100], [0, 11, 60, 0, 100]].tolist() == [0, 0, 1, 2, NO_POLYGON]
    assert split.folds == [[0], [1]]
    label_map[:70] = 0
    assert split_polygons([scene], annotations, input_pixel_count=128 * 128) is None


def test_a_map_that_is_exported_beside_its_scene_is_not_an_image_of_the_next_run(tmp_path, fake_method):
    write_scene(tmp_path)
    segsprout.run(tmp_path / "scenes", tmp_path / "out", scribbles=tmp_path / "training.gpkg")
    segsprout.export(tmp_path / "out", "tiff", tmp_path / "scenes/map.tif")
    assert list_image_names(tmp_path / "scenes", []) == ["scene.tif"]
    write_raster(tmp_path / "scenes/map.tif")
    assert list_image_names(tmp_path / "scenes", []) == ["map.tif", "scene.tif"]


@pytest.mark.parametrize(
    ("file_name", "profile", "unit", "pixel_area"),
    [
        ("a.jp2", {"driver": "JP2OpenJPEG"}, "m^2", 100),
        ("a.png", {"driver": "PNG"}, "m^2", 100),
        ("a.tif", {"PROFILE": "BASELINE"}, "m^2", 100),
        ("a.tif", {"crs": "EPSG:27700+5701"}, "m^2", 100),
        ("a.tif", {"crs": "EPSG:2263", "GEOTIFF_VERSION": "1.1"}, "ft^2", 100.0004),
    ],
)
def test_coordinates_that_only_gdal_reads_give_the_calibration(tmp_path, file_name, profile, unit, pixel_area):
    calibration = CalibrationReader().read(write_raster(tmp_path / file_name, **profile))
    assert (calibration.area_unit, calibration.pixel_area) == (unit, pytest.approx(pixel_area))
    assert calibration.projection.to_map_coordinates(2, 3) == (500_020, 5_799_970)


def test_world_file_gives_areas_if_it_has_a_coordinate_system(tmp_path, fake_method, monkeypatch):
    write_scene(tmp_path)
    image_path = tmp_path / "photos/a.png"
    image_path.parent.mkdir()
    Image.open(tmp_path / "scenes/scene.tif").save(image_path)
    image_path.with_suffix(".pgw").write_text("10\n0\n0\n-10\n500005\n5799995\n")
    assert "no coordinate system" in CalibrationReader().read(image_path).problem
    image_path.with_suffix(".prj").write_text(CRS.from_string(UTM).to_wkt(version="WKT1_ESRI"))
    segsprout.run(image_path.parent, tmp_path / "out", scribbles=tmp_path / "training.gpkg")
    rows = read_csv(tmp_path / "out/areas.csv")
    assert ({row["unit"] for row in rows}, sum(int(row["area"]) for row in rows)) == ({"m^2"}, 1920 * 1920)
    monkeypatch.setattr("segsprout.formats.maps.calibration.is_geo_installed", lambda: False)
    assert "geo extra" in CalibrationReader().read(image_path).problem


def test_aux_xml_overrides_the_geotiff_tags_as_in_gdal(tmp_path):
    path = write_raster(tmp_path / "a.tif")
    pam_xml = "<PAMDataset><GeoTransform>500000, 2, 0, 5800000, 0, -2</GeoTransform></PAMDataset>"
    (tmp_path / "a.tif.aux.xml").write_text(pam_xml)
    assert CalibrationReader().read(path).pixel_area == 4
