"""The news encoders. Each goes with any user encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.errors import InputError
from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling, SelfAttention
from bigfair.model.network import NewsEncoder
from bigfair.model.titles import PackedTitles

CATEGORY_SIZE = 100


class LanguageModelEncoder(NewsEncoder):
    """PLM-NR's: a pretrained language model reads the text, and attention pools it."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        assert architecture.backbone
        width, heads = architecture.backbone.size, architecture.attention_heads
        super().__init__(architecture.projection_size or width)
        self.transformer = architecture.tuned(dropout)
        self.attention = SelfAttention(width, width, heads) if heads else None
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(width)
        self.projection = nn.Linear(width, self.size) if architecture.projection_size else None
        if self.projection:
            # A rotation keeps the similarities that the backbone has learned.
            nn.init.orthogonal_(self.projection.weight)
            nn.init.zeros_(self.projection.bias)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        tokens = self.transformer(titles, states)
        if self.attention:
            tokens = self.attention(tokens, titles.attention_mask)
        vectors: Tensor = self.pooling(self.dropout(tokens), titles.slot_mask)
        if self.projection:
            vectors = self.projection(vectors)
        return vectors

    def give_up_projection(self) -> nn.Module:
        projection, self.projection = self.projection, None
        return projection or nn.Identity()


class WordEmbeddings(nn.Module):
    """The small models' first layer. A run fills each of these from GloVe, if it is given."""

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


class AttentionTitleEncoder(NewsEncoder):
    """NRMS's (Wu et al., 2019): self-attention over an article's words."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        if not architecture.attention_heads:
            raise InputError(
                "attention_heads is 0, but NRMS is made of attention. Set it in --config."
            )
        self.words = WordEmbeddings(architecture, dropout)
        self.attention = SelfAttention(
            architecture.embedding_size, self.size, architecture.attention_heads
        )
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        contexts = self.attention(self.words(titles), titles.attention_mask)
        vectors: Tensor = self.pooling(self.dropout(contexts), titles.slot_mask)
        return vectors


class CnnTitleEncoder(NewsEncoder):
    """LSTUR's (An et al., 2019): word embeddings, a CNN of width 3, and additive pooling."""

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


class TwoViewEncoder(NewsEncoder):
    """NAML's (Wu et al., 2019): attention over two views, the text's CNN and the category."""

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


class WithCategory(NewsEncoder):
    """Adds a learned vector for the category to the text's, before any last projection."""

    def __init__(self, text: NewsEncoder, categories: int) -> None:
        super().__init__(text.size)
        self.text = text
        self.projection = text.give_up_projection()
        width = getattr(self.projection, "in_features", text.size)
        # Of length 1, so that articles of one category are somewhat alike from the first step.
        self.categories = nn.Parameter(torch.randn(1 + categories, width) * width**-0.5)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        known = titles.categories[..., None] > 0
        added = F.embedding(titles.categories, self.categories) * known
        vectors: Tensor = self.projection(self.text(titles, states) + added)
        return vectors
