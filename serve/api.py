"""The functions behind the commands that make and use an exported model."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.keywords import Columns, OneOrMany, PathOrUri, column_pairs, paths

if TYPE_CHECKING:
    from bigfair.serve.ranking.arguments import Time
    from bigfair.serve.ranking.lists import Ranking
    from bigfair.store.model import ModelFolder

STARTER_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Model:
    """An exported model. It stands for its path in later calls, and in `Recommender.load`."""

    folder: str
    identity: str  # as the service's /health gives it
    step: int  # 0 for a starter model

    @classmethod
    def of(cls, model: "ModelFolder") -> "Model":
        return cls(model.location.uri, model.record.identity, model.record.source["checkpoint"])

    def __fspath__(self) -> str:
        return self.folder


def export(
    run: PathOrUri | None = None,
    out: PathOrUri | None = None,
    *,
    checkpoint: int | None = None,
    max_heavy_loss: float | None = None,
    cold_threshold: int | None = None,
    dataset: PathOrUri | None = None,
    news: PathOrUri | None = None,
    backbone: str | None = None,
    column: Columns = None,
    plugin: OneOrMany = None,
) -> Model:
    """Write a checkpoint and its news vectors as a folder that recommends on its own.

    With a table of `news` and no run, write a starter model, which is not trained.

    Example:
        Recommender.load(api.export(run, "out/model"))
        Recommender.load(api.export(news="news.csv", out="out/starter"))
    """
    from bigfair.store.location import Location
    from bigfair.store.run import Run
    from bigfair.store.selection import Selection

    if out is None:
        raise InputError("give --out, the model's folder.")
    if run is None:
        if news is None:
            raise InputError("give a RUN, or --news TABLE for a starter model that needs none.")
        _refuse_given(
            "needs a RUN, and --news makes a model without one",
            checkpoint=checkpoint,
            max_heavy_loss=max_heavy_loss,
            cold_threshold=cold_threshold,
            dataset=dataset,
        )
        return _export_starter(news, backbone or STARTER_BACKBONE, column, out)
    _refuse_given(
        "is for a starter model, which has no RUN",
        news=news,
        backbone=backbone,
        column=column or None,
    )
    opened = Run.open(run)
    step = Selection(checkpoint, max_heavy_loss, cold_threshold).step_of(opened)
    source = opened.dataset(dataset)
    _prepare_torch(plugin)
    from bigfair.serve.export.job import export_model

    return Model.of(export_model(opened, step, source, Location.of(out), cold_threshold))


def _refuse_given(cause: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} {cause}. Leave one of the two out.")


def _export_starter(news: PathOrUri, backbone: str, column: Columns, out: PathOrUri) -> Model:
    from bigfair.inputs.roles import parse_columns
    from bigfair.inputs.tables import refuse_unused_columns
    from bigfair.store.location import Location

    _prepare_torch(None)
    from bigfair.serve.bulk import NEWS_ROLES, news_roles
    from bigfair.serve.export.starter import export_starter

    names = parse_columns(column_pairs(column), [*NEWS_ROLES, "published"])
    refuse_unused_columns(names, [(news, news_roles(names))])
    return Model.of(export_starter(news, names, os.fspath(backbone), Location.of(out)))


def embed(
    model: PathOrUri,
    out: PathOrUri,
    *,
    news: PathOrUri | None = None,
    histories: PathOrUri | None = None,
    column: Columns = None,
    plugin: OneOrMany = None,
) -> int:
    """Write the vectors of articles, or of users' histories. Returns how many."""
    from bigfair.inputs.roles import parse_columns
    from bigfair.inputs.tables import refuse_unused_columns
    from bigfair.store.model import ModelFolder

    if not (source := news or histories) or (news and histories):
        raise InputError("give either --news or --histories.")
    folder = ModelFolder.open(model)
    _prepare_torch(plugin)
    from bigfair.serve import bulk
    from bigfair.serve.ranking.encoders import fastest_device
    from bigfair.serve.ranking.recommender import Recommender

    file = bulk.file_for_vectors(out, source)
    names = parse_columns(column_pairs(column), bulk.NEWS_ROLES if news else bulk.HISTORY_ROLES)
    roles = bulk.news_roles(names) if news else bulk.history_roles(names)
    refuse_unused_columns(names, [(source, roles)])
    recommender = Recommender(folder, fastest_device())
    vectors = (bulk.news_vectors if news else bulk.user_vectors)(recommender, source, names)
    return bulk.write_vectors(vectors, file)


