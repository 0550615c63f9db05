"""Extracting windows with their bands and validity."""

import tracemalloc

import cv2
import numpy as np
import pytest
import tifffile

from segsprout.core.cache import FeatureCache
from segsprout.imaging import color_conversion, raster, window_decoder
from segsprout.imaging.sources import FileImage, ImageSettings
from segsprout.imaging.window_decoder import WindowDecoder
from segsprout.imaging.windows import ImageCrop, Window, make_tile_grid


def write_image(directory, values):
    tifffile.imwrite(
        directory / "a.tif", values, photometric="minisblack", planarconfig="contig", rowsperstrip=4, compression="zlib"
    )
    return FileImage("a", directory / "a.tif", ImageSettings(value_range=(0, 255)))


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr(raster, "STRIP_PIXELS", 500)


@pytest.mark.parametrize("max_resident_values", [0, 1 << 20])
def test_windows_in_any_order_match_area_resizing(tmp_path, monkeypatch, max_resident_values):
    monkeypatch.setattr(window_decoder, "_MAX_RESIDENT_VALUES", max_resident_values)
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 255, (70, 50, 4)).astype(np.float32)
    decoder = WindowDecoder(write_image(tmp_path, values))
    windows = [Window(0, 0, 70, 50, (23, 17)), Window(9, 0, 40, 50, (20, 25)), Window(5, 3, 41, 37, (13, 30))]
    windows += make_tile_grid((70, 50), (20, 20), overlap=0.25)
    for index in [*range(len(windows)), *rng.integers(len(windows), size=40)]:
        window = windows[index]
        expected = cv2.resize(window.crop_array(values), window.output_shape[::-1], interpolation=cv2.INTER_AREA)
        assert np.allclose(decoder.extract_window(window).bands, expected, atol=0.01)


def test_nodata_does_not_darken_downscaled_pixels(tmp_path):
    values = np.full((4, 6, 2), 100, np.float32)
    values[:, :3] = np.nan
    cache = FeatureCache(tmp_path / "cache")
    crop = ImageCrop("a", write_image(tmp_path, values), Window(0, 0, 4, 6, (2, 3)), cache)
    for decoded in (crop.decode(), crop.decode()):
        assert decoded.is_valid.tolist() == [[False, True, True]] * 2
        assert decoded.rgb[..., 0].tolist() == [[0, 100, 100]] * 2
        assert np.allclose(decoded.bands[:, 1:], 100)


def test_reading_only_the_rgb_of_a_crop_decodes_a_large_file_once(tmp_path, monkeypatch):
    monkeypatch.setattr(window_decoder, "_MAX_RESIDENT_VALUES", 0)
    values = np.random.default_rng(0).uniform(0, 255, (20, 30, 4)).astype(np.float32)
    values[:5] = np.nan
    crop = ImageCrop("a", write_image(tmp_path, values), Window(0, 0, 20, 30, (10, 15)))
    expected = crop.decode().rgb
    monkeypatch.setattr(FileImage, "decode_strips", lambda image: iter(()))
    assert np.array_equal(crop.read(), expected)


def test_the_bands_of_a_large_image_are_never_all_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(window_decoder, "_MAX_RESIDENT_VALUES", 0)
    monkeypatch.setattr(color_conversion, "_MAX_BUFFERED_BYTES", 0)
    values = np.ones((1000, 100, 20), np.float32)
    image = write_image(tmp_path, values)
    tracemalloc.start()
    decoder = WindowDecoder(image)
    for window in [Window.from_image_shape(image.shape, 1000), *make_tile_grid(image.shape, (50, 50), overlap=0.25)]:
        decoder.extract_window(window)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < values.nbytes / 4
