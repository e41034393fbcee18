"""A log's lists, replayed: to learn a front page, and to tell whether one is better than another.

Both rest on the lists that bigfair itself served. The measure is the *surprise* of their clicks:
given a list and the chance of a look at each place, how unlikely a model finds the stories that
were clicked. A model gains nothing by agreeing with the one that chose the lists.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from bigfair.core.console import note
from bigfair.core.errors import GateError
from bigfair.core.hashing import hash_text, key_of
from bigfair.core.ragged import Array, Ragged
from bigfair.events.times import time_at
from bigfair.recommend.front_page import UNTRAINED, FrontPage, Terms
from bigfair.recommend.ranker.blend import INTEREST, fit_weights
from bigfair.recommend.ranker.columns import Clicks
from bigfair.recommend.ranker.pool import ArticleIndex
from bigfair.recommend.recommender import Recommender
from bigfair.recommend.scoring import ReaderState, Scoring
from bigfair.recommend.taste import subjects_of
from bigfair.signals.live.counter import NO_COUNTS
from bigfair.signals.live.events import is_own_list
from bigfair.signals.live.limits import LoggedOutClicks, Sighting
from bigfair.signals.live.observations import NO_VISIT
from bigfair.signals.live.rates import ClickRates, View, category_key
from bigfair.signals.totals import MICROSECONDS_PER_HOUR
from bigfair.store import Dataset
from bigfair.store.manifest import Part, by_day
from bigfair.store.model import StoredFrontPage
from bigfair.store.run import Weights
from bigfair.store.scores import row_groups

DAYS_BEFORE = 3
MOST_IMPRESSIONS = 100_000  # A larger log gives those of a sample of its readers.
FEWEST_LISTS, MOST_LISTS = 100, 3_000  # of our own, to learn from or to compare by

_Rival = tuple[Recommender, StoredFrontPage]
_PRIOR_WEIGHT_IN_LISTS = 500
_COLUMNS = ["impression_id", "user_id", "time", "history", "candidates", "labels"]


class Shown(NamedTuple):
    """An impression. Articles are news indexes, but for the page."""

    impression_id: str
    user_id: str | None
    time: int  # in microseconds
    history: list[int]
    candidates: list[int]
    labels: list[int]
    positions: list[int]
    page: str | None
    split: str

    @property
    def reader(self) -> int | None:
        return None if self.user_id is None else key_of(self.user_id)

    @property
    def is_ours(self) -> bool:
        return is_own_list(self.impression_id)


class RatesReplay:
    """A dataset's impressions, heard in order of time as a live service would have heard them."""

    def __init__(self, dataset: Dataset, first_day: int, last_day: int) -> None:
        """It begins a few days before `first_day`. In a log of clicks only it hears nothing."""
        self.dataset, self.index = dataset, ArticleIndex.as_it_was(dataset)
        news = dataset.read_news(["news_id", "category"])
        self.ids = news["news_id"].to_numpy()
        self._categories = list(map(category_key, news["category"].to_pylist()))
        self._parts = [
            part
            for part in dataset.manifest.parts
            if first_day - DAYS_BEFORE <= part.day_number <= last_day
            and part.shown
            and not dataset.manifest.is_sampled
        ]
        self.rates = ClickRates()
        self._logged_out = LoggedOutClicks()
        self._waiting = self.impressions()
        self._next = next(self._waiting, None)

    def impressions(self) -> Iterator[Shown]:
        one_in = math.ceil(sum(part.impressions.rows for part in self._parts) / MOST_IMPRESSIONS)
        for parts in by_day(self._parts).values():
            yield from sorted(self._of_day(parts, one_in), key=self._heard_at)

    def hear_until(self, now: float) -> ClickRates:
        while (shown := self._next) and self._heard_at(shown) < now:
            views, reader = list(self._views(shown)), shown.reader
            sightings = [Sighting(v.key, shown.time, reader is None, v.is_click) for v in views]
            admitted = itertools.compress(views, self._logged_out.admitted(sightings))
            self.rates.hear((reader, view) for view in admitted)
            self._next = next(self._waiting, None)
        return self.rates

    def _heard_at(self, shown: Shown) -> int:
        """Others' logs may date a click by its impression, so theirs wait for the delay."""
        popularity = None if shown.is_ours else self.dataset.manifest.popularity
        return shown.time + (popularity.delay_seconds * 10**6 if popularity else 0)

    def _views(self, shown: Shown) -> Iterator[View]:
        hours = (shown.time - self.index.published[shown.candidates]) / MICROSECONDS_PER_HOUR
        keys, is_ours = self.index.keys[shown.candidates].tolist(), shown.is_ours
        columns = shown.candidates, keys, hours.tolist(), shown.positions, shown.labels
        for news, key, age, position, label in zip(*columns, strict=True):
            yield View(key, self._categories[news], age, position, is_ours, True, bool(label))

    def _of_day(self, parts: list[Part], one_in: int) -> Iterator[Shown]:
        for group in row_groups(self.dataset.location, parts):
            table = group.read(_COLUMNS).select(_COLUMNS)
            shown, pages = Ragged.from_arrow(table["candidates"]), group.pages()
            positions = group.positions() or Ragged(np.zeros_like(shown.values), shown.lengths)
            readers = pc.coalesce(table["user_id"], table["impression_id"])
            is_labelled = Ragged.from_arrow(table["labels"]).lengths > 0
            table = (
                table.set_column(_COLUMNS.index("time"), "time", table["time"].cast(pa.int64()))
                .append_column("positions", positions.to_arrow())
                .append_column("page", pa.nulls(len(table)) if pages is None else pages)
                .filter(is_labelled & (hash_text(readers) % np.uint64(one_in) == 0))
            )
            for row in zip(*table.to_pydict().values(), strict=True):
                yield Shown._make([*row, group.part.split])


