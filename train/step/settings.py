"""What a step computes, and the memory that it may take."""

from typing import Literal

from pydantic import Field

from bigfair.core.settings import Settings


class LossSettings(Settings, frozen=True):
    student_loss: Literal["distillation", "click"] = "distillation"
    cold_weight: float = Field(default=1.0, gt=0, le=1_000)
    loss_terms: dict[str, float] = {}


class MemorySettings(Settings, frozen=True):
    micro_batch_tokens: int | None = Field(default=None, ge=32)
    activation_gb: float = Field(default=10.0, ge=0)
    cache_gb: float = Field(default=4.0, ge=0)
    cache_folder: str | None = None


class CompileSettings(Settings, frozen=True):
    compile: bool = False