def recommend(
    model: PathOrUri,
    *,
    history: Iterable[str] = (),
    candidates: Iterable[str] | None = None,
    top: int = 10,
    similar_to: str | None = None,
    exclude: Iterable[str] | None = None,
    categories: Iterable[str] | None = None,
    exclude_categories: Iterable[str] | None = None,
    max_age_hours: float | None = None,
    skip_read: bool | None = None,
    explore: float = 0.0,
    variety: float = 0.0,
    explain: bool = False,
    user: str | None = None,
    page: str | None = None,
    context: Mapping[str, object] | None = None,
    time: "Time | None" = None,
    news: PathOrUri | None = None,
    popularity: PathOrUri | None = None,
    column: Columns = None,
    plugin: OneOrMany = None,
) -> "Ranking":
    """Load a model and rank for one reader. For more than one, keep a `Recommender`.

    `Recommender.recommend` explains the options.
    """
    from bigfair.store.model import ModelFolder

    folder = ModelFolder.open(model)
    _prepare_torch(plugin)
    from bigfair.inputs.roles import parse_columns
    from bigfair.inputs.tables import refuse_unused_columns
    from bigfair.serve.bulk import NEWS_ROLES, news_roles, read_articles
    from bigfair.serve.ranking.arguments import as_ids
    from bigfair.serve.ranking.given_counts import (
        COUNT_ROLES,
        DETAIL_ROLES,
        count_roles,
        read_counts,
    )
    from bigfair.serve.ranking.recommender import Recommender

    names = parse_columns(
        column_pairs(column), [*NEWS_ROLES, "published", *COUNT_ROLES[1:], *DETAIL_ROLES]
    )
    refuse_unused_columns(names, [(news, news_roles(names)), (popularity, count_roles(names))])
    recommender, clicks = Recommender(folder), as_ids(history)
    for table in read_articles(news, names) if news else ():
        ids, *fields = table.to_pydict().values()
        recommender.add_news(*(dict(zip(ids, each, strict=True)) for each in fields))
    if popularity:
        recommender.set_popularity(counts := read_counts(popularity, names))
        if strangers := sum(each not in recommender for each in counts):
            warn(f"{strangers:,} of the {len(counts):,} ids in {popularity} have no article.")
    if unknown := [each for each in clicks if each not in recommender]:
        warn(f"these clicks are left out, as the model has no such article: {', '.join(unknown)}")
    with warnings.catch_warnings(action="ignore"):
        ranking = recommender.recommend(
            clicks,
            candidates,
            top=top,
            user_id=user,
            time=time,
            page=page,
            context=context,
            similar_to=similar_to,
            exclude=exclude,
            categories=categories,
            exclude_categories=exclude_categories,
            max_age_hours=max_age_hours,
            skip_read=skip_read,
            explore=explore,
            variety=variety,
            explain=explain,
        )
    if as_of := ranking.counts_as_of:
        note(f"Popularity is that of {as_of:%Y-%m-%d %H:%M} UTC. --popularity gives fresh counts.")
    return ranking


def promote(
    model: PathOrUri | None = None,
    *,
    to: PathOrUri,
    share: float | None = None,
    back: bool = False,
    plugin: OneOrMany = None,
) -> Model:
    """Put a model in production if it loads and answers, or go `back` one. Returns that model.

    Args:
        share: Begin an experiment, in which only this share of readers gets the model. A later
            call without it ends the experiment, and `back` then returns to the control.

    Example:
        api.promote("out/new-model", to="out/production", share=0.1)
    """
    from bigfair.store.location import Location
    from bigfair.store.model import ModelFolder

    if back == (model is not None):
        raise InputError("give either a MODEL or --back.")
    if share is not None and back:
        raise InputError("--share begins an experiment, and --back ends one. Leave one out.")
    if share is not None and not (isinstance(share, Real) and 0 < share < 1):
        raise InputError(
            f"--share is {share!r:.60}. Give a share of readers above 0 and below 1, such as 0.1.\n"
            "Without --share, all readers get the model."
        )
    folder = None if model is None else ModelFolder.open(model)
    _prepare_torch(plugin)
    from bigfair.serve import promotion

    if not folder:
        return Model.of(ModelFolder.open(promotion.go_back(Location.of(to))))
    if share is None:
        promotion.promote(folder, Location.of(to))
    else:
        experiment = promotion.begin_experiment(folder, Location.of(to), float(share))
        note(f"Experiment {experiment.id} runs until the next `promote` without --share.")
    return Model.of(folder)


def remember(dataset: PathOrUri, state: PathOrUri) -> int:
    """Load a dataset's histories into a service's state, which may be running. Returns how many."""
    from bigfair.serve.remembering import load_histories
    from bigfair.serve.state.histories import Histories
    from bigfair.serve.state.opening import open_log
    from bigfair.store import Dataset

    return load_histories(Dataset.open(dataset), Histories(open_log(str(state))))


def _prepare_torch(plugin: OneOrMany) -> None:
    """After the quick checks, since loading torch takes seconds."""
    from bigfair.model.kernels.threads import limit_threads
    from bigfair.model.registry import load_plugins

    limit_threads()
    load_plugins(paths(plugin))
