"""Scoring a split: each article is encoded once for each checkpoint, and ranks share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from bigfair.core.console import Meter
from bigfair.core.hashing import mix
from bigfair.core.metrics import HEAVY_AND_COLD
from bigfair.core.ragged import Array, Ragged, latest
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Network, NewsEncoder, Weights
from bigfair.model.stored import trained_network
from bigfair.model.titles import PackedTitles, Titles, blocks_of
from bigfair.signals.definitions import MIX_COLUMNS
from bigfair.store import Dataset, tables
from bigfair.store.run import WHAT_IF_IMPRESSIONS, Checkpoint, IdMap, Run
from bigfair.store.scores import LOOKS, RowGroup, ScoreTable, auc_sums, aucs_of, row_groups
from bigfair.train.data.batches import TensorBundle, micro_batches_of
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.runs import architecture_of
from bigfair.train.scoring.vector_scorer import RunRanker, VectorScorer

_Scoring = Callable[[pa.Table], Array]


@dataclass(frozen=True)
class TitleEncoding:
    """How titles go through a checkpoint's news encoder."""

    fixed: Weights
    cache: FrozenCache | None
    dtype: torch.dtype
    micro_batch_tokens: int

    def apply(self, encoder: NewsEncoder, titles: PackedTitles, device: torch.device) -> Tensor:
        """[rows, slots, size]"""
        rows = max(1, self.micro_batch_tokens // titles.slots.shape[1])
        pieces = micro_batches_of(titles, rows, self.cache)
        vectors = []
        for piece in TensorBundle.of(pieces, device).to(device):
            states = self.cache.states(piece.lookup) if self.cache and piece.lookup else None
            vectors.append(encoder(piece.titles, states))
        return torch.cat(vectors)


class SplitScorer:
    """All ranks call each method together."""

    def __init__(
        self, run: Run, dataset: Dataset, split: str, titles: Titles, ranks: Ranks
    ) -> None:
        self._run, self._root, self._titles, self._ranks = run, dataset.location, titles, ranks
        self._split, self._identity = split, dataset.identity(split)
        self._cold_threshold = dataset.manifest.cold_threshold
        self._effect = dataset.manifest.position_effect if dataset.view_weights else None
        self._users = IdMap.of(run, "users")
        self._groups = row_groups(dataset.location, dataset.parts(split))
        self._ranker = RunRanker(run, dataset) if run.has_ranker else None
        self.impressions = sum(group.rows for group in self._groups)

    @cached_property
    def in_use(self) -> Array:
        """For each title, whether `prepare` encodes it. Callers may mark more."""
        used, columns = np.zeros(len(self._titles), bool), ["history", "candidates"]
        for group in self._own(self._groups):
            for lists in group.read(columns):
                used[Ragged.from_arrow(lists).values] = True
            if self._ranker:
                used[self._ranker.reader.other_articles(group)] = True
        return np.logical_or.reduce(self._ranks.gather(used))  # type: ignore[no-any-return]

    def use_validation_pools(self) -> None:
        """Before `prepare`, mark the further articles whose vectors `blend` needs."""
        if self._ranker:
            self.in_use[self._ranks.by_leader(self._ranker.in_validation_pools)] = True

    def prepare(self, weights: Weights, encoding: TitleEncoding) -> VectorScorer:
        """Encode the titles in use."""
        network = trained_network(architecture_of(self._run), weights, encoding.fixed)
        network.to(self._ranks.device).news.to(encoding.dtype)
        use_kernels_for(self._ranks.device, network)
        return self.with_vectors(network, self._encode(network, encoding))

    def with_vectors(self, network: Network, vectors: Tensor) -> VectorScorer:
        rows = np.cumsum(self.in_use) - 1
        return VectorScorer(network, vectors, rows, self._titles.has_article, self._users)

    def blend(self, step: int, scorer: VectorScorer) -> None:
        """On validation, store the weights that the ranker gives this checkpoint."""
        if ranker := self._ranker:
            self._ranks.by_leader(lambda: ranker.blend(scorer).write(self._run.blends_file(step)))

    def score(self, step: int, scorer: VectorScorer) -> Checkpoint:
        """Store a checkpoint's scores, and return its AUC on this split."""
        table = self._run.scores(self._identity, step)
        sums = self._fill(table, self._scoring(step, scorer), self._groups)
        return Checkpoint(step=step, **aucs_of(sums))

    def score_what_if(self, step: int, scorer: VectorScorer) -> None:
        """Store the scores of heavy users who are left with only their latest few clicks."""
        drawn = [self._groups[n] for n in np.argsort(mix(np.arange(len(self._groups))))]
        rows = np.array([group.rows for group in drawn])
        groups = drawn[: 1 + np.searchsorted(np.cumsum(rows), WHAT_IF_IMPRESSIONS)]
        for clicks, table in self._run.what_if(self._identity, step).items():
            self._fill(table, self._scoring(step, scorer), groups, clicks)

    def score_without_each(self, step: int, scorer: VectorScorer) -> None:
        """Store the scores of the rankers that each lack one group of signals."""
        for without, table in self._run.without_each(self._identity, step).items():
            self._fill(table, self._scoring(step, scorer, without), self._groups)

    def _scoring(self, step: int, scorer: VectorScorer, without: str | None = None) -> _Scoring:
        if not self._ranker:
            return scorer.scores
        return partial(self._ranker.scores, scorer, ranker=self._ranker.at(step, without))

    def _read(self, group: RowGroup) -> pa.Table:
        if self._ranker:
            return self._ranker.reader.read(group)
        signals = group.part.signals if self._run.uses_popularity else None
        file = group.part.impressions
        return tables.read_beside(self._root, file, signals, group.number, list(MIX_COLUMNS))

    def _own(self, items: Sequence[RowGroup]) -> Sequence[RowGroup]:
        return items[self._ranks.rank :: self._ranks.count]

    def _encode(self, network: Network, encoding: TitleEncoding) -> Tensor:
        """[titles in use, size]. The blocks are the same for any number of ranks."""
        ranks, news = self._ranks, np.flatnonzero(self.in_use)
        vectors = network.user.newcomer.new_zeros((len(news), len(network.user.newcomer)))
        blocks = blocks_of(np.arange(len(news)))[ranks.rank :: ranks.count]
        with Meter(f"Encoding {self._split} titles, block", len(blocks)) as meter:
            for done, block in enumerate(blocks, 1):
                packed, places = self._titles.pack(news[block])
                slots = encoding.apply(network.news, packed, ranks.device)
                vectors[block[0] : block[-1] + 1] = slots.flatten(0, 1)[places]
                meter.update(done)
        if ranks.count > 1:
            torch.distributed.all_reduce(vectors)
        return vectors

    def _fill(
        self,
        table: ScoreTable,
        scoring: _Scoring,
        groups: Sequence[RowGroup],
        latest_clicks: int | None = None,
    ) -> Array:
        """Score the groups into `table`, and return their `auc_sums`."""

        def own_share() -> tuple[list[tables.DataFile], Array]:
            files, sums = [], np.zeros((len(HEAVY_AND_COLD), 2), np.int64)
            with Meter(f"Scoring {self._split}, row group", len(self._own(groups))) as meter:
                for done, group in enumerate(self._own(groups), 1):
                    shown = self._read(group)
                    if self._effect:
                        shown = shown.append_column(
                            LOOKS, group.looks(self._effect).to_arrow().cast(LOOKS.type)
                        )
                    if latest_clicks is not None:
                        shown = _heavy_with_latest(latest_clicks, shown)
                    if shown.num_rows:
                        scored = _with_scores(shown, scoring(shown))
                        files.append(table.add(scored))
                        sums += auc_sums(scored, self._cold_threshold)
                    meter.update(done)
            return files, sums

        shares = self._ranks.together(own_share)
        files = sorted((file for files, _ in shares for file in files), key=lambda file: file.path)
        expected = self.impressions if latest_clicks is None else None
        self._ranks.by_leader(lambda: table.complete(files, expected))
        return np.sum([sums for _, sums in shares], axis=0)  # type: ignore[no-any-return]


def _with_scores(shown: pa.Table, scores: Array) -> pa.Table:
    """The columns that a score table stores."""
    lists = Ragged(scores, Ragged.from_arrow(shown["candidates"]).lengths)
    scored = shown.select(tables.SCORE_KEYS).append_column("scores", lists.to_arrow())
    has_looks = LOOKS.name in shown.column_names
    return scored.append_column(LOOKS.name, shown[LOOKS.name]) if has_looks else scored


def _heavy_with_latest(clicks: int, impressions: pa.Table) -> pa.Table:
    """The heavy users' rows, with only their latest clicks. `history_length` stays the same."""
    heavy = impressions.filter(pc.invert(impressions["cold"]))
    history = latest(Ragged.from_arrow(heavy["history"]), clicks).to_arrow()
    return heavy.set_column(heavy.column_names.index("history"), "history", history)
