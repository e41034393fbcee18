"""One worker's copy of the state. It changes only by following the log, also for its own writes."""

import threading
import uuid

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError
from bigfair.serve.state.entries import Entry, State
from bigfair.serve.state.log import Head, Log, Position, StateAway, Stored
from bigfair.serve.state.served import ServedModel
from bigfair.signals.live.observations import Receipt

LEAST_BYTES_BETWEEN_SNAPSHOTS = 4 * 2**20

_ENTRIES_AT_ONCE = 32


class Replica:
    def __init__(self, log: Log, model: ServedModel) -> None:
        self.model = model
        self.state = State()
        self.trouble: str | None = None  # why the log cannot be followed just now
        self._log = log
        self._position = Position(0, uuid.uuid4().hex)
        self._changing = threading.Lock()
        self._snapshot_number = 0
        self._snapshot_bytes = 0
        self._bytes_since_snapshot = 0
        model.recommender.go_on_from(self.state.observations)
        self._catch_up()

    def write(self, entry: Entry) -> Receipt:
        """When this returns, the entry is stored, and this replica's answers show it."""
        stamp = uuid.uuid4().hex
        with self._changing:
            if self.trouble:
                raise StateAway(self.trouble)
            try:
                self._log.append(self._position.number, stamp, entry.to_bytes())
                receipts = self._catch_up()
            except BigfairError as error:
                self._note_trouble(str(error))
                raise StateAway(str(error)) from error
        if stamp not in receipts:
            raise StateAway(f"{self._log.name} lost data during the write")
        return receipts[stamp]

    def follow(self) -> None:
        """Take in what others have written. If the store is away, all stays as it is."""
        try:
            head = self._log.head()  # Outside the lock, so that no write waits for a dead server.
            if not head or head.newest != self._position:
                with self._changing:
                    self._catch_up()
        except BigfairError as error:
            self._note_trouble(str(error))
        else:
            if self.trouble:
                note(f"{self._log.name} is back.")
            self.trouble = None

    def is_behind(self) -> bool:
        try:
            head = None if self.trouble else self._log.head()
        except StateAway as error:
            self._note_trouble(str(error))
            return False
        return head is not None and head.newest != self._position

    def swap(self, model: ServedModel) -> None:
        model.apply(self.state.edits)  # The long part, while writes go on.
        with self._changing:
            model.apply(self.state.edits)
            model.recommender.go_on_from(self.state.observations)
            self.model = model

    def save_snapshot_if_due(self) -> None:
        """Once the entries since the last outweigh it. So each byte of them costs a fixed amount."""
        due = max(LEAST_BYTES_BETWEEN_SNAPSHOTS, self._snapshot_bytes)
        if self.trouble or self._bytes_since_snapshot < due:
            return
        with self._changing:
            position, snapshot = self._position, self.state.to_bytes()
            self._snapshot_bytes, self._bytes_since_snapshot = len(snapshot), 0
        try:
            self._log.save_snapshot(position, snapshot)
        except StateAway as error:
            warn(f"cannot save a snapshot, so the log grows until the next one: {error}")

    def _catch_up(self) -> dict[str, Receipt]:
        """Each new entry's receipt, by its stamp."""
        receipts: dict[str, Receipt] = {}
        while (head := self._sound_head()).newest != self._position:
            entries = self._log.entries_after(self._position.number, _ENTRIES_AT_ONCE)
            if entries and entries[0].previous == self._position.stamp:
                receipts |= {entry.stamp: self._apply(entry) for entry in entries}
            else:  # It has fallen too far behind, or the store has taken another course.
                self._load_snapshot()
        if head.snapshot_number != self._snapshot_number:
            self._snapshot_number, self._bytes_since_snapshot = head.snapshot_number, 0
        self.model.apply(self.state.edits)
        return receipts

    def _sound_head(self) -> Head:
        """A store that is empty, or has lost its latest entries, gets this replica's state."""
        while not (head := self._log.head()) or head.newest.number < self._position.number:
            if self._position.number:
                warn(f"{self._log.name} has lost data, and gets what this replica holds.")
            self._log.refill(self._position, self.state.to_bytes())
        return head

    def _apply(self, stored: Stored) -> Receipt:
        entry = Entry.from_bytes(stored.content)
        receipt = self.model.recommender.counter.observe(entry.events, entry.received)
        if entry.edits:
            self.state.edits = self.state.edits.then(entry.edits)
        self._position = Position(self._position.number + 1, stored.stamp)
        self._bytes_since_snapshot += len(stored.content)
        return receipt

    def _load_snapshot(self) -> None:
        if not (found := self._log.snapshot()):
            return
        position, snapshot = found
        if position == self._position:
            raise BigfairError(f"{self._log.name} lacks an entry. Start anew with another --state.")
        self.state = State.from_bytes(snapshot)
        self.model.recommender.go_on_from(self.state.observations)
        self._position, self._snapshot_number = position, position.number
        self._snapshot_bytes, self._bytes_since_snapshot = len(snapshot), 0

    def _note_trouble(self, cause: str) -> None:
        if not self.trouble:
            warn(f"{cause}\nAnswers go on from the last counts, and writes get 503.")
        self.trouble = cause
