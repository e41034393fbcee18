"""What a dataset keeps of each day, so that later days, exports and replays need not count again."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array
from bigfair.signals.reports import Reports, count_reports, days_reached, key_within, parts_of_key
from bigfair.signals.totals import (
    EVERYONE,
    HALF_LIVES,
    KINDS,
    MINUTES_PER_DAY,
    REMEMBERED_DAYS,
    SHORT_HALF_LIVES,
    Totals,
)
from bigfair.store import Dataset, tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part, PopularityDay
from bigfair.store.tables import DataFile

# The columns of a day's totals besides their key and first_minute, by kind and then by half-life.
_SUMS = [
    f"{kind}{half_life}"
    for kind in ("clicks", "views", "unlabelled_views")
    for half_life in ("", *(f"_{name}" for name in SHORT_HALF_LIVES))
]


def reports_table(reports: Reports) -> pa.Table:
    columns = {"minute": reports.minutes, **_key_columns(reports.keys)}
    return pa.table(columns | {"kind": reports.kinds, "count": reports.counts})


def read_reports(location: Location, file: DataFile) -> Reports:
    table = tables.read_table(location, file)
    minutes, kinds, counts = (table[name].to_numpy() for name in ("minute", "kind", "count"))
    return Reports(minutes, _keys_in(table), kinds, counts)


def reports_on(dataset: Dataset, day: int) -> Reports:
    """A dataset of format 1 or 2 did not keep them, so there they are counted again."""
    popularity = dataset.require_popularity()
    if file := popularity.reports.get(day):
        return read_reports(dataset.location, file)
    delay, weights = popularity.delay_seconds, popularity.view_weights
    return count_reports(
        dataset.location, dataset.manifest.parts, day, delay, weights, dataset.manifest.is_sampled
    )


def last_day_reached(dataset: Dataset) -> int:
    delay = dataset.require_popularity().delay_seconds
    return max(days_reached(part, delay)[-1] for part in dataset.manifest.parts)


def totals_table(totals: Totals) -> pa.Table:
    columns = _key_columns(totals.keys) | {"first_minute": totals.first_minute.astype(np.int16)}
    sums = dict(zip(_SUMS, totals.sums.reshape(-1, len(_SUMS)).T, strict=True))
    return pa.table(columns | sums)


def read_totals(location: Location, day: PopularityDay) -> Totals:
    """Those that were stored without the short half-lives have zeros there."""
    table = tables.read_table(location, day.totals)
    stored = dict(zip(table.column_names, table.columns, strict=True))
    columns = [stored[n].to_numpy() if n in stored else np.zeros(len(table)) for n in _SUMS]
    return Totals(
        keys=_keys_in(table),
        first_minute=table["first_minute"].to_numpy().astype(np.int64),
        sums=np.column_stack(columns).reshape(-1, len(KINDS), len(HALF_LIVES)),
    )


def at_midnight(location: Location, days: Mapping[int, PopularityDay], day: int) -> Totals:
    """The sums as the day begins. They include, as zeros, all that is first reported on it."""
    earlier = [each for each in range(day - REMEMBERED_DAYS, day) if each in days]
    totals = [read_totals(location, days[each]).days_later(day - each) for each in earlier]
    if day in days:
        own = read_totals(location, days[day])
        totals.append(Totals(own.keys, own.first_minute, np.zeros_like(own.sums)))
    return Totals.summed(totals)


def of_everyone(totals: Totals) -> Totals:
    """The totals that are not an audience's. Their keys are news indexes."""
    return totals.take(parts_of_key(totals.keys)[0] == EVERYONE)


def first_views(dataset: Dataset, articles: int) -> pa.Array:
    """When each article was first shown, to the minute. Null if never, or if nobody counted."""
    minutes = np.full(articles, -1)
    popularity = dataset.manifest.popularity
    for day, entry in sorted(popularity.days.items(), reverse=True) if popularity else ():
        totals = of_everyone(read_totals(dataset.location, entry))
        minutes[totals.keys] = day * MINUTES_PER_DAY + totals.first_minute
    seconds = 60 * minutes - (popularity.delay_seconds if popularity else 0)
    return pa.array(seconds, pa.timestamp("s", "UTC"), mask=minutes < 0)


def _key_columns(keys: Array) -> dict[str, Array]:
    audiences, news = parts_of_key(keys)
    return {"audience": audiences.astype(np.int32), "news_index": news.astype(np.int32)}


def _keys_in(table: pa.Table) -> Array:
    has_audiences = "audience" in table.column_names
    audiences = table["audience"].to_numpy() if has_audiences else EVERYONE
    return key_within(audiences, table["news_index"].to_numpy())


def stamps_of(
    parts: Sequence[Part], delay: int, weights: PositionEffect | None = None
) -> dict[int, str]:
    """For each day that the parts reach. A stamp changes with anything that its signals depend on."""
    sources: dict[int, set[str]] = defaultdict(set)
    for part in parts:
        files = (part.impressions, part.waits, part.segments, part.pages)
        for day in days_reached(part, delay):
            # Impressions that nobody saw need their day's signals, but add no views to them.
            sources[day].update(file.path for file in files if file and part.shown)
            if weights and part.positions:
                sources[day].update([part.positions.path, str(weights.looks)])

    def stamp(day: int) -> str:
        paths = {path for ago in range(REMEMBERED_DAYS + 1) for path in sources.get(day - ago, ())}
        return hashlib.sha256(f"{delay} {sorted(paths)}".encode()).hexdigest()[:16]

    return {day: stamp(day) for day in sources}
