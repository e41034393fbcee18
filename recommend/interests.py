"""What the subjects that a reader names add to a score, until their clicks and skips know better.

A subject is encoded like a title. How close a title can come to it depends on the model and on the
wording, so each story's cosine is measured against those of the subject's best current stories.
"""

import numpy as np

from bigfair.core.ragged import Array
from bigfair.recommend.ranker.taste import directions_of
from bigfair.recommend.scoring import ReaderState

INTERESTS = "interests"

# A full match multiplies a newcomer's chance of a click by e to this power. It is the least that
# fills a first page. More would bring stale stories, and make a wrong subject cost more.
_WEIGHT = 3
_CLICKS_TO_HALVE, _VIEWS_TO_HALVE = 2, 10
_FULL_MATCHES = 10


class NamedInterests:
    def __init__(self, reader: ReaderState, live_vectors: Array) -> None:
        self._centre = live_vectors.sum(0) / max(len(live_vectors), 1)
        self._subjects = directions_of(np.stack(reader.interests), self._centre)
        cosines = self._cosines(live_vectors)
        best = np.sort(cosines, axis=0)[-_FULL_MATCHES:].clip(0)
        self._full = (best.sum(0) / max(len(best), 1)).clip(1e-6)
        self.live_best_first = np.argsort(-(cosines / self._full).max(1), kind="stable")
        clicks = max(len(reader.history), reader.seen["clicked"].sum())
        self._weight = _WEIGHT / (
            1 + clicks / _CLICKS_TO_HALVE + len(reader.seen) / _VIEWS_TO_HALVE
        )

    def scores(self, vectors: Array) -> Array:
        """Squared, so that a likeness by chance counts for little."""
        matches = (self._cosines(vectors) / self._full).max(1).clip(0, 1)
        return np.asarray(self._weight * matches**2, np.float32)

    def _cosines(self, vectors: Array) -> Array:
        cosines: Array = directions_of(vectors, self._centre) @ self._subjects.T
        return cosines
