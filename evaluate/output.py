"""An evaluation as the API returns it and as a terminal prints it."""

import json
import textwrap
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

from bigfair.core.console import print_table, say
from bigfair.core.errors import GateError, InputError
from bigfair.evaluate.decision.answer import (
    decided,
    is_about_simulation,
    opening_of,
    sentence_of,
    what_cannot_be_told,
)
from bigfair.evaluate.decision.verdicts import ONE_SEED
from bigfair.evaluate.options import Gates
from bigfair.evaluate.report import tables
from bigfair.evaluate.report.glance import crowding_of
from bigfair.evaluate.report.tables import audience_of
from bigfair.evaluate.results import Evaluation
from bigfair.report.tables import Table, notebook_html
from bigfair.store.location import Location

_WIDTH = 100


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    evaluation: Evaluation
    report: str | None  # the page, if one was asked for

    @property
    def decision(self) -> str | None:
        """ship or hold, and None with no gate."""
        return self.evaluation.decision

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields: dict[str, Any] = json.loads(self.evaluation.model_dump_json())
        return fields

    def __repr__(self) -> str:
        return "\n".join(opening_of(self.evaluation))

    def _repr_html_(self) -> str:
        evaluation = self.evaluation
        sentences = [
            *opening_of(evaluation),
            *(sentence_of(gate) for gate in evaluation.gates),
            *filterfalse(is_about_simulation, evaluation.caveats),
            f"{evaluation.place}: {audience_of(evaluation)}",
            *(verdict.sentence for verdict in evaluation.findings_on(evaluation.candidate)),
            what_cannot_be_told(evaluation),
        ]
        return notebook_html(filter(None, sentences), tables_of(evaluation))


def judged_result(evaluation: Evaluation, gates: Gates, out: Location | None) -> EvaluationResult:
    evaluation, page = decided(evaluation, gates), None
    if out:
        from bigfair.evaluate.report.page import write_report

        page = str(write_report(evaluation, out))
    result = EvaluationResult(evaluation, page)
    if stopped := [gate for gate in evaluation.gates if not gate.passed]:
        kind = GateError if any(gate.value is not None for gate in stopped) else InputError
        raise kind("\n".join(gate.sentence for gate in stopped), result)
    return result


def print_evaluation(evaluation: Evaluation) -> None:
    for line in opening_of(evaluation):
        say(line)
    for gate in evaluation.gates:
        say(f"  {sentence_of(gate)}")
    for caveat in filterfalse(is_about_simulation, evaluation.caveats):
        _paragraph(caveat)
    _paragraph(f"{evaluation.place}: {tables.audience_of(evaluation)}")
    for run in reversed(evaluation.runs):
        say(f"\n{run.label}" + (f", at {run.selection}" if len(run.checkpoints) > 1 else ""))
        for verdict in evaluation.findings_on(run):
            say(
                textwrap.fill(verdict.sentence, _WIDTH, initial_indent="- ", subsequent_indent="  ")
            )
    _paragraph(what_cannot_be_told(evaluation))
    _paragraph(crowding_of(evaluation) if evaluation.candidate.variety else "")
    _paragraph(tables.front_page_shape_of(evaluation))
    _paragraph(ONE_SEED if evaluation.comparisons else "")
    say()
    for table in tables_of(evaluation):
        if table.rows:
            print_table(table.title, table.header, table.rows)


def tables_of(evaluation: Evaluation) -> list[Table]:
    return [
        tables.selected_table(evaluation),
        *tables.segment_tables(evaluation),
        tables.front_page_table(evaluation),
        tables.signals_table(evaluation),
        tables.variety_table(evaluation),
        tables.history_table(evaluation),
        tables.what_if_table(evaluation),
        tables.unfairness_table(evaluation),
        tables.paper_table(evaluation),
    ]


def _paragraph(text: str) -> None:
    if text:
        say(f"\n{textwrap.fill(text, _WIDTH)}")
