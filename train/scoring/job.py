"""`score` and `predict`: fill in the scores that a run lacks."""

from pathlib import Path

from bigfair.core.console import chatter_to_log, note
from bigfair.model.registry import find_model
from bigfair.model.stored import read_weights
from bigfair.store import Dataset
from bigfair.store.location import Place
from bigfair.store.run import Run
from bigfair.train.distributed.devices import inference_dtype
from bigfair.train.distributed.ranks import cluster_failures, join_ranks
from bigfair.train.scoring.split_scorer import SplitScorer
from bigfair.train.state.runs import load_frozen, settings_of, titles_for
from bigfair.train.step.frozen_cache import FrozenCache


def score_run(
    run: Run, dataset_place: Place | None, split: str, wanted: list[int], what_if: bool = False
) -> Dataset:
    """Score the wanted steps, and the selected one's what-if curve. Returns the dataset used."""
    with chatter_to_log(), cluster_failures():
        settings = settings_of(run)
        ranks = join_ranks(settings.timeout_minutes)
        dataset = ranks.by_leader(lambda: run.dataset(dataset_place))
        dataset.require_impressions(split)
        if settings.popularity:
            note(dataset.popularity_caveat(split))
        identity, selected = dataset.identity(split), run.selected_step()
        unscored, has_curve = ranks.by_leader(
            lambda: (run.unscored_steps(identity), run.has_what_if(identity))
        )
        whole = {step for step in unscored if step in wanted}
        curve = {selected} if what_if and dataset.has_labels(split) and not has_curve else set()
        if not (steps := sorted(whole | curve)):
            return dataset

        note(f"Scoring {len(steps)} checkpoints of {run.location} on {split}")
        find_model(settings.model)  # A missing plugin should not wait for the cache to fill.
        titles = titles_for(run, dataset)
        scorer = SplitScorer(run, dataset, split, titles, ranks)
        dtype, cache = inference_dtype(settings.precision, ranks.device), None
        if frozen := load_frozen(run, ranks.device, dtype):
            # One checkpoint uses each title once, so a cache would gain nothing.
            uses, room = scorer.in_use.astype(int), settings.cache_gb if len(steps) > 1 else 0
            # The folder is the training job's, which may have run on another machine.
            folder = settings.cache_folder if Path(settings.cache_folder or "").is_dir() else None
            cache = FrozenCache(frozen, titles.tokens, uses, room, folder)
        for step in steps:
            ready = scorer.prepare(read_weights(run.weights(step)), cache, dtype)
            if step in curve:
                scorer.score_what_if(step, ready)
            if step in whole:
                scorer.score(step, ready)
    return dataset