def learn_front_page(recommender: Recommender, dataset: Dataset) -> StoredFrontPage:
    """The subjects come from the training days' readers, and the weights from validation."""
    days = [part.day_number for part in dataset.parts("valid") or dataset.manifest.parts[-1:]]
    replay = RatesReplay(dataset, min(days), max(p.day_number for p in dataset.manifest.parts))
    learned, catalogue = StoredFrontPage(), recommender.catalogue
    if not any(each.is_ours for each in replay.impressions()):
        return learned
    if sample := _sample(replay, "valid"):
        latest = {e.user_id: e.history for e in replay.impressions() if e.split == "train"}
        histories = [catalogue.known_rows(replay.ids[each]) for each in latest.values()]
        subjects = subjects_of(histories, catalogue.columns.vectors)
        choices = learned, StoredFrontPage(subjects=subjects)
        trial = _Trial(replay, sample, [(recommender, each) for each in choices])
        gain, error = trial.gain()
        chosen = int(gain >= -error)
        terms = trial.terms[chosen]
        if recommender.record.settings.get("refit"):  # The network has learned these very clicks.
            del terms[INTEREST]
        clicks = Clicks(trial.labels, trial.looks)
        weights = fit_weights(terms, clicks, UNTRAINED, _PRIOR_WEIGHT_IN_LISTS)
        learned = replace(choices[chosen], weights=weights)
    return replace(learned, rates=replay.hear_until(math.inf).to_arrays())


def require_no_worse(candidate: Recommender, incumbent: Recommender, dataset: Dataset) -> None:
    """On the test days, by more than a standard error."""
    days = [part.day_number for part in dataset.parts("test")] or [0]
    replay = RatesReplay(dataset, min(days), max(days))
    if not (sample := _sample(replay, "test")):
        note(
            f"The test days have under {FEWEST_LISTS} of bigfair's own lists with a click, "
            "so the front pages are not compared."
        )
        return
    pages = [(each, each.front_page) for each in (incumbent, candidate)]
    gain, error = _Trial(replay, sample, pages).gain()
    finding = (
        f"On {len(sample):,} of bigfair's own lists, the new front page gives the clicked "
        f"stories {math.expm1(gain):+.1%} ± {error:.1%} of the chance that production's gives them."
    )
    if gain < -error:
        raise GateError(f"the model is not promoted, as its front page is worse. {finding}")
    note(finding)


