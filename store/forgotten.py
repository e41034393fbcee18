"""The readers whom a folder has forgotten, as salted hashes, so that old input brings none back."""

import hashlib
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


class _StoredList(Document):
    salt: str
    hashes: list[str]


@dataclass(frozen=True)
class Forgotten:
    salt: bytes = b""
    hashes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, folder: Location) -> "Forgotten":
        """Empty if the folder has no list. A damaged one is refused, or its readers would return."""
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

    def adding(self, user_ids: Iterable[str]) -> "Forgotten":
        salted = self if self.salt else Forgotten(secrets.token_hex(16).encode())
        return Forgotten(salted.salt, self.hashes | frozenset(map(salted._hash, user_ids)))

    def write(self, folder: Location) -> None:
        stored = _StoredList(salt=self.salt.decode(), hashes=sorted(self.hashes))
        stored.write(folder / _SPARE_FILE)
        stored.write(folder / FORGOTTEN_FILE)
        (folder / _SPARE_FILE).remove()

    def _hash(self, user_id: str) -> str:
        content = user_id.encode(errors="replace")
        return hashlib.blake2b(content, key=self.salt, digest_size=16).hexdigest()
