"""What a store must do: keep numbered entries, and a snapshot of the state that they lead to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from bigfair.core.errors import BigfairError


class StateAway(BigfairError):
    """The store did not answer, or could not write."""


class Position(NamedTuple):
    number: int  # how many entries there have ever been
    stamp: str  # random, for each entry: a store that has lost some gives their numbers out again


class Head(NamedTuple):
    newest: Position
    snapshot_number: int


class Stored(NamedTuple):
    previous: str  # the stamp of the entry before
    stamp: str
    content: bytes


class Log(Protocol):
    """Each method may be called from any thread, and may raise StateAway."""

    name: str  # for messages

    def head(self) -> Head | None:
        """None if the store is empty."""

    def refill(self, position: Position, snapshot: bytes) -> None:
        """Put this state in the place of all, if the store is empty or has not come as far."""

    def append(self, known: int, stamp: str, content: bytes) -> None:
        """Unless the store has fewer entries than the writer knows of."""

    def entries_after(self, number: int, most: int) -> list[Stored]:
        """None at all if the next one has made room."""

    def snapshot(self) -> tuple[Position, bytes] | None: ...

    def save_snapshot(self, position: Position, snapshot: bytes) -> None:
        """If it is of this log, and the newest. Entries since the one before stay, for slow replicas."""

    def try_writing(self, size: int) -> None:
        """So many bytes. A store that is full or read-only still answers reads."""

    def vectors(self, model: str, ids: Sequence[str]) -> list[bytes | None]:
        """Those of added articles. They are only a cache, which spares encoding them again."""

    def save_vectors(self, model: str, vectors: Mapping[str, bytes | None]) -> None:
        """None removes one."""

    def remove_vectors(self, but_of: Collection[str]) -> None:
        """Those of all other models."""

    def reader(self, key: str) -> bytes | None: ...

    def change_readers(
        self, keys: Sequence[str], change: Callable[[list[bytes | None]], list[bytes]], seconds: int
    ) -> None:
        """In one transaction. They then expire after so many seconds."""

    def remove_reader(self, key: str) -> bool:
        """Whether there was one."""

    def remove_expired_readers(self) -> None:
        """Some of them, so that no other write waits for long."""

    def erase_entries(self, up_to: int) -> None:
        """Leave no trace of those that the snapshot covers, nor of anything that was removed."""

    def finish(self) -> None:
        """Leave the store fit to be copied."""
