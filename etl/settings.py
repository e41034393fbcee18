"""The options that every ETL job has."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bigfair.core.errors import InputError
from bigfair.core.keywords import require_within

if TYPE_CHECKING:
    from bigfair.core.position import PositionEffect

DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
MULTILINGUAL_TOKENIZER = "FacebookAI/xlm-roberta-base"
EVENT_ROLES = (
    "user_id",
    "news_id",
    "time",
    "impression_id",
    "clicked",
    "event",
    "page",
    "position",
    "shuffled",
    "title",
    "abstract",
    "category",
    "published",
)
USUAL_DELAY = "10m"
LONGEST_DELAY_DAYS = 7
ESTIMATE = "estimate"  # as a position effect, it takes back one that was given

_UNITS = {
    spelling: seconds
    for unit, seconds in {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400}.items()
    for spelling in (unit[0], unit[:3], unit, f"{unit}s")
}


@dataclass(frozen=True)
class EtlSettings:
    tokenizers: Sequence[str] = (DEFAULT_TOKENIZER,)
    cold_threshold: int = 5
    max_rejected: float = 0.01
    master: str | None = None
    popularity_delay: str | None = None  # None is the dataset's own, or else the usual one
    check: bool = False  # whether a failed health check stops the job
    segments: Sequence[str] = ()  # the log's columns to keep
    position_effect: str | None = None  # None is the dataset's own

    def __post_init__(self) -> None:
        require_within("cold_threshold", self.cold_threshold, 0, 10**9)
        require_within("max_rejected", self.max_rejected, 0, 1)

    def delay_seconds(self, so_far: int | None) -> int:
        if self.popularity_delay is None and so_far is not None:
            return so_far
        text = USUAL_DELAY if self.popularity_delay is None else self.popularity_delay
        return _seconds(text)

    def given_effect(self, so_far: "PositionEffect | None") -> "PositionEffect | None":
        from bigfair.core.position import PositionEffect

        if self.position_effect is None:
            return so_far if so_far and so_far.source == "given" else None
        text = str(self.position_effect)
        return None if text.strip().lower() == ESTIMATE else PositionEffect.parse(text)


def _seconds(text: str) -> int:
    terms = re.findall(r"(\d{1,9}(?:\.\d+)?)([a-z]+)", plain := text.lower().replace(" ", ""))
    units = [_UNITS.get(unit) for _, unit in terms]
    if plain != "0" and (not terms or None in units or "".join(map("".join, terms)) != plain):
        raise InputError(
            f"--popularity-delay is {text!r}. Give it with a unit: 30s, 10m, 2h or 1d."
        )
    seconds = math.ceil(sum(float(number) * _UNITS[unit] for number, unit in terms))
    if seconds > LONGEST_DELAY_DAYS * _UNITS["d"]:
        raise InputError(f"--popularity-delay is {text}, past the limit of {LONGEST_DELAY_DAYS}d.")
    return seconds


class EventDefaults:
    test_days = 7
    valid_days = 1
    late_days = 2
