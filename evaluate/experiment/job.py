"""Analysing an experiment: which one of a log is judged, what its plan was, and counting it."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.options import column_pairs
from bigfair.evaluate.experiment.decision import Plan, decide
from bigfair.evaluate.experiment.log import (
    SERVED_ARMS,
    ArmReader,
    LogPiece,
    Survey,
    about_how_many_rows,
    arm_key,
    pieces_to_read,
)
from bigfair.evaluate.experiment.results import Experiment
from bigfair.evaluate.experiment.tally import (
    IN_SEVERAL_ARMS,
    NO_ARM,
    Tally,
    TallyScope,
    tally_events,
)
from bigfair.evaluate.options import ExperimentOptions
from bigfair.evaluate.workers import LocalWorkers, workers_for
from bigfair.events.impressions import whole_readers
from bigfair.events.log import EventLog, FileSource
from bigfair.inputs.roles import suggestion
from bigfair.inputs.rows import refuse_malformed
from bigfair.report.findings import listing
from bigfair.store.location import Location
from bigfair.store.production import Production

if TYPE_CHECKING:
    from bigfair.evaluate.spark import SparkWorkers

ROWS_AT_ONCE = 500_000

_BYTES_AT_ONCE = 32 * 2**20
_ROWS_IN_AN_IMPRESSION = 5  # for the limit, which `evaluate` sets in impressions
_FEW = 0.01  # of readers

_Count = Callable[[TallyScope], list[Tally]]  # each of some whole readers


def analyze(log: EventLog[FileSource], options: ExperimentOptions) -> Experiment:
    shares, name = _parse_shares(column_pairs(options.share)), log.events.name
    reader, gap, survey = ArmReader.of(log, options), round(log.view_gap() * 10**6), Survey()
    pieces, rows = pieces_to_read(log), about_how_many_rows(log)
    with workers_for(options.master, rows // _ROWS_IN_AN_IMPRESSION) as workers:
        if isinstance(workers, LocalWorkers):
            count = _read_here(reader, pieces, survey, rows // ROWS_AT_ONCE + 1)
        else:
            count = _read_on_spark(reader, pieces, survey, workers)
        most = log.most_rejected(options.max_rejected)
        refuse_malformed(name, survey.rejected, survey.rows, survey.first_rejected or {}, most)
        chosen = _choose_experiment(survey, options.experiment, name, log.is_ours)
        scope = TallyScope(
            chosen, reader.since, options.cold_threshold, reader.segments, gap, reader.until
        )
        tally = _tally(count, scope, log.is_ours)
    noted = dict(sorted((survey.noted + tally.noted).items()))
    if not tally.buckets:
        raise InputError(
            f"{name} has no impression of a logged-in reader in an arm.\n"
            + "".join(f"  {count:,} × {what}\n" for what, count in noted.items())
            + "Check --column user_id, --anonymous and --since."
        )
    arms = sorted({arm for by_arm in tally.buckets.values() for arm in by_arm})
    plan = _plan_of(survey, chosen, arms, options.control, shares, log.is_ours)
    found = decide(tally, plan, options.cold_threshold)
    found.data, found.rows, found.noted = name, survey.rows, noted
    found.rejected = dict(sorted(survey.rejected.items()))
    folder = None if options.production is None else Location.of(options.production)
    return _with_command(found, folder) if plan.is_served_here else found


def _read_here(reader: ArmReader, pieces: list[LogPiece], survey: Survey, count: int) -> _Count:
    """It reads the log once, into the survey and into shares that each have whole readers."""
    shares: list[list[pa.Table]] = [[] for _ in range(count)]
    for events in reader.read(pieces, survey):
        places = events["user"].to_numpy() % count
        for place, share in enumerate(shares):
            share.append(events.filter(places == place))
    return lambda scope: [tally_events(pa.concat_tables(share), scope) for share in shares if share]


def _read_on_spark(
    reader: ArmReader, pieces: list[LogPiece], survey: Survey, workers: "SparkWorkers"
) -> _Count:
    """One pass surveys the log, and each count is another, which brings a reader's events together."""
    for part in workers.gather(pieces, reader.survey):
        survey.add(part)

    def count(scope: TallyScope, batches: Iterator[pa.Table]) -> Tally:
        readers = whole_readers(batches, ["user"], _BYTES_AT_ONCE)
        return Tally.of(tally_events(events, scope) for events in readers)

    read = partial(reader.read, survey=Survey())
    return lambda scope: workers.gather_by_user(pieces, read, reader.schema, partial(count, scope))


