"""The commands that measure."""

from typing import Annotated

import typer

from bigfair.core.options import AsJson, Master, OtherDataset, Split


def evaluate(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="The first one is the baseline.")
    ],
    dataset: OtherDataset = None,
    split: Split = "test",
    as_json: AsJson = False,
    master: Master = None,
) -> None:
    """Measure AUC, MRR and nDCG for cold and heavy users, and the unfairness between them."""
    from bigfair.evaluate.printing import print_evaluation
    from bigfair.evaluate.runs import evaluate_runs

    evaluation = evaluate_runs(runs, dataset, split, master=master)
    if as_json:
        print(evaluation.model_dump_json(indent=1))
    else:
        print_evaluation(evaluation)
