"""The API's keywords, in the forms that Python callers give them. This module must import quickly."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from bigfair.core.errors import InputError

PathOrUri: TypeAlias = str | os.PathLike[str]
OneOrMany: TypeAlias = PathOrUri | Sequence[PathOrUri] | None
Columns: TypeAlias = Mapping[str, str | Sequence[str]] | OneOrMany


def listed(values: OneOrMany) -> list[str]:
    """For an option that the command line repeats."""
    several = [values] if isinstance(values, str | os.PathLike) else values or []
    return [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in several]


def paths(values: OneOrMany) -> list[Path]:
    return [Path(each) for each in listed(values)]


def column_pairs(columns: Columns) -> list[str]:
    """As `--column` takes them."""
    if not isinstance(columns, Mapping):
        return listed(columns)
    return [f"{role}={name}" for role, names in columns.items() for name in listed(names)]


def require_within(name: str, value: float | None, lowest: float, highest: float) -> None:
    if value is not None and not lowest <= value <= highest:
        raise InputError(f"{name} is {value!r}. Give a number from {lowest:,} to {highest:,}.")
