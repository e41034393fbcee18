"""A publisher's tables, and what their columns say about the kind of log that they are."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.keywords import column_pairs, listed
from bigfair.etl.job import Job
from bigfair.etl.options import EVENT_ROLES, EventsOptions
from bigfair.etl.sources.events.calendar import Calendar
from bigfair.etl.sources.events.fragments import Reader
from bigfair.etl.sources.events.hidden_labels import LabelWatch
from bigfair.etl.sources.events.intake import Log, refuse_if_hopeless
from bigfair.etl.sources.events.positions import POSITION_ROLES, fits
from bigfair.etl.sources.events.sources import FileSource, Source, source_of
from bigfair.inputs.event_types import EventTypes, types_of
from bigfair.inputs.roles import (
    Header,
    Roles,
    is_matched,
    parse_columns,
    places_of,
    refuse_unmatched,
)
from bigfair.inputs.times import check_time_format
from bigfair.inputs.values import WHOLE_AS_FLOAT, ids_of
from bigfair.store.location import Location
from bigfair.store.service_log import CLICK_ALONE

_REQUIRED, _OPTIONAL = ("user_id", "news_id", "time"), ("impression_id", "clicked")
_LATER_ROLES = ("page", *POSITION_ROLES)  # which may be named from any night on
_NEWS = Roles(
    ("news_id", "title"),
    ("abstract", "category", "published"),
    aliases={"abstract": ["subtitle"], "published": ["published_at", "published_time"]},
)


@dataclass(frozen=True)
class Logs:
    events: Source
    clicks: Source | None
    news: Source
    types: EventTypes
    anonymous: Sequence[str]
    time_format: str | None
    watch: LabelWatch | None = None  # over the table whose every row is taken for a click

    @classmethod
    def of(cls, options: EventsOptions, out: Location, segments: Sequence[str]) -> "Logs":
        check_time_format(options.time_format)
        given = parse_columns(column_pairs(options.column), EVENT_ROLES)
        types = EventTypes.of(listed(options.view_event), listed(options.click_event))
        events, clicks, news = options.events, options.clicks, options.news
        log = Roles(_REQUIRED, _OPTIONAL, given)
        if types or "event" in given:
            log = replace(log, optional=[*_OPTIONAL, "event"])
        event_roles = replace(log, optional=[*log.optional, CLICK_ALONE])
        if types.views or (types and clicks is None):
            event_roles = Roles([*_REQUIRED, "event"], _OPTIONAL, given)
        for role in (role for role in _LATER_ROLES if role in given):
            event_roles = _with_role(event_roles, role)
        logs = cls(
            source_of(events, "events", replace(event_roles, segments=segments), out),
            None if clicks is None else source_of(clicks, "clicks", log, out),
            source_of(news, "news", replace(_NEWS, given=given), out),
            types,
            sorted(listed(options.anonymous)),
            options.time_format,
        )
        for source in logs._sources():
            _ = source.head  # A missing role is named before a name that matches nothing.
        refuse_unmatched(given, logs._headers())
        logs._require_meaning_of_types()
        return logs._watching_for_labels()

    def with_pages_if_among(self, *news: pa.Table | None) -> "Logs":
        """A column `page` that was not named may be anything, such as a URL or a page's number."""
        if "page" in self.events.roles or not places_of("page", self.events.head.names):
            return self
        events = replace(self.events, roles=_with_role(self.events.roles, "page"))
        ids = pa.chunked_array(
            [c for each in news if each for c in each["news_id"].chunks], "string"
        )
        with suppress(InputError):  # It holds lists or records, or there are two of them.
            pages, shown = (ids_of(events.head, role) for role in ("page", "news_id"))
            known = len(pages) - pages.null_count
            # In a log of page views it is the clicked article itself, and would give the click away.
            is_the_article = 2 * pc.equal(pages, shown).true_count > known
            if 2 * pc.is_in(pages.drop_null(), ids).true_count >= known and not is_the_article:
                return replace(self, events=events)
        if not any(places_of("page", names) for names in self.events.roles.given.values()):
            note(
                f"{self.events.name}: the column page is ignored, as most of its values are no ids "
                "of other articles. If it is the article being read, add --column page=page."
            )
        return self

    def with_positions_if_they_fit(self) -> "Logs":
        """A first file that lacks these columns says nothing against those of later files."""
        events = self.events
        for role, meaning in POSITION_ROLES.items():
            if role in events.roles:
                if not fits(events.head, role):
                    raise InputError(
                        f"{events.head.file}: the column {events.roles.given[role][0]} does not "
                        f"hold {meaning}.\nName another with --column {role}=NAME, or leave that out."
                    )
                continue
            with_it = replace(events, roles=_with_role(events.roles, role))
            if any(places_of(role, names) for names in events.roles.given.values()):
                continue
            if not places_of(role, self.events.head.names):
                events = with_it if isinstance(events, FileSource) else events
                continue
            with suppress(InputError):  # There are two of them.
                if fits(with_it.head, role):
                    events = with_it
                    continue
            if not places_of(role, events.roles.segments):
                note(f"{events.name}: the column {role} is ignored, as it does not hold {meaning}.")
        if not self.clicks_only:
            return replace(self, events=events)
        if _has(events, "position"):
            note(f"{events.name}: positions are ignored, as a log of clicks only has no lists.")
        return self

    def _sources(self) -> list[Source]:
        return [each for each in (self.events, self.clicks, self.news) if each]

    def _headers(self) -> Iterator[Header]:
        """Each table's first, and only then those of their other files."""
        tables = [each.headers() for each in self._sources()]
        yield from map(next, tables)
        for headers in tables:
            yield from headers

    @property
    def clicks_only(self) -> bool:
        return not (_has(self.events, "clicked") or self.clicks or self.types.views)

    @property
    def has_own_clicks(self) -> bool:
        """Whether a click is a row apart from its view's."""
        by_type = self.types.views and self.types.clicks
        return bool(self.clicks or by_type or _has(self.events, CLICK_ALONE))

    def _require_meaning_of_types(self) -> None:
        if _has(self.events, "event"):
            has_labels = _has(self.events, "clicked") or self.clicks
            if has_labels and not self.types.views:
                raise _types_unclear(self.events, "views, with --view-event VALUE")
            if not has_labels and not self.types.clicks:
                both = "clicks, with --click-event VALUE, and which are views, with --view-event"
                raise _types_unclear(self.events, both)
        if self.clicks and _has(self.clicks, "event") and not self.types.clicks:
            raise _types_unclear(self.clicks, "clicks, with --click-event VALUE")

    def _watching_for_labels(self) -> "Logs":
        table = self.clicks or self.events
        if not (self.clicks or self.clicks_only) or _has(table, "clicked") or _has(table, "event"):
            return self

        def reading(also: Callable[[str], bool]) -> Source:
            return replace(table, roles=replace(table.roles, also_reads=also))

        watch = LabelWatch.of(reading(lambda name: True).head)
        if self.clicks:
            return replace(self, clicks=reading(watch.watches), watch=watch)
        note(f"{table.name} has no column `clicked`, so each of its rows is a click.")
        return replace(self, events=reading(watch.watches), watch=watch)

    def settings(self) -> dict[str, object]:
        """What must stay the same from night to night."""
        return {
            "columns": {
                role: list(names)
                for role, names in self.events.roles.given.items()
                if role not in _LATER_ROLES
            },
            "clicks_only": self.clicks_only,
            "view_events": list(self.types.views) or None,
            "click_events": list(self.types.clicks) or None,
            "anonymous": list(self.anonymous),
            "time_format": self.time_format,
        }

    def in_effect(self, stored: Mapping[str, Any]) -> dict[str, object]:
        """Stored settings, as they must be given now that the first release's are refused."""

        def counts(role: str, name: str) -> bool:
            is_given = name in self.events.roles.given.get(role, ())
            return is_given or any(is_matched(role, name, header) for header in self._headers())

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

    def readers(self, job: Job, calendar: Calendar, first_day: int) -> list[Log]:
        reader = Reader(
            location=job.location,
            time_format=self.time_format,
            anonymous=[re.sub(WHOLE_AS_FLOAT, r"\1", user) for user in self.anonymous],
            is_click_log=False,
            all_clicks=self.clicks_only,
            has_labels=_has(self.events, "clicked"),
            types=self.types,
            watch=None if self.clicks else self.watch,
            keeps_ids=_has(self.events, "impression_id"),
            first_day=first_day,
            views_from=calendar.since or 0,
            end_day=calendar.until,
            segments=self.events.roles.segments,
        )
        logs = [(self.events, reader)]
        if self.clicks:
            logs.append(
                (self.clicks, replace(reader, is_click_log=True, all_clicks=True, watch=self.watch))
            )
        for log in logs:
            refuse_if_hopeless(job, *log)
        return logs


def _with_role(roles: Roles, role: str) -> Roles:
    return replace(roles, optional=[*roles.optional, role])


def _has(source: Source, role: str) -> bool:
    return role in source.head.table.column_names


def _types_unclear(source: Source, wanted: str) -> InputError:
    seen = ", ".join(sorted(pc.unique(types_of(source.head).drop_null()).to_pylist()))
    return InputError(
        f"{source.name} has events of the types {seen[:200]}.\nSay which are {wanted}."
    )
