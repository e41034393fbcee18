"""What a request lets be shown, and how it is picked. `Recommender.recommend` explains each."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import NamedTuple, TypedDict

from bigfair.core.errors import InputError
from bigfair.recommend.arguments import as_ids, as_list, as_optional_id

MOST_EXPLAINED = 100  # Each takes about a millisecond.


class ListKeywords(TypedDict, total=False):
    exclude: Iterable[str] | None
    categories: Iterable[str] | None
    exclude_categories: Iterable[str] | None
    similar_to: str | None
    max_age_hours: float | None
    skip_read: bool | None
    skip_unknown: bool
    variety: float
    explain: bool


class ListOptions:
    def __init__(
        self,
        candidates: Iterable[object] | None,
        top: int | None,
        exclude: Iterable[object] | None = None,
        categories: Iterable[str] | None = None,
        exclude_categories: Iterable[str] | None = None,
        similar_to: object = None,
        max_age_hours: float | None = None,
        skip_read: bool | None = None,
        skip_unknown: bool = False,
        variety: float = 0.0,
        explain: bool = False,
    ) -> None:
        if top is not None and not (isinstance(top, Integral) and top >= 1):
            raise InputError(f"top is {top!r:.60}. Ask for a whole number, at least 1.")
        if explain and (top is None or top > MOST_EXPLAINED):
            raise InputError(
                f"explain is for at most {MOST_EXPLAINED} stories. Ask for a lower top."
            )
        if max_age_hours is not None:
            _require_between("max_age_hours", max_age_hours, 0, math.inf)
        _require_between("variety", variety, 0, 1)
        self.candidates = None if candidates is None else as_ids(candidates)
        self.top = top
        self.exclude = [] if exclude is None else as_ids(exclude)
        self.categories = _names(categories)
        self.exclude_categories = _names(exclude_categories)
        self.similar_to = as_optional_id(similar_to)
        self.max_age_hours = max_age_hours
        self.skip_read = candidates is None if skip_read is None else skip_read
        self.skip_unknown = skip_unknown
        self.variety = variety
        self.explain = explain


class Request(NamedTuple):
    history: list[str]
    user_id: str | None
    choice: ListOptions
    page: str | None = None
    context: Mapping[str, object] | None = None


def _names(categories: Iterable[str] | None) -> list[str] | None:
    return None if categories is None else as_ids(as_list(categories, "categories"))


def _require_between(name: str, value: object, lowest: float, highest: float) -> None:
    if not (isinstance(value, Real) and lowest <= float(value) <= highest):
        raise InputError(f"{name} is {value!r:.60}. Give a number from {lowest} to {highest}.")
