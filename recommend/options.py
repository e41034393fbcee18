"""The options of the commands that make and use an exported model. This module must import quickly."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from bigfair.core.errors import InputError
from bigfair.core.keywords import (
    Columns,
    PathOrUri,
    Plugins,
    SelectionOptions,
)
from bigfair.core.options import Argument, Option, Options, Switch

STARTER_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"

ModelArgument = Annotated[PathOrUri, Argument("An exported model's folder or URI.", "MODEL")]
Variety = Annotated[
    float, Option("How much to favour unlike and little shown stories.", ge=0, le=1)
]


def _ids(text: str) -> list[str]:
    from bigfair.inputs.values import split_ids

    return split_ids(text)


def _candidates(text: str) -> list[str]:
    if not (ids := _ids(text)):
        raise InputError("--candidates names no id. Leave it out to rank the whole catalogue.")
    return ids


def _categories(texts: list[str]) -> list[str]:
    """A category's name may hold a comma itself, so each value also stands whole."""
    return [part.strip() for each in texts for part in (each, *each.split(","))]


def _segments(pairs: list[str]) -> dict[str, str]:
    if unclear := [each for each in pairs if "=" not in each]:
        raise InputError(f"--context is {unclear[0]!r}. Write it as device=phone.")
    return dict(each.split("=", 1) for each in pairs)


@dataclass(frozen=True)
class ExportOptions(SelectionOptions):
    run: Annotated[PathOrUri | None, Argument("A run's folder or URI.", "[RUN]")] = None
    out: Annotated[
        PathOrUri | None, Option("The model's folder or URI. It is required.", "MODEL")
    ] = None
    _: KW_ONLY
    dataset: Annotated[PathOrUri | None, Option("Take the news from this one.", "DATASET")] = None
    news: Annotated[
        PathOrUri | None,
        Option("With no RUN: make an untrained starter from these articles.", "TABLE"),
    ] = None
    backbone: Annotated[
        str | None, Option(f"The starter's. By default {STARTER_BACKBONE}.", "NAME")
    ] = None
    column: Columns = None
    plugin: Plugins = None


@dataclass(frozen=True)
class EmbedOptions(Options):
    model: ModelArgument
    out: Annotated[PathOrUri, Option("It gets a row for each of the input's.", "VECTORS.parquet")]
    _: KW_ONLY
    news: Annotated[
        PathOrUri | None,
        Option("news.tsv, or a table of news_id, title, abstract and category.", "PATH"),
    ] = None
    histories: Annotated[
        PathOrUri | None, Option("A table of user_id and history, or behaviors.tsv.", "PATH")
    ] = None
    column: Columns = None
    plugin: Plugins = None


@dataclass(frozen=True, kw_only=True)
class RankingOptions(Options):
    """Those that go to `Recommender.recommend`, which checks ids and times in any container."""

    history: Annotated[
        Iterable[Any], Option("Clicks, oldest first. By default none.", "ID,ID", parse=_ids)
    ] = ()
    candidates: Annotated[
        Iterable[Any] | None,
        Option("By default a front page from all articles.", "ID,ID", parse=_candidates),
    ] = None
    top: Annotated[int | None, Option("How many to give. In Python, None gives all.", ge=1)] = 10
    similar_to: Annotated[Any, Option("An article, to get related stories.", "ID")] = None
    exclude: Annotated[
        Iterable[Any] | None, Option("Articles to leave out.", "ID,ID", parse=_ids)
    ] = None
    categories: Annotated[
        Iterable[Any] | None, Option("Only these.", "NAME,NAME", repeats=True, parse=_categories)
    ] = None
    exclude_categories: Annotated[
        Iterable[Any] | None, Option("None of these.", "NAME,NAME", repeats=True, parse=_categories)
    ] = None
    max_age_hours: Annotated[float | None, Option("Only articles this young.")] = None
    skip_read: Annotated[
        bool | None, Switch("Leave out the history. By default only without candidates.")
    ] = None
    variety: Variety = 0.0
    time: Annotated[Any, Option("By default now.", "2024-03-05T14:30Z")] = None
    page: Annotated[Any, Option("For a ranker, the article being read.", "ID")] = None
    context: Annotated[
        Mapping[str, Any] | None,
        Option("For a ranker, a segment's value.", "NAME=VALUE", repeats=True, parse=_segments),
    ] = None
    explain: Annotated[bool, Option("Give each score by group of signals.")] = False


@dataclass(frozen=True)
class RecommendOptions(RankingOptions):
    model: ModelArgument
    _: KW_ONLY
    user: Annotated[Any, Option("The reader's id.", "ID", flags=("--user", "--user-id"))] = None
    news: Annotated[PathOrUri | None, Option("New articles, as embed takes them.", "PATH")] = None
    column: Columns = None
    plugin: Plugins = None
