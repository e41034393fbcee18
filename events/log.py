"""An event log's tables, and what their columns and the options say about the kind that it is."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.options import USUAL_VIEW_GAP, EventLogOptions, listed
from bigfair.events.ids import anonymous_ids
from bigfair.events.rules import EventRules, EventTypes, types_unclear
from bigfair.events.times import check_time_format
from bigfair.inputs.delimited import has_digit
from bigfair.inputs.files import JSON_ARRAY, JSON_LINES, ZIP, NamedFile, list_files
from bigfair.inputs.reader import read_rows
from bigfair.inputs.roles import ColumnNames, Header, Roles, refuse_unmatched
from bigfair.inputs.rows import BYTES_AT_ONCE, Rows, names_of, reasons_of, refuse_malformed
from bigfair.store.location import Location, Place
from bigfair.store.service import CLICK_ALONE

LOG_ROLES = ("user_id", "news_id", "time", "impression_id", "clicked", "event", "shown")
MIND_BEHAVIORS = ["impression_id", "user_id", "time", "history", "candidates"]

AnySource = TypeVar("AnySource", bound="Source")

_FILES_TRIED = 10
_ROWS_THAT_TELL = 100


def behavior_columns(rows: Sequence[list[str]]) -> list[str] | None:
    """A table with no header may be any, and so must have just MIND's shape."""
    return MIND_BEHAVIORS if len(rows[0]) == len(MIND_BEHAVIORS) and has_digit(rows[0][0]) else None


@dataclass(frozen=True)
class Source(ABC):
    """A table of events or articles, which is looked into before it is read."""

    name: str
    roles: Roles

    @property
    @abstractmethod
    def head(self) -> Rows:
        """Its first rows. A required role that they lack is refused."""

    @abstractmethod
    def batches(self) -> Iterator[Rows]:
        """The whole table, in this process."""

    @abstractmethod
    def stamps(self) -> dict[str, str]:
        """For each file, what changes when its content does."""

    def headers(self) -> Iterator[Header]:
        yield Header(self.roles, self.head.names)

    def read_with(self, **changes: Any) -> Self:
        """With other fields of its `Roles`."""
        return replace(self, roles=replace(self.roles, **changes))

    def with_roles(self, *roles: str) -> Self:
        return replace(self, roles=self.roles.making_optional(roles))


