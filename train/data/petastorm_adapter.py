"""Petastorm's Reader, on today's pyarrow, reading the row groups that we name.

Petastorm was written for pyarrow 14 and is no longer kept up. Pinning that pyarrow would force
numpy 1 and an old Spark, so this file stands in for the few parts that pyarrow has removed. It
leans on Petastorm's internals, hence the exact pin. That pin is 0.12.1 because 0.13.1 cannot be
installed beside torch 2.13.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from bigfair.core.errors import unreadable
from bigfair.store import tables
from bigfair.store.location import Location

_READER_THREADS = {"local": 1, "remote": 8}  # More threads only hide a network's latency.

# Petastorm imports two modules that no longer exist, for features that we do not use.
_removed = {
    "pyarrow.filesystem": SimpleNamespace(LocalFileSystem=None),
    "pyarrow.hdfs": SimpleNamespace(HadoopFileSystem=type("HadoopFileSystem", (), {})),
}
sys.modules.update(_removed)  # type: ignore[arg-type]
try:
    import petastorm.reader
    from petastorm.unischema import Unischema, UnischemaField
    from petastorm.workers_pool.thread_pool import ThreadPool
    from petastorm.workers_pool.worker_base import WorkerBase
finally:
    for _name in _removed:
        del sys.modules[_name]


@dataclass(frozen=True)
class SampleGroup:
    file: tables.DataFile
    number: int
    rows: int
    signals: tables.DataFile | None = None


@dataclass(frozen=True)
class _Plan:
    """Takes the place of pyarrow's legacy ParquetDataset. The manifest spares us its listing."""

    root: Location
    pieces: Sequence[SampleGroup]
    metadata = common_metadata = partitions = None


# Only Petastorm's reader module sees these. No column is decoded, so the schema needs just names.
_SCHEMA = Unischema(
    "samples", [UnischemaField(name, np.object_, ()) for name in tables.SAMPLES.names]
)
petastorm.reader.pq = SimpleNamespace(ParquetDataset=lambda plan, **_: plan)
petastorm.reader.dataset_metadata = SimpleNamespace(load_row_groups=lambda plan: plan.pieces)
petastorm.reader.infer_or_load_unischema = lambda _: _SCHEMA


class _Results:
    batched_output = True

    def read_next(self, pool: Any, *_: object) -> Any:
        return pool.get_results()


class _TableWorker(WorkerBase):  # type: ignore[misc]
    """Publishes Arrow tables. Petastorm's own batch worker refuses lists of unequal length."""

    new_results_queue_reader = _Results

    def process(self, piece_index: int, **_: object) -> None:
        plan: _Plan = self.args[1]
        group = plan.pieces[piece_index]
        table = tables.read_beside(plan.root, group.file, group.signals, group.number)
        self.publish_func((piece_index, table))


def read_row_groups(root: Location, groups: Sequence[SampleGroup]) -> pa.Table:
    """The groups' rows in the order given, each group checked against the manifest."""
    found: dict[int, pa.Table] = {}
    # Petastorm's pool can take a last, late result for the end of the data and lose it. An
    # endless reader never looks for that end, and we stop it once every group has arrived.
    with petastorm.reader.Reader(
        root.filesystem,
        _Plan(root, groups),
        worker_class=_TableWorker,
        reader_pool=ThreadPool(_READER_THREADS["local" if root.local else "remote"]),
        shuffle_row_groups=False,
        num_epochs=None,
        is_batched_reader=True,
    ) as reader:
        while len(found) < len(groups):
            index, table = next(reader)
            found[index] = table
    for index, group in enumerate(groups):
        if found[index].num_rows != group.rows:
            cause = f"{found[index].num_rows} rows in group {group.number}, not {group.rows}"
            raise unreadable(root / group.file.stored_path, cause)
    return pa.concat_tables(found[index] for index in range(len(groups))).combine_chunks()
