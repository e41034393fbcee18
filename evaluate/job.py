"""The Spark job: one map over Arrow batches of scores, and a small aggregation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from bigfair.core.metrics import METRICS
from bigfair.core.ragged import Array
from bigfair.core.spark import scatter
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.totals import GROUPS, Audience, Tally, Totals
from bigfair.store import tables

_SUMMED = ["impressions", *METRICS]
TALLIES = pa.schema({name: pa.int64() for name in ["table", "key", *_SUMMED]})
_AUDIENCE = -1  # the table number of rows that hold a user and the cells that they were seen in


class Scores(Protocol):
    def files(self) -> list[tables.DataFile]: ...

    def read_file(self, file: tables.DataFile) -> pa.Table: ...


def total_scores(
    spark: SparkSession, scores: Sequence[Scores], buckets: Buckets
) -> tuple[list[Totals], Audience]:
    """Totals for each table of stored scores, and the users of the first one."""

    def read(work: Iterator[tuple[int, tables.DataFile]]) -> Iterator[pa.Table]:
        batches = ((n, scores[n].read_file(file)) for n, file in work)
        return tally(batches, buckets)

    files = [table.files() for table in scores]
    work = [(number, file) for number, some in enumerate(files) for file in some]
    rows = [sum(file.rows for file in some) for some in files]
    return add_up(scatter(spark, work, read, TALLIES), rows, buckets)


def tally(batches: Iterable[tuple[int, pa.Table]], buckets: Buckets) -> Iterator[pa.Table]:
    """One task's `TALLIES`, from scored impressions and the numbers of their tables."""
    sums: dict[int, Array] = defaultdict(lambda: np.zeros(_shape(buckets), np.int64))
    for table, scored in batches:
        counted = Tally.of_table(scored, buckets)
        sums[table] += counted.sums
        if table == 0:
            seen = np.zeros((len(counted.users), len(_SUMMED)), np.int64)
            seen[:, 0] = 1 << counted.cells
            yield _rows(_AUDIENCE, counted.users.view(np.int64), seen)
    for table, grid in sums.items():
        places = np.flatnonzero(grid[..., 0])
        yield _rows(table, places, grid.reshape(-1, len(_SUMMED))[places])


def add_up(
    tallies: DataFrame, rows: Sequence[int], buckets: Buckets
) -> tuple[list[Totals], Audience]:
    """`rows` says how many impressions each table has."""
    keyed = tallies.groupBy("table", "key")
    summed = keyed.agg(
        F.bit_or("impressions").alias("cells"), *(F.sum(c).alias(c) for c in _SUMMED)
    )
    # Users then collapse to a count for each set of cells. The sums pass through unchanged.
    key = F.when(F.col("table") == _AUDIENCE, F.col("cells")).otherwise(F.col("key")).alias("key")
    small = summed.groupBy("table", key).agg(*(F.sum(c) for c in _SUMMED), F.count("*")).toArrow()

    numbers, keys, *values, users = (column.to_numpy() for column in small.columns)
    is_user = numbers == _AUDIENCE
    grids = np.zeros((len(rows), GROUPS * buckets.cells, len(_SUMMED)), np.int64)
    grids[numbers[~is_user], keys[~is_user]] = np.column_stack(values)[~is_user]
    totals = [Totals(g.reshape(_shape(buckets)), n) for g, n in zip(grids, rows, strict=True)]
    audience = Counter(dict(zip(keys[is_user].tolist(), users[is_user].tolist(), strict=True)))
    return totals, Audience(audience)


def _shape(buckets: Buckets) -> tuple[int, int, int]:
    return GROUPS, buckets.cells, len(_SUMMED)


def _rows(table: int, keys: Array, values: Array) -> pa.Table:
    return pa.table([np.full(len(keys), table), keys, *values.T], TALLIES)
