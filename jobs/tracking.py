"""Copying a result to MLflow."""

import json
import re
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from bigfair.core.errors import InputError

if TYPE_CHECKING:
    from bigfair.evaluate.report import EvaluationResult
    from bigfair.train.result import RunResult


def log_to_mlflow(*results: "RunResult | EvaluationResult") -> str:
    """Log what `train`, `evaluate` or `audit` returned, to the active MLflow run or to a new one.

    Returns that run's id. MLflow's own settings, such as MLFLOW_TRACKING_URI, say where it lies.

    Example:
        api.log_to_mlflow(run, api.evaluate(run, out="out/report"))
    """
    from bigfair.evaluate.report import EvaluationResult
    from bigfair.train.result import RunResult

    if not all(isinstance(each, RunResult | EvaluationResult) for each in results):
        raise InputError("log_to_mlflow takes what train, score, evaluate or audit returned.")
    try:
        import mlflow
    except ImportError as error:
        raise InputError("MLflow is not installed here. Install it: pip install mlflow") from error

    with nullcontext(mlflow.active_run()) if mlflow.active_run() else mlflow.start_run() as active:
        for result in results:
            if isinstance(result, RunResult):
                _log_run(mlflow, result)
            else:
                _log_evaluation(mlflow, result)
        return str(active.info.run_id)


def _log_run(mlflow: Any, run: "RunResult") -> None:
    from bigfair.store.run import METRICS_FILE

    mlflow.log_params(run.record.settings)
    mlflow.set_tag("bigfair.run", run.location.uri)
    for line in (run.location / METRICS_FILE).read().splitlines():
        step = (entry := json.loads(line)).pop("step")
        figures = {f"train/{name}": value for name, value in entry.items() if value is not None}
        mlflow.log_metrics(figures, step=step)


def _log_evaluation(mlflow: Any, result: "EvaluationResult") -> None:
    """The AUCs are of the run that is judged, at its selected checkpoint."""
    from bigfair.store.location import Location

    judged, split = result.evaluation.candidate, result.evaluation.split or "audit"
    aucs = {name: bucket.auc for name, bucket in judged.selected.buckets.items()}
    for segment, values in judged.segments.items():
        for each in values:
            names = (re.sub(r"[^\w-]", "_", name)[:80] for name in (segment, each.value))
            aucs["/".join(names)] = each.auc
    mlflow.log_metrics(
        {f"{split}/{name}_auc": auc for name, auc in aucs.items() if auc is not None}
    )
    mlflow.set_tag("bigfair.decision", result.decision or "none")
    mlflow.log_dict(result.to_dict(), "metrics.json")
    if result.report:
        mlflow.log_text(Location.of(result.report).read().decode(), "report.html")
