"""The readers whom a folder or a service has erased, as hashes, so that nothing brings them back."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import WHOLE_AS_FLOAT
from bigfair.core.ragged import Array
from bigfair.store.documents import Document
from bigfair.store.location import Location

FORGOTTEN_FILE = "forgotten.json"
FORGOTTEN_PATH = r"forgotten(\.spare)?\.json"
ERASURES_NAME = r"\d+-[0-9a-f]+\.json"

# For each `reader_key`, the microsecond up to which a service has erased that reader.
Erasures = Mapping[str, int]

# Where an id may stand in a row that could not be read: as a cell or a word, or within a word.
_CELLS = tuple(map(re.compile, (r"[^\t]+", r"""[^\t,;|"']+""", r"""[^\s,;|"'=(){}\[\]]+""")))
_PIECES = tuple(map(re.compile, (r"[\w.@+-]+", r"[\w-]+", r"\w+")))


class _StoredList(Document):
    salt: str
    hashes: list[str]


@dataclass(frozen=True)
class Forgotten:
    salt: bytes = b""
    hashes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, folder: Location) -> "Forgotten":
        """Empty if the folder has no list. A damaged list is refused, or its readers would return."""
        file = folder / FORGOTTEN_FILE
        stored = _StoredList.read_if_whole(file) or _StoredList.read_if_whole(file.spare)
        if not stored and not file.exists():
            return cls()
        stored = stored or _StoredList.read(file)
        return cls(stored.salt.encode(), frozenset(stored.hashes))

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def among(self, user_ids: pa.Array | pa.ChunkedArray) -> Array:
        """Whether each id is a forgotten reader's. A null is not."""
        if not self or user_ids.null_count == len(user_ids):
            return np.zeros(len(user_ids), bool)
        distinct = pc.unique(user_ids).drop_null().to_pylist()
        found = [each for each in distinct if self._hash(each) in self.hashes]
        return np.array(pc.is_in(user_ids, pa.array(found, pa.string())), bool)

    def named_in(self, texts: pa.Array | pa.ChunkedArray) -> Array:
        """Whether each malformed row, whose columns cannot be told apart, holds one of their ids."""
        if not self:
            return np.zeros(len(texts), bool)
        found = (_possible_ids(text) if text else () for text in texts.to_pylist())
        hashes = (map(self._hash, ids) for ids in found)
        return np.array([not self.hashes.isdisjoint(each) for each in hashes], bool)

    def adding(self, user_ids: Iterable[str]) -> "Forgotten":
        salted = self if self.salt else Forgotten(secrets.token_hex(16).encode())
        return Forgotten(salted.salt, self.hashes | frozenset(map(salted._hash, user_ids)))

    def write(self, folder: Location) -> None:
        stored = _StoredList(salt=self.salt.decode(), hashes=sorted(self.hashes))
        stored.overwrite(folder / FORGOTTEN_FILE)

    def _hash(self, user_id: str) -> str:
        """7.0 is the reader 7, as pandas saves it and as release 4d18641 kept it."""
        whole = user_id.endswith("0") and re.fullmatch(WHOLE_AS_FLOAT, user_id)
        content = (whole[1] if whole else user_id).encode(errors="replace")
        return hashlib.blake2b(content, key=self.salt, digest_size=16).hexdigest()


class _StoredErasures(Document):
    until: dict[str, int]


class ErasureList:
    """A service's erasures, kept apart from its state, so that they outlast a restored backup.

    Any number may write it at once: each adds a file, and then removes those that it took in.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._read: tuple[list[str], Erasures] = [], {}

    def read(self) -> Erasures:
        """The same object, for as long as the list stays as it is."""
        return self._current()[1]

    def add(self, erasures: Erasures) -> None:
        names, known = self._current()
        if later := later_erasures(erasures, known):
            name = f"{time.time_ns()}-{secrets.token_hex(4)}.json"
            if self.folder.local:  # Whoever reads it can tell whether an id was erased.
                self.folder.local.mkdir(0o700, parents=True, exist_ok=True)
            _StoredErasures(until={**known, **later}).write(self.folder / name)
            for name in names:
                with suppress(FileNotFoundError):
                    (self.folder / name).remove()

    def _current(self) -> tuple[list[str], Erasures]:
        while (names := self._names()) != self._read[0]:
            known: dict[str, int] = {}
            try:
                for name in names:
                    known |= later_erasures(_StoredErasures.read(self.folder / name).until, known)
                self._read = names, known
            except InputError:
                if self._names() == names:  # Otherwise a newer file has taken its place.
                    raise
        return self._read

    def _names(self) -> list[str]:
        """On Azure an upload that has just begun is an empty file."""
        files = self.folder.listing(recursive=False).items()
        return sorted(n for n, info in files if info.size and re.fullmatch(ERASURES_NAME, n))


def later_erasures(erasures: Erasures, than: Erasures) -> dict[str, int]:
    return {reader: until for reader, until in erasures.items() if until > than.get(reader, 0)}


def without_forgotten(table: pa.Table, lists: Iterable[Forgotten]) -> pa.Table:
    for forgotten in filter(None, lists):
        table = table.filter(~forgotten.among(table["user_id"]))
    return table


def _possible_ids(text: str) -> set[str]:
    cells = {cell.strip(" :") for pattern in _CELLS for cell in pattern.findall(text)}
    pieces = {piece for pattern in _PIECES for piece in pattern.findall(text)}
    # Digits within a word are those of a time or a label, as in 12:30 and N5-1.
    return cells | {piece for piece in pieces if not piece.isdigit()}
