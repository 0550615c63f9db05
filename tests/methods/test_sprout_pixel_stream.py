"""What the pixel stream adds to sprout, with the real backbone: other bands, thin lines, and probabilities."""

import json

import cv2
import numpy as np
import pytest
import synthetic_data

import segsprout


def compute_iou(mask, expected, class_id=1):
    return ((mask == class_id) & (expected == class_id)).sum() / ((mask == class_id) | (expected == class_id)).sum()


def make_infrared_scene(seed):
    """Return a 16-bit image of 6 bands in which the discs differ from the background only in the last, and its mask."""
    mask = (synthetic_data.make_scene(4 * seed, (72, 96))[1] == 1).astype(np.uint8)
    bands = np.random.default_rng(seed).normal(1000, 100, (*mask.shape, 6))
    bands[..., 5] += 500 * mask.astype(float)
    return bands.astype(np.uint16), mask


def make_line_scene(seed, shape=(160, 200)):
    """Return a noisy gray image with dark lines that are 3 pixels wide, and its mask."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, np.uint8)
    for start, end in (rng.random((4, 2, 2)) * shape[::-1]).astype(int).tolist():
        cv2.line(mask, start, end, 1, thickness=2)
    return rng.normal(150 - 60 * mask.astype(float), 15).clip(0, 255).astype(np.uint8), mask


def make_line_scribbles(mask):
    """Scribble the centers of the lines, and rows of the background that keep away from them."""
    scribbles = np.full(mask.shape, 255, np.uint8)
    scribbles[10::30][cv2.dilate(mask, np.ones((21, 21), np.uint8))[10::30] == 0] = 0
    scribbles[cv2.erode(mask, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) == 1] = 1
    return scribbles


@pytest.mark.parametrize("image_count", [1, 3])
@pytest.mark.parametrize("kind", ["masks", "scribbles"])
def test_class_that_differs_only_in_a_later_band_is_found(kind, image_count):
    images, masks = zip(*map(make_infrared_scene, range(image_count)), strict=True)
    labels = masks if kind == "masks" else list(map(synthetic_data.make_scribbles, masks))
    model = segsprout.learn(images, classes=["ground", "disc"], quality="fast", **{kind: labels})
    image, expected = make_infrared_scene(9)
    assert compute_iou(model.predict(image), expected) > 0.85


def test_added_boxes_do_not_disable_the_pixel_classifier():
    images, masks = zip(*map(make_infrared_scene, range(4)), strict=True)
    statistics = cv2.connectedComponentsWithStats(masks[3])[2][1:].tolist()
    boxes = {"3": [("disc", x, y, x + width, y + height) for x, y, width, height, _ in statistics]}
    scribbles = {str(index): synthetic_data.make_scribbles(masks[index]) for index in range(3)}
    model = segsprout.learn(images, scribbles=scribbles, boxes=boxes, classes=["ground", "disc"], quality="fast")
    image, expected = make_infrared_scene(9)
    assert compute_iou(model.predict(image), expected) > 0.85


@pytest.mark.parametrize(("mask_count", "min_iou"), [(0, 0.5), (1, 0.75)])
def test_scribbles_do_not_widen_thin_lines_to_a_patch(mask_count, min_iou):
    """A line as wide as a patch would have an IoU of about 0.25. Only a mask shows exactly where it ends."""
    images, masks = zip(*map(make_line_scene, range(3)), strict=True)
    names = [str(index) for index in range(3)]
    model = segsprout.learn(
        images,
        masks=dict(zip(names[:mask_count], masks, strict=False)),
        scribbles=dict(zip(names[mask_count:], map(make_line_scribbles, masks[mask_count:]), strict=True)),
        classes=["ground", "line"],
    )
    image, expected = make_line_scene(9)
    assert compute_iou(model.predict(image), expected) > min_iou


def test_two_scribbled_images_of_different_exposure_keep_the_pixel_classifier():
    images, masks = zip(*map(make_line_scene, range(2)), strict=True)
    images = [images[0], cv2.add(images[1], 60)]
    scribbles = list(map(make_line_scribbles, masks))
    model = segsprout.learn(images, scribbles=scribbles, classes=["ground", "line"], quality="fast")
    assert model.metadata["state"]["choices"]["pixel_stream_weight"] >= 0.15


@pytest.mark.parametrize("start_kind", ["masks", "scribbles"])
def test_a_box_around_thin_lines_does_not_teach_that_they_fill_it(start_kind):
    images, masks = zip(*map(make_line_scene, range(4)), strict=True)
    labels = masks[:3] if start_kind == "masks" else map(make_line_scribbles, masks[:3])
    options = {start_kind: dict(zip("012", labels, strict=True)), "classes": ["ground", "line"], "quality": "fast"}
    image, expected = make_line_scene(9)
    iou_before = compute_iou(segsprout.learn(images, **options).predict(image), expected)
    model = segsprout.learn(images, boxes={"3": [("line", 0, 0, 200, 160)]}, **options)
    assert compute_iou(model.predict(image), expected) > iou_before - 0.05


def test_thin_lines_in_a_large_image_are_decoded_at_full_resolution():
    images, masks = zip(*(make_line_scene(seed, (900, 1200)) for seed in range(3)), strict=True)
    model = segsprout.learn(images[:2], masks=masks[:2], classes=["ground", "line"], quality="fast")
    assert compute_iou(model.predict(images[2]), masks[2]) > 0.8


def test_probabilities_sum_to_one_and_give_the_mask(project):
    model = segsprout.learn(project.images, masks=project.masks, classes=project.classes, quality="fast")
    probabilities = model.predict_proba(project.images / "07.png")
    assert probabilities.sum(axis=2) == pytest.approx(1, abs=1e-4)
    assert np.array_equal(probabilities.argmax(axis=2), model.predict(project.images / "07.png"))


def test_summary_says_what_the_labels_chose(project):
    segsprout.run(project.images, project.out, masks=project.masks, classes=project.classes, quality="fast")
    choices = json.loads((project.out / "summary.json").read_text())["choices"]
    assert choices["token_stream_weight"] + choices["pixel_stream_weight"] == pytest.approx(1)
