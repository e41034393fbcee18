"""A user's table, in Parquet, CSV, TSV or JSON Lines, as batches with a column for each role."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.inputs.delimited import HEAD_LINES, delimited_rows
from bigfair.inputs.files import NamedFile, list_files
from bigfair.inputs.roles import Roles
from bigfair.store import tables
from bigfair.store.location import Place

ROWS_AT_ONCE = 65_536
_PIECE_BYTES = 64 * 2**20
_PARQUET = (".parquet", ".parq", ".pq")
_JSON = (".jsonl", ".ndjson", ".json")
_NOT_READ = (".zip", ".xlsx", ".xls", ".orc", ".avro", ".bz2", ".zst", ".pkl", ".pickle")


@dataclass(frozen=True)
class Rows:
    file: str
    names: Sequence[str]  # of all the table's columns
    table: pa.Table  # a column for each role that was found
    lines: Array  # in Parquet, row numbers
    reasons: pa.Array  # why each row is malformed; null if it is sound
    content: Callable[[int], str]
    headings: int = 0

    @classmethod
    def of(cls, file: str, names: Sequence[str], table: pa.Table, first: int) -> "Rows":
        """From typed columns, which cannot be ragged."""

        def content(row: int) -> str:
            return "\t".join(_shown(column[row]) for column in table.columns)

        lines, sound = first + np.arange(table.num_rows), pa.nulls(table.num_rows, pa.string())
        return cls(file, names, table, lines, sound, content)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, role: str) -> pa.Array:
        """All null, if the table lacks the role."""
        if role not in self.table.column_names:
            return pa.nulls(len(self), pa.string())
        column = self.table[role].combine_chunks()
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def reject(self, malformed: pa.Array, reason: str) -> "Rows":
        """A row keeps the first reason that it is given."""
        if not pc.any(malformed).as_py():
            return self
        return replace(self, reasons=pc.coalesce(self.reasons, pc.if_else(malformed, reason, None)))

    def insist(self) -> None:
        """For a command that has no place to set malformed rows aside."""
        for row in self.rejected().slice(0, 1).to_pylist():
            raise InputError(
                f"{self.file}, line {row['line']}: {row['reason']}: {row['content'][:120]!r}\n"
                "Mend or remove this row."
            )

    def rejected(self) -> pa.Table:
        places = pc.indices_nonzero(self.reasons.is_valid()).to_numpy()
        contents = [self.content(place) for place in places.tolist()]
        columns = [[self.file] * len(places), self.lines[places], self.reasons.take(places)]
        return pa.table([*columns, contents], tables.REJECTED)


def _shown(cell: pa.Scalar) -> str:
    # A time may lie beyond what Python's own type can hold.
    return str(cell.cast(pa.string()) if pa.types.is_temporal(cell.type) else cell)


def pieces_of(file: NamedFile) -> Sequence[range | None]:
    """Shares for parallel readers. Text is one: only its start tells where a quoted cell ends."""
    if file.suffix not in _PARQUET or file.size <= _PIECE_BYTES:
        return [None]
    with file.reading(), file.location.open() as source:
        groups = pq.ParquetFile(source).num_row_groups
    step = max(1, groups * _PIECE_BYTES // file.size)
    return [range(first, min(first + step, groups)) for first in range(0, groups, step)]


def read_rows(file: NamedFile, roles: Roles, piece: range | None = None) -> Iterator[Rows]:
    """The format follows from the name. What is not Parquet or JSON is delimited text."""
    if file.suffix in _NOT_READ:
        raise InputError(
            f"{file.name}: {file.suffix} files are not read. "
            "Give Parquet, CSV, TSV or JSON Lines, plain or gzipped."
        )
    if file.suffix in _PARQUET:
        return _parquet(file, roles, piece)
    return _json_lines(file, roles) if file.suffix in _JSON else _delimited(file, roles)


def read_table_rows(place: Place, roles: Roles) -> Iterator[Rows]:
    """Those of all of a table's files, in one process. A table that has none is refused."""
    count = 0
    for file in list_files(place):
        for rows in read_rows(file, roles):
            count += len(rows)
            yield rows
    if not count:
        raise InputError(f"{place} has no rows. Check that it is the right file.")


