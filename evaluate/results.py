"""What an evaluation finds. These classes are the layout of its JSON."""

from datetime import date
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from bigfair.core.console import points
from bigfair.core.metrics import METRIC_NAMES, PositionEffect
from bigfair.report.findings import Finding, Outcome
from bigfair.report.tables import Interval

Figure = TypeVar("Figure")


class ByBucket(BaseModel, Generic[Figure]):
    overall: Figure
    heavy: Figure
    cold: Figure

    @property
    def buckets(self) -> dict[str, Figure]:
        return {"overall": self.overall, "heavy": self.heavy, "cold": self.cold}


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
    logged_out_impressions: int  # among the impressions, and no users

    @property
    def readers(self) -> int:
        """As intervals resample them: users, and each logged-out impression."""
        return self.users + self.logged_out_impressions

    def of(self, metric: str) -> tuple[float | None, Interval | None]:
        return getattr(self, metric), getattr(self, f"{metric}_interval")


class HistoryResult(BucketResult):
    min: int
    max: int | None

    @property
    def label(self) -> str:
        if self.max is None:
            return f"{self.min}+"
        return str(self.min) if self.min == self.max else f"{self.min}–{self.max}"


class CheckpointResult(ByBucket[BucketResult]):
    step: int
    skipped_impressions: int
    by_history: list[HistoryResult]


class Difference(BaseModel):
    difference: float | None = None
    interval: Interval | None = None

    def __str__(self) -> str:
        """As in "1.20 points lower (95% interval 0.40 to 2.00)"."""
        size, side = (self.negated(), "lower") if self.loss > 0 else (self, "higher")
        ends = " to ".join(map(points, size.interval or ()))
        if self.interval and self.interval[0] < 0 < self.interval[1]:
            ends = f"{points(-self.interval[0])} lower to {points(self.interval[1])} higher"
        return f"{points(size.difference)} points {side}" + (ends and f" (95% interval {ends})")

    @property
    def loss(self) -> float:
        return -(self.difference or 0.0)

    def negated(self) -> "Difference":
        if self.difference is None:
            return Difference()
        interval = (-self.interval[1], -self.interval[0]) if self.interval else None
        return Difference(difference=-self.difference, interval=interval)


class JudgedDifference(Difference):
    outcome: Outcome = "unknown"


class SegmentValue(BaseModel):
    """The intervals of its differences hold for all of a run's values at once."""

    value: str
    auc: float | None
    auc_interval: Interval | None
    impressions: int
    users: int
    logged_out_impressions: int
    cold_share: float | None  # of its users
    rest_cold_share: float | None
    pooled_values: int  # how many rare ones it stands for
    against_rest: JudgedDifference = JudgedDifference()
    like_for_like: JudgedDifference = JudgedDifference()  # against a rest with as many cold ones
    against_baseline: JudgedDifference | None = None  # in the evaluation's metric
    crowded_out: int = 0  # the pooled values that are frequent, but past the limit on values

    @property
    def readers(self) -> int:
        return self.users + self.logged_out_impressions

    @property
    def label(self) -> str:
        return f"({self.pooled_values:,} others)" if self.pooled_values else self.value


class Spread(BaseModel):
    articles: int  # that were candidates
    coverage: float
    concentration: float
    median_age_hours: float | None


class FrequentNews(BaseModel):
    news_id: str
    title: str
    share: float


class Variety(Spread):
    """Of each impression's `top` best-scored candidates."""

    top: int
    heavy: Spread | None
    cold: Spread | None
    most_frequent: list[FrequentNews]

    @property
    def buckets(self) -> dict[str, Spread | None]:
        return {"overall": self, "heavy": self.heavy, "cold": self.cold}


class RankedNews(BaseModel):
    title: str
    rank: int
    clicked: bool


class ExampleRanking(BaseModel):
    run: str
    news: list[RankedNews]  # the first few, and the clicked


class Example(BaseModel):
    bucket: str
    history_length: int
    latest_clicks: list[str] = []  # titles, newest first
    candidates: int
    rankings: list[ExampleRanking] = []
    reader_group: int | None = None  # by which `forget` finds it; many readers share one


class HeldOut(BaseModel):
    """Unfairness here is what cold users lose by the selected checkpoint, against their best."""

    best_overall_step: int
    best_cold_step: int | None
    unfairness: float | None = None
    interval: Interval | None = None
    heavy_loss: float | None = None  # by cold users' best checkpoint, on validation


class WhatIfPoint(BaseModel):
    clicks: int
    auc: float
    auc_interval: Interval
    loss: Difference  # the whole history's AUC less this one


class Harm(BaseModel):
    clicks: int
    fewer_clicks: int
    loss: Difference  # the AUC with fewer minus that with more


