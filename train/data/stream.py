"""The stream of training batches. It is a function of the seed and the step, and of nothing else.

An epoch permutes the dataset's row groups, reads them a pool at a time, and shuffles each
pool. Memory holds two pools, however large the dataset is.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from bigfair.core.hashing import mix
from bigfair.core.ragged import Array, ranges
from bigfair.store import Dataset
from bigfair.store.run import IdMap
from bigfair.train.data.petastorm_adapter import SampleGroup, read_row_groups
from bigfair.train.data.samples import Drawing, Samples, draw_samples

POOL_GROUPS = 64
_DRAWN_AT_ONCE = 4096  # few enough to stay in the processor's cache
Item = TypeVar("Item")


@dataclass(frozen=True)
class _Pool:
    epoch: int
    table: pa.Table
    numbers: Array
    skip: int


class SampleStream:
    def __init__(
        self,
        dataset: Dataset,
        has_article: Array,
        batch_size: int,
        drawing: Drawing,
        seed: int,
        users: IdMap | None = None,
        with_signals: bool = False,
    ) -> None:
        self.batch_size = batch_size
        self._root = dataset.location
        self._has_article = has_article
        self.drawing = drawing
        self._seed = seed
        self._users = users
        self._groups = [
            SampleGroup(samples, number, rows, signals if with_signals else None)
            for samples, signals in dataset.samples_with_signals()
            for number, rows in enumerate(samples.group_sizes())
        ]
        self._rows = np.array([group.rows for group in self._groups])
        self._first_number = np.cumsum(self._rows) - self._rows
        self.samples = int(self._rows.sum())
        self.steps_per_epoch = -(-self.samples // batch_size)

    def batches(self, start: int, stop: int) -> Iterator[Samples]:
        """The batches of steps `start + 1` to `stop`. An epoch's last batch may be smaller."""
        step, held = start, None
        for fresh in self._drawn(start, stop):
            held = held + fresh if held else fresh
            while step < stop and len(held) >= (size := self._size_of_batch(step)):
                yield held[:size]
                held, step = held[size:], step + 1
            if step == stop:
                return

    def _size_of_batch(self, steps_done: int) -> int:
        before = steps_done % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, self.samples - before)

    def _drawn(self, start: int, stop: int) -> Iterator[Samples]:
        for pool in prefetched(self._pools(start, stop)):
            keys = mix(self._seed, pool.epoch, pool.numbers)
            order = np.argsort(keys)[pool.skip :]
            for first in range(0, len(order), _DRAWN_AT_ONCE):
                rows = order[first : first + _DRAWN_AT_ONCE]
                yield draw_samples(
                    pool.table.take(rows),
                    pool.numbers[rows],
                    keys[rows],
                    self._has_article,
                    self.drawing,
                    self._users,
                )

    def _pools(self, start: int, stop: int) -> Iterator[_Pool]:
        first_epoch, steps = divmod(start, self.steps_per_epoch)
        skip = steps * self.batch_size
        for epoch in range(first_epoch, -(-stop // self.steps_per_epoch)):
            order = np.argsort(mix(epoch, self._seed, np.arange(len(self._groups)), 0))
            # Equal pools: a small last one would end each epoch on a few days and users.
            for chosen in np.array_split(order, -(-len(order) // POOL_GROUPS)):
                rows = int(self._rows[chosen].sum())
                if skip < rows:
                    numbers = ranges(self._first_number[chosen], self._rows[chosen])
                    yield _Pool(epoch, self._read(chosen), numbers, skip)
                skip = max(0, skip - rows)

    def _read(self, chosen: Array) -> pa.Table:
        groups = read_row_groups(self._root, [self._groups[index] for index in chosen])
        return pa.concat_tables(groups).combine_chunks()


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, each made one turn ahead on another thread. Its errors surface here."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        upcoming = thread.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, items, None)
            yield item
