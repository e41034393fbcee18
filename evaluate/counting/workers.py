"""Who runs the kernel: Spark, or for little data this process. The figures are the same."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Array, Ragged, starts_of_runs
from bigfair.evaluate.counting.kernel import KEYS, SUMS, TALLIES, Kind, tally
from bigfair.evaluate.sources.matching import Fault, Predictions, batch_of, line_up
from bigfair.evaluate.sources.predictions import PREDICTED
from bigfair.evaluate.sources.shown import CountingPlan, ScoredBatch

if TYPE_CHECKING:
    from bigfair.evaluate.counting.spark import SparkWorkers

# Scored impressions over all checkpoints, plus the dataset's. So many take about as long as
# Spark's start alone.
MOST_IMPRESSIONS_IN_PROCESS = 2_000_000

Item = TypeVar("Item")


_ROWS_AT_ONCE = 8_192


class Scores(Protocol):
    """Scores that lie beside their impressions already, in pieces that tasks can share."""

    def pieces(self) -> Sequence[Any]: ...

    def read(self, piece: Any) -> Iterator[tuple[pa.Table, Array]]: ...


def needs_spark(master: str | None, impressions: int) -> bool:
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ  # which gives a master too
    return bool(master) or is_submitted or impressions > MOST_IMPRESSIONS_IN_PROCESS


@contextmanager
def workers_for(master: str | None, impressions: int) -> Iterator["LocalWorkers | SparkWorkers"]:
    # On demand, so that little data needs neither pyspark nor Java.
    if needs_spark(master, impressions):
        from bigfair.core.spark import spark_session, spark_work
        from bigfair.evaluate.counting.spark import SparkWorkers

        with spark_work():
            yield SparkWorkers(spark_session(master))
    else:
        yield LocalWorkers()


class LocalWorkers:
    """Arrow and NumPy in the place of Spark's joins and sums. `SparkWorkers` has the same methods."""

    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], str]) -> list[str]:
        """Share the items among tasks, and return each task's result."""
        return [work(iter(items))]

    def add_up(
        self,
        plan: CountingPlan,
        scores: Mapping[int, Scores],
        predictions: Mapping[int, Predictions],
    ) -> pa.Table:
        """The summed `TALLIES` of these sources, by their numbers."""

        def batches() -> Iterator[ScoredBatch]:
            for number, predicted in predictions.items():
                yield from (batch_of(number, matched) for matched in _matched(predicted, plan))
            for number, source in scores.items():
                for piece in source.pieces():
                    yield from (ScoredBatch(number, *pair) for pair in source.read(piece))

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


def _matched(predictions: Predictions, plan: CountingPlan) -> list[pa.Table]:
    shown = pa.concat_tables(map(predictions.split.identified, predictions.split.groups))
    files = predictions.files
    read = (table for piece in files.pieces() for table in files.read(*piece))
    predicted = _by_impression(pa.concat_tables([PREDICTED.empty_table(), *read]))
    ids, uses = pc.value_counts(shown["impression_id"]).flatten()
    shown = shown.append_column("copies", uses.take(pc.index_in(shown["impression_id"], ids)))
    both = shown.join(predicted, "impression_id", join_type="full outer")
    starts = range(0, len(both), _ROWS_AT_ONCE)
    matched = [line_up(both.slice(start, _ROWS_AT_ONCE), plan.news_hashes) for start in starts]

    figures = [([], "count_all"), ("impression_id", "min"), ("ranks", "sum")]
    faults = pa.concat_tables(matched).group_by("fault").aggregate(figures).to_pylist()
    predictions.refuse_faults(
        Fault(row["fault"], row["count_all"], row["impression_id_min"], row["ranks_sum"])
        for row in faults
    )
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
