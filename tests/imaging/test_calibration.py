import math

import numpy as np
import pytest
import tifffile
from PIL import Image

from segsprout import SegsproutError
from segsprout.imaging.calibration import Calibration, parse_pixel_size, read_calibration

VOLUME = np.zeros((3, 20, 30), np.uint8)


def get_sizes(calibration):
    return calibration.unit, calibration.pixel_width, calibration.pixel_height, calibration.slice_spacing


def write_geotiff(path, crs, transform, shape=(20, 30), tags=None, **options):
    rasterio = pytest.importorskip("rasterio")
    profile = {"height": shape[0], "width": shape[1], "count": 1, "dtype": "uint8", **options}
    with rasterio.open(path, "w", "GTiff", crs=crs, transform=rasterio.Affine(*transform), **profile) as dataset:
        dataset.update_tags(**tags or {})
        dataset.write(np.zeros((1, *shape), np.uint8))
    return read_calibration(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.25um", ("um", 0.25, 0.25, None)),
        (" 0.25 \N{MICRO SIGN}m ", ("um", 0.25, 0.25, None)),
        ("0,25\N{GREEK SMALL LETTER MU}m/px", ("um", 0.25, 0.25, None)),
        ("2 Microns", ("um", 2, 2, None)),
        ("1e-3m", ("m", 0.001, 0.001, None)),
        ("10 metres", ("m", 10, 10, None)),
        ("0.5 × 2 mm", ("mm", 0.5, 2, None)),
        ("4x4x50nm", ("nm", 4, 4, 50)),
        ("10,10,50nm", ("nm", 10, 10, 50)),
        ("0.5,0.25um", ("um", 0.5, 0.25, None)),
        ("254dpi", ("mm", 0.1, 0.1, None)),
    ],
)
def test_pixel_size_spellings(text, expected):
    assert get_sizes(parse_pixel_size(text)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.25", "and its unit"),
        (0.25, "and its unit"),
        ("-1um", "and its unit"),
        ("1x2x3x4um", "and its unit"),
        ("0um", "above 0"),
        ("1e999um", "finite"),
        ("1,5um", "ambiguous"),
        ("1,5x2um", "ambiguous"),
        ("0.1deg", "unknown unit 'deg'"),
    ],
)
def test_invalid_pixel_size_names_the_cause(text, message):
    with pytest.raises(SegsproutError, match=message):
        parse_pixel_size(text)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"unit": "micron", "spacing": 2.5}, ("um", 0.25, 0.5, 2.5)),
        ({"unit": "\\u00B5m"}, ("um", 0.25, 0.5, 1)),
        ({"unit": "nm", "zunit": "um", "spacing": -0.05}, ("nm", 0.25, 0.5, 50)),
        ({"unit": "pixel"}, ("px", 1, 1, None)),
        ({}, ("px", 1, 1, None)),
    ],
)
def test_imagej_calibration(tmp_path, metadata, expected):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, imagej=True, resolution=(4, 2), metadata={"axes": "ZYX", **metadata})
    calibration = read_calibration(tmp_path / "a.tif")
    assert get_sizes(calibration) == pytest.approx(expected)
    assert calibration.problem is None


