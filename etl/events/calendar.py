"""Which UTC days are read, which can still change, and which split each belongs to."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.options import listed
from bigfair.etl.health import VOLUME, days_of, end_without_strays, findings_in, sound_alarm
from bigfair.etl.options import EventsOptions
from bigfair.etl.writing.rejects import Ledger
from bigfair.events.times import day_number
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, NO_SPLIT, SPLITS, Ingestion, Manifest, Part, day_text

STRAYS = "rows dated long after the rest, left for a later run"

_REMEDY = "If it is sound, give --accept-day DAY, or accept_day in a night's [etl]."
_MOST_TEST_DAYS, _DAYS_FOR_A_TEST_DAY = 7, 5


@dataclass(frozen=True)
class Calendar:
    """Days are counted from 1970. `until` is the first day that is left out."""

    since: int | None
    until: int | None
    test_days: int | None  # None fits the log
    valid_days: int | None
    late_days: int
    today: int
    accepted: Collection[int] | None  # the days that health checks do not keep out; None is all
    is_strict: bool  # with --check

    @classmethod
    def of(cls, options: EventsOptions, earlier: Manifest | None = None) -> "Calendar":
        stored, named = earlier.settings if earlier else {}, listed(options.accept_day)
        days = [day_number(day, "--accept-day") for day in named if day.lower() != "all"]
        test, valid = options.test_days, options.valid_days
        return cls(
            since=day_number(options.since, "--since"),
            until=day_number(options.until, "--until"),
            test_days=stored.get("test_days") if test is None else test,
            valid_days=stored.get("valid_days") if valid is None else valid,
            late_days=options.late_days,
            today=(datetime.now(UTC).date() - EPOCH).days,
            accepted=set(filter(None, days)) if len(days) == len(named) else None,
            is_strict=options.check,
        )

    @property
    def split_sizes(self) -> dict[str, object]:
        return {"test_days": self.test_days, "valid_days": self.valid_days}

    def settings(self) -> dict[str, object]:
        return {"since": None if self.since is None else day_text(self.since), **self.split_sizes}

    def refuse_going_back(self, dataset: Location, end: int) -> None:
        if self.until is not None and self.until < end:
            raise InputError(
                f"{dataset} already holds events of {day_text(end - 1)}, which --until "
                f"{day_text(self.until)} leaves out.\nGive a later --until, or choose another --out."
            )

    def end(self, rows_by_day: Counter[int], earlier_end: int) -> int:
        """The day after the last event that is no stray. A night with no log moves no split."""
        wanted = {
            day: rows
            for day, rows in rows_by_day.items()
            if day >= (self.since or 0) and not self._leaves_out(day)
        }
        end = max(earlier_end, end_without_strays(wanted, earlier_end, self.today))
        if self.until is not None and self.until <= self.today and self.until - 1 in wanted:
            end = self.until  # The user has named that day as the last.
        if end <= (self.since or 0):
            raise InputError(
                f"no event lies between --since and --until. The log runs from "
                f"{day_text(min(rows_by_day))} to {day_text(max(rows_by_day))}."
            )
        return end

    def due(self, end: int) -> int:
        """The day after the last one that should be whole by now."""
        is_in_the_future = end > self.today + 1  # as a simulated log may be
        return min(self.until or end, end if is_in_the_future else self.today)

    def _leaves_out(self, day: int) -> bool:
        return self.until is not None and day >= self.until

    def keeps_splits(self, stored: Manifest, before: Ingestion) -> bool:
        """Whether today's checks and sizes leave a dataset that has no new events as it is."""
        if before != stored.ingestion or not self.split_sizes.items() <= stored.settings.items():
            return False
        tonight = before.model_copy(update={"due": self.due(before.end)})
        return self.check_and_split(stored.parts, tonight, stored.parts) == stored.parts

    def check_and_split(
        self, parts: Sequence[Part], ingestion: Ingestion, earlier: Sequence[Part]
    ) -> list[Part]:
        if not any(part.samples for part in parts):
            raise InputError(
                "no impression has both a click and a non-click. Check the roles clicked and "
                "impression_id, and any --click-event.\n"
                "A log of clicks only must come without a column for clicked."
            )
        faults = []
        if self.accepted is not None:
            faults = [f for f in findings_in(parts, ingestion) if f.day not in self.accepted]
        # An odd volume spoils no label, so only a job that nobody watches leaves such a day out.
        failed = {each.day for each in faults if self.is_strict or each.check != VOLUME}
        # An earlier day than the last must stop no job.
        stops = self.is_strict and max(failed, default=0) >= (ingestion.due or ingestion.end) - 1
        sound_alarm(faults, stops, f"Nothing is published. Later jobs leave the day out. {_REMEDY}")
        if left_out := sorted(failed & {part.day_number for part in parts}):
            warn(
                f"days that fail a health check are in no split: {len(left_out):,}, the latest "
                f"{day_text(left_out[-1])}. {_REMEDY}"
            )
        return self.assign_splits(parts, failed, earlier)

    def assign_splits(
        self, parts: Sequence[Part], failed: Collection[int], earlier: Sequence[Part]
    ) -> list[Part]:
        """A day never returns to a later split, since a run may have learned from it."""
        sound = [part for part in parts if part.day_number not in failed]
        days = sorted({part.day_number for part in sound}, reverse=True)
        useful = len({part.day for part in sound if part.samples})
        test, valid = self.test_days, self.valid_days
        if test is None:
            sizes = [day.impressions for day in days_of(sound)]
            is_cut_short = useful > 3 and 2 * sizes[-1] < sizes[-2]  # as today is
            test = min(max(useful // _DAYS_FOR_A_TEST_DAY, 1 + is_cut_short), _MOST_TEST_DAYS)
        if valid is None:
            valid = int(useful > test + 1)
        if len(days) <= test + valid:
            raise InputError(
                f"there is no day to train on. Sound days in the log: {len(days)}, for testing: "
                f"{test}, for validation: {valid}.\n"
                "Wait for more days, or lower --test-days or --valid-days."
            )
        wanted = dict.fromkeys(days, "train") | dict.fromkeys(days[: test + valid], "valid")
        wanted |= dict.fromkeys(days[:test], "test")
        was = {part.day_number: part.split for part in earlier if part.split in SPLITS}
        splits = {day: min(wanted[day], was.get(day, "test"), key=SPLITS.index) for day in days}
        if splits != wanted:
            note("Some days were learned from already, so the splits grow only as new days come.")
        return [p.model_copy(update={"split": splits.get(p.day_number, NO_SPLIT)}) for p in parts]

    def count_rows(self, ledger: Ledger, ingestion: Ingestion, rows_by_day: Counter[int]) -> None:
        """Enter in the ledger what all runs so far have left out or found odd."""
        for source in ingestion.sources.values():
            ledger.add(source.account)
        for account in ingestion.days.values():
            ledger.add(account)
        for day, rows in rows_by_day.items():
            if day < (self.since or 0):
                ledger.noted["rows before --since, which feed histories only"] += rows
            elif self._leaves_out(day):
                ledger.noted["rows from --until on, left for a later run"] += rows
            elif day >= ingestion.end:
                ledger.noted[STRAYS] += rows
        if strays := ledger.noted[STRAYS]:
            warn(
                f"{strays:,} rows are dated long after the rest, which end on "
                f"{day_text(ingestion.end - 1)}. They move no split."
            )
        ledger.noted["rows that came after their day was settled, left out"] = ingestion.late_rows
