"""Readers' latest clicks. They live in the store alone, and no worker keeps a copy."""

import bisect
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bigfair.core.hashing import key_of, reader_key
from bigfair.core.ragged import HISTORY_LIMIT, Array, starts_of_runs
from bigfair.serve.state import StateLog
from bigfair.serve.state.entries import is_erased
from bigfair.signals.live.events import Event
from bigfair.signals.live.observations import MINUTES_THAT_AN_IMPRESSION_LASTS
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE, SECONDS_PER_DAY
from bigfair.store import Dataset, tables
from bigfair.store.forgotten import Erasures
from bigfair.store.migrations import spellings_of
from bigfair.store.service import ERASED

IDLE_DAYS = 90

_FORMAT = 1
_MOST_VISITORS = 100
_IMPRESSION_LASTS = MINUTES_THAT_AN_IMPRESSION_LASTS * MICROSECONDS_PER_MINUTE
_LIFETIME = IDLE_DAYS * SECONDS_PER_DAY
_READERS_AT_ONCE = 500  # so that a running service's writes get their turn
_COLUMNS = ["user_id", "time", "history", "history_length", "candidates", "labels"]


class Click(NamedTuple):
    microseconds: int
    news_id: str
    impression: int  # a short hash, to know a repeat; 0 without an impression id

    def repeats(self, other: "Click") -> bool:
        longest = _IMPRESSION_LASTS if self.impression else 0
        is_near = abs(self.microseconds - other.microseconds) <= longest
        return self[1:] == other[1:] and is_near


@dataclass
class History:
    clicks: list[Click] = field(default_factory=list)  # the latest, in the ETL's order
    length: int = 0  # of all that there were
    imported_until: int = 0  # Up to this microsecond it came from a PUT or a dataset, not events.
    after_erasure: int = 0  # the reader's last, when it was begun. A later one makes it void.
    # An account has only the keys of its merged visitors, who are erased with it. Each one's id
    # is in their own record, so that erasing a visitor alone leaves it nowhere.
    visitors: list[str] = field(default_factory=list)
    own_id: str = ""

    @classmethod
    def imported(cls, ids: Sequence[str], length: int, until: int) -> "History":
        """From ids without times. Each click gets its place as its time, which keeps their order."""
        clicks = [Click(number, each, 0) for number, each in enumerate(ids[-HISTORY_LIMIT:])]
        return cls(clicks, length, until)

    @property
    def ids(self) -> list[str]:
        return [click.news_id for click in self.clicks]

    def before(self, microseconds: int | None) -> tuple[list[str], int]:
        """The ids and the length that it had before that time, or now if that is None."""
        until = math.inf if microseconds is None else microseconds
        ids = [click.news_id for click in self.clicks if click.microseconds < until]
        return ids, self.length - len(self.clicks) + len(ids)

    def with_clicks(self, clicks: Iterable[Click]) -> "History":
        latest, length = list(self.clicks), self.length
        for click in sorted(clicks):
            # A click that is older than all of a full list could not be told from a repeat.
            is_out_of_reach = len(latest) == HISTORY_LIMIT and click < latest[0]
            if is_out_of_reach or any(map(click.repeats, latest)) or self._was_imported(click):
                continue
            bisect.insort(latest, click)
            latest, length = latest[-HISTORY_LIMIT:], length + 1
        return replace(self, clicks=latest, length=length)

    def with_visitor(self, visitor: "History", visitor_id: str) -> "History":
        joined, unlisted = self.with_clicks(visitor.clicks), visitor.length - len(visitor.clicks)
        keys = list(dict.fromkeys([*self.visitors, *visitor.visitors, reader_key(visitor_id)]))
        return replace(joined, length=joined.length + unlisted, visitors=keys[-_MOST_VISITORS:])

    def _was_imported(self, click: Click) -> bool:
        imported = (each.news_id for each in self.clicks if each.microseconds < HISTORY_LIMIT)
        return click.microseconds <= self.imported_until and click.news_id in imported

    def with_import(self, earlier: "History") -> "History":
        """`earlier`, and then our later clicks. Its time is when its last impression began.

        A reader who was erased takes none, since a dataset may still have their old clicks.
        """
        until = earlier.imported_until + _IMPRESSION_LASTS
        if self.imported_until >= until or self.after_erasure:
            return self
        # The dataset may have a merged visitor's clicks under the visitor's id.
        later = (c for c in self.clicks if self.visitors or c.microseconds > earlier.imported_until)
        return self.begun_with(replace(earlier, imported_until=until)).with_clicks(later)

    def begun_with(self, imported: "History") -> "History":
        """Its clicks take the place of ours. What we know of merges and erasures stays."""
        until = imported.imported_until
        return replace(self, clicks=imported.clicks, length=imported.length, imported_until=until)

    def to_bytes(self) -> bytes:
        fields = [_FORMAT, self.length, self.imported_until, self.clicks, self.after_erasure]
        return json.dumps([*fields, self.visitors, self.own_id], separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, content: bytes | None) -> "History":
        """A damaged history counts as empty, so that no request fails."""
        try:
            _, length, until, clicks, *later = json.loads(content or b"[1,0,0,[]]")
            erasure, *of_merges = later or [0]
            numbers = int(length), int(until), int(erasure)
            return cls(list(map(Click._make, clicks)), *numbers, *of_merges)
        except (ValueError, TypeError):
            return cls()


