"""What a store must do: keep numbered entries, and a snapshot of the state that they lead to."""

from typing import NamedTuple, Protocol

from bigfair.core.errors import BigfairError


class StateAway(BigfairError):
    """The store did not answer, or could not write."""


class Position(NamedTuple):
    log: str  # random, so that a store which lost its data is not taken for the same
    entry: int  # from 1


class Head(NamedTuple):
    newest: Position
    snapshot_entry: int


class Log(Protocol):
    """Each method is one transaction, may be called from any thread, and may raise StateAway."""

    name: str  # for messages

    def head(self) -> Head | None:
        """None if the store is empty."""

    def begin(self, replaced: str | None, snapshot: bytes) -> None:
        """Start a new log from this state, unless another replica has replaced that log already."""

    def append(self, log: str, entry: bytes) -> int | None:
        """Its number, once it is stored. None if the store now has another log."""

    def entries_after(self, position: Position, most: int) -> list[bytes]:
        """None at all if the next one has made room, or is of another log."""

    def snapshot(self) -> tuple[Position, bytes] | None: ...

    def save_snapshot(self, position: Position, snapshot: bytes) -> None:
        """Unless there is a newer one. Entries since the one before stay, for slow replicas."""
