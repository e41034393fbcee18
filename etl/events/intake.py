"""Reading what is new in the logs, and accounting for every row of it."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, DataType, StructType

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.spark import collect_table, map_and_collect, map_tables, persisted, scatter
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.events.fragments import FRAGMENTS, READ, FragmentReader
from bigfair.etl.job import Job
from bigfair.events.log import FileSource, Source, read_log_rows
from bigfair.events.rules import OTHER_TYPE
from bigfair.inputs.files import NamedFile
from bigfair.inputs.reader import batch_by_role, by_role, pieces_of
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import Rows, column_at
from bigfair.store import migrations, tables
from bigfair.store.dataset import DATASET
from bigfair.store.location import Location, Place
from bigfair.store.manifest import Account, EventSource, Ingestion, day_text
from bigfair.store.tables import DataFile

TableToRead = tuple[Source, FragmentReader]

_FILE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class FrameSource(Source):
    frame: DataFrame

    def stamps(self) -> dict[str, str]:
        """Nothing tells whether a DataFrame has changed, so it counts as one file that has."""
        return {self.name: uuid.uuid4().hex}

    def batches(self) -> Iterator[Rows]:
        whole = Rows.of(self.name, self._names, collect_table(self._selected()), 1)
        return by_role([whole], self.roles)

    @cached_property
    def head(self) -> Rows:
        first = Rows.of(self.name, self._names, collect_table(self._selected().limit(100)), 1)
        return batch_by_role(first, self.roles, {}, {})

    def fragments(self, number: int, reader: FragmentReader) -> DataFrame:
        name, names = self.name, self._names
        roles = self.roles.making_optional(["news_id"])  # A partition's cells may never name one.

        def numbered(batches: Iterator[pa.Table]) -> Iterator[Rows]:
            task = TaskContext.get()
            first = (task.partitionId() << 33 if task else 0) + 1
            for batch in batches:
                yield Rows.of(name, names, batch, first)
                first += len(batch)

        return map_tables(
            self._selected(), lambda rows: reader.read(number, by_role(numbered(rows), roles)), READ
        )

    @property
    def _names(self) -> list[str]:
        return [name for name, _, _ in self._fields[1]]

    @cached_property
    def _fields(self) -> tuple[DataFrame, list[tuple[str, Column, DataType]]]:
        """The frame under names that need no quoting, and its columns with their nested fields."""
        plain = self.frame.toDF(*(f"c{place}" for place in range(len(self.frame.columns))))
        tops = enumerate(self.frame.schema.fields)
        return plain, [
            each for n, top in tops for each in _nested(top.name, plain[n], top.dataType)
        ]

    def _selected(self) -> DataFrame:
        """Of the columns that play no role, nested ones are not worth moving."""
        plain, fields = self._fields
        needed = replace(self.roles, also_reads=None).places_to_read(self._names, self.name)
        chosen = [
            fields[place][1].alias(column_at(place))
            for place in self.roles.places_to_read(self._names, self.name)
            if place in needed or isinstance(fields[place][2], AtomicType)
        ]
        if not chosen:
            self.roles.find(self._names, self.name)  # which names what is lacking
        return plain.select(*chosen)


def _nested(name: str, column: Column, kind: DataType) -> Iterator[tuple[str, Column, DataType]]:
    yield name, column, kind
    for field in kind.fields if isinstance(kind, StructType) else ():
        yield from _nested(f"{name}.{field.name}", column.getField(field.name), field.dataType)


def source_of(
    table: DataFrame | Place, kind: str, roles: Roles, out: Location, encoding: str = "utf-8"
) -> Source:
    """The dataset may lie inside a table's folder, and is no part of the table."""
    if isinstance(table, DataFrame):
        return FrameSource(f"the DataFrame of {kind}", roles, table)
    source = FileSource.of(table, kind, roles, encoding)
    if not out.resolved().below(Location.of(table).resolved()):
        return source
    others = {key: f for key, f in source.files.items() if not DATASET.holds(out, f.location)}
    return replace(source, files=others)


def read_fragments(
    source: Source, spark: SparkSession, wanted: Mapping[str, int], reader: FragmentReader
) -> DataFrame:
    """`wanted` holds the files to read, and the number that each is known by."""
    if isinstance(source, FrameSource):
        return source.fragments(wanted[source.name], reader)
    assert isinstance(source, FileSource)
    roles = source.roles

    def read(work: Iterator[tuple[int, NamedFile, range | None]]) -> Iterator[pa.Table]:
        for number, file, piece in work:
            yield from reader.read(number, read_log_rows(file, roles, piece))

    files = [(wanted[key], file) for key, file in source.files.items() if key in wanted]
    work = [(number, file, piece) for number, file in files for piece in pieces_of(file)]
    return scatter(spark, work, read, READ)


@dataclass(frozen=True)
class Intake:
    fresh: DataFrame  # the fragments of the files that were read
    fragments: DataFrame  # and with them those that the last run left open
    sources: dict[str, EventSource]
    late_rows: int


