"""What a request's list is picked from: its candidates, a pool, the catalogue, or related stories."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bigfair.core.ragged import Array
from bigfair.ranker.blend import NETWORK_ALONE, Evidence, Ranker
from bigfair.ranker.pool import Filter
from bigfair.serve.ranking.scoring import ReaderBatch, Scoring
from bigfair.signals.facts import lengths_of, trust_in
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

RELATED = "related"
MOST_RELATED = 30

_OWN_SCORE_WEIGHT = 0.05  # What a standard deviation of the reader's own scores adds to a cosine.
_HISTORY_WEIGHT = 0.3  # What the likeness to a long history weighs, beside that to the article.


@dataclass(frozen=True)
class Offer:
    rows: Array
    scores: Array
    # For some places among `rows`: their scores by group, and the rows of their closest clicks.
    explain: Callable[[Array], tuple[dict[str, Array], Array]]


@dataclass(frozen=True)
class _LiveStories:
    minute: int
    rows: Array
    vectors: Array


class Offers:
    """Each method is for one reader. Times are in microseconds."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring, self._catalogue = scoring, scoring.catalogue
        self._live: _LiveStories | None = None

    def of_candidates(self, batch: ReaderBatch, rows: Array, scores: Array, now: int) -> Offer:
        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            evidence = self._scoring.evidence(batch, [rows], now)
            return _explained(self._scoring.model.ranker, evidence, places)

        return Offer(rows, scores, explain)

    def of_front_page(
        self, batch: ReaderBatch, passing: Filter, at_least: int, now: int, pinned: list[int]
    ) -> Offer:
        if self._scoring.model.pool_ranker:
            rows = self.pool(batch, passing, at_least, now)
            if pinned:
                rows = np.append(rows, np.setdiff1d(pinned, rows))
            return self._scored(batch, rows, now)
        rows = passing(np.arange(len(self._catalogue.vectors)))
        return self._by_network(batch, rows, self._scoring.of_all(batch)[rows], now)

    def pool(self, batch: ReaderBatch, passing: Filter, at_least: int, now: int) -> Array:
        live = self._live_at(now)
        [user] = self._scoring.model.encoder.scorer.user_vectors(batch.encoded).numpy()
        nearest = live.rows[np.argsort(-(live.vectors @ user))]
        return self._scoring.pool.draw(now, passing, nearest, at_least)

    def of_related(
        self, batch: ReaderBatch, article: int, passing: Filter, at_least: int, now: int
    ) -> Offer:
        """The current stories most like the article. If there are too few, all stories are searched."""
        pool, wanted = self._scoring.pool, max(MOST_RELATED, at_least)
        rows = passing(pool.current(now))
        if len(rows) < at_least or not len(pool.most_read):
            rows = passing(self._catalogue.shelf.newest_first)
        nearest = rows[
            np.argsort(-self._likeness(batch, article, rows, now), kind="stable")[:wanted]
        ]
        return self.related_to(batch, article, self._scored(batch, nearest, now), now)

    def related_to(self, batch: ReaderBatch, article: int, offer: Offer, now: int) -> Offer:
        """Score the offer by likeness to the article, with its own scores as a small addition."""
        likeness = self._likeness(batch, article, offer.rows, now)
        spread = float(offer.scores.std()) if len(likeness) else 0
        weight = _OWN_SCORE_WEIGHT / spread if spread > 1e-6 else 0

        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            groups, closest = offer.explain(places)
            weighed = {name: weight * shares for name, shares in groups.items()}
            return {RELATED: likeness[places]} | weighed, closest

        return Offer(offer.rows, likeness + weight * offer.scores, explain)

    def _likeness(self, batch: ReaderBatch, article: int, rows: Array, now: int) -> Array:
        """Each row's likeness to the article, and with less weight to the reader's history."""
        vectors, live = self._catalogue.columns.vectors, self._live_at(now).vectors
        # News vectors share a large common part, which would make all of them look alike.
        centre, [history] = live.sum(0) / max(len(live), 1), batch.histories
        wanted = vectors[[article]] - centre
        if len(history):
            wanted = np.append(wanted, [vectors[history].mean(0) - centre], axis=0)
        weights = np.array([1, _HISTORY_WEIGHT * trust_in(len(history))][: len(wanted)], np.float32)
        centred = vectors[rows] - centre
        likeness: Array = centred @ ((weights / lengths_of(wanted)) @ wanted) / lengths_of(centred)
        return likeness

    def _scored(self, batch: ReaderBatch, rows: Array, now: int) -> Offer:
        if not (ranker := self._scoring.model.pool_ranker):
            return self._by_network(batch, rows, self._scoring.of_network(batch, [rows]), now)
        evidence = self._scoring.evidence(batch, [rows], now, in_pool=True)
        return Offer(rows, ranker.scores(evidence), partial(_explained, ranker, evidence))

    def _by_network(self, batch: ReaderBatch, rows: Array, scores: Array, now: int) -> Offer:
        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            evidence = self._scoring.evidence(batch, [rows[places]], now)
            return _explained(Ranker(None, NETWORK_ALONE), evidence, np.arange(len(places)))

        return Offer(rows, scores, explain)

    def _live_at(self, now: int) -> _LiveStories:
        minute = now // MICROSECONDS_PER_MINUTE
        if not (live := self._live) or live.minute != minute:
            rows = self._scoring.pool.live(now)
            live = self._live = _LiveStories(minute, rows, self._catalogue.columns.vectors[rows])
        return live


def _explained(ranker: Ranker, evidence: Evidence, places: Array) -> tuple[dict[str, Array], Array]:
    return ranker.by_group(evidence, places), evidence.likeness.closest_click[places]
