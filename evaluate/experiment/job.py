"""Analysing an experiment: which one of a log is judged, what its plan was, and counting it."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.options import column_pairs
from bigfair.evaluate.experiment.decision import Experiment, Plan, decide
from bigfair.evaluate.experiment.log import (
    SERVED_ARMS,
    LogPiece,
    Scope,
    Survey,
    about_how_many_rows,
    arm_key,
    files_of,
    read_events,
)
from bigfair.evaluate.experiment.report import explain
from bigfair.evaluate.experiment.tally import IN_SEVERAL_ARMS, NO_ARM, Tally, added, tally_events
from bigfair.evaluate.options import ExperimentOptions
from bigfair.evaluate.workers import LocalWorkers, workers_for
from bigfair.events.impressions import whole_readers
from bigfair.events.log import EventLog, FileSource
from bigfair.inputs.reader import pieces_of
from bigfair.inputs.roles import suggestion
from bigfair.inputs.rows import refuse_malformed
from bigfair.report.findings import listing
from bigfair.store.location import Location, Place
from bigfair.store.production import Production

if TYPE_CHECKING:
    from bigfair.evaluate.workers import SparkWorkers

ROWS_AT_ONCE = 500_000

_BYTES_AT_ONCE = 32 * 2**20
_ROWS_IN_AN_IMPRESSION = 5  # for the limit, which `evaluate` sets in impressions
_FEW = 0.01  # of readers

_Count = Callable[[Scope], Tally]


def analyze(log: EventLog[FileSource], options: ExperimentOptions) -> Experiment:
    shares, name = _parse_shares(column_pairs(options.share)), log.events.name
    scope = Scope.of(log, options)
    survey = Survey()
    pieces = [
        (file, groups, table.roles, rules)
        for table, rules in log.tables()
        for file in table.files.values()
        for groups in pieces_of(file)
    ]
    rows = sum(map(about_how_many_rows, files_of(log)))
    with workers_for(options.master, rows // _ROWS_IN_AN_IMPRESSION) as workers:
        if isinstance(workers, LocalWorkers):
            count = _read_here(pieces, scope, survey, rows // ROWS_AT_ONCE + 1)
        else:
            count = _read_on_spark(pieces, scope, survey, workers)
        most = log.most_rejected(options.max_rejected)
        refuse_malformed(name, survey.rejected, survey.rows, survey.first_rejected, most)
        chosen = _choose_experiment(survey, options.experiment, log)
        tally = _tally(count, replace(scope, experiment=chosen), log.is_ours)
    noted = dict(sorted((survey.noted + tally.noted).items()))
    if not tally.buckets:
        raise InputError(
            f"{name} has no impression of a logged-in reader in an arm.\n"
            + "".join(f"  {count:,} × {what}\n" for what, count in noted.items())
            + "Check --column user_id, --anonymous and --since."
        )
    plan = _plan_of(survey, chosen, tally, options.control, shares, log.is_ours)
    explain(found := decide(tally, plan, options.cold_threshold))
    found.data, found.rows, found.noted = name, survey.rows, noted
    found.rejected = dict(sorted(survey.rejected.items()))
    if plan.is_served_here and not (found.wait and found.wait.worthwhile):
        _add_command(found, options.production)
    return found


def _read_here(pieces: list[LogPiece], scope: Scope, survey: Survey, count: int) -> _Count:
    """It reads the log once, into the survey and into so many parts, which each have whole readers."""
    parts: list[list[pa.Table]] = [[] for _ in range(count)]
    for events in read_events(scope, survey, pieces):
        places = events["user"].to_numpy() % count
        for place, part in enumerate(parts):
            part.append(events.filter(places == place))
    return lambda scope: Tally.of(tally_events(pa.concat_tables(part), scope) for part in parts)


def _read_on_spark(
    pieces: list[LogPiece], scope: Scope, survey: Survey, workers: "SparkWorkers"
) -> _Count:
    """One pass surveys the log, and each count is another, which brings a reader's events together."""

    def survey_of(some: Iterator[LogPiece]) -> Survey:
        for _ in read_events(scope, part := Survey(), some):
            pass
        return part

    def count(scope: Scope, batches: Iterator[pa.Table]) -> Tally:
        readers = whole_readers(batches, ["user"], _BYTES_AT_ONCE)
        return Tally.of(tally_events(events, scope) for events in readers)

    for part in workers.gather(pieces, survey_of):
        survey.add(part)
    by_user = partial(workers.gather_by_user, pieces, partial(read_events, scope, Survey()))
    return lambda scope: Tally.of(by_user(scope.schema, partial(count, scope)))


def _tally(count: _Count, scope: Scope, is_ours: bool) -> Tally:
    """Only the whole log shows how it names arms, and whether readers in several are few."""
    tally = count(scope)
    names_arms_once = tally.total.impressions <= (1 + _FEW) * tally.total.users
    if names_arms_once and tally.noted[NO_ARM] and not is_ours:
        tally = count(scope := replace(scope, carries_arms=True))
    if (strays := tally.noted[IN_SEVERAL_ARMS]) > _FEW * (tally.total.users + strays):
        tally = count(replace(scope, keeps_strays=True))
    return tally


