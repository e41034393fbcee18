"""The articles that a loaded model knows, with their vectors."""

import itertools
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from bigfair.core.forks import lazy
from bigfair.core.hashing import keys_of
from bigfair.core.histories import HISTORY_LIMIT
from bigfair.core.ragged import Array
from bigfair.ranker.columns import numbers_of
from bigfair.ranker.pool import Shelf, has_title
from bigfair.serve.ranking.arguments import microseconds_now, microseconds_of, time_at
from bigfair.serve.ranking.encoders import Encoders
from bigfair.signals.facts import lengths_of
from bigfair.store.model import NEWS_FILE, UNTITLED_FILE, ModelFolder
from bigfair.store.tables import TIME, conformed


class Article(NamedTuple):
    news_id: str
    title: str
    category: str | None
    published: datetime | None  # or else when it was first shown, or added


class Columns(NamedTuple):
    """Each has a row for each article."""

    ids: Array
    titles: Array  # None for an id that the logs named, but that has no article
    categories: Array
    published: Array  # in microseconds since 1970, as floats; NaN if not known
    embargo: Array  # `published` where the publisher gave it, and else minus infinity
    keys: Array
    vectors: Array
    per_news: Array

    @classmethod
    def of(
        cls,
        ids: Sequence[str],
        titles: Sequence[str | None],
        categories: Sequence[str | None],
        published: Sequence[int | None],
        is_dated: Sequence[bool] | Array,
        vectors: Array,
        encoders: Encoders,
    ) -> "Columns":
        times = np.array(published, float)
        return cls(
            ids=np.array(ids, object),
            titles=np.array(titles, object),
            categories=np.array(categories, object),
            published=times,
            embargo=np.where(np.logical_and(is_dated, ~np.isnan(times)), times, -np.inf),
            keys=keys_of(ids),
            vectors=vectors,
            per_news=encoders.reader.per_news(vectors),
        )


class Catalogue:
    """It never changes, so a request in one thread is safe from an update in another."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.vectors: Tensor = torch.from_numpy(columns.vectors)
        self.has_article: Array = pd.notna(columns.titles)
        self._rows = {news_id: row for row, news_id in enumerate(columns.ids)}
        self._category_codes, self._category_names = pd.factorize(columns.categories)
        self._numbered: tuple[Sequence[str], Array] | None = None

    @classmethod
    def read(cls, folder: ModelFolder, encoders: Encoders) -> "Catalogue":
        tables = map(folder.read, (NEWS_FILE, UNTITLED_FILE))
        news = pa.concat_tables(tables, promote_options="default")
        values = [chunk.to_numpy() for chunk in pc.list_flatten(news["vector"]).chunks]
        published = conformed(news, pa.schema({"published": TIME}))[0].cast("int64").to_pylist()
        if "is_dated" in news.column_names:
            is_dated = news["is_dated"].to_numpy()
        else:  # Format 2 does not say. But no first view lies after the end of its logs.
            day = folder.record.popularity_day
            end = microseconds_of(str(day)) if day else microseconds_now()
            is_dated = np.array(published, float) >= end
        columns = Columns.of(
            ids=news["news_id"].to_pylist(),
            titles=news["title"].to_pylist(),
            categories=news["category"].to_pylist(),
            published=published,
            is_dated=is_dated,
            vectors=np.concatenate(values).reshape(len(news), -1),
            encoders=encoders,
        )
        return cls(columns)

    def __contains__(self, news_id: str) -> bool:
        return news_id in self._rows and bool(self.has_article[self._rows[news_id]])

    def article(self, news_id: str) -> Article | None:
        if news_id not in self:
            return None
        row, columns = self._rows[news_id], self.columns
        published = None if np.isnan(when := columns.published[row]) else time_at(int(when))
        return Article(news_id, columns.titles[row], columns.categories[row], published)

    def with_news(self, news: Columns) -> "Catalogue":
        """An id that is here already keeps its row, with the new values."""
        rows = self.find(news.ids)
        joined = [
            np.concatenate([ours, theirs[rows < 0]])
            for ours, theirs in zip(self.columns, news, strict=True)
        ]
        for ours, theirs in zip(joined, news, strict=True):
            ours[rows[rows >= 0]] = theirs[rows >= 0]
        return Catalogue(Columns(*joined))

    def without(self, ids: Iterable[str]) -> "Catalogue":
        if not len(rows := self.known_rows(ids)):
            return self
        return Catalogue(Columns(*(np.delete(column, rows, axis=0) for column in self.columns)))

    def find(self, ids: Iterable[str]) -> Array:
        """Each id's row, or -1."""
        return np.fromiter(map(self._rows.get, ids, itertools.repeat(-1)), np.int64)

    def rows_of_keys(self, keys: Array) -> Array:
        """Of those that are articles'."""
        if not len(keys):
            return keys
        rows = self.shelf.find(keys)
        rows = rows[rows >= 0]
        known: Array = rows[self.has_article[rows]]
        return known

    @lazy
    def lengths(self) -> Array:
        return lengths_of(self.columns.vectors)

    @lazy
    def shelf(self) -> Shelf:
        columns = self.columns
        available_from = np.where(has_title(columns.titles), columns.embargo, np.inf)
        return Shelf(columns.keys, columns.published, available_from)

    def is_dated(self, news_id: str) -> bool:
        """Whether its publisher gave its time."""
        return news_id in self and bool(np.isfinite(self.columns.embargo[self._rows[news_id]]))

    def category_numbers(self, known: Sequence[str]) -> Array:
        """Each article's place among the known categories, or NaN."""
        if self._numbered is None or self._numbered[0] is not known:
            numbers = numbers_of([*self._category_names, None], known)
            self._numbered = known, numbers[self._category_codes]
        return self._numbered[1]

    def known_rows(self, ids: Iterable[str]) -> Array:
        rows = self.find(ids)
        known: Array = rows[rows >= 0]
        return known

    def fed(self, history: Sequence[str]) -> tuple[Array, list[str]]:
        """As in training, the rows of the latest 50 clicks less those with no article, and those."""
        latest = history[-HISTORY_LIMIT:]
        rows = self.known_rows(latest)
        rows = rows[self.has_article[rows]]
        return rows, [] if len(rows) == len(latest) else [c for c in latest if c not in self]

    def is_in_categories(self, rows: Array, categories: Iterable[str]) -> Array:
        """In any letter case."""
        wanted = {name.casefold() for name in categories}
        codes = [
            code for code, name in enumerate(self._category_names) if name.casefold() in wanted
        ]
        return np.isin(self._category_codes[rows], codes)
