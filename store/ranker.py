"""A ranker as runs and exported models keep it. Trees are in LightGBM's text form."""

from dataclasses import dataclass, field

import numpy as np

from bigfair.core.ragged import Array
from bigfair.store.documents import Document, Record

Weights = dict[str, float]  # of the terms that a score adds up, by name


class Vocabulary(Record):
    """The signals that a ranker may read, and the values that it tells apart."""

    counted: list[str]  # the names of those that come from past events
    categories: list[str]
    context: dict[str, list[str]]  # each segment's values
    has_pages: bool
    is_sampled: bool  # whether it learned from non-clicks that were drawn


NO_SIGNALS = Vocabulary(counted=[], categories=[], context={}, has_pages=False, is_sampled=False)


class StoredForest(Record):
    columns: list[str]
    trees: str


class Blends(Document):
    """A checkpoint's weights, for each of its run's forests."""

    whole: Weights
    without: dict[str, Weights]
    pool: Weights


class Forests(Document):
    """A run's, which do not depend on its checkpoint. A small log has none."""

    vocabulary: Vocabulary
    whole: StoredForest | None  # for a list that is given
    without: dict[str, StoredForest]  # the same, by the group of signals that each one lacks
    pool: StoredForest | None  # for a front page
    source: Blends | None = None  # those of --init-from, which hold where there is no validation


class StoredRanker(Document):
    """All that an exported model needs."""

    vocabulary: Vocabulary
    forest: StoredForest | None
    weights: Weights
    pool_forest: StoredForest | None
    pool_weights: Weights


@dataclass(frozen=True)
class StoredFrontPage:
    """What an export has learned for its front page. It holds nothing of any one reader."""

    weights: Weights = field(default_factory=dict)
    subjects: Array | None = None  # [a news vector's size, subjects]
    rates: dict[str, Array] = field(default_factory=dict)  # as the log's last days left them

    def to_bytes(self) -> bytes:
        from safetensors.numpy import save  # Here, since the Spark side reads runs without it.

        arrays = {f"weights/{name}": np.array([each]) for name, each in self.weights.items()}
        if self.subjects is not None:
            arrays["subjects"] = np.ascontiguousarray(self.subjects)
        return save(arrays | self.rates)

    @classmethod
    def from_bytes(cls, content: bytes) -> "StoredFrontPage":
        from safetensors.numpy import load

        arrays = load(content)
        names = sorted(name for name in arrays if name.startswith("weights/"))
        weights = {name.partition("/")[2]: arrays.pop(name).item() for name in names}
        return cls(weights, arrays.pop("subjects", None), arrays)
