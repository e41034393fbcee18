"""One request's work: which articles may be shown, what each scores, and the best of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.core.popularity import KINDS
from bigfair.core.ragged import Array
from bigfair.model.scorer import Readers
from bigfair.serve.catalogue import Catalogue
from bigfair.serve.choice import Choice
from bigfair.serve.encoders import Encoders
from bigfair.serve.popularity.table import CountTable, OwnCounts
from bigfair.serve.variety import VARIED_POOL, is_new_story, varied_order, with_chance_for

_AT_ONCE = 32
_QUICKER_TO_SORT = 256
_MICROSECONDS_PER_HOUR = 3_600 * 10**6


class Recommendation(NamedTuple):
    news_id: str
    score: float
    title: str | None


class Ranking(list[Recommendation]):
    """A list, best first. `unknown` has the clicks and candidates that the model does not know."""

    def __init__(self, best: Iterable[Recommendation] = (), unknown: Iterable[str] = ()) -> None:
        super().__init__(best)
        self.unknown = list(dict.fromkeys(unknown))


@dataclass(frozen=True)
class Reader:
    history: list[str]
    user_id: str | None
    own: OwnCounts


class Ranker:
    """It holds a catalogue and the counts of one moment, and neither changes."""

    def __init__(self, encoders: Encoders, catalogue: Catalogue, counts: CountTable) -> None:
        self.catalogue = catalogue
        self.counts = counts
        self._encoders = encoders
        self._scorer = encoders.scorer
        self._appeal_of_all: Tensor | None = None  # for a reader who has met none of them today

    @torch.inference_mode()
    def rank(self, requests: Sequence[tuple[Reader, Choice]], now: int) -> list[Ranking]:
        """Several at once cost far less than each alone. `now` is in microseconds."""
        pieces = (requests[first : first + _AT_ONCE] for first in range(0, len(requests), _AT_ONCE))
        return [ranking for some in pieces for ranking in self._rank_some(some, now)]

    def _rank_some(self, requests: Sequence[tuple[Reader, Choice]], now: int) -> Iterator[Ranking]:
        readers, choices = zip(*requests, strict=True)
        encoded, unknown_clicks = self.encoded(readers)
        rows, unknown = zip(*(self._eligible(*request, now) for request in requests), strict=True)
        # Those who ask for the whole catalogue are scored apart, with no copy of its vectors.
        named = [
            r if c.candidates is not None else r[:0] for r, c in zip(rows, choices, strict=True)
        ]
        among_named = self._scores_of(named, encoded, [reader.own for reader in readers])
        columns = self.catalogue.columns
        for n, (reader, choice) in enumerate(requests):
            scores = among_named[n]
            if choice.candidates is None:
                scores = self._scores_of_all(encoded[n : n + 1], reader.own)[rows[n]]
            best = self._pick(rows[n], scores, choice, now)
            shown = rows[n][best]
            listed = columns.ids[shown], scores[best].tolist(), columns.titles[shown]
            yield Ranking(map(Recommendation, *listed), unknown_clicks[n] + unknown[n])

    @torch.inference_mode()
    def score(self, reader: Reader, candidates: list[str]) -> tuple[Array, list[str]]:
        """Also the clicks that were left out."""
        rows, _ = self._rows_of(candidates, skip_unknown=False)
        encoded, [unknown_clicks] = self.encoded([reader])
        [scores] = self._scores_of([rows], encoded, [reader.own])
        return scores, unknown_clicks

    def encoded(self, readers: Sequence[Reader]) -> tuple[Readers, Sequence[list[str]]]:
        """Their vectors, and each one's clicks that were left out."""
        rows, unknown = zip(*(self.catalogue.fed(each.history) for each in readers), strict=True)
        columns, user_ids = self.catalogue.columns, [each.user_id for each in readers]
        return self._encoders.readers(columns.vectors, columns.per_news, rows, user_ids), unknown

    def _eligible(self, reader: Reader, choice: Choice, now: int) -> tuple[Array, list[str]]:
        """The rows that pass the filters, and the candidates that are unknown."""
        rows: Array
        unknown: list[str]
        if choice.candidates is None:
            rows, unknown = np.flatnonzero(self.catalogue.has_article), []
        else:
            distinct = list(dict.fromkeys(choice.candidates))
            rows, unknown = self._rows_of(distinct, choice.skip_unknown)
        rows = self._without(rows, choice.exclude + (reader.history if choice.skip_read else []))
        if choice.categories is not None:
            rows = rows[self.catalogue.is_in_categories(rows, choice.categories)]
        if choice.max_age_hours is not None:
            rows = rows[self._age_hours(rows, now) <= choice.max_age_hours]
        return rows, unknown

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

    def _without(self, rows: Array, ids: list[str]) -> Array:
        if not ids:
            return rows
        kept: Array = rows[np.isin(rows, self.catalogue.known_rows(ids), invert=True)]
        return kept

    def _age_hours(self, rows: Array, now: int) -> Array:
        columns = self.catalogue.columns
        hours: Array = (now - columns.published[rows]) / _MICROSECONDS_PER_HOUR
        undated = np.isnan(hours)
        hours[undated] = self.counts.hours_since_first_view(columns.keys[rows[undated]])
        return hours

    def _scores_of(
        self, rows: Sequence[Array], readers: Readers, own: Sequence[OwnCounts]
    ) -> list[Array]:
        """Each reader's, for their own rows."""
        columns = self.catalogue.columns
        keys = [columns.keys[each] for each in rows]
        own_counts = [counts.of(each) for counts, each in zip(own, keys, strict=True)]
        appeal = self._appeal(np.concatenate(keys), np.concatenate(own_counts))
        vectors = [torch.from_numpy(columns.vectors[each]) for each in rows]
        scores = self._scorer.of_several(readers, vectors, appeal).numpy()
        bounds = itertools.accumulate(map(len, rows), initial=0)
        return [scores[start:end] for start, end in itertools.pairwise(bounds)]

    def _scores_of_all(self, reader: Readers, own: OwnCounts) -> Array:
        keys = self.catalogue.columns.keys
        if self._appeal_of_all is None:
            self._appeal_of_all = self._appeal(keys, np.zeros((len(keys), 2)))
        scores = self._scorer.of_one(reader, self.catalogue.vectors, self._appeal_of_all).numpy()
        if len(own.cells):
            met = np.flatnonzero(np.isin(keys, own.cells // len(KINDS)))
            [scores[met]] = self._scores_of([met], reader, [own])
        return scores

    def _appeal(self, keys: Array, own_counts: Array) -> Tensor | None:
        if not self._scorer.popularity:
            return None
        return self._scorer.appeal(torch.from_numpy(self.counts.mix_inputs(keys, own_counts)))

    def _pick(self, rows: Array, scores: Array, choice: Choice, now: int) -> Array:
        """Places among `rows`, in the order to show them."""
        columns = self.catalogue.columns
        if choice.variety:
            pool = _best(scores, choice.top and max(choice.top, VARIED_POOL))
            head = pool[:VARIED_POOL]
            vectors, views = (
                columns.vectors[rows[head]],
                self.counts.views(columns.keys[rows[head]]),
            )
            order = varied_order(scores[head], vectors, views, choice.variety, choice.top)
            best = np.append(head[order], pool[VARIED_POOL:])[: choice.top]
        else:
            best = _best(scores, choice.top)

        def new_stories() -> Array:
            views = self.counts.views(columns.keys[rows])
            return np.flatnonzero(is_new_story(self._age_hours(rows, now), views))

        return with_chance_for(new_stories, best, choice.explore)


def _best(scores: Array, top: int | None) -> Array:
    """The places of the highest scores. Of tied ones the earlier comes first."""
    if top is None or len(scores) <= max(top, _QUICKER_TO_SORT):
        return (-scores).argsort(kind="stable")[:top]
    places = np.flatnonzero(scores >= np.partition(scores, -top)[-top])
    return places[np.argsort(-scores[places], kind="stable")][:top]
