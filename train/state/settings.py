"""The model that a new run starts with."""

from pydantic import Field

from bigfair.core.settings import Settings


class ModelSettings(Settings, frozen=True):
    model: str = "plm-nr"
    backbone: str = "google-bert/bert-base-uncased"
    trainable_layers: int | None = Field(default=None, ge=0)
    attention_heads: int = Field(default=16, ge=0)
    projection_size: int = Field(default=0, ge=0)
    embedding_size: int = Field(default=300, ge=1)
    hidden_size: int = Field(default=400, ge=1)
    glove: str | None = None
    popularity: bool = False
    dropout: float = Field(default=0.2, ge=0, lt=1)
    init_from: str | None = None
