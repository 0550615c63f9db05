"""The GeoTIFF and GeoJSON exports, read back by GDAL."""

import json
from xml.etree import ElementTree

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import tifffile
from geodata import UTM, make_transform, write_layer, write_raster
from labelled import IMAGE_SHAPE, DatasetBuilder, make_mask
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from synthetic_data import save_image

import segsprout
from segsprout import SegsproutError
from segsprout.core.classes import ClassTable
from segsprout.formats import make_mask_names
from segsprout.formats.exporter import export_masks
from segsprout.formats.maps import extra
from segsprout.formats.tools import geotiff
from segsprout.imaging.sources import find_images

CLASS_NAMES = ("water", "forêt <1>", "urban")
CLASS_COLORS = np.array([(0, 0, 200), (0, 120, 0), (255, 9, 9)], np.uint8)
MASK = make_mask((1, 2, 2, 20, 18), (0, 5, 5, 9, 9), (2, 11, 6, 17, 15), (255, 23, 0, 30, 7))
ROTATED = rasterio.Affine(8, 6, 500_000, 6, -8, 5_800_000)


def run_export(dataset, format_name, masks, class_names=CLASS_NAMES, output_name="export"):
    mask_paths = {name: dataset / f"run/{mask_name}" for name, mask_name in make_mask_names(masks).items()}
    for name, mask in masks.items():
        save_image(mask_paths[name], mask)
    images = find_images(dataset / "images")
    colors = np.resize(CLASS_COLORS, (len(class_names), 3))
    export_masks(format_name, dataset / output_name, images, mask_paths, ClassTable(class_names), class_colors=colors)
    return dataset / output_name


def read_polygons(path):
    """Return the coordinate system, the geometries and the attribute columns, as GDAL reads them."""
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    return metadata["crs"], shapely.from_wkb(geometries), dict(zip(metadata["fields"], columns, strict=True))


@pytest.fixture
def scene(tmp_path):
    return DatasetBuilder(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "profile"),
    [
        ("a.tif", {}),
        ("a.tif", {"transform": ROTATED, "crs": "+proj=laea +lat_0=40 +lon_0=7 +ellps=GRS80"}),
        ("a.png", {"driver": "PNG"}),
        ("a.jp2", {"driver": "JP2OpenJPEG"}),
    ],
)
def test_geotiff_has_the_coordinates_a_color_table_and_nodata(scene, file_name, profile):
    image_path = write_raster(scene / f"images/{file_name}", **profile)
    directory = run_export(scene, "tiff", {file_name: MASK})
    with rasterio.open(image_path) as image, rasterio.open(directory / "a.tif") as exported:
        assert (exported.crs, exported.transform, exported.nodata) == (image.crs, image.transform, 255)
        assert np.array_equal(exported.read(1), MASK)
        assert [list(exported.colormap(1)[class_id][:3]) for class_id in range(3)] == CLASS_COLORS.tolist()
    categories = ElementTree.parse(directory / "a.tif.aux.xml").iter("Category")
    assert tuple(category.text for category in categories) == CLASS_NAMES
    result = scene.load_annotations("export")
    assert tuple(result.class_names) == CLASS_NAMES
    assert np.array_equal(result.load_mask(file_name), MASK)


def test_16_bit_geotiff_is_written_without_the_geo_extra(scene, monkeypatch):
    for module in (extra, geotiff):
        monkeypatch.setattr(module, "is_geo_installed", lambda: False)
    write_raster(scene / "images/a.tif")
    mask = np.where(MASK == 255, 65535, MASK.astype(np.uint16) * 149).astype(np.uint16)
    directory = run_export(scene, "tiff", {"a.tif": mask}, tuple(map(str, range(300))))
    with rasterio.open(directory / "a.tif") as exported:
        assert (exported.crs, exported.transform, exported.nodata) == (UTM, make_transform(), 65535)
        assert np.array_equal(exported.read(1), mask)
        assert exported.colormap(1)[298] == (0, 120, 0, 255)
    with pytest.raises(SegsproutError, match="geojson export needs segsprout's geo extra"):
        run_export(scene, "geojson", {"a.tif": mask}, output_name="a.geojson")


def test_geojson_has_exact_areas_holes_and_coordinates(scene):
    write_raster(scene / "images/a.tif")
    crs, polygons, columns = read_polygons(run_export(scene, "geojson", {"a.tif": MASK}, output_name="map.geojson"))
    assert crs == UTM
    rows = sorted(zip(columns["class"], columns["area"], shapely.get_num_interior_rings(polygons), strict=True))
    assert rows == [("forêt <1>", 21_800, 2), ("urban", 5400, 0), ("water", 1600, 0), ("water", 26_300, 1)]
    assert np.array_equal(shapely.area(polygons), columns["area"])
    assert set(columns["unit"]) == {"m^2"}
    assert polygons[columns["class"] == "urban"][0].bounds == (500_110, 5_799_850, 500_170, 5_799_940)


