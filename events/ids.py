"""What an id is, in a table's column and as a single value.

An id is text, kept as written. A whole number is one id however it was saved, and a placeholder
such as `null` is no id.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.inputs.rows import Rows, characters_of, plain_value, values_of

LONGEST_ID = 2_048
ROUNDED = r"^[1-9]([.,][0-9]{1,5})?E\+[0-9][0-9]$"

_WAS_ROUNDED = "a long id that a spreadsheet has rounded (export the ids again, as text)"
_LOST_DIGITS = "an id that is a float and has lost digits (give it as text)"
_SEVERAL = "an id with a line break, or a list or a record in its place"
_TOO_LONG = f"an id of more than the limit of {LONGEST_ID:,} characters"
# By NumPy's, torch's and Arrow's names. From this power of two on, a float skips whole numbers.
_EXACT_BITS = {"float16": 11, "halffloat": 11, "bfloat16": 8, "float32": 24, "float": 24}
_EXACT_BITS_OF_A_DOUBLE = 53


def id_of(value: object, number_type: str = "") -> str | None:
    """None for a missing one. `number_type` is that of the column which the value came from."""
    plain = value if type(value) in (str, int) else in_python(value)
    if isinstance(plain, bool | bytes | list | tuple | set | Mapping):
        raise InputError(f"{value!r:.60} is not an id. Give text or a whole number.")
    if isinstance(plain, float) and plain.is_integer():
        if abs(plain) >= _first_inexact(number_type or type_of(value)):
            raise InputError(f"{plain:.0f} is {_LOST_DIGITS}.")
        plain = int(plain)
    if len(text := str(plain)) > LONGEST_ID:
        raise InputError(f"{text!r:.60} is {_TOO_LONG}.")
    if "\n" in text:
        raise InputError(f"{text!r:.60} is {_SEVERAL}.")
    if "E+" in text and re.match(ROUNDED, text):
        raise InputError(f"{text} is {_WAS_ROUNDED}.")
    if not text.isascii() and re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"{text!a:.60} is not an id, as it holds half of a character.")
    return plain_value(text)


def reader_of(value: object, anonymous: Collection[str] = ()) -> str | None:
    """None for one who is logged out. `anonymous` comes from `anonymous_ids`."""
    return None if (user_id := id_of(value)) in anonymous else user_id


def anonymous_ids(given: Iterable[object]) -> list[str]:
    """The ids that stand for logged-out readers."""
    return sorted(filter(None, {plain_value(str(each)) for each in given}))


def ids_of(rows: Rows, role: str) -> pa.Array:
    """Null where there is none. It refuses a table with an unsound id."""
    checked, ids = checked_ids(replace(rows, reasons=pa.nulls(len(rows), pa.string())), role)
    checked.insist()
    return ids


def checked_ids(rows: Rows, role: str, among: pa.Array | bool = True) -> tuple[Rows, pa.Array]:
    """As `ids_of`, but an unsound id costs only its row, if that is `among` these."""
    column, ids, faults = rows[role], values_of(rows, role), {}
    if pa.types.is_floating(column.type):
        sizes = np.abs(column.to_numpy(zero_copy_only=False).astype(float))
        faults[_LOST_DIGITS] = pa.array(sizes >= _first_inexact(str(column.type)))
    if b"E+" in (characters := characters_of(ids)):
        faults[_WAS_ROUNDED] = pc.match_substring_regex(ids, ROUNDED)
    if b"\n" in characters:
        faults[_SEVERAL] = pc.match_substring(ids, "\n")
    if (pc.max(pc.binary_length(ids)).as_py() or 0) > LONGEST_ID:
        faults[_TOO_LONG] = pc.greater(pc.utf8_length(ids), LONGEST_ID)
    for reason, unsound in faults.items():
        rows = rows.reject(pc.and_(unsound.fill_null(False), among), f"{role} holds {reason}")
    return rows, ids


def _first_inexact(number_type: str) -> int:
    return 1 << _EXACT_BITS.get(number_type, _EXACT_BITS_OF_A_DOUBLE)


def in_python(value: Any) -> Any:
    """A value or a column of NumPy, pandas, torch or Arrow, in Python's own types."""
    for method in ("tolist", "to_pylist", "as_py"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def type_of(numbers: object) -> str:
    """The name of the type of such a value or column."""
    name = str(getattr(numbers, "dtype", getattr(numbers, "type", ""))).lower()
    return name.removeprefix("torch.").removesuffix("[pyarrow]")
