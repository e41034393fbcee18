"""The stream of training batches. It is a function of the seed and the step, and of nothing else.

An epoch permutes the dataset's row groups, reads them a pool at a time, and shuffles each
pool. Memory holds two pools, however large the dataset is.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa

from bigfair.core.hashing import mix
from bigfair.core.ragged import Array, Ragged, ranges
from bigfair.store import Dataset
from bigfair.store.run import IdMap
from bigfair.store.tables import read_table
from bigfair.train.data.petastorm_adapter import SampleGroup, read_row_groups
from bigfair.train.data.samples import Samples, draw_samples
from bigfair.train.settings import TrainSettings

POOL_GROUPS = 64
_DRAWN_AT_ONCE = 4096  # few enough to stay in the processor's cache
_SURVEYED_STEPS, _SURVEYED_SAMPLES = 256, 65_536
_MOST_STEPS_COUNTED = 10_000
Item = TypeVar("Item")


class SampleStream:
    def __init__(
        self,
        dataset: Dataset,
        has_article: Array,
        settings: TrainSettings,
        users: IdMap | None = None,
        with_signals: bool = False,
    ) -> None:
        self._dataset, self._has_article, self._users = dataset, has_article, users
        self._settings, self.batch_size = settings, settings.batch_size
        self._groups = [
            SampleGroup(samples, number, rows, signals if with_signals else None)
            for samples, signals in dataset.samples_with_signals()
            for number, rows in enumerate(samples.group_sizes())
        ]
        self._rows = np.array([group.rows for group in self._groups])
        self._first_number = np.cumsum(self._rows) - self._rows
        self.samples = int(self._rows.sum())
        self.steps_per_epoch = -(-self.samples // self.batch_size)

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

    def survey(self) -> list[Samples]:
        """The first batches. They are the same wherever a run resumes or ends."""
        steps = min(_SURVEYED_STEPS, min(_SURVEYED_SAMPLES, self.samples) // self.batch_size)
        return list(self.batches(0, max(1, steps)))

    def title_uses(self, steps: int) -> Array:
        """How often a run needs each title. Unless it is short, that is the same for every seed."""
        uses = np.zeros(len(self._has_article))
        if steps < min(self.steps_per_epoch, _MOST_STEPS_COUNTED):
            for samples in self.batches(0, steps):
                uses[samples.news()] += 1
            return uses
        for file in self._dataset.sample_files():
            table = read_table(self._dataset.location, file, ["history", "click", "non_clicks"])
            history, others = (Ragged.from_arrow(table[name]) for name in ("history", "non_clicks"))
            chances = self._settings.non_clicks / others.lengths[others.rows]
            uses += np.bincount(np.append(history.values, table["click"]), minlength=len(uses))
            uses += np.bincount(others.values, chances, len(uses))
        return uses

    def _size_of_batch(self, steps_done: int) -> int:
        before = steps_done % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, self.samples - before)

    def _drawn(self, start: int, stop: int) -> Iterator[Samples]:
        has_article, settings, users = self._has_article, self._settings, self._users
        for epoch, table, numbers, skip in prefetched(self._pools(start, stop)):
            keys = mix(settings.seed, epoch, numbers)
            order = np.argsort(keys)[skip:]
            for first in range(0, len(order), _DRAWN_AT_ONCE):
                rows = order[first : first + _DRAWN_AT_ONCE]
                some = table.take(rows)
                yield draw_samples(some, numbers[rows], keys[rows], has_article, settings, users)

    def _pools(self, start: int, stop: int) -> Iterator[tuple[int, pa.Table, Array, int]]:
        """Each pool's epoch, its samples, their numbers, and how many earlier steps have taken."""
        first_epoch, steps = divmod(start, self.steps_per_epoch)
        skip = steps * self.batch_size
        for epoch in range(first_epoch, -(-stop // self.steps_per_epoch)):
            order = np.argsort(mix(epoch, self._settings.seed, np.arange(len(self._groups)), 0))
            # Equal pools: a small last one would end each epoch on a few days and users.
            for chosen in np.array_split(order, -(-len(order) // POOL_GROUPS)):
                rows = int(self._rows[chosen].sum())
                if skip < rows:
                    groups = [self._groups[index] for index in chosen]
                    numbers = ranges(self._first_number[chosen], self._rows[chosen])
                    yield epoch, read_row_groups(self._dataset.location, groups), numbers, skip
                skip = max(0, skip - rows)


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, each made one turn ahead on another thread. Its errors surface here."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        upcoming = thread.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, items, None)
            yield item
