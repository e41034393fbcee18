"""A batch of a user's table by role, and the count of its malformed rows. None goes uncounted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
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

    def only(self, malformed: pa.Array) -> "Rows":
        """Keep the reasons of these rows, and count all others as sound."""
        return replace(self, reasons=pc.if_else(malformed, self.reasons, None))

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
