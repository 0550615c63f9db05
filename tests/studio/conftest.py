from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest
from chromium import StudioTab, launch_chromium
from fake_sam import FakeSam2Model
from studios import TIMEOUT_SECONDS, open_studio, scribble_each_class
from synthetic_data import render_image, save_image

from segsprout.formats.export_context import ExportContext
from segsprout.studio import outliner


@pytest.fixture
def client(project, fake_method):
    """A client for a studio on `project`, with three classes and no annotations."""
    with open_studio(project.images, project.out) as client:
        client.add_classes("background", "disc", "bar")
        yield client


@pytest.fixture
def fake_sam(monkeypatch):
    """The model of every studio that is opened afterwards."""
    model = FakeSam2Model()
    monkeypatch.setattr(outliner, "Sam2Model", lambda runtime: model)
    return model


@pytest.fixture
def studio_directory(project, fake_method):
    """The `studio/` directory of a closed studio, with scribbles, an accepted mask and tags.

    One class name needs escaping in a CSV file.
    """
    with open_studio(project.images, project.out) as client:
        client.add_classes("ground", "=disc; red", "bar")
        scribble_each_class(client)
        client.accept_prediction("01.png")
        client.paint_stroke("01.png", 2, (0, 0), (63, 0), width=1)
        client.set_tag("02.png", 1)
        client.set_tag("03.png", 2)
    return project.out / "studio"


@pytest.fixture
def pause_export(monkeypatch):
    """A context manager in which exports wait before they write a file. Its event is set once one waits."""
    is_paused = Event()
    is_resumed = Event()
    prepare_path = ExportContext.prepare_path

    def wait_and_prepare_path(context, *arguments):
        is_paused.set()
        is_resumed.wait(TIMEOUT_SECONDS)
        return prepare_path(context, *arguments)

    @contextmanager
    def pause():
        monkeypatch.setattr(ExportContext, "prepare_path", wait_and_prepare_path)
        try:
            yield is_paused
        finally:
            is_resumed.set()

    return pause


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    """A browser context with empty storage. An uncaught JavaScript error fails the test."""
    page_errors = []
    with browser.new_context(viewport={"width": 1160, "height": 600}) as context:
        context.on("weberror", lambda error: page_errors.append(error.error))
        yield context
    assert not page_errors


@pytest.fixture
def ground_truth(project):
    """Replace 00.png with an image whose classes lie under the strokes of page_actions.py, and return its mask."""
    mask = np.zeros((48, 64), np.uint8)
    mask[19:35, 22:42] = 1
    mask[3:14, 6:58] = 2
    save_image(project.images / "00.png", render_image(mask))
    return mask


@pytest.fixture
def tab(context, ground_truth, client):
    """A tab that has 00.png open."""
    tab = StudioTab(context, client.url)
    tab.open_image("00.png")
    return tab
