"""The commands that measure."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.console import note, say
from bigfair.core.options import (
    AsJson,
    CheckpointStep,
    ColdThreshold,
    Columns,
    Master,
    MaxHeavyLoss,
    OtherDataset,
    Plugins,
    Split,
    option,
    showing_if_stopped,
)
from bigfair.evaluate import api

if TYPE_CHECKING:
    from bigfair.evaluate.delivery import EvaluationResult

Report = Annotated[str | None, option("Also write a report there.", "REPORT_DIR")]
HistoryBuckets = Annotated[
    str | None, option("Each bucket's longest history. By default 0,5,10,20,50.", "N,N")
]
Metric = Annotated[str, option("Compare with the baseline by auc, mrr, ndcg5 or ndcg10.", "METRIC")]
PositionEffect = Annotated[
    str | None,
    option("How clicks fall down a list, to allow for it: 1/position, or 1,0.6,0.45.", "EFFECT"),
]
MaxUnfairness = Annotated[
    float | None, option("Exit 3 above this, held-out if possible. A fraction: 0.003.", "X")
]
MinColdAuc = Annotated[float | None, option("Exit 3 below this. A fraction: 0.6.", "X")]
MaxAucDrop = Annotated[
    float | None, option("Exit 3 if a bucket's AUC is this far below the baseline's.", "X")
]
MaxDrop = Annotated[float | None, option("As --max-auc-drop, for the --metric.", "X")]
MaxSegmentDrop = Annotated[
    float | None, option("Exit 3 if a segment's value is this far below the baseline's.", "X")
]
MaxConcentration = Annotated[
    float | None, option("Exit 3 if ten articles take more of the top-3 places. As in 0.4.", "X")
]


def evaluate(
    context: typer.Context,
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="The first is the baseline. Gates judge the last."),
    ],
    dataset: OtherDataset = None,
    split: Split = "test",
    by: Annotated[
        list[str] | None,
        option("day, logged_out, or a column that the ETL kept. Repeat for several.", "SEGMENT"),
    ] = None,
    baseline: Annotated[
        str | None,
        option(
            "A run, a leaderboard file, or a table of impression_id, news_id, score.", "BASELINE"
        ),
    ] = None,
    column: Columns = None,
    metric: Metric = "auc",
    position_effect: PositionEffect = None,
    out: Report = None,
    as_json: AsJson = False,
    cold_threshold: ColdThreshold = None,
    history_buckets: HistoryBuckets = None,
    max_unfairness: MaxUnfairness = None,
    min_cold_auc: MinColdAuc = None,
    max_auc_drop: MaxAucDrop = None,
    max_drop: MaxDrop = None,
    max_segment_drop: MaxSegmentDrop = None,
    max_concentration: MaxConcentration = None,
    max_click_harm: Annotated[
        float | None, option("Exit 3 if more of a reader's clicks clearly cost this much AUC.", "X")
    ] = None,
    front_page: Annotated[
        bool, typer.Option("--front-page", help="Also set its front page against most read.")
    ] = False,
    min_front_page_gain: Annotated[
        float | None, option("Exit 3 if its hit rate leads most read's by less. As in 0.05.", "X")
    ] = None,
    checkpoint: CheckpointStep = None,
    max_heavy_loss: MaxHeavyLoss = None,
    plugin: Plugins = None,
    master: Master = None,
) -> None:
    """Say ship or hold, from AUC for cold and heavy users and any segment, and what gets shown."""
    options = dict(context.params)
    with showing_if_stopped(show := partial(_show, as_json=options.pop("as_json"))):
        show(api.evaluate(**options))


def audit(
    context: typer.Context,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DATASET PREDICTIONS...]",
            help="Leaderboard files, or tables of impression_id, news_id, score. "
            "Several are one model's successive checkpoints.",
        ),
    ] = None,
    scores: Annotated[
        list[str] | None,
        option(
            "Instead, one table of impression_id, user_id, score, clicked, history_length. "
            "It needs no dataset and no Java. Repeat for more checkpoints.",
            "TABLE",
        ),
    ] = None,
    by: Annotated[
        list[str] | None, option("A column, day or logged_out. Repeat for several.", "COLUMN")
    ] = None,
    baseline: Annotated[
        str | None,
        option("A run, or another recommender's scores for the same impressions.", "BASELINE"),
    ] = None,
    column: Columns = None,
    metric: Metric = "auc",
    position_effect: PositionEffect = None,
    split: Split = "test",
    out: Report = None,
    as_json: AsJson = False,
    cold_threshold: ColdThreshold = None,
    history_buckets: HistoryBuckets = None,
    max_unfairness: MaxUnfairness = None,
    min_cold_auc: MinColdAuc = None,
    max_auc_drop: MaxAucDrop = None,
    max_drop: MaxDrop = None,
    max_segment_drop: MaxSegmentDrop = None,
    max_concentration: MaxConcentration = None,
    master: Master = None,
) -> None:
    """Evaluate any recommender's predictions, with no torch and no training."""
    options = dict(context.params)
    dataset, *predictions = options.pop("inputs") or [None]
    with showing_if_stopped(show := partial(_show, as_json=options.pop("as_json"))):
        show(api.audit(dataset, predictions, **options))


def _show(result: "EvaluationResult", as_json: bool) -> None:
    from bigfair.evaluate.report.printing import print_evaluation

    if as_json:
        say(result.evaluation.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print_evaluation(result.evaluation)
    if result.report:
        (note if as_json else say)(f"The report is {result.report}")
