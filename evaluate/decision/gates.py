"""Limits that a scheduled job must keep. They judge the last run, at its selected checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

from bigfair.core.console import points
from bigfair.core.errors import GateError, InputError
from bigfair.evaluate.results import Evaluation, GateResult, RunResult
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS

_NO_BASELINE = "there is no baseline. Give an earlier run, or --baseline"


@dataclass(frozen=True)
class Gates:
    max_unfairness: float | None = None
    min_cold_auc: float | None = None
    max_auc_drop: float | None = None
    max_segment_drop: float | None = None
    max_concentration: float | None = None
    min_front_page_gain: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not -1 <= limit <= 1:
                raise InputError(
                    f"{_flag(name)} is {limit:g}. Gates take fractions, not points: "
                    "0.6 is an AUC of 60, and 0.003 is 0.3 points."
                )

    def check(self, evaluation: Evaluation) -> Iterator[GateResult]:
        for name, limit in vars(self).items():
            if limit is not None:
                yield from _CHECKS[name](_Gate(_flag(name), limit), evaluation)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class _Gate:
    flag: str
    limit: float

    def judged(self, value: float, finding: str) -> GateResult:
        passed = value >= self.limit if self.flag.startswith("--min") else value <= self.limit
        return self._result(value, passed, "passed" if passed else "failed", finding)

    def unjudged(self, cause: str) -> GateResult:
        return self._result(None, False, "cannot be judged", cause)

    def _result(self, value: float | None, passed: bool, word: str, finding: str) -> GateResult:
        return GateResult(
            gate=self.flag,
            limit=self.limit,
            value=value,
            passed=passed,
            finding=finding,
            sentence=f"{finding} ({self.flag} {self.limit:g} {word}).",
        )

    def of_drop(self, change: float, subject: str, baseline: str) -> GateResult:
        side = "lower" if change < 0 else "higher"
        allowed = f"the limit is {points(self.limit)} lower"
        if self.limit < 0:
            allowed = f"must be at least {points(-self.limit)} higher"
        finding = (
            f"{subject} is {points(abs(change))} points {side} than {baseline}'s, and {allowed}"
        )
        return self.judged(-change, finding)


def _unfairness(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    what, value = _selected_unfairness(run)
    if value is None:
        lack = "one checkpoint" if len(run.checkpoints) < 2 else "no cold users"
        yield gate.unjudged(f"with {lack}, {run.name} has no unfairness")
    else:
        limit = f"and the limit is {points(gate.limit)}"
        yield gate.judged(value, f"{run.name}'s {what} is {points(value)} points, {limit}")


def _selected_unfairness(run: RunResult) -> tuple[str, float | None]:
    """What cold users lose by the selected checkpoint, which need not be the best overall."""
    if run.held_out and run.held_out.unfairness is not None:
        return "held-out unfairness", run.held_out.unfairness
    if run.unfairness is None or run.best_cold_step is None:
        return "unfairness", None
    best, selected = (
        run.at(step).cold.auc or 0 for step in (run.best_cold_step, run.selected_step)
    )
    return "unfairness", best - selected


def _cold_auc(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if (auc := run.selected.cold.auc) is None:
        yield gate.unjudged(f"with no cold users, {run.name} has no cold AUC")
    else:
        limit = f"and must be at least {points(gate.limit)}"
        yield gate.judged(auc, f"{run.name}'s cold AUC is {points(auc)}, {limit}")


def _auc_drop(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    if not evaluation.comparisons:
        yield gate.unjudged(_NO_BASELINE)
        return
    comparison = evaluation.comparisons[-1]
    for bucket, change in comparison.buckets.items():
        if change.difference is None:
            yield gate.unjudged(f"with no {bucket} users, {comparison.run} has no {bucket} AUC")
        else:
            subject = f"{comparison.run}'s {bucket} AUC"
            yield gate.of_drop(change.difference, subject, comparison.baseline)


def _segment_drop(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    """Each segment is judged by its value that loses most."""
    run = evaluation.candidate
    if not evaluation.comparisons or not run.segments:
        yield gate.unjudged(_NO_BASELINE if run.segments else "there is no segment. Give --by")
        return
    for name, values in run.segments.items():
        changes = [
            (value.against_baseline.difference, value.value)
            for value in values
            if value.against_baseline and value.against_baseline.difference is not None
            if value.users + value.logged_out_impressions >= FEWEST_USERS
        ]
        if changes:
            change, worst = min(changes)
            subject = f"{run.name}'s AUC for {name} {worst}, its worst,"
            yield gate.of_drop(change, subject, evaluation.runs[0].name)
        else:
            yield gate.unjudged(f"no value of {name} has {FEWEST_USERS} users")


def _concentration(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if not run.variety:
        yield gate.unjudged(f"{run.name} lacks a news_id in some or all of its rows")
    else:
        share, places = run.variety.concentration, f"{run.name}'s top-{run.variety.top} places"
        finding = f"ten articles take {share:.1%} of {places}, and may take up to {gate.limit:.1%}"
        yield gate.judged(share, finding)


def _front_page_gain(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if not run.front_page or (gain := run.front_page.overall.gain) is None:
        yield gate.unjudged(f"no click was replayed for {run.name}'s front page")
    else:
        lead = f"{points(abs(gain))} points {'below' if gain < 0 else 'above'} most read's"
        limit = f"and must gain at least {points(gate.limit)}"
        yield gate.judged(gain, f"the hit rate of {run.name}'s front page is {lead}, {limit}")


_CHECKS = {
    "max_unfairness": _unfairness,
    "min_cold_auc": _cold_auc,
    "max_auc_drop": _auc_drop,
    "max_segment_drop": _segment_drop,
    "max_concentration": _concentration,
    "min_front_page_gain": _front_page_gain,
}


def enforce(results: list[GateResult]) -> None:
    if stopped := [result for result in results if not result.passed]:
        failed = any(result.value is not None for result in stopped)
        raise (GateError if failed else InputError)("\n".join(each.sentence for each in stopped))
