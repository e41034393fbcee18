"""Reading an experiment's log: the events of any log, and the arms that its rows name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.options import column_pairs, listed, plain_name
from bigfair.core.ragged import Array
from bigfair.evaluate.options import ExperimentOptions
from bigfair.evaluate.plan import DAY, day_texts
from bigfair.events.impressions import UNNAMED, names_for
from bigfair.events.log import LOG_ROLES, EventLog, FileSource, log_roles, read_log_rows
from bigfair.events.rules import CheckedEvents, EventRules
from bigfair.events.times import day_number
from bigfair.inputs.files import PARQUET, NamedFile
from bigfair.inputs.reader import footer_of, pieces_of
from bigfair.inputs.roles import Roles, parse_columns, places_of, refuse_absent, segment_role
from bigfair.inputs.rows import (
    Rows,
    each_distinct,
    floats_of,
    names_of,
    plain_value,
    reasons_of,
    segment_names,
    segment_values,
    text_of,
    values_of,
)
from bigfair.signals.totals import MICROSECONDS_PER_DAY

NO_LENGTH = 2**62  # It sorts after every history length.
MOST_ARMS = 1_000
SERVED_ARMS = ("control", "candidate")  # those of `bigfair serve`
IGNORED = ""  # the key of every arm that --ignore-arm names

_OF_VIEWS = ("arm", "history_length", "arm_share", "experiment")
_NAMES_OF_A_TEST = [
    f"{test}{ending}"
    for test in ("experiment", "exp", "ab_test", "test")
    for ending in ("_id", "_name", "_key")
]
# Those of feature-flag tools among them. Each may also mean something else.
_MAY_NAME_A_TEST = re.compile(
    r"ab|expt?|(ab|split)?tests?|(feature)?flag(key|name|id)|feature(flag|key|name)"
)
_NO_ARM = ("", "\\N", "<NA>", "(not set)")  # `None` or `null` may well be an arm's name.
_BYTES_IN_A_ROW = 40

LogPiece = tuple[NamedFile, range | None, Roles, EventRules]


class ArmRows(BaseModel):
    """The rows that name one arm of one experiment."""

    spellings: Counter[str] = Counter()
    shares: Counter[float] = Counter()
    seconds: int = 0  # the sum of their times


class Survey(BaseModel):
    """What a log shows besides its events: its arms, and an account of its rows. Surveys add up."""

    rows: int = 0
    rejected: Counter[str] = Counter()
    first_rejected: dict[str, Any] | None = None
    noted: Counter[str] = Counter()
    experiments: dict[str, dict[str, ArmRows]] = {}  # by id, "" for none, and by `arm_key`

    @classmethod
    def of(cls, rows: Rows, noted: Counter[str]) -> "Survey":
        rejected = rows.rejected()
        first = next(iter(rejected[:1].to_pylist()), None)
        return cls(rows=len(rows), rejected=reasons_of(rejected), first_rejected=first, noted=noted)

    def add(self, other: "Survey") -> None:
        self.rows += other.rows
        self.rejected += other.rejected
        self.noted += other.noted
        firsts = filter(None, [self.first_rejected, other.first_rejected])
        self.first_rejected = min(firsts, key=lambda row: (row["file"], row["line"]), default=None)
        for experiment, arms in other.experiments.items():
            for key, rows in arms.items():
                self.add_rows(experiment, key, rows)

    def add_rows(self, experiment: str, key: str, rows: ArmRows) -> None:
        arms = self.experiments.setdefault(experiment, {})
        known = arms.setdefault(key, ArmRows())
        known.spellings += rows.spellings
        known.shares += rows.shares
        known.seconds += rows.seconds
        if max(len(arms), len(self.experiments)) > MOST_ARMS:
            role = "arm" if len(arms) > MOST_ARMS else "experiment"
            raise InputError(
                f"the column {role} has more than the limit of {MOST_ARMS:,} distinct values.\n"
                f"Name the right one with --column {role}=NAME."
            )


def arm_key(name: str) -> str:
    """`New` and `new ` are one arm, as are `1` and `1.0`, and two ways to encode an accent."""
    text = unicodedata.normalize("NFKC", name).strip()
    return (plain_value(text) or text).casefold()


def open_log(events: str, clicks: str | None, options: ExperimentOptions) -> EventLog[FileSource]:
    """It refuses, from the files' first rows, a log whose columns cannot tell an experiment."""
    given = parse_columns(column_pairs(options.column), [*LOG_ROLES, *_OF_VIEWS])
    roles, click_roles = log_roles(options, given, clicks is not None)
    roles = replace(
        roles.making_optional(_OF_VIEWS),
        aliases={"experiment": [*_NAMES_OF_A_TEST, "ab_test"]},
        numeric=["history_length", "arm_share"],
        segments=segment_names(listed(options.by), "--by"),
    )
    log = EventLog(
        FileSource.of(events, "events", roles, options.encoding),
        None if clicks is None else FileSource.of(clicks, "clicks", click_roles, options.encoding),
        options,
    )
    log.refuse_if_unclear()
    if not any(roles.matches("arm", header.names) for header in log.events.headers()):
        Roles(["arm"], given=given).find(log.events.head.names, events)  # which names what it lacks
    refuse_absent([name for name in roles.segments if name != DAY], log.events.headers(), "--by")
    if log.clicks_only or (log.all_clicks and "news_id" not in log.events.head):
        raise InputError(
            f"{events} does not tell clicks from views, and an experiment needs both.\n"
            "Give --column clicked=NAME, or --clicks TABLE, or --column event=NAME with "
            "--view-event and --click-event. Its columns are: "
            + ", ".join(log.events.head.names)[:300]
        )
    if "experiment" not in log.events.head and not log.is_ours:
        _refuse_unnamed_tests(log.events)
    log.refuse_if_hopeless(log.most_rejected(options.max_rejected))
    return log


