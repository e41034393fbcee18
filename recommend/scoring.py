"""The scores of some readers' candidates, from a catalogue and the counts of one moment."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from bigfair.core.process import lazy
from bigfair.core.ragged import Array, Ragged
from bigfair.model.scorer import EncodedReaders
from bigfair.recommend.catalogue import Catalogue
from bigfair.recommend.model import RankingModel
from bigfair.recommend.ranker.blend import Evidence
from bigfair.recommend.ranker.pool import Pool
from bigfair.signals.definitions import count
from bigfair.signals.facts import (
    NO_ARTICLE,
    UNKNOWN_ARTICLE,
    UNKNOWN_PAGE,
    CountFeatures,
    Likeness,
    Lists,
)
from bigfair.signals.live.counter import CountTable
from bigfair.signals.live.observations import ReaderVisit
from bigfair.signals.live.rates import NOTHING_SEEN, ClickRates
from bigfair.signals.live.tallies import masks_of
from bigfair.signals.totals import MICROSECONDS_PER_HOUR


@dataclass(frozen=True)
class ReaderState:
    history: list[str]
    user_id: str | None
    visit: ReaderVisit
    page: str | None  # the article being read
    context: dict[str, str]  # by the plain names of segments
    seen: Array = field(default_factory=NOTHING_SEEN.copy)  # their latest views, of any day
    interests: Sequence[Array] = ()  # the vectors of the subjects that they named


@dataclass(frozen=True)
class ReaderBatch:
    """Some readers at one moment, and what the user encoder made of them."""

    now: int  # in microseconds
    readers: Sequence[ReaderState]
    histories: Sequence[Array]  # as rows of the catalogue
    unknown_clicks: Sequence[list[str]]
    encoded: EncodedReaders

    def only(self, number: int) -> "ReaderBatch":
        now, *by_reader = vars(self).values()
        return ReaderBatch(now, *(each[number : number + 1] for each in by_reader))


@dataclass(frozen=True)
class Scoring:
    """The catalogue and the counts never change, but the rates are live."""

    model: RankingModel
    catalogue: Catalogue
    counts: CountTable
    rates: ClickRates
    as_of: int | None = None  # If the counts are old, their moment. The signals are then its own.

    @lazy
    def pool(self) -> Pool:
        return Pool(self.catalogue.article_index, self.counts, self.model.vocabulary.is_sampled)

    def encode(self, readers: Sequence[ReaderState], now: int) -> ReaderBatch:
        catalogue, columns = self.catalogue, self.catalogue.columns
        rows, unknown = zip(*(catalogue.history_rows(r.history) for r in readers), strict=True)
        user_ids = [each.user_id for each in readers]
        encoded = self.model.readers(columns.vectors, columns.per_news, rows, user_ids)
        return ReaderBatch(now, readers, rows, unknown, encoded)

    def scores(self, batch: ReaderBatch, rows: Sequence[Array]) -> list[Array]:
        """Each reader's scores for their own rows."""
        if self.model.ranker.forest:
            scores = self.model.ranker.scores(self.evidence(batch, rows))
        else:
            past = self._past(batch, rows) if self.model.scorer.popularity else None
            scores = np.add(*self._terms(batch, rows, past))
        bounds = itertools.accumulate(map(len, rows), initial=0)
        return [scores[start:end] for start, end in itertools.pairwise(bounds)]

    def interest(self, batch: ReaderBatch, rows: Array) -> Array:
        """One reader's, weighted as in the network's score."""
        interest, _ = self._terms(batch, [rows], None)
        return np.asarray(self.model.weights[len(batch.histories[0]), 0] * interest)

    def evidence(
        self, batch: ReaderBatch, rows: Sequence[Array], in_pool: bool = False
    ) -> Evidence:
        model, catalogue, columns = self.model, self.catalogue, self.catalogue.columns
        readers, shown, now = batch.readers, Ragged.of(rows), self.as_of or batch.now
        pages = np.array([self._page_of(reader) for reader in readers])
        own_masks = [masks_of(reader.context.items()) for reader in readers]
        masks, context = {}, {}
        for name, (plain, known) in model.context.items():
            masks[name] = np.array([each.get(plain, 0) for each in own_masks])[shown.rows]
            context[name] = np.array([known.get(r.context.get(plain, ""), np.nan) for r in readers])
        past, keys = self._past(batch, rows), columns.keys[shown.values]
        within = self.counts.with_audiences(past, keys, masks, (pages != NO_ARTICLE)[shown.rows])
        of_pool = self.pool.signals(shown.values, now) if in_pool else {}
        lists = Lists(
            shown=shown,
            history=Ragged.of(batch.histories),
            recent=Ragged.of([catalogue.rows_of_keys(r.visit.recent_clicks) for r in readers]),
            pages=pages,
            hours=np.full(len(readers), now // MICROSECONDS_PER_HOUR % 24),
            context=context,
            counted=count(model.counted, within) | of_pool,
            categories=columns.category_numbers,
        )
        likeness = Likeness(lists, columns.vectors, columns.lengths)
        return Evidence(lists, likeness, *self._terms(batch, rows, past))

    def _terms(
        self, batch: ReaderBatch, rows: Sequence[Array], past: CountFeatures | None
    ) -> tuple[Array, Array]:
        """What interest and appeal add to the network's scores."""
        model, mix = self.model, self.model.scorer.popularity
        vectors = [torch.from_numpy(self.catalogue.columns.vectors[each]) for each in rows]
        interest = model.scorer.interest_of_several(batch.encoded, vectors).numpy()
        if not (past and mix):
            return interest, np.zeros_like(interest)
        appeal = mix.appeal(torch.from_numpy(self.counts.mix_inputs(past))).numpy()
        by_reader = model.weights[[len(each) for each in batch.histories]]
        personal, popular = by_reader.repeat([len(each) for each in rows], axis=0).T
        return personal * interest, popular * appeal

    def _past(self, batch: ReaderBatch, rows: Sequence[Array]) -> CountFeatures:
        keys = [self.catalogue.columns.keys[each] for each in rows]
        own = [r.visit.figures_of(each) for r, each in zip(batch.readers, keys, strict=True)]
        return self.counts.past(np.concatenate(keys), np.concatenate(own))

    def _page_of(self, reader: ReaderState) -> int:
        if not self.model.vocabulary.has_pages:
            return UNKNOWN_PAGE
        if reader.page is None:
            return NO_ARTICLE
        return UNKNOWN_ARTICLE if (row := self.catalogue.row_of(reader.page)) is None else row
