"""Reading what is new in the logs, and accounting for every row of it.

Each row is checked, and neighbours of one impression are joined into a *fragment*. Logs list an
impression's rows together as a rule, so Spark then shuffles one row, not forty. A shuffled log
merely has smaller fragments.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged, starts_of_runs
from bigfair.core.spark import persisted, scatter, table_of
from bigfair.etl.context import merged_segments, packed_segments, pages_of, position_columns
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.events.logs import FrameSource, Logs
from bigfair.etl.job import Job
from bigfair.etl.ledger import set_aside
from bigfair.etl.parts import write_frame
from bigfair.events.impressions import LONGEST_PAUSE
from bigfair.events.log import FileSource, Source, read_log_rows
from bigfair.events.rules import OTHER_TYPE, EventRules
from bigfair.inputs.files import NamedFile
from bigfair.inputs.reader import pieces_of
from bigfair.inputs.rows import FORGOTTEN, Rows
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import migrations, tables
from bigfair.store.location import Location
from bigfair.store.manifest import Account, EventSource, Ingestion, day_text
from bigfair.store.tables import DataFile

FRAGMENTS = pa.schema(
    {
        "user_id": pa.string(),
        "impression_id": pa.string(),  # null for a click that names none
        "time": pa.int64(),
        "source": pa.int32(),
        "line": pa.int64(),
        "from_click_log": pa.bool_(),  # or a click that has a row of its own among the events
        "news_ids": pa.string(),  # one to a line
        "clicked": pa.binary(),
        "segments": pa.string(),
        "page": pa.string(),
        "positions": pa.binary(),
        "shuffled": pa.bool_(),
    }
)
# Reading a file ends with one row that holds what was counted in it.
_READ = FRAGMENTS.append(pa.field("account", pa.string()))


def files_to_read(logs: Logs, calendar: Calendar, before: Ingestion) -> dict[str, str]:
    """The stamps of files that are new or changed, or that hold days which were not yet due."""
    stamps, known = logs.stamps(), before.sources
    days = {key: known[key].rows_by_day for key in stamps if key in known}
    wanted = {key for key in stamps if key not in known or known[key].stamp != stamps[key]}
    if wanted or calendar.end(before) != before.end:
        wanted |= {k for k in days if any(before.end <= day < calendar.until for day in days[k])}
    if logs.job.adds_segments:
        warn(
            f"days before {day_text(before.settled)} are settled, and get no value for a new "
            "segment. To give them one, build the dataset anew."
        )
        wanted |= {k for k in logs.events.stamps() if max(days.get(k) or [-1]) >= before.settled}
    return {key: stamp for key, stamp in stamps.items() if key in wanted}


def take_in(
    logs: Logs, calendar: Calendar, before: Ingestion, stamps: Mapping[str, str]
) -> tuple[DataFrame, Ingestion]:
    """The fragments of these files and those that the last run left open, and the new counts.

    The latter are marked `stored`, and also `superseded` if their file was read again.
    """
    job, keys = logs.job, list({**before.sources, **stamps})
    wanted = {key: number for number, key in enumerate(keys) if key in stamps}
    note(f"Reading {len(wanted):,} new or changed files")
    frames = (
        FragmentReader(logs, rules, calendar, before.settled).frame(job.spark, source, wanted)
        for source, rules in logs.tables()
    )
    read = persisted(job.cleanup, reduce(DataFrame.union, frames))

    found = {key: EventSource(stamp=stamp) for key, stamp in stamps.items()}
    for number, text in read.select("source", "account").dropna().collect():
        piece, file = EventSource.model_validate_json(text), found[keys[number]]
        found[keys[number]] = EventSource(
            stamp=file.stamp,
            rows_by_day=Counter(file.rows_by_day) + Counter(piece.rows_by_day),
            rows_by_position=Counter(file.rows_by_position) + Counter(piece.rows_by_position),
            account=file.account + piece.account,
        )
    for source, _ in logs.tables():
        _check(job, source.name, [found[key] for key in source.stamps() if key in found])
    if late := sum(_late_rows(found[key], before.sources.get(key), before) for key in found):
        warn(
            f"{late:,} rows came after their day was settled, and are not taken in. "
            "To have them, build the dataset anew. For next time, raise --late-days."
        )

    fresh = read.where(F.col("account").isNull()).drop("account").withColumn("stored", F.lit(False))
    fragments = fresh.union(read_stored(job, before.open_events, FRAGMENTS))
    superseded = F.col("stored") & F.col("source").isin(list(wanted.values()))
    counts = {"sources": before.sources | found, "late_rows": before.late_rows + late}
    return fragments.withColumn("superseded", superseded), before.model_copy(update=counts)


def _check(job: Job, name: str, files: Sequence[EventSource]) -> None:
    account = sum((file.account for file in files), Account())
    job.ledger.check(name, account, sound := sum(sum(f.rows_by_day.values()) for f in files))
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


class FragmentReader:
    """Reads one table, of events or of clicks. Rows before `first_day` are only counted."""

    def __init__(self, logs: Logs, rules: EventRules, calendar: Calendar, first_day: int) -> None:
        self._location, self._segments = logs.job.location, logs.events.roles.segments
        self._rules = replace(rules, forgotten=logs.forgotten)
        self._watch = logs.watch if rules.is_click_log or not logs.clicks else None
        self._calendar, self._first_day = calendar, first_day

    def frame(self, spark: SparkSession, source: Source, wanted: Mapping[str, int]) -> DataFrame:
        """`wanted` holds the files to read, and the number that each is known by."""
        if isinstance(source, FrameSource):
            return source.map_rows(partial(self.read, wanted[source.name]), _READ)
        assert isinstance(source, FileSource)
        roles = source.roles

        def read(work: Iterator[tuple[int, NamedFile, range | None]]) -> Iterator[pa.Table]:
            for number, file, piece in work:
                yield from self.read(number, read_log_rows(file, roles, piece))

        files = [(wanted[key], file) for key, file in source.files.items() if key in wanted]
        work = [(number, file, piece) for number, file in files for piece in pieces_of(file)]
        return scatter(spark, work, read, _READ)

    def read(self, source: int, batches: Iterable[Rows]) -> Iterator[pa.Table]:
        account, rows_by_day, rows_by_position = Account(), Counter[int](), Counter[int]()
        views_from = self._calendar.since * MICROSECONDS_PER_DAY - LONGEST_PAUSE
        for rows, events, noted in map(self.checked, batches):
            days = (times := events["time"].to_numpy()) // MICROSECONDS_PER_DAY
            rows_by_day.update(dict(np.transpose(np.unique(days, return_counts=True)).tolist()))
            if "position" in events.column_names:
                views = events["position"].filter(pc.invert(events["from_click_log"])).to_numpy()
                at_0_1_and_later = np.bincount(views.clip(max=3), minlength=4)[1:].tolist()
                rows_by_position += Counter(dict(enumerate(at_0_1_and_later)))
            theirs = self._rules.forgotten.named_in((rejected := rows.rejected())["content"])
            noted[FORGOTTEN] += int(theirs.sum())
            account += set_aside(self._location, rejected.filter(~theirs)) + Account(noted=noted)
            wanted = events["clicked"].to_numpy() | (times >= views_from)
            wanted &= (days >= self._first_day) & (days < self._calendar.until)
            if wanted.any():
                yield _fragments(events if wanted.all() else events.filter(wanted), source)
        counted = EventSource(
            stamp="", rows_by_day=rows_by_day, rows_by_position=rows_by_position, account=account
        )
        yield table_of(_READ, source=[source], account=[counted.model_dump_json()])

    def checked(self, rows: Rows) -> tuple[Rows, pa.Table, Counter[str]]:
        """The rows with their faults marked, the sound ones in plain types, and oddities."""
        if self._watch:
            self._watch.check(rows)
        checked = self._rules.check(rows)
        rows, sound, noted = checked.rows, checked.sound, checked.noted
        events = pa.table(
            {
                "user_id": checked.users,
                "impression_id": checked.impressions,
                "time": checked.times,
                "line": rows.lines,
                "news_id": checked.news,
                "clicked": checked.clicked,
                "from_click_log": checked.click_alone,
                "segments": packed_segments(rows, self._segments),
                "page": pages_of(rows),
                **position_columns(rows, sound, noted),
            }
        )
        return rows, events.filter(sound) if sound.false_count else events, noted


def _fragments(events: pa.Table, source: int) -> pa.Table:
    keys = events.select(["user_id", "impression_id", "time", "from_click_log"]).columns
    starts = np.flatnonzero(starts_of_runs(*keys) | events["from_click_log"].to_numpy())
    offsets = np.append(starts, len(events)).astype(np.int32)
    first = events.take(starts)
    news = pa.ListArray.from_arrays(offsets, events["news_id"].combine_chunks())
    unnamed = pc.if_else(first["from_click_log"], None, instant_ids(first))
    columns = {n: first[n] for n in ("user_id", "time", "line", "from_click_log", "page")} | {
        "impression_id": pc.coalesce(first["impression_id"], unnamed),
        "source": np.full(len(starts), source),
        "news_ids": pc.binary_join(news, "\n"),
        "clicked": Ragged(events["clicked"].to_numpy(), np.diff(offsets)).to_bytes(np.int8),
        "segments": merged_segments(events["segments"], starts),
    }
    if "position" in events.column_names:
        positions = Ragged(events["position"].to_numpy(), np.diff(offsets))
        columns["positions"] = positions.to_bytes(np.int16)
        columns["shuffled"] = np.logical_and.reduceat(events["shuffled"].to_numpy(), starts)
    return table_of(_READ, **columns)


def instant_ids(fragments: pa.Table) -> pa.ChunkedArray:
    """The id of views that the log gives none."""
    instant = [fragments["user_id"].fill_null(""), fragments["time"].cast(pa.string())]
    return pc.binary_join_element_wise(*instant, "@")


def news_ids_in(fragments: pa.Table) -> pa.Array:
    return pc.split_pattern(fragments["news_ids"].combine_chunks(), "\n").values


def keep_open(fragments: DataFrame, location: Location) -> list[DataFile]:
    """Store them, so that the next run does not depend on today's files still being there."""
    # A fragment of a file that was read again must not pile up night after night.
    again = fragments.where("superseded").alias("old")
    others = fragments.where("not superseded")
    content = "user_id", "impression_id", "time", "source", "from_click_log", "news_ids", "clicked"
    same = [F.col(f"old.{name}").eqNullSafe(F.col(f"new.{name}")) for name in content]
    kept = others.union(again.join(others.alias("new"), same, "anti"))
    return write_frame(kept, location, "ingestion/events", FRAGMENTS)


def read_stored(job: Job, files: Sequence[DataFile], schema: pa.Schema) -> DataFrame:
    """What the last run left for this one, marked as `stored`."""
    location, stored = job.location, job.previous and job.previous.ingestion
    has_floats = bool(stored and stored.is_of_format_1)

    def read(some: Iterator[DataFile]) -> Iterator[pa.Table]:
        for file in some:
            table = tables.conformed(tables.read_table(location, file), schema)
            yield migrations.events_with_whole_ids(table) if has_floats else table

    return scatter(job.spark, files, read, schema).withColumn("stored", F.lit(True))
