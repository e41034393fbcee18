"""JSON: a file's rows, and the fields inside a cell. A field is named as in `page.article_id`.

Arrow's reader is of no use here: it gives up at one malformed line or one id of another type.
"""

import ast
import itertools
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.files import JSON_ARRAY, NamedFile
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import ROWS_AT_ONCE, Rows, column_at
from bigfair.inputs.text import MAX_LINE_BYTES

FieldPath = tuple[str, ...]

# Numbers stay as they were written, since they may be ids.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_BEFORE_AN_ELEMENT = re.compile(r"\s*[\[,]\s*")
_OBJECTS_LOOKED_INTO = 100
_DEEPEST = 8


def json_rows(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    is_array = file.format == JSON_ARRAY
    lines = _elements(file) if is_array else enumerate(file.lines(), 1)
    filled = ((number, line) for number, line in lines if line.strip())
    known: dict[str, FieldPath] = {}
    while batch := list(itertools.islice(filled, ROWS_AT_ONCE)):
        yield _rows(file.name, roles, known, batch)


def _elements(file: NamedFile) -> Iterator[tuple[int, str]]:
    """The line and the text of each element of an array, which may be too large to hold."""
    blocks, text, place, line = file.blocks(), "", 0, 1
    while True:
        if len(text) - place < MAX_LINE_BYTES and (block := next(blocks, None)) is not None:
            text, place = text[place:] + block, 0
            continue
        gap = _BEFORE_AN_ELEMENT.match(text, place)
        start = gap.end() if gap else place
        line += text.count("\n", place, start)
        try:
            place = _DECODER.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            if text[start:].strip() == "]":
                return
            raise InputError(
                f"{file.name}, line {line}: the JSON array is cut short or malformed at "
                f"{text[start : start + 60]!r}.\nMend it, or write one object on each line."
            ) from None
        yield line, text[start:place]
        line += text.count("\n", start, place)


def _rows(
    file: str, roles: Roles, known: dict[str, FieldPath], lines: list[tuple[int, str]]
) -> Rows:
    objects = [each if isinstance(each := parsed(line), dict) else {} for _, line in lines]
    known.update({key: (key,) for key in dict.fromkeys(key for each in objects for key in each)})
    if not known:
        raise InputError(f"{file} is not JSON Lines. Write one object on each line.")
    add_paths(known, objects, roles.asked_names)
    names = list(known)
    places = roles.places_to_read(names, file)
    columns = {column_at(place): field_column(objects, known[names[place]]) for place in places}
    reasons = pa.array([None if each else "not a JSON object" for each in objects], pa.string())
    numbers = np.array([number for number, _ in lines])
    return Rows(file, names, pa.table(columns), numbers, reasons, lambda i: lines[i][1].rstrip())


def parsed(text: str) -> object:
    """None if it is malformed. pandas saves records as Python prints them, so that is read too."""
    try:
        return ast.literal_eval(text) if text.startswith(("{'", "[{'")) else _DECODER.decode(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def add_paths(
    known: dict[str, FieldPath], values: Sequence[object], asked: Sequence[str], column: str = ""
) -> None:
    """The fields of a file's objects, or those of a column's cells, which may be inside lists."""

    def paths(value: object, above: FieldPath) -> Iterator[FieldPath]:
        for record in value if column and isinstance(value, list) else [value]:
            if isinstance(record, dict) and len(above) <= _DEEPEST:
                for key, inner in record.items():
                    yield (*above, str(key))
                    if isinstance(inner, dict | list):
                        yield from paths(inner, (*above, str(key)))

    # Looking into every object takes long, and is worth it only for a field that was asked for.
    is_missing = any("." in name and name not in known for name in asked)
    looked_into = values if is_missing else values[:_OBJECTS_LOOKED_INTO]
    above = (column,) if column else ()
    for path in dict.fromkeys(path for each in looked_into for path in paths(each, above)):
        known.setdefault(".".join(path), path)


def field_column(values: Sequence[object], path: FieldPath) -> pa.Array:
    for key in path:
        values = [each.get(key) if isinstance(each, dict) else None for each in values]
    return pa.array([cell_text(value) for value in values], pa.string())


def field_of(value: object, path: Sequence[str]) -> object:
    """Lists on the way give one flat list, or None if no record in them has the field."""
    if not path:
        return value
    if not isinstance(value, list):
        return field_of(value.get(path[0]), path[1:]) if isinstance(value, dict) else None
    found = [field_of(each, path) for each in value]
    flat = [item for each in found for item in (each if isinstance(each, list) else [each])]
    return flat if flat.count(None) < len(flat) else None


def cell_text(value: object) -> str | None:
    if isinstance(value, list | dict):
        # Its line breaks make it malformed as an id.
        return json.dumps(value, indent=0, default=cell_text, skipkeys=True)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # A title that was cut inside an emoji keeps half of a surrogate pair.
    return None if value is None else str(value).strip().encode(errors="replace").decode()
