"""Which counts a request gets: the export's, the live ones, or those that a caller supplies."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load

from bigfair.core.errors import InputError
from bigfair.core.hashing import keys_of
from bigfair.inputs.numbers import numbers_of
from bigfair.inputs.roles import ColumnNames, Roles
from bigfair.inputs.tables import read_table_rows
from bigfair.inputs.values import ids_of
from bigfair.serve.ranking.arguments import as_ids
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.table import NO_COUNTS, CountTable, ReaderVisit
from bigfair.signals.live.tallies import Tallies
from bigfair.signals.totals import (
    CLICK,
    HALF_LIFE_HOURS,
    HALF_LIVES,
    KINDS,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    SHORT_HALF_LIVES,
    VIEW,
    Totals,
)
from bigfair.store.location import Place
from bigfair.store.manifest import EPOCH
from bigfair.store.model import COUNTER_FILE, POPULARITY_FILE, ModelFolder

STALE_HOURS = 6
COUNT_ROLES = ("news_id", "clicks", "views", "age_hours")
DETAIL_ROLES = tuple(f"{kind}_{name}" for name in SHORT_HALF_LIVES for kind in ("clicks", "views"))

# Clicks and views, then perhaps the age in hours, and then perhaps the figures of DETAIL_ROLES.
CountsById = Mapping[str, Sequence[float]]
Today = Mapping[str, Sequence[float]]  # one reader's own views and clicks

_FORMS = f"(clicks, views), or those and age_hours, or those three and {', '.join(DETAIL_ROLES)}"


class CountSource:
    def __init__(self, folder: ModelFolder) -> None:
        record = folder.record
        self._midnight_counts, exported = _read_exported(folder)
        day = record.popularity_day
        # Until it observes an event, a model without a ranker uses the table in its folder.
        keeps_to_midnight = not record.has_ranker
        self._midnight = (day - EPOCH).days * MINUTES_PER_DAY if day and keeps_to_midnight else None
        self.counter = PopularityCounter(
            exported, record.popularity_delay_seconds, Observations(), record.view_weights
        )
        self.supplied: CountTable | None = None  # by `set_popularity`

    def use_observations(self, observations: Observations) -> None:
        old = self.counter
        self.counter = PopularityCounter(old.exported, old.delay, observations, old.view_weights)

    def at(self, now: int, is_explicit: bool) -> tuple[CountTable, int | None]:
        """The counts, and their time if that is not `now`. A caller's explicit time is always used.

        Otherwise, once events have stopped, the last counts are kept instead of fading to nothing.
        """
        counter, minute = self.counter, now // MICROSECONDS_PER_MINUTE
        if self.supplied:
            return self.supplied, None
        if is_explicit:
            return counter.counts_at(minute), None
        if self._midnight is not None and not counter.observed.tallies.open_days:
            return self._midnight_counts, self._midnight * MICROSECONDS_PER_MINUTE
        newest = counter.newest_report_before(minute)
        if newest is None or minute - newest <= 60 * STALE_HOURS:
            return counter.counts_at(minute), None
        return counter.counts_at(newest + 1), (newest + 1) * MICROSECONDS_PER_MINUTE


def _read_exported(folder: ModelFolder) -> tuple[CountTable, Tallies]:
    """The export's counts at its last midnight, and the tallies that a live counter starts with."""
    if not folder.record.popularity_day:
        return NO_COUNTS, Tallies()
    table = count_table(counts_in(folder.read(POPULARITY_FILE)))
    if COUNTER_FILE in folder.record.digests:
        return table, Tallies.from_arrays(load(folder.file(COUNTER_FILE).read()))
    # Older exports have only that midnight's sums, which then stand for the day before it.
    totals = Totals(table.keys, (-60 * table.age_hours).round().astype(np.int64), table.sums)
    day_before = (folder.record.popularity_day - EPOCH).days - 1
    return table, Tallies(closed_days={day_before: totals.days_later(-1)})


