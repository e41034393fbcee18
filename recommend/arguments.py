"""What a caller gives: ids, times and events in whatever container, and whose list an event is of."""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from bigfair.core.errors import InputError
from bigfair.core.options import plain_name
from bigfair.events.articles import plain_text
from bigfair.events.ids import id_of, in_python, type_of
from bigfair.events.times import time_of
from bigfair.inputs.rows import NULLS, parse_flag, segment_value
from bigfair.signals.live.events import Event, is_own_list
from bigfair.signals.totals import MOST_SEGMENTS

Time = datetime | str | float
Texts = Sequence[str | None]

_MOST_READERS, _MOST_PLACES = 20_000, 100
_LISTS_OF_A_READER, _LISTS_OF_THE_LOGGED_OUT = 3, 100
_MOST_DIGITS = 9  # of a position
_EVENT_FORM = "Give each as {'news_id': 'N1', 'time': '2024-03-05T14:30:00Z', 'clicked': False}."


def as_list(values: Any, what: str) -> list[Any]:
    """From a list, an array, a tensor or a column."""
    if type(values) is list:
        return values
    if hasattr(values, "columns"):
        raise InputError(f"a table is not a list of {what}. Give one of its columns.")
    plain = in_python(values)
    if isinstance(plain, str | bytes) or not isinstance(plain, Iterable):
        raise InputError(f"{values!r:.60} is not a list of {what}. Write one as ['N1', 'N2'].")
    return list(plain)


def as_ids(ids: Iterable[object]) -> list[str]:
    values = as_list(ids, "news ids")
    if set(map(type, values)) <= {str}:
        return values
    number_type = type_of(ids)
    return [as_id(each, number_type) for each in values]


def as_id(value: object, number_type: str = "") -> str:
    """An article's. Text stays as it is written, since the catalogue knows its other spellings."""
    return str(value) if isinstance(value, str) else id_of(value, number_type) or str(value)


def as_optional_id(value: object) -> str | None:
    return id_of(value) and as_id(value)


def by_id(values: Mapping[str, Any] | None, article_id: Callable[[str], str]) -> dict[str, Any]:
    """From a mapping, or from a pandas column whose index holds the ids."""
    if values is None:
        return {}
    if not hasattr(values, "items") or hasattr(values, "columns"):
        raise InputError(f"{values!r:.60} does not map ids to values, as {{'N1': 'sport'}} does.")
    return {article_id(as_id(news_id)): value for news_id, value in values.items()}


def as_context(context: object) -> dict[str, str]:
    """Segments' values, spelled as the ETL stores them. One without a value is left out."""
    if is_missing(context):
        return {}
    if not isinstance(context, Mapping) or len(context) > MOST_SEGMENTS:
        raise InputError(
            f"the context is {context!r:.60}. Give the values of at most {MOST_SEGMENTS} segments, "
            "as in {'device': 'phone'}."
        )
    spelled = {plain_name(str(name)): segment_value(in_python(v)) for name, v in context.items()}
    return {name: value for name, value in spelled.items() if name and value}


def as_texts(titles: Any, categories: Any, abstracts: Any) -> tuple[Texts, Texts, Texts]:
    """Some articles' texts, read as those of a table are."""

    def read(texts: Any) -> list[str | None]:
        return [each if isinstance(each, str) else id_of(each) for each in as_list(texts, "texts")]

    blank = [None] * len(titles := read(titles))
    categories, abstracts = (blank if e is None else read(e) for e in (categories, abstracts))
    if not len(titles) == len(categories) == len(abstracts):
        raise InputError("embed_news takes as many categories and abstracts as titles, or none.")
    titles, abstracts = ([t and plain_text(t) for t in each] for each in (titles, abstracts))
    return titles, categories, abstracts


def is_missing(value: object) -> bool:
    """None, or what pandas, Arrow and exports put in its place."""
    return str(value) in NULLS


