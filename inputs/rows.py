"""A batch of a user's table: its malformed rows, and its cells as text, lists, flags and numbers."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import WHOLE_AS_FLOAT
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array
from bigfair.inputs.roles import segment_role
from bigfair.signals.totals import MOST_SEGMENTS
from bigfair.store import tables

ROWS_AT_ONCE = 65_536
BYTES_AT_ONCE = 4 * 2**20

Item = TypeVar("Item")

_LONGEST_CONTENT = 10_000  # of a malformed row, as it is kept

MAX_CANDIDATES = 5_000
TOO_MANY_CANDIDATES = f"more than the limit of {MAX_CANDIDATES:,} candidates"
DUPLICATES = "exact duplicates, counted once"
FORGOTTEN = "rows of forgotten readers, left out"
PREAMBLE = "title or header lines, skipped"

# How exports spell a missing value. As a user id, any of them would be one very heavy user.
NULLS: tuple[str, ...] = ("", "\\N", "null", "NULL", "Null", "None", "undefined", "(not set)")
NULLS += ("nan", "NaN", "NaT", "<NA>", "NA", "N/A")
MIXED = "(mixed)"  # the segment of an impression whose rows have several
# Numbers stay as they were written, since they may be ids.
JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)

_NAMES_THAT_LOOK_MISSING = ("NA", "None")  # a region, and a kind of subscription
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_OTHER_SIGN = {".": ",", ",": "."}
_NULLS = pa.array(NULLS)
_SPARKS_DOUBLE = r"^[1-9]\.[0-9]+E([7-9]|1[0-5])$"  # from ten million on, as in 1.2345678E7
_COUNT = re.compile(r"\d+([.,]\d*)?(e[+-]?\d\d?)?", re.IGNORECASE)
_FLAGS = dict.fromkeys(["true", "t", "yes", "y"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n"], False)
_UUID = pa.binary(16)
# One pair of brackets around it all, which `[Video] Sport [HD]` is not.
_BRACKETED = r"""(?s)^(\[(\s*["'\[{].*|[^\[\]]*)\]|\{(\s*["'{].*|[^{}]*)\})$"""
# An id may have brackets of its own, as a GUID has. A list is JSON or has a separator.
_LISTED_IDS = r"""[\s,;|"']|^(\[(0|[1-9][0-9.]*)?\]|\{\})$"""
_BETWEEN_ITEMS = "\x02|;,"  # The first is Hive's.
_QUOTED = r"""'[^']*'|"[^"]*\""""


@dataclass(frozen=True)
class Rows:
    file: str
    names: Sequence[str]  # of all the table's columns
    table: pa.Table  # a column for each role that was found; before that, by `column_at`
    lines: Array  # in Parquet, row numbers
    reasons: pa.Array  # why each row is malformed; null if it is sound
    content: Callable[[int], str]
    headings: int = 0
    separator: str | None = None
    decimal_mark: str | None = None  # None while the file has shown none
    is_ours: bool = False  # whether `serve --log` wrote it, so that no cell needs interpreting

    @classmethod
    def of(cls, file: str, names: Sequence[str], table: pa.Table, first: int) -> "Rows":
        """From typed columns, which cannot be ragged."""

        def content(row: int) -> str:
            return "\t".join(_shown(column[row]) for column in table.columns)

        lines, sound = first + np.arange(table.num_rows), pa.nulls(table.num_rows, pa.string())
        return cls(file, names, table, lines, sound, content)

    def __contains__(self, role: str) -> bool:
        return role in self.table.column_names

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, role: str) -> pa.Array:
        """All null, if the table lacks the role."""
        if role not in self:
            return pa.nulls(len(self), pa.string())
        chunks = self.table[role]
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def reject(self, malformed: pa.Array, reason: str) -> "Rows":
        """A row keeps the first reason that it is given."""
        if not pc.any(malformed).as_py():
            return self
        return replace(self, reasons=pc.coalesce(self.reasons, pc.if_else(malformed, reason, None)))

    def emptied(self, role: str, cells: pa.Array) -> "Rows":
        """With null in these cells. If it is all of them, the column is one of text."""
        column = pc.if_else(cells, None, self[role]) if cells.false_count else self[""]
        return replace(self, table=self.table.drop_columns(role).append_column(role, column))

    def insist(self) -> None:
        """Refuse the first malformed row, for a command that has no place to set it aside."""
        for row in self.rejected().slice(0, 1).to_pylist():
            raise InputError(
                f"{self.file}, line {row['line']}: {row['reason']}: {row['content'][:120]!r}\n"
                "Mend or remove this row."
            )

    def rejected(self) -> pa.Table:
        places = pc.indices_nonzero(self.reasons.is_valid()).to_numpy()
        contents = [self.content(place)[:_LONGEST_CONTENT] for place in places.tolist()]
        columns = [[self.file] * len(places), self.lines[places], self.reasons.take(places)]
        return pa.table([*columns, contents], tables.REJECTED)


def batched(
    items: Iterable[Item], size_of: Callable[[Item], int], most: int
) -> Iterator[list[Item]]:
    """At most `most` at once, and fewer if they fill `BYTES_AT_ONCE`."""
    batch, size = list[Item](), 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= BYTES_AT_ONCE or len(batch) == most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def column_at(place: int) -> str:
    """What a table's column is called until it has its role."""
    return f"c{place}"


def _shown(cell: pa.Scalar) -> str:
    # A time may lie beyond what Python's own type can hold.
    return str(cell.cast(pa.string()) if pa.types.is_temporal(cell.type) else cell)


def reasons_of(rejected: pa.Table) -> Counter[str]:
    return Counter(rejected["reason"].to_pylist())


def refuse_malformed(
    name: str, reasons: Counter[str], total: int, first: Mapping[str, Any], most: float
) -> None:
    """If more than the share `most` of an input's rows is. `first` is one of those."""
    if (count := reasons.total()) > most * total:
        listed = "".join(f"  {rows:,} × {reason}\n" for reason, rows in reasons.most_common())
        place = f"{first['file']}, line {first['line']}" if first["line"] else first["file"]
        raise InputError(
            f"{name}: {count:,} of {total:,} rows ({count / total:.1%}) are malformed, and "
            f"--max-rejected allows {most:.1%}.\n{listed}"
            f"The first is in {place}: {str(first['content'])[:120]!r}\n"
            "Mend these rows, or raise --max-rejected to leave them out."
        )


def text_of(rows: Rows, role: str) -> pa.Array:
    """Each cell as text. A word such as `null` stays a word."""
    column = rows[role]
    if pa.types.is_decimal(column.type):
        return each_distinct(column, _without_trailing_zeros, pa.string())
    try:
        if column.type != pa.uuid():
            return column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        pass  # Warehouses with no type for a UUID export its 16 bytes.
    try:
        return each_distinct(column.cast(_UUID), lambda raw: str(UUID(bytes=raw)), pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{rows.file}: {role} holds {column.type}, which is neither text nor a number.\n"
            "Give each row one plain value. Name a nested field as in --column news_id=page.id."
        ) from error


def _without_trailing_zeros(number: Decimal) -> str:
    whole, _, fraction = f"{number:f}".partition(".")
    return f"{whole}.{fraction}".rstrip("0").removesuffix(".")


def names_of(rows: Rows, role: str) -> pa.Array:
    """Strings, kept as written, and null where there is none."""
    if pa.types.is_floating((column := rows[role]).type):
        return each_distinct(column, lambda x: f"{x:.0f}" if x % 1 == 0 else str(x), pa.string())
    return without_nulls(text_of(rows, role))


def values_of(rows: Rows, role: str) -> pa.Array:
    """Like `names_of`, but a whole number has one spelling, however it was saved."""
    texts = names_of(rows, role)
    characters = characters_of(texts)
    if b"E" in characters and pc.any(pc.match_substring_regex(texts, _SPARKS_DOUBLE)).as_py():
        return each_distinct(texts, plain_value, pa.string())
    if b".0" in characters or b",0" in characters:
        return pc.replace_substring_regex(texts, f"^{WHOLE_AS_FLOAT}$", r"\1")
    return texts


def plain_value(text: str) -> str | None:
    """`values_of` for one text."""
    if "." not in text and "," not in text:
        return None if text in NULLS else text
    if re.fullmatch(_SPARKS_DOUBLE, text):
        text = f"{Decimal(text):f}"
    return whole[1] if (whole := re.fullmatch(WHOLE_AS_FLOAT, text)) else text


def characters_of(texts: pa.Array) -> bytes:
    """Those of all cells, which are searched far faster than the cells."""
    return bytes(texts.buffers()[2] or b"")


def without_nulls(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(texts, _NULLS), None, texts)


def split_ids(text: str, separators: str = ",;|") -> list[str]:
    """Between spaces or separators, also as Python or JSON prints a list."""
    return re.findall(rf"""[^\s{separators}\[\]"']+""", text)


def are_lists(rows: Rows, role: str) -> pa.Array:
    """Whether each cell is a list or a record, typed or as text in brackets."""
    column = rows[role]
    if pa.types.is_nested(column.type):
        return column.is_valid()
    if _is_text(column.type):
        characters = characters_of(column)
        if b"[" in characters or b"{" in characters:
            found = pc.match_substring_regex(column, _BRACKETED)
            if role in ("news_id", "user_id"):
                found = pc.and_(found, pc.match_substring_regex(column, _LISTED_IDS))
            return found.fill_null(False)
    return pa.repeat(False, len(column))


def parsed(text: str) -> object:
    """None if it is malformed. pandas saves records as Python prints them, so that is read too."""
    try:
        return (
            ast.literal_eval(text) if text.startswith(("{'", "[{'")) else JSON_DECODER.decode(text)
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def items_of(cell: object, by_spaces: bool = True) -> list[object]:
    """Of a typed list, of one as JSON, Python, Spark or Postgres print it, or of separated text."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [] if cell is None or cell != cell else [cell]
    if re.match(_BRACKETED, cell):
        if (value := parsed(cell)) is not None:
            return items_of(value or None)
        cell = cell[1:-1]
    unquoted = re.sub(_QUOTED, "", cell)
    separator = next((s for s in _BETWEEN_ITEMS if s in unquoted), r"\s" if by_spaces else "\n")
    found = re.findall(rf"\s*({_QUOTED}|[^{separator}]+)", "" if cell in NULLS else cell)
    return [item for each in found if (item := each.strip().strip("'\""))]


def flags_of(rows: Rows, role: str) -> pa.Array:
    """True or false, and null where a cell is neither. A count above zero is true."""
    if pa.types.is_boolean((column := rows[role]).type):
        return column
    return each_distinct(text_of(rows, role), parse_flag, pa.bool_())


def parse_flag(text: str) -> bool | None:
    if not _COUNT.fullmatch(text):
        return _FLAGS.get(text.lower())
    count = Decimal(text.replace(",", "."))
    return bool(count) if count == count.to_integral_value() else None


def each_distinct(column: pa.Array, convert: Callable[[Any], object], to: pa.DataType) -> pa.Array:
    """Python's cost for each distinct value, not for each row. NaN and null stay null."""
    encoded = column.dictionary_encode()
    values = [
        convert(value) if value == value else None for value in encoded.dictionary.to_pylist()
    ]
    return pa.array(values, to).take(encoded.indices)


def with_decimal_mark(batches: Iterable[Rows], roles: Sequence[str]) -> Iterator[Rows]:
    """One file's batches, with the mark that the text of these roles has shown so far.

    A file has one decimal mark, and the other sign can only group thousands.
    """
    shown: dict[str, str] = {}  # a cell that shows each mark
    for rows in batches:
        columns = [rows[role] for role in roles if _is_text(rows[role].type)]
        texts = pa.chunked_array([column.cast(pa.string()) for column in columns], pa.string())
        for mark in _OTHER_SIGN.keys() - shown.keys():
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


def floats_of(rows: Rows, role: str) -> pa.Array:
    """Doubles, and null where a cell is no number."""
    if pa.types.is_floating(rows[role].type):
        return rows[role].cast(pa.float64())
    texts = without_nulls(text_of(rows, role))
    if not characters_of(texts).isascii():  # as French and Swedish spreadsheets save numbers
        texts = pc.replace_substring(texts, "−", "-")
        texts = pc.replace_substring_regex(texts, r"[\x{a0}\x{202f}](\d{3})\b", r"\1")
    if (mark := rows.decimal_mark) and _is_text(rows[role].type):
        if pc.any(pc.match_substring(texts, other := _OTHER_SIGN[mark])).as_py():
            grouped = pc.match_substring_regex(texts, _grouped_by(other))
            texts = pc.if_else(grouped, pc.replace_substring(texts, other, ""), texts)
        texts = texts if mark == "." else pc.replace_substring(texts, mark, ".")
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None).cast(pa.float64())


def _showing(mark: str, texts: pa.ChunkedArray) -> str | None:
    """A cell that can only be read with this decimal mark. 1,234 alone could be a thousand."""
    with_mark = texts.filter(pc.match_substring(texts, mark))
    decimals = with_mark.filter(pc.invert(pc.match_substring_regex(with_mark, _grouped_by(mark))))
    fraction = _first(decimals, rf"(?i)^[+-]?[\d{_OTHER_SIGN[mark]}]*[{mark}]\d+(e[+-]?\d+)?$")
    return fraction or _first(texts, _grouped_by(_OTHER_SIGN[mark], groups="{2,}"))


def _grouped_by(sign: str, groups: str = "+") -> str:
    return rf"^[+-]?[1-9]\d{{0,2}}([{sign}]\d{{3}}){groups}([{_OTHER_SIGN[sign]}]\d*)?$"


def _first(texts: pa.ChunkedArray, pattern: str) -> str | None:
    found = texts.filter(pc.match_substring_regex(texts, pattern))
    return str(found[0]) if len(found) else None


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def segment_names(names: Iterable[str], option: str) -> list[str]:
    """The columns that put impressions into groups, as a device does. In order, each once."""
    distinct: dict[str, str] = {}
    for name in names:
        if not plain_name(name):
            raise InputError(f"{option} is {name!r}. Give the name of a column.")
        distinct.setdefault(plain_name(name), name.strip())
    if len(distinct) > MOST_SEGMENTS:
        raise InputError(
            f"{option} names {len(distinct)} segments, past the limit of {MOST_SEGMENTS}. Give fewer."
        )
    return list(distinct.values())


def segment_values(rows: Rows, segment: str) -> pa.Array:
    """Text that is the same however the table was saved, and null where there is no value."""
    role = segment_role(segment)
    if pa.types.is_nested(rows[role].type):
        raise InputError(
            f"{rows.file}: {segment} holds {rows[role].type}, and a segment needs one plain value "
            "in each row.\nName a nested field as in device.type."
        )
    cells = rows[role] if pa.types.is_floating(rows[role].type) else text_of(rows, role)
    return each_distinct(cells, segment_value, pa.string())


def segment_value(value: object) -> str | None:
    """The same for one value, such as a request's."""
    if isinstance(value, list | tuple | dict):
        raise InputError(f"a segment is {value!r:.60}. Give it one plain value.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if (text := str(value).strip()).lower() in ("true", "false"):
        return text.lower()
    return text if value is not None and text in _NAMES_THAT_LOOK_MISSING else plain_value(text)


def one_value_each(values: pa.ChunkedArray, starts: Array) -> pa.Array:
    """For each run of rows. A null gives way, and several values become `MIXED`."""
    encoded = values.combine_chunks().dictionary_encode()
    texts = pa.concat_arrays([encoded.dictionary, pa.array([MIXED, None])])
    mixed, null = len(texts) - 2, len(texts) - 1
    lowest = np.minimum.reduceat(encoded.indices.fill_null(null).to_numpy(), starts)
    highest = np.maximum.reduceat(encoded.indices.fill_null(-1).to_numpy(), starts)
    return texts.take(np.where(highest > lowest, mixed, lowest))
