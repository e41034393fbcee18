"""Forgetting in a run: its scores and front pages, and its user vectors wherever they lie."""

import zlib
from collections import defaultdict

import numpy as np

from bigfair.jobs.forget.models import UserVectors, remove_unused_maps
from bigfair.jobs.forget.removal import Removal
from bigfair.jobs.forget.rewriting import overwrite, write_without
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.lock import Claim
from bigfair.store.records import Document
from bigfair.store.run import RUN, RUN_FILE, Run
from bigfair.store.scores import SCORE_INDEX, ScoreIndex, ScoreTable

_STATE_INDEX = "state.json"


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
                overwrite(root / path, vectors.zeroed_in((root / path).read(), root / path))
        for path in RUN.own_files(root, "states"):
            if path.endswith(".safetensors"):
                _forget_in_state(root / path, vectors)
        held.confirm()
        run.update(maps=vectors.maps)
        run.update()  # The spare copy of the record must not name the old map either.
    remove_unused_maps(root, RUN, run.record.maps)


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
        if kept := write_without(table.location, file, rows) if len(rows) else file:
            after.append(kept)
    if before and not after:  # Its readers need one file to take the columns from.
        after = [tables.write_table(table.location, "parts", table.read_file(before[0])[:0])]
    if after != before:
        overwrite(table.location / SCORE_INDEX, ScoreIndex(files=after))
    return {SCORE_INDEX, *(file.path for file in after)}


def _forget_in_state(file: Location, vectors: UserVectors) -> None:
    """Its weights, or one of Adam's moments."""
    index_file = file.parent / _STATE_INDEX
    if not index_file.has_content():  # An unfinished state, which no resume would use.
        file.remove()
        return
    before, name = file.read(), file.name.removesuffix(".safetensors")
    after, index = vectors.zeroed_in(before, file), _StateIndex.read(index_file)
    # A checksum that does not fit is the new one already, or shows damage.
    if index.checksums.get(name) == zlib.crc32(before):
        checksums = index.checksums | {name: zlib.crc32(after)}
        overwrite(index_file, index.model_copy(update={"checksums": checksums}))
    overwrite(file, after)
