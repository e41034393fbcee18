"""What `bigfair serve` was asked for. Each worker gets a copy."""

import os
from pathlib import Path

from bigfair.store.records import Record

TOKEN_VARIABLE = "BIGFAIR_TOKEN"


def token() -> bytes | None:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip()) or None


class ServiceSettings(Record):
    model: str
    state: str
    workers: int = 1
    plugins: list[Path] = []
    explore: float = 0.0
    variety: float = 0.0
    shuffle_share: float = 0.0
    remember: bool = False
    log: str | None = None
    log_days: int | None = None