def _parse_shares(pairs: Sequence[str]) -> dict[str, float]:
    """From `--share ARM=X`."""
    shares: dict[str, float] = {}
    for pair in pairs:
        name, _, number = pair.rpartition("=")
        try:
            share = float(number)
        except ValueError:
            share = 0
        if not name.strip() or not 0 < share < 1:
            raise InputError(
                f"--share {pair} is not ARM=X, with a fraction between 0 and 1. "
                "For a tenth of readers, give --share new=0.1."
            )
        if shares.setdefault(arm_key(name), share) != share:
            raise InputError(f"--share names {name} twice. Give each arm one share.")
    if sum(shares.values()) > 1.02:  # Three thirds may be given as 0.34 each.
        raise InputError(f"the shares add up to {sum(shares.values()):g}. Give at most 1 in all.")
    return shares


def _choose_experiment(survey: Survey, wanted: str | None, log: EventLog[FileSource]) -> str:
    arms, name = survey.experiments(), log.events.name
    if not arms:
        raise InputError(
            f"{name} has no impression with an arm.\nCheck that the experiment has begun, or name "
            "the right column with --column arm=NAME."
        )
    if wanted is not None and wanted not in arms:
        ids = listing(sorted(filter(None, arms)))
        raise InputError(f"--experiment {wanted}: {name} has no such id. It has {ids or 'none'}.")

    def lateness(id: str) -> tuple[bool, float]:
        rows = sum(count for cells, count in survey.arms.items() if cells.experiment == id)
        # In a service's log, one with a single arm may stem from a made-up request_id.
        # Unlike the latest time, the mean is hardly moved by one event with a wrong date.
        return log.is_ours and arms[id] > 1, survey.seconds[id] / rows

    return max(sorted(arms), key=lateness) if wanted is None else wanted


def _plan_of(
    survey: Survey,
    experiment: str,
    tally: Tally,
    control: str,
    option_shares: Mapping[str, float],
    is_ours: bool,
) -> Plan:
    """Of the arms that have readers."""
    spellings = {key: Counter[str]() for key in sorted(added(tally.buckets.values()))}
    logged = {key: Counter[float]() for key in spellings}
    for cells, rows in survey.arms.items():
        if cells.experiment == experiment and cells.key in spellings:
            spellings[cells.key][cells.spelling] += rows
            logged[cells.key].update({round(cells.share, 6): rows} if cells.share else {})
    names = {key: max(sorted(own), key=own.__getitem__) for key, own in spellings.items()}
    for option, name in [("--control", control), *(("--share", key) for key in option_shares)]:
        if arm_key(name) not in names:
            raise InputError(
                f"{option} {name}: no reader is in such an arm."
                f"{suggestion(arm_key(name), list(names.values()))}\n"
                f"The arms are: {listing(list(names.values()))}"
            )
    if len(names) == 1:
        raise InputError(
            f"all readers are in the arm {control}, so there is nothing to compare.\n"
            "If the experiment has only just begun, look again later. Otherwise check the column arm."
        )

    plan = Plan(arm_key(control), names, dict(option_shares), experiment)
    plan.is_served_here = bool(experiment and set(names) == set(SERVED_ARMS) and logged["control"])
    for own in spellings.values():
        if len(own) > 1:
            plan.notes.append(f"The spellings {listing(sorted(own))} are taken as one arm.")
    if others := sorted(id or "(no id)" for id in survey.experiments() if id != experiment):
        plan.notes.append(
            f"The log holds {len(others) + 1} experiments, and only "
            f"{experiment or 'that with no id'} is judged. By default that is the latest, and "
            f"--experiment takes another: {listing(others)}."
        )
    if not option_shares:
        _take_logged_shares(plan, logged, is_ours)
    plan.shares = _filled_up(plan.shares, names)
    return plan


def _take_logged_shares(plan: Plan, logged: Mapping[str, Counter[float]], is_ours: bool) -> None:
    for key, shares in logged.items():
        if len(shares) > 1 and not is_ours:  # The service never changes an experiment's share.
            plan.problems.append(
                f"The planned share of {plan.names[key]} changed during the experiment, between "
                f"{min(shares):g} and {max(shares):g}, so the arms' readers come from different days."
            )
            return
    plan.shares = {key: shares.most_common(1)[0][0] for key, shares in logged.items() if shares}
    if len(plan.shares) == len(logged) and (total := sum(plan.shares.values())) < 0.99:
        plan.notes.append(
            f"The arms' planned shares add up to {total:.0%}. "
            "If another arm ran, it is missing from this log."
        )


def _filled_up(known: Mapping[str, float], names: Mapping[str, str]) -> dict[str, float]:
    """Arms with no share of their own divide the rest equally."""
    rest = 1 - sum(known.values())
    others = [names[key] for key in names if key not in known]
    if others and rest < 1e-6:
        raise InputError(
            f"the shares leave no readers for {listing(others)}. Give --share for each arm."
        )
    shares = {key: known.get(key) or rest / len(others) for key in names}
    return {key: share / sum(shares.values()) for key, share in shares.items()}


def _add_command(found: Experiment, production: Place | None) -> None:
    """The `promote` that ends an experiment of `bigfair serve` as the decision says."""
    folder = None if production is None else Location.of(production)
    if folder is None:
        model, place = "CANDIDATE_MODEL", "PRODUCTION_FOLDER"
        found.notes.append("Give --production FOLDER to have the command's paths filled in.")
    elif (running := Production.read(folder).experiment) and running.id == found.experiment:
        model, place = str(running.candidate), str(folder)
    else:  # Here --back would withdraw whatever has been promoted since.
        found.notes.append(f"{folder} is not running this experiment, so no command is given.")
        return
    winner = found.arm if found.decision == "ship" else found.control
    target = model if winner.lower() == "candidate" else "--back"
    found.command = shlex.join(["bigfair", "promote", target, "--to", place])
