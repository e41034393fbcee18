"""The small models' first layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.architecture import Architecture
from bigfair.model.packing import PackedTitles


class WordEmbeddings(nn.Module):
    """A run fills each of these from GloVe, if it is given."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__()
        self.table = nn.Parameter(
            0.1 * torch.randn(architecture.words, architecture.embedding_size)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, titles: PackedTitles) -> Tensor:
        """[rows, tokens, embedding size]"""
        words: Tensor = self.dropout(F.embedding(titles.token_ids, self.table))
        return words
