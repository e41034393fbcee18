"""The commands that measure."""

from typing import Annotated

import typer

from bigfair.core.errors import InputError
from bigfair.core.options import (
    AsJson,
    Columns,
    Master,
    MaxHeavyLoss,
    OtherDataset,
    Plugins,
    Split,
    option,
)

Report = Annotated[str | None, option("Also write a report there.", "REPORT_DIR")]
ColdThreshold = Annotated[
    int | None,
    typer.Option(
        min=0, max=10**9, help="A cold user's most clicks. By default the dataset's, or 5."
    ),
]
HistoryBuckets = Annotated[
    str | None, option("Each bucket's longest history. By default 0,5,10,20,50.", "N,N")
]
MaxUnfairness = Annotated[
    float | None, option("Exit 3 above this, held-out if possible. A fraction: 0.003.", "X")
]
MinColdAuc = Annotated[float | None, option("Exit 3 below this. A fraction: 0.6.", "X")]


def evaluate(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="The first is the baseline. Gates judge the last."),
    ],
    dataset: OtherDataset = None,
    split: Split = "test",
    out: Report = None,
    as_json: AsJson = False,
    cold_threshold: ColdThreshold = None,
    history_buckets: HistoryBuckets = None,
    max_unfairness: MaxUnfairness = None,
    min_cold_auc: MinColdAuc = None,
    max_auc_drop: Annotated[
        float | None, option("Exit 3 if a bucket is this far below the baseline's.", "X")
    ] = None,
    max_heavy_loss: MaxHeavyLoss = None,
    plugin: Plugins = None,
    master: Master = None,
) -> None:
    """Measure AUC, MRR and nDCG for cold and heavy users, and their unfairness."""
    from bigfair.evaluate.gates import Gates
    from bigfair.evaluate.printing import deliver
    from bigfair.evaluate.report.folder import folder_for_report
    from bigfair.evaluate.runs import total_runs

    gates = Gates(max_unfairness, min_cold_auc, max_auc_drop)
    report = None if out is None else folder_for_report(out, inputs=())
    totalled = total_runs(
        runs, dataset, split, cold_threshold, history_buckets, master, plugin or [], max_heavy_loss
    )
    deliver(totalled.evaluation(), gates, report, as_json)


def audit(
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
    column: Columns = None,
    split: Split = "test",
    out: Report = None,
    as_json: AsJson = False,
    cold_threshold: ColdThreshold = None,
    history_buckets: HistoryBuckets = None,
    max_unfairness: MaxUnfairness = None,
    min_cold_auc: MinColdAuc = None,
    master: Master = None,
) -> None:
    """Evaluate any recommender's predictions, with no torch and no training."""
    from bigfair.evaluate.gates import Gates
    from bigfair.evaluate.printing import deliver
    from bigfair.evaluate.report.folder import folder_for_report
    from bigfair.inputs.files import list_files

    gates = Gates(max_unfairness, min_cold_auc)
    tables = [*(scores or []), *(inputs or [])[1:]]
    read = (file.location for table in tables for file in list_files(table))
    report = None if out is None else folder_for_report(out, read)
    if scores and not inputs:
        from bigfair.evaluate.audit.score_tables import audit_scores

        evaluation = audit_scores(scores, column or [], cold_threshold, history_buckets)
    elif inputs and len(inputs) > 1 and not scores:
        from bigfair.evaluate.audit.job import audit_predictions

        dataset, *files = inputs
        evaluation = audit_predictions(
            dataset, files, split, column or [], cold_threshold, history_buckets, master
        )
    else:
        raise InputError("give either DATASET PREDICTIONS..., or --scores TABLE alone.")
    deliver(evaluation, gates, report, as_json)
