"""What keeps a faulty tracker from filling the memory or the counts, or changing an article's age."""

import itertools
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bigfair.core.hashing import key_of
from bigfair.core.ragged import Array
from bigfair.signals.live.events import Event
from bigfair.signals.live.tallies import OPEN_DAYS, mask_of, masks_of
from bigfair.signals.totals import (
    EVERYONE,
    IN_OUR_LISTS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    MOST_SEGMENTS,
    MOST_VALUES,
    ON_ARTICLE_PAGES,
    logged_out_clicks_allowed,
)

MOST_BYTES = 64 * 2**20
MOST_REPORTS_OF_ONE = 4_096  # More are a bot's, or come from an impression id that never changes.
MOST_FIRST_VIEWS = 200_000

_REPORT = struct.Struct("<qq")  # a cell and a time
_BYTES_OF_AN_ENTRY = 180  # what Python spends on a key, its links and an empty value

# For the bound on logged-out readers' clicks.
_HOURS_KEPT, _MOST_ARTICLES_AN_HOUR = 48, 5_000
_SHARE_OF_EARLIER_SKIPS, _SHARE_OF_OTHER_CLICKS = 1 / 20, 1 / 4
_ALL = -1  # in the place of an article's key


class RecentReports:
    """When it is full, the keys that have been quiet the longest are forgotten."""

    def __init__(self, name: str, share: float = 1, most_of_one: int = MOST_REPORTS_OF_ONE) -> None:
        """It is stored under `name`. `share` is of the usual amount of memory."""
        self._name, self._most_bytes, self._most_of_one = name, share * MOST_BYTES, most_of_one
        self._packed: OrderedDict[int, bytes] = OrderedDict()
        self._bytes = 0

    def of(self, key: int) -> Array:
        """[reports, 2]: each one's cell and time, in the order of their arrival."""
        return np.frombuffer(self._packed.get(key, b""), "<i8").reshape(-1, 2)

    def add(self, key: int, reports: Iterable[tuple[int, int]]) -> None:
        self._append(key, b"".join(itertools.starmap(_REPORT.pack, reports)))

    def keys(self) -> Array:
        return np.fromiter(self._packed, np.int64)

    def pop(self, key: int) -> Array:
        reports = self.of(key)
        if self._packed.pop(key, None):
            self._bytes -= _BYTES_OF_AN_ENTRY + reports.nbytes
        return reports

    def move(self, key: int, to: int) -> None:
        if len(reports := self.pop(key)):
            self._append(to, reports.tobytes())

    def _append(self, key: int, packed: bytes) -> None:
        # Requests read without a lock, so a key must never be away for a moment.
        before = self._packed.get(key, b"")
        self._packed[key] = after = (before + packed)[-self._most_of_one * _REPORT.size :]
        self._packed.move_to_end(key)
        self._bytes += len(after) - len(before) + (0 if before else _BYTES_OF_AN_ENTRY)
        while self._bytes > self._most_bytes:
            _, forgotten = self._packed.popitem(last=False)
            self._bytes -= _BYTES_OF_AN_ENTRY + len(forgotten)

    def to_arrays(self) -> dict[str, Array]:
        keys, packed = [], []
        # One call that walked them all would hold the interpreter, and so every request, meanwhile.
        for key, reports in self._packed.items():
            keys.append(key)
            packed.append(reports)
        return {
            f"{self._name}/keys": np.array(keys, np.int64),
            f"{self._name}/ends": np.fromiter(map(len, packed), np.int64).cumsum(),
            f"{self._name}/reports": np.frombuffer(b"".join(packed), np.uint8),
        }

    def load(self, arrays: Mapping[str, Array]) -> None:
        keys, ends = (arrays[f"{self._name}/{each}"].tolist() for each in ("keys", "ends"))
        packed = arrays[f"{self._name}/reports"].tobytes()
        for key, (start, end) in zip(keys, itertools.pairwise([0, *ends]), strict=True):
            self._append(key, packed[start:end])


class Audiences:
    """The values of segments that each day counts apart. A visit's id would make endless ones."""

    def __init__(self) -> None:
        self._masks: dict[int, dict[int, set[int]]] = {}  # by day, and by the segment's key

    def masks_for(self, event: Event) -> list[int]:
        masks, day = [mask_of(EVERYONE)], event.microseconds // MICROSECONDS_PER_DAY
        if event.is_ours:
            masks.append(mask_of(IN_OUR_LISTS))
        if event.page is not None:
            masks.append(mask_of(ON_ARTICLE_PAGES))
        masks += [mask for key, mask in _keyed(event.context) if self._admit(day, key, mask)]
        return masks

    def _admit(self, day: int, segment: int, mask: int) -> bool:
        segments = self._masks.setdefault(day, {})
        if len(self._masks) > OPEN_DAYS:
            del self._masks[min(self._masks)]
        if segment not in segments and len(segments) >= 2 * MOST_SEGMENTS:
            return False
        if len(masks := segments.setdefault(segment, set())) < MOST_VALUES:
            masks.add(mask)
        return mask in masks

    def to_arrays(self) -> dict[str, Array]:
        rows = [
            (day, segment, mask)
            for day, segments in self._masks.items()
            for segment, masks in segments.items()
            for mask in masks
        ]
        return {"audiences": np.array(rows, np.int64).reshape(-1, 3)}

    def load(self, arrays: Mapping[str, Array]) -> None:
        for day, segment, mask in arrays["audiences"].tolist():
            self._admit(day, segment, mask)


