"""The options of the commands that make and describe datasets. This module must import quickly."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Protocol, runtime_checkable

from bigfair.core.errors import InputError
from bigfair.core.options import (
    DatasetArgument,
    EventLogOptions,
    Master,
    MaxRejected,
    OneOrMany,
    Option,
    Options,
    PathOrUri,
    Values,
    listed,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
else:

    @runtime_checkable
    class DataFrame(Protocol):
        """Spark's, classic or Connect's, told without importing Spark."""

        sparkSession: object


DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
MULTILINGUAL_TOKENIZER = "FacebookAI/xlm-roberta-base"
USUAL_DELAY_MINUTES = 10
MOST_DELAY_DAYS = 7

_UNITS = {
    spelling: seconds
    for unit, seconds in {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400}.items()
    for spelling in (unit[0], unit[:3], unit, f"{unit}s")
}


Out = Annotated[PathOrUri, Option("The folder or URI to write.", "DATASET")]
PopularityDelay = Annotated[
    str | None,
    Option(
        f"How long a view or click takes to reach the counts. By default {USUAL_DELAY_MINUTES}m.",
        "TIME",
    ),
]


@dataclass(frozen=True, kw_only=True)
class EtlOptions(Options):
    """Those of every job that builds a dataset."""

    USUAL_TOKENIZERS: ClassVar[Sequence[str]] = (DEFAULT_TOKENIZER,)

    tokenizer: Annotated[
        OneOrMany,
        Option(f"A model's name or folder. By default {DEFAULT_TOKENIZER}.", "NAME", repeats=True),
    ] = None
    cold_threshold: Annotated[
        int, Option("The most past clicks of a cold user.", ge=0, le=10**9)
    ] = 5
    max_rejected: MaxRejected = 0.01
    popularity_delay: PopularityDelay = None
    check: Annotated[bool, Option("Exit 3 and publish nothing if a health check fails.")] = False
    master: Master = None

    @property
    def tokenizers(self) -> Sequence[str]:
        return listed(self.tokenizer) or self.USUAL_TOKENIZERS

    def delay_seconds(self, so_far: int | None) -> int:
        if (text := self.popularity_delay) is None:
            return 60 * USUAL_DELAY_MINUTES if so_far is None else so_far
        terms = re.findall(r"(\d{1,9}(?:\.\d+)?)([a-z]+)", plain := text.lower().replace(" ", ""))
        understood = "".join(number + unit for number, unit in terms if unit in _UNITS)
        if plain != "0" and (not terms or understood != plain):
            raise InputError(
                f"--popularity-delay is {text!r}. Give it with a unit: 30s, 10m, 2h or 1d."
            )
        seconds = math.ceil(sum(float(number) * _UNITS[unit] for number, unit in terms))
        if seconds > MOST_DELAY_DAYS * _UNITS["d"]:
            raise InputError(f"--popularity-delay is {text}, past the limit of {MOST_DELAY_DAYS}d.")
        return seconds


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(EtlOptions):
    segment: Annotated[
        OneOrMany, Option("Keep this column of the log, for evaluate --by.", "COLUMN", repeats=True)
    ] = None


@dataclass(frozen=True)
class MindOptions(EtlOptions):
    train: Annotated[PathOrUri, Option("The training logs.", "PATH")]
    test: Annotated[PathOrUri, Option("The test logs, with or without labels.", "PATH")]
    out: Out
    _: KW_ONLY
    valid: Annotated[
        PathOrUri | None, Option("Validation logs. By default the latest tenth of --train.", "PATH")
    ] = None

    @property
    def sources(self) -> dict[str, PathOrUri]:
        given = {"train": self.train, "valid": self.valid, "test": self.test}
        return {split: place for split, place in given.items() if place is not None}


@dataclass(frozen=True, kw_only=True)
class EbnerdOptions(MindOptions, SegmentOptions):
    USUAL_TOKENIZERS = (MULTILINGUAL_TOKENIZER, DEFAULT_TOKENIZER)

    articles: Annotated[
        PathOrUri | None, Option("By default the articles.parquet beside the splits.", "PATH")
    ] = None
    tokenizer: Annotated[
        OneOrMany,
        Option(f"By default {MULTILINGUAL_TOKENIZER}, and BERT's too.", "NAME", repeats=True),
    ] = None


@dataclass(frozen=True)
class EventsOptions(EventLogOptions, SegmentOptions):
    events: Annotated[
        PathOrUri | DataFrame,
        Option(
            "user_id, news_id, time, and optionally impression_id, clicked, event, shown and position.",
            "PATH",
        ),
    ]
    news: Annotated[
        PathOrUri | DataFrame,
        Option("news_id, title, and optionally category, published and status.", "PATH"),
    ]
    out: Out
    _: KW_ONLY
    clicks: Annotated[
        PathOrUri | DataFrame | None, Option("Clicks, if they are a log of their own.", "PATH")
    ] = None
    test_days: Annotated[
        int | None,
        Option("The last UTC days are the test split. By default a fifth of them, 1 to 7.", ge=0),
    ] = None
    valid_days: Annotated[
        int | None,
        Option("The days before those are for validation. By default 1, if one is spare.", ge=0),
    ] = None
    accept_day: Annotated[
        Values, Option("Use this day although it fails a health check.", "DAY|all", repeats=True)
    ] = None
    late_days: Annotated[
        int, Option("The next run still takes in events of this many last days.", ge=1)
    ] = 2
    seed: Annotated[int, Option("Fixes sampled non-clicks.", ge=0, le=2**32)] = 0
    position_effect: Annotated[
        str | None,
        Option(
            "How clicks fall with position: 1/position, 1/position^0.7, or each position's click "
            "rate, such as 8,5,3.5. Later runs remember it, until one gives `estimate`. By default "
            "it is estimated from shuffled lists.",
            "TEXT",
            convert=str,
        ),
    ] = None


@dataclass(frozen=True)
class PruneOptions(Options):
    dataset: DatasetArgument
    keep: Annotated[int, Option("The newest versions to keep.", ge=1)]


@dataclass(frozen=True)
class TokenizeOptions(Options):
    dataset: DatasetArgument
    tokenizer: Annotated[
        OneOrMany,
        Option(
            "A model's name or folder, a run, or `words` for a fresh word vocabulary.",
            "NAME|RUN",
            repeats=True,
        ),
    ]
    _: KW_ONLY
    master: Master = None


@dataclass(frozen=True)
class PopularityOptions(Options):
    dataset: DatasetArgument
    _: KW_ONLY
    popularity_delay: PopularityDelay = None
    master: Master = None


class UpdateOptions(EtlOptions):
    """For a job that adds to a dataset only what it is asked for."""

    USUAL_TOKENIZERS = ()


@dataclass(frozen=True)
class StatsOptions(Options):
    dataset: DatasetArgument
    _: KW_ONLY
    check: Annotated[bool, Option("Exit 3 if a health check fails.")] = False
