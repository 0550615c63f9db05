"""The routes that read and change the class table. The client side is static/class_panel.js."""

from segsprout.storage.checkpoint import compute_fingerprint
from segsprout.studio import class_editing
from segsprout.studio.http_messages import JsonObject, RequestParameters
from segsprout.studio.session import Session


class ClassRoutes:
    """One method per route. A request names its class by `class_id` and `expectedName`, which must agree."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def compute_revision(self) -> str:
        """Hash the names and colors of the classes."""
        return compute_fingerprint(self._session.classes.names, self._session.store.chosen_colors)

    def get_classes(self, parameters: RequestParameters) -> JsonObject:
        """Return the class table and its `revision`. The routes that change the table return the same."""
        session = self._session
        with session.lock:
            input_class_ids = class_editing.find_input_classes(session)
            classes = [
                {"name": name, "color": session.class_colors[class_id], "isFromInput": class_id in input_class_ids}
                for class_id, name in enumerate(session.classes.names)
            ]
            return {"revision": self.compute_revision(), "classes": classes, "successors": session.class_successors}

    def get_class_usage(self, parameters: RequestParameters) -> JsonObject:
        """Return the number of images whose stored labels contain the class, and whether the input labels do."""
        class_id = parameters.get_required("class_id", int)
        return {
            "imageCount": len(class_editing.list_images_with_class(self._session, class_id)),
            "isUsedInInput": class_editing.is_used_in_input_labels(self._session, class_id),
        }

    def add_class(self, parameters: RequestParameters) -> JsonObject:
        """Append a class to the class table."""
        with self._session.lock:
            class_id = class_editing.add_class(self._session, parameters.get_required("name", str))
            return {**self.get_classes(parameters), "classId": class_id}

    def rename_class(self, parameters: RequestParameters) -> JsonObject:
        """Change the name of a class, keeping its id."""
        class_editing.rename_class(self._session, *_parse_class(parameters), parameters.get_required("name", str))
        return self.get_classes(parameters)

    def set_class_color(self, parameters: RequestParameters) -> JsonObject:
        """Change the color of a class."""
        class_editing.set_class_color(self._session, *_parse_class(parameters), parameters.get_required("color", str))
        return self.get_classes(parameters)

    def remove_class(self, parameters: RequestParameters) -> JsonObject:
        """Remove a class. If it is in use, the request needs `mergeName` or `deleteLabels`."""
        class_editing.remove_class(
            self._session,
            *_parse_class(parameters),
            merge_name=parameters.get_optional("mergeName", str),
            delete_labels=bool(parameters.get_optional("deleteLabels", bool)),
        )
        return self.get_classes(parameters)


def _parse_class(parameters: RequestParameters) -> tuple[int, str]:
    return parameters.get_required("class_id", int), parameters.get_required("expectedName", str)
