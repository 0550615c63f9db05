"""The `tiff` export of stacks and videos, read back with tifffile."""

import numpy as np
import pytest
import tifffile
from stack_files import CLASSES, keep_slices, make_image_volume, make_label_volume, write_stack, write_video

import segsprout

LABELS = make_label_volume(6)
VOLUME = make_image_volume(6)


@pytest.fixture
def export_volume(tmp_path, fake_method):
    """Return a function that predicts a file, exports it, and returns the `TiffFile` of the label volume."""
    model = segsprout.learn([VOLUME[0]], masks=[LABELS[0]], classes=CLASSES)

    def export(path, doubtful=None, **options):
        segsprout.apply(model, path, tmp_path / "out", **options)
        segsprout.export(tmp_path / "out", "tiff", tmp_path / "export", doubtful=doubtful)
        assert [entry.name for entry in tmp_path.glob("export/**/*.tif")] == [f"{path.stem}.tif"]
        return tifffile.TiffFile(tmp_path / "export" / f"{path.stem}.tif")

    return export


def test_an_imagej_hyperstack_keeps_its_axes_and_calibration(export_volume, tmp_path):
    calibration = {"unit": "micron", "spacing": 0.5, "finterval": 2.5, "tunit": "min"}
    pixels = np.repeat(VOLUME.reshape(2, 3, 1, 48, 64), 3, axis=2)
    metadata = {"axes": "TZCYX", **calibration}
    path = write_stack(tmp_path / "a.tif", pixels, imagej=True, resolution=((10, 3), (4, 1)), metadata=metadata)
    with export_volume(path) as tiff:
        assert tiff.series[0].axes == "TZYX"
        assert np.array_equal(tiff.asarray(), LABELS.reshape(2, 3, 48, 64))
        assert calibration.items() <= tiff.imagej_metadata.items()
        assert tiff.pages.first.resolution == (10 / 3, 4)
    labels = segsprout.check(path, masks=tmp_path / "export").labels
    assert labels.classes.names == tuple(CLASSES)
    assert np.array_equal([annotations.mask() for annotations in labels.images.values()], LABELS)


def test_an_ome_tiff_keeps_its_positions_axes_and_calibration(export_volume, tmp_path):
    calibration = {"PhysicalSizeX": 4.0, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.004, "PhysicalSizeZ": 0.05}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for volume in (VOLUME, VOLUME[::-1]):
            metadata = {"axes": "ZTYX", "TimeIncrement": 3.0, **calibration}
            writer.write(volume.reshape(2, 3, 48, 64), photometric="minisblack", metadata=metadata)
    with export_volume(tmp_path / "a.ome.tif", frame_step=2) as tiff:
        images = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]
        for series, labels, image in zip(tiff.series, (LABELS, LABELS[::-1]), images, strict=True):
            assert series.axes == "ZTYX"
            assert np.array_equal(series.asarray(), labels.reshape(2, 3, 48, 64)[:, ::2])
            assert {**calibration, "TimeIncrement": 6}.items() <= image["Pixels"].items()


def test_a_video_gives_a_time_series_with_the_interval_of_its_frames(export_volume, tmp_path):
    with export_volume(write_video(tmp_path / "a.mp4", VOLUME, qp=0), frame_step=2) as tiff:
        assert tiff.series[0].axes == "TYX"
        assert np.array_equal(tiff.asarray(), LABELS[::2])
        assert tiff.imagej_metadata["finterval"] == pytest.approx(2 / 25)


def test_pixel_size_calibrates_plain_pages(export_volume, tmp_path):
    with export_volume(write_stack(tmp_path / "a.tif", VOLUME), pixel_size="4x5x50nm") as tiff:
        assert tiff.series[0].axes == "ZYX"
        assert (tiff.imagej_metadata["unit"], tiff.imagej_metadata["spacing"]) == ("nm", 50)
        assert tiff.pages.first.resolution == (1 / 4, 1 / 5)


def test_a_single_calibrated_image_keeps_its_pixel_size(export_volume, tmp_path):
    metadata = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
    with export_volume(write_stack(tmp_path / "a.tif", VOLUME[0], ome=True, metadata=metadata)) as tiff:
        assert np.array_equal(tiff.asarray(), LABELS[0])
        assert (tiff.imagej_metadata["unit"], tiff.pages.first.resolution) == ("micron", (4, 2))


def test_slices_that_are_not_exported_are_unlabelled(export_volume, tmp_path):
    with export_volume(write_stack(tmp_path / "a.tif", VOLUME), doubtful=2) as tiff:
        volume = tiff.asarray()
    is_exported = (volume != 255).any(axis=(1, 2))
    assert is_exported.sum() == 2
    assert np.array_equal(volume[is_exported], LABELS[is_exported])


def test_pages_of_different_sizes_are_series(export_volume, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(VOLUME[0])
        writer.write(VOLUME[1, :, :32])
    with export_volume(tmp_path / "a.tif") as tiff:
        assert [series.asarray().tolist() for series in tiff.series] == [LABELS[0].tolist(), LABELS[1, :, :32].tolist()]


@pytest.mark.parametrize("format_name", ["voc", "cvat", "coco", "labelme", "label-studio", "yolo", "yolo-semantic"])
def test_other_formats_read_back_onto_the_same_slices(tmp_path, fake_method, format_name):
    write_stack(tmp_path / "images/a.tif", VOLUME[:3])
    write_video(tmp_path / "images/b.mp4", VOLUME[3:], qp=0)
    segsprout.run(tmp_path / "images", tmp_path / "out", masks={"a": keep_slices(LABELS[:3], 2)}, classes=CLASSES)
    segsprout.export(tmp_path / "out", format_name, tmp_path / "export")
    if format_name == "label-studio":
        # Label Studio turns the predictions into annotations when a person accepts them.
        path = tmp_path / "export/tasks.json"
        path.write_text(path.read_text().replace('"predictions"', '"annotations"'))
    labels = segsprout.check(tmp_path / "images", masks=tmp_path / "export", classes=CLASSES).labels
    assert np.array_equal([annotations.mask() for annotations in labels.images.values()], LABELS)
