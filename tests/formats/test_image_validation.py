"""Validation of image files before a run."""

import numpy as np
import pytest
import tifffile

from segsprout.formats import validate_images
from segsprout.imaging.sources import find_images


def test_notes_report_the_bands_stacks_and_value_range(dataset):
    tifffile.imwrite(dataset / "images/bands.tif", np.arange(3000, dtype=np.uint16).reshape(20, 30, 5))
    tifffile.imwrite(dataset / "images/pages.tif", np.zeros((2, 20, 30), np.uint8), photometric="minisblack")
    notes = "\n".join(validate_images(find_images(dataset / "images")).notes)
    assert all(
        text in notes for text in ("Of 5 bands, 1,2,3", "pages.tif with 2 slices", "its own range, between 0 and 2999")
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_truncated_image_is_reported_as_unreadable(dataset, suffix):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    content = dataset.write_file(f"images/complete.{suffix}", noise).read_bytes()
    dataset.write_file(f"images/truncated.{suffix}", content[: len(content) * 2 // 3])
    dataset.write_file(f"images/longer.{suffix}", content + b"a note from the camera")
    assert list(validate_images(find_images(dataset / "images")).unreadable) == [f"truncated.{suffix}"]
