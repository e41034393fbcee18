"""One request's work: which articles may be shown, what each scores, and the best of them."""

import itertools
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
from bigfair.recommend.choice import ListOptions
from bigfair.recommend.copies import SeenStories
from bigfair.recommend.offers import Offer, Offers
from bigfair.recommend.ranker.pool import Filter
from bigfair.recommend.scoring import ReaderBatch, ReaderState, Scoring
from bigfair.recommend.variety import VARIED_POOL, varied_order
from bigfair.signals.live.events import OWN_LIST_MARK
from bigfair.signals.live.table import NO_VISIT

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
        explanations: With `explain`, one for each recommendation.
        counts_as_of: If the counts are not those of now, the moment that they are of.
        request_id: Give it as the `impression_id` of this list's events, also in your own log.
    """

    def __init__(self, best: Iterable[Recommendation] = ()) -> None:
        super().__init__(best)
        self.unknown: list[str] = []
        self.explanations: list[Explanation] = []
        self.counts_as_of: datetime | None = None
        self.request_id = OWN_LIST_MARK + os.urandom(12).hex()

    def to_dicts(self) -> list[dict[str, object]]:
        """As JSON gives them."""
        listed = [each._asdict() for each in self]
        for fields, explanation in zip(listed, self.explanations, strict=False):
            fields["explanation"] = explanation._asdict()
        return listed


class Lister:
    """It makes lists from a catalogue and the counts of one moment. Times are in microseconds."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring, self.catalogue, self.counts = scoring, scoring.catalogue, scoring.counts
        self._offers = Offers(scoring)

    @torch.inference_mode()
    def rank(self, requests: Sequence[tuple[ReaderState, ListOptions]], now: int) -> list[Ranking]:
        """Several at once cost far less than each alone."""
        starts = range(0, len(requests), _READERS_AT_ONCE)
        pieces = (requests[first : first + _READERS_AT_ONCE] for first in starts)
        return [ranking for some in pieces for ranking in self._rank_some(some, now)]

    def warm_up(self, now: int) -> None:
        """Do now what all requests share, so that the first does not wait for it."""
        nobody = ReaderState([], None, NO_VISIT, None, {})
        self.catalogue.shelf.find(np.zeros(0, np.int64))
        self.rank([(nobody, ListOptions(None, top=1))], now)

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
    def pool_of(self, reader: ReaderState, choice: ListOptions, now: int) -> Array:
        """The rows that a front page would be chosen from."""
        batch, passing = self.scoring.encode([reader]), self._filter(reader, choice, now)
        return self._offers.front_page.pool(batch, passing, 0, now)

    def _rank_some(
        self, requests: Sequence[tuple[ReaderState, ListOptions]], now: int
    ) -> Iterator[Ranking]:
        batch = self.scoring.encode([reader for reader, _ in requests])
        named, unknown = zip(
            *(self._candidate_rows(*request, now) for request in requests), strict=True
        )
        # Given candidates are scored for all readers together.
        scores = self.scoring.scores(batch, named, now) if any(map(len, named)) else named
        for n, (_, choice) in enumerate(requests):
            own, (article, unknown_article) = batch.only(n), self._similar_to(choice)
            if choice.candidates is None:
                offer, best = self._from_catalogue(own, choice, article, now)
            else:
                offer = self._offers.of_candidates(own, named[n], scores[n], now)
                if article is not None:
                    offer = self._offers.related_to(own, article, offer, now)
                best = self._varied(offer, _best(offer.scores, _places_to_fill(choice)), choice)
                pinned = self._pinned(choice, partial(np.intersect1d, offer.rows), now)
                best = _with_pins(offer, best, pinned, choice.top)
            ranking = self._ranking(offer, best, choice)
            ranking.unknown = list(
                dict.fromkeys(own.unknown_clicks[0] + unknown[n] + unknown_article)
            )
            yield ranking

    def _from_catalogue(
        self, batch: ReaderBatch, choice: ListOptions, article: int | None, now: int
    ) -> tuple[Offer, Array]:
        """An offer, and the places in it to show. It is enlarged until it has enough stories."""
        [reader] = batch.readers
        passing, wanted = self._filter(reader, choice, now), _places_to_fill(choice)
        had = self.catalogue.known_rows(choice.exclude + _read_by(reader, choice))
        size = len(self.catalogue.vectors) if wanted is None else wanted + _SPARE_STORIES
        pinned = self._pinned(choice, passing, now)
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
        return offer, _with_pins(offer, self._varied(offer, best, choice), pinned, choice.top)

    def _pinned(self, choice: ListOptions, passing: Filter, now: int) -> dict[int, int]:
        """The rows that editors have pinned within this list's length, and their places from 0."""
        catalogue, top = self.catalogue, choice.top or sys.maxsize
        if not catalogue.pins or choice.similar_to is not None:
            return {}
        pins = [pin for pin in reversed(catalogue.pins) if now < pin.until and pin.place <= top]
        rows = catalogue.find(pin.news_id for pin in pins)
        passed, places = set(passing(rows).tolist()), dict[int, int]()
        for row, pin in zip(rows.tolist(), pins, strict=True):
            free = (p for p in range(pin.place - 1, top) if p not in places.values())
            if row in passed and (place := next(free, None)) is not None:
                places[row] = place
        return places

    def _ranking(self, offer: Offer, best: Array, choice: ListOptions) -> Ranking:
        columns, shown = self.catalogue.columns, offer.rows[best]
        listed = columns.ids[shown], offer.scores[best].tolist(), columns.titles[shown]
        ranking = Ranking(map(Recommendation, *listed))
        if as_of := self.scoring.as_of:
            ranking.counts_as_of = time_at(as_of)
        if choice.explain and len(best):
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
        self, reader: ReaderState, choice: ListOptions, now: int
    ) -> tuple[Array, list[str]]:
        """The rows of the candidates that pass the filters, and those that are unknown."""
        if choice.candidates is None:
            return np.zeros(0, np.int64), []
        rows, unknown = self._rows_of(choice.candidates, choice.skip_unknown)
        return self._filter(reader, choice, now)(pd.unique(rows)), unknown

    def _similar_to(self, choice: ListOptions) -> tuple[int | None, list[str]]:
        """The row of `similar_to`. If it is unknown, None and a list with its id."""
        if choice.similar_to is None:
            return None, []
        if choice.similar_to in self.catalogue:
            return int(self.catalogue.find([choice.similar_to])[0]), []
        if not choice.skip_unknown:
            raise InputError(
                f"similar_to is {choice.similar_to!r}, which the model does not know.\n"
                "Give it that title, with add_news or --news."
            )
        return None, [choice.similar_to]

    def _filter(self, reader: ReaderState, choice: ListOptions, now: int) -> Filter:
        catalogue = self.catalogue
        left_out = catalogue.known_rows(choice.exclude + _read_by(reader, choice))

        def passing(rows: Array) -> Array:
            if choice.candidates is None:
                rows = catalogue.shelf.available(rows, now)
            if catalogue.is_blocked is not None:
                rows = rows[~catalogue.is_blocked[rows]]
            if len(left_out):
                rows = rows[np.isin(rows, left_out, invert=True)]
            if choice.categories is not None:
                rows = rows[catalogue.is_in_categories(rows, choice.categories)]
            if choice.exclude_categories:
                rows = rows[~catalogue.is_in_categories(rows, choice.exclude_categories)]
            if choice.max_age_hours is not None:
                rows = rows[
                    catalogue.shelf.age_hours(rows, now, self.counts) <= choice.max_age_hours
                ]
            return rows

        return passing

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

    def _varied(self, offer: Offer, best: Array, choice: ListOptions) -> Array:
        if not choice.variety:
            return best
        head, columns = best[:VARIED_POOL], self.catalogue.columns
        rows = offer.rows[head]
        views = self.counts.views(columns.keys[rows])
        order = varied_order(
            offer.scores[head], columns.vectors[rows], views, choice.variety, choice.top
        )
        return np.append(head[order], best[VARIED_POOL:])[: choice.top]


def _read_by(reader: ReaderState, choice: ListOptions) -> list[str]:
    """What is not to be shown again, with the latest last."""
    read = [*reader.history, *filter(None, [reader.page])] if choice.skip_read else []
    is_beside_it = choice.similar_to is not None and choice.candidates is None
    return [*read, str(choice.similar_to)] if is_beside_it else read


def _with_pins(offer: Offer, best: Array, pinned: dict[int, int], top: int | None) -> Array:
    if not pinned:
        return best
    listed = [place for place in best.tolist() if offer.rows[place] not in pinned]
    for row in sorted(pinned, key=pinned.__getitem__):
        listed.insert(pinned[row], int(np.argmax(offer.rows == row)))
    return np.array(listed[:top], np.int64)


def _places_to_fill(choice: ListOptions) -> int | None:
    return choice.top and (max(choice.top, VARIED_POOL) if choice.variety else choice.top)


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
