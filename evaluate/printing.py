"""An evaluation on standard output."""

from bigfair.core.console import print_table
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.tables import history_table, paper_table, selected_table


def print_evaluation(evaluation: Evaluation) -> None:
    place = f"{evaluation.data}, {evaluation.split} split" if evaluation.split else evaluation.data
    print(f"{place}. Cold users have at most {evaluation.cold_threshold} past clicks.")
    if skipped := evaluation.runs[0].selected.skipped_impressions:
        print(f"{skipped:,} impressions have no click or no non-click, and are skipped.")
    for caveat in evaluation.caveats:
        print(caveat)
    print()
    for table in (selected_table(evaluation), history_table(evaluation), paper_table(evaluation)):
        print_table(table.title, table.header, table.rows)