def _refuse_unnamed_tests(events: FileSource) -> None:
    """Tests that were pooled would lend each other their effects."""
    asked = events.roles.asked_names
    for name in events.head.names:
        is_record = any(each.startswith(f"{name}.") for each in events.head.names)
        may_name = _MAY_NAME_A_TEST.fullmatch(plain_name(name.rpartition(".")[2]))
        if (may_name or "experiment" in name.lower()) and not (is_record or places_of(name, asked)):
            raise InputError(
                f"{events.name}: the column {name} may tell several tests apart.\nIf so, give "
                f"--column experiment={name}. To judge all its values together, give --by {name}."
            )


def files_of(log: EventLog[FileSource]) -> list[NamedFile]:
    return [file for table, _ in log.tables() for file in table.files.values()]


def pieces_to_read(log: EventLog[FileSource]) -> list[LogPiece]:
    return [
        (file, groups, table.roles, rules)
        for table, rules in log.tables()
        for file in table.files.values()
        for groups in pieces_of(file)
    ]


def about_how_many_rows(log: EventLog[FileSource]) -> int:
    def rows(file: NamedFile) -> int:
        if file.format == PARQUET:
            return int(footer_of(file).num_rows)
        packing = 5 if file.name.endswith(".gz") else 1
        return packing * file.size // _BYTES_IN_A_ROW

    return sum(map(rows, files_of(log)))


