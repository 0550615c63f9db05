"""The studio's HTTP API, which only its own page uses. JSDoc types in `static/` document the JSON fields."""

import mimetypes
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import FIFOCache
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from segsprout.core.annotations import overlay_label_maps
from segsprout.core.arrays import Mask
from segsprout.core.classes import get_ignore_index
from segsprout.core.errors import SegsproutError
from segsprout.evaluation.uncertainty import find_valid_pixels
from segsprout.imaging.resize import upsample_label_map
from segsprout.imaging.sources import ImageSource
from segsprout.imaging.stacks import SliceImage
from segsprout.storage.annotation_store import AnnotationRecord
from segsprout.studio import class_editing
from segsprout.studio.background_trainer import BackgroundTrainer
from segsprout.studio.class_routes import ClassRoutes
from segsprout.studio.content_digests import compute_content_digest
from segsprout.studio.directory_watcher import DirectoryWatcher
from segsprout.studio.errors import ConflictError, InvalidRequestError, format_error
from segsprout.studio.exports import ExportRequest
from segsprout.studio.http_messages import (
    AsciiJSONResponse,
    JsonObject,
    RequestParameters,
    create_label_map_response,
    parse_display_settings,
    parse_stroke,
    parse_window,
)
from segsprout.studio.image_lists import ImageLists
from segsprout.studio.job_runner import JobRunner
from segsprout.studio.outline_routes import OutlineRoutes
from segsprout.studio.outliner import Outliner
from segsprout.studio.preview_predictor import PreviewPredictor
from segsprout.studio.previews import PreviewCache
from segsprout.studio.results import Results
from segsprout.studio.session import Session, compute_key

STATIC_DIRECTORY = Path(__file__).with_name("static")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATUS_CODES: dict[type[Exception], HTTPStatus] = {
    InvalidRequestError: HTTPStatus.BAD_REQUEST,
    ClientDisconnect: HTTPStatus.BAD_REQUEST,
    ConflictError: HTTPStatus.CONFLICT,
    SegsproutError: HTTPStatus.UNPROCESSABLE_ENTITY,
    OSError: HTTPStatus.INTERNAL_SERVER_ERROR,
    # Starlette raises the exception again after this handler, so uvicorn logs its traceback.
    Exception: HTTPStatus.INTERNAL_SERVER_ERROR,
}
_RECENT_RESPONSE_COUNT = 24
_MAX_SUMMARY_COUNT = 200


@dataclass(frozen=True)
class _ServedPrediction:
    """A mask that was sent to the page, with the image and the annotations that it was predicted from."""

    image_name: str
    file_version: str
    record: AnnotationRecord
    mask: Mask
    generation: int
    class_generation: int


