"""The news encoder of PLM-NR: a pretrained language model reads the text, and attention pools it."""

from torch import Tensor, nn

from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling, SelfAttention
from bigfair.model.network import NewsEncoder
from bigfair.model.packing import PackedTitles


class LanguageModelEncoder(NewsEncoder):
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
