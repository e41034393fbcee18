"""The function behind `bigfair experiment`."""

from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

from bigfair.core.errors import GateError, InputError
from bigfair.core.keywords import (
    Columns,
    OneOrMany,
    PathOrUri,
    column_pairs,
    listed,
    require_within,
)

if TYPE_CHECKING:
    from bigfair.evaluate.experiment.job import ExperimentResult

MAX_REJECTED = 0.01


def experiment(
    events: Any,
    control: str,
    *,
    share: Mapping[str, float] | OneOrMany = None,
    by: OneOrMany = None,
    out: PathOrUri | None = None,
    production: PathOrUri | None = None,
    experiment: str | None = None,
    clicks: Any = None,
    column: Columns = None,
    view_event: OneOrMany = None,
    click_event: OneOrMany = None,
    since: date | str | None = None,
    until: date | str | None = None,
    anonymous: OneOrMany = None,
    time_format: str | None = None,
    cold_threshold: int | None = None,
    max_rejected: float = MAX_REJECTED,
    master: str | None = None,
) -> "ExperimentResult":
    """Judge each arm of an A/B test against the arm `control`: ship, hold or wait.

    `events` and `clicks` are paths, or pandas or Arrow tables. A hold raises GateError, after the
    report is written, and the error's `result` has the figures.

    Example:
        api.experiment("logs/events", control="old", share={"new": 0.1}, by="device").decision
    """
    from bigfair.core.warmth import COLD_THRESHOLD
    from bigfair.evaluate.experiment.events import EventLog
    from bigfair.evaluate.experiment.job import ExperimentResult, Question, look
    from bigfair.evaluate.experiment.plan import parse_shares
    from bigfair.evaluate.experiment.report import folder_for_report, write_report
    from bigfair.evaluate.sources.in_memory import table_files
    from bigfair.inputs.event_types import EventTypes
    from bigfair.inputs.segments import segment_names
    from bigfair.inputs.times import check_time_format, day_number
    from bigfair.store.location import Location

    require_within("cold_threshold", cold_threshold, 0, 10**9)
    require_within("max_rejected", max_rejected, 0, 1)
    check_time_format(time_format)
    pairs = [f"{a}={x}" for a, x in share.items()] if isinstance(share, Mapping) else listed(share)
    question = Question(
        control=str(control),
        shares=parse_shares(pairs),
        experiment=experiment,
        since=day_number(since, "--since") or 0,
        cold_threshold=COLD_THRESHOLD if cold_threshold is None else cold_threshold,
        max_rejected=max_rejected,
        production=None if production is None else Location.of(production),
    )
    with table_files() as files:
        of_events, of_clicks = files.places(events, "events"), files.places(clicks, "clicks")
        if len(of_events) != 1 or len(of_clicks) > 1:
            raise InputError(
                "give one table of events. For several files, give a folder or a glob."
            )
        log = EventLog(
            of_events[0],
            of_clicks[0] if of_clicks else None,
            columns=column_pairs(column),
            types=EventTypes.of(listed(view_event), listed(click_event)),
            segments=segment_names(listed(by), "--by"),
            anonymous=listed(anonymous),
            time_format=time_format,
            since=question.since,
            until=day_number(until, "--until"),
        )
        folder = None if out is None else folder_for_report(out, [*log.files, *log.click_files])
        found = look(log, question, master)
        found.data = files.unnamed(found.data)

    result = ExperimentResult(found, str(write_report(found, folder)) if folder else None)
    if found.decision == "hold":
        error = GateError(" ".join([repr(result), *found.problems]))
        error.result = result
        raise error
    return result
