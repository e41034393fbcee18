"""A publisher's tables. With their articles at hand, the ETL can tell what more columns hold."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame
from pyspark.sql.types import AtomicType, DataType, StructType

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.options import column_pairs, listed
from bigfair.core.spark import collect_table, map_tables
from bigfair.etl.context import position_numbers
from bigfair.etl.events.clicks_only import LabelWatch
from bigfair.etl.job import Job
from bigfair.etl.news import index_news
from bigfair.etl.options import EventsOptions
from bigfair.events.articles import ARTICLE_ROLES, articles_of, with_edits
from bigfair.events.log import LOG_ROLES, EventLog, FileSource, Source, log_roles
from bigfair.inputs.reader import batch_by_role, by_role
from bigfair.inputs.roles import (
    Header,
    Roles,
    other_column,
    parse_columns,
    places_of,
    refuse_absent,
)
from bigfair.inputs.rows import (
    Rows,
    column_at,
    flags_of,
    items_of,
    names_of,
    plain_value,
    values_of,
)
from bigfair.store.dataset import DATASET
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location, Place
from bigfair.store.service import EVENTS, SERVICE_LOG, ServiceLog

# What a column must hold to play a role that it only has the name of.
_MEANINGS = {
    "shown": "lists of news ids",
    "page": "ids of other articles (if it is the article being read, add --column page=page)",
    "position": "each article's place in its list",
    "shuffled": "true for a list in random order",
}
_OF_CONTEXT = ("page", "position", "shuffled")
_LATER_ROLES = (*_OF_CONTEXT, "status", "tags", "data")  # These may be named from any night on.
_ROLES = (*LOG_ROLES, *_LATER_ROLES, "title", "abstract", "category", "published")
_CELLS_THAT_TELL, _ITEMS_THAT_TELL = 200, 100


class Logs(EventLog[Source]):
    """The events, any clicks, and the articles. `news` joins those with the `known` ones."""

    def __init__(self, options: EventsOptions, job: Job, known: pa.Table | None) -> None:
        self.job, self.forgotten = job, Forgotten.read(job.location)
        given = parse_columns(column_pairs(options.column), _ROLES)
        roles, click_roles = log_roles(options, given, options.clicks is not None)
        roles = roles.making_optional([role for role in _OF_CONTEXT if role in given])
        opened = partial(source_of, out=job.location, encoding=options.encoding)

        self._table = table = opened(options.news, "news", replace(ARTICLE_ROLES, given=given))
        is_ours = table.head.is_ours  # Its head names a role that is lacking.
        self.articles = articles_of(table.name, table.batches(), table.roles, options.time_format)
        job.ledger.add_articles(self.articles)
        self.service_log = _service_log_around(options.events)
        if self.service_log and not is_ours:
            self.articles = with_edits(self.articles, self.service_log)
        self.news = index_news(self.articles, [], known)

        events = opened(options.events, "events", replace(roles, segments=job.segments))
        clicks = None if options.clicks is None else opened(options.clicks, "clicks", click_roles)
        super().__init__(events, clicks, options)
        stored = job.previous.settings if job.previous else None
        self._find_shown(stored)
        self.refuse_if_unclear([table])
        job.ledger.max_rejected = self.most_rejected(job.ledger.max_rejected)
        self.events = self._without_other_ids(self.events)
        self.clicks = self.clicks and self._without_other_ids(self.clicks)
        self.gap = self.view_gap(None if stored is None else stored.get("view_gap", 0))
        self.watch = self._watch_for_labels()
        self.events = _with_role_if_it_fits(self.events, "page", self._holds_pages)
        self._find_positions()
        refuse_absent(listed(options.segment), self.events.headers(), "--segment")

    def stamps(self) -> dict[str, str]:
        return self.events.stamps() | (self.clicks.stamps() if self.clicks else {})

    def settings(self) -> dict[str, object]:
        """What must stay the same from night to night."""
        if_any, given = {"shown": self.has_shown, "view_gap": self.gap}, self._table.roles.given
        return {name: value for name, value in if_any.items() if value} | {
            "columns": {role: list(given[role]) for role in given if role not in _LATER_ROLES},
            "clicks_only": self.clicks_only,
            "view_events": list(self.types.views) or None,
            "click_events": list(self.types.clicks) or None,
            "anonymous": sorted(listed(self.options.anonymous)),
            "time_format": self.options.time_format,
        }

    def in_effect(self, stored: Mapping[str, Any]) -> dict[str, object]:
        """What stands in for stored settings. Format 1 ignored some names that are refused now."""
        given, columns = self._table.roles.given, dict[str, list[str]]()
        for role, names in stored.get("columns", {}).items():
            for name in names:
                in_tables = (each.has(role, name) for each in self.headers([self._table]))
                if name in given.get(role, ()) or any(in_tables):
                    columns.setdefault(role, []).append(name)
        settings: dict[str, object] = {"columns": columns}
        if not stored.get("time_format") and "%" in (self.options.time_format or ""):
            settings["time_format"] = self.options.time_format  # ISO and epochs are still read.
        if "click_events" in stored or not self.types.clicks or self.types.views:
            return settings
        warn(
            "on earlier nights every row counted as a click. If some were none, build the dataset anew."
        )
        if named := given.get("event"):
            columns["event"] = list(named)
        return settings | {"click_events": list(self.types.clicks)}

    def _find_shown(self, stored: Mapping[str, Any] | None) -> None:
        """The first night decides. In a service's log, a column of that name is a context's."""
        if self.is_ours or (stored is not None and not stored.get("shown")):
            return
        events = self.events.with_roles("news_id")
        if stored:
            self.events = events.with_roles("shown")
        elif "shown" in (events := _with_role_if_it_fits(events, "shown", self._holds_ids)).roles:
            self.events = events

    def _find_positions(self) -> None:
        events, names = self.events, self.events.head.names
        for role in ("position", "shuffled"):
            if role in events.roles and not _holds_positions(events.head, role):
                raise InputError(
                    f"{events.head.file}: the column {events.roles.given[role][0]} does not "
                    f"hold {_MEANINGS[role]}.\nName another with --column {role}=NAME, or leave that out."
                )
            if isinstance(events, FileSource) and not places_of(role, names):
                events = events.with_roles(role)  # A later file may have it.
            events = _with_role_if_it_fits(events, role, _holds_positions)
        if not self.clicks_only:
            self.events = events
        elif "position" in events.head:
            note(f"{events.name}: positions are ignored, as a log of clicks only has no lists.")

    def _without_other_ids(self, log: Source) -> Source:
        """A further name for news_id may be meant for the news table. In a log, `id` is the event's."""
        if len(log.roles.matches("news_id", log.head.names)) < 2:
            return log
        given, header = log.roles.given, Header(log.roles, log.head.names)
        kept = list(given["news_id"])
        for name in [each for each in kept if header.has("news_id", each)][1:]:
            alone = log.read_with(given={**given, "news_id": [name]})
            if not self._holds_ids(alone.head, "news_id", fewest=0):
                cause = "holds no articles' ids"
            elif places_of(name, self._table.head.names):
                cause = "is the news table's name for it"
            else:
                continue
            note(f"{log.name}: {name} is not taken for news_id here, as it {cause}.")
            kept.remove(name)
        return log.read_with(given={**given, "news_id": kept})

    def _watch_for_labels(self) -> LabelWatch | None:
        """Over the table whose every row is taken for a click, if there is one."""
        table = self.clicks or self.events
        if not (self.clicks or self.all_clicks) or "clicked" in table.head:
            return None
        whole_rows = table.read_with(also_reads=lambda name: True).head
        for name in whole_rows.names if self.clicks_only else ():
            if self._holds_ids(whole_rows, other_column(name)):
                warn(
                    f"{table.name}: the column {name} holds lists of news ids, and is not read. If they "
                    f"are what was shown, add --column shown={name}. Otherwise non-clicks are made up."
                )
        if "event" in table.head:
            return None
        watch = LabelWatch(whole_rows)
        if self.clicks:
            self.clicks = table.read_with(also_reads=watch.watches)
        else:
            note(f"{table.name} has no column `clicked`, so each of its rows is a click.")
            self.events = table.read_with(also_reads=watch.watches)
        return watch

    def _holds_ids(self, rows: Rows, role: str, fewest: int = 2) -> bool:
        """Whether the first cells hold articles' ids for the most part, and some cell `fewest` of them."""
        lists: list[list[object]] = []
        with suppress(ValueError, OverflowError):  # Python cannot hold every typed time.
            lists = list(map(items_of, rows[role].drop_null()[:_CELLS_THAT_TELL].to_pylist()))
        ids = [plain_value(str(each)) for items in lists for each in items[:_ITEMS_THAT_TELL]]
        are_known = self._are_articles(pa.array(ids, pa.string()))
        return are_known and max(map(len, lists), default=0) >= fewest

    def _holds_pages(self, rows: Rows, role: str) -> bool:
        pages = values_of(rows, role)
        shown = values_of(rows, "news_id")
        # In a log of page views it is the clicked article itself, and would give the click away.
        is_the_article = 2 * pc.equal(pages, shown).true_count > len(pages.drop_null())
        return self._are_articles(pages.drop_null()) and not is_the_article

    def _are_articles(self, ids: pa.Array) -> bool:
        return bool(2 * pc.is_in(ids, self.news["news_id"]).true_count >= len(ids))


