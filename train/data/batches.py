"""Samples as the model takes them, in a few shapes. This work is done off the training thread.

A GPU's allocator, its choice of kernels and CUDA graphs all work best on shapes that recur. So
rows of titles are padded up to one of a few counts, fitted to the start of the run's stream.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from bigfair.core.ragged import Array
from bigfair.model.network import Histories
from bigfair.model.titles import PackedTitles, Titles, lay_out, pack, row_tokens_for
from bigfair.train.data.frozen_cache import FrozenCache, MicroBatch
from bigfair.train.data.samples import Samples

FITTED_ROW_COUNTS = 6  # An unusually large batch adds a shape, and so does an epoch's short last.
_GROWTH = 1.125  # between the sizes that lie outside of those surveyed
_FAR_BELOW = 0.75  # of the smallest surveyed, as an epoch's last batch may be
_ALIGNMENT = 64  # bytes, enough for any type and for vectorized kernels
Content = TypeVar("Content")
BatchShape = tuple[int, int, int]  # a rank's rows, the distinct titles, and the samples


@dataclass(frozen=True)
class Shapes:
    ranks: int
    most_micro_batch_rows: int
    slots_per_row: int
    titles: int  # the number that a batch's distinct titles are padded to
    fewest_rows: int = 1  # that the survey saw a rank need
    row_counts: tuple[int, ...] = ()  # of one rank, rising

    def padded_rows(self, filled: int) -> int:
        """For all ranks together, each of which gets equally many."""
        needed = math.ceil(filled / self.ranks)
        if _FAR_BELOW * self.fewest_rows <= needed <= self.row_counts[-1]:
            return self.ranks * next(count for count in self.row_counts if count >= needed)
        return self.ranks * self.in_equal_micro_batches(_round_up(needed, self.row_counts[-1]))

    def padded_titles(self, titles: int) -> int:
        return self.titles if titles <= self.titles else _round_up(titles, self.titles)

    def micro_batch_rows(self, rows: int) -> int:
        """The rows of each micro-batch, for a rank that has `rows` in all."""
        return math.ceil(rows / math.ceil(rows / self.most_micro_batch_rows))

    def in_equal_micro_batches(self, rows: int) -> int:
        return self.micro_batch_rows(rows) * math.ceil(rows / self.most_micro_batch_rows)


def fit_shapes(
    batches: Sequence[Samples], title_lengths: Array, ranks: int, micro_batch_tokens: int
) -> Shapes:
    lengths = [title_lengths[samples.distinct_news()] for samples in batches]
    width = row_tokens_for(title_lengths)
    usual_titles_in_a_row = math.ceil(width / np.concatenate(lengths).mean())
    shapes = Shapes(
        ranks=ranks,
        most_micro_batch_rows=max(1, micro_batch_tokens // width),
        slots_per_row=min(usual_titles_in_a_row + 1, width),
        titles=math.ceil(max(map(len, lengths)) * _GROWTH),
    )
    needed = [
        math.ceil(lay_out(each, shapes.slots_per_row, width).rows / ranks) for each in lengths
    ]
    counts = _least_padding([shapes.in_equal_micro_batches(rows) for rows in needed])
    return replace(shapes, fewest_rows=min(needed), row_counts=counts)


def _least_padding(needed: Sequence[int]) -> tuple[int, ...]:
    """Choose a few of the row counts, by merging into the next the one that adds least padding."""
    counts, batches = np.unique(needed, return_counts=True)
    while len(counts) > FITTED_ROW_COUNTS:
        cheapest = np.argmin(batches[:-1] * np.diff(counts))
        batches[cheapest + 1] += batches[cheapest]
        counts, batches = np.delete(counts, cheapest), np.delete(batches, cheapest)
    return tuple(counts.tolist())


def _round_up(needed: int, anchor: int) -> int:
    """The smallest size that is large enough, of `anchor` times a power of `_GROWTH`."""
    growths = math.ceil(math.log(needed / anchor, _GROWTH))
    return max(needed, math.ceil(anchor * _GROWTH**growths))


@dataclass(frozen=True)
class Batch:
    """One step's global batch. Histories and candidates refer to its distinct titles."""

    micro_batches: list[MicroBatch]  # this rank's share of the titles
    places: Tensor  # [titles], where each lies among the slots of all ranks; padded with zeros
    histories: Histories  # the teacher's, then any student's, then any short ones
    candidates: Tensor  # [samples, 5]
    signals: Tensor  # [samples, 5, len(MIX_INPUTS)]
    # The same on all ranks. None if a title misses the cache, which gives a shape of its own.
    shape: BatchShape | None

    def __len__(self) -> int:
        return len(self.candidates)


