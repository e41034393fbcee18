"""What training adds to a front page, and whether one model's is better than another's.

Both come from the lists that bigfair itself served. The measure is the *surprise* of their clicks:
given a list and the chance of a look at each place, how unlikely a model finds the stories that
were clicked. A model gains nothing by agreeing with the one that chose the lists.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from bigfair.core.console import note
from bigfair.core.errors import GateError
from bigfair.core.ragged import Array, Ragged
from bigfair.events.times import time_at
from bigfair.recommend.front_page import UNTRAINED, FrontPage, Terms
from bigfair.recommend.ranker.blend import INTEREST, fit_weights
from bigfair.recommend.ranker.columns import Clicks
from bigfair.recommend.ranker.rates_replay import RatesReplay, Shown
from bigfair.recommend.recommender import Recommender
from bigfair.recommend.scoring import ReaderState, Scoring
from bigfair.recommend.taste import subjects_of
from bigfair.signals.live.counter import NO_COUNTS
from bigfair.signals.live.observations import NO_VISIT
from bigfair.store import Dataset
from bigfair.store.model import StoredFrontPage
from bigfair.store.run import Weights

FEWEST_LISTS, MOST_LISTS = 100, 3_000

_PRIOR_WEIGHT_IN_LISTS = 500

_Rival = tuple[Recommender, StoredFrontPage]


def learn_front_page(recommender: Recommender, dataset: Dataset) -> StoredFrontPage:
    """The subjects come from the training days' readers, and the weights from validation."""
    days = [part.day_number for part in dataset.parts("valid") or dataset.manifest.parts[-1:]]
    replay = RatesReplay(dataset, min(days), max(p.day_number for p in dataset.manifest.parts))
    learned, catalogue = StoredFrontPage(), recommender.catalogue
    if not any(each.is_ours for each in replay.impressions()):
        return learned
    if sample := _sample(replay, "valid"):
        latest = {e.user_id: e.history for e in replay.impressions() if e.split == "train"}
        ids = dataset.read_news(["news_id"])["news_id"].to_numpy()
        histories = [catalogue.known_rows(ids[each]) for each in latest.values()]
        subjects = subjects_of(histories, catalogue.columns.vectors)
        choices = learned, StoredFrontPage(subjects=subjects)
        trial = _Trial(replay, sample, [(recommender, each) for each in choices])
        gain, error = trial.gain()
        terms = trial.terms[chosen := int(gain >= -error)]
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
    pages = [(each, each.model.front_page) for each in (incumbent, candidate)]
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
        ids, rates = replay.dataset.read_news(["news_id"])["news_id"].to_numpy(), replay.rates
        pages, looks, found = [], [], [list[list[Array]]() for _ in two]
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
        self.labels, self.looks = Ragged.of([np.array(e.labels) for e in sample]), np.log(looks)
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
