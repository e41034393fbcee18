"""A run's ranker: its trees, and the weights that each checkpoint gets on validation."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from bigfair.core.ragged import Array, Ragged
from bigfair.ranker.blend import (
    APPEAL,
    NETWORK_ALONE,
    TREES,
    WITHOUT_VALIDATION,
    Ranker,
    fit_weights,
    needs,
)
from bigfair.ranker.forest import Forest
from bigfair.ranker.impressions import ListReader, with_short_histories
from bigfair.signals.definitions import LANGUAGE_MODEL
from bigfair.signals.facts import Lists
from bigfair.store import Dataset
from bigfair.store.ranker import Blends, Weights
from bigfair.store.run import Run
from bigfair.store.selection import default_step
from bigfair.train.scoring.vector_scorer import VectorScorer

MOST_CANDIDATES_TO_BLEND_BY = 200_000


class RunRanker:
    def __init__(self, run: Run, dataset: Dataset) -> None:
        self._run, stored = run, run.forests()
        self._vocabulary = stored.vocabulary
        self.reader = ListReader(dataset, stored.vocabulary)
        self._whole = Forest(stored.whole, stored.vocabulary) if stored.whole else None
        self._without = {g: Forest(each, stored.vocabulary) for g, each in stored.without.items()}

    def scores(self, scorer: VectorScorer, impressions: pa.Table, ranker: Ranker) -> Array:
        evidence = scorer.evidence(impressions, self.reader.lists(impressions))
        return ranker.scores(evidence, torch.get_num_threads())

    def at(self, step: int, without: str | None = None) -> Ranker:
        blends = self._run.blends(step)
        weights = blends.without[without] if without else blends.whole
        return Ranker(self._forest(without), weights)

    def blend(self, scorer: VectorScorer) -> Blends:
        """`scorer` has the vectors of the validation split."""
        if not self._whole:
            return Blends(whole=NETWORK_ALONE)
        if not self._validation:
            return Blends(whole=self._weights_of_source() or WITHOUT_VALIDATION)
        each = [scorer.evidence(table, lists).terms for table, lists in self._validation]
        terms = {name: np.concatenate([some[name] for some in each]) for name in each[0]}
        if self._vocabulary.is_sampled:
            del terms[APPEAL]
        labels = pa.concat_tables(table.select(["labels"]) for table, _ in self._validation)

        def weights(without: str | None) -> Weights:
            kept = {n: term for n, term in terms.items() if not (without and needs(n, without))}
            kept[TREES] = self._trees_on_validation[self._forest(without)]
            return fit_weights(kept, Ragged.from_arrow(labels["labels"]), WITHOUT_VALIDATION)

        groups = [*self._without, LANGUAGE_MODEL]
        return Blends(whole=weights(None), without={group: weights(group) for group in groups})

    def _forest(self, without: str | None) -> Forest | None:
        return self._without.get(without or "", self._whole)

    def _weights_of_source(self) -> Weights | None:
        """A refit has no validation, so it keeps those of the run that it goes on from."""
        if place := self._run.record.settings["init_from"]:
            source = Run.open(place)
            if source.has_ranker and TREES in (
                weights := source.blends(default_step(source)).whole
            ):
                return weights
        return None

    @cached_property
    def _validation(self) -> list[tuple[pa.Table, Lists]]:
        """Each list comes again with a short history, so that the weights suit cold readers too."""
        sample = self.reader.sample("valid", MOST_CANDIDATES_TO_BLEND_BY)
        colder = [with_short_histories(each, np.ones(len(each), bool)) for each in sample]
        return [(table, self.reader.lists(table)) for table in (*sample, *colder)]

    @cached_property
    def _trees_on_validation(self) -> dict[Forest | None, Array]:
        return {
            forest: np.concatenate(
                [forest.scores(lists, torch.get_num_threads()) for _, lists in self._validation]
            )
            for forest in (self._whole, *self._without.values())
            if forest
        }
