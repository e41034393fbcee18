"""A copy of the state. It changes only by following the log, also for its own writes and erasures."""

import base64
import secrets
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from safetensors.numpy import load

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.hashing import key_of, reader_key
from bigfair.recommend.arguments import microseconds_now
from bigfair.serve.state.edits import Edits
from bigfair.serve.state.entries import Entry, State, UnloggedEntry, damaged, is_erased
from bigfair.serve.state.histories import HistoryStore, keys_of_reader
from bigfair.serve.state.log import LogHead, LogPosition, StateAway, StateLog, StoredEntry
from bigfair.serve.state.redis_log import RedisLog
from bigfair.serve.state.sqlite_log import SqliteLog
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.events import Event, Receipt
from bigfair.signals.live.tallies import Tallies
from bigfair.store.forgotten import ErasureList, Erasures, later_erasures

LEAST_BYTES_BETWEEN_SNAPSHOTS = 4 * 2**20

_ENTRIES_AT_ONCE = 32
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_FOR_OTHERS_TO_FOLLOW = 0.15
_MOST_REFILLS, _WITHIN_SECONDS = 5, 30
_NO_EVENT = Event("", 0, False)  # With an unset clock, it is neither counted nor logged.


class StateCopy:
    """It needs no model, so `forget` and `remember` can open one beside a running service."""

    def __init__(self, log: StateLog) -> None:
        self.log, self.state = log, State()
        self.histories = HistoryStore(log, lambda: self.state.erased)
        self._replaced: deque[tuple[Edits, Erasures]] = deque()  # by snapshots that were loaded
        self._position = LogPosition(0, uuid.uuid4().hex)
        self._changing = threading.Lock()
        self._troubles: dict[str, str] = {}  # why reading or writing fails just now
        self._failed_at = 0.0
        self._trial_bytes = 1
        self._refills: deque[float] = deque(maxlen=_MOST_REFILLS)
        self._snapshot_number = 0
        self._snapshot_bytes = 0
        self._bytes_since_snapshot = 0
        self._use_state()
        self._catch_up()

    def _use_state(self) -> None:
        """`state` is another object from now on."""

    def _counter(self) -> PopularityCounter:
        return PopularityCounter(Tallies(), self.state.observations.delay, self.state.observations)

    @property
    def can_read(self) -> bool:
        return "reading" not in self._troubles

    @property
    def trouble(self) -> str | None:
        return self._troubles.get("reading") or self._troubles.get("writing")

    def write(self, entry: Entry) -> Receipt:
        """When this returns, the entry is stored, and this replica's state has it."""
        stamp, content = uuid.uuid4().hex, entry.to_bytes()
        with self._changing:
            if trouble := self.trouble:
                raise StateAway(trouble)
            try:
                self.log.append(self._position.number, stamp, content)
                receipts = self._catch_up()
            except BigfairError as error:
                self._trial_bytes = len(content)
                self._set_trouble("writing", str(error))
                raise StateAway(str(error)) from error
        if stamp not in receipts:
            raise StateAway(f"{self.log.name} lost data during the write")
        return receipts[stamp]

    def follow(self) -> None:
        """Take in what others have written. If the store is away, all stays as it is."""
        if time.monotonic() < self._failed_at + _SECONDS_BETWEEN_TRIES:
            return
        try:
            head = self.log.head()  # Outside the lock, so that no write waits for a dead server.
            if not head or head.newest != self._position:
                with self._changing:
                    self._catch_up()
        except BigfairError as error:
            self._failed_at = time.monotonic()
            self._set_trouble("reading", str(error))
        else:
            self._set_trouble("reading", None)

    def try_writing(self) -> None:
        """Try the size of the last failed write, since a full disk may still take a few bytes."""
        try:
            self.log.try_writing(self._trial_bytes)
        except StateAway as error:
            self._set_trouble("writing", str(error))
        else:
            self._trial_bytes = 1
            self._set_trouble("writing", None)
            if not self.state.secret:
                with suppress(StateAway):
                    self.write(Entry(received=microseconds_now(), secret=secrets.token_hex(16)))

    def tidy(self) -> None:
        if not self.trouble:
            with suppress(StateAway):  # `try_writing` tells of that.
                self.log.tidy()

    def erase(self, erasures: Erasures) -> set[str]:
        """Returns the keys of those who had a history. Nothing of theirs stays in the store."""
        removed = self.histories.erase(erasures)
        erased = {key: max(until, self.state.erased.get(key, 0)) for key, until in erasures.items()}
        for key, history in removed.items():  # A reader's clock may be ahead of ours.
            erased[key] = max([erased[key], *(click.microseconds for click in history.clicks)])
            erased = dict.fromkeys(map(reader_key, history.merged), erased[key]) | erased
        self.write(Entry(received=microseconds_now(), erased=erased))
        time.sleep(_SECONDS_FOR_OTHERS_TO_FOLLOW)  # Until then they may store more clicks.
        self.histories.erase(erased)
        self.follow()
        number = self._save_snapshot()  # It takes the place of all entries that name them.
        time.sleep(_SECONDS_FOR_OTHERS_TO_FOLLOW)  # so that others need not load that snapshot
        if not (head := self.log.head()) or head.snapshot_number < number:
            raise StateAway(f"{self.log.name} lost data during the write")
        self.log.erase_entries(up_to=number)
        return set(removed)

    def new_erasures(self, readers: Iterable[str]) -> Erasures:
        self.follow()
        now = microseconds_now()
        return {key: max(now, self.state.erased.get(key, 0) + 1) for key in readers}

    def restore(self, edits: Edits, erasures: Erasures) -> None:
        """Write again those that the store has lost."""
        if lost := later_erasures(erasures, self.state.erased):
            self.erase(lost)
        if (later := edits.later_than(self.state.edits)).times:
            self.write(Entry(received=microseconds_now(), restored=later))

    def restore_from_memory(self) -> None:
        """What this copy knew before the store's entries diverged from it."""
        while self._replaced:
            self.restore(*self._replaced[0])
            self._replaced.popleft()

    def save_snapshot_if_due(self) -> None:
        """One is due when the entries since the last exceed its size, so the cost stays linear."""
        due = max(LEAST_BYTES_BETWEEN_SNAPSHOTS, self._snapshot_bytes)
        if self.trouble or self._bytes_since_snapshot < due:
            return
        try:
            self._save_snapshot()
        except StateAway as error:
            warn(f"cannot save a snapshot, so the log grows until the next one: {error}")

    def _save_snapshot(self) -> int:
        with self._changing:
            position, snapshot = self._position, self.state.to_bytes()
            self._snapshot_bytes, self._bytes_since_snapshot = len(snapshot), 0
        self.log.save_snapshot(position, snapshot)
        return position.number

    def _catch_up(self) -> dict[str, Receipt]:
        """Each new entry's receipt, by its stamp."""
        receipts: dict[str, Receipt] = {}
        loaded = None
        while (head := self._head_after_refill()).newest != self._position:
            entries = self.log.entries_after(self._position.number, _ENTRIES_AT_ONCE)
            if not entries or entries[0].previous != self._position.stamp:
                # This replica is too far behind, or the store's entries have diverged from it.
                loaded = self._load_snapshot(loaded)
                continue
            receipts |= {entry.stamp: self._apply(entry) for entry in entries}
        if head.snapshot_number != self._snapshot_number:
            self._snapshot_number, self._bytes_since_snapshot = head.snapshot_number, 0
        return receipts

    def _head_after_refill(self) -> LogHead:
        """A store that is empty, or has lost its latest entries, gets this replica's state."""
        while not (head := self.log.head()) or head.newest.number < self._position.number:
            now = time.monotonic()
            if len(self._refills) == _MOST_REFILLS and now < self._refills[0] + _WITHIN_SECONDS:
                raise StateAway(
                    f"{self.log.name} keeps losing data. Give it more memory, and set its "
                    "maxmemory-policy to noeviction"
                )
            if self._position.number:
                warn(f"{self.log.name} has lost data, and gets what this replica holds.")
            self.histories.erase(self.state.erased)  # An old copy of the store may have them.
            self.log.refill(self._position, self.state.to_bytes())
            self._refills.append(now)
        return head

    def _apply(self, stored: StoredEntry) -> Receipt:
        if stored.previous != self._position.stamp:
            raise damaged(f"{self.log.name} has a broken entry")
        entry, state = Entry.from_bytes(stored.content), self.state
        arrived = entry.arrived
        if entry.edits:
            state.edits = state.edits.then(entry.edits, entry.received)
            arrived = [*arrived, *map(key_of, entry.edits.added)]
        if entry.restored:
            state.edits = state.edits.with_restored(entry.restored)
        # Its writer may have been a moment behind the one that added an article or erased a reader.
        unknown = {news_id for news_id in entry.unknown if news_id not in state.edits.added}
        events = [_NO_EVENT if is_erased(each, state.erased) else each for each in entry.events]
        receipt = self._counter().observe(events, entry.received, unknown, arrived)
        if entry.placements is not None:
            is_whole = _NO_EVENT not in events
            kept = (
                stored.content
                if is_whole
                else entry.model_copy(update={"events": events}).to_bytes()
            )
            state.unlogged.add(UnloggedEntry(kept, receipt.outcomes))
        if entry.merged:
            state.observations.merge(*entry.merged)
        if entry.first_rates:
            state.observations.rates.start_from(load(base64.b64decode(entry.first_rates)))
        state.erase(entry.erased)
        state.secret = state.secret or entry.secret.encode()
        if entry.seal:
            state.unlogged.seal(entry.seal)
        if entry.logged:
            state.unlogged.drop(entry.logged)
        if entry.forgotten:
            state.forget({reader_key(entry.forgotten)})
        self._position = LogPosition(self._position.number + 1, stored.stamp)
        self._bytes_since_snapshot += len(stored.content)
        return receipt

    def _load_snapshot(self, already_tried: LogPosition | None) -> LogPosition:
        if not (found := self.log.snapshot()) or found[0] == already_tried:
            raise damaged(f"{self.log.name} lacks an entry or its snapshot")
        position, snapshot = found
        before, self.state = self.state, State.from_bytes(snapshot)
        self._replaced.append((before.edits, before.erased))
        self._use_state()
        self._position, self._snapshot_number = position, position.number
        self._snapshot_bytes, self._bytes_since_snapshot = len(snapshot), 0
        return position

    def _set_trouble(self, kind: str, trouble: str | None) -> None:
        before = self.trouble
        if trouble:
            self._troubles[kind] = trouble
        else:
            self._troubles.pop(kind, None)
        with suppress(OSError):  # Our messages may go to the disk that is full.
            if trouble and not before:
                warn(f"{trouble}\nAnswers go on from the last counts, and writes get 503.")
            elif before and not self.trouble:
                note(f"{self.log.name} is back.")


