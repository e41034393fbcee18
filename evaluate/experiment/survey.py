"""What reading an experiment's log shows besides its events: its arms, and an account of its rows."""

import unicodedata
from collections import Counter
from typing import Any

from pydantic import BaseModel

from bigfair.core.errors import InputError
from bigfair.inputs.rows import Rows, reasons_of
from bigfair.inputs.values import plain_value

MOST_ARMS = 1_000
SERVED_ARMS = ("control", "candidate")  # those of `bigfair serve`


class ArmRows(BaseModel):
    """The rows that name one arm of one experiment."""

    spellings: Counter[str] = Counter()
    shares: Counter[float] = Counter()
    seconds: int = 0  # the sum of their times


class Survey(BaseModel):
    """Counts of rows and arms. The surveys of a log's pieces can be added."""

    rows: int = 0
    rejected: Counter[str] = Counter()
    first_rejected: dict[str, Any] | None = None
    noted: Counter[str] = Counter()
    experiments: dict[str, dict[str, ArmRows]] = {}  # by id, "" for none, and by `arm_key`

    @classmethod
    def of(cls, rows: Rows, noted: Counter[str]) -> "Survey":
        rejected = rows.rejected()
        first = next(iter(rejected[:1].to_pylist()), None)
        return cls(rows=len(rows), rejected=reasons_of(rejected), first_rejected=first, noted=noted)

    def add(self, other: "Survey") -> None:
        self.rows += other.rows
        self.rejected += other.rejected
        self.noted += other.noted
        firsts = filter(None, [self.first_rejected, other.first_rejected])
        self.first_rejected = min(firsts, key=lambda row: (row["file"], row["line"]), default=None)
        for experiment, arms in other.experiments.items():
            for key, rows in arms.items():
                self.add_rows(experiment, key, rows)

    def add_rows(self, experiment: str, key: str, rows: ArmRows) -> None:
        arms = self.experiments.setdefault(experiment, {})
        known = arms.setdefault(key, ArmRows())
        known.spellings += rows.spellings
        known.shares += rows.shares
        known.seconds += rows.seconds
        if max(len(arms), len(self.experiments)) > MOST_ARMS:
            role = "arm" if len(arms) > MOST_ARMS else "experiment"
            raise InputError(
                f"the column {role} has more than the limit of {MOST_ARMS:,} distinct values.\n"
                f"Name the right one with --column {role}=NAME."
            )


def arm_key(name: str) -> str:
    """`New` and `new ` are one arm, as are `1` and `1.0`, and two ways to encode an accent."""
    text = unicodedata.normalize("NFKC", name).strip()
    return (plain_value(text) or text).casefold()
