"""`areas.csv`, and the areas in the summary and the report."""

import json
import re
import shutil
from contextlib import closing

import numpy as np
import pytest
import tifffile
from synthetic_data import CLASSES, read_image, render_image, save_image

import segsprout
from segsprout import SegsproutError
from segsprout.evaluation.text_report import format_summary
from segsprout.formats import read_csv
from segsprout.jobs import areas
from segsprout.jobs.model import Model
from segsprout.storage.manifest import Manifest

pytestmark = pytest.mark.usefixtures("fake_method")


def make_mask():
    """Two squares of class 1, of 100 and 36 pixels, at the size at which the fake method is exact."""
    mask = np.zeros((64, 64), np.uint8)
    mask[2:12, 2:12] = mask[30:36, 40:46] = 1
    return mask


@pytest.fixture
def model(fake_method) -> Model:
    mask = make_mask()
    mask[50:] = 2
    return segsprout.learn([render_image(mask)], masks=[mask], classes=CLASSES)


def read_areas(output_directory, image_name):
    return {row["class"]: row for row in read_csv(output_directory / "areas.csv") if row["image"] == image_name}


def assert_areas_match_masks(output_directory):
    rows = read_csv(output_directory / "areas.csv")
    assert len(rows) == len(CLASSES) * len(list((output_directory / "masks").iterdir()))
    for row in rows:
        mask = read_image(output_directory / "masks" / row["image"])
        assert int(row["pixel_count"]) == np.count_nonzero(mask == CLASSES.index(row["class"]))


def run_project(project, **options):
    return segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes, **options)


def test_every_class_has_a_row_with_exact_values(tmp_path, model):
    save_image(tmp_path / "images/=a.png", render_image(make_mask()))
    summary = segsprout.apply(model, tmp_path / "images", tmp_path / "out")
    assert (tmp_path / "out/areas.csv").read_text().splitlines() == [
        "image,slice,class,pixel_count,fraction,area,unit,object_count",
        "'=a.png,,background,3960,0.966796875,3960,px,1",
        "'=a.png,,disc,136,0.033203125,136,px,2",
        "'=a.png,,bar,0,0,0,px,0",
    ]
    assert (summary["pixel_size"], summary["warnings"]) == (None, [])


def test_pixel_size_changes_the_areas_without_predicting_or_decoding_a_mask(tmp_path, model, monkeypatch):
    save_image(tmp_path / "images/a.png", render_image(make_mask()))
    segsprout.apply(model, tmp_path / "images", tmp_path / "out")
    monkeypatch.delattr(areas, "read_output_mask")
    summary = segsprout.apply(model, tmp_path / "images", tmp_path / "out", pixel_size="0.1x0.3mm")
    row = read_areas(tmp_path / "out", "a.png")["disc"]
    assert (row["area"], row["unit"], summary["counts"]["made"]) == ("4.08", "mm^2", 0)
    assert "4.08 mm²" in (tmp_path / "out/report.html").read_text()


def test_invalid_pixel_size_stops_before_any_work(project, fake_method):
    with pytest.raises(SegsproutError, match="--pixel-size"):
        run_project(project, pixel_size="0.25")
    assert not project.out.exists()
    assert fake_method.get_calls() == []


def test_slices_have_the_calibration_of_their_file_and_other_images_a_warning(tmp_path, model):
    save_image(tmp_path / "images/photo.png", render_image(make_mask()))
    volume = render_image(np.stack([make_mask(), make_mask() * 0]))
    metadata = {"axes": "ZYXS", "unit": "um"}
    tifffile.imwrite(tmp_path / "images/stack.tif", volume, imagej=True, resolution=(2, 4), metadata=metadata)
    summary = segsprout.apply(model, tmp_path / "images", tmp_path / "out")
    rows = [row for row in read_csv(tmp_path / "out/areas.csv") if row["class"] == "disc"]
    assert [(row["image"], row["slice"], row["area"], row["unit"]) for row in rows] == [
        ("photo.png", "", "136", "px"),
        ("stack.tif", "1", "17", "um^2"),
        ("stack.tif", "2", "0", "um^2"),
    ]
    (warning,) = summary["warnings"]
    assert re.match(r"Measured 1 image in pixels.*: photo.png", warning)
    assert "Total area" not in (tmp_path / "out/report.html").read_text()


