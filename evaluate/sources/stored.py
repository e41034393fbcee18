"""Scores that a run has stored, and those of the baseline that knows no user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.sources.shown import BASICS, SHOWN, basics_of
from bigfair.evaluate.sources.split import SplitReader, positions_in
from bigfair.signals.columns import stored_signals
from bigfair.store import tables
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.scores import RowGroup, RowGroupIndex, ScoreTable


@dataclass(frozen=True)
class StoredScores:
    """Stored scores alone. They hold all that plain metrics need, so the dataset is not read."""

    table: ScoreTable
    forgotten: Sequence[Forgotten] = ()

    def pieces(self) -> Sequence[tables.DataFile]:
        return self.table.files()

    def read(self, piece: tables.DataFile) -> Iterator[tuple[pa.Table, Array]]:
        if len(scored := without_forgotten(self.table.read_file(piece), self.forgotten)):
            yield pa.table(basics_of(scored), BASICS), Ragged.from_arrow(scored["scores"]).values


@dataclass(frozen=True)
class JoinedScores:
    """Stored scores, with what only the dataset holds of their impressions.

    That is their positions. With a `split` it is also their segments, articles and times.
    """

    table: ScoreTable
    index: RowGroupIndex
    split: SplitReader | None = None

    def pieces(self) -> Sequence[tables.DataFile]:
        return self.table.files()

    def read(self, piece: tables.DataFile) -> Iterator[tuple[pa.Table, Array]]:
        stored = self.table.read_file(piece)
        for group, rows, scored in self.index.split_up(stored, self.table.location):
            if self.split:
                shown = self.split.identified(group).select(SHOWN.names).take(rows)
            else:
                shown = pa.table(basics_of(scored, positions_in(group).take(rows)), BASICS)
            yield shown, Ragged.from_arrow(scored["scores"]).values


@dataclass(frozen=True)
class PopularityScores:
    """Each candidate's recent click rate."""

    split: SplitReader

    def pieces(self) -> Sequence[RowGroup]:
        return self.split.groups

    def read(self, piece: RowGroup) -> Iterator[tuple[pa.Table, Array]]:
        assert piece.part.signals
        stored = tables.read_group(piece.root, piece.part.signals, piece.number, ["signals"])
        rates = stored_signals(stored, [])["click rate"]
        rows = piece.read(["impression_id", "user_id", "history_length", "labels"])
        positions = positions_in(piece) if self.split.reads_positions else None
        yield pa.table(basics_of(rows, positions), BASICS), rates.astype(np.float32)
