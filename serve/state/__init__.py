"""What a service was told, kept across restarts and changes of model.

Every write goes to a log first, in SQLite or Redis. Each worker follows that log and holds the
counts and articles in memory, so answers never wait for the store. `serve --log` is another log:
the Parquet files that `log_writer.py` writes for the night.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from bigfair.core.errors import BigfairError
from bigfair.store.forgotten import ErasureList

Change = Callable[[list[bytes | None]], list[bytes | None]]


class StateAway(BigfairError):
    """The store did not answer, or could not write."""


class LogPosition(NamedTuple):
    number: int  # how many entries there have ever been
    stamp: str  # random, for each entry: a store that has lost some gives their numbers out again


class LogHead(NamedTuple):
    newest: LogPosition
    snapshot_number: int


class StoredEntry(NamedTuple):
    previous: str  # the stamp of the entry before
    stamp: str
    content: bytes


class StateLog(Protocol):
    """What a store must do: keep numbered entries, and a snapshot of the state that they lead to.

    Each method may be called from any thread, and may raise StateAway.
    """

    name: str  # for messages
    erasures: ErasureList  # on this machine, and in no backup of the store

    def head(self) -> LogHead | None:
        """None if the store is empty."""

    def refill(self, position: LogPosition, snapshot: bytes) -> None:
        """Replace all with this snapshot, if the store is empty or is behind `position`."""

    def append(self, known: int, stamp: str, content: bytes) -> None:
        """Add an entry, unless the store has fewer entries than the `known` number."""

    def entries_after(self, number: int, most: int) -> list[StoredEntry]:
        """The next entries, or none if the first of them was removed after a snapshot."""

    def snapshot(self) -> tuple[LogPosition, bytes] | None: ...

    def save_snapshot(self, position: LogPosition, snapshot: bytes) -> None:
        """Save it if it is this log's newest. Entries since the previous one stay, for slow replicas."""

    def try_writing(self, size: int) -> None:
        """Write `size` bytes as a test, since a full or read-only store still answers reads."""

    def vectors(self, model: str, ids: Sequence[str]) -> list[bytes | None]:
        """Added articles' vectors. They are only a cache, which spares encoding them again."""

    def save_vectors(self, model: str, vectors: Mapping[str, bytes | None]) -> None:
        """A value of None removes that id's vector."""

    def remove_vectors(self, but_of: Collection[str]) -> None:
        """Remove the vectors of all models but these."""

    def reader(self, key: str) -> bytes | None: ...

    def change_readers(self, keys: Sequence[str], change: Change, seconds: int) -> None:
        """Change them in one transaction. None removes one. One that changes expires `seconds` later."""

    def tidy(self) -> None:
        """Do a little of what is due, such as removing expired readers. No write waits for long."""

    def erase_entries(self, up_to: int) -> None:
        """Leave no trace of entries that the snapshot covers, nor of anything that was removed."""

    def finish(self) -> None:
        """Leave the store fit to be copied."""
