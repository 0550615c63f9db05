"""Writing and reading back segsprout's CSV files.

Cells are escaped so that a spreadsheet never evaluates one as a formula (CSV injection), and so that every image name
and class name survives a round trip.
"""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from io import StringIO
from itertools import islice, zip_longest
from pathlib import Path

from segsprout.core.atomic_write import atomic_write
from segsprout.formats.source_files import wrap_parse_errors
from segsprout.formats.text_decoding import decode_text

TAG_SEPARATORS = ";\N{FULLWIDTH SEMICOLON}|,\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}"
"""Characters that can separate the tags in a cell, by priority: only the first that occurs in a cell splits it."""

_DELIMITERS = ",;\t"
_MAX_HEADER_SEARCH_ROWS = 20

# A spreadsheet whose delimiter is not the comma ignores our quoting, and starts a cell after each semicolon, tab or
# line break. A formula that already starts with apostrophes gets one more, so unescaping always removes exactly one.
_CELL_START = r"(?<![^;\t\r\n])"
_FORMULA_LOOKAHEAD = r"""(?=['" ]*[=+\-@\t\r])"""
_FORMULA_START = re.compile(_CELL_START + _FORMULA_LOOKAHEAD)
_FORMULA_ESCAPE = re.compile(f"{_CELL_START}'{_FORMULA_LOOKAHEAD}")
# A file name need not be valid Unicode, but the CSV file must be. The surrogates that stand for undecodable bytes are
# written as JSON escapes, and so is a backslash that would be mistaken for the start of such an escape.
_CHARACTER_TO_ESCAPE = re.compile(r"[\udc80-\udcff]|\\(?=udc|u005c)")
_ESCAPE_SEQUENCE = re.compile(r"\\u(dc[89a-f][0-9a-f]|005c)")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Atomically write a UTF-8 CSV file. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, header))
        writer.writerows(map(escape_cell, row) for row in rows)


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read a file from `write_csv` that has an `image` column, as one dictionary per row with lowercase keys.

    The changes that a spreadsheet makes on saving are tolerated: another encoding or delimiter, blank rows, and title
    rows above the header.
    """
    data = path.read_bytes()
    with wrap_parse_errors(path, "a table"):
        text = decode_text(data, str(path))
        for delimiter in _DELIMITERS:
            reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter)
            rows = (row for row in reader if "".join(row).strip())
            for candidate_row in islice(rows, _MAX_HEADER_SEARCH_ROWS):
                header = [cell.strip().lower() for cell in candidate_row]
                if "image" in header:
                    return [_parse_record(header, row) for row in rows]
        raise ValueError("it has no column named 'image'")


def join_tags(names: Iterable[str]) -> str:
    """Format class names as one cell, from which `split_tags` recovers them.

    The names are joined by `;`. The cell is a JSON list instead if a name contains `;` or starts like a list.
    """
    names = list(names)
    if any(";" in name or name.startswith(("[", "(", "{")) for name in names):
        return json.dumps(names, ensure_ascii=False)
    if len(names) == 1 and any(separator in names[0] for separator in TAG_SEPARATORS):
        # The trailing semicolon takes priority over the separator inside the name.
        return f"{names[0]};"
    return ";".join(names)


def unescape_cell(cell: str) -> str:
    """Reverse the escaping that `write_csv` applies to a text cell."""
    if "\\" in cell:
        cell = _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), cell)
    return _FORMULA_ESCAPE.sub("", cell) if "'" in cell else cell


def escape_cell(cell: object) -> object:
    """Escape surrogates and formula prefixes in a text cell. Other values are returned unchanged."""
    if not isinstance(cell, str):
        return cell
    text = _CHARACTER_TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", cell)
    return _FORMULA_START.sub("'", text)


def _parse_record(header: Sequence[str], row: Sequence[str]) -> dict[str, str]:
    """Map column names to unescaped cells. Missing trailing cells are empty."""
    if any(row[len(header) :]):
        raise ValueError(f"the row that starts with {row[0]!r} has more cells than the header")
    return dict(zip_longest(header, map(unescape_cell, row[: len(header)]), fillvalue=""))
