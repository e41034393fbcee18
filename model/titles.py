"""The dataset's titles as the encoder takes them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from torch import Tensor

from bigfair.core.ragged import Array, Ragged
from bigfair.model.packing import PackedTitles, pack, row_tokens_for

TITLES_PER_BLOCK = 256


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
