"""What training adds to a front page, and whether one model's is better than another's.

Both come from the lists that bigfair itself served. The measure is the *surprise* of their clicks:
given a list and the chance of a look at each place, how unlikely a model finds the stories that
were clicked. A model gains nothing by agreeing with the one that chose the lists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bigfair.core.console import note
from bigfair.core.errors import GateError
from bigfair.core.ragged import Array, Ragged
from bigfair.events.times import time_at
from bigfair.recommend.front_page import UNTRAINED, FrontPage
from bigfair.recommend.ranker.blend import INTEREST, fit_weights
from bigfair.recommend.ranker.columns import Clicks
from bigfair.recommend.ranker.pool import ArticleIndex
from bigfair.recommend.ranker.rates_replay import RatesReplay, Shown
from bigfair.recommend.recommender import Recommender
from bigfair.recommend.scoring import RankingModel, ReaderState, Scoring
from bigfair.recommend.taste import subjects_of
from bigfair.signals.live.counter import NO_COUNTS
from bigfair.signals.live.observations import NO_VISIT
from bigfair.store import Dataset
from bigfair.store.model import StoredFrontPage
from bigfair.store.run import Weights

FEWEST_LISTS, MOST_LISTS = 100, 3_000

_PRIOR_WEIGHT_IN_LISTS = 500


@dataclass(frozen=True)
class OwnLists:
    """Some lists that had a click and a skip, with each of several models' terms for them."""

    labels: Ragged
    looks: Array  # their logarithms, by story
    readers: Array
    terms: list[dict[str, Array]]

    def surprises(self, model: int, weights: Weights) -> Array:
        """For each list, the mean of -log(a clicked story's share of the list's chances)."""
        labels, terms = self.labels, self.terms[model]
        scores = self.looks + sum(weights[name] * terms[name] for name in weights)
        shares = scores - np.logaddexp.reduceat(scores, labels.starts)[labels.rows]
        clicks = np.bincount(labels.rows, labels.values)
        return -np.bincount(labels.rows, labels.values * shares) / clicks

    def gain(self, surprises: Array, instead_of: Array) -> tuple[float, float]:
        """How much lower the mean surprise is, and the standard error of that over readers."""
        gains = instead_of - surprises
        by_reader = np.bincount(self.readers, gains - gains.mean())
        return float(gains.mean()), float(np.sqrt(by_reader @ by_reader)) / len(gains)


def learn_front_page(
    recommender: Recommender, dataset: Dataset, has_refit: bool
) -> StoredFrontPage:
    """The subjects come from the training days' readers, and the weights from validation."""
    days = [part.day_number for part in dataset.parts("valid") or dataset.manifest.parts[-1:]]
    replay = RatesReplay(dataset, min(days), max(p.day_number for p in dataset.manifest.parts))
    learned, model = StoredFrontPage(), recommender.model
    if not any(each.is_ours for each in replay.impressions()):
        return learned
    if sample := _sample(replay, "valid"):
        latest = {e.user_id: e.history for e in replay.impressions() if e.split == "train"}
        ids, catalogue = _news_ids(dataset), recommender.catalogue
        histories = [catalogue.known_rows(ids[each]) for each in latest.values()]
        subjects = subjects_of(histories, catalogue.columns.vectors)
        choices = [learned, StoredFrontPage(subjects=subjects)]
        models = [(recommender, model.with_front_page(each)) for each in choices]
        lists = _own_lists(models, dataset, replay, sample)
        gain, error = lists.gain(lists.surprises(1, UNTRAINED), lists.surprises(0, UNTRAINED))
        chosen = int(gain >= -error)
        terms = lists.terms[chosen]
        if has_refit:  # The network has then learned these very clicks.
            del terms[INTEREST]
        weights = fit_weights(
            terms, Clicks(lists.labels, lists.looks), UNTRAINED, _PRIOR_WEIGHT_IN_LISTS
        )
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
    both = [(each, each.model) for each in (candidate, incumbent)]
    lists = _own_lists(both, dataset, replay, sample)
    weights = (model.front_page.weights or UNTRAINED for _, model in both)
    gain, error = lists.gain(*(lists.surprises(n, each) for n, each in enumerate(weights)))
    finding = (
        f"On {len(lists.readers):,} of bigfair's own lists, the new front page gives the clicked "
        f"stories {math.expm1(gain):+.1%} ± {error:.1%} of the chance that production's gives them."
    )
    if gain < -error:
        raise GateError(f"the model is not promoted, as its front page is worse. {finding}")
    note(finding)


def _sample(replay: RatesReplay, split: str) -> list[Shown]:
    usable = [
        each
        for each in replay.impressions()
        if each.split == split and each.is_ours and 0 < sum(each.labels) < len(each.labels)
    ]
    return usable[:: math.ceil(len(usable) / MOST_LISTS)] if len(usable) >= FEWEST_LISTS else []


@torch.inference_mode()
def _own_lists(
    models: Sequence[tuple[Recommender, RankingModel]],
    dataset: Dataset,
    replay: RatesReplay,
    sample: list[Shown],
) -> OwnLists:
    ids, rates = _news_ids(dataset), replay.rates
    needed = np.unique([news for each in sample for news in (*each.candidates, *each.history)])
    scorings = []
    for recommender, model in models:
        _add_missing(recommender, dataset, needed, replay.article_index)
        scorings.append(Scoring(model, recommender.catalogue, NO_COUNTS, rates))
    pages, looks = list(map(FrontPage, scorings)), []
    found: list[list[list[Array]]] = [[] for _ in models]
    for shown in sample:
        replay.hear_until(shown.time)
        looks += [rates.look_at(position, is_ours=True) for position in shown.positions]
        history, seen = ids[shown.history].tolist(), rates.seen_by(shown.reader)
        reader = ReaderState(history, shown.user_id, NO_VISIT, shown.page, {}, seen)
        for scoring, page, terms in zip(scorings, pages, found, strict=True):
            batch, rows = scoring.encode([reader]), scoring.catalogue.find(ids[shown.candidates])
            terms.append(list(page.terms(UNTRAINED, batch, rows, shown.time).values()))
    return OwnLists(
        Ragged.of([np.array(each.labels) for each in sample]),
        np.log(looks),
        np.unique([each.user_id or each.impression_id for each in sample], return_inverse=True)[1],
        [dict(zip(UNTRAINED, np.concatenate(each, axis=1), strict=True)) for each in found],
    )


def _news_ids(dataset: Dataset) -> Array:
    ids: Array = dataset.read_news(["news_id"])["news_id"].to_numpy()
    return ids


def _add_missing(
    recommender: Recommender, dataset: Dataset, needed: Array, article_index: ArticleIndex
) -> None:
    """Production's model has only the articles that there were when it was made."""
    news = dataset.read_news(["news_id", "title", "category", "abstract"]).take(needed).to_pylist()
    missing = {
        row["news_id"]: (row["title"] or "", row["category"], row["abstract"], _time(time))
        for row, time in zip(news, article_index.published[needed], strict=True)
        if row["news_id"] not in recommender
    }
    if missing:
        fields = zip(*missing.values(), strict=True)
        recommender.add_news(*(dict(zip(missing, each, strict=True)) for each in fields))


def _time(microseconds: float) -> object:
    return None if math.isnan(microseconds) else time_at(int(microseconds))
