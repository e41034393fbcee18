"""Writing impressions and their training samples as one set of files for each day."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from bigfair.core.buckets import is_cold
from bigfair.core.histories import latest
from bigfair.core.ragged import Array, Ragged, ranges, starts_of_runs
from bigfair.core.spark import map_tables, scatter
from bigfair.etl.writing.health.counts import count_for_health
from bigfair.etl.writing.positions import write_positions
from bigfair.etl.writing.rejects import RECORDS
from bigfair.etl.writing.segments import unpacked_segments
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, MOST_IMPRESSIONS_IN_A_PART, SPLITS, Part

IMPRESSIONS_PER_PART = MOST_IMPRESSIONS_IN_A_PART // 2

_PART_KEY = ["split", "day", "shown", "bucket"]


def day_of(time: str) -> Column:
    """Days since 1970. Times travel as UTC microseconds, so no time zone setting touches them."""
    return F.floor(F.col(time) / MICROSECONDS_PER_DAY).cast("int")


def write_parts(
    impressions: DataFrame,
    finish: Callable[[pa.Table], pa.Table],
    location: Location,
    splits_with_samples: tuple[str, ...],
    news: pa.Table,
    segments: Sequence[str],
) -> list[Part]:
    """Sort rows into parts and write them. `finish` gives rows their stored columns.

    It may add `waits`: for each candidate, the microseconds from the impression's start to its
    view and to its click. It may also add `positions` and `shuffled`.

    A part's content depends on the data alone, never on the cluster that wrote it.
    """
    dated = impressions.withColumn("day", day_of("time"))
    sizes = dated.groupBy("split", "day").agg(F.count("*").alias("rows"))
    owner = F.xxhash64(F.coalesce("user_id", "impression_id"))
    arranged = (
        dated.join(F.broadcast(sizes), ["split", "day"])
        .withColumn("bucket", F.pmod(owner, F.ceil(F.col("rows") / IMPRESSIONS_PER_PART)))
        .repartition(*_PART_KEY)
        .sortWithinPartitions(*_PART_KEY, "user_id", "time", "source_row", "impression_id")
    )

    has_article = news["title"].is_valid().to_numpy()

    def write(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for (split, day, shown, _), runs in itertools.groupby(
            _runs(batches), key=lambda run: run[0]
        ):
            for table in _at_most(MOST_IMPRESSIONS_IN_A_PART, (finish(rows) for _, rows in runs)):
                part = _write_part(location, table, split, day, split in splits_with_samples)
                more = {"shown": shown, "health": count_for_health(table, has_article)}
                if segments:
                    values = unpacked_segments(table["segments"], segments)
                    more["segments"] = tables.write_table(location, f"segments/{part.day}", values)
                if table["page"].null_count < len(table):
                    pages = pa.table(
                        {"page": pc.if_else(pc.equal(table["page"], ""), None, table["page"])}
                    )
                    more["pages"] = tables.write_table(location, f"pages/{part.day}", pages)
                if "positions" in table.column_names:
                    more |= write_positions(location, f"positions/{part.day}", table)
                yield pa.table({"json": [part.model_copy(update=more).model_dump_json()]})

    written = map_tables(arranged, write, RECORDS).collect()
    parts = [Part.model_validate_json(row["json"]) for row in written]
    return sorted(parts, key=lambda part: (part.day, part.impressions.path))


def _runs(batches: Iterator[pa.Table]) -> Iterator[tuple[tuple[str, int, bool, int], pa.Table]]:
    """Cut sorted batches wherever the part changes."""
    for batch in batches:
        keys = batch.select(_PART_KEY).columns
        for start, end in itertools.pairwise([*np.flatnonzero(starts_of_runs(*keys)), len(batch)]):
            split, day, shown, bucket = (key[start].as_py() for key in keys)
            yield (split, day, shown, bucket), batch.slice(start, end - start)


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


def _write_part(location: Location, table: pa.Table, split: str, days: int, train: bool) -> Part:
    day = EPOCH + timedelta(days)
    sample_file, wait_file, longest_wait = None, None, 0
    if "waits" in table.column_names:
        longest_wait = int(Ragged.from_bytes(table["waits"], np.int64).values.max(initial=0))
    if longest_wait:
        wait_file = tables.write_table(location, f"popularity/{day}", _for_every_candidate(table))
    table = table.select(tables.IMPRESSIONS.names)
    if train and (samples := samples_of(table)).num_rows:
        group_rows = tables.SAMPLES_PER_ROW_GROUP
        sample_file = tables.write_table(location, f"samples/{day}", samples, group_rows)
    return Part(
        day=day,
        split=split,
        impressions=tables.write_table(location, f"impressions/{day}", table),
        samples=sample_file,
        labelled=pc.count(table["labels"]).as_py(),
        clicks=pc.sum(pc.list_flatten(table["labels"]), min_count=0).as_py(),
        cold_impressions=pc.sum(table["cold"]).as_py(),
        anonymous_impressions=table["user_id"].null_count,
        history_clicks=pc.sum(table["history_length"]).as_py(),
        waits=wait_file,
        longest_wait_seconds=-(-longest_wait // 10**6),
    )


def _for_every_candidate(impressions: pa.Table) -> pa.Table:
    """An impression whose events all came at once travels without its zeros."""
    given = Ragged.from_bytes(impressions["waits"], np.int64)
    lengths = 2 * Ragged.from_arrow(impressions["candidates"]).lengths
    waits = Ragged(np.zeros(lengths.sum(), np.int64), lengths)
    waits.values[ranges(waits.starts, given.lengths)] = given.values
    return pa.table({"waits": waits.to_bytes(np.int64)})


def count_users(spark: SparkSession, location: Location, parts: list[Part]) -> dict[str, int]:
    """Distinct users in each split and in all of them. Logged-out readers are no users."""

    def users(some: Iterator[Part]) -> Iterator[pa.Table]:
        for part in some:
            ids = pc.unique(tables.read_table(location, part.impressions, ["user_id"])["user_id"])
            yield pa.table({"user_id": ids, "split": pa.repeat(part.split, len(ids))})

    schema = pa.schema({"user_id": pa.string(), "split": pa.string()})
    seen = scatter(spark, parts, users, schema).dropna().groupBy("user_id")
    flags = seen.agg(*(F.max(F.col("split") == split).alias(split) for split in SPLITS))
    counts = flags.agg(
        F.count("*").alias("all"), *(F.count_if(name).alias(name) for name in SPLITS)
    )
    return counts.collect()[0].asDict()
