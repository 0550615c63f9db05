import numpy as np
import pytest
from fake_sam import FakeSam2Model

from segsprout.features.object_prompts import BoxPrompt, ClickPrompt, ObjectSegmenter

# The image has four vertical stripes of different colors, which the fake model treats as objects.
STRIPE_CENTERS = (0.125, 0.375, 0.625, 0.875)


def click_stripe(index, is_additive=True):
    return ClickPrompt(STRIPE_CENTERS[index], 0.5, is_additive)


def box_stripes(first_index, last_index, is_additive=True):
    return BoxPrompt(first_index / 4, 0, (last_index + 1) / 4, 1, is_additive)


@pytest.fixture
def model():
    return FakeSam2Model()


@pytest.fixture
def segmenter(model):
    image = np.broadcast_to(np.repeat([0, 80, 160, 240], 4)[:, None], (16, 16, 3)).astype(np.uint8)
    return ObjectSegmenter(model, model.encode_image(image))


@pytest.mark.parametrize(
    ("prompts", "expected_stripes"),
    [
        ([click_stripe(1)], [1]),
        ([click_stripe(1), click_stripe(3)], [1, 3]),
        ([box_stripes(0, 2), click_stripe(1, is_additive=False)], [0, 2]),
        ([click_stripe(0), box_stripes(2, 3)], [0, 2, 3]),
        ([box_stripes(0, 3), box_stripes(1, 2, is_additive=False)], [0, 3]),
        # A click refines the part under it, even if that is not the last part, or is subtracted.
        ([box_stripes(0, 1), box_stripes(3, 3), click_stripe(0, is_additive=False)], [1, 3]),
        ([box_stripes(0, 3), box_stripes(1, 2, is_additive=False), click_stripe(2)], [0, 2, 3]),
        ([box_stripes(0, 1), box_stripes(1, 1, is_additive=False), click_stripe(3)], [0, 3]),
    ],
)
def test_clicks_and_boxes_add_and_remove_parts(segmenter, prompts, expected_stripes):
    assert np.flatnonzero(segmenter.segment_object(prompts)[8, 2::4] > 0).tolist() == expected_stripes


def test_each_new_prompt_runs_the_decoder_once_with_the_previous_mask(segmenter, model):
    prompts = [click_stripe(0), click_stripe(1), click_stripe(2)]
    results = [segmenter.segment_object(prompts[:count]) for count in (1, 2, 3, 2)]
    assert np.array_equal(results[3], results[1])
    assert len(model.previous_logits_log) == 3
    assert model.previous_logits_log[0] is None
    assert np.array_equal(model.previous_logits_log[2], results[1])
