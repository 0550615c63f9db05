import threading

import numpy as np
import pytest
from studios import HttpError, open_studio

from segsprout.features.object_prompts import MAX_PROMPT_COUNT
from segsprout.methods.base import FeatureContext
from segsprout.studio.outline_tracing import trace_outline
from segsprout.studio.outliner import Outliner
from segsprout.studio.session import compute_key

VIEW = {"key": compute_key("00.png")}
CLICK = {"points": [[5, 5]], "isAdditive": True}


def wait_for_outliner(client, state, views=(VIEW,)):
    def prefetch_views():
        return client.call_json_api("POST", "outliner/prefetch", {"views": views})

    client.wait_until(lambda _: prefetch_views()["state"] == state)
    return prefetch_views()


def fetch_rings(client, prompts, view=VIEW):
    return client.call_json_api("POST", "outliner/outline", {"view": view, "prompts": prompts})["rings"]


def test_an_outline_is_traced_between_cells_and_reaches_the_edge_of_the_image():
    logits = np.tile(np.array([3, 3, 3, 1, -3, -3, -3, -3], np.float32), (8, 1))
    (ring,) = trace_outline(logits, [])
    assert ring.min(axis=0).tolist() == [0, 0]
    assert ring.max(axis=0).tolist() == [3.75 / 8, 1]


def test_specks_are_omitted_unless_they_were_clicked_or_are_the_whole_object():
    logits = np.full((20, 20), -1, np.float32)
    assert trace_outline(logits, []) == []
    logits[17, 17] = 1
    assert len(trace_outline(logits, [])) == 1
    logits[2:12, 2:12] = 1
    logits[6, 6] = -1
    assert len(trace_outline(logits, [])) == 1
    assert len(trace_outline(logits, [(17.5 / 20, 17.5 / 20), (6.5 / 20, 6.5 / 20)])) == 3


def test_a_view_is_encoded_once_even_across_restarts(project, fake_method, fake_sam):
    for _ in range(2):
        with open_studio(project.images, project.out) as client:
            assert fetch_rings(client, [CLICK]) is None
            wait_for_outliner(client, "ready", [{"key": "missing"}, VIEW])
            assert fetch_rings(client, [CLICK])
    assert len(fake_sam.encoded_images) == 1


@pytest.mark.parametrize("has_weights", [True, False])
def test_model_is_preloaded_only_if_that_needs_no_download(fake_sam, has_weights):
    fake_sam.has_weights = lambda: has_weights
    earlier_threads = set(threading.enumerate())
    outliner = Outliner(FeatureContext())
    outliner.preload_model()
    outliner.close()
    while threads := set(threading.enumerate()) - earlier_threads:
        threads.pop().join()
    assert (outliner.status.state, fake_sam.download_count) == (("ready", 1) if has_weights else ("idle", 0))


def test_the_model_sees_the_displayed_window_and_bands(fake_sam, client):
    wait_for_outliner(client, "ready", [])
    box = {"points": [[30, 20], [20, 12]], "isAdditive": True}
    for bands in ("1,2,3", "3,2,1"):
        (ring,) = fetch_rings(client, [box], {**VIEW, "window": "10,15,20,20", "bands": bands})
        assert [np.min(ring, axis=0).tolist(), np.max(ring, axis=0).tolist()] == [[20, 12], [30, 20]]
    first_image, second_image = fake_sam.encoded_images
    assert first_image.shape == (20, 20, 3)
    assert np.array_equal(first_image, second_image[..., ::-1])


def test_a_weights_directory_without_sam_is_reported_with_the_path_to_fill(project, fake_method, tmp_path):
    with open_studio(project.images, project.out, weights=tmp_path) as client:
        assert str(tmp_path / "sam2.1-hiera-tiny") in wait_for_outliner(client, "failed")["errorMessage"]


def test_invalid_prompts_and_rings_are_rejected(client):
    for prompts, expected_message in (
        ([], "must be additive"),
        ([{**CLICK, "isAdditive": False}], "must be additive"),
        ([[5, 5]], "JSON object"),
        ([{**CLICK, "points": [[5, float("nan")]]}], "pairs"),
        ([CLICK] * (MAX_PROMPT_COUNT + 1), f"at most {MAX_PROMPT_COUNT}"),
    ):
        with pytest.raises(HttpError, match=f"400 .*{expected_message}"):
            fetch_rings(client, prompts)
    for rings in ([], [[]], [[[1, 2, 3]]], [[[1, 1e30]]], ["ring"]):
        with pytest.raises(HttpError, match="400"):
            client.submit_edit("00.png", "paint", rings=rings, **{"class": 0})
    assert client.get_image_state("00.png")["undoCount"] == 0
