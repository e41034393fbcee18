"""How a history becomes a user vector."""

from typing import Literal

from pydantic import Field

from bigfair.core.settings import Settings

UserEncoderName = Literal["pooling", "self-attention", "gru", "fastformer", "miner"]


class UserSettings(Settings, frozen=True):
    user_encoder: UserEncoderName | None = None  # by default the model's own
    interests: int = Field(default=8, ge=1, le=64)  # of miner
