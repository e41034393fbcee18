"""Scoring a split: each article is encoded once for each checkpoint, and ranks share the work."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bigfair.core.console import Meter, chatter_to_log, note
from bigfair.core.errors import BigfairError
from bigfair.core.metrics import METRICS, impression_metrics, mean_of, metric_sums
from bigfair.core.ragged import Array, Ragged
from bigfair.model.network import Network, UserEncoder, Weights
from bigfair.model.registry import build_network, find_model
from bigfair.store import Dataset, tables
from bigfair.store.location import Place
from bigfair.store.run import Checkpoint, Run
from bigfair.train.devices import inference_dtype
from bigfair.train.frozen_cache import FrozenCache
from bigfair.train.id_maps import IdMap
from bigfair.train.ranks import Ranks, cluster_failures, join_ranks
from bigfair.train.runs import architecture_of, load_frozen, read_weights, settings_of, titles_for
from bigfair.train.titles import Titles, blocks_of
from bigfair.train.vector_scorer import VectorScorer


class NonFiniteScores(BigfairError):
    pass


class SplitScorer:
    """All ranks call each method together."""

    def __init__(
        self, run: Run, dataset: Dataset, split: str, titles: Titles, ranks: Ranks
    ) -> None:
        self._run, self._root, self._titles, self._ranks = run, dataset.location, titles, ranks
        self._split, self._identity = split, dataset.identity(split)
        self._users = IdMap.of(run, "users")
        files = [part.impressions for part in dataset.parts(split)]
        groups = [(file, group) for file in files for group in range(len(file.group_sizes()))]
        self._own_groups = groups[ranks.rank :: ranks.count]
        self.impressions = sum(file.rows for file in files)

    @cached_property
    def in_use(self) -> Array:
        """Whether the split names each title."""
        used = np.zeros(len(self._titles), bool)
        for file, group in self._own_groups:
            for lists in tables.read_group(self._root, file, group, ["history", "candidates"]):
                used[Ragged.from_arrow(lists).values] = True
        return np.logical_or.reduce(self._ranks.gather(used))  # type: ignore[no-any-return]

    @torch.no_grad()
    def score(
        self, step: int, weights: Weights, cache: FrozenCache | None, dtype: torch.dtype
    ) -> Checkpoint:
        """Store a checkpoint's scores, and return its AUC on this split."""
        network = build_network(architecture_of(self._run), dropout=0.0).eval()
        network.load_state_dict(weights)
        network.to(self._ranks.device).news.to(dtype)
        return self.score_vectors(step, network, self._encode(network, cache))

    @torch.no_grad()
    def score_vectors(self, step: int, network: Network, vectors: Tensor) -> Checkpoint:
        """The same, from the vectors of the titles in use."""
        table = self._run.scores(self._identity, step)
        shares = self._ranks.together(lambda: self._score_share(network.user, vectors, step))
        files = sorted((file for files, _ in shares for file in files), key=lambda file: file.path)
        self._ranks.by_leader(lambda: table.complete(files, self.impressions))
        heavy, cold = np.sum([sums for _, sums in shares], axis=0)
        return Checkpoint(
            step=step, overall=mean_of(heavy + cold), heavy=mean_of(heavy), cold=mean_of(cold)
        )

    def _encode(self, network: Network, cache: FrozenCache | None) -> Tensor:
        """[titles in use, size]. The blocks are the same for any number of ranks."""
        ranks, news = self._ranks, np.flatnonzero(self.in_use)
        vectors = network.user.newcomer.new_zeros((len(news), len(network.user.newcomer)))
        blocks = blocks_of(np.arange(len(news)))[ranks.rank :: ranks.count]
        with Meter(f"Encoding {self._split} titles, block", len(blocks)) as meter:
            for done, block in enumerate(blocks, 1):
                packed, places = self._titles.pack(news[block])
                slots = network.news(
                    packed.to(ranks.device), cache.states(packed) if cache else None
                )
                vectors[block[0] : block[-1] + 1] = slots.flatten(0, 1)[places]
                meter.update(done)
        if ranks.count > 1:
            torch.distributed.all_reduce(vectors)
        return vectors

    def _score_share(
        self, user: UserEncoder, vectors: Tensor, step: int
    ) -> tuple[list[tables.DataFile], Array]:
        files, sums = [], np.zeros((2, 1 + len(METRICS)), np.int64)
        rows = np.cumsum(self.in_use) - 1
        scorer = VectorScorer(user, vectors, rows, self._titles.has_article, self._users)
        with Meter(f"Scoring {self._split}, row group", len(self._own_groups)) as meter:
            for file, group in self._own_groups:
                impressions = tables.read_group(self._root, file, group)
                scores = scorer.scores(impressions)
                if not np.isfinite(scores.values).all():
                    raise NonFiniteScores(f"the weights of step {step:,} give non-finite scores.")
                scored = impressions.select(tables.SCORE_KEYS).append_column(
                    "scores", scores.to_arrow()
                )
                files.append(self._run.scores(self._identity, step).add(scored))
                if not impressions["labels"].null_count:
                    metrics = impression_metrics(Ragged.from_arrow(scored["labels"]), scores.values)
                    sums += metric_sums(metrics, impressions["cold"].to_numpy().astype(int), 2)
                meter.update(len(files))
        return files, sums


def score_run(run: Run, dataset_place: Place | None, split: str, wanted: list[int]) -> Dataset:
    """Score those of the wanted steps that lack scores for the split. Returns the dataset used."""
    with chatter_to_log(), cluster_failures():
        settings = settings_of(run)
        ranks = join_ranks(settings.timeout_minutes)
        dataset = ranks.by_leader(lambda: run.dataset(dataset_place))
        dataset.require_impressions(split)
        steps = ranks.by_leader(lambda: run.unscored_steps(dataset.identity(split)))
        if steps := [step for step in steps if step in wanted]:
            note(f"Scoring {len(steps)} checkpoints of {run.location} on {split}")
            find_model(settings.model)  # A missing plugin should not wait for the cache to fill.
            titles = titles_for(run, dataset)
            scorer = SplitScorer(run, dataset, split, titles, ranks)
            dtype = inference_dtype(settings.precision, ranks.device)
            frozen = load_frozen(run, ranks.device, dtype)
            # One checkpoint uses each title once, so a cache would gain nothing.
            uses, room = scorer.in_use.astype(int), settings.cache_gb if len(steps) > 1 else 0
            cache = (
                FrozenCache(frozen, titles.tokens, uses, room, settings.cache_folder)
                if frozen
                else None
            )
            for step in steps:
                scorer.score(step, read_weights(run.weights(step)), cache, dtype)
    return dataset
