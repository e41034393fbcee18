"""Views and clicks as they are reported, what became of them, and their sums by hour."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bigfair.core.ragged import Array
from bigfair.signals.facts import OWN_LIST_MARK
from bigfair.signals.totals import MICROSECONDS_PER_HOUR

# What may become of an event. JOINED is a click that was sent separately from its view. The last
# two are TAKEN and JOINED for one that is too late for the counts. TOO_OLD has an unset clock.
TAKEN, JOINED, REPEATED, TOO_OLD, IN_THE_FUTURE, TAKEN_LATE, JOINED_LATE = range(7)
LATE = {TAKEN: TAKEN_LATE, JOINED: JOINED_LATE}
LEFT_OUT = {
    "repeated": [REPEATED],
    "too_old": [TOO_OLD, *LATE.values()],
    "in_the_future": [IN_THE_FUTURE],
}

BUCKETS = {True: "cold", False: "heavy", None: "unknown"}  # by an event's `is_cold`
EARLIER_DAYS = 7

_PLACES = {is_cold: place for place, is_cold in enumerate(BUCKETS)}
_HOURS_KEPT = 24 * (1 + EARLIER_DAYS) + 2  # A clock may be an hour ahead.
_EVER = -1  # in the place of an hour


def is_own_list(impression_id: str) -> bool:
    return impression_id.startswith(OWN_LIST_MARK)


class Event(NamedTuple):
    """One view of one article."""

    news_id: str
    microseconds: int
    clicked: bool
    user_id: str | None = None
    impression_id: str | None = None
    page: str | None = None  # the article that was being read
    context: tuple[tuple[str, str], ...] = ()  # segments and their values
    position: int | None = None  # in its list, where 1 is first
    # Whoever takes it in adds these, so that replicas with different models learn the same.
    is_ours: bool = False  # whether bigfair chose the list
    category: int | None = None  # its `category_key`; None for an id that has no article
    published: int | None = None  # in microseconds
    is_cold: bool | None = None  # whether its reader was, if a service can tell


@dataclass
class Receipt:
    """How many events were counted, and how many were left out for each reason."""

    taken: int
    left_out: dict[str, int]
    outcomes: bytes = field(repr=False, compare=False)  # each event's

    @classmethod
    def of(cls, outcomes: bytes) -> "Receipt":
        left_out = {reason: sum(map(outcomes.count, its)) for reason, its in LEFT_OUT.items()}
        return cls(len(outcomes) - sum(left_out.values()), left_out, outcomes)


class HourlyCounts:
    """Counts are [buckets, 2]: the views, and the clicks. Hours count from 1970."""

    def __init__(self) -> None:
        self._counts: dict[int, list[list[int]]] = {}

    def add(self, event: Event, is_view: bool, is_click: bool) -> None:
        for hour in (_EVER, event.microseconds // MICROSECONDS_PER_HOUR):
            if hour not in self._counts:
                self._counts[hour] = [[0, 0] for _ in BUCKETS]
            own = self._counts[hour][_PLACES[event.is_cold]]
            own[:] = own[0] + is_view, own[1] + is_click
        if len(self._counts) > 1 + _HOURS_KEPT:
            del self._counts[min(self._counts.keys() - {_EVER})]

    def at(self, hour: int = _EVER) -> Array:
        return np.array(self._counts.get(hour, [[0, 0]] * len(BUCKETS)))

    def to_arrays(self) -> dict[str, Array]:
        counts = np.array(list(self._counts.values()), np.int64)
        return {"hourly/hours": np.fromiter(self._counts, np.int64), "hourly/counts": counts}

    def load(self, arrays: Mapping[str, Array]) -> None:
        hours = arrays["hourly/hours"].tolist()
        counts = arrays["hourly/counts"].tolist()
        self._counts = dict(zip(hours, counts, strict=True))
