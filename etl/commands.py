"""The commands that make and describe datasets."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.console import say
from bigfair.core.options import (
    Anonymous,
    AsJson,
    ClickEvents,
    Columns,
    DatasetArgument,
    Master,
    Since,
    TimeFormat,
    Until,
    ViewEvents,
    option,
    showing_if_stopped,
)
from bigfair.etl import api
from bigfair.etl.settings import (
    DEFAULT_TOKENIZER,
    MULTILINGUAL_TOKENIZER,
    USUAL_DELAY,
    EtlSettings,
    EventDefaults,
)

if TYPE_CHECKING:
    from bigfair.store import Dataset

etl = typer.Typer(no_args_is_help=True, help="Turn logs into a dataset, with Spark.")

Train = Annotated[str, typer.Option(metavar="PATH", help="The training logs.")]
Test = Annotated[str, typer.Option(metavar="PATH", help="The test logs, with or without labels.")]
Valid = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Validation logs. By default the latest tenth of --train."),
]
Out = Annotated[str, typer.Option(metavar="DATASET", help="The folder or URI to write.")]
Tokenizers = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help=f"A model's name or folder. Repeat for several. By default {DEFAULT_TOKENIZER}.",
    ),
]
ColdThreshold = Annotated[int, typer.Option(min=0, help="The most past clicks of a cold user.")]
MaxRejected = Annotated[
    float, typer.Option(min=0, max=1, help="The share of an input's rows that may be malformed.")
]
PopularityDelay = Annotated[
    str | None,
    option(
        f"How long a view or click takes to reach the counts. By default {USUAL_DELAY}.", "TIME"
    ),
]
Segments = Annotated[
    list[str] | None,
    option("Keep this column of the log, for evaluate --by. Repeat for several.", "COLUMN"),
]
Check = Annotated[
    bool, typer.Option("--check", help="Exit 3 and publish nothing if a health check fails.")
]


@etl.command()
def mind(
    context: typer.Context,
    train: Train,
    test: Test,
    out: Out,
    valid: Valid = None,
    tokenizer: Tokenizers = None,
    cold_threshold: ColdThreshold = EtlSettings.cold_threshold,
    max_rejected: MaxRejected = EtlSettings.max_rejected,
    popularity_delay: PopularityDelay = None,
    check: Check = False,
    master: Master = None,
) -> None:
    """Read MIND's folders or zips, each with behaviors.tsv and news.tsv."""
    _describe(api.etl_mind(**context.params))


@etl.command()
def ebnerd(
    context: typer.Context,
    train: Train,
    test: Test,
    out: Out,
    valid: Valid = None,
    articles: Annotated[
        str | None, option("By default the articles.parquet beside the splits.", "PATH")
    ] = None,
    segment: Segments = None,
    tokenizer: Annotated[
        list[str] | None, option(f"By default {MULTILINGUAL_TOKENIZER}, and BERT's too.", "NAME")
    ] = None,
    cold_threshold: ColdThreshold = EtlSettings.cold_threshold,
    max_rejected: MaxRejected = EtlSettings.max_rejected,
    popularity_delay: PopularityDelay = None,
    check: Check = False,
    master: Master = None,
) -> None:
    """Read EB-NeRD's folders or zips, each with behaviors.parquet and history.parquet."""
    _describe(api.etl_ebnerd(**context.params))


