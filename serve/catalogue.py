"""The articles that a loaded model knows, with their vectors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.core.histories import HISTORY_LIMIT
from bigfair.core.ragged import Array, Ragged
from bigfair.serve.folder import NEWS_FILE, UNTITLED_FILE, ModelFolder


@dataclass(frozen=True)
class Catalogue:
    """It never changes, so a request in one thread is safe from an update in another."""

    rows: Mapping[str, int]
    titles: Sequence[str | None]  # None for an id that the logs named, but that has no article
    vectors: Tensor

    @classmethod
    def read(cls, folder: ModelFolder) -> "Catalogue":
        news = pa.concat_tables(map(folder.read, (NEWS_FILE, UNTITLED_FILE)))
        values = [chunk.to_numpy() for chunk in pc.list_flatten(news["vector"]).chunks]
        vectors = torch.from_numpy(np.concatenate(values)).view(news.num_rows, -1)
        rows = {news_id: row for row, news_id in enumerate(news["news_id"].to_pylist())}
        return cls(rows, news["title"].to_pylist(), vectors)

    @cached_property
    def ids(self) -> list[str]:
        return list(self.rows)

    @cached_property
    def has_article(self) -> Array:
        return np.array([title is not None for title in self.titles])

    def with_news(self, titles: Mapping[str, str], vectors: Tensor) -> "Catalogue":
        """An id that is here already gets the new title and vector."""
        rows = dict(self.rows)
        places = [rows.setdefault(news_id, len(rows)) for news_id in titles]
        added = len(rows) - len(self.rows)
        all_titles = [*self.titles, *[None] * added]
        for place, title in zip(places, titles.values(), strict=True):
            all_titles[place] = title
        all_vectors = torch.cat([self.vectors, vectors[:added]])
        all_vectors[places] = vectors
        return Catalogue(rows, all_titles, all_vectors)

    def find(self, ids: Iterable[object]) -> Array:
        """Each id's row, or -1."""
        return np.array([self.rows.get(each, -1) for each in as_ids(ids)], np.int64)

    def fed(self, histories: Iterable[Iterable[object]]) -> tuple[Ragged, int]:
        """As in training, the latest 50 clicks less those with no article. Also how many that is."""
        latest = [self.find(as_ids(history)[-HISTORY_LIMIT:]) for history in histories]
        lengths = np.array([len(rows) for rows in latest], np.int64)
        clicks = Ragged(np.concatenate([lengths[:0], *latest]), lengths)
        known = (clicks.values >= 0) & self.has_article[clicks.values]
        return clicks.where(known), int((~known).sum())


def as_ids(ids: Iterable[object]) -> list[str]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputError(f"{ids!r:.60} is not a list of news ids. Write one as ['N1', 'N2'].")
    return [str(each) for each in ids]
