"""One request's work: which articles may be shown, what each scores, and the best of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.ranker.blend import NETWORK_ALONE, Ranker
from bigfair.serve.ranking.choice import Choice
from bigfair.serve.ranking.scoring import Asked, Reader, Scoring
from bigfair.serve.ranking.variety import VARIED_POOL, is_new_story, varied_order, with_chance_for

_AT_ONCE = 32
_QUICKER_TO_SORT = 256
_MICROSECONDS_PER_HOUR = 3_600 * 10**6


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
    """

    def __init__(self, best: Iterable[Recommendation] = (), unknown: Iterable[str] = ()) -> None:
        super().__init__(best)
        self.unknown = list(dict.fromkeys(unknown))
        self.explanations: list[Explanation] = []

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

    @torch.inference_mode()
    def rank(self, requests: Sequence[tuple[Reader, Choice]], now: int) -> list[Ranking]:
        """Several at once cost far less than each alone."""
        pieces = (requests[first : first + _AT_ONCE] for first in range(0, len(requests), _AT_ONCE))
        return [ranking for some in pieces for ranking in self._rank_some(some, now)]

    def _rank_some(self, requests: Sequence[tuple[Reader, Choice]], now: int) -> Iterator[Ranking]:
        readers, choices = zip(*requests, strict=True)
        asked = self.scoring.ask(readers)
        rows, unknown = zip(*(self._eligible(*request, now) for request in requests), strict=True)
        # Those who ask for the whole catalogue are scored apart, with no copy of its vectors.
        named = [
            r if c.candidates is not None else r[:0] for r, c in zip(rows, choices, strict=True)
        ]
        among_named = self.scoring.scores(asked, named, now)
        columns = self.catalogue.columns
        for n, choice in enumerate(choices):
            scores = among_named[n]
            if choice.candidates is None:
                scores = self.scoring.of_all(asked.only(n))[rows[n]]
            best = self._pick(rows[n], scores, choice, now)
            shown = rows[n][best]
            listed = columns.ids[shown], scores[best].tolist(), columns.titles[shown]
            ranking = Ranking(map(Recommendation, *listed), asked.unknown_clicks[n] + unknown[n])
            if choice.explain and len(best):
                ranking.explanations = self._explain(asked.only(n), rows[n], best, choice, now)
            yield ranking

    @torch.inference_mode()
    def score(self, reader: Reader, candidates: list[str], now: int) -> tuple[Array, list[str]]:
        """Also the clicks that were left out."""
        rows, _ = self._rows_of(candidates, skip_unknown=False)
        asked = self.scoring.ask([reader])
        [scores] = self.scoring.scores(asked, [rows], now)
        return scores, asked.unknown_clicks[0]

    def _explain(
        self, asked: Asked, rows: Array, best: Array, choice: Choice, now: int
    ) -> list[Explanation]:
        ranker = self.scoring.model.ranker
        if choice.candidates is None:
            ranker, rows, best = Ranker(None, NETWORK_ALONE), rows[best], np.arange(len(best))
        evidence = self.scoring.evidence(asked, [rows], now)
        groups, ids = ranker.by_group(evidence, best), self.catalogue.columns.ids
        return [
            Explanation(
                groups={name: float(shares[place]) for name, shares in groups.items()},
                closest_click=ids[click] if click >= 0 else None,
            )
            for place, click in enumerate(evidence.likeness.closest_click[best])
        ]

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
