"""A publisher's tables. With their articles at hand, the ETL can tell what more columns hold."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.options import column_pairs, listed
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.events.fragments import FragmentReader
from bigfair.etl.events.hidden_labels import LabelWatch
from bigfair.etl.events.intake import TableToRead, source_of
from bigfair.etl.job import Job
from bigfair.etl.options import EventsOptions
from bigfair.etl.writing.context import POSITION_ROLES, fits_role
from bigfair.etl.writing.news import NewsFile, read_news_table, with_edits
from bigfair.events.articles import ARTICLE_ROLES
from bigfair.events.log import LOG_ROLES, EventLog, FileSource, Source, log_roles
from bigfair.events.times import check_time_format
from bigfair.inputs.roles import Header, other_column, parse_columns, places_of
from bigfair.inputs.rows import Rows, items_of, plain_value, values_of
from bigfair.store.service import EVENTS

# These may be named from any night on.
_LATER_ROLES = ("page", *POSITION_ROLES, "status", "tags", "data")
_ROLES = (*LOG_ROLES, *_LATER_ROLES, "title", "abstract", "category", "published")
_CELLS_THAT_TELL, _ITEMS_THAT_TELL = 200, 100


def read_news(options: EventsOptions, job: Job, known: pa.Table | None) -> tuple[Source, NewsFile]:
    check_time_format(options.time_format)
    roles = replace(ARTICLE_ROLES, given=parse_columns(column_pairs(options.column), _ROLES))
    source = source_of(options.news, "news", roles, job.location, options.encoding)
    is_ours = source.head.is_ours  # Its head names a role that is lacking.
    news = read_news_table(
        source.name, source.batches(), roles, job.ledger, options.time_format, known
    )
    if is_ours or isinstance(options.events, DataFrame):
        return source, news
    return source, with_edits(news, options.events)


@dataclass(frozen=True)
class Logs(EventLog[Source]):
    news: Source
    watch: LabelWatch | None = None  # over the table whose every row is taken for a click
    gap: float = 0  # between the views of one impression, in seconds

    @classmethod
    def of(cls, options: EventsOptions, job: Job, news: Source, news_ids: pa.Array) -> "Logs":
        """The articles' ids tell whether a column that was not named fits its role."""
        given, stored = news.roles.given, job.previous.settings if job.previous else None
        roles, click_roles = log_roles(options, given, options.clicks is not None)
        roles = roles.making_optional([role for role in ("page", *POSITION_ROLES) if role in given])
        opened = partial(source_of, out=job.location, encoding=options.encoding)
        events = opened(options.events, "events", replace(roles, segments=job.segments))
        clicks = None if options.clicks is None else opened(options.clicks, "clicks", click_roles)
        logs = cls(_with_shown_if_it_fits(events, news_ids, stored), clicks, options, news)
        logs.refuse_if_unclear([news])
        job.ledger.max_rejected = logs.most_rejected(job.ledger.max_rejected)
        logs = replace(
            logs,
            events=_without_other_ids(logs.events, news, news_ids),
            clicks=clicks and _without_other_ids(clicks, news, news_ids),
            gap=logs.view_gap(None if stored is None else stored.get("view_gap", 0)),
        )._watching_for_labels(news_ids)
        meaning = "ids of other articles (if it is the article being read, add --column page=page)"
        events = _with_if_it_fits(logs.events, "page", partial(_are_pages, news_ids), meaning)
        if not logs.clicks_only:
            return replace(logs, events=_with_positions_if_they_fit(events))
        if "position" in _with_positions_if_they_fit(events).head:
            note(f"{events.name}: positions are ignored, as a log of clicks only has no lists.")
        return replace(logs, events=events)

    def _watching_for_labels(self, news_ids: pa.Array) -> "Logs":
        table = self.clicks or self.events
        if not (self.clicks or self.all_clicks) or "clicked" in table.head:
            return self

        def reading(also: Callable[[str], bool]) -> Source:
            return replace(table, roles=replace(table.roles, also_reads=also))

        whole_rows = reading(lambda name: True).head
        if self.clicks_only:
            _point_out_lists(table.name, whole_rows, news_ids)
        if "event" in table.head:
            return self
        watch = LabelWatch.of(whole_rows)
        if self.clicks:
            return replace(self, clicks=reading(watch.watches), watch=watch)
        note(f"{table.name} has no column `clicked`, so each of its rows is a click.")
        return replace(self, events=reading(watch.watches), watch=watch)

    def settings(self) -> dict[str, object]:
        """What must stay the same from night to night."""
        if_any, given = {"shown": self.has_shown, "view_gap": self.gap}, self.news.roles.given
        return {name: value for name, value in if_any.items() if value} | {
            "columns": {role: list(given[role]) for role in given if role not in _LATER_ROLES},
            "clicks_only": self.clicks_only,
            "view_events": list(self.types.views) or None,
            "click_events": list(self.types.clicks) or None,
            "anonymous": sorted(listed(self.options.anonymous)),
            "time_format": self.options.time_format,
        }

    def in_effect(self, stored: Mapping[str, Any]) -> dict[str, object]:
        """Stored settings, without the names that format 1 ignored, which are refused now."""

        def counts(role: str, name: str) -> bool:
            is_given = name in self.news.roles.given.get(role, ())
            return is_given or any(header.has(role, name) for header in self.headers([self.news]))

        columns = {
            role: kept
            for role, names in stored.get("columns", {}).items()
            if (kept := [name for name in names if counts(role, name)])
        }
        if "click_events" in stored or not self.types.clicks or self.types.views:
            return {"columns": columns}
        warn(
            "on earlier nights every row counted as a click. If some were none, build the dataset anew."
        )
        if named := self.events.roles.given.get("event"):
            columns["event"] = list(named)
        return {"columns": columns, "click_events": list(self.types.clicks)}

    def readers(self, job: Job, calendar: Calendar, first_day: int) -> list[TableToRead]:
        self.refuse_if_hopeless(job.ledger.max_rejected)
        readers = []
        for table, rules in self.tables():
            reader = FragmentReader(
                job.location,
                replace(rules, forgotten=job.forgotten),
                watch=self.watch if table is (self.clicks or self.events) else None,
                first_day=first_day,
                views_from=calendar.since or 0,
                end_day=calendar.until,
                segments=self.events.roles.segments,
            )
            readers.append((table, reader))
        return readers