def _parquet(file: NamedFile, roles: Roles, groups: range | None) -> Iterator[Rows]:
    with file.reading(), file.location.open() as source:
        parquet = pq.ParquetFile(source, coerce_int96_timestamp_unit="us")
        names = parquet.schema_arrow.names
        wanted = {role: names[place] for role, place in roles.find(names, file.name).items()}
        earlier = range(groups.start if groups else 0)
        first = 1 + sum(parquet.metadata.row_group(group).num_rows for group in earlier)
        columns = list(set(wanted.values()))
        for batch in parquet.iter_batches(ROWS_AT_ONCE, groups, columns, use_threads=False):
            table = pa.table({role: batch[name] for role, name in wanted.items()})
            yield Rows.of(file.name, names, table, first)
            first += batch.num_rows


def _delimited(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    rows = delimited_rows(file.lines, file.name)
    head = list(itertools.islice(rows, HEAD_LINES))
    if not head:
        return
    # The header names the most roles. Without one, the first full row serves for the message.
    top = max(range(len(head)), key=lambda row: roles.likeness_to_header(head[row][1]))
    names, headings = head[top][1], top + 1
    first = next((row for row, (_, cells) in enumerate(head) if sum(map(bool, cells)) > 1), 0)
    has_header = roles.likeness_to_header(names)[0] == len(roles.required)
    if not has_header and (layout := roles.layout_of(head[first][1])):
        names, headings = layout, first
    places = roles.find(names, file.name)
    rows = itertools.chain(head[headings:], rows)
    while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
        # Files that were joined end to end repeat their header.
        body = [row for row in batch if row[1] != names]
        headings += len(batch) - len(body)
        yield replace(_from_cells(file.name, names, places, body), headings=headings)
        headings = 0


def _from_cells(
    file: str, names: list[str], places: dict[str, int], rows: list[tuple[int, list[str]]]
) -> Rows:
    width = len(names)
    while not names[width - 1]:
        width -= 1
    blank, reason = [""] * width, f"not {width} columns"
    sound = [c if len(c) >= width and not any(c[width:]) else blank for _, c in rows]
    columns = {role: pa.array([c[i] for c in sound], pa.string()) for role, i in places.items()}
    reasons = pa.array([reason if cells is blank else None for cells in sound], pa.string())
    lines = np.array([line for line, _ in rows], np.int64)
    return Rows(file, names, pa.table(columns), lines, reasons, lambda i: "\t".join(rows[i][1]))


def _json_lines(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    names: dict[str, None] = {}
    while batch := list(itertools.islice(lines, ROWS_AT_ONCE)):
        yield _from_objects(file.name, roles, names, batch)


def _from_objects(
    file: str, roles: Roles, known: dict[str, None], lines: list[tuple[int, str]]
) -> Rows:
    objects = [_object(line) for _, line in lines]
    known.update(dict.fromkeys(key for each in objects for key in each))
    if not (names := list(known)):
        raise InputError(f"{file} is not JSON Lines. Write one object on each line.")
    columns = {
        role: pa.array([_cell(each.get(names[place])) for each in objects], pa.string())
        for role, place in roles.find(names, file).items()
    }
    reasons = pa.array([None if each else "not a JSON object" for each in objects], pa.string())
    numbers = np.array([number for number, _ in lines])
    return Rows(file, names, pa.table(columns), numbers, reasons, lambda i: lines[i][1].rstrip())


# Numbers stay as they were written, since they may be ids.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def _object(line: str) -> dict[str, object]:
    try:
        parsed = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _cell(value: object) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, indent=0)  # Its line breaks make it malformed as an id.
    # A title that was cut inside an emoji keeps half of a surrogate pair.
    return None if value is None else str(value).strip().encode(errors="replace").decode()