@dataclass(frozen=True)
class ArmReader:
    since: int
    until: float
    segments: Sequence[str]
    ignored: Collection[str]

    @classmethod
    def of(cls, log: EventLog[FileSource], options: ExperimentOptions) -> "ArmReader":
        since, until = day_number(options.since, "--since"), day_number(options.until, "--until")
        ignored = {arm_key(name) for name in listed(options.ignore_arm)}
        return cls(
            since or 0, np.inf if until is None else until, log.events.roles.segments, ignored
        )

    @property
    def schema(self) -> pa.Schema:
        """Ids are hashes. A row that is no event only tells its reader's arm."""
        numbers = ["user", "impression", "news", "time", "history_length"]
        flags = ["logged_out", "is_event", "clicked", "click_alone"]
        texts = ["arm", "experiment", *map(segment_role, self.segments)]
        kinds = ((numbers, pa.int64()), (flags, pa.bool_()), (texts, pa.string()))
        return pa.schema([(name, kind) for names, kind in kinds for name in names])

    def read(self, pieces: Iterable[LogPiece], survey: Survey) -> Iterator[pa.Table]:
        """Tables of `schema`. All else that the rows show goes into the survey."""
        for file, groups, roles, rules in pieces:
            for checked in map(rules.check, read_log_rows(file, roles, groups)):
                yield self._events(checked, survey)

    def survey(self, pieces: Iterable[LogPiece]) -> Survey:
        survey = Survey()
        for _ in self.read(pieces, survey):
            pass
        return survey

    def _events(self, checked: CheckedEvents, survey: Survey) -> pa.Table:
        rows, time = checked.rows, checked.times.fill_null(0).to_numpy()
        spelled = pc.if_else(checked.click_alone, None, _arms(rows))
        arms = each_distinct(spelled, self._key, pa.string())
        is_placed = pc.and_(checked.users.is_valid(), checked.times.is_valid())
        matters = pc.or_(checked.sound, pc.and_(arms.is_valid(), is_placed))
        rows, lengths = _history_lengths(rows, checked.sound)
        rows, shares = _shares(rows, matters)
        if rows.is_ours:
            is_foreign = pc.invert(pc.is_in(spelled, pa.array([*SERVED_ARMS, None])))
            rows = rows.reject(is_foreign, "an arm that the service never had")
        keep = np.asarray(pc.and_(matters, rows.reasons.is_null()))
        survey.add(Survey.of(rows, checked.noted))

        logged_out, names = np.asarray(checked.users.is_null()), names_for(checked.impressions)
        columns = {
            "user": np.where(
                logged_out, np.where(names == UNNAMED, time, names), _hashes(checked.users)
            ),
            "impression": names,
            "news": _hashes(checked.news),
            "time": time,
            "history_length": lengths,
            "logged_out": logged_out,
            "is_event": checked.sound,
            "clicked": checked.clicked,
            "click_alone": checked.click_alone,
            "arm": arms,
            "experiment": values_of(rows, "experiment").fill_null(""),
        }
        for name in self.segments:
            is_day = name == DAY and segment_role(name) not in rows
            columns[segment_role(name)] = day_texts(time) if is_day else segment_values(rows, name)
        events = pa.table(columns, self.schema)
        shares = pc.if_else(time >= self.since * MICROSECONDS_PER_DAY, shares, None)
        named = events.append_column("spelled", spelled).append_column("share", shares)
        _survey_arms(named.filter(keep & (time // MICROSECONDS_PER_DAY < self.until)), survey)
        return events.filter(keep)

    def _key(self, name: str) -> str:
        return IGNORED if (key := arm_key(name)) in self.ignored else key


def _hashes(ids: pa.Array) -> Array:
    return hash_text(ids.fill_null("")).view(np.int64)


def _arms(rows: Rows) -> pa.Array:
    """An arm is text, whatever it spells."""
    texts = (names_of if pa.types.is_floating(rows["arm"].type) else text_of)(rows, "arm")
    return each_distinct(texts, lambda x: None if x.strip() in _NO_ARM else x.strip(), pa.string())


def _history_lengths(rows: Rows, matters: pa.Array) -> tuple[Rows, Array]:
    column = rows["history_length"]
    is_plain = pa.types.is_integer(column.type) or column.null_count == len(column)
    numbers = (
        column.cast(pa.float64(), safe=False) if is_plain else floats_of(rows, "history_length")
    )
    lengths = numbers.fill_null(-1).to_numpy()
    is_count = (lengths >= 0) & (lengths < NO_LENGTH) & (np.floor(lengths) == lengths)
    is_given = (column if is_plain else names_of(rows, "history_length")).is_valid()
    is_unsound = pc.and_(matters, pc.and_not(is_given, is_count))
    rows = rows.reject(is_unsound, "a history_length that is no count")
    return rows, np.where(is_count, lengths, NO_LENGTH).astype(np.int64)


def _shares(rows: Rows, matters: pa.Array) -> tuple[Rows, pa.Array]:
    shares = floats_of(rows, "arm_share")
    shares = pc.if_else(pc.is_nan(shares), None, shares)
    is_unsound = pc.or_(pc.less_equal(shares, 0), pc.greater(shares, 1)).fill_null(False)
    reason = "an arm_share that is no share of readers (give it as a fraction, as in 0.1)"
    return rows.reject(pc.and_(matters, is_unsound), reason), shares


def _survey_arms(events: pa.Table, survey: Survey) -> None:
    keys = ["experiment", "arm", "spelled", "share"]
    named = events.select(keys).append_column("seconds", pc.divide(events["time"], 10**6))
    named = named.filter(pc.not_equal(named["arm"], IGNORED))
    sums = [("seconds", "sum"), ([], "count_all")]
    for group in named.group_by(keys, use_threads=False).aggregate(sums).to_pylist():
        count, share = group["count_all"], group["share"]
        found = ArmRows(
            spellings=Counter({group["spelled"]: count}),
            shares=Counter({round(share, 6): count} if share else {}),
            seconds=group["seconds_sum"],
        )
        survey.add_rows(group["experiment"], group["arm"], found)
