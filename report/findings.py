"""What a command found, and the answer that a terminal, a notebook and a page all begin with."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from bigfair.core.console import say
from bigfair.report.tables import Record, Table, notebook_html

Outcome = Literal["worse", "better", "none", "unknown"]
Figures = TypeVar("Figures", bound=BaseModel)

_KEY_FINDINGS = 3


class Finding(BaseModel):
    """One thing that the figures show, or that they cannot tell."""

    run: str = ""  # the model or the arm that it is about
    topic: str
    outcome: Outcome
    sentence: str
    question: str | None = None  # what cannot be told, in short
    claim: str = ""  # for a headline, after the run's name: "ranks no better than chance"
    is_warning: bool = False  # whether whoever decides must hear it
    remedy: str = ""
    gate: str = ""  # the flag that looks for it, with a limit if one would have held the run

    @classmethod
    def of(cls, topic: str, outcome: Outcome, claim: str, figures: str, run: str = "") -> "Finding":
        sentence = f"{run or 'It'} {claim}: {figures}."
        return cls(run=run, topic=topic, outcome=outcome, sentence=sentence, claim=claim)

    @classmethod
    def cannot_tell(cls, topic: str, question: str, figures: str) -> "Finding":
        sentence = f"The data cannot tell {question}: {figures}."
        return cls(topic=topic, outcome="unknown", sentence=sentence, question=question)

    @classmethod
    def fault(cls, topic: str, sentence: str, run: str = "") -> "Finding":
        return cls(run=run, topic=topic, outcome="worse", sentence=sentence, is_warning=True)

    def warning(self, remedy: str = "", gate: str = "") -> "Finding":
        return self.model_copy(update={"is_warning": True, "remedy": remedy, "gate": gate})

    def record(self) -> Record:
        return self.model_dump(include={"run", "topic", "outcome", "sentence"})


@dataclass(frozen=True)
class Answer:
    """All that someone who must decide needs to read."""

    decision: str | None  # ship, hold or wait
    headline: str
    reason: str  # with no full stop. After a decision it follows "Why:".
    findings: Sequence[Finding]  # the gravest first
    next_steps: Sequence[str]
    tables: Mapping[str, Table]  # A terminal shows only the first.
    data: str  # what was measured, in a sentence
    caveats: Sequence[str] = ()
    notes: Sequence[str] = ()  # those caveats that are on the method, which a terminal leaves out
    command: str | None = None  # which takes the next step

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_warning]

    @property
    def key_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_warning][:_KEY_FINDINGS]

    @property
    def simulated(self) -> list[str]:
        """A dataset's manifest marks simulated logs only by this caveat."""
        return [caveat for caveat in self.caveats if caveat.startswith("The data is simulated")]

    def opening(self) -> list[str]:
        return [
            self.headline,
            *self.simulated,
            f"{'Why: ' if self.decision else ''}{self.reason}.",
            *(f"Warning: {warning.sentence}" for warning in self.warnings),
            *(f"{'Then' if n else 'Next'}: {step}" for n, step in enumerate(self.next_steps)),
            *([f"  {self.command}"] if self.command else []),
        ]

    def details(self) -> list[str]:
        caveats = [each for each in self.caveats if each not in (*self.simulated, *self.notes)]
        return [*(finding.sentence for finding in self.key_findings), *caveats]

    def print(self) -> None:
        for line in [*self.opening(), "", *(f"- {each}" for each in self.details()), ""]:
            say(line)
        next(iter(self.tables.values())).print()


@dataclass(frozen=True, repr=False)
class Result(Generic[Figures]):
    """What a command that judges returns."""

    figures: Figures
    answer: Answer
    report: str | None  # the page, if one was asked for

    @property
    def decision(self) -> str | None:
        return self.answer.decision

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields: dict[str, Any] = json.loads(self.figures.model_dump_json())
        return fields

    def __repr__(self) -> str:
        return "\n".join(self.answer.opening())

    def _repr_html_(self) -> str:
        answer = self.answer
        sentences = [*answer.opening(), *answer.details(), answer.data, *answer.notes]
        return notebook_html(sentences, answer.tables.values())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def period(first: date | None, last: date | None) -> str:
    return " to ".join(str(day) for day in dict.fromkeys([first, last]) if day)


def listing(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
