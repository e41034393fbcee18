"""Analysing an experiment: count its log, on Spark or in this process, and decide."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.keywords import column_pairs
from bigfair.core.tables import notebook_html
from bigfair.evaluate.counting.workers import needs_spark
from bigfair.evaluate.experiment.decision import decide
from bigfair.evaluate.experiment.events import EventLog
from bigfair.evaluate.experiment.plan import choose_experiment, parse_shares, plan_of
from bigfair.evaluate.experiment.report import sentences_of, tables_of
from bigfair.evaluate.experiment.results import ExperimentFindings
from bigfair.evaluate.experiment.survey import Survey
from bigfair.evaluate.experiment.tally import ROWS_AT_ONCE, Tally, TallyScope, tally_events
from bigfair.evaluate.options import ExperimentOptions
from bigfair.store.location import Location
from bigfair.store.production import Production

if TYPE_CHECKING:
    from bigfair.evaluate.experiment.spark import SparkCounting

_ROWS_IN_AN_IMPRESSION = 5  # for the limit, which `evaluate` sets in impressions


@contextmanager
def _counting_of(log: EventLog, master: str | None) -> Iterator["_LocalCounting | SparkCounting"]:
    # On demand, so that a small log needs neither pyspark nor Java.
    if needs_spark(master, log.about_how_many_rows() // _ROWS_IN_AN_IMPRESSION):
        from bigfair.core.spark import spark_session, spark_work
        from bigfair.evaluate.experiment.spark import SparkCounting

        with spark_work():
            yield SparkCounting(spark_session(master), log)
    else:
        yield _LocalCounting(log)


class _LocalCounting:
    def __init__(self, log: EventLog) -> None:
        self._survey = Survey()
        count = log.about_how_many_rows() // ROWS_AT_ONCE + 1
        self._shares: list[list[pa.Table]] = [[] for _ in range(count)]  # each has whole readers
        for events in log.read(log.pieces(), self._survey):
            places = events["user"].to_numpy() % count
            for place, share in enumerate(self._shares):
                share.append(events.filter(places == place))

    def survey(self) -> Survey:
        return self._survey

    def tally(self, scope: TallyScope) -> Tally:
        total = Tally()
        for share in filter(None, self._shares):
            total.add(tally_events(pa.concat_tables(share), scope))
        return total


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    experiment: ExperimentFindings
    report: str | None  # the page, if one was asked for

    @property
    def decision(self) -> str:
        """ship, hold or wait."""
        return self.experiment.decision

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields: dict[str, Any] = json.loads(self.experiment.model_dump_json())
        return fields

    def __repr__(self) -> str:
        return self.experiment.answer

    def _repr_html_(self) -> str:
        return notebook_html(sentences_of(self.experiment), tables_of(self.experiment))


def analyze(log: EventLog, options: ExperimentOptions) -> ExperimentFindings:
    shares = parse_shares(column_pairs(options.share))
    with _counting_of(log, options.master) as counting:
        survey = counting.survey()
        survey.refuse_malformed(options.max_rejected)
        chosen = choose_experiment(survey, options.experiment, log.name)
        tally = counting.tally(TallyScope(chosen, log.since, options.cold_threshold, log.segments))
    noted = dict(sorted((survey.noted + tally.noted).items()))
    if not tally.buckets:
        raise InputError(
            f"{log.name} has no impression of a logged-in reader in an arm.\n"
            + "".join(f"  {count:,} × {what}\n" for what, count in noted.items())
            + "Check --column user_id, --anonymous and --since."
        )
    arms = sorted({arm for by_arm in tally.buckets.values() for arm in by_arm})
    plan = plan_of(survey, chosen, arms, options.control, shares)
    found = decide(tally, plan, options.cold_threshold)
    found.data, found.rows, found.noted = log.name, survey.rows, noted
    found.rejected = dict(sorted(survey.rejected.items()))
    folder = None if options.production is None else Location.of(options.production)
    return _with_command(found, folder) if plan.is_served_here else found


def _with_command(found: ExperimentFindings, folder: Location | None) -> ExperimentFindings:
    """The `promote` that ends an experiment of `bigfair serve` as the decision says."""
    if found.wait and found.wait.worthwhile:
        return found
    if folder is None:
        model, place = "CANDIDATE_MODEL", "PRODUCTION_FOLDER"
        found.notes.append("Give --production FOLDER to have the command's paths filled in.")
    elif (running := Production.read(folder).experiment) and running.id == found.experiment:
        model, place = str(running.candidate), str(folder)
    else:  # Here --back would withdraw whatever has been promoted since.
        found.notes.append(f"{folder} is not running this experiment, so no command is given.")
        return found
    winner = found.arm if found.decision == "ship" else found.control
    words = [model] if winner.lower() == "candidate" else ["--back"]
    found.command = shlex.join(["bigfair", "promote", *words, "--to", place])
    return found
