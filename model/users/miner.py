"""MINER (Li et al., 2022): several interests for each user, which each candidate weighs anew."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.architecture import Architecture
from bigfair.model.attention import POOLING_UNITS, masked_softmax
from bigfair.model.network import Histories, ManyVectorUserEncoder


class MinerUserEncoder(ManyVectorUserEncoder):
    """A user is K interests e, followed by their K keys gelu(We).

    The paper's bias by category and its disagreement loss are left out.
    """

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.hidden = nn.Linear(size, POOLING_UNITS, bias=False)
        self.codes = nn.Linear(POOLING_UNITS, architecture.interests, bias=False)
        self.keys = nn.Linear(size, size, bias=False)

    def per_news(self, vectors: Tensor) -> Tensor:
        logits: Tensor = self.codes(self.hidden(vectors).tanh())
        return logits

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        logits = F.embedding(histories.clicks, per_news).mT
        weights = masked_softmax(logits, histories.mask[:, None]).to(vectors.dtype)
        interests = weights @ F.embedding(histories.clicks, vectors)
        return torch.cat([interests, F.gelu(self.keys(interests))], 1)

    def interest(self, products: Tensor) -> Tensor:
        matches, logits = products.chunk(2, -1)
        return (logits.softmax(-1) * matches).sum(-1)

    def summary(self, users: Tensor) -> Tensor:
        interests, _ = users.chunk(2, -2)
        return interests.mean(-2)
