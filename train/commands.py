"""The commands that need torch. Each works alone or under a launcher, and loads it when it is run."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from bigfair.core.console import chatter_to_log, is_first_rank, say
from bigfair.core.errors import InputError
from bigfair.core.options import (
    DatasetArgument,
    Option,
    Options,
    OtherDataset,
    PathOrUri,
    Plugins,
    RunArgument,
    SelectionOptions,
    Split,
    command,
    paths,
)
from bigfair.core.uris import split_secret
from bigfair.train.settings import SETTING_NAMES, TrainSettings

if TYPE_CHECKING:
    from bigfair.store import Dataset
    from bigfair.store.run import Run
    from bigfair.train.result import RunResult


@dataclass(frozen=True)
class TrainOptions(TrainSettings):
    dataset: DatasetArgument
    out: Annotated[PathOrUri, Option("The run's folder or URI. An unfinished run resumes.", "RUN")]
    _: KW_ONLY
    preset: Annotated[str | None, Option("By default paper.", "paper|fast|laptop")] = None
    config: Annotated[
        PathOrUri | None, Option("Settings that override the preset.", "FILE.toml")
    ] = None
    plugin: Plugins = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        options = super().of(values)
        vars(options)["_chosen"] = [name for name in SETTING_NAMES if values.get(name) is not None]
        return options

    def chosen_settings(self) -> dict[str, Any]:
        """Those that the caller named. They override the file and the preset, even at a default."""
        return {name: getattr(self, name) for name in vars(self)["_chosen"]}


def _print_ending(run: "RunResult", _: object) -> None:
    if is_first_rank():
        say(run.ending())


@command(TrainOptions, _print_ending)
def train(options: TrainOptions) -> "RunResult":
    """Train a recommender with BigFair, alone or under deepspeed or torchrun.

    The defaults shown are the paper's. Another preset, and then a --config file, replace them.

    Example:
        run = api.train(dataset, "out/run", preset="laptop", ranker=True)
    """
    from bigfair.store import Dataset
    from bigfair.train.result import RunResult

    Dataset.open(options.dataset)  # A wrong path should not wait for torch to load.
    from bigfair.model.registry import load_plugins
    from bigfair.train.presets import resolve_settings

    load_plugins(paths(options.plugin))
    settings = resolve_settings(
        options.preset, options.config, options.chosen_settings(), options.out
    )
    with chatter_to_log():
        from bigfair.train.job import train_run

    return RunResult.of(train_run(options.dataset, options.out, settings))


@dataclass(frozen=True, kw_only=True)
class _ScoringOptions(Options):
    dataset: OtherDataset = None
    split: Split = "test"
    precision: Annotated[
        Literal["auto", "fp32", "fp16", "bf16"] | None,
        Option("By default the run's on a GPU, and fp32 on a CPU.", "fp32|fp16|bf16"),
    ] = None
    config: Annotated[
        PathOrUri | None,
        Option("cache_gb, micro_batch_tokens and the like, as for train.", "FILE.toml"),
    ] = None
    plugin: Plugins = None


def _score(run: "Run", options: _ScoringOptions, **steps: int | None) -> "Dataset":
    from bigfair.model.registry import load_plugins
    from bigfair.train.presets import resolve_score_settings
    from bigfair.train.scoring.job import score_run

    load_plugins(paths(options.plugin))
    settings = resolve_score_settings(run, options.config, options.precision)
    return score_run(run, options.dataset, options.split, settings, **steps)


@dataclass(frozen=True)
class ScoreOptions(_ScoringOptions):
    run: RunArgument
    _: KW_ONLY
    front_page: Annotated[bool, Option("Also replay clicks against the whole catalogue.")] = False
    checkpoint: Annotated[
        int | None, Option("Whose front page. By default the selected one's.", "STEP")
    ] = None


def _print_scored(run: "RunResult", options: ScoreOptions) -> None:
    if is_first_rank():
        pages = " Its front pages are stored." if options.front_page else ""
        say(
            f"All {len(run.steps())} checkpoints of {run.location} are scored on {options.split}.{pages}"
        )


@command(ScoreOptions, _print_scored)
def score(options: ScoreOptions) -> "RunResult":
    """Score a split with every checkpoint of a run, alone or under deepspeed or torchrun.

    Example:
        api.score(run, front_page=True)
    """
    from bigfair.store.run import Run, Selection
    from bigfair.train.result import RunResult

    if options.checkpoint is not None and not options.front_page:
        raise InputError("score takes every checkpoint. --checkpoint is for --front-page alone.")
    run = Run.open(options.run)
    step = Selection(options.checkpoint).step_of(run) if options.front_page else None
    _score(run, options, front_page_step=step)
    return RunResult.of(run)


@dataclass(frozen=True)
class PredictOptions(SelectionOptions, _ScoringOptions):
    run: RunArgument
    out: Annotated[
        PathOrUri,
        Option("A leaderboard's .zip, or a .parquet with a row for each candidate.", "FILE"),
    ]


@dataclass(frozen=True)
class PredictionFile:
    file: str
    step: int
    rows: int | None  # candidates in a table, impressions in a zip; None on all ranks but the first

    def __fspath__(self) -> str:
        return self.file


def _print_predicted(written: PredictionFile, options: PredictOptions) -> None:
    if written.rows is not None:
        is_flat = written.file.lower().endswith(".parquet")
        verb, noun = ("scores", "candidates") if is_flat else ("ranks", "impressions")
        run, _ = split_secret(str(options.run))
        say(f"{written.file} {verb} {written.rows:,} {noun} by step {written.step:,} of {run}.")


@command(PredictOptions, _print_predicted)
def predict(options: PredictOptions) -> PredictionFile:
    """Write a split's scores, or MIND's or EB-NeRD's leaderboard file, with or without labels.

    Example:
        api.predict(run, "out/scores.parquet").rows
    """
    from bigfair.store.location import Location
    from bigfair.store.run import Run, Selection
    from bigfair.store.scores import (
        file_for_flat_scores,
        file_for_leaderboard,
        require_every_row,
        write_flat_scores,
        write_leaderboard,
    )

    run, asked, split = Run.open(options.run), Location.of(options.out), options.split
    is_flat = asked.name.lower().endswith(".parquet")
    if asked.is_folder() or not (is_flat or asked.name.lower().endswith(".zip")):
        raise InputError(
            f"--out is {options.out}. Give the name of a file that ends in .zip or .parquet."
        )
    file = file_for_flat_scores(asked) if is_flat else file_for_leaderboard(asked)
    step = Selection.of(options).step_of(run)
    if not is_flat:
        require_every_row(run.dataset(options.dataset), split)
    scored = _score(run, options, only_step=step)
    if not is_first_rank():
        return PredictionFile(str(file), step, None)
    scores = run.scores(scored.identity(split), step)
    if is_flat:
        return PredictionFile(str(file), step, write_flat_scores(scores, scored, split, file))
    return PredictionFile(str(file), step, write_leaderboard(scores, scored, file))