class RouteHandlers:
    """One public method per route. Each runs on a worker thread, and returns a `Response` or a JSON value."""

    def __init__(
        self,
        session: Session,
        previews: PreviewCache,
        predictor: PreviewPredictor,
        trainer: BackgroundTrainer,
        job_runner: JobRunner,
        results: Results,
        watcher: DirectoryWatcher,
        outliner: Outliner,
    ) -> None:
        self.class_routes = ClassRoutes(session)
        self.outline_routes = OutlineRoutes(outliner, previews, self._find_image)
        self.results = results
        self._watcher = watcher
        self._server_id = secrets.token_hex(8)
        self._session = session
        self._previews = previews
        self._predictor = predictor
        self._trainer = trainer
        self._job_runner = job_runner
        self._image_lists = ImageLists(session, predictor, trainer, results)
        self._served_predictions: FIFOCache[str, _ServedPrediction] = FIFOCache(_RECENT_RESPONSE_COUNT)
        self._served_predictions_lock = threading.Lock()
        # By edit id. The session's lock protects it.
        self._edit_responses: FIFOCache[str, JsonObject] = FIFOCache(_RECENT_RESPONSE_COUNT)

    def get_page(self, parameters: RequestParameters) -> Response:
        """Serve the studio's HTML page."""
        return FileResponse(STATIC_DIRECTORY / "index.html")

    def get_session(self, parameters: RequestParameters) -> JsonObject:
        """Return the data that is constant while the server runs. `id` is also constant across restarts."""
        session = self._session
        return {
            "id": compute_key(str(session.output_directory.resolve())),
            "datasetName": session.image_directory.name,
            "annotationDirectory": str(session.store.directory),
            "firstImageKey": next(iter(session.images_by_key)),
        }

    def poll_status(self, parameters: RequestParameters) -> JsonObject:
        """Return all state that can change without an action of the page, and summaries of the images `imageKeys`.

        Those images also become the trainer's priority for thumbnail predictions.
        """
        session = self._session
        visible_images = {}
        for key in parameters.get_required("imageKeys", list)[:_MAX_SUMMARY_COUNT]:
            if isinstance(key, str) and (image := session.images_by_key.get(key)) is not None:
                visible_images[key] = image
        self._trainer.prioritize_images(list(visible_images.values()))
        self._watcher.request_scan()
        session.refresh_edited_masks()
        # Read before the results, so that a finished job is never reported with the results of its predecessor.
        job_status = self._job_runner.status
        trainer_status = self._trainer.get_status()
        return {
            "classRevision": self.class_routes.compute_revision(),
            "listRevisions": self._image_lists.compute_revisions(),
            "imageCount": len(session.images_by_key),
            "model": {
                "state": trainer_status.model_state,
                "generation": self._predictor.generation,
                "errorMessage": session.input_error_message
                or session.edited_masks.error_message
                or trainer_status.error_message,
            },
            "suggestionProgress": trainer_status.suggestion_progress,
            "labeledCount": len(session.list_labeled_images()),
            "job": job_status.to_json(),
            "results": self.results.get_status(),
            "imageSummaries": {key: self._image_lists.summarize_image(image) for key, image in visible_images.items()},
        }

    def get_image_list(self, parameters: RequestParameters) -> JsonObject:
        """Return images of one of the gallery's lists."""
        search_text = parameters.get_optional("search", str) or ""
        return self._image_lists.build_list(parameters.get_required("list_name", str), search_text)

    def request_suggestions(self, parameters: RequestParameters) -> None:
        """Request another round of suggested images."""
        self._trainer.request_suggestions()

    def start_job(self, parameters: RequestParameters) -> None:
        """Start a run, and optionally an export, in the background."""
        format_name = parameters.get_optional("exportFormat", str)
        split_touching = bool(parameters.get_optional("splitTouching", bool))
        self._job_runner.start_job(None if format_name is None else ExportRequest(format_name, split_touching))

    def stop_job(self, parameters: RequestParameters) -> None:
        """Make the current job stop after its next work item."""
        self._job_runner.stop_job()

    def get_image_state(self, parameters: RequestParameters) -> JsonObject:
        """Reload an image's annotations from disk, and return its `ImageState`."""
        session = self._session
        image = self._find_image(parameters)
        with session.lock:
            record = session.reload_record(image)
            annotations = session.merge_annotations(image, record)
            undo_count, redo_count = session.undo_history.count_steps(image.name)
        height, width = image.shape
        return {
            "key": compute_key(image.name),
            "name": image.name,
            "height": height,
            "width": width,
            "bandNumbers": list(session.dataset.image_settings.bands or range(1, image.band_count + 1))[
                : image.band_count
            ],
            "fileVersion": session.get_file_version(image),
            "contentDigest": compute_content_digest(image, session.image_signatures.get(image.name)),
            "stackKey": compute_key(image.stack.name) if isinstance(image, SliceImage) else None,
            "serverId": self._server_id,
            "revision": record.revision,
            "tags": sorted(map(int, annotations.tags or ())),
            "hasMask": annotations.mask is not None,
            "hasAcceptedMask": record.mask is not None,
            "hasInputMask": record.mask is None and session.get_input_annotations(image).mask is not None,
            "hasEditedMask": image.name in session.edited_masks.signatures,
            "undoCount": undo_count,
            "redoCount": redo_count,
        }

    def get_stack(self, parameters: RequestParameters) -> JsonObject:
        """Return the axes and the slices of the stack or video that the image belongs to."""
        return self._image_lists.describe_stack(self._find_image(parameters))

    def get_preview(self, parameters: RequestParameters) -> Response:
        """Return a JPEG of the image's preview, or of `window` of the full image."""
        image = self._find_image(parameters)
        jpeg = self._previews.encode_preview(
            image, parse_window(parameters, image.shape), parse_display_settings(parameters)
        )
        return Response(jpeg, media_type="image/jpeg")

    def get_thumbnail(self, parameters: RequestParameters) -> Response:
        """Return a JPEG of the image's thumbnail, overlaid with its latest prediction."""
        image = self._find_image(parameters)
        prediction = self._predictor.get_thumbnail_prediction(image)
        jpeg = self._previews.encode_thumbnail(
            image, None if prediction is None else prediction.mask, parse_display_settings(parameters)
        )
        return Response(jpeg, media_type="image/jpeg")

    def get_scribbles(self, parameters: RequestParameters) -> Response:
        """Return the scribbles of the preview or of `window`. An image without any gets a single ignored pixel."""
        image = self._find_image(parameters)
        record = self._session.get_record(image)
        scribbles = self._previews.load_scribbles(image, record, parse_window(parameters, image.shape))
        if scribbles is None:
            scribbles = np.full((1, 1), get_ignore_index(np.dtype(np.uint8)), np.uint8)
        return create_label_map_response(scribbles, {"revision": record.revision})

    def get_prediction(self, parameters: RequestParameters) -> Response:
        """Predict the preview's mask from the image's current annotations.

        An "accept" edit refers to the response's `id`, so it stores the mask that the user saw even after retraining.
        """
        image = self._find_image(parameters)
        file_version = self._session.get_file_version(image)
        class_generation = self._session.class_generation
        record = self._session.get_record(image)
        prediction = self._predictor.predict_preview(image, record)
        prediction_id = secrets.token_hex(8)
        with self._served_predictions_lock:
            self._served_predictions[prediction_id] = _ServedPrediction(
                image.name, file_version, record, prediction.mask, prediction.generation, class_generation
            )
        metadata = {
            "id": prediction_id,
            "revision": record.revision,
            "generation": prediction.generation,
            "isComplete": self._is_complete(prediction.mask, prediction.generation),
        }
        return create_label_map_response(prediction.mask, metadata, prediction.confidence)

    def submit_edit(self, parameters: RequestParameters) -> JsonObject:
        """Apply one `QueuedEdit` of static/edit_queue.js, and return the new `ImageState` once it is on disk.

        A page that is reloaded before the response arrives sends the edit again. That gets the original response.
        """
        image = self._find_image(parameters)
        edit_id = parameters.get_required("id", str)
        with self._session.lock:
            if edit_id not in self._edit_responses:
                self._apply_edit(image, parameters)
                self._edit_responses[edit_id] = self.get_image_state(parameters)
            return self._edit_responses[edit_id]

    def _apply_edit(self, image: ImageSource, parameters: RequestParameters) -> None:
        session = self._session
        kind = parameters.get_required("kind", str)
        revision = parameters.get_required("revision", str)
        # The image file and the class ids can change while an edit waits in the page's queue.
        content_digest = parameters.get_optional("contentDigest", str)
        if content_digest is not None and content_digest != compute_content_digest(image):
            raise InvalidRequestError("The image file was replaced.")
        if (class_name := parameters.get_optional("className", str)) is not None:
            class_id = class_editing.resolve_class_name(session, class_name)
            parameters = RequestParameters({**parameters.values, "class": class_id})
        if kind == "paint":
            session.paint_stroke(image, revision, parse_stroke(parameters))
        elif kind == "fill":
            session.fill_unlabeled_pixels(image, revision, parameters.get_required("class", int))
        elif kind == "tag":
            class_id = parameters.get_required("class", int)
            session.set_tag(image, revision, class_id, parameters.get_required("present", bool))
        elif kind == "accept":
            prediction_id = parameters.get_required("prediction", str)
            session.accept_mask(image, revision, partial(self._build_accepted_mask, image, prediction_id))
        elif kind == "reopen":
            session.remove_accepted_mask(image, revision)
        elif kind in ("undo", "redo"):
            has_changed = (session.undo_edit if kind == "undo" else session.redo_edit)(image, revision)
            if not has_changed and parameters.get_optional("serverId", str) not in (None, self._server_id):
                raise InvalidRequestError("The studio was restarted, which cleared the history of edits.")
        else:
            raise InvalidRequestError(
                f"Unknown edit kind {kind!r}. Use paint, fill, tag, accept, reopen, undo or redo."
            )

    def _build_accepted_mask(self, image: ImageSource, prediction_id: str) -> Mask:
        """Upsample a served prediction to the image's full resolution, and overlay the annotated pixels."""
        record = self._session.get_record(image)
        with self._served_predictions_lock:
            served = self._served_predictions.get(prediction_id)
        if (
            served is None
            or served.image_name != image.name
            or served.file_version != self._session.get_file_version(image)
            or served.record != record
            or served.class_generation != self._session.class_generation
            or not self._is_complete(served.mask, served.generation)
        ):
            raise InvalidRequestError("The mask that was shown is no longer available. Check it again.")
        mask = np.asarray(served.mask, self._session.classes.dtype)
        if mask.shape != image.shape:
            mask = upsample_label_map(mask, image.shape)
        return overlay_label_maps(self._session.merge_annotations(image, record).load_label_map(), mask)

    def _is_complete(self, mask: Mask, generation: int) -> bool:
        """Return whether every pixel of `mask` has a valid class id or, if a model made it, is no-data."""
        class_ids = mask[find_valid_pixels(mask)] if generation else mask
        return bool(class_ids.size and class_ids.max() < len(self._session.classes))

    def _find_image(self, parameters: RequestParameters) -> ImageSource:
        image = self._session.images_by_key.get(parameters.get_required("key", str))
        if image is None:
            raise SegsproutError("That image is not in the image directory. If it was moved, restore it.")
        return image


