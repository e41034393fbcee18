"""The options of the service, and of the commands that feed it. This module must import quickly."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from bigfair.core.options import (
    Argument,
    DatasetArgument,
    Option,
    Options,
    PathOrUri,
    Plugins,
    Values,
)
from bigfair.recommend.request import Variety

TOKEN_VARIABLE = "BIGFAIR_TOKEN"

State = Annotated[
    str,
    Option(
        "Where a service's counts, readers and edits last. `serve` uses MODEL.state.db.",
        "PATH|redis://…",
        envvar="BIGFAIR_STATE",
    ),
]


def token() -> bytes | None:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip()) or None


@dataclass(frozen=True)
class PromoteOptions(Options):
    model: Annotated[
        PathOrUri | None, Argument("An exported model's folder or URI.", "[MODEL]")
    ] = None
    _: KW_ONLY
    to: Annotated[PathOrUri, Option("The folder or URI that `serve` is given.", "PRODUCTION")]
    share: Annotated[
        float | None,
        Option(
            "Begin an experiment: only this share of readers gets it, such as 0.1. The next promote "
            "without it ends the experiment.",
            gt=0,
            lt=1,
        ),
    ] = None
    dataset: Annotated[
        PathOrUri | None,
        Option(
            "Refuse it if its front page is worse than production's on these test days.", "DATASET"
        ),
    ] = None
    back: Annotated[bool, Option("Instead, return to the control or the model before.")] = False
    plugin: Plugins = None


@dataclass(frozen=True)
class RememberOptions(Options):
    dataset: DatasetArgument
    state: State


@dataclass(frozen=True)
class ServeOptions(Options):
    """They are sent to each worker process."""

    model: Annotated[str, Argument("An exported model, or the folder of `promote`.", "MODEL")]
    _: KW_ONLY
    host: Annotated[str, Option(f"Any but loopback needs {TOKEN_VARIABLE}.", "ADDRESS")] = (
        "127.0.0.1"
    )
    port: Annotated[int, Option("0 takes a free one.", ge=0, le=65_535)] = 8000
    workers: Annotated[int, Option("One for each core.", ge=1, le=256)] = 1
    state: State = ""
    remember: Annotated[bool, Option("Keep each reader's latest clicks in the state.")] = False
    anonymous: Annotated[
        Values, Option("A user id that stands for logged-out readers.", "ID", repeats=True)
    ] = None
    log: Annotated[
        str | None, Option("Write events and articles here, for the next night.", "FOLDER")
    ] = None
    log_days: Annotated[
        int | None, Option("Remove the log's days that are older.", ge=1, le=36_500)
    ] = None
    variety: Variety = 0.0
    shuffle_share: Annotated[
        float,
        Option(
            "Shuffle this share of lists, such as 0.02, to learn the effect of position.",
            ge=0,
            le=1,
        ),
    ] = 0.0
    allow_no_token: Annotated[
        bool, Option("With no token, answer other machines and proxies too.")
    ] = False
    plugin: Plugins = None
