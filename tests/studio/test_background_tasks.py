"""Suggestions, the review list and runs."""

import re

import numpy as np
import pytest
from studios import HttpError, open_studio, scribble_each_class
from synthetic_data import make_scene, read_masks, save_image

from segsprout.formats.exporter import WRITERS
from segsprout.studio.errors import adapt_message
from segsprout.studio.routes import STATIC_DIRECTORY
from segsprout.studio.session import compute_key


def test_each_suggestion_round_appends_new_images(project, fake_method):
    for index in range(8, 12):
        save_image(project.images / f"{index:02}.png", make_scene(index)[0])
    with open_studio(project.images, project.out) as client:
        client.wait_until(lambda status: status["suggestionProgress"] is None)
        first_round = client.get_list_keys("suggested")
        client.call_api("POST", "suggestions")
        client.wait_until(lambda status: status["suggestionProgress"] is None)
        both_rounds = client.get_list_keys("suggested")
    assert len(first_round) == 8
    assert both_rounds[:8] == first_round
    assert len(both_rounds) == len(set(both_rounds)) == 12


def test_review_list_is_ranked_by_the_studio_model_until_there_is_a_run(project, fake_method):
    # No class is white, so this image is the most uncertain one.
    save_image(project.images / "06.png", np.full((48, 64, 3), 250, np.uint8))
    with open_studio(project.images, project.out) as client:
        client.add_classes("background", "disc", "bar")
        scribble_each_class(client)
        client.accept_prediction("01.png")
        client.wait_for_model()
        for index in range(8):
            client.get_predicted_mask(f"0{index}.png")
        assert len(client.get_list_keys("review")) == 7
        assert client.get_list_keys("review")[0] == compute_key("06.png")

        client.run_job()
        client.accept_prediction("02.png")
        ranked_names = [line.split(",")[0] for line in (project.out / "review.csv").read_text().splitlines()[1:]]
        assert client.get_list_keys("review") == [compute_key(name) for name in ranked_names if name != "02.png"]


def test_run_can_be_stopped_and_completed_later(client, project, monkeypatch):
    assert "no labels" in client.run_job()["messages"][0]
    scribble_each_class(client)
    monkeypatch.setenv("FAKE_METHOD_DELAY", "0.2")
    client.start_job()
    with pytest.raises(HttpError, match="already in progress"):
        client.start_job()
    client.call_api("POST", "job/stop")
    assert client.wait_for_job()["state"] == "stopped"
    monkeypatch.delenv("FAKE_METHOD_DELAY")
    assert client.run_job()["state"] == "done"
    assert len(read_masks(project.out / "masks")) == 8


def test_page_has_a_button_for_every_export_format():
    button_formats = re.findall(r'data-format="([^"]+)"', (STATIC_DIRECTORY / "index.html").read_text("utf-8"))
    assert sorted(button_formats) == sorted({*WRITERS, "measurements", "onnx"})


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use --format tiff instead.", "Use export format tiff instead."),
        ("a--to.png changed. Run the same command again.", "a--to.png changed. Press Run on all."),
        ("Give --tags.", "Give --tags. Options such as --tags are given when the studio is started."),
    ],
)
def test_messages_name_the_controls_of_the_page(message, expected):
    assert adapt_message(message) == expected


def test_only_results_and_exports_can_be_downloaded(client, project):
    scribble_each_class(client)
    client.run_job()
    assert client.call_api("GET", "results/review.csv").content == (project.out / "review.csv").read_bytes()
    assert client.send_request("GET", "/api/results/review.csv").status == 403
    for path in ("results/studio", "results/..", "exports/..", "exports/coco-1"):
        with pytest.raises(HttpError, match="There is no"):
            client.call_api("GET", path)
