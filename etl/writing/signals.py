"""Bringing a dataset's signals up to date. A day whose past has not changed is left alone."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from bigfair.core.console import note
from bigfair.core.hashing import digest_of
from bigfair.core.position import PositionEffect
from bigfair.core.ragged import Array, Ragged
from bigfair.core.spark import scatter
from bigfair.etl.writing.parts import sample_places
from bigfair.etl.writing.rejects import RECORDS
from bigfair.signals.columns import DETAILS, MIX_COLUMNS, RECENT_CLICKS, SIGNALS, packed
from bigfair.signals.definitions import counted_signals
from bigfair.signals.facts import PAGE
from bigfair.signals.replay import DayReplay
from bigfair.signals.reports import count_reports, days_reached
from bigfair.signals.stored import at_midnight, read_reports, reports_table, stamps_of, totals_table
from bigfair.signals.totals import REMEMBERED_DAYS, Totals
from bigfair.store import tables
from bigfair.store.documents import Record
from bigfair.store.location import Location
from bigfair.store.manifest import Part, Popularity, PopularityDay, by_day
from bigfair.store.packs import Batch, busy_days, in_batches
from bigfair.store.tables import DataFile

_WRITTEN = pa.schema({"place": pa.int64(), "part": pa.string(), "signals": pa.list_(pa.string())})


class _CountedDay(Record):
    day: int
    reports: DataFile
    totals: DataFile


def has_all_signals(popularity: Popularity | None, is_sampled: bool) -> bool:
    return popularity is not None and set(_usual_names(is_sampled)) <= set(popularity.signals)


def add_signals(
    spark: SparkSession,
    location: Location,
    parts: Sequence[Part],
    delay: int,
    before: Popularity | None,
    is_sampled: bool,
    weights: PositionEffect | None,
) -> tuple[list[Part], Popularity]:
    stamps, last = stamps_of(parts, delay, weights), max(part.day_number for part in parts)
    lacking = {part.day_number for part in parts if not part.signals}
    if not (before and has_all_signals(before, is_sampled)):
        before = Popularity(delay_seconds=delay, days={})
    days = {
        day: entry
        for day, entry in before.days.items()
        if entry.stamp == stamps.get(day) and day not in lacking
    }
    reports = {day: before.reports[day] for day in days}
    stale = {place: part for place, part in enumerate(parts) if part.day_number not in days}
    note("Counting popularity")
    for each in _counted(
        spark, location, parts, [d for d in stamps if d not in days], delay, weights, is_sampled
    ):
        reports[each.day] = each.reports
        if each.day <= last:  # A later one has only what the delay carries past the last midnight.
            days[each.day] = PopularityDay(stamp=stamps[each.day], totals=each.totals)

    own_parts, busy = by_day(stale.values()), busy_days(parts)
    own_reports = {day: reports[day] for day in own_parts}
    remembered = {day - ago for day in own_parts for ago in range(REMEMBERED_DAYS + 1)}
    totals = {day: days[day] for day in remembered & days.keys()}

    def look(batches: Iterator[list[int]]) -> Iterator[pa.Table]:
        @lru_cache(1)
        def replay_of(day: int) -> DayReplay:
            today = read_reports(location, own_reports[day])
            return DayReplay(today, at_midnight(location, totals, day))

        for places in batches:
            batch, done, names = Batch(location), [], []
            for part in (stale[place] for place in places):
                replay, others = replay_of(part.day_number), own_parts[part.day_number]
                signals, recent = replay.signals_of(location, part, others, delay, is_sampled)
                done.append(_with_signals(location, batch, part, signals, recent))
                names.append(list(signals))
            texts = [part.model_dump_json() for part in batch.write(done)]
            yield pa.table([places, texts, names], _WRITTEN)

    batches = in_batches(list(stale), lambda place: stale[place].day_number in busy)
    renewed, names = list(parts), set(before.signals)
    for place, text, signals in scatter(spark, batches, look, _WRITTEN).collect():
        renewed[place] = Part.model_validate_json(text)
        names.update(signals)
    return renewed, Popularity(
        delay_seconds=delay,
        days=dict(sorted(days.items())),
        reports=dict(sorted(reports.items())),
        has_details=True,
        signals=sorted(names),
        view_weights=weights,
    )


def _counted(
    spark: SparkSession,
    location: Location,
    parts: Sequence[Part],
    days: Sequence[int],
    delay: int,
    weights: PositionEffect | None,
    is_sampled: bool,
) -> list[_CountedDay]:
    # A task gets only the parts that it needs: those that reach its days, and their days' others.
    sources: dict[int, list[Part]] = {day: [] for day in sorted(days)}
    for own in by_day(parts).values():
        for day in {day for part in own for day in days_reached(part, delay)} & sources.keys():
            sources[day] += own

    def count(batches: Iterator[list[int]]) -> Iterator[pa.Table]:
        for some_days in batches:
            batch, done = Batch(location), []
            for day in some_days:
                counted = count_reports(location, sources[day], day, delay, weights, is_sampled)
                reports = batch.add("popularity/reports", reports_table(counted), 2**20)
                totals = batch.add("popularity/totals", totals_table(Totals.of(*counted)))
                done.append(_CountedDay(day=day, reports=reports, totals=totals))
            yield pa.table({"json": [each.model_dump_json() for each in batch.write(done)]})

    batches = in_batches(list(sources), busy_days(parts).__contains__)
    written = scatter(spark, batches, count, RECORDS).collect()
    return [_CountedDay.model_validate_json(row["json"]) for row in written]


def _usual_names(is_sampled: bool) -> list[str]:
    return [*SIGNALS, *DETAILS, *(signal.name for signal in counted_signals((), is_sampled))]


def _with_signals(
    location: Location, batch: Batch, part: Part, signals: Mapping[str, Array], recent: Ragged
) -> Part:
    """Samples get only the mix's signals, since the ranker learns from whole impressions."""
    table = tables.read_table(location, part.impressions, ["candidates", "labels"])
    lengths, folder = Ragged.from_arrow(table["candidates"]).lengths, f"popularity/{part.day}"
    of_mix = {
        column: np.stack([signals[name] for name in names], -1)
        for column, names in MIX_COLUMNS.items()
    }
    others = {name: each for name, each in signals.items() if name not in (*SIGNALS, *DETAILS)}
    columns = {name: packed(values, lengths) for name, values in (of_mix | others).items()}
    whole = pa.table(columns | {RECENT_CLICKS: recent.to_arrow()})

    def beside(owner: DataFile, values: pa.Table) -> DataFile:
        return batch.add(folder, values, owner.group_rows, owner.uneven_groups)

    files = {"signals": beside(part.impressions, whole)}
    if part.samples:
        _, clicked, non_clicks = sample_places(table)
        places = np.insert(non_clicks.values, non_clicks.starts, clicked)
        columns = {name: packed(v[places], non_clicks.lengths + 1) for name, v in of_mix.items()}
        files["sample_signals"] = beside(part.samples, pa.table(columns))
    names = [*SIGNALS, *DETAILS, *(signal.name for signal in counted_signals((PAGE,)))]
    arrays = [*(signals[name] for name in names if name in signals), recent.values, recent.lengths]
    digest = digest_of("".join(digest_of(each.tobytes()) for each in arrays).encode())
    return part.model_copy(update={**files, "signals_digest": digest})
