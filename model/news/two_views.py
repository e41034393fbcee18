"""NAML (Wu et al., 2019): attention over two views of an article, its text and its category."""

import torch
from torch import Tensor, nn

from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling
from bigfair.model.network import NewsEncoder
from bigfair.model.news.cnn import CnnTitleEncoder
from bigfair.model.packing import PackedTitles

CATEGORY_SIZE = 100


class TwoViewEncoder(NewsEncoder):
    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        self.title = CnnTitleEncoder(architecture, dropout)
        embeddings = nn.Embedding(1 + architecture.categories, CATEGORY_SIZE)
        nn.init.normal_(embeddings.weight, std=0.1)
        self.category = nn.Sequential(embeddings, nn.Linear(CATEGORY_SIZE, self.size), nn.ReLU())
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        views = torch.stack([self.title(titles, states), self.category(titles.categories)], 2)
        # An article with no known category has its title alone.
        known = titles.categories.flatten() > 0
        mask = torch.stack([torch.ones_like(known), known], 1)[:, None]
        vectors: Tensor = self.pooling(views.flatten(0, 1), mask)
        return vectors.view(*titles.categories.shape, self.size)


def naml_encoder(architecture: Architecture, dropout: float) -> NewsEncoder:
    return (TwoViewEncoder if architecture.categories else CnnTitleEncoder)(architecture, dropout)