@etl.command()
def events(
    context: typer.Context,
    events: Annotated[
        str,
        option(
            "user_id, news_id, time, and optionally impression_id, clicked, event and position.",
            "PATH",
        ),
    ],
    news: Annotated[str, option("news_id, title, and optionally category and published.", "PATH")],
    out: Out,
    clicks: Annotated[str | None, option("Clicks, if they are a log of their own.", "PATH")] = None,
    column: Columns = None,
    segment: Segments = None,
    view_event: ViewEvents = None,
    click_event: ClickEvents = None,
    test_days: Annotated[
        int, typer.Option(min=0, help="The last UTC days are the test split.")
    ] = EventDefaults.test_days,
    valid_days: Annotated[
        int, typer.Option(min=0, help="The days before those are for validation.")
    ] = EventDefaults.valid_days,
    late_days: Annotated[
        int, typer.Option(min=1, help="The next run still takes in events of this many last days.")
    ] = EventDefaults.late_days,
    since: Since = None,
    until: Until = None,
    anonymous: Anonymous = None,
    time_format: TimeFormat = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Fixes sampled non-clicks.")] = 0,
    tokenizer: Tokenizers = None,
    cold_threshold: ColdThreshold = EtlSettings.cold_threshold,
    max_rejected: MaxRejected = EtlSettings.max_rejected,
    popularity_delay: PopularityDelay = None,
    position_effect: Annotated[
        str | None,
        option(
            "How clicks fall with position: 1/position, 1/position^0.7, or each position's click "
            "rate, such as 8,5,3.5. Later runs remember it, until one gives `estimate`. By default "
            "it is estimated from shuffled lists.",
            "TEXT",
        ),
    ] = None,
    check: Check = False,
    master: Master = None,
) -> None:
    """Read raw events, one row for each shown article. Run it again to add new days.

    Each PATH is a file, a folder or a quoted glob, in Parquet, CSV, TSV or JSON Lines.
    """
    _describe(api.etl_events(**context.params))


@etl.command()
def prune(
    dataset: DatasetArgument,
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="The newest versions to keep.")],
) -> None:
    """Remove old versions. Unfinished runs that began with one of them can no longer resume."""
    gone = api.etl_prune(dataset, keep)
    say(f"Removed {gone.versions} versions and {gone.files:,} files ({gone.size / 1e6:,.1f} MB).")


@etl.command()
def tokenize(
    dataset: DatasetArgument,
    tokenizer: Annotated[
        list[str],
        typer.Option(
            metavar="NAME|RUN",
            help="A model's name or folder, a run, or `words` for a fresh word vocabulary.",
        ),
    ],
    master: Master = None,
) -> None:
    """Add a token table, so that the dataset serves another backbone."""
    _describe(api.etl_tokenize(dataset, tokenizer, master=master), details=True)


@etl.command()
def popularity(
    dataset: DatasetArgument, popularity_delay: PopularityDelay = None, master: Master = None
) -> None:
    """Compute popularity signals with another delay, or for a dataset that lacks some."""
    _describe(api.etl_popularity(dataset, popularity_delay=popularity_delay, master=master))


def stats(
    dataset: DatasetArgument,
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 3 if a health check fails.")] = False,
) -> None:
    """Print a dataset's counts, its health by day, and how well its tokenizers suit the titles."""
    with showing_if_stopped(show := partial(_describe, details=True, as_json=as_json)):
        show(api.stats(dataset, check=check))


def simulate(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    users: Annotated[int, typer.Option(min=10, max=20_000_000, help="How many users there are.")],
    log_format: Annotated[
        str, typer.Option("--format", metavar="mind|events|live", help="The logs' layout.")
    ] = "mind",
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same logs.")] = 0,
    articles: Annotated[
        int | None, typer.Option(min=500, help="By default, in MIND's proportion to the users.")
    ] = None,
    days: Annotated[int, typer.Option(min=2, max=366, help="The days that the logs span.")] = 7,
    service: Annotated[
        str | None, typer.Option(metavar="URL", help="Let live readers visit it for a day.")
    ] = None,
) -> None:
    """Write simulated logs with MIND's shape, or play the readers of a live service."""
    api.simulate(
        out, users, format=log_format, seed=seed, articles=articles, days=days, service=service
    )
    if log_format != "live":
        say(f"Simulated logs of {users:,} users are in {out}")
    elif not service:
        say(f"The articles that a simulated site begins with are in {out}/news.parquet")


def _describe(dataset: "Dataset", details: bool = False, as_json: bool = False) -> None:
    from bigfair.etl.stats import dataset_stats, print_details, print_stats, warn_of_faults

    figures = dataset_stats(dataset)
    if as_json:
        say(json.dumps(figures, indent=1))
    else:
        print_stats(figures, dataset)
        if details:
            print_details(figures)
    warn_of_faults(figures, dataset)
