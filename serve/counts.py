"""Fresh popularity counts, from a caller or from a user's table."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.popularity import HALF_LIFE_HOURS, signals_of
from bigfair.core.ragged import Array
from bigfair.inputs.numbers import numbers_of
from bigfair.inputs.roles import ColumnNames, Roles
from bigfair.inputs.tables import read_table_rows
from bigfair.inputs.values import ids_of
from bigfair.store.location import Place

COUNT_ROLES = ("news_id", "clicks", "views", "age_hours")

Counts = Mapping[str, Sequence[float]]  # clicks, views and, if it is known, the age in hours


def signals_from(counts: Counts) -> Array:
    """[articles, 3], in the order of `counts`."""
    checked = [_checked(news_id, figures) for news_id, figures in counts.items()]
    clicks, views, age = np.array(checked).reshape(-1, 3).T
    return signals_of(clicks, views, views, age)


def _checked(news_id: str, figures: Sequence[float]) -> list[float]:
    try:
        numbers = [float(figure) for figure in figures]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in (2, 3) or not all(0 <= number < math.inf for number in numbers):
        raise InputError(
            f"the popularity of {news_id} is {figures!r:.60}. "
            "Give (clicks, views) or (clicks, views, age_hours), none of them negative."
        )
    return [*numbers, HALF_LIFE_HOURS][:3]


def counts_in(table: pa.Table) -> Counts:
    ids, *figures = (table[role].to_pylist() for role in COUNT_ROLES)
    return dict(zip(ids, zip(*figures, strict=True), strict=True))


def count_roles(names: ColumnNames) -> Roles:
    return Roles(COUNT_ROLES[:3], COUNT_ROLES[3:], names, numeric=COUNT_ROLES[1:])


def read_counts(place: Place, names: ColumnNames) -> Counts:
    counts: dict[str, Sequence[float]] = {}
    for rows in read_table_rows(place, count_roles(names)):
        columns = {"news_id": ids_of(rows, "news_id")}
        rows = rows.reject(columns["news_id"].is_null(), "no news id")
        for role in COUNT_ROLES[1:]:
            numbers = numbers_of(rows, role)
            if role not in rows.table.column_names:
                numbers = numbers.fill_null(HALF_LIFE_HOURS)
            sound = pc.and_(pc.is_finite(numbers), pc.greater_equal(numbers, 0))
            cause = f"{role} is not 0 or more, written as plainly as 1234.5"
            rows = rows.reject(pc.invert(sound.fill_null(False)), cause)
            columns[role] = numbers
        repeats = []
        for news_id, *figures in zip(*(c.to_pylist() for c in columns.values()), strict=True):
            repeats.append(counts.setdefault(news_id, figures) != figures)
        rows.reject(pa.array(repeats, pa.bool_()), "other counts for an id that has some").insist()
    return counts
