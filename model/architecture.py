"""What a model is built from, and the sizes that a run fixes for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from bigfair.model.network import Network, NewsEncoder, UserEncoder
from bigfair.model.popularity import PopularityMix
from bigfair.model.transformer import Transformer, TransformerShape


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Enough to build the model again, without its backbone's files or its dataset."""

    model: str
    attention_heads: int

    backbone: TransformerShape | None = None
    trainable_layers: int = 0
    projection_size: int = 0  # of a last linear map; 0 leaves it out

    words: int = 0
    embedding_size: int = 0
    hidden_size: int = 0

    # Known ones are numbered from 1. Number 0 stands for none, or one that training never saw.
    categories: int = 0
    users: int = 0

    popularity: bool = False

    @property
    def frozen_layers(self) -> int:
        return self.backbone.layers - self.trainable_layers if self.backbone else 0

    def frozen(self) -> Transformer | None:
        """The embeddings and the layers that are not tuned. They never use dropout."""
        if not self.backbone or not self.frozen_layers:
            return None
        frozen = Transformer(self.backbone, range(self.frozen_layers), embeds=True, dropout=0.0)
        return frozen.requires_grad_(False).eval()

    def tuned(self, dropout: float) -> Transformer:
        """The rest of the backbone."""
        assert self.backbone
        first = self.frozen_layers
        return Transformer(self.backbone, range(first, self.backbone.layers), not first, dropout)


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
        return Network(news, user, PopularityMix() if architecture.popularity else None)
