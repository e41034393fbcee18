"""Who counts: Spark, or for a small log this process. The figures are the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import pyarrow as pa

from bigfair.evaluate.counting.workers import needs_spark
from bigfair.evaluate.experiment.events import EventLog
from bigfair.evaluate.experiment.survey import Survey
from bigfair.evaluate.experiment.tally import ROWS_AT_ONCE, Scope, Tally, tally

_ROWS_IN_AN_IMPRESSION = 5  # for the limit, which `evaluate` sets in impressions


class Counting(Protocol):
    def survey(self) -> Survey: ...

    def tally(self, scope: Scope) -> Tally: ...


@contextmanager
def counting_of(log: EventLog, master: str | None) -> Iterator[Counting]:
    # On demand, so that a small log needs neither pyspark nor Java.
    if needs_spark(master, log.about_how_many_rows() // _ROWS_IN_AN_IMPRESSION):
        from bigfair.core.spark import spark_session, spark_work
        from bigfair.evaluate.experiment.spark import OnSpark

        with spark_work():
            yield OnSpark(spark_session(master), log)
    else:
        yield InProcess(log)


class InProcess:
    def __init__(self, log: EventLog) -> None:
        self._survey = Survey()
        count = log.about_how_many_rows() // ROWS_AT_ONCE + 1
        self._shares: list[list[pa.Table]] = [[] for _ in range(count)]  # each has whole readers
        for events in log.read(log.pieces(), self._survey):
            places = events["user"].to_numpy() % count
            for place, share in enumerate(self._shares):
                share.append(events.filter(places == place))

    def survey(self) -> Survey:
        return self._survey

    def tally(self, scope: Scope) -> Tally:
        total = Tally()
        for share in filter(None, self._shares):
            total.add(tally(pa.concat_tables(share), scope))
        return total
