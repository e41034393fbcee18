"""Writing impressions and their training samples as one set of tables for each day."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from bigfair.core.console import note
from bigfair.core.metrics import is_cold
from bigfair.core.ragged import Array, Ragged, latest, ranges, starts_of_runs
from bigfair.core.spark import map_and_collect, scatter
from bigfair.etl.context import filled_up, position_tables, unpacked_segments
from bigfair.etl.health import count_for_health, count_impressions
from bigfair.events.impressions import whole_readers
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import (
    DAYS_IN_A_PACK,
    EPOCH,
    MOST_IMPRESSIONS_IN_A_PART,
    NO_SPLIT,
    SPLITS,
    THIN_DAY,
    Batch,
    Part,
    joined,
)
from bigfair.store.tables import DataFile

IMPRESSIONS_PER_PART = MOST_IMPRESSIONS_IN_A_PART // 2

_FILE_BYTES = 64 * 2**20
# `waits` has, for each candidate, the microseconds from the impression's start to its view and click.
_CONTEXT = ("segments", "page", "waits", "positions", "shuffled")


class _PartKey(NamedTuple):
    batch: int | None  # of thin days, which one task writes together
    split: str
    shown: bool
    bucket: int
    day: int


_Piece = tuple[_PartKey, pa.Table]
# Rows with a `history_length`, and for each its history, its candidates and their labels.
Impressions = tuple[pa.Table, Ragged, Ragged, pa.Array]
Unpack = Callable[[pa.Table], Impressions]


def day_of(time: str) -> Column:
    """Days since 1970. Times travel as UTC microseconds, so no time zone setting touches them."""
    return F.floor(F.col(time) / MICROSECONDS_PER_DAY).cast("int")


@dataclass(frozen=True)
class PartWriter:
    """A part's content depends on the data alone, never on the cluster that wrote it."""

    location: Location
    segments: Sequence[str]
    cold_threshold: int

    def write(self, impressions: DataFrame, unpack: Unpack, news: pa.Table) -> list[Part]:
        note("Writing impressions and samples")
        dated = impressions.withColumn("day", day_of("time"))
        is_thin = F.col("rows") < THIN_DAY
        place = F.row_number().over(Window.partitionBy(is_thin).orderBy("day", "split")) - 1
        sizes = (
            dated.groupBy("split", "day")
            .agg(F.count("*").alias("rows"))
            .withColumn("batch", F.when(is_thin, F.floor(place / DAYS_IN_A_PACK)))
        )
        owner = F.xxhash64(F.coalesce("user_id", "impression_id"))
        arranged = (
            dated.join(F.broadcast(sizes), ["split", "day"])
            .withColumn("bucket", F.pmod(owner, F.ceil(F.col("rows") / IMPRESSIONS_PER_PART)))
            .repartition(F.coalesce("batch", F.xxhash64(*_PartKey._fields)))
            .sortWithinPartitions(
                *_PartKey._fields, "user_id", "time", "source_row", "impression_id"
            )
        )
        has_article = news["title"].is_valid().to_numpy()

        def write(batches: Iterator[pa.Table]) -> Iterator[Part]:
            found = _whole_parts(piece for rows in batches for piece in self._pieces(rows, unpack))
            for number, own in itertools.groupby(found, key=lambda each: each[0].batch):
                for together in ([each] for each in own) if number is None else [own]:
                    batch = Batch(self.location)
                    yield from batch.write([self._part(batch, *e, has_article) for e in together])

        parts = map_and_collect(arranged, write, Part)
        return sorted(parts, key=lambda part: (part.day, part.impressions.path))

    def _pieces(self, rows: pa.Table, unpack: Unpack) -> Iterator[_Piece]:
        """Cut sorted rows wherever the part changes. Thin days are unpacked many at a time."""
        keys = rows.select(_PartKey._fields[:-1]).columns
        for start, end in runs(*keys):
            own, history, candidates, labels = unpack(rows[start:end])
            columns = {name: own[name] for name in own.column_names} | {
                "history": latest(history).to_arrow(),
                "cold": is_cold(own["history_length"].to_numpy(), self.cold_threshold),
                "candidates": candidates.to_arrow(),
                "labels": labels,
            }
            context = [field for field in own.schema if field.name in _CONTEXT]
            table = tables.conformed(pa.table(columns), pa.schema([*tables.IMPRESSIONS, *context]))
            key = [column[start].as_py() for column in keys]
            days = own["time"].to_numpy() // MICROSECONDS_PER_DAY
            for first, last in runs(pa.array(days)):
                yield _PartKey._make([*key, int(days[first])]), table[first:last]

    def _part(self, batch: Batch, key: _PartKey, table: pa.Table, has_article: Array) -> Part:
        day, longest_wait = EPOCH + timedelta(key.day), 0
        stored = table.select(tables.IMPRESSIONS.names)
        files: dict[str, Any] = {"impressions": batch.add(f"impressions/{day}", stored)}
        if key.split == "train" and (samples := _samples_of(table)).num_rows:
            files["samples"] = batch.add(f"samples/{day}", samples, tables.SAMPLES_PER_ROW_GROUP)
        if "waits" in table.column_names:
            longest_wait = int(Ragged.from_bytes(table["waits"], np.int64).values.max(initial=0))
        if longest_wait:
            lengths = 2 * Ragged.from_arrow(table["candidates"]).lengths
            waits = filled_up(table["waits"], np.int64, lengths).to_bytes(np.int64)
            files["waits"] = batch.add(f"popularity/{day}", pa.table({"waits": waits}))
        if self.segments:
            values = unpacked_segments(table["segments"], self.segments)
            files["segments"] = batch.add(f"segments/{day}", values)
        if table["page"].null_count < len(table):
            pages = pc.if_else(pc.equal(table["page"], ""), None, table["page"])
            files["pages"] = batch.add(f"pages/{day}", pa.table({"page": pages}))
        for name, values in position_tables(table).items():
            files[name] = batch.add(f"positions/{day}", values)
        return Part(
            day=day,
            split=key.split,
            shown=key.shown,
            longest_wait_seconds=-(-longest_wait // 10**6),
            health=count_for_health(table, has_article),
            **count_impressions(table),
            **files,
        )


def _whole_parts(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    """Join them, but only up to a size, so that one very active user exhausts no memory."""
    for key, own in itertools.groupby(pieces, key=lambda piece: piece[0]):
        held = tables.IMPRESSIONS.empty_table()
        for _, piece in own:
            held = pa.concat_tables([held, piece], promote_options="default")
            while len(held) > MOST_IMPRESSIONS_IN_A_PART:
                yield key, held[:MOST_IMPRESSIONS_IN_A_PART]
                held = held[MOST_IMPRESSIONS_IN_A_PART:]
        yield key, held


def runs(*columns: pa.Array | pa.ChunkedArray) -> Iterator[tuple[int, int]]:
    """Where each run of equal rows starts and ends."""
    return itertools.pairwise([*np.flatnonzero(starts_of_runs(*columns)), len(columns[0])])


def sample_places(impressions: pa.Table) -> tuple[Array, Array, Ragged]:
    """One sample for each click whose impression also has a non-click.

    Returns each one's impression, and where its click and non-clicks lie among all candidates.
    """
    shown, labels = (Ragged.from_arrow(impressions[name]) for name in ("candidates", "labels"))
    places = Ragged(ranges(shown.starts, labels.lengths), labels.lengths)
    clicked = labels.values.astype(bool)
    non_clicks = places.where(~clicked)
    usable = clicked & (non_clicks.lengths > 0)[places.rows]
    owners = places.rows[usable]
    return owners, places.values[usable], non_clicks.take(owners)


def _samples_of(impressions: pa.Table) -> pa.Table:
    owners, clicks, others = sample_places(impressions)
    news = Ragged.from_arrow(impressions["candidates"]).values
    return (
        impressions.select(["user_id", "history", "history_length", "cold"])
        .take(owners)
        .append_column("click", pa.array(news[clicks]))
        .append_column("non_clicks", Ragged(news[others.values], others.lengths).to_arrow())
        .cast(tables.SAMPLES)
    )


def write_frame(
    frame: DataFrame, location: Location, folder: str, schema: pa.Schema
) -> list[DataFile]:
    """Store a DataFrame's rows in files of about `_FILE_BYTES`, cut by its first column."""

    def write(batches: Iterator[pa.Table]) -> Iterator[DataFile]:
        for some in whole_readers(batches, schema.names[:1], _FILE_BYTES, _FILE_BYTES):
            yield tables.write_table(location, folder, some.cast(schema))

    return map_and_collect(frame.select(*schema.names), write, DataFile)


def count_users(spark: SparkSession, location: Location, parts: list[Part]) -> dict[str, int]:
    """Distinct users in each split and in all of them. Logged-out readers are no users."""

    def users(some: Iterator[tuple[str, DataFile]]) -> Iterator[pa.Table]:
        for split, file in some:
            ids = pc.unique(tables.read_table(location, file, ["user_id"])["user_id"])
            yield pa.table({"user_id": ids, "split": pa.repeat(split, len(ids))})

    files = [
        (split, file)
        for split in (*SPLITS, NO_SPLIT)
        for [file] in joined([part.impressions] for part in parts if part.split == split)
    ]
    schema = pa.schema({"user_id": pa.string(), "split": pa.string()})
    seen = scatter(spark, files, users, schema).dropna().groupBy("user_id")
    flags = seen.agg(*(F.max(F.col("split") == split).alias(split) for split in SPLITS))
    counts = F.count("*").alias("all"), *(F.count_if(name).alias(name) for name in SPLITS)
    return flags.agg(*counts).collect()[0].asDict()