def _holds_positions(rows: Rows, role: str) -> bool:
    """By most of its values. One that is the same throughout a list may be the list's own place."""
    if pa.types.is_nested(rows[role].type):
        return False
    values = names_of(rows, role)
    readable = flags_of(rows, role) if role == "shuffled" else position_numbers(rows)
    if 2 * (len(rows) - readable.null_count) < len(rows) - values.null_count:
        return False
    if role == "shuffled":
        return True
    keys = ["user_id", "impression_id", "time"]
    table = pa.table({name: names_of(rows, name) for name in (*keys, "news_id", role)})
    counted = [("news_id", "count_distinct"), (role, "count_distinct")]
    lists = table.filter(values.is_valid()).group_by(keys).aggregate(counted)
    articles, places = (lists[f"{name}_count_distinct"].to_numpy() for name, _ in counted)
    return bool(2 * np.sum(places > 1) >= np.sum(articles > 1))


def _with_role_if_it_fits(events: Source, role: str, fits: Callable[[Rows, str], bool]) -> Source:
    """A column that only has a role's name may be anything. A service's log goes by its schema."""
    with_it = events.with_roles(role)
    if role in events.roles or not with_it.roles.matches(role, events.head.names):
        return events
    with suppress(InputError):  # It holds lists or records, or there are two of them.
        if role in EVENTS.names if events.head.is_ours else fits(with_it.head, role):
            return with_it
    if not places_of(role, events.roles.segments):
        note(f"{events.name}: the column {role} is ignored, as it does not hold {_MEANINGS[role]}.")
    return events


