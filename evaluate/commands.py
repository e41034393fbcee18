"""The commands that measure. This module must import quickly.

A gate that fails raises GateError, after the report is written. The error's `result` has the figures.
"""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bigfair.core.console import note, say
from bigfair.core.errors import GateError, InputError
from bigfair.core.options import PathOrUri, command, listed
from bigfair.core.uris import split_secret
from bigfair.evaluate.options import AuditOptions, EvaluateOptions, ExperimentOptions, Gates

if TYPE_CHECKING:
    from bigfair.evaluate.experiment.decision import Experiment
    from bigfair.evaluate.report import EvaluationResult
    from bigfair.evaluate.results import Evaluation
    from bigfair.report.findings import Result
    from bigfair.store.location import Location


def _print(result: "Result[Any]", _: object) -> None:
    result.answer.print()
    page = result.report
    say(f"The report is {page}" if page else "Add --out DIR for the whole report.")


def _print_json(result: "Result[Any]", _: object) -> None:
    say(json.dumps(result.to_dict(), indent=1))
    if result.report:
        note(f"The report is {result.report}")


@command(EvaluateOptions, _print, _print_json)
def evaluate(options: EvaluateOptions) -> "EvaluationResult":
    """Say ship or hold, from AUC for cold and heavy users and any segment, and what gets shown.

    It judges the last of the runs, against the first or against --baseline.

    Example:
        api.evaluate([production, tonight], by="device", max_auc_drop=0.005).decision
    """
    from bigfair.evaluate.runs import total_runs

    if not (runs := listed(options.runs)):
        raise InputError("give at least one run.")
    with _TableFiles() as files:
        baseline = files.one_place(options.baseline, "baseline")
        folder = _folder_for(options.out, listed(baseline))
        evaluation = total_runs(replace(options, runs=runs, baseline=baseline)).evaluation
    return _judged(evaluation, options, folder)


@command(AuditOptions, _print, _print_json)
def audit(options: AuditOptions) -> "EvaluationResult":
    """Evaluate any recommender's predictions, with no torch and no training.

    Tables:
        Each is a path, or a pandas or Arrow table. A list of them is one model's checkpoints.

    Example:
        api.audit(scores=frame, by="device").to_dict()
    """
    from bigfair.evaluate.runs import audit_predictions, is_run, predicted_by
    from bigfair.evaluate.score_table import audit_scores

    with _TableFiles() as files:
        flat = files.places(options.scores, "scores")
        beside = files.places(options.predictions, "predictions")
        baseline = files.one_place(options.baseline, "baseline")
        folder = _folder_for(options.out, [*flat, *beside, *listed(baseline)])
        if baseline and is_run(baseline):
            baseline = predicted_by(baseline, files.folder, options.dataset, options.split)
        on_disk = replace(options, scores=flat, predictions=beside, baseline=baseline)
        if flat and options.dataset is None and not beside:
            evaluation = audit_scores(flat, on_disk)
        elif options.dataset is not None and beside and not flat:
            evaluation = audit_predictions(options.dataset, beside, on_disk)
        else:
            raise InputError("give either DATASET PREDICTIONS..., or --scores TABLE alone.")
        evaluation.data = files.unnamed(evaluation.data)
    return _judged(evaluation, options, folder)


@command(ExperimentOptions, _print, _print_json)
def experiment(options: ExperimentOptions) -> "Result[Experiment]":
    """Say ship, hold or wait, from an A/B test's clicks for all, cold and heavy readers.

    Tables:
        `events` and `clicks` are paths, or pandas or Arrow tables.

    Example:
        api.experiment("logs/events", control="old", share={"new": 0.1}, by="device").decision
    """
    from bigfair.evaluate.experiment.job import analyze
    from bigfair.evaluate.experiment.log import files_of, open_log
    from bigfair.evaluate.experiment.report import FILES, result_of
    from bigfair.report.page import folder_for_report

    with _TableFiles() as files:
        events = files.one_place(options.events, "events")
        log = open_log(str(events), files.one_place(options.clicks, "clicks"), options)
        inputs = [file.location for file in files_of(log)]
        folder = None if options.out is None else folder_for_report(options.out, FILES, inputs)
        found = analyze(log, options)
        found.data = files.unnamed(found.data)
    result = result_of(found, folder)
    if found.decision == "hold":
        raise GateError(
            " ".join([f"{result.answer.headline}: {found.reason}.", *found.problems]), result
        )
    return result


def _folder_for(out: PathOrUri | None, tables: list[str]) -> "Location | None":
    from bigfair.evaluate.report import FILES
    from bigfair.inputs.files import list_files
    from bigfair.report.page import folder_for_report

    inputs = (file.location for each in tables for file in list_files(each))
    return None if out is None else folder_for_report(out, FILES, list(inputs))


def _judged(
    evaluation: "Evaluation", gates: Gates, folder: "Location | None"
) -> "EvaluationResult":
    from bigfair.evaluate.gates import decided
    from bigfair.evaluate.report import result_of

    result = result_of(decided(evaluation, gates), folder)
    if stopped := [check for check in result.evaluation.gates if not check.passed]:
        kind = GateError if any(check.value is not None for check in stopped) else InputError
        raise kind("\n".join(check.sentence for check in stopped), result)
    return result


class _TableFiles:
    """Tables that a caller holds in memory go through a file, and so through the one reader."""

    def __enter__(self) -> "_TableFiles":
        self.folder = tempfile.mkdtemp(prefix="bigfair-")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        shutil.rmtree(self.folder)
        if isinstance(error, InputError):
            error.args = (self.unnamed(str(error)),)

    def places(self, tables: Any, name: str) -> list[str]:
        """Of one table or several, each a path or a pandas or Arrow table."""
        if not isinstance(tables, list | tuple):
            return [] if tables is None else [self._place(tables, name)]
        return [self._place(each, f"{name}-{number}") for number, each in enumerate(tables, 1)]

    def one_place(self, table: Any, name: str) -> str | None:
        if len(found := self.places(table, name)) > 1:
            raise InputError(f"give one {name} table. For several files, give a folder or a glob.")
        return found[0] if found else None

    def _place(self, table: Any, name: str) -> str:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from bigfair.store.location import Location

        if isinstance(table, str | os.PathLike):
            place = str(os.fspath(table))
            return Location.of(place).uri if split_secret(place)[1] else place  # Reports name it.
        try:
            pq.write_table(pa.table(table), file := os.path.join(self.folder, name))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(
                f"{name} cannot be read as a table ({error!s:.200}).\n"
                "Give a path, or a pandas or Arrow table in which each column has one type."
            ) from error
        return file

    def unnamed(self, text: str) -> str:
        """The text without the temporary folder, which means nothing to the caller."""
        return text.replace(self.folder + os.sep, "")
