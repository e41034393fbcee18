"""The Parquet tables of datasets and scores: their columns, stated once, and their files."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.errors import InputError, unreadable
from bigfair.store.documents import IfAny, Record
from bigfair.store.forgotten import FORGOTTEN_FILE
from bigfair.store.location import Location

SAMPLES_PER_ROW_GROUP = 1024
ROWS_PER_ROW_GROUP = 8192
TABLE_NAME = r"[0-9a-f]{20}\.parquet"

_INDEXES = pa.list_(pa.int32())
TIME = pa.timestamp("us", "UTC")

NEWS = pa.schema(
    {
        "news_index": pa.int32(),
        "news_id": pa.string(),
        "title": pa.string(),
        "category": pa.string(),
    }
)
TAGS_AND_DATA = {"tags": pa.list_(pa.string()), "data": pa.string()}  # `data` is a JSON object.
# A file of news has each of these only if some article of it does.
NEWS_DETAILS = pa.schema(
    {"published": TIME, "abstract": pa.string(), "withheld": pa.string()} | TAGS_AND_DATA
)
BLOCKED, DELETED = "blocked", "deleted"  # `withheld` has one of these words, or both, or is null.
WHOLE_NEWS = pa.schema([*NEWS, *NEWS_DETAILS])
TOKENS = pa.schema({"news_index": pa.int32(), "token_ids": _INDEXES, "has_article": pa.bool_()})
# A file of tokens has this column too, if its news file has abstracts.
WITH_ABSTRACT = pa.field("with_abstract", _INDEXES)
IMPRESSIONS = pa.schema(
    {
        "impression_id": pa.string(),
        "user_id": pa.string(),
        "time": TIME,
        "history": _INDEXES,
        "history_length": pa.int32(),
        "cold": pa.bool_(),
        "candidates": _INDEXES,
        "labels": pa.list_(pa.int8()),
        "source_row": pa.int64(),
    }
)
SAMPLES = pa.schema(
    {
        "user_id": pa.string(),
        "history": _INDEXES,
        "history_length": pa.int32(),
        "cold": pa.bool_(),
        "click": pa.int32(),
        "non_clicks": _INDEXES,
    }
)
REJECTED = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "reason": pa.string(), "content": pa.string()}
)
SCORE_KEYS = ["impression_id", "user_id", "source_row", "history_length", "labels"]
SCORES = pa.schema([*map(IMPRESSIONS.field, SCORE_KEYS), ("scores", pa.list_(pa.float32()))])
# A row for each replayed click. Ages are in hours, and NaN for an article without a date.
FRONT_PAGES = pa.schema(
    [
        *map(IMPRESSIONS.field, ("impression_id", "user_id", "time", "history_length")),
        ("clicked", pa.int32()),
        ("in_pool", pa.bool_()),
        ("on_article", pa.bool_()),  # whether the reader was on an article's page
        *((name, _INDEXES) for name in ("listed", "most_read")),
        *((name, pa.list_(pa.float32())) for name in ("listed_ages", "most_read_ages")),
    ]
)
FRONT_PAGE_PLACES = 10

_ENCODING = {
    "compression": "zstd",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


class DataFile(Record):
    """An immutable Parquet table. All its row groups but the last have `group_rows` rows."""

    path: str
    rows: int
    group_rows: int
    # Unless rows were forgotten. Each group then keeps its other rows, since stored scores go by it.
    uneven_groups: IfAny[tuple[int, ...]] = ()
    # A thin day's table lies in a pack, from the row `start` on. Its `path` then only names it.
    pack: IfAny["DataFile | None"] = None
    start: IfAny[int] = 0

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def stored_path(self) -> str:
        return (self.pack or self).path

    def group_sizes(self) -> list[int]:
        if self.uneven_groups:
            return list(self.uneven_groups)
        starts = range(0, self.rows, self.group_rows)
        return [min(self.group_rows, self.rows - start) for start in starts]


def encoded(
    folder: str, table: pa.Table, group_rows: int, uneven_groups: tuple[int, ...] = ()
) -> tuple[DataFile, pa.Buffer]:
    """A file named after its content: a retried task or job then finds it there."""
    sink, start = pa.BufferOutputStream(), 0
    with pq.ParquetWriter(sink, table.schema, **_ENCODING) as writer:
        for rows in uneven_groups or [len(table)]:
            writer.write_table(table.slice(start, rows).combine_chunks(), group_rows)
            start += rows
    content = sink.getvalue()
    path = f"{folder}/{_name_for(content)}"
    file = DataFile(path=path, rows=len(table), group_rows=group_rows, uneven_groups=uneven_groups)
    return file, content


def write_table(
    root: Location,
    folder: str,
    table: pa.Table,
    group_rows: int = ROWS_PER_ROW_GROUP,
    uneven_groups: tuple[int, ...] = (),
) -> DataFile:
    file, content = encoded(folder, table, group_rows, uneven_groups)
    (root / file.path).write(content)
    return file


def write_stream(
    out: Location, pieces: Iterable[pa.Table], metadata: dict[bytes, bytes], **encoding: object
) -> int:
    """Returns the number of rows. The file appears only once the last piece has been made."""
    rows, writer = 0, None
    with tempfile.TemporaryFile() as whole:
        with ExitStack() as closing:
            for piece in pieces:
                if not writer:
                    schema = piece.schema.with_metadata(metadata)
                    writer = closing.enter_context(pq.ParquetWriter(whole, schema, **encoding))
                writer.write_table(piece)
                rows += len(piece)
        whole.seek(0)
        with out.writer() as file:
            shutil.copyfileobj(whole, file)
    return rows


def _name_for(content: bytes | pa.Buffer) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:20]}.parquet"


def is_intact(file: Location) -> bool:
    """Whether a file that `write_table` wrote still has the content that it is named after."""
    return file.is_file() and _name_for(file.read()) == file.name


@contextmanager
def opened_parquet(file: Location, root: Location | None = None) -> Iterator[pq.ParquetFile]:
    """One of our own, with damage named. `root` is its folder, if `forget` may have replaced it."""
    try:
        with file.open() as source:
            yield pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=not file.local)
    except MemoryError:  # Arrow's is an ArrowException too, and no sign of damage.
        raise
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError) and root and (root / FORGOTTEN_FILE).exists():
            raise InputError(  # A backup of that file would bring them back.
                f"{file} is gone. `forget` replaces the files that hold erased readers.\n"
                "If it ran while this job did, repeat the command, which goes on without them."
            ) from error
        raise unreadable(file, error) from error


def read_parquet(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    """Those of the columns that it has."""
    with opened_parquet(file) as parquet:
        return parquet.read(columns)


def read_table(root: Location, file: DataFile, columns: Sequence[str] | None = None) -> pa.Table:
    if file.pack:
        return _read_rows(root, file.pack, file.start, file.rows, columns)
    with opened_parquet(root / file.path, root) as parquet:
        return parquet.read(columns, use_threads=False)


def _read_rows(
    root: Location, pack: DataFile, start: int, rows: int, columns: Sequence[str] | None
) -> pa.Table:
    first, last = start // pack.group_rows, (start + max(rows - 1, 0)) // pack.group_rows
    wanted = None if columns is None else tuple(columns)
    groups = [_cached_group(root, pack, number, wanted) for number in range(first, last + 1)]
    return pa.concat_tables(groups).slice(start % pack.group_rows, rows).combine_chunks()


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The schema's columns, with nulls for those that an older file lacks."""
    columns = [
        table[field.name] if field.name in table.column_names else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema.names).cast(schema)


def read_beside(
    root: Location,
    file: DataFile,
    signals: DataFile | None,
    group: int,
    columns: Sequence[str] | None = None,
) -> pa.Table:
    """A row group, joined with its signals if their file is given. `columns` picks among those."""
    table = read_group(root, file, group)
    if signals:
        beside = read_group(root, signals, group, columns)
        for name in beside.column_names:
            table = table.append_column(name, beside[name])
    return table


def read_group(
    root: Location, file: DataFile, group: int, columns: Sequence[str] | None = None
) -> pa.Table:
    if file.pack:
        sizes = file.group_sizes()
        return _read_rows(root, file.pack, file.start + sum(sizes[:group]), sizes[group], columns)
    with opened_parquet(root / file.path, root) as parquet:
        return parquet.read_row_group(group, columns, use_threads=False)


# Neighbouring days share a pack's row groups, and each day's signals read the week before.
_cached_group = lru_cache(32)(read_group)
