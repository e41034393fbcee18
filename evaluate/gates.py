"""Limits that a scheduled job must keep. They judge the last run, at its selected checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

from bigfair.core.errors import GateError, InputError
from bigfair.evaluate.results import Evaluation, GateResult


@dataclass(frozen=True)
class Gates:
    max_unfairness: float | None = None
    min_cold_auc: float | None = None
    max_auc_drop: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not -1 <= limit <= 1:
                raise InputError(
                    f"--{name.replace('_', '-')} is {limit:g}. Gates take fractions, not points: "
                    "0.6 is an AUC of 60, and 0.003 is 0.3 points."
                )

    def check(self, evaluation: Evaluation) -> Iterator[GateResult]:
        run = evaluation.runs[-1]
        if self.max_unfairness is not None:
            held_out = run.held_out.unfairness if run.held_out else None
            what, value = ("held-out unfairness", held_out)
            if held_out is None:
                what, value = "unfairness", run.unfairness
            lack = "one checkpoint" if len(run.checkpoints) < 2 else "no cold users"
            yield _result("--max-unfairness", self.max_unfairness, run.name, what, value, lack)
        if self.min_cold_auc is not None:
            auc = run.selected.cold.auc
            yield _result(
                "--min-cold-auc", self.min_cold_auc, run.name, "cold AUC", auc, "no cold users"
            )
        if self.max_auc_drop is not None:
            yield from _drops(evaluation, self.max_auc_drop)


def _drops(evaluation: Evaluation, limit: float) -> Iterator[GateResult]:
    run = evaluation.runs[-1].name
    if not evaluation.comparisons:
        yield _result(
            "--max-auc-drop", limit, run, "drop in AUC", None, "no baseline run before it"
        )
        return
    comparison = evaluation.comparisons[-1]
    for bucket, change in comparison.buckets.items():
        drop = None if change.difference is None else -change.difference
        what = f"drop in {bucket} AUC from {comparison.baseline}"
        yield _result("--max-auc-drop", limit, run, what, drop, f"no {bucket} users")


def _result(
    gate: str, limit: float, run: str, what: str, value: float | None, lack: str
) -> GateResult:
    if value is None:
        passed, why = False, f"cannot be judged: with {lack}, {run} has no {what}"
    else:
        passed = value >= limit if gate.startswith("--min") else value <= limit
        why = f"{'passed' if passed else 'failed'}: {run}'s {what} is {value:z.5f}"
    sentence = f"{gate} {limit:g} {why}."
    return GateResult(gate=gate, limit=limit, value=value, passed=passed, sentence=sentence)


def enforce(results: list[GateResult]) -> None:
    if stopped := [result for result in results if not result.passed]:
        failed = any(result.value is not None for result in stopped)
        raise (GateError if failed else InputError)("\n".join(each.sentence for each in stopped))
