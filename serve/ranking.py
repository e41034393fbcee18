"""One request's work: which articles may be shown, what each scores, and the best of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.model.scorer import Readers
from bigfair.serve.catalogue import Catalogue
from bigfair.serve.choice import Choice
from bigfair.serve.encoders import Encoders
from bigfair.serve.popularity.table import CountTable, OwnCounts
from bigfair.serve.variety import VARIED_POOL, is_new_story, varied_order, with_chance_for

_READERS_AT_ONCE = 512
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
    def rank(self, readers: Sequence[Reader], choice: Choice, now: int) -> list[Ranking]:
        """`now` is in microseconds."""
        rows, unknown = self._eligible(choice, now)
        rankings = []
        for reader, (encoded, unknown_clicks) in zip(readers, self.encoded(readers), strict=True):
            shown = self._without(rows, reader.history) if choice.skip_read else rows
            if choice.candidates is None:
                scores = self._scores_of_all(encoded, reader.own)[shown]
            else:
                scores = self._scores_of(shown, encoded, reader.own)
            best = self._pick(shown, scores, choice, now)
            columns = self.catalogue.columns
            listed = columns.ids[shown[best]], scores[best].tolist(), columns.titles[shown[best]]
            rankings.append(Ranking(map(Recommendation, *listed), unknown_clicks + unknown))
        return rankings

    @torch.inference_mode()
    def score(self, reader: Reader, candidates: list[str]) -> tuple[Array, list[str]]:
        """Also the clicks that were left out."""
        rows, _ = self._rows_of(candidates, skip_unknown=False)
        [(encoded, unknown_clicks)] = self.encoded([reader])
        return self._scores_of(rows, encoded, reader.own), unknown_clicks

    def encoded(self, readers: Sequence[Reader]) -> Iterator[tuple[Readers, list[str]]]:
        """Each one's vectors, and the clicks that were left out."""
        for first in range(0, len(readers), _READERS_AT_ONCE):
            some = readers[first : first + _READERS_AT_ONCE]
            rows, unknown = zip(*(self.catalogue.fed(each.history) for each in some), strict=True)
            encoded = self._encoders.readers(
                self.catalogue.vectors, rows, [r.user_id for r in some]
            )
            for number, clicks in enumerate(unknown):
                yield encoded[number : number + 1], clicks

    def _eligible(self, choice: Choice, now: int) -> tuple[Array, list[str]]:
        """The rows that pass the filters, and the candidates that are unknown."""
        rows: Array
        unknown: list[str]
        if choice.candidates is None:
            rows, unknown = np.flatnonzero(self.catalogue.has_article), []
        else:
            distinct = list(dict.fromkeys(choice.candidates))
            rows, unknown = self._rows_of(distinct, choice.skip_unknown)
        rows = self._without(rows, choice.exclude)
        if choice.categories is not None:
            rows = rows[self.catalogue.is_in_categories(rows, choice.categories)]
        if choice.max_age_hours is not None:
            rows = rows[self._age_hours(rows, now) <= choice.max_age_hours]
        return rows, unknown

    def _rows_of(self, candidates: list[str], skip_unknown: bool) -> tuple[Array, list[str]]:
        rows = self.catalogue.find(candidates)
        unknown = [candidates[place] for place in np.flatnonzero(rows < 0)]
        if unknown and not skip_unknown:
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

    def _scores_of(self, rows: Array, reader: Readers, own: OwnCounts) -> Array:
        columns = self.catalogue.columns
        vectors = torch.from_numpy(columns.vectors[rows])
        return self._scorer.of_one(reader, vectors, self._appeal(columns.keys[rows], own)).numpy()

    def _scores_of_all(self, reader: Readers, own: OwnCounts) -> Array:
        keys = self.catalogue.columns.keys
        if self._appeal_of_all is None:
            self._appeal_of_all = self._appeal(keys, OwnCounts())
        scores = self._scorer.of_one(reader, self.catalogue.vectors, self._appeal_of_all).numpy()
        if len(own.keys) and len(met := np.flatnonzero(np.isin(keys, own.keys))):
            scores[met] = self._scores_of(met, reader, own)
        return scores

    def _appeal(self, keys: Array, own: OwnCounts) -> Tensor | None:
        if not self._scorer.popularity:
            return None
        return self._scorer.appeal(torch.from_numpy(self.counts.mix_inputs(keys, own)))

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
    places = np.arange(len(scores))
    if top is not None and top < len(scores):
        places = np.flatnonzero(scores >= np.partition(scores, -top)[-top])
    return places[np.argsort(-scores[places], kind="stable")][:top]
