"""Reading an experiment's log by the rules of `etl events`, and accounting for every row of it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.keywords import column_pairs, listed
from bigfair.core.ragged import Array
from bigfair.evaluate.experiment.survey import ArmRows, Survey, arm_key
from bigfair.evaluate.options import ExperimentOptions
from bigfair.evaluate.sources.segments import DAY
from bigfair.inputs.event_types import EventTypes, types_of
from bigfair.inputs.files import JSON_LINES, PARQUET, NamedFile, list_files
from bigfair.inputs.numbers import numbers_of
from bigfair.inputs.parquet import footer_of
from bigfair.inputs.roles import Header, Roles, parse_columns, refuse_unmatched, segment_role
from bigfair.inputs.rows import Rows
from bigfair.inputs.segments import refuse_absent, segment_names, segment_values
from bigfair.inputs.tables import pieces_of, read_rows
from bigfair.inputs.times import UNREADABLE_TIME, check_time_format, day_number, times_of
from bigfair.inputs.values import WHOLE_AS_FLOAT, each_distinct, flags_of, ids_of
from bigfair.store.service_log import CLICK_ALONE

MICROSECONDS_PER_DAY = 86_400 * 10**6
NO_LENGTH = 2**62  # It sorts after every history length.

_REQUIRED, _OF_CLICKS = ("user_id", "news_id", "time"), ("impression_id", "clicked")
_OF_VIEWS = ("arm", "history_length", "arm_share", "experiment")
_BYTES_IN_A_ROW = 40
_NO_CLICKS = "rows of the click log that are no clicks"

Piece = tuple[NamedFile, range | None, bool]  # and whether it is of the log of clicks


class EventLog:
    """It refuses, from the files' first rows, a log whose columns cannot tell an experiment."""

    def __init__(self, events: str, clicks: str | None, options: ExperimentOptions) -> None:
        check_time_format(options.time_format)
        segments = segment_names(listed(options.by), "--by")
        self.name, self.segments = events, segments
        self.files = list_files(events)
        self.click_files = [] if clicks is None else list_files(clicks)
        roles = [*_REQUIRED, *_OF_CLICKS, "event", *_OF_VIEWS]
        self._given = parse_columns(column_pairs(options.column), roles)
        self._types = EventTypes.of(listed(options.view_event), listed(options.click_event))
        self._time_format, self._until = options.time_format, day_number(options.until, "--until")
        self.since = day_number(options.since, "--since") or 0
        self._anonymous = [
            re.sub(WHOLE_AS_FLOAT, r"\1", each) for each in listed(options.anonymous)
        ]

        if (head := next(self._heads(False), None)) is None:
            raise InputError(f"{events} holds no rows. Check that it is the right table.")
        refuse_unmatched(self._given, itertools.chain(self._headers(False), self._headers(True)))
        if not any("arm" in rows.table.column_names for rows in self._heads(False)):
            Roles(["arm"], given=self._given).find(head.names, events)  # which names what it lacks
        refuse_absent([name for name in segments if name != DAY], self._headers(False), "--by")
        self._require_views_and_clicks(head)
        self._has_labels = "clicked" in head.table.column_names
        self._has_ids = "impression_id" in head.table.column_names

    def _headers(self, of_clicks: bool) -> Iterator[Header]:
        return (Header(self._roles(of_clicks), rows.names) for rows in self._heads(of_clicks))

    def _roles(self, of_clicks: bool) -> Roles:
        given = self._given
        typed = ["event"] if self._types or "event" in given else []
        if of_clicks:
            return Roles(_REQUIRED, [*_OF_CLICKS, *typed], given)
        roles = Roles(
            [*_REQUIRED, *typed],
            [*_OF_CLICKS, *_OF_VIEWS, CLICK_ALONE],
            given,
            numeric=["history_length", "arm_share"],
            segments=self.segments,
        )
        return roles.making_optional(typed) if self.click_files and not self._types.views else roles

    def _rows(self, file: NamedFile, groups: range | None, of_clicks: bool) -> Iterator[Rows]:
        roles = self._roles(of_clicks)
        if file.format == JSON_LINES:  # It leaves out a null, so a file may never name an article.
            roles = roles.making_optional(["news_id"])
        return read_rows(file, roles, groups)

    def _heads(self, of_clicks: bool) -> Iterator[Rows]:
        """The first rows of each file. Those that name no article come last."""
        late = []
        for file in self.click_files if of_clicks else self.files:
            if (rows := next(self._rows(file, None, of_clicks), None)) is None:
                continue
            if "news_id" in rows.table.column_names:
                yield rows
            else:
                late = [rows]
        yield from late

    def _require_views_and_clicks(self, head: Rows) -> None:
        self._roles(False).find(head.names, head.file)
        has = head.table.column_names
        has_clicks = "clicked" in has or bool(self.click_files)
        if "event" in has and not (self._types.views and (has_clicks or self._types.clicks)):
            raise _types_unclear(head, "views, with --view-event, and clicks, with --click-event")
        if "event" not in has and not has_clicks:
            raise InputError(
                f"{self.name} does not tell clicks from views, and an experiment needs both.\n"
                "Give --column clicked=NAME, or --clicks TABLE, or --column event=NAME with "
                f"--view-event and --click-event. Its columns are: {', '.join(head.names)[:300]}"
            )
        clicks = next(self._heads(True), None)
        if clicks and "event" in clicks.table.column_names and not self._types.clicks:
            raise _types_unclear(clicks, "clicks, with --click-event")

    @property
    def schema(self) -> pa.Schema:
        """Of the events that are counted. Ids are hashes."""
        numbers = ["user", "impression", "news", "time", "history_length"]
        flags = ["logged_out", "clicked", "click_alone", "needs_view"]
        texts = ["arm", "experiment", *map(segment_role, self.segments)]
        kinds = ((numbers, pa.int64()), (flags, pa.bool_()), (texts, pa.string()))
        return pa.schema([(name, kind) for names, kind in kinds for name in names])

    def pieces(self) -> list[Piece]:
        tables = ((self.files, False), (self.click_files, True))
        return [(f, groups, of) for files, of in tables for f in files for groups in pieces_of(f)]

    def about_how_many_rows(self) -> int:
        def rows(file: NamedFile) -> int:
            if file.format == PARQUET:
                return int(footer_of(file).num_rows)
            packing = 5 if file.name.endswith(".gz") else 1
            return packing * file.size // _BYTES_IN_A_ROW

        return sum(map(rows, [*self.files, *self.click_files]))

    def read(self, pieces: Iterable[Piece], survey: Survey) -> Iterator[pa.Table]:
        """Tables of `schema`. All else that the rows show goes into the survey."""
        for file, groups, of_clicks in pieces:
            for rows in self._rows(file, groups, of_clicks):
                sound, read = self._checked(rows, of_clicks, survey)
                events = self._events(rows, read)
                is_due = events["time"].to_numpy() >= self.since * MICROSECONDS_PER_DAY
                _survey_arms(rows, events, sound & is_due, survey)
                yield events.filter(sound)

    def _checked(
        self, rows: Rows, of_clicks: bool, survey: Survey
    ) -> tuple[Array, dict[str, Array]]:
        """Whether each row is a sound view or click, and the columns that had to be read to tell."""
        has, noted = rows.table.column_names, Counter[str]()
        if not of_clicks and "news_id" in has and self._has_labels != ("clicked" in has):
            raise InputError(
                f"{rows.file} {'lacks' if self._has_labels else 'has'} the column of clicks, "
                "unlike the first file of events.\nGive all these files the same columns."
            )
        matters, alone = self._by_type(rows, of_clicks, noted)
        news, times = ids_of(rows, "news_id"), times_of(rows, self._time_format)
        noted["events about no article, left out"] = pc.and_(matters, news.is_null()).true_count
        matters = pc.and_(matters, news.is_valid())
        rows = rows.reject(pc.and_(matters, times.is_null()), UNREADABLE_TIME)

        clicked = flags_of(rows, "clicked") if "clicked" in has else pa.repeat(of_clicks, len(rows))
        if clicked.null_count:
            unread = pc.and_(matters, clicked.is_null())
            empty = pc.and_(unread, ids_of(rows, "clicked").is_null())
            rows = rows.reject(
                pc.and_not(unread, empty), "a clicked that is not 0, 1, true or false"
            )
            noted["rows with an empty clicked, taken as non-clicks"] = empty.true_count
        clicked = clicked.fill_null(False)
        if of_clicks:
            noted[_NO_CLICKS] += pc.and_not(matters, clicked).true_count
            matters = pc.and_(matters, clicked)
        lengths, is_count = _history_lengths(rows)
        rows = rows.reject(pc.and_not(matters, is_count), "a history_length that is no count")

        keep = _flags(pc.and_(matters, rows.reasons.is_null()))
        time = times.fill_null(0).to_numpy()
        if self._until is not None:
            due = time < self._until * MICROSECONDS_PER_DAY
            noted["rows from --until on, left out"] = int((keep & ~due).sum())
            keep &= due
        rejected = rows.rejected().select(["reason", "file", "line", "content"]).to_pylist()
        reasons = Counter(row.pop("reason") for row in rejected)
        first = tuple(rejected[0].values()) if rejected else None
        survey.add(Survey(rows=len(rows), rejected=reasons, first_rejected=first, noted=noted))
        flags = {"clicked": _flags(pc.or_(clicked, alone)), "click_alone": _flags(alone)}
        return keep, {"news": _hashes(news), "time": time, "history_length": lengths, **flags}

    def _events(self, rows: Rows, read: dict[str, Array]) -> pa.Table:
        time, users = read["time"], ids_of(rows, "user_id")
        listed = pc.is_in(users, pa.array(self._anonymous, pa.string()))
        logged_out = _flags(pc.or_(users.is_null(), listed))
        ids = ids_of(rows, "impression_id") if self._has_ids else pa.nulls(len(rows), pa.string())
        nameless = _flags(ids.is_null())
        impression = np.where(nameless, time, _hashes(ids))
        arm = each_distinct(ids_of(rows, "arm"), lambda name: arm_key(name) or None, pa.string())
        columns = read | {
            # Logged-out impressions are only counted, so each may go to any task.
            "user": np.where(logged_out, mix(impression).view(np.int64), _hashes(users)),
            "logged_out": logged_out,
            "impression": impression,
            "needs_view": nameless & read["click_alone"],
            "arm": arm,
            "experiment": ids_of(rows, "experiment").fill_null(""),
        }
        columns |= {segment_role(name): _segment(rows, name, time) for name in self.segments}
        return pa.table(columns).select(self.schema.names).cast(self.schema)

    def _by_type(
        self, rows: Rows, of_clicks: bool, noted: Counter[str]
    ) -> tuple[pa.Array, pa.Array]:
        """Whether each row is a view or a click at all, and whether it is a click apart from its view."""
        sound, alone = rows.reasons.is_null(), pa.repeat(of_clicks, len(rows))
        if CLICK_ALONE in rows.table.column_names:
            alone = flags_of(rows, CLICK_ALONE).fill_null(False)
        if "event" not in rows.table.column_names:
            return sound, alone
        is_view, is_click, others = self._types.sort(rows)
        noted.update(others)
        if of_clicks:
            noted[_NO_CLICKS] += pc.and_(sound, is_view).true_count
            return pc.and_(sound, is_click), alone
        return pc.and_(sound, pc.or_(is_view, is_click)), pc.or_(alone, is_click)