def _with_if_it_fits(
    events: Source, role: str, does_fit: Callable[[Rows], bool], meaning: str
) -> Source:
    """A column that only has a role's name may be anything. A service's log goes by its schema."""
    with_it = events.with_roles(role)
    if role in events.roles or not with_it.roles.matches(role, events.head.names):
        return events
    with suppress(InputError):  # It holds lists or records, or there are two of them.
        is_it = role in EVENTS.names if events.head.is_ours else does_fit(with_it.head)
        if is_it:
            return with_it
    if not places_of(role, events.roles.segments):
        note(f"{events.name}: the column {role} is ignored, as it does not hold {meaning}.")
    return events


def _with_shown_if_it_fits(
    events: Source, news_ids: pa.Array, stored: Mapping[str, Any] | None
) -> Source:
    """The first night decides. In a service's log, a column of that name is a context's."""
    if events.head.is_ours:
        return events
    if stored is not None:
        return events.with_roles("shown", "news_id") if stored.get("shown") else events
    are_lists = partial(_lists_articles, role="shown", news_ids=news_ids)
    with_it = _with_if_it_fits(
        events.with_roles("news_id"), "shown", are_lists, "lists of news ids"
    )
    return with_it if "shown" in with_it.roles else events


def _are_pages(news_ids: pa.Array, head: Rows) -> bool:
    pages, shown = (values_of(head, role) for role in ("page", "news_id"))
    known = len(pages) - pages.null_count
    # In a log of page views it is the clicked article itself, and would give the click away.
    is_the_article = 2 * pc.equal(pages, shown).true_count > known
    return 2 * pc.is_in(pages.drop_null(), news_ids).true_count >= known and not is_the_article


def _with_positions_if_they_fit(events: Source) -> Source:
    names = events.head.names
    for role, meaning in POSITION_ROLES.items():
        if role in events.roles and not fits_role(events.head, role):
            raise InputError(
                f"{events.head.file}: the column {events.roles.given[role][0]} does not "
                f"hold {meaning}.\nName another with --column {role}=NAME, or leave that out."
            )
        if isinstance(events, FileSource) and not places_of(role, names):
            events = events.with_roles(role)  # A later file may have it.
        events = _with_if_it_fits(events, role, partial(fits_role, role=role), meaning)
    return events


def _without_other_ids(log: Source, news: Source, news_ids: pa.Array) -> Source:
    """A further name for news_id may be meant for the news table. In a log, `id` is the event's."""
    given = log.roles.given
    if len(log.roles.matches("news_id", log.head.names)) < 2:
        return log

    def naming(names: Sequence[str]) -> Source:
        return replace(log, roles=replace(log.roles, given={**given, "news_id": names}))

    header = Header(log.roles, log.head.names)
    _, *others = (name for name in given["news_id"] if header.has("news_id", name))
    unfit = {n: "is the news table's name for it" for n in others if places_of(n, news.head.names)}
    for name in others:
        if not _lists_articles(naming([name]).head, "news_id", news_ids, 0):
            unfit[name] = "holds no articles' ids"
        if name in unfit:
            note(f"{log.name}: {name} is not taken for news_id here, as it {unfit[name]}.")
    return naming([name for name in given["news_id"] if name not in unfit])


def _point_out_lists(table: str, head: Rows, news_ids: pa.Array) -> None:
    for name in head.names:
        if _lists_articles(head, other_column(name), news_ids):
            warn(
                f"{table}: the column {name} holds lists of news ids, and is not read. If they are "
                f"what was shown, add --column shown={name}. Otherwise non-clicks are made up."
            )


def _lists_articles(rows: Rows, role: str, news_ids: pa.Array, fewest: int = 2) -> bool:
    """Whether the first cells hold articles' ids for the most part, and some cell `fewest` of them."""
    lists: list[list[object]] = []
    with suppress(ValueError, OverflowError):  # Python cannot hold every typed time.
        lists = [items_of(cell) for cell in rows[role].drop_null()[:_CELLS_THAT_TELL].to_pylist()]
    ids = pa.array(
        [plain_value(str(each)) for items in lists for each in items[:_ITEMS_THAT_TELL]],
        pa.string(),
    )
    are_known = 2 * pc.is_in(ids, news_ids).true_count >= len(ids)
    return are_known and max(map(len, lists), default=0) >= fewest
