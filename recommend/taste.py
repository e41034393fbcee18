"""How much more than the average reader one reader likes each story, from their clicks and skips.

With categories alone, that is (clicks + k) / (expected clicks + k) for each of them. Here stories
are alike by degrees, and the same estimate becomes kriging (Bühlmann's credibility, in insurance):

    liking = 1 + K(stories, seen) (K(seen, seen) + diag(1 / expected))⁻¹ (clicks / expected - 1)

K is how two stories' likings vary together among readers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigfair.core.ragged import Array
from bigfair.signals.facts import lengths_of

SUBJECTS = 24

# K = same category × (_CATEGORY + _WITHIN × cosine) + _ACROSS × cosine
_CATEGORY, _WITHIN, _ACROSS = 0.4, 1.5, 0.2
_LEAST_LIKING = 0.1
_FEWEST_CLICKS = 20 * SUBJECTS


class Stories(NamedTuple):
    directions: Array  # of length 1
    categories: Array

    def covariance(self, other: "Stories") -> Array:
        cosines = self.directions @ other.directions.T
        is_alike = self.categories[:, None] == other.categories
        covariance: Array = is_alike * (_CATEGORY + _WITHIN * cosines) + _ACROSS * cosines
        return covariance


def directions_of(vectors: Array, centre: Array, subjects: Array | None = None) -> Array:
    """News vectors share a large common part, which would make all of them look alike."""
    apart = vectors - centre if subjects is None else (vectors - centre) @ subjects
    directions: Array = apart / lengths_of(apart)[:, None]
    return directions


def liking(stories: Stories, seen: Stories, clicks: Array, expected: Array) -> Array:
    doubt = seen.covariance(seen) + np.diag(1 / expected)
    likings: Array = 1 + stories.covariance(seen) @ np.linalg.solve(doubt, clicks / expected - 1)
    return likings.clip(_LEAST_LIKING)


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
