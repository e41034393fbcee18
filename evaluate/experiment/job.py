"""Analysing an experiment: count its log, on Spark or in this process, and decide."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.keywords import column_pairs
from bigfair.evaluate.counting.workers import needs_spark
from bigfair.evaluate.experiment.decision import decide
from bigfair.evaluate.experiment.events import ArmReader, Piece, about_how_many_rows, pieces_to_read
from bigfair.evaluate.experiment.plan import choose_experiment, parse_shares, plan_of
from bigfair.evaluate.experiment.report import sentences_of, tables_of
from bigfair.evaluate.experiment.results import ExperimentFindings
from bigfair.evaluate.experiment.survey import Survey
from bigfair.evaluate.experiment.tally import (
    IN_SEVERAL_ARMS,
    NO_ARM,
    Tally,
    TallyScope,
    tally_events,
)
from bigfair.evaluate.options import ExperimentOptions
from bigfair.events.log import EventLog, FileSource
from bigfair.inputs.rows import refuse_malformed
from bigfair.report.tables import notebook_html
from bigfair.store.location import Location
from bigfair.store.production import Production

if TYPE_CHECKING:
    from bigfair.evaluate.experiment.spark import SparkCounting

ROWS_AT_ONCE = 500_000

_ROWS_IN_AN_IMPRESSION = 5  # for the limit, which `evaluate` sets in impressions
_FEW = 0.01  # of readers

_Counting: TypeAlias = "_LocalCounting | SparkCounting"


@contextmanager
def _counting_of(
    log: EventLog[FileSource], reader: ArmReader, master: str | None
) -> Iterator[_Counting]:
    pieces, rows = pieces_to_read(log), about_how_many_rows(log)
    # On demand, so that a small log needs neither pyspark nor Java.
    if needs_spark(master, rows // _ROWS_IN_AN_IMPRESSION):
        from bigfair.core.spark import spark_session, spark_work
        from bigfair.evaluate.experiment.spark import SparkCounting

        with spark_work():
            yield SparkCounting(spark_session(master), reader, pieces)
    else:
        yield _LocalCounting(reader, pieces, rows // ROWS_AT_ONCE + 1)


class _LocalCounting:
    def __init__(self, reader: ArmReader, pieces: list[Piece], count: int) -> None:
        self._survey = Survey()
        self._shares: list[list[pa.Table]] = [[] for _ in range(count)]  # each has whole readers
        for events in reader.read(pieces, self._survey):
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


def analyze(log: EventLog[FileSource], options: ExperimentOptions) -> ExperimentFindings:
    shares, name = parse_shares(column_pairs(options.share)), log.events.name
    reader, gap = ArmReader.of(log, options), round(log.view_gap() * 10**6)
    with _counting_of(log, reader, options.master) as counting:
        survey, most = counting.survey(), log.most_rejected(options.max_rejected)
        refuse_malformed(name, survey.rejected, survey.rows, survey.first_rejected or {}, most)
        chosen = choose_experiment(survey, options.experiment, name, log.is_ours)
        scope = TallyScope(
            chosen, reader.since, options.cold_threshold, reader.segments, gap, reader.until
        )
        tally = _tally(counting, scope, log.is_ours)
    noted = dict(sorted((survey.noted + tally.noted).items()))
    if not tally.buckets:
        raise InputError(
            f"{name} has no impression of a logged-in reader in an arm.\n"
            + "".join(f"  {count:,} × {what}\n" for what, count in noted.items())
            + "Check --column user_id, --anonymous and --since."
        )
    arms = sorted({arm for by_arm in tally.buckets.values() for arm in by_arm})
    plan = plan_of(survey, chosen, arms, options.control, shares, log.is_ours)
    found = decide(tally, plan, options.cold_threshold)
    found.data, found.rows, found.noted = name, survey.rows, noted
    found.rejected = dict(sorted(survey.rejected.items()))
    folder = None if options.production is None else Location.of(options.production)
    return _with_command(found, folder) if plan.is_served_here else found


def _tally(counting: _Counting, scope: TallyScope, is_ours: bool) -> Tally:
    """Only the whole log shows how it names arms, and whether readers in several are few."""
    tally = counting.tally(scope)
    names_arms_once = tally.total().impressions <= (1 + _FEW) * tally.total().users
    if names_arms_once and tally.noted[NO_ARM] and not is_ours:
        tally = counting.tally(scope := replace(scope, carries_arms=True))
    if (strays := tally.noted[IN_SEVERAL_ARMS]) > _FEW * (tally.total().users + strays):
        tally = counting.tally(replace(scope, keeps_strays=True))
    return tally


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