def count_table(counts: CountsById) -> CountTable:
    if not isinstance(counts, Mapping):
        raise InputError("counts take each id's (clicks, views), as in {'N1': (2, 40)}.")
    rows = [_checked("the popularity", *each, (2, 3, 7), _FORMS) for each in counts.items()]
    detailed = [len(row) == 7 for row in rows]
    if any(detailed) and not all(detailed):
        raise InputError("some counts have the short half-lives, and some not. Give all alike.")
    filler = [HALF_LIFE_HOURS, *[0] * len(DETAIL_ROLES)]
    figures = np.array([[*row, *filler[len(row) - 2 :]] for row in rows]).reshape(-1, 7)
    keys, order = np.unique(keys_of(as_ids(counts)), return_index=True)
    sums = np.zeros((len(rows), len(KINDS), len(HALF_LIVES)))
    sums[:, CLICK], sums[:, VIEW] = figures[:, [0, 3, 5]], figures[:, [1, 4, 6]]
    return CountTable(keys, sums[order], figures[order, 2], any(detailed), has_audiences=False)


def visit_in(today: Today) -> ReaderVisit:
    if not isinstance(today, Mapping):
        raise InputError("today takes each id's (views, clicks), as in {'N1': (2, 0)}.")
    rows = [_checked("today's record", *each, (2,), "(views, clicks)") for each in today.items()]
    keys, order = np.unique(keys_of(as_ids(today)), return_index=True)
    counts = np.reshape(rows, (-1, 2))[order]
    seconds_since_view = np.where(counts[:, 0], np.nan, np.inf)
    return ReaderVisit(keys, np.column_stack([counts, seconds_since_view, counts]), keys[:0])


def _checked(
    what: str, news_id: str, figures: Sequence[float], lengths: Sequence[int], forms: str
) -> list[float]:
    try:
        numbers = [float(figure) for figure in figures]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in lengths or not all(0 <= number < math.inf for number in numbers):
        raise InputError(
            f"{what} of {news_id} is {figures!r:.60}. Give {forms}, none of them negative."
        )
    return numbers


def counts_in(table: pa.Table) -> CountsById:
    roles = [role for role in (*COUNT_ROLES, *DETAIL_ROLES) if role in table.column_names]
    ids, *figures = (table[role].to_pylist() for role in roles)
    return dict(zip(ids, zip(*figures, strict=True), strict=True))


def count_roles(names: ColumnNames) -> Roles:
    optional = (*COUNT_ROLES[3:], *DETAIL_ROLES)
    return Roles(COUNT_ROLES[:3], optional, names, numeric=(*COUNT_ROLES[1:], *DETAIL_ROLES))


def read_counts(place: Place, names: ColumnNames) -> CountsById:
    counts: dict[str, Sequence[float]] = {}
    for rows in read_table_rows(place, count_roles(names)):
        columns = {"news_id": ids_of(rows, "news_id")}
        rows = rows.reject(columns["news_id"].is_null(), "no news id")
        details = [role for role in DETAIL_ROLES if role in rows.table.column_names]
        if 0 < len(details) < len(DETAIL_ROLES):
            raise InputError(
                f"{rows.file} has only some of {', '.join(DETAIL_ROLES)}. Give all or none."
            )
        for role in (*COUNT_ROLES[1:], *details):
            numbers = numbers_of(rows, role)
            if role not in rows.table.column_names:
                numbers = numbers.fill_null(HALF_LIFE_HOURS)
            sound = pc.and_(pc.is_finite(numbers), pc.greater_equal(numbers, 0))
            cause = f"{role} is not 0 or more, written as plainly as 1234.5"
            rows = rows.reject(pc.invert(sound.fill_null(False)), cause)
            columns[role] = numbers
        repeats = []
        for news_id, *figures in zip(*(c.to_pylist() for c in columns.values()), strict=True):
            repeats.append(counts.setdefault(news_id, figures) != figures)
        rows.reject(pa.array(repeats, pa.bool_()), "other counts for an id that has some").insist()
    return counts
