"""The counts that an export holds, and which moment's counts a request gets."""

import numpy as np
from safetensors.numpy import load

from bigfair.core.hashing import keys_of
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.tallies import Tallies
from bigfair.signals.totals import (
    CLICK,
    HALF_LIVES,
    KINDS,
    MINUTES_PER_DAY,
    SHORT_HALF_LIVES,
    VIEW,
    Totals,
)
from bigfair.store.manifest import EPOCH
from bigfair.store.model import COUNTER_FILE, POPULARITY_FILE, ModelFolder, ModelRecord

STALE_HOURS = 6


def exported_tallies(folder: ModelFolder) -> Tallies:
    if not (day := folder.record.popularity_day):
        return Tallies()
    if COUNTER_FILE in folder.record.digests:
        return Tallies.from_arrays(load(folder.file(COUNTER_FILE).read()))
    # The first exports have only that midnight's sums, which then stand for the day before it.
    table = folder.read(POPULARITY_FILE).to_pandas()
    keys, rows = np.unique(keys_of(table["news_id"].tolist()), return_index=True)
    sums = np.zeros((len(table), len(KINDS), len(HALF_LIVES)))
    for kind, name in ((CLICK, "clicks"), (VIEW, "views")):
        columns = [name, *(f"{name}_{half_life}" for half_life in SHORT_HALF_LIVES)]
        sums[:, kind] = table.reindex(columns=columns, fill_value=0)
    first_minute = (-60 * table["age_hours"].to_numpy()).round().astype(np.int64)
    totals = Totals(keys, first_minute[rows], sums[rows])
    return Tallies(closed_days={(day - EPOCH).days - 1: totals.days_later(-1)})


def stale_since(counter: PopularityCounter, record: ModelRecord, minute: int) -> int | None:
    """Once events have stopped, the minute whose counts are kept instead of fading to nothing."""
    newest, day = counter.newest_report_before(minute), record.popularity_day
    if day and record.counts_end_at_midnight and not counter.observed.tallies.open_days:
        newest = (day - EPOCH).days * MINUTES_PER_DAY - 1
    return None if newest is None or minute - newest <= 60 * STALE_HOURS else newest + 1
