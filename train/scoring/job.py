"""`score` and `predict`: fill in the scores that a run lacks."""

from functools import partial

import numpy as np
import torch

from bigfair.core.console import chatter_to_log, note
from bigfair.model.registry import find_model
from bigfair.model.stored import read_weights
from bigfair.store import Dataset
from bigfair.store.location import Place
from bigfair.store.run import Run, default_step
from bigfair.store.scores import ScoreTable
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.distributed.devices import DTYPES, resolve_precision
from bigfair.train.distributed.ranks import cluster_failures, join_ranks
from bigfair.train.memory import plan_memory
from bigfair.train.presets import settings_of
from bigfair.train.runs import (
    architecture_of,
    check_precision_of_run,
    is_unchecked,
    load_fixed,
    titles_for,
)
from bigfair.train.scoring.front_page import FrontPageReplay
from bigfair.train.scoring.split_scorer import SplitScorer, TitleEncoding
from bigfair.train.settings import ScoreSettings

_IF_OUT_OF_MEMORY = "Run bigfair score with a lower cache_gb or micro_batch_tokens in its --config."


def score_run(
    run: Run,
    dataset_place: Place | None,
    split: str,
    wanted: list[int],
    settings: ScoreSettings,
    what_if: bool = False,
    front_page_step: int | None = None,
) -> Dataset:
    """Score the wanted steps, with what-if scores for the selected one. Returns the dataset."""
    with chatter_to_log(), cluster_failures(_IF_OUT_OF_MEMORY):
        architecture = architecture_of(run)
        ranks = join_ranks(settings.timeout_minutes)
        dataset = ranks.by_leader(lambda: run.dataset(dataset_place))
        dataset.require_impressions(split)
        if architecture.popularity or (run.uses_popularity and dataset.manifest.popularity):
            note(dataset.popularity_caveat(split))
        identity, selected = dataset.identity(split), default_step(run)
        unscored, is_explained = ranks.by_leader(lambda: _stored_so_far(run, identity, wanted))
        to_score = set(unscored) & set(wanted)
        needs_what_if = what_if and dataset.has_labels(split) and not is_explained
        to_explain = {selected} if needs_what_if else set()
        replay, to_replay = None, set()
        if front_page_step is not None:
            pages = run.front_pages(identity, front_page_step)
            if not ranks.by_leader(lambda: _is_intact(pages)):
                replay, to_replay = FrontPageReplay(run, dataset, split), {front_page_step}
        steps = [step for step in run.steps() if step in to_score | to_explain | to_replay]
        if not steps:
            return dataset

        precision = _scoring_precision(run, settings, ranks.device)
        note(f"Scoring {len(steps)} checkpoints of {run.location} on {split}, in {precision}")
        find_model(architecture.model)  # A missing plugin should not wait for the cache to fill.
        titles = titles_for(run, dataset)
        if is_unchecked(run, precision):
            weights = read_weights(run.weights(steps[-1]))
            ranks.by_leader(
                partial(check_precision_of_run, run, weights, titles, precision, ranks.device)
            )
        scorer = SplitScorer(run, dataset, split, titles, ranks)
        if replay:
            scorer.in_use[replay.articles()] = True
        dtype, cache = DTYPES[precision], None
        fixed, frozen = load_fixed(run, ranks.device, dtype)
        if frozen:
            # One checkpoint uses each title once, so a cache would gain nothing.
            room = settings.cache_gb if len(steps) > 1 else 0
            uses = scorer.in_use.astype(int)
            cache = FrozenCache(frozen, titles.tokens, uses, room, settings.cache_folder)
        memory = plan_memory(architecture, ranks.device, dtype, settings)
        encoding = TitleEncoding(fixed, cache, dtype, memory.micro_batch_tokens)
        for step in steps:
            ready = scorer.prepare(read_weights(run.weights(step)), encoding)
            if step in to_explain:
                scorer.score_what_if(step, ready)
                scorer.score_without_each(step, ready)
            if step in to_score:
                scorer.score(step, ready)
            if replay and step in to_replay:
                ranks.by_leader(partial(replay.store, step, ready, np.flatnonzero(scorer.in_use)))
    return dataset


def _is_intact(table: ScoreTable) -> bool:
    table.forget_if_damaged()
    return table.is_complete()


def _stored_so_far(run: Run, identity: str, wanted: list[int]) -> tuple[list[int], bool]:
    """The steps that lack intact scores, and whether the selected one has its what-if scores."""
    selected = default_step(run)
    others = [
        *run.what_if(identity, selected).values(),
        *run.without_each(identity, selected).values(),
    ]
    for table in (*(run.scores(identity, step) for step in wanted), *others):
        table.forget_if_damaged()
    return run.unscored_steps(identity), all(table.is_complete() for table in others)


def _scoring_precision(run: Run, settings: ScoreSettings, device: torch.device) -> str:
    """The one that was asked for, or else the one that the run was validated in on such a device."""
    if settings.precision != "auto":
        return resolve_precision(settings.precision, device)
    if device.type == "cpu":
        return "fp32"  # Half precision would only slow it down.
    return resolve_precision(run.record.precision or settings_of(run).precision, device)
