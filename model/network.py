"""A recommender is a news encoder and a user encoder, joined only by news vectors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.ragged import HISTORY_LIMIT
from bigfair.model.popularity import PopularityMix
from bigfair.model.titles import PackedTitles

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Histories:
    clicks: Tensor  # [users, clicks], rows of the news vectors, oldest first
    mask: Tensor  # [users, clicks], true for the clicks that the encoder may see
    users: Tensor  # [users], from 1; 0 if unknown to the run, or if the model takes no ids
    chance: Tensor  # [users], in [0, 1): a draw that a sample's teacher and student share

    def to(self, device: torch.device) -> "Histories":
        return Histories(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))

    def latest(self, clicks: int) -> "Histories":
        if clicks >= self.mask.shape[1]:
            return self
        return replace(self, mask=self.mask & (self.mask.flip(1).cumsum(1).flip(1) <= clicks))


class NewsEncoder(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        """One vector for each slot, as [rows, slots, size]. `states` comes from frozen layers."""
        raise NotImplementedError

    def give_up_projection(self) -> nn.Module:
        """Hand over a last linear map, if there is one. The category is added before it."""
        return nn.Identity()


class UserEncoder(nn.Module):
    history_length = HISTORY_LIMIT  # It is given no more than that many of the latest clicks.
    vector_length = 0.0  # What it encodes is brought to this length, unless that is 0.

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
        encoded = self.encode(vectors, per_news, histories)
        if self.vector_length:
            encoded = self.vector_length * _unit_length(encoded)
        has_clicks = histories.mask.any(1).view(-1, *[1] * (encoded.dim() - 1))
        # Selecting, not branching: under ZeRO every parameter must take part in every step.
        return torch.where(has_clicks, encoded, self.newcomer)


class ManyVectorUserEncoder(UserEncoder):
    """Its `encode` gives [users, vectors, size], and each candidate weighs those in its own way."""

    def interest(self, products: Tensor) -> Tensor:
        """From a candidate's [..., vectors] dot products with them."""
        raise NotImplementedError

    def summary(self, users: Tensor) -> Tensor:
        """One vector for each user, for where there is room for no more."""
        raise NotImplementedError


class Network(nn.Module):
    """All that is tuned."""

    def __init__(
        self, news: NewsEncoder, user: UserEncoder, popularity: PopularityMix | None = None
    ) -> None:
        super().__init__()
        self.news, self.user, self.popularity = news, user, popularity

    def score_by_cosine(self, scale: float) -> None:
        """From now on, the dot product of a history and an article is `scale` times their cosine.

        An article can then win only by its direction. With a free length, those that were often
        clicked in training grow long and lead for every reader, long after their day.
        """
        self.news.register_forward_hook(lambda _news, _titles, vectors: _unit_length(vectors))
        self.user.vector_length = scale


def _unit_length(vectors: Tensor) -> Tensor:
    """In fp32, since the guard against a length of 0 is itself 0 in fp16."""
    return F.normalize(vectors.float(), dim=-1).to(vectors.dtype)
