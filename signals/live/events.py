"""Views and clicks as they are reported, and what became of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

# What may become of an event. JOINED is a click that was sent separately from its view.
TAKEN, JOINED, REPEATED, TOO_OLD, IN_THE_FUTURE = range(5)
LEFT_OUT = {REPEATED: "repeated", TOO_OLD: "too_old", IN_THE_FUTURE: "in_the_future"}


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


@dataclass
class Receipt:
    """How many events were counted, and how many were left out for each reason."""

    taken: int
    left_out: dict[str, int]
    outcomes: bytes = field(repr=False, compare=False)  # each event's

    @classmethod
    def of(cls, outcomes: bytes) -> "Receipt":
        left_out = {reason: outcomes.count(outcome) for outcome, reason in LEFT_OUT.items()}
        return cls(len(outcomes) - sum(left_out.values()), left_out, outcomes)
