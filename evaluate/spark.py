"""The kernel as a Spark job: one map over Arrow batches of scores, and a small aggregation."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from bigfair.core.spark import collect_table, map_tables, persisted, scatter, usual_tasks
from bigfair.evaluate.dataset import IDENTIFIED, Piece, SplitReader
from bigfair.evaluate.kernel import KEYS, SUMS, TALLIES, Kind, tally
from bigfair.evaluate.plan import CountingPlan, ScoredBatch
from bigfair.evaluate.predictions import MATCHED, PREDICTED, PredictionFiles, batch_of, line_up

Item = TypeVar("Item")
Found = TypeVar("Found")

_FOUND = pa.schema({"found": pa.binary()})


@dataclass(frozen=True)
class SparkWorkers:
    spark: SparkSession

    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], Found]) -> list[Found]:
        return _collected(scatter(self.spark, items, partial(_pickled, work), _FOUND))

    def gather_by_user(
        self,
        items: Sequence[Item],
        read: Callable[[Iterator[Item]], Iterable[pa.Table]],
        schema: pa.Schema,
        work: Callable[[Iterator[pa.Table]], Found],
    ) -> list[Found]:
        """Each task gets all rows of some users, in the order of the column `user`."""
        rows = scatter(self.spark, items, read, schema)
        by_user = rows.repartition(usual_tasks(self.spark), "user").sortWithinPartitions("user")
        return _collected(map_tables(by_user, partial(_pickled, work), _FOUND))

    def add_up(
        self,
        plan: CountingPlan,
        split: SplitReader,
        scores: Sequence[Sequence[Piece]],
        predictions: Sequence[PredictionFiles],
    ) -> pa.Table:
        with ExitStack() as cleanup:
            tallies = [self._of_scores(plan, scores)] if scores else []
            if predictions:
                read = partial(map, split.identified)
                shown = persisted(cleanup, scatter(self.spark, split.groups, read, IDENTIFIED))
            for number, files in enumerate(predictions, len(scores)):
                predicted = scatter(self.spark, files.pieces(), files.read, PREDICTED)
                matched = persisted(cleanup, _match(shown, predicted, plan))
                figures = [F.count("*"), F.min("impression_id"), F.sum("ranks")]
                files.refuse_faults(split.name, matched.groupBy("fault").agg(*figures).collect())
                tallies.append(map_tables(matched, partial(_of_matched, plan, number), TALLIES))
            return _added_up(reduce(DataFrame.union, tallies))

    def _of_scores(self, plan: CountingPlan, scores: Sequence[Sequence[Piece]]) -> DataFrame:
        def count(work: Iterator[tuple[int, Piece]]) -> Iterator[pa.Table]:
            return tally((ScoredBatch(n, *pair) for n, read in work for pair in read()), plan)

        work = [(number, piece) for number, pieces in enumerate(scores) for piece in pieces]
        # A source with details takes longer, so each task gets its share of those.
        tasks = usual_tasks(self.spark)
        dealt = [item for first in range(tasks) for item in work[first::tasks]]
        return scatter(self.spark, dealt, count, TALLIES)


def _pickled(work: Callable[[Iterator[Item]], object], items: Iterator[Item]) -> list[pa.Table]:
    return [pa.table([[pickle.dumps(work(items))]], _FOUND)]


def _collected(pickled: DataFrame) -> list[Any]:
    """These are our own tasks' results, and no user's file."""
    return [pickle.loads(row["found"]) for row in pickled.collect()]


def _match(shown: DataFrame, predicted: DataFrame, plan: CountingPlan) -> DataFrame:
    def joined(name: str) -> Column:
        return F.aggregate(f"parts.{name}", F.lit(b""), lambda whole, part: F.concat(whole, part))

    lists = ("predicted_news", "scores")
    parts = predicted.groupBy("impression_id").agg(F.collect_list(F.struct(*lists)).alias("parts"))
    whole = parts.select(
        "impression_id",
        *(joined(name).alias(name) for name in lists),
        F.size("parts").alias("parts"),
    )
    copies = F.count("news").over(Window.partitionBy("impression_id"))
    both = shown.join(whole, "impression_id", "outer").withColumn("copies", copies)
    return map_tables(both, lambda some: (line_up(b, plan.news_hashes) for b in some), MATCHED)


def _of_matched(plan: CountingPlan, source: int, matched: Iterator[pa.Table]) -> Iterator[pa.Table]:
    return tally((batch_of(source, table) for table in matched), plan)


def _added_up(tallies: DataFrame) -> pa.Table:
    is_user = F.col("kind") >= int(Kind.USER)
    sums = [F.sum(name).alias(name) for name in SUMS]
    # Users' bits must not be summed, which could overflow.
    apart = tallies.withColumns(
        {"bits": F.when(is_user, F.col(SUMS[0])), SUMS[0]: F.when(~is_user, F.col(SUMS[0]))}
    )
    summed = apart.groupBy(*KEYS).agg(F.bit_or("bits").alias("bits"), *sums)
    # Users then collapse to a count for each set of bits. The sums pass through unchanged.
    collapsed = summed.withColumns(
        {"key": F.coalesce("bits", "key"), SUMS[0]: F.coalesce(SUMS[0], F.lit(1))}
    )
    return collect_table(collapsed.groupBy(*KEYS).agg(*sums))
