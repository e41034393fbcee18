"""The options of the commands that measure. This module must import quickly."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from bigfair.core.errors import InputError
from bigfair.core.options import (
    Argument,
    ColdThreshold,
    Columns,
    EventLogOptions,
    Master,
    MaxRejected,
    OneOrMany,
    Option,
    Options,
    OtherDataset,
    PathOrUri,
    Plugins,
    ReportFolder,
    SelectionOptions,
    Split,
    Values,
    column_pairs,
    flag_of,
    listed,
)

if TYPE_CHECKING:
    from bigfair.core.metrics import PositionEffect

TableInput = Any  # a path, or a pandas or Arrow table. `commands.py` checks it.

_USUAL_EDGES, _MOST_EDGES = (0, 5, 10, 20, 50), 30


def _with_commas(value: object) -> object:
    return ",".join(listed(value)) if isinstance(value, Iterable) else value


def _history_edges(value: object) -> list[int]:
    words = str(_with_commas(value)).replace(",", " ").split()
    if not (0 < len(words) <= _MOST_EDGES and all(w.isdecimal() and len(w) < 10 for w in words)):
        raise ValueError(f"should be at most {_MOST_EDGES} whole numbers")
    return sorted({int(word) for word in words})


def _metric(value: str) -> str:
    from bigfair.core.metrics import metric_named

    return metric_named(value)


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(Options):
    """What an evaluation measures, whoever's scores it gets."""

    split: Split = "test"
    by: Annotated[
        OneOrMany, Option("day, logged_out, or a column of the data.", "SEGMENT", repeats=True)
    ] = None
    baseline: Annotated[
        TableInput,
        Option("A run, a leaderboard file, or another recommender's table of scores.", "BASELINE"),
    ] = None
    column: Columns = None
    metric: Annotated[
        str,
        Option(
            "Compare with the baseline by auc, mrr, ndcg5 or ndcg10.", "METRIC", convert=_metric
        ),
    ] = "auc"
    position_effect: Annotated[
        str | Iterable[float] | None,
        Option(
            "How clicks fall down a list, to allow for it: 1/position, or 1,0.6,0.45.",
            "EFFECT",
            convert=_with_commas,
        ),
    ] = None
    cold_threshold: ColdThreshold = None
    history_buckets: Annotated[
        str | Iterable[int] | None,
        Option(
            "Each bucket's longest history. By default 0,5,10,20,50.", "N,N", convert=_history_edges
        ),
    ] = None
    out: ReportFolder = None
    master: Master = None

    @property
    def columns(self) -> list[str]:
        return column_pairs(self.column)

    @property
    def history_edges(self) -> list[int]:
        return _history_edges(self.history_buckets or _USUAL_EDGES)

    def cold_threshold_or(self, usual: int) -> int:
        return usual if self.cold_threshold is None else self.cold_threshold

    @property
    def segments(self) -> list[str]:
        from bigfair.inputs.rows import segment_names

        return segment_names(listed(self.by), "--by")

    @property
    def effect_override(self) -> "PositionEffect | None":
        """It replaces the effect of position that is estimated from the data."""
        from bigfair.core.metrics import PositionEffect

        text = self.position_effect
        return None if text is None else PositionEffect.parse(str(text))


@dataclass(frozen=True, kw_only=True)
class Gates(Options):
    """Limits that a scheduled job must keep. `gates.py` has the check of each."""

    max_unfairness: Annotated[
        float | None, Option("Exit 3 above this, held-out if possible. A fraction: 0.003.")
    ] = None
    min_cold_auc: Annotated[float | None, Option("Exit 3 below this. A fraction: 0.6.")] = None
    max_auc_drop: Annotated[
        float | None,
        Option(
            "Exit 3 if a bucket's AUC is this far below the baseline's. With any other gate, a clear 0.005."
        ),
    ] = None
    max_segment_drop: Annotated[
        float | None, Option("Exit 3 if a segment's value is this far below the baseline's.")
    ] = None
    max_concentration: Annotated[
        float | None, Option("Exit 3 if ten articles take more of the top-3 places. As in 0.4.")
    ] = None
    max_drop: Annotated[float | None, Option("As --max-auc-drop, for the --metric.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, limit in self.limits.items():
            if not -1 <= limit <= 1:
                raise InputError(
                    f"{flag_of(name)} is {limit:g}. Gates take fractions, not points: "
                    "0.6 is an AUC of 60, and 0.003 is 0.3 points."
                )

    @property
    def limits(self) -> dict[str, float]:
        limits = {each.name: getattr(self, each.name, None) for each in fields(RunGates)}
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(frozen=True, kw_only=True)
class RunGates(Gates):
    """With those that need a run, and not only its scores."""

    min_front_page_gain: Annotated[
        float | None, Option("Exit 3 if its hit rate leads most read's by less. As in 0.05.")
    ] = None
    max_click_harm: Annotated[
        float | None, Option("Exit 3 if more of a reader's clicks clearly cost this much AUC.")
    ] = None


@dataclass(frozen=True)
class EvaluateOptions(MeasureOptions, RunGates, SelectionOptions):
    runs: Annotated[
        OneOrMany,
        Argument("The first is the baseline. Gates judge the last.", "RUN...", repeats=True),
    ]
    _: KW_ONLY
    dataset: OtherDataset = None
    front_page: Annotated[bool, Option("Also set its front page against most read.")] = False
    plugin: Plugins = None

    @property
    def needs_front_page(self) -> bool:
        return self.front_page or self.min_front_page_gain is not None


@dataclass(frozen=True)
class AuditOptions(MeasureOptions, Gates):
    dataset: Annotated[PathOrUri | None, Argument("The dataset that was scored.", "[DATASET]")] = (
        None
    )
    predictions: Annotated[
        TableInput,
        Argument(
            "Leaderboard files, or tables of impression_id, news_id, score. "
            "Several are one model's successive checkpoints.",
            "[PREDICTIONS...]",
            repeats=True,
        ),
    ] = None
    _: KW_ONLY
    scores: Annotated[
        TableInput,
        Option(
            "Instead, a table of impression_id, user_id, score, clicked, history_length for each "
            "checkpoint. It needs no dataset and no Java.",
            "TABLE",
            repeats=True,
        ),
    ] = None


@dataclass(frozen=True)
class ExperimentOptions(EventLogOptions):
    events: Annotated[
        TableInput,
        Option("An event log with a column arm, and optionally history_length.", "TABLE"),
    ]
    control: Annotated[
        str, Option("The arm that the others are compared with.", "ARM", convert=str)
    ]
    _: KW_ONLY
    share: Annotated[
        Mapping[str, float] | str | Iterable[str] | None,
        Option(
            "An arm's planned share of readers. By default the log's, or equal.",
            "ARM=X",
            repeats=True,
        ),
    ] = None
    by: Annotated[OneOrMany, Option("A column or day, as at entry.", "COLUMN", repeats=True)] = None
    out: ReportFolder = None
    production: Annotated[
        PathOrUri | None, Option("The service's production folder, for the next command.", "FOLDER")
    ] = None
    experiment: Annotated[
        str | None, Option("A value of the column experiment. By default the latest.", "ID")
    ] = None
    ignore_arm: Annotated[
        Values,
        Option(
            "A value of the column arm that marks readers outside the test.", "NAME", repeats=True
        ),
    ] = None
    clicks: Annotated[TableInput, Option("Clicks, if they are a log of their own.", "TABLE")] = None
    cold_threshold: Annotated[
        int, Option("A cold reader's most clicks at entry.", ge=0, le=10**9)
    ] = 5
    max_rejected: MaxRejected = 0.01
    master: Master = None
