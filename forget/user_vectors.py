"""The vector that LSTUR learns for each reader, and the map that says whose each is.

A forgotten reader's place stays, with a null id and zeros, so that nobody else's number changes.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import warn
from bigfair.core.errors import unreadable
from bigfair.forget.removal import Removal
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.ownership import FolderKind
from bigfair.store.tables import DataFile

_MAP = "users"
_TENSOR = "user.long_term"
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class UserVectors:
    """Those that are to be removed."""

    rows: list[int]  # of the tensor, whose first is for unknown readers
    maps: dict[str, DataFile]  # written already, and without them

    @classmethod
    def find(cls, removal: Removal, maps: Mapping[str, DataFile]) -> "UserVectors | None":
        if _MAP not in maps:
            return None
        ids = tables.read_table(removal.place, maps[_MAP])["id"]
        if not (theirs := removal.rows_among(ids, "user vectors")).any():
            return None
        others = pa.table({"id": pc.if_else(theirs, None, ids)})
        file = tables.write_table(removal.place, "maps", others)
        return cls((np.flatnonzero(theirs) + 1).tolist(), {**maps, _MAP: file})

    def zeroed_in(self, content: bytes, file: Location) -> bytes:
        """A safetensors file, edited as bytes: that needs no torch, and changes nothing else."""
        length = int.from_bytes(content[:_LENGTH_BYTES], "little")
        start = _LENGTH_BYTES + length
        try:
            tensor = json.loads(content[_LENGTH_BYTES:start]).get(_TENSOR)
            if not tensor:
                warn(f"{file} has no {_TENSOR}. What a plugin learned of a reader stays in it.")
                return content
            first, end = tensor["data_offsets"]
            edited = np.frombuffer(content, np.uint8).copy()
            vectors = edited[start + first : start + end]
            vectors.reshape(tensor["shape"][0], (end - first) // tensor["shape"][0])[self.rows] = 0
        except (ValueError, LookupError, AttributeError) as error:
            raise unreadable(file, error) from error
        return edited.tobytes()


def remove_unused_maps(root: Location, kind: FolderKind, maps: Mapping[str, DataFile]) -> None:
    needed = {file.path for file in maps.values()}
    kind.remove(root, [path for path in kind.own_files(root, "maps") if path not in needed])
