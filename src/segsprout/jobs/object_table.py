"""The table that `measure` returns, and its file `objects.csv`. It is held by column, in about 200 bytes per object."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.errors import SegsproutError
from segsprout.formats import write_csv
from segsprout.jobs.areas import round_measurement
from segsprout.storage.output_directory import RESULT_FILES

ObjectTable: TypeAlias = dict[str, Array]
"""An (N,) array for each column, by name. Text has the dtype `object`, and an empty cell is NaN."""

_COLUMNS = (
    *("image", "slice", "time_point", "class", "id", "unit", "pixel_count", "area", "volume"),
    *("centroid_x", "centroid_y", "centroid_z", "map_x", "map_y"),
    *("bbox_x", "bbox_y", "bbox_z", "bbox_width", "bbox_height", "bbox_depth"),
    *("perimeter", "skeleton_length", "mean_width", "touches_border"),
)
"""In the order of the file. The band means follow."""
_OPTIONAL_COLUMNS = frozenset({"time_point", "volume", "centroid_z", "map_x", "map_y", "bbox_z", "bbox_depth"})
"""Present only if an object has a value."""
_TEXT_COLUMNS = frozenset({"image", "class", "unit"})
_ESTIMATED_COLUMNS = frozenset({"perimeter", "skeleton_length", "mean_width"})
_ESTIMATE_DIGIT_COUNT = 6
_MAX_HEADER_BYTES = 1 << 20


def create_table(rows: Sequence[Mapping[str, Any]]) -> ObjectTable:
    """Convert rows that have the same keys. None stands for an empty cell."""
    return {
        column: np.array(
            [math.nan if row[column] is None else row[column] for row in rows],
            object if column in _TEXT_COLUMNS else None,
        )
        for column in (rows[0] if rows else ["image"])
    }


def concatenate_tables(tables: Sequence[ObjectTable]) -> ObjectTable:
    """Join tables, and put the columns in the order of the file. A column that one of them lacks is empty there."""
    tables = [table for table in tables if len(table["image"])]
    present_columns = dict.fromkeys(column for table in tables for column in table)
    columns = [column for column in _COLUMNS if column in present_columns or column not in _OPTIONAL_COLUMNS]
    columns += [column for column in present_columns if column not in _COLUMNS]
    if not tables:
        return {column: np.empty(0, object if column in _TEXT_COLUMNS else float) for column in columns}
    return {
        column: np.concatenate([table.get(column, np.full(len(table["image"]), math.nan)) for table in tables])
        for column in columns
    }


def write_table(path: Path, table: ObjectTable) -> None:
    """Atomically write `table` as CSV, creating the parent directories."""
    digit_counts = [_ESTIMATE_DIGIT_COUNT if column in _ESTIMATED_COLUMNS else 12 for column in table]

    def format_cell(value: Any, digit_count: int) -> object:
        if isinstance(value, str):
            return value
        return None if math.isnan(value) else round_measurement(value, digit_count)

    rows = zip(*table.values(), strict=True)
    write_csv(path, list(table), (list(map(format_cell, row, digit_counts)) for row in rows))


def check_table_path(path: Path, output_path: Path) -> None:
    """Raise `SegsproutError` unless `path` names a CSV file that is new, or has the header that `measure` writes."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise SegsproutError(f"--to is {path}. Name a file that ends in .csv, such as objects.csv.")
    if path.resolve() in [(output_path / name).resolve() for name in RESULT_FILES]:
        raise SegsproutError(f"{path} is one of the run's results. Choose another --to, such as objects.csv.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            header = file.readline(_MAX_HEADER_BYTES).decode(errors="replace").rstrip().split(",")
        columns = {column for column in header if not column.startswith("mean_band_")}
        if columns | _OPTIONAL_COLUMNS != set(_COLUMNS):
            raise SegsproutError(
                f"{path} already exists, and does not have the columns that measure writes. Choose another --to, or "
                "remove it."
            )
