"""The one reader of users' tables: Parquet, CSV, TSV or JSON, as batches of rows by role."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.errors import InputError
from bigfair.inputs.delimited import text_rows
from bigfair.inputs.files import JSON_ARRAY, JSON_LINES, PARQUET, TEXT, ZIP, NamedFile, list_files
from bigfair.inputs.json_text import FieldPath, add_paths, cell_text, field_of, json_rows
from bigfair.inputs.roles import ColumnNames, Header, Roles, places_of, refuse_unmatched
from bigfair.inputs.rows import (
    BYTES_AT_ONCE,
    ROWS_AT_ONCE,
    Rows,
    batched,
    column_at,
    names_of,
    parsed,
    values_of,
    with_decimal_mark,
)
from bigfair.store.location import Place
from bigfair.store.service import is_of_a_service

_MAY_BE_LISTS = ["news_id", "shown", "clicked", "position", "history", "candidates"]
_MAY_BE_LISTS += ["category", "tags"]
_PIECE_BYTES = _BYTES_IN_A_READ = 64 * 2**20
_MOST_ROWS_IN_A_READ, _VALUES_IN_A_READ = 2_048, 500_000


def read_rows(file: NamedFile, roles: Roles, piece: range | None = None) -> Iterator[Rows]:
    if file.format == ZIP:
        return itertools.chain.from_iterable(read_rows(each, roles) for each in file.members())
    if file.format == PARQUET:
        batches = _parquet_rows(file, roles, piece)
    elif file.format in (JSON_LINES, JSON_ARRAY):
        batches = json_rows(file, roles)
    elif file.format == TEXT:
        batches = text_rows(file, roles)
    else:
        raise file.not_a_table(file.format)
    batches = by_role(batches, roles, file.partitions)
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
        for rows in itertools.islice(read_rows(file, roles), 1):
            yield Header(roles, rows.names)


def refuse_unused_columns(given: ColumnNames, tables: Iterable[tuple[Place | None, Roles]]) -> None:
    """Each name that the user gave must be a column of one of these tables."""
    present = ((list_files(place), roles) for place, roles in tables if place)
    refuse_unmatched(given, (each for files, roles in present for each in headers_of(files, roles)))


def by_role(
    batches: Iterable[Rows], roles: Roles, partitions: Iterable[tuple[str, str | None]] = ()
) -> Iterator[Rows]:
    """From batches that hold `roles.places_to_read`.

    Fields inside cells are columns too, and so are Hive's folders, as in `clicked=1/`.
    """
    in_folders = dict(partitions)
    fields = dict[str, FieldPath]()
    return filter(len, (batch_by_role(batch, roles, in_folders, fields) for batch in batches))


def batch_by_role(
    rows: Rows, roles: Roles, in_folders: dict[str, str | None], fields: dict[str, FieldPath]
) -> Rows:
    """Give one batch its columns by role. `fields` gathers the nested ones that the file has shown."""
    own, cells = rows.names, {}
    for place in roles.holders(own):
        name, key = own[place], column_at(place)
        cells[name] = [parsed(c) if isinstance(c, str) else c for c in rows[key].to_pylist()]
        add_paths(fields, cells[name], roles.asked_names, name)
        if any(path[0] == name for path in fields.values()) and rows[key].type == pa.string():
            unread = pa.array([each is None for each in cells[name]], pa.bool_())
            is_cut = pc.and_(unread, pc.match_substring_regex(rows[key], r"^[\[{]"))
            rows = rows.reject(is_cut.fill_null(False), f"malformed JSON in {name}")
    names = [*own, *(name for name in (*in_folders, *fields) if not places_of(name, own))]

    def column(role: str, place: int) -> pa.Array:
        nonlocal rows
        if place < len(own):
            return rows[column_at(place)]
        if names[place] in in_folders:
            return pa.repeat(pa.scalar(in_folders[names[place]], pa.string()), len(rows))
        holder, *path = fields[names[place]]
        values = [field_of(cell, path) for cell in cells.get(holder, [None] * len(rows))]
        if role in _MAY_BE_LISTS or not places_of(names[place], roles.asked_names):
            return pa.array(map(cell_text, values), pa.string())
        distinct = [{*map(cell_text, v if isinstance(v, list) else [v])} - {None} for v in values]
        several = pa.array([len(each) > 1 for each in distinct], pa.bool_())
        rows = rows.reject(several, f"several values of {names[place]}")
        return pa.array([next(iter(each), None) for each in distinct], pa.string())

    columns = {
        role: _first_filled(rows, role, [column(role, place) for place in places], roles)
        for role, places in roles.find_all(names, rows.file).items()
        if places[0] >= len(own) or column_at(places[0]) in rows
    }
    return replace(rows, names=names, table=pa.table(columns))


def _first_filled(rows: Rows, role: str, columns: list[pa.Array], roles: Roles) -> pa.Array:
    """Each row's first cell that is not empty. Columns of several types are read as text."""
    if len(columns) == 1:
        return columns[0]
    kinds = {each.type for each in columns}
    if len(kinds) == 1 and isinstance(columns[0], pa.ListArray | pa.LargeListArray):
        columns = [pc.if_else(pc.equal(c.value_lengths(), 0), None, c) for c in columns]
    if len(kinds) == 1 and (pa.types.is_nested(*kinds) or pa.types.is_temporal(*kinds)):
        return pc.coalesce(*columns)
    empty = pa.array(["[]", *(roles.anonymous if role == "user_id" else ())])

    def filled(column: pa.Array) -> pa.Array:
        alone = replace(rows, table=pa.table({role: column}))
        return pc.if_else(pc.is_in(values_of(alone, role), empty), None, names_of(alone, role))

    return pc.coalesce(*map(filled, columns))


