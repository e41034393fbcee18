"""What an evaluation finds. These classes are the layout of its JSON."""

from typing import Any

from pydantic import BaseModel

from bigfair.evaluate.totals import Interval


class BucketResult(BaseModel):
    auc: float | None
    auc_interval: Interval | None
    mrr: float | None
    mrr_interval: Interval | None
    ndcg5: float | None
    ndcg5_interval: Interval | None
    ndcg10: float | None
    ndcg10_interval: Interval | None
    impressions: int
    users: int


class HistoryResult(BucketResult):
    min: int
    max: int | None

    @property
    def label(self) -> str:
        if self.max is None:
            return f"{self.min}+"
        return str(self.min) if self.min == self.max else f"{self.min}–{self.max}"


class CheckpointResult(BaseModel):
    step: int
    skipped_impressions: int
    overall: BucketResult
    heavy: BucketResult
    cold: BucketResult
    by_history: list[HistoryResult]

    @property
    def buckets(self) -> dict[str, BucketResult]:
        return {"overall": self.overall, "heavy": self.heavy, "cold": self.cold}


class Difference(BaseModel):
    difference: float | None = None
    interval: Interval | None = None


class HeldOut(BaseModel):
    best_overall_step: int
    best_cold_step: int | None
    unfairness: float | None
    interval: Interval | None


class WhatIfPoint(BaseModel):
    clicks: int
    auc: float
    auc_interval: Interval
    loss: Difference  # the whole history's AUC less this one


class WhatIf(BaseModel):
    """Heavy users, left with only their latest clicks."""

    step: int
    impressions: int
    curve: list[WhatIfPoint]


class RunResult(BaseModel):
    name: str
    settings: dict[str, Any]
    checkpoints: list[CheckpointResult]
    best_overall_step: int
    best_cold_step: int | None
    unfairness: float | None
    unfairness_interval: Interval | None
    selected_step: int
    gap: Difference
    held_out: HeldOut | None
    what_if: WhatIf | None = None

    @property
    def label(self) -> str:
        drop_ratio = self.settings.get("drop_ratio")
        if drop_ratio is None:
            return self.name
        thinning = (
            "dropped to cold"
            if drop_ratio and self.settings.get("drop_to_cold")
            else f"P = {drop_ratio:g}"
        )
        return (
            f"{self.name} ({thinning}{', popularity' if self.settings.get('popularity') else ''})"
        )

    def at(self, step: int) -> CheckpointResult:
        return next(checkpoint for checkpoint in self.checkpoints if checkpoint.step == step)

    @property
    def selected(self) -> CheckpointResult:
        return self.at(self.selected_step)


class Comparison(BaseModel):
    run: str
    baseline: str
    overall: Difference
    heavy: Difference
    cold: Difference

    @property
    def buckets(self) -> dict[str, Difference]:
        return {"overall": self.overall, "heavy": self.heavy, "cold": self.cold}


class Verdict(BaseModel):
    run: str
    topic: str
    outcome: str  # worse, better, none or unknown
    sentence: str


class GateResult(BaseModel):
    gate: str
    limit: float
    value: float | None
    passed: bool
    sentence: str


class Evaluation(BaseModel):
    format_version: int = 1
    data: str
    split: str | None
    cold_threshold: int
    caveats: list[str]
    runs: list[RunResult]
    comparisons: list[Comparison]
    popularity_alone: dict[str, BucketResult] | None = None  # by bucket, if a run uses it
    verdicts: list[Verdict]
    gates: list[GateResult] = []

    @property
    def place(self) -> str:
        return f"{self.data}, {self.split} split" if self.split else self.data

    def verdicts_on(self, run: RunResult) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.run == run.name]
