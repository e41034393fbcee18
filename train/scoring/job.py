"""`score` and `predict`: fill in the scores that a run lacks."""

from functools import partial

import numpy as np

from bigfair.core.console import chatter_to_log, note
from bigfair.model.registry import find_model
from bigfair.model.stored import read_weights
from bigfair.store import Dataset
from bigfair.store.location import Place
from bigfair.store.run import Run, default_step
from bigfair.store.scores import ScoreTable
from bigfair.train.distributed.devices import DTYPES, resolve_precision
from bigfair.train.distributed.ranks import cluster_failures, join_ranks
from bigfair.train.memory import plan_memory
from bigfair.train.presets import settings_of
from bigfair.train.runs import LoadedModel, architecture_of, check_new_precision, titles_for
from bigfair.train.scoring.front_page import FrontPageReplay
from bigfair.train.scoring.split_scorer import SplitScorer
from bigfair.train.settings import TrainSettings

_IF_OUT_OF_MEMORY = "Run bigfair score with a lower cache_gb or micro_batch_tokens in its --config."


def score_run(
    run: Run,
    dataset_place: Place | None,
    split: str,
    settings: TrainSettings,
    only_step: int | None = None,
    front_page_step: int | None = None,
) -> Dataset:
    """Score one step, or else all, with what-if scores for the selected one. Returns the dataset."""
    with chatter_to_log(), cluster_failures(_IF_OUT_OF_MEMORY):
        architecture = architecture_of(run)
        ranks = join_ranks(settings.timeout_minutes)
        dataset = ranks.by_leader(lambda: run.dataset(dataset_place))
        dataset.require_impressions(split)
        if architecture.popularity or (run.uses_popularity and dataset.manifest.popularity):
            note(dataset.popularity_caveat(split))
        identity, selected = dataset.identity(split), default_step(run)

        def lacks(*tables: ScoreTable) -> bool:
            return not all(ranks.by_leader(lambda: [_is_intact(table) for table in tables]))

        wanted = run.steps() if only_step is None else [only_step]
        to_score = {step for step in wanted if lacks(run.scores(identity, step))}
        to_explain, replay = None, None
        if only_step is None and dataset.has_labels(split):
            explaining = run.what_if(identity, selected), run.without_each(identity, selected)
            if lacks(*(table for tables in explaining for table in tables.values())):
                to_explain = selected
        if front_page_step is not None and lacks(run.front_pages(identity, front_page_step)):
            replay = FrontPageReplay(run, dataset, split)
        to_replay = front_page_step if replay else None
        steps = [step for step in run.steps() if step in {*to_score, to_explain, to_replay}]
        if not steps:
            return dataset

        precision: str = settings.precision
        if precision == "auto" and ranks.device.type == "cuda":  # as the run was validated
            precision = run.record.precision or settings_of(run).precision
        precision = resolve_precision(precision, ranks.device)
        note(f"Scoring {len(steps)} checkpoints of {run.location} on {split}, in {precision}")
        find_model(architecture.model)  # A missing plugin should not wait for the cache to fill.
        last = partial(read_weights, run.weights(steps[-1]))
        ranks.by_leader(lambda: check_new_precision(run, dataset, last, precision, ranks.device))
        titles = titles_for(run, dataset)
        scorer = SplitScorer(run, dataset, split, titles, ranks)
        if replay:
            scorer.in_use[replay.articles()] = True
        model = LoadedModel(run, ranks.device, DTYPES[precision])
        # One checkpoint uses each title once, so a cache would gain nothing.
        room = settings.cache_gb if len(steps) > 1 else 0
        model.fill_cache(titles, scorer.in_use.astype(int), room, settings.cache_folder)
        memory = plan_memory(architecture, ranks.device, DTYPES[precision], settings)
        for step in steps:
            ready = scorer.prepare(
                model, read_weights(run.weights(step)), memory.micro_batch_tokens
            )
            if step == to_explain:
                scorer.explain(step, ready)
            if step in to_score:
                scorer.score(step, ready)
            if replay and step == to_replay:
                ranks.by_leader(partial(replay.store, step, ready, np.flatnonzero(scorer.in_use)))
    return dataset


def _is_intact(table: ScoreTable) -> bool:
    table.forget_if_damaged()
    return table.is_complete()
