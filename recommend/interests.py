"""What the subjects that a reader names add to a score, until their clicks and skips know better.

A subject is encoded like a title. How close a title can come to it depends on the model and on the
wording, so each story's cosine is measured against those of the subject's best current stories.
"""

import numpy as np
import pandas as pd

from bigfair.core.ragged import Array
from bigfair.recommend.scoring import ReaderState
from bigfair.recommend.taste import directions_of
from bigfair.signals.facts import lengths_of

INTERESTS = "interests"

# A full match multiplies a newcomer's chance of a click by about e. That alone would bring few such
# stories, so most of the first places are filled as if it were e³, and then put in order by e.
_WEIGHT, _FILLING = 1, 3
_FILLED, _FIRST_PLACES = 7, 10
_CLICKS_TO_HALVE, _VIEWS_TO_HALVE = 2, 10
_FULL_MATCHES, _FEEDBACK = 10, 0.7


class NamedInterests:
    def __init__(self, reader: ReaderState, live_vectors: Array) -> None:
        self._centre = live_vectors.sum(0) / max(len(live_vectors), 1)
        named = directions_of(np.stack(reader.interests), self._centre)
        live = directions_of(live_vectors, self._centre)
        # Its closest titles put a subject in the site's own words (Rocchio's relevance feedback).
        closest = live[np.argsort(live @ named.T, axis=0)[-_FULL_MATCHES:]].sum(0)
        self._subjects = _unit(named + _FEEDBACK * _unit(closest))
        cosines = live @ self._subjects.T
        best = np.sort(cosines, axis=0)[-_FULL_MATCHES:].clip(0)
        self._full = (best.sum(0) / max(len(best), 1)).clip(1e-6)
        self.live_best_first = np.argsort(-(cosines / self._full).max(1), kind="stable")
        clicks = max(len(reader.history), reader.seen["clicked"].sum())
        evidence = clicks / _CLICKS_TO_HALVE + len(reader.seen) / _VIEWS_TO_HALVE
        self._weight = _WEIGHT / (1 + evidence)

    def added_to(self, scores: Array, vectors: Array) -> Array:
        """A match is squared, so that a likeness by chance counts for little."""
        cosines = directions_of(vectors, self._centre) @ self._subjects.T
        added = self._weight * (cosines / self._full).max(1).clip(0, 1) ** 2
        filled, best = (np.argsort(-scores - n * added, kind="stable") for n in (_FILLING, 1))
        first = pd.unique(np.append(filled[:_FILLED], best))[:_FIRST_PLACES]
        added[first] += (_FILLING - 1) * self._weight  # which keeps them above all others
        return np.asarray(added, np.float32)


def _unit(vectors: Array) -> Array:
    directions: Array = vectors / lengths_of(vectors)[:, None]
    return directions