class HistoryStore:
    def __init__(self, log: StateLog, erased: Callable[[], Erasures] = dict) -> None:
        self._log, self._erased = log, erased

    def of(self, user_id: str) -> History:
        return self._valid(user_id, (self._log.reader(key) for key in keys_of_reader(user_id)))

    def visitors_of(self, user_id: str) -> list[str]:
        """Those who were merged into this account. Of one whose record is gone, the `erased_id`."""
        keys = self.of(user_id).visitors
        return [History.from_bytes(self._log.reader(key)).own_id or ERASED + key for key in keys]

    def add(self, events: Iterable[Event]) -> None:
        """Add the events' clicks. Doing it twice changes nothing, so a request can be sent again."""
        clicks: dict[str, list[Click]] = defaultdict(list)
        for event in events:
            if event.clicked and event.user_id and not is_erased(event, self._erased()):
                impression = 1 + key_of(event.impression_id) % 2**20 if event.impression_id else 0
                clicks[event.user_id].append(Click(event.microseconds, event.news_id, impression))
        self._change(clicks, lambda old: [old[user].with_clicks(clicks[user]) for user in old])

    def load(self, earlier: Mapping[str, History]) -> None:
        """Clicks that the service has heard of since then stay."""
        self._change(earlier, lambda old: [old[user].with_import(earlier[user]) for user in old])

    def replace(self, user_id: str, history: History) -> None:
        self._change([user_id], lambda old: [old[user_id].begun_with(history)])

    def merge(self, visitor_id: str, user_id: str, now: int) -> None:
        """In one transaction, so that no click is lost or counted twice."""

        def moved(old: dict[str, History]) -> list[History]:
            visitor, account = old.values()
            # Dated, or `remember` would give the visitor their settled clicks again.
            until, erasure = now + _IMPRESSION_LASTS, visitor.after_erasure
            emptied = History(imported_until=until, after_erasure=erasure, own_id=visitor_id)
            return [emptied, account.with_visitor(visitor, visitor_id)]

        self._change([visitor_id, user_id], moved)

    def erase(self, erasures: Erasures) -> dict[str, History]:
        """Remove and return the histories that were begun before these."""
        removed: dict[str, History] = {}

        def remaining(key: str, content: bytes | None) -> bytes | None:
            if content and (history := History.from_bytes(content)).after_erasure < erasures[key]:
                removed[key] = history
                return None
            return content

        keys = iter(erasures)
        while some := list(itertools.islice(keys, _READERS_AT_ONCE)):
            self._log.change_readers(some, lambda all: list(map(remaining, some, all)), _LIFETIME)
        return removed

    def _valid(self, user_id: str, stored: Iterable[bytes | None]) -> History:
        history = History.from_bytes(next(filter(None, stored), None))
        until = self._erased().get(reader_key(user_id), 0)
        return history if history.after_erasure >= until else History(after_erasure=until)

    def _change(
        self, users: Iterable[str], change: Callable[[dict[str, History]], list[History]]
    ) -> None:
        """`change` gets the users' histories, and gives their new ones in the same order."""
        keys = {user_id: keys_of_reader(user_id) for user_id in users}

        def changed(stored: list[bytes | None]) -> list[bytes | None]:
            contents, after = dict(zip(all_keys, stored, strict=True)), {}
            old = {user: self._valid(user, map(contents.get, own)) for user, own in keys.items()}
            for own, history in zip(keys.values(), change(old), strict=True):
                is_kept = history.length or history.visitors or history.imported_until
                after[own[0]] = history.to_bytes() if is_kept else None
            return list(map(after.get, all_keys))

        if all_keys := list(itertools.chain(*keys.values())):
            self._log.change_readers(all_keys, changed, _LIFETIME)


def keys_of_reader(user_id: str) -> list[str]:
    """Their own, and then those that an earlier release may have kept them under."""
    return list(map(reader_key, spellings_of(user_id)))


def load_histories(dataset: Dataset, histories: HistoryStore) -> int:
    """For `remember`: each reader's history after their last impression. Returns how many readers."""
    ids = dataset.read_news(["news_id"])["news_id"].to_numpy()
    seen: set[int] = set()  # hashes, which take a third of the memory
    for part in sorted(dataset.manifest.parts, key=lambda part: part.day, reverse=True):
        table = tables.read_table(dataset.location, part.impressions, _COLUMNS)
        table = table.filter(table["user_id"].is_valid())
        table = table.sort_by([("user_id", "ascending"), ("time", "descending")])
        table = table.set_column(1, "time", table["time"].cast(tables.TIME).cast("int64"))
        table = table.filter(starts_of_runs(table["user_id"]))
        keys = list(map(hash, table["user_id"].to_pylist()))
        table = table.filter(np.array([key not in seen for key in keys], bool))
        seen.update(keys)
        for batch in table.to_batches(_READERS_AT_ONCE):
            histories.load({row["user_id"]: _after(row, ids) for row in batch.to_pylist()})
    return len(seen)


def _after(impression: dict[str, Any], ids: Array) -> History:
    clicks = list(itertools.compress(impression["candidates"], impression["labels"] or ()))
    history = ids[np.array(impression["history"] + clicks, int)].tolist()
    return History.imported(history, impression["history_length"] + len(clicks), impression["time"])
