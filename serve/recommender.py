"""The Python API of an exported model."""

import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.core.popularity import with_own_counts
from bigfair.core.ragged import Array, Ragged
from bigfair.model.registry import load_plugins
from bigfair.serve.catalogue import Catalogue, as_ids
from bigfair.serve.counts import Counts, CountTable, Today, counts_in, own_counts_in
from bigfair.serve.encoders import Encoders, Texts
from bigfair.serve.folder import POPULARITY_FILE, ModelFolder
from bigfair.store.location import Place

_USERS_AT_ONCE = 512


class Recommendation(NamedTuple):
    news_id: str
    score: float
    title: str | None


@dataclass(frozen=True)
class _State:
    """It is replaced whole, so that a request sees a catalogue with the popularity of its rows."""

    catalogue: Catalogue
    mix_inputs: Array
    appeal: Tensor | None  # for a reader who has met none of them today


class Recommender:
    """Ranks news for a history, which is a list of news ids, oldest first, and may be empty.

    Only LSTUR makes use of a `user_id`. One instance can serve many threads, also while updated.

    Example:
        recommender = Recommender.load("out/model")
        recommender.add_news({"N-new": "Storm closes schools"})
        best = recommender.recommend(history=["N55189", "N-new"], top=3)
    """

    def __init__(self, encoders: Encoders, catalogue: Catalogue) -> None:
        self._encoders = encoders
        self._scorer = encoders.scorer
        self._updating = threading.Lock()
        self._counts = CountTable.of({})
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
        catalogue = self._state.catalogue
        row = catalogue.rows.get(str(news_id))
        return row is not None and catalogue.titles[row] is not None

    def recommend(
        self,
        history: Iterable[str] = (),
        candidates: Iterable[str] | None = None,
        *,
        top: int | None = 10,
        user_id: str | None = None,
        today: Today | None = None,
    ) -> list[Recommendation]:
        """The best candidates, best first. By default all articles but those of the history.

        `today` maps ids to this reader's own (views, clicks) from midnight, UTC, up to the
        popularity delay that the model was trained with.
        """
        if top is not None and top < 1:
            raise InputError(f"top is {top}. Ask for at least 1.")
        state, history = self._state, as_ids(history)
        catalogue = state.catalogue
        if candidates is None:
            unread, read = catalogue.has_article.copy(), catalogue.find(history)
            unread[read[read >= 0]] = False
            rows = np.flatnonzero(unread)
            scores = self._scores(state, history, slice(None), user_id, today)[rows]
        else:
            rows = _rows_of(catalogue, dict.fromkeys(as_ids(candidates)))
            scores = self._scores(state, history, rows, user_id, today)
        best = _best(scores, top)
        return [
            Recommendation(catalogue.ids[row], score, catalogue.titles[row])
            for row, score in zip(rows[best].tolist(), scores[best].tolist(), strict=True)
        ]

    def score(
        self,
        history: Iterable[str],
        candidates: Iterable[str],
        *,
        user_id: str | None = None,
        today: Today | None = None,
    ) -> Array:
        """The candidates' scores, in their order."""
        state = self._state
        return self._scores(state, history, _rows_of(state.catalogue, candidates), user_id, today)

    def add_news(
        self,
        titles: Mapping[str, str],
        categories: Mapping[str, str] | None = None,
        abstracts: Mapping[str, str] | None = None,
    ) -> None:
        """Take in articles by their ids, or new texts for known ones. Only this instance changes."""
        if not isinstance(titles, Mapping) or not all(isinstance(t, str) for t in titles.values()):
            raise InputError("add_news takes each id's title as text, as in {'N1': 'A title'}.")
        more = ([(field or {}).get(each) for each in titles] for field in (categories, abstracts))
        vectors = self._encoders.news(list(titles.values()), *more)
        with self._updating:
            by_id = {str(news_id): title for news_id, title in titles.items()}
            self._publish(self._state.catalogue.with_news(by_id, vectors))

    def set_popularity(self, counts: Counts) -> None:
        """Replace all counts. Each id has (clicks, views) or (clicks, views, age_hours).

        Best is (clicks, views, age_hours, clicks_3h, views_3h, clicks_30m, views_30m), whose last
        four halve in those times. An article without counts is one that nobody has seen. Those of
        an id that is not known yet apply once `add_news` brings it.
        """
        if not self._scorer.popularity:
            raise InputError("this model has no use for counts. Train one with --popularity.")
        table = CountTable.of(counts)
        with self._updating:
            self._counts = table
            self._publish(self._state.catalogue)

    def embed_news(
        self, titles: Sequence[str], categories: Texts | None = None, abstracts: Texts | None = None
    ) -> Array:
        """[titles, size]"""
        more = [[None] * len(titles) if f is None else list(f) for f in (categories, abstracts)]
        if isinstance(titles, str) or any(len(field) != len(titles) for field in more):
            raise InputError(
                "embed_news takes a list of titles, and perhaps as many categories and abstracts."
            )
        return self._encoders.news(list(titles), *more).numpy()

    def embed_histories(
        self, histories: Sequence[Iterable[str]], user_ids: Sequence[str | None] | None = None
    ) -> Array:
        """[histories, size]. Its dot product with an article's vector is the reader's interest.

        With `miner` it is the mean of the reader's interests, and only approximates that.
        """
        if user_ids is not None and len(user_ids) != len(histories):
            raise InputError(f"there are {len(histories)} histories, but {len(user_ids)} user ids.")
        catalogue = self._state.catalogue
        ids = [None] * len(histories) if user_ids is None else list(user_ids)
        fed, users = _fed(catalogue, histories), torch.zeros(len(ids), self._encoders.size)
        for first in range(0, len(ids), _USERS_AT_ONCE):
            some = slice(first, first + _USERS_AT_ONCE)
            clicks = fed.take(np.arange(len(ids))[some])
            readers = self._encoders.readers(catalogue.vectors, clicks, ids[some])
            users[some] = self._scorer.user_vectors(readers)
        return users.numpy()

    def _publish(self, catalogue: Catalogue) -> None:
        articles = len(catalogue.rows) if self._scorer.popularity else 0
        inputs = self._counts.mix_inputs(catalogue.find(self._counts.ids), articles)
        self._state = _State(catalogue, inputs, self._scorer.appeal(torch.from_numpy(inputs)))

    def _scores(
        self,
        state: _State,
        history: Iterable[str],
        rows: Array | slice,
        user_id: str | None,
        today: Today | None,
    ) -> Array:
        vectors = state.catalogue.vectors
        reader = self._encoders.readers(vectors, _fed(state.catalogue, [history]), [user_id])
        appeal = state.appeal if today is None else self._appeal_after(today, state)
        shown = None if appeal is None else appeal[rows]
        return self._scorer.of_one(reader, vectors[rows], shown).numpy()

    def _appeal_after(self, today: Today, state: _State) -> Tensor | None:
        own, met = own_counts_in(today), state.catalogue.find(today)
        if state.appeal is None or not self._scorer.popularity:
            return None
        inputs = with_own_counts(state.mix_inputs[met[met >= 0]], own[met >= 0])
        appeal = state.appeal.clone()
        appeal[met[met >= 0]] = self._scorer.popularity.appeal(torch.from_numpy(inputs))
        return appeal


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
