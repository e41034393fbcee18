"""Who runs the kernel: Spark, or for little data this process. The figures are the same."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from bigfair.core.ragged import Array
from bigfair.evaluate.sources.matching import Predictions
from bigfair.evaluate.sources.shown import Plan

# Scored impressions over all checkpoints, plus the dataset's. So many take about as long as
# Spark's start alone.
MOST_IMPRESSIONS_IN_PROCESS = 2_000_000

Item = TypeVar("Item")


class Scores(Protocol):
    """Scores that lie beside their impressions already, in pieces that tasks can share."""

    def pieces(self) -> Sequence[Any]: ...

    def read(self, piece: Any) -> Iterator[tuple[pa.Table, Array]]: ...


class Workers(Protocol):
    def gather(self, items: Sequence[Item], work: Callable[[Iterator[Item]], str]) -> list[str]:
        """Share the items among tasks, and return what each task has to say."""

    def add_up(
        self, plan: Plan, scores: Mapping[int, Scores], predictions: Mapping[int, Predictions]
    ) -> pa.Table:
        """The summed `TALLIES` of these sources, by their numbers."""


def needs_spark(master: str | None, impressions: int) -> bool:
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ  # which gives a master too
    return bool(master) or is_submitted or impressions > MOST_IMPRESSIONS_IN_PROCESS


@contextmanager
def workers_for(master: str | None, impressions: int) -> Iterator[Workers]:
    # On demand, so that little data needs neither pyspark nor Java.
    if needs_spark(master, impressions):
        from bigfair.core.spark import spark_session, spark_work
        from bigfair.evaluate.counting.spark import OnSpark

        with spark_work():
            yield OnSpark(spark_session(master))
    else:
        from bigfair.evaluate.counting.in_process import InProcess

        yield InProcess()
