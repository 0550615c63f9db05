"""Masks that are drawn completely in the studio, which the accuracy estimate can use unlike accepted ones."""

import json

import numpy as np
import pytest
from studios import HttpError
from synthetic_data import make_scene


def draw_complete_mask(client, index):
    """Label the objects of image `index` with one shape for each class, and fill the rest with the background."""
    image_name = f"{index:02d}.png"
    for class_id in (1, 2):
        pixels = np.argwhere(make_scene(index)[1] == class_id).tolist()
        rings = [[(x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)] for y, x in pixels]
        if rings:
            client.submit_edit(image_name, "paint", rings=rings, **{"class": class_id})
    client.submit_edit(image_name, "fill", **{"class": 0})


def test_drawn_masks_give_an_estimate_and_accepted_masks_stay_excluded(client, project):
    for index in (0, 1):
        draw_complete_mask(client, index)
    client.wait_for_model()
    client.accept_prediction("01.png")
    client.accept_prediction("02.png")
    with pytest.raises(HttpError, match="already has a mask"):
        client.submit_edit("02.png", "fill", **{"class": 0})
    assert client.run_job()["state"] == "done"
    review = json.loads((project.out / "summary.json").read_text())["review"]
    assert review["assisted_masks"] == ["02.png"]
    assert review["held_out_masks"]["images"] == 2
    assert len(client.call_json_api("GET", "results")["classRows"]) == 3
    assert not client.submit_edit("00.png", "undo")["hasMask"]
