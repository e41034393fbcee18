"""Counting on Spark: one pass to survey the log, and one that brings each reader's events together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from bigfair.core.spark import map_tables, scatter, usual_tasks
from bigfair.evaluate.experiment.events import EventLog, Piece
from bigfair.evaluate.experiment.survey import Survey
from bigfair.evaluate.experiment.tally import ROWS_AT_ONCE, Tally, TallyScope, tally_events

_TEXTS = pa.schema({"text": pa.string()})


@dataclass(frozen=True)
class SparkCounting:
    spark: SparkSession
    log: EventLog

    def survey(self) -> Survey:
        log, total = self.log, Survey()

        def read(pieces: Iterator[Piece]) -> Iterator[pa.Table]:
            survey = Survey()
            for _ in log.read(pieces, survey):
                pass
            yield pa.table([[survey.model_dump_json()]], _TEXTS)

        for row in scatter(self.spark, log.pieces(), read, _TEXTS).collect():
            total.add(Survey.model_validate_json(row["text"]))
        return total

    def tally(self, scope: TallyScope) -> Tally:
        log, total = self.log, Tally()

        def count(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            found = Tally()
            for events in _whole_readers(batches):
                found.add(tally_events(events, scope))
            yield pa.table([[found.model_dump_json()]], _TEXTS)

        events = scatter(
            self.spark, log.pieces(), lambda some: log.read(some, Survey()), log.schema
        )
        by_reader = events.repartition(usual_tasks(self.spark), "user").sortWithinPartitions("user")
        for row in map_tables(by_reader, count, _TEXTS).collect():
            total.add(Tally.model_validate_json(row["text"]))
        return total


def _whole_readers(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """The same sorted rows, cut only between readers."""
    held: list[pa.Table] = []
    for batch in batches:
        users = batch["user"].to_numpy()
        last_begins = int(np.searchsorted(users, users[-1]))
        if last_begins and sum(map(len, held)) + len(batch) >= ROWS_AT_ONCE:
            yield pa.concat_tables([*held, batch.slice(0, last_begins)])
            held = [batch.slice(last_begins)]
        else:
            held.append(batch)
    if held:
        yield pa.concat_tables(held)
