"""Writing impressions and their training samples as one set of tables for each day."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from bigfair.core.metrics import is_cold
from bigfair.core.ragged import Array, Ragged, latest, ranges, starts_of_runs
from bigfair.core.spark import map_and_collect, scatter
from bigfair.etl.health import count_for_health, count_impressions
from bigfair.etl.writing.context import filled_up, position_tables, unpacked_segments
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


class _PartKey(NamedTuple):
    batch: int | None  # of thin days, which one task writes together
    split: str
    shown: bool
    bucket: int
    day: int


def day_of(time: str) -> Column:
    """Days since 1970. Times travel as UTC microseconds, so no time zone setting touches them."""
    return F.floor(F.col(time) / MICROSECONDS_PER_DAY).cast("int")


def write_parts(
    impressions: DataFrame,
    finish: Callable[[pa.Table], pa.Table],
    location: Location,
    news: pa.Table,
    segments: Sequence[str],
) -> list[Part]:
    """Sort rows into parts and write them. `finish` gives rows their stored columns.

    It may add `waits`: for each candidate, the microseconds from the impression's start to its
    view and to its click. It may also add `positions` and `shuffled`.

    A part's content depends on the data alone, never on the cluster that wrote it.
    """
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
        .sortWithinPartitions(*_PartKey._fields, "user_id", "time", "source_row", "impression_id")
    )
    has_article = news["title"].is_valid().to_numpy()

    def finished(batches: Iterator[pa.Table]) -> Iterator[tuple[_PartKey, pa.Table]]:
        pieces = (piece for batch in batches for piece in _pieces_of_parts(batch, finish))
        for key, own in itertools.groupby(pieces, key=lambda piece: piece[0]):
            for table in _at_most(MOST_IMPRESSIONS_IN_A_PART, (rows for _, rows in own)):
                yield key, table

    def write(batches: Iterator[pa.Table]) -> Iterator[Part]:
        for number, own in itertools.groupby(finished(batches), key=lambda each: each[0].batch):
            for together in ([each] for each in own) if number is None else [own]:
                batch = Batch(location)
                parts = [_part(batch, key, table, has_article, segments) for key, table in together]
                yield from batch.write(parts)

    parts = map_and_collect(arranged, write, Part)
    return sorted(parts, key=lambda part: (part.day, part.impressions.path))


def _pieces_of_parts(
    rows: pa.Table, finish: Callable[[pa.Table], pa.Table]
) -> Iterator[tuple[_PartKey, pa.Table]]:
    """Cut sorted rows wherever the part changes. Thin days are finished many at a time."""
    keys = rows.select(_PartKey._fields[:-1]).columns
    for start, end in runs(*keys):
        key, table = [column[start].as_py() for column in keys], finish(rows[start:end])
        days = table["time"].cast(pa.int64()).to_numpy() // MICROSECONDS_PER_DAY
        for first, last in runs(pa.array(days)):
            yield _PartKey._make([*key, int(days[first])]), table[first:last]


def runs(*columns: pa.Array | pa.ChunkedArray) -> Iterator[tuple[int, int]]:
    """Where each run of equal rows starts and ends."""
    return itertools.pairwise([*np.flatnonzero(starts_of_runs(*columns)), len(columns[0])])


def _at_most(rows: int, pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join pieces into tables of bounded size, so that one very active user exhausts no memory."""
    held = tables.IMPRESSIONS.empty_table()
    for piece in pieces:
        held = pa.concat_tables([held, piece], promote_options="default")
        while held.num_rows > rows:
            yield held.slice(0, rows)
            held = held.slice(rows)
    yield held


def impression_table(
    rows: pa.Table,
    history: Ragged,
    history_length: Array,
    candidates: Ragged,
    labels: pa.Array,
    cold_threshold: int,
) -> pa.Table:
    """Impressions as they are stored, with their packed segments and their page.

    A page is an article's id, empty on any other page, and null if the log does not say.

    They are tagged by their history's length before its cut.
    """
    columns = {
        "impression_id": rows["impression_id"],
        "user_id": rows["user_id"],
        "time": rows["time"],
        "history": latest(history).to_arrow(),
        "history_length": history_length,
        "cold": is_cold(history_length, cold_threshold),
        "candidates": candidates.to_arrow(),
        "labels": labels,
        "source_row": rows["source_row"],
    }
    stored = pa.table(columns).cast(tables.IMPRESSIONS)
    return stored.append_column("segments", rows["segments"]).append_column("page", rows["page"])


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


def samples_of(impressions: pa.Table) -> pa.Table:
    owners, clicks, others = sample_places(impressions)
    news = Ragged.from_arrow(impressions["candidates"]).values
    return (
        impressions.select(["user_id", "history", "history_length", "cold"])
        .take(owners)
        .append_column("click", pa.array(news[clicks]))
        .append_column("non_clicks", Ragged(news[others.values], others.lengths).to_arrow())
        .cast(tables.SAMPLES)
    )


def _part(
    batch: Batch, key: _PartKey, table: pa.Table, has_article: Array, segments: Sequence[str]
) -> Part:
    day, longest_wait = EPOCH + timedelta(key.day), 0
    files: dict[str, Any] = {}
    files["impressions"] = batch.add(f"impressions/{day}", table.select(tables.IMPRESSIONS.names))
    if key.split == "train" and (samples := samples_of(table)).num_rows:
        files["samples"] = batch.add(f"samples/{day}", samples, tables.SAMPLES_PER_ROW_GROUP)
    if "waits" in table.column_names:
        longest_wait = int(Ragged.from_bytes(table["waits"], np.int64).values.max(initial=0))
    if longest_wait:
        lengths = 2 * Ragged.from_arrow(table["candidates"]).lengths
        waits = filled_up(table["waits"], np.int64, lengths).to_bytes(np.int64)
        files["waits"] = batch.add(f"popularity/{day}", pa.table({"waits": waits}))
    if segments:
        values = unpacked_segments(table["segments"], segments)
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
    counts = flags.agg(
        F.count("*").alias("all"), *(F.count_if(name).alias(name) for name in SPLITS)
    )
    return counts.collect()[0].asDict()
