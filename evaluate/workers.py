"""Who does the counting: Spark, or for little data this process. The figures are the same.

Spark is imported on demand, so that little data needs neither pyspark nor Java.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from bigfair.events.impressions import whole_readers

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Scored impressions over all checkpoints, plus the dataset's. So many take about as long as
# Spark's start alone.
MOST_IMPRESSIONS_IN_PROCESS = 2_000_000

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 8_192, 8 * 2**20
_PICKLED = pa.schema({"found": pa.binary()})

Item = TypeVar("Item")
Found = TypeVar("Found")


@dataclass(frozen=True)
class Step:
    """The first step of a job works on a share of its items, and each later one on the rows so far."""

    work: Callable[[Iterator[Any]], Iterable[pa.Table]]
    schema: pa.Schema  # of what it yields
    by: str = ""  # For a later step: rows that are equal in this column come in one table.

    def of_sorted(self, tables: Iterable[pa.Table]) -> Iterable[pa.Table]:
        return self.work(whole_readers(tables, [self.by], _BYTES_AT_ONCE))


class LocalWorkers:
    def run(self, items: Iterable[Any], first: Step, *later: Step) -> pa.Table:
        """All that the last step yields."""
        rows = pa.concat_tables([first.schema.empty_table(), *first.work(iter(items))])
        for step in later:
            rows = rows.sort_by(step.by)
            tables = (rows.slice(n, _ROWS_AT_ONCE) for n in range(0, len(rows), _ROWS_AT_ONCE))
            rows = pa.concat_tables([step.schema.empty_table(), *step.of_sorted(tables)])
        return rows

    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], Found]) -> list[Found]:
        """Share the items among tasks, and return each task's result."""
        return [work(iter(items))]


@dataclass(frozen=True)
class SparkWorkers:
    spark: "SparkSession"

    def run(self, items: Sequence[Any], first: Step, *later: Step) -> pa.Table:
        from bigfair.core.spark import collect_table, map_tables, scatter, usual_tasks

        tasks = usual_tasks(self.spark)
        if later:  # Their order is then lost anyway, and those that take longer lie together.
            items = [item for start in range(tasks) for item in items[start::tasks]]
        rows = scatter(self.spark, items, first.work, first.schema)
        for step in later:
            rows = rows.repartition(tasks, step.by).sortWithinPartitions(step.by)
            rows = map_tables(rows, step.of_sorted, step.schema)
        return collect_table(rows)

    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], Found]) -> list[Found]:
        return _unpickled(self.run(items, Step(partial(_pickled, work), _PICKLED)))

    def gather_by_user(
        self,
        items: Sequence[Item],
        read: Callable[[Iterator[Item]], Iterable[pa.Table]],
        schema: pa.Schema,
        work: Callable[[Iterator[pa.Table]], Found],
    ) -> list[Found]:
        """Each task gets all rows of some users, in the order of the column `user`."""
        last = Step(partial(_pickled, work), _PICKLED, by="user")
        return _unpickled(self.run(items, Step(read, schema), last))


Workers = LocalWorkers | SparkWorkers


def needs_spark(master: str | None, impressions: int) -> bool:
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ  # which gives a master too
    return bool(master) or is_submitted or impressions > MOST_IMPRESSIONS_IN_PROCESS


@contextmanager
def workers_for(master: str | None, impressions: int) -> Iterator[Workers]:
    if needs_spark(master, impressions):
        from bigfair.core.spark import spark_session, spark_work

        with spark_work():
            yield SparkWorkers(spark_session(master))
    else:
        yield LocalWorkers()


def _pickled(work: Callable[[Iterator[Item]], object], items: Iterator[Item]) -> list[pa.Table]:
    return [pa.table([[pickle.dumps(work(items))]], _PICKLED)]


def _unpickled(results: pa.Table) -> list[Any]:
    """These are our own tasks' results, and no user's file."""
    return list(map(pickle.loads, results["found"].to_pylist()))
