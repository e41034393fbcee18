"""Growing a run's forests, on a bounded sample of its training days."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.console import note
from bigfair.core.hashing import uniform
from bigfair.core.ragged import Array
from bigfair.recommend.ranker.clicks import Clicks
from bigfair.recommend.ranker.columns import Column, columns_of, pool_columns_of, table_of
from bigfair.recommend.ranker.forest import Examples, fit_forest
from bigfair.recommend.ranker.impressions import ListReader, vocabulary_of, with_short_histories
from bigfair.recommend.ranker.pool_sample import pool_sample
from bigfair.signals.definitions import GROUPS
from bigfair.store import Dataset
from bigfair.store.ranker import Forests, StoredForest

MOST_CANDIDATES = 2_000_000
MOST_CLICKS, VALIDATION_CLICKS = 25_000, 3_000  # for the front page
FEWEST_LISTS = 500

_HELD_OUT_SHARE = 0.1  # of the training lists, where there is too little validation
_FEWEST_HELD_OUT = 100
_SHARE_MADE_COLD = 0.15
_SHARE_WITH_A_HIDDEN_SIGNAL = 0.03


@dataclass(frozen=True)
class _TrainingSet:
    """The examples for one task: ordering lists, or choosing from the pool."""

    columns: list[Column]
    varying: list[int]  # the places of the columns that vary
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
    ) -> "_TrainingSet | None":
        """None if there is too little to learn from."""
        if sum(map(len, sample)) < FEWEST_LISTS:
            return None
        rng = np.random.default_rng(seed)
        if sum(map(len, validation)) < _FEWEST_HELD_OUT:
            apart = [(each, rng.random(len(each)) < _HELD_OUT_SHARE) for each in sample]
            validation = [each.filter(is_held_out) for each, is_held_out in apart]
            sample = [each.filter(~is_held_out) for each, is_held_out in apart]
        colder = [with_short_histories(t, rng.random(len(t)) < _SHARE_MADE_COLD) for t in sample]
        training, held_out = (_examples(each, reader, columns) for each in (colder, validation))
        varying = [place for place in range(len(columns)) if _varies(training.table[:, place])]
        _hide_some_signals(training, columns, rng)
        return cls(columns, varying, training, held_out) if varying else None

    def without(self, group: str) -> list[int]:
        columns = self.columns
        return [n for n in self.varying if group not in (columns[n].group, columns[n].signal.group)]

    def forest(self, used: list[int], seed: int, threads: int) -> StoredForest:
        return fit_forest(self.columns, used, self.training, self.held_out, seed, threads)


def grow_forests(dataset: Dataset, context: Sequence[str], seed: int, threads: int) -> Forests:
    """A forest for shown lists, one without each group of signals, and one for the pool."""
    vocabulary = vocabulary_of(dataset, context)
    reader, whole, without, pool = ListReader(dataset, vocabulary), None, {}, None

    sample = reader.sample("train", MOST_CANDIDATES)
    note(f"Growing the ranker's trees on {sum(map(len, sample)):,} impressions")
    validation = reader.sample("valid", MOST_CANDIDATES // 4)
    if data := _TrainingSet.of(sample, validation, reader, columns_of(vocabulary), seed):
        whole = data.forest(data.varying, seed, threads)
        for group in GROUPS:
            if 0 < len(rest := data.without(group)) < len(data.varying):
                without[group] = data.forest(rest, seed, threads)
    else:
        note(f"That is too few: trees need {FEWEST_LISTS}. The model's own scores stand.")

    sample = pool_sample(dataset, "train", MOST_CLICKS, vocabulary)
    if (clicks := sum(map(len, sample))) >= FEWEST_LISTS:
        note(f"Growing the front page's trees on {clicks:,} clicks")
        validation = pool_sample(dataset, "valid", VALIDATION_CLICKS, vocabulary)
        if data := _TrainingSet.of(sample, validation, reader, pool_columns_of(vocabulary), seed):
            pool = data.forest(data.varying, seed, threads)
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


def _hide_some_signals(examples: Examples, columns: list[Column], rng: np.random.Generator) -> None:
    """A request may lack a signal that the log always has, so the trees learn to do without."""
    labels = examples.clicks.labels
    for need in sorted({need for column in columns for need in column.signal.needs}):
        lists = rng.random(len(labels)) < _SHARE_WITH_A_HIDDEN_SIGNAL
        needing = np.array([need in column.signal.needs for column in columns])
        examples.table[np.ix_(lists[labels.rows], needing)] = np.nan
