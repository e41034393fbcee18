"""Bringing a dataset's signals up to date. A day whose past has not changed is left alone."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from bigfair.core.console import note
from bigfair.core.hashing import digest_of
from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array, Ragged
from bigfair.core.spark import scatter_and_collect
from bigfair.etl.parts import sample_places
from bigfair.signals import definitions, reports
from bigfair.signals.definitions import DETAILS, MIX_COLUMNS, SIGNALS, counted_signals, packed
from bigfair.signals.facts import PAGE
from bigfair.signals.replay import DayReplay
from bigfair.signals.reports import count_reports, days_reached
from bigfair.signals.totals import REMEMBERED_DAYS, Totals
from bigfair.store import Dataset, tables
from bigfair.store.documents import Record
from bigfair.store.location import Location
from bigfair.store.manifest import (
    Batch,
    Manifest,
    Part,
    Popularity,
    PopularityDay,
    busy_days,
    by_day,
    in_batches,
)
from bigfair.store.tables import DataFile

_Renewed = tuple[int, Part, list[str]]  # a part's place, the part, and the names of its signals


class _CountedDay(Record):
    day: int
    reports: DataFile
    totals: DataFile


def whole_signals(stored: Popularity | None, manifest: Manifest) -> Popularity | None:
    """None if they lack any of today's signals."""
    counted = (signal.name for signal in counted_signals((), manifest.is_sampled))
    return stored if stored and {*SIGNALS, *DETAILS, *counted} <= set(stored.signals) else None


def add_signals(
    spark: SparkSession,
    dataset: Dataset,
    before: Popularity | None,
    delay: int,
    weights: PositionEffect | None,
) -> Manifest:
    """First each day's totals are counted, and then each part's candidates look theirs up."""
    parts = list(dataset.manifest.parts)
    before = whole_signals(before, dataset.manifest) or Popularity(delay_seconds=delay, days={})
    stamps = reports.stamps_of(parts, delay, weights)
    last = max(by_day(parts))
    lacking = {part.day_number for part in parts if not part.signals}
    kept = {day for day, entry in before.days.items() if entry.stamp == stamps.get(day)} - lacking
    days = {day: before.days[day] for day in kept}
    files = {d: before.reports[d] for d in kept}
    note("Counting popularity")
    for each in _count_days(spark, dataset, stamps.keys() - kept, delay, weights):
        files[each.day] = each.reports
        if each.day <= last:  # A later one has only what the delay carries past the last midnight.
            days[each.day] = PopularityDay(stamp=stamps[each.day], totals=each.totals)
    popularity = Popularity(
        delay_seconds=delay,
        days=dict(sorted(days.items())),
        reports=dict(sorted(files.items())),
        has_details=True,
        view_weights=weights,
    )
    names = set(before.signals)
    for place, part, own_names in _look_up(spark, dataset, stamps.keys() - kept, popularity):
        parts[place] = part
        names.update(own_names)
    popularity = popularity.model_copy(update={"signals": sorted(names)})
    return dataset.manifest.model_copy(update={"parts": parts, "popularity": popularity})


def _count_days(
    spark: SparkSession,
    dataset: Dataset,
    days: set[int],
    delay: int,
    weights: PositionEffect | None,
) -> list[_CountedDay]:
    location, is_sampled = dataset.location, dataset.manifest.is_sampled
    # A task gets only the parts that it needs: those that reach its days, and their days' others.
    sources: dict[int, list[Part]] = {day: [] for day in sorted(days)}
    for own in by_day(dataset.manifest.parts).values():
        for day in {day for part in own for day in days_reached(part, delay)} & days:
            sources[day] += own

    def count(batches: Iterator[list[int]]) -> Iterator[_CountedDay]:
        for some_days in batches:
            batch, done = Batch(location), []
            for day in some_days:
                counted = count_reports(location, sources[day], day, delay, weights, is_sampled)
                by_minute = batch.add("popularity/reports", reports.reports_table(counted), 2**20)
                totals = batch.add("popularity/totals", reports.totals_table(Totals.of(*counted)))
                done.append(_CountedDay(day=day, reports=by_minute, totals=totals))
            yield from batch.write(done)

    batches = in_batches(list(sources), busy_days(dataset.manifest.parts).__contains__)
    return scatter_and_collect(spark, batches, count, _CountedDay)


def _look_up(
    spark: SparkSession, dataset: Dataset, days: set[int], popularity: Popularity
) -> list[_Renewed]:
    location, manifest, delay = dataset.location, dataset.manifest, popularity.delay_seconds
    stale = {place: part for place, part in enumerate(manifest.parts) if part.day_number in days}
    own_parts, is_sampled = by_day(stale.values()), manifest.is_sampled
    own_reports = {day: popularity.reports[day] for day in own_parts}
    remembered = {day - ago for day in own_parts for ago in range(REMEMBERED_DAYS + 1)}
    totals = {day: popularity.days[day] for day in remembered & popularity.days.keys()}

    def look_up(batches: Iterator[list[int]]) -> Iterator[_Renewed]:
        @lru_cache(1)
        def replay_of(day: int) -> DayReplay:
            today = reports.read_reports(location, own_reports[day])
            return DayReplay(today, reports.at_midnight(location, totals, day))

        for places in batches:
            batch, done, names = Batch(location), [], []
            for part in (stale[place] for place in places):
                replay, others = replay_of(part.day_number), own_parts[part.day_number]
                signals, recent = replay.signals_of(location, part, others, delay, is_sampled)
                done.append(_with_signals(location, batch, part, signals, recent))
                names.append(list(signals))
            yield from zip(places, batch.write(done), names, strict=True)

    busy = busy_days(manifest.parts)
    batches = in_batches(list(stale), lambda place: stale[place].day_number in busy)
    return scatter_and_collect(spark, batches, look_up, tuple[int, Part, list[str]])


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
    whole = pa.table(columns | {definitions.RECENT_CLICKS: recent.to_arrow()})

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
