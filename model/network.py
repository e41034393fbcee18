"""A recommender is a news encoder and a user encoder, joined only by news vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.attention import AdditivePooling, masked_softmax
from bigfair.model.packing import PackedTitles
from bigfair.model.popularity import PopularityMix

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Histories:
    clicks: Tensor  # [users, clicks], rows of the news vectors, oldest first
    mask: Tensor  # [users, clicks], true for the clicks that the encoder may see
    users: Tensor  # [users], from 1; 0 if unknown to the run, or if the model takes no ids
    chance: Tensor  # [users], in [0, 1): a draw that a sample's teacher and student share

    def to(self, device: torch.device) -> "Histories":
        return Histories(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))


class NewsEncoder(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        """One vector for each slot, as [rows, slots, size]. `states` comes from frozen layers."""
        raise NotImplementedError

    def give_up_projection(self) -> nn.Module:
        """Hand over a last linear map, if there is one. It is cheap enough to tune at every step."""
        return nn.Identity()


class UserEncoder(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        # Random, not zero: a zero vector would tie every candidate.
        self.newcomer = nn.Parameter(0.01 * torch.randn(size))

    def per_news(self, vectors: Tensor) -> Tensor:
        """Work that depends on one article alone. It is done once, for all histories."""
        return vectors

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        """[users, size]. It must be finite for an empty history too, but is then not used."""
        raise NotImplementedError

    def forward(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        # Selecting, not branching: under ZeRO every parameter must take part in every step.
        encoded = self.encode(vectors, per_news, histories)
        return torch.where(histories.mask.any(1, keepdim=True), encoded, self.newcomer)


class PoolingUserEncoder(UserEncoder):
    """Additive pooling over the history."""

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


class Network(nn.Module):
    """All that is tuned."""

    def __init__(
        self, news: NewsEncoder, user: UserEncoder, popularity: PopularityMix | None = None
    ) -> None:
        super().__init__()
        self.news, self.user, self.popularity = news, user, popularity


def click_scores(users: Tensor, candidates: Tensor) -> Tensor:
    """Dot products in fp32, of [..., users, size] with [users, candidates, size]."""
    return (users.float()[..., None, :] * candidates.float()).sum(-1)
