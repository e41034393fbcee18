"""Cells as numbers. A file has one decimal mark, and the other sign can only group thousands."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.inputs.rows import Rows
from bigfair.inputs.values import text_of, without_nulls

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_OTHER = {".": ",", ",": "."}


def with_decimal_mark(batches: Iterable[Rows], roles: Sequence[str]) -> Iterator[Rows]:
    """One file's batches, with the mark that the text of these roles has shown so far."""
    shown: dict[str, str] = {}  # a cell that shows each mark
    for rows in batches:
        columns = [rows[role] for role in roles if _is_text(rows[role].type)]
        texts = pa.chunked_array([column.cast(pa.string()) for column in columns], pa.string())
        for mark in _OTHER.keys() - shown.keys():
            if cell := _showing(mark, texts):
                shown[mark] = cell
        if len(shown) > 1:
            raise InputError(
                f"{rows.file} has both decimal marks, as in {shown['.']} and {shown[',']}.\n"
                "Save it with one, and with no separator of thousands."
            )
        if not shown and (unclear := _first(texts, _grouped_by(".", groups="{1}"))):
            if rows.separator not in (None, ","):  # Any other may go with decimal commas.
                raise InputError(
                    f"{rows.file}: the point in {unclear} may be a decimal mark or separate "
                    "thousands.\nSave the file with no separator of thousands, or with commas "
                    "between its columns."
                )
            shown["."] = unclear
        yield replace(rows, decimal_mark=next(iter(shown), None))


def numbers_of(rows: Rows, role: str) -> pa.Array:
    """Doubles, and null where a cell is no number."""
    if pa.types.is_floating(rows[role].type):
        return rows[role].cast(pa.float64())
    texts = without_nulls(text_of(rows, role))
    if rows.decimal_mark and _is_text(rows[role].type):
        texts = _plain(texts, rows.decimal_mark)
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None).cast(pa.float64())


def _plain(texts: pa.Array, mark: str) -> pa.Array:
    other = _OTHER[mark]
    if pc.any(pc.match_substring(texts, other)).as_py():
        grouped = pc.match_substring_regex(texts, _grouped_by(other))
        texts = pc.if_else(grouped, pc.replace_substring(texts, other, ""), texts)
    return texts if mark == "." else pc.replace_substring(texts, mark, ".")


def _showing(mark: str, texts: pa.ChunkedArray) -> str | None:
    """A cell that can only be read with this decimal mark. 1,234 alone could be a thousand."""
    with_mark = texts.filter(pc.match_substring(texts, mark))
    decimals = with_mark.filter(pc.invert(pc.match_substring_regex(with_mark, _grouped_by(mark))))
    fraction = _first(decimals, rf"(?i)^[+-]?[\d{_OTHER[mark]}]*[{mark}]\d+(e[+-]?\d+)?$")
    return fraction or _first(texts, _grouped_by(_OTHER[mark], groups="{2,}"))


def _grouped_by(sign: str, groups: str = "+") -> str:
    return rf"^[+-]?[1-9]\d{{0,2}}([{sign}]\d{{3}}){groups}([{_OTHER[sign]}]\d*)?$"


def _first(texts: pa.ChunkedArray, pattern: str) -> str | None:
    found = texts.filter(pc.match_substring_regex(texts, pattern))
    return str(found[0]) if len(found) else None


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
