"""The commands that make and use an exported model. Each loads torch only when it is run."""

import json
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from bigfair.core.console import note, say, warn
from bigfair.core.errors import InputError
from bigfair.core.options import (
    Argument,
    Columns,
    OneOrMany,
    Option,
    Options,
    PathOrUri,
    Plugins,
    SelectionOptions,
    command,
    flag_of,
    paths,
)
from bigfair.core.uris import split_secret
from bigfair.recommend.request import DECLARED, RankingOptions

if TYPE_CHECKING:
    from bigfair.recommend.lists import Ranking
    from bigfair.store.model import ModelFolder

STARTER_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
ModelArgument = Annotated[PathOrUri, Argument("An exported model's folder or URI.", "MODEL")]


@dataclass(frozen=True)
class ExportedModel:
    """An exported model. It stands for its path in later calls, and in `Recommender.load`."""

    folder: str
    identity: str  # as the service's /health gives it
    step: int  # 0 for a starter model

    @classmethod
    def of(cls, model: "ModelFolder") -> "ExportedModel":
        return cls(model.location.uri, model.record.identity, model.record.source["checkpoint"])

    def __fspath__(self) -> str:
        return self.folder


@dataclass(frozen=True)
class ExportOptions(SelectionOptions):
    run: Annotated[PathOrUri | None, Argument("A run's folder or URI.", "[RUN]")] = None
    out: Annotated[
        PathOrUri | None, Option("The model's folder or URI. It is required.", "MODEL")
    ] = None
    _: KW_ONLY
    dataset: Annotated[PathOrUri | None, Option("Take the news from this one.", "DATASET")] = None
    news: Annotated[
        PathOrUri | None,
        Option("With no RUN: make an untrained starter from these articles.", "TABLE"),
    ] = None
    backbone: Annotated[
        str | None, Option(f"The starter's. By default {STARTER_BACKBONE}.", "NAME")
    ] = None
    column: Columns = None
    plugin: Plugins = None


def _print_exported(model: ExportedModel, options: ExportOptions) -> None:
    from bigfair.store.location import Location
    from bigfair.store.model import CARD_FILE
    from bigfair.store.run import Run, Selection

    folder = Location.of(str(options.out))
    if options.run is None:
        say(f"{folder} is not trained. It ranks by likeness of titles, and by what is being read.")
    else:
        run = Run.open(options.run)
        rule = Selection.of(options).rule_for(run)
        say(f"{folder} holds step {model.step:,} of {run.location}: {rule}.")
    say(f"Its card is {folder / CARD_FILE}")


@command(ExportOptions, _print_exported)
def export(options: ExportOptions) -> ExportedModel:
    """Write a checkpoint and its news vectors as a folder that recommends on its own.

    Example:
        Recommender.load(api.export(run, "out/model"))
        Recommender.load(api.export(news="news.csv", out="out/starter"))
    """
    from bigfair.store.location import Location
    from bigfair.store.run import Run, Selection

    if options.out is None:
        raise InputError("give --out, the model's folder.")
    if options.run is None:
        if options.news is None:
            raise InputError("give a RUN, or --news TABLE for a starter model that needs none.")
        of_a_run = "checkpoint", "max_heavy_loss", "cold_threshold", "dataset"
        _refuse_options(options, of_a_run, "needs a RUN, and --news makes a model without one")
        prepare_torch(None)
        from bigfair.recommend.starter import export_starter

        backbone, out = options.backbone or STARTER_BACKBONE, Location.of(options.out)
        return ExportedModel.of(export_starter(options.news, options.column, backbone, out))
    of_a_starter = "news", "backbone", "column"
    _refuse_options(options, of_a_starter, "is for a starter model, which has no RUN")
    run = Run.open(options.run)
    step, dataset = Selection.of(options).step_of(run), run.dataset(options.dataset)
    prepare_torch(options.plugin)
    from bigfair.recommend.export import export_model

    out = Location.of(options.out)
    return ExportedModel.of(export_model(run, step, dataset, out, options.cold_threshold))


def _refuse_options(options: ExportOptions, names: tuple[str, ...], cause: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, [], (), {}):
            raise InputError(f"{flag_of(name)} {cause}. Leave one of the two out.")


@dataclass(frozen=True)
class EmbedOptions(Options):
    model: ModelArgument
    out: Annotated[PathOrUri, Option("It gets a row for each of the input's.", "VECTORS.parquet")]
    _: KW_ONLY
    news: Annotated[
        PathOrUri | None,
        Option("news.tsv, or a table of news_id, title, abstract and category.", "PATH"),
    ] = None
    histories: Annotated[
        PathOrUri | None, Option("A table of user_id and history, or behaviors.tsv.", "PATH")
    ] = None
    column: Columns = None
    plugin: Plugins = None


