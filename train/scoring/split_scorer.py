"""Scoring a split: each article is encoded once for each checkpoint, and ranks share the work."""

from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from bigfair.core.console import Meter
from bigfair.core.hashing import mix
from bigfair.core.metrics import HEAVY_AND_COLD
from bigfair.core.ragged import Array, Ragged, latest
from bigfair.model.network import Weights
from bigfair.model.titles import Titles, blocks_of
from bigfair.signals.definitions import MIX_COLUMNS
from bigfair.store import Dataset, tables
from bigfair.store.run import WHAT_IF_IMPRESSIONS, Checkpoint, IdMap, Run
from bigfair.store.scores import LOOKS, RowGroup, ScoreTable, auc_sums, aucs_of, row_groups
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.runs import LoadedModel
from bigfair.train.scoring.vector_scorer import RunRanker, Scoring, VectorScorer

Item = TypeVar("Item")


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

    def prepare(self, model: LoadedModel, weights: Weights, tokens_at_once: int) -> VectorScorer:
        """Encode the titles in use, in blocks that are the same for any number of ranks."""
        network = model.trained(weights)
        news = np.flatnonzero(self.in_use)
        vectors = network.user.newcomer.new_zeros((len(news), len(network.user.newcomer)))
        blocks = self._own(blocks_of(np.arange(len(news))))
        with Meter(f"Encoding {self._split} titles, block", len(blocks)) as meter:
            for done, block in enumerate(blocks, 1):
                packed, places = self._titles.pack(news[block])
                slots = model.encode(network, packed, tokens_at_once)
                vectors[block[0] : block[-1] + 1] = slots[places]
                meter.update(done)
        if self._ranks.count > 1:
            torch.distributed.all_reduce(vectors)
        return VectorScorer(network, vectors, self.in_use, self._titles.has_article, self._users)

    def blend(self, step: int, scorer: VectorScorer) -> None:
        """On validation, store the weights that the ranker gives this checkpoint."""
        if ranker := self._ranker:
            self._ranks.by_leader(lambda: ranker.blend(scorer).write(self._run.blends_file(step)))

    def score(self, step: int, scorer: VectorScorer) -> Checkpoint:
        """Store a checkpoint's scores, and return its AUC on this split."""
        table = self._run.scores(self._identity, step)
        sums = self._fill(table, self._scoring(step, scorer), self._groups)
        return Checkpoint(step=step, **aucs_of(sums))

    def explain(self, step: int, scorer: VectorScorer) -> None:
        """Store scores with only heavy users' latest clicks, and without each group of signals."""
        drawn = [self._groups[n] for n in np.argsort(mix(np.arange(len(self._groups))))]
        rows = np.cumsum([group.rows for group in drawn])
        some = drawn[: 1 + np.searchsorted(rows, WHAT_IF_IMPRESSIONS)]
        for clicks, table in self._run.what_if(self._identity, step).items():
            self._fill(table, self._scoring(step, scorer), some, clicks)
        for without, table in self._run.without_each(self._identity, step).items():
            self._fill(table, self._scoring(step, scorer, without), self._groups)

    def _scoring(self, step: int, scorer: VectorScorer, without: str | None = None) -> Scoring:
        return self._ranker.scoring(step, scorer, without) if self._ranker else scorer.scores

    def _own(self, items: list[Item]) -> list[Item]:
        return items[self._ranks.rank :: self._ranks.count]

    def _fill(
        self, table: ScoreTable, scoring: Scoring, groups: list[RowGroup], clicks: int | None = None
    ) -> Array:
        """Score the groups into `table`, and return their `auc_sums`. `_read` takes `clicks`."""

        def own_share() -> tuple[list[tables.DataFile], Array]:
            files, sums = [], np.zeros((len(HEAVY_AND_COLD), 2), np.int64)
            with Meter(f"Scoring {self._split}, row group", len(self._own(groups))) as meter:
                for done, group in enumerate(self._own(groups), 1):
                    if (shown := self._read(group, clicks)).num_rows:
                        lengths = Ragged.from_arrow(shown["candidates"]).lengths
                        scores = Ragged(scoring(shown), lengths).to_arrow()
                        scored = shown.select(tables.SCORE_KEYS).append_column("scores", scores)
                        if self._effect:
                            scored = scored.append_column(LOOKS.name, shown[LOOKS.name])
                        files.append(table.add(scored))
                        sums += auc_sums(scored, self._cold_threshold)
                    meter.update(done)
            return files, sums

        shares = self._ranks.together(own_share)
        files = sorted((file for files, _ in shares for file in files), key=lambda file: file.path)
        expected = self.impressions if clicks is None else None
        self._ranks.by_leader(lambda: table.complete(files, expected))
        return np.sum([sums for _, sums in shares], axis=0)  # type: ignore[no-any-return]

    def _read(self, group: RowGroup, clicks: int | None) -> pa.Table:
        """With `clicks`, only heavy users and that many latest clicks. `history_length` stays."""
        if self._ranker:
            shown = self._ranker.reader.read(group)
        else:
            signals = group.part.signals if self._run.uses_popularity else None
            file = group.part.impressions
            shown = tables.read_beside(self._root, file, signals, group.number, list(MIX_COLUMNS))
        if self._effect:
            looks = group.looks(self._effect).to_arrow()
            shown = shown.append_column(LOOKS, looks.cast(LOOKS.type))
        if clicks is None:
            return shown
        heavy = shown.filter(pc.invert(shown["cold"]))
        history = latest(Ragged.from_arrow(heavy["history"]), clicks).to_arrow()
        return heavy.set_column(heavy.column_names.index("history"), "history", history)