@dataclass(frozen=True)
class FileSource(Source):
    files: Mapping[str, NamedFile]

    @classmethod
    def of(cls, place: Place, kind: str, roles: Roles, encoding: str = "utf-8") -> Self:
        files = (replace(file, encoding=encoding) for file in list_files(place))
        return cls(str(Location.of(place)), roles, {f"{kind} {f.location.uri}": f for f in files})

    @cached_property
    def head(self) -> Rows:
        files = list(self.files.values())
        some = files[:_FILES_TRIED] + files[_FILES_TRIED :: len(files) // _FILES_TRIED + 1]
        first = None
        for rows in self._starts(some):
            if all(role in rows for role in self.roles.required):
                return rows
            first = rows if first is None else first
        if first is not None:
            self.roles.find(first.names, first.file)  # which names what is lacking
        raise InputError(f"{self.name} holds no rows. Check that it is the right table.")

    def batches(self) -> Iterator[Rows]:
        return (rows for file in self.files.values() for rows in read_log_rows(file, self.roles))

    def stamps(self) -> dict[str, str]:
        return {key: f"{file.size} {file.modified}" for key, file in self.files.items()}

    def headers(self) -> Iterator[Header]:
        yield from super().headers()
        yield from (Header(self.roles, rows.names) for rows in self._starts(self.files.values()))

    def _starts(self, files: Iterable[NamedFile]) -> Iterator[Rows]:
        for file in files:
            yield from itertools.islice(read_log_rows(file, self.roles), 1)


def read_log_rows(file: NamedFile, roles: Roles, piece: range | None = None) -> Iterator[Rows]:
    """JSON leaves out a null, so a file of events about no article may never name one."""
    if file.format == ZIP:
        yield from (rows for each in file.members() for rows in read_log_rows(each, roles))
        return
    is_json = file.format in (JSON_LINES, JSON_ARRAY)
    sparse = [
        role
        for role in ("news_id", "title")
        if role in roles and (is_json or "." in "".join(roles.given.get(role, ())))
    ]
    for rows in read_rows(file, roles.making_optional(sparse), piece):
        if sparse and not is_json:  # Only cells that may hold the field excuse its absence.
            held = [r for r in sparse if Roles([r], given=roles.given).holders(rows.names)]
            roles.making_optional(held).find(rows.names, rows.file)
        yield rows


def log_roles(
    options: EventLogOptions, given: ColumnNames, has_clicks: bool
) -> tuple[Roles, Roles]:
    """The roles of the table of events, and those of a table of clicks."""
    check_time_format(options.time_format)
    types, anonymous = EventTypes.of(options), anonymous_ids(listed(options.anonymous))
    required, optional = LOG_ROLES[:3], LOG_ROLES[3:5]
    clicks = Roles(required, optional, given, anonymous=anonymous)
    if types or "event" in given:
        clicks = clicks.making_optional(["event"])
    events = clicks.making_optional([CLICK_ALONE])
    if types.views or (types and not has_clicks):
        events = Roles([*required, "event"], optional, given, anonymous=anonymous)
    return events.making_optional(["shown", "news_id"] if "shown" in given else []), clicks


@dataclass
class EventLog(Generic[AnySource]):
    events: AnySource
    clicks: AnySource | None
    options: EventLogOptions

    @property
    def types(self) -> EventTypes:
        return EventTypes.of(self.options)

    @property
    def is_ours(self) -> bool:
        """Whether `serve --log` wrote it."""
        return self.events.head.is_ours

    @property
    def all_clicks(self) -> bool:
        """Whether the article of each row of the events is a click."""
        return not ("clicked" in self.events.head or self.clicks or self.types.views)

    @property
    def has_shown(self) -> bool:
        return "shown" in self.events.roles

    @property
    def clicks_only(self) -> bool:
        return self.all_clicks and not self.has_shown

    def most_rejected(self, asked: float) -> float:
        """Nobody can mend what the service has acknowledged, so there a bad row costs only itself."""
        return 1 if self.is_ours else asked

    def view_gap(self, so_far: float | None = None) -> float:
        """In seconds. `so_far` is that of a dataset's earlier nights."""
        if self.clicks_only:
            return 0
        if self.options.view_gap is not None:
            return self.options.view_gap
        if so_far is not None:
            return so_far
        if names_of(self.events.head, "impression_id").null_count:
            note(
                f"{self.events.name} has rows with no impression id, so a user's views at most "
                f"{USUAL_VIEW_GAP:g} s apart are one impression. --view-gap changes that."
            )
        return USUAL_VIEW_GAP

    def tables(self) -> list[tuple[AnySource, EventRules]]:
        """The events and any clicks, each with the rules that it is read by."""
        rules = EventRules(
            self.types,
            self.options.time_format,
            self.events.roles.anonymous,
            has_labels="clicked" in self.events.head,
            has_shown=self.has_shown,
            all_clicks=self.all_clicks,
            has_ids="impression_id" in self.events.head,
        )
        of_clicks = replace(rules, has_shown=False, all_clicks=True, is_click_log=True)
        return [(self.events, rules), *([(self.clicks, of_clicks)] if self.clicks else [])]

    def headers(self, others: Sequence[Source] = ()) -> Iterator[Header]:
        """Each table's first, and only then those of their other files."""
        tables = [each.headers() for each in (self.events, self.clicks, *others) if each]
        yield from list(map(next, tables))  # A missing role is named before anything else.
        for headers in tables:
            yield from headers

    def refuse_if_unclear(self, others: Sequence[Source] = ()) -> None:
        """`others` are the command's other tables, which a given name may be meant for."""
        refuse_unmatched(self.events.roles.given, self.headers(others))
        if "event" in (head := self.events.head):
            has_labels = "clicked" in head or self.clicks
            if has_labels and not self.types.views:
                raise types_unclear(head, "views, with --view-event VALUE")
            if not has_labels and not self.types.clicks:
                both = "clicks, with --click-event VALUE, and which are views, with --view-event"
                raise types_unclear(head, both)
        if self.clicks and "event" in self.clicks.head and not self.types.clicks:
            raise types_unclear(self.clicks.head, "clicks, with --click-event VALUE")

    def refuse_if_hopeless(self, most_rejected: float) -> None:
        """A wrong time format should not have to wait for a pass over the whole log."""
        for source, rules in self.tables():
            checked = rules.check(head := source.head)
            tells = len(head) >= _ROWS_THAT_TELL or head.table.nbytes > BYTES_AT_ONCE / 2
            if tells and not checked.sound.true_count and (rejected := checked.rows.rejected()):
                [first], reasons = rejected[:1].to_pylist(), reasons_of(rejected)
                name = f"the start of {head.file}"
                refuse_malformed(name, reasons, len(checked.rows), first, most_rejected)
