"""Which language model reads the news, and how much of it is tuned."""

from pydantic import Field

from bigfair.core.settings import Settings


class BackboneSettings(Settings, frozen=True):
    backbone: str = "google-bert/bert-base-uncased"
    trainable_layers: int | None = Field(default=None, ge=0)
    lora_rank: int = Field(default=0, ge=0, le=1_024)
