"""What reading an experiment's log shows besides its events: its arms, and an account of its rows."""

import unicodedata
from collections import Counter

from pydantic import BaseModel

from bigfair.core.errors import InputError

MOST_ARMS = 1_000


class ArmRows(BaseModel):
    """The views that name one arm of one experiment."""

    spellings: Counter[str] = Counter()
    shares: set[float] = set()
    seconds: int = 0  # the sum of their times


class Survey(BaseModel):
    """Counts of rows and arms. The surveys of a log's pieces can be added."""

    rows: int = 0
    rejected: Counter[str] = Counter()
    first_rejected: tuple[str, int, str] | None = None  # file, line and content
    noted: Counter[str] = Counter()
    experiments: dict[str, dict[str, ArmRows]] = {}  # by id, "" for none, and by `arm_key`

    def add(self, other: "Survey") -> None:
        self.rows += other.rows
        self.rejected += other.rejected
        self.noted += other.noted
        firsts = filter(None, [self.first_rejected, other.first_rejected])
        self.first_rejected = min(firsts, default=None)
        for experiment, arms in other.experiments.items():
            for key, rows in arms.items():
                self.add_views(experiment, key, rows)

    def add_views(self, experiment: str, key: str, rows: ArmRows) -> None:
        arms = self.experiments.setdefault(experiment, {})
        known = arms.setdefault(key, ArmRows())
        known.spellings += rows.spellings
        known.shares |= rows.shares
        known.seconds += rows.seconds
        if max(len(arms), len(self.experiments)) > MOST_ARMS:
            role = "arm" if len(arms) > MOST_ARMS else "experiment"
            raise InputError(
                f"the column {role} has more than the limit of {MOST_ARMS:,} distinct values.\n"
                f"Name the right one with --column {role}=NAME."
            )

    def refuse_malformed(self, most: float) -> None:
        count = self.rejected.total()
        if self.first_rejected and count > most * self.rows:
            file, line, content = self.first_rejected
            reasons = "".join(f"  {rows:,} × {why}\n" for why, rows in self.rejected.most_common())
            raise InputError(
                f"{count:,} of {self.rows:,} rows ({count / self.rows:.1%}) are malformed, and "
                f"--max-rejected allows {most:.1%}.\n{reasons}"
                f"The first is in {file}, line {line}: {content[:120]!r}\n"
                "Mend these rows, or raise --max-rejected to leave them out."
            )


def arm_key(name: str) -> str:
    """`New` and `new ` are one arm, as are two ways to encode an accent."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
