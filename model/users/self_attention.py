"""The user encoder of NRMS (Wu et al., 2019): self-attention over the clicks, then pooling."""

from torch import Tensor
from torch.nn import functional as F

from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling, SelfAttention
from bigfair.model.network import Histories, UserEncoder


class AttentionUserEncoder(UserEncoder):
    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.attention = SelfAttention(size, size, architecture.heads_for(size))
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
