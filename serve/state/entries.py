"""A service's state, and the entries that change it. Both are stored with a checksum."""

import base64
import itertools
import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import Field
from safetensors import SafetensorError
from safetensors.numpy import load, save
from typing_extensions import TypedDict

from bigfair.core.errors import InputError
from bigfair.core.hashing import key_of, reader_key
from bigfair.core.ragged import Array
from bigfair.recommend.arguments import microseconds_now
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.events import IN_THE_FUTURE, REPEATED, TOO_OLD, Event, Receipt
from bigfair.signals.live.observations import Observations
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.documents import Document, IfAny, Record
from bigfair.store.forgotten import Erasures, later_erasures
from bigfair.store.service import erased_id

MOST_ADDED = 100_000
MOST_BYTES_SEALED = 8 * 2**20

_FIRST_FORMAT_WITH_CHECKSUMS = 3
_NO_EVENT = Event("", 0, False)  # With an unset clock, it is neither counted nor logged.

Value = TypeVar("Value")


class Correction(TypedDict, total=False):
    title: str
    abstract: str | None
    category: str | None
    tags: list[str] | None
    data: str | None
    published: datetime | None


class Rule(TypedDict, total=False):
    blocked: bool | None
    pin: int | None
    pin_until: datetime | None


class StoryFields(Record):
    title: str
    abstract: str | None
    category: str | None
    published: datetime | None
    is_dated: bool  # whether the publisher gave that time, which is then an embargo
    tags: list[str] | None = None
    data: str | None = None  # a JSON object

    def corrected(self, correction: Correction) -> "StoryFields":
        is_dated = bool(correction.get("published", self.is_dated))
        return self.model_copy(update={**correction, "is_dated": is_dated})

    @property
    def to_encode(self) -> tuple[str, str | None, str | None]:
        return self.title, self.category, self.abstract

    @property
    def texts(self) -> Correction:
        texts = Correction(title=self.title, abstract=self.abstract, category=self.category)
        return texts | {"tags": self.tags, "data": self.data}

    def as_correction(self) -> Correction:
        return self.texts | {"published": self.published} if self.is_dated else self.texts


class Edits(Record):
    """How the service's articles differ from any export's, and what its editors have ruled.

    Each map is in order of editing. Only `added` drops its oldest, since by then exports have them.
    """

    added: dict[str, StoryFields] = {}
    removed: dict[str, None] = {}
    corrected: dict[str, Correction] = {}  # for an export's article, unless `added` has the id
    rules: dict[str, Rule] = {}
    times: dict[str, int] = {}  # the microsecond of each id's last change

    def then(self, later: "Edits", now: int) -> "Edits":
        """Fields are merged here, in the log's order, so that two editors never undo each other."""
        added, corrected = dict(later.added), dict[str, Correction]()
        for news_id, correction in later.corrected.items():
            corrected[news_id] = self.corrected.get(news_id, {}) | correction
            if news_id in self.added:
                added.setdefault(news_id, self.added[news_id].corrected(correction))
        for news_id, story in later.added.items():
            is_edited = news_id in self.corrected or news_id in self.removed
            if is_edited or self.added.get(news_id, story) != story:
                corrected[news_id] = story.as_correction()
        rules = {each: self.rules.get(each, {}) | rule for each, rule in later.rules.items()}
        # A block that is lifted stays a rule, since an export may have the block.
        in_force = {i: rule for i, rule in rules.items() if any(rule.values()) or "blocked" in rule}
        after = Edits.model_construct(
            added=_latest(self.added, (), added, MOST_ADDED),
            removed=_latest(self.removed, later.added, later.removed),
            corrected=_latest(self.corrected, (), corrected),
            rules=_latest(self.rules, rules, in_force),
        )
        changed = (each for each in later.ids() if after._of(each) != self._of(each))
        times = {each: max(now, self.times.get(each, 0) + 1) for each in changed}
        return after.model_copy(update={"times": _latest(self.times, (), times)})

    def later_than(self, other: "Edits") -> "Edits":
        """All that these hold of the ids that were changed later here."""
        ids = {each for each, time in self.times.items() if time > other.times.get(each, 0)}
        maps: Any = {name: {i: v for i, v in each.items() if i in ids} for name, each in self}
        return Edits.model_construct(**maps)

    def with_restored(self, lost: "Edits") -> "Edits":
        """`lost` are edits that the store once had. They undo none that came after them."""
        later = lost.later_than(self)
        maps: Any = {
            name: _latest(own, later.times, theirs, MOST_ADDED if name == "added" else 0)
            for (name, own), (_, theirs) in zip(self, later, strict=True)
        }
        return Edits.model_construct(**maps)

    def ids(self) -> list[str]:
        return [*self.added, *self.removed, *self.corrected, *self.rules]

    def _of(self, news_id: str) -> tuple[object, ...]:
        maps = self.added, self.corrected, self.rules
        return news_id in self.removed, *(each.get(news_id) for each in maps)

    def differences(self, other: "Edits") -> list[str]:
        """The ids whose articles may differ. Those that were edited last here come last."""
        ids = []
        for name in ("removed", "corrected", "added"):
            if (ours := getattr(self, name)) is not (theirs := getattr(other, name)):
                ids += [each for each in theirs if each not in ours]
                ids += [i for i in ours if i not in theirs or theirs[i] is not ours[i]]
        return list(dict.fromkeys(reversed(ids)))[::-1]


