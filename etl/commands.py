"""The commands that make and describe datasets."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.options import AsJson, DatasetArgument, Master
from bigfair.etl.settings import DEFAULT_TOKENIZER, EtlSettings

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


@etl.command()
def mind(
    train: Train,
    test: Test,
    out: Out,
    valid: Valid = None,
    tokenizer: Tokenizers = None,
    cold_threshold: ColdThreshold = EtlSettings.cold_threshold,
    max_rejected: MaxRejected = EtlSettings.max_rejected,
    master: Master = None,
) -> None:
    """Read MIND's folders or zips, each with behaviors.tsv and news.tsv."""
    from bigfair.etl.mind import build_mind

    settings = EtlSettings(tokenizer or [DEFAULT_TOKENIZER], cold_threshold, max_rejected, master)
    _describe(build_mind(train, valid, test, out, settings))


@etl.command()
def tokenize(
    dataset: DatasetArgument,
    tokenizer: Annotated[
        list[str], typer.Option(metavar="NAME|RUN", help="A model's name or folder, or a run.")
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


def stats(dataset: DatasetArgument, as_json: AsJson = False) -> None:
    """Print a dataset's counts, and how well its tokenizers suit the titles."""
    from bigfair.store import Dataset

    _describe(Dataset.open(dataset), details=True, as_json=as_json)


def simulate(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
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

    print(write_simulation(out, log_format, users, articles, days, seed))


def _describe(dataset: "Dataset", details: bool = False, as_json: bool = False) -> None:
    from bigfair.etl.stats import dataset_stats, print_details, print_stats, warn_of_faults

    figures = dataset_stats(dataset)
    if as_json:
        print(json.dumps(figures, indent=1))
    else:
        print_stats(figures, dataset)
        if details:
            print_details(figures)
    warn_of_faults(figures, dataset)