@pytest.mark.parametrize(
    ("profile", "expected_crs"),
    [
        ({"transform": ROTATED}, UTM),
        ({"crs": "EPSG:4326", "transform": rasterio.Affine(1e-4, 0, 15, 0, -1e-4, 60)}, "EPSG:4326"),
        ({"crs": "+proj=laea +lat_0=40 +lon_0=7 +ellps=GRS80"}, "EPSG:4326"),
    ],
)
def test_random_masks_give_valid_polygons_that_rasterize_to_the_mask(scene, profile, expected_crs):
    mask = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), IMAGE_SHAPE, p=[0.6, 0.2, 0.1, 0.1])
    image_path = write_raster(scene / "images/a.tif", **profile)
    crs, polygons, columns = read_polygons(run_export(scene, "geojson", {"a.tif": mask}) / "a.geojson")
    assert crs == expected_crs
    assert shapely.is_valid(polygons).all()
    assert all(part.exterior.is_ccw for part in shapely.get_parts(polygons))
    with rasterio.open(image_path) as image:
        shapes = zip(transform_geom(crs, image.crs, list(polygons)), columns["class_id"], strict=True)
        assert np.array_equal(rasterize(shapes, IMAGE_SHAPE, fill=255, transform=image.transform), mask)
    if profile.get("crs") == "EPSG:4326":
        # At latitude 60, a degree is 55,800 m wide and 111,412 m high.
        assert columns["area"].sum() == pytest.approx((mask != 255).sum() * 5.58 * 11.1412, rel=1e-3)
    assert np.array_equal(scene.load_annotations("export").load_mask("a.tif"), mask)


def test_single_file_joins_coordinate_systems_and_keeps_images_apart(scene):
    write_raster(scene / "images/a.tif")
    write_raster(scene / "images/later.tif")
    write_raster(scene / "images/other.tif", crs="EPSG:32634")
    masks = {"a.tif": MASK, "later.tif": MASK[::-1], "other.tif": MASK[:, ::-1]}
    crs, _, columns = read_polygons(run_export(scene, "geojson", masks, output_name="map.geojson"))
    assert (crs, set(columns["image"])) == ("EPSG:4326", set(masks))
    result = scene.load_annotations("map.geojson")
    assert all(np.array_equal(result.load_mask(name), mask) for name, mask in masks.items())
    scene.write_images("photo.jpg")
    with pytest.raises(SegsproutError, match="Only some of the images have a coordinate system"):
        run_export(scene, "geojson", {**masks, "photo.jpg": MASK}, output_name="mixed.geojson")


def test_stack_is_one_qupath_file_with_planes_and_calibrated_areas(scene):
    metadata = {"axes": "ZYX", "unit": "um"}
    pixels = np.zeros((2, *IMAGE_SHAPE), np.uint8)
    tifffile.imwrite(scene / "images/s.tif", pixels, imagej=True, resolution=(2, 2), metadata=metadata)
    masks = {"s.tif/000001": make_mask(), "s.tif/000002": make_mask((1, 2, 3, 6, 8))}
    directory = run_export(scene, "geojson", masks, ("background", "cell"))
    (feature,) = json.loads((directory / "s.geojson").read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).equals(shapely.box(2, 3, 6, 8))
    assert feature["geometry"]["plane"] == {"c": -1, "z": 1, "t": 0}
    properties = feature["properties"]
    assert (properties["objectType"], properties["area"], properties["unit"]) == ("annotation", 5, "um^2")
    assert properties["classification"] == {"name": "cell", "color": [0, 120, 0]}
    result = scene.load_annotations("export")
    assert all(np.array_equal(result.load_mask(name), mask) for name, mask in masks.items())


def test_one_image_can_be_exported_as_one_tiff_file(scene):
    scene.write_images("x/a.jpg")
    scene.write_file("images/x/a.jgw", "10\n0\n0\n-10\n500005\n5799995\n")
    path = run_export(scene, "tiff", {"x/a.jpg": MASK}, output_name="out/map.tiff")
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["map.tfw", "map.tiff", "map.tiff.aux.xml"]
    with rasterio.open(path) as exported:
        assert exported.transform == make_transform()
        assert np.array_equal(exported.read(1), MASK)
    scene.write_images("b.jpg")
    with pytest.raises(SegsproutError, match="has 2 files"):
        run_export(scene, "tiff", {"x/a.jpg": MASK, "b.jpg": MASK}, output_name="both.tif")


def test_exported_map_is_scored_against_polygons_and_a_placed_raster(scene):
    write_raster(scene / "images/a.tif")
    directory = run_export(scene, "tiff", {"a.tif": MASK})
    # The second polygon has 8 pixels of forest and 4 of urban.
    polygons = [shapely.box(0, 0, 2, 6), shapely.box(9, 6, 12, 10)]
    path = write_layer(scene / "truth.gpkg", polygons, {"class": ["water", "forêt <1>"]})
    assert segsprout.score(directory, path, classes=CLASS_NAMES).pixel_accuracy == pytest.approx(
        100 * 20 / 24, abs=0.01
    )
    path = write_raster(scene / "truth.tif", MASK[4:, 3:], left=3, top=4)
    assert segsprout.score(directory, path, classes=CLASS_NAMES).pixel_accuracy == 100
