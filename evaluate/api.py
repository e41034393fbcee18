"""The functions behind the commands that measure.

A gate that fails raises GateError, after the report is written. The error's `result` has the figures.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bigfair.core.errors import InputError
from bigfair.core.keywords import (
    Columns,
    OneOrMany,
    PathOrUri,
    column_pairs,
    listed,
    paths,
    require_within,
)

if TYPE_CHECKING:
    from bigfair.evaluate.delivery import EvaluationResult
    from bigfair.evaluate.sources.question import Question


def evaluate(
    runs: OneOrMany,
    *more_runs: PathOrUri,
    dataset: PathOrUri | None = None,
    split: str = "test",
    by: OneOrMany = None,
    baseline: Any = None,
    column: Columns = None,
    metric: str = "auc",
    position_effect: str | Sequence[float] | None = None,
    out: PathOrUri | None = None,
    cold_threshold: int | None = None,
    history_buckets: str | Sequence[int] | None = None,
    max_unfairness: float | None = None,
    min_cold_auc: float | None = None,
    max_auc_drop: float | None = None,
    max_drop: float | None = None,
    max_segment_drop: float | None = None,
    max_concentration: float | None = None,
    max_click_harm: float | None = None,
    front_page: bool = False,
    min_front_page_gain: float | None = None,
    checkpoint: int | None = None,
    max_heavy_loss: float | None = None,
    plugin: OneOrMany = None,
    master: str | None = None,
) -> "EvaluationResult":
    """Judge the last of the runs, against the first or against `baseline`.

    Example:
        api.evaluate([production, tonight], by="device", max_auc_drop=0.005).decision
    """
    from bigfair.evaluate.decision.gates import Gates
    from bigfair.evaluate.delivery import deliver
    from bigfair.evaluate.report.folder import folder_for_report
    from bigfair.evaluate.runs import total_runs
    from bigfair.evaluate.sources.in_memory import table_files
    from bigfair.store.selection import Selection

    if not (places := listed(runs) + listed(more_runs)):
        raise InputError("give at least one run.")
    gates = Gates(
        max_unfairness,
        min_cold_auc,
        max_auc_drop,
        max_segment_drop,
        max_concentration,
        min_front_page_gain,
        max_drop,
        max_click_harm,
    )
    front_page = front_page or min_front_page_gain is not None
    selection = Selection(checkpoint, max_heavy_loss, cold_threshold)
    with table_files() as files:
        baselines = files.places(baseline, "baseline")
        question = _question(
            split,
            cold_threshold,
            history_buckets,
            by,
            baselines,
            column,
            master,
            metric,
            position_effect,
        )
        report = None if out is None else folder_for_report(out, baselines)
        totalled = total_runs(places, dataset, question, selection, paths(plugin), front_page)
    return deliver(totalled.evaluation(), gates, report)


def audit(
    dataset: PathOrUri | None = None,
    predictions: Any = None,
    *,
    scores: Any = None,
    by: OneOrMany = None,
    baseline: Any = None,
    column: Columns = None,
    split: str = "test",
    metric: str = "auc",
    position_effect: str | Sequence[float] | None = None,
    out: PathOrUri | None = None,
    cold_threshold: int | None = None,
    history_buckets: str | Sequence[int] | None = None,
    max_unfairness: float | None = None,
    min_cold_auc: float | None = None,
    max_auc_drop: float | None = None,
    max_drop: float | None = None,
    max_segment_drop: float | None = None,
    max_concentration: float | None = None,
    master: str | None = None,
) -> "EvaluationResult":
    """Judge any recommender: by its `predictions` for a dataset, or by one flat table of `scores`.

    Each table is a path, or a pandas or Arrow table. A list of them is one model's checkpoints.

    Example:
        api.audit(scores=frame, by="device").to_dict()
    """
    from bigfair.evaluate.audit import audit_predictions, audit_scores
    from bigfair.evaluate.decision.gates import Gates
    from bigfair.evaluate.delivery import deliver
    from bigfair.evaluate.report.folder import folder_for_report
    from bigfair.evaluate.sources.in_memory import table_files
    from bigfair.evaluate.sources.scoring import is_run
    from bigfair.store.run import Run

    gates = Gates(
        max_unfairness,
        min_cold_auc,
        max_auc_drop,
        max_segment_drop,
        max_concentration,
        max_drop=max_drop,
    )
    with table_files() as files:
        flat, beside = files.places(scores, "scores"), files.places(predictions, "predictions")
        baselines = files.places(baseline, "baseline")
        question = _question(
            split,
            cold_threshold,
            history_buckets,
            by,
            baselines,
            column,
            master,
            metric,
            position_effect,
        )
        report = None if out is None else folder_for_report(out, [*flat, *beside, *baselines])
        if question.baseline and is_run(question.baseline):
            scored = files.scores_of(Run.open(question.baseline), dataset, split)
            question = replace(question, baseline=scored)
        if flat and dataset is None and not beside:
            evaluation = audit_scores(flat, question)
        elif dataset is not None and beside and not flat:
            evaluation = audit_predictions(dataset, beside, question)
        else:
            raise InputError("give either DATASET PREDICTIONS..., or --scores TABLE alone.")
        evaluation.data = files.unnamed(evaluation.data)
    return deliver(evaluation, gates, report)


def _question(
    split: str,
    cold_threshold: int | None,
    history_buckets: str | Sequence[int] | None,
    by: OneOrMany,
    baselines: list[str],
    column: Columns,
    master: str | None,
    metric: str,
    position_effect: str | Sequence[float] | None,
) -> "Question":
    from bigfair.core.metrics import metric_named
    from bigfair.core.position import PositionEffect
    from bigfair.evaluate.sources.question import Question

    require_within("cold_threshold", cold_threshold, 0, 10**9)
    if len(baselines) > 1:
        raise InputError("give one baseline.")
    if not (history_buckets is None or isinstance(history_buckets, str)):
        history_buckets = ",".join(map(str, history_buckets))
    if not (position_effect is None or isinstance(position_effect, str)):
        position_effect = ",".join(map(str, position_effect))
    return Question(
        split=split,
        cold_threshold=cold_threshold,
        history_buckets=history_buckets,
        by=listed(by),
        baseline=baselines[0] if baselines else None,
        columns=column_pairs(column),
        master=master,
        metric=metric_named(metric),
        position_effect=None if position_effect is None else PositionEffect.parse(position_effect),
    )
