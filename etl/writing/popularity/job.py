"""Bringing a dataset's signals up to date. A day whose past has not changed is left alone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import pyarrow as pa
from pyspark.sql import SparkSession

from bigfair.core.console import note
from bigfair.core.popularity import REMEMBERED_DAYS
from bigfair.core.popularity_totals import Totals
from bigfair.core.spark import scatter
from bigfair.etl.writing.popularity.signals import write_signals
from bigfair.etl.writing.rejects import RECORDS
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part, Popularity, PopularityDay
from bigfair.store.popularity import recent_totals, totals_table
from bigfair.store.popularity_reports import count_reports, days_reached
from bigfair.store.tables import DataFile

_COUNTED = pa.schema({"day": pa.int64(), "reports": pa.string(), "totals": pa.string()})


def add_popularity(
    spark: SparkSession,
    location: Location,
    staging: Location,
    parts: Sequence[Part],
    articles: int,
    delay: int,
    before: Popularity | None,
    were_sampled: bool,
) -> tuple[list[Part], Popularity]:
    sources = _sources(parts, delay)
    stamps = {day: _stamp(day, sources, delay) for day in sources}
    lacking = {part.day_number for part in parts if not part.signals}
    kept = {
        day: entry
        for day, entry in (before.days if before and before.has_details else {}).items()
        if entry.stamp == stamps.get(day) and day not in lacking
    }
    note("Counting popularity")

    def count(work: Iterator[tuple[int, list[Part]]]) -> Iterator[pa.Table]:
        for day, some in work:
            reports = count_reports(location, some, day, delay)
            files = (
                tables.write_table(staging, "reports", reports, 2**20),
                tables.write_table(location, "popularity/totals", totals_table(reports)),
            )
            yield pa.table([[day], *([file.model_dump_json()] for file in files)], _COUNTED)

    work = [(day, some) for day, some in sources.items() if day not in kept]
    days, reports = dict(kept), {}
    for day, own, totals in scatter(spark, work, count, _COUNTED).collect():
        reports[day] = DataFile.model_validate_json(own)
        days[day] = PopularityDay(stamp=stamps[day], totals=DataFile.model_validate_json(totals))

    stale = [part for part in parts if part.day_number in reports]

    # Sampled non-clicks are never among their reader's clicks, so own counts would give labels away.
    sources_of_own = [] if were_sampled else stale

    def look(some: Iterator[Part]) -> Iterator[pa.Table]:
        @lru_cache(1)
        def known_on(day: int) -> tuple[pa.Table, dict[int, Totals]]:
            totals = recent_totals(location, days, day)
            return tables.read_table(staging, reports[day]).combine_chunks(), totals

        for part in some:
            done = write_signals(
                location, part, sources_of_own, *known_on(part.day_number), articles, delay
            )
            yield pa.table({"json": [done.model_dump_json()]})

    written = (row["json"] for row in scatter(spark, stale, look, RECORDS).collect())
    fresh = map(Part.model_validate_json, written)  # in the order of `stale`
    updated = [next(fresh) if part.day_number in reports else part for part in parts]
    return updated, Popularity(
        delay_seconds=delay, days=dict(sorted(days.items())), has_details=True
    )


def _sources(parts: Sequence[Part], delay: int) -> dict[int, list[Part]]:
    """For each day, its own parts and the earlier ones whose events may be reported on it."""
    sources: dict[int, list[Part]] = defaultdict(list)
    last = max(part.day_number for part in parts)
    for part in parts:
        for day in (each for each in days_reached(part, delay) if each <= last):
            # Impressions that nobody saw need their day's signals, but add no views to them.
            sources[day] += [part] if part.shown else []
    return sources


def _stamp(day: int, sources: dict[int, list[Part]], delay: int) -> str:
    """It changes with anything that the day's signals depend on."""
    parts = [part for ago in range(REMEMBERED_DAYS + 1) for part in sources.get(day - ago, ())]
    paths = sorted({file.path for part in parts for file in (part.impressions, part.waits) if file})
    return hashlib.sha256(f"{delay} {paths}".encode()).hexdigest()[:16]
