"""For a log of clicks only: non-clicks, drawn once from the articles current at each click.

An article is current if somebody clicked it earlier that day or in the seven days before.

None is drawn from the reader's history. So a click that is in it, a re-read, would be the only
such candidate, and heavy readers would seem easier to serve. A re-read gets no non-clicks: it stays
in the history and the counts, and is neither trained on nor measured.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.hashing import hash_text, mix, uniform
from bigfair.core.ragged import Array, Ragged
from bigfair.core.spark import map_tables
from bigfair.etl.writing.parts import day_of, impression_table
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.tables import DataFile

CURRENT_DAYS = 7
NON_CLICKS = 20
CAVEAT = (
    "The log held clicks only, so its candidates were sampled: each click stands among up to "
    f"{NON_CLICKS} articles that were current then. Do not compare such AUC with that of real impressions."
)
REREADS = "clicks that were re-reads, and so are neither trained on nor measured"

_WRITTEN = pa.schema({"day": pa.int32(), "json": pa.string()})
_DRAWS = 4 * NON_CLICKS  # since draws repeat, and some are the user's own clicks


def write_current_news(clicks: DataFrame, location: Location) -> dict[int, DataFile]:
    """For each day, a file of the articles clicked on it, in the order of their first clicks."""

    def write(day: pa.Table) -> pa.Table:
        day = day.sort_by([("time", "ascending"), ("id_order", "ascending")])
        news = Ragged.from_bytes(day["history"], np.int32).values
        table = pa.table({"news_index": news, "time": day["time"]})
        file = tables.write_table(location, "ingestion/current", table)
        return pa.table({"day": day["day"][:1], "json": [file.model_dump_json()]})

    def write_each(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        if some := list(batches):
            whole = pa.concat_tables(some)
            for number in pc.unique(whole["day"]):
                yield write(whole.filter(pc.equal(whole["day"], number)))

    articles = clicks.groupBy(day_of("time").alias("day"), "history", "id_order")
    days = articles.agg(F.min("time").alias("time")).repartition("day")
    written = map_tables(days, write_each, _WRITTEN).collect()
    return {day: DataFile.model_validate_json(file) for day, file in written}


@dataclass
class NonClickSampler:
    location: Location
    current_news: Mapping[int, DataFile]
    cold_threshold: int
    seed: int
    _pools: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def impressions(self, instants: pa.Table) -> pa.Table:
        """One impression for each click. A row holds a user's clicks at one instant of one day."""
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
        news, current_from = self._pool(int(times[0] // MICROSECONDS_PER_DAY))
        available = np.searchsorted(current_from, times)
        places = (uniform(keys[:, None], np.arange(_DRAWS)) * available[:, None]).astype(np.int64)
        drawn = Ragged(news[places].ravel(), np.full(len(times), _DRAWS))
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
