"""An evaluation as a terminal shows it."""

import textwrap
from itertools import filterfalse

from bigfair.core.console import print_table, say
from bigfair.core.tables import Table
from bigfair.evaluate.decision.answer import (
    is_about_simulation,
    opening_of,
    sentence_of,
    what_cannot_be_told,
)
from bigfair.evaluate.decision.verdicts import ONE_SEED
from bigfair.evaluate.report import tables
from bigfair.evaluate.report.glance import crowding_of
from bigfair.evaluate.results import Evaluation

_WIDTH = 100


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
