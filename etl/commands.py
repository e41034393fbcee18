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
    from bigfair.store.dataset import Pruned


def _print_stats(dataset: "DatasetResult", options: object) -> None:
    dataset.show(with_details=isinstance(options, TokenizeOptions | StatsOptions))


def _print_json(dataset: "DatasetResult", _: object) -> None:
    say(json.dumps(dataset.to_dict(), indent=1))
    dataset.warn_of_faults()


@command(MindOptions, _print_stats)
def etl_mind(options: MindOptions) -> "DatasetResult":
    """Build a dataset from MIND's folders or zips, each with behaviors.tsv and news.tsv.

    Example:
        dataset = api.etl_mind(train="logs/train", test="logs/dev", out="out/dataset")
    """
    from bigfair.etl.mind import build_mind

    return build_mind(options)


@command(EbnerdOptions, _print_stats)
def etl_ebnerd(options: EbnerdOptions) -> "DatasetResult":
    """Build a dataset from EB-NeRD's folders or zips, each with behaviors and history.parquet.

    Example:
        api.etl_ebnerd("ebnerd/train", "ebnerd/validation", "out/dataset", segment="device_type")
    """
    from bigfair.etl.ebnerd import build_ebnerd

    return build_ebnerd(options)


@command(EventsOptions, _print_stats)
def etl_events(options: EventsOptions) -> "DatasetResult":
    """Build a dataset from raw events, one row for each shown article. Run it again to add days.

    Each PATH is a file, a folder or a quoted glob, in Parquet, CSV, TSV or JSON.

    Example:
        api.etl_events(spark.table("views"), "news.csv", "out/dataset", column={"user_id": "uid"})
    """
    from bigfair.etl.events.job import ingest_events

    return ingest_events(options)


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


@command(TokenizeOptions, _print_stats)
def etl_tokenize(options: TokenizeOptions) -> "DatasetResult":
    """Add a token table, so that the dataset serves another backbone.

    Example:
        api.etl_tokenize("out/dataset", "FacebookAI/roberta-base")
    """
    from bigfair.etl.job import update_dataset

    update = UpdateOptions(tokenizer=options.tokenizer, master=options.master)
    return update_dataset(options.dataset, update, renew_signals=False)


@command(PopularityOptions, _print_stats)
def etl_popularity(options: PopularityOptions) -> "DatasetResult":
    """Compute popularity signals with another delay, or for a dataset that lacks some.

    Example:
        api.etl_popularity("out/dataset", popularity_delay="1h")
    """
    from bigfair.etl.job import update_dataset

    update = UpdateOptions(popularity_delay=options.popularity_delay, master=options.master)
    return update_dataset(options.dataset, update, renew_signals=True)


@command(StatsOptions, _print_stats, _print_json)
def stats(options: StatsOptions) -> "DatasetResult":
    """Give a dataset's counts, its health by day, and how well its tokenizers suit the titles.

    Example:
        api.stats("out/dataset", check=True).to_dict()
    """
    from bigfair.etl.health import findings_in, sound_alarm
    from bigfair.etl.stats import DatasetResult
    from bigfair.store import Dataset

    dataset = Dataset.open(options.dataset)
    result = DatasetResult(dataset.location, dataset.manifest)
    try:
        sound_alarm(findings_in(result.manifest.parts, result.manifest.ingestion), options.check)
    except BigfairError as error:
        error.result = result
        raise
    return result
