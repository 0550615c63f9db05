"""Scoring predicted masks against ground truth."""

import csv
import sys

import numpy as np
import pytest
from synthetic_data import save_image

import segsprout
from segsprout.cli import main


def test_score_supports_large_16_bit_class_ids(tmp_path):
    save_image(tmp_path / "truth/a.png", np.array([[0, 0, 60_000, 60_000, 65_535]], np.uint16))
    save_image(tmp_path / "predicted/a.png", np.array([[0, 60_000, 60_000, 60_000, 0]], np.uint16))
    report = segsprout.score(tmp_path / "predicted", tmp_path / "truth")
    assert (report.pixel_accuracy, report.class_accuracy) == (75, 75)
    assert report.mean_iou == pytest.approx(100 * (1 / 2 + 2 / 3) / 2)


@pytest.fixture
def scored_masks(tmp_path):
    """In a.png, class 1 has 2 true positives, 1 false positive and 2 false negatives. In b.png it is only predicted."""
    masks = {"=a.png": ([0, 0, 1, 1, 1, 1, 2], [0, 1, 1, 1, 0, 0, 0]), "b.png": ([0, 0, 0, 0], [0, 0, 0, 1])}
    for name, (truth, predicted) in masks.items():
        save_image(tmp_path / "truth" / name, np.uint8([truth]))
        save_image(tmp_path / "predicted" / name, np.uint8([predicted]))
    (tmp_path / "predicted/classes.txt").write_text("background\ncrack\nspall\n")
    return tmp_path / "predicted", tmp_path / "truth"


def test_dice_precision_and_recall_of_the_pooled_pixels(scored_masks):
    report = segsprout.score(*scored_masks)
    expected = {"iou": 100 / 3, "dice": 50, "precision": 50, "recall": 50, "accuracy": 50}
    assert report.classes["crack"] == pytest.approx(expected)
    assert report.classes["spall"] == dict.fromkeys(expected, 0)
    assert report.mean_dice == pytest.approx((800 / 13 + 50 + 0) / 3)
    assert report.per_image == []


def test_the_command_prints_a_csv_row_for_each_image(scored_masks, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["segsprout", "score", *map(str, scored_masks), "--per-image"])
    with pytest.raises(SystemExit, match="0"):
        main()
    first, second = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [first[key] for key in ("image", "precision_crack", "recall_crack")] == ["'=a.png", "66.67", "50.0"]
    assert [second[key] for key in ("mean_iou", "dice_crack", "dice_spall")] == ["75.0", "0.0", ""]
