"""A copy of the state. It changes only by following the log, also for its own writes and erasures."""

import secrets
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.recommend.arguments import microseconds_now
from bigfair.serve.state import LogHead, LogPosition, StateAway, StateLog
from bigfair.serve.state.entries import Edits, Entry, State, damaged
from bigfair.serve.state.histories import History, HistoryStore, keys_of_reader
from bigfair.serve.state.redis_log import RedisLog
from bigfair.serve.state.sqlite_log import SqliteLog
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.events import Receipt
from bigfair.signals.live.tallies import Tallies
from bigfair.store.forgotten import Erasures, later_erasures

LEAST_BYTES_BETWEEN_SNAPSHOTS = 4 * 2**20

_ENTRIES_AT_ONCE = 32
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_FOR_OTHERS_TO_FOLLOW = 0.15
_MOST_REFILLS, _WITHIN_SECONDS = 5, 30


class StateCopy:
    """It needs no model, so `forget` and `remember` can open one beside a running service."""

    def __init__(self, log: StateLog) -> None:
        self.log, self.state = log, State()
        self.histories = HistoryStore(log, lambda: self.state.erased)
        # The state's erasures are also in lists outside it, which no backup of it rolls back.
        self.erasure_lists = [log.erasures]
        self._lists_taken_in: list[Erasures] = []
        self._replaced: deque[tuple[Edits, Erasures]] = deque()  # by snapshots that were loaded
        self._position = LogPosition(0, uuid.uuid4().hex)
        self._changing = threading.Lock()
        self._troubles: dict[str, str | None] = {}  # why reading or writing fails just now
        self._failed_at = 0.0
        self._trial_bytes = 1
        self._refills: deque[float] = deque(maxlen=_MOST_REFILLS)
        self._snapshot_number = self._snapshot_bytes = self._bytes_since_snapshot = 0
        self._use_state()
        self._catch_up()

    def _use_state(self) -> None:
        """`state` is another object from now on."""
        observed = self.state.observations
        self.counter = PopularityCounter(Tallies(), observed.delay, observed)

    @property
    def can_read(self) -> bool:
        return not self._troubles.get("reading")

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
                    self.write(Entry(secret=secrets.token_hex(16)))

    def tidy(self) -> None:
        if not self.trouble:
            with suppress(StateAway):  # `try_writing` tells of that.
                self.log.tidy()

    def erase_readers(self, user_ids: Collection[str]) -> set[str]:
        """Returns those who had a history. Nothing of theirs stays in the store."""
        self.follow()
        now, erased = microseconds_now(), self.state.erased
        keys = (key for user_id in user_ids for key in keys_of_reader(user_id))
        removed = self._erase({key: max(now, erased.get(key, 0) + 1) for key in keys})
        self._write_erasure_lists()
        visitors = {key for history in removed.values() for key in history.visitors}
        if any(history.own_id and key not in visitors for key, history in removed.items()):
            warn(
                "an erased reader had been merged into an account, whose history keeps the clicks "
                "that it took over. To remove those, erase the account too."
            )
        return {each for each in user_ids if removed.keys() & keys_of_reader(each)}

    def _erase(self, erasures: Erasures) -> dict[str, History]:
        removed = self.histories.erase(erasures)
        erased = {key: max(until, self.state.erased.get(key, 0)) for key, until in erasures.items()}
        for key, history in removed.items():  # A reader's clock may be ahead of ours.
            erased[key] = max([erased[key], *(click.microseconds for click in history.clicks)])
            for visitor in history.visitors:
                erased.setdefault(visitor, erased[key])
        self.write(Entry(erased=erased))
        time.sleep(_SECONDS_FOR_OTHERS_TO_FOLLOW)  # Until then they may store more clicks.
        self.histories.erase(erased)
        self.follow()
        number = self._save_snapshot()  # It takes the place of all entries that name them.
        time.sleep(_SECONDS_FOR_OTHERS_TO_FOLLOW)  # so that others need not load that snapshot
        if not (head := self.log.head()) or head.snapshot_number < number:
            raise StateAway(f"{self.log.name} lost data during the write")
        self.log.erase_entries(up_to=number)
        return removed

    def _write_erasure_lists(self) -> None:
        """One is enough, since a container may have no disk that it can write."""
        failures = []
        for each in self.erasure_lists:
            try:
                each.add(self.state.erased)
            except (OSError, BigfairError) as error:
                failures.append(f"cannot note an erasure in {each.folder}: {error}")
                warn(failures[-1])
        if len(failures) == len(self.erasure_lists):
            raise StateAway(failures[0])

    def restore_erasures(self) -> None:
        """The lists have more after a restored backup, or if `forget` could reach only the log."""
        listed = [each.read() for each in self.erasure_lists]
        if listed != self._lists_taken_in:
            for erasures in listed:
                self.restore(Edits(), erasures)
            self._lists_taken_in = listed

    def restore(self, edits: Edits, erasures: Erasures) -> None:
        """Write again those that the store has lost."""
        if lost := later_erasures(erasures, self.state.erased):
            self._erase(lost)
        if (later := edits.later_than(self.state.edits)).times:
            self.write(Entry(restored=later))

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
            for previous, stamp, content in entries:
                if previous != self._position.stamp:
                    raise damaged(f"{self.log.name} has a broken entry")
                receipts[stamp] = self.state.apply(content, self.counter)
                self._position = LogPosition(self._position.number + 1, stamp)
                self._bytes_since_snapshot += len(content)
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
        before, self._troubles[kind] = self.trouble, trouble
        with suppress(OSError):  # Our messages may go to the disk that is full.
            if trouble and not before:
                warn(f"{trouble}\nAnswers go on from the last counts, and writes get 503.")
            elif before and not self.trouble:
                note(f"{self.log.name} is back.")


def open_log(state: str) -> StateLog:
    if state.startswith(("redis://", "rediss://")):
        return RedisLog(state)
    if "://" in state:
        raise InputError("--state takes a file's path, or redis://HOST:PORT, for Valkey too.")
    path = Path(state).expanduser().absolute()
    return SqliteLog(path / "state.db" if path.is_dir() else path)
