"""What a study says in words: which arm validation chose, and whether BigFair helps."""

from collections.abc import Iterator

from bigfair.core.console import points
from bigfair.evaluate.decision.verdicts import amount
from bigfair.evaluate.results import Difference, Verdict
from bigfair.evaluate.statistics.outcomes import SMALLEST_CHANGE, outcome_of
from bigfair.study.results import Contrast, Findings
from bigfair.study.seeds import OverSeeds


def choices_of(findings: Findings) -> Iterator[str]:
    """The choice among all arms. A table has the narrower ones."""
    for choice in findings.choices[:1]:
        arm = findings.arm(choice.chosen)
        valid, test = (each.selected[choice.bucket] for each in (arm.validation, arm) if each)
        yield (
            f"Chosen on validation: {choice.chosen}. Of {len(choice.arms):,} arms it has "
            f"{choice.rule}. That AUC is {_mean(valid)} on validation, and {_mean(test)} on test."
        )
        if choice.lead and choice.lead.validation:
            yield _lead(choice.lead, choice.lead.validation)


def _lead(lead: Contrast, valid: OverSeeds) -> str:
    doubt = ""
    if valid.interval is None:
        doubt = " With one seed, that may be luck."
    elif valid.interval[0] <= 0:
        doubt = " That may be luck."
    return (
        f"On validation it leads the next best, {lead.against}, by {_amount(valid)}.{doubt} "
        f"On test, which had no say, the difference is {_amount(lead.test)}."
    )


def verdicts_of(findings: Findings) -> Iterator[Verdict]:
    """Whether BigFair helps each model's cold users, between arms that validation chose.

    A verdict for every arm would invite the reader to pick the one that test likes best.
    """
    users = findings.runs[0].selected.cold.users
    for contrast in findings.cold_effects:
        if not (effect := contrast.test):
            continue
        arm = findings.arm(contrast.arm)
        outcome = outcome_of(_difference(effect), users, SMALLEST_CHANGE)
        is_rival = arm.settings.get("drop_to_cold") or arm.settings.get("student_loss") == "click"
        remedy = "dropping clicks" if is_rival else "BigFair"
        said = {
            "better": f"{remedy} helps cold users",
            "worse": f"{remedy} harms cold users",
            "none": f"{remedy} has no detectable effect on cold users",
            "unknown": f"{effect.seeds} seeds and {users:,} cold users are too few to tell",
        }[outcome]
        sentence = f"on test, {said}: their AUC moves by {_amount(effect)}."
        if contrast.validation:
            sentence += f" On validation it moves by {_amount(contrast.validation)}."
        if effect.interval is None:
            sentence = "one seed compares two trained models, never two methods."
        plain = findings.arm(contrast.against)
        names = arm.label if plain.variant == arm.variant else f"{arm.label} against {plain.label}"
        yield Verdict(
            run=arm.label, topic="cold change", outcome=outcome, sentence=f"{names}: {sentence}"
        )


def _difference(figure: OverSeeds) -> Difference:
    return Difference(difference=figure.mean, interval=figure.interval)


def _mean(figure: OverSeeds | None) -> str:
    return points(figure.mean if figure else None)


def _amount(figure: OverSeeds | None) -> str:
    return amount(_difference(figure)) if figure and figure.interval else f"{_mean(figure)} points"
