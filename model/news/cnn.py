"""The news encoder of LSTUR (An et al., 2019), which is also NAML's view of the text."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling
from bigfair.model.network import NewsEncoder
from bigfair.model.news.words import WordEmbeddings
from bigfair.model.packing import PackedTitles


class CnnTitleEncoder(NewsEncoder):
    """Word embeddings, a CNN of width 3, and additive pooling."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        self.words = WordEmbeddings(architecture, dropout)
        self.filters = nn.Linear(3 * architecture.embedding_size, self.size)
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        words = self.words(titles)
        # A neighbour in the row that belongs to another title counts as padding.
        joined = (titles.slots[:, 1:] == titles.slots[:, :-1])[..., None]
        before = F.pad(words[:, :-1] * joined, (0, 0, 1, 0))
        after = F.pad(words[:, 1:] * joined, (0, 0, 0, 1))
        contexts = self.filters(torch.cat([before, words, after], -1)).relu()
        vectors: Tensor = self.pooling(self.dropout(contexts), titles.slot_mask)
        return vectors
