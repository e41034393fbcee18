"""A JSON Lines file's rows. A nested field is a column too, named as in `page.article_id`.

Arrow's reader is of no use here: it gives up at one malformed line or one id of another type.
"""

import itertools
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.files import NamedFile
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import ROWS_AT_ONCE, Rows

Object = dict[str, object]
FieldPath = tuple[str, ...]

# Numbers stay as they were written, since they may be ids.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_OBJECTS_LOOKED_INTO = 100
_DEEPEST = 8


def json_rows(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    known: dict[str, FieldPath] = {}
    while batch := list(itertools.islice(lines, ROWS_AT_ONCE)):
        yield _rows(file.name, roles, known, batch)


def _rows(
    file: str, roles: Roles, known: dict[str, FieldPath], lines: list[tuple[int, str]]
) -> Rows:
    objects = [_object(line) for _, line in lines]
    known.update({key: (key,) for key in dict.fromkeys(key for each in objects for key in each)})
    if not known:
        raise InputError(f"{file} is not JSON Lines. Write one object on each line.")
    # Looking into every object takes long, and is worth it only for a field that was asked for.
    asked = [name for name in roles.asked_names if "." in name]
    looked_into = objects if set(asked) - known.keys() else objects[:_OBJECTS_LOOKED_INTO]
    for path in dict.fromkeys(path for each in looked_into for path in _paths(each)):
        known.setdefault(".".join(path), path)

    names = list(known)
    columns = {
        role: _column(objects, known[names[place]])
        for role, place in roles.find(names, file).items()
    }
    reasons = pa.array([None if each else "not a JSON object" for each in objects], pa.string())
    numbers = np.array([number for number, _ in lines])
    return Rows(file, names, pa.table(columns), numbers, reasons, lambda i: lines[i][1].rstrip())


def _object(line: str) -> Object:
    try:
        parsed = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _paths(fields: Object, above: FieldPath = ()) -> Iterator[FieldPath]:
    for key, value in fields.items():
        yield (*above, key)
        if isinstance(value, dict) and len(above) < _DEEPEST:
            yield from _paths(value, (*above, key))


def _column(objects: list[Object], path: FieldPath) -> pa.Array:
    values = [each.get(path[0]) for each in objects]
    for key in path[1:]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return pa.array([_cell(value) for value in values], pa.string())


def _cell(value: object) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, indent=0)  # Its line breaks make it malformed as an id.
    # A title that was cut inside an emoji keeps half of a surrogate pair.
    return None if value is None else str(value).strip().encode(errors="replace").decode()
