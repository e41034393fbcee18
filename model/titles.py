"""Titles as the encoder takes them: several in each row of tokens, with next to no padding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bigfair.core.ragged import Array, Ragged, ranges

ROW_TOKENS = 32
TITLES_PER_BLOCK = 256


def row_tokens_for(lengths: Array) -> int:
    """Rows are twice as long where titles go on into their abstracts."""
    return ROW_TOKENS * max(1, math.ceil(lengths.max(initial=0) / ROW_TOKENS))


@dataclass(frozen=True)
class PackedTitles:
    """Rows of titles, each perhaps with its abstract. A title's *slot* is its number in its row."""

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

    def first_cells(self, places: Tensor) -> Array:
        """Where the titles at these places begin among the flattened [rows, tokens]."""
        row, slot = np.divmod(places.numpy(), self.news.shape[1])
        first_token = (self.slots.numpy()[row] == slot[:, None]).argmax(1)
        return np.asarray(row * self.slots.shape[1] + first_token)

    @cached_property
    def attention_mask(self) -> Tensor:
        """[rows, 1, tokens, tokens]: a token sees its own title and nothing else."""
        return (self.slots[:, :, None] == self.slots[:, None, :])[:, None]

    @cached_property
    def slot_mask(self) -> Tensor:
        """[rows, slots, tokens]: the tokens of each slot."""
        slots = torch.arange(self.news.shape[1], device=self.slots.device)
        return self.slots[:, None, :] == slots[:, None]


@dataclass(frozen=True)
class RowLayout:
    """Where each of some titles lies."""

    row: Array
    slot: Array
    first_token: Array

    @property
    def rows(self) -> int:
        return int(self.row.max(initial=0)) + 1


def pack(
    tokens: Ragged,
    news: Array,
    categories: Array | None = None,
    slots_per_row: int | None = None,
    padded_rows: Callable[[int], int] | None = None,
) -> tuple[PackedTitles, Tensor]:
    """Pack the titles of `news`, and say where each went among the flattened [rows, slots].

    The last two arguments fix the result's shape. `padded_rows` is given the rows that the titles
    fill, and says how many there shall be.
    """
    titles = tokens.take(news)
    width = row_tokens_for(tokens.lengths)
    layout = lay_out(titles.lengths, slots_per_row or width, width)
    rows = padded_rows(layout.rows) if padded_rows else layout.rows
    slots_per_row = slots_per_row or int(layout.slot.max(initial=0)) + 1
    cells = ranges(layout.row * width + layout.first_token, titles.lengths)

    def spread(values: Array, filler: int) -> Tensor:
        grid = np.full(rows * width, filler, np.int64)
        grid[cells] = values
        return torch.from_numpy(grid.reshape(rows, width))

    news_in_slots = np.zeros((rows, slots_per_row), np.int64)
    news_in_slots[layout.row, layout.slot] = news
    packed = PackedTitles(
        token_ids=spread(titles.values, 0),
        positions=spread(titles.places, 0),
        slots=spread(layout.slot[titles.rows], -1),
        news=torch.from_numpy(news_in_slots),
        categories=torch.from_numpy(
            np.zeros_like(news_in_slots) if categories is None else categories[news_in_slots]
        ),
    )
    return packed, torch.from_numpy(layout.row * slots_per_row + layout.slot)


def lay_out(lengths: Array, most_slots: int, width: int = ROW_TOKENS) -> RowLayout:
    """A row takes the longest title that is left, and then fills up.

    Titles of one length are interchangeable, so a row's pattern is repeated while they last. That
    keeps Python's share small, which a GPU's training thread would have to wait for.
    """
    by_length = np.argsort(lengths, kind="stable")
    counts = np.bincount(lengths, minlength=width + 1)
    ends, left = np.cumsum(counts).tolist(), counts.tolist()
    layout, rows = RowLayout(*np.zeros((3, len(lengths)), np.int64)), 0
    while any(left):
        pattern = _next_pattern(left, most_slots, width)
        repeats = min(left[length] // pattern.count(length) for length in pattern)
        for slot, length in enumerate(pattern):
            first = ends[length] - left[length]
            titles = by_length[first : first + repeats]
            left[length] -= repeats
            layout.row[titles] = np.arange(rows, rows + repeats)
            layout.slot[titles] = slot
            layout.first_token[titles] = sum(pattern[:slot])
        rows += repeats
    return layout


def _next_pattern(left: list[int], most_slots: int, width: int) -> list[int]:
    """The lengths of one row's titles. `left` counts the titles of each length."""
    left = left.copy()
    pattern: list[int] = []
    length: int | None = max(length for length, count in enumerate(left) if count)
    while length is not None and len(pattern) < most_slots:
        pattern.append(length)
        left[length] -= 1
        length = _next_length(left, width - sum(pattern))
    return pattern


def _next_length(left: list[int], room: int) -> int | None:
    """A title that fills the room alone, or with one more, or else the longest that fits."""
    if left[room]:
        return room
    for length in range(room // 2, 0, -1):
        partner = room - length
        needed = 2 if partner == length else 1
        if left[length] and left[partner] >= needed:
            return length
    return next((length for length in range(room, 0, -1) if left[length]), None)


@dataclass(frozen=True)
class Titles:
    tokens: Ragged
    has_article: Array
    categories: Array | None = None

    @classmethod
    def of(cls, token_table: pa.Table, categories: Array | None = None) -> "Titles":
        # Pooling needs something to pool, so a title of no words is one padding token.
        tokens = Ragged.from_arrow(token_table["token_ids"])
        filled = np.insert(tokens.values, tokens.starts[tokens.lengths == 0], 0)
        has_article = token_table["has_article"].to_numpy()
        return cls(Ragged(filled, tokens.lengths.clip(1)), has_article, categories)

    @property
    def row_tokens(self) -> int:
        return row_tokens_for(self.tokens.lengths)

    def spread(self, count: int) -> Array:
        """About `count` articles, from all over the catalogue."""
        articles = np.flatnonzero(self.has_article)
        return articles[:: max(1, len(articles) // count)]

    def pack(self, news: Array) -> tuple[PackedTitles, Tensor]:
        return pack(self.tokens, news, self.categories)

    def __len__(self) -> int:
        return len(self.tokens)


def blocks_of(news: Array) -> list[Array]:
    return [
        news[first : first + TITLES_PER_BLOCK] for first in range(0, len(news), TITLES_PER_BLOCK)
    ]
