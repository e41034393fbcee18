"""The Python API of an exported model, and the counts that it starts from."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load

from bigfair.core.errors import InputError
from bigfair.core.hashing import keys_of
from bigfair.core.process import fork_safe_lock
from bigfair.core.ragged import Array
from bigfair.events.articles import data_text, plain_tags
from bigfair.events.ids import id_of
from bigfair.events.times import time_of
from bigfair.model.registry import load_plugins
from bigfair.recommend.arguments import (
    GivenLists,
    Texts,
    Time,
    as_events,
    as_id,
    as_ids,
    as_list,
    as_texts,
    by_id,
    is_missing,
    microseconds_now,
)
from bigfair.recommend.catalogue import Catalogue, Columns, ListedArticle
from bigfair.recommend.lists import Lister, Ranking
from bigfair.recommend.model import Encoders, RankingModel
from bigfair.recommend.request import Request
from bigfair.recommend.scoring import ReaderState, Scoring
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.events import Receipt
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.tallies import Tallies
from bigfair.signals.totals import (
    CLICK,
    HALF_LIVES,
    KINDS,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    SHORT_HALF_LIVES,
    VIEW,
    Totals,
)
from bigfair.store.location import Place
from bigfair.store.manifest import EPOCH
from bigfair.store.model import COUNTER_FILE, POPULARITY_FILE, ModelFolder
from bigfair.store.run import IdMap

Context = Mapping[str, object]

_USERS_AT_ONCE = 512
_INTERESTS_KEPT = 4_096
_STALE_HOURS = 6


class Recommender:
    """Ranks news for a history, which is a list of news ids, oldest first, and may be empty.

    One instance can serve many threads, also while it is updated, and works after a fork.

    Example:
        recommender = Recommender.load("out/model")
        recommender.add_news({"N-new": "Storm closes schools"})
        recommender.observe([{"news_id": "N-new", "time": datetime.now(UTC), "clicked": True}])
        best = recommender.recommend(history=["N55189", "N-new"], top=3)
    """

    def __init__(self, folder: ModelFolder, device: str = "cpu") -> None:
        self.record = record = folder.record
        self.encoders = encoders = Encoders(folder, device)
        users = IdMap.read(folder.location, record.maps.get("users"))
        self.model = RankingModel(encoders.scorer, users, encoders.size, folder.ranker())
        self.catalogue = Catalogue.read(folder, self.model)
        self.front_page = folder.front_page()
        delay, weights = record.popularity_delay_seconds, record.view_weights
        self.counter = PopularityCounter(_exported_tallies(folder), delay, Observations(), weights)
        self.counter.observed.rates.start_from(self.front_page.rates)
        self.interest_vector = lru_cache(_INTERESTS_KEPT)(
            lambda subject: encoders.news([subject], [None], [None]).numpy()[0]
        )
        self._given = GivenLists()
        self._lister: Lister | None = None
        self._updating = fork_safe_lock()

    @classmethod
    def load(
        cls, folder: Place, *, plugins: Iterable[str | os.PathLike[str]] = (), device: str = "cpu"
    ) -> "Recommender":
        """`plugins` are run first. `device` is where new titles are encoded."""
        opened = ModelFolder.open(folder)
        load_plugins(map(Path, plugins))
        return cls(opened, device)

    def __contains__(self, news_id: object) -> bool:
        """Whether the model has an article with this id."""
        return as_id(news_id) in self.catalogue

    def recommend(
        self,
        history: Iterable[str] = (),
        candidates: Iterable[str] | None = None,
        *,
        top: int | None = 10,
        user_id: str | None = None,
        time: Time | None = None,
        page: str | None = None,
        context: Context | None = None,
        **options: Any,
    ) -> Ranking:
        """The best candidates, best first. Without candidates, a front page from all articles.

        That has each story once, and none that is in the history or is not published yet.

        Args:
            top: How many, or None for all.
            user_id: Whose own views and clicks of the day count, as `observe` was told them.
            time: The moment whose counts and ages hold. By default now. Where the counts are old,
                the last ones are used, and the result's `counts_as_of` says of when.
            page: The id of the article being read. None on any other page.
            context: For a ranker, the reader's segments, as in {"device": "phone"}.
            options: Such as `interests`, `tags` and `explain`, as `help(api.recommend)` lists
                them. `skip_unknown=True` lists unknown ids, categories and tags in the result, and
                neither raises nor warns.
        """
        asked = {"time": time, "page": page, "context": context, **options}
        return self.recommend_many([history], candidates, top=top, user_ids=[user_id], **asked)[0]

    def recommend_many(
        self,
        histories: Iterable[Iterable[str]],
        candidates: Iterable[str] | None = None,
        *,
        top: int | None = 10,
        user_ids: Iterable[str | None] | None = None,
        time: Time | None = None,
        page: str | None = None,
        context: Context | None = None,
        **options: Any,
    ) -> list[Ranking]:
        """What `recommend` gives each of these readers, from the same candidates and context."""
        request = Request(candidates=candidates, top=top, page=page, context=context, **options)
        lister, now = self.lister_at(time)
        readers = self._readers(histories, user_ids, request, now)
        rankings = lister.rank([(reader, request) for reader in readers], now)
        if candidates is None:
            with self._updating:
                for reader, ranking in zip(readers, rankings, strict=True):
                    self._given.add(reader.user_id, [each.news_id for each in ranking])
        if rankings and not request.skip_unknown:
            _warn_of(any(each.unknown for each in rankings))
            for option, names in rankings[0].unknown_filters.items():
                warnings.warn(f"{option}: no article has {', '.join(names)}.", stacklevel=1)
        return rankings

    def rank(self, requests: Sequence[Request], lister: Lister, now: int) -> list[Ranking]:
        """For the service, where each request of a batch has its own options."""
        asked = [(self._reader(list(r.history), r.user_id, r, now), r) for r in requests]
        return lister.rank(asked, now)

    @torch.inference_mode()
    def score(
        self,
        history: Iterable[str],
        candidates: Iterable[str],
        *,
        user_id: str | None = None,
        time: Time | None = None,
        page: str | None = None,
        context: Context | None = None,
    ) -> Array:
        """The candidates' scores, in their order. A ranker's depend on the others in the list."""
        lister, now = self.lister_at(time)
        readers = self._readers([history], [user_id], Request(page=page, context=context), now)
        rows, _ = lister.catalogue.candidate_rows(as_ids(candidates), skip_unknown=False)
        batch = lister.scoring.encode(readers, now)
        _warn_of(any(batch.unknown_clicks))
        return lister.scoring.scores(batch, [rows])[0]

    def observe(self, events: Iterable[Mapping[str, Any]]) -> Receipt:
        """Learn from views and clicks. A front page does so at once.

        The scores of given candidates count each from the trained delay after its time.

        Args:
            events: One for each view, as mappings or as a pandas or Arrow table. Each has
                `news_id`, `time` and `clicked`, and perhaps `user_id`, `page`, `context`,
                `position` and `impression_id`, which for our own lists is their `request_id`.
                With that, an event that comes again counts once.
        """
        checked = as_events(events, self.catalogue.own_id)
        with self._updating:
            checked = list(map(self.catalogue.described, self._given.placed(checked)))
        unknown = self.catalogue.unknown(event.news_id for event in checked)
        return self.counter.observe(checked, microseconds_now(), unknown)

    def use_observations(self, observations: Observations) -> None:
        """For the service, which keeps what was observed across restarts and models."""
        old = self.counter
        self.counter = PopularityCounter(old.exported, old.delay, observations, old.view_weights)

    def add_news(
        self,
        titles: Mapping[str, str],
        categories: Mapping[str, str | None] | None = None,
        abstracts: Mapping[str, str | None] | None = None,
        published: Mapping[str, Time | None] | None = None,
        tags: Mapping[str, Iterable[str] | None] | None = None,
        data: Mapping[str, Mapping[str, object] | None] | None = None,
    ) -> None:
        """Take in articles by their ids, or new texts for known ones. Only this instance changes.

        Without a time, a known article keeps its own, and a new one counts as published now.
        Before a time that is given, an article is listed only if it is a candidate.
        """
        if not isinstance(titles, Mapping) or not all(isinstance(t, str) for t in titles.values()):
            raise InputError("add_news takes each id's title as text, as in {'N1': 'A title'}.")
        given = (titles, categories, abstracts, published, tags, data)
        fields = [by_id(each, self.catalogue.own_id) for each in given]
        ids = list(fields[0])
        *given_texts, times, tag_lists, records = (list(map(field.get, ids)) for field in fields)
        texts = as_texts(*given_texts)
        dates = list(map(self._published, ids, times))
        news = Columns.of(
            ids,
            *texts[:2],
            published=[time for time, _ in dates],
            is_dated=[is_dated for _, is_dated in dates],
            tags=[None if is_missing(t) else plain_tags(as_list(t, "tags")) for t in tag_lists],
            data=[None if is_missing(each) else data_text(each) for each in records],
            vectors=self.encoders.news(*texts).numpy(),
            model=self.model,
        )
        with self._updating:
            self.catalogue = self.catalogue.changed([], news)
        self.counter.observe([], microseconds_now(), arrived=news.keys.tolist())

    def remove_news(self, ids: Iterable[str]) -> None:
        """Forget these articles, in histories too. Ids that are not known are passed over."""
        listed = as_ids(ids)
        with self._updating:
            self.catalogue = self.catalogue.changed(listed)

    def list_news(self, ids: Iterable[str] | None = None) -> list[ListedArticle]:
        """All articles, or those of these ids, as (news_id, title, category, published)."""
        catalogue = self.catalogue
        wanted = catalogue.columns.ids[catalogue.has_article] if ids is None else as_ids(ids)
        return [article for article in map(catalogue.article, wanted) if article]

    def count_news(self) -> int:
        """How many articles the model has."""
        return int(self.catalogue.has_article.sum())

    def embed_news(
        self, titles: Sequence[str], categories: Texts | None = None, abstracts: Texts | None = None
    ) -> Array:
        """[titles, size]"""
        return self.encoders.news(*as_texts(titles, categories, abstracts)).numpy()

    def embed_histories(
        self, histories: Sequence[Iterable[str]], user_ids: Sequence[str | None] | None = None
    ) -> Array:
        """[histories, size]. Its dot product with an article's vector is the reader's interest.

        With `miner` it is the mean of the reader's interests, and only approximates that.
        """
        lister, now = self.lister_at(None)
        readers = self._readers(histories, user_ids, Request(), now)
        vectors = np.zeros((len(readers), self.encoders.size), np.float32)
        for first in range(0, len(readers), _USERS_AT_ONCE):
            some = slice(first, first + _USERS_AT_ONCE)
            batch = lister.scoring.encode(readers[some], now)
            vectors[some] = self.model.scorer.user_vectors(batch.encoded).numpy()
            _warn_of(any(batch.unknown_clicks))
        return vectors

    def lister_at(self, time: Time | None) -> tuple[Lister, int]:
        """The lister for that time, and the time in microseconds. The service calls this too."""
        now = microseconds_now() if time is None else time_of(time)
        counter, minute = self.counter, now // MICROSECONDS_PER_MINUTE
        stale = self._stale_since(counter, minute) if time is None else None
        counts, rates = counter.counts_at(stale or minute), counter.observed.rates
        as_of = stale and stale * MICROSECONDS_PER_MINUTE
        scoring = Scoring(self.model, self.catalogue, counts, rates, as_of)
        # Counts compare by identity, so a lister lasts until they are renewed.
        if not (lister := self._lister) or lister.scoring != scoring:
            lister = self._lister = Lister(scoring, self.front_page)
        return lister, now

    def _stale_since(self, counter: PopularityCounter, minute: int) -> int | None:
        """Once events have stopped, the minute whose counts are kept instead of fading to nothing."""
        newest, day = counter.newest_report_before(minute), self.record.popularity_day
        if day and self.record.counts_end_at_midnight and not counter.observed.tallies.open_days:
            newest = (day - EPOCH).days * MINUTES_PER_DAY - 1
        return None if newest is None or minute - newest <= 60 * _STALE_HOURS else newest + 1

    def _readers(self, histories: Any, users: Any, request: Request, now: int) -> list[ReaderState]:
        histories = as_list(histories, "histories")
        users = [None] * len(histories) if users is None else as_list(users, "user ids")
        if len(users) != len(histories):
            raise InputError(f"there are {len(histories)} histories, but {len(users)} user ids.")
        plain = zip(map(as_ids, histories), map(id_of, users), strict=True)
        return [self._reader(history, user_id, request, now) for history, user_id in plain]

    def _reader(self, clicks: list[str], user: str | None, asked: Request, now: int) -> ReaderState:
        observed, context = self.counter.observed, dict(asked.context or {})
        visit = observed.visit(user, now)
        seen = observed.seen_by(user)
        interests = list(map(self.interest_vector, asked.interests or ()))
        return ReaderState(clicks, user, visit, asked.page, context, seen, interests)

    def _published(self, news_id: str, time: Time | None) -> tuple[float, bool]:
        """An added article's time, and whether that is the publisher's."""
        if not is_missing(time):
            return time_of(time), True
        if (row := (catalogue := self.catalogue).row_of(news_id)) is None:
            return microseconds_now(), False
        return catalogue.columns.published[row], catalogue.columns.is_dated[row]


def _warn_of(unknown_clicks: bool) -> None:
    if unknown_clicks:
        # It names no id, so Python shows it once and not for each request.
        warnings.warn("clicks on ids with no article are left out. See add_news.", stacklevel=1)


def _exported_tallies(folder: ModelFolder) -> Tallies:
    if not (day := folder.record.popularity_day):
        return Tallies()
    if COUNTER_FILE in folder.record.digests:
        return Tallies.from_arrays(load(folder.file(COUNTER_FILE).read()))
    # The first exports have only that midnight's sums, which then stand for the day before it.
    table = folder.read(POPULARITY_FILE).to_pandas()
    keys, rows = np.unique(keys_of(table["news_id"].tolist()), return_index=True)
    sums = np.zeros((len(table), len(KINDS), len(HALF_LIVES)))
    for kind, name in ((CLICK, "clicks"), (VIEW, "views")):
        columns = [name, *(f"{name}_{half_life}" for half_life in SHORT_HALF_LIVES)]
        sums[:, kind] = table.reindex(columns=columns, fill_value=0)
    first_minute = (-60 * table["age_hours"].to_numpy()).round().astype(np.int64)
    totals = Totals(keys, first_minute[rows], sums[rows])
    return Tallies(closed_days={(day - EPOCH).days - 1: totals.days_later(-1)})
