"""A publisher's tables, and what their columns say about the kind of log that they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.etl.job import Job
from bigfair.etl.settings import EVENT_ROLES
from bigfair.etl.sources.events.calendar import Calendar
from bigfair.etl.sources.events.fragments import Reader
from bigfair.etl.sources.events.intake import Log, refuse_if_hopeless
from bigfair.etl.sources.events.sources import Source, Table, refuse_unused_columns, source_of
from bigfair.inputs.delimited import plain_name
from bigfair.inputs.roles import Roles, parse_columns
from bigfair.inputs.times import check_time_format

_NAMES_FOR_CLICKED = {"click", "clicks", "isclick", "isclicked", "wasclicked", "label"}


@dataclass(frozen=True)
class Logs:
    events: Source
    clicks: Source | None
    news: Source
    anonymous: Sequence[str]
    time_format: str | None

    @classmethod
    def of(
        cls,
        events: Table,
        clicks: Table | None,
        news: Table,
        columns: Mapping[str, str | Sequence[str]],
        anonymous: str | Sequence[str],
        time_format: str | None,
    ) -> "Logs":
        check_time_format(time_format)
        pairs = [f"{role}={name}" for role, names in columns.items() for name in _listed(names)]
        given = parse_columns(pairs, EVENT_ROLES)
        roles = Roles(("user_id", "news_id", "time"), ("impression_id", "clicked"), given)
        logs = cls(
            source_of(events, "events", roles),
            None if clicks is None else source_of(clicks, "clicks", roles),
            source_of(news, "news", Roles(("news_id", "title"), ("category",), given)),
            sorted(_listed(anonymous)),
            time_format,
        )
        refuse_unused_columns([each for each in (logs.events, logs.clicks, logs.news) if each])
        if logs.clicks_only:
            logs._refuse_unmapped_labels()
            note(f"{logs.events.name} has no column `clicked`, so each of its rows is a click.")
        return logs

    def _has(self, role: str) -> bool:
        return role in self.events.head.table.column_names

    @property
    def clicks_only(self) -> bool:
        return not self._has("clicked") and not self.clicks

    def _refuse_unmapped_labels(self) -> None:
        for name in self.events.head.names:
            if plain_name(name) in _NAMES_FOR_CLICKED:
                raise InputError(
                    f"{self.events.name} has a column {name}, but none for the role clicked, so "
                    f"every row would count as a click.\nAdd --column clicked={name}, "
                    "or drop that column if all rows are clicks."
                )

    def settings(self) -> dict[str, object]:
        """What must stay the same from night to night."""
        return {
            "columns": {role: list(names) for role, names in self.events.roles.given.items()},
            "clicks_only": self.clicks_only,
            "anonymous": list(self.anonymous),
            "time_format": self.time_format,
        }

    def readers(self, job: Job, calendar: Calendar, first_day: int) -> list[Log]:
        reader = Reader(
            location=job.location,
            time_format=self.time_format,
            anonymous=self.anonymous,
            is_click_log=False,
            all_clicks=self.clicks_only,
            has_labels=self._has("clicked"),
            keeps_ids=self._has("impression_id"),
            first_day=first_day,
            views_from=calendar.since or 0,
            end_day=calendar.until,
        )
        logs = [(self.events, reader)]
        if self.clicks:
            logs.append((self.clicks, replace(reader, is_click_log=True, all_clicks=True)))
        for log in logs:
            refuse_if_hopeless(job, *log)
        return logs


def _listed(values: str | Sequence[str]) -> Sequence[str]:
    return [values] if isinstance(values, str) else values
