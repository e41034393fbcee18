"""Gates compare figures, and not their intervals. This tells a clear result from a lucky one."""

from bigfair.evaluate.results import Difference, Evaluation, GateResult, Interval

BUCKET_DROP_GATES = ("--max-auc-drop", "--max-drop")
DROP_GATES = (*BUCKET_DROP_GATES, "--max-segment-drop")


def could_go_either_way(check: GateResult, evaluation: Evaluation) -> bool:
    interval = _interval_of(check, evaluation)
    return interval is not None and interval[0] < check.limit < interval[1]


def states_noise(check: GateResult, evaluation: Evaluation) -> bool:
    """Whether its sentence gives a gain or a loss that may be none."""
    interval = _interval_of(check, evaluation)
    is_of_a_change = check.gate in (*DROP_GATES, "--min-front-page-gain")
    return is_of_a_change and interval is not None and interval[0] < 0 < interval[1]


def changes_checked_by(gate: str, evaluation: Evaluation) -> dict[str, Difference]:
    """By bucket, for one of `BUCKET_DROP_GATES`."""
    metric = "auc" if gate == "--max-auc-drop" else evaluation.metric
    return evaluation.comparisons[-1].metrics[metric] if evaluation.comparisons else {}


def _interval_of(check: GateResult, evaluation: Evaluation) -> Interval | None:
    """That of the figure which was checked, among all that its gate looks at."""
    run, figures = evaluation.candidate, []
    if check.gate in BUCKET_DROP_GATES:
        figures = [each.negated() for each in changes_checked_by(check.gate, evaluation).values()]
    elif check.gate == "--max-segment-drop":
        changes = (value.against_baseline for values in run.segments.values() for value in values)
        figures = [change.negated() for change in changes if change]
    elif check.gate == "--min-cold-auc":
        return run.selected.cold.auc_interval
    elif check.gate == "--max-unfairness" and run.held_out:
        return run.held_out.interval
    elif check.gate == "--min-front-page-gain" and run.front_page:
        return run.front_page.overall.interval
    return next((each.interval for each in figures if each.difference == check.value), None)
