"""The commands that make and describe datasets. Each loads Spark only when it is run."""

import json
from typing import TYPE_CHECKING

from bigfair.core.console import say
from bigfair.core.errors import BigfairError
from bigfair.core.options import command
from bigfair.etl.options import (
    EbnerdOptions,
    EventsOptions,
    MindOptions,
    PopularityOptions,
    PruneOptions,
    StatsOptions,
    TokenizeOptions,
    UpdateOptions,
)

if TYPE_CHECKING:
    from bigfair.etl.stats import DatasetResult
    from bigfair.store import Dataset
    from bigfair.store.dataset import Pruned


def _print_dataset(dataset: "Dataset", options: object) -> None:
    from bigfair.etl.stats import dataset_stats, print_details, print_stats, warn_of_faults

    print_stats(figures := dataset_stats(dataset), dataset)
    if isinstance(options, StatsOptions | TokenizeOptions):
        print_details(figures)
    warn_of_faults(figures, dataset)


def _print_dataset_json(dataset: "Dataset", _: object) -> None:
    from bigfair.etl.stats import dataset_stats, warn_of_faults

    say(json.dumps(figures := dataset_stats(dataset), indent=1))
    warn_of_faults(figures, dataset)


def _result(dataset: "Dataset") -> "DatasetResult":
    from bigfair.etl.stats import DatasetResult

    return DatasetResult.of(dataset)


@command(MindOptions, _print_dataset)
def etl_mind(options: MindOptions) -> "DatasetResult":
    """Build a dataset from MIND's folders or zips, each with behaviors.tsv and news.tsv.

    Example:
        dataset = api.etl_mind(train="logs/train", test="logs/dev", out="out/dataset")
    """
    from bigfair.etl.mind import build_mind

    return _result(build_mind(options))


@command(EbnerdOptions, _print_dataset)
def etl_ebnerd(options: EbnerdOptions) -> "DatasetResult":
    """Build a dataset from EB-NeRD's folders or zips, each with behaviors and history.parquet.

    Example:
        api.etl_ebnerd("ebnerd/train", "ebnerd/validation", "out/dataset", segment="device_type")
    """
    from bigfair.etl.ebnerd import build_ebnerd

    return _result(build_ebnerd(options))


@command(EventsOptions, _print_dataset)
def etl_events(options: EventsOptions) -> "DatasetResult":
    """Build a dataset from raw events, one row for each shown article. Run it again to add days.

    Each PATH is a file, a folder or a quoted glob, in Parquet, CSV, TSV or JSON.

    Example:
        api.etl_events(spark.table("views"), "news.csv", "out/dataset", column={"user_id": "uid"})
    """
    from bigfair.etl.events.job import ingest_events

    return _result(ingest_events(options))


def _print_pruned(gone: "Pruned", _: object) -> None:
    say(f"Removed {gone.versions} versions and {gone.files:,} files ({gone.size / 1e6:,.1f} MB).")


@command(PruneOptions, _print_pruned)
def etl_prune(options: PruneOptions) -> "Pruned":
    """Remove old versions. Unfinished runs that began with one of them can no longer resume.

    Example:
        api.etl_prune("out/dataset", keep=14).size
    """
    from bigfair.store.dataset import prune

    return prune(options.dataset, options.keep)


@command(TokenizeOptions, _print_dataset)
def etl_tokenize(options: TokenizeOptions) -> "DatasetResult":
    """Add a token table, so that the dataset serves another backbone.

    Example:
        api.etl_tokenize("out/dataset", "FacebookAI/roberta-base")
    """
    from bigfair.etl.job import etl_job
    from bigfair.store import Dataset

    location = Dataset.open(options.dataset).location
    with etl_job(
        location, UpdateOptions(tokenizer=options.tokenizer, master=options.master)
    ) as job:
        return _result(job.keep(Dataset.open(location)))


@command(PopularityOptions, _print_dataset)
def etl_popularity(options: PopularityOptions) -> "DatasetResult":
    """Compute popularity signals with another delay, or for a dataset that lacks some.

    Example:
        api.etl_popularity("out/dataset", popularity_delay="1h")
    """
    from bigfair.etl.job import etl_job
    from bigfair.store import Dataset

    location = Dataset.open(options.dataset).location
    update = UpdateOptions(popularity_delay=options.popularity_delay, master=options.master)
    with etl_job(location, update) as job:
        return _result(job.renew_popularity(Dataset.open(location)))


@command(StatsOptions, _print_dataset, _print_dataset_json)
def stats(options: StatsOptions) -> "DatasetResult":
    """Give a dataset's counts, its health by day, and how well its tokenizers suit the titles.

    Example:
        api.stats("out/dataset", check=True).to_dict()
    """
    from bigfair.etl.health import findings_in, sound_alarm
    from bigfair.store import Dataset

    result = _result(Dataset.open(options.dataset))
    try:
        sound_alarm(findings_in(result.manifest.parts, result.manifest.ingestion), options.check)
    except BigfairError as error:
        error.result = result
        raise
    return result
