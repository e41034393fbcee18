"""How the weights are updated, and in what precision."""

from typing import Literal

from pydantic import Field

from bigfair.core.settings import Settings


class OptimizerSettings(Settings, frozen=True):
    optimizer: Literal["adam", "sgd"] = "adam"
    lr: float = Field(default=3e-6, gt=0)
    encoder_lr: float | None = Field(default=None, gt=0)
    popularity_lr: float = Field(default=3e-3, gt=0)
    clip_norm: float = Field(default=1.0, ge=0)


class DeviceSettings(Settings, frozen=True):
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    timeout_minutes: float = Field(default=15.0, gt=0)


class EngineSettings(OptimizerSettings, DeviceSettings, frozen=True):
    zero_stage: int | None = Field(default=None, ge=0, le=3)
    deepspeed_config: str | None = None
