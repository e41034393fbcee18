"""Telling the user what the checks found."""

from collections import defaultdict
from collections.abc import Sequence

from bigfair.core.console import warn
from bigfair.core.errors import GateError
from bigfair.etl.writing.health.checks import LEAK, Finding
from bigfair.store.manifest import day_text

_LISTED_FOR_A_CHECK = 3


def sound_alarm(findings: Sequence[Finding], fail: bool, consequence: str = "") -> None:
    sentences = _latest_of_each_check(findings)
    if fail and sentences:
        listed = "".join(f"\n  {sentence}" for sentence in sentences)
        raise GateError(f"the health checks failed:{listed}\n{consequence}".rstrip())
    for sentence in sentences:
        warn(sentence)


def _latest_of_each_check(findings: Sequence[Finding]) -> list[str]:
    by_check = defaultdict(list)
    for finding in findings:
        by_check[finding.check].append(finding.sentence)
    sentences = []
    for check, own in by_check.items():
        listed = 1 if check == LEAK else _LISTED_FOR_A_CHECK
        sentences += own[-listed:]
        if len(own) > listed:
            sentences[-1] += f" So it is on {len(own):,} days in all, which `stats` lists."
    return sentences


def leak_caveats(findings: Sequence[Finding]) -> list[str]:
    """For every report on the dataset."""
    if not (days := [finding.day for finding in findings if finding.check == LEAK]):
        return []
    when = (
        f"On {len(days)} days from {day_text(days[0])}" if days[1:] else f"On {day_text(days[0])}"
    )
    return [
        f"{when}, many clicks are already in their own history. That leaks the answer to the "
        "model, so its figures on this dataset may not hold in production."
    ]
