"""What `forget` removed. It names no reader, so it can be kept as a record."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Removed:
    place: str
    kind: str
    counts: dict[str, int]  # such as impressions, in all of a dataset's versions


@dataclass(frozen=True)
class Forgetting:
    users: int  # in the table
    found: int  # those of them whom some place held
    places: list[Removed]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
