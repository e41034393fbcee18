"""What to do next. The first step is the one that the banner shows."""

import math
from collections.abc import Sequence

from bigfair.evaluate.decision.concerns import USUAL_DROP, Concern, drop_gate_of
from bigfair.evaluate.gates import (
    BUCKET_DROP_GATES,
    DROP_GATES,
    changes_checked_by,
)
from bigfair.evaluate.results import Evaluation, GateResult, RunEvaluation
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS

_EXPERIMENT = "it on a share of live readers first, since only an experiment shows what they gain"
_MORE_READERS = "test on more days or readers"


def next_steps(
    evaluation: Evaluation, stopped: Sequence[GateResult], ungated: Sequence[Concern]
) -> list[str]:
    """`stopped` are the checks that did not pass, and `ungated` the concerns that no gate stopped."""
    flags = [f"{each.gate} {each.limit:g}" for each in ungated if each.limit is not None]
    if stopped:
        return _after_a_hold(stopped, evaluation)
    if not evaluation.gates:
        return [_first_gate(evaluation)]
    if not ungated:
        return [f"Try {_EXPERIMENT}."]
    if all(each.topic == "thin data" for each in ungated):
        return [f"To be sure, {_MORE_READERS} before you ship it."]
    news = "that" if len(ungated) == 1 else "these"
    if flags:
        return [f"If you cannot accept {news}, hold such a model with {' '.join(flags[:2])}."]
    return [f"If you accept {news}, try {_EXPERIMENT}."]


def _first_gate(evaluation: Evaluation) -> str:
    start, cold = "To get ship or hold, run this again with", evaluation.candidate.selected.cold
    if evaluation.comparisons:
        return f"{start} {drop_gate_of(evaluation)} {USUAL_DROP:g}, which allows a loss of half a point."
    if cold.auc_interval and cold.readers >= FEWEST_USERS and not evaluation.unclicked:
        floor = max(math.floor(100 * cold.auc_interval[0]), 55)
        return f"{start} --min-cold-auc {floor / 100:g}, which asks for {floor} points for cold readers."
    return f"{start} today's model as --baseline and with --max-auc-drop {USUAL_DROP:g}."


def _after_a_hold(stopped: Sequence[GateResult], evaluation: Evaluation) -> list[str]:
    """One step for each gate, by its gravest check."""
    gravest: dict[str, GateResult] = {}
    for check in stopped:
        gravest.setdefault(check.gate, check)
    first, *others = dict.fromkeys(
        _to_judge(check, evaluation) if check.value is None else _to_pass(check, evaluation)
        for check in gravest.values()
    )
    keep = (
        f"Keep {evaluation.runs[0].name}." if evaluation.comparisons else "Do not release it yet."
    )
    return [f"{keep} {first}", *others]


def _to_pass(failed: GateResult, evaluation: Evaluation) -> str:
    run = evaluation.candidate
    if failed.could_go_either_way:
        return f"Before you change the model, {_MORE_READERS}."
    if failed.gate in BUCKET_DROP_GATES:
        heavy = changes_checked_by(failed.gate, evaluation)["heavy"].difference or 0
        if -heavy <= failed.limit:
            return _for_cold_readers(run)
        return "Find what differs from it in the training data or the settings, and train again."
    is_ours = bool(run.settings)  # Our training flags are no use to an audited model.
    return {
        "--min-cold-auc": _for_cold_readers(run),
        "--max-segment-drop": "Check that the group which loses most is in the training data, "
        "and that its logging has not changed.",
        "--max-unfairness": "Choose the checkpoint that is best for cold readers"
        + (", with --max-heavy-loss 0.003." if is_ours else ", which unfairness.csv names."),
        "--max-concentration": "Show your editors the articles that fill its top places. "
        "Rely less on popularity, or raise the limit if they accept them.",
        "--max-click-harm": "Train it on more short histories, from newer readers or with --drop-to-cold.",
        "--min-front-page-gain": "Show the most read stories for now, and train "
        + ("on more days." if run.settings.get("ranker") else "with --ranker."),
    }[failed.gate]


def _for_cold_readers(run: RunEvaluation) -> str:
    if not run.settings:
        remedy = "add signals that need no history, such as each article's recent click rate"
    elif run.settings.get("ranker"):
        remedy = "choose their best checkpoint with --max-heavy-loss 0.003, or train on more days"
    else:
        remedy = "train with --ranker"
    return f"To serve cold readers better, {remedy}."


def _to_judge(unjudged: GateResult, evaluation: Evaluation) -> str:
    run, gate = evaluation.candidate, unjudged.gate
    if gate in DROP_GATES and not evaluation.comparisons:
        remedy = "name today's model with --baseline"
    elif gate == "--min-cold-auc" and evaluation.unclicked:
        remedy = "score lists that hold each reader's click, and not only the model's top ones"
    elif gate == "--max-segment-drop":
        remedy = "give --by a column whose values each have enough readers"
    elif gate == "--max-unfairness" and len(run.checkpoints) < 2:
        remedy = "give it two checkpoints or more"
    elif gate == "--max-concentration" and not run.variety:
        remedy = "give every row a news_id"
    elif gate == "--max-click-harm" and run.selected.heavy.readers >= FEWEST_USERS:
        remedy = "score the run with bigfair score, and judge its best checkpoint on validation"
    elif gate in ("--min-cold-auc", "--max-unfairness", *BUCKET_DROP_GATES) and (
        run.selected.cold.readers < FEWEST_USERS <= run.selected.heavy.readers
    ):
        remedy = f"{_MORE_READERS}, or raise --cold-threshold"
    else:
        remedy = _MORE_READERS
    return f"So that {gate} can judge it, {remedy}."