def _tally(count: _Count, scope: TallyScope, is_ours: bool) -> Tally:
    """Only the whole log shows how it names arms, and whether readers in several are few."""
    tally = Tally.of(count(scope))
    names_arms_once = tally.total().impressions <= (1 + _FEW) * tally.total().users
    if names_arms_once and tally.noted[NO_ARM] and not is_ours:
        tally = Tally.of(count(scope := replace(scope, carries_arms=True)))
    if (strays := tally.noted[IN_SEVERAL_ARMS]) > _FEW * (tally.total().users + strays):
        tally = Tally.of(count(replace(scope, keeps_strays=True)))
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


def _choose_experiment(survey: Survey, wanted: str | None, log: str, is_ours: bool) -> str:
    if not survey.experiments:
        raise InputError(
            f"{log} has no impression with an arm.\nCheck that the experiment has begun, or name "
            "the right column with --column arm=NAME."
        )
    if wanted is None:

        def lateness(id: str) -> tuple[bool, float]:
            # Unlike the latest time, the mean is hardly moved by one event with a wrong date.
            arms = survey.experiments[id].values()
            mean = sum(rows.seconds for rows in arms) / sum(rows.spellings.total() for rows in arms)
            # In a service's log, one with a single arm may stem from a made-up request_id.
            return is_ours and len(arms) > 1, mean

        return max(sorted(survey.experiments), key=lateness)
    if wanted not in survey.experiments:
        ids = listing(sorted(filter(None, survey.experiments)))
        raise InputError(f"--experiment {wanted}: {log} has no such id. It has {ids or 'none'}.")
    return wanted


def _plan_of(
    survey: Survey,
    experiment: str,
    counted: Sequence[str],
    control: str,
    option_shares: Mapping[str, float],
    is_ours: bool,
) -> Plan:
    """`counted` are the arms that have readers."""
    arms = survey.experiments[experiment]
    names = {
        key: max(sorted(arms[key].spellings), key=arms[key].spellings.__getitem__)
        for key in sorted(counted)
    }
    for option, key in [
        ("--control", arm_key(control)),
        *(("--share", key) for key in option_shares),
    ]:
        if key not in names:
            raise InputError(
                f"{option} {control if option == '--control' else key}: no reader is in such an arm."
                f"{suggestion(key, list(names.values()))}\n"
                f"The arms are: {listing(list(names.values()))}"
            )
    if len(names) == 1:
        raise InputError(
            f"all readers are in the arm {control}, so there is nothing to compare.\n"
            "If the experiment has only just begun, look again later. Otherwise check the column arm."
        )

    notes = [
        f"The spellings {listing(sorted(arms[key].spellings))} are taken as one arm."
        for key in names
        if len(arms[key].spellings) > 1
    ]
    if len(survey.experiments) > 1:
        others = listing(sorted(id or "(no id)" for id in survey.experiments if id != experiment))
        notes.append(
            f"The log holds {len(survey.experiments)} experiments, and only "
            f"{experiment or 'that with no id'} is judged. By default that is the latest, and "
            f"--experiment takes another: {others}."
        )
    # The service never changes an experiment's share.
    usual = {key: dict(arms[key].shares.most_common(1 if is_ours else None)) for key in names}
    logged = {} if option_shares else {key: shares for key, shares in usual.items() if shares}
    problems = [
        f"The planned share of {names[key]} changed during the experiment, between "
        f"{min(shares):g} and {max(shares):g}, so the arms' readers come from different days."
        for key, shares in logged.items()
        if len(shares) > 1
    ]
    known = option_shares or ({} if problems else {key: max(each) for key, each in logged.items()})
    if logged and len(known) == len(names) and (total := sum(known.values())) < 0.99:
        notes.append(
            f"The arms' planned shares add up to {total:.0%}. "
            "If another arm ran, it is missing from this log."
        )
    is_served_here = (
        bool(experiment) and set(names) == set(SERVED_ARMS) and bool(arms["control"].shares)
    )
    shares = _filled_up(known, names)
    return Plan(arm_key(control), names, shares, experiment, is_served_here, notes, problems[:1])


def _filled_up(known: Mapping[str, float], names: Mapping[str, str]) -> dict[str, float]:
    """Arms with no share of their own divide the rest equally."""
    rest, others = 1 - sum(known.values()), [key for key in names if key not in known]
    if others and rest < 1e-6:
        raise InputError(
            f"the shares leave no readers for {listing([names[key] for key in others])}. "
            "Give --share for each arm."
        )
    shares = {key: known.get(key) or rest / len(others) for key in names}
    return {key: share / sum(shares.values()) for key, share in shares.items()}


def _with_command(found: Experiment, folder: Location | None) -> Experiment:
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
