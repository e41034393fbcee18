"""The one reader of users' tables: Parquet, CSV, TSV or JSON Lines, as batches of rows by role."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.delimited import text_rows
from bigfair.inputs.files import JSON_LINES, PARQUET, TEXT, NamedFile, list_files
from bigfair.inputs.json_lines import json_rows
from bigfair.inputs.numbers import with_decimal_mark
from bigfair.inputs.parquet import footer_of, parquet_rows
from bigfair.inputs.roles import ColumnNames, Header, Roles, places_of, refuse_unmatched
from bigfair.inputs.rows import Rows
from bigfair.store.location import Place

_PIECE_BYTES = 64 * 2**20


def read_rows(file: NamedFile, roles: Roles, piece: range | None = None) -> Iterator[Rows]:
    batches = _with_partitions(file, roles, piece) if file.partitions else _own(file, roles, piece)
    return with_decimal_mark(batches, roles.numeric) if roles.numeric else batches


def read_table_rows(place: Place, roles: Roles) -> Iterator[Rows]:
    """Those of all of a table's files, in one process. A table that has none is refused."""
    count = 0
    for file in list_files(place):
        for rows in read_rows(file, roles):
            count += len(rows)
            yield rows
    if not count:
        raise InputError(f"{place} has no rows. Check that it is the right table.")


def pieces_of(file: NamedFile) -> Sequence[range | None]:
    """Shares for parallel readers. Text is one: only its start tells where a quoted cell ends."""
    if file.size <= _PIECE_BYTES or file.format != PARQUET:
        return [None]
    groups = footer_of(file).num_row_groups
    step = max(1, groups * _PIECE_BYTES // file.size)
    return [range(first, min(first + step, groups)) for first in range(0, groups, step)]


def rows_in_footers(place: Place) -> int:
    """As many as a table is known to have without reading it."""
    return sum(footer_of(file).num_rows for file in list_files(place) if file.format == PARQUET)


def headers_of(files: Iterable[NamedFile], roles: Roles) -> Iterator[Header]:
    for file in files:
        if (rows := next(read_rows(file, roles), None)) is not None:
            yield Header(roles, rows.names)


def refuse_unused_columns(given: ColumnNames, tables: Iterable[tuple[Place | None, Roles]]) -> None:
    """Each name that the user gave must be a column of one of these tables."""
    present = ((list_files(place), roles) for place, roles in tables if place)
    refuse_unmatched(given, (each for files, roles in present for each in headers_of(files, roles)))


def _own(file: NamedFile, roles: Roles, piece: range | None) -> Iterator[Rows]:
    if file.format == PARQUET:
        return parquet_rows(file, roles, piece)
    if file.format == JSON_LINES:
        return json_rows(file, roles)
    if file.format == TEXT:
        return text_rows(file, roles)
    raise InputError(
        f"{file.name}: {file.format} files are not read. "
        "Give Parquet, CSV, TSV or JSON Lines, plain or gzipped."
    )


def _with_partitions(file: NamedFile, roles: Roles, piece: range | None) -> Iterator[Rows]:
    """Hive keeps a column in the names of folders, as in `clicked=1/`, and not in the files."""
    values = dict(file.partitions)
    in_folders = [role for role in roles.required if roles.matches(role, list(values))]
    for rows in _own(file, roles.making_optional(in_folders), piece):
        names = [*rows.names, *(name for name in values if not places_of(name, rows.names))]
        columns = {
            role: rows.table[role]
            if place < len(rows.names)
            else pa.repeat(pa.scalar(values[names[place]], pa.string()), len(rows))
            for role, place in roles.find(names, file.name).items()
        }
        yield replace(rows, names=names, table=pa.table(columns))
