"""The baseline that knows no user: each candidate is scored by its recent click rate."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.popularity import SIGNALS, unpack_signals
from bigfair.core.ragged import Ragged
from bigfair.store import Dataset, tables

NAME = "Popularity alone"


@dataclass(frozen=True)
class PopularityScores:
    """Reads like a stored table of scores, and stores nothing."""

    dataset: Dataset
    split: str

    def files(self) -> list[tables.DataFile]:
        return [part.impressions for part in self.dataset.parts(self.split)]

    def read_file(self, file: tables.DataFile) -> pa.Table:
        signals = self.dataset.parts(self.split)[self.files().index(file)].signals
        assert signals
        root = self.dataset.location
        shown = tables.read_table(root, file, [*tables.SCORE_KEYS, "candidates"])
        rates = unpack_signals(tables.read_table(root, signals)["signals"]).T[
            SIGNALS.index("click rate")
        ]
        scores = Ragged(rates.astype(np.float32), Ragged.from_arrow(shown["candidates"]).lengths)
        return shown.select(tables.SCORE_KEYS).append_column("scores", scores.to_arrow())
