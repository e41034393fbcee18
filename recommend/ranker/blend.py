"""A score is a weighted sum of a few terms: the trees', and those that come from the network.

The network scores its own training days too well, and trees that saw its output there would
trust it too much. So the trees never see it, and these weights are fitted on validation.

LightGBM is imported only where there are trees, so a model without them runs without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bigfair.core.process import lazy
from bigfair.core.ragged import Array, Ragged
from bigfair.recommend.ranker.columns import Clicks, columns_named, table_of
from bigfair.signals.definitions import HEAT, LANGUAGE_MODEL, LIKENESSES, POPULARITY, VISIT
from bigfair.signals.facts import Likeness, Lists
from bigfair.store.run import StoredForest, Vocabulary, Weights

TREES, INTEREST, APPEAL = "trees", "interest", "appeal"
NETWORK_ALONE: Weights = {INTEREST: 1.0, APPEAL: 1.0}
WITHOUT_VALIDATION: Weights = {TREES: 1.0, INTEREST: 0.5}

_GROUPS = {INTEREST: LANGUAGE_MODEL, APPEAL: POPULARITY, HEAT: POPULARITY}
_GROUPS |= {signal.name: signal.group for signal in LIKENESSES}
_NEWTON_STEPS = 8


class Forest:
    def __init__(self, stored: StoredForest, vocabulary: Vocabulary) -> None:
        import lightgbm

        self.columns = columns_named(stored.columns, vocabulary)
        self._booster = lightgbm.Booster(model_str=stored.trees)
        self._mean = float(self._shares(np.zeros((1, len(self.columns))))[0, -1])

    def scores(self, lists: Lists, threads: int = 1) -> Array:
        """The trees' scores less their mean in training, so that `by_group` adds up to them.

        For a request, starting more threads costs more than it saves.
        """
        table = table_of(self.columns, lists)
        if not len(table):
            return np.zeros(0)
        return np.asarray(self._booster.predict(table, num_threads=threads) - self._mean)

    def by_group(self, lists: Lists, places: Array) -> dict[str, Array]:
        """Some candidates' scores, shared out by Shapley values (Lundberg and others, 2020)."""
        shares = self._shares(table_of(self.columns, lists)[places])
        groups: dict[str, Array] = {}
        for column, share in zip(self.columns, shares.T, strict=False):
            groups[column.group] = groups.get(column.group, 0) + share
        return groups

    def _shares(self, table: Array) -> Array:
        """[rows, columns + 1], with the mean last."""
        return np.asarray(self._booster.predict(table, pred_contrib=True, num_threads=1))


@dataclass(frozen=True)
class Evidence:
    """All that is known of some lists' candidates."""

    lists: Lists
    likeness: Likeness
    interest: Array  # The network's score is the sum of these two.
    appeal: Array

    @lazy
    def terms(self) -> dict[str, Array]:
        """Every term of the score but the trees'."""
        terms = {INTEREST: self.interest, APPEAL: self.appeal}
        terms |= {signal.name: signal.of(self.likeness) for signal in LIKENESSES}
        if HEAT in self.lists.counted:
            terms[HEAT] = self.lists.counted[HEAT].astype(np.float32)
        return terms


@dataclass(frozen=True)
class Ranker:
    forest: Forest | None
    weights: Weights

    def scores(self, evidence: Evidence, threads: int = 1) -> Array:
        terms = evidence.terms
        if self.forest:
            terms = terms | {TREES: self.forest.scores(evidence.lists, threads)}
        scores = np.dot(list(self.weights.values()), [terms[name] for name in self.weights])
        return np.asarray(scores, np.float32)

    def by_group(self, evidence: Evidence, places: Array) -> dict[str, Array]:
        """What each group of signals adds to some candidates' scores."""
        groups = self.forest.by_group(evidence.lists, places) if self.forest else {}
        groups = {name: self.weights[TREES] * share for name, share in groups.items()}
        for name in sorted(self.weights.keys() - {TREES}):  # so that every process sums alike
            share = self.weights[name] * evidence.terms[name][places]
            groups[_GROUPS[name]] = groups.get(_GROUPS[name], 0) + share
        return dict(sorted(groups.items()))


def needs(term: str, group: str) -> bool:
    """Whether a ranker without the group lacks the term."""
    if term == APPEAL:  # The popularity mix also reads the reader's own counts.
        return group in (POPULARITY, VISIT)
    return term != TREES and group in (_GROUPS[term], LANGUAGE_MODEL)


def fit_weights(
    terms: Mapping[str, Array], seen: Clicks, prior: Weights, prior_in_lists: int = 100
) -> Weights:
    """Logistic regression on pairs of a click and a non-click, with each list weighing 1, as in AUC.

    The weights are drawn toward `prior`, so a small validation split changes them little.
    """
    values, labels = np.column_stack(list(terms.values())).astype(np.float64), seen.labels
    clicks, others = np.flatnonzero(labels.values), np.flatnonzero(labels.values == 0)
    lists = labels.rows[others]
    # In a list with several clicks, the non-clicks take turns among them.
    clicks_of = Ragged(clicks, np.bincount(labels.rows[clicks], minlength=len(labels)))
    partners = clicks[clicks_of.starts[lists] + labels.places[others] % clicks_of.lengths[lists]]
    margins, shares = values[partners] - values[others], 1 / np.bincount(lists)[lists]
    offsets = 0 if seen.offsets is None else seen.offsets[partners] - seen.offsets[others]
    if seen.weights is not None:
        shares *= seen.weights[lists] / seen.weights.mean()

    start = np.array([prior.get(name, 0.0) for name in terms])
    variances = np.average(margins**2, axis=0, weights=shares).clip(1e-6)
    stiffness = prior_in_lists * variances / 4
    weights = np.zeros(len(start))  # From zero, Newton's method does not overshoot.
    for _ in range(_NEWTON_STEPS):
        wrong = (1 - np.tanh((margins @ weights + offsets) / 2)) / 2
        slope = margins.T @ (shares * wrong) - stiffness * (weights - start)
        curvature = (margins.T * (shares * wrong * (1 - wrong))) @ margins + np.diag(stiffness)
        weights += np.linalg.solve(curvature, slope)
    return dict(zip(terms, weights.round(4).tolist(), strict=True))
