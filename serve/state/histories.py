"""Readers' latest clicks. They live in the store alone, and no worker keeps a copy."""

import bisect
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from bigfair.core.hashing import key_of
from bigfair.core.histories import HISTORY_LIMIT
from bigfair.serve.state.log import Log
from bigfair.signals.live.events import Event
from bigfair.signals.live.observations import MINUTES_THAT_AN_IMPRESSION_LASTS
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

IDLE_DAYS = 90

_FORMAT = 1


class Click(NamedTuple):
    microseconds: int
    news_id: str
    impression: int  # a short hash, to know a repeat; 0 without an impression id

    def repeats(self, other: "Click") -> bool:
        minutes = MINUTES_THAT_AN_IMPRESSION_LASTS if self.impression else 0
        is_near = abs(self.microseconds - other.microseconds) <= minutes * MICROSECONDS_PER_MINUTE
        return self[1:] == other[1:] and is_near


@dataclass
class History:
    clicks: list[Click] = field(default_factory=list)  # the latest, in the ETL's order
    length: int = 0  # of all that there were
    given_until: int = 0  # up to this microsecond it was given whole, and not learned from events

    @classmethod
    def given(cls, ids: Sequence[str], length: int, until: int) -> "History":
        """Such clicks have only an order, which small times keep."""
        clicks = [Click(number, each, 0) for number, each in enumerate(ids[-HISTORY_LIMIT:])]
        return cls(clicks, length, until)

    def before(self, microseconds: int | None) -> tuple[list[str], int]:
        """Its ids and its length."""
        ids = [
            c.news_id for c in self.clicks if microseconds is None or c.microseconds < microseconds
        ]
        return ids, self.length - len(self.clicks) + len(ids)

    def with_clicks(self, clicks: Iterable[Click]) -> "History":
        latest, length = list(self.clicks), self.length
        for click in sorted(clicks):
            # Behind a full list, a repeat could not be told from a new one.
            is_out_of_reach = len(latest) == HISTORY_LIMIT and click < latest[0]
            if not (is_out_of_reach or any(map(click.repeats, latest)) or self._was_given(click)):
                bisect.insort(latest, click)
                latest, length = latest[-HISTORY_LIMIT:], length + 1
        return History(latest, length, self.given_until)

    def _was_given(self, click: Click) -> bool:
        given = (each.news_id for each in self.clicks if each.microseconds < HISTORY_LIMIT)
        return click.microseconds <= self.given_until and click.news_id in given

    def going_on_from(self, earlier: "History") -> "History":
        """`earlier` is given up to its last impression's start, but has that one's clicks too."""
        until = earlier.given_until + MINUTES_THAT_AN_IMPRESSION_LASTS * MICROSECONDS_PER_MINUTE
        if self.given_until >= until:
            return self
        later = (click for click in self.clicks if click.microseconds > earlier.given_until)
        return replace(earlier, given_until=until).with_clicks(later)

    def to_bytes(self) -> bytes:
        fields = [_FORMAT, self.length, self.given_until, self.clicks]
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, content: bytes | None) -> "History":
        """One that is damaged begins anew, and fails no request."""
        try:
            _, length, given_until, clicks = json.loads(content or b"[1,0,0,[]]")
            return cls(list(map(Click._make, clicks)), int(length), int(given_until))
        except (ValueError, TypeError):
            return cls()


class Histories:
    def __init__(self, log: Log) -> None:
        self._log = log

    def of(self, user_id: str) -> History:
        return History.from_bytes(self._log.reader(_key(user_id)))

    def add(self, events: Iterable[Event]) -> None:
        """Their clicks. Doing it twice changes nothing, so a request can be sent again."""
        clicks: dict[str, list[Click]] = defaultdict(list)
        for event in events:
            if event.clicked and event.user_id:
                impression = 1 + key_of(event.impression_id) % 2**20 if event.impression_id else 0
                clicks[event.user_id].append(Click(event.microseconds, event.news_id, impression))
        self._change({user: partial(History.with_clicks, clicks=c) for user, c in clicks.items()})

    def load(self, earlier: Mapping[str, History]) -> None:
        """Clicks that the service has heard of since then stay."""
        self._change({u: partial(History.going_on_from, earlier=h) for u, h in earlier.items()})

    def replace(self, user_id: str, history: History) -> None:
        self._change({user_id: lambda _: history})

    def remove(self, user_id: str) -> bool:
        return self._log.remove_reader(_key(user_id))

    def _change(self, changes: Mapping[str, Callable[[History], History]]) -> None:
        def changed(stored: list[bytes | None]) -> list[bytes]:
            pairs = zip(changes.values(), stored, strict=True)
            return [change(History.from_bytes(content)).to_bytes() for change, content in pairs]

        if changes:
            self._log.change_readers(list(map(_key, changes)), changed, IDLE_DAYS * 86_400)


def _key(user_id: str) -> str:
    """Not the id itself, which an index could keep in its pages after the reader is gone."""
    return hashlib.blake2b(user_id.encode(), digest_size=16, person=b"bigfair reader").hexdigest()
