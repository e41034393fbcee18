"""What the news vectors say of a reader's taste: their liking, named interests and related stories.

*Liking* is how much more than the average reader one likes a story, from their clicks and skips.
With categories alone, that is (clicks + k) / (expected clicks + k) for each of them. Here stories
are alike by degrees, and the same estimate becomes kriging (Bühlmann's credibility, in insurance):

    liking = 1 + K(stories, seen) (K(seen, seen) + diag(1 / expected))⁻¹ (clicks / expected - 1)

K is how two stories' likings vary together among readers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bigfair.core.ragged import Array
from bigfair.signals.facts import lengths_of, trust_in

SUBJECTS = 24

# K = same category × (_CATEGORY + _WITHIN × cosine) + _ACROSS × cosine
_CATEGORY, _WITHIN, _ACROSS = 0.4, 1.5, 0.2
_LEAST_LIKING = 0.1
_FEWEST_CLICKS = 20 * SUBJECTS
_HISTORY_WEIGHT = 0.3  # What the likeness to a long history weighs, beside that to an article.

# A full match with an interest multiplies a newcomer's chance of a click by about e. That alone
# would bring few such stories, so most of the first places are filled as if it were e³, and then
# put in order by e.
_FILLING, _FILLED, _FIRST_PLACES = 3, 7, 10
_CLICKS_TO_HALVE, _VIEWS_TO_HALVE = 2, 10
_FULL_MATCHES, _FEEDBACK = 10, 0.7


class Stories(NamedTuple):
    directions: Array  # of length 1
    categories: Array

    def covariance(self, other: "Stories") -> Array:
        cosines = self.directions @ other.directions.T
        is_alike = self.categories[:, None] == other.categories
        covariance: Array = is_alike * (_CATEGORY + _WITHIN * cosines) + _ACROSS * cosines
        return covariance


def mean_of(vectors: Array) -> Array:
    """Zeros, if there are none."""
    return np.asarray(vectors.sum(0) / max(len(vectors), 1))


def directions_of(vectors: Array, centre: Array | int, subjects: Array | None = None) -> Array:
    """News vectors share a large common part, which would make all of them look alike."""
    apart = vectors - centre if subjects is None else (vectors - centre) @ subjects
    directions: Array = apart / lengths_of(apart)[:, None]
    return directions


def liking(stories: Stories, seen: Stories, clicks: Array, expected: Array) -> Array:
    doubt = seen.covariance(seen) + np.diag(1 / expected)
    likings: Array = 1 + stories.covariance(seen) @ np.linalg.solve(doubt, clicks / expected - 1)
    return likings.clip(_LEAST_LIKING)


def relatedness(vectors: Array, article: Array, history: Array, centre: Array) -> Array:
    """Each vector's likeness to the article's, and with less weight to those of the history."""
    wanted = np.stack([article, history.mean(0)] if len(history) else [article])
    weights = np.array([1, _HISTORY_WEIGHT * trust_in(len(history))][: len(wanted)], np.float32)
    return np.asarray(directions_of(vectors, centre) @ (weights @ directions_of(wanted, centre)))


def subjects_of(histories: Sequence[Array], vectors: Array) -> Array | None:
    """[size, SUBJECTS]: the directions in which readers' histories differ most.

    What one reader's clicks have in common adds up, and the wording of each title does not. None if
    there is too little to tell. Each history holds rows of `vectors`.
    """
    if sum(map(len, histories)) < _FEWEST_CLICKS or vectors.shape[1] <= SUBJECTS:
        return None
    centre = vectors[np.unique(np.concatenate(histories))].mean(0)
    sums = np.array([directions_of(vectors[each], centre).sum(0) for each in histories])
    lengths = np.array([[len(each)] for each in histories])
    tastes = (sums - lengths * sums.sum(0) / lengths.sum()) / np.sqrt(lengths.clip(1))
    axes: Array = np.linalg.eigh(tastes.T @ tastes)[1][:, -SUBJECTS:]
    return axes.astype(np.float32)


class NamedInterests:
    """What the subjects that a reader names add to a score, until their clicks and skips know better.

    A subject is encoded like a title. How close a title can come to it depends on the model and on
    the wording, so each story's cosine is measured against those of its best current stories.
    """

    def __init__(self, named: Sequence[Array], live: Array, clicks: int, seen: Array) -> None:
        """`live` are the current stories' vectors, and `seen` the reader's latest views."""
        self._centre = mean_of(live)
        subjects, live = (directions_of(each, self._centre) for each in (np.stack(named), live))
        # Its closest titles put a subject in the site's own words (Rocchio's relevance feedback).
        closest = live[np.argsort(live @ subjects.T, axis=0)[-_FULL_MATCHES:]].sum(0)
        self._subjects = directions_of(subjects + _FEEDBACK * directions_of(closest, 0), 0)
        cosines = live @ self._subjects.T
        self._full = mean_of(np.sort(cosines, axis=0)[-_FULL_MATCHES:].clip(0)).clip(1e-6)
        self.live_best_first = np.argsort(-(cosines / self._full).max(1), kind="stable")
        clicks = max(clicks, seen["clicked"].sum())
        self._weight = 1 / (1 + (clicks / _CLICKS_TO_HALVE + len(seen) / _VIEWS_TO_HALVE))

    def added_to(self, scores: Array, vectors: Array) -> Array:
        """A match is squared, so that a likeness by chance counts for little."""
        cosines = directions_of(vectors, self._centre) @ self._subjects.T
        added = self._weight * (cosines / self._full).max(1).clip(0, 1) ** 2
        filled, best = (np.argsort(-scores - n * added, kind="stable") for n in (_FILLING, 1))
        first = pd.unique(np.append(filled[:_FILLED], best))[:_FIRST_PLACES]
        added[first] += (_FILLING - 1) * self._weight  # which keeps them above all others
        return np.asarray(added, np.float32)
