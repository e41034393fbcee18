"""A service's state, and the entries that change it. Both are stored with a checksum."""

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from bigfair.core.errors import InputError
from bigfair.core.hashing import reader_key
from bigfair.core.ragged import Array
from bigfair.serve.state.edits import Edits
from bigfair.signals.live.events import IN_THE_FUTURE, REPEATED, TOO_OLD, Event
from bigfair.signals.live.observations import Observations
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.documents import Document, IfAny
from bigfair.store.forgotten import Erasures, later_erasures
from bigfair.store.service import erased_id

MOST_BYTES_SEALED = 8 * 2**20
_FIRST_FORMAT_WITH_CHECKSUMS = 3


class UnloggedEntry(NamedTuple):
    content: bytes  # the entry, as it was stored
    outcomes: bytes  # of its events


class SealedEntries(NamedTuple):
    name: str
    entries: list[UnloggedEntry]


@dataclass
class Unlogged:
    """The entries that `--log` has yet to write. They are part of the state, so a crash loses none.

    A worker first *seals* the open ones under a name, through the store. That name then stands for
    the same rows on every replica, so each event is logged once, whichever workers write the files.
    """

    open: list[UnloggedEntry] = field(default_factory=list)
    sealed: SealedEntries | None = None
    size: int = 0  # in bytes

    def add(self, entry: UnloggedEntry) -> None:
        self.open.append(entry)
        self.size += len(entry.content)

    def seal(self, name: str) -> None:
        if self.open and not self.sealed:
            sizes = np.cumsum([len(entry.content) for entry in self.open])
            count = 1 + sizes.searchsorted(MOST_BYTES_SEALED)
            self.sealed, self.open = SealedEntries(name, self.open[:count]), self.open[count:]

    def drop(self, name: str) -> None:
        if self.sealed and self.sealed.name == name:
            self.sealed, self.size = None, sum(len(entry.content) for entry in self.open)

    def lists(self) -> list[list[UnloggedEntry]]:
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
        entries = list(map(UnloggedEntry, pieces[::2], pieces[1::2]))
        sealed = SealedEntries(name.decode(), entries[:count]) if name else None
        return cls(entries[count:], sealed, sum(lengths[1::2]))


class _Versioned(Document):
    NEWEST_FORMAT = 4

    format_version: int = NEWEST_FORMAT


class _VersionedEdits(_Versioned, Edits):
    """A snapshot's format version and erasures are stored with its edits."""

    erased: dict[str, int] = {}


class Placement(NamedTuple):
    """What the log says of an event besides what is counted."""

    position: int | None = None
    model: str | None = None
    arm: str | None = None
    history_length: int | None = None
    shuffled: bool | None = None
    arm_share: float | None = None
    experiment: str | None = None


class Entry(_Versioned):
    """One request's write. It holds all that every replica needs to come to the same state."""

    received: int  # in microseconds
    events: list[Event] = []
    unknown: list[str] = []  # the events' ids that the writer had no article for
    arrived: list[int] = []  # the keys of such ids that a new model knows
    edits: Edits | None = None
    restored: IfAny[Edits | None] = None  # edits that the store had lost
    erased: IfAny[dict[str, int]] = {}
    forgotten: IfAny[str | None] = None  # a reader's id, in the erasures of release 0.3.0
    merged: IfAny[tuple[str, str] | None] = None  # a visitor's id, and their account's
    placements: list[Placement] | None = None  # for each event, if the entry is for the log
    seal: str | None = None  # `Unlogged` explains these two
    logged: str | None = None
    first_rates: IfAny[str] = ""  # an export's click rates in Base64, for a state that has none
    secret: IfAny[str] = ""  # The first that is written holds.

    def to_bytes(self) -> bytes:
        return _with_checksum(self.model_dump_json().encode().removeprefix(b"{"))

    @classmethod
    def from_bytes(cls, content: bytes) -> "Entry":
        with _reporting_damage():
            fields = json.loads(content)
            if _has_checksum(fields) and content != _with_checksum(content.partition(b",")[2]):
                raise ValueError("an entry's checksum is wrong")
            return cls.model_validate(fields)


