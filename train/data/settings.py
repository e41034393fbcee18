"""Which samples a step gets, and what the student sees of them."""

from pydantic import Field

from bigfair.core.settings import Settings


class StreamSettings(Settings, frozen=True):
    batch_size: int = Field(default=32, ge=1, le=65_536)
    seed: int = Field(default=0, ge=0, lt=2**63)
    last_days: int | None = Field(default=None, ge=1)
    refit: bool = False
    group_by_user: bool = False
    window: int = Field(default=0, ge=0, le=65_536)
    backward_share: float = Field(default=1.0, gt=0, le=1)
    drop_ratio: float = Field(default=0.5, ge=0, lt=1)
    drop_to_cold: bool = False

    @property
    def window_steps(self) -> int:
        return max(1, self.window // self.batch_size)
