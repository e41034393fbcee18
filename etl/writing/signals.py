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
from bigfair.etl.writing.stamps import stamps_of
from bigfair.signals.columns import DETAILS, MIX_COLUMNS, RECENT_CLICKS, SIGNALS, packed
from bigfair.signals.definitions import counted_signals
from bigfair.signals.facts import PAGE
from bigfair.signals.replay import DayReplay
from bigfair.signals.reports import count_reports
from bigfair.signals.stored import at_midnight, read_reports, write_reports, write_totals
from bigfair.signals.totals import Totals
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part, Popularity, PopularityDay
from bigfair.store.tables import DataFile

_COUNTED = pa.schema({"day": pa.int64(), "reports": pa.string(), "totals": pa.string()})
_WRITTEN = pa.schema({"part": pa.string(), "signals": pa.list_(pa.string())})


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
    stale = [part for part in parts if part.day_number not in days]
    note("Counting popularity")

    def count(some_days: Iterator[int]) -> Iterator[pa.Table]:
        for day in some_days:
            counted = count_reports(location, parts, day, delay, weights)
            files = write_reports(location, counted), write_totals(location, Totals.of(*counted))
            yield pa.table([[day], *([file.model_dump_json()] for file in files)], _COUNTED)

    uncounted = [day for day in stamps if day not in days]
    for day, own, totals in scatter(spark, uncounted, count, _COUNTED).collect():
        reports[day] = DataFile.model_validate_json(own)
        if day <= last:  # A later one has only what the delay carries past the last midnight.
            days[day] = PopularityDay(
                stamp=stamps[day], totals=DataFile.model_validate_json(totals)
            )

    def look(some: Iterator[Part]) -> Iterator[pa.Table]:
        @lru_cache(1)
        def replay_of(day: int) -> DayReplay:
            return DayReplay(read_reports(location, reports[day]), at_midnight(location, days, day))

        for part in some:
            replay = replay_of(part.day_number)
            signals, recent = replay.signals_of(location, part, stale, delay, is_sampled)
            done = _write(location, part, signals, recent)
            yield pa.table([[done.model_dump_json()], [list(signals)]], _WRITTEN)

    written = scatter(spark, stale, look, _WRITTEN).collect()  # in the order of `stale`
    fresh, renewed = (Part.model_validate_json(part) for part, _ in written), set(uncounted)
    names = {*before.signals, *(name for _, signals in written for name in signals)}
    return [next(fresh) if part.day_number in renewed else part for part in parts], Popularity(
        delay_seconds=delay,
        days=dict(sorted(days.items())),
        reports=dict(sorted(reports.items())),
        has_details=True,
        signals=sorted(names),
        view_weights=weights,
    )


def _usual_names(is_sampled: bool) -> list[str]:
    return [*SIGNALS, *DETAILS, *(signal.name for signal in counted_signals((), is_sampled))]


def _write(location: Location, part: Part, signals: Mapping[str, Array], recent: Ragged) -> Part:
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
    files = {"signals": tables.write_beside(location, folder, whole, part.impressions)}
    if part.samples:
        _, clicked, non_clicks = sample_places(table)
        places = np.insert(non_clicks.values, non_clicks.starts, clicked)
        columns = {name: packed(v[places], non_clicks.lengths + 1) for name, v in of_mix.items()}
        files["sample_signals"] = tables.write_beside(
            location, folder, pa.table(columns), part.samples
        )
    names = [*SIGNALS, *DETAILS, *(signal.name for signal in counted_signals((PAGE,)))]
    arrays = [*(signals[name] for name in names if name in signals), recent.values, recent.lengths]
    digest = digest_of("".join(digest_of(each.tobytes()) for each in arrays).encode())
    return part.model_copy(update={**files, "signals_digest": digest})
