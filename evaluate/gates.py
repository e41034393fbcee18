"""Limits that a scheduled job must keep. They judge the last run, at its selected checkpoint.

None passes on a figure that it lacks, or that rests on too few readers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bigfair.core.console import points
from bigfair.core.metrics import METRIC_NAMES
from bigfair.core.options import flag_of
from bigfair.evaluate.options import Gates
from bigfair.evaluate.results import (
    Difference,
    Evaluation,
    GateResult,
    Interval,
    RunEvaluation,
    SegmentValue,
)
from bigfair.evaluate.sources.segments import MOST_VALUES, UNKNOWN
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS
from bigfair.inputs.values import MIXED

BUCKET_DROP_GATES = ("--max-auc-drop", "--max-drop")
DROP_GATES = (*BUCKET_DROP_GATES, "--max-segment-drop")

_NOTHING_TO_RANK = "by the effect of position, {} wanted every article"
_NO_BASELINE = "there is no baseline. Give an earlier run, or --baseline"


def check_gates(gates: Gates, evaluation: Evaluation) -> Iterator[GateResult]:
    for name, limit in gates.limits.items():
        gate = _Gate(flag_of(name), limit)
        if evaluation.unclicked and name != "max_concentration":  # The others judge only the hits.
            yield gate.unjudged(str(evaluation.unclicked))
        else:
            yield from _CHECKS[name](gate, evaluation)


@dataclass(frozen=True)
class _Gate:
    flag: str
    limit: float

    def judged(self, value: float, finding: str, interval: Interval | None = None) -> GateResult:
        passed = value >= self.limit if self.flag.startswith("--min") else value <= self.limit
        result = self._result(value, passed, "passed" if passed else "failed", finding)
        return result.model_copy(update={"interval": interval})

    def unjudged(self, cause: str) -> GateResult:
        return self._result(None, False, "cannot be judged", cause)

    def if_enough(self, lack: str | None, result: GateResult) -> GateResult:
        """A figure of too few readers can fail a gate, but cannot pass it."""
        if lack is None or result.value is None:
            return result
        if result.passed:
            return self.unjudged(lack)
        finding = f"{result.finding}, on too few readers to be sure"
        return self.judged(result.value, finding, result.interval)

    def _result(self, value: float | None, passed: bool, word: str, finding: str) -> GateResult:
        return GateResult(
            gate=self.flag,
            limit=self.limit,
            value=value,
            passed=passed,
            finding=finding,
            sentence=f"{finding} ({self.flag} {self.limit:g} {word}).",
        )

    def of_drop(self, against: Difference, subject: str, baseline: str) -> GateResult:
        change = against.difference or 0.0
        side = "lower" if change < 0 else "higher"
        allowed = f"the limit is {points(self.limit)} lower"
        if self.limit < 0:
            allowed = f"must be at least {points(-self.limit)} higher"
        finding = (
            f"{subject} is {points(abs(change))} points {side} than {baseline}'s, and {allowed}"
        )
        return self.judged(-change, finding, against.negated().interval)


def _too_few(run: RunEvaluation, bucket: str) -> str | None:
    measured = run.selected.buckets[bucket]
    whom = "readers" if bucket == "overall" else f"{bucket} readers"
    if not measured.readers:
        return f"the data has no {whom}"
    if measured.readers < FEWEST_USERS:
        return f"it takes {FEWEST_USERS} {whom}, and the data has {measured.readers}"
    return _NOTHING_TO_RANK.format(whom) if measured.auc is None else None


def _unfairness(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    what, loss = _selected_unfairness(run)
    if (value := loss.difference) is None:
        cause = "one checkpoint" if len(run.checkpoints) < 2 else "no cold readers"
        yield gate.unjudged(f"with {cause}, {run.name} has no unfairness")
    else:
        limit = f"and the limit is {points(gate.limit)}"
        finding = f"{run.name}'s {what} is {points(value)} points, {limit}"
        yield gate.if_enough(_too_few(run, "cold"), gate.judged(value, finding, loss.interval))


def _selected_unfairness(run: RunEvaluation) -> tuple[str, Difference]:
    """What cold users lose by the selected checkpoint, which need not be the best overall."""
    if run.held_out and run.held_out.unfairness is not None:
        return "held-out unfairness", Difference(
            difference=run.held_out.unfairness, interval=run.held_out.interval
        )
    if run.unfairness is None or run.best_cold_step is None:
        return "unfairness", Difference()
    best, selected = (
        run.at(step).cold.auc or 0 for step in (run.best_cold_step, run.selected_step)
    )
    interval = run.unfairness_interval if run.selected_step == run.best_overall_step else None
    return "unfairness", Difference(difference=best - selected, interval=interval)


def _cold_auc(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    cold, lack = run.selected.cold, _too_few(run, "cold")
    if cold.auc is None:
        yield gate.unjudged(str(lack))
    else:
        limit = f"and must be at least {points(gate.limit)}"
        finding = f"{run.name}'s cold AUC is {points(cold.auc)}, {limit}"
        yield gate.if_enough(lack, gate.judged(cold.auc, finding, cold.auc_interval))


def _drop(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    if not evaluation.comparisons:
        yield gate.unjudged(_NO_BASELINE)
        return
    run, comparison = evaluation.candidate, evaluation.comparisons[-1]
    metric = _metric_of(gate.flag, evaluation)
    for bucket, change in comparison.metrics[metric].items():
        figure = f"{bucket} {METRIC_NAMES[metric]}"
        lack = _too_few(run, bucket)
        if lack and change.difference is None:
            yield gate.unjudged(lack)
        else:
            result = gate.of_drop(change, f"{run.name}'s {figure}", comparison.baseline)
            # A young site has few heavy readers, and must not be held for that night after night.
            yield result if bucket == "heavy" else gate.if_enough(lack, result)


def _segment_drop(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if not evaluation.comparisons or not run.segments:
        yield gate.unjudged(_NO_BASELINE if run.segments else "there is no segment. Give --by")
        return
    for name, values in run.segments.items():
        yield _worst_value(gate, evaluation, name, values)


def _worst_value(
    gate: _Gate, evaluation: Evaluation, name: str, values: Sequence[SegmentValue]
) -> GateResult:
    """Values with too few readers are judged together, so that none is left out silently."""
    changes = [
        (value, value.against_baseline)
        for value in values
        if value.against_baseline and value.against_baseline.difference is not None
    ]
    large = [(value, change) for value, change in changes if value.readers >= FEWEST_USERS]
    small = [(value, change) for value, change in changes if value.readers < FEWEST_USERS]
    for value in values:
        if value.auc is None and value.readers >= FEWEST_USERS:
            return gate.unjudged(_NOTHING_TO_RANK.format(f"readers with {name} {value.label}"))
    if all(value.value == UNKNOWN for value in values):
        return gate.unjudged(f"{name} is empty in every impression")
    impressions = sum(value.impressions for value in values)
    if any(value.value == MIXED and 2 * value.impressions > impressions for value in values):
        return gate.unjudged(f"{name} varies within most impressions, so it is no group of readers")
    if all(value.value in (UNKNOWN, MIXED) or value.pooled_values for value, _ in large):
        return gate.unjudged(f"no value of {name} has {FEWEST_USERS} readers")

    judged: list[tuple[Difference, str]] = [
        (change, f"{name} {value.label}") for value, change in large
    ]
    left_out = ""
    readers = sum(value.readers for value, _ in small)
    if readers >= FEWEST_USERS:
        weight = sum(value.impressions for value, _ in small)
        together = (
            sum((change.difference or 0) * value.impressions for value, change in small) / weight
        )
        judged.append((Difference(difference=together), f"the small values of {name} together"))
    elif readers:
        left_out = f" (its smallest values, with {readers} readers in all, are too few to judge)"
    change, worst = min(judged, key=lambda each: each[0].difference or 0)
    subject = (
        f"{evaluation.candidate.name}'s {evaluation.metric_name} for {worst}, its worst{left_out},"
    )
    result = gate.of_drop(change, subject, evaluation.runs[0].name)
    if result.passed and (hidden := sum(value.crowded_out for value in values)):
        return gate.unjudged(
            f"{name} has {hidden:,} frequent values past the limit of {MOST_VALUES}. Group its values"
        )
    return result


def _concentration(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if not run.variety:
        yield gate.unjudged(f"{run.name} lacks a news_id in some or all of its rows")
    else:
        share, places = run.variety.concentration, f"{run.name}'s top-{run.variety.top} places"
        finding = f"ten articles take {share:.1%} of {places}, and may take up to {gate.limit:.1%}"
        yield gate.if_enough(_too_few(run, "overall"), gate.judged(share, finding))


def _front_page_gain(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if not run.front_page or (gain := run.front_page.overall.gain) is None:
        yield gate.unjudged(f"no click was replayed for {run.name}'s front page")
    elif (clicks := run.front_page.overall.clicks) < FEWEST_USERS:
        yield gate.unjudged(f"it takes {FEWEST_USERS} replayed clicks, and the data has {clicks}")
    else:
        lead = f"{points(abs(gain))} points {'below' if gain < 0 else 'above'} most read's"
        limit = f"and must gain at least {points(gate.limit)}"
        yield gate.judged(
            gain,
            f"the hit rate of {run.name}'s front page is {lead}, {limit}",
            run.front_page.overall.interval,
        )


def _click_harm(gate: _Gate, evaluation: Evaluation) -> Iterator[GateResult]:
    run = evaluation.candidate
    if lack := _too_few(run, "heavy"):
        yield gate.unjudged(lack)
    elif not run.what_if:
        yield gate.unjudged(f"{run.name} has no what-if curve. `bigfair score` adds it")
    elif run.what_if.step != run.selected_step:
        yield gate.unjudged(
            f"{run.name}'s what-if curve is of step {run.what_if.step:,}, and not of the selected one"
        )
    elif (harm := run.what_if.harm) and (loss := harm.loss.difference):
        finding = (
            f"{run.name}'s AUC is {points(loss)} points lower with a reader's latest {harm.clicks} "
            f"clicks than with {harm.fewer_clicks}, and the limit is {points(gate.limit)} lower"
        )
        yield gate.judged(loss, finding, harm.loss.interval)
    else:
        yield gate.judged(0.0, f"more clicks never clearly lower {run.name}'s AUC")


# The check of each option of `RunGates`.
_CHECKS = {
    "max_unfairness": _unfairness,
    "min_cold_auc": _cold_auc,
    "max_auc_drop": _drop,
    "max_segment_drop": _segment_drop,
    "max_concentration": _concentration,
    "min_front_page_gain": _front_page_gain,
    "max_drop": _drop,
    "max_click_harm": _click_harm,
}


def changes_checked_by(gate: str, evaluation: Evaluation) -> dict[str, Difference]:
    """By bucket, for one of `BUCKET_DROP_GATES`."""
    metric = _metric_of(gate, evaluation)
    return evaluation.comparisons[-1].metrics[metric] if evaluation.comparisons else {}


def _metric_of(gate: str, evaluation: Evaluation) -> str:
    return "auc" if gate == "--max-auc-drop" else evaluation.metric


def states_noise(check: GateResult) -> bool:
    """Whether its sentence states a gain or a loss whose interval includes zero."""
    low, high = check.interval or (0, 0)
    return check.gate in (*DROP_GATES, "--min-front-page-gain") and low < 0 < high