def microseconds_now() -> int:
    return time.time_ns() // 1_000


def as_events(events: Any, article_id: Callable[[str], str]) -> list[Event]:
    """From mappings, or from a pandas or Arrow table. Other columns are ignored."""
    if "news_id" in getattr(events, "column_names", getattr(events, "columns", ())):
        as_ids(events["news_id"])  # Only its column's type tells whether a float has lost digits.
    rows = events.to_dict("records") if hasattr(events, "iterrows") else events
    rows = rows.to_pylist() if hasattr(rows, "to_pylist") else rows
    if isinstance(rows, Mapping):
        raise InputError("observe takes a list of events. Put a single one in a list.")
    checked = []
    for number, row in enumerate(as_list(rows, "events")):
        try:
            checked.append(_event(row, article_id))
        except InputError as error:
            raise InputError(f"event {number}: {error} None of them is taken.") from None
    return checked


def _event(row: object, article_id: Callable[[str], str]) -> Event:
    if not isinstance(row, Mapping):
        raise InputError(f"it is {row!r:.60}. {_EVENT_FORM}")
    for name in ("news_id", "time", "clicked"):
        if row.get(name) is None:
            raise InputError(f"it has no {name}. {_EVENT_FORM}")
    if (clicked := parse_flag(str(row["clicked"]))) is None:
        raise InputError(f"clicked is {row['clicked']!r:.60}. Give True or False, or 1 or 0.")
    return Event(
        news_id=article_id(as_id(row["news_id"])),
        microseconds=time_of(row["time"]),
        clicked=clicked,
        user_id=id_of(row.get("user_id")),
        impression_id=id_of(row.get("impression_id")),
        page=_if_it_fits(as_optional_id, row.get("page")),
        context=tuple((_if_it_fits(as_context, row.get("context")) or {}).items()),
        position=_if_it_fits(_as_position, row.get("position")),
    )


def _as_position(value: object) -> int | None:
    """From 1. It takes 3.0 for 3, since a column of numbers with one gap turns into floats."""
    text = id_of(value) or ""
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS and int(text) else None


def _if_it_fits(read: Callable[[object], Any], value: object) -> Any:
    """None for a value that does not fit, since a user's column of that name may mean something else."""
    with suppress(InputError):
        return read(value)


def with_origin(event: Event) -> Event:
    """Without an id nobody can tell, and it is safer not to count it as others' exposure."""
    return event._replace(is_ours=not event.impression_id or is_own_list(event.impression_id))


class GivenLists:
    """The latest front pages of one `Recommender`. A service has them in its request ids."""

    def __init__(self) -> None:
        self._lists: OrderedDict[str | None, deque[list[str]]] = OrderedDict()

    def add(self, user_id: str | None, listed: list[str]) -> None:
        kept = _LISTS_OF_A_READER if user_id else _LISTS_OF_THE_LOGGED_OUT
        self._lists.setdefault(user_id, deque(maxlen=kept)).appendleft(listed[:_MOST_PLACES])
        self._lists.move_to_end(user_id)
        if len(self._lists) > _MOST_READERS:
            self._lists.popitem(last=False)

    def placed(self, events: Sequence[Event]) -> list[Event]:
        """Those of a list that we gave are ours under any id, and get a position if they have none."""
        placed, impressions = list(map(with_origin, events)), defaultdict(list)
        for number, event in enumerate(events):
            impressions[event.user_id, event.impression_id].append(number)
        for (user_id, _), numbers in impressions.items():
            shown = dict.fromkeys(events[number].news_id for number in numbers)
            for listed in self._lists.get(user_id, ()):
                # In the same order, since an editor may well choose the same few stories.
                if [each for each in listed if each in shown] == list(shown):
                    for n in numbers:
                        position = events[n].position or listed.index(events[n].news_id) + 1
                        placed[n] = events[n]._replace(is_ours=True, position=position)
                    break
        return placed
