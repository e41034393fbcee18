"""The dataset's titles as the encoder takes them: token ids, and what frozen layers make of them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bigfair.core.console import Meter
from bigfair.core.ragged import Array, Ragged
from bigfair.model.packing import PackedTitles, pack
from bigfair.model.transformer import Transformer
from bigfair.store import Dataset
from bigfair.train.id_maps import IdMap

TITLES_PER_BLOCK = 256


@dataclass(frozen=True)
class Titles:
    tokens: Ragged
    has_article: Array
    categories: Array | None = None

    @classmethod
    def load(
        cls, dataset: Dataset, fingerprint: str, wanted_by: str, categories: IdMap | None = None
    ) -> "Titles":
        table = dataset.tokens(dataset.token_table(fingerprint, wanted_by))
        tokens = Ragged.from_arrow(table["token_ids"])
        # Pooling needs something to pool, so a title of no words is one padding token.
        filled = np.insert(tokens.values, tokens.starts[tokens.lengths == 0], 0)
        numbers = None
        if categories:
            numbers = categories.numbers(dataset.news().to_table(["category"])["category"])
        return cls(Ragged(filled, tokens.lengths.clip(1)), table["has_article"].to_numpy(), numbers)

    def pack(self, news: Array, row_multiple: int = 1) -> tuple[PackedTitles, Tensor]:
        return pack(self.tokens, news, row_multiple, self.categories)

    def __len__(self) -> int:
        return len(self.tokens)


def blocks_of(news: Array) -> list[Array]:
    return [
        news[first : first + TITLES_PER_BLOCK] for first in range(0, len(news), TITLES_PER_BLOCK)
    ]


class FrozenCache:
    """The output of the frozen layers, kept for as many of the most used titles as fit.

    A title's states vary in the last bit with its place in a packed row. The cache is therefore
    filled once, in fixed blocks, and never by what a batch happens to hold. That keeps a resumed
    run bit-identical to an unbroken one.
    """

    def __init__(self, frozen: Transformer, tokens: Ragged, uses: Array, gigabytes: float) -> None:
        self._frozen, self._tokens = frozen, tokens
        self._like = next(frozen.parameters())
        size = self._like.shape[-1]
        by_use = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)]
        room = gigabytes * 2**30 / (size * self._like.element_size())
        kept = by_use[np.cumsum(tokens.lengths[by_use]) <= room]
        lengths = tokens.lengths[kept]
        self._starts = np.full(len(tokens), -1)
        self._starts[kept] = 1 + np.cumsum(lengths) - lengths  # Row 0 is for filler tokens.
        self._states = self._like.new_zeros((1 + int(lengths.sum()), size))
        with Meter("Caching frozen layers, title", len(kept)) as meter:
            for number, block in enumerate(blocks_of(kept)):
                states, start = self._compute(block), self._starts[block[0]]
                self._states[start : start + len(states)] = states
                meter.update(number * TITLES_PER_BLOCK + len(block))

    def states(self, titles: PackedTitles) -> Tensor:
        """[rows, tokens, size] on the device, for titles that are still on the host."""
        real = titles.slots.numpy() >= 0
        owners = titles.news.gather(1, titles.slots.clamp(min=0)).numpy()
        positions = titles.positions.numpy()
        cached = real & (self._starts[owners] >= 0)
        rows = np.where(cached, self._starts[owners] + positions, 0)
        states = torch.nn.functional.embedding(self._index(rows), self._states)
        if (missing := real & ~cached).any():
            news, which = np.unique(owners[missing], return_inverse=True)
            lengths = self._tokens.lengths[news]
            rows = (np.cumsum(lengths) - lengths)[which] + positions[missing]
            states[self._index(missing)] = self._compute(news)[self._index(rows)]
        return states

    @torch.no_grad()
    def _compute(self, news: Array) -> Tensor:
        """The states of these titles' tokens, end to end, as [tokens, size]."""
        packed, places = pack(self._tokens, news)
        states: Tensor = self._frozen(packed.to(self._like.device))
        tokens_of_titles = packed.slot_mask.flatten(0, 1)[places]
        title, column = tokens_of_titles.nonzero(as_tuple=True)
        return states[(places // packed.news.shape[1])[title], column]

    def _index(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._like.device)
