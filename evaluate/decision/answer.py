"""The answer that comes first: ship or hold, why, what to beware of, and what to do next."""

from collections import defaultdict
from collections.abc import Sequence

from bigfair.core.console import points
from bigfair.evaluate.decision.advice import next_steps
from bigfair.evaluate.decision.concerns import concerns_of
from bigfair.evaluate.decision.verdicts import changes_of, judge
from bigfair.evaluate.gates import BUCKET_DROP_GATES, check_gates, states_noise
from bigfair.evaluate.options import Gates
from bigfair.evaluate.results import Evaluation, GateResult, JudgedDifference
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS


def decided(evaluation: Evaluation, gates: Gates) -> Evaluation:
    """Only gates decide, since what is good enough is for the user to say."""
    results = list(check_gates(gates, evaluation))
    judged = evaluation.model_copy(update={"gates": results, "verdicts": judge(evaluation)})
    # A clear loss to the baseline is the best reason to give, and a check not made the weakest.
    stopped = sorted(
        (result for result in results if not result.passed),
        key=lambda result: (
            result.value is None,
            result.could_go_either_way,
            result.gate not in BUCKET_DROP_GATES,
        ),
    )
    failed_gates = {result.gate for result in stopped if result.value is not None}
    if "--max-drop" in failed_gates:  # In AUC the two are one gate.
        failed_gates.add("--max-auc-drop")
    ungated = [concern for concern in concerns_of(judged) if concern.gate not in failed_gates]
    if stopped:
        judged.decision, judged.reason = "hold", _why_not(stopped, judged)
    elif results:
        count = len({result.gate for result in results})
        passes = "its gate" if count == 1 else "both gates" if count == 2 else f"all {count} gates"
        loses = any(change.outcome == "worse" for change in changes_of(judged).values())
        judged.decision = "ship"
        judged.reason = f"it passes {passes}, {'but' if loses else 'and'} {_standing(judged)}"
    else:
        judged.reason = f"no gate was set, and {_standing(judged)}"
    judged.warnings = [concern.sentence for concern in ungated]
    judged.next_steps = next_steps(judged, stopped, ungated)
    return judged


def _why_not(stopped: Sequence[GateResult], evaluation: Evaluation) -> str:
    first = stopped[0]
    reason = first.finding
    if first.value is None:
        reason = f"{first.gate} cannot be judged: {first.finding}"
    elif states_noise(first):
        reason += ", though that difference may be chance"
    elif first.could_go_either_way:
        reason += ", though that miss may be chance"
    return (
        reason
        if len(evaluation.gates) == 1
        else f"{reason} ({summary_of_checks(evaluation.gates)})"
    )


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


def _standing(evaluation: Evaluation) -> str:
    selected = evaluation.candidate.selected
    if not evaluation.comparisons:
        cold = f" and {points(selected.cold.auc)} for cold readers"
        cold = cold if selected.cold.readers >= FEWEST_USERS else ""
        return f"its AUC is {points(selected.overall.auc)} overall{cold}"
    changes = changes_of(evaluation)
    readers = {"overall": "overall", "cold": "for cold readers"}
    if changes["heavy"].outcome == "worse" != changes["overall"].outcome:
        readers["heavy"] = "for heavy ones"
    by_words = defaultdict(list)
    for bucket, whom in readers.items():
        if changes[bucket].difference is not None:
            by_words[_in_words(changes[bucket])].append(whom)
    text = " and ".join(
        f"{words} {(' or ' if words.startswith('not') else ' and ').join(whom)}"
        for words, whom in by_words.items()
    )
    return f"against {evaluation.runs[0].name} its {evaluation.metric_name} is {text}"


def _in_words(change: JudgedDifference) -> str:
    """Only a clear change gets a figure."""
    size = points(abs(change.difference or 0))
    return {
        "better": f"{size} points higher",
        "worse": f"{size} points lower",
        "none": "about the same",
        "unknown": "not clearly different",
    }[change.outcome]


def sentence_of(gate: GateResult) -> str:
    if gate.value is not None and gate.could_go_either_way:
        return f"{gate.sentence} With other readers it could go the other way."
    if gate.value is not None and states_noise(gate):
        return f"{gate.sentence} That difference may be chance."
    return gate.sentence


def what_cannot_be_told(evaluation: Evaluation) -> str:
    """One paragraph, on the run that is judged. Empty if all could be told."""
    verdicts = evaluation.verdicts_on(evaluation.candidate)
    questions = [verdict.question for verdict in verdicts if verdict.question]
    return f"This data cannot tell {'; nor '.join(questions)}." if questions else ""


def opening_of(evaluation: Evaluation) -> list[str]:
    """The answer, as a terminal or a notebook begins with it."""
    return [
        f"{evaluation.headline}: {evaluation.reason}.",
        *filter(is_about_simulation, evaluation.caveats),
        *(f"Warning: {warning}" for warning in evaluation.warnings),
        *(f"Next: {step}" for step in evaluation.next_steps),
    ]


def is_about_simulation(caveat: str) -> bool:
    """A dataset's manifest marks simulated logs only by this caveat."""
    return caveat.startswith("The data is simulated")
