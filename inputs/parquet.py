"""A Parquet file's rows. A nested field is a column too, named as in `page.article_id`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.errors import InputError
from bigfair.inputs.files import NamedFile
from bigfair.inputs.json_text import FieldPath
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import BYTES_AT_ONCE, ROWS_AT_ONCE, Rows, batched, column_at
from bigfair.store.service import is_of_a_service

_MOST_ROWS_IN_A_READ, _VALUES_IN_A_READ = 2_048, 500_000
_BYTES_IN_A_READ = 64 * 2**20


def footer_of(file: NamedFile) -> pq.FileMetaData:
    with file.seekable() as source:
        return pq.read_metadata(source)


def parquet_rows(file: NamedFile, roles: Roles, groups: range | None) -> Iterator[Rows]:
    with file.seekable() as source:
        parquet = pq.ParquetFile(
            source, coerce_int96_timestamp_unit="us", page_checksum_verification=True
        )
        is_ours = is_of_a_service(file.location.name, parquet.schema_arrow)
        paths = sorted(_paths(parquet.schema_arrow, roles.asked_names), key=len)
        names = [".".join(path) for path in paths]
        wanted = {column_at(n): paths[n] for n in roles.places_to_read(names, file.name)}
        earlier = range(groups.start if groups else 0)
        first = 1 + sum(parquet.metadata.row_group(group).num_rows for group in earlier)
        columns = list({path[0] for path in wanted.values()}) or None
        step = _rows_in_a_read(parquet.metadata, columns, file)
        longest = _longest_repeated_cell(source, parquet.metadata, columns, groups)
        if longest > BYTES_AT_ONCE:
            raise _too_long(file)
        step = min(step, _BYTES_IN_A_READ // (longest + 1))
        reads = (
            pa.table({key: _column(batch, path) for key, path in wanted.items()})
            for batch in parquet.iter_batches(step, groups, columns, use_threads=False)
        )
        pieces = (piece for table in reads for piece in _in_pieces(table, file))
        try:
            for some in batched(pieces, lambda piece: piece.nbytes, ROWS_AT_ONCE // step):
                table = pa.concat_tables(some).combine_chunks()
                yield replace(Rows.of(file.name, names, table, first), is_ours=is_ours)
                first += len(table)
        except MemoryError:
            raise _too_long(file) from None


def _rows_in_a_read(footer: pq.FileMetaData, columns: list[str] | None, file: NamedFile) -> int:
    """A few bytes can stand for any number of values. The footer tells before they are unpacked."""
    within = tuple(f"{name}." for name in columns or ())
    leaves = enumerate(footer.schema)
    lists = [n for n, leaf in leaves if leaf.max_repetition_level and leaf.path.startswith(within)]
    groups = map(footer.row_group, range(footer.num_row_groups if lists else 0))
    lengths = (sum(g.column(n).num_values for n in lists) // max(g.num_rows, 1) for g in groups)
    if (values_in_a_row := max(lengths, default=0)) > BYTES_AT_ONCE:
        raise _too_long(file)
    return max(1, min(_MOST_ROWS_IN_A_READ, _VALUES_IN_A_READ // (values_in_a_row + 1)))


def _longest_repeated_cell(
    source: pa.NativeFile, footer: pq.FileMetaData, columns: list[str] | None, groups: range | None
) -> int:
    """A text is stored once however many rows repeat it, so only its dictionary tells their size."""
    within, longest = tuple(f"{name}." for name in columns or ()), 0
    for group in groups or range(footer.num_row_groups):
        chunks = map(footer.row_group(group).column, range(footer.num_columns))
        texts = [
            chunk.path_in_schema
            for chunk in chunks
            if f"{chunk.path_in_schema}.".startswith(within) and _may_repeat_long_cells(chunk)
        ]
        if texts:
            packed = pq.ParquetFile(
                source,
                metadata=footer,
                read_dictionary=texts,
                buffer_size=2**16,  # so that only a column's start is fetched
                page_checksum_verification=True,
            )
            for first in islice(packed.iter_batches(1, [group], columns, use_threads=False), 1):
                longest = max(longest, *map(_longest_in, first.columns))
    return longest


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


def _in_pieces(table: pa.Table, file: NamedFile) -> Iterator[pa.Table]:
    if table.nbytes <= BYTES_AT_ONCE:
        yield table
    elif len(table) == 1:
        raise _too_long(file)
    else:
        for half in (table[: len(table) // 2], table[len(table) // 2 :]):
            yield from _in_pieces(half, file)


def _too_long(file: NamedFile) -> InputError:
    return InputError(
        f"{file.name} has a row that unpacks to more than the limit of {BYTES_AT_ONCE // 2**20} "
        "MiB.\nCheck that this is the right file, and that each list is that of one row."
    )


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
