"""What a request's list is picked from: its candidates, a pool, the catalogue, or related stories."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bigfair.core.ragged import Array
from bigfair.ranker.blend import NETWORK_ALONE, Evidence, Ranker
from bigfair.ranker.pool import Filter
from bigfair.serve.ranking.scoring import Asked, Scoring
from bigfair.signals.facts import lengths_of, trust_in
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

RELATED = "related"
MOST_RELATED = 30

_NUDGE = 0.05  # What a standard deviation of the reader's own scores adds to a cosine.
_TASTE = 0.3  # What the likeness to a long history weighs, beside that to the article.


@dataclass(frozen=True)
class Offer:
    rows: Array
    scores: Array
    # For some places among `rows`: their scores by group, and the rows of their closest clicks.
    explain: Callable[[Array], tuple[dict[str, Array], Array]]


@dataclass(frozen=True)
class _Live:
    minute: int
    rows: Array
    vectors: Array


class Offers:
    """Each method is for one reader. Times are in microseconds."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring, self._catalogue = scoring, scoring.catalogue
        self._live: _Live | None = None

    def of_candidates(self, asked: Asked, rows: Array, scores: Array, now: int) -> Offer:
        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            evidence = self._scoring.evidence(asked, [rows], now)
            return _explained(self._scoring.model.ranker, evidence, places)

        return Offer(rows, scores, explain)

    def of_front_page(
        self, asked: Asked, passing: Filter, at_least: int, now: int, pinned: list[int]
    ) -> Offer:
        if self._scoring.model.pool_ranker:
            rows = self.pool(asked, passing, at_least, now)
            if pinned:
                rows = np.append(rows, np.setdiff1d(pinned, rows))
            return self._unasked(asked, rows, now)
        rows = passing(np.arange(len(self._catalogue.vectors)))
        return self._by_network(asked, rows, self._scoring.of_all(asked)[rows], now)

    def pool(self, asked: Asked, passing: Filter, at_least: int, now: int) -> Array:
        live = self._live_at(now)
        [user] = self._scoring.model.encoder.scorer.user_vectors(asked.encoded).numpy()
        nearest = live.rows[np.argsort(-(live.vectors @ user))]
        return self._scoring.pool.draw(now, passing, nearest, at_least)

    def of_related(
        self, asked: Asked, article: int, passing: Filter, at_least: int, now: int
    ) -> Offer:
        """The nearest of the current stories, or of all if too few of those pass or none is read."""
        pool, wanted = self._scoring.pool, max(MOST_RELATED, at_least)
        rows = passing(pool.current(now))
        if len(rows) < at_least or not len(pool.most_read):
            rows = passing(self._catalogue.shelf.newest_first)
        nearest = rows[
            np.argsort(-self._likeness(asked, article, rows, now), kind="stable")[:wanted]
        ]
        return self.toward(asked, article, self._unasked(asked, nearest, now), now)

    def toward(self, asked: Asked, article: int, offer: Offer, now: int) -> Offer:
        """By likeness to the article, nudged by what the reader would be shown anyway."""
        likeness = self._likeness(asked, article, offer.rows, now)
        spread = float(offer.scores.std()) if len(likeness) else 0
        weight = _NUDGE / spread if spread > 1e-6 else 0

        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            groups, closest = offer.explain(places)
            weighed = {name: weight * shares for name, shares in groups.items()}
            return {RELATED: likeness[places]} | weighed, closest

        return Offer(offer.rows, likeness + weight * offer.scores, explain)

    def _likeness(self, asked: Asked, article: int, rows: Array, now: int) -> Array:
        """To the article, and a little to the reader's history."""
        vectors, live = self._catalogue.columns.vectors, self._live_at(now).vectors
        # News vectors share a large common part, which would make all of them look alike.
        centre, [history] = live.sum(0) / max(len(live), 1), asked.histories
        wanted = vectors[[article]] - centre
        if len(history):
            wanted = np.append(wanted, [vectors[history].mean(0) - centre], axis=0)
        weights = np.array([1, _TASTE * trust_in(len(history))][: len(wanted)], np.float32)
        centred = vectors[rows] - centre
        likeness: Array = centred @ ((weights / lengths_of(wanted)) @ wanted) / lengths_of(centred)
        return likeness

    def _unasked(self, asked: Asked, rows: Array, now: int) -> Offer:
        if not (ranker := self._scoring.model.pool_ranker):
            return self._by_network(asked, rows, self._scoring.of_network(asked, [rows]), now)
        evidence = self._scoring.evidence(asked, [rows], now, in_pool=True)
        return Offer(rows, ranker.scores(evidence), partial(_explained, ranker, evidence))

    def _by_network(self, asked: Asked, rows: Array, scores: Array, now: int) -> Offer:
        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            evidence = self._scoring.evidence(asked, [rows[places]], now)
            return _explained(Ranker(None, NETWORK_ALONE), evidence, np.arange(len(places)))

        return Offer(rows, scores, explain)

    def _live_at(self, now: int) -> _Live:
        minute = now // MICROSECONDS_PER_MINUTE
        if not (live := self._live) or live.minute != minute:
            rows = self._scoring.pool.live(now)
            live = self._live = _Live(minute, rows, self._catalogue.columns.vectors[rows])
        return live


def _explained(ranker: Ranker, evidence: Evidence, places: Array) -> tuple[dict[str, Array], Array]:
    return ranker.by_group(evidence, places), evidence.likeness.closest_click[places]
