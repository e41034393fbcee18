"""The answer that comes first: ship or hold, and why."""

from collections.abc import Sequence

from bigfair.core.console import points
from bigfair.evaluate.decision.gates import Gates
from bigfair.evaluate.decision.verdicts import judge
from bigfair.evaluate.results import Evaluation, GateResult


def decided(evaluation: Evaluation, gates: Gates) -> Evaluation:
    """Only gates decide, since what is good enough is for the user to say."""
    verdicts = judge(evaluation.runs, evaluation.comparisons)
    results = list(gates.check(evaluation))
    stopped = [result for result in results if not result.passed]
    if stopped:
        decision, reason = "hold", _why_not(stopped)
    elif results:
        count = len({result.gate for result in results})
        passes = "its gate" if count == 1 else "both gates" if count == 2 else f"all {count} gates"
        decision, reason = "ship", f"it passes {passes}, and {_standing(evaluation)}"
    else:
        decision, reason = None, f"no gate was set, and {_standing(evaluation)}"
    return evaluation.model_copy(
        update={"gates": results, "decision": decision, "reason": reason, "verdicts": verdicts}
    )


def _why_not(stopped: Sequence[GateResult]) -> str:
    first = next((result for result in stopped if result.value is not None), stopped[0])
    reason = first.finding
    if first.value is None:
        reason = f"{first.gate} cannot be judged: {first.finding}"
    return reason if len(stopped) == 1 else f"{reason} (one of {len(stopped)} checks not passed)"


def _standing(evaluation: Evaluation) -> str:
    selected = evaluation.candidate.selected
    if not evaluation.comparisons:
        cold = (
            "" if selected.cold.auc is None else f" and {points(selected.cold.auc)} for cold users"
        )
        return f"its AUC is {points(selected.overall.auc)} overall{cold}"
    comparison = evaluation.comparisons[-1]
    changes = {
        "overall": comparison.overall.difference,
        "for cold users": comparison.cold.difference,
    }
    told = [
        f"{points(abs(change))} points {'lower' if change < 0 else 'higher'} {readers}"
        for readers, change in changes.items()
        if change is not None
    ]
    return f"against {comparison.baseline} its AUC is {' and '.join(told)}"


def what_cannot_be_told(evaluation: Evaluation) -> str:
    """One paragraph, on the run that is judged. Empty if all could be told."""
    verdicts = evaluation.verdicts_on(evaluation.candidate)
    questions = [verdict.question for verdict in verdicts if verdict.question]
    return f"This data cannot tell {'; nor '.join(questions)}." if questions else ""


def is_about_simulation(caveat: str) -> bool:
    """A dataset's manifest marks simulated logs only by this caveat."""
    return caveat.startswith("The data is simulated")