def micro_batches_of(
    titles: PackedTitles, rows: int, cache: FrozenCache | None
) -> list[MicroBatch]:
    pieces = [titles[first : first + rows] for first in range(0, len(titles), rows)]
    return [cache.look_up(piece) if cache else MicroBatch(piece) for piece in pieces]


@dataclass(frozen=True)
class Batcher:
    titles: Titles
    shapes: Shapes
    has_student: bool
    rank: int = 0
    cache: FrozenCache | None = None
    has_short_histories: bool = False

    def batch(self, samples: Samples) -> Batch:
        news, titles, shapes = samples.distinct_news(), self.titles, self.shapes
        packed, places = pack(
            titles.tokens, news, titles.categories, shapes.slots_per_row, shapes.padded_rows
        )
        rows, padded_titles = len(packed) // shapes.ranks, shapes.padded_titles(len(news))
        share = packed[self.rank * rows : (self.rank + 1) * rows]
        has_misses = self.cache and not self.cache.holds(news)
        masks = [samples.seen_by_teacher]
        if self.has_student:
            masks.append(samples.seen_by_student)
        if self.has_short_histories:
            masks.append(samples.seen_when_short)
        alike = np.searchsorted(news, samples.history), samples.users, samples.uniform_draw
        clicks, users, chance = (torch.from_numpy(np.concatenate([a] * len(masks))) for a in alike)
        return Batch(
            micro_batches=micro_batches_of(share, shapes.micro_batch_rows(rows), self.cache),
            places=torch.from_numpy(np.pad(places.numpy(), (0, padded_titles - len(news)))),
            histories=Histories(clicks, torch.from_numpy(np.concatenate(masks)), users, chance),
            candidates=torch.from_numpy(np.searchsorted(news, samples.candidates)),
            signals=torch.from_numpy(samples.signals),
            shape=None if has_misses else (rows, padded_titles, len(samples)),
        )


@dataclass(frozen=True)
class TensorBundle(Generic[Content]):
    """Dataclasses and lists of tensors, which reach the device in one copy that nothing waits for."""

    content: Content
    buffer: Tensor  # pinned, if it is bound for a GPU

    @classmethod
    def of(cls, content: Content, device: torch.device) -> "TensorBundle[Content]":
        tensors: list[Tensor] = []
        map_tensors(tensors.append, content)
        size, on_gpu = sum(map(_padded_bytes, tensors)), device.type == "cuda"
        # A new thread's device is GPU 0, where pinning would open a context for every rank.
        with torch.cuda.device(device) if on_gpu else nullcontext():
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)
        # With numpy, since torch would start a second team of threads on the prefetching one.
        target, start = buffer.numpy(), 0
        for tensor in tensors:
            target[start : start + tensor.nbytes] = tensor.numpy().ravel().view(np.uint8)
            start += _padded_bytes(tensor)
        return cls(content, buffer)

    def to(self, device: torch.device) -> Content:
        return self.views_of(self.buffer.to(device, non_blocking=True))

    def views_of(self, buffer: Tensor) -> Content:
        """The content, with the values that a buffer like this one's holds."""
        start = 0

        def next_view(like: Tensor) -> Tensor:
            nonlocal start
            own_bytes = buffer[start : start + like.nbytes]
            start += _padded_bytes(like)
            return own_bytes.view(like.dtype).view(like.shape)

        return cast(Content, map_tensors(next_view, self.content))


def map_tensors(change: Callable[[Tensor], object], content: Any) -> Any:
    if isinstance(content, Tensor):
        return change(content)
    if isinstance(content, list):
        return [map_tensors(change, each) for each in content]
    if is_dataclass(content) and not isinstance(content, type):
        names = [field.name for field in fields(content)]
        return replace(content, **{n: map_tensors(change, getattr(content, n)) for n in names})
    return content


def _padded_bytes(tensor: Tensor) -> int:
    return math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