@lru_cache(2**12)
def _keyed(context: tuple[tuple[str, str], ...]) -> list[tuple[int, int]]:
    return [(key_of(segment), mask) for segment, mask in masks_of(context).items()]


class FirstViews:
    """When each article was first reported. Its age runs from its earliest view."""

    def __init__(self) -> None:
        self._minutes: dict[int, int] = {}

    def are_misdated(self, events: list[tuple[int, int]]) -> list[bool]:
        """For each key and minute, whether it is dated over a day before its article's first view.

        For a new article that is its first view in this batch, after any gap of more than a day.
        """
        minutes, in_batch = sorted(minute for _, minute in events), {}
        earlier_half = itertools.pairwise(minutes[: len(minutes) // 2 + 1])
        if gaps := [start for start, end in earlier_half if end - start > MINUTES_PER_DAY]:
            # Latest first, so that each key is left with its earliest minute.
            in_batch = {key: m for key, m in sorted(events, reverse=True) if m > gaps[-1]}
        known = self._minutes
        return [m < known.get(key, in_batch.get(key, m)) - MINUTES_PER_DAY for key, m in events]

    def note(self, key: int, microseconds: int) -> None:
        minute = microseconds // MICROSECONDS_PER_MINUTE
        self._minutes[key] = min(minute, self._minutes.get(key, minute))
        if len(self._minutes) > MOST_FIRST_VIEWS:
            self._minutes = dict(list(self._minutes.items())[MOST_FIRST_VIEWS // 2 :])

    def to_arrays(self) -> dict[str, Array]:
        columns = self._minutes.keys(), self._minutes.values()
        return {"first_views": np.stack([np.fromiter(each, np.int64) for each in columns])}

    def load(self, arrays: Mapping[str, Array]) -> None:
        self._minutes = dict(zip(*arrays["first_views"].tolist(), strict=True))


class Sighting(NamedTuple):
    key: int
    microseconds: int
    is_logged_out: bool
    is_click: bool
    had_its_view: bool = False  # for a click whose view came earlier, with the same impression id


class LoggedOutClicks:
    """The bound on the clicks of logged-out readers, who cannot be told apart.

    Real readers pass a story over more often than they click it. So a burst of clicks with no skips
    beside it is a robot's, or a faulty tracker's.
    """

    def __init__(self) -> None:
        # By hour, and then by article.
        self._skips: dict[int, Counter[int]] = defaultdict(Counter)
        self._clicks: dict[int, Counter[int]] = defaultdict(Counter)

    def admitted(self, batch: Sequence[Sighting]) -> list[bool]:
        """For each one, whether it counts."""
        spare = Counter[tuple[int, int]]()  # the batch's own skips, less its clicks
        for each in batch:
            if not each.is_click:
                hour = each.microseconds // MICROSECONDS_PER_HOUR
                _count(self._skips[hour], each.key if each.is_logged_out else None)
                spare[hour, each.key] += each.is_logged_out
        admitted = [not (e.is_logged_out and e.is_click) or self._admit(e, spare) for e in batch]
        for by_hour in (self._skips, self._clicks):
            for hour in sorted(by_hour)[:-_HOURS_KEPT]:
                del by_hour[hour]
        return admitted

    def _admit(self, click: Sighting, spare: Counter[tuple[int, int]]) -> bool:
        hour, key = click.microseconds // MICROSECONDS_PER_HOUR, click.key
        skips, clicks = self._skips[hour], self._clicks[hour]
        allowed = float(logged_out_clicks_allowed(skips[key]))
        if skips[_ALL] <= clicks[_ALL]:  # The site reports clicks alone.
            allowed += _SHARE_OF_OTHER_CLICKS * (clicks[_ALL] - clicks[key])
        elif not click.had_its_view and spare[hour, key] + _SHARE_OF_EARLIER_SKIPS * skips[key] < 0:
            return False
        if is_admitted := clicks[key] < allowed:
            spare[hour, key] -= 1
            _count(clicks, key)
        return is_admitted

    def to_arrays(self) -> dict[str, Array]:
        rows = [
            (kind, hour, *entry)
            for kind, by_hour in enumerate((self._skips, self._clicks))
            for hour, counts in by_hour.items()
            for entry in {_ALL: 0, **counts}.items()
        ]
        return {"logged_out": np.array(rows, np.int64).reshape(-1, 4)}

    def load(self, arrays: Mapping[str, Array]) -> None:
        for kind, hour, key, count in arrays["logged_out"].tolist():
            (self._skips, self._clicks)[kind][hour][key] = count


def _count(counts: Counter[int], key: int | None) -> None:
    counts[_ALL] += 1
    if key is not None and (key in counts or len(counts) <= _MOST_ARTICLES_AN_HOUR):
        counts[key] += 1
