"""The commands that make and use an exported model."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from bigfair.core.console import note, say
from bigfair.core.errors import InputError
from bigfair.core.options import (
    AsJson,
    CheckpointStep,
    ColdThreshold,
    Columns,
    MaxHeavyLoss,
    Plugins,
    option,
)
from bigfair.core.uris import split_secret
from bigfair.serve import api

if TYPE_CHECKING:
    from bigfair.serve.ranking.lists import Ranking

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An exported model's folder or URI.")
]
Explore = Annotated[
    float, typer.Option(min=0, max=1, help="The chance that a new story gets the third place.")
]
Variety = Annotated[
    float, typer.Option(min=0, max=1, help="How much to favour unlike and little shown stories.")
]


def export(
    context: typer.Context,
    out: Annotated[str, option("The model's folder or URI.", "MODEL")],
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's folder or URI.")
    ] = None,
    checkpoint: CheckpointStep = None,
    max_heavy_loss: MaxHeavyLoss = None,
    cold_threshold: ColdThreshold = None,
    dataset: Annotated[
        str | None,
        typer.Option("--dataset", metavar="DATASET", help="Take the news from this one."),
    ] = None,
    news: Annotated[
        str | None, option("With no RUN: make an untrained starter from these articles.", "TABLE")
    ] = None,
    backbone: Annotated[
        str | None, option(f"The starter's. By default {api.STARTER_BACKBONE}.", "NAME")
    ] = None,
    column: Columns = None,
    plugin: Plugins = None,
) -> None:
    """Write a checkpoint and its news vectors as a folder that recommends on its own."""
    from bigfair.store.location import Location
    from bigfair.store.model import CARD_FILE
    from bigfair.store.run import Run
    from bigfair.store.selection import Selection

    step, model = api.export(**context.params).step, Location.of(out)
    if run is None:
        say(f"{model} is not trained. It ranks by likeness of titles, and by what is being read.")
    else:
        source = Run.open(run)
        rule = Selection(checkpoint, max_heavy_loss, cold_threshold).rule_for(source)
        say(f"{model} holds step {step:,} of {source.location}: {rule}.")
    say(f"Its card is {model / CARD_FILE}")


def embed(
    context: typer.Context,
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
    rows = api.embed(**context.params)
    say(
        f"{split_secret(out)[0]} has the vectors of {rows:,} {'articles' if news else 'histories'}."
    )


def recommend(
    call: typer.Context,
    model: ModelArgument,
    history: Annotated[str, option("Clicks, oldest first. By default none.", "ID,ID")] = "",
    candidates: Annotated[
        str | None, option("By default a front page from all articles.", "ID,ID")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many to print.")] = 10,
    similar_to: Annotated[str | None, option("An article, to get related stories.", "ID")] = None,
    exclude: Annotated[str | None, option("Articles to leave out.", "ID,ID")] = None,
    categories: Annotated[
        list[str] | None, option("Only these. Repeat for more.", "NAME,NAME")
    ] = None,
    exclude_categories: Annotated[list[str] | None, option("None of these.", "NAME,NAME")] = None,
    max_age_hours: Annotated[float | None, option("Only articles this young.", "X")] = None,
    skip_read: Annotated[
        bool | None, option("Leave out the history. By default only without candidates.")
    ] = None,
    explore: Explore = 0.0,
    variety: Variety = 0.0,
    time: Annotated[str | None, option("By default now.", "2024-03-05T14:30Z")] = None,
    user: Annotated[
        str | None, typer.Option("--user", "--user-id", metavar="ID", help="The reader's id.")
    ] = None,
    page: Annotated[str | None, option("For a ranker, the article being read.", "ID")] = None,
    context: Annotated[
        list[str] | None, option("For a ranker, a segment's value. Repeat for more.", "NAME=VALUE")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Give each score by group of signals.")
    ] = False,
    news: Annotated[str | None, option("New articles, as embed takes them.", "PATH")] = None,
    popularity: Annotated[
        str | None, option("A table of news_id, clicks, views and perhaps age_hours.", "PATH")
    ] = None,
    column: Columns = None,
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Rank candidates, or choose a front page, for one reader."""
    from bigfair.inputs.values import split_ids

    shown = None if candidates is None else split_ids(candidates)
    if shown == []:
        raise InputError("--candidates names no id. Leave it out to rank the whole catalogue.")
    if unclear := [each for each in context or () if "=" not in each]:
        raise InputError(f"--context is {unclear[0]!r}. Write it as device=phone.")
    options = dict(call.params)
    segments = dict(each.split("=", 1) for each in context or ())
    for name in ("categories", "exclude_categories"):
        # A category's name may hold a comma itself, so each value also stands whole.
        names = [part.strip() for each in options[name] or () for part in (each, *each.split(","))]
        options[name] = names or None
    options["exclude"] = split_ids(exclude or "")
    options.update(history=split_ids(history), candidates=shown, context=segments)
    del options["as_json"]
    _print_ranking(api.recommend(**options), as_json)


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
    remember: Annotated[
        bool, typer.Option("--remember", help="Keep each reader's latest clicks in the state.")
    ] = False,
    log: Annotated[
        str | None, option("Write events and articles here, for the next night.", "FOLDER")
    ] = None,
    log_days: Annotated[
        int | None, typer.Option(min=1, max=36_500, help="Remove the log's days that are older.")
    ] = None,
    explore: Explore = 0.0,
    variety: Variety = 0.0,
    shuffle_share: Annotated[
        float,
        option("Put this share of lists in random order, to learn the effect of position.", "X"),
    ] = 0.0,
    allow_no_token: Annotated[
        bool, typer.Option("--allow-no-token", help="Listen beyond loopback with no token.")
    ] = False,
    plugin: Plugins = None,
) -> None:
    """Answer over HTTP, learn what is popular from events, and pick up promoted models."""
    from bigfair.serve.http.server import bind, run_service
    from bigfair.serve.http.settings import ServiceSettings
    from bigfair.store.location import Location

    if not 0 <= shuffle_share <= 1:
        raise InputError(f"--shuffle-share is {shuffle_share}. Give a share such as 0.02.")
    location = Location.of(model)
    settings = ServiceSettings(
        model=model,
        state=state or f"{location if location.local else location.name}.state.db",
        workers=workers,
        plugins=plugin or [],
        explore=explore,
        variety=variety,
        shuffle_share=shuffle_share,
        remember=remember,
        log=log,
        log_days=log_days,
    )
    with bind(host, port, allow_no_token) as bound:
        run_service(settings, bound)


