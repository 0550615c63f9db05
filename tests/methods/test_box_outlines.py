"""Training masks from boxes. The fake SAM takes the whole box as the object."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic_data
from fake_sam import FakeSam2Model

from segsprout.core.annotations import Box, DatasetAnnotations, ImageAnnotations
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.core.executor import ThreadExecutor
from segsprout.imaging.sources import ArrayImage
from segsprout.methods import sprout
from segsprout.methods.base import FeatureContext, MethodSettings
from segsprout.methods.sprout.config import QUALITY_PRESETS
from segsprout.methods.sprout.weak_supervision import box_outlines

CLASSES = ClassTable(("disc", "background", "bar"))
IMAGES = [ArrayImage(str(index), synthetic_data.make_scene(index)[0]) for index in range(3)]
DISC_BOX = ImageAnnotations(boxes=(Box(0, 8, 12, 40, 36),))
BAR_BOX = ImageAnnotations(boxes=(Box(2, 0, 0, 16, 12),))
SHAPE = IMAGES[0].shape[:2]
BAR_PIXELS = np.full(SHAPE, 2, np.uint8)
THIN_BAR_PIXELS = np.where(np.indices(SHAPE)[0] % 24 == 0, 2, 1).astype(np.uint8)
SHORT_BAR_PIXELS = np.where(np.indices(SHAPE)[1] < 4, THIN_BAR_PIXELS, 1).astype(np.uint8)
QUICK_CONFIG = (
    QUALITY_PRESETS["fast"]
    .replace_field("token_classifier.step_count", 20)
    .replace_field("token_classifier.augmented_image_count", 2)
    .replace_field("pixel_stream.step_count", 20)
)


@pytest.fixture(autouse=True)
def model(monkeypatch):
    model = FakeSam2Model()
    monkeypatch.setattr(box_outlines, "Sam2Model", lambda runtime: model)
    return model


def make_annotations(labels, classes=CLASSES):
    return DatasetAnnotations(classes, {str(index): item for index, item in enumerate(labels)})


def add_outlines(labels, classes=CLASSES, max_image_count=50):
    """Return the names of the images that got a mask."""
    annotations = make_annotations(labels, classes)
    config = QUICK_CONFIG.replace_field("weak_supervision.outlined_image_count", max_image_count)
    result, _ = box_outlines.add_box_outlines(IMAGES, annotations, config, FeatureContext(), ThreadExecutor(1))
    return [name for name, item in result.images.items() if item != annotations.images[name]]


def test_smaller_boxes_lie_on_top_and_the_rest_is_background(model):
    boxes = [Box(2, 16, 18, 24, 24), Box(0, -8, 12, 40, 99), Box(2, 70, 0, 80, 9)]
    expected = np.ones((48, 64))
    expected[12:, :40] = 0
    expected[18:24, 16:24] = 2
    assert np.array_equal(box_outlines.outline_boxes(model, IMAGES[0].read(), boxes, CLASSES), expected)


def test_a_box_in_which_nothing_is_found_is_unlabeled(model):
    model.predict_logits = lambda *arguments: np.full((8, 8), -1, np.float32)
    label_map = box_outlines.outline_boxes(model, IMAGES[0].read(), DISC_BOX.boxes, CLASSES)
    assert (label_map[12:36, 8:40] == 255).all()
    assert (label_map == 1).sum() == 48 * 64 - 24 * 32


@pytest.mark.parametrize(
    ("labels", "expected_names"),
    [
        ([DISC_BOX, BAR_BOX], ["0", "1"]),
        ([replace(DISC_BOX, tags=frozenset({0})), ImageAnnotations(tags=frozenset())], ["0"]),
        # Image 0 contains a bar that has no box.
        ([replace(DISC_BOX, tags=frozenset({2})), BAR_BOX], ["1"]),
        # Bars are never boxed, so any image may contain one.
        ([DISC_BOX, ImageAnnotations(tags=frozenset({2}))], []),
        ([DISC_BOX, DISC_BOX, ImageAnnotations(scribbles=BAR_PIXELS.copy)], []),
        # Pixel labels disable outlines only if they are in as many images as the boxes.
        ([BAR_BOX, replace(BAR_BOX, scribbles=BAR_PIXELS.copy)], ["0", "1"]),
        ([BAR_BOX, BAR_BOX, ImageAnnotations(mask=BAR_PIXELS.copy)], ["0", "1"]),
        ([BAR_BOX, ImageAnnotations(mask=BAR_PIXELS.copy)], []),
        # Image 0 has a scribble on a bar that has no box.
        ([replace(DISC_BOX, scribbles=BAR_PIXELS.copy), BAR_BOX], ["1"]),
        # The mask shows that bars are thin.
        ([DISC_BOX, BAR_BOX, ImageAnnotations(mask=THIN_BAR_PIXELS.copy)], ["0"]),
        # A short piece of a thin bar is too small a sample.
        ([DISC_BOX, BAR_BOX, ImageAnnotations(mask=SHORT_BAR_PIXELS.copy)], ["0", "1"]),
    ],
)
def test_images_are_outlined_only_if_their_background_is_known_and_no_object_is_thin(labels, expected_names):
    assert add_outlines(labels) == expected_names


def test_nothing_is_downloaded_without_a_background_class_or_with_a_count_of_zero(model):
    assert add_outlines([DISC_BOX], ClassTable(("disc", "sky"))) == []
    assert add_outlines([DISC_BOX], max_image_count=0) == []
    assert model.download_count == 0


def test_outlines_are_limited_in_number_and_cached_by_their_boxes(model):
    assert len(add_outlines([DISC_BOX] * 3, max_image_count=2)) == 2
    add_outlines([DISC_BOX] * 3)
    assert len(model.encoded_images) == 3
    add_outlines([BAR_BOX])
    assert len(model.encoded_images) == 4


@pytest.mark.parametrize("has_weights", [True, False])
def test_sprout_trains_on_the_outlines_or_says_why_not(model, has_weights):
    model.download_error = None if has_weights else SegsproutError("No connection.")
    config = QUICK_CONFIG.replace_field("weak_supervision.outlined_image_count", 2)
    annotations = make_annotations([DISC_BOX, DISC_BOX])
    result = sprout.fit(IMAGES, annotations, MethodSettings(), FeatureContext(), ThreadExecutor(1), config=config)
    assert len(result.training_data.labeled_images) == (2 if has_weights else 0)
    assert any("No connection." in note for note in result.notes) != has_weights
    mask = result.refit_excluding(["0"]).predict(IMAGES[0], DISC_BOX).mask
    assert 0 < (mask == 0).sum() == (mask[12:36, 8:40] == 0).sum()
