"""Growing a run's forests, on a bounded sample of its training days.

The front page's trees learn from each click, among other articles of its moment's pool. Those were
mostly not shown, so the trees learn what gets shown. From our own lists they would learn to copy
us, and so these are left out, of the clicks and of the counts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bigfair.core.console import note
from bigfair.core.hashing import uniform
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array, Ragged
from bigfair.recommend.ranker.columns import (
    WEIGHT,
    Clicks,
    Column,
    audiences_of,
    columns_of,
    counted_in,
    numbers_of,
    pool_columns_of,
    table_of,
)
from bigfair.recommend.ranker.impressions import ListReader, vocabulary_of, with_short_histories
from bigfair.recommend.ranker.pool import NEAREST, ArticleIndex, Pool, first_of
from bigfair.signals.definitions import (
    GROUPS,
    MIX_COLUMNS,
    MIX_DETAILS,
    MIX_SIGNALS,
    RECENT_CLICKS,
    count,
    packed,
)
from bigfair.signals.facts import PAGE
from bigfair.signals.live.counter import NO_COUNTS
from bigfair.signals.live.events import is_own_list
from bigfair.signals.live.moments import Moment, moments_of
from bigfair.signals.live.observations import NO_VISIT
from bigfair.signals.live.tallies import masks_of
from bigfair.store import Dataset
from bigfair.store.run import Forests, StoredForest, Vocabulary

MOST_CANDIDATES = 2_000_000
MOST_CLICKS, VALIDATION_CLICKS = 25_000, 3_000  # for the front page
FEWEST_LISTS = 500
MOST_TREES = 200  # A request's time grows with them.
OTHERS = 60  # of the pool, beside each click

_HELD_OUT_SHARE = 0.1  # of the training lists, where there is too little validation
_FEWEST_HELD_OUT = 100
_SHARE_MADE_COLD = 0.15
_SHARE_WITH_A_HIDDEN_SIGNAL = 0.03
_PATIENCE = 30
_PARAMETERS = {
    "objective": "lambdarank",
    "metric": "ndcg",
    "eval_at": [10],
    "num_leaves": 31,
    "learning_rate": 0.1,
    "min_data_in_leaf": 100,
    "lambda_l2": 30,
    "max_bin": 63,
    "feature_fraction": 0.7,
    # With these two, the trees are the same for any number of threads.
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def grow_forests(dataset: Dataset, context: Sequence[str], seed: int, threads: int) -> Forests:
    """A forest for shown lists, one without each group of signals, and one for the pool."""
    vocabulary = vocabulary_of(dataset, context)
    reader, whole, without, pool = ListReader(dataset, vocabulary), None, {}, None

    sample = reader.sample("train", MOST_CANDIDATES)
    note(f"Growing the ranker's trees on {(lists := sum(map(len, sample))):,} impressions")
    if lists >= FEWEST_LISTS:
        validation = reader.sample("valid", MOST_CANDIDATES // 4)
        task = _Task(sample, validation, reader, columns_of(vocabulary), seed)
        whole = task.forest(threads)
        without = {group: forest for group in GROUPS if (forest := task.forest(threads, group))}
    if not whole:
        note(f"That is too few: trees need {FEWEST_LISTS}. The model's own scores stand.")

    sample = pool_sample(dataset, "train", MOST_CLICKS, vocabulary)
    if (clicks := sum(map(len, sample))) >= FEWEST_LISTS:
        note(f"Growing the front page's trees on {clicks:,} clicks")
        validation = pool_sample(dataset, "valid", VALIDATION_CLICKS, vocabulary)
        pool = _Task(sample, validation, reader, pool_columns_of(vocabulary), seed).forest(threads)
    return Forests(vocabulary=vocabulary, whole=whole, without=without, pool=pool)


class _Examples(NamedTuple):
    table: Array  # [candidates, columns]
    clicks: Clicks


class _Task:
    """The examples for ordering lists, or for choosing from the pool."""

    def __init__(
        self,
        sample: list[pa.Table],
        validation: list[pa.Table],
        reader: ListReader,
        columns: list[Column],
        seed: int,
    ) -> None:
        self._columns, self._seed, rng = columns, seed, np.random.default_rng(seed)
        if sum(map(len, validation)) < _FEWEST_HELD_OUT:
            apart = [(each, rng.random(len(each)) < _HELD_OUT_SHARE) for each in sample]
            validation = [each.filter(is_held_out) for each, is_held_out in apart]
            sample = [each.filter(~is_held_out) for each, is_held_out in apart]
        colder = [with_short_histories(t, rng.random(len(t)) < _SHARE_MADE_COLD) for t in sample]
        self._training = table, clicks = _examples(colder, reader, columns)
        self._held_out = _examples(validation, reader, columns)
        self._varying = np.flatnonzero(np.fmin.reduce(table) < np.fmax.reduce(table)).tolist()
        # A request may lack a signal that the log always has, so the trees learn to do without.
        for need in sorted({need for column in columns for need in column.signal.needs}):
            lists = rng.random(len(clicks.labels)) < _SHARE_WITH_A_HIDDEN_SIGNAL
            needing = np.array([need in column.signal.needs for column in columns])
            table[np.ix_(lists[clicks.labels.rows], needing)] = np.nan

    def forest(self, threads: int, without: str | None = None) -> StoredForest | None:
        """None if no column varies, or if none that does is of the group to do without."""
        import lightgbm

        columns = self._columns
        used = [
            n for n in self._varying if without not in (columns[n].group, columns[n].signal.group)
        ]
        if not used or (without and used == self._varying):
            return None
        categorical = [n for n, place in enumerate(used) if columns[place].signal.is_category]

        def dataset_of(table: Array, clicks: Clicks, like: Any = None) -> Any:
            return lightgbm.Dataset(
                table[:, used],
                clicks.labels.values,
                like,
                weight=None if clicks.weights is None else clicks.weights[clicks.labels.rows],
                group=clicks.labels.lengths,
                init_score=clicks.offsets,
                categorical_feature=categorical,
            )

        training = dataset_of(*self._training)
        held_out = dataset_of(self._held_out.table, self._held_out.clicks.by_weights(), training)
        parameters = _PARAMETERS | {"seed": self._seed % 2**31, "num_threads": threads}
        stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
        booster = lightgbm.train(parameters, training, MOST_TREES, [held_out], callbacks=[stopping])
        # What follows the trees names the number of threads, and would make equal forests differ.
        trees, end, _ = booster.model_to_string().partition("end of trees\n")
        return StoredForest(columns=[columns[n].name for n in used], trees=trees + end)


def _examples(sample: Sequence[pa.Table], reader: ListReader, columns: list[Column]) -> _Examples:
    """In a random order: LightGBM breaks ties by it, so clicks that came first would flatter one tree."""
    clicks = Clicks.of(sample)
    order = np.argsort(clicks.labels.rows + uniform(np.arange(len(clicks.labels.rows))))
    table = np.concatenate([table_of(columns, reader.lists(each)) for each in sample])
    labels = Ragged(clicks.labels.values[order], clicks.labels.lengths)
    offsets = None if clicks.offsets is None else clicks.offsets[order]
    return _Examples(table[order], Clicks(labels, offsets, clicks.weights))


def pool_sample(
    dataset: Dataset, split: str, clicks: int, vocabulary: Vocabulary
) -> list[pa.Table]:
    """From about `clicks` clicks. A click on an article that was not in its pool is left out."""
    index = ArticleIndex.as_it_was(dataset)
    rng = np.random.default_rng(0)
    moments, recent, shown, signals = [], [], [], defaultdict(list)
    pool, counts, is_sampled = None, None, vocabulary.is_sampled
    for moment in moments_of(dataset, split, clicks, audiences_of(vocabulary)):
        if is_own_list(moment.impression_id) and not is_sampled:
            continue
        if not pool or moment.counts is not counts:
            counts = moment.counts
            pool = Pool(index, counts if is_sampled else counts.elsewhere(), is_sampled)
        rows = _pool_of(moment, pool, rng)
        if moment.clicked in rows and len(rows) > 1:
            others = rng.permutation(rows[rows != moment.clicked])[:OTHERS]
            shown.append(np.append(moment.clicked, others))
            for name, values in _signals(moment, pool, shown[-1], vocabulary).items():
                signals[name].append(values)
            recent.append(index.find(moment.visit.recent_clicks))
            # Keeping every minute's counts would fill the memory.
            moments.append(replace(moment, counts=NO_COUNTS, visit=NO_VISIT))
    if not moments:
        return []

    lists = Ragged.of(shown)
    reader = ListReader(dataset, vocabulary)
    columns = {
        "time": [each.now for each in moments],
        "user_id": pa.array([each.user_id for each in moments], pa.string()),
        "history": pa.array([each.history for each in moments], pa.list_(pa.int64())),
        RECENT_CLICKS: Ragged.of(recent).to_arrow(),
        "candidates": lists.to_arrow(),
        "labels": Ragged((lists.places == 0).astype(np.int8), lists.lengths).to_arrow(),
        PAGE: reader.pages_of(pa.array([m.page for m in moments], pa.string()), len(moments)),
    }
    for name, known in vocabulary.context.items():
        segment = [each.context.get(plain_name(name)) for each in moments]
        columns[f"value of {name}"] = numbers_of(segment, known)
    counted = {name: np.concatenate(values) for name, values in signals.items()}
    for name, names in MIX_COLUMNS.items():
        counted[name] = np.stack([counted.pop(each) for each in names], -1)
    columns |= {name: packed(each, lists.lengths) for name, each in counted.items()}
    if dataset.view_weights:
        columns[WEIGHT] = [1 / each.look for each in moments]
    return [pa.table(columns)]


def _pool_of(moment: Moment, pool: Pool, rng: np.random.Generator) -> Array:
    """There are no news vectors yet, so random live articles stand in for the nearest."""

    def passing(rows: Array) -> Array:
        return pool.index.available(rows[np.isin(rows, moment.history, invert=True)], moment.now)

    nearest = first_of(NEAREST, rng.permutation(pool.live(moment.now)), passing)
    return pool.draw(moment.now, passing, nearest)


def _signals(moment: Moment, pool: Pool, rows: Array, vocabulary: Vocabulary) -> dict[str, Array]:
    keys, counts, own = pool.index.keys[rows], pool.counts, masks_of(moment.context.items())
    masks = {name: np.full(len(rows), own.get(plain_name(name), 0)) for name in vocabulary.context}
    past = counts.past(keys, moment.visit.figures_of(keys))
    past = counts.with_audiences(past, keys, masks, np.full(len(rows), moment.page is not None))
    counted = count([*MIX_SIGNALS, *MIX_DETAILS, *counted_in(vocabulary)], past)
    return counted | pool.signals(rows, moment.now)
