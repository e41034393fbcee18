"""The user encoder of PLM-NR and NAML: additive pooling over the history."""

from torch import Tensor
from torch.nn import functional as F

from bigfair.model.attention import AdditivePooling, masked_softmax
from bigfair.model.network import Histories, UserEncoder


class PoolingUserEncoder(UserEncoder):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.pooling = AdditivePooling(size)

    def per_news(self, vectors: Tensor) -> Tensor:
        return self.pooling.logits(vectors)[:, None]

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        logits = F.embedding(histories.clicks, per_news).squeeze(-1)
        weights = masked_softmax(logits, histories.mask).to(vectors.dtype)
        if not self.training:  # It copies no vector, but not every precision has its gradient.
            return F.embedding_bag(
                histories.clicks, vectors, mode="sum", per_sample_weights=weights
            )
        return (weights[:, None, :] @ F.embedding(histories.clicks, vectors)).squeeze(1)
