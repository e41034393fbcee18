"""PLM-NR: a pretrained language model reads each title, and attention pools the rest."""

from pydantic import BaseModel
from torch import Tensor, nn

from bigfair.model.attention import AdditivePooling, SelfAttention
from bigfair.model.network import Network, NewsEncoder, PoolingUserEncoder
from bigfair.model.packing import PackedTitles
from bigfair.model.transformer import Transformer, TransformerShape


class Architecture(BaseModel, frozen=True):
    """Enough to build the model again without its backbone's files."""

    backbone: TransformerShape
    trainable_layers: int
    attention_heads: int  # of the self-attention above the backbone; 0 leaves it out
    projection_size: int  # of a last linear map; 0 leaves it out

    @property
    def frozen_layers(self) -> int:
        return self.backbone.layers - self.trainable_layers

    def frozen(self) -> Transformer | None:
        """The embeddings and the layers that are not tuned. They never use dropout."""
        if not self.frozen_layers:
            return None
        frozen = Transformer(self.backbone, range(self.frozen_layers), embeds=True, dropout=0.0)
        return frozen.requires_grad_(False).eval()

    def network(self, dropout: float) -> Network:
        user = PoolingUserEncoder(self.projection_size or self.backbone.size)
        return Network(TitleEncoder(self, dropout), user)


class TitleEncoder(NewsEncoder):
    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__()
        shape, first = architecture.backbone, architecture.frozen_layers
        heads, size = architecture.attention_heads, architecture.projection_size
        self.transformer = Transformer(shape, range(first, shape.layers), not first, dropout)
        self.attention = SelfAttention(shape.size, shape.size, heads) if heads else None
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(shape.size)
        self.projection = nn.Linear(shape.size, size) if size else None
        if self.projection:
            # A rotation keeps the similarities that the backbone has learned.
            nn.init.orthogonal_(self.projection.weight)
            nn.init.zeros_(self.projection.bias)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        tokens = self.transformer(titles, states)
        if self.attention:
            tokens = self.attention(tokens, titles.attention_mask)
        vectors: Tensor = self.pooling(self.dropout(tokens), titles.slot_mask)
        if self.projection:
            vectors = self.projection(vectors)
        return vectors
