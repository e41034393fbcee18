"""Users and categories as numbers. A run keeps its maps, so newer data cannot shift them."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from bigfair.core.ragged import Array
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.run import Run

MOST_IDS = 1_000_000  # Each has an embedding, and Adam updates them all at every step.


class IdMap:
    def __init__(self, ids: pa.ChunkedArray) -> None:
        """A null keeps the place of a reader who was forgotten."""
        self._index = pd.Index(ids.drop_null().to_pandas())
        self._numbers = np.append(np.flatnonzero(ids.is_valid()) + 1, 0)

    @classmethod
    def of(cls, run: Run, name: str) -> "IdMap | None":
        return cls.read(run.location, run.record.maps.get(name))

    @classmethod
    def read(cls, folder: Location, file: tables.DataFile | None) -> "IdMap | None":
        return cls(tables.read_table(folder, file)["id"]) if file else None

    def numbers(self, ids: pa.ChunkedArray) -> Array:
        """From 1, and 0 for a null or an id that the run does not know."""
        numbers: Array = self._numbers[self._index.get_indexer(ids.to_pandas())]
        return numbers


def write_map(run: Location, table: ds.Dataset, column: str) -> tables.DataFile:
    """The column's most frequent values."""
    uses: Counter[str] = Counter()
    for batch in table.to_batches([column]):
        uses.update(batch[column].drop_null().to_pylist())
    ids = sorted(uses, key=lambda each: (-uses[each], each))[:MOST_IDS]
    return tables.write_table(run, "maps", pa.table({"id": pa.array(ids, pa.string())}))
