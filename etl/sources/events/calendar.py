"""Which UTC days are read, which can still change, and which split each belongs to."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, timedelta

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.etl.writing.rejects import Ledger
from bigfair.inputs.times import day_number
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, Ingestion, Part


@dataclass(frozen=True)
class Calendar:
    """Days are counted from 1970. `until` is the first day that is left out."""

    since: int | None
    until: int | None
    test_days: int
    valid_days: int
    late_days: int

    @classmethod
    def of(
        cls, since: date | str | None, until: date | str | None, test: int, valid: int, late: int
    ) -> "Calendar":
        if min(test, valid, late - 1) < 0:
            raise InputError("--test-days and --valid-days start at 0, and --late-days at 1.")
        return cls(day_number(since, "--since"), day_number(until, "--until"), test, valid, late)

    def settings(self) -> dict[str, object]:
        since = None if self.since is None else _shown(self.since)
        return {"since": since, "test_days": self.test_days, "valid_days": self.valid_days}

    def refuse_going_back(self, dataset: Location, end: int) -> None:
        if self.until is not None and self.until < end:
            raise InputError(
                f"{dataset} already holds events of {_shown(end - 1)}, which --until "
                f"{_shown(self.until)} leaves out.\nGive a later --until, or choose another --out."
            )

    def end(self, rows_by_day: Counter[int], earlier_end: int) -> int:
        """The day after the last event. A night on which no log came moves no split."""
        due = [day + 1 for day in rows_by_day if self.until is None or day < self.until]
        if (end := max([earlier_end, *due])) <= (self.since or 0):
            raise InputError(
                f"no event lies between --since and --until. The log runs from "
                f"{_shown(min(rows_by_day))} to {_shown(max(rows_by_day))}."
            )
        return end

    def assign_splits(self, parts: list[Part], end: int) -> list[Part]:
        test = end - self.test_days
        valid = test - self.valid_days

        def split_of(day: int) -> str:
            return "test" if day >= test else "valid" if day >= valid else "train"

        parts = [part.model_copy(update={"split": split_of(part.day_number)}) for part in parts]
        if not any(part.samples for part in parts):
            raise InputError(
                "no impression has both a click and a non-click. Check the roles clicked and "
                "impression_id.\nA log of clicks only must come without a column for clicked."
            )
        if not any(part.split == "train" for part in parts):
            raise InputError(
                f"the impressions run from {parts[0].day} to {parts[-1].day}, which leaves no day "
                f"to train on.\nLower --test-days ({self.test_days}) or --valid-days "
                f"({self.valid_days})."
            )
        if self.valid_days and not any(part.split == "valid" for part in parts):
            warn(
                f"no impression falls in the validation days from {_shown(valid)}. If the log's "
                f"last day, {_shown(end - 1)}, is a stray, leave it out with --until."
            )
        return parts

    def account(self, ledger: Ledger, ingestion: Ingestion, rows_by_day: Counter[int]) -> None:
        """Enter the counts of all runs so far."""
        for source in ingestion.sources.values():
            ledger.add(source.account)
        for account in ingestion.days.values():
            ledger.add(account)
        for day, rows in rows_by_day.items():
            if day < (self.since or 0):
                ledger.noted["rows before --since, which feed histories only"] += rows
            elif day >= ingestion.end:
                ledger.noted["rows from --until on, left for a later run"] += rows
        ledger.noted["rows that came after their day was settled, left out"] = ingestion.late_rows


def _shown(day: int) -> str:
    return str(EPOCH + timedelta(day))
