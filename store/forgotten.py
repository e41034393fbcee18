"""The readers whom a folder has forgotten, as salted hashes, so that old input brings none back."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Array
from bigfair.store.location import Location
from bigfair.store.records import Document

FORGOTTEN_FILE = "forgotten.json"
# Not every store replaces a file in one step, so a second copy stands in while the list is written.
_SPARE_FILE = "forgotten.spare.json"
FORGOTTEN_PATH = r"forgotten(\.spare)?\.json"

_WHOLE_AS_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)[.,]0+")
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
        file, spare = folder / FORGOTTEN_FILE, folder / _SPARE_FILE
        stored = _StoredList.read_if_whole(file) or _StoredList.read_if_whole(spare)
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
        stored.write(folder / _SPARE_FILE)
        stored.write(folder / FORGOTTEN_FILE)
        (folder / _SPARE_FILE).remove()

    def _hash(self, user_id: str) -> str:
        """7.0 is the reader 7, as pandas saves it and as release 4d18641 kept it."""
        whole = user_id.endswith("0") and _WHOLE_AS_FLOAT.fullmatch(user_id)
        content = (whole[1] if whole else user_id).encode(errors="replace")
        return hashlib.blake2b(content, key=self.salt, digest_size=16).hexdigest()


def without_forgotten(table: pa.Table, lists: Iterable[Forgotten]) -> pa.Table:
    for forgotten in filter(None, lists):
        table = table.filter(~forgotten.among(table["user_id"]))
    return table


def _possible_ids(text: str) -> set[str]:
    cells = {cell.strip(" :") for pattern in _CELLS for cell in pattern.findall(text)}
    pieces = {piece for pattern in _PIECES for piece in pattern.findall(text)}
    # Digits within a word are those of a time or a label, as in 12:30 and N5-1.
    return cells | {piece for piece in pieces if not piece.isdigit()}
