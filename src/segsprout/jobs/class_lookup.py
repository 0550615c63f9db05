"""Finding the class that an option names."""

from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.formats.class_names import format_truncated_list, make_name_key

_MAX_LISTED_CLASSES = 20


def find_class_id(class_key: str | int, classes: ClassTable, error_prefix: str) -> int:
    """Return the id of the class with this exact name, else with an equivalent spelling, else with this id.

    If there is none, the error's message starts with `error_prefix`, followed by `class_key`.
    """
    if isinstance(class_key, str):
        if class_key in classes.names:
            return classes.names.index(class_key)
        name_keys = [make_name_key(name) for name in classes.names]
        if name_keys.count(make_name_key(class_key)) == 1:
            return name_keys.index(make_name_key(class_key))
    if str(class_key) in map(str, range(len(classes))):
        return int(class_key)
    raise SegsproutError(
        f"{error_prefix} {class_key!r}, which is not a class. "
        f"Choose from {format_truncated_list(classes.names, _MAX_LISTED_CLASSES)}."
    )
