"""What an evaluation is asked to measure, whoever's scores it gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from bigfair.core.position import PositionEffect
from bigfair.evaluate.sources.buckets import Buckets
from bigfair.inputs.segments import segment_names


@dataclass(frozen=True)
class Question:
    split: str = "test"
    cold_threshold: int | None = None
    history_buckets: str | None = None
    by: Sequence[str] = ()
    baseline: str | None = None  # another recommender's predictions
    columns: Sequence[str] = ()  # ROLE=NAME
    master: str | None = None
    metric: str = "auc"  # of the comparisons
    position_effect: PositionEffect | None = None  # in the place of what the data says

    def buckets(self, usual_threshold: int) -> Buckets:
        threshold = usual_threshold if self.cold_threshold is None else self.cold_threshold
        return Buckets.parse(threshold, self.history_buckets)

    @property
    def segments(self) -> list[str]:
        return segment_names(self.by, "--by")
