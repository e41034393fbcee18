"""The options of the commands that make and use an exported model. This module must import quickly."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from bigfair.core.options import (
    Argument,
    Columns,
    Option,
    Options,
    PathOrUri,
    Plugins,
    SelectionOptions,
)
from bigfair.recommend.request import RankingOptions

STARTER_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"

ModelArgument = Annotated[PathOrUri, Argument("An exported model's folder or URI.", "MODEL")]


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


@dataclass(frozen=True)
class RecommendOptions(RankingOptions, Options):
    model: ModelArgument
    _: KW_ONLY
    user: Annotated[Any, Option("The reader's id.", "ID", flags=("--user", "--user-id"))] = None
    news: Annotated[PathOrUri | None, Option("New articles, as embed takes them.", "PATH")] = None
    column: Columns = None
    plugin: Plugins = None
