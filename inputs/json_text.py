"""JSON: a file's rows, and the fields inside a cell. A field is named as in `page.article_id`.

Arrow's reader is of no use here: it gives up at one malformed line or one id of another type.
"""

import json
import re
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.files import BYTE_ORDER_MARK, JSON_ARRAY, MAX_LINE_BYTES, NamedFile
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import (
    BYTES_AT_ONCE,
    JSON_DECODER,
    ROWS_AT_ONCE,
    Rows,
    batched,
    column_at,
    parsed,
)

FieldPath = tuple[str, ...]

_BEFORE_AN_ELEMENT = re.compile(r"\s*[\[,]\s*")
_SPACE = re.compile(r"\s*")
_WHOLE_LINE = re.compile(r"[^\r\n]*[^\s{\[,][ \t]*[\r\n]")  # unlike the first of indented JSON
_OBJECTS_LOOKED_INTO = 100
_DEEPEST = 8


def json_rows(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    with file.text() as text:
        start = text.read(MAX_LINE_BYTES).lstrip(BYTE_ORDER_MARK).lstrip()
    has_lines = file.format != JSON_ARRAY and _WHOLE_LINE.match(start)
    lines = enumerate(file.lines(), 1) if has_lines else _elements(file)
    filled = ((number, line) for number, line in lines if line.strip())
    known: dict[str, FieldPath] = {}
    for number, batch in enumerate(batched(filled, lambda row: len(row[1]), ROWS_AT_ONCE)):
        rows = _rows(file.name, roles, known, batch)
        if not number and len(rows) == 1:
            _refuse_envelope(rows, roles, parsed(batch[0][1]))
        yield rows


def _elements(file: NamedFile) -> Iterator[tuple[int, str]]:
    """The line and the text of each element of an array, or of each object of a series."""
    is_array, place, line = file.format == JSON_ARRAY, 0, 1
    with file.text() as source:
        text = source.read(1).removeprefix(BYTE_ORDER_MARK)
        while True:
            while len(text) - place < MAX_LINE_BYTES and (block := source.read(BYTES_AT_ONCE)):
                text, place = text[place:] + block, 0
            gap = (_BEFORE_AN_ELEMENT if is_array else _SPACE).match(text, place)
            start = gap.end() if gap else place
            line += text.count("\n", place, start)
            try:
                place = JSON_DECODER.raw_decode(text, start)[1]
                is_sound = place - start <= MAX_LINE_BYTES
            except (ValueError, RecursionError):
                if text[start:].strip() == ("]" if is_array else ""):
                    return
                is_sound = False
            if not is_sound:
                raise InputError(
                    f"{file.name}, line {line}: the JSON at {text[start : start + 60]!r} is cut "
                    f"short, malformed, or longer than a row's limit of {MAX_LINE_BYTES // 2**20} "
                    "MiB.\nMend it. If the rows are a list inside one object, save that list alone."
                )
            yield line, text[start:place]
            line += text.count("\n", start, place)


def _refuse_envelope(rows: Rows, roles: Roles, only_object: object) -> None:
    """A file of one object may be one row. It is not if what a row needs lies within a list."""
    of_events = [role for role in roles.required if role != "news_id"]  # which may list articles
    needed = ("news_id", "title") if "title" in roles else of_events
    if all(roles.matches(role, rows.names) for role in needed):
        return
    if lists := list(_lists_of_records(only_object)):
        raise InputError(
            f"{rows.file}: its rows are a list inside one object, which is not read.\n"
            f"Save that list alone, as in: jq {shlex.quote(max(lists)[1])}"
        )


def _lists_of_records(value: object, path: str = "") -> Iterator[tuple[int, str]]:
    """The length and the path of each."""
    if isinstance(value, dict) and path.count(".") <= _DEEPEST:
        for key, inner in value.items():
            yield from _lists_of_records(inner, f"{path}.{key}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield len(value), path
        if len(value) == 1:
            yield from _lists_of_records(value[0], f"{path}[0]")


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
