"""The counts of one moment, and what they and a reader's own day tell of some candidates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bigfair.core.ragged import HISTORY_LIMIT, Array
from bigfair.signals.columns import mix_inputs
from bigfair.signals.definitions import MIX_DETAILS, MIX_SIGNALS, count
from bigfair.signals.facts import (
    PAGE,
    VISIT_MICROSECONDS,
    CountFeatures,
    Counts,
    OwnCounts,
    on_this_kind_of_page,
)
from bigfair.signals.live.tallies import mask_of
from bigfair.signals.totals import (
    CLICK,
    HALF_LIVES,
    IN_OUR_LISTS,
    KINDS,
    MICROSECONDS_PER_MINUTE,
    ON_ARTICLE_PAGES,
    UNLABELLED_VIEW,
    VIEW,
    audience_of,
)

_DIGITS_THAT_SUMS_SHARE = 6  # when they add the same events in another order


def masks_of(context: Iterable[tuple[str, str]]) -> dict[str, int]:
    return {segment: mask_of(audience_of(segment, value)) for segment, value in context}


@dataclass(frozen=True)
class ReaderVisit:
    """What one reader has done today, with a row for each article that they have met."""

    keys: Array  # sorted
    figures: Array  # [articles, the fields of `OwnCounts`]
    recent_clicks: Array  # their keys, oldest first
    is_known: bool = True

    @classmethod
    def of(cls, cells: Array, times: Array, now: int, delay: int) -> "ReaderVisit":
        earlier = np.flatnonzero(times < now)
        cells, times = cells[earlier], times[earlier]
        in_order = np.lexsort((times, cells))
        clicks = np.flatnonzero((cells % len(KINDS) == CLICK) & (times >= now - VISIT_MICROSECONDS))
        recent = cells[clicks[times[clicks].argsort(kind="stable")]][-HISTORY_LIMIT:] // len(KINDS)
        cells, times = cells[in_order], times[in_order]
        is_reported = times < now - now % MICROSECONDS_PER_MINUTE - delay * 10**6
        keys = cells[np.diff(cells // len(KINDS), prepend=-1) > 0] // len(KINDS)
        bounds = keys[:, None] * len(KINDS) + [VIEW, CLICK, VIEW + 1, CLICK + 1]
        at_once, reported = cells.searchsorted(bounds), cells[is_reported].searchsorted(bounds)
        figures = np.empty((len(keys), 5))
        figures[:, :2], figures[:, 3:] = (each[:, 2:] - each[:, :2] for each in (at_once, reported))
        figures[:, 2] = np.where(figures[:, 0], (now - times[at_once[:, 2] - 1]) / 10**6, np.inf)
        return cls(keys, figures, recent)

    def without(self, keys: Array) -> "ReaderVisit":
        """As if the reader had not met these articles."""
        if not len(keys):
            return self
        kept = np.isin(self.keys, keys, invert=True)
        return replace(self, keys=self.keys[kept], figures=self.figures[kept])

    def figures_of(self, keys: Array) -> Array:
        """[keys, the fields of `OwnCounts`]"""
        unmet = [0, 0, np.inf, 0, 0] if self.is_known else [np.nan, np.nan, np.nan, 0, 0]
        [figures] = _look_up(keys, self.keys, self.figures, missing=unmet)
        return figures


NO_VISIT = ReaderVisit(
    np.zeros(0, np.int64), np.zeros((0, 5)), np.zeros(0, np.int64), is_known=False
)


@dataclass(frozen=True, eq=False)
class CountTable:
    keys: Array  # sorted
    sums: Array  # [keys, kinds, half-lives]
    age_hours: Array
    shares: Array | None = None  # of all events that `sums` hold, if that is not all

    def elsewhere(self) -> "CountTable":
        """Without the views and clicks of our own lists."""
        [ours] = _look_up(self.keys ^ mask_of(IN_OUR_LISTS), self.keys, self.sums)
        if not ours.any():
            return self
        shares = (1 - ours / self.sums.clip(1e-300)).round(_DIGITS_THAT_SUMS_SHARE).clip(0)
        kept = (self.sums * shares).any((1, 2))
        sums, ages = (self.sums * shares)[kept], self.age_hours[kept]
        return CountTable(self.keys[kept], sums, ages, shares[kept])

    def past(self, keys: Array, own: Array) -> CountFeatures:
        """`own` has each candidate's `ReaderVisit.figures_of`."""
        sums, age_hours = _look_up(keys, self.keys, self.sums, self.age_hours)
        return CountFeatures(sums, age_hours, OwnCounts(*own.T))

    def with_audiences(
        self, past: CountFeatures, keys: Array, masks: Mapping[str, Array], is_on_article: Array
    ) -> CountFeatures:
        """`masks` has each candidate's for each segment, and is 0 where the value is not known."""
        within = {}
        for context, mask in {PAGE: np.int64(mask_of(ON_ARTICLE_PAGES)), **masks}.items():
            [sums] = _look_up(keys ^ mask, self.keys, self.sums)
            if self.shares is not None:  # Our lists are not counted apart within an audience.
                sums *= _look_up(keys, self.keys, self.shares)[0]
            if context == PAGE:
                sums = on_this_kind_of_page(past.sums, sums, is_on_article)
            sums[mask == 0] = np.nan
            within[context] = Counts(sums)
        return replace(past, within=within)

    def mix_inputs(self, past: CountFeatures) -> Array:
        signals = np.array(list(count([*MIX_SIGNALS, *MIX_DETAILS], past).values())).T
        basic, details = signals[:, : len(MIX_SIGNALS)], signals[:, len(MIX_SIGNALS) :]
        return mix_inputs(basic, details)

    def views(self, keys: Array) -> Array:
        """Faded by the usual half-life."""
        [sums] = _look_up(keys, self.keys, self.sums[:, :, 0])
        views: Array = sums[:, VIEW] + sums[:, UNLABELLED_VIEW]
        return views

    def hours_since_first_view(self, keys: Array) -> Array:
        """Infinite for an article that nobody has seen."""
        [hours] = _look_up(keys, self.keys, self.age_hours, missing=np.inf)
        return hours


NO_COUNTS = CountTable(
    np.zeros(0, np.int64), np.zeros((0, len(KINDS), len(HALF_LIVES))), np.zeros(0)
)


def _look_up(
    wanted: Array, keys: Array, *columns: Array, missing: float | list[float] = 0
) -> list[Array]:
    if not len(keys):
        return [np.full((len(wanted), *each.shape[1:]), missing, float) for each in columns]
    rows = keys[:-1].searchsorted(wanted)  # Without the last key, no row lies beyond the end.
    absent = keys[rows] != wanted
    found = [column[rows] for column in columns]
    for each in found:
        each[absent] = missing
    return found