def remember(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="What `etl` wrote.")],
    state: Annotated[
        str,
        typer.Option(metavar="PATH|redis://…", envvar="BIGFAIR_STATE", help="As for `serve`."),
    ],
) -> None:
    """Load a dataset's histories into a service's state, for `serve --remember`."""
    say(f"The state has the histories of the dataset's {api.remember(dataset, state):,} readers.")


def promote(
    to: Annotated[str, option("The folder or URI that `serve` is given.", "PRODUCTION")],
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="An exported model's folder or URI.")
    ] = None,
    share: Annotated[
        float | None, option("Begin an experiment: only this share of readers gets it.", "X")
    ] = None,
    back: Annotated[
        bool, typer.Option("--back", help="Instead, return to the control or the model before.")
    ] = False,
    plugin: Plugins = None,
) -> None:
    """Put a model in production, in one step, if it loads and answers. Prints that model's path."""
    promoted = api.promote(model, to=to, share=share, back=back, plugin=plugin)
    readers = f", for {100 * share:g}% of readers" if share else ""
    note(f"{to} now names model {promoted.identity}{readers}:")
    say(promoted.folder)


def _print_ranking(best: "Ranking", as_json: bool) -> None:
    if as_json:
        as_of = best.counts_as_of and f"{best.counts_as_of:%Y-%m-%dT%H:%M:%SZ}"
        say(json.dumps({"recommendations": best.to_dicts(), "counts_as_of": as_of}, indent=1))
        return
    width = max((len(each.news_id) for each in best), default=0)
    for rank, (news_id, score, title) in enumerate(best, 1):
        _say_printable(f"{rank:>3}  {news_id:<{width}}  {score:8.3f}  {title or ''}")
        if best.explanations:
            groups, closest = best.explanations[rank - 1]
            shares = ", ".join(f"{name} {share:+z.2f}" for name, share in groups.items())
            _say_printable(f"     {shares}" + (f"; most like {closest}" if closest else ""))


def _say_printable(line: str) -> None:
    say("".join(sign if sign.isprintable() else " " for sign in line).rstrip())
