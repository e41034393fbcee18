"""Training lists for the front page's trees: each click, among other articles of its moment's pool.

Those were mostly not shown, so the trees learn what gets shown. From our own lists they would
learn to copy us, and so these are left out, of the clicks and of the counts.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from bigfair.core.keywords import plain_name
from bigfair.core.ragged import Array, Ragged
from bigfair.recommend.ranker.clicks import WEIGHT
from bigfair.recommend.ranker.columns import audiences_of, counted_in, numbers_of
from bigfair.recommend.ranker.impressions import ListReader
from bigfair.recommend.ranker.pool import Pool, Shelf
from bigfair.signals.columns import MIX_COLUMNS, RECENT_CLICKS, packed
from bigfair.signals.definitions import MIX_DETAILS, MIX_SIGNALS, count
from bigfair.signals.facts import PAGE, UNKNOWN_PAGE
from bigfair.signals.live.events import is_own_list
from bigfair.signals.live.moments import Moment, moments_of
from bigfair.signals.live.table import NO_COUNTS, masks_of
from bigfair.store import Dataset
from bigfair.store.ranker import Vocabulary

OTHERS = 60  # of the pool, beside each click


def pool_sample(
    dataset: Dataset, split: str, clicks: int, vocabulary: Vocabulary
) -> list[pa.Table]:
    """From about `clicks` clicks. A click on an article that was not in its pool is left out."""
    shelf, rng = Shelf.as_it_was(dataset), np.random.default_rng(0)
    moments, shown, signals = [], [], defaultdict(list)
    pool, counts, elsewhere = None, None, NO_COUNTS
    for moment in moments_of(dataset, split, clicks, audiences_of(vocabulary)):
        if is_own_list(moment.impression_id) and not vocabulary.is_sampled:
            continue
        if not pool or moment.counts is not counts:
            counts = moment.counts
            elsewhere = counts if vocabulary.is_sampled else counts.elsewhere()
            pool = Pool(shelf, elsewhere, vocabulary.is_sampled)
        moment = replace(moment, counts=elsewhere)
        rows = _pool_of(moment, pool, rng)
        if moment.clicked in rows and len(rows) > 1:
            others = rng.permutation(rows[rows != moment.clicked])[:OTHERS]
            shown.append(np.append(moment.clicked, others))
            for name, values in _signals(moment, pool, shown[-1], vocabulary).items():
                signals[name].append(values)
            moments.append(_without_counts(moment, shelf))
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
        return pool.shelf.available(rows[np.isin(rows, moment.history, invert=True)], moment.now)

    return pool.draw(moment.now, passing, rng.permutation(pool.live(moment.now)))


def _signals(moment: Moment, pool: Pool, rows: Array, vocabulary: Vocabulary) -> dict[str, Array]:
    keys, counts, own = pool.shelf.keys[rows], moment.counts, masks_of(moment.context.items())
    masks = {name: np.full(len(rows), own.get(plain_name(name), 0)) for name in vocabulary.context}
    past = counts.past(keys, moment.visit.figures_of(keys))
    past = counts.with_audiences(past, keys, masks, np.full(len(rows), moment.page is not None))
    counted = count([*MIX_SIGNALS, *MIX_DETAILS, *counted_in(vocabulary)], past)
    return counted | pool.signals(rows, moment.now)


def _without_counts(moment: Moment, shelf: Shelf) -> dict[str, Any]:
    """Keeping every minute's counts would fill the memory."""
    kept = ("now", "look", "user_id", "history", "page", "context")
    recent = shelf.find(moment.visit.recent_clicks)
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
