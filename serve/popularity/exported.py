"""The counts that an export carries, from its dataset and back from its folder."""

import itertools

import numpy as np
import pyarrow as pa
from safetensors.numpy import load, save

from bigfair.core.popularity import CLICK, KINDS, MINUTES_PER_DAY, REMEMBERED_DAYS, VIEW
from bigfair.core.popularity_totals import Totals
from bigfair.core.ragged import Array
from bigfair.serve.arguments import keys_of
from bigfair.serve.folder import COUNTER_FILE, POPULARITY_FILE, ModelFolder
from bigfair.serve.popularity.given import COUNT_ROLES, DETAIL_ROLES, count_table, counts_in
from bigfair.serve.popularity.table import CountTable
from bigfair.serve.popularity.tallies import Tallies
from bigfair.store import Dataset
from bigfair.store.manifest import EPOCH
from bigfair.store.popularity import at_midnight, read_totals, recent_totals
from bigfair.store.popularity_reports import count_reports, days_reached


def next_day(dataset: Dataset) -> int:
    return max(dataset.require_popularity().days) + 1


def midnight_counts(dataset: Dataset, ids: pa.ChunkedArray) -> pa.Table:
    """As the day after the dataset's last begins. This table is for other programs to read."""
    totals = recent_totals(dataset.location, dataset.require_popularity().days, next_day(dataset))
    sums, first_minute = at_midnight(totals, len(ids))
    seen = np.flatnonzero(first_minute < 0)
    usual, *short = ([each[CLICK], each[VIEW]] for each in sums[seen].T)
    columns = dict(
        zip(COUNT_ROLES, [ids.take(seen), *usual, -first_minute[seen] / 60], strict=True)
    )
    if dataset.require_popularity().has_details:
        columns |= dict(zip(DETAIL_ROLES, itertools.chain(*short), strict=True))
    return pa.table(columns)


def counter_state(dataset: Dataset) -> bytes:
    """The last day and what is still on its way by the minute, and two weeks before by the day.

    The older week is for replaying a test day, which remembers the seven before it.
    """
    popularity, last = dataset.require_popularity(), next_day(dataset) - 1
    keys = keys_of(dataset.read_news(["news_id"])["news_id"].to_pylist())
    tallies = Tallies.of(*_reports_from(last, dataset, keys))
    for day in popularity.days.keys() & range(last - 2 * REMEMBERED_DAYS, last):
        totals = read_totals(dataset.location, popularity.days[day])
        order = np.argsort(keys[totals.articles])
        tallies.closed_days[day] = Totals(
            keys[totals.articles][order], totals.first_minute[order], totals.sums[order]
        )
    return save(tallies.to_arrays())


def _reports_from(first_day: int, dataset: Dataset, keys: Array) -> list[Array]:
    """Their minutes, cells and counts."""
    delay, parts = dataset.require_popularity().delay_seconds, dataset.manifest.parts
    found = []
    for day in range(first_day, max(days_reached(part, delay).stop for part in parts)):
        sources = [part for part in parts if part.shown and day in days_reached(part, delay)]
        reports = count_reports(dataset.location, sources, day, delay)
        minutes, news, kinds, counts = (column.to_numpy() for column in reports.columns)
        since_1970 = minutes.astype(np.int64) + day * MINUTES_PER_DAY
        found.append((since_1970, keys[news] * len(KINDS) + kinds, counts))
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def first_views(dataset: Dataset, articles: int) -> pa.Array:
    """When each article was first shown, to the minute. Null if never, or if nobody counted."""
    minutes = np.full(articles, -1)
    popularity = dataset.manifest.popularity
    for day, entry in sorted(popularity.days.items(), reverse=True) if popularity else ():
        totals = read_totals(dataset.location, entry)
        minutes[totals.articles] = day * MINUTES_PER_DAY + totals.first_minute
    seconds = 60 * minutes - (popularity.delay_seconds if popularity else 0)
    return pa.array(seconds, pa.timestamp("s", "UTC"), mask=minutes < 0)


def read_exported(folder: ModelFolder) -> tuple[CountTable, Tallies]:
    """The counts at its midnight, and those that a counter goes on from."""
    if not folder.record.popularity_day:
        return count_table({}), Tallies()
    table = count_table(counts_in(folder.read(POPULARITY_FILE)))
    if COUNTER_FILE in folder.record.digests:
        return table, Tallies.from_arrays(load(folder.file(COUNTER_FILE).read()))
    # The first release kept only that midnight's sums, which then stand for the day before it.
    totals = Totals(table.keys, (-60 * table.age_hours).round().astype(np.int64), table.sums)
    day_before = (folder.record.popularity_day - EPOCH).days - 1
    return table, Tallies(closed_days={day_before: totals.days_later(-1)})
