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
    finding = finding_of(run.gap, users, SMALLEST_GAP)
    figures = (
        f"AUC is {points(cold.auc)} for cold users and {points(heavy.auc)} for heavy ones, "
        f"a gap of {amount(run.gap)}"
    )
    sentence = {
        "above": f"Cold users are worse off than heavy users: {figures}.",
        "below": f"Cold users are better off than heavy users: {figures}.",
        "none": f"Cold and heavy users fare alike: {figures}.",
        "unknown": _too_few(
            bucket, "whether cold users are worse off", run.gap, users, SMALLEST_GAP
        ),
    }[finding]
    outcome = {"above": "worse", "below": "better"}.get(finding, finding)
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
        # Zero by construction. Only the other checkpoints tell how much could have been missed.
        possible = Difference(difference=run.unfairness, interval=run.unfairness_interval)
        same = f"Validation chose step {run.selected_step:,} for all users and for cold users alike"
        if (
            users >= FEWEST_USERS
            and possible.interval
            and possible.interval[1] <= 2 * SMALLEST_CHANGE
        ):
            return "none", f"{same}, so the choice of checkpoint costs cold users nothing."
        return "unknown", (
            f"{same}, so held-out unfairness is zero, but a checkpoint up to "
            f"{points((possible.interval or (0, 0))[1])} points better for them cannot be ruled out."
        )
    finding = finding_of(cost, users, SMALLEST_CHANGE)
    figure = f"held-out unfairness is {amount(cost)}"
    sentence = {
        "above": f"Choosing the checkpoint for all users is unfair to cold users: {figure}.",
        "below": f"Cold users gain from choosing the checkpoint for all users: {figure}.",
        "none": f"The choice of checkpoint has no detectable effect on cold users: {figure}.",
        "unknown": _too_few("cold", question, cost, users, SMALLEST_CHANGE),
    }[finding]
    return {"above": "worse", "below": "better"}.get(finding, finding), sentence


def _change(run: RunResult, comparison: Comparison, bucket: str) -> Verdict:
    change, users = comparison.buckets[bucket], run.selected.buckets[bucket].users
    finding, other = finding_of(change, users, SMALLEST_CHANGE), comparison.baseline
    figure = f"AUC differs by {amount(change)}"
    sentence = {
        "above": f"It serves {bucket} users better than {other} does: {figure}.",
        "below": f"It serves {bucket} users worse than {other} does: {figure}.",
        "none": f"For {bucket} users it has no detectable effect against {other}: {figure}.",
        "unknown": _too_few(bucket, f"it from {other}", change, users, SMALLEST_CHANGE),
    }[finding]
    outcome = {"above": "better", "below": "worse"}.get(finding, finding)
    return Verdict(run=run.name, topic=f"{bucket} change", outcome=outcome, sentence=sentence)


def finding_of(effect: Difference, users: int, smallest: float) -> str:
    if effect.interval is None or users < FEWEST_USERS:
        return "unknown"
    low, high = effect.interval
    if low > 0 or high < 0:
        return "above" if low > 0 else "below"
    return "none" if (high - low) / 2 <= smallest else "unknown"


def users_needed(interval: Interval | None, users: int, smallest: float) -> int:
    """For an interval of ± `smallest`. Its width falls with the square root of the users."""
    if interval is None or users < FEWEST_USERS:
        needed = (1.96 * _SPREAD_OF_ONE_AUC / smallest) ** 2
    else:
        needed = users * ((interval[1] - interval[0]) / 2 / smallest) ** 2
    return max(int(float(f"{needed:.2g}")), users + 1)


def _too_few(bucket: str, question: str, effect: Difference, users: int, smallest: float) -> str:
    seen = f"{users:,} give {amount(effect)}" if users >= FEWEST_USERS else f"there are {users}"
    return (
        f"There are too few {bucket} users to tell {question}: {seen}, and it would take about "
        f"{users_needed(effect.interval, users, smallest):,} to see {100 * smallest:.2f} points."
    )


def amount(effect: Difference) -> str:
    low, high = effect.interval or (None, None)
    return f"{points(effect.difference)} points (95% interval {points(low)} to {points(high)})"
