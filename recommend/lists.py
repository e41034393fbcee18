"""One request's work: which articles may be shown, what each scores, and the best of them."""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.events.times import time_at
from bigfair.recommend.catalogue import NameIndex
from bigfair.recommend.offers import Offer, Offers
from bigfair.recommend.ranker.pool import Filter
from bigfair.recommend.request import Request
from bigfair.recommend.scoring import ReaderBatch, ReaderState, Scoring
from bigfair.recommend.variety import VARIED_POOL, SeenStories, varied_order
from bigfair.signals.facts import OWN_LIST_MARK
from bigfair.signals.live.observations import NO_VISIT

_READERS_AT_ONCE = 32
_QUICKER_TO_SORT = 256
_SPARE_STORIES = 20  # more than are asked for, since some will be copies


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

    def __init__(self, scoring: Scoring) -> None:
        self.scoring, self.catalogue, self.counts = scoring, scoring.catalogue, scoring.counts
        self._offers = Offers(scoring)
        self.front_page = self._offers.front_page

    @torch.inference_mode()
    def rank(self, requests: Sequence[tuple[ReaderState, Request]], now: int) -> list[Ranking]:
        """Several at once cost far less than each alone."""
        starts = range(0, len(requests), _READERS_AT_ONCE)
        pieces = (requests[first : first + _READERS_AT_ONCE] for first in starts)
        return [ranking for some in pieces for ranking in self._rank_some(some, now)]

    def warm_up(self, now: int) -> None:
        """Do now what all requests share, so that the first does not wait for it."""
        nobody = ReaderState([], None, NO_VISIT, None, {})
        self.catalogue.article_index.find(np.zeros(0, np.int64))
        self.rank([(nobody, Request(top=1, exclude_categories=[], exclude_tags=[]))], now)

    @torch.inference_mode()
    def score(
        self, reader: ReaderState, candidates: list[str], now: int
    ) -> tuple[Array, list[str]]:
        """The candidates' scores, and the unknown clicks that were left out."""
        rows, _ = self._rows_of(candidates, skip_unknown=False)
        batch = self.scoring.encode([reader])
        [scores] = self.scoring.scores(batch, [rows], now)
        return scores, batch.unknown_clicks[0]

    @torch.inference_mode()
    def pool_of(self, reader: ReaderState, request: Request, now: int) -> Array:
        """The rows that a front page would be chosen from."""
        batch, passing = self.scoring.encode([reader]), self._filter(reader, request, now)
        return self.front_page.pool(batch, passing, 0, now)[0]

    def _rank_some(
        self, requests: Sequence[tuple[ReaderState, Request]], now: int
    ) -> Iterator[Ranking]:
        batch = self.scoring.encode([reader for reader, _ in requests])
        named, unknown = zip(*(self._candidate_rows(*each, now) for each in requests), strict=True)
        # Given candidates are scored for all readers together.
        scores = self.scoring.scores(batch, named, now) if any(map(len, named)) else named
        for n, (_, request) in enumerate(requests):
            own, (article, unknown_article) = batch.only(n), self._similar_to(request)
            if request.candidates is None:
                offer, best = self._from_catalogue(own, request, article, now)
            else:
                offer = self._offers.of_candidates(own, named[n], scores[n], now)
                if article is not None:
                    offer = self._offers.related_to(own, article, offer, now)
                best = self._varied(offer, _best(offer.scores, _places_to_fill(request)), request)
                pinned = self._pinned(request, partial(np.intersect1d, offer.rows), now)
                best = _with_pins(offer, best, pinned, request.top)
            ranking = self._ranking(offer, best, request)
            ranking.unknown = list(
                dict.fromkeys(own.unknown_clicks[0] + unknown[n] + unknown_article)
            )
            yield ranking

    def _from_catalogue(
        self, batch: ReaderBatch, request: Request, article: int | None, now: int
    ) -> tuple[Offer, Array]:
        """An offer, and the places in it to show. It is enlarged until it has enough stories."""
        [reader] = batch.readers
        passing, wanted = self._filter(reader, request, now), _places_to_fill(request)
        had = self.catalogue.known_rows(_left_out(reader, request))
        size = len(self.catalogue.vectors) if wanted is None else wanted + _SPARE_STORIES
        pinned = self._pinned(request, passing, now)
        while True:
            if article is None:
                offer = self._offers.of_front_page(batch, passing, size, now, list(pinned))
            else:
                offer = self._offers.of_related(batch, article, passing, size, now)
            stories = SeenStories(self.catalogue.columns, had)
            for row in pinned:
                stories.admit(row)
            distinct = (p for p in _best_first(offer.scores, size) if stories.admit(offer.rows[p]))
            best = np.fromiter(itertools.islice(distinct, wanted), np.int64)
            if len(best) == wanted or len(offer.rows) < size or wanted is None:
                break
            size = 4 * len(offer.rows)
        return offer, _with_pins(offer, self._varied(offer, best, request), pinned, request.top)

    def _pinned(self, request: Request, passing: Filter, now: int) -> dict[int, int]:
        """The rows that editors have pinned within this list's length, and their places from 0."""
        catalogue, top = self.catalogue, request.top or sys.maxsize
        if not catalogue.pins or request.similar_to is not None:
            return {}
        pins = [pin for pin in reversed(catalogue.pins) if now < pin.until and pin.place <= top]
        rows = catalogue.find(pin.news_id for pin in pins)
        passed, places = set(passing(rows).tolist()), dict[int, int]()
        for row, pin in zip(rows.tolist(), pins, strict=True):
            free = (p for p in range(pin.place - 1, top) if p not in places.values())
            if row in passed and (place := next(free, None)) is not None:
                places[row] = place
        return places

    def _ranking(self, offer: Offer, best: Array, request: Request) -> Ranking:
        columns, shown = self.catalogue.columns, offer.rows[best]
        listed = columns.ids[shown], offer.scores[best].tolist(), columns.titles[shown]
        ranking = Ranking(map(Recommendation, *listed))
        ranking.data = [json.loads(each) if each else None for each in columns.data[shown]]
        for option, names, index in self._name_filters(request):
            if unknown := [name for name in names if name not in index]:
                ranking.unknown_filters[option] = list(dict.fromkeys(unknown))
        if as_of := self.scoring.as_of:
            ranking.counts_as_of = time_at(as_of)
        if request.explain and len(best):
            groups, closest = offer.explain(best)
            ranking.explanations = [
                Explanation(
                    groups={name: float(shares[place]) for name, shares in groups.items()},
                    closest_click=columns.ids[click] if click >= 0 else None,
                )
                for place, click in enumerate(closest)
            ]
        return ranking

    def _candidate_rows(
        self, reader: ReaderState, request: Request, now: int
    ) -> tuple[Array, list[str]]:
        """The rows of the candidates that pass the filters, and those that are unknown."""
        if request.candidates is None:
            return np.zeros(0, np.int64), []
        rows, unknown = self._rows_of(list(request.candidates), request.skip_unknown)
        return self._filter(reader, request, now)(pd.unique(rows)), unknown

    def _similar_to(self, request: Request) -> tuple[int | None, list[str]]:
        """The row of `similar_to`. If it is unknown, None and a list with its id."""
        if request.similar_to is None:
            return None, []
        if request.similar_to in self.catalogue:
            return int(self.catalogue.find([request.similar_to])[0]), []
        if not request.skip_unknown:
            raise InputError(
                f"similar_to is {request.similar_to!r}, which the model does not know.\n"
                "Give it that title, with add_news or --news."
            )
        return None, [request.similar_to]

    def _filter(self, reader: ReaderState, request: Request, now: int) -> Filter:
        catalogue = self.catalogue
        left_out = catalogue.known_rows(_left_out(reader, request))
        masks = [
            index.has_any(names) != option.startswith("exclude_")
            for option, names, index in self._name_filters(request)
        ]

        def passing(rows: Array) -> Array:
            for is_allowed in masks:
                rows = rows[is_allowed[rows]]
            if request.candidates is None:
                rows = catalogue.article_index.available(rows, now)
            if catalogue.is_blocked is not None:
                rows = rows[~catalogue.is_blocked[rows]]
            if len(left_out):
                rows = rows[np.isin(rows, left_out, invert=True)]
            if request.max_age_hours is not None:
                rows = rows[
                    catalogue.article_index.age_hours(rows, now, self.counts)
                    <= request.max_age_hours
                ]
            return rows

        return passing

    def _name_filters(self, request: Request) -> Iterator[tuple[str, list[str], NameIndex]]:
        for option in ("categories", "exclude_categories", "tags", "exclude_tags"):
            if (names := getattr(request, option)) is not None:
                yield option, names, getattr(self.catalogue, option.removeprefix("exclude_"))

    def _rows_of(self, candidates: list[str], skip_unknown: bool) -> tuple[Array, list[str]]:
        rows = self.catalogue.find(candidates)
        if rows.min(initial=0) == 0:
            return rows, []
        unknown = [candidates[place] for place in np.flatnonzero(rows < 0)]
        if not skip_unknown:
            raise InputError(
                f"the model does not know {len(unknown):,} of the candidates, such as "
                f"{unknown[0]!r}.\nGive it their titles, with add_news or --news."
            )
        return rows[rows >= 0], unknown

    def _varied(self, offer: Offer, best: Array, request: Request) -> Array:
        if not request.variety:
            return best
        head, columns = best[:VARIED_POOL], self.catalogue.columns
        rows = offer.rows[head]
        views = self.counts.views(columns.keys[rows])
        order = varied_order(
            offer.scores[head], columns.vectors[rows], views, request.variety, request.top
        )
        return np.append(head[order], best[VARIED_POOL:])[: request.top]


