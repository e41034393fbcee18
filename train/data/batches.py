"""Samples as the model takes them. This work is done off the training thread."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bigfair.core.ragged import Array
from bigfair.model.network import Histories
from bigfair.model.packing import PackedTitles, pack
from bigfair.model.titles import Titles
from bigfair.train.data.backward_draw import BackwardDraw
from bigfair.train.data.samples import Samples, distinct_news
from bigfair.train.data.shapes import Shapes, fit_shapes
from bigfair.train.step.frozen_cache import FrozenCache, Lookup


@dataclass(frozen=True)
class StepBatch:
    """One step's global batch. Histories and candidates refer to its distinct titles."""

    places: Tensor  # [titles], where each lies among its window's slots; padded with zeros
    histories: Histories  # the teacher's, then any student's, then any short ones
    candidates: Tensor  # [samples, 5]
    signals: Tensor  # [samples, 5, len(MIX_INPUTS)]
    cold: Tensor  # [samples]

    def __len__(self) -> int:
        return len(self.candidates)


@dataclass(frozen=True)
class MicroBatch:
    """The titles that go through the news encoder at a time."""

    titles: PackedTitles
    lookup: Lookup | None  # of their states in the frozen layers' cache, if there is one


@dataclass(frozen=True)
class Window:
    """The batches that share one pass of the news encoder. Without --window there is one."""

    micro_batches: list[MicroBatch]  # this rank's share
    batches: list[StepBatch]
    # With a backward share, these titles get no gradient. Their slots follow all of the others.
    forward_only: list[MicroBatch] = field(default_factory=list)
    gradient_weights: Tensor | None = None  # [slots of all ranks' `micro_batches`]


def micro_batches_of(
    titles: PackedTitles, rows: int, cache: FrozenCache | None
) -> list[MicroBatch]:
    pieces = [titles[first : first + rows] for first in range(0, len(titles), rows)]
    return [MicroBatch(piece, cache.look_up(piece) if cache else None) for piece in pieces]


@dataclass(frozen=True)
class BackwardShare:
    draw: BackwardDraw
    forward_only_shapes: Shapes


@dataclass(frozen=True)
class Batcher:
    titles: Titles
    shapes: Shapes  # of the titles that get a backward pass
    has_student: bool
    rank: int = 0
    cache: FrozenCache | None = None
    has_short_histories: bool = False
    backward_share: BackwardShare | None = None

    def window(self, batches: Sequence[Samples], step: int = 0) -> Window:
        """`step` is that of its first batch."""
        news = distinct_news(batches)
        if not self.backward_share:
            pieces, places, _ = self._packed(news, self.shapes)
            return Window(pieces, [self._batch(samples, news, places) for samples in batches])

        weights = self.backward_share.draw.weights(batches, step)
        goes_back, places = weights > 0, np.zeros(len(news), np.int64)
        pieces, places[goes_back], slots = self._packed(news[goes_back], self.shapes)
        forward_only, later, _ = self._packed(
            news[~goes_back], self.backward_share.forward_only_shapes
        )
        places[~goes_back] = slots + later
        by_slot = np.zeros(slots, np.float32)
        by_slot[places[goes_back]] = weights[goes_back]
        ready = [self._batch(samples, news, places) for samples in batches]
        return Window(pieces, ready, forward_only, torch.from_numpy(by_slot))

    def _packed(self, news: Array, shapes: Shapes) -> tuple[list[MicroBatch], Array, int]:
        """This rank's share, each title's place among the slots of all ranks, and their number."""
        titles = self.titles
        packed, places = pack(
            titles.tokens, news, titles.categories, shapes.slots_per_row, shapes.padded_rows
        )
        rows = len(packed) // shapes.ranks
        share = packed[self.rank * rows : (self.rank + 1) * rows]
        pieces = micro_batches_of(share, shapes.micro_batch_rows(rows), self.cache)
        return pieces, places.numpy(), packed.news.numel()

    def _batch(self, samples: Samples, news_of_window: Array, places_in_window: Array) -> StepBatch:
        news = distinct_news([samples])
        places = places_in_window[np.searchsorted(news_of_window, news)]
        padding = self.shapes.padded_titles(len(news)) - len(news)
        masks = [samples.seen_by_teacher]
        if self.has_student:
            masks.append(samples.seen_by_student)
        if self.has_short_histories:
            masks.append(samples.seen_when_short)

        def for_each_view(values: Array) -> Tensor:
            return torch.from_numpy(np.concatenate([values] * len(masks)))

        return StepBatch(
            places=torch.from_numpy(np.pad(places, (0, padding))),
            histories=Histories(
                clicks=for_each_view(np.searchsorted(news, samples.history)),
                mask=torch.from_numpy(np.concatenate(masks)),
                users=for_each_view(samples.users),
                chance=for_each_view(samples.uniform_draw),
            ),
            candidates=torch.from_numpy(np.searchsorted(news, samples.candidates)),
            signals=torch.from_numpy(samples.signals),
            cold=torch.from_numpy(samples.cold),
        )


def fit_backward_share(
    draw: BackwardDraw, surveyed: Sequence[Sequence[Samples]], ranks: int, micro_batch_tokens: int
) -> tuple[Shapes, BackwardShare]:
    """A `Batcher`'s `shapes` and `backward_share`."""
    go_back = [draw.weights(window, step) > 0 for step, window in enumerate(surveyed)]
    fit = partial(fit_shapes, surveyed, draw.title_lengths, ranks, micro_batch_tokens)
    return fit(go_back), BackwardShare(draw, fit([~mask for mask in go_back]))
