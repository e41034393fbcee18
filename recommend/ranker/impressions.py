"""A dataset's impressions as lists to rank, and bounded samples of them to learn from."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import mix
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array, Ragged, latest
from bigfair.recommend.ranker.columns import LOOKS, numbers_of
from bigfair.signals.definitions import (
    DETAILS,
    IN_POOL,
    MIX_COLUMNS,
    RECENT_CLICKS,
    SIGNALS,
    counted_signals,
    stored_signals,
)
from bigfair.signals.facts import NO_ARTICLE, PAGE, UNKNOWN_ARTICLE, UNKNOWN_PAGE, Lists
from bigfair.signals.totals import MICROSECONDS_PER_HOUR, MOST_VALUES
from bigfair.store import Dataset, tables
from bigfair.store.run import Vocabulary
from bigfair.store.scores import RowGroup, evenly_spread, row_groups

MOST_CATEGORIES = 1_000

_MOST_ROW_GROUPS = 128
_LONGEST_LIST = 10_000  # LightGBM's limit
_SHORT_HISTORIES = np.array([0, 1, 3, 5, 10])


def vocabulary_of(dataset: Dataset, context: Sequence[str]) -> Vocabulary:
    """The signals, categories and segment values that the train split has."""
    manifest, parts = dataset.manifest, dataset.parts("train")
    kept = {plain_name(each): each for each in manifest.segments}
    if missing := [name for name in context if plain_name(name) not in kept]:
        raise InputError(
            f"--context {missing[0]}: {dataset.location} has no such segment (it has: "
            f"{', '.join(kept.values()) or 'none'}).\n"
            f"Keep the column with --segment {missing[0]} in the ETL."
        )
    values = {kept[plain_name(name)]: set[str]() for name in context}
    for group in evenly_spread(row_groups(dataset.location, parts), _MOST_ROW_GROUPS):
        for name, column in zip(values, group.segments(list(values)).columns, strict=True):
            values[name].update(pc.unique(column).drop_null().to_pylist())
            if len(values[name]) > MOST_VALUES:
                raise InputError(
                    f"--context {name} has more than {MOST_VALUES} values, too many to count apart."
                    "\nName a coarser segment, such as a country in the place of a town."
                )
    stored: list[str] = []
    if popularity := manifest.popularity:
        stored = popularity.signals or [*SIGNALS, *(DETAILS if popularity.has_details else ())]
    signals = counted_signals((PAGE, *values), manifest.is_sampled)
    categories = Counter(dataset.read_news(["category"])["category"].drop_null().to_pylist())
    return Vocabulary(
        counted=[signal.name for signal in signals if signal.name in stored],
        categories=sorted(name for name, _ in categories.most_common(MOST_CATEGORIES)),
        context={name: sorted(own) for name, own in values.items()},
        has_pages=any(part.pages for part in parts),
        is_sampled=manifest.is_sampled,
    )


class ListReader:
    """Reads impressions with their signals. A signal that the dataset lacks counts as missing."""

    def __init__(self, dataset: Dataset, vocabulary: Vocabulary) -> None:
        self._dataset, self._vocabulary = dataset, vocabulary
        news = dataset.read_news(["news_id", "title", "category"])
        self._ids = news["news_id"].combine_chunks()
        self._has_article = news["title"].is_valid().to_numpy()
        self._categories = numbers_of(news["category"].to_pylist(), vocabulary.categories)

    def read(self, group: RowGroup) -> pa.Table:
        """Its impressions, with all that `lists` and the popularity mix need."""
        wanted, part = [*MIX_COLUMNS, RECENT_CLICKS, *self._vocabulary.counted], group.part
        table = tables.read_beside(group.root, part.impressions, part.signals, group.number, wanted)
        if RECENT_CLICKS not in table.column_names:
            table = table.append_column(RECENT_CLICKS, pa.nulls(len(table), table["history"].type))
        segments = group.segments(list(self._vocabulary.context))
        for name, known in self._vocabulary.context.items():
            numbers = pc.index_in(segments[name], pa.array(known, pa.string()))
            table = table.append_column(f"value of {name}", numbers.cast(pa.float32()))
        return table.append_column(PAGE, pa.array(self.pages_of(group.pages(), group.rows)))

    def other_articles(self, group: RowGroup) -> Array:
        """The articles that are neither candidates nor in a history: pages and recent clicks."""
        pages, file = self.pages_of(group.pages(), group.rows), group.part.signals
        found = [pages[pages >= 0]]
        if file:
            recent = tables.read_group(group.root, file, group.number, [RECENT_CLICKS])
            found += [Ragged.from_arrow(column).values for column in recent.columns]
        return np.concatenate(found)

    def pages_of(self, ids: pa.Array | pa.ChunkedArray | None, rows: int) -> Array:
        if ids is None or not self._vocabulary.has_pages:
            return np.full(rows, UNKNOWN_PAGE)
        news = pc.index_in(ids, self._ids).fill_null(-1).to_numpy().astype(np.int64)
        pages = np.where((news >= 0) & self._has_article[news], news, UNKNOWN_ARTICLE)
        return np.where(np.asarray(ids.is_null()), NO_ARTICLE, pages)

    def lists(self, table: pa.Table) -> Lists:
        shown, history, recent = (
            Ragged.from_arrow(table[name]) for name in ("candidates", "history", RECENT_CLICKS)
        )
        return Lists(
            shown=shown,
            history=history.where(self._has_article[history.values]),
            recent=recent.where(self._has_article[recent.values]),
            pages=table[PAGE].to_numpy(),
            hours=table["time"].cast(pa.int64()).to_numpy() // MICROSECONDS_PER_HOUR % 24,
            context={n: table[f"value of {n}"].to_numpy() for n in self._vocabulary.context},
            counted=stored_signals(table, [*self._vocabulary.counted, *(s.name for s in IN_POOL)]),
            categories=self._categories,
        )

    def sample(self, split: str, most_candidates: int) -> list[pa.Table]:
        """Lists that can be learned from, drawn evenly from the days. Tables may differ in columns."""
        whole = row_groups(self._dataset.location, self._dataset.parts(split))
        groups = evenly_spread(whole, _MOST_ROW_GROUPS)
        sampled, room = [], most_candidates
        # The small ones come first, and leave the room that they do not need to the others.
        for number, group in enumerate(sorted(groups, key=lambda each: each.rows)):
            table = self.read(group)
            if weights := self._dataset.view_weights:
                table = table.append_column(LOOKS, group.looks(weights).to_arrow())
            rows = np.flatnonzero(self._is_usable(table))
            rows = rows[np.argsort(mix(number, rows))]
            filled = Ragged.from_arrow(table["candidates"]).lengths[rows].cumsum()
            if count := filled.searchsorted(room // (len(groups) - number), "right"):
                sampled.append(table.take(np.sort(rows[:count])))
                room -= filled[count - 1]
        return sampled

    def _is_usable(self, table: pa.Table) -> Array:
        labels = Ragged.from_arrow(table["labels"])
        clicks = np.bincount(labels.rows, labels.values, len(labels))
        is_usable: Array = (clicks > 0) & (clicks < labels.lengths)
        is_usable &= labels.lengths <= _LONGEST_LIST
        if self._vocabulary.is_sampled:
            # A drawn non-click is never a re-read, nor an article that nobody has clicked yet. A
            # click that is one of those would teach how the others were drawn.
            lists = self.lists(table)
            is_odd = lists.is_in_history | (lists.counted.get("exposure", 1) == 0)
            is_usable[lists.shown.rows[is_odd & (labels.values > 0)]] = False
        return is_usable


def with_short_histories(table: pa.Table, chosen: Array) -> pa.Table:
    """The chosen rows keep only a few of their latest clicks, as a cold reader would have."""
    history = Ragged.from_arrow(table["history"])
    few = _SHORT_HISTORIES[np.cumsum(chosen) % len(_SHORT_HISTORIES)]
    kept = latest(history, np.where(chosen, few, history.lengths)[history.rows])
    return table.set_column(table.column_names.index("history"), "history", kept.to_arrow())
