"""The class colors that a user chose in the studio: `studio/colors.json`, an object of `#rrggbb` by class name."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.classes import ClassTable
from segsprout.core.errors import SegsproutError
from segsprout.formats.class_names import make_name_key
from segsprout.imaging.colormap import make_hex_colors

COLORS_PATH = Path("studio", "colors.json")
"""Relative to the output directory."""


def is_hex_color(value: object) -> bool:
    """Return whether `value` is a string of the form `#rrggbb`."""
    return isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value) is not None


def read_chosen_colors(output_path: Path) -> dict[str, str]:
    """Return the stored `#rrggbb` colors by class name. Raises `SegsproutError` if the file is invalid."""
    path = output_path / COLORS_PATH
    if not path.is_file():
        return {}
    hint = 'It should look like {"sky": "#56b4e9"}. Correct it, or delete it to get the default colours.'
    try:
        colors = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SegsproutError(f"{path} is not valid JSON: {error}. {hint}") from error
    if not isinstance(colors, dict) or not all(map(is_hex_color, colors.values())):
        raise SegsproutError(f"{path} has a value that is not a colour. {hint}")
    return {name: color.lower() for name, color in colors.items()}


def assign_hex_colors(classes: ClassTable, chosen_colors: Mapping[str, str]) -> list[str]:
    """Return the `#rrggbb` color of each class: the chosen one, or else the default color of its id.

    If another class has chosen that default color, the first unused color of the default palette replaces it.
    """
    colors_by_key = {make_name_key(name): color for name, color in chosen_colors.items()}
    chosen = [chosen_colors.get(name) or colors_by_key.get(make_name_key(name)) for name in classes.names]
    defaults = make_hex_colors(len(classes))
    taken_colors = set(chosen)
    colors = [
        color or (None if default in taken_colors else default) for color, default in zip(chosen, defaults, strict=True)
    ]
    taken_colors.update(colors)
    unused_colors = (color for color in defaults if color not in taken_colors)
    return [color or next(unused_colors) for color in colors]


def parse_hex_colors(colors: list[str]) -> Array:
    """Convert `#rrggbb` strings to (len(colors), 3) uint8 RGB."""
    return np.array([list(bytes.fromhex(color[1:])) for color in colors], np.uint8).reshape(-1, 3)


def read_class_colors(output_path: Path, classes: ClassTable) -> Array:
    """Return the (len(classes), 3) uint8 RGB colors for overlays and exports of the output directory's masks."""
    return parse_hex_colors(assign_hex_colors(classes, read_chosen_colors(output_path)))
