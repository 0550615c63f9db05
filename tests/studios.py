"""Test helpers for the studio: a server on a background thread, and an HTTP client that calls it as the page does."""

import json
import threading
import time
import uuid
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPMessage
from typing import NamedTuple
from urllib.parse import urlsplit

import cv2
import numpy as np
from synthetic_data import make_scene

from segsprout.jobs.config import parse_options
from segsprout.studio.server import open_server
from segsprout.studio.session import compute_key

TIMEOUT_SECONDS = 120


class HttpError(Exception):
    """An API request failed. The message has the status code, followed by the server's error message."""


class HttpResponse(NamedTuple):
    status: int
    headers: HTTPMessage
    content: bytes


class StudioClient:
    """A client for the studio at `url`, the address with the token that the server announces."""

    def __init__(self, url):
        self.url = url
        self.port = urlsplit(url).port
        self.token = urlsplit(url).query.removeprefix("token=")

    def send_request(self, method, path, body=None, headers=None):
        """Send a request exactly as specified, without adding the token or checking the status."""
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())
        finally:
            connection.close()

    def call_api(self, method, path, body=None):
        """Send an authenticated request to /api/`path`, with `body` as JSON. Raises `HttpError` if it fails."""
        encoded_body = None if body is None else json.dumps(body)
        response = self.send_request(method, f"/api/{path}", encoded_body, {"X-Token": self.token})
        if response.status != HTTPStatus.OK:
            raise HttpError(f"{response.status} {json.loads(response.content)['error']}")
        return response

    def call_json_api(self, method, path, body=None):
        return json.loads(self.call_api(method, path, body).content)

    def get_status(self):
        return self.call_json_api("POST", "status", {"imageKeys": []})

    def wait_until(self, condition):
        """Poll the status, and return the first one for which `condition(status)` is true."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            status = self.get_status()
            if condition(status):
                return status
            if time.monotonic() > deadline:
                raise TimeoutError(f"The condition was not met in {TIMEOUT_SECONDS} s. The last status is {status}.")
            time.sleep(0.02)

    def wait_for_model(self):
        """Wait until the model is trained on the current annotations."""
        self.wait_until(lambda status: status["model"]["state"] == "ready")

    def get_list_keys(self, list_name):
        return self.call_json_api("GET", f"lists/{list_name}")["keys"]

    def get_image_state(self, image_name):
        return self.call_json_api("GET", f"images/{compute_key(image_name)}")

    def get_label_map(self, image_name, resource):
        """Return the (H, W) class ids and the metadata of an image's "prediction" or "scribbles"."""
        response = self.call_api("GET", f"images/{compute_key(image_name)}/{resource}")
        metadata = json.loads(response.headers["X-Label-Map"])
        height, width = metadata["height"], metadata["width"]
        class_ids = np.frombuffer(response.content, f"u{metadata['bytesPerPixel']}", count=height * width)
        return class_ids.reshape(height, width), metadata

    def get_predicted_mask(self, image_name):
        return self.get_label_map(image_name, "prediction")[0]

    def get_scribbles(self, image_name, window=None):
        """Return the scribbles of the preview, or of `window`, which is "top,left,height,width"."""
        return self.get_label_map(image_name, "scribbles" if window is None else f"scribbles?window={window}")[0]

    def submit_edit(self, image_name, kind, **fields):
        """Send an edit of the current revision, and return the new image state. `fields` can override any field."""
        revision = self.get_image_state(image_name)["revision"]
        edit = {"id": uuid.uuid4().hex, "kind": kind, "revision": revision, **fields}
        return self.call_json_api("POST", f"images/{compute_key(image_name)}/edits", edit)

    def paint_stroke(self, image_name, class_id, *points, width=3, **fields):
        """Paint through `points`, each (x, y) in pixels. `class_id=None` erases."""
        return self.submit_edit(image_name, "paint", points=points, width=width, **{"class": class_id}, **fields)

    def set_tag(self, image_name, class_id, is_present=True):
        return self.submit_edit(image_name, "tag", present=is_present, **{"class": class_id})

    def accept_prediction(self, image_name):
        _, metadata = self.get_label_map(image_name, "prediction")
        return self.submit_edit(image_name, "accept", prediction=metadata["id"])

    def get_class_names(self):
        return [entry["name"] for entry in self.call_json_api("GET", "classes")["classes"]]

    def add_classes(self, *names):
        for name in names:
            self.call_api("POST", "classes", {"name": name})

    def rename_class(self, class_id, expected_name, new_name):
        self.call_api("PATCH", f"classes/{class_id}", {"expectedName": expected_name, "name": new_name})

    def remove_class(self, class_id, expected_name, **fields):
        self.call_api("DELETE", f"classes/{class_id}", {"expectedName": expected_name, **fields})

    def start_job(self, export_format=None):
        self.call_api("POST", "job", {"exportFormat": export_format})

    def wait_for_job(self):
        """Wait until no job is running, and return the last job's status."""
        return self.wait_until(lambda status: status["job"]["state"] != "running")["job"]

    def run_job(self, export_format=None):
        self.start_job(export_format)
        return self.wait_for_job()


@contextmanager
def start_server(image_directory, output_directory, retrain_delay_seconds=0, **options):
    """Yield a `StudioServer` that runs on a background thread and a free port. `options` are those of `serve`."""
    config, context = parse_options(options)
    with open_server(
        image_directory, output_directory, config, context, port=0, retrain_delay_seconds=retrain_delay_seconds
    ) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()


@contextmanager
def open_studio(image_directory, output_directory, **options):
    """Like `start_server`, but yield a client."""
    with start_server(image_directory, output_directory, **options) as server:
        yield StudioClient(server.url)


def scribble_each_class(client, image_name="00.png", ground_truth=None, class_ids=(0, 1, 2), width=3):
    """Paint a short stroke at the center of each class, and wait until the model predicts all of them on 04.png.

    The pixels with value i in `ground_truth` get `class_ids[i]`. The default `ground_truth` is the mask of 00.png.
    """
    if ground_truth is None:
        ground_truth = make_scene(0)[1]
    for value, class_id in enumerate(class_ids):
        padded_region = np.pad(ground_truth == value, 1).view(np.uint8)
        boundary_distances = cv2.distanceTransform(padded_region, cv2.DIST_L1, 3)[1:-1, 1:-1]
        y, x = map(int, np.unravel_index(boundary_distances.argmax(), boundary_distances.shape))
        client.paint_stroke(image_name, class_id, (x, y), (x + 1, y), width=width)
    client.wait_until(lambda _: set(class_ids) <= set(np.unique(client.get_predicted_mask("04.png"))))


def read_all_files(directory):
    """Return the contents of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
