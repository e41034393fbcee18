"""The entries that `--log` has yet to write. They are part of the state, so no kill loses one.

A worker first *seals* those that are waiting under a name, through the store. The name then stands
for the same rows on every replica, so whoever writes its files, and however often, each event is
in the log once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bigfair.core.ragged import Array

MOST_BYTES_SEALED = 8 * 2**20


class Waiting(NamedTuple):
    content: bytes  # the entry, as it was stored
    outcomes: bytes  # of its events


class Sealed(NamedTuple):
    name: str
    entries: list[Waiting]


@dataclass
class Unlogged:
    open: list[Waiting] = field(default_factory=list)
    sealed: Sealed | None = None
    size: int = 0  # in bytes

    def add(self, entry: Waiting) -> None:
        self.open.append(entry)
        self.size += len(entry.content)

    def seal(self, name: str) -> None:
        if self.open and not self.sealed:
            sizes = np.cumsum([len(entry.content) for entry in self.open])
            count = 1 + sizes.searchsorted(MOST_BYTES_SEALED)
            self.sealed, self.open = Sealed(name, self.open[:count]), self.open[count:]

    def drop(self, name: str) -> None:
        if self.sealed and self.sealed.name == name:
            self.sealed, self.size = None, sum(len(entry.content) for entry in self.open)

    def lists(self) -> list[list[Waiting]]:
        return [self.sealed.entries if self.sealed else [], self.open]

    def to_arrays(self) -> dict[str, Array]:
        sealed, unsealed = self.lists()
        name = self.sealed.name.encode() if self.sealed else b""
        pieces = [name, *(piece for entry in sealed + unsealed for piece in entry)]
        return {
            "unlogged/bytes": np.frombuffer(b"".join(pieces), np.uint8),
            "unlogged/lengths": np.array([len(sealed), *map(len, pieces)], np.int64),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Unlogged":
        if "unlogged/bytes" not in arrays:
            return cls()
        count, *lengths = arrays["unlogged/lengths"].tolist()
        split = np.split(arrays["unlogged/bytes"], np.cumsum(lengths)[:-1])
        name, *pieces = (each.tobytes() for each in split)
        entries = list(map(Waiting, pieces[::2], pieces[1::2]))
        sealed = Sealed(name.decode(), entries[:count]) if name else None
        return cls(entries[count:], sealed, sum(lengths[1::2]))
