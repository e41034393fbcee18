"""For a log of clicks only: non-clicks, drawn once from the articles current at each click.

An article is current if somebody clicked it earlier that day or in the seven days before.

None is drawn from the reader's history. So a click that is in it, a re-read, would be the only
such candidate, and heavy readers would seem easier to serve. A re-read gets no non-clicks: it stays
in the history and the counts, and is neither trained on nor measured.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.hashing import hash_text, mix, uniform
from bigfair.core.ragged import Array, Ragged
from bigfair.core.spark import map_and_collect
from bigfair.etl.writing.parts import day_of, impression_table, runs
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import tables
from bigfair.store.documents import Record
from bigfair.store.location import Location
from bigfair.store.manifest import DAYS_IN_A_PACK, Batch
from bigfair.store.tables import DataFile

CURRENT_DAYS = 7
NON_CLICKS = 20
CAVEAT = (
    "The log held clicks only, so its candidates were sampled: each click stands among up to "
    f"{NON_CLICKS} articles that were current then. Do not compare such AUC with that of real impressions."
)
REREADS = "clicks that were re-reads, and so are neither trained on nor measured"

_DAYS_IN_A_TASK = 4 * DAYS_IN_A_PACK  # enough for a pack even if most of them are empty
_DRAWS = 4 * NON_CLICKS  # since draws repeat, and some are the user's own clicks


class _CurrentNews(Record):
    day: int
    file: DataFile


def write_current_news(clicks: DataFrame, location: Location) -> dict[int, DataFile]:
    """For each day, a table of the articles clicked on it, in the order of their first clicks."""

    def write(batches: Iterator[pa.Table]) -> list[_CurrentNews]:
        if not (some := list(batches)):
            return []
        whole = pa.concat_tables(some)
        news = Ragged.from_bytes(whole["history"], np.int32).values
        table, batch = pa.table({"news_index": news, "time": whole["time"]}), Batch(location)
        days = [
            _CurrentNews(
                day=whole["day"][start].as_py(),
                file=batch.add("ingestion/current", table[start:end]),
            )
            for start, end in runs(whole["day"])
        ]
        return batch.write(days)

    articles = clicks.groupBy(day_of("time").alias("day"), "history", "id_order")
    days = (
        articles.agg(F.min("time").alias("time"))
        .repartition(F.floor(F.col("day") / _DAYS_IN_A_TASK))
        .sortWithinPartitions("time", "id_order")
    )
    return {each.day: each.file for each in map_and_collect(days, write, _CurrentNews)}


@dataclass
class NonClickSampler:
    location: Location
    current_news: Mapping[int, DataFile]
    cold_threshold: int
    seed: int
    _pools: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def impressions(self, instants: pa.Table) -> pa.Table:
        """One impression for each click. A row holds a user's clicks at one instant."""
        clicks = Ragged.from_bytes(instants["candidates"], np.int32)
        past = Ragged.from_bytes(instants["history"], np.int32)
        rows = instants.take(clicks.rows)
        numbers = pa.array(clicks.places + 1).cast(pa.string())
        numbered = pc.binary_join_element_wise(rows["impression_id"], numbers, "#")
        ids = pc.if_else(clicks.lengths[clicks.rows] > 1, numbered, rows["impression_id"])
        rows = rows.set_column(rows.column_names.index("impression_id"), "impression_id", ids)

        keys = mix(self.seed, hash_text(ids), rows["time"].to_numpy())
        drawn = self._draw(rows["time"].to_numpy(), keys)
        own = np.append(_pairs(clicks.rows, clicks.values), _pairs(past.rows, past.values))
        drawn = drawn.where(~np.isin(_pairs(clicks.rows[drawn.rows], drawn.values), own))
        is_reread = np.isin(_pairs(clicks.rows, clicks.values), _pairs(past.rows, past.values))
        drawn = drawn.where((drawn.places < NON_CLICKS) & ~is_reread[drawn.rows])

        # The click goes in a random place, or the order alone would give it away.
        at = drawn.starts + (uniform(keys) * (drawn.lengths + 1)).astype(np.int64)
        candidates = Ragged(np.insert(drawn.values, at, clicks.values), drawn.lengths + 1)
        labels = Ragged(np.insert(np.zeros(len(drawn.values), np.int8), at, 1), candidates.lengths)
        return impression_table(
            rows,
            past.take(clicks.rows),
            rows["history_length"].to_numpy(),
            candidates,
            labels.to_arrow(),
            self.cold_threshold,
        )

    def _draw(self, times: Array, keys: Array) -> Ragged:
        """Distinct articles for each time, all of them clicked strictly before it."""
        days = times // MICROSECONDS_PER_DAY
        news, available = np.empty((len(times), _DRAWS), np.int32), np.empty(len(times), np.int64)
        for own in itertools.starmap(slice, runs(pa.array(days))):
            pool, current_from = self._pool(int(days[own.start]))
            available[own] = np.searchsorted(current_from, times[own])
            places = uniform(keys[own, None], np.arange(_DRAWS)) * available[own, None]
            news[own] = pool[places.astype(np.int64)]
        drawn = Ragged(news.ravel(), np.full(len(times), _DRAWS))
        first = np.zeros(len(drawn.values), bool)
        first[np.unique(_pairs(drawn.rows, drawn.values), return_index=True)[1]] = True
        return drawn.where(first & (available > 0)[drawn.rows])

    def _pool(self, day: int) -> tuple[Array, Array]:
        if day not in self._pools:
            days = [d for d in range(day - CURRENT_DAYS, day + 1) if d in self.current_news]
            seen = pa.concat_tables(
                tables.read_table(self.location, self.current_news[d]) for d in days
            )
            news, times = (column.to_numpy() for column in seen.columns)
            first = np.sort(np.unique(news, return_index=True)[1])
            self._pools = {day: (news[first], times[first])}
        return self._pools[day]


def _pairs(rows: Array, news: Array) -> Array:
    pairs: Array = (rows.astype(np.int64) << 32) + news
    return pairs
