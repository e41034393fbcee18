"""The articles that a loaded model knows, with their vectors."""

import copy
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError, unreadable
from bigfair.core.hashing import keys_of
from bigfair.core.process import lazy
from bigfair.core.ragged import HISTORY_LIMIT, Array
from bigfair.events.ids import id_of
from bigfair.events.times import time_at
from bigfair.inputs.rows import plain_value
from bigfair.recommend.model import RankingModel
from bigfair.recommend.ranker.columns import numbers_of
from bigfair.recommend.ranker.pool import ArticleIndex, has_title
from bigfair.signals.facts import lengths_of
from bigfair.signals.live.events import Event
from bigfair.signals.live.rates import category_key
from bigfair.store.migrations import news_with_dates
from bigfair.store.model import NEWS_FILE, UNTITLED_FILE, ModelFolder
from bigfair.store.tables import TAGS_AND_DATA, TIME, conformed

_MOST_EMPTY_SHARE = 0.25  # of the rows. Past that, the rest are copied once.


class ListedArticle(NamedTuple):
    news_id: str
    title: str
    category: str | None
    published: datetime | None  # or else when it was first shown, or added


class Pin(NamedTuple):
    news_id: str
    place: int  # from 1
    until: float  # in microseconds, and perhaps infinite


class Columns(NamedTuple):
    """Each has a row for each article."""

    ids: Array  # None in a row whose article was removed, or has a later row
    titles: Array  # None also for an id that the logs named, but that has no article
    categories: Array
    category_keys: Array  # as the click rates know them
    category_numbers: Array  # as the ranker knows them, or NaN
    tags: Array  # each a list, or None
    data: Array  # each a JSON object's text, or None
    published: Array  # in microseconds since 1970, as floats; NaN if not known
    is_dated: Array  # whether the publisher gave that time
    available_from: Array  # infinite for what is shown only if it is a candidate
    keys: Array
    lengths: Array  # of the vectors
    per_news: Array
    vectors: Array

    @classmethod
    def of(
        cls,
        ids: Sequence[str],
        titles: Sequence[str | None],
        categories: Sequence[str | None],
        published: Sequence[float | None] | Array,
        is_dated: Sequence[bool] | Array,
        vectors: Array,
        model: RankingModel,
        tags: Sequence[list[str] | None] = (),
        data: Sequence[str | None] = (),
    ) -> "Columns":
        times = np.array(published, float)
        is_dated = np.logical_and(is_dated, ~np.isnan(times))
        embargo = np.where(is_dated, times, -np.inf)
        codes, names = pd.factorize(np.array(categories, object))
        distinct = [*names, None]  # The code of a missing one is -1.
        return cls(
            ids=np.array(ids, object),
            titles=np.array(titles, object),
            categories=np.array(categories, object),
            category_keys=np.take(list(map(category_key, distinct)), codes),
            category_numbers=numbers_of(distinct, model.vocabulary.categories)[codes],
            tags=np.fromiter(tags or [None] * len(ids), object),
            data=np.array(data or [None] * len(ids), object),
            published=times,
            is_dated=is_dated,
            available_from=np.where(has_title(titles), embargo, np.inf),
            keys=keys_of(ids),
            lengths=lengths_of(vectors),
            per_news=model.per_news(vectors),
            vectors=vectors,
        )


class _Rows(dict[str, int]):
    """Ids are first tried as written, since MIND and earlier releases have such ones as 7.0."""

    def __missing__(self, news_id: str) -> int:
        return self.get(plain_value(news_id) or "", -1)


class NameIndex:
    """The rows that have each category, or each tag, in any letter case."""

    def __init__(self, names: pa.Array, rows: Array, articles: int) -> None:
        """A row comes once for each of its names."""
        encoded, self._articles = names.dictionary_encode(), articles
        codes = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
        self._rows, self._bounds = rows[codes.argsort()], np.append(0, np.bincount(codes).cumsum())
        self._codes: dict[str, list[int]] = {}
        for code, name in enumerate(encoded.dictionary.to_pylist()):
            self._codes.setdefault(name.strip().casefold(), []).append(code)

    def look_up(self, names: Iterable[str]) -> tuple[Array, list[str]]:
        """Whether each row of the catalogue has any of the names, and those that no row has."""
        codes = {name: self._codes.get(name.strip().casefold(), ()) for name in names}
        found = np.zeros(self._articles, bool)
        for code in set().union(*codes.values()):
            found[self._rows[self._bounds[code] : self._bounds[code + 1]]] = True
        return found, [name for name in codes if not codes[name]]


