"""A ranker as runs and exported models keep it. Trees are in LightGBM's text form."""

from bigfair.store.records import Document, Record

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
