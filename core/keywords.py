"""What users type: the options that several commands share, their forms, and spellings of names.

This module must import quickly.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, TypeAlias

from bigfair.core.options import Argument, Option, Options

PathOrUri: TypeAlias = str | os.PathLike[str]
OneOrMany: TypeAlias = PathOrUri | Iterable[PathOrUri] | None
Values: TypeAlias = str | Iterable[object] | None  # of a table's cells, so perhaps numbers
ColumnMap: TypeAlias = str | Iterable[str] | Mapping[str, str | float | Iterable[str]] | None


def listed(values: OneOrMany | Values) -> list[str]:
    """The texts of an option that takes one value, several or none."""
    if values is None:
        return []
    several = [values] if isinstance(values, str | os.PathLike) else values
    return [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in several]


def plain_name(name: str) -> str:
    """A name with its spelling evened out: `User ID` and `user_id` are the same."""
    return re.sub(r"[\W_]", "", name).casefold()


def paths(values: OneOrMany) -> list[Path]:
    return [Path(each) for each in listed(values)]


def column_pairs(columns: ColumnMap) -> list[str]:
    """As `--column` takes them."""
    if not isinstance(columns, Mapping):
        return listed(columns)
    several = {role: n if isinstance(n, Iterable) else str(n) for role, n in columns.items()}
    return [f"{role}={name}" for role, names in several.items() for name in listed(names)]


DatasetArgument = Annotated[PathOrUri, Argument("A dataset's folder or URI.", "DATASET")]
RunArgument = Annotated[PathOrUri, Argument("A run's folder or URI.", "RUN")]
OtherDataset = Annotated[
    PathOrUri | None, Option("Use this dataset, not the run's own.", "DATASET")
]
Split = Annotated[str, Option("train, valid or test.", "NAME")]
Columns = Annotated[ColumnMap, Option("Your name for a role's column.", "ROLE=NAME", repeats=True)]
Plugins = Annotated[
    OneOrMany,
    Option("Run this file, which adds models, loss terms or students.", "FILE.py", repeats=True),
]
Master = Annotated[
    str | None, Option("Spark's master. By default spark-submit's, or this machine.", "URL")
]
MaxRejected = Annotated[
    float, Option("The share of an input's rows that may be malformed.", ge=0, le=1)
]
ReportFolder = Annotated[PathOrUri | None, Option("Also write a report there.", "REPORT_DIR")]
ColdThreshold = Annotated[
    int | None, Option("A cold user's most clicks. By default the dataset's, or 5.", ge=0, le=10**9)
]


USUAL_VIEW_GAP = 2.0


def _known_encoding(name: object) -> object:
    try:
        "a".encode(str(name)).decode(str(name), "replace")
    except (LookupError, ValueError):
        raise ValueError("should name a text encoding, such as utf-16 or cp1252") from None
    return name


@dataclass(frozen=True, kw_only=True)
class EventLogOptions(Options):
    """How an event log is read."""

    column: Columns = None
    view_event: Annotated[
        Values, Option("A value of the role event that means a view.", "VALUE", repeats=True)
    ] = None
    click_event: Annotated[
        Values, Option("A value of the role event that means a click.", "VALUE", repeats=True)
    ] = None
    since: Annotated[
        date | str | None,
        Option("Events before this UTC day feed histories only.", "DATE", convert=str),
    ] = None
    until: Annotated[
        date | str | None, Option("Leave out this UTC day and all later.", "DATE", convert=str)
    ] = None
    anonymous: Annotated[
        Values, Option("A user id that stands for logged-out readers.", "VALUE", repeats=True)
    ] = None
    time_format: Annotated[str | None, Option("s, ms, us, ns or a strptime pattern.", "FORMAT")] = (
        None
    )
    encoding: Annotated[
        str, Option("The encoding of all text tables.", "NAME", convert=_known_encoding)
    ] = "utf-8"
    view_gap: Annotated[
        float | None,
        Option(
            "With no impression ids, a user's views at most this far apart are one impression. "
            f"By default {USUAL_VIEW_GAP:g}, or what a dataset was built with.",
            "SECONDS",
            ge=0,
            le=600,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    """Which checkpoint a run stands for."""

    checkpoint: Annotated[int | None, Option("By default the selected one.", "STEP")] = None
    max_heavy_loss: Annotated[
        float | None,
        Option(
            "Select the checkpoint that is best for cold users on validation, of those that cost "
            "heavy users at most this much AUC. A fraction: 0.003."
        ),
    ] = None
    cold_threshold: ColdThreshold = None
