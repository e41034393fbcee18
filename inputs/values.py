"""Cells as ids and flags, whether their column holds text or typed values."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.inputs.rows import Rows

# How exports spell a missing value. As a user id, any of them would be one very heavy user.
_NULLS = pa.array(["", "\\N", "null", "NULL", "Null", "None", "nan", "NaN", "<NA>", "NA", "N/A"])
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_FLAGS = dict.fromkeys(["true", "t", "yes", "y"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n"], False)


def text_of(rows: Rows, role: str) -> pa.Array:
    try:
        return rows[role].cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{rows.file}: {role} holds {rows[role].type}, which is neither text nor a number.\n"
            "Give each row one plain value."
        ) from error


def ids_of(rows: Rows, role: str) -> pa.Array:
    """Strings, kept as written, and null where there is none."""
    if pa.types.is_floating((column := rows[role]).type):
        # pandas turns whole numbers into floats once one of them is missing.
        return each_distinct(column, lambda x: f"{x:.0f}" if x % 1 == 0 else str(x), pa.string())
    return without_nulls(text_of(rows, role))


def without_nulls(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(texts, _NULLS), None, texts)


def flags_of(rows: Rows, role: str) -> pa.Array:
    """True or false, and null where a cell is neither. A count above zero is true."""

    def flag(text: str) -> bool | None:
        count = text.removesuffix(".0").removesuffix(".00")
        return bool(count.strip("0")) if count.isdecimal() else _FLAGS.get(text.lower())

    if pa.types.is_boolean((column := rows[role]).type):
        return column
    return each_distinct(text_of(rows, role), flag, pa.bool_())


def each_distinct(column: pa.Array, convert: Callable[[Any], object], to: pa.DataType) -> pa.Array:
    """Python's cost for each distinct value, not for each row. NaN and null stay null."""
    encoded = column.dictionary_encode()
    values = [
        convert(value) if value == value else None for value in encoded.dictionary.to_pylist()
    ]
    return pa.array(values, to).take(encoded.indices)


def numbers_of(rows: Rows, role: str) -> pa.Array:
    """Doubles, and null where a cell is no number."""
    if pa.types.is_floating(rows[role].type):
        return rows[role].cast(pa.float64())
    texts = without_nulls(text_of(rows, role))

    def found(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())

    # 1,234 alone could be a thousand. With 0,5 beside it and no point anywhere, it is not.
    if found(r"^[+-]?0,|,(\d\d?|\d{4,})$") and not found(r"\."):
        texts = pc.replace_substring(texts, ",", ".")
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None).cast(pa.float64())
