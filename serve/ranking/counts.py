"""Which counts a request gets. The library, the command and the service all ask here."""

import numpy as np
from safetensors.numpy import load

from bigfair.serve.ranking.given_counts import count_table, counts_in
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.table import NO_COUNTS, CountTable
from bigfair.signals.live.tallies import Tallies
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE, MINUTES_PER_DAY, Totals
from bigfair.store.manifest import EPOCH
from bigfair.store.model import COUNTER_FILE, POPULARITY_FILE, ModelFolder

STALE_HOURS = 6


class CountKeeper:
    def __init__(self, folder: ModelFolder) -> None:
        record = folder.record
        self._midnight_counts, exported = _read_exported(folder)
        day = record.popularity_day
        # Without a ranker, a model that has been told nothing ranks by the table in its folder.
        keeps_to_midnight = not record.has_ranker
        self._midnight = (day - EPOCH).days * MINUTES_PER_DAY if day and keeps_to_midnight else None
        self.counter = PopularityCounter(
            exported, record.popularity_delay_seconds, Observations(), record.view_weights
        )
        self.given: CountTable | None = None  # by a caller who keeps the counts

    def go_on_from(self, observations: Observations) -> None:
        old = self.counter
        self.counter = PopularityCounter(old.exported, old.delay, observations, old.view_weights)

    def at(self, now: int, is_named: bool) -> tuple[CountTable, int | None]:
        """Also the moment that they are of, if that is not now. A time that is named holds as it is.

        Where the events have stopped, the last counts say more than ones that have faded to nothing.
        """
        counter, minute = self.counter, now // MICROSECONDS_PER_MINUTE
        if self.given:
            return self.given, None
        if is_named:
            return counter.counts_at(minute), None
        if self._midnight is not None and not counter.observed.tallies.open_days:
            return self._midnight_counts, self._midnight * MICROSECONDS_PER_MINUTE
        newest = counter.newest_report_before(minute)
        if newest is None or minute - newest <= 60 * STALE_HOURS:
            return counter.counts_at(minute), None
        return counter.counts_at(newest + 1), (newest + 1) * MICROSECONDS_PER_MINUTE


def _read_exported(folder: ModelFolder) -> tuple[CountTable, Tallies]:
    """The counts at its midnight, and those that a counter goes on from."""
    if not folder.record.popularity_day:
        return NO_COUNTS, Tallies()
    table = count_table(counts_in(folder.read(POPULARITY_FILE)))
    if COUNTER_FILE in folder.record.digests:
        return table, Tallies.from_arrays(load(folder.file(COUNTER_FILE).read()))
    # The first release kept only that midnight's sums, which then stand for the day before it.
    totals = Totals(table.keys, (-60 * table.age_hours).round().astype(np.int64), table.sums)
    day_before = (folder.record.popularity_day - EPOCH).days - 1
    return table, Tallies(closed_days={day_before: totals.days_later(-1)})
