"""The kernel as a Spark job: one map over Arrow batches of scores, and a small aggregation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from bigfair.core.spark import collect_table, keeping, map_tables, scatter, usual_tasks
from bigfair.evaluate.counting.kernel import KEYS, SUMS, TALLIES, Kind, tally
from bigfair.evaluate.counting.workers import Item, Scores
from bigfair.evaluate.sources.matching import MATCHED, Fault, Predictions, batch_of, line_up
from bigfair.evaluate.sources.predictions import PREDICTED, PredictionFiles
from bigfair.evaluate.sources.shown import CountingPlan, ScoredBatch
from bigfair.evaluate.sources.split import IDENTIFIED, SplitReader

_TEXTS = pa.schema({"text": pa.string()})


@dataclass(frozen=True)
class SparkWorkers:
    spark: SparkSession

    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], str]) -> list[str]:
        texts = scatter(self.spark, items, lambda some: [pa.table([[work(some)]], _TEXTS)], _TEXTS)
        return [row["text"] for row in texts.collect()]

    def add_up(
        self,
        plan: CountingPlan,
        scores: Mapping[int, Scores],
        predictions: Mapping[int, Predictions],
    ) -> pa.Table:
        with ExitStack() as cleanup:
            tallies = [self._of_scores(plan, scores)] if scores else []
            shown = None
            for number, predicted in predictions.items():
                if shown is None:
                    shown = keeping(cleanup, self._shown(predicted.split))
                matched = keeping(cleanup, _match(shown, self._predicted(predicted.files), plan))
                figures = [F.count("*"), F.min("impression_id"), F.sum("ranks")]
                faults = matched.groupBy("fault").agg(*figures).collect()
                predicted.refuse_faults(Fault(*row) for row in faults)
                tallies.append(map_tables(matched, partial(_of_matched, plan, number), TALLIES))
            return _added_up(reduce(DataFrame.union, tallies))

    def _of_scores(self, plan: CountingPlan, scores: Mapping[int, Scores]) -> DataFrame:
        def count(work: Iterator[tuple[int, Any]]) -> Iterator[pa.Table]:
            batches = (ScoredBatch(n, *pair) for n, piece in work for pair in scores[n].read(piece))
            return tally(batches, plan)

        work = [(number, piece) for number, source in scores.items() for piece in source.pieces()]
        # A source with details takes longer, so each task gets its share of those.
        tasks = usual_tasks(self.spark)
        dealt = [item for first in range(tasks) for item in work[first::tasks]]
        return scatter(self.spark, dealt, count, TALLIES)

    def _shown(self, split: SplitReader) -> DataFrame:
        return scatter(self.spark, split.groups, partial(map, split.identified), IDENTIFIED)

    def _predicted(self, files: PredictionFiles) -> DataFrame:
        def read(pieces: Iterator[Any]) -> Iterator[pa.Table]:
            return (table for piece in pieces for table in files.read(*piece))

        return scatter(self.spark, files.pieces(), read, PREDICTED)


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
