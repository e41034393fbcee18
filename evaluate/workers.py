"""Who runs the kernel: Spark, or for little data this process. The figures are the same."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Array, Ragged, starts_of_runs
from bigfair.evaluate.dataset import Piece, SplitReader
from bigfair.evaluate.kernel import KEYS, SUMS, TALLIES, Kind, tally
from bigfair.evaluate.plan import CountingPlan, ScoredBatch
from bigfair.evaluate.predictions import PREDICTED, PredictionFiles, batch_of, line_up

if TYPE_CHECKING:
    from bigfair.evaluate.spark import SparkWorkers

# Scored impressions over all checkpoints, plus the dataset's. So many take about as long as
# Spark's start alone.
MOST_IMPRESSIONS_IN_PROCESS = 2_000_000

_ROWS_AT_ONCE = 8_192

Item = TypeVar("Item")
Found = TypeVar("Found")


def needs_spark(master: str | None, impressions: int) -> bool:
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ  # which gives a master too
    return bool(master) or is_submitted or impressions > MOST_IMPRESSIONS_IN_PROCESS


@contextmanager
def workers_for(master: str | None, impressions: int) -> Iterator["LocalWorkers | SparkWorkers"]:
    # On demand, so that little data needs neither pyspark nor Java.
    if needs_spark(master, impressions):
        from bigfair.core.spark import spark_session, spark_work
        from bigfair.evaluate.spark import SparkWorkers

        with spark_work():
            yield SparkWorkers(spark_session(master))
    else:
        yield LocalWorkers()


class LocalWorkers:
    """Arrow and NumPy in the place of Spark's joins and sums. `SparkWorkers` has the same methods."""

    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], Found]) -> list[Found]:
        """Share the items among tasks, and return each task's result."""
        return [work(iter(items))]

    def add_up(
        self,
        plan: CountingPlan,
        split: SplitReader,
        scores: Sequence[Sequence[Piece]],
        predictions: Sequence[PredictionFiles],
    ) -> pa.Table:
        """The summed `TALLIES` of these sources, which are numbered in this order."""

        def batches() -> Iterator[ScoredBatch]:
            for number, files in enumerate(predictions, len(scores)):
                yield from (batch_of(number, matched) for matched in _matched(files, split, plan))
            for number, pieces in enumerate(scores):
                yield from (ScoredBatch(number, *pair) for read in pieces for pair in read())

        return added_up(tally(batches(), plan))


def added_up(tallies: Iterable[pa.Table]) -> pa.Table:
    """Users' rows collapse to a count for each set of bits."""
    rows = pa.concat_tables([TALLIES.empty_table(), *tallies])
    is_user = pc.field("kind") >= int(Kind.USER)
    users = rows.filter(is_user).select([*KEYS, SUMS[0]])
    users = users.sort_by([(name, "ascending") for name in KEYS])
    others = rows.filter(~is_user)
    if len(users):
        starts = np.flatnonzero(starts_of_runs(*users.select(KEYS).columns))
        bits = np.bitwise_or.reduceat(users[SUMS[0]].to_numpy(), starts)
        ones = [np.ones(len(starts), np.int64)] * len(SUMS)
        counted = pa.table([*users.take(starts).columns[:3], bits, *ones], TALLIES)
        others = pa.concat_tables([others, counted])
    summed = others.group_by(KEYS).aggregate([(name, "sum") for name in SUMS])
    return summed.select([*KEYS, *(f"{name}_sum" for name in SUMS)]).rename_columns(TALLIES.names)


def _matched(files: PredictionFiles, split: SplitReader, plan: CountingPlan) -> list[pa.Table]:
    shown = pa.concat_tables(map(split.identified, split.groups))
    predicted = pa.concat_tables([PREDICTED.empty_table(), *files.read(files.pieces())])
    ids, uses = pc.value_counts(shown["impression_id"]).flatten()
    shown = shown.append_column("copies", uses.take(pc.index_in(shown["impression_id"], ids)))
    both = shown.join(_by_impression(predicted), "impression_id", join_type="full outer")
    starts = range(0, len(both), _ROWS_AT_ONCE)
    matched = [line_up(both.slice(start, _ROWS_AT_ONCE), plan.news_hashes) for start in starts]

    figures = [([], "count_all"), ("impression_id", "min"), ("ranks", "sum")]
    faults = pa.concat_tables(matched).group_by("fault").aggregate(figures)
    columns = faults.select(["fault", "count_all", "impression_id_min", "ranks_sum"]).to_pydict()
    files.refuse_faults(split.name, zip(*columns.values(), strict=True))
    return matched


def _by_impression(predicted: pa.Table) -> pa.Table:
    """Join the parts of an impression whose rows did not lie together."""
    ids = predicted["impression_id"].combine_chunks().dictionary_encode()
    order = np.argsort(ids.indices.to_numpy(), kind="stable")
    owners: Array = ids.indices.to_numpy()[order]
    columns = {"impression_id": ids.dictionary, "parts": np.bincount(owners)}
    for name in ("predicted_news", "scores"):
        parts = Ragged.from_bytes(predicted[name], np.uint64).take(order)
        lengths = np.bincount(owners, parts.lengths).astype(np.int64)
        columns[name] = Ragged(parts.values, lengths).to_bytes(np.uint64)
    return pa.table(columns)
