"""One request's work: which articles may be shown, what each scores, and the best of them."""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from bigfair.core.errors import InputError
from bigfair.core.process import lazy
from bigfair.core.ragged import Array
from bigfair.events.times import time_at
from bigfair.recommend.front_page import FrontPage, Terms
from bigfair.recommend.ranker.pool import NEAREST, first_of
from bigfair.recommend.request import Request
from bigfair.recommend.scoring import ReaderBatch, ReaderState, Scoring
from bigfair.recommend.taste import NamedInterests, mean_of, relatedness
from bigfair.recommend.variety import VARIED_POOL, SeenStories, varied_order
from bigfair.signals.facts import OWN_LIST_MARK
from bigfair.signals.live.observations import NO_VISIT
from bigfair.store.model import StoredFrontPage

_READERS_AT_ONCE = 32
_QUICKER_TO_SORT = 256
_SPARE_STORIES = 20  # more than are asked for, since some will be copies
_FEWEST_RELATED = 30
_OWN_SCORE_WEIGHT = 0.05  # What a standard deviation of the reader's own scores adds to a cosine.


class Recommendation(NamedTuple):
    news_id: str
    score: float
    title: str | None


class Explanation(NamedTuple):
    groups: dict[str, float]  # what each group of signals adds to the score
    closest_click: str | None  # the article of the history that is most like this one


class Ranking(list[Recommendation]):
    """A list, best first.

    Attributes:
        unknown: The clicks and candidates that the model does not know.
        unknown_filters: By option, the categories and tags that no article has.
        data: Each recommendation's `data`, or None.
        explanations: With `explain`, one for each recommendation.
        counts_as_of: If the counts are not those of now, the moment that they are of.
        request_id: Give it as the `impression_id` of this list's events, also in your own log.
    """

    def __init__(self, best: Iterable[Recommendation] = ()) -> None:
        super().__init__(best)
        self.unknown: list[str] = []
        self.unknown_filters: dict[str, list[str]] = {}
        self.data: list[dict[str, object] | None] = []
        self.explanations: list[Explanation] = []
        self.counts_as_of: datetime | None = None
        self.request_id = OWN_LIST_MARK + os.urandom(12).hex()

    def to_dicts(self) -> list[dict[str, object]]:
        """As JSON gives them."""
        listed = [each._asdict() for each in self]
        for fields, data in zip(listed, self.data, strict=False):
            fields |= {"data": data} if data else {}
        for fields, explanation in zip(listed, self.explanations, strict=False):
            fields["explanation"] = explanation._asdict()
        return listed


class Lister:
    """It makes lists from a catalogue and the counts of one moment. Times are in microseconds."""

    def __init__(self, scoring: Scoring, learned: StoredFrontPage) -> None:
        self.scoring, self.catalogue, self.counts = scoring, scoring.catalogue, scoring.counts
        self.front_page = FrontPage(scoring, learned)

    @torch.inference_mode()
    def rank(self, requests: Sequence[tuple[ReaderState, Request]], now: int) -> list[Ranking]:
        """Several at once cost far less than each alone."""
        rankings: list[Ranking] = []
        for first in range(0, len(requests), _READERS_AT_ONCE):
            readers, asked = zip(*requests[first : first + _READERS_AT_ONCE], strict=True)
            batch = self.scoring.encode(readers, now)
            drafts = [_Draft(self, batch.only(n), request) for n, request in enumerate(asked)]
            # Given candidates are scored for all readers together.
            given = [each.candidates for each in drafts]
            scores = self.scoring.scores(batch, given) if any(map(len, given)) else given
            rankings += map(_Draft.finish, drafts, scores)
        return rankings

    def warm_up(self, now: int) -> None:
        """Do now what all requests share, so that the first does not wait for it."""
        nobody = ReaderState([], None, NO_VISIT, None, {})
        self.catalogue.article_index.find(np.zeros(0, np.int64))
        self.rank([(nobody, Request(top=1, exclude_categories=[], exclude_tags=[]))], now)

    @torch.inference_mode()
    def pool_of(self, reader: ReaderState, request: Request, now: int) -> Array:
        """The rows that a front page would be chosen from."""
        batch = self.scoring.encode([reader], now)
        return self.front_page.pool(batch, _Draft(self, batch, request).passing, 0)[0]


class _Offer(NamedTuple):
    """What a list is picked from. A score is `weight` × the model's, and the `additions`."""

    rows: Array
    scores: Array
    additions: Terms
    weight: float = 1


