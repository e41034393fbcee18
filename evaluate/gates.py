"""Gates, and the decision that they lead to. They judge the last run, at its selected checkpoint.

Only gates decide, since what is good enough is for the user to say. None passes on a figure that it
lacks, or that rests on too few readers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bigfair.core.console import points
from bigfair.core.metrics import METRIC_NAMES
from bigfair.core.options import flag_of
from bigfair.evaluate import findings
from bigfair.evaluate.bootstrap import FEWEST_USERS, SMALLEST_GAP
from bigfair.evaluate.findings import NEAR_CHANCE, READERS, USUAL_DROP, Remedy, better_signals
from bigfair.evaluate.options import Gates
from bigfair.evaluate.plan import MOST_VALUES, UNKNOWN
from bigfair.evaluate.results import (
    CheckpointResult,
    Difference,
    Evaluation,
    GateResult,
    HitRate,
    RunEvaluation,
    SegmentValue,
)
from bigfair.inputs.rows import MIXED
from bigfair.report.findings import Finding
from bigfair.report.tables import Interval

BUCKET_DROP_GATES = ("--max-auc-drop", "--max-drop")
DROP_GATES = (*BUCKET_DROP_GATES, "--max-segment-drop")

_NOTHING_TO_RANK = "by the effect of position, {} wanted every article"
_NO_BASELINE = "there is no baseline", "name today's model with --baseline"
_MORE_READERS = "test on more days or readers"
_TRY_IT = "try it on a share of live readers first, since only an experiment shows what they gain."


def decided(evaluation: Evaluation, gates: Gates) -> Evaluation:
    checks = list(check_gates(gates, evaluation))
    # Whatever else is asked of it, a model that is clearly worse than its baseline must not ship.
    if checks and all(check.passed and check.gate not in BUCKET_DROP_GATES for check in checks):
        usual = _Gate(evaluation.drop_gate, USUAL_DROP, evaluation, is_default=True)
        losing = (name for name, c in evaluation.changes.items() if findings.is_clear_loss(c))
        checks += map(usual.drop_of, losing)
    verdicts = [*findings.findings_of(evaluation), *_thin_data(checks, evaluation)]
    failed = {check.gate for check in checks if not check.passed and check.value is not None}
    if "--max-drop" in failed:  # In AUC the two are one gate.
        failed.add("--max-auc-drop")
    for finding in verdicts:  # The reason tells what a gate has stopped.
        finding.is_warning &= finding.gate.partition(" ")[0] not in failed
    judged = evaluation.model_copy(update={"gates": checks, "verdicts": verdicts})
    warnings = [finding for finding in findings.gravest_first(judged) if finding.is_warning]
    judged.warnings = [warning.sentence for warning in warnings]

    # A clear loss to the baseline is the best reason to give, and a check not made the weakest.
    stopped = sorted(
        (check for check in checks if not check.passed),
        key=lambda c: (c.value is None, c.could_go_either_way, c.gate not in BUCKET_DROP_GATES),
    )
    if stopped:
        judged.decision, judged.reason = "hold", _why_not(stopped[0], checks)
        judged.next_steps = _after_a_hold(stopped, warnings, judged)
    elif checks:
        count = len({check.gate for check in checks})
        passes = {1: "its gate", 2: "both gates"}.get(count, f"all {count} gates")
        loses = any(change.outcome == "worse" for change in judged.changes.values())
        judged.decision = "ship"
        judged.reason = f"it passes {passes}, {'but' if loses else 'and'} {_standing(judged)}"
        judged.next_steps = _after_a_pass(warnings)
    else:
        baseline = "" if judged.baseline else "today's model as --baseline, and "
        judged.decision, judged.reason = None, f"no gate was set, and {_standing(judged)}"
        judged.next_steps = [each.remedy for each in warnings[:1] if each.remedy]
        judged.next_steps.append(
            f"To get ship or hold, run this again with {baseline}{judged.drop_gate} {USUAL_DROP:g}, "
            "which allows a loss of half a point."
        )
    return judged


def check_gates(gates: Gates, evaluation: Evaluation) -> Iterator[GateResult]:
    for name, limit in gates.limits.items():
        gate = _Gate(flag_of(name), limit, evaluation)
        if evaluation.unclicked and name != "max_concentration":  # The others judge only the hits.
            checks = gate.unjudged(str(evaluation.unclicked))
            checks.remedy = Remedy.UNCLICKED
        else:
            checks = getattr(gate, name)()
        yield from checks if isinstance(checks, list) else [checks]


def summary_of_checks(checks: Sequence[GateResult]) -> str:
    """As in "2 of 6 checks failed, and 1 could not be judged"."""
    unjudged = sum(check.value is None for check in checks)
    failed = sum(not check.passed for check in checks) - unjudged
    counts = {"failed": failed, "could not be judged": unjudged}
    (what, count), *more = [each for each in counts.items() if each[1]] or [("passed", len(checks))]
    share = f"{count} of {len(checks)} checks"
    if count == len(checks):
        share = {1: "its one check", 2: "both checks"}.get(count, f"all {count} checks")
    return f"{share} {what}" + "".join(f", and {count} {what}" for what, count in more)


def _why_not(first: GateResult, checks: Sequence[GateResult]) -> str:
    reason = first.finding
    if first.value is None:
        reason = f"{first.gate} cannot be judged: {reason}"
    elif first.could_go_either_way or _states_noise(first):
        reason += ", though that difference may be chance"
    return reason if len(checks) == 1 else f"{reason} ({summary_of_checks(checks)})"


def _standing(evaluation: Evaluation) -> str:
    """Only a clear change gets a figure."""
    selected = evaluation.candidate.selected
    if not (changes := evaluation.changes):
        cold = f" and {points(selected.cold.auc)} for cold readers"
        cold = cold if selected.cold.readers >= FEWEST_USERS else ""
        return f"its AUC is {points(selected.overall.auc)} overall{cold}"
    readers = {"overall": "overall", "cold": "for cold readers"}
    if changes["heavy"].outcome == "worse" != changes["overall"].outcome:
        readers["heavy"] = "for heavy ones"
    by_words = defaultdict(list)
    for bucket, whom in readers.items():
        if (change := changes[bucket].difference) is not None:
            clear = f"{points(abs(change))} points {'lower' if change < 0 else 'higher'}"
            unclear = {"none": "about the same", "unknown": "not clearly different"}
            by_words[unclear.get(changes[bucket].outcome, clear)].append(whom)
    text = " and ".join(
        f"{words} {(' or ' if words.startswith('not') else ' and ').join(whom)}"
        for words, whom in by_words.items()
    )
    return f"against {evaluation.runs[0].name} its {evaluation.metric_name} is {text}"


def _after_a_hold(
    stopped: Sequence[GateResult], warnings: Sequence[Finding], evaluation: Evaluation
) -> list[str]:
    """A step for each gate, by its gravest check. But a model at chance needs no finer advice."""
    by_gate = {check.gate: check for check in reversed(stopped)}
    steps = [each.remedy for each in warnings if each.topic == "overall chance"]
    first, *others = dict.fromkeys(steps or (by_gate[check.gate].remedy for check in stopped))
    keep = f"Keep {evaluation.baseline.name}." if evaluation.baseline else "Do not release it yet."
    return [f"{keep} {first}", *others]


def _after_a_pass(warnings: Sequence[Finding]) -> list[str]:
    if not warnings:
        return [_TRY_IT.capitalize()]
    gates = " ".join([each.gate for each in warnings if " " in each.gate][:2])
    hold = f"To hold such a model, add {gates}." if gates else ""
    return [f"{warnings[0].remedy} {hold}".strip(), f"If you accept it as it is, {_TRY_IT}"]


def _thin_data(checks: Sequence[GateResult], evaluation: Evaluation) -> Iterator[Finding]:
    """A gate compares figures, so it can pass on data that would hide a much larger loss."""
    possible = [
        (check.interval[1], check.bucket, check.gate)
        for check in checks
        if check.gate in BUCKET_DROP_GATES and check.passed and check.bucket and check.interval
        if check.interval[0] < 0 and check.interval[1] > max(check.limit, 0) + SMALLEST_GAP
    ]
    for loss, bucket, gate in sorted(possible)[-1:]:
        claim = "was tested on too few readers to rule out a loss"
        figures = f"it may be {points(loss)} points for {READERS[bucket]}"
        found = Finding.of("thin data", "unknown", claim, figures)
        found.run = evaluation.candidate.name
        yield found.warning(f"To be sure, {_MORE_READERS} before you ship it.", gate)


def _why_no_segment(name: str, values: Sequence[SegmentValue]) -> str | None:
    """Why a gate cannot judge these as groups of readers."""
    large = [value for value in values if value.readers >= FEWEST_USERS]
    half = sum(value.impressions for value in values) / 2
    for value in (value for value in large if value.auc is None):
        return _NOTHING_TO_RANK.format(f"readers with {name} {value.label}")
    if all(value.value == UNKNOWN for value in values):
        return f"{name} is empty in every impression"
    if any(value.value == MIXED and value.impressions > half for value in values):
        return f"{name} varies within most impressions, so it is no group of readers"
    if all(value.value in (UNKNOWN, MIXED) or value.pooled_values for value in large):
        return f"no value of {name} has {FEWEST_USERS} readers"
    return None


def _states_noise(check: GateResult) -> bool:
    """Whether it states a gain or a loss whose interval includes zero."""
    low, high = check.interval or (0, 0)
    return check.gate in (*DROP_GATES, "--min-front-page-gain") and low < 0 < high


@dataclass(frozen=True)
class _Gate:
    """It has a method for each option of `RunGates`, which makes that gate's check or checks."""

    flag: str
    limit: float
    evaluation: Evaluation
    is_default: bool = False

    @property
    def run(self) -> RunEvaluation:
        return self.evaluation.candidate

    def max_unfairness(self) -> GateResult:
        run, what = self.run, "held-out unfairness"
        if run.held_out and run.held_out.unfairness is not None:
            value, interval = run.held_out.unfairness, run.held_out.interval
        elif run.unfairness is not None and run.best_cold_step is not None:
            # What cold readers lose by the selected checkpoint, which need not be the best overall.
            value = (run.at(run.best_cold_step).cold.auc or 0) - (run.selected.cold.auc or 0)
            is_the_papers = run.selected_step == run.best_overall_step
            what, interval = "unfairness", run.unfairness_interval if is_the_papers else None
        elif len(run.checkpoints) < 2:
            cause = f"with one checkpoint, {run.name} has no unfairness"
            return self.unjudged(cause, "give it two checkpoints or more")
        else:
            return self._lacking("cold")
        finding = f"{run.name}'s {what} is {points(value)} points, and the limit is "
        remedy = self._for_cold_readers(lambda _: True)
        if run.files and (best := run.best_cold_step):
            remedy = f"Judge {run.files[best - 1]}, which is the best for cold readers."
        return self._judged(value, finding + points(self.limit), remedy, interval, "cold")

    def min_cold_auc(self) -> GateResult:
        run, cold = self.run, self.run.selected.cold
        if cold.auc is None:
            return self._lacking("cold")
        finding = f"{run.name}'s cold AUC is {points(cold.auc)}, and must be at least {points(self.limit)}"
        remedy = self._for_cold_readers(lambda other: (other.cold.auc or 0) >= self.limit)
        check = self._judged(cold.auc, finding, remedy, cold.auc_interval, "cold")
        # More readers would only measure a weak model more exactly.
        can_gain_much = cold.auc < NEAR_CHANCE or (run.settings and not run.settings.get("ranker"))
        if can_gain_much and check.value is not None and not check.passed:
            check.remedy = remedy
        return check

    def max_drop(self) -> GateResult | list[GateResult]:
        if not self.evaluation.baseline:
            return self.unjudged(*_NO_BASELINE)
        return [self.drop_of(bucket) for bucket in READERS]

    max_auc_drop = max_drop

    def drop_of(self, bucket: str) -> GateResult:
        metric = "auc" if self.flag == "--max-auc-drop" else self.evaluation.metric
        changes, baseline = self.evaluation.comparisons[-1].metrics[metric], self.evaluation.runs[0]
        if changes[bucket].difference is None:
            return self._lacking(bucket)

        def passes(other: CheckpointResult) -> bool:
            pairs = zip(baseline.selected.buckets.values(), other.buckets.values(), strict=True)
            losses = ((old.of(metric)[0] or 0) - (new.of(metric)[0] or 0) for old, new in pairs)
            return max(losses) <= self.limit

        only_cold = changes["heavy"].loss <= self.limit
        remedy = self._for_cold_readers(passes) if only_cold else Remedy.DROP.format(baseline.name)
        return self._drop(changes[bucket], f"{bucket} {METRIC_NAMES[metric]}", remedy, bucket)

    def max_segment_drop(self) -> GateResult | list[GateResult]:
        if not self.run.segments:
            return self.unjudged("there is no segment", "give --by a column")
        if not self.evaluation.baseline:
            return self.unjudged(*_NO_BASELINE)
        return [self._worst_value(name, values) for name, values in self.run.segments.items()]

    def _worst_value(self, name: str, values: Sequence[SegmentValue]) -> GateResult:
        """Values with too few readers are judged together, so that none is left out silently."""
        changes = [(v, c) for v in values if (c := v.against_baseline) and c.difference is not None]
        large = [(value, change) for value, change in changes if value.readers >= FEWEST_USERS]
        small = [(value, change) for value, change in changes if value.readers < FEWEST_USERS]
        if cause := _why_no_segment(name, values):
            return self.unjudged(cause, "give --by a column whose values each have enough readers")
        judged: list[tuple[Difference, str]] = [(c, f"{name} {v.label}") for v, c in large]
        readers, left_out = sum(value.readers for value, _ in small), ""
        if readers >= FEWEST_USERS:
            together = sum((change.difference or 0) * value.impressions for value, change in small)
            together /= sum(value.impressions for value, _ in small)
            judged.append((Difference(difference=together), f"the small values of {name} together"))
        elif readers:
            left_out = (
                f" (its smallest values, with {readers} readers in all, are too few to judge)"
            )
        change, worst = max(judged, key=lambda each: each[0].loss)
        subject = f"{self.evaluation.metric_name} for {worst}, its worst{left_out},"
        check = self._drop(change, subject, Remedy.GROUP.format(worst))
        if check.passed and (hidden := sum(value.crowded_out for value in values)):
            cause = f"{name} has {hidden:,} frequent values past the limit of {MOST_VALUES}"
            return self.unjudged(cause, "group its values")
        return check

    def max_concentration(self) -> GateResult:
        if not (variety := self.run.variety):
            cause = f"{self.run.name} lacks a news_id in some or all of its rows"
            return self.unjudged(cause, "give every row a news_id")
        share, places = variety.concentration, f"{self.run.name}'s top-{variety.top} places"
        finding = f"ten articles take {share:.1%} of {places}, and may take up to {self.limit:.1%}"
        return self._judged(share, finding, Remedy.CROWDING, None, "overall")

    def min_front_page_gain(self) -> GateResult:
        run = self.run
        hits = run.front_page.overall if run.front_page else HitRate(clicks=0, users=0)
        if hits.gain is None or hits.clicks < FEWEST_USERS:
            cause = f"it takes {FEWEST_USERS} replayed clicks, and the data has {hits.clicks}"
            return self.unjudged(cause)
        finding = (
            f"the hit rate of {run.name}'s front page is {points(abs(hits.gain))} points "
            f"{'below' if hits.gain < 0 else 'above'} most read's, "
            f"and must gain at least {points(self.limit)}"
        )
        remedy = Remedy.FRONT_PAGE.format(better_signals(run))
        return self._judged(hits.gain, finding, remedy, hits.interval)

    def max_click_harm(self) -> GateResult:
        run, what_if = self.run, self.run.what_if
        if self._lack("heavy"):
            return self._lacking("heavy")
        if not what_if or what_if.step != run.selected_step:
            remedy = "score the run with bigfair score, and judge its best checkpoint on validation"
            return self.unjudged(f"{run.name}'s selected checkpoint has no what-if curve", remedy)
        if not ((harm := what_if.harm) and (loss := harm.loss.difference)):
            finding = f"more clicks never clearly lower {run.name}'s AUC"
            return self._judged(0.0, finding, Remedy.CLICK_HARM)
        finding = (
            f"{run.name}'s AUC is {points(loss)} points lower with a reader's latest {harm.clicks} "
            f"clicks than with {harm.fewer_clicks}, and the limit is {points(self.limit)} lower"
        )
        return self._judged(loss, finding, Remedy.CLICK_HARM, harm.loss.interval)

    def unjudged(self, cause: str, remedy: str = _MORE_READERS) -> GateResult:
        check = GateResult(gate=self.flag, limit=self.limit, finding=cause)
        check.sentence = f"{cause} ({self.flag} {self.limit:g} cannot be judged)."
        check.remedy = f"So that {self.flag} can judge it, {remedy}."
        return check

    def _judged(
        self,
        value: float,
        finding: str,
        remedy: str,
        interval: Interval | None = None,
        bucket: str | None = None,
    ) -> GateResult:
        """A figure of too few of the `bucket`'s readers can fail a gate, but cannot pass it."""
        passed = value >= self.limit if self.flag.startswith("--min") else value <= self.limit
        # A young site has few heavy readers, and must not be held for that night after night.
        if bucket and bucket != "heavy" and self._lack(bucket):
            if passed:
                return self._lacking(bucket)
            finding += ", on too few readers to be sure"
        check = GateResult(
            gate=self.flag,
            limit=self.limit,
            value=value,
            interval=interval,
            bucket=bucket,
            passed=passed,
            finding=finding,
            sentence=f"{finding} ({self.flag} {self.limit:g} {'passed' if passed else 'failed'}).",
        )
        if check.could_go_either_way:
            check.sentence += " With other readers it could go the other way."
            remedy = remedy if self.is_default else f"Before you change the model, {_MORE_READERS}."
        elif _states_noise(check):
            check.sentence += " That difference may be chance."
        check.remedy = "" if passed else remedy
        return check

    def _drop(
        self, against: Difference, subject: str, remedy: str, bucket: str | None = None
    ) -> GateResult:
        loss, allowed = against.loss, f"the limit is {points(self.limit)} lower"
        if self.limit < 0:
            allowed = f"must be at least {points(-self.limit)} higher"
        elif self.is_default:
            allowed += f" unless {self.flag} sets another"
        finding = (
            f"{self.run.name}'s {subject} is {points(abs(loss))} points "
            f"{'lower' if loss > 0 else 'higher'} than {self.evaluation.runs[0].name}'s, and {allowed}"
        )
        return self._judged(loss, finding, remedy, against.negated().interval, bucket)

    def _lack(self, bucket: str) -> str | None:
        measured = self.run.selected.buckets[bucket]
        whom = "readers" if bucket == "overall" else f"{bucket} readers"
        if not measured.readers:
            return f"the data has no {whom}"
        if measured.readers < FEWEST_USERS:
            return f"it takes {FEWEST_USERS} {whom}, and the data has {measured.readers}"
        return _NOTHING_TO_RANK.format(whom) if measured.auc is None else None

    def _lacking(self, bucket: str) -> GateResult:
        remedy = _MORE_READERS
        if bucket == "cold" and self.run.selected.heavy.readers >= FEWEST_USERS:
            remedy += ", or raise --cold-threshold"
        return self.unjudged(str(self._lack(bucket)), remedy)

    def _for_cold_readers(self, would_pass: Callable[[CheckpointResult], bool]) -> str:
        """Their best checkpoint on validation, but only if it would pass and no option chose this one."""
        run, held_out = self.run, self.run.held_out
        step = held_out.best_cold_step if held_out and not run.selected_by_option else None
        if held_out and step and step != run.selected_step and would_pass(run.at(step)):
            least = (math.floor(1000 * max(held_out.heavy_loss or 0, 0)) + 1) / 1000
            return (
                f"Step {step:,} would pass, with a cold AUC of {points(run.at(step).cold.auc)}. "
                f"Choose it with --max-heavy-loss {least:g}."
            )
        return f"To serve cold readers better, {better_signals(run)}."
