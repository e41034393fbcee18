"""The commands that make and use an exported model."""

import json
import warnings
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.console import say
from bigfair.core.errors import InputError
from bigfair.core.options import (
    AsJson,
    CheckpointStep,
    ColdThreshold,
    Columns,
    MaxHeavyLoss,
    Plugins,
    RunArgument,
    option,
)

if TYPE_CHECKING:
    from bigfair.serve.ranking import Recommendation

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An exported model's folder or URI.")
]


def export(
    run: RunArgument,
    out: Annotated[str, option("The model's folder or URI.", "MODEL")],
    checkpoint: CheckpointStep = None,
    max_heavy_loss: MaxHeavyLoss = None,
    cold_threshold: ColdThreshold = None,
    dataset: Annotated[
        str | None,
        typer.Option("--dataset", metavar="DATASET", help="Take the news from this one."),
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Write a checkpoint and its news vectors as a folder that recommends on its own."""
    from bigfair.store.location import Location
    from bigfair.store.run import Run
    from bigfair.store.selection import Selection

    opened, selection = Run.open(run), Selection(checkpoint, max_heavy_loss, cold_threshold)
    step, news = selection.step_of(opened), opened.dataset(dataset)
    _limit_threads()
    from bigfair.model.registry import load_plugins
    from bigfair.serve.export import export_model
    from bigfair.serve.folder import CARD_FILE

    load_plugins(plugin or [])
    model = export_model(opened, step, news, Location.of(out), cold_threshold).location
    say(f"{model} holds step {step:,} of {opened.location}: {selection.rule_for(opened)}.")
    say(f"Its card is {model / CARD_FILE}")


def embed(
    model: ModelArgument,
    out: Annotated[str, option("It gets a row for each of the input's.", "VECTORS.parquet")],
    news: Annotated[
        str | None, option("news.tsv, or a table of news_id, title, abstract and category.", "PATH")
    ] = None,
    histories: Annotated[
        str | None, option("A table of user_id and history, or behaviors.tsv.", "PATH")
    ] = None,
    column: Columns = None,
    plugin: Plugins = None,
) -> None:
    """Write the vectors of articles, or of users' histories."""
    from bigfair.inputs.roles import parse_columns
    from bigfair.inputs.tables import refuse_unused_columns
    from bigfair.serve.folder import ModelFolder

    if not (source := news or histories) or (news and histories):
        raise InputError("give either --news or --histories.")
    folder = ModelFolder.open(model).location
    _limit_threads()
    from bigfair.serve import bulk
    from bigfair.serve.encoders import fastest_device
    from bigfair.serve.recommender import Recommender

    file = bulk.file_for_vectors(out, source)
    names = parse_columns(column or [], bulk.NEWS_ROLES if news else bulk.HISTORY_ROLES)
    refuse_unused_columns(
        names, [(source, bulk.news_roles(names) if news else bulk.history_roles(names))]
    )
    recommender = Recommender.load(folder, plugins=plugin or [], device=fastest_device())
    vectors = (bulk.news_vectors if news else bulk.user_vectors)(recommender, source, names)
    rows = bulk.write_vectors(vectors, file)
    say(f"{file} has the vectors of {rows:,} {'articles' if news else 'histories'}.")


def recommend(
    model: ModelArgument,
    history: Annotated[str, option("Clicks, oldest first. By default none.", "ID,ID")] = "",
    candidates: Annotated[
        str | None, option("By default every article that is not in the history.", "ID,ID")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many to print.")] = 10,
    user: Annotated[str | None, option("The reader's id, which only LSTUR uses.", "ID")] = None,
    news: Annotated[str | None, option("New articles, as embed takes them.", "PATH")] = None,
    popularity: Annotated[
        str | None, option("A table of news_id, clicks, views and perhaps age_hours.", "PATH")
    ] = None,
    column: Columns = None,
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Rank candidates, or the whole catalogue, for one reader."""
    from bigfair.core.console import note, warn
    from bigfair.serve.folder import ModelFolder

    folder = ModelFolder.open(model)
    _limit_threads()
    from bigfair.inputs.roles import parse_columns
    from bigfair.inputs.tables import refuse_unused_columns
    from bigfair.inputs.values import split_ids
    from bigfair.serve.bulk import NEWS_ROLES, news_roles, read_articles
    from bigfair.serve.popularity.given import COUNT_ROLES, DETAIL_ROLES, count_roles, read_counts
    from bigfair.serve.recommender import Recommender

    names = parse_columns(column or [], [*NEWS_ROLES, *COUNT_ROLES[1:], *DETAIL_ROLES])
    refuse_unused_columns(names, [(news, news_roles(names)), (popularity, count_roles(names))])
    recommender = Recommender.load(folder.location, plugins=plugin or [])
    for table in read_articles(news, names) if news else ():
        ids, *texts = table.to_pydict().values()
        recommender.add_news(*(dict(zip(ids, each, strict=True)) for each in texts))
    if popularity:
        recommender.set_popularity(counts := read_counts(popularity, names))
        if strangers := sum(each not in recommender for each in counts):
            warn(f"{strangers:,} of the {len(counts):,} ids in {popularity} have no article.")
    elif day := folder.record.popularity_day:
        note(f"Popularity is that of {day} 00:00 UTC. --popularity gives fresh counts.")
    clicks, shown = split_ids(history), None if candidates is None else split_ids(candidates)
    if shown == []:
        raise InputError("--candidates names no id. Leave it out to rank the whole catalogue.")
    if unknown := [each for each in clicks if each not in recommender]:
        warn(f"these clicks are left out, as the model has no such article: {', '.join(unknown)}")
    with warnings.catch_warnings(action="ignore"):
        best = recommender.recommend(clicks, shown, top=top, user_id=user)
    _print_ranking(best, as_json)


def serve(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="An exported model, or the folder of `promote`."),
    ],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs BIGFAIR_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="One for each core.")] = 1,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|redis://…",
            envvar="BIGFAIR_STATE",
            help="Where counts and added articles last. By default MODEL.state.db.",
        ),
    ] = None,
    explore: Annotated[
        float, typer.Option(min=0, max=1, help="The chance that a new story gets the third place.")
    ] = 0.0,
    variety: Annotated[
        float,
        typer.Option(min=0, max=1, help="How much to favour unlike and little shown stories."),
    ] = 0.0,
    allow_no_token: Annotated[
        bool, typer.Option("--allow-no-token", help="Listen beyond loopback with no token.")
    ] = False,
    plugin: Plugins = None,
) -> None:
    """Answer over HTTP, learn what is popular from events, and pick up promoted models."""
    from bigfair.serve.folder import ModelFolder
    from bigfair.serve.service.server import bind, run_service
    from bigfair.serve.service.settings import ServiceSettings
    from bigfair.store.location import Location

    ModelFolder.open(model)
    location = Location.of(model)
    settings = ServiceSettings(
        model=model,
        state=state or f"{location if location.local else location.name}.state.db",
        workers=workers,
        plugins=plugin or [],
        explore=explore,
        variety=variety,
    )
    with bind(host, port, allow_no_token) as bound:
        run_service(settings, bound)


def promote(
    to: Annotated[str, option("The folder or URI that `serve` is given.", "PRODUCTION")],
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="An exported model's folder or URI.")
    ] = None,
    back: Annotated[
        bool, typer.Option("--back", help="Instead, return to the model before.")
    ] = False,
    plugin: Plugins = None,
) -> None:
    """Put a model in production, in one step, if it loads and answers. Prints that model's path."""
    from bigfair.core.console import note
    from bigfair.serve.folder import ModelFolder
    from bigfair.store.location import Location

    if back == (model is not None):
        raise InputError("give either a MODEL or --back.")
    folder, production = None if model is None else ModelFolder.open(model), Location.of(to)
    _limit_threads()
    from bigfair.model.registry import load_plugins
    from bigfair.serve import promotion

    load_plugins(plugin or [])
    if folder:
        promotion.promote(folder, production)
    else:
        folder = ModelFolder.open(promotion.go_back(production))
    note(f"{production} now names model {folder.record.identity}:")
    say(str(folder.location))


def _print_ranking(best: "list[Recommendation]", as_json: bool) -> None:
    if as_json:
        say(json.dumps({"recommendations": [each._asdict() for each in best]}, indent=1))
        return
    width = max((len(each.news_id) for each in best), default=0)
    for rank, (news_id, score, title) in enumerate(best, 1):
        line = f"{rank:>3}  {news_id:<{width}}  {score:8.3f}  {title or ''}"
        say("".join(sign if sign.isprintable() else " " for sign in line).rstrip())


def _limit_threads() -> None:
    from bigfair.model.kernels.threads import limit_threads

    limit_threads()
