"""Training polygons from GeoJSON, GeoPackage and shapefiles, in map coordinates."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import rasterio
import shapely
from geodata import UTM, write_layer, write_raster
from labelled import DatasetBuilder, make_mask
from PIL import Image, ImageOps
from shapely import box

from segsprout import SegsproutError
from segsprout.formats.maps import extra

pytestmark = pytest.mark.filterwarnings("ignore:'crs' was not provided")

FOREST = box(2, 2, 12, 12) - box(5, 5, 8, 9)
WATER = shapely.MultiPolygon([box(15, 3, 20, 6), box(24, 14, 40, 18)])
POLYGONS = [FOREST, WATER]
NAMES = {"class": ["forêt", "water"]}
EXPECTED = make_mask((0, 2, 2, 12, 12), (255, 5, 5, 8, 9), (1, 15, 3, 20, 6), (1, 24, 14, 30, 18), fill=255)


@pytest.fixture
def scene(tmp_path):
    """A dataset with the georeferenced image `images/scene.tif`."""
    write_raster(tmp_path / "images/scene.tif")
    return DatasetBuilder(tmp_path)


def load_label_map(result, image_name="scene.tif"):
    return result.annotations.get_annotations(image_name).load_label_map()


@pytest.mark.parametrize("file_name", ["a.geojson", "a.gpkg", "a.shp"])
@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3035"])
def test_polygons_are_reprojected_with_their_holes_and_parts(scene, file_name, crs):
    write_layer(scene / f"labels/{file_name}", POLYGONS, NAMES, crs)
    for path in (f"labels/{file_name}", "labels", scene.zip_directory("labels")):
        result = scene.load_annotations(scribbles=path)
        assert result.class_names == ["forêt", "water"]
        assert np.array_equal(result.load_scribbles("scene.tif"), EXPECTED)
        assert result.warnings == ""


def test_geojson_without_crs_is_in_longitude_and_latitude(scene):
    write_layer(scene / "a.json", POLYGONS, NAMES, "EPSG:4326", driver="GeoJSON", RFC7946="YES")
    assert "crs" not in json.loads((scene / "a.json").read_text("utf-8"))
    assert np.array_equal(load_label_map(scene.load_annotations(scribbles="a.json")), EXPECTED)


def test_one_file_labels_every_image_that_it_overlaps(scene):
    write_raster(scene / "images/east.tif", left=30)
    write_raster(scene / "images/far.tif", left=900)
    write_raster(scene / "images/coarse.tif", np.zeros((10, 15), np.uint8), left=0.25, top=0.25, scale=2)
    scene.write_images("photo.jpg")
    write_layer(scene / "a.gpkg", [*POLYGONS, box(0, 100, 5, 105)], {"class": ["forêt", "water", "water"]})
    result = scene.load_annotations(scribbles="a.gpkg")
    assert list(result.annotations.images) == ["coarse.tif", "east.tif", "scene.tif"]
    assert np.array_equal(load_label_map(result, "east.tif"), make_mask((1, 0, 14, 10, 18), fill=255))
    assert np.array_equal(load_label_map(result, "coarse.tif"), EXPECTED[1::2, 1::2])
    assert "lie outside the images (1: feature 3 of a)" in result.warnings


def test_file_named_after_an_image_labels_only_that_image(scene):
    write_raster(scene / "images/later.tif")
    write_layer(scene / "scene.gpkg", POLYGONS, NAMES)
    assert list(scene.load_annotations(scribbles="scene.gpkg").annotations.images) == ["scene.tif"]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_world_file_and_exif_orientation_are_applied(tmp_path, orientation):
    dataset = DatasetBuilder(tmp_path)
    dataset.write_images("a.jpg", orientation=orientation)
    dataset.write_file("images/a.jgw", "10\n0\n0\n-10\n500005\n5799995\n")
    dataset.write_file("images/a.prj", rasterio.CRS.from_string(UTM).to_wkt(version="WKT1_ESRI"))
    write_layer(dataset / "x.gpkg", POLYGONS, NAMES, "EPSG:4326")
    stored = Image.fromarray(EXPECTED)
    stored.getexif()[0x0112] = orientation
    assert np.array_equal(
        dataset.load_annotations(scribbles="x.gpkg").load_scribbles(), ImageOps.exif_transpose(stored)
    )


def test_points_and_lines_label_the_pixels_that_they_lie_in(scene):
    geometries = [
        shapely.Point(3.9, 4.1),
        shapely.LineString([(10.5, 7.5), (14.5, 7.5)]),
        box(1.1, 1.1, 1.3, 1.3),
        None,
    ]
    write_layer(scene / "a.gpkg", geometries, {"class": ["a", "b", "b", "b"]})
    result = scene.load_annotations(scribbles="a.gpkg")
    assert np.array_equal(load_label_map(result), make_mask((0, 3, 4, 4, 5), (1, 10, 7, 15, 8), fill=255))
    assert "no pixel's centre (1: feature 3" in result.warnings
    assert "without a valid geometry (1: feature 4" in result.warnings


def test_training_polygons_given_as_masks_invent_no_background(scene):
    write_layer(scene / "a.gpkg", POLYGONS, NAMES)
    result = scene.load_annotations("a.gpkg")
    assert result.class_names == ["forêt", "water"]
    assert np.array_equal(result.load_scribbles("scene.tif"), EXPECTED)
    assert result.warnings == ""
    write_layer(scene / "b.gpkg", POLYGONS, {"class": ["background", "water"]})
    assert np.array_equal(load_label_map(scene.load_annotations("b.gpkg")), EXPECTED)


def test_footprints_given_as_masks_lie_on_a_background(scene):
    write_layer(scene / "buildings.shp", POLYGONS, {"id": [7, 8], "area": [1.5, 2.5]})
    result = scene.load_annotations("buildings.shp")
    assert result.class_names == ["background", "buildings"]
    assert np.array_equal(result.load_mask("scene.tif"), EXPECTED != 255)
    write_layer(scene / "a.gpkg", POLYGONS, NAMES)
    result = scene.load_annotations("a.gpkg", classes=["background", "forêt", "water"])
    assert np.array_equal(result.load_mask("scene.tif"), EXPECTED + np.uint8(1))


def test_layers_without_attributes_are_classes(scene):
    write_layer(scene / "a.gpkg", [FOREST], layer="forest")
    write_layer(scene / "a.gpkg", [WATER], layer="water", crs="EPSG:4326")
    result = scene.load_annotations(scribbles="a.gpkg")
    assert result.class_names == ["forest", "water"]
    assert np.array_equal(load_label_map(result), EXPECTED)


@pytest.mark.parametrize("attributes", [{}, {"name": ["Study area"]}])
def test_a_layer_without_the_class_attribute_of_the_others_is_not_read_as_a_class(scene, attributes):
    write_layer(scene / "a.gpkg", [box(0, 0, 30, 20)], attributes, layer="aoi")
    write_layer(scene / "a.gpkg", POLYGONS, NAMES, layer="training")
    with pytest.raises(SegsproutError, match=r"layer aoi lacks the attribute 'class'.*--class-attribute class"):
        scene.load_annotations(scribbles="a.gpkg")
    result = scene.load_annotations(scribbles="a.gpkg", class_attribute="class")
    assert np.array_equal(load_label_map(result), EXPECTED)
    assert "skipped layers without the attribute 'class' (1: aoi)" in result.warnings


def test_a_layer_that_is_named_after_a_listed_class_needs_no_attribute(scene):
    write_layer(scene / "a.gpkg", [FOREST], {"class": ["forêt"]}, layer="training")
    write_layer(scene / "a.gpkg", [WATER], layer="water")
    result = scene.load_annotations(scribbles="a.gpkg", classes=NAMES["class"])
    assert np.array_equal(load_label_map(result), EXPECTED)


@pytest.mark.parametrize(
    ("attributes", "options", "expected_names"),
    [
        ({"Classvalue": [5, 9], "Classname": ["a", "b"], "note": ["x", "x"]}, {}, ["a", "b"]),
        ({"fid_": [1, 2], "Nutzung": ["a", "b"]}, {}, ["a", "b"]),
        ({"Nutzung": ["a", "b"], "Ort": ["x", "y"]}, {"class_attribute": "ort"}, ["x", "y"]),
        ({"class": [1, 2]}, {}, ["1", "2"]),
        ({"class": [311.0, 512.0]}, {}, ["311", "512"]),
        ({"class": [1, 2]}, {"classes": ["a", "b"]}, ["a", "b"]),
        ({"class": [1, 2]}, {"classes": ["a", "b", "c"]}, ["b", "c"]),
        ({"class": [1, 2]}, {"classes": ["a", "b", "c"], "values": "ids-from-1"}, ["a", "b"]),
        ({"class": [1, 2]}, {"classes": ["2", "1"]}, ["1", "2"]),
    ],
)
def test_class_attribute_is_found_and_codes_are_resolved(scene, attributes, options, expected_names):
    write_layer(scene / "a.gpkg", POLYGONS, attributes)
    result = scene.load_annotations(scribbles="a.gpkg", **options)
    label_map = load_label_map(result)
    assert [result.class_names[class_id] for class_id in (label_map[2, 2], label_map[3, 15])] == expected_names


def test_ambiguous_or_unknown_class_attribute_lists_the_attributes(scene):
    write_layer(scene / "a.gpkg", POLYGONS, {"Nutzung": ["a", "b"], "Ort": ["x", "y"]})
    with pytest.raises(SegsproutError, match=r"'Nutzung' \(a, b\), 'Ort' \(x, y\).*--class-attribute"):
        scene.load_annotations(scribbles="a.gpkg")
    with pytest.raises(SegsproutError, match=r"no attribute 'class'. It has 'Nutzung'"):
        scene.load_annotations(scribbles="a.gpkg", class_attribute="class")


def test_edits_in_the_write_ahead_log_of_an_open_geopackage_are_read(scene):
    path = write_layer(scene / "a.gpkg", POLYGONS, NAMES, SPATIAL_INDEX="NO")
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("UPDATE a SET class = 'lake' WHERE class = 'water'")
        assert scene.load_annotations(scribbles="a.gpkg").class_names == ["forêt", "lake"]


@pytest.mark.parametrize(
    ("file_name", "cause"), [("a.shp", "a.prj is missing"), ("a.gpkg", "is undefined"), ("a.geojson", "no crs member")]
)
def test_polygons_without_a_coordinate_system_are_rejected(scene, file_name, cause):
    write_layer(scene / file_name, POLYGONS, NAMES, crs=None)
    with pytest.raises(SegsproutError, match=f"has no coordinate system: .*{cause}"):
        scene.load_annotations(scribbles=file_name)


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326"])
def test_polygons_outside_the_image_give_both_extents(scene, crs):
    write_layer(scene / "a.gpkg", [box(100, 0, 110, 10)], crs=crs)
    message = "x 501000 to 501100.*x 500000 to 500300" if crs == UTM else r"x 15\.01.*EPSG:4326.*x 15 to 15\.004"
    with pytest.raises(SegsproutError, match=f"lie outside the images.*{message}"):
        scene.load_annotations(scribbles="a.gpkg")


@pytest.mark.parametrize("file_name", ["x.gpkg", "x.geojson"])
def test_image_without_georeferencing_is_named_as_the_cause(dataset, file_name):
    options = {"RFC7946": "YES"} if file_name.endswith("json") else {}
    write_layer(dataset / file_name, POLYGONS, NAMES, "EPSG:4326", **options)
    with pytest.raises(SegsproutError, match="no image has georeferencing"):
        dataset.load_annotations(scribbles=file_name)


def test_incomplete_or_truncated_files_are_named(scene):
    path = write_layer(scene / "a.gpkg", POLYGONS, NAMES)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SegsproutError, match=r"a\.gpkg cannot be read as GeoPackage"):
        scene.load_annotations(scribbles="a.gpkg")
    path = write_layer(scene / "a.shp", POLYGONS, NAMES)
    path.with_suffix(".dbf").unlink()
    with pytest.raises(SegsproutError, match=r"lacks its a\.dbf"):
        scene.load_annotations(scribbles="a.shp")


def test_missing_extra_gives_the_install_command(scene, monkeypatch):
    write_layer(scene / "a.gpkg", POLYGONS, NAMES)
    monkeypatch.setattr(extra, "is_geo_installed", lambda: False)
    with pytest.raises(SegsproutError, match=r"geo extra\. Install it with: pip install rasterio pyogrio shapely"):
        scene.load_annotations(scribbles="a.gpkg")


def test_shapefile_without_a_declared_encoding_is_detected(scene):
    write_layer(scene / "a.shp", POLYGONS, {"класс": ["вода", "лес"]}).with_suffix(".cpg").unlink()
    assert scene.load_annotations(scribbles="a.shp", class_attribute="класс").class_names == ["вода", "лес"]


def test_masks_named_after_images_take_precedence_but_copies_of_images_do_not(scene):
    write_layer(scene / "labels/a.gpkg", POLYGONS, NAMES)
    write_raster(scene / "labels/scene.tif")
    assert np.array_equal(load_label_map(scene.load_annotations(scribbles="labels")), EXPECTED)
    write_raster(scene / "labels/scene.tif", EXPECTED[::-1])
    assert np.array_equal(load_label_map(scene.load_annotations(scribbles="labels")), EXPECTED[::-1])
