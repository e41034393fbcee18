"""A request's options, declared once for Python, the command line and HTTP.

This module must import quickly.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, get_args

from bigfair.core.errors import InputError
from bigfair.core.options import Option, Switch

MOST_EXPLAINED = 100  # Each takes about a millisecond.
MOST_INTERESTS, LONGEST_INTEREST = 10, 256

Variety = Annotated[
    float, Option("How much to favour unlike and little shown stories.", ge=0, le=1)
]
Several = Iterable[Any] | None


def _ids(text: str) -> list[str]:
    from bigfair.inputs.rows import split_ids

    return split_ids(text)


def _candidates(text: str) -> list[str]:
    if not (ids := _ids(text)):
        raise InputError("--candidates names no id. Leave it out to rank the whole catalogue.")
    return ids


def _names(texts: list[str]) -> list[str]:
    """A name may hold a comma itself, so each value also stands whole."""
    return [part.strip() for each in texts for part in (each, *each.split(","))]


def _subjects(texts: list[str]) -> list[str]:
    return [part for each in texts for part in each.split(",")]


def _segments(pairs: list[str]) -> dict[str, str]:
    if unclear := [each for each in pairs if "=" not in each]:
        raise InputError(f"--context is {unclear[0]!r}. Write it as device=phone.")
    return dict(each.split("=", 1) for each in pairs)


class OneId(Option):
    """An article's id, of any type."""


class IdList(Option):
    """Articles' ids, in any container."""


class NameList(Option):
    """Texts, in any container."""


def _filter(help: str) -> NameList:
    return NameList(help, "NAME,NAME", repeats=True, parse=_names)


@dataclass(frozen=True, kw_only=True)
class RankingOptions:
    history: Annotated[Iterable[Any], IdList("Clicks, oldest first.", "ID,ID", parse=_ids)] = ()
    interests: Annotated[
        Several,
        NameList("Subjects, in the reader's words.", "TEXT,TEXT", repeats=True, parse=_subjects),
    ] = None
    candidates: Annotated[
        Several, IdList("By default a front page from all articles.", "ID,ID", parse=_candidates)
    ] = None
    top: Annotated[int | None, Option("How many to give. In Python, None gives all.", ge=1)] = 10
    similar_to: Annotated[Any, OneId("An article, to get related stories.", "ID")] = None
    exclude: Annotated[Several, IdList("Articles to leave out.", "ID,ID", parse=_ids)] = None
    categories: Annotated[Several, _filter("Only these.")] = None
    exclude_categories: Annotated[Several, _filter("None of these.")] = None
    tags: Annotated[Several, _filter("Only articles with at least one of these.")] = None
    exclude_tags: Annotated[Several, _filter("No article with any of these.")] = None
    max_age_hours: Annotated[float | None, Option("Only articles this young.", ge=0)] = None
    skip_read: Annotated[
        bool | None, Switch("Leave out the history. By default only without candidates.")
    ] = None
    variety: Variety = 0.0
    time: Annotated[Any, Option("By default now.", "2024-03-05T14:30Z")] = None
    page: Annotated[Any, OneId("The article being read.", "ID")] = None
    context: Annotated[
        Mapping[str, Any] | None,
        Option("For a ranker, a segment's value.", "NAME=VALUE", repeats=True, parse=_segments),
    ] = None
    explain: Annotated[bool, Option("Give each score by group of signals.")] = False


# Each option's type, and its declaration.
DECLARED: dict[str, tuple[Any, ...]] = {f.name: get_args(f.type) for f in fields(RankingOptions)}


@dataclass(frozen=True, kw_only=True)
class Request(RankingOptions):
    """Once it is made, its ids and names are lists of plain text."""

    user_id: Any = None
    skip_unknown: bool = False

    def __post_init__(self) -> None:
        from bigfair.events.ids import id_of
        from bigfair.recommend.arguments import as_context, as_ids, as_list, as_optional_id

        own = vars(self)
        for name, (_, option) in DECLARED.items():
            if (value := own[name]) is None and getattr(RankingOptions, name) is None:
                continue
            if isinstance(option, IdList):
                own[name] = as_ids(value)
            elif isinstance(option, NameList):
                own[name] = as_ids(as_list(value, name.removeprefix("exclude_")))
            elif isinstance(option, OneId):
                own[name] = as_optional_id(value)
            elif name != "top" and option.ge is not None:
                _require_between(name, value, option.ge, option.le or math.inf)
        own["user_id"], own["context"] = id_of(self.user_id), as_context(self.context)
        own["interests"] = interests = [e.strip() for e in self.interests or () if e.strip()]
        if self.top is not None and not (isinstance(self.top, Integral) and self.top >= 1):
            raise InputError(f"top is {self.top!r:.60}. Ask for a whole number, at least 1.")
        if self.explain and (self.top is None or self.top > MOST_EXPLAINED):
            raise InputError(
                f"explain is for at most {MOST_EXPLAINED} stories. Ask for a lower top."
            )
        if len(interests) > MOST_INTERESTS or any(len(e) > LONGEST_INTEREST for e in interests):
            raise InputError(
                f"give at most {MOST_INTERESTS} interests, of up to {LONGEST_INTEREST} characters."
            )


def _require_between(name: str, value: object, lowest: float, highest: float) -> None:
    if not (isinstance(value, Real) and lowest <= float(value) <= highest):
        raise InputError(f"{name} is {value!r:.60}. Give a number from {lowest} to {highest}.")
