"""The commands that measure.

A gate that fails raises GateError, after the report is written. The error's `result` has the figures.
"""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from bigfair.core.console import note, say
from bigfair.core.errors import GateError, InputError
from bigfair.core.keywords import listed
from bigfair.core.options import command
from bigfair.evaluate.options import AuditOptions, EvaluateOptions, ExperimentOptions

if TYPE_CHECKING:
    from bigfair.evaluate.experiment.job import ExperimentResult
    from bigfair.evaluate.output import EvaluationResult


def _print_evaluation(result: "EvaluationResult", _: object) -> None:
    from bigfair.evaluate.output import print_evaluation

    print_evaluation(result.evaluation)
    if result.report:
        say(f"The report is {result.report}")


def _print_experiment(result: "ExperimentResult", _: object) -> None:
    from bigfair.evaluate.experiment.report import print_experiment

    print_experiment(result.experiment)
    if result.report:
        say(f"The report is {result.report}")


def _print_json(result: "EvaluationResult | ExperimentResult", _: object) -> None:
    say(json.dumps(result.to_dict(), indent=1))
    if result.report:
        note(f"The report is {result.report}")


@command(EvaluateOptions, _print_evaluation, _print_json)
def evaluate(options: EvaluateOptions) -> "EvaluationResult":
    """Say ship or hold, from AUC for cold and heavy users and any segment, and what gets shown.

    It judges the last of the runs, against the first or against --baseline.

    Example:
        api.evaluate([production, tonight], by="device", max_auc_drop=0.005).decision
    """
    from bigfair.evaluate.output import judged_result
    from bigfair.evaluate.runs import total_runs
    from bigfair.evaluate.sources.in_memory import table_files
    from bigfair.report.page import folder_for_report

    if not (runs := listed(options.runs)):
        raise InputError("give at least one run.")
    with table_files() as files:
        baseline = files.one_place(options.baseline, "baseline")
        report = None if options.out is None else folder_for_report(options.out, listed(baseline))
        totalled = total_runs(replace(options, runs=runs, baseline=baseline))
    return judged_result(totalled.evaluation(), options, report)


@command(AuditOptions, _print_evaluation, _print_json)
def audit(options: AuditOptions) -> "EvaluationResult":
    """Evaluate any recommender's predictions, with no torch and no training.

    Tables:
        Each is a path, or a pandas or Arrow table. A list of them is one model's checkpoints.

    Example:
        api.audit(scores=frame, by="device").to_dict()
    """
    from bigfair.evaluate.audit import audit_predictions, audit_scores
    from bigfair.evaluate.output import judged_result
    from bigfair.evaluate.sources.in_memory import table_files
    from bigfair.evaluate.sources.scoring import is_run
    from bigfair.report.page import folder_for_report
    from bigfair.store.run import Run

    with table_files() as files:
        flat = files.places(options.scores, "scores")
        beside = files.places(options.predictions, "predictions")
        baseline = files.one_place(options.baseline, "baseline")
        inputs = [*flat, *beside, *listed(baseline)]
        report = None if options.out is None else folder_for_report(options.out, inputs)
        if baseline and is_run(baseline):
            baseline = files.scores_of(Run.open(baseline), options.dataset, options.split)
        on_disk = replace(options, scores=flat, predictions=beside, baseline=baseline)
        if flat and options.dataset is None and not beside:
            evaluation = audit_scores(flat, on_disk)
        elif options.dataset is not None and beside and not flat:
            evaluation = audit_predictions(options.dataset, beside, on_disk)
        else:
            raise InputError("give either DATASET PREDICTIONS..., or --scores TABLE alone.")
        evaluation.data = files.unnamed(evaluation.data)
    return judged_result(evaluation, options, report)


@command(ExperimentOptions, _print_experiment, _print_json)
def experiment(options: ExperimentOptions) -> "ExperimentResult":
    """Say ship, hold or wait, from an A/B test's clicks for all, cold and heavy readers.

    Tables:
        `events` and `clicks` are paths, or pandas or Arrow tables.

    Example:
        api.experiment("logs/events", control="old", share={"new": 0.1}, by="device").decision
    """
    from bigfair.evaluate.experiment.events import files_of, open_log
    from bigfair.evaluate.experiment.job import ExperimentResult, analyze
    from bigfair.evaluate.experiment.report import folder_for_experiment, write_report
    from bigfair.evaluate.sources.in_memory import table_files

    with table_files() as files:
        events = files.one_place(options.events, "events")
        log = open_log(str(events), files.one_place(options.clicks, "clicks"), options)
        folder = None if options.out is None else folder_for_experiment(options.out, files_of(log))
        found = analyze(log, options)
        found.data = files.unnamed(found.data)

    result = ExperimentResult(found, str(write_report(found, folder)) if folder else None)
    if found.decision == "hold":
        raise GateError(" ".join([repr(result), *found.problems]), result)
    return result