def test_ome_sizes_default_to_micrometers_and_take_the_unit_of_x(tmp_path):
    metadata = {"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.3, "PhysicalSizeZ": 500, "PhysicalSizeZUnit": "nm"}
    tifffile.imwrite(tmp_path / "a.ome.tif", VOLUME, metadata={"axes": "ZYX", **metadata})
    assert get_sizes(read_calibration(tmp_path / "a.ome.tif")) == pytest.approx(("um", 0.2, 0.3, 0.5))


def test_ome_images_of_different_magnifications_are_uncalibrated(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for size in (0.2, 0.8):
            writer.write(VOLUME[0], metadata={"PhysicalSizeX": size, "PhysicalSizeY": size})
    calibration = read_calibration(tmp_path / "a.ome.tif")
    assert not calibration.is_calibrated
    assert "different pixel sizes" in calibration.problem


def test_print_resolution_is_no_calibration(tmp_path):
    for name in ("a.jpg", "a.png", "plain.tif"):
        Image.fromarray(VOLUME[0]).save(tmp_path / name, dpi=(300, 300))
        assert read_calibration(tmp_path / name) == Calibration()
    tifffile.imwrite(tmp_path / "imagej.tif", VOLUME[0], imagej=True, resolution=(300, 300), metadata={"unit": "inch"})
    assert read_calibration(tmp_path / "imagej.tif") == Calibration(problem="its 300 dpi is a print resolution")
    tifffile.imwrite(tmp_path / "a.ome.tif", VOLUME[0], metadata={"PhysicalSizeX": 352.778, "PhysicalSizeY": 352.778})
    assert read_calibration(tmp_path / "a.ome.tif") == Calibration(problem="its 72 dpi is a print resolution")


def test_orientation_swaps_the_pixel_width_and_height(tmp_path):
    options = {"imagej": True, "resolution": (4, 2), "metadata": {"unit": "um"}, "extratags": [(274, "H", 1, 6)]}
    tifffile.imwrite(tmp_path / "a.tif", VOLUME[0], **options)
    assert get_sizes(read_calibration(tmp_path / "a.tif"))[:3] == ("um", 0.5, 0.25)


def test_pixel_size_option_overrides_the_file_but_keeps_its_slice_spacing(tmp_path):
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 2}
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, imagej=True, resolution=(4, 4), metadata=metadata)
    calibration = read_calibration(tmp_path / "a.tif", parse_pixel_size("100nm"))
    assert get_sizes(calibration) == pytest.approx(("nm", 100, 100, 2000))
    assert read_calibration(tmp_path / "a.tif", parse_pixel_size("1x1x3um")).slice_spacing == 3


def test_corrupt_metadata_is_reported_as_a_problem(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME[0], description="<OME><Image></OME>", metadata=None)
    assert "cannot be read" in read_calibration(tmp_path / "a.tif").problem


@pytest.mark.parametrize(
    ("crs", "transform", "options", "unit", "pixel_area"),
    [
        ("EPSG:32633", (10, 0, 5e5, 0, -20, 5e6), {}, "m^2", 200),
        ("EPSG:32633", (10, 0, 5e5, 0, -20, 5e6), {"GEOTIFF_VERSION": "1.1"}, "m^2", 200),
        ("EPSG:27700", (3, 4, 4e5, 4, -3, 3e5), {}, "m^2", 25),
        ("EPSG:2263", (2, 0, 1e6, 0, -2, 2e5), {}, "ft^2", 4.000016),
        ("EPSG:2263", (2, 0, 1e6, 0, -2, 2e5), {"GEOTIFF_VERSION": "1.1"}, "px", 1),
        (None, (10, 0, 5e5, 0, -20, 5e6), {}, "px", 1),
    ],
)
def test_projected_geotiff(tmp_path, crs, transform, options, unit, pixel_area):
    calibration = write_geotiff(tmp_path / "a.tif", crs, transform, **options)
    assert (calibration.area_unit, calibration.pixel_area) == (unit, pytest.approx(pixel_area))
    assert (calibration.problem is None) == calibration.is_calibrated


@pytest.mark.parametrize("pixel_convention", ["Area", "Point"])
def test_map_coordinates_equal_those_of_gdal(tmp_path, pixel_convention):
    tags = {"AREA_OR_POINT": pixel_convention}
    calibration = write_geotiff(tmp_path / "a.tif", "EPSG:32633", (10, 0, 5e5, 0, -20, 5e6), tags=tags)
    assert calibration.projection.to_map_coordinates(2.5, 1.5) == (500_025, 4_999_970)


def test_pixels_in_degrees_sum_to_the_surface_of_the_earth(tmp_path):
    calibration = write_geotiff(tmp_path / "a.tif", "EPSG:4326", (1, 0, -180, 0, -1, 90), shape=(180, 360))
    assert calibration.unit == "m"
    assert calibration.compute_area(np.ones((180, 360), bool)) == pytest.approx(510_065_622e6, rel=1e-4)
    # The published lengths of a degree of longitude and of latitude at 60°.
    assert calibration.get_pixel_size(0, 30) == pytest.approx((55_800, 111_412), abs=1)


def test_web_mercator_gives_the_size_on_the_ground(tmp_path):
    northing_at_60_degrees = 6_378_137 * math.asinh(math.tan(math.radians(60)))
    calibration = write_geotiff(tmp_path / "a.tif", "EPSG:3857", (10, 0, 0, 0, -10, northing_at_60_degrees))
    assert get_sizes(calibration)[:3] == pytest.approx(("m", 5.01, 5.0), abs=0.01)
