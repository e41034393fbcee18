"""The functions behind the commands that make and describe datasets."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from bigfair.core.errors import BigfairError
from bigfair.core.keywords import (
    Columns,
    OneOrMany,
    PathOrUri,
    column_pairs,
    listed,
    require_within,
)
from bigfair.etl.settings import (
    DEFAULT_TOKENIZER,
    EVENT_ROLES,
    MULTILINGUAL_TOKENIZER,
    EtlSettings,
    EventDefaults,
)

if TYPE_CHECKING:
    from bigfair.etl.result import DatasetResult
    from bigfair.etl.sources.events.sources import Table
    from bigfair.store import Dataset
    from bigfair.store.pruning import Pruned


def etl_mind(
    train: PathOrUri,
    test: PathOrUri,
    out: PathOrUri,
    *,
    valid: PathOrUri | None = None,
    tokenizer: OneOrMany = None,
    cold_threshold: int = EtlSettings.cold_threshold,
    max_rejected: float = EtlSettings.max_rejected,
    popularity_delay: str | None = None,
    check: bool = False,
    master: str | None = None,
) -> "DatasetResult":
    """Build a dataset from MIND's folders or zips.

    Example:
        dataset = api.etl_mind(train="logs/train", test="logs/dev", out="out/dataset")
    """
    from bigfair.etl.sources.mind import build_mind

    names = listed(tokenizer) or [DEFAULT_TOKENIZER]
    settings = EtlSettings(names, cold_threshold, max_rejected, master, popularity_delay, check)
    return _result(build_mind(train, valid, test, out, settings))


def etl_ebnerd(
    train: PathOrUri,
    test: PathOrUri,
    out: PathOrUri,
    *,
    valid: PathOrUri | None = None,
    articles: PathOrUri | None = None,
    segment: OneOrMany = None,
    tokenizer: OneOrMany = None,
    cold_threshold: int = EtlSettings.cold_threshold,
    max_rejected: float = EtlSettings.max_rejected,
    popularity_delay: str | None = None,
    check: bool = False,
    master: str | None = None,
) -> "DatasetResult":
    """Build a dataset from EB-NeRD's folders or zips."""
    from bigfair.etl.sources.ebnerd import build_ebnerd

    names = listed(tokenizer) or [MULTILINGUAL_TOKENIZER, DEFAULT_TOKENIZER]
    settings = EtlSettings(
        names, cold_threshold, max_rejected, master, popularity_delay, check, listed(segment)
    )
    return _result(build_ebnerd(train, valid, test, articles, out, settings))


def etl_events(
    events: "Table",
    news: "Table",
    out: PathOrUri,
    *,
    clicks: "Table | None" = None,
    column: Columns = None,
    segment: OneOrMany = None,
    view_event: OneOrMany = None,
    click_event: OneOrMany = None,
    test_days: int = EventDefaults.test_days,
    valid_days: int = EventDefaults.valid_days,
    late_days: int = EventDefaults.late_days,
    since: date | str | None = None,
    until: date | str | None = None,
    anonymous: OneOrMany = None,
    time_format: str | None = None,
    seed: int = 0,
    tokenizer: OneOrMany = None,
    cold_threshold: int = EtlSettings.cold_threshold,
    max_rejected: float = EtlSettings.max_rejected,
    popularity_delay: str | None = None,
    position_effect: str | None = None,
    check: bool = False,
    master: str | None = None,
) -> "DatasetResult":
    """Build a dataset from raw events, or add new days. Each table is a path or a Spark DataFrame.

    Example:
        api.etl_events(spark.table("views"), "news.csv", "out/dataset", column={"user_id": "uid"})
    """
    from bigfair.etl.events import build_events
    from bigfair.inputs.roles import parse_columns

    require_within("seed", seed, 0, 2**32)
    dataset = build_events(
        events,
        news,
        out,
        clicks=clicks,
        columns=parse_columns(column_pairs(column), EVENT_ROLES),
        view_events=listed(view_event),
        click_events=listed(click_event),
        segments=listed(segment),
        test_days=test_days,
        valid_days=valid_days,
        late_days=late_days,
        since=since,
        until=until,
        anonymous=listed(anonymous),
        time_format=time_format,
        seed=seed,
        tokenizers=listed(tokenizer) or [DEFAULT_TOKENIZER],
        cold_threshold=cold_threshold,
        max_rejected=max_rejected,
        popularity_delay=popularity_delay,
        position_effect=position_effect,
        master=master,
        check=check,
    )
    return _result(dataset)


def etl_prune(dataset: PathOrUri, keep: int) -> "Pruned":
    """Remove all but the newest versions. The result counts `versions`, `files` and their `size`."""
    from bigfair.store.pruning import prune

    require_within("keep", keep, 1, 10**9)
    return prune(dataset, keep)


def etl_tokenize(
    dataset: PathOrUri, tokenizer: OneOrMany, *, master: str | None = None
) -> "DatasetResult":
    """Add a token table, so that the dataset serves another backbone."""
    from bigfair.etl.job import etl_job
    from bigfair.store import Dataset

    location = Dataset.open(dataset).location
    with etl_job(location, EtlSettings(listed(tokenizer), master=master)) as job:
        return _result(job.keep(Dataset.open(location)))


def etl_popularity(
    dataset: PathOrUri, *, popularity_delay: str | None = None, master: str | None = None
) -> "DatasetResult":
    """Compute popularity signals with another delay, or for a dataset that lacks some."""
    from bigfair.etl.job import etl_job
    from bigfair.store import Dataset

    location = Dataset.open(dataset).location
    with etl_job(
        location, EtlSettings((), master=master, popularity_delay=popularity_delay)
    ) as job:
        return _result(job.renew_popularity(Dataset.open(location)))


def stats(dataset: PathOrUri, *, check: bool = False) -> "DatasetResult":
    """A dataset with its counts and its health. With `check`, a failed check raises GateError."""
    from bigfair.etl.writing.health.alarm import sound_alarm
    from bigfair.etl.writing.health.checks import findings_in
    from bigfair.store import Dataset

    result = _result(Dataset.open(dataset))
    try:
        sound_alarm(findings_in(result.manifest.parts, result.manifest.ingestion), check)
    except BigfairError as error:
        error.result = result
        raise
    return result


def simulate(
    out: PathOrUri,
    users: int,
    *,
    format: str = "mind",
    seed: int = 0,
    articles: int | None = None,
    days: int = 7,
    service: str | None = None,
) -> Path:
    """Write simulated logs with MIND's shape, and return their folder.

    The format "live" writes only articles. With `service`, its readers then play their next day.
    """
    from bigfair.core.console import note
    from bigfair.core.errors import InputError
    from bigfair.etl.simulator.writing import play_next_day, write_simulation

    if service and format != "live":
        raise InputError("--service needs --format live.")
    require_within("users", users, 10, 20_000_000)
    require_within("articles", articles, 500, 10**9)
    require_within("days", days, 2, 366)
    require_within("seed", seed, 0, 2**63)
    folder = write_simulation(out, format, users, articles, days, seed)
    if service:
        day, visits = play_next_day(folder, service)
        clicks = sum(visit.clicks for visit in visits)
        note(f"{day}: simulated readers saw {len(visits):,} lists, and clicked {clicks:,} times.")
    return folder


def _result(dataset: "Dataset") -> "DatasetResult":
    from bigfair.etl.result import DatasetResult

    return DatasetResult.of(dataset)
