"""What all groups of settings have in common."""

from pydantic import BaseModel


class Settings(BaseModel, frozen=True, extra="forbid", strict=True, allow_inf_nan=False):
    """They never change, and a mistyped name or a value of another type is refused."""
