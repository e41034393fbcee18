"""The scores of some readers' candidates, from a catalogue and the counts of one moment."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from bigfair.core.options import plain_name
from bigfair.core.process import lazy
from bigfair.core.ragged import Array, Ragged
from bigfair.model.scorer import EncodedReaders
from bigfair.recommend.catalogue import Catalogue
from bigfair.recommend.encoders import ReaderEncoder
from bigfair.recommend.ranker.blend import NETWORK_ALONE, Evidence, Ranker
from bigfair.recommend.ranker.columns import counted_in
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
from bigfair.store.model import StoredFrontPage
from bigfair.store.run import NO_SIGNALS, StoredRanker


@dataclass(frozen=True)
class ReaderState:
    history: list[str]
    user_id: str | None
    visit: ReaderVisit
    page: str | None  # the article being read
    context: dict[str, str]  # by the plain names of segments
    seen: Array = field(default_factory=NOTHING_SEEN.copy)  # their latest views, of any day
    interests: Sequence[Array] = ()  # the vectors of the subjects that they named


class RankingModel:
    """An export's network and its ranker. Without one, the network's scores stand."""

    def __init__(
        self, encoder: ReaderEncoder, stored: StoredRanker | None, front_page: StoredFrontPage
    ) -> None:
        self.encoder, self.front_page = encoder, front_page
        self.vocabulary = vocabulary = stored.vocabulary if stored else NO_SIGNALS
        self.ranker, self.pool_ranker = Ranker(None, NETWORK_ALONE), None
        if stored:
            self.ranker = Ranker.of(stored.forest, stored.weights, vocabulary)
        if stored and stored.pool_forest:
            self.pool_ranker = Ranker.of(stored.pool_forest, stored.pool_weights, vocabulary)
        self.counted = counted_in(self.vocabulary)
        self.context = {
            name: (plain_name(name), {value: number for number, value in enumerate(values)})
            for name, values in self.vocabulary.context.items()
        }

    def with_front_page(self, front_page: StoredFrontPage) -> "RankingModel":
        model = copy.copy(self)
        model.front_page = front_page
        return model


@dataclass(frozen=True)
class ReaderBatch:
    """Some readers, and what the user encoder made of them."""

    readers: Sequence[ReaderState]
    histories: Sequence[Array]  # as rows of the catalogue
    encoded: EncodedReaders
    unknown_clicks: Sequence[list[str]]

    def only(self, number: int) -> "ReaderBatch":
        one = slice(number, number + 1)
        return ReaderBatch(*(each[one] for each in vars(self).values()))


class Scoring:
    """The catalogue and the counts never change, but the rates are live. Times are in microseconds."""

    def __init__(
        self,
        model: RankingModel,
        catalogue: Catalogue,
        counts: CountTable,
        rates: ClickRates,
        as_of: int | None = None,
    ) -> None:
        """`as_of` is the moment of counts that are old. The signals are then those of that moment."""
        self.model, self.catalogue, self.counts, self.as_of = model, catalogue, counts, as_of
        self.rates, self._scorer = rates, model.encoder.scorer

    def encode(self, readers: Sequence[ReaderState]) -> ReaderBatch:
        rows, unknown = zip(
            *(self.catalogue.history_rows(each.history) for each in readers), strict=True
        )
        columns, user_ids = self.catalogue.columns, [each.user_id for each in readers]
        encoded = self.model.encoder.readers(columns.vectors, columns.per_news, rows, user_ids)
        return ReaderBatch(readers, rows, encoded, unknown)

    def scores(self, batch: ReaderBatch, rows: Sequence[Array], now: int) -> list[Array]:
        """Each reader's scores for their own rows."""
        if self.model.ranker.forest:
            scores = self.model.ranker.scores(self.evidence(batch, rows, now))
        else:
            scores = self.of_network(batch, rows)
        bounds = itertools.accumulate(map(len, rows), initial=0)
        return [scores[start:end] for start, end in itertools.pairwise(bounds)]

    def interest(self, batch: ReaderBatch, rows: Array) -> Array:
        """One reader's, weighted as in the network's score."""
        interest, _ = self._terms(batch, [rows], None)
        weighted: Array = self.model.encoder.weights[len(batch.histories[0]), 0] * interest
        return weighted

    @lazy
    def pool(self) -> Pool:
        return Pool(self.catalogue.article_index, self.counts, self.model.vocabulary.is_sampled)

    def evidence(
        self, batch: ReaderBatch, rows: Sequence[Array], now: int, in_pool: bool = False
    ) -> Evidence:
        past, vectors = self._past(batch.readers, rows), self.catalogue.columns.vectors
        lists = self._lists(batch, Ragged.of(rows), past, self.as_of or now, in_pool)
        likeness = Likeness.of(lists, vectors, self.catalogue.columns.lengths)
        return Evidence(lists, likeness, *self._terms(batch, rows, past))

    def of_network(self, batch: ReaderBatch, rows: Sequence[Array]) -> Array:
        past = self._past(batch.readers, rows) if self._scorer.popularity else None
        scores: Array = np.add(*self._terms(batch, rows, past))
        return scores

    def _terms(
        self, batch: ReaderBatch, rows: Sequence[Array], past: CountFeatures | None
    ) -> tuple[Array, Array]:
        """What interest and appeal add to the network's scores."""
        vectors = [torch.from_numpy(self.catalogue.columns.vectors[each]) for each in rows]
        interest = self._scorer.interest_of_several(batch.encoded, vectors).numpy()
        if not past or (appeal := self._appeal(past)) is None:
            return interest, np.zeros_like(interest)
        by_reader = self.model.encoder.weights[[len(each) for each in batch.histories]]
        personal, popular = by_reader.repeat([len(each) for each in rows], axis=0).T
        return personal * interest, popular * appeal.numpy()

    def _past(self, readers: Sequence[ReaderState], rows: Sequence[Array]) -> CountFeatures:
        keys = [self.catalogue.columns.keys[each] for each in rows]
        own = [reader.visit.figures_of(each) for reader, each in zip(readers, keys, strict=True)]
        return self.counts.past(np.concatenate(keys), np.concatenate(own))

    def _appeal(self, past: CountFeatures) -> Tensor | None:
        if not self._scorer.popularity:
            return None
        return self._scorer.appeal(torch.from_numpy(self.counts.mix_inputs(past)))

    def _lists(
        self, batch: ReaderBatch, shown: Ragged, past: CountFeatures, now: int, in_pool: bool
    ) -> Lists:
        readers, model = batch.readers, self.model
        pages = np.array([self._page_of(reader) for reader in readers])
        own_masks = [masks_of(reader.context.items()) for reader in readers]
        masks, context = {}, {}
        for name, (plain, numbers) in model.context.items():
            masks[name] = np.array([each.get(plain, 0) for each in own_masks])[shown.rows]
            context[name] = np.array(
                [numbers.get(r.context.get(plain, ""), np.nan) for r in readers]
            )
        keys = self.catalogue.columns.keys[shown.values]
        past = self.counts.with_audiences(past, keys, masks, (pages != NO_ARTICLE)[shown.rows])
        counted = count(model.counted, past)
        if in_pool:
            counted |= self.pool.signals(shown.values, now)
        return Lists(
            shown=shown,
            history=Ragged.of(batch.histories),
            recent=Ragged.of([self.catalogue.rows_of_keys(r.visit.recent_clicks) for r in readers]),
            pages=pages,
            hours=np.full(len(readers), now // MICROSECONDS_PER_HOUR % 24),
            context=context,
            counted=counted,
            categories=self.catalogue.category_numbers(model.vocabulary.categories),
        )

    def _page_of(self, reader: ReaderState) -> int:
        if not self.model.vocabulary.has_pages:
            return UNKNOWN_PAGE
        if reader.page is None:
            return NO_ARTICLE
        is_known = reader.page in self.catalogue
        return int(self.catalogue.find([reader.page])[0]) if is_known else UNKNOWN_ARTICLE
