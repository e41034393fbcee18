"""What a service has been told, as the log's entries and as its snapshots."""

import itertools
import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from bigfair.core.errors import InputError
from bigfair.signals.live.observations import Event, Observations
from bigfair.store.records import Document, Record

MOST_ADDED = 100_000
MOST_REMOVED = 100_000

Value = TypeVar("Value")


class AddedArticle(Record):
    title: str
    abstract: str | None
    category: str | None
    published: datetime | None
    is_dated: bool  # whether the publisher gave that time, which is then an embargo


class _Stored(Document):
    NEWEST_FORMAT = 2

    format_version: int = NEWEST_FORMAT

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        fields = json.loads(content)
        cls.refuse_newer(fields["format_version"], "the service's state")
        return cls.model_validate(fields)

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class Edits(_Stored):
    """How the articles differ from an export's. Each map has its latest entries last."""

    added: dict[str, AddedArticle] = {}
    removed: dict[str, None] = {}

    def then(self, later: "Edits") -> "Edits":
        touched = later.added.keys() | later.removed.keys()
        return Edits.model_construct(
            added=_latest(self.added, touched, later.added, MOST_ADDED),
            removed=_latest(self.removed, touched, later.removed, MOST_REMOVED),
        )


def _latest(
    earlier: dict[str, Value], touched: set[str], later: dict[str, Value], most: int
) -> dict[str, Value]:
    joined = earlier.copy()
    for news_id in touched:
        joined.pop(news_id, None)
    joined.update(later)
    for news_id in list(itertools.islice(joined, max(len(joined) - most, 0))):
        del joined[news_id]
    return joined


class Entry(_Stored):
    """One request's write."""

    received: int  # in microseconds, so that every replica finds the same events in the future
    events: list[Event] = []
    edits: Edits | None = None


@dataclass
class State:
    observations: Observations = field(default_factory=Observations)
    edits: Edits = field(default_factory=Edits)

    def to_bytes(self) -> bytes:
        # The edits carry the snapshot's version, also if they were read from an older one.
        versioned = self.edits.model_copy(update={"format_version": Edits.NEWEST_FORMAT})
        edits = np.frombuffer(versioned.to_bytes(), np.uint8)
        return save({"edits": edits, **self.observations.to_arrays()})

    @classmethod
    def from_bytes(cls, snapshot: bytes) -> "State":
        try:
            arrays = load(snapshot)
            edits = Edits.from_bytes(arrays["edits"].tobytes())
            return cls(Observations.from_arrays(arrays), edits)
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(
                f"the service's state is damaged ({error!r:.100}).\n"
                "Restore it from a copy, or start anew with another --state."
            ) from error
