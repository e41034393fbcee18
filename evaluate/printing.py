"""Handing an evaluation over: the report, standard output, and the gates' exit status."""

import textwrap

from bigfair.core.console import note, print_table, say
from bigfair.evaluate import tables
from bigfair.evaluate.decision import decided, what_cannot_be_told
from bigfair.evaluate.gates import Gates, enforce
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.verdicts import ONE_SEED
from bigfair.store.location import Location

_WIDTH = 100


def deliver(evaluation: Evaluation, gates: Gates, out: Location | None, as_json: bool) -> None:
    evaluation = decided(evaluation, gates)
    if as_json:
        say(evaluation.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print_evaluation(evaluation)
    if out:
        from bigfair.evaluate.report.page import write_report

        (note if as_json else say)(f"The report is {write_report(evaluation, out)}")
    enforce(evaluation.gates)


def print_evaluation(evaluation: Evaluation) -> None:
    say(f"{evaluation.headline}: {evaluation.reason}.")
    for gate in evaluation.gates:
        say(f"  {gate.sentence}")
    _paragraph(f"{evaluation.place}: {tables.audience_of(evaluation)}")
    for run in reversed(evaluation.runs):
        say(f"\n{run.label}" + (f", at {run.selection}" if len(run.checkpoints) > 1 else ""))
        for verdict in evaluation.findings_on(run):
            say(
                textwrap.fill(verdict.sentence, _WIDTH, initial_indent="- ", subsequent_indent="  ")
            )
    _paragraph(what_cannot_be_told(evaluation))
    _paragraph(tables.concentration_of(evaluation))
    for caveat in [*evaluation.caveats, *([ONE_SEED] if evaluation.comparisons else [])]:
        _paragraph(caveat)
    say()
    printed = [
        tables.selected_table(evaluation),
        *tables.segment_tables(evaluation),
        tables.variety_table(evaluation),
        tables.history_table(evaluation),
        tables.what_if_table(evaluation),
        tables.unfairness_table(evaluation),
        tables.paper_table(evaluation),
    ]
    for table in printed:
        if table.rows:
            print_table(table.title, table.header, table.rows)


def _paragraph(text: str) -> None:
    if text:
        say(f"\n{textwrap.fill(text, _WIDTH)}")
