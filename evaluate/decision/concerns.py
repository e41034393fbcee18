"""Bad news that a reader of the decision must hear, whether or not a gate looks for it."""

from collections.abc import Iterator
from dataclasses import dataclass

from bigfair.core.console import points
from bigfair.evaluate.decision.verdicts import READERS, changes_of
from bigfair.evaluate.gates import BUCKET_DROP_GATES, changes_checked_by
from bigfair.evaluate.results import BucketResult, Evaluation, RunEvaluation, SegmentValue
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS, SMALLEST_GAP, outcome_of

CHANCE = 0.5
USUAL_DROP, USUAL_SEGMENT_DROP = 0.005, 0.01  # the limits that are suggested, and warned of

_NEAR_CHANCE = 0.55
_FAR_BEHIND = 0.1


@dataclass(frozen=True)
class Concern:
    topic: str
    sentence: str
    gate: str | None = None  # the flag that looks for it
    limit: float | None = None  # one that would have held this run


@dataclass(frozen=True)
class SegmentGroup:
    """The readers who have one value of a segment."""

    segment: str
    value: SegmentValue

    def __str__(self) -> str:
        return f"{self.segment} {self.value.value}"

    @property
    def change(self) -> float:
        against = self.value.against_baseline
        return (against.difference or 0) if against else 0


def concerns_of(evaluation: Evaluation) -> list[Concern]:
    """The gravest come first."""
    checks = (_drop, _ranking, _segment_drop, _crowding, _click_harm, _front_page, _thin_data)
    return [concern for check in checks for concern in check(evaluation)]


def drop_gate_of(evaluation: Evaluation) -> str:
    return "--max-auc-drop" if evaluation.metric == "auc" else "--max-drop"


def groups_of(run: RunEvaluation) -> list[SegmentGroup]:
    """Those that are large enough to judge, with the lowest AUC first."""
    groups = [
        SegmentGroup(name, value)
        for name, values in run.segments.items()
        for value in values
        if value.auc is not None and value.readers >= FEWEST_USERS and not value.pooled_values
    ]
    return sorted(groups, key=lambda group: group.value.auc or 0)


def losing_groups(run: RunEvaluation) -> list[SegmentGroup]:
    """Those that are clearly below the baseline, with the largest loss first."""
    losing = [
        group
        for group in groups_of(run)
        if group.value.against_baseline and group.value.against_baseline.outcome == "worse"
    ]
    return sorted(losing, key=lambda group: group.change)


def is_at_chance(readers: BucketResult | SegmentValue, is_behind: bool = False) -> bool:
    """A wide interval includes chance too, so it must also be narrow, or the readers behind."""
    if readers.auc_interval is None or readers.readers < FEWEST_USERS:
        return False
    low, high = readers.auc_interval
    return low <= CHANCE and (is_behind or high < _NEAR_CHANCE)


def _is_far_behind(auc: float, gap: float) -> bool:
    """By ten points, or by half of the others' lead over chance."""
    return gap >= max(SMALLEST_GAP, min(_FAR_BEHIND, auc - CHANCE))


def _drop(evaluation: Evaluation) -> Iterator[Concern]:
    for bucket, change in changes_of(evaluation).items():
        if change.outcome == "worse" and (loss := -(change.difference or 0)) > USUAL_DROP:
            sentence = (
                f"It is clearly worse than {evaluation.runs[0].name}, "
                f"by {points(loss)} points for {READERS[bucket]}."
            )
            yield Concern("drop", sentence, drop_gate_of(evaluation), USUAL_DROP)
            return


def _ranking(evaluation: Evaluation) -> Iterator[Concern]:
    """Whom it serves no better than chance, or far worse than the others."""
    run = evaluation.candidate
    overall, heavy, cold = run.selected.buckets.values()
    if evaluation.unclicked:
        yield Concern("cold", f"{evaluation.unclicked}.")
    if is_at_chance(overall):
        yield Concern("chance", f"It ranks no better than chance: AUC {points(overall.auc)}.")
        return
    is_behind = outcome_of(run.gap.negated(), min(cold.users, heavy.users), SMALLEST_GAP) == "worse"
    if is_at_chance(cold, is_behind):
        sentence = f"For cold readers it is no better than chance: AUC {points(cold.auc)}."
        yield Concern("cold", sentence, "--min-cold-auc", _NEAR_CHANCE)
    elif is_behind and _is_far_behind(cold.auc or 0, run.gap.difference or 0):
        sentence = (
            f"Cold readers are far behind heavy ones, by {points(run.gap.difference)} points."
        )
        yield Concern("cold", sentence, "--min-cold-auc")
    if sentences := list(filter(None, map(_badly_served, groups_of(run)))):
        yield Concern("segment", sentences[0] + _and_others(len(sentences) - 1))


