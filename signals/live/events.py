"""Views and clicks as they are reported, and what became of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

LEFT_OUT = ("repeated", "too_old", "in_the_future")


class Event(NamedTuple):
    """One view of one article."""

    news_id: str
    microseconds: int
    clicked: bool
    user_id: str | None = None
    impression_id: str | None = None
    page: str | None = None  # the article that was being read
    context: tuple[tuple[str, str], ...] = ()  # segments and their values


@dataclass
class Receipt:
    """How many events were counted, and how many were left out for each reason."""

    taken: int = 0
    left_out: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LEFT_OUT, 0))
