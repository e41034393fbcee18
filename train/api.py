"""The functions behind the commands that need torch. Each works alone or under a launcher."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bigfair.core.console import chatter_to_log, is_first_rank
from bigfair.core.errors import InputError
from bigfair.core.keywords import OneOrMany, PathOrUri, paths

if TYPE_CHECKING:
    from bigfair.train.result import RunResult


@dataclass(frozen=True)
class Prediction:
    file: str
    step: int
    rows: int | None  # candidates in a table, impressions in a zip; None on all ranks but the first

    def __fspath__(self) -> str:
        return self.file


def train(
    dataset: PathOrUri,
    out: PathOrUri,
    *,
    preset: str | None = None,
    config: PathOrUri | None = None,
    plugin: OneOrMany = None,
    **settings: Any,
) -> "RunResult":
    """Train a run, or resume it. `settings` are any of those in docs/training.md.

    Example:
        run = api.train(dataset, "out/run", preset="laptop", popularity=True)
    """
    from bigfair.store import Dataset
    from bigfair.train.result import RunResult

    Dataset.open(dataset)  # A wrong path should not wait for torch to load.
    _load(plugin)
    from bigfair.train.settings import resolve_settings

    flags = {n: os.fspath(v) if isinstance(v, os.PathLike) else v for n, v in settings.items()}
    resolved = resolve_settings(preset, _path(config), flags, out)
    with chatter_to_log():
        from bigfair.train.job import train_run

    return RunResult.of(train_run(dataset, out, resolved))


def score(
    run: PathOrUri,
    *,
    dataset: PathOrUri | None = None,
    split: str = "test",
    front_page: bool = False,
    checkpoint: int | None = None,
    precision: str | None = None,
    config: PathOrUri | None = None,
    plugin: OneOrMany = None,
) -> "RunResult":
    """Score a split with every checkpoint of a run.

    Args:
        front_page: Also replay a sample of its clicks, and store the ten stories that each reader
            would have got from the whole catalogue.
        checkpoint: The step whose front page that is. By default the selected one.
    """
    from bigfair.store.run import Run
    from bigfair.store.selection import Selection
    from bigfair.train.result import RunResult

    if checkpoint is not None and not front_page:
        raise InputError("score takes every checkpoint. --checkpoint is for --front-page alone.")
    opened = Run.open(run)
    step = Selection(checkpoint).step_of(opened) if front_page else None
    _load(plugin)
    from bigfair.train.scoring.job import score_run
    from bigfair.train.scoring.settings import resolve_score_settings

    settings = resolve_score_settings(opened, _path(config), precision)
    score_run(opened, dataset, split, opened.steps(), settings, what_if=True, front_page_step=step)
    return RunResult.of(opened)


def predict(
    run: PathOrUri,
    out: PathOrUri,
    *,
    dataset: PathOrUri | None = None,
    checkpoint: int | None = None,
    max_heavy_loss: float | None = None,
    cold_threshold: int | None = None,
    split: str = "test",
    precision: str | None = None,
    config: PathOrUri | None = None,
    plugin: OneOrMany = None,
) -> Prediction:
    """Write a leaderboard's .zip, or a .parquet with a row for each candidate."""
    from bigfair.store.flat_scores import file_for_flat_scores, write_flat_scores
    from bigfair.store.leaderboard import file_for_leaderboard, require_every_row, write_leaderboard
    from bigfair.store.location import Location
    from bigfair.store.run import Run
    from bigfair.store.selection import Selection

    opened, asked = Run.open(run), Location.of(out)
    is_flat = asked.name.lower().endswith(".parquet")
    if asked.is_folder() or not (is_flat or asked.name.lower().endswith(".zip")):
        raise InputError(f"--out is {out}. Give the name of a file that ends in .zip or .parquet.")
    file = file_for_flat_scores(asked) if is_flat else file_for_leaderboard(asked)
    step = Selection(checkpoint, max_heavy_loss, cold_threshold).step_of(opened)
    if not is_flat:
        require_every_row(opened.dataset(dataset), split)
    _load(plugin)
    from bigfair.train.scoring.job import score_run
    from bigfair.train.scoring.settings import resolve_score_settings

    settings = resolve_score_settings(opened, _path(config), precision)
    scored = score_run(opened, dataset, split, [step], settings)
    if not is_first_rank():
        return Prediction(str(file), step, None)
    scores = opened.scores(scored.identity(split), step)
    if is_flat:
        return Prediction(str(file), step, write_flat_scores(scores, scored, split, file))
    return Prediction(str(file), step, write_leaderboard(scores, scored, file))


def _path(config: PathOrUri | None) -> Path | None:
    return None if config is None else Path(config)


def _load(plugin: OneOrMany) -> None:
    from bigfair.model.registry import load_plugins

    load_plugins(paths(plugin))
