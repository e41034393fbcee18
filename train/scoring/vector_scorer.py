"""Scoring impressions from ready news vectors, by the network alone or by a run's ranker."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bigfair.core.errors import BigfairError
from bigfair.core.ragged import Array, Ragged, fed_history
from bigfair.model.network import Histories, Network
from bigfair.model.scorer import Scorer
from bigfair.recommend.ranker.blend import (
    APPEAL,
    NETWORK_ALONE,
    TREES,
    WITHOUT_VALIDATION,
    Evidence,
    Forest,
    Ranker,
    fit_weights,
    needs,
)
from bigfair.recommend.ranker.columns import Clicks
from bigfair.recommend.ranker.growing import VALIDATION_CLICKS, pool_sample
from bigfair.recommend.ranker.impressions import ListReader, with_short_histories
from bigfair.signals.definitions import LANGUAGE_MODEL, stored_mix_inputs
from bigfair.signals.facts import Likeness, Lists, lengths_of
from bigfair.store import Dataset
from bigfair.store.run import Blends, IdMap, Run, Weights
from bigfair.train.data.samples import user_numbers

MOST_CANDIDATES_TO_BLEND_BY = 200_000
_IMPRESSIONS_AT_ONCE = 512
Scoring = Callable[[pa.Table], Array]  # from impressions to their candidates' scores, flat


class NonFiniteScores(BigfairError):
    pass


class VectorScorer:
    """It has a vector for each news index that `in_use` marks."""

    def __init__(
        self,
        network: Network,
        vectors: Tensor,
        in_use: Array,
        has_article: Array,
        users: IdMap | None,
    ) -> None:
        self.network = network
        self._scorer = Scorer(network.user, network.popularity)
        self._vectors, self._per_news = vectors, network.user.per_news(vectors)
        self._rows = (np.cumsum(in_use) - 1).clip(0)
        self._has_article, self._users = has_article, users

    def scores(self, impressions: pa.Table) -> Array:
        """The network's scores of all candidates, as one flat array."""
        return self._scores_and_appeal(impressions)[0]

    def evidence(self, impressions: pa.Table, lists: Lists) -> Evidence:
        scores, appeal = self._scores_and_appeal(impressions)
        likeness = Likeness(lists.renumbered(self._rows), *self.on_host)
        return Evidence(lists, likeness, scores - appeal, appeal)

    @cached_property
    def on_host(self) -> tuple[Array, Array]:
        """The vectors, and their lengths."""
        vectors = self._vectors.float().cpu().numpy()
        return vectors, lengths_of(vectors)

    def _scores_and_appeal(self, impressions: pa.Table) -> tuple[Array, Array]:
        starts = range(0, impressions.num_rows, _IMPRESSIONS_AT_ONCE)
        blocks = [
            self._score_block(impressions.slice(start, _IMPRESSIONS_AT_ONCE)) for start in starts
        ]
        scores, appeal = torch.cat(blocks, 1).cpu().numpy()
        if not np.isfinite(scores).all():
            raise NonFiniteScores("the checkpoint's weights give non-finite scores.")
        return scores, appeal

    def _score_block(self, impressions: pa.Table) -> Tensor:
        """[2, candidates]: the scores, and what popularity adds to them."""
        history, mask = fed_history(impressions, self._has_article)
        known = (self._rows[history], mask, user_numbers(impressions, self._users))
        clicks, seen, numbers = map(torch.from_numpy, known)
        histories = Histories(clicks, seen, numbers, chance=torch.zeros(len(clicks)))
        device = self._vectors.device
        readers = self._scorer.readers(self._vectors, self._per_news, histories.to(device))
        candidates = Ragged.from_arrow(impressions["candidates"])
        shown = Ragged(self._rows[candidates.values], candidates.lengths)
        if not (mix := self._scorer.popularity):
            scores = self._scorer.of_impressions(readers, self._vectors, shown, None)
            return torch.stack([scores, torch.zeros_like(scores)])
        appeal = mix.appeal(torch.from_numpy(stored_mix_inputs(impressions)).to(device))
        scores = self._scorer.of_impressions(readers, self._vectors, shown, appeal)
        owners = torch.from_numpy(shown.rows).to(device)
        return torch.stack([scores, mix.weights(readers.clicks[owners])[..., 1] * appeal])