def test_no_data_is_not_counted_and_degrees_become_square_meters(tmp_path, model):
    rasterio = pytest.importorskip("rasterio")
    pixels = render_image(make_mask())
    pixels[48:] = 0
    (tmp_path / "images").mkdir()
    profile = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -1, 64), "nodata": 0, "dtype": "uint8"}
    for name, values in {"map.tif": pixels, "empty.tif": pixels * 0}.items():
        with rasterio.open(tmp_path / "images" / name, "w", "GTiff", 64, 64, 3, **profile) as dataset:
            dataset.write(values.transpose(2, 0, 1))
    segsprout.apply(model, tmp_path / "images", tmp_path / "out")
    row = read_areas(tmp_path / "out", "map.tif")["disc"]
    assert float(row["fraction"]) == pytest.approx(136 / (48 * 64))
    # On a sphere, a cell's area is R² × its longitudes × the difference of the sines of its latitudes.
    sines = np.sin(np.radians([62, 52, 34, 28]))
    expected = 6_371_007**2 * np.radians(10 * (sines[0] - sines[1]) + 6 * (sines[2] - sines[3]))
    assert (float(row["area"]), row["unit"]) == (pytest.approx(expected, rel=0.005), "m^2")
    assert [row["fraction"] for row in read_areas(tmp_path / "out", "empty.tif").values()] == ["0"] * 3


def test_a_tiled_image_is_measured_at_its_full_size(tmp_path, model):
    save_image(tmp_path / "images/a.bmp", render_image(make_mask()).repeat(33, axis=0).repeat(33, axis=1))
    segsprout.apply(model, tmp_path / "images", tmp_path / "out")
    row = read_areas(tmp_path / "out", "a.bmp")["disc"]
    assert int(row["pixel_count"]) == np.count_nonzero(read_image(tmp_path / "out/masks/a.png") == 1)
    assert (int(row["pixel_count"]), row["object_count"]) == (pytest.approx(136 * 33**2, rel=0.15), "2")


def test_areas_follow_edited_added_and_removed_masks(project):
    run_project(project)
    mask = read_image(project.out / "masks/06.png")
    mask[:4] = 255
    mask[-2:] = 1
    save_image(project.out / "masks/06.png", mask)
    (project.images / "07.png").unlink()
    run_project(project)
    assert_areas_match_masks(project.out)
    shutil.copy(project.images / "05.png", project.images / "new.png")
    assert run_project(project)["counts"]["made"] == 1
    assert_areas_match_masks(project.out)


def test_masks_without_stored_counts_are_measured_from_their_files(project):
    run_project(project)
    expected = (project.out / "areas.csv").read_text()
    with closing(Manifest(project.out / ".segsprout/ledger.sqlite")) as manifest:
        for record in list(manifest.iter_records()):
            tags, statistics = json.loads(record.prediction_json)
            del statistics["class_counts"]
            manifest.update_record(record.mask_path, prediction_json=json.dumps([tags, statistics]))
    assert run_project(project)["counts"]["made"] == 0
    assert (project.out / "areas.csv").read_text() == expected


def test_the_report_shows_the_shares_of_each_image_and_the_labelled_images(project):
    summary = run_project(project, scribbles=project.scribbles)
    report = (project.out / "report.html").read_text()
    masks = np.array([read_image(path) for path in sorted((project.out / "masks").iterdir())])
    disc_shares = 100 * (masks == 1).mean(axis=(1, 2))
    assert summary["review"]["classes"][1]["share"] == round(disc_shares.mean(), 2)
    assert re.search(rf"<tr><td>06.png</td>.*disc {disc_shares[6]:.1f}%", report)
    assert f">{np.median(disc_shares):.1f}%<" in report.split('id="distributions"')[1]
    assert f">0% to {disc_shares.max():.1f}%<" in report
    captions = re.findall(r'<span>(\d\d).png</span><span class="muted">(.*?)<', report.split('id="annotated"')[1])
    assert [caption for _, caption in captions[:5]] == ["your mask"] * 3 + ["from your scribbles"] * 2


def test_area_bias_shows_masks_that_are_drawn_smaller_than_the_objects(tmp_path):
    images, masks = [], []
    for index in range(4):
        mask = np.zeros((64, 64), np.uint8)
        mask[4 + 12 * index :][:10, 8 * index :][:, :30] = 1
        images.append(render_image(mask, index))
        mask[:, 8 * index + 24 :] = 0
        masks.append(mask)
    options = {"masks": masks, "classes": CLASSES[:2]}
    summary = segsprout.run(images, tmp_path / "out", **options)
    assert summary["review"]["classes"][1]["area_bias"]["value"] == pytest.approx(25, abs=0.1)
    assert re.search(r"\n  disc .*\+25.0% \(\+25 to \+25\)", "\n".join(format_summary(summary)))
    assert "+25.0%" in (tmp_path / "out/report.html").read_text()
    summary = segsprout.run(images, tmp_path / "out", threshold={"disc": 0.4}, **options)
    assert summary["review"]["classes"][1]["area_bias"] is None