def _badly_served(group: SegmentGroup) -> str | None:
    value = group.value
    is_behind, gap = value.against_rest.outcome == "worse", -(value.against_rest.difference or 0)
    if is_at_chance(value, is_behind):
        return f"For {group} it is no better than chance: AUC {points(value.auc)}"
    if is_behind and _is_far_behind(value.auc or 0, gap):
        return f"Readers with {group} are far behind the rest, by {points(gap)} points"
    return None


def _and_others(count: int) -> str:
    return f" (and {count:,} more {'group' if count == 1 else 'groups'})." if count else "."


def _segment_drop(evaluation: Evaluation) -> Iterator[Concern]:
    """A group is named only if it loses clearly more than all readers do."""
    overall = changes_of(evaluation).get("overall")
    shared = min(overall.difference or 0, 0) if overall else 0
    losing = [
        group
        for group in losing_groups(evaluation.candidate)
        if group.change < -USUAL_SEGMENT_DROP and group.change < 1.5 * shared
    ]
    if losing:
        sentence = (
            f"For {losing[0]} it is {points(-losing[0].change)} points below "
            f"{evaluation.runs[0].name}{_and_others(len(losing) - 1)}"
        )
        yield Concern("segment", sentence, "--max-segment-drop", USUAL_SEGMENT_DROP)


def _crowding(evaluation: Evaluation) -> Iterator[Concern]:
    run, baseline = evaluation.candidate, evaluation.runs[0]
    if not (run.variety and baseline.variety):
        return
    for bucket in ("overall", "cold"):
        spread, earlier = run.variety.buckets[bucket], baseline.variety.buckets[bucket]
        if not (spread and earlier) or run.selected.buckets[bucket].readers < FEWEST_USERS:
            continue
        now, before = spread.concentration, earlier.concentration
        if now >= 2 * before:
            whose = "" if bucket == "overall" else " for cold readers"
            sentence = (
                f"Crowding has {'doubled' if now < 2.2 * before else 'more than doubled'}{whose}: "
                f"ten articles take {now:.0%} of the top places, up from {before:.0%}."
            )
            # The gate looks only at all readers together.
            halfway = float(f"{(before + now) / 2:.2g}") if bucket == "overall" else None
            yield Concern("crowding", sentence, "--max-concentration", halfway)
            return


def _click_harm(evaluation: Evaluation) -> Iterator[Concern]:
    if (what_if := evaluation.candidate.what_if) and (harm := what_if.harm):
        sentence = (
            f"A click does harm: it ranks {points(harm.loss.difference)} points worse knowing "
            f"{harm.clicks} of a reader's clicks than knowing {harm.fewer_clicks or 'none'}."
        )
        yield Concern("click", sentence, "--max-click-harm", 0)


def _front_page(evaluation: Evaluation) -> Iterator[Concern]:
    verdicts = evaluation.verdicts_on(evaluation.candidate)
    if any(v.topic == "overall front page" and v.outcome == "worse" for v in verdicts):
        sentence = "Its front page is worse than a list of the most read stories."
        yield Concern("front page", sentence, "--min-front-page-gain", 0)


def _thin_data(evaluation: Evaluation) -> Iterator[Concern]:
    """The gate compares figures, so it can pass on data that would hide a much larger loss."""
    possible = [
        (-change.interval[0], bucket, check.gate)
        for check in evaluation.gates
        if check.gate in BUCKET_DROP_GATES and check.passed
        for bucket, change in changes_checked_by(check.gate, evaluation).items()
        if change.interval and change.difference == -(check.value or 0)
        if -change.interval[0] > max(check.limit, 0) + SMALLEST_GAP and change.interval[1] > 0
    ]
    if possible:
        loss, bucket, gate = max(possible)
        sentence = (
            f"The data is too thin to rule out a loss of {points(loss)} points "
            f"for {READERS[bucket]}."
        )
        yield Concern("thin data", sentence, gate)