@dataclass
class State:
    observations: Observations = field(default_factory=Observations)
    edits: Edits = field(default_factory=Edits)
    unlogged: Unlogged = field(default_factory=Unlogged)
    secret: bytes = b""  # which signs request ids
    erased: Erasures = field(default_factory=dict)

    def erase(self, erasures: Erasures) -> None:
        if later := later_erasures(erasures, self.erased):
            self.erased = {**self.erased, **later}
            self.forget(later.keys())

    def forget(self, readers: Collection[str]) -> None:
        self.observations.forget(readers)
        for entries in self.unlogged.lists():
            entries[:] = [_without(readers, each) for each in entries]

    def to_bytes(self) -> bytes:
        document = _VersionedEdits.model_construct(**dict(self.edits), erased=self.erased)
        edits = document.model_dump_json().encode()
        arrays = {"edits": np.frombuffer(edits, np.uint8), **self.observations.to_arrays()}
        arrays |= self.unlogged.to_arrays() | {"secret": np.frombuffer(self.secret, np.uint8)}
        return save(arrays | {"checksum": np.array([_checksum(arrays)])})

    @classmethod
    def from_bytes(cls, snapshot: bytes) -> "State":
        with _reporting_damage():
            arrays = load(snapshot)
            edits = json.loads(arrays["edits"].tobytes())
            if _has_checksum(edits) and arrays.pop("checksum")[0] != _checksum(arrays):
                raise ValueError("the snapshot's checksum is wrong")
            observations, unlogged = Observations.from_arrays(arrays), Unlogged.from_arrays(arrays)
            secret = bytes(arrays.get("secret", b""))
            # Release 0.3.0 kept no times. These make its edits reach the log, and undo no other.
            if "times" not in edits:
                edits["times"] = dict.fromkeys(Edits.model_validate(edits).ids(), 1)
            erased = edits.get("erased", {})
            return cls(observations, Edits.model_validate(edits), unlogged, secret, erased)


def is_erased(event: Event, erased: Erasures) -> bool:
    """Whether it is from before its reader's erasure, as one that is sent again may be."""
    until = erased.get(reader_key(event.user_id)) if erased and event.user_id else None
    return until is not None and event.microseconds <= until


def _without(readers: Collection[str], waiting: UnloggedEntry) -> UnloggedEntry:
    """Only each event's day stays, so that the log's writer looks for a file that it had begun."""
    fields = json.loads(waiting.content)
    user_ids = {*(Event(*each).user_id for each in fields["events"]), *fields.get("merged", ())}
    if not (theirs := {each for each in user_ids if each and reader_key(each) in readers}):
        return waiting
    entry, outcomes = Entry.from_bytes(waiting.content), bytearray(waiting.outcomes)
    events, placements = list(entry.events), list(entry.placements or ())
    for number, event in enumerate(entry.events):
        if event.user_id in theirs:
            midnight = event.microseconds - event.microseconds % MICROSECONDS_PER_DAY
            events[number], placements[number] = Event("", midnight, False), Placement()
            if outcomes[number] not in (TOO_OLD, IN_THE_FUTURE):
                outcomes[number] = REPEATED
    merged = entry.merged and tuple(erased_id(i) if i in theirs else i for i in entry.merged)
    rest = entry.model_copy(update={"events": events, "placements": placements, "merged": merged})
    return UnloggedEntry(rest.to_bytes(), bytes(outcomes))


def _has_checksum(fields: dict[str, int]) -> bool:
    _Versioned.refuse_newer(fields["format_version"], "the service's state")
    return fields["format_version"] >= _FIRST_FORMAT_WITH_CHECKSUMS


def _with_checksum(fields: bytes) -> bytes:
    """A JSON object whose first field is the checksum of the rest."""
    return b'{"checksum":%d,%b' % (zlib.crc32(fields), fields)


def _checksum(arrays: Mapping[str, Array]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).ravel().data, checksum)
    return checksum


def damaged(cause: str) -> InputError:
    return InputError(
        f"the service's state is damaged: {cause:.100}.\n"
        "Restore it from a copy, or start anew with another --state."
    )


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise damaged(str(error).splitlines()[0]) from error
