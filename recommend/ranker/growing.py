"""Growing a run's forests, on a bounded sample of its training days.

The front page's trees learn from each click, among other articles of its moment's pool. Those were
mostly not shown, so the trees learn what gets shown. From our own lists they would learn to copy
us, and so these are left out, of the clicks and of the counts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from bigfair.core.console import note
from bigfair.core.hashing import uniform
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array, Ragged
from bigfair.recommend.ranker.blend import Examples, fit_forest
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
from bigfair.recommend.ranker.pool import ArticleIndex, Pool
from bigfair.signals.definitions import (
    GROUPS,
    MIX_COLUMNS,
    MIX_DETAILS,
    MIX_SIGNALS,
    RECENT_CLICKS,
    count,
    packed,
)
from bigfair.signals.facts import PAGE, UNKNOWN_PAGE
from bigfair.signals.live.counter import NO_COUNTS
from bigfair.signals.live.events import is_own_list
from bigfair.signals.live.moments import Moment, moments_of
from bigfair.signals.live.tallies import masks_of
from bigfair.store import Dataset
from bigfair.store.run import Forests, StoredForest, Vocabulary

MOST_CANDIDATES = 2_000_000
MOST_CLICKS, VALIDATION_CLICKS = 25_000, 3_000  # for the front page
FEWEST_LISTS = 500

_HELD_OUT_SHARE = 0.1  # of the training lists, where there is too little validation
_FEWEST_HELD_OUT = 100
_SHARE_MADE_COLD = 0.15
_SHARE_WITH_A_HIDDEN_SIGNAL = 0.03

OTHERS = 60  # of the pool, beside each click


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


def pool_sample(
    dataset: Dataset, split: str, clicks: int, vocabulary: Vocabulary
) -> list[pa.Table]:
    """From about `clicks` clicks. A click on an article that was not in its pool is left out."""
    article_index, rng = ArticleIndex.as_it_was(dataset), np.random.default_rng(0)
    moments, shown, signals = [], [], defaultdict(list)
    pool, counts, elsewhere = None, None, NO_COUNTS
    for moment in moments_of(dataset, split, clicks, audiences_of(vocabulary)):
        if is_own_list(moment.impression_id) and not vocabulary.is_sampled:
            continue
        if not pool or moment.counts is not counts:
            counts = moment.counts
            elsewhere = counts if vocabulary.is_sampled else counts.elsewhere()
            pool = Pool(article_index, elsewhere, vocabulary.is_sampled)
        moment = replace(moment, counts=elsewhere)
        rows = _pool_of(moment, pool, rng)
        if moment.clicked in rows and len(rows) > 1:
            others = rng.permutation(rows[rows != moment.clicked])[:OTHERS]
            shown.append(np.append(moment.clicked, others))
            for name, values in _signals(moment, pool, shown[-1], vocabulary).items():
                signals[name].append(values)
            moments.append(_without_counts(moment, article_index))
    if not moments:
        return []
    counted = {name: np.concatenate(values) for name, values in signals.items()}
    lists = Ragged.of(shown)
    table = _table(moments, lists, counted, ListReader(dataset, vocabulary), vocabulary)
    if not dataset.view_weights:
        return [table]
    return [table.append_column(WEIGHT, pa.array([1 / each["look"] for each in moments]))]


def _pool_of(moment: Moment, pool: Pool, rng: np.random.Generator) -> Array:
    """There are no news vectors yet, so random live articles stand in for the nearest."""

    def passing(rows: Array) -> Array:
        return pool.article_index.available(
            rows[np.isin(rows, moment.history, invert=True)], moment.now
        )

    return pool.draw(moment.now, passing, rng.permutation(pool.live(moment.now)))


def _signals(moment: Moment, pool: Pool, rows: Array, vocabulary: Vocabulary) -> dict[str, Array]:
    keys, counts, own = (
        pool.article_index.keys[rows],
        moment.counts,
        masks_of(moment.context.items()),
    )
    masks = {name: np.full(len(rows), own.get(plain_name(name), 0)) for name in vocabulary.context}
    past = counts.past(keys, moment.visit.figures_of(keys))
    past = counts.with_audiences(past, keys, masks, np.full(len(rows), moment.page is not None))
    counted = count([*MIX_SIGNALS, *MIX_DETAILS, *counted_in(vocabulary)], past)
    return counted | pool.signals(rows, moment.now)


def _without_counts(moment: Moment, article_index: ArticleIndex) -> dict[str, Any]:
    """Keeping every minute's counts would fill the memory."""
    kept = ("now", "look", "user_id", "history", "page", "context")
    recent = article_index.find(moment.visit.recent_clicks)
    return {name: getattr(moment, name) for name in kept} | {RECENT_CLICKS: recent}


def _table(
    moments: list[dict[str, Any]],
    shown: Ragged,
    counted: dict[str, Array],
    reader: ListReader,
    vocabulary: Vocabulary,
) -> pa.Table:
    def column(name: str, kind: pa.DataType) -> pa.Array:
        return pa.array([each[name] for each in moments], kind)

    pages = reader.pages_of(column("page", pa.string()))
    columns = {
        "time": column("now", pa.int64()),
        "user_id": column("user_id", pa.string()),
        **{name: column(name, pa.list_(pa.int64())) for name in ("history", RECENT_CLICKS)},
        "candidates": shown.to_arrow(),
        "labels": Ragged((shown.places == 0).astype(np.int8), shown.lengths).to_arrow(),
        PAGE: pages if vocabulary.has_pages else np.full(len(pages), UNKNOWN_PAGE),
    }
    for name, known in vocabulary.context.items():
        values = [each["context"].get(plain_name(name)) for each in moments]
        columns[f"value of {name}"] = numbers_of(values, known)
    for name, names in MIX_COLUMNS.items():
        counted[name] = np.stack([counted.pop(each) for each in names], -1)
    return pa.table(columns | {name: packed(each, shown.lengths) for name, each in counted.items()})
