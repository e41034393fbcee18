"""The rows of an event log: which are views, which are clicks, and which are malformed."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.options import EventLogOptions, listed
from bigfair.events.ids import checked_ids
from bigfair.events.times import UNREADABLE_TIME, times_of
from bigfair.inputs.json_text import cell_text
from bigfair.inputs.rows import (
    FORGOTTEN,
    MAX_CANDIDATES,
    NULLS,
    PREAMBLE,
    TOO_MANY_CANDIDATES,
    Rows,
    are_lists,
    flags_of,
    items_of,
    names_of,
    parse_flag,
)
from bigfair.store.forgotten import Forgotten
from bigfair.store.service import CLICK_ALONE

OTHER_TYPE = "events of another type"
NO_CLICKS = "rows of the click log that are no clicks"

_RECORDS = "records in the place of ids (name their field, as in --column shown=items.id)"
_CUT_SHORT = "a list of ids that was cut short with ..."
_WHICH_CLICK = (
    "a list of ids that does not say which were clicked (give the list as --column shown=NAME, "
    "and the clicks as news_id or --clicks)"
)
_FROM_SHOWN = "from_shown"  # a column that marks the views made from that role's lists
_MOST_NAMED = 20


@dataclass(frozen=True)
class EventTypes:
    views: Sequence[str]
    clicks: Sequence[str]

    @classmethod
    def of(cls, options: EventLogOptions) -> "EventTypes":
        """Letter case does not count."""
        given = map(listed, (options.view_event, options.click_event))
        types = cls(*(sorted({each.strip().lower() for each in some}) for some in given))
        if both := set(types.views) & set(types.clicks):
            raise InputError(f"{min(both)} is both a --view-event and a --click-event. Choose one.")
        return types

    def __bool__(self) -> bool:
        return bool(self.views or self.clicks)

    def sort(self, rows: Rows) -> tuple[pa.Array, pa.Array, Counter[str]]:
        """Whether each row is a view, whether it is a click, and a count of the other sound rows."""
        types = _types_of(rows)
        is_view, is_click = (
            pc.is_in(types, pa.array(some, pa.string())) for some in (self.views, self.clicks)
        )
        others = types.filter(pc.and_not(rows.reasons.is_null(), pc.or_(is_view, is_click)))
        counts = {each["values"]: each["counts"] for each in pc.value_counts(others).to_pylist()}
        if len(counts) > _MOST_NAMED:
            return is_view, is_click, Counter({f"{OTHER_TYPE}, left out": len(others)})
        named = {f"{OTHER_TYPE} ({name or 'none':.40}), left out": n for name, n in counts.items()}
        return is_view, is_click, Counter(named)


def _types_of(rows: Rows) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(names_of(rows, "event")))


def types_unclear(head: Rows, wanted: str) -> InputError:
    seen = ", ".join(sorted(pc.unique(_types_of(head).drop_null()).to_pylist()))
    return InputError(f"{head.file} has events of the types {seen[:200]}.\nSay which are {wanted}.")


@dataclass(frozen=True)
class CheckedEvents:
    """Each array has a value for each of `rows`."""

    rows: Rows  # one for each article, with their faults marked
    sound: pa.Array  # whether it is a view or a click, and has no fault
    users: pa.Array  # null for a reader who is logged out
    impressions: pa.Array
    news: pa.Array
    times: pa.Array
    clicked: pa.Array
    click_alone: pa.Array  # a click that has a row apart from its view's
    noted: Counter[str]


@dataclass(frozen=True)
class EventRules:
    """How the rows of one table, of events or of clicks, are read."""

    types: EventTypes
    time_format: str | None
    anonymous: Sequence[str]
    has_labels: bool  # as the first file of events has
    has_shown: bool
    all_clicks: bool  # each row's own article is a click, unless a column says otherwise
    has_ids: bool  # A click's impression id means nothing if the views have none.
    is_click_log: bool = False
    forgotten: Forgotten = field(default_factory=Forgotten)

    def check(self, rows: Rows) -> CheckedEvents:
        if not self.is_click_log and "news_id" in rows and self.has_labels != ("clicked" in rows):
            raise InputError(
                f"{rows.file} {'lacks' if self.has_labels else 'has'} the column of clicks, "
                "unlike the first file of events.\nGive all these files the same columns."
            )
        noted = Counter({PREAMBLE: max(rows.headings - 1, 0)})
        if len(rows) and ("shown" in rows or _lists_news(rows)):
            rows = self._one_for_each_article(rows)
        matters, alone = self._by_type(rows, noted)
        rows, news = checked_ids(rows, "news_id", matters)
        noted["events about no article, left out"] = pc.and_(matters, news.is_null()).true_count
        matters = pc.and_(matters, news.is_valid())

        rows, users = checked_ids(rows, "user_id", matters)
        users = pc.if_else(pc.is_in(users, pa.array(self.anonymous, pa.string())), None, users)
        forgotten = pc.and_(matters, pa.array(self.forgotten.among(users)))
        matters, noted[FORGOTTEN] = pc.and_not(matters, forgotten), forgotten.true_count

        impressions = pa.nulls(len(rows), pa.string())
        if self.has_ids:
            rows, impressions = checked_ids(rows, "impression_id", matters)
        times = times_of(rows, self.time_format)
        rows = rows.reject(pc.and_(matters, times.is_null()), UNREADABLE_TIME)
        clicked = pa.repeat(self.all_clicks and not self.has_shown, len(rows))
        if "clicked" in rows and (clicked := flags_of(rows, "clicked")).null_count:
            empty = pc.and_(matters, names_of(rows, "clicked").is_null())
            unknown = pc.and_not(pc.and_(matters, clicked.is_null()), empty)
            rows = rows.reject(unknown, "a clicked that is not 0, 1, true or false")
            noted["rows with an empty clicked, taken as non-clicks"] = empty.true_count
        clicked = clicked.fill_null(False)
        sound = pc.and_(matters, rows.reasons.is_null())
        if self.is_click_log:
            noted[NO_CLICKS] += pc.and_not(sound, clicked).true_count
            sound = pc.and_(sound, clicked)
        clicked = pc.or_(clicked, alone)
        return CheckedEvents(rows, sound, users, impressions, news, times, clicked, alone, noted)

    def _by_type(self, rows: Rows, noted: Counter[str]) -> tuple[pa.Array, pa.Array]:
        """Whether each row is a view or a click at all, and whether it is a click alone."""
        matters = rows.reasons.is_null()
        alone = pa.repeat(self.is_click_log or (self.all_clicks and self.has_shown), len(rows))
        if CLICK_ALONE in rows:  # as in a service's log
            alone = flags_of(rows, CLICK_ALONE).fill_null(False)
        if "event" in rows:
            is_view, is_click, others = self.types.sort(rows)
            noted.update(others)
            if self.is_click_log:
                noted[NO_CLICKS] += pc.and_(matters, is_view).true_count
                return pc.and_(matters, is_click), alone
            matters = pc.and_(matters, pc.or_(is_view, is_click))
            alone = alone if self.all_clicks else pc.or_(alone, is_click)
        return matters, pc.and_not(alone, rows[_FROM_SHOWN]) if _FROM_SHOWN in rows else alone

    def _one_for_each_article(self, rows: Rows) -> Rows:
        cells = [rows[role].to_pylist() for role in ("shown", "news_id", "clicked", "position")]
        for place, role in ((1, "news_id"), (2, "clicked")):
            pairs = zip(cells[place], are_lists(rows, role).to_pylist(), strict=True)
            cells[place] = [items_of(cell) if is_list else cell for cell, is_list in pairs]
        matters, reasons = self._by_type(rows, Counter())[0].to_pylist(), rows.reasons.to_pylist()
        # With nothing to tell clicks by, a list of views would pass for so many clicks.
        tells_clicks = self.is_click_log or self.has_shown or "event" in rows
        all_clicks = self.all_clicks and not tells_clicks
        by_row = []
        for row, (shown, own, label, position) in enumerate(zip(*cells, strict=True)):
            try:
                found = _articles(items_of(shown), own, label, position, all_clicks)
            except ValueError as reason:
                found, reasons[row] = [], str(reason) if matters[row] else reasons[row]
            by_row.append(found if found and matters[row] else [_RowArticle()])
        return _repeated(replace(rows, reasons=pa.array(reasons, pa.string())), by_row)


def _lists_news(rows: Rows) -> bool:
    is_nested = pa.types.is_nested(rows["news_id"].type)
    return not rows.is_ours and bool(is_nested or are_lists(rows, "news_id").true_count)


class _RowArticle(NamedTuple):
    news_id: object = None
    clicked: object = None
    position: object = None
    from_shown: bool = False


def _articles(
    shown: list[object], own: object, label: object, position: object, all_clicks: bool
) -> list[_RowArticle]:
    """The views that a row lists, and then its own articles. A ValueError says why it is malformed.

    Labels may be a list too, with one for each listed article.
    """
    owns = own if isinstance(own, list) else [own]
    ids = shown or owns
    if max(len(shown), len(owns)) > MAX_CANDIDATES:
        raise ValueError(TOO_MANY_CANDIDATES)
    if any(isinstance(each, dict | list) for each in (*shown, *owns)):
        raise ValueError(_RECORDS)
    if "..." in ids:
        raise ValueError(_CUT_SHORT)
    if shown and isinstance(own, str) and own not in shown and len(parts := items_of(own)) > 1:
        owns = parts if set(parts) & set(map(cell_text, shown)) else owns
    owns = [each for each in owns if each not in NULLS and each is not None]
    flag = parse_flag(str(label))
    if shown and flag is not False and not (flag and owns):  # It is not about the row's own.
        label = items_of(label) or label
    if isinstance(label, list):
        labels, label = label or [False] * len(ids), False
    else:
        labels = [False if shown else label] * len(ids)
        if not shown and len(ids) > 1 and (all_clicks or flag):
            raise ValueError(_WHICH_CLICK)
    if len(labels) != len(ids):
        raise ValueError(_WHICH_CLICK)
    if not shown and len(ids) == 1:
        return [_RowArticle(ids[0], labels[0], position)]
    places = (len(ids) == 1 and items_of(position)[:1]) or range(1, len(ids) + 1)
    views = [_RowArticle(*each, bool(shown)) for each in zip(ids, labels, places, strict=True)]
    return views + [_RowArticle(each, label) for each in owns if shown]


def _repeated(rows: Rows, by_row: list[list[_RowArticle]]) -> Rows:
    places = np.repeat(np.arange(len(rows)), [len(articles) for articles in by_row])
    news, labels, positions, from_shown = zip(*itertools.chain(*by_row), strict=True)
    cells = {"news_id": news, "position": positions}
    if "clicked" in rows:
        cells["clicked"] = labels
    kept = [name for name in rows.table.column_names if name not in (*cells, "shown")]
    columns = {name: rows[name].take(places) for name in kept} | {_FROM_SHOWN: pa.array(from_shown)}
    columns |= {role: pa.array(map(cell_text, each), pa.string()) for role, each in cells.items()}
    return replace(
        rows,
        table=pa.table(columns),
        lines=rows.lines[places],
        reasons=rows.reasons.take(places),
        content=lambda row: rows.content(int(places[row])),
    )
