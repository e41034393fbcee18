"""What a request's list is picked from: its candidates, a pool, or related stories."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bigfair.core.ragged import Array
from bigfair.recommend.front_page import FrontPage, Terms
from bigfair.recommend.interests import INTERESTS, NamedInterests
from bigfair.recommend.ranker.pool import NEAREST, Filter, first_of
from bigfair.recommend.scoring import ReaderBatch, Scoring
from bigfair.recommend.taste import directions_of
from bigfair.signals.facts import trust_in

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


class Offers:
    """Each method is for one reader. Times are in microseconds."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring, self._catalogue = scoring, scoring.catalogue
        self.front_page = FrontPage(scoring)

    def of_candidates(self, batch: ReaderBatch, rows: Array, scores: Array, now: int) -> Offer:
        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            evidence = self._scoring.evidence(batch, [rows], now)
            groups = self._scoring.model.ranker.by_group(evidence, places)
            return groups, evidence.likeness.closest_click[places]

        return self._with_interests(Offer(rows, scores, explain), self._interests(batch, now))

    def of_front_page(
        self, batch: ReaderBatch, passing: Filter, at_least: int, now: int, pinned: list[int]
    ) -> Offer:
        also = list(pinned)
        if interests := self._interests(batch, now):
            best_first = self.front_page.live_at(now)[0][interests.live_best_first]
            also += first_of(
                NEAREST * len(batch.readers[0].interests), best_first, passing
            ).tolist()
        rows, shared = self.front_page.pool(batch, passing, at_least, now, also)
        return self._with_interests(self._scored(batch, rows, now, shared), interests)

    def of_related(
        self, batch: ReaderBatch, article: int, passing: Filter, at_least: int, now: int
    ) -> Offer:
        """The current stories most like the article. If there are too few, all stories are searched."""
        pool, wanted = self._scoring.pool, max(MOST_RELATED, at_least)
        rows = passing(pool.current(now))
        if len(rows) < at_least or not len(pool.most_read):
            rows = passing(self._catalogue.article_index.newest_first)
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
        vectors, live = self._catalogue.columns.vectors, self.front_page.live_at(now)[1]
        centre, [history] = live.sum(0) / max(len(live), 1), batch.histories
        wanted = np.stack([vectors[each].mean(0) for each in ([article], history) if len(each)])
        weights = np.array([1, _HISTORY_WEIGHT * trust_in(len(history))][: len(wanted)], np.float32)
        likeness: Array = directions_of(vectors[rows], centre) @ (
            weights @ directions_of(wanted, centre)
        )
        return likeness

    def _interests(self, batch: ReaderBatch, now: int) -> NamedInterests | None:
        [reader] = batch.readers
        return NamedInterests(reader, self.front_page.live_at(now)[1]) if reader.interests else None

    def _with_interests(self, offer: Offer, interests: NamedInterests | None) -> Offer:
        if not interests:
            return offer
        added = interests.added_to(offer.scores, self._catalogue.columns.vectors[offer.rows])

        def explain(places: Array) -> tuple[dict[str, Array], Array]:
            groups, closest = offer.explain(places)
            return {INTERESTS: added[places]} | groups, closest

        return Offer(offer.rows, offer.scores + added, explain)

    def _scored(
        self, batch: ReaderBatch, rows: Array, now: int, shared: Terms | None = None
    ) -> Offer:
        page = self.front_page
        scores = page.scores(batch, rows, now, shared)
        return Offer(rows, scores, lambda places: page.explained(batch, rows[places], now))