def _sample(replay: RatesReplay, split: str) -> list[Shown]:
    """Of our own lists that had a click and a skip."""
    ours = (each for each in replay.impressions() if each.split == split and each.is_ours)
    usable = [each for each in ours if 0 < sum(each.labels) < len(each.labels)]
    return usable[:: math.ceil(len(usable) / MOST_LISTS)] if len(usable) >= FEWEST_LISTS else []


class _Trial:
    """The terms that two front pages give the stories of some lists, each at that list's moment."""

    @torch.inference_mode()
    def __init__(self, replay: RatesReplay, sample: list[Shown], two: list[_Rival]) -> None:
        ids, rates = replay.ids, replay.rates
        pages, looks = [], []
        found: list[list[list[Array]]] = [[] for _ in two]
        for recommender, learned in two:
            _add_missing(recommender, replay, sample)
            scoring = Scoring(recommender.model, recommender.catalogue, NO_COUNTS, rates)
            pages.append((scoring, FrontPage(scoring, learned)))
        for shown in sample:
            replay.hear_until(shown.time)
            looks += [rates.look_at(position, is_ours=True) for position in shown.positions]
            history, seen = ids[shown.history].tolist(), rates.seen_by(shown.reader)
            reader = ReaderState(history, shown.user_id, NO_VISIT, shown.page, {}, seen)
            for (scoring, page), terms in zip(pages, found, strict=True):
                batch = scoring.encode([reader], shown.time)
                rows = scoring.catalogue.find(ids[shown.candidates])
                terms.append(list(page.terms(UNTRAINED, batch, rows).values()))
        self.terms = [dict(zip(UNTRAINED, np.concatenate(each, 1), strict=True)) for each in found]
        self.labels = Ragged.of([np.array(e.labels) for e in sample])
        self.looks = np.log(looks)
        self._weights = [learned.weights or UNTRAINED for _, learned in two]
        self._readers = [each.user_id or each.impression_id for each in sample]

    def gain(self) -> tuple[float, float]:
        """How much lower the second's mean surprise is, and the standard error of that over readers."""
        gains = np.subtract(*map(self._surprises, self.terms, self._weights))
        readers = np.unique(self._readers, return_inverse=True)[1]
        by_reader = np.bincount(readers, gains - gains.mean())
        return float(gains.mean()), float(np.sqrt(by_reader @ by_reader)) / len(gains)

    def _surprises(self, terms: Terms, weights: Weights) -> Array:
        """For each list, the mean of -log(a clicked story's share of the list's chances)."""
        labels, scores = self.labels, self.looks + sum(weights[n] * terms[n] for n in weights)
        shares = scores - np.logaddexp.reduceat(scores, labels.starts)[labels.rows]
        clicks = np.bincount(labels.rows, labels.values)
        return -np.bincount(labels.rows, labels.values * shares) / clicks


def _add_missing(recommender: Recommender, replay: RatesReplay, sample: list[Shown]) -> None:
    """Production's model has only the articles that there were when it was made."""
    needed = np.unique([news for each in sample for news in (*each.candidates, *each.history)])
    news = replay.dataset.read_news(["news_id", "title", "category", "abstract"]).take(needed)
    times = (None if math.isnan(t) else time_at(int(t)) for t in replay.index.published[needed])
    missing = {
        row["news_id"]: (row["title"] or "", row["category"], row["abstract"], time)
        for row, time in zip(news.to_pylist(), times, strict=True)
        if row["news_id"] not in recommender
    }
    if missing:
        fields = zip(*missing.values(), strict=True)
        recommender.add_news(*(dict(zip(missing, each, strict=True)) for each in fields))
