"""A score is a weighted sum of a few terms: the trees', and those that come from the network.

The network scores its own training days too well, and trees that saw its output there would
trust it too much. So the trees never see it, and these weights are fitted on validation.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bigfair.core.process import lazy
from bigfair.core.ragged import Array, Ragged
from bigfair.recommend.ranker.columns import Clicks
from bigfair.recommend.ranker.forest import Forest
from bigfair.signals.definitions import HEAT, LANGUAGE_MODEL, LIKENESSES, POPULARITY, VISIT
from bigfair.signals.facts import Likeness, Lists
from bigfair.store.run import StoredForest, Vocabulary, Weights

TREES, INTEREST, APPEAL = "trees", "interest", "appeal"
NETWORK_ALONE: Weights = {INTEREST: 1.0, APPEAL: 1.0}
WITHOUT_VALIDATION: Weights = {TREES: 1.0, INTEREST: 0.5}

_GROUPS = {INTEREST: LANGUAGE_MODEL, APPEAL: POPULARITY, HEAT: POPULARITY} | {
    s.name: s.group for s in LIKENESSES
}
_NEWTON_STEPS = 8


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
        alike = {signal.name: signal.of(self.likeness) for signal in LIKENESSES}
        heat = (
            {HEAT: self.lists.counted[HEAT].astype(np.float32)}
            if HEAT in self.lists.counted
            else {}
        )
        return {INTEREST: self.interest, APPEAL: self.appeal} | alike | heat


@dataclass(frozen=True)
class Ranker:
    forest: Forest | None
    weights: Weights

    @classmethod
    def of(cls, forest: StoredForest | None, weights: Weights, vocabulary: Vocabulary) -> "Ranker":
        return cls(Forest(forest, vocabulary) if forest else None, weights)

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
        for name in self.weights.keys() - {TREES}:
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
