"""A run's ranker: the trees that it began with, and each checkpoint's blend on validation."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from bigfair.core.ragged import Array
from bigfair.recommend.ranker.blend import (
    APPEAL,
    NETWORK_ALONE,
    TREES,
    WITHOUT_VALIDATION,
    Forest,
    Ranker,
    fit_weights,
    needs,
)
from bigfair.recommend.ranker.columns import Clicks
from bigfair.recommend.ranker.growing import VALIDATION_CLICKS, pool_sample
from bigfair.recommend.ranker.impressions import ListReader, with_short_histories
from bigfair.signals.definitions import LANGUAGE_MODEL
from bigfair.store import Dataset
from bigfair.store.run import Blends, Run, Weights
from bigfair.train.scoring.vector_scorer import VectorScorer

MOST_CANDIDATES_TO_BLEND_BY = 200_000


class _Validation:
    """Each list comes again with a short history, so that the weights suit cold readers too."""

    def __init__(self, sample: list[pa.Table], reader: ListReader) -> None:
        colder = [with_short_histories(each, np.ones(len(each), bool)) for each in sample]
        self.lists = [(table, reader.lists(table)) for table in (*sample, *colder)]
        self._tree_scores: dict[Forest, Array] = {}

    def terms(self, scorer: VectorScorer) -> dict[str, Array]:
        each = [scorer.evidence(table, lists).terms for table, lists in self.lists]
        return {name: np.concatenate([some[name] for some in each]) for name in each[0]}

    def weights(self, terms: dict[str, Array], forest: Forest | None, prior: Weights) -> Weights:
        if forest and forest not in self._tree_scores:
            scores = [forest.scores(lists, torch.get_num_threads()) for _, lists in self.lists]
            self._tree_scores[forest] = np.concatenate(scores)
        trees = {TREES: self._tree_scores[forest]} if forest else {}
        return fit_weights(terms | trees, Clicks.of([table for table, _ in self.lists]), prior)


class RunRanker:
    def __init__(self, run: Run, dataset: Dataset) -> None:
        self._run, self._dataset, stored = run, dataset, run.forests()
        self._vocabulary = vocabulary = stored.vocabulary
        self._inherited = stored.source
        self.reader = ListReader(dataset, vocabulary)
        self._whole, self._pool = (
            Forest(each, vocabulary) if each else None for each in (stored.whole, stored.pool)
        )
        self._without = {group: Forest(each, vocabulary) for group, each in stored.without.items()}

    def scores(self, scorer: VectorScorer, impressions: pa.Table, ranker: Ranker) -> Array:
        evidence = scorer.evidence(impressions, self.reader.lists(impressions))
        return ranker.scores(evidence, torch.get_num_threads())

    def at(self, step: int, without: str | None = None) -> Ranker:
        blends = self._run.blends(step)
        weights = blends.without[without] if without else blends.whole
        return Ranker(self._without.get(without or "", self._whole), weights)

    def in_validation_pools(self) -> Array:
        """The articles whose vectors `blend` needs, besides those of the validation split."""
        named = (each for _, lists in self._pools.lists for each in (lists.shown, lists.recent))
        return np.concatenate([np.zeros(0, np.int64), *(each.values for each in named)])

    def blend(self, scorer: VectorScorer) -> Blends:
        whole, without = self._for_lists(scorer)
        return Blends(whole=whole, without=without, pool=self._for_pools(scorer))

    def _for_lists(self, scorer: VectorScorer) -> tuple[Weights, dict[str, Weights]]:
        if not self._whole:
            return NETWORK_ALONE, {}
        if not self._lists.lists:
            inherited = self._inherited.whole if self._inherited else {}
            return inherited if TREES in inherited else WITHOUT_VALIDATION, {}
        terms = self._terms(self._lists, scorer)
        without = {
            group: self._lists.weights(
                {name: term for name, term in terms.items() if not needs(name, group)},
                self._without.get(group, self._whole),
                WITHOUT_VALIDATION,
            )
            for group in (*self._without, LANGUAGE_MODEL)
        }
        return self._lists.weights(terms, self._whole, WITHOUT_VALIDATION), without

    def _for_pools(self, scorer: VectorScorer) -> Weights:
        if not self._pool:
            return {}
        if self._pools.lists:
            terms = self._terms(self._pools, scorer)
            return self._pools.weights(terms, self._pool, WITHOUT_VALIDATION)
        inherited = self._inherited.pool if self._inherited else {}
        return inherited if TREES in inherited else WITHOUT_VALIDATION

    def _terms(self, validation: _Validation, scorer: VectorScorer) -> dict[str, Array]:
        terms = validation.terms(scorer)
        if self._vocabulary.is_sampled:  # The popularity mix reads views, which were made up.
            del terms[APPEAL]
        return terms

    @cached_property
    def _lists(self) -> _Validation:
        return _Validation(self.reader.sample("valid", MOST_CANDIDATES_TO_BLEND_BY), self.reader)

    @cached_property
    def _pools(self) -> _Validation:
        if not self._pool:
            return _Validation([], self.reader)
        sample = pool_sample(self._dataset, "valid", VALIDATION_CLICKS, self._vocabulary)
        return _Validation(sample, self.reader)