def _print_embedded(rows: int, options: EmbedOptions) -> None:
    what = "articles" if options.news else "histories"
    say(f"{split_secret(str(options.out))[0]} has the vectors of {rows:,} {what}.")


@command(EmbedOptions, _print_embedded)
def embed(options: EmbedOptions) -> int:
    """Write the vectors of articles, or of users' histories.

    Example:
        count = api.embed("out/model", "vectors.parquet", news="news.csv")
    """
    from bigfair.store.model import ModelFolder

    news, histories = options.news, options.histories
    if not (source := news or histories) or (news and histories):
        raise InputError("give either --news or --histories.")
    folder = ModelFolder.open(options.model)
    prepare_torch(options.plugin)
    from bigfair.recommend.bulk import embed_table

    return embed_table(folder, source, options.column, options.out, is_news=bool(news))


@dataclass(frozen=True)
class RecommendOptions(RankingOptions, Options):
    model: ModelArgument
    _: KW_ONLY
    user: Annotated[Any, Option("The reader's id.", "ID", flags=("--user", "--user-id"))] = None
    news: Annotated[PathOrUri | None, Option("New articles, as embed takes them.", "PATH")] = None
    column: Columns = None
    plugin: Plugins = None


def _print_ranking(best: "Ranking", _: object) -> None:
    width = max((len(each.news_id) for each in best), default=0)
    for rank, (news_id, score, title) in enumerate(best, 1):
        _say_printable(f"{rank:>3}  {news_id:<{width}}  {score:8.3f}  {title or ''}")
        if best.explanations:
            groups, closest = best.explanations[rank - 1]
            shares = ", ".join(f"{name} {share:+z.2f}" for name, share in groups.items())
            _say_printable(f"     {shares}" + (f"; most like {closest}" if closest else ""))


def _say_printable(line: str) -> None:
    say("".join(sign if sign.isprintable() else " " for sign in line).rstrip())


def _print_ranking_json(best: "Ranking", _: object) -> None:
    as_of = best.counts_as_of and f"{best.counts_as_of:%Y-%m-%dT%H:%M:%SZ}"
    say(json.dumps({"recommendations": best.to_dicts(), "counts_as_of": as_of}, indent=1))


@command(RecommendOptions, _print_ranking, _print_ranking_json)
def recommend(options: RecommendOptions) -> "Ranking":
    """Rank candidates, or choose a front page, for one reader.

    Example:
        api.recommend("out/model", history=["N1", "N2"], top=3)  # For more, keep a `Recommender`.
    """
    from bigfair.store.model import ModelFolder

    folder = ModelFolder.open(options.model)
    if options.column and not options.news:
        raise InputError("--column names a column of --news. Give that table, or leave it out.")
    prepare_torch(options.plugin)
    from bigfair.recommend.arguments import as_ids
    from bigfair.recommend.bulk import take_in_news
    from bigfair.recommend.recommender import Recommender

    recommender = Recommender(folder)
    clicks = as_ids(options.history)
    if options.news:
        take_in_news(recommender, options.news, options.column)
    if unknown := [each for each in clicks if each not in recommender]:
        warn(f"these clicks are left out, as the model has no such article: {', '.join(unknown)}")
    keywords = {name: getattr(options, name) for name in DECLARED}
    keywords["history"] = clicks
    with warnings.catch_warnings(action="ignore"):
        ranking = recommender.recommend(**keywords, user_id=options.user)
    for name, unknown in ranking.unknown_filters.items():
        # The command line gives a text with commas both whole and in parts. Either may be meant.
        known = {part.strip() for n in keywords[name] if n not in unknown for part in n.split(",")}
        if missing := [each for each in unknown if "," not in each and each not in known]:
            warn(f"{flag_of(name)}: no article has {', '.join(missing)}. Check the spelling.")
    if as_of := ranking.counts_as_of:
        note(f"Popularity is that of {as_of:%Y-%m-%d %H:%M} UTC. `serve` keeps it fresh.")
    return ranking


def prepare_torch(plugin: OneOrMany) -> None:
    """Call it after the quick checks, since loading torch takes seconds."""
    from bigfair.model.kernels import limit_threads
    from bigfair.model.registry import load_plugins

    limit_threads()
    load_plugins(paths(plugin))
