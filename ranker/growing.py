"""Growing a run's forests, on a bounded sample of its training days."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bigfair.core.console import note
from bigfair.core.ragged import Array, Ragged
from bigfair.ranker.columns import Column, columns_of, table_of
from bigfair.ranker.forest import Examples, fit_forest
from bigfair.ranker.impressions import ListReader, vocabulary_of, with_short_histories
from bigfair.signals.definitions import GROUPS
from bigfair.store import Dataset
from bigfair.store.ranker import Forests

MOST_CANDIDATES = 2_000_000
FEWEST_LISTS = 500

_HELD_OUT_SHARE = 0.1  # of the training lists, where there is too little validation
_FEWEST_HELD_OUT = 100
_SHARE_MADE_COLD = 0.15
_SHARE_MADE_TO_LACK = 0.03


def grow_forests(dataset: Dataset, context: Sequence[str], seed: int, threads: int) -> Forests:
    """One from all signals, and one without each group, which tells what that group adds."""
    vocabulary, chance = vocabulary_of(dataset, context), np.random.default_rng(seed)
    reader, columns = ListReader(dataset, vocabulary), columns_of(vocabulary)
    sample = reader.sample("train", MOST_CANDIDATES)
    if (lists := sum(map(len, sample))) < FEWEST_LISTS:
        note(
            f"The ranker needs {FEWEST_LISTS} lists with a click and a non-click, and there are "
            f"{lists}. The model's own scores stand."
        )
        return Forests(vocabulary=vocabulary, whole=None)
    note(f"Growing the ranker's trees on {lists:,} impressions")
    validation = reader.sample("valid", MOST_CANDIDATES // 4)
    if sum(map(len, validation)) < _FEWEST_HELD_OUT:
        apart = [(each, chance.random(len(each)) < _HELD_OUT_SHARE) for each in sample]
        validation = [each.filter(is_held_out) for each, is_held_out in apart]
        sample = [each.filter(~is_held_out) for each, is_held_out in apart]
    colder = [with_short_histories(t, chance.random(len(t)) < _SHARE_MADE_COLD) for t in sample]
    training, held_out = (_examples(each, reader, columns) for each in (colder, validation))
    telling = [place for place in range(len(columns)) if _varies(training.table[:, place])]
    if not telling:
        return Forests(vocabulary=vocabulary, whole=None)
    _make_some_lack(training, columns, chance)

    without = {}
    for group in GROUPS:
        rest = [n for n in telling if group not in (columns[n].group, columns[n].signal.group)]
        if 0 < len(rest) < len(telling):
            without[group] = fit_forest(columns, rest, training, held_out, seed, threads)
    whole = fit_forest(columns, telling, training, held_out, seed, threads)
    return Forests(vocabulary=vocabulary, whole=whole, without=without)


def _examples(sample: Sequence[pa.Table], reader: ListReader, columns: list[Column]) -> Examples:
    labels = [Ragged.from_arrow(each["labels"]) for each in sample]
    return Examples(
        table=np.concatenate([table_of(columns, reader.lists(each)) for each in sample]),
        labels=np.concatenate([each.values for each in labels]),
        lengths=np.concatenate([each.lengths for each in labels]),
    )


def _varies(values: Array) -> bool:
    known = values[~np.isnan(values)]
    return bool(len(known) and known.min() < known.max())


def _make_some_lack(examples: Examples, columns: list[Column], chance: np.random.Generator) -> None:
    """A request may lack what every row of a log has. So the trees learn to do without each."""
    for need in sorted({need for column in columns for need in column.signal.needs}):
        lists = chance.random(len(examples.lengths)) < _SHARE_MADE_TO_LACK
        needing = np.array([need in column.signal.needs for column in columns])
        examples.table[np.ix_(lists.repeat(examples.lengths), needing)] = np.nan
