"""Growing a run's forests, on a bounded sample of its training days."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.console import note
from bigfair.core.hashing import uniform
from bigfair.core.ragged import Array
from bigfair.ranker.clicks import Clicks
from bigfair.ranker.columns import Column, columns_of, pool_columns_of, table_of
from bigfair.ranker.forest import Examples, fit_forest
from bigfair.ranker.impressions import ListReader, vocabulary_of, with_short_histories
from bigfair.ranker.pool_sample import pool_sample
from bigfair.signals.definitions import GROUPS
from bigfair.store import Dataset
from bigfair.store.ranker import Forests, StoredForest

MOST_CANDIDATES = 2_000_000
MOST_CLICKS, VALIDATION_CLICKS = 25_000, 3_000  # for the front page
FEWEST_LISTS = 500

_HELD_OUT_SHARE = 0.1  # of the training lists, where there is too little validation
_FEWEST_HELD_OUT = 100
_SHARE_MADE_COLD = 0.15
_SHARE_MADE_TO_LACK = 0.03


@dataclass(frozen=True)
class _Lesson:
    """All that forests for one task are grown from."""

    columns: list[Column]
    telling: list[int]  # the places of the columns that vary
    training: Examples
    held_out: Examples

    @classmethod
    def of(
        cls,
        sample: list[pa.Table],
        validation: list[pa.Table],
        reader: ListReader,
        columns: list[Column],
        seed: int,
    ) -> "_Lesson | None":
        """None if there is too little to learn from."""
        if sum(map(len, sample)) < FEWEST_LISTS:
            return None
        chance = np.random.default_rng(seed)
        if sum(map(len, validation)) < _FEWEST_HELD_OUT:
            apart = [(each, chance.random(len(each)) < _HELD_OUT_SHARE) for each in sample]
            validation = [each.filter(is_held_out) for each, is_held_out in apart]
            sample = [each.filter(~is_held_out) for each, is_held_out in apart]
        colder = [with_short_histories(t, chance.random(len(t)) < _SHARE_MADE_COLD) for t in sample]
        training, held_out = (_examples(each, reader, columns) for each in (colder, validation))
        telling = [place for place in range(len(columns)) if _varies(training.table[:, place])]
        _make_some_lack(training, columns, chance)
        return cls(columns, telling, training, held_out) if telling else None

    def without(self, group: str) -> list[int]:
        columns = self.columns
        return [n for n in self.telling if group not in (columns[n].group, columns[n].signal.group)]

    def forest(self, used: list[int], seed: int, threads: int) -> StoredForest:
        return fit_forest(self.columns, used, self.training, self.held_out, seed, threads)


def grow_forests(dataset: Dataset, context: Sequence[str], seed: int, threads: int) -> Forests:
    """One for given lists, one without each group to tell what that adds, and one for the pool."""
    vocabulary = vocabulary_of(dataset, context)
    reader, whole, without, pool = ListReader(dataset, vocabulary), None, {}, None

    sample = reader.sample("train", MOST_CANDIDATES)
    note(f"Growing the ranker's trees on {sum(map(len, sample)):,} impressions")
    validation = reader.sample("valid", MOST_CANDIDATES // 4)
    if lesson := _Lesson.of(sample, validation, reader, columns_of(vocabulary), seed):
        whole = lesson.forest(lesson.telling, seed, threads)
        for group in GROUPS:
            if 0 < len(rest := lesson.without(group)) < len(lesson.telling):
                without[group] = lesson.forest(rest, seed, threads)
    else:
        note(f"That is too few: trees need {FEWEST_LISTS}. The model's own scores stand.")

    sample = pool_sample(dataset, "train", MOST_CLICKS, vocabulary)
    note(f"Growing the front page's trees on {sum(map(len, sample)):,} clicks")
    validation = pool_sample(dataset, "valid", VALIDATION_CLICKS, vocabulary)
    if lesson := _Lesson.of(sample, validation, reader, pool_columns_of(vocabulary), seed):
        pool = lesson.forest(lesson.telling, seed, threads)
    else:
        note(
            f"That is too few: trees need {FEWEST_LISTS}. It goes by what is read, and by interest."
        )
    return Forests(vocabulary=vocabulary, whole=whole, without=without, pool=pool)


def _examples(sample: Sequence[pa.Table], reader: ListReader, columns: list[Column]) -> Examples:
    """In a random order: LightGBM breaks ties by it, so clicks that came first would flatter one tree."""
    clicks = Clicks.of(sample)
    order = np.argsort(clicks.labels.rows + uniform(np.arange(len(clicks.labels.rows))))
    table = np.concatenate([table_of(columns, reader.lists(each)) for each in sample])
    return Examples(table[order], clicks.reordered(order))


def _varies(values: Array) -> bool:
    known = values[~np.isnan(values)]
    return bool(len(known) and known.min() < known.max())


def _make_some_lack(examples: Examples, columns: list[Column], chance: np.random.Generator) -> None:
    """A request may lack what every row of a log has. So the trees learn to do without each."""
    labels = examples.clicks.labels
    for need in sorted({need for column in columns for need in column.signal.needs}):
        lists = chance.random(len(labels)) < _SHARE_MADE_TO_LACK
        needing = np.array([need in column.signal.needs for column in columns])
        examples.table[np.ix_(lists[labels.rows], needing)] = np.nan
