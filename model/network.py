"""A recommender is a news encoder and a user encoder, joined only by news vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.ragged import HISTORY_LIMIT
from bigfair.model.backbones import Half
from bigfair.model.backbones.stock import StockShape
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.names import MixName, UserEncoderName
from bigfair.model.titles import PackedTitles
from bigfair.signals.definitions import MIX_INPUTS, SIGNALS

Weights = dict[str, Tensor]
_USUAL_HEADS = 16


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Enough to build the model again, without its backbone's files or its dataset.

    A default here is what a stored run means by leaving that field out.
    """

    model: str
    attention_heads: int
    reads_abstracts: bool = False

    backbone: TransformerShape | StockShape | None = None
    trainable_layers: int = 0
    lora_rank: int = 0
    projection_size: int = 0  # of a last linear map; 0 leaves it out

    words: int = 0
    embedding_size: int = 0
    hidden_size: int = 0

    user_encoder: UserEncoderName | None = None  # in the place of the model's own
    interests: int = 0
    history_length: int = HISTORY_LIMIT
    cosine_scale: float = 0.0  # 0 leaves the vectors at the lengths that they learn

    # Known ones are numbered from 1. Number 0 stands for none, or one that training never saw.
    categories: int = 0
    users: int = 0

    popularity: bool = False
    popularity_mix: MixName = "basic"

    @property
    def has_fixed_weights(self) -> bool:
        """Those that training never changes. They are stored once, and in no checkpoint."""
        layers = self.backbone.layers if self.backbone else 0
        return bool(layers > self.trainable_layers or self.lora_rank)

    @property
    def has_adaptive_mix(self) -> bool:
        return self.popularity and self.popularity_mix == "adaptive"

    def heads_for(self, size: int) -> int:
        """A user encoder's attention heads: as many of the news encoder's as divide `size`."""
        return math.gcd(size, self.attention_heads or _USUAL_HEADS)

    def frozen(self) -> Half | None:
        """The embeddings and the layers below the cut. They never use dropout."""
        frozen = self.backbone.lower(self.trainable_layers) if self.backbone else None
        return frozen.eval() if frozen else None

    def tuned(self, dropout: float) -> Half:
        """The rest of the backbone."""
        assert self.backbone
        return self.backbone.upper(self.trainable_layers, self.lora_rank, dropout)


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


@dataclass(frozen=True)
class Model:
    """A news encoder plus a user encoder."""

    news: Callable[[Architecture, float], NewsEncoder]  # also takes the dropout
    user: Callable[[Architecture, int], UserEncoder]  # also takes the size of a news vector
    reads: Literal["backbone", "words"] = "words"
    uses_categories: bool = False
    uses_user_ids: bool = False


class PopularityMix(nn.Module):
    """score = a(n) · interest + b(n) · appeal(signals), for a history of n clicks. All in fp32.

    It starts as interest + log click rate, which is how two independent odds combine.
    """

    def __init__(self, inputs: int = len(SIGNALS), units: int = 16) -> None:
        super().__init__()
        self.direct = nn.Parameter(F.pad(torch.ones(1), (0, inputs - 1)))
        # The details' weights start at zero, so one that training never saw has no effect.
        of_signals = 0.25 * torch.randn(units, len(SIGNALS))
        self.hidden = nn.Parameter(F.pad(of_signals, (0, inputs - len(SIGNALS))))
        self.hidden_bias = nn.Parameter(torch.zeros(units))
        self.output = nn.Parameter(torch.zeros(units))
        self.by_history = nn.Parameter(torch.zeros(2, 3))

    def appeal(self, inputs: Tensor) -> Tensor:
        """One number for each candidate, from its [..., len(MIX_INPUTS)] inputs."""
        used = inputs[..., : len(self.direct)].float()
        hidden = F.linear(used, self.hidden.float(), self.hidden_bias.float()).tanh()
        return used @ self.direct.float() + hidden @ self.output.float()

    def weights(self, clicks: Tensor) -> Tensor:
        """[..., 2]: a and b, both positive."""
        clicks = clicks.float()
        amounts = torch.stack([torch.ones_like(clicks), clicks.log1p() - 3, 1 / (1 + clicks)], -1)
        return F.linear(amounts, self.by_history.float()).exp()

    def trusted(self, users: Tensor, newcomer: Tensor, clicks: Tensor) -> Tensor:
        """The user vectors to score with. `clicks` broadcasts to them."""
        return users

    def forward(self, interest: Tensor, appeal: Tensor, clicks: Tensor) -> Tensor:
        """The other two broadcast to `interest`."""
        personal, popular = self.weights(clicks).unbind(-1)
        return personal * interest + popular * appeal


class AdaptiveMix(PopularityMix):
    """It reads the details too, and trusts a history of n clicks only by n / (n + k).

    A vector from one click is as long as any, and far noisier. So it is drawn toward the
    newcomer's, which also keeps what that one has learned of everybody's taste.
    """

    def __init__(self) -> None:
        super().__init__(len(MIX_INPUTS), units=64)
        self.log_k = nn.Parameter(torch.tensor([math.log(3)]))

    def trust(self, clicks: Tensor) -> Tensor:
        return clicks / (clicks + self.log_k.float().exp())

    def trusted(self, users: Tensor, newcomer: Tensor, clicks: Tensor) -> Tensor:
        return torch.lerp(newcomer.float(), users.float(), self.trust(clicks))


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
