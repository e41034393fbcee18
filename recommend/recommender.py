"""The Python API of an exported model."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.process import fork_safe_lock
from bigfair.core.ragged import Array
from bigfair.events.articles import plain_text
from bigfair.events.ids import id_of
from bigfair.events.times import time_of
from bigfair.model.registry import load_plugins
from bigfair.recommend.arguments import (
    Events,
    Time,
    as_context,
    as_events,
    as_id,
    as_ids,
    as_list,
    as_optional_id,
    as_texts,
    by_id,
    is_missing,
    microseconds_now,
)
from bigfair.recommend.catalogue import Catalogue, Columns, ListedArticle
from bigfair.recommend.choice import ListKeywords, ListOptions, Request
from bigfair.recommend.counts import exported_tallies, stale_since
from bigfair.recommend.encoders import Encoders, Texts
from bigfair.recommend.given import GivenLists
from bigfair.recommend.lists import Lister, Ranking
from bigfair.recommend.scoring import RankingModel, ReaderState, Scoring
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.events import Receipt
from bigfair.signals.live.observations import Observations
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE
from bigfair.store.location import Place
from bigfair.store.model import ModelFolder

Context = Mapping[str, object]

_USERS_AT_ONCE = 512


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
        self.encoders = Encoders(folder, device)
        self.catalogue = Catalogue.read(folder, self.encoders.reader)
        delay, weights = record.popularity_delay_seconds, record.view_weights
        self.counter = PopularityCounter(exported_tallies(folder), delay, Observations(), weights)
        self.model = RankingModel(self.encoders.reader, folder.ranker(), folder.front_page())
        self.counter.observed.rates.start_from(self.model.front_page.rates)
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
        **options: Unpack[ListKeywords],
    ) -> Ranking:
        """The best candidates, best first. Without candidates, a front page from all articles.

        That has each story once, and none that is in the history or is not published yet.

        Args:
            top: How many, or None for all.
            user_id: Whose own views and clicks of the day count, as `observe` was told them.
            time: The moment whose counts and ages hold. By default now. Where the counts are old,
                the last ones are used, and the result's `counts_as_of` says of when.
            page: For a ranker, the id of the article being read. None on any other page.
            context: For a ranker, the reader's segments, as in {"device": "phone"}.
            exclude: Ids to leave out.
            categories: Only articles of these.
            exclude_categories: No articles of these.
            similar_to: An article's id, to get live stories that are related to it.
            max_age_hours: Only articles that were published, or first shown, no longer ago.
            skip_read: Leave out the history's articles. By default only without `candidates`.
            skip_unknown: List unknown candidates in the result's `unknown`, and do not raise.
            variety: From 0 to 1, how much to favour articles that are unlike each other and
                little shown.
            explain: Give the result's `explanations`: each score by group of signals, and the
                past click that is closest to the story.
        """
        choice = ListOptions(candidates, top, **options)
        lister, now = self.lister_at(time)
        reader = self._reader(now, history, user_id, page, context)
        [ranking] = lister.rank([(reader, choice)], now)
        self._note_given([reader], [ranking], choice)
        _warn_of(ranking.unknown and not choice.skip_unknown)
        return ranking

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
        **options: Unpack[ListKeywords],
    ) -> list[Ranking]:
        """What `recommend` gives each of these readers, from the same candidates and context."""
        choice = ListOptions(candidates, top, **options)
        lister, now = self.lister_at(time)
        readers = self._readers(now, histories, user_ids, page, context)
        rankings = lister.rank([(reader, choice) for reader in readers], now)
        self._note_given(readers, rankings, choice)
        _warn_of(any(each.unknown for each in rankings) and not choice.skip_unknown)
        return rankings

    def rank(self, requests: Sequence[Request], lister: Lister, now: int) -> list[Ranking]:
        """For the service, where each request of a batch has its own options."""
        readers = [self._reader(now, r.history, r.user_id, r.page, r.context) for r in requests]
        return lister.rank(
            [(r, each.choice) for r, each in zip(readers, requests, strict=True)], now
        )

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
        reader = self._reader(now, history, user_id, page, context)
        scores, unknown_clicks = lister.score(reader, as_ids(candidates), now)
        _warn_of(unknown_clicks)
        return scores

    def observe(self, events: Events) -> Receipt:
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
    ) -> None:
        """Take in articles by their ids, or new texts for known ones. Only this instance changes.

        Without a time, a known article keeps its own, and a new one counts as published now.
        Before a time that is given, an article is listed only if it is a candidate.
        """
        if not isinstance(titles, Mapping) or not all(isinstance(t, str) for t in titles.values()):
            raise InputError("add_news takes each id's title as text, as in {'N1': 'A title'}.")
        *fields, times = (
            by_id(each, self.catalogue.own_id)
            for each in (titles, categories, abstracts, published)
        )
        ids = list(fields[0])
        texts = _plain(*(as_texts([field.get(each) for each in ids]) for field in fields))
        dates = [self._published(each, times.get(each)) for each in ids]
        is_dated = [
            not is_missing(times.get(each)) or self.catalogue.is_dated(each) for each in ids
        ]
        vectors = self.encoders.news(*texts).numpy()
        news = Columns.of(ids, texts[0], texts[1], dates, is_dated, vectors, self.encoders.reader)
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
        texts = as_texts(titles)
        more = [[None] * len(texts) if f is None else as_texts(f) for f in (categories, abstracts)]
        if any(len(field) != len(texts) for field in more):
            raise InputError(
                "embed_news takes a list of titles, and perhaps as many categories and abstracts."
            )
        return self.encoders.news(*_plain(texts, *more)).numpy()

    def embed_histories(
        self, histories: Sequence[Iterable[str]], user_ids: Sequence[str | None] | None = None
    ) -> Array:
        """[histories, size]. Its dot product with an article's vector is the reader's interest.

        With `miner` it is the mean of the reader's interests, and only approximates that.
        """
        lister, now = self.lister_at(None)
        readers = self._readers(now, histories, user_ids)
        vectors = np.zeros((len(readers), self.encoders.size), np.float32)
        for first in range(0, len(readers), _USERS_AT_ONCE):
            some = slice(first, first + _USERS_AT_ONCE)
            batch = lister.scoring.encode(readers[some])
            vectors[some] = self.encoders.reader.scorer.user_vectors(batch.encoded).numpy()
            _warn_of(any(batch.unknown_clicks))
        return vectors

    def lister_at(self, time: Time | None) -> tuple[Lister, int]:
        """The lister for that time, and the time in microseconds. The service calls this too."""
        now = microseconds_now() if time is None else time_of(time)
        counter, minute = self.counter, now // MICROSECONDS_PER_MINUTE
        stale = stale_since(counter, self.record, minute) if time is None else None
        counts = counter.counts_at(stale or minute)
        as_of = stale and stale * MICROSECONDS_PER_MINUTE
        lister, catalogue = self._lister, self.catalogue
        is_same = lister and lister.counts is counts and lister.scoring.as_of == as_of
        if not (lister and is_same and lister.catalogue is catalogue):
            scoring = Scoring(self.model, catalogue, counts, counter.observed.rates, as_of)
            lister = self._lister = Lister(scoring)
        return lister, now

    def _reader(
        self,
        now: int,
        history: Iterable[str],
        user_id: object,
        page: object,
        context: Context | None,
    ) -> ReaderState:
        user = id_of(user_id)
        visit, seen = self.counter.observed.visit(user, now), self.counter.observed.seen_by(user)
        where = as_optional_id(page), as_context(context)
        return ReaderState(as_ids(history), user, visit, *where, seen)

    def _note_given(
        self, readers: list[ReaderState], rankings: list[Ranking], choice: ListOptions
    ) -> None:
        if choice.candidates is None:
            with self._updating:
                for reader, ranking in zip(readers, rankings, strict=True):
                    self._given.add(reader.user_id, [each.news_id for each in ranking])

    def _readers(
        self,
        now: int,
        histories: Iterable[Iterable[str]],
        user_ids: Iterable[object] | None,
        page: object = None,
        context: Context | None = None,
    ) -> list[ReaderState]:
        listed = as_list(histories, "histories")
        users = [None] * len(listed) if user_ids is None else as_list(user_ids, "user ids")
        if len(users) != len(listed):
            raise InputError(f"there are {len(listed)} histories, but {len(users)} user ids.")
        return [self._reader(now, *each, page, context) for each in zip(listed, users, strict=True)]

    def _published(self, news_id: str, time: Time | None) -> int | None:
        if not is_missing(time):
            return time_of(time)
        if known := self.catalogue.article(news_id):
            return None if known.published is None else time_of(known.published)
        return microseconds_now()


def _plain(titles: Texts, categories: Texts, abstracts: Texts) -> list[Texts]:
    """As a table's articles are read."""
    titles, abstracts = (
        [text and plain_text(text) for text in each] for each in (titles, abstracts)
    )
    return [titles, categories, abstracts]


def _warn_of(unknown_clicks: object) -> None:
    if unknown_clicks:
        # It names no id, so Python shows it once and not for each request.
        warnings.warn("clicks on ids with no article are left out. See add_news.", stacklevel=1)
