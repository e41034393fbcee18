"""Forgetting the vector that LSTUR learns for each reader. An exported model holds no other trace.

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
from bigfair.core.hashing import digest_of
from bigfair.jobs.forget.removal import Removal
from bigfair.jobs.forget.rewriting import overwrite
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.lock import Claim
from bigfair.store.model import MODEL, MODEL_FILE, WEIGHTS_FILE, ModelRecord
from bigfair.store.ownership import FolderKind
from bigfair.store.tables import DataFile

_MAP = "users"
_TENSOR = "user.long_term"
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class UserVectors:
    """The vectors to remove, and the map that says whose each vector is."""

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


def forget_in_model(removal: Removal, held: Claim) -> None:
    root = removal.place
    MODEL.clear_partial_files(root)
    if not (root / MODEL_FILE).exists():  # A killed export, which starts again from nothing.
        MODEL.remove(root, [WEIGHTS_FILE, *MODEL.own_files(root, "maps")])
        return
    record = ModelRecord.read(root / MODEL_FILE)
    if vectors := UserVectors.find(removal, record.maps):
        before = (root / WEIGHTS_FILE).read()
        after = vectors.zeroed_in(before, root / WEIGHTS_FILE)
        # The map changes last, so that after a kill it still says which vectors are theirs.
        record = _with_weights(record, digest_of(before), digest_of(after))
        held.confirm()
        overwrite(root / MODEL_FILE, record)
        overwrite(root / WEIGHTS_FILE, after)
        record = _with_maps(record, vectors, removal)
        overwrite(root / MODEL_FILE, record)
    remove_unused_maps(root, MODEL, record.maps)


def _with_weights(record: ModelRecord, before: str, after: str) -> ModelRecord:
    """A digest that did not fit the old weights is kept, so that damage never passes for sound."""

    def renewed(digests: dict[str, str]) -> dict[str, str]:
        return {name: after if digest == before else digest for name, digest in digests.items()}

    # Its source changes as its run's checkpoint does, so the two still belong together.
    stamp = record.first_identity
    changes = {"source": renewed(record.source), "digests": renewed(record.digests), "stamp": stamp}
    return record.model_copy(update=changes)


def _with_maps(record: ModelRecord, vectors: UserVectors, removal: Removal) -> ModelRecord:
    digests = dict(record.digests)
    for name, file in vectors.maps.items():
        if file != record.maps[name] and record.maps[name].path in digests:
            del digests[record.maps[name].path]
            digests[file.path] = digest_of((removal.place / file.path).read())
    return record.model_copy(update={"maps": vectors.maps, "digests": digests})