def rows_by_day(sources: Mapping[str, EventSource]) -> Counter[int]:
    total: Counter[int] = Counter()
    for source in sources.values():
        total.update(source.rows_by_day)
    return total


def files_to_read(
    logs: Sequence[TableToRead], before: Ingestion, calendar: Calendar
) -> dict[str, str]:
    """The stamps of files that are new or changed, or that hold days which were not yet due."""
    stamps = {key: stamp for source, _ in logs for key, stamp in source.stamps().items()}
    known = {key: before.sources[key] for key in stamps if key in before.sources}
    changed = {
        key for key, stamp in stamps.items() if key not in known or known[key].stamp != stamp
    }
    if not changed and calendar.end(rows_by_day(before.sources), before.end) == before.end:
        return {}
    waiting = {
        key
        for key, source in known.items()
        if any(before.end <= day < (calendar.until or day + 1) for day in source.rows_by_day)
    }
    return {key: stamp for key, stamp in stamps.items() if key in changed | waiting}


def files_for_a_new_segment(source: Source, before: Ingestion) -> dict[str, str]:
    """The stamps of files that were read already, and hold days that can still change."""
    warn(
        f"days before {day_text(before.settled)} are settled, and get no value for a new "
        "segment. To give them one, build the dataset anew."
    )
    known = before.sources
    return {
        key: stamp
        for key, stamp in source.stamps().items()
        if key in known and any(day >= before.settled for day in known[key].rows_by_day)
    }


def take_in(
    job: Job,
    logs: Sequence[TableToRead],
    stamps: Mapping[str, str],
    before: Ingestion,
    cleanup: ExitStack,
) -> Intake:
    keys = list({**before.sources, **stamps})
    wanted = {key: number for number, key in enumerate(keys) if key in stamps}
    note(f"Reading {len(wanted):,} new or changed files")
    frames = [read_fragments(source, job.spark, wanted, reader) for source, reader in logs]
    read = persisted(cleanup, reduce(DataFrame.union, frames))

    found = {key: EventSource(stamp=stamp) for key, stamp in stamps.items()}
    for number, text in read.select("source", "account").dropna().collect():
        piece, file = EventSource.model_validate_json(text), found[keys[number]]
        days = Counter(file.rows_by_day) + Counter(piece.rows_by_day)
        found[keys[number]] = EventSource(
            stamp=file.stamp,
            rows_by_day=days,
            rows_by_position=Counter(file.rows_by_position) + Counter(piece.rows_by_position),
            account=file.account + piece.account,
        )
    for source, _ in logs:
        _check(job, source.name, [found[key] for key in source.stamps() if key in found])

    fresh = read.where(F.col("account").isNull()).drop("account")
    left_open = read_frame(job, before.open_events, FRAGMENTS)
    fragments = fresh.withColumn("superseded", F.lit(False)).union(
        left_open.withColumn("superseded", F.col("source").isin(list(wanted.values())))
    )
    late = sum(_late_rows(file, before.sources.get(key), before) for key, file in found.items())
    if late:
        warn(
            f"{late:,} rows came after their day was settled, and are not taken in. "
            "To have them, build the dataset anew. For next time, raise --late-days."
        )
    return Intake(fresh, fragments, before.sources | found, before.late_rows + late)


def _check(job: Job, name: str, files: Sequence[EventSource]) -> None:
    account = sum((file.account for file in files), Account())
    sound = sum(sum(file.rows_by_day.values()) for file in files)
    job.ledger.check_stored(name, account, sound + sum(account.rejected.values()))
    if job.previous:
        return
    for oddity, count in account.noted.items():
        if oddity.startswith(OTHER_TYPE) or (count and not sound):
            note(f"{name}: {count:,} × {oddity}")  # now, since a mistyped type may fail the job
    if not sound:
        raise InputError(f"{name} holds no sound row about an article. Check that it is the log.")


def _late_rows(file: EventSource, known: EventSource | None, before: Ingestion) -> int:
    added = Counter(file.rows_by_day) - Counter(known.rows_by_day if known else {})
    return sum(rows for day, rows in added.items() if day < before.settled)


def write_frame(
    frame: DataFrame, location: Location, folder: str, schema: pa.Schema
) -> list[DataFile]:
    """Keep a DataFrame in the dataset for the next job."""

    def write(batches: Iterator[pa.Table]) -> Iterator[DataFile]:
        for some in _gathered(batches):
            yield tables.write_table(location, folder, some.cast(schema))

    return map_and_collect(frame.select(*schema.names), write, DataFile)


def read_frame(job: Job, files: Sequence[DataFile], schema: pa.Schema) -> DataFrame:
    location = job.location
    stored = job.previous.ingestion if job.previous else None
    has_floats = bool(stored and stored.is_of_format_1)

    def read(some: Iterator[DataFile]) -> Iterator[pa.Table]:
        for file in some:
            table = tables.conformed(tables.read_table(location, file), schema)
            yield migrations.events_with_whole_ids(table) if has_floats else table

    return scatter(job.spark, files, read, schema)


def _gathered(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes) >= _FILE_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)
