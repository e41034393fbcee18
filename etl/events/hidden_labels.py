"""A log with no `clicked` is taken for clicks only, unless another column seems to tell them apart."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.options import plain_name
from bigfair.inputs.roles import other_column, words_of
from bigfair.inputs.rows import Rows, names_of, parse_flag

Values = frozenset[str | None]  # some of a column's, in lower case

_MOST_VALUES = 50
_NAMES_OF_LABELS = {"click", "clicks", "isclick", "isclicked", "wasclicked", "label"}
_CLICK_WORDS = {"click", "clicks", "clicked", "tap", "tapped"}
_LABEL_WORDS = _CLICK_WORDS | {"label", "target", "y", "read", "opened", "engaged", "converted"}
_LABEL_WORDS |= {"response", "outcome", "relevant", "relevance", "reward", "positive", "feedback"}
_COUNT_WORDS = {"clicks", "count", "num", "n"}
_TIME_WORDS = {"time", "timestamp", "ts", "at", "date"}
_EVENT_WORDS = {"event", "evt", "action", "behavior", "behaviour", "interaction", "activity"}
_TYPE_WORDS = {"type", "name", "kind", "code"}
_IMPRESSION = re.compile(r"(\w+[ _-])?(impression|impr?|exposure|expose|shown|in_?view)s?")
_VIEW = re.compile(r"view|show|display|seen|render")
_CLICK = re.compile(r"click|tap|open|read|select")


@dataclass(frozen=True)
class LabelWatch:
    """A log's first rows may be all clicks and its other files not, so every batch is checked."""

    first_values: Mapping[str, Values]

    @classmethod
    def of(cls, head: Rows) -> "LabelWatch":
        """From first rows that have all their columns. It refuses what those give away."""
        first_values = {}
        for name in _other_names(head):
            values = _values(head, name)
            _refuse_if_telling(head.file, name, values)
            if _are_flags(values) and _varies_within_impressions(head, name):
                raise _labels(head.file, name)
            text = " ".join(filter(None, values))
            is_one_type = len(values) == 1 and (_VIEW.search(text) or _CLICK.search(text))
            if is_one_type or _has_telling_name(name):
                first_values[name] = values
        return cls(first_values)

    def watches(self, name: str) -> bool:
        return name in self.first_values or _has_telling_name(name)

    def check(self, rows: Rows) -> None:
        for name in filter(self.watches, _other_names(rows)):
            values = self.first_values.get(name, frozenset()) | _values(rows, name)
            _refuse_if_telling(rows.file, name, values)


def _other_names(rows: Rows) -> list[str]:
    return [name for name in rows.names if other_column(name) in rows.table.column_names]


def _has_telling_name(name: str) -> bool:
    bare = name.partition(":")[0]
    words = set(words_of(bare))
    return bool(words & _LABEL_WORDS or plain_name(bare) in _NAMES_OF_LABELS or _names_types(words))


def _names_types(words: set[str]) -> bool:
    is_bare = words <= _EVENT_WORDS | {"user"}
    return bool(words & _EVENT_WORDS and (words & _TYPE_WORDS or is_bare))


def _values(rows: Rows, name: str) -> Values:
    with suppress(InputError):  # A list or a struct is no label.
        column = names_of(rows, other_column(name)).filter(rows.reasons.is_null())
        some = pc.unique(pc.utf8_lower(column.drop_null()))[: _MOST_VALUES + 1].to_pylist()
        return frozenset([*some, None] if column.null_count else some)
    return frozenset()


def _refuse_if_telling(file: str, name: str, values: Values) -> None:
    bare = name.partition(":")[0]  # without RecBole's type
    if _looks_like_labels(bare, values):
        raise _labels(file, name)
    if _looks_like_event_types(bare, present := sorted(filter(None, values))):
        raise InputError(
            f"{file}: {name} looks like the type of each event ({', '.join(present)[:200]}), but "
            f"every row would count as a click.\nSay what its values mean: --column event={bare} "
            "--view-event VALUE --click-event VALUE. Without --view-event, the log is one of "
            "clicks only."
        )


def _looks_like_labels(name: str, values: Values) -> bool:
    words, present = set(words_of(name)), list(filter(None, values))
    has_non_clicks = None in values or not all(map(parse_flag, present))
    if plain_name(name) in _NAMES_OF_LABELS:
        return has_non_clicks
    if words & _CLICK_WORDS and words & _TIME_WORDS:
        return bool(present) and None in values
    if words & _CLICK_WORDS and words & _COUNT_WORDS:
        return any(parse_flag(value) is False for value in present)
    return bool(words & _LABEL_WORDS) and _are_flags(values) and has_non_clicks


def _are_flags(values: Values) -> bool:
    present = list(filter(None, values))
    return 0 < len(present) <= 2 and all(v == "-1" or parse_flag(v) is not None for v in present)


def _looks_like_event_types(name: str, values: list[str]) -> bool:
    words, few = set(words_of(name)), len(values) <= _MOST_VALUES
    if _names_types(words) and len(values) > 1 and (few or words & _TYPE_WORDS):
        return True
    short = [value for value in values if few and len(value) <= 30 and "/" not in value]
    views = {value for value in short if _VIEW.search(value)}
    clicks = {value for value in short if _CLICK.search(value)}
    are_most = 2 * len(views | clicks) >= len(values)
    return any(map(_IMPRESSION.fullmatch, short)) or bool(views and clicks - views and are_most)


def _varies_within_impressions(rows: Rows, name: str) -> bool:
    """As a label does, whatever its name, and a flag of the user or the device does not."""
    has_ids = "impression_id" in rows.table.column_names
    keys = {role: rows[role] for role in ("user_id", "impression_id" if has_ids else "time")}
    flags = names_of(rows, other_column(name)).fill_null("")
    table = pa.table({role: names_of(rows, role) for role in keys} | {"flag": flags})
    groups = table.group_by(list(keys)).aggregate([("flag", "count_distinct"), ("flag", "count")])
    mixed = groups.filter(pc.field("flag_count_distinct") > 1)["flag_count"]
    return bool(4 * pc.sum(mixed, min_count=0).as_py() > len(rows))


def _labels(file: str, name: str) -> InputError:
    bare = name.partition(":")[0]
    return InputError(
        f"{file} has a column {name} that looks like labels, but none for the role clicked, so "
        f"every row would count as a click.\nAdd --column clicked={bare}. If all rows are clicks, "
        f"drop that column, or give --column event={bare} and a --click-event for each of its values."
    )
