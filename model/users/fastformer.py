"""Fastformer (Wu et al., 2021): attention in time linear in the history, then pooling."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.architecture import Architecture
from bigfair.model.attention import AdditivePooling, masked_softmax
from bigfair.model.network import Histories, UserEncoder


class FastformerUserEncoder(UserEncoder):
    """One block, whose values are its queries, as in the paper. Positions are left out."""

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        heads = architecture.heads_for(size)
        self.query_key = nn.Linear(size, 2 * size)
        # They start even, so that each summary starts as a mean.
        self.query_attention = nn.Parameter(torch.zeros(heads, size // heads))
        self.key_attention = nn.Parameter(torch.zeros(heads, size // heads))
        self.output = nn.Linear(size, size)
        self.pooling = AdditivePooling(size)

    def per_news(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.query_key(vectors)
        return projected

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        projected = F.embedding(histories.clicks, per_news)
        queries, keys = projected.unflatten(-1, (2, *self.query_attention.shape)).unbind(2)
        whole_query = _summary(queries, self.query_attention, histories.mask)
        whole_key = _summary(whole_query * keys, self.key_attention, histories.mask)
        contexts = self.output((whole_key * queries).flatten(2)) + queries.flatten(2)
        users: Tensor = self.pooling(contexts, histories.mask[:, None])
        return users.squeeze(1)


def _summary(items: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
    """[users, clicks, heads, width] to each head's weighted mean, as [users, 1, heads, width]."""
    logits = (items * attention).sum(-1).mT * items.shape[-1] ** -0.5
    weights = masked_softmax(logits, mask[:, None]).mT.to(items.dtype)
    return (weights[..., None] * items).sum(1, keepdim=True)