def create_app(handlers: RouteHandlers) -> Starlette:
    """Create the ASGI application. It has no access control: wrap it in `SecurityMiddleware`."""
    # On Windows, `mimetypes` reads the registry, which can map .js to a type that browsers refuse to execute.
    for suffix, media_type in _MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    routes = [
        _create_route("GET", "/", handlers.get_page),
        _create_route("GET", "/api/session", handlers.get_session),
        _create_route("POST", "/api/status", handlers.poll_status),
        _create_route("GET", "/api/classes", handlers.class_routes.get_classes),
        _create_route("POST", "/api/classes", handlers.class_routes.add_class),
        _create_route("PATCH", "/api/classes/{class_id:int}", handlers.class_routes.rename_class),
        _create_route("DELETE", "/api/classes/{class_id:int}", handlers.class_routes.remove_class),
        _create_route("GET", "/api/classes/{class_id:int}/usage", handlers.class_routes.get_class_usage),
        _create_route("PATCH", "/api/classes/{class_id:int}/color", handlers.class_routes.set_class_color),
        _create_route("GET", "/api/results", handlers.results.get_estimate),
        _create_route("GET", "/api/results/{name}", handlers.results.get_result_file),
        _create_route("GET", "/api/exports/{name}", handlers.results.get_export),
        _create_route("GET", "/api/lists/{list_name}", handlers.get_image_list),
        _create_route("POST", "/api/suggestions", handlers.request_suggestions),
        _create_route("POST", "/api/job", handlers.start_job),
        _create_route("POST", "/api/job/stop", handlers.stop_job),
        _create_route("GET", "/api/images/{key}", handlers.get_image_state),
        _create_route("GET", "/api/images/{key}/stack", handlers.get_stack),
        _create_route("GET", "/api/images/{key}/preview", handlers.get_preview),
        _create_route("GET", "/api/images/{key}/thumbnail", handlers.get_thumbnail),
        _create_route("GET", "/api/images/{key}/scribbles", handlers.get_scribbles),
        _create_route("GET", "/api/images/{key}/prediction", handlers.get_prediction),
        _create_route("POST", "/api/images/{key}/edits", handlers.submit_edit),
        _create_route("POST", "/api/outliner/prefetch", handlers.outline_routes.prefetch_views),
        _create_route("POST", "/api/outliner/outline", handlers.outline_routes.propose_outline),
        # Some installers make each file of a package a symbolic link.
        Mount("/static", StaticFiles(directory=STATIC_DIRECTORY, follow_symlink=True)),
    ]
    app = Starlette(routes=routes)
    for error_type, status_code in _STATUS_CODES.items():
        app.add_exception_handler(error_type, partial(_create_error_response, status_code))
    return app


def _create_route(method: str, path: str, handler: Callable[[RequestParameters], Any]) -> Route:
    """Create a route that calls `handler` on a worker thread, and reports its CPU time in `Server-Timing`."""

    def call_handler(request: Request, body: bytes) -> Response:
        parameters = RequestParameters.from_request(request, body)
        start_time = time.thread_time()
        result = handler(parameters)
        response = result if isinstance(result, Response) else AsciiJSONResponse(result)
        response.headers["Server-Timing"] = f"cpu;dur={1000 * (time.thread_time() - start_time):.1f}"
        return response

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(call_handler, request, await request.body())

    return Route(path, handle_request, methods=[method])


def _create_error_response(status_code: HTTPStatus, request: Request, error: Exception) -> Response:
    return AsciiJSONResponse({"error": format_error(error)}, status_code)
