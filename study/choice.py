"""Choosing among a study's arms. Nothing here is given a figure of the test split."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from bigfair.core.console import points
from bigfair.study.seeds import ByBucket

Key = TypeVar("Key")


def ranked(validated: Mapping[Key, ByBucket], max_heavy_loss: float | None) -> Sequence[Key]:
    """The best first, by the rule that selects a run's checkpoint. The earlier arm wins a tie."""

    def auc(arm: Key, bucket: str) -> float:
        figure = validated[arm][bucket]
        return figure.mean if figure else 0.0

    best = sorted(validated, key=lambda arm: -auc(arm, "overall"))
    if max_heavy_loss is None or not best:
        return best
    lowest = auc(best[0], "heavy") - max_heavy_loss
    allowed = [arm for arm in validated if auc(arm, "heavy") >= lowest]
    return sorted(allowed, key=lambda arm: -auc(arm, "cold"))


def deciding_bucket(max_heavy_loss: float | None) -> str:
    return "overall" if max_heavy_loss is None else "cold"


def rule_of(max_heavy_loss: float | None) -> str:
    """As the end of a sentence."""
    rule = f"the highest {deciding_bucket(max_heavy_loss)} AUC on validation, as a mean over seeds"
    if max_heavy_loss is None:
        return rule
    return f"{rule}, of those that cost heavy users at most {points(max_heavy_loss)} points there"