class _Draft:
    """One request's list in the making. Articles are rows of the catalogue."""

    def __init__(self, lister: Lister, batch: ReaderBatch, request: Request) -> None:
        self._scoring, self._front_page = lister.scoring, lister.front_page
        self._catalogue = catalogue = lister.catalogue
        self._batch, self._request, self._ranking = batch, request, Ranking()
        self._is_page = request.candidates is None
        self._left_out = catalogue.known_rows(self._ids_left_out())
        self._masks = list(self._masks_by_name())
        named = list(request.candidates or ())
        rows, unknown = catalogue.candidate_rows(named, request.skip_unknown)
        self.candidates = rows if self._is_page else self.passing(pd.unique(rows))
        self._similar_to = catalogue.row_of(request.similar_to) if request.similar_to else None
        if request.similar_to and self._similar_to is None:
            if not request.skip_unknown:
                raise InputError(
                    f"similar_to is {request.similar_to!r}, which the model does not know.\n"
                    "Give it that title, with add_news or --news."
                )
            unknown.append(request.similar_to)
        self._ranking.unknown = list(dict.fromkeys(batch.unknown_clicks[0] + unknown))

    def finish(self, scores_of_candidates: Array) -> Ranking:
        top, pinned = self._request.top, self._pinned()
        wanted = max(top, VARIED_POOL) if top and self._request.variety else top
        if self._is_page:
            offer, best = self._from_catalogue(wanted, list(pinned))
        else:
            offer = self._related(self._with_interests(self.candidates, scores_of_candidates))
            best = _best(offer.scores, wanted)
        if self._request.variety:
            best = self._varied(offer, best)[:top]
        if pinned:
            listed = [place for place in best.tolist() if offer.rows[place] not in pinned]
            for row in sorted(pinned, key=pinned.__getitem__):
                listed.insert(pinned[row], int(np.argmax(offer.rows == row)))
            best = np.array(listed[:top], np.int64)

        ranking, columns, shown = self._ranking, self._catalogue.columns, offer.rows[best]
        scores = offer.scores[best].tolist()
        ranking += map(Recommendation, columns.ids[shown], scores, columns.titles[shown])
        ranking.data = [json.loads(each) if each else None for each in columns.data[shown]]
        if as_of := self._scoring.as_of:
            ranking.counts_as_of = time_at(as_of)
        if self._request.explain and len(best):
            ranking.explanations = list(self._explanations(offer, best))
        return ranking

    def passing(self, rows: Array) -> Array:
        """Those that the request and the editors allow, in their order."""
        catalogue, now = self._catalogue, self._batch.now
        for is_allowed in self._masks:
            rows = rows[is_allowed[rows]]
        if self._is_page:
            rows = catalogue.article_index.available(rows, now)
        if catalogue.is_blocked is not None:
            rows = rows[~catalogue.is_blocked[rows]]
        if len(self._left_out):
            rows = rows[np.isin(rows, self._left_out, invert=True)]
        if (hours := self._request.max_age_hours) is not None:
            rows = rows[catalogue.article_index.age_hours(rows, now, self._scoring.counts) <= hours]
        return rows

    def _ids_left_out(self) -> list[str]:
        request, [reader] = self._request, self._batch.readers
        ids = list(request.exclude or ())
        if self._is_page if request.skip_read is None else request.skip_read:
            ids += [*reader.history, *filter(None, [reader.page])]
        return [*ids, request.similar_to] if self._is_page and request.similar_to else ids

    def _masks_by_name(self) -> Iterator[Array]:
        """Which articles each filter allows. It also notes the names that no article has."""
        for option in ("categories", "exclude_categories", "tags", "exclude_tags"):
            if (names := getattr(self._request, option)) is not None:
                index = getattr(self._catalogue, option.removeprefix("exclude_"))
                has_any, unknown = index.look_up(names)
                if unknown:
                    self._ranking.unknown_filters[option] = unknown
                yield has_any != option.startswith("exclude_")

    def _pinned(self) -> dict[int, int]:
        """The rows that editors have pinned within this list's length, and their places from 0."""
        catalogue, top, now = self._catalogue, self._request.top or sys.maxsize, self._batch.now
        if not catalogue.pins or self._request.similar_to:
            return {}
        pins = [pin for pin in reversed(catalogue.pins) if now < pin.until and pin.place <= top]
        rows = catalogue.find(pin.news_id for pin in pins)
        places = dict[int, int]()
        allowed = self.passing(rows) if self._is_page else self.candidates
        for row, pin in zip(rows.tolist(), pins, strict=True):
            free = (p for p in range(pin.place - 1, top) if p not in places.values())
            if row in allowed and (place := next(free, None)) is not None:
                places[row] = place
        return places

    def _from_catalogue(self, wanted: int | None, pinned: list[int]) -> tuple[_Offer, Array]:
        """An offer, and the places in it to show. It is enlarged until it has enough stories."""
        size = len(self._catalogue.columns.ids) if wanted is None else wanted + _SPARE_STORIES
        while True:
            offer = self._pool(size, pinned) if self._similar_to is None else self._nearest(size)
            stories = SeenStories(self._catalogue.columns, self._left_out)
            for row in pinned:
                stories.admit(row)
            distinct = (p for p in _best(offer.scores, None) if stories.admit(offer.rows[p]))
            best = np.fromiter(itertools.islice(distinct, wanted), np.int64)
            if len(best) == wanted or len(offer.rows) < size or wanted is None:
                return offer, best
            size = 4 * len(offer.rows)

    def _pool(self, at_least: int, also: list[int]) -> _Offer:
        page, batch = self._front_page, self._batch
        if named := batch.readers[0].interests:
            best_first = page.live_at(batch.now).rows[self._interests.live_best_first]
            also = also + first_of(NEAREST * len(named), best_first, self.passing).tolist()
        rows, shared = page.pool(batch, self.passing, at_least, also)
        return self._with_interests(rows, page.scores(batch, rows, shared))

    def _nearest(self, at_least: int) -> _Offer:
        """The current stories most like `similar_to`. If they are too few, all are searched."""
        pool = self._scoring.pool
        rows = self.passing(pool.current(self._batch.now))
        if len(rows) < at_least or not len(pool.most_read):
            rows = self.passing(pool.index.newest_first)
        rows = rows[_best(self._relatedness(rows), max(_FEWEST_RELATED, at_least))]
        return self._related(_Offer(rows, self._front_page.scores(self._batch, rows), {}))

    def _related(self, offer: _Offer) -> _Offer:
        """Scored by likeness to `similar_to`, if there is one, with its own scores as an addition."""
        if self._similar_to is None:
            return offer
        likeness = self._relatedness(offer.rows)
        spread = float(offer.scores.std()) if len(likeness) else 0
        weight = _OWN_SCORE_WEIGHT / spread if spread > 1e-6 else 0
        additions = {"related": likeness} | {n: weight * a for n, a in offer.additions.items()}
        return _Offer(offer.rows, likeness + weight * offer.scores, additions, weight)

    def _relatedness(self, rows: Array) -> Array:
        vectors, [history] = self._catalogue.columns.vectors, self._batch.histories
        centre = mean_of(self._front_page.live_at(self._batch.now).vectors)
        return relatedness(vectors[rows], vectors[self._similar_to], vectors[history], centre)

    def _with_interests(self, rows: Array, scores: Array) -> _Offer:
        if not self._batch.readers[0].interests:
            return _Offer(rows, scores, {})
        added = self._interests.added_to(scores, self._catalogue.columns.vectors[rows])
        return _Offer(rows, scores + added, {"interests": added})

    @lazy
    def _interests(self) -> NamedInterests:
        [reader], live = self._batch.readers, self._front_page.live_at(self._batch.now)
        return NamedInterests(reader.interests, live.vectors, len(reader.history), reader.seen)

    def _varied(self, offer: _Offer, best: Array) -> Array:
        head, columns, request = best[:VARIED_POOL], self._catalogue.columns, self._request
        rows, scores = offer.rows[head], offer.scores[head]
        views = self._scoring.counts.views(columns.keys[rows])
        order = varied_order(scores, columns.vectors[rows], views, request.variety, request.top)
        return np.append(head[order], best[VARIED_POOL:])

    def _explanations(self, offer: _Offer, best: Array) -> Iterator[Explanation]:
        if self._is_page:
            groups, closest = self._front_page.explained(self._batch, offer.rows[best])
        else:
            evidence = self._scoring.evidence(self._batch, [offer.rows])
            groups = self._scoring.model.ranker.by_group(evidence, best)
            closest = evidence.likeness.closest_click[best]
        shares = {name: added[best] for name, added in offer.additions.items()}
        shares |= {name: offer.weight * share for name, share in groups.items()}
        for place, click in enumerate(closest):
            own = {name: float(share[place]) for name, share in shares.items()}
            yield Explanation(own, self._catalogue.columns.ids[click] if click >= 0 else None)


def _best(scores: Array, top: int | None) -> Array:
    """The places of the highest scores. Of tied ones the earlier comes first."""
    if top is None or len(scores) <= max(top, _QUICKER_TO_SORT):
        return (-scores).argsort(kind="stable")[:top]
    places = np.flatnonzero(scores >= np.partition(scores, -top)[-top])
    return places[np.argsort(-scores[places], kind="stable")][:top]
