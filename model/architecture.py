"""What a model is built from, and the sizes that a run fixes for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from bigfair.core.ragged import HISTORY_LIMIT
from bigfair.model.backbones.half import Half
from bigfair.model.backbones.stock import StockShape
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.names import MixName, UserEncoderName
from bigfair.model.network import Network, NewsEncoder, UserEncoder
from bigfair.model.popularity import MIXES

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
    def frozen_layers(self) -> int:
        return self.backbone.layers - self.trainable_layers if self.backbone else 0

    @property
    def has_fixed_weights(self) -> bool:
        """Those that training never changes. They are stored once, and in no checkpoint."""
        return bool(self.frozen_layers or self.lora_rank)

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
class Model:
    """A news encoder plus a user encoder."""

    news: Callable[[Architecture, float], NewsEncoder]  # also takes the dropout
    user: Callable[[Architecture, int], UserEncoder]  # also takes the size of a news vector
    reads: Literal["backbone", "words"] = "words"
    uses_categories: bool = False
    uses_user_ids: bool = False

    def network(self, architecture: Architecture, dropout: float) -> Network:
        news = self.news(architecture, dropout)
        user = self.user(architecture, news.size)
        user.history_length = architecture.history_length
        mix = MIXES[architecture.popularity_mix]() if architecture.popularity else None
        return Network(news, user, mix)