def footer_of(file: NamedFile) -> pq.FileMetaData:
    with file.seekable() as source:
        return pq.read_metadata(source)


def _parquet_rows(file: NamedFile, roles: Roles, groups: range | None) -> Iterator[Rows]:
    """A nested field is a column too, named as in `page.article_id`."""
    with file.seekable() as source:
        parquet = pq.ParquetFile(
            source, coerce_int96_timestamp_unit="us", page_checksum_verification=True
        )
        footer = parquet.metadata
        is_ours = is_of_a_service(file.location.name, parquet.schema_arrow)
        paths = sorted(_paths(parquet.schema_arrow, roles.asked_names), key=len)
        names = [".".join(path) for path in paths]
        wanted = {column_at(n): paths[n] for n in roles.places_to_read(names, file.name)}
        first = 1 + sum(footer.row_group(n).num_rows for n in range(groups.start if groups else 0))
        columns = list({path[0] for path in wanted.values()})
        try:
            step = _rows_in_a_read(source, footer, columns, groups or range(footer.num_row_groups))
            reads = (
                pa.table({key: _column(batch, path) for key, path in wanted.items()})
                for batch in parquet.iter_batches(step, groups, columns or None, use_threads=False)
            )
            pieces = (piece for table in reads for piece in _in_pieces(table))
            for some in batched(pieces, lambda piece: piece.nbytes, ROWS_AT_ONCE // step):
                table = pa.concat_tables(some).combine_chunks()
                yield replace(Rows.of(file.name, names, table, first), is_ours=is_ours)
                first += len(table)
        except MemoryError:  # Arrow's, or one that we raise before it comes to that
            raise InputError(
                f"{file.name} has a row that unpacks to more than the limit of "
                f"{BYTES_AT_ONCE // 2**20} MiB.\n"
                "Check that this is the right file, and that each list is that of one row."
            ) from None


def _rows_in_a_read(
    source: pa.NativeFile, footer: pq.FileMetaData, columns: list[str], groups: range
) -> int:
    """A few bytes can stand for any number of values, so ask before they are unpacked.

    The footer tells the length of lists. Only its dictionary tells that of a text that rows repeat.
    """
    within, most_values, longest = tuple(f"{name}." for name in columns), 0, 0
    leaves = [
        (n, leaf) for n, leaf in enumerate(footer.schema) if f"{leaf.path}.".startswith(within)
    ]
    for number in groups:
        group = footer.row_group(number)
        values = sum(group.column(n).num_values for n, leaf in leaves if leaf.max_repetition_level)
        if (most_values := max(most_values, values // max(group.num_rows, 1))) > BYTES_AT_ONCE:
            raise MemoryError
        if texts := [leaf.path for n, leaf in leaves if _may_repeat_long_cells(group.column(n))]:
            packed = pq.ParquetFile(
                source,
                metadata=footer,
                read_dictionary=texts,
                buffer_size=2**16,  # so that only a column's start is fetched
                page_checksum_verification=True,
            )
            if first := next(packed.iter_batches(1, [number], columns, use_threads=False), None):
                longest = max(longest, *map(_longest_in, first.columns))
    if longest > BYTES_AT_ONCE:
        raise MemoryError
    fitting = min(_VALUES_IN_A_READ // (most_values + 1), _BYTES_IN_A_READ // (longest + 1))
    return max(1, min(_MOST_ROWS_IN_A_READ, fitting))


def _may_repeat_long_cells(chunk: pq.ColumnChunkMetaData) -> bool:
    """Arrow gives no dictionary of a column that is in part delta-encoded."""
    encodings = " ".join(chunk.encodings)
    is_large: bool = chunk.total_uncompressed_size * _MOST_ROWS_IN_A_READ > _BYTES_IN_A_READ
    is_packed = "DICTIONARY" in encodings and "DELTA" not in encodings
    return chunk.physical_type == "BYTE_ARRAY" and is_large and is_packed


def _longest_in(column: pa.Array) -> int:
    if isinstance(column, pa.DictionaryArray):
        return pc.max(pc.binary_length(column.dictionary)).as_py() or 0
    if isinstance(column, pa.StructArray):
        return max(map(_longest_in, column.flatten()), default=0)
    return _longest_in(column.values) if hasattr(column, "values") else 0


def _in_pieces(table: pa.Table) -> list[pa.Table]:
    if table.nbytes <= BYTES_AT_ONCE:
        return [table]
    if len(table) == 1:
        raise MemoryError
    return _in_pieces(table[: len(table) // 2]) + _in_pieces(table[len(table) // 2 :])


def _paths(
    fields: pa.Schema | pa.StructType, given: Sequence[str], above: FieldPath = ()
) -> Iterator[FieldPath]:
    """A schema does not list a map's keys, so those are taken from the names that were given."""
    for field in fields:
        path = (*above, field.name)
        yield path
        if pa.types.is_struct(field.type):
            yield from _paths(field.type, given, path)
        elif pa.types.is_map(field.type) and pa.types.is_string(field.type.key_type):
            start = ".".join([*path, ""])
            keys = {name.removeprefix(start) for name in given if name.startswith(start)}
            yield from ((*path, key) for key in sorted(keys))


def _column(batch: pa.RecordBatch, path: FieldPath) -> pa.Array:
    column = batch[path[0]]
    for name in path[1:]:
        if pa.types.is_map(column.type):
            column = pc.map_lookup(column, pa.scalar(name), "first")
        else:
            column = pc.struct_field(column, column.type.get_field_index(name))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