def _left_out(reader: ReaderState, request: Request) -> list[str]:
    is_page, left_out = request.candidates is None, list(request.exclude or ())
    if is_page if request.skip_read is None else request.skip_read:
        left_out += [*reader.history, *filter(None, [reader.page])]
    return [*left_out, request.similar_to] if is_page and request.similar_to else left_out


def _with_pins(offer: Offer, best: Array, pinned: dict[int, int], top: int | None) -> Array:
    if not pinned:
        return best
    listed = [place for place in best.tolist() if offer.rows[place] not in pinned]
    for row in sorted(pinned, key=pinned.__getitem__):
        listed.insert(pinned[row], int(np.argmax(offer.rows == row)))
    return np.array(listed[:top], np.int64)


def _places_to_fill(request: Request) -> int | None:
    return request.top and (max(request.top, VARIED_POOL) if request.variety else request.top)


def _best_first(scores: Array, usually: int) -> Iterator[int]:
    """All places. Those past the first few are seldom needed, and sorted only then."""
    yield from _best(scores, usually).tolist()
    yield from _best(scores, None)[usually:].tolist()


def _best(scores: Array, top: int | None) -> Array:
    """The places of the highest scores. Of tied ones the earlier comes first."""
    if top is None or len(scores) <= max(top, _QUICKER_TO_SORT):
        return (-scores).argsort(kind="stable")[:top]
    places = np.flatnonzero(scores >= np.partition(scores, -top)[-top])
    return places[np.argsort(-scores[places], kind="stable")][:top]
