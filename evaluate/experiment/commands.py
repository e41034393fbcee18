"""The command that judges an A/B test."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.console import note, say
from bigfair.core.options import (
    Anonymous,
    AsJson,
    ClickEvents,
    Columns,
    Master,
    Since,
    TimeFormat,
    Until,
    ViewEvents,
    option,
    showing_if_stopped,
)
from bigfair.evaluate.experiment import api

if TYPE_CHECKING:
    from bigfair.evaluate.experiment.job import ExperimentResult


def experiment(
    context: typer.Context,
    events: Annotated[
        str, option("An event log with a column arm, and optionally history_length.", "TABLE")
    ],
    control: Annotated[str, option("The arm that the others are compared with.", "ARM")],
    share: Annotated[
        list[str] | None,
        option("An arm's planned share of readers. By default the log's, or equal.", "ARM=X"),
    ] = None,
    by: Annotated[
        list[str] | None, option("A column or day, as at entry. Repeat for several.", "COLUMN")
    ] = None,
    out: Annotated[str | None, option("Also write a report there.", "REPORT_DIR")] = None,
    as_json: AsJson = False,
    production: Annotated[
        str | None, option("The service's production folder, for the next command.", "FOLDER")
    ] = None,
    experiment: Annotated[
        str | None, option("A value of the column experiment. By default the latest.", "ID")
    ] = None,
    clicks: Annotated[
        str | None, option("Clicks, if they are a log of their own.", "TABLE")
    ] = None,
    column: Columns = None,
    view_event: ViewEvents = None,
    click_event: ClickEvents = None,
    since: Since = None,
    until: Until = None,
    anonymous: Anonymous = None,
    time_format: TimeFormat = None,
    cold_threshold: Annotated[
        int | None, option("A cold reader's most clicks at entry. By default 5.")
    ] = None,
    max_rejected: Annotated[
        float, typer.Option(min=0, max=1, help="The share of rows that may be malformed.")
    ] = api.MAX_REJECTED,
    master: Master = None,
) -> None:
    """Say ship, hold or wait, from an A/B test's clicks for all, cold and heavy readers."""
    options = dict(context.params)
    with showing_if_stopped(show := partial(_show, as_json=options.pop("as_json"))):
        show(api.experiment(**options))


def _show(result: "ExperimentResult", as_json: bool) -> None:
    from bigfair.evaluate.experiment.report import print_experiment

    if as_json:
        say(result.experiment.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print_experiment(result.experiment)
    if result.report:
        (note if as_json else say)(f"The report is {result.report}")
