"""`export --val-fraction`."""

import json

import cv2
import numpy as np
import pytest
import yaml
from stack_files import CLASSES, write_stack
from synthetic_data import save_image

import segsprout
from segsprout import SegsproutError
from segsprout.core.executor import ThreadExecutor
from segsprout.evaluation import near_duplicates
from segsprout.evaluation.training_split import split_training_set
from segsprout.imaging.sources import find_images


def make_texture(seed, width=48):
    """Return (48, width, 3) smooth random colors."""
    colors = np.random.default_rng(seed).integers(0, 256, (4, width // 12, 3), np.uint8)
    return cv2.resize(colors, (width, 48), interpolation=cv2.INTER_LINEAR)


def write_pan(path, seed, frame_count, speed=6):
    texture = make_texture(seed, 48 + speed * frame_count)
    frames = [texture[:, speed * index : speed * index + 48] for index in range(frame_count)]
    write_stack(path, np.array(frames), photometric="rgb")


def split_directory(directory, fraction, rare_names=()):
    """Return the training names, the validation names and the messages. `rare_names` have a class of their own."""
    images = find_images(directory / "images")
    for class_id in (0, 1):
        save_image(directory / f"{class_id}.png", np.full((48, 48), class_id, np.uint8))
    mask_paths = {image.name: directory / f"{int(image.name in rare_names)}.png" for image in images}
    split = split_training_set(images, mask_paths, fraction, ThreadExecutor())
    training, validation = (
        sorted(name for name, value in split.subsets.items() if value == subset) for subset in ("train", "val")
    )
    return training, validation, " ".join(split.messages)


def test_near_duplicates_stay_on_one_side_and_the_fraction_is_met(tmp_path, monkeypatch):
    monkeypatch.setattr(near_duplicates, "_CHUNK_ROWS", 7)
    for seed in range(20):
        save_image(tmp_path / f"images/a/{seed}.png", make_texture(seed))
        save_image(tmp_path / f"images/b/{seed}.jpg", make_texture(seed)[:, ::-1].copy())
    training, validation, _ = split_directory(tmp_path, 0.25)
    assert (len(training), len(validation)) == (30, 10)
    assert not {name[2:-4] for name in training} & {name[2:-4] for name in validation}


def test_the_only_image_of_a_class_is_trained_on(tmp_path):
    for seed in range(5):
        save_image(tmp_path / f"images/{seed}.png", make_texture(seed))
    _, [name], _ = split_directory(tmp_path, 0.2)
    training, validation, _ = split_directory(tmp_path, 0.2, rare_names=[name])
    assert name in training
    assert len(validation) == 1


def test_whole_stacks_are_held_out_if_they_come_close_to_the_fraction(tmp_path):
    for seed in range(3):
        write_pan(tmp_path / f"images/{seed}.tif", seed, 10)
    training, validation, _ = split_directory(tmp_path, 0.2)
    assert (len(training), len(validation)) == (20, 10)
    assert len({name.partition("/")[0] for name in validation}) == 1


def test_a_single_sequence_is_cut_with_a_gap(tmp_path):
    write_pan(tmp_path / "images/a.tif", 0, 60)
    training, validation, message = split_directory(tmp_path, 0.2)
    assert [int(name[-6:]) for name in validation] == list(range(49, 61))
    assert 35 <= len(training) <= int(training[-1][-6:]) <= 45
    assert f"both sets: {48 - len(training)}." in message


def test_a_time_series_of_volumes_is_cut_between_time_points(tmp_path):
    volumes = np.array([make_texture(seed) for seed in range(20)]).reshape(4, 5, 48, 48, 3)
    write_stack(tmp_path / "images/a.tif", volumes, photometric="rgb", ome=True, metadata={"axes": "ZTYXS"})
    training, validation, _ = split_directory(tmp_path, 0.2)
    assert [{(int(name[-6:]) - 1) % 5 for name in names} for names in (training, validation)] == [{0, 1, 2}, {4}]


def test_a_fixed_camera_is_split_by_order_with_a_warning(tmp_path):
    write_pan(tmp_path / "images/a.tif", 0, 20, speed=0)
    training, validation, message = split_directory(tmp_path, 0.2)
    assert (len(training), len(validation)) == (15, 4)
    assert "Most frames look alike" in message


def test_copies_of_two_images_are_split_by_image(tmp_path):
    for index in range(20):
        save_image(tmp_path / f"images/{index:02d}.png", make_texture(index % 2))
    training, validation, _ = split_directory(tmp_path, 0.1)
    assert [len({int(name[:2]) % 2 for name in names}) for names in (training, validation)] == [1, 1]
    assert len(training) == len(validation) == 10


def test_copies_of_one_image_cannot_be_split(tmp_path):
    for index in range(4):
        save_image(tmp_path / f"images/{index}.png", make_texture(0))
    with pytest.raises(SegsproutError, match="all are near-duplicates"):
        split_directory(tmp_path, 0.25)


@pytest.fixture
def output_directory(tmp_path, fake_method):
    for seed in range(8):
        save_image(tmp_path / f"images/{seed}.png", make_texture(seed))
    masks = {"0.png": (make_texture(0)[..., 0] > 128).astype(np.uint8)}
    segsprout.run(tmp_path / "images", tmp_path / "out", masks=masks, classes=CLASSES)
    return tmp_path / "out"


def list_yolo_stems(directory, subset):
    image_directory = directory / yaml.safe_load((directory / "data.yaml").read_text())[subset]
    stems = sorted(path.stem for path in image_directory.iterdir())
    [label_directory] = [path for path in (directory / "labels", directory / "masks") if path.exists()]
    assert sorted(path.stem for path in (label_directory / subset).iterdir()) == stems
    return stems


def list_coco_stems(directory, subset):
    images = json.loads((directory / f"annotations/instances_{subset}.json").read_text())["images"]
    assert all((directory / "images" / subset / image["file_name"]).is_file() for image in images)
    return [image["file_name"].removesuffix(".png") for image in images]


def test_every_format_writes_the_same_split_and_reads_back(output_directory, tmp_path):
    readers = {
        "yolo": list_yolo_stems,
        "yolo-semantic": list_yolo_stems,
        "coco": list_coco_stems,
        "voc": lambda directory, subset: (directory / f"ImageSets/Segmentation/{subset}.txt").read_text().split(),
        "tiff": lambda directory, subset: sorted(path.stem for path in (directory / subset).glob("*.tif")),
    }
    splits = []
    for format_name, list_stems in readers.items():
        segsprout.export(output_directory, format_name, tmp_path / format_name, val_fraction=0.25)
        splits.append([list_stems(tmp_path / format_name, subset) for subset in ("train", "val")])
        assert len(segsprout.check(tmp_path / "images", masks=tmp_path / format_name).labels.images) == 8
    training, validation = splits[0]
    assert (len(validation), sorted(training + validation)) == (2, list("01234567"))
    assert splits == [splits[0]] * len(readers)


def test_invalid_requests_are_refused(output_directory, tmp_path):
    for fraction in (0, 1.0, 20, float("nan"), "0.2"):
        with pytest.raises(SegsproutError, match="between 0 and 1"):
            segsprout.export(output_directory, "yolo", tmp_path / "export", val_fraction=fraction)
    with pytest.raises(SegsproutError, match="one file cannot hold"):
        segsprout.export(output_directory, "coco", tmp_path / "export.json", val_fraction=0.2)