def _service_log_around(events: Place | DataFrame) -> ServiceLog | None:
    """Of LOG/events, or of some days in it."""
    if not isinstance(events, DataFrame):
        for folder in (parent := Location.of(events).parent, parent.parent):
            with suppress(OSError, InputError):  # It may lie beyond the bucket, or our rights.
                if SERVICE_LOG.is_one(folder):
                    return ServiceLog(folder)
    return None


def source_of(
    table: DataFrame | Place, kind: str, roles: Roles, out: Location, encoding: str = "utf-8"
) -> Source:
    """The dataset may lie inside a table's folder, and is no part of the table."""
    if isinstance(table, DataFrame):
        return FrameSource(f"the DataFrame of {kind}", roles, table)
    source = FileSource.of(table, kind, roles, encoding)
    if not out.resolved().below(Location.of(table).resolved()):
        return source
    others = {key: f for key, f in source.files.items() if not DATASET.holds(out, f.location)}
    return replace(source, files=others)


@dataclass(frozen=True)
class FrameSource(Source):
    frame: DataFrame

    @cached_property
    def head(self) -> Rows:
        names, frame = self._selected()
        first = Rows.of(self.name, names, collect_table(frame.limit(100)), 1)
        return batch_by_role(first, self.roles, {}, {})

    def batches(self) -> Iterator[Rows]:
        names, frame = self._selected()
        return by_role([Rows.of(self.name, names, collect_table(frame), 1)], self.roles)

    def stamps(self) -> dict[str, str]:
        """Nothing tells whether a DataFrame has changed, so it counts as one file that has."""
        return {self.name: uuid.uuid4().hex}

    def map_rows(
        self, work: Callable[[Iterator[Rows]], Iterable[pa.Table]], schema: pa.Schema
    ) -> DataFrame:
        name, (names, frame) = self.name, self._selected()
        roles = self.roles.making_optional(["news_id"])  # A partition's cells may never name one.

        def numbered(batches: Iterator[pa.Table]) -> Iterator[Rows]:
            first = (task.partitionId() << 33 if (task := TaskContext.get()) else 0) + 1
            for batch in batches:
                yield Rows.of(name, names, batch, first)
                first += len(batch)

        return map_tables(frame, lambda batches: work(by_role(numbered(batches), roles)), schema)

    def _selected(self) -> tuple[list[str], DataFrame]:
        """The names of all columns and nested fields, and a frame of those that are to be read."""
        plain = self.frame.toDF(*map(column_at, range(len(self.frame.columns))))  # needs no quotes
        tops = enumerate(self.frame.schema.fields)
        fields = [each for n, top in tops for each in _nested(top.name, plain[n], top.dataType)]
        names = [name for name, _, _ in fields]
        # Of the columns that play no role, nested ones are not worth moving.
        needed = replace(self.roles, also_reads=None).places_to_read(names, self.name)
        chosen = [
            fields[place][1].alias(column_at(place))
            for place in self.roles.places_to_read(names, self.name)
            if place in needed or isinstance(fields[place][2], AtomicType)
        ]
        if not chosen:
            self.roles.find(names, self.name)  # which names what is lacking
        return names, plain.select(*chosen)


def _nested(name: str, column: Column, kind: DataType) -> Iterator[tuple[str, Column, DataType]]:
    yield name, column, kind
    for field in kind.fields if isinstance(kind, StructType) else ():
        yield from _nested(f"{name}.{field.name}", column.getField(field.name), field.dataType)