class WhatIf(BaseModel):
    """Heavy users, left with only their latest clicks."""

    step: int
    impressions: int
    curve: list[WhatIfPoint]
    harm: Harm | None  # the largest clear one


class HitRate(BaseModel):
    """How often the clicked story was among the ten."""

    hit_rate: float | None = None
    most_read: float | None = None
    gain: float | None = None
    interval: Interval | None = None  # of the gain
    clicks: int
    users: int


class ListShape(BaseModel):
    median_age_hours: float | None
    concentration: float | None  # the share of all places that ten articles take


class FrontPage(ByBucket[HitRate], ListShape):
    top: int
    on_article_pages: HitRate | None = None  # if some clicks were made there
    in_pool: float | None  # the share of the clicks
    most_read_lists: ListShape


class RunEvaluation(BaseModel):
    name: str
    settings: dict[str, Any]
    checkpoints: list[CheckpointResult]
    files: list[str]  # one for each checkpoint, if it came as a file
    best_overall_step: int
    best_cold_step: int | None
    unfairness: float | None
    unfairness_interval: Interval | None
    selected_step: int
    selected_because: str
    selected_by_option: bool = False  # by --checkpoint or --max-heavy-loss
    gap: Difference
    held_out: HeldOut | None
    what_if: WhatIf | None
    # What a ranker loses without each group of signals, by bucket, at the what-if curve's step.
    signals: dict[str, dict[str, JudgedDifference]] = {}
    against_popularity: dict[str, JudgedDifference] | None  # by bucket, if a run uses it
    # These are at the selected checkpoint.
    segments: dict[str, list[SegmentValue]]
    logged_out: SegmentValue | None
    variety: Variety | None
    front_page: FrontPage | None = None  # if it was asked for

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
        extras = [name for name in ("ranker", "popularity") if self.settings.get(name)]
        student = {self.settings.get("student")} - {None, "bigfair"}
        return f"{self.name} ({', '.join([*map(str, student), thinning, *extras[:1]])})"

    def at(self, step: int) -> CheckpointResult:
        return next(checkpoint for checkpoint in self.checkpoints if checkpoint.step == step)

    @property
    def selected(self) -> CheckpointResult:
        return self.at(self.selected_step)


class Comparison(ByBucket[JudgedDifference]):
    """Its three buckets are in the evaluation's metric."""

    run: str
    baseline: str
    metrics: dict[str, dict[str, JudgedDifference]] = {}  # by metric and bucket


class GateResult(BaseModel):
    gate: str
    limit: float
    value: float | None = None  # None if it could not be judged
    interval: Interval | None = None  # of the value, where it has one
    bucket: str | None = None  # whose figure it is
    passed: bool = False
    finding: str = ""
    sentence: str = ""
    remedy: str = ""  # if it did not pass

    @property
    def could_go_either_way(self) -> bool:
        """Gates compare figures, and not their intervals, so a result may be luck."""
        return self.interval is not None and self.interval[0] < self.limit < self.interval[1]


class Unclicked(BaseModel):
    """The shares of impressions that have no click, and that every metric therefore skips."""

    heavy: float
    cold: float

    def __str__(self) -> str:
        return (
            f"{self.cold:.0%} of cold readers' lists have no click, against {self.heavy:.0%} of "
            "heavy readers', and AUC skips those lists"
        )


class Evaluation(BaseModel):
    format_version: int = 1
    decision: Literal["ship", "hold"] | None = None  # None with no gate
    reason: str = ""
    warnings: list[str] = []  # bad news that no gate stopped
    next_steps: list[str] = []
    data: str
    split: str | None = None
    first_day: date | None = None
    last_day: date | None = None
    cold_threshold: int
    metric: str = "auc"  # of every comparison with the baseline
    caveats: list[str] = []
    notes: list[str] = []  # those of the caveats that are on the method, and not on this data
    position_effect: PositionEffect | None = None  # that all figures allow for
    unclicked: Unclicked | None = None  # only if far more of cold readers' lists are
    runs: list[RunEvaluation] = []
    comparisons: list[Comparison] = []
    popularity_alone: dict[str, BucketResult] | None = None  # by bucket, if a run uses it
    verdicts: list[Finding] = []
    gates: list[GateResult] = []
    examples: list[Example] = []

    @property
    def candidate(self) -> RunEvaluation:
        """The run that is judged."""
        return self.runs[-1]

    @property
    def metric_name(self) -> str:
        return METRIC_NAMES[self.metric]

    @property
    def baseline(self) -> RunEvaluation | None:
        return self.runs[0] if self.comparisons else None

    @property
    def changes(self) -> dict[str, JudgedDifference]:
        """The run that is judged against the baseline, by bucket. Empty with no baseline."""
        return self.comparisons[-1].buckets if self.comparisons else {}

    @property
    def drop_gate(self) -> str:
        return "--max-auc-drop" if self.metric == "auc" else "--max-drop"
