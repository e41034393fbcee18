"""Several titles in each row of tokens, so that the encoder spends next to nothing on padding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bigfair.core.ragged import Array, Ragged, ranges

ROW_TOKENS = 32


@dataclass(frozen=True)
class PackedTitles:
    """Rows of titles. A title's *slot* is its number within its row."""

    token_ids: Tensor  # [rows, tokens]
    positions: Tensor  # [rows, tokens], from 0 in each title
    slots: Tensor  # [rows, tokens], -1 on the few tokens that fill a row up
    news: Tensor  # [rows, slots], the news_index in each slot; 0 where a slot is unused
    categories: Tensor  # [rows, slots], from 1; 0 if there is none that the run knows

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, rows: slice) -> "PackedTitles":
        return PackedTitles(*(tensor[rows] for tensor in self._tensors()))

    def to(self, device: torch.device) -> "PackedTitles":
        return PackedTitles(*(tensor.to(device, non_blocking=True) for tensor in self._tensors()))

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.token_ids, self.positions, self.slots, self.news, self.categories

    @cached_property
    def attention_mask(self) -> Tensor:
        """[rows, 1, tokens, tokens]: a token sees its own title and nothing else."""
        return (self.slots[:, :, None] == self.slots[:, None, :])[:, None]

    @cached_property
    def slot_mask(self) -> Tensor:
        """[rows, slots, tokens]: the tokens of each slot."""
        slots = torch.arange(self.news.shape[1], device=self.slots.device)
        return self.slots[:, None, :] == slots[:, None]


def pack(
    tokens: Ragged, news: Array, row_multiple: int = 1, categories: Array | None = None
) -> tuple[PackedTitles, Tensor]:
    """Pack the titles of `news`, and say where each went among the flattened [rows, slots].

    Empty rows are added up to a multiple of `row_multiple`, so that ranks get equal shares.
    """
    titles = tokens.take(news)
    row, slot, offset = _best_fit(titles.lengths)
    rows = -(-(int(row.max(initial=0)) + 1) // row_multiple) * row_multiple
    slots_per_row = int(slot.max(initial=0)) + 1
    cells = ranges(row * ROW_TOKENS + offset, titles.lengths)

    def spread(values: Array, filler: int) -> Tensor:
        grid = np.full(rows * ROW_TOKENS, filler, np.int64)
        grid[cells] = values
        return torch.from_numpy(grid.reshape(rows, ROW_TOKENS))

    news_in_slots = np.zeros((rows, slots_per_row), np.int64)
    news_in_slots[row, slot] = news
    packed = PackedTitles(
        token_ids=spread(titles.values, 0),
        positions=spread(titles.places, 0),
        slots=spread(slot[titles.rows], -1),
        news=torch.from_numpy(news_in_slots),
        categories=torch.from_numpy(
            0 * news_in_slots if categories is None else categories[news_in_slots]
        ),
    )
    return packed, torch.from_numpy(row * slots_per_row + slot)


def _best_fit(lengths: Array) -> tuple[Array, Array, Array]:
    """Each title's row, slot and first token. A row takes the longest title left, then fills up."""
    waiting: list[list[int]] = [[] for _ in range(ROW_TOKENS + 1)]
    for title, length in enumerate(lengths.tolist()):
        waiting[length].append(title)
    placed = np.zeros((3, len(lengths)), np.int64)
    row = 0
    for longest in range(ROW_TOKENS, -1, -1):
        while waiting[longest]:
            placed[:, waiting[longest].pop()] = row, 0, 0
            used, slot = longest, 1
            while (length := _next_length(waiting, ROW_TOKENS - used)) is not None:
                placed[:, waiting[length].pop()] = row, slot, used
                used, slot = used + length, slot + 1
            row += 1
    return placed[0], placed[1], placed[2]


def _next_length(waiting: list[list[int]], room: int) -> int | None:
    """A title that fills the room alone, or with one more, or else the longest that fits."""
    if waiting[room]:
        return room
    for length in range(room // 2, 0, -1):
        if waiting[length] and len(waiting[room - length]) > (2 * length == room):
            return length
    return next((length for length in range(room, 0, -1) if waiting[length]), None)