class _Vectors:
    """Rows are only ever appended, so a catalogue can share them with the next."""

    def __init__(self, *blocks: Array) -> None:
        """It has room for as many again, which takes no memory until it is written."""
        self._used = sum(map(len, blocks))
        self.array = np.empty((2 * self._used, blocks[0].shape[1]), np.float32)
        np.concatenate(blocks, out=self.array[: self._used])

    def append(self, more: Array, after: int) -> bool:
        """False if there is no room, or if another catalogue has appended its own there."""
        if fits := after == self._used and after + len(more) <= len(self.array):
            self._used += len(more)
            self.array[after : self._used] = more
        return fits


class Catalogue:
    """It never changes, so a request in one thread is safe from an update in another."""

    def __init__(
        self, columns: Columns, rows: _Rows | None = None, shared: _Vectors | None = None
    ) -> None:
        self.columns = columns
        self.has_article: Array = pd.notna(columns.titles)
        self.blocked: frozenset[str] = frozenset()
        self.is_blocked: Array | None = None
        self.pins: Sequence[Pin] = ()
        self._rows = rows or _Rows(zip(columns.ids, range(len(columns.ids)), strict=True))
        self._shared = shared

    @classmethod
    def read(cls, folder: ModelFolder, model: RankingModel) -> "Catalogue":
        wanted = ["news_id", "title", "category", "vector", "published", "is_dated", *TAGS_AND_DATA]
        tables = [folder.read(name, wanted) for name in (NEWS_FILE, UNTITLED_FILE)]
        news = pa.concat_tables(tables, promote_options="default")
        news = news_with_dates(news, folder.record.popularity_day)
        values = [chunk.to_numpy() for chunk in pc.list_flatten(news["vector"]).chunks]
        if sum(map(len, values)) != len(news) * (size := model.size):
            raise unreadable(folder.location / NEWS_FILE, "it belongs to another export")
        shared = _Vectors(*(each.reshape(-1, size) for each in values))
        columns = Columns.of(
            ids=news["news_id"].to_pylist(),
            titles=news["title"].to_pylist(),
            categories=news["category"].to_pylist(),
            published=news["published"].cast(TIME).cast("int64").to_pylist(),
            is_dated=news["is_dated"].to_numpy(),
            vectors=shared.array[: len(news)],
            model=model,
            **conformed(news, pa.schema(TAGS_AND_DATA)).to_pydict(),
        )
        blocked = tables[1].filter(pc.is_valid(tables[1]["title"]))["news_id"]
        return cls(columns, shared=shared).with_rules(blocked.to_pylist(), ())

    def __contains__(self, news_id: str) -> bool:
        return self.row_of(news_id) is not None

    def row_of(self, news_id: str) -> int | None:
        """None if the id has no article."""
        return row if (row := self._rows[news_id]) >= 0 and self.has_article[row] else None

    def own_id(self, news_id: str) -> str:
        """The id that this article has, or will have once it is added."""
        if (row := self._rows[news_id]) >= 0:
            return str(self.columns.ids[row])
        if not (plain := id_of(news_id)):
            raise InputError(f"{news_id!r} stands for a missing value. Give the article's id.")
        return plain

    def article(self, news_id: str) -> ListedArticle | None:
        if (row := self.row_of(news_id)) is None:
            return None
        ids, titles, categories, *_ = self.columns
        published = None if np.isnan(time := self.columns.published[row]) else time_at(int(time))
        return ListedArticle(ids[row], titles[row], categories[row], published)

    def changed(self, removed: Iterable[str], news: Columns | None = None) -> "Catalogue":
        """`news` get the last rows, also where their ids are here already. No vector is copied."""
        news = news or Columns(*(column[:0] for column in self.columns))
        gone = self.known_rows([*removed, *news.ids])
        count = len(self.columns.ids)
        if not len(gone) and not len(news.ids):
            return self
        rows, total = _Rows(self._rows), count + len(news.ids)
        for news_id in self.columns.ids[gone]:
            rows.pop(news_id, None)
        rows.update(zip(news.ids, range(count, total), strict=True))
        shared, vectors = self._shared, self.columns.vectors
        if len(news.ids) and not (shared and shared.append(news.vectors, after=count)):
            shared = _Vectors(vectors, news.vectors)
        small = map(np.concatenate, zip(self.columns[:-1], news[:-1], strict=True))
        columns = Columns._make([*small, shared.array[:total] if shared else vectors])
        for column in (columns.ids, columns.titles, columns.categories, columns.tags):
            column[gone] = None
        columns.keys[gone], columns.available_from[gone] = -1, np.inf
        if total - len(rows) > _MOST_EMPTY_SHARE * total:
            kept = pd.notna(columns.ids)
            changed = Catalogue(Columns(*(column[kept] for column in columns)))
        else:
            changed = Catalogue(columns, rows, shared)
        return changed.with_rules(self.blocked, self.pins)

    def with_rules(self, blocked: Iterable[str], pins: Iterable[Pin]) -> "Catalogue":
        """Of two pins on one place, the later holds it."""
        ruled = copy.copy(self)
        ruled.blocked = frozenset(blocked)
        ruled.is_blocked, ruled.pins = None, [pin for pin in pins if pin.news_id in self]
        if len(rows := self.known_rows(ruled.blocked)):
            ruled.is_blocked = np.zeros(len(self.columns.ids), bool)
            ruled.is_blocked[rows] = True
        return ruled

    def find(self, ids: Iterable[str]) -> Array:
        """Each id's row, or -1."""
        return np.fromiter(map(self._rows.__getitem__, ids), np.int64)

    def rows_of_keys(self, keys: Array) -> Array:
        """The rows of the keys that have an article."""
        if not len(keys):
            return keys
        rows = self.article_index.find(keys)
        rows = rows[rows >= 0]
        return rows.compress(self.has_article[rows])

    @lazy
    def article_index(self) -> ArticleIndex:
        return ArticleIndex(self.columns.keys, self.columns.published, self.columns.available_from)

    @lazy
    def categories(self) -> NameIndex:
        names = pa.array(self.columns.categories, pa.string(), from_pandas=True)
        return NameIndex(names, np.arange(len(names)), len(names))

    @lazy
    def tags(self) -> NameIndex:
        lists = pa.array(self.columns.tags, TAGS_AND_DATA["tags"])
        return NameIndex(lists.flatten(), lists.value_parent_indices().to_numpy(), len(lists))

    def described(self, event: Event) -> Event:
        """With what the click rates need to know of its article."""
        if (row := self._rows[event.news_id]) < 0:
            return event
        published = None if np.isnan(time := self.columns.published.item(row)) else int(time)
        return event._replace(category=self.columns.category_keys.item(row), published=published)

    def known_rows(self, ids: Iterable[str]) -> Array:
        rows = self.find(ids)
        return rows.compress(rows >= 0)

    def candidate_rows(self, ids: Sequence[str], skip_unknown: bool) -> tuple[Array, list[str]]:
        """The rows of those that are known, and the other ids."""
        rows = self.known_rows(ids)
        unknown = [each for each in ids if self._rows[each] < 0] if len(rows) < len(ids) else []
        if unknown and not skip_unknown:
            raise InputError(
                f"the model does not know {len(unknown):,} of the candidates, such as "
                f"{unknown[0]!r}.\nGive it their titles, with add_news or --news."
            )
        return rows, unknown

    def unknown(self, ids: Iterable[str]) -> set[str]:
        return {news_id for news_id in ids if news_id not in self._rows}

    def history_rows(self, history: Sequence[str]) -> tuple[Array, list[str]]:
        """The rows of the latest 50 clicks, as in training, and the ids among them with no article."""
        latest = history[-HISTORY_LIMIT:]
        rows = self.known_rows(latest)
        rows = rows[self.has_article[rows]]
        return rows, [] if len(rows) == len(latest) else [c for c in latest if c not in self]
