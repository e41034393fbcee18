"""A table of a dataset or a run, written again without some rows."""

import numpy as np

from bigfair.core.ragged import Array
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.tables import DataFile


def write_without(root: Location, file: DataFile, rows: Array) -> DataFile | None:
    """Every other row stays in its row group. None if there is no other."""
    kept = np.ones(file.rows, bool)
    kept[rows] = False
    if not kept.any():
        return None
    starts = np.cumsum([0, *file.group_sizes()[:-1]])
    sizes = tuple(size for size in np.add.reduceat(kept, starts, dtype=int).tolist() if size)
    shape = DataFile(path="", rows=sum(sizes), group_rows=file.group_rows)
    if list(sizes) != shape.group_sizes():
        shape = shape.model_copy(update={"uneven_groups": sizes})
    folder = file.path.rpartition("/")[0]
    return tables.write_beside(root, folder, tables.read_table(root, file).filter(kept), shape)
