"""Views and clicks as they are reported, and what became of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bigfair.signals.facts import OWN_LIST_MARK

# What may become of an event. JOINED is a click that was sent separately from its view. The last
# two are TAKEN and JOINED for one that is too late for the counts. TOO_OLD has an unset clock.
TAKEN, JOINED, REPEATED, TOO_OLD, IN_THE_FUTURE, TAKEN_LATE, JOINED_LATE = range(7)
LATE = {TAKEN: TAKEN_LATE, JOINED: JOINED_LATE}
LEFT_OUT = {
    "repeated": [REPEATED],
    "too_old": [TOO_OLD, *LATE.values()],
    "in_the_future": [IN_THE_FUTURE],
}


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
