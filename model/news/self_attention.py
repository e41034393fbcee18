"""The news encoder of NRMS (Wu et al., 2019): self-attention over an article's words."""

from torch import Tensor, nn

from bigfair.core.errors import InputError
from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling, SelfAttention
from bigfair.model.network import NewsEncoder
from bigfair.model.news.words import WordEmbeddings
from bigfair.model.packing import PackedTitles


class AttentionTitleEncoder(NewsEncoder):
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
