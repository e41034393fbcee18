"""The Spark job: one map over Arrow batches of scores, and a small aggregation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from bigfair.core.metrics import METRICS
from bigfair.core.ragged import Array
from bigfair.core.spark import scatter
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.totals import GROUPS, Audience, Tally, Totals

_SUMMED = ["impressions", *METRICS]
_ROWS = pa.schema({name: pa.int64() for name in ["table", "key", *_SUMMED]})
_AUDIENCE = -1  # the table number of rows that hold a user and the cells that they were seen in


@dataclass(frozen=True)
class ScoreSource:
    """Scored impressions as pieces that executors read for themselves."""

    pieces: Sequence[Callable[[], pa.Table]]
    rows: int


def total_scores(
    spark: SparkSession, sources: Sequence[ScoreSource], buckets: Buckets
) -> tuple[list[Totals], Audience]:
    """Totals for each source, and the users of the first one."""
    shape = (GROUPS, buckets.cells, len(_SUMMED))

    def tally(pieces: Iterator[tuple[int, Callable[[], pa.Table]]]) -> Iterator[pa.Table]:
        sums: dict[int, Array] = defaultdict(lambda: np.zeros(shape, np.int64))
        for table, read in pieces:
            counted = Tally.of(read(), buckets)
            sums[table] += counted.sums
            if table == 0:
                seen = np.zeros((len(counted.users), len(_SUMMED)), np.int64)
                seen[:, 0] = 1 << counted.cells
                yield _rows(_AUDIENCE, counted.users.view(np.int64), seen)
        for table, grid in sums.items():
            places = np.flatnonzero(grid[..., 0])
            yield _rows(table, places, grid.reshape(-1, len(_SUMMED))[places])

    work = [(table, piece) for table, source in enumerate(sources) for piece in source.pieces]
    rows = scatter(spark, work, tally, _ROWS).groupBy("table", "key")
    summed = rows.agg(F.bit_or("impressions").alias("cells"), *(F.sum(c).alias(c) for c in _SUMMED))
    # Users then collapse to a count for each set of cells. The sums pass through unchanged.
    key = F.when(F.col("table") == _AUDIENCE, F.col("cells")).otherwise(F.col("key")).alias("key")
    small = summed.groupBy("table", key).agg(*(F.sum(c) for c in _SUMMED), F.count("*")).toArrow()

    tables, keys, *values, users = (column.to_numpy() for column in small.columns)
    is_user = tables == _AUDIENCE
    grids = np.zeros((len(sources), GROUPS * buckets.cells, len(_SUMMED)), np.int64)
    grids[tables[~is_user], keys[~is_user]] = np.column_stack(values)[~is_user]
    totals = [Totals(g.reshape(shape), s.rows) for g, s in zip(grids, sources, strict=True)]
    audience = Counter(dict(zip(keys[is_user].tolist(), users[is_user].tolist(), strict=True)))
    return totals, Audience(audience)


def _rows(table: int, keys: Array, values: Array) -> pa.Table:
    return pa.table([np.full(len(keys), table), keys, *values.T], _ROWS)
