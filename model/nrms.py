"""NRMS (Wu et al., 2019): self-attention over a title's words, and again over a user's clicks."""

from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.errors import InputError
from bigfair.model.architecture import Architecture, Model
from bigfair.model.attention import AdditivePooling, SelfAttention
from bigfair.model.network import Histories, NewsEncoder, UserEncoder
from bigfair.model.packing import PackedTitles
from bigfair.model.words import WordEmbeddings


def _attention(input_size: int, size: int, heads: int) -> SelfAttention:
    if not heads:
        raise InputError("attention_heads is 0, but NRMS is made of attention. Set it in --config.")
    return SelfAttention(input_size, size, heads)


class AttentionTitleEncoder(NewsEncoder):
    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        self.words = WordEmbeddings(architecture, dropout)
        self.attention = _attention(
            architecture.embedding_size, self.size, architecture.attention_heads
        )
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        contexts = self.attention(self.words(titles), titles.attention_mask)
        vectors: Tensor = self.pooling(self.dropout(contexts), titles.slot_mask)
        return vectors


class AttentionUserEncoder(UserEncoder):
    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.attention = _attention(size, size, architecture.attention_heads)
        self.pooling = AdditivePooling(size)

    def per_news(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.attention.query_key_value(vectors)
        return projected

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        # An empty history attends to its padding, which keeps it finite.
        mask = (histories.mask | ~histories.mask.any(1, keepdim=True))[:, None]
        contexts = self.attention.attend(F.embedding(histories.clicks, per_news), mask[:, None])
        users: Tensor = self.pooling(contexts, mask)
        return users.squeeze(1)


MODEL = Model(AttentionTitleEncoder, AttentionUserEncoder)
