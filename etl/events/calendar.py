"""Which UTC days are read, which can still change, and which split each belongs to."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.options import listed
from bigfair.etl.health import VOLUME, days_of, end_without_strays, findings_in, sound_alarm
from bigfair.etl.ledger import Ledger
from bigfair.etl.options import EventsOptions
from bigfair.events.times import day_number
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, NO_SPLIT, SPLITS, Ingestion, Manifest, Part, day_text

STRAYS = "rows dated long after the rest, left for a later run"

_REMEDY = "If it is sound, give --accept-day DAY, or accept_day in a night's [etl]."
_NEVER = 10**9
_MOST_TEST_DAYS, _DAYS_FOR_A_TEST_DAY = 7, 5


class Calendar:
    """Days are counted from 1970. `until` is the first day that is left out."""

    def __init__(self, options: EventsOptions, earlier: Manifest | None = None) -> None:
        named, stored = listed(options.accept_day), earlier.settings if earlier else {}
        self._accepted = [day_number(day, "--accept-day") for day in named if day.lower() != "all"]
        self._accepts_all = len(self._accepted) < len(named)
        since, until = day_number(options.since, "--since"), day_number(options.until, "--until")
        self.since, self.until = since or 0, _NEVER if until is None else until
        self.today = (datetime.now(UTC).date() - EPOCH).days
        self.late_days, self._is_strict = options.late_days, options.check
        given = {"test_days": options.test_days, "valid_days": options.valid_days}
        # A size of None fits the log.
        self.split_sizes = {name: stored.get(name) if n is None else n for name, n in given.items()}
        self.settings = {"since": None if since is None else day_text(since), **self.split_sizes}

    def refuse_going_back(self, dataset: Location, end: int) -> None:
        if self.until < end:
            raise InputError(
                f"{dataset} already holds events of {day_text(end - 1)}, which --until "
                f"{day_text(self.until)} leaves out.\nGive a later --until, or choose another --out."
            )

    def end(self, ingestion: Ingestion) -> int:
        """The day after the last event that is no stray. A night with no log moves no split."""
        volumes = _rows_by_day(ingestion)
        wanted = {day: rows for day, rows in volumes.items() if self.since <= day < self.until}
        end = max(ingestion.end, end_without_strays(wanted, ingestion.end, self.today))
        if self.until <= self.today and self.until - 1 in wanted:
            end = self.until  # The user has named that day as the last.
        if end <= self.since:
            raise InputError(
                f"no event lies between --since and --until. The log runs from "
                f"{day_text(min(volumes))} to {day_text(max(volumes))}."
            )
        return end

    def due(self, end: int) -> int:
        """The day after the last one that should be whole by now."""
        if end > self.today + 1:  # A simulated log may lie in the future.
            return end
        return min(end if self.until == _NEVER else self.until, self.today)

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
        faults = [] if self._accepts_all else findings_in(parts, ingestion)
        faults = [each for each in faults if each.day not in self._accepted]
        # An odd volume spoils no label, so only a job that nobody watches leaves such a day out.
        failed = {each.day for each in faults if self._is_strict or each.check != VOLUME}
        # An earlier day than the last must stop no job.
        stops = self._is_strict and max(failed, default=0) >= (ingestion.due or ingestion.end) - 1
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
        test, valid = self.split_sizes.values()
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

    def count_rows(self, ledger: Ledger, ingestion: Ingestion) -> None:
        """Enter in the ledger what all runs so far have left out or found odd."""
        for account in (*(f.account for f in ingestion.sources.values()), *ingestion.days.values()):
            ledger.add(account)
        for day, rows in _rows_by_day(ingestion).items():
            if day < self.since:
                ledger.noted["rows before --since, which feed histories only"] += rows
            elif day >= self.until:
                ledger.noted["rows from --until on, left for a later run"] += rows
            elif day >= ingestion.end:
                ledger.noted[STRAYS] += rows
        if strays := ledger.noted[STRAYS]:
            warn(
                f"{strays:,} rows are dated long after the rest, which end on "
                f"{day_text(ingestion.end - 1)}. They move no split."
            )
        ledger.noted["rows that came after their day was settled, left out"] = ingestion.late_rows


def _rows_by_day(ingestion: Ingestion) -> Counter[int]:
    total = Counter[int]()
    for source in ingestion.sources.values():
        total.update(source.rows_by_day)
    return total