class RunRanker:
    """The trees that a run began with, and each checkpoint's blend on validation."""

    def __init__(self, run: Run, dataset: Dataset) -> None:
        self._run, self._dataset, stored = run, dataset, run.forests()
        self._vocabulary = vocabulary = stored.vocabulary
        self._source = stored.source
        self.reader = ListReader(dataset, vocabulary)
        self._whole, self._pool = (
            Forest(each, vocabulary) if each else None for each in (stored.whole, stored.pool)
        )
        self._without = {group: Forest(each, vocabulary) for group, each in stored.without.items()}

    def scoring(self, step: int, scorer: VectorScorer, without: str | None) -> Scoring:
        blends = self._run.blends(step)
        threads = torch.get_num_threads()
        weights = blends.without[without] if without else blends.whole
        ranker = Ranker(self._without.get(without or "", self._whole), weights)
        return lambda shown: ranker.scores(
            scorer.evidence(shown, self.reader.lists(shown)), threads
        )

    def in_validation_pools(self) -> Array:
        """The articles whose vectors `blend` needs, besides those of the validation split."""
        pools = self._pools.lists if self._pool else []
        named = (each.values for _, lists in pools for each in (lists.shown, lists.recent))
        return np.concatenate([np.zeros(0, np.int64), *named])

    def blend(self, scorer: VectorScorer) -> Blends:
        """With nothing to validate on, a warm start keeps the weights of its source."""
        whole, without, pool = NETWORK_ALONE, {}, {}
        if self._whole and self._lists.lists:
            terms = self._terms(self._lists, scorer)
            whole = self._lists.weights(terms, self._whole)
            for group in (*self._without, LANGUAGE_MODEL):
                rest = {name: term for name, term in terms.items() if not needs(name, group)}
                without[group] = self._lists.weights(rest, self._without.get(group, self._whole))
        elif self._whole:
            inherited = self._source.whole if self._source else {}
            whole = inherited if TREES in inherited else WITHOUT_VALIDATION
        if self._pool and self._pools.lists:
            pool = self._pools.weights(self._terms(self._pools, scorer), self._pool)
        elif self._pool:
            inherited = self._source.pool if self._source else {}
            pool = inherited if TREES in inherited else WITHOUT_VALIDATION
        return Blends(whole=whole, without=without, pool=pool)

    def _terms(self, validation: "_Validation", scorer: VectorScorer) -> dict[str, Array]:
        each = [scorer.evidence(table, lists).terms for table, lists in validation.lists]
        terms = {name: np.concatenate([some[name] for some in each]) for name in each[0]}
        if self._vocabulary.is_sampled:  # The popularity mix reads views, which were made up.
            del terms[APPEAL]
        return terms

    @cached_property
    def _lists(self) -> "_Validation":
        return _Validation(self.reader.sample("valid", MOST_CANDIDATES_TO_BLEND_BY), self.reader)

    @cached_property
    def _pools(self) -> "_Validation":
        sample = pool_sample(self._dataset, "valid", VALIDATION_CLICKS, self._vocabulary)
        return _Validation(sample, self.reader)


class _Validation:
    """Each list comes again with a short history, so that the weights suit cold readers too."""

    def __init__(self, sample: list[pa.Table], reader: ListReader) -> None:
        colder = [with_short_histories(each, np.ones(len(each), bool)) for each in sample]
        self.lists = [(table, reader.lists(table)) for table in (*sample, *colder)]
        self._tree_scores: dict[Forest, Array] = {}

    def weights(self, terms: dict[str, Array], forest: Forest) -> Weights:
        if forest not in self._tree_scores:
            scores = [forest.scores(lists, torch.get_num_threads()) for _, lists in self.lists]
            self._tree_scores[forest] = np.concatenate(scores)
        clicks = Clicks.of([table for table, _ in self.lists])
        return fit_weights(terms | {TREES: self._tree_scores[forest]}, clicks, WITHOUT_VALIDATION)
