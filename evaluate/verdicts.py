"""What the figures mean, each in one plain sentence."""

from bigfair.core.console import points
from bigfair.evaluate.results import Comparison, Difference, RunResult, Verdict
from bigfair.evaluate.totals import Interval

# An interval around zero means "no effect" only if it is narrow enough to rule these out.
SMALLEST_GAP = 0.01
SMALLEST_CHANGE = 0.0035  # the unfairness that the paper reports

FEWEST_USERS = 30  # Resampling fewer says little about the spread, however narrow it comes out.
_SPREAD_OF_ONE_AUC = 0.29  # that of a click at a uniformly random rank

ONE_SEED = (
    "One run on each side compares two trained models, never two methods: "
    "another seed alone can move AUC by as much as the paper's effect."
)


def judge(runs: list[RunResult], comparisons: list[Comparison]) -> list[Verdict]:
    verdicts = [verdict for run in runs for verdict in (_gap(run), _unfairness(run))]
    for run, comparison in zip(runs[1:], comparisons, strict=True):
        verdicts += [_change(run, comparison, bucket) for bucket in ("cold", "heavy")]
    return verdicts


def _gap(run: RunResult) -> Verdict:
    cold, heavy = run.selected.cold, run.selected.heavy
    bucket, users = ("cold", cold.users) if cold.users <= heavy.users else ("heavy", heavy.users)
    outcome = outcome_of(run.gap, users, SMALLEST_GAP, is_loss=True)
    figures = (
        f"AUC is {points(cold.auc)} for cold users and {points(heavy.auc)} for heavy ones, "
        f"a gap of {amount(run.gap)}"
    )
    sentence = {
        "worse": f"Cold users are worse off than heavy users: {figures}.",
        "better": f"Cold users are better off than heavy users: {figures}.",
        "none": f"Cold and heavy users fare alike: {figures}.",
        "unknown": _too_few(
            bucket, "whether cold users are worse off", run.gap, users, SMALLEST_GAP
        ),
    }[outcome]
    return Verdict(run=run.name, topic="gap", outcome=outcome, sentence=sentence)


def _unfairness(run: RunResult) -> Verdict:
    outcome, sentence = _cost_of_choosing(run)
    return Verdict(run=run.name, topic="unfairness", outcome=outcome, sentence=sentence)


def _cost_of_choosing(run: RunResult) -> tuple[str, str]:
    held_out, users = run.held_out, run.selected.cold.users
    question = "whether the choice of checkpoint costs them anything"
    if len(run.checkpoints) < 2:
        return "unknown", "Unfairness is not measured: it takes two checkpoints or more."
    if not users:
        return "unknown", _too_few("cold", question, Difference(), 0, SMALLEST_CHANGE)
    if not held_out or held_out.unfairness is None:
        return "unknown", (
            f"The paper's unfairness is {points(run.unfairness)} points, but noise alone makes it "
            "positive, and there are no validation scores of cold users to check it with."
        )
    cost = Difference(difference=held_out.unfairness, interval=held_out.interval)
    if held_out.best_cold_step == held_out.best_overall_step:
        return _same_choice(run, question)
    outcome = outcome_of(cost, users, SMALLEST_CHANGE, is_loss=True)
    figure = f"held-out unfairness is {amount(cost)}"
    sentence = {
        "worse": f"Choosing the checkpoint for all users is unfair to cold users: {figure}.",
        "better": f"Cold users gain from choosing the checkpoint for all users: {figure}.",
        "none": f"The choice of checkpoint has no detectable effect on cold users: {figure}.",
        "unknown": _too_few("cold", question, cost, users, SMALLEST_CHANGE),
    }[outcome]
    return outcome, sentence


def _same_choice(run: RunResult, question: str) -> tuple[str, str]:
    """Held-out unfairness is then zero by construction. The paper's tells what may be missed."""
    users, possible = run.selected.cold.users, run.unfairness_interval
    same = f"validation chose step {run.selected_step:,} for them and for all users alike"
    if users >= FEWEST_USERS and possible and possible[1] <= 2 * SMALLEST_CHANGE:
        return "none", f"The choice of checkpoint has no detectable effect on cold users: {same}."
    return "unknown", (
        f"There are too few cold users to tell {question}: {same}, but it would take about "
        f"{users_needed(possible, users, SMALLEST_CHANGE):,} rather than {users:,} to rule out a better one."
    )


def _change(run: RunResult, comparison: Comparison, bucket: str) -> Verdict:
    change, users = comparison.buckets[bucket], run.selected.buckets[bucket].users
    outcome, other = outcome_of(change, users, SMALLEST_CHANGE), comparison.baseline
    figure = f"AUC differs by {amount(change)}"
    sentence = {
        "better": f"It serves {bucket} users better than {other} does: {figure}.",
        "worse": f"It serves {bucket} users worse than {other} does: {figure}.",
        "none": f"For {bucket} users it has no detectable effect against {other}: {figure}.",
        "unknown": _too_few(
            bucket, f"whether it serves them better than {other}", change, users, SMALLEST_CHANGE
        ),
    }[outcome]
    return Verdict(run=run.name, topic=f"{bucket} change", outcome=outcome, sentence=sentence)


def outcome_of(effect: Difference, users: int, smallest: float, is_loss: bool = False) -> str:
    """Worse, better, none or unknown. A positive effect is better, unless it is a loss."""
    if effect.interval is None or users < FEWEST_USERS:
        return "unknown"
    low, high = effect.interval
    if low > 0 or high < 0:
        return "worse" if (low > 0) == is_loss else "better"
    return "none" if (high - low) / 2 <= smallest else "unknown"


def users_needed(interval: Interval | None, users: int, smallest: float) -> int:
    """For an interval of ± `smallest`. Its width falls with the square root of the users."""
    if interval is None or users < FEWEST_USERS:
        needed = (1.96 * _SPREAD_OF_ONE_AUC / smallest) ** 2
    else:
        needed = users * ((interval[1] - interval[0]) / 2 / smallest) ** 2
    return max(int(float(f"{needed:.2g}")), users + 1)


def _too_few(bucket: str, question: str, effect: Difference, users: int, smallest: float) -> str:
    seen = f"with {users:,} the difference is {amount(effect)}"
    return (
        f"There are too few {bucket} users to tell {question}: "
        f"{seen if users >= FEWEST_USERS else f'the data has {users}'}, and it would take about "
        f"{users_needed(effect.interval, users, smallest):,} to know it within ±{points(smallest)} points."
    )


def amount(effect: Difference) -> str:
    low, high = effect.interval or (None, None)
    return f"{points(effect.difference)} points (95% interval {points(low)} to {points(high)})"