def _flags(column: pa.Array | pa.ChunkedArray) -> Array:
    flags: Array = np.array(column.to_numpy(zero_copy_only=False), bool)
    return flags


def _hashes(ids: pa.Array) -> Array:
    return hash_text(ids.fill_null("")).view(np.int64)


def _history_lengths(rows: Rows) -> tuple[Array, pa.Array]:
    """The lengths, and whether each cell is a count or empty."""
    column = rows["history_length"]
    is_plain = pa.types.is_integer(column.type) or column.null_count == len(column)
    numbers = (
        column.cast(pa.float64(), safe=False) if is_plain else numbers_of(rows, "history_length")
    )
    lengths = numbers.fill_null(-1).to_numpy()
    is_count = (lengths >= 0) & (lengths < NO_LENGTH) & (np.floor(lengths) == lengths)
    empty = column.is_null() if is_plain else ids_of(rows, "history_length").is_null()
    return np.where(is_count, lengths, NO_LENGTH).astype(np.int64), pc.or_(
        pa.array(is_count), empty
    )


def _segment(rows: Rows, name: str, time: Array) -> pa.Array:
    if name == DAY and segment_role(name) not in rows.table.column_names:
        return pa.array((time // MICROSECONDS_PER_DAY).astype("datetime64[D]")).cast(pa.string())
    return segment_values(rows, name)


def _survey_arms(rows: Rows, events: pa.Table, sound: Array, survey: Survey) -> None:
    views = sound & ~_flags(events["click_alone"]) & _flags(events["arm"].is_valid())
    events = events.append_column("spelled", ids_of(rows, "arm"))
    shares = numbers_of(rows, "arm_share")
    events = events.append_column("share", pc.if_else(pc.is_nan(shares), None, shares))
    events = events.append_column("seconds", pc.divide(events["time"], 10**6))
    keys = ["experiment", "arm", "spelled", "share"]
    named = events.select([*keys, "seconds"]).filter(views)
    groups = named.group_by(keys, use_threads=False).aggregate(
        [("seconds", "sum"), ([], "count_all")]
    )
    for group in groups.to_pylist():
        share = group["share"]
        if share is not None and not 0 < share <= 1:
            raise InputError(
                f"{rows.file}: arm_share holds {share:g}. Give each arm's planned share of readers "
                "as a fraction, as in 0.1."
            )
        found = ArmRows(
            spellings=Counter({group["spelled"].strip(): group["count_all"]}),
            shares={round(share, 6)} if share else set(),
            seconds=group["seconds_sum"],
        )
        survey.add_views(group["experiment"], group["arm"], found)


def _types_unclear(head: Rows, wanted: str) -> InputError:
    seen = ", ".join(sorted(pc.unique(types_of(head).drop_null()).to_pylist()))
    return InputError(f"{head.file} has events of the types {seen[:200]}.\nSay which are {wanted}.")
