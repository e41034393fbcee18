"""Handing an evaluation over: the report, standard output, and the gates' exit status."""

import textwrap

from bigfair.core.console import note, print_table, say
from bigfair.evaluate.gates import Gates, enforce
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.tables import (
    history_table,
    paper_table,
    selected_table,
    unfairness_table,
    what_if_table,
)
from bigfair.evaluate.verdicts import ONE_SEED
from bigfair.store.location import Location


def deliver(evaluation: Evaluation, gates: Gates, out: Location | None, as_json: bool) -> None:
    evaluation = evaluation.model_copy(update={"gates": list(gates.check(evaluation))})
    if as_json:
        say(evaluation.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print_evaluation(evaluation)
    if out:
        from bigfair.evaluate.report.page import write_report

        (note if as_json else say)(f"The report is {write_report(evaluation, out)}")
    enforce(evaluation.gates)


def print_evaluation(evaluation: Evaluation) -> None:
    say(f"{evaluation.place}. Cold users have at most {evaluation.cold_threshold} past clicks.")
    if skipped := evaluation.runs[0].selected.skipped_impressions:
        say(f"Impressions skipped for having no click or no non-click: {skipped:,}.")
    for run in evaluation.runs:
        say(f"\n{run.label}")
        for verdict in evaluation.verdicts_on(run):
            say(textwrap.fill(verdict.sentence, 100, initial_indent="- ", subsequent_indent="  "))
    for caveat in [*evaluation.caveats, *([ONE_SEED] if evaluation.comparisons else [])]:
        say(f"\n{textwrap.fill(caveat, 100)}")
    say()
    for build in (selected_table, history_table, what_if_table, unfairness_table, paper_table):
        if (table := build(evaluation)).rows:
            print_table(table.title, table.header, table.rows)
    for gate in evaluation.gates:
        say(gate.sentence)