def _latest(
    earlier: dict[str, Value], dropped: Collection[str], later: dict[str, Value], most: int = 0
) -> dict[str, Value]:
    """With `later` at its end, and within any `most`. It is the same object if nothing changes."""
    if not later and earlier.keys().isdisjoint(dropped):
        return earlier
    joined = earlier.copy()
    for news_id in (*dropped, *later):
        joined.pop(news_id, None)
    joined.update(later)
    for news_id in list(itertools.islice(joined, max(len(joined) - most, 0) if most else 0)):
        del joined[news_id]
    return joined


class Placement(NamedTuple):
    """What the log says of an event besides what is counted."""

    position: int | None = None
    model: str | None = None
    arm: str | None = None
    history_length: int | None = None
    shuffled: bool | None = None
    arm_share: float | None = None
    experiment: str | None = None


class Entry(Document):
    """One request's write. It holds all that every replica needs to come to the same state."""

    NEWEST_FORMAT = 4

    format_version: int = NEWEST_FORMAT
    received: int = Field(default_factory=microseconds_now)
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


class _SnapshotEdits(Edits):
    """A snapshot's format version and erasures are stored with its edits."""

    format_version: int = Entry.NEWEST_FORMAT
    erased: dict[str, int] = {}


@dataclass
class State:
    observations: Observations = field(default_factory=Observations)
    edits: Edits = field(default_factory=Edits)
    unlogged: Unlogged = field(default_factory=Unlogged)
    secret: bytes = b""  # which signs request ids
    erased: Erasures = field(default_factory=dict)

    def apply(self, content: bytes, counter: PopularityCounter) -> Receipt:
        """Take in a stored entry. `counter` counts into this state's observations."""
        entry = Entry.from_bytes(content)
        arrived = entry.arrived
        if entry.edits:
            self.edits = self.edits.then(entry.edits, entry.received)
            arrived = [*arrived, *map(key_of, entry.edits.added)]
        if entry.restored:
            self.edits = self.edits.with_restored(entry.restored)
        # Its writer may have been a moment behind the one that added an article or erased a reader.
        unknown = {news_id for news_id in entry.unknown if news_id not in self.edits.added}
        events = [_NO_EVENT if is_erased(each, self.erased) else each for each in entry.events]
        receipt = counter.observe(events, entry.received, unknown, arrived)
        if entry.placements is not None:
            if _NO_EVENT in events:
                content = entry.model_copy(update={"events": events}).to_bytes()
            self.unlogged.add(UnloggedEntry(content, receipt.outcomes))
        if entry.merged:
            self.observations.merge(*entry.merged)
        if entry.first_rates:
            self.observations.rates.start_from(load(base64.b64decode(entry.first_rates)))
        if erased := later_erasures(entry.erased, self.erased):
            self.erased = {**self.erased, **erased}
            self._forget(erased.keys())
        if entry.forgotten:
            self._forget({reader_key(entry.forgotten)})
        if entry.seal:
            self.unlogged.seal(entry.seal)
        if entry.logged:
            self.unlogged.drop(entry.logged)
        self.secret = self.secret or entry.secret.encode()
        return receipt

    def _forget(self, readers: Collection[str]) -> None:
        self.observations.forget(readers)
        for entries in self.unlogged.lists():
            entries[:] = [_without(readers, each) for each in entries]

    def to_bytes(self) -> bytes:
        edits = _SnapshotEdits.model_construct(**dict(self.edits), erased=self.erased)
        texts = {"edits": edits.model_dump_json().encode(), "secret": self.secret}
        arrays = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        arrays |= self.observations.to_arrays() | self.unlogged.to_arrays()
        return save(arrays | {"checksum": np.array([_checksum(arrays)])})

    @classmethod
    def from_bytes(cls, snapshot: bytes) -> "State":
        with _reporting_damage():
            arrays = load(snapshot)
            fields = json.loads(arrays["edits"].tobytes())
            if _has_checksum(fields) and arrays.pop("checksum")[0] != _checksum(arrays):
                raise ValueError("the snapshot's checksum is wrong")
            edits = Edits.model_validate(fields)
            secret = bytes(arrays.get("secret", b""))
            # Release 0.3.0 kept no times. These make its edits reach the log, and undo no other.
            if "times" not in fields:
                edits.times.update(dict.fromkeys(edits.ids(), 1))
            observations, unlogged = Observations.from_arrays(arrays), Unlogged.from_arrays(arrays)
            return cls(observations, edits, unlogged, secret, fields.get("erased", {}))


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
    Entry.refuse_newer(fields["format_version"], "the service's state")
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
