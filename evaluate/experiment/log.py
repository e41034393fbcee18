"""Reading an experiment's log: the events of any log, and the arms that its rows name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from bigfair.inputs.reader import footer_of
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


class ArmCells(NamedTuple):
    """What a row says of its arm."""

    experiment: str  # "" for none
    key: str  # from `arm_key`
    spelling: str
    share: float | None


class Survey(BaseModel):
    """What a log shows besides its events: its arms, and an account of its rows. Surveys add up."""

    rows: int = 0
    rejected: Counter[str] = Counter()
    first_rejected: dict[str, Any] = {}
    noted: Counter[str] = Counter()
    arms: Counter[ArmCells] = Counter()  # the rows that say so
    seconds: Counter[str] = Counter()  # for each experiment, the sum of those rows' times

    def add(self, other: "Survey") -> None:
        self.rows += other.rows
        self.rejected += other.rejected
        self.noted += other.noted
        self.arms.update(other.arms)
        self.seconds.update(other.seconds)
        firsts = filter(None, [self.first_rejected, other.first_rejected])
        self.first_rejected = min(firsts, key=lambda row: (row["file"], row["line"]), default={})
        if max([len(arms := self.experiments()), *arms.values()]) > MOST_ARMS:
            role = "experiment" if len(arms) > MOST_ARMS else "arm"
            raise InputError(
                f"the column {role} has more than the limit of {MOST_ARMS:,} distinct values.\n"
                f"Name the right one with --column {role}=NAME."
            )

    def experiments(self) -> Counter[str]:
        """How many arms each has."""
        return Counter(id for id, _ in {(each.experiment, each.key) for each in self.arms})


@dataclass(frozen=True)
class Scope:
    """What is read and counted."""

    since: int  # the first day
    until: float  # the day after the last. Clicks on earlier impressions count even then.
    segments: Sequence[str]
    ignored_arms: Collection[str]
    cold_threshold: int
    view_gap: int
    # Only the whole log tells these.
    experiment: str = ""
    carries_arms: bool = False  # whether a view with no arm has its reader's latest
    keeps_strays: bool = False  # whether readers in several arms count, in the first that they saw

    @classmethod
    def of(cls, log: EventLog[FileSource], options: ExperimentOptions) -> "Scope":
        until = day_number(options.until, "--until")
        return cls(
            since=day_number(options.since, "--since") or 0,
            until=np.inf if until is None else until,
            segments=log.events.roles.segments,
            ignored_arms={arm_key(name) for name in listed(options.ignore_arm)},
            cold_threshold=options.cold_threshold,
            view_gap=round(log.view_gap() * 10**6),
        )

    @property
    def schema(self) -> pa.Schema:
        """Of the events. Ids are hashes. A row that is no event only tells its reader's arm."""
        numbers = ["user", "impression", "news", "time", "history_length"]
        flags = ["logged_out", "is_event", "clicked", "click_alone"]
        texts = ["arm", "experiment", *map(segment_role, self.segments)]
        kinds = ((numbers, pa.int64()), (flags, pa.bool_()), (texts, pa.string()))
        return pa.schema([(name, kind) for names, kind in kinds for name in names])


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


def about_how_many_rows(file: NamedFile) -> int:
    if file.format == PARQUET:
        return int(footer_of(file).num_rows)
    packing = 5 if file.name.endswith(".gz") else 1
    return packing * file.size // _BYTES_IN_A_ROW


def read_events(scope: Scope, survey: Survey, pieces: Iterable[LogPiece]) -> Iterator[pa.Table]:
    """Tables of the scope's schema. All else that the rows show goes into the survey."""
    for file, groups, roles, rules in pieces:
        for rows in read_log_rows(file, roles, groups):
            yield _events(rules.check(rows), scope, survey)


def _events(checked: CheckedEvents, scope: Scope, survey: Survey) -> pa.Table:
    def key_of(name: str) -> str:
        return IGNORED if (key := arm_key(name)) in scope.ignored_arms else key

    rows, time = checked.rows, checked.times.fill_null(0).to_numpy()
    spellings = pc.if_else(checked.click_alone, None, _arms(rows))
    arms = each_distinct(spellings, key_of, pa.string())
    is_placed = pc.and_(checked.users.is_valid(), checked.times.is_valid())
    matters = pc.or_(checked.sound, pc.and_(arms.is_valid(), is_placed))
    rows, lengths = _history_lengths(rows, checked.sound)
    rows, shares = _shares(rows, matters)
    if rows.is_ours:
        is_foreign = pc.invert(pc.is_in(spellings, pa.array([*SERVED_ARMS, None])))
        rows = rows.reject(is_foreign, "an arm that the service never had")
    keep = np.asarray(pc.and_(matters, rows.reasons.is_null()))

    logged_out, names = np.asarray(checked.users.is_null()), names_for(checked.impressions)
    users = np.where(logged_out, np.where(names == UNNAMED, time, names), _hashes(checked.users))
    columns = {
        "user": users,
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
    for name in scope.segments:
        is_day = name == DAY and segment_role(name) not in rows
        columns[segment_role(name)] = day_texts(time) if is_day else segment_values(rows, name)
    day = time // MICROSECONDS_PER_DAY
    cells = [columns["experiment"], arms, spellings, pc.if_else(day >= scope.since, shares, None)]
    named = pa.table([*cells, time // 10**6], [*ArmCells._fields, "seconds"])
    survey.add(_survey_of(rows, checked.noted, named.filter(keep & (day < scope.until))))
    return pa.table(columns, scope.schema).filter(keep)


def _survey_of(rows: Rows, noted: Counter[str], named: pa.Table) -> Survey:
    """`named` has the `ArmCells` and the time of each row that counts."""
    rejected = rows.rejected()
    first = rejected[:1].to_pylist()[0] if rejected else {}
    survey = Survey(
        rows=len(rows), rejected=reasons_of(rejected), first_rejected=first, noted=noted
    )
    arms = named.filter(pc.field("key") != IGNORED).group_by(ArmCells._fields, use_threads=False)
    for group in arms.aggregate([("seconds", "sum"), ([], "count_all")]).to_pylist():
        survey.arms[ArmCells(*(group[name] for name in ArmCells._fields))] = group["count_all"]
        survey.seconds[group["experiment"]] += group["seconds_sum"]
    return survey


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
    column, shares = rows["arm_share"], floats_of(rows, "arm_share")
    shares = pc.if_else(pc.is_nan(shares), None, shares)
    is_given = (
        shares if pa.types.is_floating(column.type) else names_of(rows, "arm_share")
    ).is_valid()
    is_share = pc.and_(pc.greater(shares, 0), pc.less_equal(shares, 1)).fill_null(False)
    is_unsound = pc.and_not(is_given, is_share)
    reason = "an arm_share that is no share of readers (give it as a fraction, as in 0.1)"
    return rows.reject(pc.and_(matters, is_unsound), reason), shares