class Eraser:
    """The state's erasures are also in lists outside it, which no backup of it rolls back."""

    def __init__(self, copy: StateCopy, of_log: ErasureList | None = None) -> None:
        self._copy, self._lists = copy, [*filter(None, [of_log]), copy.log.erasures]
        self._taken_in: list[Erasures] = []

    def erase(self, user_ids: Collection[str]) -> set[str]:
        """Returns those of them who had a history."""
        keys = {user_id: keys_of_reader(user_id) for user_id in user_ids}
        remembered = self._copy.erase(self._copy.new_erasures(chain(*keys.values())))
        self._write_lists()
        return {user_id for user_id, own in keys.items() if remembered.intersection(own)}

    def take_in_lists(self) -> None:
        """They have more than the state after a restore, or if `forget` could reach only the log."""
        listed = [each.read() for each in self._lists]
        if listed != self._taken_in:
            for erasures in listed:
                self._copy.restore(Edits(), erasures)
            self._taken_in = listed

    def _write_lists(self) -> None:
        """One is enough, since a container may have no disk that it can write."""
        failures = []
        for each in self._lists:
            try:
                each.add(self._copy.state.erased)
            except (OSError, BigfairError) as error:
                failures.append(f"cannot note an erasure in {each.folder}: {error}")
                warn(failures[-1])
        if len(failures) == len(self._lists):
            raise StateAway(failures[0])


def open_log(state: str) -> StateLog:
    if state.startswith(("redis://", "rediss://")):
        return RedisLog(state)
    if "://" in state:
        raise InputError("--state takes a file's path, or redis://HOST:PORT, for Valkey too.")
    path = Path(state).expanduser().absolute()
    return SqliteLog(path / "state.db" if path.is_dir() else path)
