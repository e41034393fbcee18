"""Forgetting in runs and models: scores, front pages, and the vector that LSTUR learns for a reader.

An exported model holds no other trace. A forgotten reader's vector keeps its place, with a null id
and zeros, so that nobody else's number changes.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import warn
from bigfair.core.errors import unreadable
from bigfair.core.hashing import digest_of
from bigfair.jobs.forget.removal import Removal, write_without
from bigfair.store import tables
from bigfair.store.documents import Document
from bigfair.store.location import Location
from bigfair.store.model import MODEL, MODEL_FILE, WEIGHTS_FILE, ModelRecord
from bigfair.store.ownership import Claim, FolderKind
from bigfair.store.run import RUN, RUN_FILE, Run
from bigfair.store.scores import SCORE_INDEX, ScoreIndex, ScoreTable
from bigfair.store.tables import DataFile

_MAP, _TENSOR = "users", "user.long_term"
_LENGTH_BYTES = 8  # which begin a safetensors file, and give its header's length


class UserVectors(NamedTuple):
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
        start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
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


def _remove_unused_maps(root: Location, kind: FolderKind, maps: Mapping[str, DataFile]) -> None:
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
        record.overwrite(root / MODEL_FILE)
        (root / WEIGHTS_FILE).overwrite(after)
        old, new, digests = record.maps[_MAP].path, vectors.maps[_MAP].path, dict(record.digests)
        if digests.pop(old, None) is not None:
            digests[new] = digest_of((root / new).read())
        record = record.model_copy(update={"maps": vectors.maps, "digests": digests})
        record.overwrite(root / MODEL_FILE)
    _remove_unused_maps(root, MODEL, record.maps)


def _with_weights(record: ModelRecord, before: str, after: str) -> ModelRecord:
    """A digest that did not fit the old weights is kept, so that damage never passes for sound."""

    def renewed(digests: dict[str, str]) -> dict[str, str]:
        return {name: after if digest == before else digest for name, digest in digests.items()}

    # Its source changes as its run's checkpoint does, so the two still belong together.
    stamp = record.first_identity
    changes = {"source": renewed(record.source), "digests": renewed(record.digests), "stamp": stamp}
    return record.model_copy(update=changes)


class _StateIndex(Document, extra="allow"):
    """The trainer's class for this file needs torch. This one passes its other fields through."""

    checksums: dict[str, int]


def forget_in_run(removal: Removal, held: Claim) -> None:
    root = removal.place
    RUN.clear_partial_files(root)
    if not (RUN.is_one(root) or (root / RUN_FILE).exists() or RUN.own_files(root, "checkpoints")):
        for folder in ("maps", "states"):  # It was killed as it began, and starts from nothing.
            RUN.clear(root, folder)
        return
    run = Run.open(root)
    removal.enter_in_list()
    by_table = defaultdict(list)
    for path in RUN.own_files(root, "scores"):
        by_table["/".join(path.split("/")[:3])].append(path)  # scores/step-N/TABLE
    for folder, paths in by_table.items():
        held.confirm()
        kept = _forget_in_scores(removal, ScoreTable(root / folder))
        RUN.remove(root, [path for path in paths if path.removeprefix(f"{folder}/") not in kept])

    # The map changes last, so that after a kill it still says which vectors are theirs.
    if vectors := UserVectors.find(removal, run.record.maps):
        for path in RUN.own_files(root, "checkpoints"):
            if path.endswith(".safetensors"):
                (root / path).overwrite(vectors.zeroed_in((root / path).read(), root / path))
        for path in RUN.own_files(root, "states"):
            if path.endswith(".safetensors"):
                _forget_in_state(root / path, vectors)
        held.confirm()
        run.update(maps=vectors.maps)
        run.update()  # The spare copy of the record must not name the old map either.
    _remove_unused_maps(root, RUN, run.record.maps)


def _forget_in_scores(removal: Removal, table: ScoreTable) -> set[str]:
    """Returns the files that it still needs. An unfinished or damaged one is scored again."""
    table.forget_if_damaged()
    if not table.is_complete():
        return set()
    name = "front pages" if table.location.name.endswith("-front-page") else "scored impressions"
    before, after = table.files(), []
    for file in before:
        user_ids = tables.read_table(table.location, file, ["user_id"])[0]
        rows = np.flatnonzero(removal.rows_among(user_ids, name))
        if kept := write_without(table.location, file, rows):
            after.append(kept)
    if before and not after:  # Its readers need one file to take the columns from.
        after = [tables.write_table(table.location, "parts", table.read_file(before[0])[:0])]
    if after != before:
        ScoreIndex(files=after).overwrite(table.location / SCORE_INDEX)
    return {SCORE_INDEX, *(file.path for file in after)}


def _forget_in_state(file: Location, vectors: UserVectors) -> None:
    """Its weights, or one of Adam's moments."""
    index_file = file.parent / "state.json"
    if not index_file.has_content():  # An unfinished state, which no resume would use.
        file.remove()
        return
    before, name = file.read(), file.name.removesuffix(".safetensors")
    after, index = vectors.zeroed_in(before, file), _StateIndex.read(index_file)
    # A checksum that does not fit is the new one already, or shows damage.
    if index.checksums.get(name) == zlib.crc32(before):
        checksums = index.checksums | {name: zlib.crc32(after)}
        index.model_copy(update={"checksums": checksums}).overwrite(index_file)
    file.overwrite(after)
