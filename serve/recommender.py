"""The Python API of an exported model."""

import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.core.popularity import SIGNALS
from bigfair.core.ragged import Array, Ragged
from bigfair.model.registry import load_plugins
from bigfair.serve.catalogue import Catalogue, as_ids
from bigfair.serve.counts import Counts, counts_in, signals_from
from bigfair.serve.encoders import Encoders
from bigfair.serve.folder import POPULARITY_FILE, ModelFolder
from bigfair.store.location import Place

_USERS_AT_ONCE = 512


class Recommendation(NamedTuple):
    news_id: str
    score: float
    title: str | None


class Recommender:
    """Ranks news for a history, which is a list of news ids, oldest first, and may be empty.

    Only LSTUR makes use of a `user_id`. One instance can serve many threads, also while updated.
    """

    def __init__(self, encoders: Encoders, catalogue: Catalogue) -> None:
        self._encoders, self._updating = encoders, threading.Lock()
        self._signals: tuple[list[str], Array] = [], signals_from({})
        self._publish(catalogue)

    @classmethod
    def load(
        cls, folder: Place, *, plugins: Iterable[str | os.PathLike[str]] = (), device: str = "cpu"
    ) -> "Recommender":
        """`plugins` are run first. `device` is where new titles are encoded."""
        opened = ModelFolder.open(folder)
        load_plugins(map(Path, plugins))
        recommender = cls(Encoders(opened, device), Catalogue.read(opened))
        if opened.record.popularity_day:
            recommender.set_popularity(counts_in(opened.read(POPULARITY_FILE)))
        return recommender

    def __contains__(self, news_id: object) -> bool:
        """Whether the model has an article with this id."""
        catalogue, _ = self._state
        row = catalogue.rows.get(str(news_id))
        return row is not None and catalogue.titles[row] is not None

    def recommend(
        self,
        history: Iterable[str] = (),
        candidates: Iterable[str] | None = None,
        *,
        top: int | None = 10,
        user_id: str | None = None,
    ) -> list[Recommendation]:
        """The best candidates, best first. By default all articles but those of the history."""
        if top is not None and top < 1:
            raise InputError(f"top is {top}. Ask for at least 1.")
        (catalogue, appeal), history = self._state, as_ids(history)
        if candidates is None:
            unread, read = catalogue.has_article.copy(), catalogue.find(history)
            unread[read[read >= 0]] = False
            rows = np.flatnonzero(unread)
            scores = self._scores(catalogue, appeal, history, slice(None), user_id)[rows]
        else:
            rows = _rows_of(catalogue, dict.fromkeys(as_ids(candidates)))
            scores = self._scores(catalogue, appeal, history, rows, user_id)
        best = _best(scores, top)
        return [
            Recommendation(catalogue.ids[row], score, catalogue.titles[row])
            for row, score in zip(rows[best].tolist(), scores[best].tolist(), strict=True)
        ]

    def score(
        self, history: Iterable[str], candidates: Iterable[str], *, user_id: str | None = None
    ) -> Array:
        """The candidates' scores, in their order."""
        catalogue, appeal = self._state
        return self._scores(catalogue, appeal, history, _rows_of(catalogue, candidates), user_id)

    def add_news(
        self, titles: Mapping[str, str], categories: Mapping[str, str] | None = None
    ) -> None:
        """Take in articles by their ids, or new titles for known ones. Only this instance changes."""
        if not isinstance(titles, Mapping) or not all(isinstance(t, str) for t in titles.values()):
            raise InputError("add_news takes each id's title as text, as in {'N1': 'A title'}.")
        named = [(categories or {}).get(news_id) for news_id in titles]
        vectors = self._encoders.news(list(titles.values()), named)
        with self._updating:
            by_id = {str(news_id): title for news_id, title in titles.items()}
            self._publish(self._state[0].with_news(by_id, vectors))

    def set_popularity(self, counts: Counts) -> None:
        """Replace all counts. Each id has (clicks, views) or (clicks, views, age_hours).

        An article without counts is one that nobody has seen. Those of an id that is not known
        yet apply once `add_news` brings it.
        """
        if not self._encoders.popularity:
            raise InputError("this model has no use for counts. Train one with --popularity.")
        signals = as_ids(counts), signals_from(counts)
        with self._updating:
            self._signals = signals
            self._publish(self._state[0])

    def embed_news(
        self, titles: Sequence[str], categories: Sequence[str | None] | None = None
    ) -> Array:
        """[titles, size]"""
        if isinstance(titles, str) or (categories is not None and len(categories) != len(titles)):
            raise InputError("embed_news takes a list of titles, and perhaps as many categories.")
        named = [None] * len(titles) if categories is None else list(categories)
        return self._encoders.news(list(titles), named).numpy()

    def embed_histories(
        self, histories: Sequence[Iterable[str]], user_ids: Sequence[str | None] | None = None
    ) -> Array:
        """[histories, size]. Its dot product with an article's vector is the reader's interest."""
        if user_ids is not None and len(user_ids) != len(histories):
            raise InputError(f"there are {len(histories)} histories, but {len(user_ids)} user ids.")
        catalogue, _ = self._state
        ids = [None] * len(histories) if user_ids is None else list(user_ids)
        fed, users = _fed(catalogue, histories), torch.zeros(len(ids), self._encoders.size)
        for first in range(0, len(ids), _USERS_AT_ONCE):
            some = slice(first, first + _USERS_AT_ONCE)
            clicks = fed.take(np.arange(len(ids))[some])
            users[some] = self._encoders.users(catalogue.vectors, clicks, ids[some])
        return users.numpy()

    def _publish(self, catalogue: Catalogue) -> None:
        """One assignment, so that a request sees a catalogue with the appeal that belongs to it."""
        appeal = torch.zeros(0)
        if mix := self._encoders.popularity:
            ids, given = self._signals
            rows, signals = catalogue.find(ids), np.zeros((len(catalogue.rows), len(SIGNALS)))
            signals[rows[rows >= 0]] = given[rows >= 0]
            appeal = mix.appeal(torch.from_numpy(signals))
        self._state = catalogue, appeal

    def _scores(
        self,
        catalogue: Catalogue,
        appeal: Tensor,
        history: Iterable[str],
        rows: Array | slice,
        user_id: str | None,
    ) -> Array:
        clicks = _fed(catalogue, [history])
        [user] = self._encoders.users(catalogue.vectors, clicks, [user_id])
        scores: Tensor = catalogue.vectors[rows] @ user
        if mix := self._encoders.popularity:
            personal, popular = mix.weights(torch.tensor(len(clicks.values)))
            scores = personal * scores + popular * appeal[rows]
        return scores.numpy()


def _fed(catalogue: Catalogue, histories: Iterable[Iterable[str]]) -> Ragged:
    clicks, left_out = catalogue.fed(histories)
    if left_out:
        # It names no id, so Python shows it once and not for each request.
        warnings.warn("clicks on ids with no article are left out. See add_news.", stacklevel=1)
    return clicks


def _rows_of(catalogue: Catalogue, candidates: Iterable[str]) -> Array:
    rows = catalogue.find(ids := as_ids(candidates))
    if len(unknown := np.flatnonzero(rows < 0)):
        raise InputError(
            f"the model does not know {len(unknown):,} of the candidates, such as "
            f"{ids[unknown[0]]!r}.\nGive it their titles, with add_news or --news."
        )
    return rows


def _best(scores: Array, top: int | None) -> Array:
    """The places of the highest scores. Of tied ones the earlier comes first."""
    places = np.arange(len(scores))
    if top is not None and top < len(scores):
        places = np.flatnonzero(scores >= np.partition(scores, -top)[-top])
    return places[np.argsort(-scores[places], kind="stable")][:top]
