"""The commands that make and describe datasets."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.console import say
from bigfair.core.options import AsJson, Columns, DatasetArgument, Master, option
from bigfair.etl.settings import (
    DEFAULT_TOKENIZER,
    EVENT_ROLES,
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
    from bigfair.etl.sources.mind import build_mind

    settings = EtlSettings(
        tokenizer or [DEFAULT_TOKENIZER],
        cold_threshold,
        max_rejected,
        master,
        popularity_delay,
        check,
    )
    _describe(build_mind(train, valid, test, out, settings))


@etl.command()
def ebnerd(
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
    from bigfair.etl.sources.ebnerd import build_ebnerd

    names = tokenizer or [MULTILINGUAL_TOKENIZER, DEFAULT_TOKENIZER]
    settings = EtlSettings(
        names, cold_threshold, max_rejected, master, popularity_delay, check, segment or []
    )
    _describe(build_ebnerd(train, valid, test, articles, out, settings))


@etl.command()
def events(
    events: Annotated[
        str,
        option("user_id, news_id, time, and optionally impression_id, clicked and event.", "PATH"),
    ],
    news: Annotated[str, option("news_id, title, and optionally category and published.", "PATH")],
    out: Out,
    clicks: Annotated[str | None, option("Clicks, if they are a log of their own.", "PATH")] = None,
    column: Columns = None,
    segment: Segments = None,
    view_event: Annotated[
        list[str] | None, option("A value of the role event that means a view.", "VALUE")
    ] = None,
    click_event: Annotated[
        list[str] | None, option("A value of the role event that means a click.", "VALUE")
    ] = None,
    test_days: Annotated[
        int, typer.Option(min=0, help="The last UTC days are the test split.")
    ] = EventDefaults.test_days,
    valid_days: Annotated[
        int, typer.Option(min=0, help="The days before those are for validation.")
    ] = EventDefaults.valid_days,
    late_days: Annotated[
        int, typer.Option(min=1, help="The next run still takes in events of this many last days.")
    ] = EventDefaults.late_days,
    since: Annotated[
        str | None, option("Events before this UTC day feed histories only.", "DATE")
    ] = None,
    until: Annotated[str | None, option("Leave out this UTC day and all later.", "DATE")] = None,
    anonymous: Annotated[
        list[str] | None, option("A user id that stands for logged-out readers.", "VALUE")
    ] = None,
    time_format: Annotated[
        str | None, option("s, ms, us, ns or a strptime pattern.", "FORMAT")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Fixes sampled non-clicks.")] = 0,
    tokenizer: Tokenizers = None,
    cold_threshold: ColdThreshold = EtlSettings.cold_threshold,
    max_rejected: MaxRejected = EtlSettings.max_rejected,
    popularity_delay: PopularityDelay = None,
    check: Check = False,
    master: Master = None,
) -> None:
    """Read raw events, one row for each shown article. Run it again to add new days.

    Each PATH is a file, a folder or a quoted glob, in Parquet, CSV, TSV or JSON Lines.
    """
    from bigfair.etl.events import build_events
    from bigfair.inputs.roles import parse_columns

    dataset = build_events(
        events,
        news,
        out,
        clicks=clicks,
        columns=parse_columns(column or [], EVENT_ROLES),
        view_events=view_event or [],
        click_events=click_event or [],
        segments=segment or [],
        test_days=test_days,
        valid_days=valid_days,
        late_days=late_days,
        since=since,
        until=until,
        anonymous=anonymous or [],
        time_format=time_format,
        seed=seed,
        tokenizers=tokenizer or [DEFAULT_TOKENIZER],
        cold_threshold=cold_threshold,
        max_rejected=max_rejected,
        popularity_delay=popularity_delay,
        master=master,
        check=check,
    )
    _describe(dataset)


@etl.command()
def prune(
    dataset: DatasetArgument,
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="The newest versions to keep.")],
) -> None:
    """Remove old versions. Unfinished runs that began with one of them can no longer resume."""
    from bigfair.store.pruning import prune

    gone = prune(dataset, keep)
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
    from bigfair.etl.job import etl_job
    from bigfair.store import Dataset

    location = Dataset.open(dataset).location
    with etl_job(location, EtlSettings(tokenizer, master=master)) as job:
        tokenized = job.keep(Dataset.open(location))
    _describe(tokenized, details=True)


@etl.command()
def popularity(
    dataset: DatasetArgument, popularity_delay: PopularityDelay = None, master: Master = None
) -> None:
    """Compute popularity signals with another delay, or for a dataset that lacks some."""
    from bigfair.etl.job import etl_job
    from bigfair.store import Dataset

    location, settings = (
        Dataset.open(dataset).location,
        EtlSettings((), master=master, popularity_delay=popularity_delay),
    )
    with etl_job(location, settings) as job:
        renewed = job.renew_popularity(Dataset.open(location))
    _describe(renewed)


def stats(
    dataset: DatasetArgument,
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 3 if a health check fails.")] = False,
) -> None:
    """Print a dataset's counts, its health by day, and how well its tokenizers suit the titles."""
    from bigfair.etl.writing.health.alarm import sound_alarm
    from bigfair.etl.writing.health.checks import findings_in
    from bigfair.store import Dataset

    opened = Dataset.open(dataset)
    _describe(opened, details=True, as_json=as_json)
    sound_alarm(findings_in(opened.manifest.parts, opened.manifest.ingestion), check)


def simulate(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    users: Annotated[int, typer.Option(min=10, max=20_000_000, help="How many users there are.")],
    log_format: Annotated[
        str, typer.Option("--format", metavar="mind|events", help="The logs' layout.")
    ] = "mind",
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same logs.")] = 0,
    articles: Annotated[
        int | None, typer.Option(min=500, help="By default, in MIND's proportion to the users.")
    ] = None,
    days: Annotated[int, typer.Option(min=2, max=366, help="The days that the logs span.")] = 7,
) -> None:
    """Write simulated logs with MIND's shape."""
    from bigfair.etl.simulator.writing import write_simulation

    say(write_simulation(out, log_format, users, articles, days, seed))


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
